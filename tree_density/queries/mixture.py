r"""Answers for a mixture, from an engine's answers for each component :math:`k`, given observed cells :math:`o`:

.. math:: p(x \mid o) = \sum_k p(k \mid o) \, p(x \mid o, k), \qquad p(k \mid o) \propto \pi_k \, p(o \mid k).
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..evaluation.factorisation import Factorisation
from ..inference.states import IMPOSSIBLE, draw_states
from ..tensors import per_chunk, recomputed
from .base import Atoms, Engine, Evidence

_NEGLIGIBLE, _UNLIKELY = 1e-12, 1e-4
_MODE_CANDIDATES = 8


class MixtureEngine(Engine):
    """The component becomes the last feature of the context. A few components are worked on at a time."""

    is_heavy = True

    def __init__(self, model: Factorisation, inner: Engine) -> None:
        super().__init__(model)
        self.inner, self.block_cells, self.context_cost = inner, inner.block_cells, inner.context_cost
        self.cost, self.draws_directly = max(inner.cost, model.layout.components), inner.draws_directly

    @property
    def row_cost(self) -> int:
        return self.inner.cost * self.model.layout.components

    def _batches(self, evidence: Evidence, labels: Tensor) -> tuple[Tensor, ...]:
        cost = evidence.rows * self.inner.cost + evidence.rows // evidence.run * self.inner.context_cost
        return labels.split(per_chunk(cost, labels.device, self.block_cells))

    def coarse(self) -> Engine:
        return MixtureEngine(self.model, self.inner.coarse())

    def _likely(
        self, evidence: Evidence, shares: Tensor, least: Tensor | float
    ) -> Iterator[tuple[Tensor, Tensor, Evidence]]:
        """Some components, the rows in which their `shares` matter, and those rows under each of them."""
        is_likely = shares > least
        labels = is_likely.any(1).nonzero()[:, 0]
        if not self.inner.is_dear:  # then rows are too cheap to pick out
            rows = torch.arange(evidence.rows, device=labels.device)
            yield from ((batch, rows, evidence.under(self.model, batch)) for batch in self._batches(evidence, labels))
            return
        for label in labels.split(1):
            (rows,) = is_likely[label[0]].nonzero(as_tuple=True)
            labelled = evidence.select(rows).under(self.model, label)
            yield label, rows, labelled._replace(shares=shares[label[0], rows].detach())

    def _scores(self, engine: Engine, evidence: Evidence) -> Tensor:
        batches = self._batches(evidence, torch.arange(self.model.layout.components, device=evidence.values.device))

        def score(labels: Tensor) -> Tensor:
            return engine.log_evidence(evidence.under(self.model, labels)).view(len(labels), -1)

        return torch.cat([recomputed(engine.repeatable(score), labels, if_=len(batches) > 1) for labels in batches])

    def log_joint(self, evidence: Evidence) -> Tensor:
        assert self.model.log_weights is not None
        log_weights, coarse = self.model.log_weights.clamp(min=IMPOSSIBLE)[:, None], self.inner.screening()
        if coarse is self.inner:
            return self._scores(coarse, evidence) + log_weights
        # Digits are dear, so each row gets them only for the components that a rough answer cannot rule out.
        with torch.no_grad():
            scores = self._scores(coarse, evidence)
        for label, rows, labelled in self._likely(evidence, (scores + log_weights.detach()).softmax(0), _UNLIKELY):
            scores = scores.index_put((label, rows), recomputed(self.repeatable(self.inner.log_evidence), labelled))
        return scores + log_weights

    def log_evidence(self, evidence: Evidence) -> Tensor:
        return self.log_joint(evidence).logsumexp(0)

    def marginals(self, evidence: Evidence, node: int | None) -> Iterator[Atoms]:
        shares = self.log_joint(evidence).softmax(0)
        # Only a row that needs grids may lose its unlikely components: the others have exact answers.
        needs_grids = evidence.values[self.model.layout.schema.continuous].isnan().any(0)
        least = torch.where(needs_grids & self.inner.is_dear, _UNLIKELY, _NEGLIGIBLE)
        for labels, rows, labelled in self._likely(evidence, shares, least):
            weights = shares[labels[:, None], rows].flatten()
            for cells, points, masses, edges in self.inner.marginals(labelled, node):
                places = cells // labelled.rows * evidence.rows + rows[cells % len(rows)]
                yield Atoms(places, points, masses * weights[cells % labelled.rows, None], edges)

    def _pairs(self, evidence: Evidence, labels: Tensor, rows: Tensor) -> Evidence:
        """Each of `rows` under its own label."""
        selected = evidence.select(rows)
        return selected._replace(contexts=self.model.with_component(selected.context, labels))

    def sample(self, evidence: Evidence, count: int) -> Tensor:
        chosen = draw_states(self.log_joint(evidence).T, count)
        rows = torch.arange(evidence.rows, device=chosen.device)[:, None]
        # Each pair of a component and a row is solved once, beside pairs that need about as many draws.
        pairs, pair, counts = (chosen * evidence.rows + rows).flatten().unique(return_inverse=True, return_counts=True)
        rank = pair.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[pair]
        bucket, result = (counts.log2() / 2).ceil().long(), evidence.values.new_empty(len(self.model), len(pair))
        for number in bucket.unique().tolist():
            step = per_chunk(self.inner.cost * 4**number + self.inner.context_cost, pair.device, self.block_cells)
            for batch in (bucket == number).nonzero()[:, 0].split(step):
                given = self._pairs(evidence, pairs[batch] // evidence.rows, pairs[batch] % evidence.rows)
                draws = self.inner.sample(given, int(counts[batch].max()))
                (places,) = torch.isin(pair, batch).nonzero(as_tuple=True)
                result[:, places] = draws[:, torch.searchsorted(batch, pair[places]), rank[places]].to(result.dtype)
        return result.view(len(self.model), -1, count)

    def mode(self, evidence: Evidence) -> Tensor:
        """The best, under the whole mixture, of the modes of each row's most probable components."""
        joint, rows = self.log_joint(evidence), torch.arange(evidence.rows, device=evidence.values.device)
        modes, scores = [], []
        step = per_chunk(self.inner.cost + self.inner.context_cost, rows.device, self.block_cells)
        for labels in joint.topk(min(_MODE_CANDIDATES, len(joint)), 0).indices:
            found = [self.inner.mode(self._pairs(evidence, labels[chunk], chunk)) for chunk in rows.split(step)]
            modes.append(torch.cat(found, 1).to(evidence.values.dtype))
            scores.append(self.model.log_joint(pad(modes[-1], (0, 0, 0, 1)), evidence.context).logsumexp(0))
        return torch.stack(modes).take_along_dim(torch.stack(scores).argmax(0)[None, None], 0)[0]
