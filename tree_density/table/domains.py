"""Reading a `Domain` from a column of numbers: its grid, its point masses and its bounds; and its `Units`."""

import math
from collections.abc import Sequence

import numpy as np

from ..domain import Domain
from .units import Units

MOST_ATOMS = 40
_ROWS_AN_ATOM = 150  # each has weights of its own, and takes its rows from those that show the trend
_SAMPLE_ROWS = 50_000
_HEAPING = 1.5  # an atom is at least this many times as frequent as the values beside it
_RAREST_ATOM = 0.001  # as a share of the rows that do not hold the commonest value
_STRAY_SHARE = 0.001  # so few rows off a grid do not hide it
_END_SHARE, _END_ROWS = 0.03, 10  # the outermost rows, which show whether the values crowd against an end
_TIED_END = 5, 20  # the least and the most rows that must hold the very end, for it to be a bound
_TREND_ROWS, _TREND_SHARE = 2000, 0.8  # the share of a column's variance that a trend explains
_SIGN_REACH = 3  # in ranges of the values. Farther from them, a bound at 0 would change nothing.


def infer_domain(
    values: np.ndarray,
    precision: float = 2.0**-52,
    has_natural_zero: bool = True,
    follows_another: bool = False,
    copies: float = math.inf,
) -> Domain:
    """The domain that the values show.

    Args:
        values: Float64, with NaN for a missing cell.
        precision: The relative precision to which they were stored.
        has_natural_zero: Whether their sign means anything, which a date's does not.
        follows_another: Whether they follow another column closely. A sharp end may then be only where that
            column stops, and a trend must be free to go on past it.
        copies: How many times the table holds each of its rows, if that is known.
    """
    values = values[~is_missing] if (is_missing := np.isnan(values)).any() else values
    if len(values) > _SAMPLE_ROWS:
        values = np.append(np.random.default_rng(0).choice(values, _SAMPLE_ROWS, False), [values.min(), values.max()])
    points, counts = np.unique(values, return_counts=True)
    rarest = np.argsort(counts, kind="stable")
    common = np.sort(rarest[counts[rarest].cumsum() > _STRAY_SHARE * len(values)])
    step, decimals = _grid(points[common], precision)
    if step:
        cells = np.rint((points - points[common[0]]) / step)
        cells, places = np.unique(cells, return_inverse=True)
        points = (points[common[0]].round(decimals) + cells * step).round(decimals)
        counts = np.bincount(places, counts).astype(np.int64)
    if len(points) < 2:
        return Domain(step=step or None, origin=points[0] if step else None, is_inferred=True)
    # A few values that recur while the rows do not, such as doses, are all atoms.
    distinct = counts / min(_repeats(points, counts, step), copies if len(points) <= MOST_ATOMS else math.inf)
    is_atom = _atoms(points, distinct, step)
    # Values that fill their grid evenly, as months do, are not merely repeated rows.
    weights = counts if (np.diff(points) < 1.5 * step).all() else distinct
    low = _lower_bound(points, weights, is_atom[0], step, has_natural_zero, follows_another)
    high = -_lower_bound(-points[::-1], weights[::-1], is_atom[-1], step, has_natural_zero, follows_another)
    origin = None
    if step:
        offset = round(points[0] * 10**decimals) % round(step * 10**decimals) / 10**decimals
        low, high, origin = round(float(low), decimals), round(float(high), decimals), offset or None
    return Domain(low + 0.0, high + 0.0, step or None, points[is_atom] + 0.0, origin=origin, is_inferred=True)


