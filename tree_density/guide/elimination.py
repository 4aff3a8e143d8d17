r"""Tismenetsky's incomplete Cholesky factorisation, in rounds of latents that are not one another's parents.

A round makes the latents S regressions :math:`x_S = B x_R + \sigma \epsilon` on the rest, with
:math:`B_{ij} = -H_{ij} / H_{ii}` on the arrows and :math:`\sigma_i^2 = 1 / H_{ii}`. What remains of the reverse KL
divergence is the same problem with

.. math:: H' = H_{RR} + B^\top H_{SR} + H_{RS} B + B^\top H_{SS} B

This is positive definite whichever arrows are left out, and the result is never worse than mean-field.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags

from ..inference.triangular import Arrows
from .hessian import NOISE, row_width

_LEAST_GAIN = 1e-5  # nats, for an arrow that must pay


class Regressions(NamedTuple):
    slopes: csr_array
    """A row for each child."""
    pivots: np.ndarray
    is_indefinite: np.ndarray
    """Where a pivot was negative, and has been replaced."""


def eliminate(matrix: csr_array, parents: int | Arrows, rng: np.random.Generator) -> Regressions:
    """Factorise a matrix whose diagonal is about 1, with at most so many `parents` or with the arrows given."""
    size = matrix.shape[0]
    left, pivots, is_indefinite, found = np.arange(size), np.ones(size), np.zeros(size, bool), []
    if isinstance(parents, Arrows):
        ends = parents.children.cpu().numpy(), parents.parents.cpu().numpy()
        pattern = csr_array((np.ones(len(parents)), ends), shape=matrix.shape)
    while len(left):
        diagonal = matrix.diagonal()
        is_positive = diagonal > NOISE
        pivot = np.where(is_positive, diagonal, np.maximum(-diagonal, 1))
        links, strengths = _strong_links(matrix, pivot, size, rng)
        if isinstance(parents, Arrows):
            is_chosen = parents.depths[left] == parents.depths[left].max()
            arrows = csr_array(links[is_chosen] * pattern[left[is_chosen]][:, left])
        else:
            is_wanted = strengths > 2 * _LEAST_GAIN
            degrees = np.bincount(_rows(links), is_wanted, len(left))
            wanted = _masked(links, is_wanted & ~_beyond(links, strengths, parents)[0])
            is_chosen = _independent_set(wanted, degrees, rng)
            arrows = wanted[is_chosen]
        chosen, rest = np.flatnonzero(is_chosen), np.flatnonzero(~is_chosen)
        slopes = csr_array(diags(-(is_positive / pivot)[chosen]) @ arrows[:, rest])
        found.append((left[chosen][_rows(slopes)], left[rest][slopes.indices], slopes.data))
        pivots[left[chosen]], is_indefinite[left[chosen]] = pivot[chosen], diagonal[chosen] < -1e-3
        above = links[chosen]
        half = csr_array(slopes.T) @ (above[:, rest] + (above[:, chosen] + diags(pivot[chosen])) @ slopes / 2)
        matrix, left = csr_array(links[rest][:, rest] + (half + half.T + diags(diagonal[rest]))), left[rest]
    children, sources, values = map(np.concatenate, zip(*found, strict=True))
    return Regressions(csr_array((values, (children, sources)), shape=(size, size)), pivots, is_indefinite)


def _strong_links(
    matrix: csr_array, pivots: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[csr_array, np.ndarray]:
    """The entries off the diagonal that are among the strongest at either end, and their squared correlations.

    Dropping the rest bounds the fill-in, as in Kaporin's method. A problem of larger `size` can afford less of it.
    """
    rows, columns = _rows(matrix), matrix.indices
    weights = rng.uniform(1, 1.001, len(pivots)) / pivots  # breaks ties alike at both ends
    strengths = matrix.data**2 * (weights[rows] * weights[columns]) * (rows != columns)
    bars = np.maximum(_beyond(matrix, strengths, row_width(size))[1], _LEAST_GAIN * min(1, size / 50_000))
    is_kept = strengths > np.minimum(bars[rows], bars[columns])
    return _masked(matrix, is_kept), strengths[is_kept]


def _beyond(matrix: csr_array, strengths: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Which entries are not among the `count` strongest of their row, and each row's strongest such entry."""
    lengths = np.diff(matrix.indptr)
    is_long = lengths > count
    places, lengths = np.flatnonzero(np.repeat(is_long, lengths)), lengths[is_long]
    starts = np.repeat(lengths.cumsum() - lengths, lengths)
    places = places[np.argsort(starts + 1 / (2 + strengths[places] ** 0.25))]
    ranks = np.arange(len(places)) - starts
    is_beyond, bars = np.zeros(len(strengths), bool), np.zeros(len(is_long))
    is_beyond[places], bars[is_long] = ranks >= count, strengths[places[ranks == count]]
    return is_beyond, bars


def _independent_set(wanted: csr_array, degrees: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Luby's algorithm among the latents of low degree, which cause the least fill-in."""
    is_open, is_chosen = degrees <= 1.25 * np.median(degrees) + 1, np.zeros(len(degrees), bool)
    priority, a, b = degrees + rng.random(len(degrees)), _rows(wanted), wanted.indices
    while is_open.any():
        is_live = is_open[a] & is_open[b]
        a, b, wins = a[is_live], b[is_live], is_open.copy()
        wins[np.where(priority[a] > priority[b], a, b)] = False
        is_chosen |= wins
        is_open[wins] = is_open[a[wins[b]]] = is_open[b[wins[a]]] = False
    return is_chosen


def _rows(matrix: csr_array) -> np.ndarray:
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def _masked(matrix: csr_array, is_kept: np.ndarray) -> csr_array:
    kept = np.flatnonzero(is_kept)
    return csr_array((matrix.data[kept], matrix.indices[kept], kept.searchsorted(matrix.indptr)), shape=matrix.shape)
