"""Tables of format 2, whose factors saw each column with point masses as normal scores.

A column's `scale` holds the line to those scores, along which each atom is an interval of its own probability.
The line becomes a fixed marginal transform inside the factors, so the model is a density on domains like any other.
"""

import copy
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from scipy.stats import norm
from torch import Tensor, nn

from ..domain import Domain
from ..evaluation.factorisation import Term
from ..factors.base import Factor, Shape
from ..factors.recorded import Recorded
from ..models.density import TreeDensity, arguments
from ..models.grouping import Group
from ..randomness import seeded
from .domains import MOST_ATOMS
from .scored_factors import PLACES, Lines, OfScoredParents, ScoredHurdle, ScoredNumber
from .units import Units, on_grid

_NO_BOUND = 1e300
_TAIL = 4.0  # past its knots, a line rose by this much in each range of the column
_FAR = 1e4  # a score that never occurs
_IDENTITY = np.array([[-1.0, 1.0], [-1.0, 1.0]])


class Scale:
    """A number's entry in a file of format 2."""

    def __init__(self, fields: dict[str, Any]) -> None:
        step, self.knots, self.scores = fields["step"], np.array(fields["knots"]), np.array(fields["scores"])
        self.atoms = atoms = np.array(fields["spikes"])
        self.starts = np.searchsorted(self.knots, atoms) - 1  # the knot at which each atom's interval starts
        self.units = Units(fields["centre"], fields["unit"])
        if step and len(atoms):
            # On a grid every frequent value was an atom. Its cell has the same probability either way.
            cells = np.diff(ndtr(np.interp(atoms[:, None] + step * np.arange(-1.5, 2), self.knots, self.scores)))
            heaps = np.flatnonzero(cells[:, 1] > 2 * cells[:, ::2].max(1))
            atoms = atoms[heaps[np.argsort(-cells[heaps, 1])[:MOST_ATOMS]]]
        grid = Domain(step=step or None, origin=round(fields["origin"], fields["decimals"]) if step else None)
        ends = np.array([fields["low"], fields["high"]])
        low, high = on_grid(np.where(np.abs(ends) < _NO_BOUND, ends, np.copysign(np.inf, ends)), grid)
        self.kept = self.starts[np.isin(self.atoms, atoms)]
        self.domain = replace(grid, low=low, high=high, atoms=on_grid(atoms, grid), is_inferred=True)

    def line(self, place: int) -> np.ndarray:
        """(2, knots): the core's values and their scores. An atom stands at the mean of a part of its interval."""
        values, starts = self.units.to_core(self.knots).copy(), self.starts
        atoms, span = self.units.to_core(self.atoms), values[-1] - values[0]
        # An interval must stay wider than the rounding of a change of units.
        values[starts] = np.minimum(values[starts], atoms - 1e-12 * span)
        values[starts + 1] = np.maximum(values[starts + 1], atoms + 1e-12 * span)
        bottom, top = ndtr(self.scores[starts]), ndtr(self.scores[starts + 1])
        low, high = (ndtri(bottom + (top - bottom) * part / PLACES) for part in (place, place + 1))
        means = ((norm.pdf(low) - norm.pdf(high)) / ((top - bottom) / PLACES).clip(min=1e-300)).clip(low, high)
        line, tail = np.insert([values, self.scores], starts + 1, [atoms, means], 1), np.array([[span], [_TAIL]])
        return np.hstack([line[:, :1] - tail, line, line[:, -1:] + tail])


