"""Exact answers for forests of discrete variables."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..evaluation.discrete_forest import DiscreteForest
from ..evaluation.factorisation import Factorisation
from ..inference.states import StateForest
from .base import Atoms, Engine, Evidence


class TableEngine(Engine):
    r"""Sum-product: :math:`m_i(x_{pa(i)}) = \sum_{x_i} f_i(x_i \mid x_{pa(i)}) \prod_c m_c(x_i)`, over children c."""

    is_traceable = True

    def __init__(self, model: Factorisation) -> None:
        super().__init__(model)
        self.forest = DiscreteForest(model)
        self.cost = len(model) * self.forest.size
        self.context_cost = sum(len(term.nodes) * term.factor.cost for term in model.terms) * self.forest.size**2

    def _given(self, evidence: Evidence) -> StateForest:
        forest = self.forest.given(evidence.values, evidence.contexts)
        if evidence.bounds is not None:
            nodes = torch.arange(len(self.model), device=forest.unary.device)
            allowed = evidence.log_allowed(nodes, self.forest.codes[None])
            forest.unary = forest.unary + allowed.unflatten(2, (-1, evidence.run)).transpose(1, 2).flatten(0, 1)
        return forest

    def log_evidence(self, evidence: Evidence) -> Tensor:
        return self._given(evidence).log_terms().view(len(self.model), -1).sum(0)

    def marginals(self, evidence: Evidence, node: int | None) -> Iterator[Atoms]:
        masses = self._given(evidence).marginals().transpose(0, 1).flatten(1).T
        cells = torch.arange(len(masses), device=masses.device)
        if node is not None:
            cells, masses = (tensor[node * evidence.rows :][: evidence.rows] for tensor in (cells, masses))
        yield Atoms(cells, self.forest.codes.expand_as(masses), masses)

    def sample(self, evidence: Evidence, count: int) -> Tensor:
        return self._given(evidence).sample(count).view(len(self.model), -1, count).to(self.forest.codes.dtype)

    def mode(self, evidence: Evidence) -> Tensor:
        return self._given(evidence).mode().view_as(evidence.values).to(self.forest.codes.dtype)
