"""Discrete nodes with continuous parents, a context, or too many parent levels for a table."""

import math

import torch
from torch import Tensor
from torch.distributions import Categorical

from ..randomness import uniform
from .base import Batch, Given, Shape
from .layers import soft_clamp
from .neural import NetworkFactor


class Softmax(NetworkFactor):
    """A categorical distribution whose logits are a linear function plus a network."""

    padding: Tensor

    def __init__(self, shape: Shape) -> None:
        size = int(shape.levels.max())
        super().__init__(shape, outputs=size, linear_outputs=size)
        self.cost = max(self.cost, size)
        self.register_buffer("padding", torch.arange(size)[:, None] >= shape.levels[:, None, None], False)

    def log_probabilities(self, scored: Given) -> Tensor:
        """(nodes, levels, rows)."""
        logits = self.linear(soft_clamp(scored.inputs, 10), scored.codes) + self.network(scored)
        return logits.masked_fill(self.padding, -math.inf).log_softmax(1)

    def forward(self, given: Given) -> Categorical:
        return Categorical(logits=self.log_probabilities(self.scored(given)).mT, validate_args=False)

    def prepare(self, value: Tensor, given: Given) -> tuple[Tensor, ...]:
        return value, *self.scored(given)

    def prepared_log_prob(self, *prepared: Tensor) -> Tensor:
        return self.log_probabilities(Given(*prepared[1:])).take_along_dim(prepared[0].long()[:, None], 1)[:, 0]

    def sample(self, given: Given) -> Tensor:
        return draw_category(self.log_probabilities(self.scored(given)))[:, 0].to(given.inputs.dtype)

    def start(self, batch: Batch) -> None:
        """Bayes' rule, tempered as far as rows that it has not seen demand: it is often overconfident."""
        value, (inputs, codes), _ = batch

        def assign(evidence: Tensor, log_prior: Tensor, trust: Tensor) -> None:
            self.linear.assign(evidence * trust)
            self.linear.bias.add_(log_prior)

        trusts, scores = inputs.new_tensor([0, 0.25, 0.5, 0.75, 1]), []
        seen, unseen = slice(0, None, 2), slice(1, 4096, 2)
        estimate = self._bayes_rule(Batch(value[:, seen], Given(inputs[..., seen], codes[..., seen])))
        scored = self.scored(Given(inputs[..., unseen], codes[..., unseen]))
        for trust in trusts:
            assign(*estimate, trust)
            scores.append(self.prepared_log_prob(value[:, unseen], *scored).sum(1))
        assign(*self._bayes_rule(batch), trusts[torch.stack(scores).argmax(0), None, None])

    def _bayes_rule(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The evidence's coefficients, and the log-prior. Inputs are Gaussian in each level, and codes independent."""
        inputs = soft_clamp(self.scored(batch.given).inputs, 10).double()
        nodes, width, length = inputs.shape
        size, value = self.padding.shape[1], batch.value.long()
        count = inputs.new_zeros(nodes, size).scatter_add_(1, value, inputs.new_ones(nodes, length))
        centre = inputs.mean(2, keepdim=True)
        level = value[:, None].expand_as(inputs)
        means = inputs.new_zeros(nodes, width, size).scatter_add_(2, level, inputs - centre) / (count[:, None] + 1)
        residuals = inputs - centre - means.gather(2, level)
        ridge = (0.01 + width / length) * torch.eye(width, dtype=inputs.dtype, device=inputs.device)
        weight = torch.linalg.solve(residuals @ residuals.mT / length + ridge, means)
        coefficients = [-(weight * (centre + means / 2)).sum(1)[:, :, None], weight.mT]
        prior = (count + 0.5).masked_fill(self.padding[:, :, 0], 0)[:, :, None]
        prior /= prior.sum(1, keepdim=True)
        if self.linear.effects is not None:
            cells = value[:, None] * self.linear.effects.shape[2] + self.linear.positions(batch.given.codes)
            joint = torch.zeros_like(self.linear.effects, dtype=inputs.dtype)
            joint.flatten(1).scatter_add_(1, cells.flatten(1), inputs.new_ones(()).expand_as(cells.flatten(1)))
            coefficients.append(((joint / prior + size) / (joint.sum(1, keepdim=True) + size)).log())
        return torch.cat(coefficients, 2).masked_fill(self.padding, 0), prior.log().masked_fill(self.padding, 0)


def draw_category(log_probabilities: Tensor) -> Tensor:
    """Draw (nodes, 1, rows) indices along the middle axis."""
    cumulative = log_probabilities.exp().cumsum(1)
    total = cumulative[:, -1:]
    return (cumulative / total <= uniform(total)).sum(1, keepdim=True)
