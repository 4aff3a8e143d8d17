"""Continuous nodes whose conditionals are set by a small network of their parents."""

import torch
from torch import Tensor
from torch.distributions import Normal

from .base import Batch, Factor, Given, ScoredGiven, Shape
from .gaussian import LinearGaussian, normal_log_prob
from .layers import Linear, Network, soft_clamp
from .marginal_transform import MarginalTransform


class NetworkFactor(Factor):
    """A network and a linear map, both of the parents' normal scores and the context.

    Parents are shared between nodes, so their marginal transforms are fitted once, and assigned before `start`.
    """

    def __init__(self, shape: Shape, outputs: int, linear_outputs: int) -> None:
        super().__init__(shape)
        self.slots = shape.inputs - shape.context_size
        self.parent_warp = MarginalTransform(shape.nodes, self.slots)
        self.network = Network(shape, outputs)
        self.linear = Linear.of(shape, linear_outputs)

    def scored(self, given: Given) -> Given:
        """`given`, with the continuous parents replaced by their normal scores."""
        if not self.slots:
            return given
        parents, context = given.inputs[:, : self.slots], given.inputs[:, self.slots :]
        scores = given.scores if isinstance(given, ScoredGiven) else self.parent_warp.curve.scores(parents)[0]
        return Given(torch.cat([scores, context], 1) if context.shape[1] else scores, given.codes)

    def log_prob(self, value: Tensor, given: Given) -> Tensor:
        return self.prepared_log_prob(*self.prepare(value, given))


class NeuralGaussian(NetworkFactor):
    """A Gaussian whose mean and scale are a network's corrections to the linear Gaussian fit."""

    narrowest: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, outputs=2, linear_outputs=1)
        self.register_buffer("narrowest", torch.full((shape.nodes, 1), 1e-3))
        self.trend = LinearGaussian(shape, fixed=True)

    def _correction(self, scored: Given) -> tuple[Tensor, Tensor]:
        """In units of the linear residual, which lets one learning rate serve weak and strong links."""
        shift, stretch = self.network(scored).unbind(1)
        scale = soft_clamp(stretch, 8).exp().lerp(stretch.new_ones(()), self.narrowest)
        return shift + self.linear(*scored)[:, 0], scale

    def forward(self, given: Given) -> Normal:
        trend, (shift, scale) = self.trend(given), self._correction(self.scored(given))
        return Normal(trend.loc + trend.scale * shift, trend.scale * scale, validate_args=False)

    def prepare(self, value: Tensor, given: Given) -> tuple[Tensor, ...]:
        return *self.trend.residual(value, given), *self.scored(given)

    def prepared_log_prob(self, *prepared: Tensor) -> Tensor:
        residual, log_slope, inputs, codes = prepared
        shift, scale = self._correction(Given(inputs, codes))
        return normal_log_prob(residual, shift, scale.log()) + log_slope

    def start(self, batch: Batch) -> None:
        self.trend.start(batch)
        # A Gaussian that is too narrow pays without limit, so few rows allow it to narrow only a little.
        self.narrowest.fill_(min(0.5, max(1e-3, 40 / batch.value.shape[1])))
