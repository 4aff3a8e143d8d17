"""The units and the grids in which columns were recorded."""

import numpy as np
import torch
from torch import Tensor

_REACH = 3.0  # in median deviations, which makes two standard deviations of a Gaussian
_GAUSSIAN_DEVIATION = 0.782  # E min(|z|, that reach)


def robust_units(values: Tensor, span: np.ndarray) -> tuple[Tensor, Tensor]:
    """Each column's mean and scaled mean deviation, with its values winsorised about the median.

    So one wild value cannot round the others away. The median itself would put a row's value in a saved model.
    """
    columns = values.T.contiguous()
    median = columns.median(1).values
    deviations = columns - median[:, None]
    reach = _REACH * deviations.abs().median(1, keepdim=True).values
    winsorised = deviations.clamp(-reach, reach).double()
    centre, scale = median + winsorised.mean(1).to(median), winsorised.abs().mean(1) / _GAUSSIAN_DEVIATION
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
