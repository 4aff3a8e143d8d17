"""Effective sample sizes and nested R-hat, from (draws, chains, size) tensors."""

from typing import NamedTuple

import torch
from pyro.ops.stats import autocovariance
from torch import Tensor

from ..tensors import per_chunk

SUPERCHAINS = 4
"""The chains form this many equal runs, and those of a run start from one point."""
MOST_R_HAT = 1.01


class Mixing(NamedTuple):
    """(size,) each: the worse of the figures for location and for spread. A constant gets NaN."""

    ess: Tensor
    r_hat: Tensor

    @classmethod
    def of(cls, draws: Tensor) -> "Mixing":
        """On the normal scores of split chains (Vehtari and others, 2021), so heavy tails and trends both show."""
        half, parts = len(draws) // 2, []
        for block in draws[-2 * half :].split(per_chunk(2 * half * draws.shape[1], draws.device), 2):
            scores = normal_scores(block).unflatten(0, (2, half)).transpose(0, 1).flatten(1, 2)
            both = torch.cat([scores, scores.abs()], 2)
            ess, r_hat = effective_draws(both).chunk(2), nested_r_hat(both, 2 * SUPERCHAINS).chunk(2)
            is_constant = (block == block[0, 0]).flatten(0, 1).all(0)
            parts.append(torch.stack([torch.fmin(*ess), torch.fmax(*r_hat)]).masked_fill(is_constant, torch.nan))
        return cls(*torch.cat(parts, 1))

    def shortfall(self, draws: int) -> Tensor:
        """How many times as long the chains must be. Both 1 / ESS and R-hat squared less 1 fall as 1 / length."""
        return (draws / self.ess).maximum((self.r_hat**2 - 1) / (MOST_R_HAT**2 - 1)).nan_to_num(torch.inf, torch.inf)


def normal_scores(draws: Tensor) -> Tensor:
    """The normal quantiles of each column's ranks. Ties share their mean rank."""
    ordered, order = draws.flatten(0, 1).T.contiguous().sort()
    count = ordered.shape[1]
    places = torch.arange(count, device=draws.device)
    is_first = torch.nn.functional.pad(ordered.diff() != 0, (1, 0), value=True)
    first = (places * is_first).cummax(1).values
    last = places.where(is_first.roll(-1, 1), count).flip(1).cummin(1).values.flip(1)
    quantiles = torch.special.ndtri((torch.arange(2 * count - 1, device=draws.device).double() + 1) / (2 * count))
    scores = quantiles.float()[first + last]
    return torch.empty_like(scores).scatter_(1, order, scores).T.reshape(draws.shape)


def effective_draws(draws: Tensor) -> Tensor:
    """By Geyer's initial monotone sequence. Pyro's own function takes memory quadratic in the chains' length."""
    length, chains = draws.shape[:2]
    covariances = autocovariance(draws).mean(1)
    variance = covariances[0] + draws.mean(0).var(0)
    correlations = 1 - (covariances[0] * length / (length - 1) - covariances) / variance
    correlations[0] = 1
    pairs = correlations[: length // 2 * 2].unflatten(0, (-1, 2)).sum(1)
    time = 2 * pairs.clamp(min=0).cummin(0).values.sum(0) - 1
    return length * chains / time.clamp(min=0.25)  # antithetic chains can make the estimate negative


def nested_r_hat(draws: Tensor, superchains: int) -> Tensor:
    """Margossian and others (2024): the variance between the superchains' means, against that within them."""
    grouped = draws.unflatten(1, (superchains, -1))
    means, within = grouped.mean(0), grouped.var(0).mean((0, 1))
    if means.shape[1] > 1:
        within = within + means.var(1).mean(0)
    return (1 + means.mean(1).var(0) / within).sqrt()
