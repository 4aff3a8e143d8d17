r"""Conditioning linear Gaussian equations :math:`x = Bx + b + S\epsilon` on each row's observed cells :math:`o`.

With the precision :math:`J = (I - B)^\top S^{-2} (I - B)` and :math:`h = (I - B)^\top S^{-2} b`, the missing cells
:math:`m` have the covariance :math:`J_{mm}^{-1}` and the mean :math:`J_{mm}^{-1} (h_m - J_{mo} x_o)`.
"""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from .levels import Levels


class GaussianPosterior:
    """Of x = offset + slopes . x[parents] + scale * noise, given the cells of `values` that are not NaN.

    Args:
        parents: (variables, slots), with d in an empty slot.
        slopes: Likewise, with 0 in an empty slot. In a network they may differ by row, along a last axis.
        offset: (variables, rows or 1), and so is `scale`.
        values: (variables, rows).
    """

    mean: Tensor
    log_volume: Tensor
    """(rows,): half the log-determinant of the missing cells' covariance."""

    def __init__(self, parents: Tensor, slopes: Tensor, offset: Tensor, scale: Tensor, values: Tensor) -> None:
        self.parents, self.slopes, self.offset, self.scale = parents, slopes, offset, scale
        self.missing = values.isnan()
        self.known = values.masked_fill(self.missing, 0)
        self.members = torch.cat([parents, torch.arange(len(parents), device=parents.device)[:, None]], 1)

    def residuals(self, x: Tensor) -> Tensor:
        padded = pad(x, (0, 0, 0, 1))
        return (x - self.offset - (torch.atleast_3d(self.slopes) * padded[self.parents]).sum(1)) / self.scale

    def log_evidence(self) -> Tensor:
        """(rows,). A Gaussian's integral is its peak times its volume."""
        peak = -0.5 * self.residuals(self.mean).square().sum(0) - self.scale.log().sum(0)
        return peak + self.log_volume - (~self.missing).sum(0).double() * math.log(2 * math.pi) / 2

    def variance(self) -> Tensor:
        """(variables, rows)."""
        raise NotImplementedError

    def family_covariance(self) -> Tensor:
        """(variables, slots + 1, slots + 1, rows): among each node's parents, and then itself."""
        raise NotImplementedError

    def deviations(self, noise: Tensor) -> Tensor:
        """Draws less the mean, from (variables, rows, count) standard normal noise."""
        raise NotImplementedError


class ForestPosterior(GaussianPosterior):
    """Gaussian belief propagation, in information form. The result is again a forest of equations."""

    def __init__(self, levels: Levels, *equations: Tensor) -> None:
        super().__init__(*equations)
        slope, self.levels = self.slopes.sum(1, keepdim=True), levels
        pull = slope * ~self.missing / self.scale.square()
        natural = torch.stack([pull * slope, pull * (self.known - self.offset)], 1)
        # A cell that is observed is a root of no spread: it passes nothing on.
        slope, variance = slope * self.missing, self.scale.square() * self.missing
        offset = torch.where(self.missing, self.offset, self.known)
        slopes, offsets, variances = map(levels.split, (slope, offset, variance))

        def send(level: int, sums: Tensor) -> Tensor:
            precision, weighted = sums.unbind(1)
            gain = slopes[level] / (1 + variances[level] * precision)
            return torch.stack([gain * slopes[level] * precision, gain * (weighted - precision * offsets[level])], 1)

        sums = levels.upward(torch.zeros_like(natural).index_add(0, levels.parent, natural), send)
        precision, weighted = levels.join(sums).unbind(1)
        shrink = 1 / (1 + variance * precision)
        self.slope, self.spread = slope * shrink, self.scale * shrink.sqrt()
        self.mean = self._sweep(self.slope, (offset + variance * weighted) * shrink)
        self.log_volume = (self.spread.log() * self.missing).sum(0)

    def _sweep(self, slope: Tensor, offset: Tensor) -> Tensor:
        slopes, offsets = self.levels.split(slope), self.levels.split(offset)
        return self.levels.downward(offsets[0], lambda level, x: torch.addcmul(offsets[level], slopes[level], x))

    def variance(self) -> Tensor:
        return self._sweep(self.slope.square(), self.spread.square() * self.missing)

    def family_covariance(self) -> Tensor:
        variance = self.variance()
        if not self.parents.shape[1]:
            return variance[:, None, None]
        above = pad(variance, (0, 0, 0, 1))[self.parents[:, 0]]
        return torch.stack([above, self.slope * above, self.slope * above, variance], 1).unflatten(1, (2, 2))

    def deviations(self, noise: Tensor) -> Tensor:
        return self._sweep(self.slope[:, :, None], (self.spread * self.missing)[:, :, None] * noise)


