r"""The best Gaussian on a skeleton, found by Newton's method on the variational objective.

For the potential U, the optimum has :math:`E_q[\nabla U] = 0` and the precision :math:`E_q[\nabla^2 U]`. Unlike
the mode, that point is well defined in a funnel.
"""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from ..randomness import generator, normal
from ..structure import Structure
from .discovery import SMALL, Skeleton, discover
from .gaussian import Gaussian
from .potential import Curvature, Energy, mean_energy

_PATIENCE = 12  # times as many rounds may be spent on reaching the posterior


def fit_gaussian(
    energy: Energy, loc: Tensor, scale: float, skeleton: Skeleton | None, precedence: np.ndarray, rounds: int
) -> Gaussian:
    """Start at `loc` with independent `scale`, and learn the skeleton too unless it is given."""

    def searched(q: Gaussian, is_rough: bool) -> Gaussian:
        if skeleton is not None:
            return q
        # At one point, not averaged: a latent that sets the others' scales is a hub too.
        curvature = Curvature(energy, q.pairs(normal(q.signs(1)))[:1], 0, q.unit)
        if not curvature.is_finite:
            return q
        found = discover(curvature, precedence, is_rough)
        is_same = found.arrows == q.skeleton.arrows and np.array_equal(found.hubs, q.skeleton.hubs)
        return q if is_same else Gaussian(found, q.loc, q.unit)

    independent = Skeleton(np.zeros(0, np.int64), Structure([()] * len(loc)))
    first = searched(Gaussian(skeleton or independent, loc, torch.full_like(loc, scale)), is_rough=rounds > 0)
    if not rounds:
        return first
    early, late = math.ceil(rounds / 3), rounds * 3 // 10
    opening = [1.0] * (early - early // 2) + [0.5] * (early // 2)  # full steps alone would oscillate
    q = copy.copy(first)
    q.loc = loc + scale * normal(loc)  # a symmetric start, as in a factor model, can be a saddle
    is_settled = _descend(energy, q, opening, caution=2)
    if not is_settled and len(loc) > SMALL:
        # A full first step shrinks hierarchical scales. Some models need that, and others never recover.
        _descend(energy, first, opening, caution=0)
        q = max(q, first, key=lambda candidate: candidate.bound(energy))
    if (found := searched(q, is_rough=False)) is not q or not is_settled:
        rates = [1.0] * 2 * (found is not q) + [0.5] * max(1, rounds - early - late - 2)
        rates += [1 / (3 + i) for i in range(late)]  # these average out the noise
        _descend(energy, found, rates, caution=0)
    return found


def _descend(energy: Energy, q: Gaussian, rates: list[float], caution: int) -> bool:
    """Take a round at each rate, and say whether q stopped changing. The first `caution` steps are short."""
    size, done = len(q.loc), 0
    for number in range(_PATIENCE * len(rates)):
        rate, before, seed = (
            rates[done],
            q.unit,
            int(torch.randint(1 << 30, (), device="cpu", generator=generator("cpu"))),
        )
        noise = q.signs(2 if size <= (SMALL if rate >= 0.5 else 10_000) else 1)
        curvature = Curvature(energy, points := q.pairs(noise), seed, q.unit)
        if not curvature.is_finite:
            q.root, q.scale = q.root / 4, q.scale / 4
            continue
        step = q.update(curvature, noise, rate, floor=0.05 if caution else 1e-3)
        if number < caution:
            step = step.clamp(-q.unit, q.unit)
        promise, growth = -float(curvature.gradients.mean(0) @ step), (q.unit / before).log()
        length, drop = _line_search(energy, points, step, seed, float(curvature.value), promise)
        q.loc = q.loc + rate * length * step
        if promise < 1e-3 * rate and float(growth.abs().max()) < 3e-3 * rate:
            return True
        done += rate < 1 or (drop < 10 + size and float(growth.median()) < 1)  # travelling does not count
        if done == len(rates):
            break
    return False


def _line_search(
    energy: Energy, points: Tensor, step: Tensor, seed: int, now: float, promise: float
) -> tuple[float, float]:
    """How much of `step` to take, and how far the energy then drops. `promise` is minus its slope."""

    def drop(length: float) -> float:
        return now - float(mean_energy(energy, points + length * step, seed).nan_to_num(math.inf, math.inf, math.inf))

    length = 1.0
    while length * promise > 0.5 and (gained := drop(length)) < 0.1 * length * promise:
        length /= 3
    if not length * promise > 0.5:
        return length, 0.0
    # Far up an exponential wall, as with a scale that is much too small, Newton's steps are too short.
    while length >= 1 and gained > 10 + len(step) and (further := drop(2 * length)) > gained:
        length, gained = 2 * length, further
    return length, gained
