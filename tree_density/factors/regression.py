"""Least squares for many nodes at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from .base import Batch, weigh
from .layers import Linear

TINY = 1e-100
"""Stands for 0 in a float64 divisor or logarithm, and leaves room for products."""

_RIDGES = (0.0, 1e-6, 1e-5, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 1e6)
_ROUNDING = 1e-13  # the relative error of a long float64 sum


class Regression(NamedTuple):
    coefficients: Tensor
    """(nodes, 1 + features)."""
    variance: Tensor
    """(nodes,): of the residual, and with a ridge the one to expect on new rows."""
    training_variance: Tensor


def moment_blocks(layer: Linear, batch: Batch, covariance: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each node's sums of products of (1, inputs, value) and the level indicators of `layer`, in three blocks."""
    value, given, weights = batch
    nodes, levels = len(value), 0 if layer.effects is None else layer.effects.shape[2]
    columns = value.new_empty(nodes, given.inputs.shape[1] + 2, value.shape[1], dtype=torch.float64)
    columns[:, 0], columns[:, 1:-1], columns[:, -1] = 1, given.inputs, value
    weighted = weigh(columns, weights)
    dense = weighted @ columns.mT
    if covariance is not None:
        members = torch.arange(1, covariance.shape[1] + 1, device=value.device)
        members[-1] = -1
        dense[:, members[:, None], members] += torch.einsum("nijr,nr->nij", covariance.double(), weighted[:, 0])
    # Scattering takes the place of one-hot products, whose cost grows with the levels squared.
    positions = layer.positions(given.codes).unbind(1)
    mixed = dense.new_zeros(nodes, columns.shape[1], levels)
    pairs = dense.new_zeros(nodes, levels * levels if len(positions) > 1 else 1)
    for slot, level in enumerate(positions):
        mixed.scatter_add_(2, level[:, None].expand_as(weighted), weighted)
        for earlier in positions[:slot]:
            pairs.scatter_add_(1, earlier * levels + level, weighted[:, 0])
    return dense, mixed, pairs


def moments(dense: Tensor, mixed: Tensor, pairs: Tensor) -> Tensor:
    """Join the sums of `moment_blocks` into one matrix over (1, inputs, level indicators, value)."""
    nodes, width, levels = mixed.shape
    if not levels:
        return dense
    pairs = pairs.expand(-1, levels * levels).reshape(nodes, levels, levels)
    pairs = pairs + pairs.mT + mixed[:, 0].diag_embed()
    total = torch.cat([torch.cat([dense, mixed], 2), torch.cat([mixed.mT, pairs], 2)], 1)
    order = [*range(width - 1), *range(width, width + levels), width - 1]
    return total[:, order][:, :, order]


def whitening(gram: Tensor) -> Tensor:
    """W with W' `gram` W = I, but for a column of zeros in place of each collinear direction."""
    inverse_scale = gram.diagonal(dim1=1, dim2=2).clamp(min=TINY).rsqrt()[:, :, None]
    spectrum, axes = torch.linalg.eigh(gram * inverse_scale * inverse_scale.mT)
    # Standardising in float32 leaves a full set of indicators collinear only to that precision.
    present = spectrum > 1e-10 * spectrum.shape[1]
    inverse_scale = inverse_scale * (gram.diagonal(dim1=1, dim2=2) > TINY)[:, :, None]
    return inverse_scale * axes * (spectrum.where(present, 1).rsqrt() * present)[:, None]


def regress(moments: Tensor, shrink: bool) -> Regression:
    """Regress the last variable of a matrix of `moments` on the others.

    With `shrink`, each node picks a ridge by generalised cross-validation, and its variance is the
    one to expect on new rows. Otherwise the result is maximum likelihood.
    """
    count = moments[:, 0, 0].clamp(min=TINY)
    mean = moments[:, 0, 1:] / count[:, None]
    covariance = moments[:, 1:, 1:] / count[:, None, None] - mean[:, :, None] * mean[:, None]
    variances = covariance.diagonal(dim1=1, dim2=2)[:, :-1]
    varies = variances > _ROUNDING * mean[:, :-1].square()
    inverse_scale = variances.where(varies, 1).rsqrt() * varies
    correlation = covariance[:, :-1, :-1] * inverse_scale[:, :, None] * inverse_scale[:, None]
    spectrum, axes = torch.linalg.eigh(correlation)
    present = spectrum > _ROUNDING * spectrum.shape[1]  # copies, and full sets of indicators, are collinear
    spectrum = spectrum.where(present, 1)
    along = ((covariance[:, -1, :-1] * inverse_scale)[:, None] @ axes)[:, 0] * present
    ridges = spectrum.new_tensor(_RIDGES if shrink else (0.0,))[:, None, None]
    kept = present * spectrum / (spectrum + ridges)
    variance = (covariance[:, -1, -1] - (along.square() / spectrum * kept * (2 - kept)).sum(2)).clamp(min=0)
    training_variance = variance
    if shrink:
        count = count.clamp(min=1)
        spare = count - 1 - kept.sum(2)
        variance = variance * count * (count - 1) / spare.square().clamp(min=1e-9)
        variance = variance.where(spare > (count - 1) / 4 - 1e-3, torch.inf)  # too near to interpolation to judge
    variance, best = variance.min(0)
    kept = kept.take_along_dim(best[None, :, None], 0)[0]
    slopes = (axes @ (along * kept / spectrum)[:, :, None])[:, :, 0] * inverse_scale
    intercept = mean[:, -1:] - (slopes * mean[:, :-1]).sum(1, keepdim=True)
    return Regression(torch.cat([intercept, slopes], 1), variance, training_variance.gather(0, best[None])[0])