def infer_units(values: np.ndarray) -> Units:
    """They change nothing for ordinary numbers. A centre is a round number, since the median is one row's value."""
    sample = values[:: max(1, len(values) // 20_000) | 1]
    sample = values if np.isnan(sample).mean() > 0.5 else sample
    low, median, high = np.nanquantile(sample, [0.1, 0.5, 0.9], method="nearest").tolist()
    if not (spread := high - low or float(np.nanmax(values) - np.nanmin(values))):
        return Units(median)
    centre = _roundest(median - spread / 4, median + spread / 4) if abs(median) > 100 * spread else 0.0
    return Units(centre, 1.0 if 1e-12 < spread < 1e12 else 2.0 ** round(math.log2(spread)))


def following(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Whether each column is nearly a linear function of one of the others."""
    sample = np.ma.masked_invalid([column[:: len(column) // _TREND_ROWS + 1] for column in columns])
    sample -= sample.mean(1, keepdims=True)
    values, is_observed = (sample / np.abs(sample).max(1, keepdims=True)).filled(0), ~np.ma.getmaskarray(sample)
    squares = values**2 @ is_observed.T  # over the rows that show both columns
    is_close = (values @ values.T) ** 2 > _TREND_SHARE * squares * squares.T
    np.fill_diagonal(is_close, False)
    return np.asarray(is_close.any(1))


def _grid(points: np.ndarray, precision: float) -> tuple[float, int]:
    """The widest step that all the values keep to, or else 0, and its decimals."""
    for decimals in range(13):
        scaled = points * 10.0**decimals
        largest = np.abs(scaled).max(initial=0)
        if (decimals and largest * precision > 0.05) or not 0 < largest < 2**53:
            break
        if (np.abs(scaled - (whole := np.rint(scaled))) <= 2 * precision * np.abs(scaled)).all():
            # A few values can share a divisor by chance.
            divisor = int(np.gcd.reduce((whole - whole[0]).astype(np.int64))) if len(points) > 6 else 1
            return max(1, divisor) / 10**decimals, decimals
    return 0.0, 0


def _repeats(points: np.ndarray, counts: np.ndarray, step: float) -> float:
    """How often a value occurs merely because rows repeat. Where values lie apart, the rarest ones show it."""
    is_sparse = (np.diff(points) > 1.5 * step).mean() > 0.5
    return float(np.quantile(counts, 0.1, method="lower") if is_sparse else np.gcd.reduce(counts))


def _atoms(points: np.ndarray, counts: np.ndarray, step: float) -> np.ndarray:
    """Whether each value recurs far more often than those near it, by a Poisson likelihood ratio."""
    expected = _HEAPING * (0.5 + (_counts_nearby(points, counts, step) if step else 0))
    evidence = np.where(counts > expected, counts * np.log(counts / expected) - counts + expected, 0)
    is_atom = (evidence > math.log(len(points)) + 2) & (counts >= _RAREST_ATOM * (counts.sum() - counts.max()))
    most = int(np.clip(counts.sum() // _ROWS_AN_ATOM, 3, MOST_ATOMS))
    is_atom[np.argsort(-evidence * is_atom, kind="stable")[most:]] = False
    return is_atom


def _counts_nearby(points: np.ndarray, counts: np.ndarray, step: float) -> np.ndarray:
    """The count that a smooth distribution would give each value, going by four cells of the grid on either side."""
    cells = np.rint((points - points[0]) / step)
    wanted = cells[:, None] + np.array([-4, -3, -2, -1, 1, 2, 3, 4])
    places = np.searchsorted(cells, wanted).clip(max=len(cells) - 1)
    near = counts[places] * (cells[places] == wanted)
    level = np.maximum(near[:, 3:5].mean(1), np.median(near, 1))
    for end, (beside, beyond) in (0, near[0, [4, 5]]), (-1, near[-1, [3, 2]]):
        level[end] = beside * max(1, beside / (beyond + 1))  # the slope carries on to an end
    return level


def _lower_bound(
    points: np.ndarray, counts: np.ndarray, is_atom: bool, step: float, has_natural_zero: bool, follows_another: bool
) -> float:
    """An end that the values crowd against, or else a sign that none crosses, or else -inf."""
    least, rows, ranks = points[0], counts.sum(), counts.cumsum()
    if is_atom or counts[0] >= np.clip(_END_SHARE * rows, *_TIED_END):
        return least
    bound = -math.inf
    if rows >= 10 * _END_ROWS and not follows_another:
        outer = max(_END_ROWS, _END_SHARE * rows)
        inner, lower, upper = points[np.searchsorted(ranks, [outer, rows / 4, 3 * rows / 4])]
        spacing = (inner - least) / outer
        if spacing <= 4 * (upper - lower) / rows:  # at least half as dense as in the middle
            bound = _roundest(least - 3 * spacing, least)  # the true end is up to a few spacings farther out
    if has_natural_zero and 0 <= least <= _SIGN_REACH * (points[-1] - least):
        # The end cell of a grid takes the whole tail, so it must not be a 0 that never occurs.
        bound = max(bound, min(least, step / 100))
    return least - ((least - bound) / step + 1e-3) // 1 * step if step and bound > -math.inf else bound


def _roundest(low: float, high: float) -> float:
    """The number in this range that has the fewest digits."""
    candidates = (round(float(low + high) / 2, digits) for digits in range(-308, 309))
    return next((number for number in candidates if low <= number <= high), high)
