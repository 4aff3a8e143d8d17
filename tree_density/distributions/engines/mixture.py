"""Answers for a mixture, from any exact engine's answers for each of its components."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...inference.states import IMPOSSIBLE, draw_states
from ...tensors import per_chunk, recomputed
from ..factorisation import Factorisation
from .base import Atoms, Engine, Evidence

_NEGLIGIBLE = 1e-9
_MODE_CANDIDATES = 8


class MixtureEngine(Engine):
    """The component becomes the last feature of the context. A few components are worked on at a time."""

    is_heavy = True

    def __init__(self, model: Factorisation, inner: Engine) -> None:
        super().__init__(model)
        self.inner, self.block_cells, self.context_cost = inner, inner.block_cells, inner.context_cost
        self.cost = max(inner.cost, model.layout.components)

    def _under(self, evidence: Evidence, labels: Tensor) -> Evidence:
        """The rows under each of `labels` in turn."""
        contexts = evidence.values.new_empty(0, 1) if evidence.contexts is None else evidence.contexts
        own = labels.repeat_interleave(contexts.shape[1]).to(contexts.dtype)[None]
        return Evidence(evidence.values.repeat(1, len(labels)), torch.cat([contexts.repeat(1, len(labels)), own]))

    def _batches(self, evidence: Evidence, labels: Tensor) -> tuple[Tensor, ...]:
        cost = evidence.rows * self.inner.cost + evidence.rows // evidence.run * self.inner.context_cost
        return labels.split(per_chunk(cost, labels.device, self.block_cells))

    def log_joint(self, evidence: Evidence) -> Tensor:
        assert self.model.log_weights is not None
        batches = self._batches(evidence, torch.arange(self.model.layout.components, device=evidence.values.device))

        def score(labels: Tensor) -> Tensor:
            return self.inner.log_evidence(self._under(evidence, labels)).view(len(labels), -1)

        scores = torch.cat([recomputed(score, labels, if_=len(batches) > 1) for labels in batches])
        return scores + self.model.log_weights.clamp(min=IMPOSSIBLE)[:, None]

    def log_evidence(self, evidence: Evidence) -> Tensor:
        return self.log_joint(evidence).logsumexp(0)

    def marginals(self, evidence: Evidence, node: int | None) -> Iterator[Atoms]:
        shares, rows = self.log_joint(evidence).softmax(0), evidence.rows
        for labels in self._batches(evidence, (shares.amax(1) > _NEGLIGIBLE).nonzero()[:, 0]):
            own = shares[labels].flatten()
            for cells, points, masses in self.inner.marginals(self._under(evidence, labels), node):
                yield Atoms(cells // len(own) * rows + cells % rows, points, masses * own[cells % len(own), None])

    def _pairs(self, evidence: Evidence, labels: Tensor, rows: Tensor) -> Evidence:
        """Each of `rows` under its own label."""
        values, contexts = evidence.select(rows)
        return Evidence(values, self.model.with_component(contexts, labels))

    def sample(self, evidence: Evidence, count: int) -> Tensor:
        chosen = draw_states(self.log_joint(evidence).T, count)
        rows = torch.arange(evidence.rows, device=chosen.device)[:, None]
        # Each pair of a component and a row is solved once, beside pairs that need about as many draws.
        pairs, pair, counts = (chosen * evidence.rows + rows).flatten().unique(return_inverse=True, return_counts=True)
        rank = pair.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[pair]
        bucket, result = (counts.log2() / 2).ceil().long(), evidence.values.new_empty(len(self.model), len(pair))
        for number in bucket.unique().tolist():
            step = per_chunk(self.inner.cost * 4**number + self.inner.context_cost, pair.device, self.block_cells)
            for own in (bucket == number).nonzero()[:, 0].split(step):
                given = self._pairs(evidence, pairs[own] // evidence.rows, pairs[own] % evidence.rows)
                draws = self.inner.sample(given, int(counts[own].max()))
                (places,) = torch.isin(pair, own).nonzero(as_tuple=True)
                result[:, places] = draws[:, torch.searchsorted(own, pair[places]), rank[places]].to(result.dtype)
        return result.view(len(self.model), -1, count)

    def mode(self, evidence: Evidence) -> Tensor:
        """The best, under the whole mixture, of the modes of each row's most probable components."""
        joint, rows = self.log_joint(evidence), torch.arange(evidence.rows, device=evidence.values.device)
        modes, scores = [], []
        step = per_chunk(self.inner.cost + self.inner.context_cost, rows.device, self.block_cells)
        for labels in joint.topk(min(_MODE_CANDIDATES, len(joint)), 0).indices:
            parts = [self.inner.mode(self._pairs(evidence, labels[own], own)) for own in rows.split(step)]
            modes.append(torch.cat(parts, 1).to(evidence.values.dtype))
            scores.append(self.model.log_joint(pad(modes[-1], (0, 0, 0, 1)), evidence.context).logsumexp(0))
        return torch.stack(modes).take_along_dim(torch.stack(scores).argmax(0)[None, None], 0)[0]
