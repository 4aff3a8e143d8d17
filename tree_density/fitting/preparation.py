"""What is read from the rows before any factor is fitted: units, grids, and rows to hold out."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..data.rows import Rows
from ..models.density import TreeDensity
from ..schema import Summary
from ..tensors import index

MAX_HELD_OUT = 4096


def set_units(model: TreeDensity, rows: Rows) -> None:
    """Standardise by medians, so that one wild value cannot round the others away."""
    continuous, size = rows.schema.continuous, len(rows.schema)
    if not len(continuous) and not model.context_size:
        return
    sample = rows.sample(255)
    if len(continuous):
        columns = index(continuous, rows.device)
        span = (rows.summary.high - rows.summary.low)[continuous]
        model.loc[columns], model.scale[columns] = _units(sample.columns(continuous).to(rows.dtype), span)
        model.constant[columns] = torch.from_numpy(span == 0).to(rows.device)
    if (width := model.context_size) and rows.context is not None and sample.context is not None:
        summary, features = Summary(rows.context[:, :width]), sample.context[:, :width].to(rows.dtype)
        model.loc[size:], model.scale[size:] = _units(features, summary.high - summary.low)


def _units(values: Tensor, span: np.ndarray) -> tuple[Tensor, Tensor]:
    columns = values.T.contiguous()
    centre = columns.median(1).values
    deviations = (columns - centre[:, None]).abs()
    scale = 1.4826 * deviations.median(1).values  # the standard deviation, for a Gaussian
    # A column that mostly repeats one value has no median deviation.
    for fallback in deviations.double().square().mean(1).sqrt(), values.new_tensor(span), centre.abs(), 1:
        scale = scale.where(scale > 0, fallback).to(values.dtype)
    return centre, scale


def grid_steps(columns: Tensor) -> Tensor:
    """The spacing of the grid that each row of `columns` was rounded to, and 0 where ties are rare.

    It is the median gap between neighbouring values, each gap weighted by the rarer of its two ends.
    So a few stray values do not hide a grid, and one heavy value in a continuum does not invent one.
    """
    ordered = columns.sort(1).values  # NaN comes last, and is left out
    gaps = ordered.diff()
    if not gaps.shape[1]:
        return columns.new_zeros(len(columns))
    run = (gaps > 0).cumsum(1)
    counts = torch.zeros_like(ordered).scatter_add_(1, run, (gaps >= 0).to(gaps))
    counts[:, 0] += 1
    weights = torch.minimum(counts.gather(1, run), counts.gather(1, (run - 1).clamp(min=0))) * (gaps > 0)
    gaps, order = gaps.sort(1)
    cumulative = weights.gather(1, order).cumsum(1)
    median = gaps.gather(1, torch.searchsorted(cumulative, cumulative[:, -1:] / 2))[:, 0]
    return median.nan_to_num(0) * ((gaps == 0).sum(1) > 0.02 * (gaps >= 0).sum(1))


def hold_out(rows: Rows, generator: torch.Generator) -> tuple[Rows, Rows]:
    """Split off some rows for early stopping. The training part has weights, which are 0 on those rows."""
    weights = rows.row_weights
    if rows.copies > 1:  # the completions of a row stay together
        first = replace(rows[:: rows.copies], weights=weights[:: rows.copies] * rows.copies)
        kept, held_out = hold_out(first, generator)
        return replace(rows, weights=kept.row_weights.repeat_interleave(rows.copies) / rows.copies), held_out
    if weights.frac().any():
        size = min(len(rows) // 5, round(MAX_HELD_OUT * len(rows) / rows.count))
        held = replace(rows, weights=None).positions(max(1, size), generator)
        return replace(rows, weights=weights.index_fill(0, held, 0)), rows[held]
    # A row of weight 10 is ten rows, and some of them can be held out.
    held = rows.positions(max(1, min(round(rows.count) // 5, MAX_HELD_OUT)), generator)
    left = weights.index_add(0, held, weights.new_full(held.shape, -1))
    return replace(rows, weights=left), replace(rows[held], weights=None)
