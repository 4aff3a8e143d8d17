"""The mutual information of every pair of columns, whatever their kinds."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..data.reading import read_rows
from ..data.rows import Rows
from ..devices import when_out_of_memory
from ..schema import Discrete
from ..tensors import index, own_precision
from .binned import binned_gains
from .counts import MAX_INDICATORS, AvailableCaseCounts, PairCounts
from .gaussian import Moments, gaussian_information, pairwise_correlation

MAX_INCOMPLETE_COLUMNS = 10_000
Estimator = Literal["binned", "gaussian"]


def mutual_information(
    x: Any, *, discrete: Discrete = None, weights: Any = None, estimator: Estimator = "binned"
) -> Tensor:
    """The mutual information of every pair of columns, in nats.

    Args:
        x: A (rows, variables) tensor or array. With missing cells, each pair uses the rows that hold both cells.
        discrete: The columns that hold codes, as in `fit`.
        weights: Row weights, as in `fit`.
        estimator: For pairs with a continuous column. `"binned"` sees any dependence; `"gaussian"`
            assumes Gaussians, and is faster. Discrete pairs always get the plug-in value.

    Returns:
        A symmetric (variables, variables) matrix with a zero diagonal, on the device of `x`.
    """
    if estimator not in ("binned", "gaussian"):
        raise ValueError(f'estimator must be "binned" or "gaussian", not {estimator!r}')
    rows, _ = read_rows(x, discrete, weights)
    with own_precision(rows.device), when_out_of_memory("pass fewer columns, since memory grows with their square"):
        return pair_gains(rows, estimator, 0.0)[0].clamp_(min=0)


def check_width(rows: Rows) -> None:
    """Refuse rows whose pairs would not fit in memory."""
    width = int((rows.schema.array[rows.schema.discrete] - 1).sum())
    if width > MAX_INDICATORS:
        raise ValueError(
            f"the discrete columns have {width:,} levels beyond their first, and the limit for counting "
            f"all pairs is {MAX_INDICATORS:,}; merge rare levels, drop columns, or pass structure="
        )
    if rows.has_missing and len(rows.schema) > MAX_INCOMPLETE_COLUMNS:
        raise ValueError(
            f"there are {len(rows.schema):,} columns, and with missing cells the limit for learning a structure is "
            f"{MAX_INCOMPLETE_COLUMNS:,}; drop columns, or pass structure="
        )


def pair_gains(rows: Rows, estimator: Estimator, charge: float) -> tuple[Tensor, PairCounts | None]:
    """Each pair's information less `charge` a degree of freedom, and the discrete pairs' counts."""
    discrete, continuous = rows.schema.discrete, rows.schema.continuous
    check_width(rows)
    counts = None
    if len(discrete):
        counts = (AvailableCaseCounts if rows.has_missing else PairCounts).of(rows)
        # float32 is twice as fast, and its error of 3e-7 nats is then small beside the charge.
        among_discrete = counts.information(rows.dtype, rows.dtype if charge > 1e-5 else torch.float64)
        freedom = counts.freedom.to(rows.dtype)
        if charge:
            freedom = freedom.clamp(min=1)  # so that rounding cannot give a constant column an edge
            if rows.has_missing:
                among_discrete -= freedom.outer(freedom) * (charge * rows.count / counts.overlap())
            else:
                among_discrete.addr_(freedom, freedom, alpha=-charge)
        if not len(continuous):
            return among_discrete, counts
    if estimator == "binned":
        upper = binned_gains(rows, charge)
    elif rows.has_missing:
        correlation, overlap = pairwise_correlation(rows)
        upper = (gaussian_information(correlation) - charge * rows.count / overlap).fill_diagonal_(0).to(rows.dtype)
        if counts:
            upper = torch.cat([upper, binned_gains(rows, charge)[:, len(continuous) :]], 1)
    else:
        moments = Moments(rows)
        upper = moments.information().to(rows.dtype).sub_(charge)
        if counts:
            mixed = moments.information_with(counts).to(upper) - 2 * charge * freedom
            upper = torch.cat([upper, mixed], 1)
    if charge and rows.count < 3:  # any two points lie on a line
        upper.zero_()
    if not len(discrete):
        return upper, counts
    gains = torch.cat([upper, torch.cat([upper[:, len(continuous) :].T, among_discrete], 1)])
    position = index(np.concatenate([continuous, discrete]).argsort(), rows.device)
    return gains[position[:, None], position], counts
