"""Variable elimination, for networks whose missing cells are all discrete, within a memory budget."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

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


class _Families(NamedTuple):
    """Nodes of one factor whose tables have one shape."""

    nodes: list[int]
    group: int
    shape: tuple[int, ...]
    is_shared: bool
    """Whether all their members are open, so that the tables read nothing from the rows."""
    places: Tensor
    members: Tensor
    """(nodes, 1 + slots): each node, and then its parents."""
    codes: Tensor
    """(nodes, 1 + slots, cells): each member's level in each cell of the table, or -1 if it is not open."""


class EliminationEngine(Engine):
    """Only the `open_` variables, which are missing in some row, get an axis. The others are read from the rows.

    Args:
        most_cells: It refuses tables of more cells than this in all, for one row, even within the memory budget.
    """

    least_block, is_heavy = 1 << 23, True

    def __init__(self, model: Factorisation, open_: np.ndarray, most_cells: float = math.inf) -> None:
        super().__init__(model)
        self.levels = {node: model.layout.schema.levels[node] for node in open_.tolist()}
        families = [(node, *parents) for node, parents in enumerate(model.layout.structure.parents)]
        scopes = {family[0]: tuple(sorted(self.levels.keys() & family)) for family in families}
        self.scopes = {node: scope for node, scope in scopes.items() if scope}
        sizes = [math.prod(map(self.levels.__getitem__, scope)) for scope in self.scopes.values()]
        groups = model.layout.homes[0][list(self.scopes)]
        self.cost = len(model) + sum(
            size * model.terms[group].factor.cost for size, group in zip(sizes, groups, strict=True)
        )
        cells = sum(sizes)
        if self.cost <= BUDGET and cells <= most_cells:
            self.plan = Elimination(list(self.scopes.values()), self.levels)
            self.cost, cells = self.cost + self.plan.cells, cells + self.plan.cells
        if self.cost > BUDGET or cells > most_cells:
            raise NeedsTolerance(f"exact elimination would need more than {min(BUDGET, most_cells):,} cells a row")

    @cached_property
    def _families(self) -> list["_Families"]:
        layout, alike = self.model.layout, defaultdict(list)
        for node, scope in self.scopes.items():
            is_shared = len(scope) == 1 + len(layout.structure.parents[node])
            alike[layout.homes[0][node], tuple(map(self.levels.__getitem__, scope)), is_shared].append(node)
        families = []
        for (group, shape, is_shared), nodes in alike.items():
            places = layout.homes[1][nodes]
            members = np.column_stack([nodes, layout.parents[group][places]])
            is_axis = members[:, :, None] == np.array([self.scopes[node] for node in nodes])[:, None]
            codes = is_axis @ np.indices(shape).reshape(len(shape), -1)
            codes[~is_axis.any(2)] = -1
            arrays = (index(array, self.model.loc.device) for array in (places, members, codes))
            families.append(_Families(nodes, group, shape, is_shared, *arrays))
        return families

    def _potentials(self, evidence: Evidence) -> list[Tensor]:
        """The logarithm of each factor, as a table over its open variables and then the rows."""
        filled, context = evidence.filled, evidence.context
        potentials: dict[int, Tensor] = {}
        for nodes, group, shape, is_shared, places, members, codes in self._families:
            term, rows = self.model.terms[group].select(places), 1 if is_shared and context is None else evidence.rows
            codes = codes[..., None].to(filled.dtype)
            cells = torch.where(codes >= 0, codes, filled[:, :rows][members][:, :, None]).flatten(2)
            given = term.assemble(cells[:, 1:], None if context is None else context.repeat(1, math.prod(shape))[None])
            tables = term.factor.log_prob(cells[:, 0], given).view(len(nodes), -1, rows).clamp(min=IMPOSSIBLE)
            # An open variable that a row has observed keeps only that level. NaN compares as false.
            differs = (codes[:, 0] >= 0) & ((evidence.values[term.nodes, None] - codes[:, 0]).abs() > 0)
            if evidence.bounds is not None:
                tables = tables + evidence.log_allowed(term.nodes, codes[:, 0, :, 0]) * (codes[:, 0] >= 0)
            potentials.update(zip(nodes, (tables + differs * IMPOSSIBLE).unflatten(1, shape).unbind(), strict=True))
        return [potentials[node] for node in self.scopes]

    def log_evidence(self, evidence: Evidence) -> Tensor:
        scores = self.model.node_log_probs(evidence.filled, evidence.context)
        settled = scores.index_fill(0, index(list(self.scopes), scores.device), 0).sum(0)
        return settled + self.plan.log_total(self._potentials(evidence))

    def marginals(self, evidence: Evidence, node: int | None) -> Iterator[Atoms]:
        rows = torch.arange(evidence.rows, device=evidence.values.device)
        found = self.plan.marginals(self._potentials(evidence))
        nodes = list(found.keys() if node is None else found.keys() & {node})
        for size in {self.levels[variable] for variable in nodes}:
            alike = [variable for variable in nodes if self.levels[variable] == size]
            masses = torch.cat([found[variable] for variable in alike], 1).T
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
