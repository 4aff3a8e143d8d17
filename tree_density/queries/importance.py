"""Monte Carlo answers for any network: gaps are drawn from their factors, and weighted by the cells present."""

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
from ..randomness import uniform
from ..tensors import per_chunk, recomputed
from .base import Atoms, Engine, Evidence, NeedsTolerance, has_evidence_below
from .gibbs import Gibbs

_FIRST_DRAWS = 128
_SWEEPS, _SWEEPS_AFTER_A_MISS = 4, 12


class Tolerance(NamedTuple):
    error: float
    """Two standard errors: in nats for a score, and in standard deviations for a mean or a probability."""
    max_draws: int
    report: Callable[[float], None] | None
    """Is told the worst error reached in each block of rows. A miss is then no error."""


class _Batch(NamedTuple):
    rows: Tensor
    particles: Tensor
    """(variables, rows, draws)."""
    log_weights: Tensor
    log_totals: Tensor
    """(rows,): over this batch and all the earlier ones."""
    drawn: int


class ImportanceEngine(Engine):
    """With no `tolerance` it answers only where it is exact: where no gap has a descendant that is present."""

    def __init__(self, model: Factorisation, open_: np.ndarray, tolerance: Tolerance | None, reason: str) -> None:
        super().__init__(model)
        self.open, self.tolerance, self.reason = open_, tolerance, reason
        self.cost, self.has_missed = 4 * len(model), False

    def _weigh(self, evidence: Evidence, count: int) -> tuple[Tensor, Tensor]:
        """(variables + 1, rows, count) draws, whose last variable is the component, and their log-weights."""
        model, values, context = self.model, evidence.values.repeat_interleave(count, 1), evidence.context
        context = None if context is None else context.repeat_interleave(count, 1)
        labels, log_ratio = values.new_zeros(values.shape[1]), values.new_zeros(())
        if model.log_weights is not None:
            proposal = self._component_proposal(evidence)
            labels = draw_states(proposal, count)
            log_ratio = (model.log_weights - proposal).gather(1, labels).flatten()
            context = model.with_component(context, labels := labels.flatten())
        particles = complete(model.labelled, values, context)
        scores = (
            model.labelled.node_log_probs(pad(particles, (0, 0, 0, 1)), context)
            .nan_to_num(IMPOSSIBLE)
            .clamp(min=IMPOSSIBLE)
        )
        # A gap's own factor cancels against its proposal, but not in the gradient.
        log_weights = (torch.where(values.isnan(), scores - scores.detach(), scores).sum(0) + log_ratio).double()
        return torch.cat([particles.detach().nan_to_num(0, 0, 0), labels[None]]).view(
            len(values) + 1, -1, count
        ), log_weights.view(-1, count)

    @torch.no_grad()
    def _component_proposal(self, evidence: Evidence) -> Tensor:
        """(rows, components): mostly the posterior given one rough completion, tempered, and partly the prior."""
        model, prior = self.model, self.model.log_weights
        assert prior is not None
        context = model.with_component(evidence.context, model.draw_components(evidence.rows))
        rough = pad(complete(model.labelled, evidence.values, context), (0, 0, 0, 1))
        joint = model.log_joint(rough, evidence.context).nan_to_num(IMPOSSIBLE, neginf=IMPOSSIBLE).T
        return (0.7 * (joint / 2).softmax(1) + 0.3 * prior.exp()).clamp(min=1e-30).log()

    def _batches(self, evidence: Evidence, rows: Tensor, error: Callable[[Tensor, int], Tensor]) -> Iterator[_Batch]:
        """Draw for `rows` until `error(effective sample size, draws)` is within the tolerance."""
        if self.tolerance is None:
            raise NeedsTolerance(self.reason)
        target, most, report = self.tolerance
        capacity = per_chunk(len(self.model), rows.device, 1 << 21, least=64)
        sums = evidence.values.new_full((2, evidence.rows), -math.inf, dtype=torch.float64)
        drawn, worst = 0, 0.0
        while len(rows):
            count = min(max(_FIRST_DRAWS, drawn // 2), capacity, most - drawn)
            drawn += count
            for own in rows.split(capacity // count):
                particles, log_weights = recomputed(self._weigh, evidence.select(own), count)
                powers = torch.stack([log_weights, 2 * log_weights]).detach()
                sums[:, own] = sums[:, own].logaddexp(powers.logsumexp(2))
                yield _Batch(own, particles, log_weights, sums[0, own], drawn)
            is_met = sums[0, rows] > IMPOSSIBLE / 2
            errors = error((2 * sums[0, rows] - sums[1, rows]).exp().where(is_met, 1), drawn)
            # Errors fall with the root of the draws, so a hopeless row is known early.
            is_hopeless = errors.square() * drawn > 16 * target**2 * most
            if (
                report is None
                and (errors > target).any()
                and (drawn == most or (is_hopeless.any() and drawn > most / 64))
            ):
                cause = "" if is_met.all() else "; no draw was possible, so the evidence may have probability zero"
                raise ValueError(
                    f"a tolerance of {target:g} is out of reach in {most:,} draws a row: after {drawn:,} the error is "
                    f"{float(errors.max()):.2g}{cause}. Loosen it, or raise max_draws"
                )
            goes_on = (errors > target) & (drawn < most)
            rows, worst = rows[goes_on], max(worst, float((errors * ~goes_on).max()))
        self.has_missed = worst > target
        if report is not None:
            report(worst)

    def _needy(self, evidence: Evidence) -> Tensor:
        """The rows whose weights would vary."""
        gaps = evidence.values.isnan()
        if self.model.log_weights is not None:
            return gaps.any(0).nonzero()[:, 0]
        return (gaps & has_evidence_below(self.model, ~gaps)).any(0).nonzero()[:, 0]

    def log_evidence(self, evidence: Evidence) -> Tensor:
        if self.model.log_weights is None:
            scores = self.model.node_log_probs(evidence.filled, evidence.context)
            result = scores.masked_fill(evidence.values.isnan(), 0).sum(0).double()
        else:
            result = self.model.log_joint(evidence.filled, evidence.context).logsumexp(0).double()
        if not len(rows := self._needy(evidence)):
            return result
        totals, counts = result.index_fill(0, rows, IMPOSSIBLE), torch.ones_like(result)
        # The last term allows for heavy weights that the draws so far have not met.
        for batch in self._batches(evidence, rows, lambda size, n: 2 * (1 / size - 1 / n + 2 / n**2).sqrt()):
            totals = totals.index_copy(0, batch.rows, totals[batch.rows].logaddexp(batch.log_weights.logsumexp(1)))
            counts[batch.rows] = batch.drawn
        return totals - counts.log()

    @torch.no_grad()
    def log_joint(self, evidence: Evidence) -> Tensor:
        joint, rows = self.model.log_joint(evidence.filled, evidence.context).double(), self._needy(evidence)
        joint[:, rows] = IMPOSSIBLE
        for batch in self._batches(evidence, rows, lambda size, _: 2 * size.rsqrt()) if len(rows) else ():
            weights = (batch.log_weights - batch.log_totals[:, None]).exp()
            shares = torch.zeros_like(joint.T[batch.rows]).scatter_add_(1, batch.particles[-1].long(), weights)
            joint[:, batch.rows] = joint[:, batch.rows].logaddexp(shares.log().T + batch.log_totals)
        return joint

    @torch.no_grad()
    def marginals(self, evidence: Evidence, node: int | None) -> Iterator[Atoms]:
        gaps = evidence.values.isnan()
        if node is not None:
            gaps[:node] = gaps[node + 1 :] = False
        reference = gaps.new_full((evidence.rows,), IMPOSSIBLE, dtype=torch.float64)
        for batch in self._batches(evidence, gaps.any(0).nonzero()[:, 0], lambda size, _: 2 * size.rsqrt()):
            own = reference[batch.rows]
            reference[batch.rows] = own = own.where(own > IMPOSSIBLE / 2, batch.log_totals)
            weights = (batch.log_weights - own[:, None]).clamp(max=600).exp() * (batch.log_weights > IMPOSSIBLE / 2)
            nodes, rows = gaps[:, batch.rows].nonzero(as_tuple=True)
            yield Atoms(nodes * evidence.rows + batch.rows[rows], batch.particles[nodes, rows], weights[rows])

    @torch.no_grad()
    def sample(self, evidence: Evidence, count: int) -> Tensor:
        """Resample the weighted draws, and then move them, so that none repeats."""
        result = self._weigh(evidence, count)[0]
        if not len(rows := self._needy(evidence)):
            return result[:-1]
        # The error is the bias of resampling, or what the draws share by coming from one pool.
        for batch in self._batches(evidence, rows, lambda size, _: torch.minimum(2 * size.rsqrt(), 2 * count / size)):
            share = (batch.log_weights.logsumexp(1) - batch.log_totals).exp()[:, None]
            fresh = batch.particles.take_along_dim(draw_states(batch.log_weights, count)[None], 2)
            is_fresh = uniform(share, len(share), count) < share
            result[:, batch.rows] = torch.where(is_fresh, fresh, result[:, batch.rows])
        sweeps = _SWEEPS_AFTER_A_MISS if self.has_missed else _SWEEPS * (count > 1)
        result[:-1, rows] = self._moved(evidence.select(rows), result[:-1, rows], [1.0] * sweeps)
        return result[:-1]

    def _moved(self, evidence: Evidence, draws: Tensor, sharpnesses: list[float]) -> Tensor:
        count, context, values = draws.shape[2], evidence.context, draws.flatten(1)
        gaps = evidence.values.isnan().repeat_interleave(count, 1)
        context = None if context is None else context.repeat_interleave(count, 1)
        gibbs = Gibbs(self.model, self.open)
        for number, sharpness in enumerate(sharpnesses):
            if number % _SWEEPS == 0:
                labelled = gibbs.labelled(values, context)
            values = gibbs.sweep(values, gaps, labelled, sharpness)
        return values.view_as(draws)

    @torch.no_grad()
    def mode(self, evidence: Evidence) -> Tensor:
        """The best of several annealed draws."""
        if self.tolerance is None:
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
