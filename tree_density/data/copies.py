"""Rows that repeat, and how much evidence they are.

Equal codes arise by chance, so each copy is one more observation. Equal continuous values do not: they are
one observation, written or weighted several times, and a flexible factor would put a point mass on it.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..tensors import index, per_chunk
from .rows import Rows

POINT_MASS = 20.0
"""A row with this many times the usual weight is a point mass of the distribution, and its copies are evidence."""


def distinct(rows: Rows) -> Rows:
    """Equal rows as one, with their weights added, in the order of their first appearance."""
    _, group = _hashes(rows.values, rows.context).unique(return_inverse=True)
    order = torch.arange(len(rows), device=rows.device)
    first = order.new_full((int(group.max()) + 1,), len(rows)).scatter_reduce_(0, group, order, "amin").sort().values
    return replace(rows[first], weights=group.bincount(rows.row_weights)[group[first]])


def without_repeats(rows: Rows) -> Rows:
    r"""`rows`, with the copies that chance cannot explain merged into single rows.

    Their weights then sum to Kish's effective sample size, :math:`(\sum w)^2 / \sum w^2`.
    """
    if (rows.context is None and not len(rows.schema.continuous)) or not _may_repeat(rows):
        return rows
    merged = distinct(rows.resident)
    weights = merged.row_weights
    is_counted = len(merged) < len(rows) or not weights.frac().any()
    if not is_counted or weights.max() == weights.min() == 1 or _repeats_by_chance(merged):
        return rows
    usual = weights[weights < POINT_MASS * weights.median()]
    weights = weights / (usual.square().sum() / usual.sum())
    return replace(merged, weights=None if (weights == 1).all() else weights).standing_for(rows.whole)


def _may_repeat(rows: Rows) -> bool:
    """By the birthday problem, a sample of a few times the root of the rows shows any copies that matter."""
    if rows.weights is not None:
        return True
    chosen = np.unique(np.random.default_rng(0).integers(len(rows), size=max(256, 8 * math.isqrt(len(rows)))))
    sample = rows[index(chosen, rows.device)]
    if len(continuous := rows.schema.continuous) and len(sample.values[:, continuous[0]].unique()) == len(sample):
        return not sample.values[:, continuous[0]].isfinite().all()  # NaN equals nothing, not even its copy
    return len(_hashes(sample.values, sample.context).unique()) < len(sample)


def _repeats_by_chance(merged: Rows) -> bool:
    """Whether most repeated rows have a neighbour one grid step away. Chance makes those as often as copies.

    Where only the context is continuous, as with fixed doses, any other outcome at that context is a neighbour.
    """
    continuous, discrete = merged.schema.continuous, merged.schema.discrete
    numbers = merged.columns(continuous).double()
    numbers = numbers if merged.context is None else torch.cat([numbers, merged.context.double()], 1)
    if len(merged) < 2:
        return False
    ordered = numbers.sort(0).values
    spacings = ordered.diff(dim=0)
    step = spacings.where(spacings > 0, math.nan).nanquantile(0.05, 0, interpolation="lower").nan_to_num(1)
    cells = ((numbers - ordered[0]) / (2 * step) + 0.25).floor()
    codes = merged.columns(discrete) if len(continuous) else None
    _, group, sizes = _hashes(cells, codes).unique(return_inverse=True, return_counts=True)
    is_repeated = merged.row_weights > merged.row_weights.min().clamp(max=1)
    return bool((sizes[group][is_repeated] > 1).double().mean() > 0.5)


def _hashes(*matrices: Tensor | None) -> Tensor:
    """A 64-bit number for each row of the matrices, laid side by side."""
    present = [matrix for matrix in matrices if matrix is not None]
    width, device = sum(matrix.shape[1] for matrix in present), present[0].device
    keys = index(np.random.default_rng(0).integers(1 << 62, size=width) * 2 + 1, device)
    hashes = []
    for chunks in zip(*(matrix.split(per_chunk(width, device)) for matrix in present), strict=True):
        bits = torch.cat([chunk.double() for chunk in chunks], 1).nan_to_num_(math.pi * 1e300).add_(0).view(torch.int64)
        # A round number's low bits are all zero, and a product would lose what its high bits say.
        hashes.append((bits ^ (bits >> 31) ^ (bits >> 52)).mul_(keys).sum(1))
    return torch.cat(hashes)
