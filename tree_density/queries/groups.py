"""The independent groups of the rows' missing cells, and the factors of their Markov blankets at many draws.

Two cells are in one group if a chain of factors joins them. Groups are independent given the rest of their row.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, dijkstra
from torch import Tensor
from torch.nn.functional import pad

from ..evaluation.factorisation import Factorisation, Term
from ..factors.base import Factor, Given, ScoredGiven, Shape
from ..factors.marginal_transform import Curve, identity
from ..factors.neural import NetworkFactor
from ..factors.recorded import Recorded
from ..factors.table import Table
from ..inference.states import IMPOSSIBLE
from ..tensors import index, per_chunk, recomputed, spans
from .base import Evidence, has_evidence_below

_TILE = 1024
"""The fewest draws that share a copy of a node's parameters, where it has so many."""
_FREE, _RANGED, _LISTED = range(3)


class Network:
    """A model as tensors. Its variables are followed by a zero for empty slots, and then by the context's features.

    A mixture's hidden component is the last feature: a root, and a parent of every variable.
    """

    def __init__(self, model: Factorisation) -> None:
        layout, device, size = model.layout, model.loc.device, len(model)
        self.model, self.terms, self.is_hidden = model, list(model.terms), model.log_weights is not None
        self.features = torch.arange(layout.context_size + (layout.components > 1), device=device) + size + 1
        self.edges = np.array(layout.structure.edges, dtype=np.int64).reshape(-1, 2).T
        self.term, self.place, self.levels, self.depth = (
            pad(index(array, device), (0, 1 + len(self.features)))
            for array in (*layout.homes, layout.schema.array, layout.structure.depths)
        )
        self.is_number = self.levels == 0
        self.is_number[layout.schema.recorded] = True
        self.outcomes, self.is_smooth = self.levels.masked_fill(self.is_number, 1), self.is_number.clone()
        self.is_ruled = torch.zeros_like(self.is_number)
        for term in self.terms:
            if isinstance(factor := term.factor, Recorded):
                self.outcomes[term.nodes] += factor.domains.atoms.isfinite().sum(1)
                self.is_smooth[term.nodes] = not factor.has_grid and factor.hurdle is None
        if model.rules is not None:
            self.is_ruled[model.rules.nodes], self.is_smooth[model.rules.nodes] = True, False
        if model.log_weights is not None:
            with torch.device("cpu"):
                root = Table(Shape(1, 0, 0, torch.ones(1, 0, dtype=torch.long), torch.tensor([layout.components])))
            root = root.to(device).view({"logits": model.log_weights.clamp(min=IMPOSSIBLE)[None, None]})
            self.terms.append(Term(root, self.features[-1:], self.features[None, :0], 0))
            self.term[-1], self.levels[-1], self.depth[-1] = len(model.terms), layout.components, -1
            self.is_number[-1], self.outcomes[-1] = False, layout.components
            self.edges = np.hstack([self.edges, [np.full(size, len(self.levels) - 1), np.arange(size)]])
        self.parameters = [sum(each[0].numel() for each in term.factor.tensors().values()) for term in self.terms]

    @cached_property
    def curves(self) -> Curve | None:
        """The marginal transform through which networks read each variable, if they all agree on it."""
        found = [
            (term.parents[:, : term.slots], module.parent_warp.curve)
            for term in self.terms
            for module in term.factor.modules()
            if term.slots and isinstance(module, NetworkFactor)
        ]
        shared, size = identity(self.levels.to(self.model.loc.dtype)), len(self.model)
        for parents, curve in found:
            shared.johnson[parents], shared.spline[parents] = curve
        agree = (
            (a[parents] == b)[parents < size].all() for parents, own in found for a, b in zip(shared, own, strict=True)
        )
        return shared if found and all(agree) else None

    @cached_property
    def binders(self) -> Tensor:
        """(variables, members of rules): the cells that can narrow each, beyond the bounds that its factor keeps."""
        rules, schema = self.model.rules, self.model.layout.schema
        assert rules is not None
        arrows = np.array(schema.arrows, dtype=np.int64).reshape(-1, 2).T
        upwards = coo_array((np.ones(arrows.shape[1]), arrows[::-1].astype(np.int32)), (len(schema),) * 2)
        reaches = np.isfinite(dijkstra(upwards, indices=rules.nodes.tolist())).T
        return index(reaches, rules.nodes.device) > 0

    def normal_scores(self, nodes: Tensor, values: Tensor) -> Tensor | None:
        return None if self.curves is None else Curve(*(each[nodes] for each in self.curves)).scores(values)[0]


class Cells(NamedTuple):
    nodes: Tensor
    rows: Tensor
    groups: Tensor

    def select(self, chosen: Tensor | slice) -> "Cells":
        return Cells(*(each[chosen] for each in self))


