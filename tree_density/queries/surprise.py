r"""How surprising each cell is, given the rest r of its row: :math:`-\log P(p(X_i \mid r) \le p(x_i \mid r))`.

The conditional is the row's score, as a function of that cell. It is summed over levels, and integrated over a
number by bisection, with its logarithm linear between points.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..domain import Domains
from ..evaluation.factorisation import Factorisation
from ..evaluation.sampling import draw
from ..inference.states import IMPOSSIBLE
from ..randomness import seeded
from ..tensors import per_chunk, spans
from .errors import Tolerance
from .query import Query

_PILOT_DRAWS, _QUANTILES, _REACHES = 512, 10, (0.2, 1, 8)
"""A number's first points: quantiles of draws, and some beyond them, in units of their range."""
_ROUNDS, _CUTS = 10, 4
_SHORT_GRID = 80  # points: to score them all costs no more than the rounds do
_TIE = 1e-4  # nats
_ROUGH = Tolerance(math.inf, 32, lambda _: None)

Score = Callable[[Tensor], Tensor]
"""From (rows, points) values of one variable to their scores, up to a constant for each row."""


@torch.no_grad()
def surprise(model: Factorisation, x: Tensor, context: Tensor | None, may_sample: bool) -> Tensor:
    """For (rows, variables) `x`, with NaN where that has it."""
    x = x.to(model.loc.device, torch.float64)
    result = torch.full_like(x, math.nan)
    if not len(x):
        return result.to(model.loc.dtype)
    with seeded(0):
        steps = torch.arange(_PILOT_DRAWS, device=x.device) * len(x) // _PILOT_DRAWS
        pilot = draw(model, _PILOT_DRAWS, None if context is None else context[steps]).double().nan_to_num()
    for node, levels in enumerate(model.layout.schema.levels):
        (shown,) = (~x[:, node].isnan()).nonzero(as_tuple=True)
        for span in spans(len(shown), per_chunk(len(model) * max(32, levels), x.device, 1 << 22)):
            rows = x[shown[span]]
            features = None if context is None else context[shown[span]]
            score = partial(_scores, model, node, rows, features, _ROUGH if may_sample else None)
            if levels:
                scores = score(torch.arange(levels).to(x).expand(len(rows), -1))
                is_rarer = scores <= scores.gather(1, rows[:, node, None].long()) + _TIE
                tail, total = scores.where(is_rarer, IMPOSSIBLE).logsumexp(1), scores.logsumexp(1)
            else:
                tail, total = _integrals(model, node, rows, pilot[:, node], score)
            found = (total - tail).clamp(min=0)
            result[shown[span], node] = found.masked_fill(found > -IMPOSSIBLE / 2, math.inf)
    return result.to(model.loc.dtype)


def _scores(
    model: Factorisation, node: int, x: Tensor, context: Tensor | None, tolerance: Tolerance | None, points: Tensor
) -> Tensor:
    """A row that shows the variable's whole Markov blanket needs only its factor and its children's."""
    parents, count = model.layout.structure.parents, points.shape[1]
    family = [node, *(child for child, found in enumerate(parents) if node in found)]
    is_mixed = model.log_weights is not None
    blanket = range(len(model)) if is_mixed else {each for child in family for each in (child, *parents[child])}
    is_shown, scores = ~x[:, [*blanket]].isnan().any(1), torch.empty_like(points)
    for is_whole, (chosen,) in (True, is_shown.nonzero(as_tuple=True)), (False, (~is_shown).nonzero(as_tuple=True)):
        if not len(chosen):
            continue
        rows = x[chosen].repeat_interleave(count, 0)
        rows[:, node] = points[chosen].flatten()
        features = None if context is None else context[chosen].repeat_interleave(count, 0)
        if not is_whole:
            found = Query(model, rows, features, tolerance).log_evidence()
        elif is_mixed:
            found = model.log_prob(rows, features)
        else:
            terms = model.terms_of(np.array(family))
            chunks = (
                (model.columns(chunk.nan_to_num()), model.context_columns(own))
                for chunk, own in model.chunks(rows, features)
            )
            found = torch.cat(
                [torch.cat([term.factor.log_prob(*term.read(*data)) for term in terms]).sum(0) for data in chunks]
            )
        scores[chosen] = found.view(-1, count).double()
    return scores.nan_to_num(IMPOSSIBLE).clamp(min=IMPOSSIBLE)


