"""Grids for quadrature: their weights, a test of whether they resolve a density, and their refinement."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from .states import IMPOSSIBLE


class Grids(NamedTuple):
    """(grids, size) float64 tensors. A discrete variable's points are its codes, padded with no weight."""

    points: Tensor
    log_weights: Tensor

    @classmethod
    def through(cls, controls: Tensor) -> "Grids":
        """The trapezoid rule along a cubic B-spline, from `size + 2` increasing control points.

        On a smooth map of evenly spaced points, that rule converges faster than any power of the spacing.
        """
        before, here, after = controls[:, :-2], controls[:, 1:-1], controls[:, 2:]
        points = here + ((before - here) + (after - here)) / 6
        return cls(points.cummax(1).values, ((after - before) / 2).clamp(min=1e-300).log())

    def with_codes(self, levels: Tensor) -> "Grids":
        """These grids, but with codes for each variable that has some `levels`."""
        codes, levels = torch.arange(self.points.shape[1], device=levels.device), levels[:, None]
        return Grids(
            torch.where(levels > 0, codes.minimum(levels - 1), self.points),
            torch.where(levels > 0, (codes >= levels) * IMPOSSIBLE, self.log_weights),
        )

    def select(self, chosen: Tensor) -> "Grids":
        return Grids(self.points[chosen], self.log_weights[chosen])

    def refined(self, masses: Tensor, size: int) -> "Grids":
        """New grids of `size` points, dense where the density that gave these `masses` changes most."""
        root = (masses / self.log_weights.exp().clamp(min=1e-300)).sqrt()
        widths = self.points.diff()
        change = widths * root.diff().square() + 0.002 * (masses[:, 1:] + masses[:, :-1])
        share = max_pool1d(change[:, None] ** (1 / 3), 3, 1, 1)[:, 0].nan_to_num(0, 0, 0)
        # A fifth of the points follow the old grid, which keeps the tails in view.
        share = share / share.sum(1, keepdim=True).clamp(min=1e-300) + 0.25 / share.shape[1]
        cumulative = torch.cat([share[:, :1] * 0, share.cumsum(1)], 1)
        targets = torch.linspace(0, 1, size + 2, dtype=share.dtype, device=share.device) * cumulative[:, -1:]
        controls = interpolate(targets, cumulative, self.points)
        reach = 100 * (self.points[:, -1] - self.points[:, 0])
        controls[:, 0] -= reach * (masses[:, 0] > 1e-4)  # mass at an end may mean that more lies beyond it
        controls[:, -1] += reach * (masses[:, -1] > 1e-4)
        return Grids.through(controls)


def roughness(masses: Tensor) -> Tensor:
    """The typical amplitude of each row near the grid's highest frequency, which bounds its error of quadrature.

    At that very frequency it is the difference between the sums over the even and the odd points.
    """
    spectrum = torch.view_as_real(torch.fft.rfft(masses)[:, masses.shape[1] * 3 // 8 :])
    return spectrum.square().sum(2).mean(1).sqrt()


def cell_edges(points: Tensor) -> Tensor:
    """Each point stands for the stretch between the midpoints to its neighbours."""
    return torch.cat([points[:, :1], (points[:, 1:] + points[:, :-1]) / 2, points[:, -1:]], 1)


def interpolate(x: Tensor, known: Tensor, values: Tensor) -> Tensor:
    """Piecewise linear interpolation along the last axis, which is constant beyond the `known` points."""
    upper = torch.searchsorted(known.contiguous(), x.detach().contiguous()).clamp(1, known.shape[-1] - 1)
    left, right = known.gather(-1, upper - 1), known.gather(-1, upper)
    along = ((x - left) / (right - left).clamp(min=torch.finfo(x.dtype).tiny)).clamp(0, 1)
    return values.gather(-1, upper - 1).lerp(values.gather(-1, upper), along)
