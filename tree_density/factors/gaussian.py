"""Continuous nodes that are Gaussian about a linear function of their parents."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.distributions import Normal

from .base import SMALLEST_SCALE, Batch, Factor, Given, Shape
from .layers import Linear
from .regression import moments, regress

LOG_ROOT_TAU = 0.5 * math.log(2 * math.pi)


class LinearGaussian(Factor):
    """The mean is linear in the continuous parents and the context, and each discrete parent shifts it.

    The log-scale is linear in the context, and each discrete parent shifts that too.
    """

    cost = 4

    def __init__(self, shape: Shape, fixed: bool = False) -> None:
        super().__init__(shape)
        self.slots = shape.inputs - shape.context_size
        self.loc = Linear.of(shape, 1, fixed)
        self.log_scale = Linear(shape.nodes, shape.context_size, 1, shape.parent_levels, fixed)

    def loc_and_log_scale(self, given: Given) -> tuple[Tensor, Tensor]:
        if self.log_scale.weight is None and self.log_scale.effects is None:
            return self.loc(*given)[:, 0], self.log_scale.bias[:, 0]
        return self.loc(*given)[:, 0], self.log_scale(given.inputs[:, self.slots :], given.codes)[:, 0]

    def forward(self, given: Given) -> Normal:
        loc, log_scale = self.loc_and_log_scale(given)
        return Normal(loc, log_scale.exp(), validate_args=False)

    def log_prob(self, value: Tensor, given: Given) -> Tensor:
        return normal_log_prob(value, *self.loc_and_log_scale(given))

    def residual(self, value: Tensor, given: Given) -> tuple[Tensor, Tensor]:
        """The standardised residual, and the logarithm of its slope in `value`."""
        loc, log_scale = self.loc_and_log_scale(given)
        return (value - loc) * torch.exp(-log_scale), (-log_scale).expand_as(value)

    def from_noise(self, noise: Tensor, given: Given) -> Tensor:
        loc, log_scale = self.loc_and_log_scale(given)
        return torch.addcmul(loc, log_scale.exp(), noise)

    @property
    def is_exact(self) -> Tensor:
        """Which nodes are constants, or linear functions of their parents up to rounding."""
        return self.log_scale.bias[:, 0, 0] < math.log(2 * SMALLEST_SCALE)

    def start(self, batch: Batch) -> None:
        self.solve([batch], None, lambda *_: None, shrink=True)

    def solve(
        self, batches: Iterable[Batch], smoothing: float | None, add: Callable[..., None], shrink: bool = False
    ) -> None:
        """Fit in closed form, reading `batches` twice if there are discrete parents. `add` is as for a table."""
        add(sums := moments(self.loc, batches))
        variance = self.solve_moments(sums, smoothing, shrink)
        if self.log_scale.effects is not None:
            self._solve_level_scales(batches, variance, 1.0 if smoothing is None else smoothing, add)

    def solve_moments(self, sums: Tensor, smoothing: float | None, shrink: bool = False) -> Tensor:
        """Set the mean and the pooled variance from the result of `moments`, and return that variance."""
        features = sums.shape[1] - 2
        # Least squares overfits badly with fewer than about ten rows a coefficient.
        shrink |= smoothing != 0 and features > 1 and float(sums[:, 0, 0].min()) < 10 * features
        coefficients, variance = regress(sums, shrink)
        self.assign(coefficients, variance)
        return variance

    def assign(self, coefficients: Tensor, variance: Tensor) -> None:
        self.loc.assign(coefficients[:, None])
        self.log_scale.bias.copy_(variance.clamp(min=SMALLEST_SCALE**2).log()[:, None, None] / 2)

    def _solve_level_scales(
        self, batches: Iterable[Batch], variance: Tensor, smoothing: float, add: Callable[..., None]
    ) -> None:
        """Give each level the variance of its rows and of `smoothing` imagined ones of pooled variance."""
        effects, slots = self.log_scale.effects, self.log_scale.offsets.shape[1]
        assert effects is not None
        count, scatter = torch.zeros(2, *effects[:, 0].shape, dtype=torch.float64, device=effects.device)
        for value, given, weights in batches:
            positions = self.log_scale.positions(given.codes)
            squares = (value[:, None] - self.loc(*given)).double().square()
            ones = torch.ones_like(squares) if weights is None else weights.unsqueeze(-2).expand_as(squares)
            for total, part in (count, ones), (scatter, ones * squares):
                total.scatter_add_(1, positions.flatten(1), part.expand_as(positions).flatten(1))
        add(count, scatter)
        pooled = variance.clamp(min=SMALLEST_SCALE**2)[:, None]
        own = torch.where(count > 0, (scatter + smoothing * pooled) / (count + smoothing), pooled)
        # An empty slot has one level, which holds every row. The parents in the others share the credit.
        informative = count < count.sum(1, keepdim=True) / slots * (1 - 1e-9)
        parents = ((count * informative).sum(1) / count.sum(1) * slots).clamp(min=1)
        ratio = own.clamp(min=SMALLEST_SCALE**2) / pooled
        effects[:, 0] = ratio.log() * informative / (2 * parents[:, None])


def normal_log_prob(value: Tensor, loc: Tensor, log_scale: Tensor) -> Tensor:
    residual = (value - loc) * torch.exp(-log_scale)
    return torch.addcmul(-LOG_ROOT_TAU - log_scale, residual, residual, value=-0.5)


def noise_log_prob(noise: Tensor) -> Tensor:
    """The log-density of standard normal vectors, which lie along the last axis."""
    return -0.5 * noise.square().sum(-1) - noise.shape[-1] * LOG_ROOT_TAU
