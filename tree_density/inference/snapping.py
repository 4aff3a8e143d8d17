"""Grids for quadrature, fitted to variables that have bounds, a lattice of recorded values, or atoms.

Each cell of a continuous grid is cut to the bounds, and stands for the lattice points inside it. The sum is then exact
where the grid is finer than the lattice, and is the grid's own rule where it is far coarser. The lattice's two ends,
which hold the tails, and then the atoms, follow the cells as points of their own.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from ..domain import Domains
from .grids import Grids, cell_edges, roughness
from .states import IMPOSSIBLE


class Snapped(NamedTuple):
    """Each tensor has a row for each variable. Where none has a domain, `states` are simply `grids`."""

    grids: Grids
    """The continuous grids, of `size` points."""
    states: Grids
    """The points that are summed over: `size` cells, and then the ends and the atoms. An empty cell has no weight."""
    is_spread: Tensor
    """(variables, states): the points that stand for other values too. Only they can give an error."""
    domains: Domains | None = None

    @classmethod
    def of(cls, grids: Grids, levels: Tensor, domains: Domains | None) -> "Snapped":
        """A variable that has some `levels` gets its codes."""
        grids, is_continuous = grids.with_codes(levels), levels[:, None] == 0
        if domains is None or not domains.restricts.any():
            return cls(grids, grids, is_continuous.expand_as(grids.points))
        domains = domains._replace(atoms=domains.atoms[:, : int(domains.atoms.isfinite().sum(1).max())])
        edges, step = _edges(grids, domains), domains.step
        widths = edges.diff()
        is_spread = (widths > 1.5 * step) & is_continuous
        # This shift from the middle cancels the leading error of the midpoint rule on an uneven grid.
        shift = -pad(grids.points.diff(n=2), (1, 1)) / 12 * (1 - (step / widths).square())
        points = edges[:, :-1] + widths / 2 + shift.where(is_spread, 0).clamp(-widths / 4, widths / 4)
        weights = widths * (widths > step / 2)

        ends, atoms = torch.cat(domains[:2], 1), domains.atoms
        is_end = ends.isfinite() & pad(domains.high - domains.low > step / 2, (1, 0), value=True)
        measures = torch.cat([step * is_end, domains.measure(atoms) * atoms.isfinite()], 1)
        own_points = torch.cat([ends, atoms], 1).where(measures > 0, points[:, points.shape[1] // 2, None])
        points = torch.cat([points.where(domains.restricts, grids.points), own_points], 1)
        log_weights = torch.cat([weights.log().where(domains.restricts, grids.log_weights), measures.log()], 1)
        states = Grids(points, log_weights.clamp(min=IMPOSSIBLE))
        return cls(grids, states, pad(is_spread, (0, measures.shape[1])), domains)

    @property
    def size(self) -> int:
        return self.grids.points.shape[1]

    def select(self, chosen: Tensor) -> "Snapped":
        grids = self.grids.select(chosen)
        if self.domains is None:
            return Snapped(grids, grids, self.is_spread[chosen, :1].expand_as(grids.points))
        return Snapped(grids, self.states.select(chosen), self.is_spread[chosen], self.domains.select(chosen))

    def stretches(self) -> Tensor:
        """(variables, states, 2): the two edges of each state. They meet at one that stands only for itself."""
        edges, points = _edges(self.grids, self.domains), self.states.points
        edges = pad(edges, (0, points.shape[1] - self.size)).unfold(1, 2, 1)
        return edges.where(self.is_spread[:, :, None], points[:, :, None])

    def draw(self, states: Tensor, shares: Tensor) -> Tensor:
        """For (variables, count) states, the values that lie these `shares` of the way through them."""
        low, high = self.stretches().take_along_dim(states[:, :, None], 1).unbind(2)
        values = low.lerp(high, shares)
        if self.domains is None:
            return values
        return self.domains.nearest(values).where(self.is_spread.gather(1, states), values)

    def state_of(self, values: Tensor) -> Tensor:
        """The states that stand for (variables, count) values."""
        states = torch.searchsorted(_edges(self.grids, self.domains)[:, 1:-1].contiguous(), values)
        if (domains := self.domains) is None:
            return states
        states = states.masked_fill((values > domains.high - domains.step / 2) & (domains.step > 0), self.size + 1)
        states = states.masked_fill((values < domains.low + domains.step / 2) & (domains.step > 0), self.size)
        atom = domains.atom_at(values)
        return torch.where(atom > 0, self.size + 1 + atom, states)

    def unsnapped(self, masses: Tensor) -> Tensor:
        """From the masses of the states, those that the continuous grids' cells would have at the same density."""
        if self.domains is None:
            return masses
        points, log_weights = (field[:, : self.size] for field in self.states)
        density = masses[:, : self.size] * (-log_weights).exp().where(log_weights > IMPOSSIBLE, 0)
        even = Grids.through(pad(self.grids.points[:, None], (1, 1), "replicate")[:, 0])
        slope = pad((density[:, 2:] - density[:, :-2]) / (points[:, 2:] - points[:, :-2]), (1, 1))
        density = density + (slope * (even.points - points)).where(self.is_spread[:, : self.size], 0).nan_to_num(
            0, 0, 0
        )
        return (density.clamp(min=0) * even.log_weights.exp()).where(self.domains.restricts, masses[:, : self.size])

    def error(self, masses: Tensor) -> Tensor:
        """About how far each sum of `masses` may be off, because its grid is too coarse."""
        if self.domains is None:
            return roughness(masses) * self.is_spread[:, 0]
        even, is_spread = self.unsnapped(masses), self.is_spread[:, : self.size]
        # A jump at a bound or an empty cell is no error. The spectrum is read elsewhere, through a short filter.
        is_empty = (self.states.log_weights[:, None, : self.size] <= IMPOSSIBLE).float()
        is_near_jump = max_pool1d(is_empty, 9, 1, 4)[:, 0] > 0
        ripple = pad(even.diff(n=4), (2, 2)) / 14 * (is_spread & ~is_near_jump)
        by_midpoints = (masses[:, : self.size].square() * (is_spread & is_near_jump)).sum(1) / 12
        return roughness(ripple.where(self.domains.restricts, even * is_spread)) + by_midpoints


def _edges(grids: Grids, domains: Domains | None) -> Tensor:
    """Of the cells. They lie halfway between lattice points, and leave out the lattice's ends."""
    edges = cell_edges(grids.points)
    if domains is None:
        return edges
    half = domains.step / 2
    return (domains.on_grid(edges + half) - half).clamp(domains.low + half, domains.high - half)
