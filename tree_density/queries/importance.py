r"""Any network, one independent group of missing cells at a time: small ones summed, and the rest sampled.

With weights :math:`w_{gn}` for state or draw :math:`n` of group :math:`g`,

.. math:: p(\text{evidence}) \approx \prod_g \sum_n w_{gn}, \qquad
    E[x_i \mid \text{evidence}] \approx \sum_n w_{gn} x_{in} \Big/ \sum_n w_{gn}.

A sampled group gets rounds of ever more draws. Each refits the proposal, and only the last gives the answer.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..evaluation.factorisation import Factorisation
from ..evaluation.sampling import complete
from ..inference.states import IMPOSSIBLE, draw_states
from ..randomness import generator, uniform
from ..tensors import recomputed
from . import conditionals
from .base import Atoms, Engine, Evidence, NeedsTolerance
from .errors import Tolerance, fill_errors, marginal_errors, score_errors, score_variances
from .exact_groups import enumerations, is_summed, solutions
from .gibbs import Gibbs
from .groups import Groups, Network, Values
from .proposal import BLOCKS, Draws, Proposal

_FIRST_DRAWS, _SEARCHES = 32, 5
_FRUITLESS_DRAWS = 4096
"""If none of so many is possible, the evidence is taken to have probability zero."""
_MANY_TO_FILL = 16
"""Missing cells, beyond which filling one row to the tolerance would take about a second."""
_REPEATS, _SWEEPS = 0.01, 8


class ImportanceEngine(Engine):
    """With no `tolerance` it answers only where it is exact.

    Args:
        reason: Why no other engine serves.
        is_coarse: Whether its marginals need only be good enough to fill cells with.
    """

    draws_directly, is_dear, least_block = False, True, 1 << 23

    def __init__(self, model: Factorisation, tolerance: Tolerance | None, reason: str, is_coarse: bool = False) -> None:
        super().__init__(model)
        self.tolerance, self.reason, self.is_coarse = tolerance, reason, is_coarse
        self.cost = len(model) * (16 + (0 if model.log_weights is None else len(model.log_weights) // 2))

    @cached_property
    def network(self) -> Network:
        return Network(self.model)

    def coarse(self) -> Engine:
        return ImportanceEngine(self.model, self.tolerance, self.reason, is_coarse=True)

    def screening(self) -> Engine:
        if self.tolerance is None or self.tolerance.error == math.inf:
            return self
        return ImportanceEngine(self.model, Tolerance(math.inf, _FIRST_DRAWS, lambda _: None), self.reason)

    def _answers(
        self, groups: Groups, assess: Callable[[Draws], tuple[Tensor, Tensor | bool]], is_score: bool = False
    ) -> Iterator[Draws]:
        """Every group once. `assess` gives the errors of some draws, and which groups want more all the same."""
        is_small = is_summed(groups, self.tolerance)
        yield from enumerations(groups, is_small)
        if self.model.rules is not None and (solved := solutions(groups)) is not None:
            is_small = is_small | torch.isin(groups.ids, solved.groups.ids)
            yield solved
        if is_small.all():
            return
        if self.tolerance is None:
            raise NeedsTolerance(self.reason)

        (target, most, report), evidence = self.tolerance, groups.evidence
        # A component that holds a small share of its row needs few digits. The errors of a score's groups add up.
        shares = (torch.ones_like(evidence.values[0]) if evidence.shares is None else evidence.shares).double()
        counts = groups.rows[~is_small].bincount(minlength=evidence.rows) if is_score else 1
        targets, variances = target / (shares * counts).sqrt()[groups.rows], torch.zeros_like(shares)
        widest = min(128, max(_FIRST_DRAWS // 2 - 1, most // 2))
        numbers = groups.total((groups.is_spread & groups.is_steered).long()).clamp(max=widest)
        # The first draws must outnumber a regression's slopes, and meet every level of a choice.
        first = torch.maximum(
            2 * numbers + 2, (groups.largest(groups.outcomes * groups.is_steered) * 4 // 3).clamp(max=128)
        )
        first = first.clamp(min=_FIRST_DRAWS).log2().ceil().exp2().long()
        for count in first[~is_small].unique().tolist():
            alike = groups.select(chosen := ~is_small & (first == count), is_new=True)
            for draws, errors in self._rounds(alike, widest, count, targets[chosen], assess):
                if not (is_score or report or draws.is_possible.all()):
                    raise ValueError("no draw was possible, so the evidence seems to have probability zero")
                variances.scatter_reduce_(0, draws.groups.rows, errors.square(), "sum" if is_score else "amax")
                yield draws
        errors = (variances * shares).sqrt()
        if report is not None:
            report(errors)
        elif (worst := float(errors.max())) > target:
            raise ValueError(
                f"a tolerance of {target:g} is out of reach in {most:,} draws a row: the error is still {worst:.2g}. "
                "Loosen it, or raise max_draws"
            )

    @torch.no_grad()
    def _rounds(
        self,
        groups: Groups,
        widest: int,
        first: int,
        targets: Tensor,
        assess: Callable[[Draws], tuple[Tensor, Tensor | bool]],
    ) -> Iterator[tuple[Draws, Tensor]]:
        """Each group's last draws, and their errors. Groups that need as many draws get them together."""
        assert self.tolerance is not None
        proposal = Proposal(groups, widest, _hints(self.model, groups.evidence) if self.network.is_hidden else None)
        allowed = torch.full_like(groups.costs, self.tolerance.max_draws)
        if self.is_coarse and self.tolerance.report is not None:
            is_sparse = groups.evidence.values.isnan().sum(0)[groups.rows] > _MANY_TO_FILL
            allowed = allowed.where(~is_sparse, allowed // 16).clamp(min=1)
        most = ((1 << 27) // groups.costs).minimum(allowed).log2().floor().exp2().long()
        counts, age, most = torch.full_like(most, first), 0, most.clamp(min=first)
        patience = 2 if self.tolerance.error == math.inf else 4  # rounds in which uneven weights count as lost
        while (is_open := counts > 0).any():
            count = int(counts[is_open].min())
            for batch in groups.batches(counts == count, count):
                draws = proposal.draw(batch, *((count, max(BLOCKS, count // 8)) if age else (0, count)))
                (errors, wants_more), target, limit = assess(draws), targets[batch.ids], most[batch.ids]
                errors = errors.double().nan_to_num(1) * draws.is_possible
                enough = count / 4 if count <= 2 * first and age < patience else 2
                is_lost = (draws.effective < enough) & draws.is_possible & (age < _SEARCHES)
                # Errors fall at least with the root of the draws, so a hopeless group is known early.
                is_hopeless = (errors.square() * count > 16 * target.square() * limit) & (
                    64 * count > limit.clamp(min=1 << 16)
                )
                goes_on = ((errors > target) | wants_more) & ~is_hopeless
                goes_on = goes_on.where(draws.is_possible, count < _FRUITLESS_DRAWS) & ((count < limit) | (not age))
                goes_on |= is_lost
                # Draws grow fourfold, unless the error is nearly met, or the proposal has yet to find the posterior.
                growth = torch.where(((errors < 2 * target) & draws.is_possible) | is_lost | (not age), 2, 4)
                counts[batch.ids] = (count * growth).minimum(limit) * goes_on
                if not goes_on.all():
                    yield draws.select(~goes_on), errors[~goes_on]
                if goes_on.any():
                    proposal.refit(draws)
                if (is_lost := is_lost & (proposal.sizes[batch.ids] > 0) & (age < _SEARCHES - 1)).any():
                    proposal.linearise(draws.select(is_lost))
            age += 1

    def _weighed(self, groups: Groups) -> Iterator[tuple[Draws, Tensor]]:
        """Draws, with log-weights that have the gradient of the evidence, and whose sum has an unbiased logarithm."""
        for draws in self._answers(groups, lambda draws: (score_errors(draws), False), is_score=True):
            log_weights = draws.log_weights
            if draws.noise is not None:
                log_weights = log_weights + (score_variances(draws) / 2).clamp(max=0.5)[:, None]
                if torch.is_grad_enabled():
                    terms = recomputed(_differentiable_terms, draws)
                    log_weights = log_weights + (terms - terms.detach())
            yield draws, log_weights

    def log_evidence(self, evidence: Evidence) -> Tensor:
        groups, model, is_settled = Groups.of(self.network, evidence), self.model, ~evidence.values.isnan()
        if self.network.is_hidden:
            total = model.log_joint(evidence.filled, evidence.context).logsumexp(0).where(is_settled.all(0), 0).double()
        else:
            is_settled[groups.children[:2]] = False
            total = model.node_log_probs(evidence.filled, evidence.context).where(is_settled, 0).sum(0).double()
        for draws, log_weights in self._weighed(groups):
            total = total.index_add(0, draws.groups.rows, log_weights.logsumexp(1))
        return total

    def log_joint(self, evidence: Evidence) -> Tensor:
        joint = self.model.log_joint(evidence.filled, evidence.context).double()
        for draws, log_weights in self._weighed(Groups.of(self.network, evidence)):
            groups = draws.groups
            labels = groups.read(self.network.features[-1:], groups.rows, Values(draws.drawn.values)).values.long()
            shares = joint.new_zeros(len(groups), len(joint)).scatter_add(1, labels, log_weights.softmax(1))
            joint = joint.index_copy(1, groups.rows, shares.clamp(min=1e-300).log().T + log_weights.logsumexp(1))
        return joint

    def marginals(self, evidence: Evidence, node: int | None) -> Iterator[Atoms]:
        asked = evidence.values.isnan()
        if node is not None:
            asked[:node] = asked[node + 1 :] = False

        def wanted(groups: Groups) -> Tensor:
            return (groups.cells.nodes < len(self.model) if node is None else groups.cells.nodes == node).nonzero()[
                :, 0
            ]

        def assess(draws: Draws) -> tuple[Tensor, bool]:
            if self.is_coarse:
                return fill_errors(draws, wanted(draws.groups)), False
            return marginal_errors(draws, wanted(draws.groups), with_quantiles=node is not None), False

        groups = Groups.of(self.network, evidence, asked)
        groups = groups.select(groups.cells.groups[wanted(groups)].bincount(minlength=len(groups)) > 0)
        for draws in self._answers(groups, assess):
            nodes, rows, owners = draws.groups.cells.select(chosen := wanted(draws.groups))
            yield Atoms(nodes * evidence.rows + rows, draws.drawn.values[chosen], draws.weights[owners])

    @torch.no_grad()
    def sample(self, evidence: Evidence, count: int) -> Tensor:
        """Sampling importance resampling. Where that leaves too few distinct draws, a Markov chain moves them."""

        is_rough = self.tolerance is not None and self.tolerance.error == math.inf

        def repeats(draws: Draws) -> Tensor:
            return ((draws.weights - 1 / count).relu_().sum(1) > _REPEATS) & (not is_rough)

        groups, size = Groups.of(self.network, evidence), len(self.model)
        columns, is_poor = (
            groups.known.values[:, :, None].repeat(1, 1, count),
            torch.zeros_like(evidence.values[0]).bool(),
        )
        for draws in self._answers(groups, lambda draws: (1 / draws.effective, repeats(draws))):
            cells = draws.groups.cells
            picks = draw_states(draws.log_weights, count) if draws.noise is None else _resampled(draws.weights, count)
            columns[cells[:2]] = draws.drawn.values.gather(1, picks[cells.groups])
            if draws.noise is not None and not is_rough:
                is_poor[draws.groups.rows[repeats(draws) | (draws.effective < 4)]] = True
        context = columns[size + 1 :].flatten(1) if len(self.network.features) else None
        result = complete(self.model.labelled, columns[:size].flatten(1), context).view(size, -1, count)
        if len(rows := is_poor.nonzero()[:, 0]):
            result[:, rows] = self._moved(evidence.select(rows), result[:, rows], [1.0] * _SWEEPS)
        return result

    def _moved(self, evidence: Evidence, draws: Tensor, sharpnesses: list[float]) -> Tensor:
        """Restricted cells stay where they are."""
        count, context, values = draws.shape[2], evidence.context, draws.flatten(1)
        is_free = ~evidence.is_given
        gibbs = Gibbs(self.model, np.flatnonzero(is_free.any(1).cpu().numpy()))
        context = None if context is None else context.repeat_interleave(count, 1)
        for number, sharpness in enumerate(sharpnesses):
            if number % 4 == 0:
                labelled = gibbs.labelled(values, context)
            values = gibbs.sweep(values, is_free.repeat_interleave(count, 1), labelled, sharpness)
        return values.view_as(draws)

    @torch.no_grad()
    def mode(self, evidence: Evidence) -> Tensor:
        """Exact in a row whose groups are all summed. Otherwise the best of several annealed draws."""
        model, count, groups = self.model, 32, Groups.of(self.network, evidence, evidence.values.isnan())
        result, is_rough = groups.known.values.clone(), torch.zeros_like(evidence.values[0]).bool()
        is_small = is_summed(groups, self.tolerance) & (not self.network.is_hidden)
        for draws in enumerations(groups, is_small):
            cells = draws.groups.cells
            result[cells[:2]] = draws.drawn.values.gather(1, draws.log_weights.argmax(1, True)[cells.groups])[:, 0]
        is_rough[groups.rows[~is_small]] = True
        if len(rows := is_rough.nonzero()[:, 0]):
            if self.tolerance is None:
                raise NeedsTolerance(self.reason)
            block = evidence.select(rows)
            tries = self._moved(block, self.sample(block, count), np.geomspace(1, 1e4, 40).tolist())
            data = (
                pad(tries.flatten(1), (0, 0, 0, 1)),
                None if block.context is None else block.context.repeat_interleave(count, 1),
            )
            scores = (
                model.log_joint(*data).logsumexp(0) if self.network.is_hidden else model.node_log_probs(*data).sum(0)
            )
            result[: len(model), rows] = tries.take_along_dim(scores.view(1, -1, count).argmax(2, True), 2)[:, :, 0]
        return result[: len(model)]


def _differentiable_terms(draws: Draws) -> Tensor:
    """(groups, draws) terms with the gradient of the log-weights.

    Most cells stay where they were drawn, and are scored. A smooth one that has a range is drawn again from its noise,
    so that it moves with the ends.
    """
    groups, values, total = draws.groups, draws.drawn.values, torch.zeros_like(draws.log_weights)
    assert draws.noise is not None
    moves = groups.has_ends & groups.network.is_smooth[groups.cells.nodes]
    (places,) = moves.nonzero(as_tuple=True)
    cells = groups.cells.select(places)
    for run in groups.runs(cells, groups.network.depth[cells.nodes]):
        at = draws.noise[places[run]], *groups.ends[:, places[run]]
        value, chances, _ = groups.apply(conditionals.numbers, cells.select(run), Values(values), *at)
        values = values.index_copy(0, places[run], value.nan_to_num(0, 0, 0))
        total = total.index_add(0, cells.groups[run], chances[:, 0].clamp(min=IMPOSSIBLE).double())
    return sum(
        (groups.log_probs(each, Values(values)) for each in (groups.cells.select(~moves), groups.children)), total
    )


def _resampled(weights: Tensor, count: int) -> Tensor:
    """(groups, count) places, by systematic resampling, which repeats a draw only if it must."""
    # Sobol' points have patterns at every stride, so they are shuffled first.
    order = torch.randperm(weights.shape[1], device=weights.device, generator=generator(weights.device))
    cumulative = weights[:, order].double().cumsum(1)
    points = (uniform(cumulative, len(weights), count).argsort(1) + uniform(cumulative, len(weights), 1)) / count
    return order[torch.searchsorted(cumulative, points * cumulative[:, -1:]).clamp_(max=len(order) - 1)]


def _hints(model: Factorisation, evidence: Evidence) -> Tensor:
    """(rows, components) tilts of the prior: mostly to the tempered posterior given one completion."""
    assert model.log_weights is not None
    context = model.with_component(evidence.context, model.draw_components(evidence.rows))
    rough = pad(complete(model.labelled, evidence.values, context), (0, 0, 0, 1))
    joint = model.log_joint(rough, evidence.context).nan_to_num(IMPOSSIBLE, neginf=IMPOSSIBLE).T
    return (0.7 * (joint / 2).softmax(1) / model.log_weights.exp().clamp(min=1e-30) + 0.3).log()
