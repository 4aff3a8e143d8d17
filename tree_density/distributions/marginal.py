"""The distribution of one continuous variable, where it is not simply Gaussian."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import pad

from ..evaluation.support import cell_support
from ..inference.grids import cell_edges, interpolate
from ..queries.query import Query
from ..randomness import generator
from .copying import Copyable


class Marginal(Copyable, dist.TorchDistribution):
    """It has `log_prob`, `sample`, `mean`, `variance`, `cdf` and `icdf`, with the accuracy of its engine."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}

    def __init__(self, query: Query, node: int, log_prob: Callable[[Tensor], Tensor]) -> None:
        self.query, self.node, self._log_prob, self.like = query, node, log_prob, query.loc
        domain = query.model.layout.schema.domains_of([node], query.loc.device)
        self._domain = domain._replace(zero=query.loc[node].detach().double().view(1, 1))  # values were standardised
        super().__init__(query.shape, validate_args=False)

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        return cell_support(self.query.model.layout.schema, self.node)

    def _tensor(self, value: Any) -> Tensor:
        return value.to(self.like.device) if isinstance(value, Tensor) else self.like.new_tensor(value)

    def log_prob(self, value: Any) -> Tensor:
        value = self._tensor(value)
        is_node = torch.arange(len(self.like), device=value.device) == self.node
        return self._log_prob(torch.where(is_node, value[..., None], torch.nan))

    @cached_property
    def _atoms(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query.atoms(self.node)

    @property
    def mean(self) -> Tensor:
        points, masses, _ = self._atoms
        return (points * masses).sum(1).view(self.batch_shape).to(self.like.dtype)

    @property
    def variance(self) -> Tensor:
        points, masses, _ = self._atoms
        deviations = points - (points * masses).sum(1, keepdim=True)
        return (deviations.square() * masses).sum(1).view(self.batch_shape).to(self.like.dtype)

    @cached_property
    def _curve(self) -> tuple[Tensor, Tensor, Tensor]:
        """(rows, knots): increasing values, and the masses up to each: those that are spread, and those at points."""
        points, masses, edges = self._atoms
        between, is_alone = cell_edges(points).unfold(1, 2, 1), (self._domain.step > 0) | (self._atom_at(points) > 0)
        edges = edges.where(~edges.isnan(), between.where(~is_alone[:, :, None], points[:, :, None]))
        widths, (knots, order) = edges.diff()[:, :, 0], edges.mT.flatten(1).sort(dim=1, stable=True)
        density = masses / widths.where(widths > 0, math.inf)
        slopes = torch.cat([density, -density], 1).gather(1, order).cumsum(1).clamp(min=0)
        jumps = pad(masses * (widths <= 0), (masses.shape[1], 0)).gather(1, order)
        spread, at_points = pad((slopes[:, :-1] * knots.diff()).cumsum(1), (1, 0)), jumps.cumsum(1)
        total = spread[:, -1:] + at_points[:, -1:]
        return knots, spread / total, at_points / total

    def _atom_at(self, values: Tensor) -> Tensor:
        return self._domain.atom_at(values.reshape(1, -1)).view_as(values)

    def _by_row(self, value: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` maps (rows, count) values."""
        value, size = self._tensor(value).double(), self.batch_shape.numel()
        shape = torch.broadcast_shapes(value.shape, self.batch_shape)
        rows = torch.arange(size, device=value.device).view(self.batch_shape).expand(shape).flatten()
        order = rows.argsort(stable=True)
        result = function(value.expand(shape).flatten()[order].view(size, -1))
        return result.flatten()[order.argsort()].view(shape).to(self.like.dtype)

    def cdf(self, value: Any) -> Tensor:
        def below(values: Tensor) -> Tensor:
            (knots, spread, at_points), domain = self._curve, self._domain
            reach = values + domain.rounding(values).nan_to_num(0, 0, 0)
            passed = torch.searchsorted(knots, reach.detach().contiguous(), right=True)
            edge = torch.where(domain.step > 0, domain.on_grid(reach - domain.step / 2) + domain.step / 2, values)
            return interpolate(edge, knots, spread) + pad(at_points, (1, 0)).gather(1, passed)

        return self._by_row(value, below)

    def icdf(self, value: Any) -> Tensor:
        def quantiles(shares: Tensor) -> Tensor:
            knots, spread, at_points = self._curve
            values = interpolate(shares, spread + at_points, knots).view(1, -1)
            return self._domain.exact(values, self._atom_at(values)).view_as(shares)

        return self._by_row(value, quantiles)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(
            self.like.new_empty(self.shape(torch.Size(sample_shape)), dtype=torch.float64).uniform_(
                generator=generator(self.like.device)
            )
        )
