"""The stages of set-up. Each proposes a Gaussian, which is accepted only if it raises the ELBO."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..inference.triangular import Arrows
from ..randomness import normal
from .covariance import Covariance
from .discovery import Latents, Skeleton, discover
from .factorise import factorise
from .gaussian import Gaussian
from .newton import Objective, mean_field, newton

_FOREST_SHARE = 0.9  # of the links' weight: a forest that holds less can mislead Newton's method
_CYCLES = 2
_NEAR_MISS = 10  # nats
_LEAST_CRAWL = 0.1  # nats in three rounds: so slow a crawl can still be tens of nats from its end


class Stages:
    """With a `given` skeleton, only its weights are found."""

    def __init__(
        self, objective: Objective, latents: Latents, given: Skeleton | None, max_parents: int | Literal["auto"]
    ) -> None:
        self.objective, self.latents, self.given, self.max_parents = objective, latents, given, max_parents

    def run(self, loc: Tensor, scale: float, rounds: int) -> Gaussian:
        objective, unit = self.objective, torch.full_like(loc, scale)
        skeleton = self._skeleton(Gaussian.independent(loc, unit), _FOREST_SHARE if rounds else 0)
        plain = Gaussian.independent(loc, unit, skeleton)
        if not rounds:
            return plain
        early, late = math.ceil(rounds / 3), rounds // 3
        opening = [1.0] * (early - early // 2) + [0.5] * (early // 2)  # full steps alone would oscillate
        # A symmetric start, as in a factor model, can be a saddle.
        q, is_settled, is_smooth = newton(objective, replace(plain, loc=loc + scale * normal(loc)), opening, caution=2)
        record, q = objective(q), self._with_parents(q, skeleton) if is_smooth else q
        if not objective.terms(q).var() < 2 + 0.02 * len(loc):  # far from Gaussian, it may have other optima
            slow = mean_field(objective, loc, unit)
            found = self._skeleton(slow, _FOREST_SHARE)
            other = Gaussian.independent(slow.loc, slow.unit, found)
            other = self._best(other, newton(objective, other, [0.5] * early).q)
            if objective(other) > record:
                q, is_settled, is_smooth = self._best(q, self._with_parents(other, found)), False, True
        q = q if is_smooth else self._with_parents(q, skeleton)
        if not is_settled and late:  # falling rates average out the noise
            q = self._leaps(q, late)
            q = self._best(q, newton(objective, q, [1 / (2 + number) for number in range(late)]).q)
        if 0 < objective(q) - objective(plain) < _NEAR_MISS:  # the draws that chose q flatter it
            objective = objective.afresh()
        return max(plain, q, key=objective)

    def _best(self, *candidates: Gaussian) -> Gaussian:
        return max(candidates, key=self.objective)

    def _skeleton(self, q: Gaussian, least_share: float) -> Skeleton:
        if self.given is not None:
            return self.given
        return discover(self.objective.curvature(q, 1)[0], self.latents, 2 if self.max_parents == 0 else least_share)

    def _with_parents(self, q: Gaussian, skeleton: Skeleton) -> Gaussian:
        """Factorise the nodes' Hessian, and let the rest adjust to that, for as long as it pays."""
        if (
            skeleton.is_whole
            or self.objective.is_late()
            or (self.given is not None and q.covariance.arrows.max_parents <= 1)
        ):
            return q
        value = self.objective(q)
        for _ in range(_CYCLES):
            proposal = replace(q, covariance=self._factorised(q), follows_forest=False)
            proposal, is_settled, _ = newton(self.objective, proposal, [1.0, 1.0, 0.5, 0.5])
            gain = self.objective(proposal) - value
            if not gain > 0:
                break
            has_moved = ((proposal.loc - q.loc) / q.unit)[q.hubs].abs().sum() > 1
            q, value = proposal, value + gain
            if is_settled or gain < 3 or not has_moved:
                break
        return q

    def _leaps(self, q: Gaussian, count: int) -> Gaussian:
        """Hooke and Jeeves' pattern search on the hubs.

        A scale and the many latents that it governs hold each other back, so that Newton's rounds crawl as EM does.
        Here the hubs leap twice as far as they last moved, and wait for the nodes to catch up before they are judged.
        """
        objective, previous = self.objective, q
        for _ in range(count if len(q.hubs) and len(q.nodes) else 0):
            if previous is q:
                q = self._best(q, newton(objective, q, [0.5] * 3).q)
                if not objective(q) > objective(previous) + _LEAST_CRAWL:
                    break
            leap = replace(q, loc=q.loc.index_add(0, q.hubs, (q.loc - previous.loc)[q.hubs], alpha=2))
            leap = newton(objective, leap, [1.0] * 2, holds_hubs=True).q
            if q.covariance.arrows.max_parents > 1:
                leap = self._best(leap, replace(leap, covariance=self._factorised(leap)))
            leap = newton(objective, leap, [0.5] * 2).q
            if -_NEAR_MISS < objective(leap) - objective(q) < 0:  # it may only have left a curved valley
                leap = newton(objective, leap, [1.0, 0.5, 0.5, 0.5]).q
            previous, q = q, self._best(q, leap)
        return q

    def _factorised(self, q: Gaussian) -> Covariance:
        """Local latents come last among the nodes, and keep their own scales."""
        old, count = q.covariance, len(q.nodes) - int(np.sum(self.latents.is_local))
        product, unit = (
            self.objective.curvature(q, 2 if count < 1000 else 1)[0].among(q.nodes[:count]),
            old.scales[:count],
        )
        given = None if self.given is None else _resized(old.arrows, count)
        new = factorise(product, unit, self.max_parents, given)
        if count == len(q.nodes):
            return new
        bases = (torch.cat([basis, basis.new_zeros(len(q.nodes) - count, basis.shape[1])]) for basis in new[3:5])
        scales = torch.cat([new.scales, old.scales[count:]])
        return Covariance(
            _resized(new.arrows, len(scales)), new.slopes, scales, next(bases), next(bases), new.stretches
        )


def _resized(arrows: Arrows, size: int) -> Arrows:
    ends = arrows.children.cpu().numpy(), arrows.parents.cpu().numpy()
    return arrows if size == arrows.size else Arrows(size, *ends, arrows.children.device)
