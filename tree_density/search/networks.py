"""The heaviest structure that the constraints allow: exact for one parent, and by local search for more."""

import contextlib
import math
import time
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..information.families import Scorer
from ..schema import Schema
from ..structure import Edge, Structure
from ..tensors import index, per_chunk, spans
from .arrows import AFFORDABLE, Search
from .branching import maximum_branching
from .constraints import Constraints
from .multiplicity import credible_edges
from .scores import Scores
from .spanning import best_roots, spanning_forest


class Problem:
    """What a search needs to know of g. It can be solved for several numbers of parents, sharing the work.

    Args:
        gains: The information of every pair, less its charge.
        make_scorer: Builds the scorer of larger families, if one is needed.
        charge: Nats a degree of freedom. With 0, even edges of no weight are kept.
        reversal_gains: For (parent, child) edges, how much better their factors would fit if reversed.
        support: The rows behind each gain. With it, an edge must also stand out from the pairs it was chosen among.
    """

    def __init__(
        self,
        schema: Schema,
        gains: Tensor,
        make_scorer: Callable[[], Scorer],
        charge: float,
        constraints: Constraints | None,
        reversal_gains: Callable[[np.ndarray], np.ndarray] | None = None,
        support: Tensor | float | None = None,
    ) -> None:
        self.schema, self.gains, self.make_scorer, self.charge = schema, gains, make_scorer, charge
        self.constraints = (constraints or Constraints()).under_rules(schema)
        self.is_free, self.reversal_gains, self.support = self.constraints == Constraints(), reversal_gains, support

    def solve(
        self, max_parents: int, seed: int, start: Structure | None = None, deadline: float = math.inf
    ) -> Structure:
        """The best structure found. A `start` with fewer parents, from an earlier call, saves time.

        Once `time.monotonic()` passes `deadline`, the search ends with the best so far, which is at least the tree.
        """
        if max_parents == 1 and self.is_free:
            return self.tree
        constraints = self.constraints
        smallest = constraints.smallest(self.schema, max_parents)
        if max_parents == 0 or len(self.schema) == 1:
            return smallest
        if max_parents == 1 and constraints.is_local and not self.schema.arrows:
            return self.tree
        if self.is_free and time.monotonic() > deadline:
            return self.tree if start is None else start

        def seeded(arrows: list[Edge]) -> Search:
            search = Search(self.scores, self.schema, constraints, smallest, deadline)
            search.add_all(arrows, max_parents)
            return search

        searches = [seeded(self._heaviest_first(self.tree))]
        floor = searches[0].structure
        if start is not None and set(constraints.forbidden).isdisjoint(start.edges):
            searches = [Search(self.scores, self.schema, constraints, start, deadline)]
        elif constraints.required:  # for a tree-augmented naive Bayes model, this is the exact optimum
            searches.append(seeded(self._best_extra_arrows(seeded([]), max_parents)))
        if not constraints.is_local:
            searches.append(seeded([]))
        for search in searches:
            if constraints.is_local:
                for limit in self._limits(smallest.max_parents, max_parents) if start is None else [max_parents]:
                    search.explore(limit, np.random.default_rng(seed))
                    if search.is_settled(max_parents):
                        break
            else:
                search.climb(max_parents)
        best = max((search.structure for search in searches), key=lambda found: self.scores.totals(found)[1])
        return best if self.scores.totals(best)[0] >= self.scores.totals(floor)[0] else floor

    def _limits(self, least: int, most: int) -> list[int]:
        """Directions are easier to mend before extra arrows patch them, so small problems go in stages."""
        is_small = len(self.schema) <= (AFFORDABLE if self.scores.scorer.is_symmetric else 32)
        return [limit for limit in (2, 3) if is_small and least < limit < most] + [most]

    @cached_property
    def tree(self) -> Structure:
        """The heaviest forest under the constraints on single arrows."""
        size, required = len(self.schema), self.constraints.required
        if not required and not self.constraints.forbidden and self.constraints.order is None:
            forest = spanning_forest(self.gains, 0.0 if self.charge else -math.inf)
            if self.support is not None:
                edges = credible_edges(forest, self.gains, self.support)
                forest = forest if len(edges) == len(forest.edges) else Structure.from_forest(edges, size)
            return self._rooted(forest, None)
        permitted = self.constraints.permitted(size)
        weights = np.where(permitted, self.gains.cpu().numpy(), -np.inf)
        alone = np.full(size, 1e-12 if self.charge else -1e-12)
        for child, parents in enumerate(Structure.from_edges(required, size).parents):
            if parents:
                required_weights = weights[child, parents]
                weights[child], weights[child, parents], alone[child] = -np.inf, required_weights, -np.inf
                permitted[parents, child] = False
        found = maximum_branching(weights, alone)
        forest = Structure([() if parent < 0 else (parent,) for parent in found])
        if self.support is not None:
            edges = credible_edges(forest, self.gains, self.support, permitted | permitted.T)
            forest = Structure.from_edges({*edges, *set(required).intersection(forest.edges)}, size)
        return self._rooted(forest, permitted)

    def tree_with_rules(self) -> Structure:
        """The arrows of the rules, and the heaviest of the tree's that make no cycle with them."""
        edges, size = [*self.schema.arrows], len(self.schema)
        ruled = {node for edge in edges for node in edge}
        edges += [edge for edge in self.tree.edges if edge[1] not in ruled]  # a cycle must enter a ruled node
        for edge in (edge for edge in self._heaviest_first(self.tree) if edge[1] in ruled):
            with contextlib.suppress(ValueError):
                edges = [*Structure.from_edges([*edges, edge], size).edges]
        return Structure.from_edges(edges, size)

    def _rooted(self, forest: Structure, permitted: np.ndarray | None) -> Structure:
        if self.reversal_gains is None:
            return forest
        edges = np.array(forest.edges, dtype=np.int64).reshape(-1, 2)
        gains = self.reversal_gains(edges)
        return best_roots(forest, gains if permitted is None else np.where(permitted[*edges.T], gains, -np.inf))

    def _heaviest_first(self, structure: Structure) -> list[Edge]:
        edges = structure.edges
        parents, children = index(edges, self.gains.device).view(-1, 2).T
        return [edges[i] for i in self.gains[parents, children].argsort(descending=True, stable=True).tolist()]

    def _best_extra_arrows(self, search: Search, max_parents: int) -> list[Edge]:
        """The heaviest way to give each node one more parent."""
        size = len(self.schema)
        weights = np.full((size, size + 1), -np.inf)
        np.put_along_axis(weights, self.scores.candidates, search.open_gains(np.arange(size), max_parents), 1)
        parents = maximum_branching(weights[:, :size], np.full(size, 1e-9))
        return [(parent, child) for child, parent in enumerate(parents) if parent >= 0]

    @cached_property
    def scores(self) -> Scores:
        """On wide data, a node's candidates are the permitted variables that tell most about it alone."""
        size, scorer, device = len(self.schema), self.make_scorer(), self.gains.device
        count = size - 1 if self.constraints.allow else min(size - 1, scorer.breadth)
        permitted = self.constraints.permitted(size)
        chunks = []
        for span in spans(size, per_chunk(size, device)):
            mask = torch.from_numpy(permitted[span]).to(device)
            gains, candidates = self.gains[span].where(mask, -math.inf).topk(count, 1)
            chunks.append(candidates.where(gains > -math.inf, size))
        # The best of many candidates gains about log(candidates) nats by chance, and often a nat more.
        # Akaike's charge does not cover that, so each arrow pays the difference.
        arrow_charge = max(0.0, math.log(4 * size) / scorer.count - self.charge) if self.charge else 0.0
        if self.support is not None:  # where the tree finds few links, the odds against one more are longer
            odds = max(size * (size - 1) / 2, 1) / (1 + len(self.tree.edges))
            rows = min(scorer.count, float(self.support.max()) if isinstance(self.support, Tensor) else self.support)
            arrow_charge = max(arrow_charge, math.log(odds) / rows)
        return Scores(scorer, torch.cat(chunks).cpu().numpy(), arrow_charge)
