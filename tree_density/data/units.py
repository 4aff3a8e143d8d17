"""The units and the grids in which columns were recorded."""

import numpy as np
import torch
from torch import Tensor


def robust_units(values: Tensor, span: np.ndarray) -> tuple[Tensor, Tensor]:
    """Each column's median and scaled median deviation, so that one wild value cannot round the others away."""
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

    It is the median spacing of neighbouring values, each weighted by the rarer of its two ends.
    So a few stray values do not hide a grid, and one point mass in a continuum does not invent one.
    """
    ordered = columns.sort(1).values  # NaN comes last, and is left out
    spacings = ordered.diff()
    if not spacings.shape[1]:
        return columns.new_zeros(len(columns))
    run = (spacings > 0).cumsum(1)
    counts = torch.zeros_like(ordered).scatter_add_(1, run, (spacings >= 0).to(spacings))
    counts[:, 0] += 1
    weights = torch.minimum(counts.gather(1, run), counts.gather(1, (run - 1).clamp(min=0))) * (spacings > 0)
    spacings, order = spacings.sort(1)
    cumulative = weights.gather(1, order).cumsum(1)
    median = spacings.gather(1, torch.searchsorted(cumulative, cumulative[:, -1:] / 2))[:, 0]
    return median.nan_to_num(0) * ((spacings == 0).sum(1) > 0.02 * (spacings >= 0).sum(1))
