"""Ranks and normal scores, which no monotone change of a column can alter."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Ranks(NamedTuple):
    """(variables, rows) tensors."""

    levels: Tensor
    """Mid-ranks, scaled to lie between 0 and 1."""
    scores: Tensor
    """Normal scores with mean 0. Their variance is 1, less the part that ties hide."""


def rank(columns: Tensor) -> Ranks:
    """Rank each row of the (variables, rows) tensor `columns`. A NaN stays NaN, and is not counted."""
    width = columns.shape[1]
    ordered, order = columns.sort(1)
    steps = torch.arange(width, device=columns.device)
    length = (~ordered.isnan()).sum(1, keepdim=True).double()
    changes = ordered[:, 1:] != ordered[:, :-1]
    edge = changes.new_ones(len(columns), 1)
    first = (torch.cat([edge, changes], 1) * steps).cummax(1).values
    last = width - 1 - (torch.cat([edge, changes.flip(1)], 1) * steps).cummax(1).values.flip(1)
    levels = ((first + last + 1) / (2 * length)).masked_fill_(steps >= length, math.nan)
    scores = torch.special.ndtri(levels)
    # Count the variance that breaking ties at random would add. Without it, two columns that are
    # mostly zero in the same rows would seem to share many nats.
    hidden = ((last - first + 1).double().square() - 1) * scores.square().exp() * (math.pi / 6 / length**2)
    scores = _standardise(scores, hidden.nansum(1, keepdim=True) / length, length)
    # A column that already looks Gaussian is used as it is: ranks would blur a very strong link.
    raw = _standardise(ordered.double() - ordered.gather(1, length.long() // 2).double(), 0.0, length)
    is_gaussian = length - (raw * scores).nansum(1, keepdim=True) < 3
    scores = torch.where(is_gaussian, raw, scores)
    return Ranks(*(torch.empty_like(ordered).scatter_(1, order, ordered) for ordered in (levels, scores)))


def _standardise(values: Tensor, hidden_variance: Tensor | float, length: Tensor) -> Tensor:
    values = values - values.nansum(1, keepdim=True) / length
    variance = values.square().nansum(1, keepdim=True) / length + hidden_variance
    return values * variance.rsqrt().nan_to_num(posinf=0)
