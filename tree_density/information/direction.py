"""How well a conditional fits along each direction of an edge, scored in closed form."""

import numpy as np
import torch
from torch import Tensor

from ..data.rows import Rows
from ..tensors import index, per_chunk, spans
from .counts import x_log_x
from .gaussian import gaussian_information
from .ranks import rank

_SAMPLE_ROWS = 8192


def reversal_gains(rows: Rows, edges: np.ndarray, linear: bool, ranked: bool) -> np.ndarray:
    """For each `(parent, child)` edge, the log-likelihood a row that reversing it would gain.

    A continuous child is scored by a Gaussian whose mean and variance follow the parent piecewise,
    and a discrete child by its table given the binned parent.

    Args:
        linear: Whether continuous pairs are linear Gaussians, for which direction is immaterial.
        ranked: Whether the factors fit any marginal, so that only normal scores matter.
    """
    kinds = rows.schema.array[edges] == 0
    matters = np.flatnonzero(kinds.sum(1) == 1 if linear else kinds.any(1))
    gains = np.zeros(len(edges))
    if not len(matters):
        return gains
    sample = rows.sample(_SAMPLE_ROWS)
    bins = int(np.clip(len(sample) ** 0.5 / 3, 2, 24))
    found = []
    for span in spans(len(matters), per_chunk(len(sample), rows.device)):
        columns = edges[matters[span]].T
        values = _present_pairs(sample.values.T[index(columns, rows.device)].double())
        ends = [_End(cells, sample.schema.array[at], bins, ranked) for cells, at in zip(values, columns, strict=True)]
        found.append(_gain(ends[1], ends[0]) - _gain(ends[0], ends[1]))
    gains[matters] = torch.cat(found).cpu().numpy()
    return np.where(np.abs(gains) > 1e-9, gains, 0)


def _present_pairs(values: Tensor) -> Tensor:
    """(2, edges, rows) values, in which each edge repeats the rows that hold both cells in place of the others."""
    lacks = values.isnan().any(0)
    if not lacks.any():
        return values
    steps = torch.arange(lacks.shape[1], device=lacks.device) % (~lacks).sum(1, keepdim=True).clamp(min=1)
    return values.take_along_dim(lacks.byte().argsort(dim=1, stable=True).gather(1, steps)[None], 2).nan_to_num(0)


class _End:
    """One end of some edges, as (edges, rows) standardised values and bin numbers."""

    def __init__(self, raw: Tensor, levels: np.ndarray, bins: int, ranked: bool) -> None:
        self.is_discrete = index(levels, raw.device) > 0
        ranks = rank(raw)
        values = ranks.scores if ranked else raw
        values = values - values.mean(1, keepdim=True)
        values = values * values.square().mean(1, keepdim=True).rsqrt().nan_to_num(posinf=0)
        self.values = values * ~self.is_discrete[:, None]
        self.bins = torch.where(self.is_discrete[:, None], raw, ranks.levels * bins).long()
        self.size = max(bins, int(levels.max()))

    def by_bin(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(values), self.size).scatter_add_(1, self.bins, values)


def _gain(parent: _End, child: _End) -> Tensor:
    """The gain in mean log-likelihood from giving the child its parent, less Akaike's charge."""
    x, y = parent.values, child.values
    length = x.shape[1]
    count = parent.by_bin(torch.ones_like(x))
    used = (count > 0).sum(1)
    x_centred, y_centred = (v - (parent.by_bin(v) / count.clamp(min=1)).gather(1, parent.bins) for v in (x, y))
    explained = parent.by_bin(x_centred * y_centred).square() / (parent.by_bin(x_centred.square()) + 1e-12)
    scatter = (parent.by_bin(y_centred.square()) - explained).clamp(min=0)
    variance = (scatter + scatter.sum(1, keepdim=True) / length) / (count + 1) + 1e-12
    parameters = (used - 1) * torch.where(parent.is_discrete, 2, 4)
    piecewise = (-0.5 * (count * variance.log()).sum(1) - parameters) / length
    continuous = torch.maximum(piecewise, gaussian_information((x * y).mean(1)))

    # Only a continuous parent, with its few bins, has a discrete child here.
    width = min(parent.size, 24)
    cells = parent.bins.clamp(max=width - 1) * child.size + child.bins
    joint = x.new_zeros(len(x), width * child.size).scatter_add_(1, cells, torch.ones_like(x))
    marginal = child.by_bin(torch.ones_like(x))
    entropies = x_log_x(joint).sum(1) - x_log_x(count).sum(1) - x_log_x(marginal).sum(1)
    discrete = (entropies - (used - 1) * ((marginal > 0).sum(1) - 1) / 2) / length + np.log(length)
    return torch.where(child.is_discrete, discrete, continuous)
