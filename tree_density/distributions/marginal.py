"""The distribution of one continuous variable, where it is not simply Gaussian."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ..inference.grids import cell_edges, interpolate
from ..queries.query import Query
from ..randomness import generator
from .copying import Copyable


class Marginal(Copyable, dist.TorchDistribution):
    """It has `log_prob`, `sample`, `mean`, `variance`, `cdf` and `icdf`, with the accuracy of its engine."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real

    def __init__(self, query: Query, node: int, log_prob: Callable[[Tensor], Tensor]) -> None:
        self.query, self.node, self._log_prob, self.like = query, node, log_prob, query.loc
        super().__init__(query.shape, validate_args=False)

    def _tensor(self, value: Any) -> Tensor:
        return value.to(self.like.device) if isinstance(value, Tensor) else self.like.new_tensor(value)

    def log_prob(self, value: Any) -> Tensor:
        value = self._tensor(value)
        is_node = torch.arange(len(self.like), device=value.device) == self.node
        return self._log_prob(torch.where(is_node, value[..., None], torch.nan))

    @cached_property
    def _atoms(self) -> tuple[Tensor, Tensor]:
        return self.query.atoms(self.node)

    @property
    def mean(self) -> Tensor:
        points, masses = self._atoms
        return (points * masses).sum(1).view(self.batch_shape).to(self.like.dtype)

    @property
    def variance(self) -> Tensor:
        points, masses = self._atoms
        deviations = points - (points * masses).sum(1, keepdim=True)
        return (deviations.square() * masses).sum(1).view(self.batch_shape).to(self.like.dtype)

    @cached_property
    def _curve(self) -> tuple[Tensor, Tensor]:
        points, masses = self._atoms
        return cell_edges(points), torch.cat([masses[:, :1] * 0, masses.cumsum(1)], 1)

    def _along(self, value: Any, known: Tensor, values: Tensor) -> Tensor:
        value = self._tensor(value).double()
        shape = torch.broadcast_shapes(value.shape, self.batch_shape)
        rows = torch.arange(len(known), device=known.device).view(self.batch_shape).expand(shape).flatten()
        order = rows.argsort(stable=True)
        result = interpolate(value.expand(shape).flatten()[order].view(len(known), -1), known, values)
        return result.flatten()[order.argsort()].view(shape).to(self.like.dtype)

    def cdf(self, value: Any) -> Tensor:
        return self._along(value, *self._curve)

    def icdf(self, value: Any) -> Tensor:
        return self._along(value, *reversed(self._curve))

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(
            self.like.new_empty(self.shape(torch.Size(sample_shape)), dtype=torch.float64).uniform_(
                generator=generator(self.like.device)
            )
        )
