"""Exact answers for networks whose gaps are all discrete, if elimination fits the memory budget."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..evaluation.factorisation import Factorisation
from ..inference.elimination import Elimination
from ..inference.states import IMPOSSIBLE
from ..tensors import index
from .base import Atoms, Engine, Evidence, NeedsTolerance

BUDGET = 1 << 24
"""The most cells, over all its tables, that elimination may use for one row."""


class EliminationEngine(Engine):
    """Only the `open_` variables, which have a gap in some row, get an axis. The others are read from the rows."""

    least_block, is_heavy = 1 << 23, True

    def __init__(self, model: Factorisation, open_: np.ndarray) -> None:
        super().__init__(model)
        self.levels = {node: model.layout.schema.levels[node] for node in open_.tolist()}
        families = [(node, *parents) for node, parents in enumerate(model.layout.structure.parents)]
        scopes = {family[0]: tuple(sorted(self.levels.keys() & family)) for family in families}
        self.scopes = {node: scope for node, scope in scopes.items() if scope}
        self.is_shared = {node: len(scope) == len(families[node]) for node, scope in self.scopes.items()}
        sizes = [math.prod(map(self.levels.__getitem__, scope)) for scope in self.scopes.values()]
        groups = model.layout.homes[0][list(self.scopes)]
        self.cost = len(model) + sum(
            size * model.terms[own].factor.cost for size, own in zip(sizes, groups, strict=True)
        )
        if self.cost <= BUDGET:
            self.plan = Elimination(list(self.scopes.values()), self.levels)
            self.cost += self.plan.cells
        if self.cost > BUDGET:
            raise NeedsTolerance(f"exact elimination would need more than {BUDGET:,} cells a row")

    def _potentials(self, evidence: Evidence) -> list[Tensor]:
        filled, context, potentials = evidence.filled, evidence.context, []
        terms = self.model.node_terms()
        for node, scope in self.scopes.items():
            term = terms[node]
            shape = [self.levels[variable] for variable in scope]
            rows = 1 if self.is_shared[node] and context is None else evidence.rows
            codes = dict(zip(scope, index(np.indices(shape), filled.device).to(filled.dtype)[..., None], strict=True))
            members = [node, *self.model.layout.slots_of(node)]
            columns = torch.stack([codes.get(own, filled[own, :rows]).expand(*shape, rows) for own in members]).flatten(
                1
            )
            local = term._replace(parents=torch.arange(1, len(members), device=filled.device)[None])
            given = local.given(columns, None if context is None else context.repeat(1, math.prod(shape)))
            table = term.factor.log_prob(columns[:1], given).view(*shape, rows).clamp(min=IMPOSSIBLE)
            if node in self.levels:
                steps = torch.arange(self.levels[node], device=filled.device)
                steps = steps.view(-1, *[1] * (len(scope) - scope.index(node)))
                table = table + ((evidence.values[node] - steps).abs() > 0) * IMPOSSIBLE  # NaN compares as false
            potentials.append(table)
        return potentials

    def log_evidence(self, evidence: Evidence) -> Tensor:
        scores = self.model.node_log_probs(evidence.filled, evidence.context)
        settled = scores.index_fill(0, index(list(self.scopes), scores.device), 0).sum(0)
        return settled + self.plan.log_total(self._potentials(evidence))

    def marginals(self, evidence: Evidence, node: int | None) -> Iterator[Atoms]:
        rows = torch.arange(evidence.rows, device=evidence.values.device)
        found = self.plan.marginals(self._potentials(evidence))
        nodes = list(found.keys() if node is None else found.keys() & {node})
        for size in {self.levels[own] for own in nodes}:
            alike = [own for own in nodes if self.levels[own] == size]
            masses = torch.cat([found[own] for own in alike], 1).T
            cells = (index(alike, rows.device)[:, None] * evidence.rows + rows).flatten()
            yield Atoms(cells, torch.arange(size).to(masses).expand_as(masses), masses)

    def _rows(self, evidence: Evidence, codes: dict[int, Tensor]) -> Tensor:
        found = torch.stack(list(codes.values())).to(evidence.values.dtype)
        rows = evidence.values[:, :, None].expand(-1, -1, found.shape[2])
        return rows.index_copy(0, index(list(codes), found.device), found)

    def sample(self, evidence: Evidence, count: int) -> Tensor:
        return self._rows(evidence, self.plan.sample(self._potentials(evidence), count))

    def mode(self, evidence: Evidence) -> Tensor:
        return self._rows(evidence, self.plan.mode(self._potentials(evidence)))[:, :, 0]
