"""Finding orders of two columns and sums of three that hold in a sample of rows, and cannot be chance."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from scipy.special import ndtr

from .calendars import DAY
from .columns import Category, Column, Number, as_floats, is_numeric, precision
from .rule_text import written

MOST_COLUMNS, MOST_FOUND = 1000, 64
_SAMPLE_ROWS, _SAMPLE_CELLS = 8192, 1 << 20
_STAGE_CELLS = 1 << 22  # candidates times rows, in one round of screening
_MOST_CANDIDATES = 1000  # that are weighed one by one
_EVIDENCE = 7.0  # nats, beyond those that the number of candidates costs
_SMOOTH_BREAKS = 3.0  # rows in which a normal difference would have the wrong sign
_CLOSEST_RATIO = 0.8  # an amount that never comes so near another has some other limit
_LEAST_INDEPENDENT = 0.05  # since the rows may only have been sorted
_PROBES = 8
_UNITS = {"": DAY, " / 24": 3600, " / 1440": 60, " / 86400": 1}  # of a number that is added to a date


def search_rules(columns: Sequence[Column], arrays: Sequence[pa.Array]) -> list[str]:
    """As text: the sums, and then the orders from the best attested."""
    places = [place for place, column in enumerate(columns) if isinstance(column, Number) or _is_few_numbers(column)]
    if not 2 <= len(places) <= MOST_COLUMNS or not any(isinstance(column, Number) for column in columns):
        return []
    sample = _Sample([columns[place] for place in places], [arrays[place] for place in places])
    sums = sample.sums()
    return [*(text for text, _ in sums), *sample.orders([members for _, members in sums])][:MOST_FOUND]


def _is_few_numbers(column: Column) -> bool:
    """Such as the adults and the children who add up to a party."""
    return isinstance(column, Category) and is_numeric(column.template.type) and len(column.template) > 1


class _Sample:
    def __init__(self, columns: Sequence[Column], arrays: Sequence[pa.Array]) -> None:
        self.random, length = np.random.default_rng(0), len(arrays[0])
        rows = self.random.choice(length, min(length, _SAMPLE_ROWS, _SAMPLE_CELLS // len(columns)), replace=False)
        rows.sort()
        values = np.stack(
            [
                column.floats(cells) if isinstance(column, Number) else as_floats(column.name, cells)
                for column, cells in zip(columns, (array.take(rows) for array in arrays), strict=True)
            ]
        )
        copies = (self.random.random((len(values), 1)) * np.nan_to_num(values, nan=math.pi)).sum(0)
        self.values = values[:, np.sort(np.unique(copies, return_index=True)[1])]  # a repeated row is no new evidence
        self.names = [written(column.name) for column in columns]
        numbers = [column if isinstance(column, Number) else None for column in columns]
        self.is_number = np.array([number is not None for number in numbers])
        self.is_time = np.array([number is not None and number.is_time for number in numbers])
        self.is_date = np.array([column.kind == "date" for column in columns])
        self.steps = np.array([(number and number.domain.step) or 0 for number in numbers])
        self.precisions = np.array([max(precision(array.type), 1e-14) for array in arrays])
        is_local = np.array([number is not None and number.calendar == "local" for number in numbers])
        self.clocks = self.is_time.astype(int) + self.is_date + is_local
        """Columns can be compared if they agree in this."""

    def orders(self, sums: Sequence[set[int]]) -> list[str]:
        """Those that no sum, and no chain of other orders, explains."""
        values, size = self.values, len(self.values)
        least, most = np.fmin.reduce(values, 1), np.fmax.reduce(values, 1)
        is_open = (most[:, None] > least) & (self.clocks[:, None] == self.clocks) & ~np.eye(size, dtype=bool)
        is_open &= self.is_number[:, None] & self.is_number

        def compare(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return cells[:, 0] > cells[:, 1], cells[:, 0] < cells[:, 1]

        pairs, evidence = _survivors(np.argwhere(is_open), values, compare), np.zeros((size, size))
        for small, large in pairs.tolist():
            evidence[small, large] = self._order_evidence(small, large)
        holds = (evidence > _EVIDENCE + math.log(size**2)).astype(np.float32)
        is_new = (holds > 0) & (holds @ holds == 0)
        found = sorted(np.argwhere(is_new).tolist(), key=lambda pair: -evidence[pair[0], pair[1]])
        return [f"{self.names[a]} <= {self.names[b]}" for a, b in found if not any({a, b} <= each for each in sums)]

    def _order_evidence(self, first: int, second: int) -> float:
        """Nats against chance, and 0 unless the rows press against the order, so that it is what stops them."""
        small, large = _complete(self.values[[first, second]])
        gaps = large - small
        if len(gaps) < 2 or not gaps.std() or len(gaps) * ndtr(-gaps.mean() / gaps.std()) < _SMOOTH_BREAKS:
            return 0.0
        if gaps.min() - self.steps[[first, second]].max() > np.quantile(gaps, 0.1) - gaps.min():
            return 0.0
        is_amount = not self.is_time[first] and small.min() >= 0
        if is_amount and not (small > _CLOSEST_RATIO * large).any():
            return 0.0
        pairs = len(np.unique(small + 1j * large))
        if 2 * pairs < len(gaps) and pairs == max(len(np.unique(small)), len(np.unique(large))):
            return 0.0  # one is a function of the other, as a square or a wider code is
        # Were the columns paired at random, this share of the rows would break the order. Ties favour neither side.
        breaking = np.searchsorted(np.sort(large), small).mean() / len(gaps)
        return _independent_share(gaps) * min(-len(gaps) * math.log1p(-breaking), math.log(2) * np.count_nonzero(gaps))

    def sums(self) -> list[tuple[str, set[int]]]:
        """Linearly independent ones, each with its columns. Between two dates a number may be in any of `_UNITS`."""
        size, plain = len(self.values), np.flatnonzero(~self.is_time)
        units = _UNITS if self.is_date.sum() > 1 and len(plain) * len(_UNITS) <= MOST_COLUMNS else {}
        source = np.concatenate([np.arange(size), *[plain] * len(units)])
        scale = np.concatenate([np.ones(size), np.repeat([*units.values()], len(plain))])
        labels = self.names + [self.names[place] + unit for unit in units for place in plain]
        values, rounding = self.values[source] * scale[:, None], 4 * self.precisions[source]

        triples = self._candidate_sums(values, rounding)
        is_span = np.append(self.is_time, np.ones(len(source) - size, bool))[triples]
        dates, clocks = self.is_date[source][triples], self.clocks[source][triples]
        is_sound = ~is_span.any(1) | (is_span.all(1) & self.is_time[source][triples[:, 2]])
        is_sound &= (dates[:, :2].sum(1) == dates[:, 2]) & (clocks[:, :2].max(1) == clocks[:, 2])
        triples = triples[is_sound & self.is_number[source][triples].any(1)]

        def compare(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            miss = np.abs(cells[:, 0] + cells[:, 1] - cells[:, 2])
            return miss > rounding.max() * np.abs(cells).sum(1), (np.abs(cells[:, :2]) > 0).all(1)

        found, basis = [], np.empty((0, size))
        for triple in _survivors(triples, values, compare):
            weights = scale[triple] * [1, 1, -1]
            row = np.bincount(source[triple], weights, size) / np.linalg.norm(weights)
            row -= row @ basis.T @ basis
            if np.linalg.norm(row) > 1e-9 and self._is_sure(_complete(values[triple]), rounding[triple].max()):
                first, second = sorted(triple[:2], key=lambda place: not self.is_date[source[place]])
                found.append((f"{labels[triple[2]]} == {labels[first]} + {labels[second]}", {*source[triple].tolist()}))
                basis = np.vstack([basis, row / np.linalg.norm(row)])
        return found

    def _is_sure(self, cells: np.ndarray, rounding: float) -> bool:
        """A row counts if neither part is lost in rounding, by how seldom the total of another row would do."""
        reach = rounding * np.abs(cells).sum(0)
        is_telling = (np.abs(cells[:2]) > 100 * reach).all(0)
        if not is_telling.any() or (np.abs(cells[0] + cells[1] - cells[2]) > reach).any():
            return False
        totals, needed = np.sort(cells[2]), cells[2, is_telling]
        chances = (np.searchsorted(totals, needed, "right") - np.searchsorted(totals, needed)) / len(totals)
        return bool(-np.log(chances).sum() > _EVIDENCE + 3 * math.log(len(self.values)) and is_telling.sum() >= 5)

    def _candidate_sums(self, values: np.ndarray, rounding: np.ndarray) -> np.ndarray:
        """A random projection of the rows keeps every sum, so each pair of columns can look its total up."""
        is_observed, found = ~np.isnan(values), [np.empty((0, 3), np.int64)]
        fullness = is_observed.sum(0).astype(float)
        for _ in range(_PROBES):  # each takes the columns of one full row, and all the rows that show those
            shown = np.flatnonzero(is_observed[:, fullness.argmax()])
            fullness[~np.delete(is_observed, shown, 0).any(0)] = -1
            cells = _complete(values[shown])
            weights = self.random.normal(size=cells.shape[1])
            keys, reach = cells @ weights, rounding[shown].max(initial=0) * (np.abs(cells) @ np.abs(weights))
            order, (first, second) = keys.argsort(), np.triu_indices(len(shown), 1)
            totals, reach = keys[first] + keys[second], 2 * (reach[first] + reach[second])
            start, stop = keys[order].searchsorted(totals - reach), keys[order].searchsorted(totals + reach, "right")
            counts = (stop - start).clip(max=max(1, _STAGE_CELLS // 16 // max(1, len(totals))))
            pairs = np.repeat(np.arange(len(counts)), counts)
            third = order[np.arange(len(pairs)) + (start - counts.cumsum() + counts)[pairs]]
            found.append(shown[np.stack([first[pairs], second[pairs], third], 1)])
            if fullness.max() < 0:
                break
        triples = np.unique(np.concatenate(found), axis=0)
        return triples[(triples[:, :2] != triples[:, 2:]).all(1)]


def _survivors(
    candidates: np.ndarray, values: np.ndarray, compare: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """The (candidates, columns) that no row breaks, from the best supported. Most fall to the first few rows.

    `compare` takes (candidates, columns, rows) cells, and says which rows break each, and which support it.
    """
    support, start = np.zeros(len(candidates)), 0
    while start < values.shape[1] and len(candidates):
        stop = start + max(4, min(3 * start, _STAGE_CELLS // len(candidates)))
        breaks, supports = compare(values[:, start:stop][candidates])
        kept, support = np.flatnonzero(~breaks.any(1)), support + supports.sum(1)
        kept = kept[np.argsort(-support[kept], kind="stable")[: max(_MOST_CANDIDATES, _STAGE_CELLS // stop)]]
        candidates, support, start = candidates[kept], support[kept], stop
    return candidates[:_MOST_CANDIDATES]


def _independent_share(series: np.ndarray) -> float:
    """Of the rows, as for an autoregression: two slow series stay in order for long by chance."""
    ranks = np.searchsorted(np.sort(series), series)
    centred = ranks - ranks.mean()
    correlation = centred[1:] @ centred[:-1] / (centred @ centred)
    return float(np.clip((1 - correlation) / (1 + correlation), _LEAST_INDEPENDENT, 1))


def _complete(values: np.ndarray) -> np.ndarray:
    return np.asarray(values[:, ~np.isnan(values).any(0)])
