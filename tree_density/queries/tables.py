"""Exact answers for forests of discrete variables."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..evaluation.factorisation import Factorisation
from ..inference.levels import Levels
from ..inference.states import IMPOSSIBLE, StateForest
from ..tensors import index
from .base import Atoms, Engine, Evidence


class TableEngine(Engine):
    """Each context has its own copy of the forest, and the rows that share it are one matrix."""

    is_traceable = True

    def __init__(self, model: Factorisation) -> None:
        super().__init__(model)
        self.size = max(model.layout.schema.levels)
        self.parent, self.depth = (index(part, model.loc.device) for part in model.layout.forest)
        self.counts = index(model.layout.schema.array, model.loc.device)
        self.codes = torch.arange(self.size, dtype=model.loc.dtype, device=model.loc.device)
        self.cost = len(model) * self.size
        self.context_cost = sum(len(term.nodes) * term.factor.cost for term in model.terms) * self.size**2

    def log_tables(self, contexts: Tensor | None) -> Tensor:
        """(variables, contexts, parent's level, level). Levels past the last repeat it."""
        size, copies = self.size, 1 if contexts is None else contexts.shape[1]
        context = None if contexts is None else contexts.repeat_interleave(size * size, 1)
        last = torch.cat([self.counts - 1, self.counts.new_zeros(1)])[:, None]
        own, above = (
            codes.minimum(last).repeat(1, copies)
            for codes in (self.codes.repeat(size), self.codes.repeat_interleave(size))
        )
        terms = self.model.terms
        tables = torch.cat([term.factor.log_prob(own[term.nodes], term.given(above, context)) for term in terms])
        return tables[self.model.position].view(-1, copies, size, size)

    def _forest(self, evidence: Evidence) -> StateForest:
        tables = self.log_tables(evidence.contexts).clamp(min=IMPOSSIBLE)
        copies = tables.shape[1]
        values = evidence.values.detach().view(len(self.parent), copies, 1, -1)
        codes = self.codes[:, None]
        # The distance to a gap is NaN, which leaves every level open.
        unary = (values - codes).abs_().nan_to_num_(0).clamp_(max=1).mul_(IMPOSSIBLE)
        padding = (codes >= self.counts[:, None, None, None]) * IMPOSSIBLE
        unary = unary + (padding + tables[:, :, 0, :, None] * (self.depth == 0)[:, None, None, None])
        copy = torch.arange(copies, device=tables.device)
        levels = Levels((self.parent[:, None] * copies + copy).flatten(), self.depth.repeat_interleave(copies))
        links, unary = tables.flatten(0, 1), unary.flatten(0, 1)
        by_products = evidence.run > 1 and bool(links.min() > -30)
        return StateForest(levels, unary, links, torch.arange(len(links), device=links.device), by_products)

    def log_evidence(self, evidence: Evidence) -> Tensor:
        return self._forest(evidence).log_terms().view(len(self.parent), -1).sum(0)

    def marginals(self, evidence: Evidence, node: int | None) -> Iterator[Atoms]:
        masses = self._forest(evidence).marginals().transpose(0, 1).flatten(1).T
        cells = torch.arange(len(masses), device=masses.device)
        if node is not None:
            cells, masses = (part[node * evidence.rows :][: evidence.rows] for part in (cells, masses))
        yield Atoms(cells, self.codes.expand_as(masses), masses)

    def sample(self, evidence: Evidence, count: int) -> Tensor:
        return self._forest(evidence).sample(count).view(len(self.parent), -1, count).to(self.codes.dtype)

    def mode(self, evidence: Evidence) -> Tensor:
        return self._forest(evidence).mode().view_as(evidence.values).to(self.codes.dtype)