class Values(NamedTuple):
    """(cells, draws) values, and perhaps their normal scores, which then need not be found for each child."""

    values: Tensor
    scores: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Groups:
    """Some groups of one block of rows. The cells of one node are adjacent."""

    network: Network
    evidence: Evidence
    known: Values
    """(variables and features, rows), with NaN where a cell is missing."""
    rows: Tensor
    """Of each group."""
    cells: Cells
    """The missing ones, in an order in which they can be drawn."""
    is_steered: Tensor
    """For each of `cells`, whether any evidence lies below it."""
    children: Cells
    """The observed cells that have a parent among `cells`."""
    ids: Tensor
    cell_ids: Tensor
    """Each group's place, and each cell's, in the groups from which these were first selected."""
    kinds: Tensor
    """How each variable is drawn: `_FREE`, `_RANGED` or `_LISTED`."""

    @classmethod
    def of(cls, network: Network, evidence: Evidence, asked: Tensor | None = None) -> "Groups":
        """The cells that are restricted, or `asked` for, and all missing ancestors of those or of observed ones."""
        values, context, model = evidence.values, evidence.context, network.model
        known = pad(values, (0, 0, 0, 1)) if context is None else torch.cat([pad(values, (0, 0, 0, 1)), context])
        if network.is_hidden:  # a whole row needs no draws of its component
            known = torch.cat([known, torch.where(values.isnan().any(0, keepdim=True), torch.nan, 0).to(known)])
        missing, others = known.isnan(), (0, 0, 0, len(known) - len(values))
        is_informed = pad(has_evidence_below(model, evidence.is_given), others, value=True)
        is_needed = is_informed if asked is None else is_informed | pad(has_evidence_below(model, asked), others)

        parents, children = network.edges
        is_open, counts, informs = (mask.T.cpu().numpy() for mask in (missing & is_needed, is_needed, is_informed))
        row, edge = (is_open[:, parents] & counts[:, children]).nonzero()
        above, below = row * len(known) + parents[edge], row * len(known) + children[edge]
        graph = coo_array((np.ones(len(edge), bool), np.array([above, below], dtype=np.int32)), (is_open.size,) * 2)
        label = connected_components(graph, directed=False)[1]
        steers, is_below, is_group = np.zeros((3, is_open.size), bool)
        steers[above[informs.ravel()[below]]] = is_below[below] = is_group[label[is_open.ravel()]] = True
        group, is_steered, is_child = (
            index(array.reshape(is_open.shape).T, values.device)
            for array in ((is_group.cumsum() - 1)[label], steers, is_below)
        )

        def listed(mask: Tensor, key: Tensor) -> Cells:
            order = key.argsort(stable=True)
            places, rows = mask[order].nonzero(as_tuple=True)
            return Cells(order[places], rows, group[order[places], rows])

        kinds = network.is_ruled * _RANGED
        if evidence.bounds is not None and evidence.sets is not None:
            kinds[: len(values)][evidence.is_restricted.any(1)] = _RANGED
            kinds[: len(values)][~evidence.sets[:, 0].isnan()] = _LISTED
        kinds *= network.is_number
        cells = listed(missing & is_needed, (3 * network.depth + kinds) * len(network.terms) + network.term)
        rows = cells.rows.new_empty(int(is_group.sum())).scatter_(0, cells.groups, cells.rows)
        scores = network.normal_scores(torch.arange(len(known), device=rows.device), known.detach().nan_to_num())
        observed, ids = listed((is_child > 0) & ~missing, network.term), (_steps(rows), _steps(cells.rows))
        return cls(
            network, evidence, Values(known, scores), rows, cells, is_steered[cells[:2]] > 0, observed, *ids, kinds
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def has_ends(self) -> Tensor:
        """Which cells are numbers that an event or a rule may keep to a range."""
        return self.kinds[self.cells.nodes] == _RANGED

    @property
    def is_listed(self) -> Tensor:
        """Which are numbers that an event keeps to a set."""
        return self.kinds[self.cells.nodes] == _LISTED

    @cached_property
    def is_spread(self) -> Tensor:
        """Which are numbers that are drawn from noise."""
        return self.network.is_number[self.cells.nodes] & ~self.is_listed

    @cached_property
    def outcomes(self) -> Tensor:
        """Among how many each cell chooses: its levels, the members of its set, or its atoms and all the rest."""
        sets = self.evidence.sets
        return self.network.outcomes[self.cells.nodes].masked_fill(self.is_listed, 1 if sets is None else sets.shape[1])

    @property
    def bounds(self) -> Tensor:
        """(2, variables, rows): those of the event."""
        values, bounds = self.evidence.values, self.evidence.bounds
        return (
            values.new_tensor([-math.inf, math.inf])[:, None, None].expand(2, *values.shape)
            if bounds is None
            else bounds
        )

    @property
    def ends(self) -> Tensor:
        """(2, cells, 1): `bounds` at each cell."""
        return self.bounds[:, self.cells.nodes.clamp(max=len(self.evidence.values) - 1), self.cells.rows, None]

    def is_bound(self, cells: Cells) -> Tensor:
        """Which cells `tightened` can tell anything. Identities solve for their cells even with no evidence below."""
        network, rules = self.network, self.network.model.rules
        if rules is None or network.model.layout.schema.determined:
            return network.is_ruled[cells.nodes]
        return (network.binders[cells.nodes] & self.evidence.is_given[rules.nodes].T[cells.rows]).any(1)

    def tightened(self, cells: Cells, drawn: Values) -> tuple[Tensor, Tensor, Tensor]:
        """The ends that rules leave some cells, and the log-measure of each that has one value left, or else NaN."""
        rules, size, own = self.network.model.rules, len(self.evidence.values), (cells.nodes, _steps(cells.nodes))
        domains = self.network.model.domains
        assert rules is not None and domains is not None
        values = self.read(
            torch.arange(size, device=own[1].device)[:, None], cells.rows[None], Values(drawn.values)
        ).values
        before = values.where(~values.isnan(), self.bounds[:, :, cells.rows, None])
        low, high, log_measure = (each.view_as(values)[own] for each in rules.tightened(*before.flatten(2)))
        step, was_open = domains.step[cells.nodes].to(low), before[0][own] != before[1][own]
        log_measure = log_measure.where(was_open, step.log())
        return low, high, log_measure.where((low == high) & (was_open | (step > 0)), torch.nan)

    def select(self, chosen: Tensor, is_new: bool = False) -> "Groups":
        """The groups in a mask. With `is_new`, their ids start afresh."""
        if not is_new and chosen.all():
            return self
        number = chosen.cumsum(0) - 1
        kept, are_children = (chosen[cells.groups].nonzero()[:, 0] for cells in (self.cells, self.children))
        cells, children = self.cells.select(kept), self.children.select(are_children)
        return replace(
            self,
            rows=(rows := self.rows[chosen]),
            cells=cells._replace(groups=number[cells.groups]),
            is_steered=self.is_steered[kept],
            children=children._replace(groups=number[children.groups]),
            ids=_steps(rows) if is_new else self.ids[chosen],
            cell_ids=_steps(kept) if is_new else self.cell_ids[kept],
        )

    def batches(self, chosen: Tensor, count: int) -> Iterator["Groups"]:
        """The groups in a mask, few enough at a time for `count` draws of each."""
        batch = (self.costs * chosen).cumsum(0) // per_chunk(count, chosen.device, 1 << 22)
        return (self.select(chosen & (batch == number)) for number in batch[chosen].unique())

    @cached_property
    def costs(self) -> Tensor:
        """About how many tensors' worth of floats each group holds for a draw."""
        children = self.children.groups.bincount(minlength=len(self))
        return self.total(2 + self.network.levels[self.cells.nodes] // 4) + children

    def total(self, terms: Tensor, groups: Tensor | None = None) -> Tensor:
        """The sum over each group's cells, or over other terms whose `groups` are given."""
        groups = self.cells.groups if groups is None else groups
        return terms.new_zeros(len(self), *terms.shape[1:]).index_add_(0, groups, terms)

    def largest(self, terms: Tensor) -> Tensor:
        return terms.new_zeros(len(self)).scatter_reduce_(0, self.cells.groups, terms, "amax")

    @cached_property
    def _places(self) -> Tensor:
        return torch.full_like(self.known.values, -1, dtype=torch.long).index_put_(
            self.cells[:2], _steps(self.cell_ids)
        )

    def read(self, nodes: Tensor, rows: Tensor, drawn: Values) -> Values:
        """The (..., draws) values of any cells, whether they were observed or `drawn`."""
        places = self._places[nodes, rows].flatten()
        (open_,) = (places >= 0).nonzero(as_tuple=True)

        def gathered(known: Tensor, draws: Tensor) -> Tensor:
            spread = known[nodes, rows][..., None].repeat(*[1] * nodes.ndim, draws.shape[1])
            spread.view(-1, draws.shape[1]).index_copy_(0, open_, draws.index_select(0, places[open_]))
            return spread

        has_scores = drawn.scores is not None and self.known.scores is not None
        scores = gathered(self.known.scores, drawn.scores) if has_scores else None  # type: ignore[arg-type]
        return Values(gathered(self.known.values, drawn.values), scores)

    def runs(self, cells: Cells, key: Tensor | None = None) -> list[slice]:
        """Of the cells that share a factor, and a `key`."""
        term = self.network.term[cells.nodes]
        counts = (term if key is None else key * len(self.network.terms) + term).unique_consecutive(return_counts=True)[
            1
        ]
        ends = counts.cumsum(0).tolist()
        return [*map(slice, [0, *ends], ends)]

    def apply(
        self, method: Callable[..., tuple[Tensor, ...]], cells: Cells, drawn: Values, *arguments: Tensor
    ) -> list[Tensor]:
        """`method(factor, given, *arguments)` at some cells of one factor. Its tensors are (cells, ..., draws).

        The cells of a node are laid side by side in tiles, and the factor takes each tile as a node.
        """
        network, device, count = self.network, cells.nodes.device, drawn.values.shape[1]
        number = int(network.term[cells.nodes[0]])
        term, parameters = network.terms[number], network.parameters[number]
        most = per_chunk(term.factor.cost + 2 * term.parents.shape[1], device, 1 << 20, least=_TILE)
        if count > most:
            pieces = (
                self.apply(
                    method,
                    cells,
                    Values(*(None if each is None else each[:, span] for each in drawn)),  # type: ignore[arg-type]
                    *(each.expand(*each.shape[:-1], count)[..., span] for each in arguments),
                )
                for span in spans(count, most)
            )
            return [torch.cat(piece, -1) for piece in zip(*pieces, strict=True)]

        sizes = cells.nodes.unique_consecutive(return_counts=True)[1]
        width = max(1, min(max(_TILE, parameters // 8) // count, most // count, len(cells.nodes) // len(sizes)))
        tiles, ends = -(-sizes // width), sizes.cumsum(0)
        run = torch.repeat_interleave(tiles)
        first = (ends - sizes)[run] + width * (_steps(run) - (tiles.cumsum(0) - tiles)[run])
        places = first[:, None] + torch.arange(width, device=device)
        is_real, places = places < ends[run, None], places.minimum(ends[run, None] - 1)

        def evaluate(chosen: Tensor, is_real: Tensor, drawn: Values) -> list[Tensor]:
            own, rows = term.select(network.place[cells.nodes[chosen[:, 0]]]), cells.rows[chosen][:, None]
            numbers = self.read(own.parents[:, : own.slots, None], rows, drawn)
            codes = self.read(own.parents[:, own.slots :, None], rows, drawn._replace(scores=None)).values
            given = Given(numbers.values.flatten(2), codes.flatten(2))
            if len(network.features) and number < len(network.model.terms):
                context = self.read(network.features[None, :, None], rows, drawn._replace(scores=None)).values
                given = own.assemble(torch.cat(given, 1), context.flatten(2))
            if numbers.scores is not None:
                given = ScoredGiven(*given)
                given.scores = numbers.scores.flatten(2)
            tiled = (each.expand(*each.shape[:-1], count)[chosen].movedim(1, -2).flatten(-2) for each in arguments)
            return [
                each.unflatten(-1, (width, count)).movedim(-2, 1)[is_real] for each in method(own.factor, given, *tiled)
            ]

        step = max(1, most // (width * count + parameters // 64))
        chunks = zip(places.split(step), is_real.split(step), strict=True)
        results = [recomputed(evaluate, *chunk, drawn, if_=len(places) > 4 * step) for chunk in chunks]
        return results[0] if len(results) == 1 else [torch.cat(each) for each in zip(*results, strict=True)]

    def log_probs(self, cells: Cells, drawn: Values) -> Tensor:
        """(groups, draws): the sum of the factors of some cells, observed or drawn."""
        total = drawn.values.new_zeros(len(self), drawn.values.shape[1], dtype=torch.float64)
        cells = cells.select(self.network.term[cells.nodes].argsort(stable=True))
        for run in map(cells.select, self.runs(cells)):
            (scores,) = self.apply(log_prob, run, drawn, self.read(*run[:2], drawn._replace(scores=None)).values)
            total.index_add_(0, run.groups, scores.double())
        return total


def log_prob(factor: Factor, given: Given, value: Tensor) -> tuple[Tensor]:
    return (factor.log_prob(value, given).nan_to_num(IMPOSSIBLE).clamp(min=IMPOSSIBLE),)


def ranks(groups: Tensor, sizes: Tensor) -> Tensor:
    """For each item, the sum of the `sizes` of the earlier items of its group."""
    ordered, order = groups.sort(stable=True)
    sizes = (sizes.long() if sizes.dtype == torch.bool else sizes)[order]
    before = sizes.cumsum(0) - sizes
    return torch.empty_like(before).scatter_(0, order, before - before[torch.searchsorted(ordered, ordered)])


def _steps(like: Tensor) -> Tensor:
    return torch.arange(len(like), device=like.device)
