"""Discrete nodes whose parents are all discrete: conditional probability tables."""

import math
from typing import Self

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.functional import embedding_bag

from ..devices import exact_product
from ..randomness import uniform
from ..tensors import per_chunk
from .base import Batch, Expectation, Factor, Given, Shape

# Ties go to the first.
_SMOOTHINGS = (0.5, 0.02, 0.05, 0.1, 0.2, 1.0, 2.0, 5.0, 1e-2, 4e-3, 2e-3, 1e-3, 4e-4, 2e-4, 1e-4, 4e-5)
_LEAST_PRIOR = 0.04
"""The fewest imagined counts in a whole row of a table. Leave-one-out would give none to a rule without exceptions."""
_NARROW = 16  # cells of one component's table
_IMPOSSIBLE = -1e30


class Table(Factor):
    """One categorical distribution for each joint level of a node's parents."""

    cost = 2
    strides: Tensor
    padding: Tensor
    _normalises = True

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        parent_levels, size = shape.parent_levels, int(shape.levels.max())
        self.logits = nn.Parameter(torch.zeros(shape.nodes, int(parent_levels.prod(1).max()), size))
        # The last parent varies fastest.
        strides = parent_levels.prod(1, keepdim=True) // parent_levels.cumprod(1)
        self.register_buffer("strides", strides[:, :, None].to(self.logits), persistent=False)
        self.register_buffer("padding", torch.arange(size) >= shape.levels[:, None, None], persistent=False)

    @property
    def log_tables(self) -> Tensor:
        """(nodes, joint levels of the parents, levels) log-probabilities."""
        return self._normalised(self.logits)

    def _normalised(self, logits: Tensor) -> Tensor:
        return logits.masked_fill(self.padding, -math.inf).log_softmax(2) if self._normalises else logits

    def unnormalised(self) -> Self:
        """The same tables, with their logarithms as free variables for autograd."""
        view = self.view({"logits": self.log_tables.detach().requires_grad_()})
        view._normalises = False
        return view

    @property
    def exact_log_tables(self) -> Tensor:
        """The same in float64, for sums over many nodes."""
        return self._normalised(self.logits.double())

    def cells(self, value: Tensor, given: Given) -> Tensor:
        """Where each row falls in the flattened tables. Floats are exact below `MAX_CELLS`, and faster."""
        for slot in range(self.strides.shape[1]):
            value = torch.addcmul(value, given.codes[:, slot], self.strides[:, slot] * self.logits.shape[2])
        return value.long()

    def forward(self, given: Given) -> Categorical:
        rows = (given.codes * self.strides).sum(1).long()[:, :, None]
        return Categorical(logits=self.log_tables.take_along_dim(rows, 1), validate_args=False)

    def log_prob(self, value: Tensor, given: Given) -> Tensor:
        return self.log_tables.flatten(1).gather(1, self.cells(value, given))

    def log_prob_by_component(self, value: Tensor, given: Given, components: int) -> Tensor:
        """The sum of one row of the tables for each node, which is a sparse matrix product."""
        nodes, rows, size = self.logits.shape
        tables = self.log_tables.view(nodes, rows // components, components, size).mT.flatten(0, 2)
        for slot in range(self.strides.shape[1] - 1):
            value = torch.addcmul(value, given.codes[:, slot], self.strides[:, slot] // components * size)
        width = len(tables) // nodes
        if self._normalises or width > _NARROW:
            starts = torch.arange(nodes, device=value.device) * width
            return embedding_bag(value.T.contiguous().long().add_(starts), tables, mode="sum").T
        # Counting by autograd: the backward pass of a dense product is far faster. It cannot take 0 * -inf.
        cells = torch.arange(width, dtype=value.dtype, device=value.device)[:, None]
        indicators = torch.eq(value[:, None], cells, out=value.new_empty(nodes, width, value.shape[1]))
        scores = exact_product(tables.clamp(min=_IMPOSSIBLE).T, indicators.flatten(0, 1).to(tables.dtype))
        return scores.masked_fill(scores <= _IMPOSSIBLE, -math.inf)

    def sample(self, given: Given) -> Tensor:
        size = self.logits.shape[2]
        cumulative = self.log_tables.exp().cumsum(2)
        cumulative = (cumulative / cumulative[:, :, -1:]).flatten(1)
        points = uniform(cumulative, *given.codes.shape[::2])
        code = torch.zeros_like(points)
        for bit in reversed(range((size - 1).bit_length())):  # a binary search of every row at once
            probe = (code + ((1 << bit) - 1)).clamp_(max=size - 1) if bit else code
            code.add_(cumulative.gather(1, self.cells(probe, given)).le_(points), alpha=1 << bit)
        return code

    @property
    def has_closed_form(self) -> bool:
        return type(self) is Table  # a subclass may have changed the probabilities

    def maximise(self, expect: Expectation, smoothing: float | None) -> None:
        self.set_counts(expect(self._counts)[0], smoothing)

    def _counts(self, batch: Batch, covariance: Tensor | None) -> tuple[Tensor]:
        counts = torch.zeros_like(self.logits, dtype=torch.float64)
        weights = counts.new_ones(()) if batch.weights is None else batch.weights.double()
        counts.flatten(1).scatter_add_(1, self.cells(batch.value, batch.given), weights.expand(batch.value.shape))
        return (counts,)

    def set_counts(self, counts: Tensor, smoothing: float | None) -> None:
        """Set the tables from counts, which may be fractional. With no `smoothing`, each node picks its own."""
        levels = (~self.padding).sum(2, keepdim=True).to(counts.dtype)
        totals = counts.sum(2, keepdim=True)
        if smoothing is None:
            prior = _best_smoothing(counts, totals, levels[:, 0])[:, None, None]
        else:
            prior = torch.full_like(totals, smoothing) + (totals == 0)  # an unseen row is uniform
        self.logits.copy_((counts + prior).div_(totals + prior * levels).log_()).masked_fill_(self.padding, 0)


def _best_smoothing(counts: Tensor, totals: Tensor, levels: Tensor) -> Tensor:
    """For each node, the pseudo-count with the best leave-one-out likelihood."""
    options = counts.new_tensor([option for option in _SMOOTHINGS if option * counts.shape[2] >= _LEAST_PRIOR])
    scores = _leave_one_out(counts, options.expand(len(counts), -1)) - _leave_one_out(totals, options * levels)
    return options[scores.round(decimals=6).masked_fill(options * levels < _LEAST_PRIOR, -math.inf).argmax(1)]


def _leave_one_out(counts: Tensor, priors: Tensor) -> Tensor:
    """Each node's sum of n log(max(n - 1, 0) + prior) over its counts n, for (nodes, options) priors."""
    counts = counts.flatten(1)
    # Counts up to 1 share one logarithm, and the others are fewer than the rows, however large the table.
    repeated = counts.clamp(min=1)
    if counts.shape[1] > _NARROW:
        sizes = (is_repeated := counts > 1).sum(1, keepdim=True)
        is_filled = torch.arange(int(sizes.max()), device=counts.device) < sizes
        repeated = counts.new_ones(is_filled.shape).masked_scatter_(is_filled, counts.masked_select(is_repeated))
    scores = counts.sum(1, keepdim=True) * priors.log()
    for block in repeated.split(per_chunk(priors.numel(), counts.device), 1):
        scores += ((block[:, None] - 1) / priors[:, :, None]).add_(1).log_().mul_(block[:, None]).sum(2)
    return scores
