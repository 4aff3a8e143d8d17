"""Arrows that cells missing at random would bias.

If whether y is missing depends on k, then y -> k learns k only from the rows that show y. EM mends that slowly, or
never if some values of k always hide y. With k -> y, the same rows give the right conditional.
"""

import math

import torch

from ..data.rows import Rows
from ..search.constraints import Constraints
from ..tensors import index

_ROWS, _MOST_VARIABLES, _BINS = 8192, 256, 8
_CHANCE = 30.0  # of a chi-squared with 7 degrees of freedom: one time in 10,000
_MUCH_EMPTIER = 0.9
_LEAST_EXPLAINED = 0.02  # of the variance of whether a cell is missing


def against_selection_bias(rows: Rows, is_thrifty: bool = False) -> Constraints | None:
    """Forbids the arrows from a column to any fuller one on which its being missing depends.

    `is_thrifty` also forbids those to any much fuller one. Few missing cells then have an observed descendant, and
    the others integrate to 1 at no cost: the factored likelihood of Little and Rubin (2019, chapter 7).
    """
    size = len(rows.schema)
    if not (rows.has_missing or rows.imputed is not None) or size > _MOST_VARIABLES:
        return None
    sample = rows.sample(_ROWS)
    values = sample.values.T.double().contiguous()
    missing = values.isnan() if sample.imputed is None else sample.imputed.T
    values = values.masked_fill(missing, math.inf)
    shown = (~missing).sum(1, keepdim=True)
    bins = torch.searchsorted(values.sort(1).values, values) * _BINS // shown.clamp(min=1)
    is_few = index((rows.schema.array > 0) & (rows.schema.array <= _BINS), values.device)[:, None] > 0
    bins = values.where(is_few, bins).masked_fill(missing, -1)
    members = (bins[:, None] == torch.arange(_BINS, device=bins.device)[:, None]).float()
    # Pearson's test of (y is missing) against the bins of k, as (k, y) matrices.
    counts, hidden = members.sum(2, keepdim=True), members @ missing.T.float()
    totals = counts.sum(1).clamp(min=1)
    share = hidden.sum(1) / totals
    explained = ((hidden - counts * share[:, None]).square() / counts.clamp(min=1)).sum(1)
    statistic = explained / (share * (1 - share)).clamp(min=1 / len(sample))
    least = (_LEAST_EXPLAINED * totals).clamp(min=_CHANCE + 4 * math.log(size))
    is_biased = ((statistic > least) & (shown > shown.T)) | ((_MUCH_EMPTIER * shown > shown.T) & is_thrifty)
    forbidden = {(y, k) for k, y in is_biased.nonzero().tolist()} - set(rows.schema.arrows)
    return Constraints(forbidden=sorted(forbidden)) if forbidden else None
