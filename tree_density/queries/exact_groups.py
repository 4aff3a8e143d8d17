"""The groups of missing cells that need no sampling: few states are summed, and identities solved."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..inference.states import IMPOSSIBLE
from .errors import Tolerance
from .groups import Groups, Values, ranks
from .proposal import Draws


def most_states(tolerance: Tolerance | None) -> int:
    """Of a group of discrete cells that is summed exactly. Sampling a larger one is cheaper."""
    return 4096 if tolerance is None else min(4096, max(64, 2 * tolerance.max_draws))


def _log_states(groups: Groups) -> Tensor:
    levels = groups.network.levels[groups.cells.nodes].double()
    return groups.total(levels.log2().where(levels > 0, math.inf))


def is_summed(groups: Groups, tolerance: Tolerance | None) -> Tensor:
    """Which groups have few states, or are one discrete cell."""
    log_states, is_single = _log_states(groups), groups.cells.groups.bincount(minlength=len(groups)) == 1
    return (log_states <= math.log2(most_states(tolerance)) + 1e-9) | (is_single & log_states.isfinite())


def enumerations(groups: Groups, chosen: Tensor) -> Iterator[Draws]:
    """Every state of the groups in a mask, with its probability as its weight. Groups of like size go together."""
    states = _log_states(groups).where(chosen, 0).exp2().round().long()
    sizes = states.log2().ceil()
    for size in sizes[chosen].unique():
        count = int(states[alike := chosen & (sizes == size)].max())
        for batch in groups.batches(alike, count):
            cells, levels = batch.cells, batch.network.levels[batch.cells.nodes]
            strides = ranks(cells.groups, levels.double().log2()).exp2().round().long()
            steps = torch.arange(count, device=levels.device)
            values = (steps // strides[:, None] % levels[:, None]).to(batch.known.values)
            scores = None if torch.is_grad_enabled() else batch.network.normal_scores(cells.nodes, values)
            drawn, is_barred = Values(values, scores), steps >= _log_states(batch).exp2().round()[:, None]
            if batch.evidence.bounds is not None:
                is_barred |= batch.total((~batch.evidence.allows(*cells[:2], values)).long()) > 0
            log_weights = batch.log_probs(cells, drawn) + batch.log_probs(batch.children, drawn)
            yield Draws(batch, drawn, log_weights.masked_fill(is_barred, IMPOSSIBLE))


def solutions(groups: Groups) -> Draws | None:
    """The groups to whose every cell the rules leave one value."""
    rules, values, (nodes, rows, _) = groups.network.model.rules, groups.evidence.values, groups.cells
    assert rules is not None
    nodes, before = nodes.clamp(max=len(values) - 1), values.where(~values.isnan(), groups.bounds)
    low, high, log_measure = (each[nodes, rows, None] for each in rules.tightened(*before))
    is_solved = ((low == high) & (groups.ends[0] < groups.ends[1]))[:, 0] & groups.has_ends
    if not (chosen := groups.total((~is_solved).long()) == 0).any():
        return None
    kept, groups = chosen[groups.cells.groups], groups.select(chosen)
    drawn = Values(low[kept])
    scores = groups.log_probs(groups.cells, drawn) + groups.log_probs(groups.children, drawn)
    return Draws(groups, drawn, (scores + groups.total(log_measure[kept])).clamp(min=IMPOSSIBLE))
