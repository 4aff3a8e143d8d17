"""The contingency tables of all pairs of discrete variables, and their plug-in information."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ..data.rows import Rows
from ..tensors import index, per_chunk, scratch, spans
from .gram import Counter, add_products

MAX_INDICATORS = 40_000


class Indicators:
    """The one-hot columns of some variables. Level 0 has none: it is recovered from the totals."""

    def __init__(self, levels: np.ndarray, device: torch.device) -> None:
        self.levels, self.device = levels, device
        self.bounds = np.concatenate([[0], np.cumsum(levels - 1)])
        self.width = int(self.bounds[-1])
        self.starts = index(self.bounds[:-1], device)
        self.owners = index(np.repeat(np.arange(len(levels)), levels - 1), device)

    def encode(self, codes: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """(rows, variables) codes as (rows, width) zeros and ones."""
        if self.width == len(self.levels):
            return codes if dtype is None else codes.to(dtype)
        indicators = codes.new_zeros(len(codes), self.width, dtype=dtype or torch.int8)
        for span in spans(len(codes), per_chunk(len(self.levels), self.device, 1 << 18)):  # indices take 8 bytes
            levels = codes[span].long()
            indicators[span].scatter_(1, (levels - 1).clamp_(min=0).add_(self.starts), (levels > 0).to(indicators))
        return indicators

    def sum(self, values: Tensor, dim: int, start: int = 0, stop: int | None = None) -> Tensor:
        """Sum along `dim` over each variable's indicators, where it spans the variables start..stop."""
        widths = self.levels[start:stop] - 1
        if len(widths) == values.shape[dim]:
            return values
        if len(widths) and widths.min() == widths.max():
            return values.unflatten(dim, (len(widths), -1)).sum(dim + 1)
        owners = self.owners[self.bounds[start] :][: values.shape[dim]] - start
        shape = (*values.shape[:dim], len(widths), *values.shape[dim + 1 :])
        return values.new_zeros(shape).index_add_(dim, owners, values)


@dataclass
class PairCounts:
    """The tables of all pairs, held as the upper triangle of the indicators' Gram matrix."""

    indicators: Indicators
    joint: Tensor
    """(indicators of the leading variables, all indicators)."""
    single: Tensor
    """The sum of each indicator, in float64."""
    count: float
    extra_levels: ClassVar[int] = 0

    @staticmethod
    def codes(values: Tensor) -> Tensor:
        return values

    @classmethod
    def of(cls, rows: Rows) -> "PairCounts":
        """Count the discrete columns of `rows`, exactly unless their weights are fractions."""
        columns = rows.schema.discrete
        indicators = Indicators(rows.schema.array[columns] + cls.extra_levels, rows.device)
        width = indicators.width
        if rows.weights is None:
            counter = Counter(width, round(rows.count), rows.device)
            for chunk in rows.chunks(counter.chunk_rows):
                counter.add(indicators.encode(cls.codes(chunk.columns(columns))))
            joint = counter.counts
        else:
            joint = rows.weights.new_zeros(width, width)
            for chunk in rows.chunks(per_chunk(width, rows.device, least=1024)):
                add_products(joint, indicators.encode(cls.codes(chunk.columns(columns)), torch.float64), chunk.weights)
        rows.processes.add(joint)
        return cls(indicators, joint, joint.diagonal().double(), rows.count)

    @cached_property
    def first(self) -> Tensor:
        """The count of each variable's level 0."""
        return (self.count - self.indicators.sum(self.single, 0)).clamp_(min=0)

    @property
    def freedom(self) -> Tensor:
        """For each variable, the number of levels that occur, less one."""
        rounding = 1e-12 * self.count
        return self.indicators.sum((self.single > rounding).double(), 0) - (self.first <= rounding).double()

    def information(self, dtype: torch.dtype, precision: torch.dtype = torch.float64) -> Tensor:
        """The plug-in information of each leading variable with every variable, with a zero diagonal."""
        indicators, bounds = self.indicators, self.indicators.bounds
        height = int(np.searchsorted(bounds, len(self.joint)))
        result = scratch((height, len(indicators.levels)), dtype, indicators.device)
        single, first = self.single.to(precision), self.first.to(precision)

        def terms(counts: Tensor) -> Tensor:
            return x_log_x(counts * (1 / self.count))

        negentropy = indicators.sum(terms(single), 0) + terms(first)
        for start, stop in self._strips(height):
            top = bounds[start]
            both = self.joint[top : bounds[stop], top:].to(precision)
            only_row = single[top : bounds[stop], None] - indicators.sum(both, 1, start)
            only_column = single[top:] - indicators.sum(both, 0, start, stop)
            neither = first[start:stop, None] - indicators.sum(only_column, 1, start)
            by_column = indicators.sum(terms(both), 0, start, stop).add_(terms(only_column))
            strip = indicators.sum(by_column, 1, start).add_(terms(neither))
            strip += indicators.sum(terms(only_row), 0, start, stop)
            strip = strip.sub_(negentropy[start:stop, None]).sub_(negentropy[start:]).clamp_(min=0)
            set_symmetric(result, strip.to(dtype), start)
        return result

    def _strips(self, height: int) -> Iterator[tuple[int, int]]:
        """Runs of variables whose rows fit the cache, since the logarithms can cost more than the product."""
        bounds, start = self.indicators.bounds, 0
        while start < height:
            step = per_chunk(int(bounds[-1] - bounds[start]), self.indicators.device, 1 << 17, least=32)
            yield start, (start := min(height, int(np.searchsorted(bounds, bounds[start] + step))))

    def overlap(self) -> Tensor | float:
        """How many rows hold both cells of each pair."""
        return self.count

    def tables(self, parents: Tensor, children: Tensor, shape: tuple[int, int]) -> Tensor:
        """(pairs, parent level, child level) counts, padded to `shape`. A parent of -1 is none."""
        levels = index(self.indicators.levels, parents.device)

        def positions(variables: Tensor, size: int) -> tuple[Tensor, Tensor]:
            steps = torch.arange(size - 1, device=variables.device)
            present = (steps < levels[variables, None] - 1) & (variables[:, None] >= 0)
            return (self.indicators.starts[variables, None] + steps) * present, present

        (rows, has_row), (columns, has_column) = positions(parents, shape[0]), positions(children, shape[1])
        a, b = rows[:, :, None], columns[:, None, :]
        tables = self.single.new_empty(len(children), *shape)
        tables[:, 1:, 1:] = self.joint[a.minimum(b), a.maximum(b)] * has_row[:, :, None] * has_column[:, None]
        tables[:, 1:, 0] = self.single[rows] * has_row - tables[:, 1:, 1:].sum(2)
        child_totals = torch.cat([self.first[children, None], self.single[columns] * has_column], 1)
        tables[:, 0] = child_totals - tables[:, 1:].sum(1)
        return tables.clamp_(min=0)


