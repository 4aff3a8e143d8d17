"""Discrete nodes whose parents are all discrete: conditional probability tables."""

import math
from collections.abc import Callable, Iterable
from typing import Self

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.functional import embedding_bag, pad

from ..randomness import uniform
from ..tensors import per_chunk
from .base import Batch, Factor, Given, Shape

_SMOOTHINGS = (0.5, 0.02, 0.05, 0.1, 0.2, 1.0, 2.0, 5.0)  # ties go to the first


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
        return self.logits.masked_fill(self.padding, -math.inf).log_softmax(2) if self._normalises else self.logits

    def unnormalised(self) -> Self:
        """The same tables, with their logarithms as free variables for autograd."""
        view = self.view({"logits": self.log_tables.detach().requires_grad_()})
        view._normalises = False
        return view

    @property
    def exact_log_tables(self) -> Tensor:
        """The same in float64, for sums over many nodes."""
        return self.logits.double().masked_fill(self.padding, -math.inf).log_softmax(2)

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
        cells = self.cells(value, given._replace(codes=pad(given.codes[:, :-1], (0, 0, 0, 1))))
        cells = cells // (components * size) * size + cells % size
        starts = torch.arange(nodes, device=value.device) * (len(tables) // nodes)
        return embedding_bag(cells.T + starts, tables, mode="sum").T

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

    def solve(self, batches: Iterable[Batch], smoothing: float | None, add: Callable[..., None]) -> None:
        """Fit in closed form. `add` sums tensors over the processes that share the fit."""
        counts = torch.zeros_like(self.logits, dtype=torch.float64)
        for value, given, weights in batches:
            weights = counts.new_ones(()) if weights is None else weights
            counts.flatten(1).scatter_add_(1, self.cells(value, given), weights.expand(value.shape))
        add(counts)
        self.set_counts(counts, smoothing)

    def set_counts(self, counts: Tensor, smoothing: float | None) -> None:
        """Set the tables from counts. With no `smoothing`, each node picks its own by leave-one-out."""
        levels = (~self.padding).sum(2, keepdim=True)
        totals = counts.sum(2, keepdim=True)
        if smoothing is None:
            options = counts.new_tensor(_SMOOTHINGS)
            scores = [
                _leave_one_out(counts, part[:, None, None, None])
                - _leave_one_out(totals, part[:, None, None, None] * levels)
                for part in options.split(per_chunk(counts.numel(), counts.device))
            ]
            counts = counts + options[torch.cat(scores).round(decimals=6).argmax(0), None, None]
        else:
            counts = counts + smoothing + (totals == 0)  # an unseen row is uniform
        counts = counts.masked_fill(self.padding, 0)
        self.logits.copy_((counts / counts.sum(2, keepdim=True)).log().masked_fill(self.padding, 0))


def _leave_one_out(counts: Tensor, smoothing: Tensor) -> Tensor:
    return (counts * ((counts - 1).clamp(min=0) + smoothing).log()).sum((-2, -1))
