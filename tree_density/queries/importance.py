r"""Importance sampling, for any network.

With weights :math:`w_{gn}` for draw :math:`n` of each independent group :math:`g` of a row's missing cells,

.. math:: p(\text{observed}) \approx \prod_g \frac1N \sum_n w_{gn}, \qquad
    E[x_i \mid \text{observed}] \approx \sum_n w_{gn} x_{in} \Big/ \sum_n w_{gn}.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..evaluation.factorisation import Factorisation
from ..evaluation.sampling import complete
from ..inference.states import IMPOSSIBLE, draw_states
from ..randomness import replayable, uniform
from ..tensors import per_chunk, recomputed
from .base import Atoms, Engine, Evidence, NeedsTolerance, has_evidence_below
from .gibbs import Gibbs
from .proposal import Proposal

_FIRST_DRAWS = 128
_SCREENING_DRAWS = 16
"""What each component of a mixture gets at first. A Gaussian proposal costs about as much to fit."""
_MOST_SUMMED = 16
"""The components of a larger mixture are sampled, with the cells."""
_SWEEPS, _SWEEPS_AFTER_A_MISS = 4, 12


class Tolerance(NamedTuple):
    error: float
    """Two standard errors: in nats for a score, and in standard deviations for a mean or a probability."""
    max_draws: int
    report: Callable[[float], None] | None
    """Is told the worst error reached in each block of rows. A miss is then no error."""


class _Sums:
    """Of the weights so far, for each (group, row), as logarithms."""

    def __init__(self, proposal: Proposal) -> None:
        values = proposal.evidence.values
        sums = values.new_full((3, proposal.groups, values.shape[1]), -math.inf, dtype=torch.float64)
        self.total, self.squares, self.scatter = sums
        self.draws = torch.zeros_like(self.total[0])

    def add(self, rows: Tensor, log_weights: Tensor, strata: list[int]) -> None:
        total, weights = log_weights.logsumexp(2), log_weights.softmax(2)
        # Each source has a fixed number of draws, so only the scatter within it is noise.
        scatter = sum(
            n * w.var(2, correction=int(n > 1)) for n, w in zip(strata, weights.split(strata, 2), strict=True)
        )
        self.total[:, rows] = self.total[:, rows].logaddexp(total)
        for sums, relative in (self.squares, weights.square().sum(2)), (self.scatter, scatter):
            sums[:, rows] = sums[:, rows].logaddexp(2 * total + torch.as_tensor(relative).log())
        self.draws[rows] += log_weights.shape[2]

    @property
    def is_possible(self) -> Tensor:
        return (self.total > IMPOSSIBLE / 2).all(0)

    @property
    def effective_draws(self) -> Tensor:
        """(rows,): Kish's effective sample size, in the worst group."""
        return (2 * self.total - self.squares).exp().amin(0).where(self.is_possible, 1)

    @property
    def variance(self) -> Tensor:
        """(rows,): of the logarithm of the estimated evidence, by the delta method."""
        return (self.scatter - 2 * self.total).exp().sum(0).where(self.is_possible, 1)

    @property
    def error(self) -> Tensor:
        """(rows,): two standard errors of it. The second term allows for heavy weights that no draw has met."""
        return 2 * (self.variance + 2 / self.draws.square()).sqrt()


class _Batch(NamedTuple):
    rows: Tensor
    particles: Tensor
    """(variables + 1, rows, draws)."""
    log_weights: Tensor
    """(groups, rows, draws)."""


