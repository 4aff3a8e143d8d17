"""Continuous nodes with a conditional normalising flow: any skew, modes, spread and tails."""

import math
from typing import Any

import torch
from torch import Tensor

from .base import NARROW, OPEN, Batch, Given, Interval, Shape
from .gaussian import LinearGaussian
from .marginal_transform import Curve, MarginalTransform, choose, identity
from .mixture import Mixture
from .neural import NetworkFactor
from .transform_fitting import fit_transform

# The starting mixture is a standard normal to within 1e-4 nats. Its components differ, so that they can
# move apart, and the last is wide and rare, so that no outlier is too surprising.
_LOCS = (-1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 0.0)
_WEIGHTS = (0.0100, 0.0775, 0.2404, 0.3440, 0.2404, 0.0775, 0.0100, 0.0002)
_SCALES = (0.8232,) * 7 + (3.0,)
_WILD = 6.0
_WIDEST = 2.5  # in normal scores. Past the data a value grows exponentially in its score, so a wider component is wild.


class Flow(NetworkFactor):
    """Four increasing maps take a value to standard normal noise.

    1. `trend` removes a linear function of the parents, at nodes where that fits better than not.
    2. `warp`, a marginal transform, takes what is left to normal scores.
    3. `copula` removes a linear function of the parents' normal scores.
    4. The distribution function of a Gaussian mixture, set by a network of the parents, does the rest.

    The first three are fitted in closed form, and include the linear Gaussian and the Gaussian copula.
    """

    mass_parts = 5
    widest: Tensor
    """The most that the log-scale of a component can be."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, outputs=3 * len(_LOCS), linear_outputs=1)
        self.trend = LinearGaussian(shape, fixed=True)
        self.warp = MarginalTransform(shape.nodes)
        self.copula = LinearGaussian(shape, fixed=True)
        self.register_buffer("widest", torch.full((shape.nodes, 1, 1), 9.0))
        origin = [*map(math.log, _WEIGHTS), *_LOCS, *map(math.log, _SCALES)]
        with torch.no_grad():
            self.network.last.bias.copy_(torch.tensor(origin)[:, None])

    def _mixture(self, inputs: Tensor, codes: Tensor) -> Mixture:
        logits, loc, log_scale = self.network(Given(inputs, codes)).chunk(3, 1)
        return Mixture(
            logits.log_softmax(1), loc + self.linear(inputs, codes), log_scale.clamp(min=-9).minimum(self.widest)
        )

    def prepare(self, value: Tensor, given: Given) -> tuple[Tensor, ...]:
        """Maps 1 to 3."""
        scored = self.scored(given)
        return *self._reduce(value, given, scored), *scored

    def _reduce(self, value: Tensor, given: Given, scored: Given) -> tuple[Tensor, Tensor]:
        """`value` may have a leading axis, along which the parents are shared."""
        residual, first = self.trend.residual(value, given)
        score, second = self.warp.curve.scores(residual)
        residual, third = self.copula.residual(score, scored)
        return residual, first + second + third

    def prepare_mass(self, interval: Interval, given: Given) -> tuple[Tensor, ...]:
        """The edges after maps 1 to 3. A narrow interval is widened, and its score lowered to match."""
        scored = self.scored(given)
        (low, high), (low_slope, high_slope) = self._reduce(torch.stack(interval.edges), given, scored)
        is_narrow = (high - low < NARROW) & ~(interval.is_open_below | interval.is_open_above)
        share = (low_slope + high_slope) / 2 + ((interval.below + interval.above) / NARROW).log()
        middle = (low + high) / 2
        low = torch.where(is_narrow, middle - NARROW / 2, low).masked_fill(interval.is_open_below, -OPEN)
        high = torch.where(is_narrow, middle + NARROW / 2, high).masked_fill(interval.is_open_above, OPEN)
        return low, high, share.where(is_narrow, 0), *scored

    def prepared_log_mass(self, *prepared: Tensor) -> Tensor:
        low, high, share, *scored = prepared
        return self._mixture(*scored).log_mass(low, high) + share

    def _restore(self, residual: Tensor, given: Given, scored: Given) -> Tensor:
        """The inverse of maps 1 to 3."""
        return self.trend.from_noise(self.warp.curve.values(self.copula.from_noise(residual, scored)), given)

    def prepared_log_prob(self, *prepared: Tensor) -> Tensor:
        residual, log_slope, *scored = prepared
        return self._mixture(*scored).log_prob(residual) + log_slope

    def sample(self, given: Given) -> Tensor:
        scored = self.scored(given)
        return self._restore(self._mixture(*scored).sample(), given, scored)

    def from_noise(self, noise: Tensor, given: Given) -> Tensor:
        scored = self.scored(given)
        return self._restore(self._mixture(*scored).from_noise(noise), given, scored)

    def to_noise(self, value: Tensor, given: Given) -> Tensor:
        residual, _, *scored = self.prepare(value, given)
        return self._mixture(*scored).to_noise(residual)

    def start(self, batch: Batch) -> None:
        """Fit maps 1 to 3 with a trend and without, and keep the better of the two at each node."""
        value, given, _ = batch
        scored = self.scored(given)
        self.trend.start(batch)
        exact = self.trend.is_exact
        residual, log_slope = self.trend.residual(value, given)
        options = torch.stack([residual, value])
        curves, optimism = fit_transform(options)
        curves = choose(exact.expand(2, -1), identity(optimism), curves)
        scores, log_slopes = curves.scores(options)
        log_slopes[0] += log_slope
        # One wild value must neither tilt the regression nor decide the choice.
        bounded = Given(scored.inputs.clamp(-_WILD, _WILD), scored.codes)
        for log_density, score in zip(log_slopes, scores.clamp(-_WILD, _WILD), strict=True):
            self.copula.start(Batch(score, bounded))
            log_density += self.copula.log_prob(score, bounded)
        log_slopes -= 0.5 * (scores.abs().clamp(_WILD, 2 * _WILD).square() - _WILD**2)
        totals = log_slopes.sum(2) - optimism
        # A trend that outliers have captured rounds every other row to the same residual.
        spread = (options[0] - options[0].median(1, keepdim=True).values).abs().median(1).values
        detrend = exact | ((totals[0] > totals[1]) & (spread > 1e-3))
        self.warp.assign(choose(detrend, *(Curve(*fields) for fields in zip(*curves, strict=True))))
        chosen = torch.where(detrend[:, None], scores[0], scores[1])
        self.copula.start(Batch(chosen.clamp(-_WILD, _WILD), bounded))
        for factor, used in (self.trend, detrend), (self.copula, ~exact):
            for layer in factor.loc, factor.log_scale:
                layer.keep(used)
        self.widest.copy_((math.log(_WIDEST) - self.copula.log_scale.bias).clamp(0, 9))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.setdefault(prefix + "widest", torch.full_like(self.widest, 9))  # formats 1 and 2 had no other limit
        super()._load_from_state_dict(state, prefix, *rest)
