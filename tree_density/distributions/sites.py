"""A model as a Pyro program with one sample site for each variable."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ..domain import Domain
from ..evaluation.factorisation import Factorisation, Term
from ..evaluation.support import cell_support
from ..factors.base import Given
from ..factors.recorded import Recorded
from ..randomness import normal
from .copying import Copyable


def sample_sites(model: Factorisation, context: Tensor | None, names: Sequence[str] | None) -> Tensor:
    size, structure = len(model), model.layout.structure
    if names is None:
        names = [f"x{node}" for node in range(size)] if structure.names is None else [*map(str, structure.names)]
    if not len(names) == len(set(names)) == size:
        raise ValueError(f"names must be {size} different strings, one for each variable")
    terms = model.node_terms()
    columns = model.context_columns(None if context is None else context.reshape(-1, context.shape[-1]))
    features = [] if context is None or columns is None else list(columns.view(-1, *context.shape[:-1]))
    label = [features.pop()] if model.layout.components > 1 else []
    values, standardised = {}, {size: model.loc.new_zeros(())}
    for node in structure.order:
        term, read = terms[node], [standardised[parent] for parent in model.layout.slots_of(node)]
        conditional = _Conditional(model, node, term, [*read[: term.slots], *features], read[term.slots :] + label)
        site = conditional.categorical() if model.layout.schema.levels[node] else conditional
        value = pyro.sample(names[node], site)
        values[node] = torch.as_tensor(value, dtype=model.loc.dtype, device=model.loc.device)
        standardised[node] = (values[node] - model.loc[node]) / model.scale[node]
    return torch.stack(torch.broadcast_tensors(*(values[node] for node in range(size))), -1)


class _Conditional(Copyable, dist.TorchDistribution):
    """One continuous variable, given its standardised inputs and its discrete parents' codes."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}

    def __init__(self, model: Factorisation, node: int, term: Term, inputs: list[Tensor], codes: list[Tensor]):
        self.factor, self.inputs, self.codes = term.factor, inputs, codes
        self.loc, self.scale, self.constant = model.loc[node], model.scale[node], model.constant[node]
        self.schema, self.node, self.levels = model.layout.schema, node, model.layout.schema.levels[node]
        self.has_rsample = ((self.schema.domains and self.schema.domains[node]) or Domain()).is_continuous
        super().__init__(torch.broadcast_shapes(*(parent.shape for parent in inputs + codes)), validate_args=False)

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        return cell_support(self.schema, self.node)

    def _given(self, shape: torch.Size) -> Given:
        def stack(parents: list[Tensor]) -> Tensor:
            empty = self.loc.new_empty(0, math.prod(shape))
            return torch.cat([empty, *(parent.expand(shape).reshape(1, -1) for parent in parents)])[None]

        return Given(stack(self.inputs), stack(self.codes))

    def categorical(self) -> dist.Categorical:
        if isinstance(self.factor, Recorded):  # an ordered variable, whose factor has no distribution of torch's
            codes = torch.arange(self.levels).to(self.loc).view(-1, *(1,) * len(self.batch_shape))
            return dist.Categorical(logits=self.log_prob(codes).movedim(0, -1))
        logits = self.factor(self._given(self.batch_shape)).logits[..., : self.levels]
        return dist.Categorical(logits=logits.reshape(*self.batch_shape, self.levels))

    def log_prob(self, value: Any) -> Tensor:
        shape = torch.broadcast_shapes(value.shape, self.batch_shape)
        standardised = ((value - self.loc) / self.scale).to(self.loc.dtype).expand(shape).reshape(1, -1)
        return self.factor.log_prob(standardised, self._given(shape)).view(shape) - self.scale.log()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        noise = normal(self.loc, 1, math.prod(shape))
        return self._recorded(self.factor.from_noise(noise, self._given(shape))).view(shape)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if self.has_rsample:
            return self.rsample(sample_shape)
        shape = self.shape(torch.Size(sample_shape))
        return self._recorded(self.factor.sample(self._given(shape))).view(shape)

    def _recorded(self, standardised: Tensor) -> Tensor:
        value = self.loc + self.scale * standardised
        if isinstance(self.factor, Recorded):
            domain = self.schema.domains_of([self.node], value.device)
            value = domain.exact(value.double(), self.factor.domains.atom_at(standardised)).to(value.dtype)
        return torch.where(self.constant, self.loc, value)