class ImportanceEngine(Engine):
    """With no `tolerance` it answers only where it is exact: where no missing cell has an observed descendant."""

    draws_directly = False

    def __init__(self, model: Factorisation, open_: np.ndarray, tolerance: Tolerance | None, reason: str) -> None:
        super().__init__(model)
        self.open, self._tolerance, self.reason, self.cost = open_, tolerance, reason, 4 * len(model)

    @property
    def tolerance(self) -> Tolerance:
        if self._tolerance is None:
            raise NeedsTolerance(self.reason)
        return self._tolerance

    def _proposal(self, model: Factorisation, evidence: Evidence, wanted: Tensor) -> tuple[Proposal, _Sums]:
        proposal = Proposal(model, evidence, wanted, self.tolerance.max_draws >= _SCREENING_DRAWS)
        return proposal, _Sums(proposal)

    def _batches(
        self, proposal: Proposal, sums: _Sums, assess: Callable[[], tuple[Tensor, Tensor | bool]], first: int
    ) -> Iterator[_Batch]:
        """Draw until every row is within the tolerance. `assess` gives the errors, and the rows worth more draws."""
        target, most, report = self.tolerance
        rows, drawn = torch.arange(len(sums.draws), device=sums.draws.device), 0
        capacity = per_chunk(len(self.model), rows.device, 1 << 21, least=64)
        while len(rows):
            count = min(max(_FIRST_DRAWS, drawn // 2) if drawn else first, capacity, most - drawn)
            drawn += count
            for chosen in proposal.batches(rows, count):
                particles, log_weights = recomputed(replayable(proposal.draw), chosen, count)
                sums.add(chosen, log_weights.detach(), proposal.strata(count))
                yield _Batch(chosen, particles, log_weights)
            errors, is_worthwhile = assess()
            worst = float(errors.max())
            # Errors fall with the root of the draws, so a hopeless row is known early.
            is_hopeless = worst**2 * drawn > 16 * target**2 * most and drawn > most / 64
            if report is None and worst > target and (drawn == most or is_hopeless):
                cause = (
                    ""
                    if sums.is_possible.all()
                    else "; no draw was possible, so the evidence may have probability zero"
                )
                raise ValueError(
                    f"a tolerance of {target:g} is out of reach in {most:,} draws a row: after {drawn:,} the error is "
                    f"{worst:.2g}{cause}. Loosen it, or raise max_draws"
                )
            (rows,) = ((errors > target) & is_worthwhile & (drawn < most)).nonzero(as_tuple=True)
        if report is not None:
            report(worst)

    def _weighted_rows(self, evidence: Evidence) -> Tensor:
        """The rows whose weights would vary."""
        missing = evidence.values.isnan()
        if self.model.log_weights is None:
            missing &= has_evidence_below(self.model, ~missing)
        return missing.any(0).nonzero()[:, 0]

    def _estimate(self, model: Factorisation, evidence: Evidence, log_priors: Tensor) -> Tensor:
        """(terms, rows): the logarithms of terms that add up to the evidence.

        `evidence` holds the rows once for each of the (terms, 1) `log_priors`.
        """
        missing = evidence.values.isnan()
        proposal, sums = self._proposal(model, evidence, missing & has_evidence_below(model, ~missing))

        def estimates(totals: Tensor) -> Tensor:
            # The logarithm of an unbiased estimate is too low, by half its variance.
            return ((totals - sums.draws.log()).sum(0) + sums.variance / 2).view(len(log_priors), -1) + log_priors

        def assess() -> tuple[Tensor, Tensor]:
            terms, errors = estimates(sums.total).detach(), sums.error.view(len(log_priors), -1)
            # A term from a few heavy weights may be far too low, so it is given the benefit of the doubt.
            squares = (terms + errors.square()).softmax(0) * errors.square()
            is_worthwhile = squares >= 0.1 * squares.amax(0)
            return squares.sum(0).sqrt().repeat(len(terms)), is_worthwhile.flatten()

        totals = torch.full_like(sums.total, IMPOSSIBLE)
        for batch in self._batches(proposal, sums, assess, _SCREENING_DRAWS if len(log_priors) > 1 else _FIRST_DRAWS):
            totals = totals.index_copy(1, batch.rows, totals[:, batch.rows].logaddexp(batch.log_weights.logsumexp(2)))
        return estimates(totals)

    def log_evidence(self, evidence: Evidence) -> Tensor:
        model = self.model
        if model.log_weights is None:
            scores = model.node_log_probs(evidence.filled, evidence.context)
            result = scores.masked_fill(evidence.values.isnan(), 0).sum(0).double()
        elif model.layout.components <= _MOST_SUMMED:
            return self.log_joint(evidence).logsumexp(0)
        else:
            result = model.log_joint(evidence.filled, evidence.context).logsumexp(0).double()
        if not len(rows := self._weighted_rows(evidence)):
            return result
        return result.index_copy(0, rows, self._estimate(model, evidence.select(rows), result.new_zeros(1, 1))[0])

    def log_joint(self, evidence: Evidence) -> Tensor:
        model, rows = self.model, self._weighted_rows(evidence)
        assert model.log_weights is not None
        joint = model.log_joint(evidence.filled, evidence.context).double()
        if not len(rows):
            return joint
        if len(joint) > _MOST_SUMMED:
            return joint.index_copy(1, rows, self._sampled_joint(evidence.select(rows)))
        labels, log_priors = torch.arange(len(joint), device=rows.device), model.log_weights.clamp(min=IMPOSSIBLE)
        blocks = map(evidence.select, rows.split(per_chunk(self.cost * len(joint), rows.device, self.block_cells)))
        terms = [self._estimate(model.labelled, block.under(model, labels), log_priors[:, None]) for block in blocks]
        return joint.index_copy(1, rows, torch.cat(terms, 1))

    def _posterior_batches(self, proposal: Proposal, sums: _Sums) -> Iterator[_Batch]:
        return self._batches(proposal, sums, lambda: (2 * sums.effective_draws.rsqrt(), True), _FIRST_DRAWS)

    @torch.no_grad()
    def _sampled_joint(self, evidence: Evidence) -> Tensor:
        proposal, sums = self._proposal(self.model, evidence, evidence.values.isnan())
        joint = sums.total.new_full((evidence.rows, self.model.layout.components), IMPOSSIBLE)
        for rows, particles, log_weights in self._posterior_batches(proposal, sums):
            total = sums.total[0, rows, None]
            shares = torch.zeros_like(joint[rows]).scatter_add_(1, particles[-1].long(), (log_weights[0] - total).exp())
            joint[rows] = joint[rows].logaddexp(shares.log() + total)
        return joint.T - sums.draws.log()

    @torch.no_grad()
    def marginals(self, evidence: Evidence, node: int | None) -> Iterator[Atoms]:
        asked = evidence.values.isnan()
        if node is not None:
            asked[:node] = asked[node + 1 :] = False
        if not len(rows := asked.any(0).nonzero()[:, 0]):
            return
        block, asked = evidence.select(rows), asked[:, rows]
        missing = block.values.isnan()
        proposal, sums = self._proposal(self.model, block, missing & has_evidence_below(self.model, asked | ~missing))
        unit = torch.full_like(sums.total, IMPOSSIBLE)  # every batch's weights are relative to the first total
        for batch in self._posterior_batches(proposal, sums):
            known = unit[:, batch.rows]
            unit[:, batch.rows] = known = known.where(known > IMPOSSIBLE / 2, sums.total[:, batch.rows])
            weights = (batch.log_weights - known[:, :, None]).clamp(max=600).exp() * (
                batch.log_weights > IMPOSSIBLE / 2
            )
            nodes, places = asked[:, batch.rows].nonzero(as_tuple=True)
            groups, cells = proposal.group[nodes, batch.rows[places]], nodes * evidence.rows + rows[batch.rows[places]]
            yield Atoms(cells, batch.particles[nodes, places], weights[groups, places])

    @torch.no_grad()
    def sample(self, evidence: Evidence, count: int) -> Tensor:
        """Sampling importance resampling in each group, and then Markov chain moves, so that no draw repeats."""
        result, context = evidence.values[:, :, None].repeat(1, 1, count), evidence.context
        if len(rows := self._weighted_rows(evidence)):
            result[:, rows] = self._resampled(evidence.select(rows), count)
        context = None if context is None else context.repeat_interleave(count, 1)
        return complete(self.model, result.flatten(1), context).view_as(result)

    def _resampled(self, evidence: Evidence, count: int) -> Tensor:
        proposal, sums = self._proposal(self.model, evidence, evidence.values.isnan())
        result = evidence.values.new_zeros(len(self.model), evidence.rows, count)

        def errors() -> Tensor:
            """The bias of resampling, or what the draws share by coming from one pool."""
            return torch.minimum(2 * sums.effective_draws.rsqrt(), 2 * count / sums.effective_draws)

        for rows, particles, log_weights in self._batches(proposal, sums, lambda: (errors(), True), _FIRST_DRAWS):
            group = proposal.group[:, rows, None]
            share = (log_weights.logsumexp(2) - sums.total[:, rows]).exp()[:, :, None]
            is_fresh = (uniform(share, *share.shape[:2], count) < share).take_along_dim(group, 0)
            fresh = particles[:-1].gather(2, draw_states(log_weights, count).take_along_dim(group, 0))
            result[:, rows] = torch.where(is_fresh, fresh, result[:, rows])
        has_missed = errors() > self.tolerance.error
        for chosen, sweeps in (has_missed, _SWEEPS_AFTER_A_MISS), (~has_missed, _SWEEPS * (count > 1)):
            if sweeps and len(rows := chosen.nonzero()[:, 0]):
                result[:, rows] = self._moved(evidence.select(rows), result[:, rows], [1.0] * sweeps)
        return result

    def _moved(self, evidence: Evidence, draws: Tensor, sharpnesses: list[float]) -> Tensor:
        count, context, values = draws.shape[2], evidence.context, draws.flatten(1)
        missing = evidence.values.isnan().repeat_interleave(count, 1)
        context = None if context is None else context.repeat_interleave(count, 1)
        gibbs = Gibbs(self.model, self.open)
        for number, sharpness in enumerate(sharpnesses):
            if number % _SWEEPS == 0:
                labelled = gibbs.labelled(values, context)
            values = gibbs.sweep(values, missing, labelled, sharpness)
        return values.view_as(draws)

    @torch.no_grad()
    def mode(self, evidence: Evidence) -> Tensor:
        """The best of several annealed draws."""
        if not evidence.values.isnan().any():
            return evidence.values
        if self._tolerance is None:
            raise NeedsTolerance(self.reason)
        count, context = 32, evidence.context
        draws = self._moved(evidence, self.sample(evidence, count), np.geomspace(1, 1e4, 40).tolist())
        context = None if context is None else context.repeat_interleave(count, 1)
        columns, model = pad(draws.flatten(1), (0, 0, 0, 1)), self.model
        is_mixed = model.log_weights is not None
        scores = (
            model.log_joint(columns, context).logsumexp(0)
            if is_mixed
            else model.node_log_probs(columns, context).sum(0)
        )
        return draws.take_along_dim(scores.view(1, -1, count).argmax(2, keepdim=True), 2)[:, :, 0]
