r"""Raising the ELBO of a Gaussian, by Newton's method or by Adam.

For the potential U, the optimum has :math:`E_q[\nabla U] = 0` and the precision :math:`E_q[\nabla^2 U]`. Unlike
the mode, that point is well defined in a funnel.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..fitting.ascent import Adam
from ..randomness import generator, normal
from .curvature import Curvature
from .gaussian import Gaussian
from .potential import Energy

_PATIENCE = 12  # times as many rounds may be spent on reaching the posterior

_ADAM_STEPS, _CHECK_EVERY, _ADAM_RATE = 500, 25, 0.055


class Objective:
    """The ELBO, up to a constant. Every Gaussian is judged on the same random numbers, so noise cancels."""

    def __init__(
        self,
        energy: Energy,
        like: Tensor,
        cells: int,
        is_vectorised: bool,
        tick: Callable[[], object],
        is_late: Callable[[], bool] = bool,
    ) -> None:
        """`cells` is a rough cost of one point, and `tick` is called for each gradient."""
        self.energy, self.cells, self.seed, self.tick = energy, cells, _new_seed(), tick
        self.is_late = is_late
        self._draw(normal(like, len(like), min(16, max(4, 50_000 // cells)) if is_vectorised else 4))

    def afresh(self) -> "Objective":
        """On new draws, and more of them."""
        other = copy.copy(self)
        other._draw(normal(self.noise, len(self.noise), self.noise.shape[1] ** 2))
        return other

    def _draw(self, noise: Tensor) -> None:
        self.noise = noise / noise.square().mean(1, keepdim=True).sqrt()
        self.known: WeakKeyDictionary[Gaussian, Tensor] = WeakKeyDictionary()

    def terms(self, q: Gaussian) -> Tensor:
        """log p - log q at each point."""
        if q not in self.known:
            log_guide = -q.log_volume - self.noise.square().sum(0).repeat_interleave(2) / 2
            terms = -self.energy(q.pairs(self.noise), self.seed) - log_guide
            self.known[q] = terms.nan_to_num(-math.inf, -math.inf, -math.inf)
        return self.known[q]

    def __call__(self, q: Gaussian) -> float:
        return float(self.terms(q).mean())

    def curvature(self, q: Gaussian, pairs: int) -> tuple[Curvature, Tensor]:
        """At fresh points, with their noise. Signs have the second moments of normal noise, and less variance."""
        self.tick()
        noise = normal(q.loc, len(q.loc), pairs).sign()
        return Curvature(self.energy, q.pairs(noise), _new_seed(), q.unit), noise


class Ascent(NamedTuple):
    q: Gaussian
    is_settled: bool
    """Whether it stopped changing."""
    is_smooth: bool
    """Whether the last rounds went as the Hessian promised."""


def newton(objective: Objective, q: Gaussian, rates: list[float], caution: int = 0, holds_hubs: bool = False) -> Ascent:
    """Take a round at each rate, or until three in a row gain nothing. The first `caution` steps are short.

    A round that lowers the ELBO by more than its noise is undone, and the next is shorter.
    """
    size, done, trust, best, idle, smooth = len(q.loc), 0, 1.0, objective(q), 0, 0
    slack = 0.5 + math.sqrt(size / objective.noise.shape[1]) / 2
    for number in range(_PATIENCE * len(rates)):
        if done == len(rates) or idle == 3 or objective.is_late():
            break
        rate = trust * rates[done]
        curvature, noise = objective.curvature(q, 2 if objective.cells * (4 + len(q.hubs)) < 100_000 else 1)
        if not curvature.is_finite:
            q, done = (q.scaled(0.25), done) if best == -math.inf else (q, done + 1)
            best = max(best, objective(q))
            continue
        proposal, node_step, hub_step = q.updated(curvature, noise, rate, floor=0.05 if caution else 1e-3)
        step = node_step if holds_hubs else node_step + hub_step
        step = step.clamp(-proposal.unit, proposal.unit) if number < caution else step
        promise, growth = -float(curvature.gradients.mean(0) @ step), (proposal.unit / q.unit).log()
        length, drop = _line_search(curvature, step, promise)
        proposal = replace(proposal, loc=q.loc + rate * length * step)
        value = objective(proposal)
        is_taken, is_gain = value >= best - slack, value > best + 0.02 * slack
        if is_taken:
            q, best = proposal, max(best, value)
            if promise < 1e-3 * rate and float(growth.abs().max()) < 3e-3 * rate:
                return Ascent(q, True, True)
        trust = min(1.0, trust * (2 if is_taken else 0.4))
        idle, smooth = (idle + 1) * (not is_gain), (smooth + 1) * (is_taken and length >= 1)
        done += not (is_taken and (drop > 10 + size or float(growth.median()) > 1))  # travelling does not count
    return Ascent(q, False, smooth >= 2)


def _line_search(curvature: Curvature, step: Tensor, promise: float) -> tuple[float, float]:
    """How much of `step` to take, and how far the energy then drops. `promise` is minus its slope."""

    def drop(length: float) -> float:
        energy = curvature.energy(curvature.points.detach() + length * step, curvature.seed).mean()
        return float(curvature.value - energy.nan_to_num(math.inf, math.inf, math.inf))

    length = 1.0
    while 0.5 < length * promise < math.inf and (gained := drop(length)) < 0.1 * length * promise:
        length /= 3
    if not 0.5 < length * promise < math.inf:
        return length, 0.0
    # Far up an exponential wall, as with a scale that is much too small, Newton's steps are too short.
    while length >= 1 and gained > 10 + len(step) and (further := drop(2 * length)) > gained:
        length, gained = 2 * length, further
    return length, gained


def mean_field(objective: Objective, loc: Tensor, unit: Tensor) -> Gaussian:
    """The path that `AutoNormal` takes, in longer steps. It is slow, but seldom leaps into a poor optimum."""
    # With a long memory, the large gradients of the start would stall a parameter for hundreds of steps.
    adam, rate = Adam(torch.stack([loc, unit.log()]), memory=0.94), _ADAM_RATE
    best, pairs = Gaussian.independent(loc, unit), max(1, objective.noise.shape[1] // 4)
    record = objective(best)
    for step in range(1, _ADAM_STEPS + 1):
        if objective.is_late():
            break
        objective.tick()
        deviations = normal(loc, pairs, len(loc)) * adam.current[1].exp()
        deviations = torch.stack([deviations, -deviations], 1).flatten(0, 1)
        with torch.enable_grad():
            points = (adam.current[0] + deviations).requires_grad_()
            if (total := objective.energy(points, _new_seed()).sum()).requires_grad:
                slopes = -torch.autograd.grad(total, points)[0].nan_to_num(0, 0, 0)
                gradient = torch.stack([slopes.mean(0), (slopes * deviations).mean(0) + 1])
                adam.step(gradient, rate)
        if step % _CHECK_EVERY == 0:
            q = Gaussian.independent(adam.average[0].clone(), adam.average[1].exp())
            gain = (value := objective(q)) - record

            if gain > 0:
                best, record = q, value
            if not gain > 1 + len(loc) / 500 and (rate := rate / 3) < _ADAM_RATE / 5:
                break
    return best


def _new_seed() -> int:
    return int(torch.randint(1 << 30, (), device="cpu", generator=generator("cpu")))
