"""Mutual information that sees any dependence, from matrix products.

Bins see any shape but saturate; the Gaussian formula is sharp but blind. So we count in soft bins
of rank, and add back what those bins would have lost on a Gaussian pair of the same correlation.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.rows import Rows
from ..schema import Schema
from ..tensors import per_chunk, spans
from .counts import AvailableCaseCounts, Indicators, PairCounts, set_symmetric, x_log_x
from .gaussian import gaussian_information, pairwise_correlation
from .gram import add_products
from .ranks import rank

_STRIP_CELLS = 1 << 26
SAMPLE_ROWS = 50_000
_TABLE_SIZE, _TABLE_STEP = 64, 0.04  # of the square root of the Gaussian information


def sample_size(rows: Rows) -> int:
    """The most rows that are binned: fewer of wide data, to bound the work."""
    return min(SAMPLE_ROWS, max(5000, 50_000_000 // len(rows.schema.continuous)))


def binned_gains(rows: Rows, charge: float) -> Tensor:
    """(continuous, continuous then discrete): information, less `charge` nats a degree of freedom."""
    continuous = rows.schema.continuous
    size = len(continuous)
    sample = rows.sample(sample_size(rows))
    values = sample.columns(continuous)
    levels = torch.empty_like(values, dtype=torch.float32, memory_format=torch.contiguous_format)
    scores = torch.empty_like(levels, dtype=torch.float64)
    for span in spans(size, per_chunk(len(sample), rows.device)):
        ranks = rank(values[:, span].T.contiguous())
        levels[:, span], scores[:, span] = ranks.levels.T, ranks.scores.T
    # Few bins find weak, smooth links; many find sharp ones. Wide data gets fewer, to bound the work.
    finest = int(np.clip(min(1.5 * len(sample) ** (1 / 3), 12_000 / size), 3, 32))
    gains, price = scores.new_empty(size, len(rows.schema), dtype=rows.dtype), charge * rows.count
    if rows.has_missing:  # each pair has its own rows, on which the scores are no longer standardised
        correlations, overlaps = pairwise_correlation(Rows(scores, Schema((0,) * size), rows.dtype))
        spread = scores.square().nanmean(0).nan_to_num(0).sqrt()  # but ties still hide part of their variance
        correlations *= spread.outer(spread)
    for strip in spans(size, max(256, _STRIP_CELLS // (len(rows.schema) * (finest - 1) ** 2))):
        rest, height = slice(strip.start, None), strip.stop - strip.start
        if rows.has_missing:
            correlation, overlap = correlations[strip, rest], overlaps[strip, rest]
        else:
            correlation, overlap = (
                (scores[:, strip].T @ scores[:, rest]).div_(len(sample)),
                scores.new_tensor(len(sample)),
            )
        linear = gaussian_information(correlation).to(rows.dtype)
        best = pad(linear - (max(price, 0.5) / overlap).to(linear), (0, len(rows.schema) - size))
        for bins in sorted({min(4, finest), finest}):
            information, trace, square, count = _soft_information(
                levels[:, rest], height, sample, bins, rows.has_missing
            )
            freedom = trace[:height, None] * trace
            chance = (freedom + 2 * (2 * square[:height, None] * square).sqrt()) / 2
            information -= torch.maximum(chance, price * freedom) / count
            information[:, : linear.shape[1]] += linear - _binned_gaussian_information(linear, bins)
            best = torch.maximum(best, information)
        set_symmetric(gains, best, strip.start)
    return gains


def _soft_bins(levels: Tensor, bins: int) -> Tensor:
    """Share each level in (0, 1) linearly between its two nearest of `bins` points, along a new last axis."""
    points = torch.arange(bins, device=levels.device, dtype=levels.dtype)
    return ((levels * bins - 0.5).clamp(0, bins - 1)[..., None] - points).abs_().neg_().add_(1).relu_()


def _soft_information(
    levels: Tensor, height: int, sample: Rows, bins: int, has_missing: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | float]:
    """The soft tables' information for the first `height` columns, the size of chance fluctuations, and the rows."""
    size, discrete, kind = levels.shape[1], sample.schema.discrete, AvailableCaseCounts if has_missing else PairCounts
    codes = Indicators(sample.schema.array[discrete] + kind.extra_levels, levels.device)
    indicators = Indicators(np.concatenate([np.full(size, bins + kind.extra_levels), codes.levels]), levels.device)
    joint = levels.new_zeros(int(indicators.bounds[height]), indicators.width)
    single = levels.new_zeros(indicators.width, dtype=torch.float64)
    self_tables = levels.new_zeros(size, bins, bins)
    for span in spans(len(sample), per_chunk(indicators.width, levels.device, least=1024)):
        shares = _soft_bins(levels[span], bins)
        if has_missing:
            shares.nan_to_num_(0)
        self_tables.baddbmm_(shares.permute(1, 2, 0), shares.transpose(0, 1))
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
    scale = self_tables.sum(2).clamp(min=1e-6).rsqrt()
    self_tables *= scale[:, :, None] * scale[:, None, :]
    hard = counts.freedom[size:].to(self_tables)
    trace = torch.cat([self_tables.diagonal(dim1=1, dim2=2).sum(1) - 1, hard]).clamp(min=0)
    square = torch.cat([self_tables.square().sum((1, 2)) - 1, hard]).clamp(min=0)
    information = counts.information(sample.dtype)
    varies = trace > 1e-4  # so that rounding cannot give a constant column an edge
    return information.mul_(varies).mul_(varies[:height, None]), trace, square, counts.overlap()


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