class NetworkPosterior(GaussianPosterior):
    """One Cholesky factorisation for each row, of the precision among that row's missing cells alone."""

    def __init__(self, *equations: Tensor) -> None:
        super().__init__(*equations)
        count = self.missing.sum(0)
        self.width = width = int(count.max()) + 1  # the last place takes the observed cells
        self.place = pad(
            torch.where(self.missing, self.missing.cumsum(0) - 1, width - 1), (0, 0, 0, 1), value=width - 1
        ).T
        self.places = self.place[:, self.members]
        contrast = pad(-torch.atleast_3d(self.slopes).permute(2, 0, 1), (0, 1), value=1.0) / self.scale.T[:, :, None]
        contrast = contrast * (self.places < width - 1)
        self.pairs = (self.places[..., None] * width + self.places[..., None, :]).flatten(1)
        products = (contrast[..., None] * contrast[..., None, :]).flatten(1)
        precision = contrast.new_zeros(len(count), width * width).scatter_add(1, self.pairs, products)
        self.is_used = torch.arange(width, device=count.device) < count[:, None]
        self.root = torch.linalg.cholesky_ex(precision.view(-1, width, width) + (~self.is_used).diag_embed()).L
        self.log_volume = -self.root.diagonal(dim1=1, dim2=2).log().sum(1)
        self.mean = self.known
        for _ in range(2):  # the second step recovers the digits that exact relations cost the first
            pulls = (contrast * self.residuals(self.mean).T[:, :, None]).flatten(1)
            gradient = pulls.new_zeros(len(count), width).scatter_add(1, self.places.flatten(1), pulls)
            half = torch.linalg.solve_triangular(self.root, gradient[:, :, None], upper=False)
            self.mean = self.mean - self._spread(half)[..., 0]

    def _spread(self, white: Tensor) -> Tensor:
        """From (rows, places, count) whitened values to (variables, rows, count)."""
        solved = torch.linalg.solve_triangular(self.root.mT, white, upper=True) * self.is_used[:, :, None]
        return solved.take_along_dim(self.place[:, :-1, None], 1).transpose(0, 1)

    def log_densities(self, x: Tensor) -> Tensor:
        """Terms like the (variables, rows, count) `x`. Over any independent group they sum to its log-density."""
        places = self.place[:, :-1, None].expand(-1, -1, x.shape[2])
        deviations = (x - self.mean[:, :, None]).where(self.missing[:, :, None], 0).transpose(0, 1)
        white = self.root.mT @ deviations.new_zeros(len(places), self.width, x.shape[2]).scatter_add(
            1, places, deviations
        )
        terms = self.root.diagonal(dim1=1, dim2=2).log()[:, :, None] - (white.square() + math.log(2 * math.pi)) / 2
        return (terms * self.is_used[:, :, None]).gather(1, places).transpose(0, 1)

    @cached_property
    def _covariance(self) -> Tensor:
        inverse = torch.linalg.solve_triangular(self.root, self.is_used.diag_embed().to(self.root), upper=False)
        return inverse.mT @ inverse

    def variance(self) -> Tensor:
        return self._covariance.diagonal(dim1=1, dim2=2).gather(1, self.place[:, :-1]).T

    def family_covariance(self) -> Tensor:
        return self._covariance.flatten(1).gather(1, self.pairs).T.unflatten(0, (*self.members.shape, -1))

    def deviations(self, noise: Tensor) -> Tensor:
        white = noise.new_zeros(noise.shape[1], self.width, noise.shape[2])
        places = self.place[:, :-1, None].expand(-1, -1, noise.shape[2])
        return self._spread(white.scatter_add(1, places, noise.transpose(0, 1)))
