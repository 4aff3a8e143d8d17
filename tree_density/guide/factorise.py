"""From products with a Hessian H to a Gaussian q with a small KL(q || N(0, H^-1)), at a cost linear in the size."""

from functools import partial
from typing import Literal

import numpy as np
import torch
from scipy.sparse import csr_array, diags
from torch import Tensor

from ..inference.triangular import Arrows
from ..randomness import generator, normal
from .covariance import Covariance
from .elimination import eliminate
from .hessian import Product, sparse_hessian
from .low_rank import stretch_extremes

_FEW_DIRECTIONS, _MOST_DIRECTIONS = 8, 32
_LEAST_SHIFT = 0.1  # of the diagonal; it lets a flat direction be about three times as wide as under mean-field


def factorise(
    product: Product, unit: Tensor, max_parents: int | Literal["auto"], arrows: Arrows | None = None
) -> Covariance:
    """Regress each latent on the parents that pay, at most `max_parents`, or else on exactly those in `arrows`.

    With `"auto"`, a few directions may be stretched too. `unit` is a rough scale for each latent, which stands in
    where the diagonal is not positive.
    """
    hessian, may_stretch = sparse_hessian(product, unit), max_parents == "auto" and arrows is None
    diagonal = unit.new_tensor(hessian.diagonal())
    scales = diagonal.where(diagonal > 0, (-diagonal).maximum(unit**-2)).rsqrt()
    if max_parents == "auto":
        max_parents = 32 if len(unit) <= 10_000 else 16  # few arrows cost little beside the model's own step
    parents, plain = max_parents if arrows is None else arrows, Covariance.diagonal(scales)
    if arrows is not None:
        plain = Covariance.sparse(arrows, scales.new_zeros(len(arrows)), scales)
    sparse = _shifted_factor(hessian, scales, parents, np.zeros(len(unit))) if parents and hessian.nnz else plain
    stretch = partial(stretch_extremes, product, most=_MOST_DIRECTIONS * may_stretch)
    best = stretch(sparse)
    # In a singular matrix, the arrows left out make a pivot tiny where it would be zero.
    if not best.is_positive and (is_wide := _is_wide(sparse, scales)).any():
        best = stretch(sparse := _shifted_factor(hessian, scales, parents, _LEAST_SHIFT * is_wide))
    # Where H is dense, the entries left out void the guarantee, and arrows can spoil a diagonal plus low rank.
    is_sure = may_stretch and sparse.log_volume > plain.log_volume and len(best.covariance.stretches) <= _FEW_DIRECTIONS
    if not (is_sure or sparse is plain) and (other := stretch(plain)).divergence < best.divergence:
        sparse, best = plain, other
    return best.covariance if may_stretch or sparse is not plain else plain


def _is_wide(covariance: Covariance, scales: Tensor) -> np.ndarray:
    """Which latents have a standard deviation over about three times `scales`."""
    variances = covariance.root(normal(scales, len(scales), 32)).square().mean(1)
    return ~(variances < scales**2 / _LEAST_SHIFT).cpu().numpy()


def _shifted_factor(hessian: csr_array, scales: Tensor, parents: int | Arrows, shifts: np.ndarray) -> Covariance:
    """Eliminate, with Manteuffel's shift of the diagonal around any latent where the matrix proves indefinite."""
    scaling = diags(scales.cpu().numpy())
    rng = np.random.default_rng(int(torch.randint(1 << 62, (), device="cpu", generator=generator("cpu"))))
    links = scaling @ (hessian - diags(hessian.diagonal())) @ scaling
    for attempt in range(6):
        slopes, pivots, is_indefinite = eliminate(csr_array(links + diags(1 + shifts)), parents, rng)
        children, sources = slopes.nonzero()
        arrows = parents if isinstance(parents, Arrows) else Arrows(len(scales), children, sources, scales.device)
        ends = arrows.children.cpu().numpy().copy(), arrows.parents.cpu().numpy().copy()
        values = scales.new_tensor(slopes[ends] if len(arrows) else [])
        in_units = values * scales[arrows.children] / scales[arrows.parents]
        covariance = Covariance.sparse(arrows, in_units, scales / scales.new_tensor(pivots).sqrt())
        if not (shifts.any() or is_indefinite.any()):
            return covariance
        is_near = ~(arrows.solve(values.abs(), scales.new_tensor(is_indefinite)[:, None])[:, 0] < 0.01).cpu().numpy()
        if not (is_unsafe := is_near | (_is_wide(covariance, scales) & (shifts > 0))).any():
            return covariance
        shifts = np.where(is_unsafe, np.maximum(2 * shifts, _LEAST_SHIFT * 4**attempt), shifts)
    return Covariance.sparse(arrows, torch.zeros_like(values), scales)
