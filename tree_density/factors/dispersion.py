r"""The scales of linear Gaussians given their means: a log-linear model of the squared residuals.

With :math:`\rho = r^2 / \sigma^2`, each step raises :math:`-\sum w (\log \sigma + \rho / 2)`, which is
concave in the coefficients of :math:`\log \sigma`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from .base import SMALLEST_SCALE, Batch, Expectation, weigh
from .layers import Linear
from .regression import TINY, whitening

_TOLERANCE = 1e-5  # nats a row, which is an error of 0.3% in a scale
_MAX_CONTEXT_STEPS = 20
_TIED = (10 * SMALLEST_SCALE) ** 2  # a variance that rounding explains
_MANY_ROWS = 100  # they give a scale to within 7%
_CHANCE = 3.0  # a context that does nothing passes the score test with probability below exp(-3)


@dataclass(frozen=True)
class Dispersion:
    """Conditional maximisation of the layer `log_scale`, in place."""

    log_scale: Linear
    ratios: Callable[[Batch, Tensor | None], Tensor]
    """The (nodes, rows) expected values of rho, under the layer's present state."""
    expect: Expectation
    prior_rows: float
    """How many imagined rows of the pooled variance each level gets."""
    fades: bool = False
    """Whether they fade away from a level of many rows, which they would widen if it were narrow."""

    def _imagined(self, count: Tensor, is_tied: Tensor) -> Tensor | float:
        if not self.fades:
            return self.prior_rows
        # However many rows are tied, they say nothing of how far the first one to differ will be.
        return self.prior_rows * (-count / _MANY_ROWS * ~is_tied).exp()

    def fit_levels(self, sweeps: int) -> None:
        """Greedy block coordinate ascent: each pass solves, at each node, the discrete parent that gains most."""
        bias, effects, offsets = self.log_scale.bias[:, 0], self.log_scale.effects, self.log_scale.offsets
        assert effects is not None
        effects, slots = effects[:, 0], offsets.shape[1]
        slot = (torch.arange(effects.shape[1], device=offsets.device) >= offsets).sum(1) - 1

        def by_slot(values: Tensor) -> Tensor:
            return values.new_zeros(len(values), slots).scatter_add_(1, slot, values)

        for _ in range(sweeps * slots):
            count, scatter = self.expect(self._level_sums)
            total = (count.sum(1, keepdim=True) / slots).clamp(min=TINY)
            scatter = scatter * (2 * effects.double()).exp()  # as if the level had no effect
            pooled = (by_slot(scatter) / total).clamp(min=TINY).gather(1, slot)
            imagined = self._imagined(count, scatter * (2 * bias).exp() < _TIED * count)
            variance = ((scatter + imagined * pooled) / (count + imagined)).where(count > TINY, pooled)
            step = variance.log() / 2 - effects
            # A step that is the same at every level would be a gain for every parent, so it is left out.
            gains = by_slot(count * step.square()) / total - (by_slot(count * step) / total).square()
            best = gains.argmax(1, keepdim=True)
            effects.copy_(((variance / pooled).log() / 2).where(slot == best, effects))
            bias += pooled.gather(1, offsets[:, :, 0].gather(1, best)).log() / 2
            if slots == 1 or gains.max() < _TOLERANCE:
                break

    def _level_sums(self, batch: Batch, covariance: Tensor | None) -> tuple[Tensor, Tensor]:
        assert self.log_scale.effects is not None
        positions, ratios = self.log_scale.positions(batch.given.codes), self.ratios(batch, covariance)
        weights = ratios.new_ones(()) if batch.weights is None else batch.weights.double()
        count, scatter = ratios.new_zeros(2, *self.log_scale.effects[:, 0].shape)
        ratios *= weights
        for levels in positions.unbind(1):
            count.scatter_add_(1, levels, weights.expand_as(ratios))
            scatter.scatter_add_(1, levels, ratios)
        return count, scatter

    def fit_context(self) -> bool:
        r"""Solve the bias and the weights of the context, and return whether that changed them much.

        With :math:`z = (1, c)`, :math:`A = \sum w z z^T` and :math:`B = \sum w \rho z z^T`, the step
        :math:`\frac12 \log(A^{-1} B) e_0` ascends. It is exact for a one-hot context, where Newton's
        method would need many passes to reach a narrow level.
        """
        bias, weight = self.log_scale.bias[:, 0], self.log_scale.weight
        assert weight is not None
        gram, score, squares = self.expect(self._context_sums)
        count = gram[:, :1, 0].clamp(min=TINY)
        mean = (score[:, :1] / count).clamp(min=TINY)
        bias += mean.log() / 2
        basis = whitening(gram)
        trust = torch.ones_like(count)
        if self.prior_rows:
            # Koenker's form of the Breusch-Pagan test, which heavy tails do not fool, and then James-Stein shrinkage.
            explained = ((score / mean - gram[:, 0])[:, None] @ basis).square().sum(2)
            evidence = explained / (squares / count / mean.square() - 1).clamp(min=1e-3)
            freedom = (basis.any(1).sum(1, keepdim=True) - 1).clamp(min=1)
            bound = freedom + 2 * (_CHANCE * freedom).sqrt() + 2 * _CHANCE  # Laurent and Massart's, for chi-squared
            trust = (1 - freedom / evidence).where(evidence > bound, 0)
            if not trust.any():
                return False
        # The regression of the squared residuals on z: for a one-hot context, each level's variance.
        variances = (basis @ (basis.mT @ (score / mean * (2 * bias).exp())[:, :, None])).mT
        change = trust * self._ascend(gram, basis, variances, trust > 0)
        bias += change[:, :1]
        weight[:, 0] += change[:, 1:]
        return bool((change[:, None] @ gram @ change[:, :, None] > _TOLERANCE * count[:, None]).any())

    def _ascend(self, gram: Tensor, basis: Tensor, variances: Tensor, is_active: Tensor) -> Tensor:
        """The best change to the coefficients of z. A step that does not gain is halved."""
        count, intercept = gram[:, :1, 0], basis.mT @ gram[:, :, :1]  # e_0, in the basis in which A = I
        change, step = torch.zeros_like(gram[:, 0]), torch.zeros_like(gram[:, 0])
        best = torch.full_like(count, -math.inf)
        for _ in range(_MAX_CONTEXT_STEPS):
            trial = change + step
            (weighted,) = self.expect(partial(self._trial_sums, trial, basis, variances))
            objective = -(trial * gram[:, 0]).sum(1, keepdim=True) - weighted[:, :1, 0] / 2
            gains = (objective >= best) & weighted.isfinite().flatten(1).all(1, keepdim=True)
            change, best = trial.where(gains, change), objective.where(gains, best)
            spectrum, axes = torch.linalg.eigh(basis.mT @ weighted.where(gains[:, None], gram) @ basis)
            # Rounding hides eigenvalues far below the largest; the next step finds them.
            spectrum = spectrum.maximum(1e-12 * spectrum[:, -1:]).clamp(min=TINY)
            ascent = (basis @ (axes @ (spectrum.log()[:, :, None] * (axes.mT @ intercept))))[:, :, 0] / 2
            step = ascent.where(gains, step / 2) * is_active
            if ((step[:, None] @ gram @ step[:, :, None])[:, 0] <= _TOLERANCE * count).all():
                break
        return change

    def _features(self, batch: Batch) -> Tensor:
        assert self.log_scale.weight is not None
        return pad(batch.given.inputs[:, -self.log_scale.weight.shape[2] :].double(), (0, 0, 1, 0), value=1.0)

    def _context_sums(self, batch: Batch, covariance: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        features, ratios = self._features(batch), self.ratios(batch, covariance)
        weighted = weigh(features, batch.weights)
        squares = weigh(ratios.square(), batch.weights).sum(1, keepdim=True)
        return weighted @ features.mT, (weighted @ ratios[:, :, None])[:, :, 0], squares

    def _trial_sums(
        self, change: Tensor, basis: Tensor, variances: Tensor, batch: Batch, covariance: Tensor | None
    ) -> tuple[Tensor]:
        """B, as it would be after a `change` to the coefficients."""
        features, ratios = self._features(batch), self.ratios(batch, covariance)
        if self.prior_rows:
            # A row's leverage is one over the size of its level, if the context is one-hot.
            leverage = (basis.mT @ features).square().sum(1).clamp(min=TINY)
            imagined = leverage * self._imagined(1 / leverage, (variances @ features)[:, 0].abs() < _TIED)
            ratios = (ratios + imagined) / (1 + imagined)
        ratios = ratios * (-2 * change[:, None] @ features)[:, 0].clamp(max=300).exp()
        return (weigh(features, weigh(ratios, batch.weights)) @ features.mT,)