def _integrals(model: Factorisation, node: int, x: Tensor, pilot: Tensor, score: Score) -> tuple[Tensor, Tensor]:
    """The log-mass of the values of a number that are at most as likely as its own, and that of all."""
    domain, own = model.layout.schema.domains_of([node], x.device), x[:, node, None]
    bulk = pilot.quantile(torch.linspace(0, 1, _QUANTILES).to(pilot))
    reach = pilot.new_tensor(_REACHES) * (bulk[-1] - bulk[0]).maximum(model.scale[node])
    points = torch.cat([bulk, bulk[0] - reach, bulk[-1] + reach]).expand(len(x), -1)
    points, rounds = domain.nearest(torch.cat([points, own - reach[0], own + reach[0]], 1)), _ROUNDS
    if (steps := float((domain.high - domain.low) / domain.step)) < _SHORT_GRID:
        points, rounds = domain.nearest(domain.low + domain.step * torch.arange(steps + 1).to(x)).expand(len(x), -1), 0
    spikes = domain.atoms[domain.atoms.isfinite()].expand(len(x), -1)
    if model.rules is not None:  # an identity puts all the mass on one value
        others = model.columns(x.index_fill(1, x.new_tensor([node]).long(), math.nan))[:-1]
        solved = model.rules.solved(others)[node, :, None].double() * model.scale[node] + model.loc[node]
        is_own = (solved - own).abs() <= 4 * domain.rounding(own.abs() + model.scale[node])
        spikes = torch.cat([spikes, own.where(is_own, domain.on_grid(solved))], 1)
    own = own.T.where(~domain.contains(own.T), domain.exact(own.T, domain.atom_at(own.T))).T
    points = torch.cat([own, points, spikes.where(~spikes.isnan(), own)], 1)
    scores = score(points)
    level = scores[:, :1] + _TIE
    for number in range(rounds + 1):
        points, order = points.sort(1)
        scores = scores.gather(1, order)
        tail, total, doubt = _masses(domain, points, scores, (points[:, :, None] == spikes[:, None]).any(2), level)
        if number < rounds:
            cuts = domain.nearest(((points[:, 1:] + points[:, :-1]) / 2).gather(1, doubt.topk(_CUTS).indices))
            points, scores = torch.cat([points, cuts], 1), torch.cat([scores, score(cuts)], 1)
    return tail, total


def _masses(
    domain: Domains, points: Tensor, scores: Tensor, is_spike: Tensor, level: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-mass that scores below `level`, all the log-mass, and how much of either each interval leaves open."""
    gaps, has_grid = points.diff(), domain.step > 0
    is_new = torch.cat([torch.ones_like(is_spike[:, :1]), gaps > domain.step / 2], 1)
    at_points = (scores + domain.measure(points).log()).where(is_new & (is_spike | has_grid), IMPOSSIBLE)
    # A spike says nothing of the density beside it. On a grid, an interval holds the points strictly inside it.
    smooth = scores.masked_fill(is_spike, IMPOSSIBLE)
    high = smooth[:, 1:].maximum(smooth[:, :-1])
    low = smooth[:, 1:].minimum(smooth[:, :-1]).where(~(is_spike[:, 1:] | is_spike[:, :-1]), high)
    width, fall = gaps - domain.step, (high - low).clamp(min=1e-9)
    log_width = width.log().where(width > domain.step / 2, IMPOSSIBLE)
    top = high - (fall * domain.step / 2 / gaps).nan_to_num(0, 0, 0)
    inner = (fall * width / gaps).nan_to_num(1, 1, 1).clamp(min=1e-9)

    def below(ceiling: Tensor) -> Tensor:
        drop = (top - ceiling).clamp(min=0)
        share = (-(drop - inner).clamp(max=0).expm1() / inner).log()
        return (log_width + top.minimum(ceiling) + share).clamp(min=IMPOSSIBLE)

    def doubt(bound: Tensor, estimate: Tensor, whole: Tensor) -> Tensor:
        return (bound - whole[:, None]).clamp(max=600).exp() * (1 - 0.8 * (estimate - bound).clamp(max=0).exp())

    everything, rarer = below(top), below(level)
    total = torch.cat([everything, at_points], 1).logsumexp(1)
    tail = torch.cat([rarer, at_points.where(scores <= level, IMPOSSIBLE)], 1).logsumexp(1)
    in_tail = doubt(log_width + high.minimum(level), rarer, tail) * (low <= level)
    return tail, total, doubt(log_width + high, everything, total).log1p() + in_tail.log1p()
