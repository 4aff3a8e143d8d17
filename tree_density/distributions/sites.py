"""A model as a Pyro program with one sample site for each variable."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ..evaluation.factorisation import Factorisation, Term
from ..factors.base import Given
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
    support = constraints.real
    has_rsample = True

    def __init__(self, model: Factorisation, node: int, term: Term, inputs: list[Tensor], codes: list[Tensor]):
        self.factor, self.inputs, self.codes = term.factor, inputs, codes
        self.loc, self.scale, self.constant = model.loc[node], model.scale[node], model.constant[node]
        self.levels = model.layout.schema.levels[node]
        super().__init__(torch.broadcast_shapes(*(parent.shape for parent in inputs + codes)), validate_args=False)

    def _given(self, shape: torch.Size) -> Given:
        def stack(parents: list[Tensor]) -> Tensor:
            empty = self.loc.new_empty(0, math.prod(shape))
            return torch.cat([empty, *(parent.expand(shape).reshape(1, -1) for parent in parents)])[None]

        return Given(stack(self.inputs), stack(self.codes))

    def categorical(self) -> dist.Categorical:
        logits = self.factor(self._given(self.batch_shape)).logits[..., : self.levels]
        return dist.Categorical(logits=logits.reshape(*self.batch_shape, self.levels))

    def log_prob(self, value: Any) -> Tensor:
        shape = torch.broadcast_shapes(value.shape, self.batch_shape)
        standardised = ((value - self.loc) / self.scale).to(self.loc.dtype).expand(shape).reshape(1, -1)
        return self.factor.log_prob(standardised, self._given(shape)).view(shape) - self.scale.log()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        noise = normal(self.loc, 1, math.prod(shape))
        value = self.loc + self.scale * self.factor.from_noise(noise, self._given(shape)).view(shape)
        return torch.where(self.constant, self.loc, value)
