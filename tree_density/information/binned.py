"""Mutual information that sees any dependence, from matrix products.

Bins see any shape but saturate; the Gaussian formula is sharp but blind. So we count in soft bins
of rank, and add back what those bins would have lost on a Gaussian pair of the same correlation.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..rows import Rows
from ..schema import Schema
from ..tensors import per_chunk, spans
from .counts import GappyCounts, Indicators, PairCounts, x_log_x
from .gaussian import gaussian_information, pairwise_correlation
from .gram import add_products
from .ranks import rank

MAX_COLUMNS = 10_000
SAMPLE_ROWS = 50_000
_TABLE_SIZE, _TABLE_STEP = 64, 0.04  # of the square root of the Gaussian information


def binned_gains(rows: Rows, charge: float) -> Tensor:
    """(continuous, continuous then discrete): information, less `charge` nats a degree of freedom."""
    continuous = rows.schema.continuous
    size = len(continuous)
    if size > MAX_COLUMNS:
        raise ValueError(
            f"there are {size:,} continuous columns, and the limit for the binned estimator is "
            f'{MAX_COLUMNS:,}; use factor="gaussian" (or estimator="gaussian"), or pass structure='
        )
    sample = rows.sample(min(SAMPLE_ROWS, max(5000, 50_000_000 // size)))
    values = sample.columns(continuous)
    levels = torch.empty_like(values, dtype=torch.float32, memory_format=torch.contiguous_format)
    scores = torch.empty_like(levels, dtype=torch.float64)
    for span in spans(size, per_chunk(len(sample), rows.device)):
        ranks = rank(values[:, span].T.contiguous())
        levels[:, span], scores[:, span] = ranks.levels.T, ranks.scores.T
    if rows.has_gaps:  # each pair has its own rows, on which the scores are no longer standardised
        correlation, overlap = pairwise_correlation(Rows(scores, Schema((0,) * size), rows.dtype))
        spread = scores.square().nanmean(0).nan_to_num(0).sqrt()  # but ties still hide part of their variance
        correlation *= spread.outer(spread)
    else:
        correlation, overlap = (scores.T @ scores).div_(len(sample)), scores.new_tensor(len(sample))
    linear, price = gaussian_information(correlation).to(rows.dtype), charge * rows.count
    gains = linear.new_zeros(size, len(rows.schema))
    gains[:, :size] = linear - max(price, 0.5) / overlap
    # Few bins find weak, smooth links; many find sharp ones. Wide data gets fewer, to bound the work.
    finest = int(np.clip(min(1.5 * len(sample) ** (1 / 3), 12_000 / size), 3, 32))
    for bins in sorted({min(4, finest), finest}):
        information, trace, square, count = _soft_information(levels, sample, bins, rows.has_gaps)
        freedom = trace[:size, None] * trace
        chance = (freedom + 2 * (2 * square[:size, None] * square).sqrt()) / 2
        information -= torch.maximum(chance, price * freedom) / count
        information[:, :size] += linear - _binned_gaussian_information(linear, bins)
        gains = torch.maximum(gains, information)
    gains[:, :size] = (gains[:, :size] + gains[:, :size].T) / 2
    return gains.fill_diagonal_(0)


def _soft_bins(levels: Tensor, bins: int) -> Tensor:
    """Share each level in (0, 1) linearly between its two nearest of `bins` points, along a new last axis."""
    points = torch.arange(bins, device=levels.device, dtype=levels.dtype)
    return ((levels * bins - 0.5).clamp(0, bins - 1)[..., None] - points).abs_().neg_().add_(1).relu_()


def _soft_information(
    levels: Tensor, sample: Rows, bins: int, has_gaps: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | float]:
    """Plug-in information of the soft tables, the size of each column's chance fluctuations, and each pair's rows."""
    size, discrete, kind = levels.shape[1], sample.schema.discrete, GappyCounts if has_gaps else PairCounts
    codes = Indicators(sample.schema.array[discrete] + kind.extra_levels, levels.device)
    indicators = Indicators(np.concatenate([np.full(size, bins + kind.extra_levels), codes.levels]), levels.device)
    joint = levels.new_zeros(int(indicators.bounds[size]), indicators.width)
    single = levels.new_zeros(indicators.width, dtype=torch.float64)
    own = levels.new_zeros(size, bins, bins)
    for span in spans(len(sample), per_chunk(indicators.width, levels.device, least=1024)):
        shares = _soft_bins(levels[span], bins)
        if has_gaps:
            shares.nan_to_num_(0)
        own.baddbmm_(shares.permute(1, 2, 0), shares.transpose(0, 1))
        features = shares[..., 1 - kind.extra_levels :].flatten(1)
        if len(discrete):
            features = torch.cat(
                [features, codes.encode(kind.codes(sample[span].columns(discrete)), features.dtype)], 1
            )
        add_products(joint, features)
        single += features.sum(0)
    counts = kind(indicators, joint, single, len(sample))
    # Under independence, 2N times the information is a weighted sum of chi-squares. Its mean and
    # variance factor into these two sums over the spectrum of each column's own table.
    scale = own.sum(2).clamp(min=1e-6).rsqrt()
    own *= scale[:, :, None] * scale[:, None, :]
    hard = counts.freedom[size:].to(own)
    trace = torch.cat([own.diagonal(dim1=1, dim2=2).sum(1) - 1, hard]).clamp(min=0)
    square = torch.cat([own.square().sum((1, 2)) - 1, hard]).clamp(min=0)
    information = counts.information(sample.dtype)
    varies = trace > 1e-4  # so that rounding cannot give a constant column an edge
    return information.mul_(varies).mul_(varies[:size, None]), trace, square, counts.overlap()


def _binned_gaussian_information(information: Tensor, bins: int) -> Tensor:
    """What soft bins read on Gaussian pairs with this much information."""
    table = _gaussian_table(bins).to(information)
    position = (information.sqrt() / _TABLE_STEP).clamp(max=_TABLE_SIZE - 1)
    below = position.long().clamp(max=_TABLE_SIZE - 2)
    return table[below].lerp(table[below + 1], position - below).square()


@cache
def _gaussian_table(bins: int) -> Tensor:
    """Square roots of the binned information of Gaussian copulas, by quadrature."""
    cells = 4 * bins * max(1, 32 // bins)
    edges = torch.linspace(0, 1, cells + 1, dtype=torch.float64, device="cpu")
    middles = (edges[1:] + edges[:-1]) / 2
    information = (torch.arange(_TABLE_SIZE, dtype=torch.float64, device="cpu") * _TABLE_STEP).square()
    spread = (-information).exp()[:, None, None]
    centre = (1 - spread.square()).sqrt() * torch.special.ndtri(middles)[:, None]
    mass = torch.special.ndtr((torch.special.ndtri(edges) - centre) / spread).diff(dim=2) / cells
    shares = _soft_bins(middles, bins)
    joint = shares.T @ mass @ shares
    binned = x_log_x(joint).sum((1, 2)) - x_log_x(joint.sum(1)).sum(1) - x_log_x(joint.sum(2)).sum(1)
    return binned.clamp(min=0).sqrt()