class AvailableCaseCounts(PairCounts):
    """Level 0 stands for a missing cell, so each pair's table holds just the rows where both cells are present."""

    extra_levels = 1

    @staticmethod
    def codes(values: Tensor) -> Tensor:
        return (values + 1).nan_to_num_(0)

    @property
    def freedom(self) -> Tensor:
        return self.indicators.sum((self.single > 1e-12 * self.count).double(), 0) - 1

    def _by_pair(self, measure: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor], dtype: torch.dtype) -> Tensor:
        """`measure` of the sums of x log x over each table, its row sums and its column sums, and of its total."""
        indicators, bounds = self.indicators, self.indicators.bounds
        height = int(np.searchsorted(bounds, len(self.joint)))
        result = scratch((height, len(indicators.levels)), dtype, indicators.device)
        for start, stop in self._strips(height):
            both = self.joint[bounds[start] : bounds[stop], bounds[start] :].double()
            rows, columns = indicators.sum(both, 1, start), indicators.sum(both, 0, start, stop)
            cells = indicators.sum(indicators.sum(x_log_x(both), 0, start, stop), 1, start)
            margins = indicators.sum(x_log_x(rows), 0, start, stop), indicators.sum(x_log_x(columns), 1, start)
            set_symmetric(result, measure(cells, *margins, indicators.sum(columns, 1, start)).to(dtype), start)
        return result

    def information(self, dtype: torch.dtype, precision: torch.dtype = torch.float64) -> Tensor:
        def measure(cells: Tensor, rows: Tensor, columns: Tensor, total: Tensor) -> Tensor:
            return ((cells - rows - columns + x_log_x(total)) / total.clamp(min=1e-9)).clamp_(min=0)

        return self._by_pair(measure, dtype)

    def overlap(self) -> Tensor:
        return self._by_pair(lambda *sums: sums[-1], torch.float32).clamp_(min=1e-3)


def x_log_x(counts: Tensor) -> Tensor:
    # Several times faster than torch.xlogy, which is not vectorised.
    return counts.clamp(min=torch.finfo(counts.dtype).tiny).log_().mul_(counts)


def set_symmetric(matrix: Tensor, strip: Tensor, start: int) -> None:
    """Write the upper part of `strip` at (start, start), with its mirror image and a zero diagonal."""
    size, stop = len(strip), start + len(strip)
    square = strip[:, :size].triu(1)
    matrix[start:stop, start:stop] = square + square.T
    matrix[start:stop, stop:] = strip[:, size:]
    matrix[stop:, start:stop] = strip[:, size : len(matrix) - start].T
