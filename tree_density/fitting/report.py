"""Where a model's weight lies: a line for each node and for each edge."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..data.reading import read_rows
from ..distributions.divergence import exact_form
from ..information.families import Scorer
from ..models.density import TreeDensity
from ..models.projection import exact_scorer
from ..randomness import seeded
from ..search.constraints import family_complexity
from ..structure import Structure
from ..tensors import own_precision
from .expect import draw
from .search import Search
from .spec import Spec

_DRAWS = 20_000


class NodeLine(NamedTuple):
    node: int
    parents: tuple[int, ...]
    weight: float
    """I(node; parents), in nats."""
    complexity: int
    cross_entropy: float | None
    """The node's term of h(g, f), if rows were given and the model is no mixture."""


class EdgeLine(NamedTuple):
    parent: int
    child: int
    weight: float
    """What the arrow adds to the child's heavier arrows, so that they sum to its weight."""


@dataclass(frozen=True, repr=False)
class Report:
    """The lines are named tuples, so `pandas.DataFrame(report.edges)` makes a table of them."""

    structure: Structure
    nodes: list[NodeLine]
    edges: list[EdgeLine]
    """From the heaviest."""
    is_exact: bool
    """False if the weights are estimates from rows."""

    @property
    def weight(self) -> float:
        """W, the structure's mutual information weight."""
        return sum(line.weight for line in self.nodes)

    @property
    def complexity(self) -> int:
        """The free parameters, counted as for tables and linear Gaussians."""
        return sum(line.complexity for line in self.nodes)

    def __repr__(self) -> str:
        names = self.structure.names or range(len(self.structure))
        kind = "exact" if self.is_exact else "estimated"
        lines = [f"weight {self.weight:.4f} nats ({kind}), complexity {self.complexity}"]
        lines += [f"{weight:9.4f}  {names[parent]} -> {names[child]}" for parent, child, weight in self.edges[:20]]
        return "\n".join(lines + [f"and {len(self.edges) - 20} lighter edges"] * (len(self.edges) > 20))


def report(model: TreeDensity, x: Any = None, *, context: Any = None, weights: Any = None) -> Report:
    """The mutual information that each node and each edge of `model` carries.

    It is estimated on the rows `x`, as in the search. Their missing cells are drawn from the model's posterior, as in
    an E step. With no rows it is the model's own: exact for tables and linear Gaussians, and otherwise estimated
    on 20,000 draws.
    """
    if not isinstance(model, TreeDensity):
        raise TypeError(f"report takes a TreeDensity, not a {type(model).__name__}")
    device, schema, structure = model.loc.device, model.layout.schema.numeric, model.structure
    with own_precision(device), seeded(0):
        f, entropies = model(context), None
        form = exact_form(f) if x is None and not f.batch_shape else None
        if form is not None:
            scorer = exact_scorer(form)
        else:
            if x is None:
                drawn = f.sample(() if f.batch_shape else (_DRAWS,))
            else:
                f.rows(x[:1])  # names a wrong number of columns
            rows = read_rows(
                drawn if x is None else x,
                model.discrete,
                weights,
                context if f.batch_shape else None,
                device=device,
                domains=model.domains,
            )[0]
            contexts = None if f.context is None else f.context.expand(len(rows), -1)
            if rows.has_missing:
                rows = replace(draw(model, replace(rows, context=contexts), labelled=False), context=rows.context)
            rows = replace(rows, schema=schema).standing_for(rows.whole) if model.layout.schema.ordered.size else rows
            scorer = Search(rows, Spec.checked(model.family, None, 0, penalty="none")).problem.make_scorer()
            if x is not None and model.components == 1:
                entropies = (-f.factorisation.mean_log_probs(rows.values, contexts, rows.weights)).tolist()
        edges = _edges(scorer, structure)
    totals = np.bincount([edge.child for edge in edges], [edge.weight for edge in edges], len(structure)).tolist()
    nodes = [
        NodeLine(node, parents, totals[node], family_complexity(schema, node, parents), entropies and entropies[node])
        for node, parents in enumerate(structure.parents)
    ]
    return Report(structure, nodes, sorted(edges, key=lambda edge: -edge.weight), form is not None)


def _edges(scorer: Scorer, structure: Structure) -> list[EdgeLine]:
    """By the chain rule, taking each node's parents from the most informative."""
    size, edges = len(structure), []
    taken: list[tuple[int, ...]] = [()] * size
    for count in range(structure.max_parents):
        nodes = [node for node, parents in enumerate(structure.parents) if len(parents) > count]
        candidates = np.full((len(nodes), 1 + structure.max_parents - count), size)
        for slots, node in zip(candidates, nodes, strict=True):
            left = [parent for parent in structure.parents[node] if parent not in taken[node]]
            slots[1 : 1 + len(left)] = left
        information = scorer([(node, taken[node]) for node in nodes], candidates)[0]
        best = np.where(candidates < size, information, -np.inf).argmax(1)
        for node, slots, place in zip(nodes, candidates, best, strict=True):
            taken[node] += (int(slots[place]),)
        # A candidate's score is only a screen: it can count one link twice, in the mean and in the spread.
        gains = scorer([(node, taken[node]) for node in nodes], candidates[:, :1])[0][:, 0] - information[:, 0]
        edges += [
            EdgeLine(taken[node][-1], node, gain) for node, gain in zip(nodes, gains.clip(min=0).tolist(), strict=True)
        ]
    return edges