class MigratedDensity(TreeDensity):
    """The density of such a table. It is in float64, in which an atom's interval has a width."""

    def __init__(self, description: dict[str, Any], factor: type[Factor] | None, old: dict[str, Tensor] | None) -> None:
        """With the `old` tensors of format 2, or else only with the right shapes."""
        super().__init__(**arguments(description, factor))
        self.double()
        self.history = [(step, gain) for step, gain in description["history"]]
        self.as_saved = {key: description[key] for key in ("domains", "groups", "scales")}
        if old is not None:
            self.load_state_dict(old)
        scales = {node: Scale(fields) for node, fields in description["scales"]}
        size, loc, spread = len(self.structure), self.loc.numpy().copy(), self.scale.numpy().copy()
        lines, edges = [_IDENTITY] * (PLACES * (size + 1)), [np.empty(0)] * size
        for node, scale in scales.items():
            if len(scale.knots):
                values, scores = scale.line(PLACES // 2)
                centre, low, high = np.interp([0, -1, 1], scores, values)
                width = max((high - low) / 2, (values[-2] - values[1]) / 1000)
                for place in range(PLACES):
                    lines[PLACES * node + place] = (scale.line(place) - [[centre], [loc[node]]]) / [
                        [width],
                        [spread[node]],
                    ]
                edges[node] = (scale.scores[scale.kept[:, None] + np.arange(2)].ravel() - loc[node]) / spread[node]
                loc[node], spread[node] = centre, width
        domains = {node: scale.units.domain(scale.domain) for node, scale in scales.items()}
        schema = self.layout.schema.with_domains(domains)
        every = schema.domains or [None] * size
        kinds = np.array([0 if own is None else 1 + (own.step is None) + 2 * bool(own.atoms) for own in every])
        terms = [
            term.select(torch.tensor(np.flatnonzero(kinds[nodes] == kind)))
            for term, nodes in zip(self.factorisation().terms, self.layout.groups, strict=True)
            for kind in np.unique(kinds[nodes])
        ]
        groups, parents = [term.nodes.numpy() for term in terms], [term.parents.numpy() for term in terms]
        self.layout = replace(self.layout, schema=schema, groups=groups, parents=parents)
        self.groups = nn.ModuleList(self._group(term, lines, edges) for term in terms).double()
        self.set_units(torch.tensor(loc), torch.tensor(spread))

    def _group(self, term: Term, lines: list[np.ndarray], edges: list[np.ndarray]) -> Group:
        nodes, parents, schema = term.nodes.numpy(), term.parents.numpy(), self.layout.schema
        factor = term.factor.view({name: nn.Parameter(own.detach()) for name, own in term.factor.named_parameters()})
        levels, numbers = torch.tensor(schema.array[nodes]), parents[:, : term.slots]
        shape = Shape(len(nodes), term.slots, 0, levels.new_ones(len(nodes), 0), levels)
        most = max(len(edges[node]) for node in nodes)
        intervals = torch.tensor(np.stack([np.append(edges[node], [_FAR] * most)[:most] for node in nodes]))
        if any(lines[PLACES * parent] is not _IDENTITY for parent in numbers.ravel()):
            places = (np.arange(term.slots)[:, None] + np.arange(PLACES)) % PLACES  # a Latin hypercube
            factor = OfScoredParents(shape, factor, Lines(lines, PLACES * numbers[:, :, None] + places))
        inner = factor
        if any(lines[PLACES * node] is not _IDENTITY for node in nodes):
            factor = ScoredNumber(shape, inner, intervals, Lines(lines, PLACES * nodes + PLACES // 2))
        if domains := [domain for node in nodes if schema.domains and (domain := schema.domains[node])]:
            recorded: Any = Recorded(shape, Factor, domains)
            recorded.base, recorded.cost = factor, recorded.cost + 2 * factor.cost
            if most:
                recorded.hurdle = ScoredHurdle(shape, copy.deepcopy(inner), intervals.clone())
            factor = recorded
        return Group(factor, nodes, parents, term.slots, term.is_mixed)

    def description(self) -> dict[str, Any]:
        return super().description() | self.as_saved


def migrated(description: dict[str, Any], tensors: dict[str, Tensor], factor: type[Factor] | None) -> TreeDensity:
    """The density in a file of format 2, whose `table` is brought up to date in place, or one saved since from it."""
    is_old = "scales" not in description
    for node, column in enumerate(description["table"]["columns"] if is_old else ()):
        scales = description.setdefault("scales", [])
        if "scale" in column:
            scales.append([node, column["scale"]])
            scale = Scale(column.pop("scale"))
            column |= {"domain": asdict(scale.domain), "units": asdict(scale.units), "extremes": None}
    with seeded(0), torch.device("cpu"):
        model = MigratedDensity(description, factor, tensors if is_old else None)
    if not is_old:
        model.load_state_dict(tensors)
    return model
