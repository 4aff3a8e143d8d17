"""The few directions in which a sparse covariance is furthest from the inverse of the Hessian."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..randomness import normal
from .covariance import Covariance
from .hessian import NOISE, Product

_BLOCK = 4
_LEAST_GAIN = 0.05  # nats, for a direction


class Stretched(NamedTuple):
    covariance: Covariance
    divergence: float
    """An estimate of the KL divergence plus log det H / 2."""
    is_positive: bool
    """Whether H was positive, beyond rounding, in every direction seen."""


def whitened(product: Product, covariance: Covariance) -> Product:
    """Products with L' H L, which is the identity if the covariance L L' is exact."""
    return lambda vectors: covariance.root_transposed(product(covariance.root(vectors))).nan_to_num(0, 0, 0)


def stretch_extremes(product: Product, covariance: Covariance, most: int = 32) -> Stretched:
    r"""Block Lanczos, for the stiffest and softest Ritz pairs :math:`(\lambda, u)` of the whitened Hessian W.

    Stretching u by :math:`\lambda^{-1/2}` gains :math:`(\lambda - 1 - \log \lambda) / 2` nats, converged or not.
    """
    arrows, slopes, scales = covariance[:3]
    sparse, size = Covariance.sparse(arrows, slopes, scales), len(scales)
    times, probes = whitened(product, sparse), normal(scales, size, 2 * _BLOCK).sign()
    answers = times(probes)
    if (answers - probes).square().sum(0).mean() < 4 * _LEAST_GAIN:  # all gains add up to |W - I|^2 / 4
        return Stretched(sparse, -float(sparse.log_volume), True)
    basis = scales.new_empty(min(size, 5 * most + 2 * _BLOCK), size)
    projected, block, used, costs = scales.new_zeros(len(basis), len(basis)), normal(scales, size, _BLOCK), 0, []
    rest, rest_answers = probes, answers
    while used < len(basis):
        for _ in range(2):  # twice is enough, even where the Krylov space is exhausted and only rounding is left
            block = torch.linalg.qr(block - basis[:used].T @ (basis[:used] @ block)).Q[:, : len(basis) - used]
        new, used = slice(used, used + block.shape[1]), used + block.shape[1]
        basis[new], image = block.T, times(block)
        projected[new, :used] = (basis[:used] @ image).T
        shares = block.T @ probes
        rest, rest_answers = rest - block @ shares, rest_answers - image @ shares
        # Hutchinson's estimate of the trace outside the basis, as in Hutch++.
        outside = (size - used) * (rest * rest_answers).sum() / rest.square().sum().clamp(min=1e-300)
        values, vectors = torch.linalg.eigh(projected[:used, :used])
        costs.append(_extremes(values, outside, size, most)[2])
        if len(costs) > 4 and max(costs[-4:]) - min(costs[-4:]) < _LEAST_GAIN + 1e-5 * size:
            break
        block = image + 1e-10 * image.norm() * normal(image) / size**0.5
    softest = sparse.root(basis[:used].T @ vectors[:, :1]) / scales[:, None]
    if values[0] < min(0.1, NOISE * float(softest.square().sum())):  # rounding alone could give this curvature
        values[0] = 0
    is_kept, bulk, cost = _extremes(values, outside, size, most)
    u, scales = basis[:used].T @ vectors[:, is_kept], scales / bulk.sqrt()
    duals = u / scales[:, None]
    duals = duals - arrows.apply(slopes, duals, transposed=True)
    directions = Covariance.sparse(arrows, slopes, scales).root(u)
    stretches = -(_trusted(values)[is_kept] / bulk).log() / 2
    covariance = Covariance(arrows, slopes, scales, directions, duals, stretches)
    return Stretched(covariance, cost - float(sparse.log_volume), bool(values[0] > 0))


def _trusted(values: Tensor) -> Tensor:
    """If W is not positive, any direction that would grow more than threefold is left alone."""
    return values if values[0] > 0 else values.where(values > 1 / 9, 1)


def _extremes(values: Tensor, outside: Tensor, size: int, most: int) -> tuple[Tensor, Tensor, float]:
    r"""Which of the rising Ritz values to keep, the mean m of all other eigenvalues, and the KL up to a constant.

    As in extreme components analysis (Welling, Agakov and Williams, 2003), try every number from each end:
    keeping k leaves :math:`(\sum \log \lambda + (n - k) \log m) / 2`.
    """
    trusted, count = _trusted(values), len(values)
    outside = outside.clamp(min=(size - count) * trusted.min())
    ranked, order = trusted.sort()
    sums, logs = (torch.cat([v.new_zeros(1), v.cumsum(0)]) for v in (ranked, ranked.log()))
    soft = torch.arange(min(most, count) + 1, device=values.device)[:, None]
    stiff = soft.T
    kept = soft + stiff
    bulk = (outside + sums[count - stiff] - sums[soft]) / (size - kept)
    costs = (logs[soft] + logs[-1] - logs[count - stiff] + (size - kept) * bulk.log()) / 2
    costs = (costs + kept * max(_LEAST_GAIN, 1e-5 * size)).where(kept <= min(most, count, size - 1), torch.inf)
    low, high = divmod(int(costs.argmin()), len(soft))
    ranks = order.argsort()
    return (ranks < low) | (ranks >= count - high), bulk[low, high], float(costs[low, high])
