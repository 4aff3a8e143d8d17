"""Continuous nodes that are Gaussian about a linear function of their parents."""

import math

import torch
from torch import Tensor
from torch.distributions import Normal
from torch.nn.functional import pad

from .base import SMALLEST_SCALE, Batch, Expectation, Factor, Given, Shape, Statistic
from .dispersion import Dispersion
from .layers import Linear
from .regression import TINY, Regression, moment_blocks, moments, regress

LOG_ROOT_TAU = 0.5 * math.log(2 * math.pi)
_LOG_SCALES = math.log(SMALLEST_SCALE), 30.0  # the range in which squares are finite in float32
_ROWS_PER_COEFFICIENT = 10  # with fewer, least squares overfits badly
_MAX_SWEEPS = 8
_SETTLED = 0.2  # least squares loses under a fifth of its efficiency to such errors in the log-scales


class LinearGaussian(Factor):
    """The mean is linear in the continuous parents and the context, and each discrete parent shifts it.

    The log-scale is linear in the context, and each discrete parent shifts that too.
    """

    cost = 4

    def __init__(self, shape: Shape, fixed: bool = False) -> None:
        super().__init__(shape)
        self.slots, self.is_mixed = shape.inputs - shape.context_size, shape.components > 1
        self.loc = Linear.of(shape, 1, fixed)
        self.log_scale = Linear(shape.nodes, shape.context_size, 1, shape.parent_levels, fixed)

    def _log_scale(self, given: Given) -> Tensor:
        if self.log_scale.weight is None and self.log_scale.effects is None:
            return self.log_scale.bias[:, 0]
        log_scale = self.log_scale(given.inputs[:, self.slots :], given.codes)[:, 0]
        # A context can lie anywhere, and the scale is exponential in it.
        return log_scale if self.log_scale.weight is None else log_scale.clamp(*_LOG_SCALES)

    def loc_and_log_scale(self, given: Given) -> tuple[Tensor, Tensor]:
        return self.loc(*given)[:, 0], self._log_scale(given)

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

    @property
    def has_closed_form(self) -> bool:
        return type(self) is LinearGaussian  # a subclass may have changed the density

    def start(self, batch: Batch) -> None:
        """A cautious fit for a network to correct: ridge regression, with a scale that ignores the context."""

        def expect(statistic: Statistic) -> tuple[Tensor, ...]:
            return statistic(batch, None)

        for term in self.log_scale.terms:
            term.zero_()
        self._assign(fit := regress(moments(*moment_blocks(self.loc, batch, None)), shrink=True))
        if self.log_scale.effects is not None:
            Dispersion(self.log_scale, self._ratios, expect, 1.0).fit_levels(sweeps=1)
            self._widen(fit)
        if batch.value.dtype == torch.float64:
            self._resolve(batch)

    def _resolve(self, batch: Batch) -> None:
        """Moments lose a scale under the smallest, which residuals in float64 still show: seconds among years."""
        is_exact = self.is_exact
        shortfall = self.residual(batch.value, batch.given)[0].square().mean(1).log() / 2
        is_resolved = is_exact & (shortfall > math.log(SMALLEST_SCALE)) & (shortfall < 0)
        self.log_scale.bias.add_(shortfall.where(is_resolved, 0)[:, None, None])

    def maximise(self, expect: Expectation, smoothing: float | None) -> None:
        """Conditional maximisation: least squares weighted by the present precisions, and then the scales.

        A constant scale takes one pass, and gives the maximum. One discrete parent takes two, and further
        calls approach the maximum. Other cases repeat the cycle while the precisions change much.
        """
        if len(self.log_scale.terms) == 1:
            self._assign(self._regress(expect, smoothing))
            return
        is_simple = self.log_scale.weight is None and self.log_scale.offsets.shape[1] == 1
        for _ in range(1 if is_simple or self.is_mixed else _MAX_SWEEPS):
            before = torch.cat(self.log_scale.terms[1:], 2)
            fit = self._regress(expect, smoothing)
            self.loc.assign(fit.coefficients[:, None])
            self._maximise_scales(expect, smoothing)
            self._widen(fit)
            if (torch.cat(self.log_scale.terms[1:], 2) - before).abs().max() < _SETTLED:
                break

    def _regress(self, expect: Expectation, smoothing: float | None) -> Regression:
        *blocks, count = expect(self._weighted_moments)
        sums = moments(*blocks)
        features = sums.shape[1] - 2
        shrink = smoothing != 0 and features > 1 and float(count.min()) < _ROWS_PER_COEFFICIENT * features
        precision = (sums[:, 0, 0] / count).where(count > TINY, 1)
        return regress(sums / precision[:, None, None], shrink)  # cross-validation needs the true number of rows

    def _maximise_scales(self, expect: Expectation, smoothing: float | None) -> None:
        # A mixture's likelihood has no bound without its prior, and its EM will soon call again.
        fades, sweeps = smoothing is None and not self.is_mixed, 1 if self.is_mixed else _MAX_SWEEPS
        scales = Dispersion(self.log_scale, self._ratios, expect, 1.0 if smoothing is None else smoothing, fades)
        weight, effects = self.log_scale.weight, self.log_scale.effects
        if weight is not None and smoothing != 0:
            weight.zero_()  # the context must show afresh that it matters
        for _ in range(sweeps):
            if effects is not None:
                scales.fit_levels(sweeps)
            if weight is None or not scales.fit_context() or effects is None:
                break

    def _assign(self, fit: Regression) -> None:
        self.loc.assign(fit.coefficients[:, None])
        self.log_scale.bias.copy_(fit.variance.clamp(min=SMALLEST_SCALE**2).log()[:, None, None] / 2)

    def _widen(self, fit: Regression) -> None:
        """Turn scales of the training rows' residuals into those to expect on new rows."""
        optimism = (fit.variance + SMALLEST_SCALE**2) / (fit.training_variance + SMALLEST_SCALE**2)
        self.log_scale.bias.add_(optimism.log()[:, None, None] / 2)

    def _weighted_moments(self, batch: Batch, covariance: Tensor | None) -> tuple[Tensor, ...]:
        """The blocks of moments, with each row weighted by its precision, and then the count of the rows."""
        if len(self.log_scale.terms) == 1:
            blocks = moment_blocks(self.loc, batch, covariance)
            return *blocks, blocks[0][:, 0, 0].clone()
        precisions = self._precisions(self._cast(batch.given))
        weights = precisions.new_ones(precisions.shape[1]) if batch.weights is None else batch.weights
        count = weights.double().sum(-1).expand(len(precisions)).clone()
        return *moment_blocks(self.loc, batch._replace(weights=precisions.mul_(weights)), covariance), count

    def _ratios(self, batch: Batch, covariance: Tensor | None) -> Tensor:
        """The expected squares of the standardised residuals."""
        given = self._cast(batch.given)
        squares = (batch.value - self.loc(*given)[:, 0]).double().square_()
        if covariance is not None:
            slopes = squares[:, :0] if self.loc.weight is None else self.loc.weight[:, 0, : self.slots].double()
            contrast = pad(slopes, (0, 1), value=-1.0)
            squares += torch.einsum("nijr,nij->nr", covariance.double(), contrast[:, :, None] * contrast[:, None])
        return squares.clamp_(min=SMALLEST_SCALE**2).mul_(self._precisions(given))

    def _precisions(self, given: Given) -> Tensor:
        if self.log_scale.weight is None and self.log_scale.effects is not None and given.codes.shape[1] == 1:
            # One exponential for each level, and not for each row.
            log_scales = (self.log_scale.bias + self.log_scale.effects)[:, 0].double()
            return (-2 * log_scales).exp().gather(1, given.codes[:, 0].long())
        return (-2 * self._log_scale(given).double()).exp_()

    def _cast(self, given: Given) -> Given:
        """Posterior means come in float64, whatever the parameters are."""
        return given._replace(inputs=given.inputs.to(self.loc.bias.dtype))


def normal_log_prob(value: Tensor, loc: Tensor, log_scale: Tensor) -> Tensor:
    residual = (value - loc) * torch.exp(-log_scale)
    return torch.addcmul(-LOG_ROOT_TAU - log_scale, residual, residual, value=-0.5)


def noise_log_prob(noise: Tensor) -> Tensor:
    """The log-density of standard normal vectors, which lie along the last axis."""
    return -0.5 * noise.square().sum(-1) - noise.shape[-1] * LOG_ROOT_TAU
