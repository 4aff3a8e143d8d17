"""The Monte Carlo error of each group's answer, from the scatter of the runs into which its draws fall."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .proposal import BLOCKS, Draws

_STUDENT = 2.43
"""The quantile of Student's t for the scatter of `BLOCKS` runs that matches two standard errors."""
_UNMET = 0.7
"""In effective draws: what a stretch of heavy weights may hold, though no point has met it."""


class Tolerance(NamedTuple):
    error: float
    """Two standard errors: in nats for a score, and in standard deviations for a mean or a probability."""
    max_draws: int
    report: Callable[[Tensor], None] | None
    """Is told the error that each row of a block reached. A miss is then no error."""


def score_variances(draws: Draws) -> Tensor:
    return draws.by_block(draws.weights).var(1) * BLOCKS * _evenness(draws, draws.groups.is_steered)


def _evenness(draws: Draws, matters: Tensor | None = None) -> Tensor:
    """The variance of all the points together, over what it would be if their runs were independent.

    In d dimensions that of n Sobol' points falls as n^(-1 - 1/d), even across jumps (He and Wang, 2015). Uneven
    weights undo the gain. `matters` marks the cells that the answer depends on.
    """
    groups, share = draws.groups, (draws.effective / draws.log_weights.shape[1]).clamp(max=1)
    cells = groups.total(torch.ones_like(groups.cells.nodes) if matters is None else matters.long())
    return BLOCKS ** (-share / cells.clamp(min=1))


def _errors(draws: Draws, variances: Tensor) -> Tensor:
    is_weighted = draws.groups.total(draws.groups.is_steered.long()) > 0
    return (_STUDENT**2 * variances + is_weighted * (_UNMET / draws.effective).square()).sqrt()


def score_errors(draws: Draws) -> Tensor:
    return _errors(draws, score_variances(draws))


def marginal_errors(draws: Draws, chosen: Tensor, with_quantiles: bool) -> Tensor:
    """In each group, the worst of the `chosen` cells: of a number's mean, and of the probabilities of levels."""
    nodes, _, owners = draws.groups.cells.select(chosen)
    values, weights, levels = draws.drawn.values[chosen], draws.weights[owners], draws.groups.network.levels[nodes]
    deviations = values - values[:, :1]  # so that a constant has none
    deviations -= (weights * deviations).sum(1, keepdim=True)
    deviations /= (weights * deviations.square()).sum(1, keepdim=True).sqrt().clamp(min=1e-6)
    variances = draws.by_block(weights * deviations).square().sum(1) * (levels == 0)
    if len(places := ((levels > 0) | with_quantiles).nonzero()[:, 0]):
        codes = values[places].where(levels[places, None] > 0, (deviations[places].floor() + 2).clamp(0, 3)).long()
        shares = weights.new_zeros(len(places), max(4, int(levels.max())) * BLOCKS)
        shares = shares.scatter_add_(1, codes * BLOCKS + draws.blocks, weights[places]).view(len(places), -1, BLOCKS)
        totals = shares.sum(2, keepdim=True)
        scatter = (shares - totals * shares.sum(1, keepdim=True)).square().sum((1, 2))
        variances[places] = variances[places].maximum(scatter / (totals * (1 - totals)).sum((1, 2)).clamp(min=1e-4))
    worst = variances.new_zeros(len(draws.groups)).scatter_reduce_(0, owners, variances, "amax")
    return _errors(draws, worst * BLOCKS / (BLOCKS - 1) * _evenness(draws))


def fill_errors(draws: Draws, chosen: Tensor) -> Tensor:
    """Likewise for fills: of a mean in the column's spread, and the probability that a rival level may be ahead by."""
    nodes, _, owners = draws.groups.cells.select(chosen)
    values, weights, levels = draws.drawn.values[chosen], draws.weights[owners], draws.groups.network.levels[nodes]
    lead = torch.zeros_like(values[:, 0])
    if len(places := levels.nonzero()[:, 0]):
        shares = weights.new_zeros(len(places), int(levels.max()) + 1)
        top, best = shares.scatter_add_(1, values[places].long(), weights[places]).topk(2)
        values[places] = (values[places] == best[:, :1]).to(values) - (values[places] == best[:, 1:]).to(values)
        lead[places] = top[:, 0] - top[:, 1]
    deviations = values - (weights * values).sum(1, keepdim=True)
    spread, effective = (weights * deviations.square()).sum(1).sqrt(), draws.effective[owners]
    variances = draws.by_block(weights * deviations).square().sum(1) * BLOCKS / (BLOCKS - 1) * _evenness(draws)[owners]
    is_weighted = (draws.groups.total(draws.groups.is_steered.long()) > 0)[owners]
    unmet = _UNMET * (spread + 2 / effective) / effective * is_weighted
    errors = ((_STUDENT**2 * variances + unmet.square()).sqrt() / spread.clamp(min=1) - lead).clamp(min=0)
    return errors.new_zeros(len(draws.groups)).scatter_reduce_(0, owners, errors, "amax")
