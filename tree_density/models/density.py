"""`TreeDensity`: the module that owns a model's parameters."""

import hashlib
import os
from dataclasses import asdict
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .. import io
from ..distributions.tree import TreeDistribution
from ..domain import Domain
from ..evaluation.factorisation import Factorisation
from ..factors.base import Factor
from ..factors.bounded import Limits
from ..factors.periodic import Periodic
from ..factors.recorded import Recorded
from ..randomness import seeded
from ..rules import Rule
from ..schema import Discrete, DomainsArgument, Schema
from ..structure import Structure, as_structure
from ..tensors import as_tensor, whole_number
from .grouping import FAMILIES, continuous_family, deal

MAX_COMPONENTS = 16_384


def checked_components(components: Any) -> int:
    if (count := whole_number(components, "components", least=1)) > MAX_COMPONENTS:
        raise ValueError(f"components is {count:,}, and the limit is {MAX_COMPONENTS:,}")
    return count


class TreeDensity(nn.Module):
    """A trainable density that factors over a structure. Calling it gives a `TreeDistribution`.

    `fit` returns a trained one. Built directly it is untrained: standard normal in its continuous
    variables, and uniform in its discrete ones.

    Args:
        structure: A `Structure`, a list of `(parent, child)` pairs or a networkx graph.
        factor: For the continuous nodes: `"flow"`, `"neural"`, `"gaussian"` or a subclass of `Factor`.
        discrete: A mapping from each discrete variable to its number of levels, or a list of binary ones.
        context_size: How many further values every factor is conditioned on.
        components: The size of a mixture. Its components share the structure and the factors.
        discrete_factor: For discrete nodes whose parents are all discrete: `"table"`, or `"logistic"`,
            whose size grows only with the sum of their levels, or `"neural"`, a small network.
        domains: A `Domain` for every variable, or a mapping from some variables to theirs.
        width: The hidden units in each layer of a node's network.

    Example:
        >>> model = TreeDensity([(0, 1), (0, 2)], discrete={0: 3})
        >>> model().sample((5,)).shape
        torch.Size([5, 3])
    """

    loc: Tensor
    scale: Tensor
    constant: Tensor
    fingerprint: Tensor

    def __init__(
        self,
        structure: Any,
        *,
        factor: str | type[Factor] = "flow",
        discrete: Discrete | Schema = None,
        context_size: int = 0,
        components: int = 1,
        discrete_factor: Literal["table", "logistic", "neural"] = "table",
        domains: DomainsArgument = None,
        width: int = 32,
    ) -> None:
        super().__init__()
        structure = as_structure(structure)
        size, context_size = len(structure), whole_number(context_size, "context_size")
        schema = discrete if isinstance(discrete, Schema) else Schema.declared(size, discrete).with_domains(domains)
        self.family = continuous_family(factor)
        if discrete_factor not in ("table", "logistic", "neural"):
            raise ValueError(f'discrete_factor must be "table", "logistic" or "neural", not {discrete_factor!r}')
        self.discrete_factor, components = discrete_factor, checked_components(components)
        self.width = whole_number(width, "width", least=1)
        self.layout, groups = deal(structure, schema, context_size, self.family, components, discrete_factor, width)
        self.mixing = nn.Parameter(torch.zeros(components)) if components > 1 else None
        self.history: list[tuple[int, float]] = []
        self.groups = nn.ModuleList(groups)
        self.register_buffer("loc", torch.zeros(size + context_size))
        self.register_buffer("scale", torch.ones(size + context_size))
        self.register_buffer("constant", torch.zeros(size, dtype=torch.bool))
        # Parameters of the right shapes mean nothing on another graph, so a state_dict names its own.
        digest = hashlib.sha256()
        for array in schema.array, *self.layout.groups, *self.layout.parents:
            digest.update(array.astype("<i8").tobytes())
        digest.update(repr(schema.domains).encode() * bool(schema.domains))
        digest.update(repr(schema.rules).encode() * bool(schema.rules))
        self.register_buffer("fingerprint", torch.tensor(list(digest.digest()), dtype=torch.uint8))
        self._register_load_state_dict_pre_hook(TreeDensity._check_fingerprint, with_module=True)

    @property
    def structure(self) -> Structure:
        return self.layout.structure

    @property
    def discrete(self) -> dict[int, int]:
        """The number of levels of each discrete variable."""
        return {node: count for node, count in enumerate(self.layout.schema.levels) if count}

    @property
    def domains(self) -> dict[int, Domain]:
        """Of each variable that has one."""
        return {node: domain for node, domain in enumerate(self.layout.schema.domains) if domain}

    @torch.no_grad()
    def set_units(self, loc: Tensor, scale: Tensor) -> None:
        """Factors see (x - loc) / scale, for the variables and then the context."""
        self.loc.copy_(loc)
        self.scale.copy_(scale)
        for term, nodes in zip(self.factorisation().terms, self.layout.groups, strict=True):
            if isinstance(term.factor, Recorded):
                domains = self.layout.schema.domains_of(nodes.tolist(), loc.device)
                term.factor.set_domains(domains.standardised(self.loc[term.nodes], self.scale[term.nodes]))
                family = torch.cat([term.parents[:, : term.slots], term.nodes[:, None]], 1)
                for module in term.factor.modules():
                    if isinstance(module, Limits | Periodic):
                        module.set_units(pad(self.loc, (0, 1))[family], pad(self.scale, (0, 1), value=1.0)[family])

    @property
    def context_size(self) -> int:
        return self.layout.context_size

    @property
    def components(self) -> int:
        return self.layout.components

    def factorisation(self) -> Factorisation:
        terms = [group.term() for group in self.groups]  # type: ignore[operator]
        log_weights = None if self.mixing is None else self.mixing.log_softmax(0)
        return Factorisation(self.layout, terms, self.loc, self.scale, self.constant, log_weights)

    def forward(self, context: Any = None) -> TreeDistribution:
        """The distribution f(x), or f(x | context) for a context of shape (..., context_size)."""
        if context is None:
            if self.context_size:
                raise ValueError(f"this model needs a context of {self.context_size} values: call model(context)")
            return TreeDistribution(self.factorisation())
        context = as_tensor(context, "context").to(self.loc.device)
        if not self.context_size:
            raise ValueError("this model takes no context: call model(), and pass rows to its log_prob")
        if context.shape[-1:] != (self.context_size,):
            raise ValueError(f"context must have {self.context_size} columns, but has shape {tuple(context.shape)}")
        distribution = TreeDistribution(self.factorisation(), context)
        if distribution._validate_args and context.numel() and not torch.jit.is_tracing():
            Schema((0,) * self.context_size).check(context.reshape(-1, self.context_size), "context")
        return distribution

    def __repr__(self) -> str:
        factors = sorted({_name(group.factor) for group in self.groups})
        context = f", context_size={self.context_size}" if self.context_size else ""
        mixture = f", components={self.components}" if self.components > 1 else ""
        return f"TreeDensity({self.structure}, factors: {', '.join(factors)}{context}{mixture})"

    def _check_fingerprint(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        saved = state.get(prefix + "fingerprint")
        if saved is not None and not self.fingerprint.is_meta and saved.tolist() != self.fingerprint.tolist():
            raise ValueError(
                "the state_dict is from a model with another structure, other discrete variables or other domains; "
                "build this model from that one's structure, or use save() and td.load()"
            )

    def description(self) -> dict[str, Any]:
        """What `rebuild` needs, beside the `state_dict`."""
        names = {family: name for name, family in FAMILIES.items()}
        labels = self.structure.names
        return {
            "parents": self.structure.parents,
            "names": labels and [label if isinstance(label, str | int) else str(label) for label in labels],
            "levels": self.layout.schema.levels,
            "context_size": self.context_size,
            "factor": names.get(self.family, f"custom:{self.family.__qualname__}"),
            "components": self.components,
            "discrete_factor": self.discrete_factor,
            "domains": [[node, asdict(domain)] for node, domain in self.domains.items()],
            "rules": [asdict(rule) for rule in self.layout.schema.rules],
            "width": self.width,
            "groups": [nodes.tolist() for nodes in self.layout.groups],
            "history": self.history,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `load`. If the write fails, an earlier file at `path` stays as it was."""
        io.write(path, self.description(), self.state_dict())


def _name(factor: Any) -> str:
    """Of the family that a factor is, or wraps."""
    is_wrapper = isinstance(factor, Recorded | Periodic) and not factor.has_closed_form
    return _name(factor.base) if is_wrapper else type(factor).__name__


def arguments(description: dict[str, Any], factor: type[Factor] | None) -> dict[str, Any]:
    """Those of the `TreeDensity` with this description. `factor` is the class of a user's own factors."""
    domains = {node: Domain(**fields) for node, fields in description["domains"]}
    schema = Schema(tuple(description["levels"])).with_domains(domains)
    return {
        "structure": Structure(description["parents"], description["names"]),
        "factor": factor or description["factor"],
        "discrete": schema.with_bounds(Rule(**fields) for fields in description.get("rules", ())),
        **{key: description[key] for key in ("context_size", "components", "discrete_factor", "width")},
    }


def rebuild(description: dict[str, Any], tensors: dict[str, Tensor], factor: type[Factor] | None) -> TreeDensity:
    """The model with this description and `state_dict`."""
    with seeded(0), torch.device("cpu"):
        model = TreeDensity(**arguments(description, factor))
    model.to(tensors["loc"].dtype).load_state_dict(tensors)
    model.history = [(step, gain) for step, gain in description["history"]]
    return model
