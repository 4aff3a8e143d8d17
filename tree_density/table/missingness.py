r"""Which cells are missing, given a row's values.

With :math:`m_j` for "cell j is missing", :math:`P(m \mid x) = \prod_j P(m_j \mid m_{<j}, \text{observed } x_{<j})`.
Each factor is a decision tree (Friedman and Goldszmidt, 1996), since "not applicable" is a rule with a sharp edge
and a probability of exactly 0 or 1, which the core's smooth factors are built to avoid. A tree sees only cells that are
observed, so it is fitted by counting, and says nothing about the values that are hidden.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

from ..randomness import uniform
from .codec import Codec
from .columns import Number

_MOST_ROWS, _FEWEST_ROWS, _MOST_CELLS = 50_000, 5000, 1 << 21
"""The bounds on the sample of rows that the trees are grown on."""
_LEAF_ROWS = 5
"""No leaf describes fewer rows than this."""
_DEPTH, _CANDIDATES, _BINS, _FINALISTS = 16, 64, 32, 3
"""A tree screens its candidate columns in bins, and then finds the exact split of the best few."""
_PILOT_DRAWS, _BATCH_CELLS, _LEAST_ACCEPTANCE = 4096, 1 << 23, 1e-3
"""Of rejection sampling. A condition that is accepted less often counts as one that the data never meets."""

Tree = float | dict[str, Any]
"""A leaf's probability, or a split: the rows whose `column` is among `levels`, or under `cut`, go `left`, and the
others `right`. Rows that lack the column go left if `missing_left`."""


@dataclass
class Missingness:
    trees: dict[int, Tree]
    """For each column that has missing cells, in the order in which they are drawn."""

    @classmethod
    def fit(cls, values: Any, codec: Codec, weights: Any = None) -> "Missingness":
        """From the core's (rows, columns) matrix, which may be on disk."""
        sample, weights, copies = _sampled(values, weights, is_discrete=not codec.numbers)
        if not (incomplete := np.flatnonzero(np.isnan(sample).any(1))).size:
            return cls({})
        grower = _Grower(sample, codec, weights, copies)
        gains, trees = grower.first_gains(incomplete), {}
        is_drawn = ~np.isin(np.arange(len(sample)), incomplete)
        beyond_complete = gains[incomplete] - gains[is_drawn].max(0, initial=0)
        for number in _order(beyond_complete, grower.missing[incomplete].sum(1)):
            earlier, column = np.flatnonzero(is_drawn), int(incomplete[number])
            candidates = earlier[np.argsort(-gains[earlier, number], kind="stable")[:_CANDIDATES]]
            trees[column], is_drawn[column] = grower.tree(column, candidates, np.arange(sample.shape[1])), True
        return cls(trees)

    def sample(
        self, draw: Callable[[int], np.ndarray], count: int, given: Mapping[int, bool]
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """`count` rows of `draw`, as (columns, rows), and which of their cells are missing.

        They are conditioned by rejection on whether the `given` columns are missing: an answer that only adults give
        makes the rows adults. The result is None if the data all but rules that out.
        """
        if not any(is_missing or column in self.trees for column, is_missing in given.items()):
            return (values := draw(count)), self.pattern(values, given)[0]
        batches, size, found, drawn, ceiling = [], _PILOT_DRAWS, 0, 0, None
        while ceiling is None or found < count:
            missing, likelihoods = self.pattern(values := draw(size), given)
            if ceiling is None and likelihoods.mean() <= _LEAST_ACCEPTANCE * (ceiling := likelihoods.max()):
                return None
            is_kept = _uniform(size) * ceiling < likelihoods
            batches.append((values[:, is_kept], missing[:, is_kept]))
            found, drawn = found + int(is_kept.sum()), drawn + size
            size = max(_PILOT_DRAWS, min((count - found) * drawn // found, _BATCH_CELLS // len(values)))
        values, missing = (np.hstack(arrays)[:, :count] for arrays in zip(*batches, strict=True))
        return values, missing

    def pattern(self, values: np.ndarray, given: Mapping[int, bool]) -> tuple[np.ndarray, np.ndarray]:
        """A draw of the missing cells with the `given` columns' set, and each row's likelihood of those."""
        observed, rows = values.astype(np.float64), np.arange(values.shape[1])
        likelihoods = np.ones(len(rows))
        for column, tree in (self.trees | {column: 0.0 for column in given if column not in self.trees}).items():
            chances = _chances(tree, observed, rows)
            if column in given:
                likelihoods *= chances if given[column] else 1 - chances
                chances = np.full(len(rows), float(given[column]))
            observed[column, _uniform(len(rows)) < chances] = np.nan
        return np.isnan(observed), likelihoods


def _uniform(size: int) -> np.ndarray:
    return uniform(torch.empty(size, dtype=torch.float64, device="cpu")).numpy()


def _goes_left(split: Mapping[str, Any], cells: np.ndarray) -> np.ndarray:
    is_left = cells < split["cut"] if "cut" in split else np.isin(cells, split["levels"])
    return np.where(np.isnan(cells), split["missing_left"], is_left)


def _chances(tree: Tree, observed: np.ndarray, rows: np.ndarray) -> np.ndarray:
    if not isinstance(tree, dict):
        return np.full(len(rows), tree)
    chances, is_left = np.empty(len(rows)), _goes_left(tree, observed[tree["column"], rows])
    for side, is_there in ("left", is_left), ("right", ~is_left):
        chances[is_there] = _chances(tree[side], observed, rows[is_there])
    return chances


def _sampled(values: Any, weights: Any, is_discrete: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A bounded sample as (columns, rows), with its weights and the number of real rows that each stands for.

    As in `fit`, whole weights of discrete rows are counts, and others are scaled to their effective sample size.
    """
    if weights is not None:
        weights = np.asarray(weights.detach().cpu() if torch.is_tensor(weights) else weights, dtype=np.float64)
    rows = np.arange(len(values)) if weights is None else np.flatnonzero(weights)
    if len(rows) > (most := min(_MOST_ROWS, max(_FEWEST_ROWS, _MOST_CELLS // values.shape[1]))):
        rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
    sample, ones = np.ascontiguousarray(np.asarray(values)[rows].T), np.ones(len(rows))
    weights = ones if weights is None else weights[rows]
    if is_discrete and not (weights % 1).any():
        return sample, weights, weights
    weights = weights / weights.max()
    return sample, weights * weights.sum() / np.square(weights).sum(), ones


def _order(gains: np.ndarray, missing_cells: np.ndarray) -> list[int]:
    """Columns go before those whose missing cells they explain, and otherwise the fullest go first.

    `gains[k, j]` is what column k tells of whether j is missing, beyond what any complete column does. This is a
    greedy feedback arc set, in whole nats.
    """
    lost_if_after = np.floor(gains.clip(min=0) - gains.T.clip(min=0)).clip(min=0)
    losses, order = lost_if_after.sum(0), []
    for _ in gains:
        order.append(first := int(np.lexsort((missing_cells, losses))[0]))
        losses -= lost_if_after[first]
        losses[first] = np.inf
    return order


def _log_likelihood(counts: np.ndarray) -> np.ndarray:
    """Of (2, ...) counts of present and missing cells, at their own frequencies."""
    counts = counts.clip(min=1e-30)
    return (counts * np.log(counts / counts.sum(0))).sum(0)


def _splits(counts: np.ndarray, is_category: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every split of (2, columns, bins) counts, whose bin 0 holds the rows that lack the column.

    Returns:
        The gains, (2, columns, 2, bins): of the rules, which are the splits with a side that is all missing, and of all
        splits; for bin 0 on the left and on the right; with the first so many other bins on the left. A gain is net of
        the nats that name the split among its column's, which keeps chance out of the trees. Then the bins' order.
    """
    lacking, bins, total = counts[..., :1], counts[..., 1:], counts.sum(-1)[..., None, None]
    sizes = bins.sum(0)
    # The best subset of levels is a prefix in the order of their rates (Breiman). An unseen level has the mean rate.
    rates = np.where(sizes > 0, bins[1] / sizes.clip(min=1e-30), (total[1] / total.sum(0))[..., 0])
    order = np.where(is_category[:, None], rates, 0).argsort(kind="stable")
    below = np.concatenate([0 * lacking, np.take_along_axis(bins, order[None], -1).cumsum(-1)], -1)
    left = np.stack([below + lacking, below], 2)
    gains = _log_likelihood(left) + _log_likelihood(total - left) - _log_likelihood(total)
    choices = (sizes > 0).sum(-1).clip(min=1)
    gains[..., 1:] -= np.where(is_category, (choices - 1) * math.log(2), np.log(choices))[:, None, None]
    is_rule = np.minimum(left[0], total[0] - left[0]) <= 1e-9 * total.sum(0)
    return np.stack([np.where(is_rule, gains, -np.inf), gains]), order


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits well between two: likely a rule's own limit, and neither row's value."""
    middle, gap = (low + high) / 2, high - low
    first = -math.floor(math.log10(gap)) - 1 if gap > 0 else 0
    rounded = (round(middle, digits) for digits in range(first, first + 3))
    return next((number for number in rounded if abs(number - middle) < 0.49 * gap), middle)


class _Grower:
    """Grows trees greedily on one sample, (columns, rows)."""

    def __init__(self, sample: np.ndarray, codec: Codec, weights: np.ndarray, copies: np.ndarray) -> None:
        self.sample, self.codec, self.weights, self.copies = sample, codec, weights, copies
        self.missing = np.isnan(sample)
        self.is_category = np.isin(np.arange(len(sample)), list(codec.discrete))
        self.bins = np.stack([*map(self._binned, range(len(sample)))], 1)

    def _binned(self, column: int) -> np.ndarray:
        bins, cells = np.zeros(self.sample.shape[1], np.uint8), self.sample[column, ~self.missing[column]]
        if self.is_category[column]:
            bins[~self.missing[column]] = 1 + cells % (_BINS - 1)
        elif len(cells):
            edges = np.sort(cells)[np.arange(1, _BINS - 1) * len(cells) // (_BINS - 1)]
            bins[~self.missing[column]] = 1 + edges.searchsorted(cells)
        return bins

    def first_gains(self, targets: np.ndarray) -> np.ndarray:
        """(columns, targets): the gain of each column's best split of all the rows."""
        missing, gains = np.ascontiguousarray(self.missing[targets].T, np.float64), []
        for bins, is_category in zip(self.bins.T, self.is_category, strict=True):
            members = csr_array((self.weights, bins, np.arange(len(bins) + 1))).T
            hits = (members @ missing).T
            counts = np.stack([np.bincount(bins, self.weights) - hits, hits])
            gains.append(_splits(counts, np.full(len(targets), is_category))[0].max((0, 2, 3)))
        return np.stack(gains)

    def tree(self, target: int, candidates: np.ndarray, rows: np.ndarray, depth: int = 0) -> Tree:
        is_missing, weights, width = self.missing[target, rows], self.weights[rows], len(candidates)
        leaf = float(np.average(is_missing, weights=weights))
        if is_missing.all() or not is_missing.any() or not width or depth == _DEPTH:
            return leaf
        places = self.bins[rows][:, candidates] + _BINS * np.arange(width)
        places += (_BINS * width * is_missing)[:, None]
        counts = np.bincount(places.ravel(), weights.repeat(width), 2 * width * _BINS).reshape(2, width, _BINS)
        least = 1 + math.log(2 * width)  # one more parameter, and the choice of a column and of a side
        # Rules come first, so that they hold in every draw, and not only in those that resemble the data's rows.
        for kind, screened in enumerate(_splits(counts, self.is_category[candidates])[0].max((2, 3))):
            best = np.argsort(-screened, kind="stable")[:_FINALISTS]
            finalists = candidates[best[screened[best] > least / 2]]  # an exact cut seldom doubles a gain
            splits = (self._split(int(column), target, rows, kind) for column in finalists)
            gain, split = max(splits, key=lambda pair: pair[0], default=(0.0, {}))
            if gain > least:
                break
        else:
            return leaf
        is_left = _goes_left(split, self.sample[split["column"], rows].astype(np.float64))
        if is_left.all() or not is_left.any():  # two floats that stand for one value
            return leaf
        sides = ("left", rows[is_left]), ("right", rows[~is_left])
        return split | {side: self.tree(target, candidates, there, depth + 1) for side, there in sides}

    def _split(self, column: int, target: int, rows: np.ndarray, kind: int) -> tuple[float, dict[str, Any]]:
        """The column's best rule (`kind` 0) or split (1) of these rows, among all its values, and its gain."""
        cells, is_seen, coded = self.sample[column, rows], ~self.missing[column, rows], self.codec.columns[column]
        bins = np.zeros(len(rows), np.int64)
        if isinstance(coded, Number):
            values, places = np.unique(cells[is_seen], return_inverse=True)
        else:
            values, places = np.arange(self.codec.discrete[column]), cells[is_seen]
        bins[is_seen], size = 1 + places, 1 + len(values)
        counts = np.bincount(bins + size * self.missing[target, rows], self.weights[rows], 2 * size)
        every_gain, (order,) = _splits(counts.reshape(2, 1, size), self.is_category[[column]])
        gains, copies = every_gain[kind, 0], np.bincount(bins, self.copies[rows], size)
        left = np.append(0, copies[1 + order].cumsum()) + np.array([[copies[0]], [0]])
        gains[np.minimum(left, copies.sum() - left) < _LEAF_ROWS] = -np.inf
        side, taken = np.unravel_index(gains.argmax(), gains.shape)
        # Where no row lacks the column, one that does follows the most rows.
        missing_left = side == 0 if copies[0] else 2 * left[side, taken] > copies.sum()
        split: dict[str, Any] = {"column": column, "missing_left": bool(missing_left)}
        if isinstance(coded, Number) and 0 < taken < len(values):
            cut = _roundest(*coded.exact(values[taken - 1 : taken + 1]).tolist())
            split["cut"] = float(coded.units.to_core(np.array([cut]))[0])
        else:
            split["levels"] = sorted(order[:taken].tolist())
        return float(gains[side, taken]), split
