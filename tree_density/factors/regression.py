"""Least squares for many nodes at once."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .base import Batch
from .layers import Linear

_RIDGES = (0.0, 1e-6, 1e-5, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 1e6)


def moments(layer: Linear, batches: Iterable[Batch]) -> Tensor:
    """Each node's float64 sums of products of (1, inputs, level indicators of `layer`, value)."""
    nodes = len(layer.bias)
    dense = 2 + (0 if layer.weight is None else layer.weight.shape[2])
    levels = 0 if layer.effects is None else layer.effects.shape[2]
    plain, mixed, pairs = (
        layer.bias.new_zeros(nodes, *size, dtype=torch.float64)
        for size in ((dense, dense), (dense, levels), (levels, levels))
    )
    for value, given, weights in batches:
        columns = plain.new_empty(nodes, dense, value.shape[1])
        columns[:, 0], columns[:, 1:-1], columns[:, -1] = 1, given.inputs, value
        weighted = columns if weights is None else columns * weights.unsqueeze(-2)
        plain.baddbmm_(weighted, columns.mT)
        # Scattering takes the place of one-hot products, whose cost grows with the levels squared.
        positions = layer.positions(given.codes)
        for slot in positions.split(1, 1) if levels else ():
            mixed.scatter_add_(2, slot.expand_as(weighted), weighted)
            ones = weighted[:, :1].expand_as(positions).flatten(1)
            pairs.flatten(1).scatter_add_(1, (slot * levels + positions).flatten(1), ones)
    total = torch.cat([torch.cat([plain, mixed], 2), torch.cat([mixed.mT, pairs], 2)], 1)
    order = [*range(dense - 1), *range(dense, dense + levels), dense - 1]
    return total[:, order][:, :, order]


def regress(moments: Tensor, shrink: bool) -> tuple[Tensor, Tensor]:
    """The (nodes, 1 + features) coefficients and (nodes,) residual variances from `moments`.

    With `shrink`, each node picks a ridge by generalised cross-validation, and its variance is the
    one to expect on new rows. Otherwise the result is maximum likelihood.
    """
    count = moments[:, 0, 0]
    mean = moments[:, 0, 1:] / count[:, None]
    covariance = moments[:, 1:, 1:] / count[:, None, None] - mean[:, :, None] * mean[:, None]
    variances = covariance.diagonal(dim1=1, dim2=2)[:, :-1]
    varies = variances > 1e-13 * mean[:, :-1].square()
    inverse_scale = variances.where(varies, 1).rsqrt() * varies
    correlation = covariance[:, :-1, :-1] * inverse_scale[:, :, None] * inverse_scale[:, None]
    spectrum, axes = torch.linalg.eigh(correlation)
    present = spectrum > 1e-13 * spectrum.shape[1]  # copies, and full sets of indicators, are collinear
    spectrum = spectrum.where(present, 1)
    along = ((covariance[:, -1, :-1] * inverse_scale)[:, None] @ axes)[:, 0] * present
    ridges = spectrum.new_tensor(_RIDGES if shrink else (0.0,))[:, None, None]
    kept = present * spectrum / (spectrum + ridges)
    variance = (covariance[:, -1, -1] - (along.square() / spectrum * kept * (2 - kept)).sum(2)).clamp(min=0)
    if shrink:
        count = count.clamp(min=1)
        spare = count - 1 - kept.sum(2)
        variance = variance * count * (count - 1) / spare.square().clamp(min=1e-9)
        variance = variance.where(spare > (count - 1) / 4 - 1e-3, torch.inf)  # too near to interpolation to judge
    variance, best = variance.min(0)
    kept = kept.take_along_dim(best[None, :, None], 0)[0]
    slopes = (axes @ (along * kept / spectrum)[:, :, None])[:, :, 0] * inverse_scale
    intercept = mean[:, -1:] - (slopes * mean[:, :-1]).sum(1, keepdim=True)
    return torch.cat([intercept, slopes], 1), variance
