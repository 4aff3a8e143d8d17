r"""The gain from a sparse table, by leave-one-out likelihood.

Akaike's charge takes every cell for a parameter that the rows must pay to learn. Where most cells are empty
that is far too much: it can exceed the child's entropy. There we predict each row from the others, by

.. math:: \hat p(y \mid x) = \frac{n_{xy} - 1 + \alpha}{n_x - 1 + K \alpha}.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..data.rows import Rows
from ..schema import MAX_CELLS
from ..tensors import index, per_chunk, spans
from .families import Family, Scorer, as_arrays
from .table_families import CountScorer

_ROWS_A_CELL = 5  # Cochran's rule for when the chi-square limit holds
_SMOOTHINGS = (0.02, 0.2, 2.0)
# A table also gains by pulling its child towards uniform. The child alone may do so too, or that would pass for a link.
_SMOOTHINGS_ALONE = tuple(0.02 * 10 ** (step / 2) for step in range(13))


def is_sparse(freedom: np.ndarray, count: float) -> np.ndarray:
    """Whether tables with these degrees of freedom have too few rows for Akaike's charge."""
    return _ROWS_A_CELL * freedom > count


def sparse_pair_gains(rows: Rows, freedom: np.ndarray) -> tuple[Tensor, Tensor, Tensor] | None:
    """The pairs of discrete columns whose tables are sparse, and the gain of each on the rows that hold both cells.

    Args:
        freedom: For each discrete column, the number of levels that occur, less one.
    """
    discrete, device = rows.schema.discrete, rows.device
    levels = rows.schema.array[discrete]
    held = 1 - rows.columns(discrete).isnan().float().mean(0).cpu().numpy() if rows.has_missing else 1.0
    load = freedom / np.maximum(held, 1e-9)  # a missing cell takes its row from every table of its column
    if not is_sparse(load.max() ** 2, rows.count):
        return None
    first, second = np.nonzero(np.triu(is_sparse(np.outer(load, load), rows.count), 1))
    fits = levels[first] * levels[second] <= MAX_CELLS
    children, parents = np.where(levels[first] >= levels[second], [first, second], [second, first])[:, fits]
    if not len(children):
        return None
    codes, weights, gains = rows.columns(discrete).T.contiguous(), _Weights(rows.weights, len(rows), device), []
    step = per_chunk(max(len(rows), int(levels[children].max() * levels[parents].max()) // 8), device, 1 << 17)
    alone = None if rows.has_missing else _alone(codes.long(), index(levels, device), weights)
    for span in spans(len(children), step):
        chosen = index(children[span], device)
        child, parent, size = codes[chosen], codes[index(parents[span], device)], index(levels, device)[chosen]
        observed = None
        if alone is None:
            observed = ~(child + parent).isnan()
            child, parent = child.nan_to_num(0), parent.nan_to_num(0)
        without = _alone(child.long(), size, weights, observed) if alone is None else alone[chosen]
        total = _log_likelihoods(child.long(), size, parent.long(), weights, _SMOOTHINGS, observed).amax(0) - without
        count = rows.resident_count if observed is None else (observed * weights.rows).sum(1).clamp(min=1)
        gains.append((total - _coincidence(len(rows.schema))) / count)
    return index(discrete[children], device), index(discrete[parents], device), torch.cat(gains).to(rows.dtype)


class LeaveOneOutScorer(Scorer):
    """For children of many levels. The charge is what the plug-in information overstates the leave-one-out gain by."""

    is_symmetric = False

    def __init__(self, counted: CountScorer) -> None:
        self.counted, self.count, self.breadth = counted, counted.count, counted.breadth
        self.weights = _Weights(counted.weights, counted.codes.shape[1], counted.device)

    def screen(self, families: Sequence[Family], size: int) -> np.ndarray:
        return self.counted.screen(families, size)

    def __call__(self, families: Sequence[Family], candidates: np.ndarray) -> np.ndarray:
        counted, levels = self.counted, self.counted.levels.astype(np.float64)
        children, parents = as_arrays(families, counted.size)
        cells = (levels[parents].prod(1) * levels[children] * levels[-1])[:, None] * levels[candidates]
        is_open = (cells <= MAX_CELLS) & ((candidates[:, :, None] != parents[:, None]).all(2))
        is_open |= (cells <= MAX_CELLS) & (candidates == counted.size)
        family, slot = np.nonzero(is_open)
        members = counted.members(children[family], np.column_stack([parents[family], candidates[family, slot]]))
        result = np.stack([np.zeros(candidates.shape), np.full(candidates.shape, np.inf)])
        if len(members):
            nodes, place = np.unique(children[family], return_inverse=True)
            alone = self._score(counted.members(nodes, parents[:1, :0].repeat(len(nodes), 0)), _SMOOTHINGS_ALONE)
            information, gain = self._score(members, _SMOOTHINGS) - alone[:, place]
            arrows = (members[:, 1:] < counted.size).sum(1)
            charge = information - gain + arrows * _coincidence(counted.size)
            result[:, family, slot] = np.where(arrows > 0, [information, charge], 0) / self.count
        return result

    def _score(self, members: np.ndarray, smoothings: Sequence[float]) -> np.ndarray:
        """(2, families): plug-in and leave-one-out log-likelihoods of each first member, given the rest."""
        counted, device, scores = self.counted, self.counted.device, []
        cost = max(counted.codes.shape[1], int(counted.levels[members].prod(1).max()) // 8)
        for span in spans(len(members), per_chunk(cost, device, 1 << 17)):
            codes = counted.codes[index(members[span], device)].long()
            strides = index(counted.strides(members[span], 0), device)
            child, given = codes[:, 0], (codes * strides[:, :, None]).sum(1)
            size = index(counted.levels[members[span, 0]], device)
            found = _log_likelihoods(child, size, given, self.weights, smoothings, with_plug_in=True)
            scores.append(torch.stack([found[-1], found[:-1].amax(0)]))
        return torch.cat(scores, 1).cpu().numpy()


class _Weights:
    """Each row's weight, and how much of it is left out: one of its copies if weights are counts, or else all."""

    def __init__(self, weights: Tensor | None, length: int, device: torch.device) -> None:
        self.rows = torch.ones(length, dtype=torch.float64, device=device) if weights is None else weights
        self.left_out = self.rows.clamp(max=1) if (self.rows == self.rows.round()).all() else self.rows


def _coincidence(size: int) -> float:
    """Nats for being the best of the pairs of `size` columns, beyond what every edge pays for that.

    Two rows that share a cell by chance each predict the other, so luck counts twice in a leave-one-out score: it
    passes t nats with a chance of up to exp(-t / 2), where Akaike's does with about exp(-t) / 10.
    """
    return 2 * math.log(10 * size)


def _alone(child: Tensor, size: Tensor, weights: _Weights, observed: Tensor | None = None) -> Tensor:
    """(tables,) leave-one-out log-likelihoods with no parent."""
    steps = spans(len(child), per_chunk(child.shape[1], child.device, 1 << 17))
    return torch.cat(
        [
            _log_likelihoods(
                child[span],
                size[span],
                torch.zeros_like(child[span]),
                weights,
                _SMOOTHINGS_ALONE,
                None if observed is None else observed[span],
            ).amax(0)
            for span in steps
        ]
    )


def _log_likelihoods(
    child: Tensor,
    size: Tensor,
    given: Tensor,
    weights: _Weights,
    smoothings: Sequence[float],
    observed: Tensor | None = None,
    with_plug_in: bool = False,
) -> Tensor:
    """(smoothings, tables) leave-one-out log-likelihoods of (tables, rows) codes, and last the plug-in one if asked.

    Args:
        size: The number of levels of each child.
        given: The joint level of its parents.
        observed: The rows that each table holds, if not all.
    """
    weight = weights.rows.expand(child.shape) if observed is None else weights.rows * observed

    def counts(cells: Tensor) -> Tensor:
        return weight.new_zeros(len(cells), int(cells.max()) + 1).scatter_add_(1, cells, weight).gather(1, cells)

    joint, margin = counts(given * size[:, None] + child), counts(given)
    others, all_others = ((count - weights.left_out).clamp_(min=0).float() for count in (joint, margin))
    predictions = [(others + alpha).div_(all_others + alpha * size[:, None]) for alpha in smoothings]
    if with_plug_in:
        predictions.append(joint.clamp(min=1e-300) / margin.clamp(min=1e-300))
    return torch.stack([(prediction.log_() * weight).sum(1) for prediction in predictions])
