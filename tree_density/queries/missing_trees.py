"""The trees of missing cells that the observed ones cut from rows, and their potentials on grids."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..evaluation.factorisation import Factorisation
from ..factors.recorded import continuous_part
from ..inference.grids import Grids
from ..inference.levels import Levels, depths_and_roots
from ..inference.snapping import Snapped
from ..inference.states import IMPOSSIBLE, StateForest, exp_or_zero
from ..tensors import index
from .base import Evidence
from .cells import BLUR, CellFactors

_LINK_CELLS = 1 << 24


class Links:
    """A forest's parents and children, as tensors."""

    def __init__(self, model: Factorisation) -> None:
        self.parent, depth = (index(array, model.loc.device) for array in model.layout.forest)
        self.levels = index(model.layout.schema.array, model.loc.device)
        (children,) = depth.nonzero(as_tuple=True)
        self.children = children[self.parent[children].argsort(stable=True)]
        self.child_counts = self.parent[children].bincount(minlength=len(model))
        self.first_child = self.child_counts.cumsum(0) - self.child_counts


@dataclass
class MissingTrees:
    """Some whole trees of missing cells, as increasing positions in the flattened evidence."""

    links: Links
    evidence: Evidence
    cells: Tensor

    def __post_init__(self) -> None:
        rows = self.evidence.rows
        self.nodes, self.rows = self.cells // rows, self.cells % rows
        self.contexts = self.rows // self.evidence.run
        self.above = self.links.parent[self.nodes] * rows + self.rows
        place = torch.searchsorted(self.cells, self.above).clamp_(max=len(self.cells) - 1)
        itself = torch.arange(len(self.cells), device=self.cells.device)
        self.parent = torch.where(self.cells[place] == self.above, place, itself)
        self.depth, self.root = depths_and_roots(self.parent)

    @cached_property
    def children(self) -> tuple[Tensor, Tensor]:
        """Each observed child: which missing cell is its parent, and its node."""
        counts = self.links.child_counts[self.nodes]
        parent_cell = torch.repeat_interleave(counts)
        rank = torch.arange(len(parent_cell), device=parent_cell.device) - (counts.cumsum(0) - counts)[parent_cell]
        child = self.links.children[self.links.first_child[self.nodes[parent_cell]] + rank]
        is_present = ~self.evidence.values[child, self.rows[parent_cell]].isnan()
        return parent_cell[is_present], child[is_present]

    def forest(self, factors: CellFactors, grids: Grids, cells: int | None, is_shared: bool) -> StateForest:
        """On `Snapped.states` that start with so many `cells`, or with None, the densities at any points."""

        def conditionals(at: Tensor, above: Tensor) -> Tensor:
            nodes, contexts, own = self.nodes[at], self.contexts[at], grids.select(at)
            if cells is None:
                return factors.log_prob(nodes, contexts, own.points, above[:, None], nodes) + own.log_weights
            return factors.log_masses(nodes, contexts, own, cells, above)

        values, size = self.evidence.values, grids.points.shape[1]
        unary = torch.zeros_like(grids.points)
        (roots,) = (self.depth == 0).nonzero(as_tuple=True)
        above = values.flatten()[self.above[roots]].nan_to_num()
        unary[roots] = conditionals(roots, above)
        self.leak = (exp_or_zero(unary.detach()).sum(1) - 1).abs() * (self.depth == 0)
        if self.evidence.bounds is not None:
            unary = unary + ~self.evidence.allows(self.nodes, self.rows, grids.points) * IMPOSSIBLE
        parent_cell, child = self.children
        points = values[child, self.rows[parent_cell], None], grids.points[parent_cell]
        unary = unary.index_add(
            0, parent_cell, factors.log_prob(child, self.contexts[parent_cell], *points, self.nodes[parent_cell])
        )

        (linked,) = self.depth.nonzero(as_tuple=True)
        kinds = self.nodes[linked] * self.evidence.rows + self.contexts[linked] if is_shared else linked
        _, link_key, counts = kinds.unique_consecutive(return_inverse=True, return_counts=True)
        first = linked[counts.cumsum(0) - counts]
        link, state = (grids.log_weights[self.parent[first]] > -1e4).nonzero(as_tuple=True)
        links = unary.new_zeros(len(first), size, size)
        cell = first[link]
        above = grids.points[self.parent[cell], state]
        links[link, state] = conditionals(cell, above)
        key = torch.zeros_like(self.cells).index_copy(0, linked, link_key)
        return StateForest(Levels(self.parent, self.depth), unary[:, :, None], links, key, by_products=is_shared)

    @torch.no_grad()
    def hidden_peaks(self, factors: CellFactors, snapped: Snapped, is_sharp: Tensor) -> Tensor:
        """1 where a child's likelihood peaks between two points. Its density need not show that, but its noise does."""
        found, size = torch.zeros_like(snapped.states.points), snapped.size
        parent_cell, child = (tensor[is_sharp[self.children[1]]] for tensor in self.children)
        if len(parent_cell):
            value = self.evidence.values[child, self.rows[parent_cell], None].expand(-1, size)
            with contextlib.suppress(NotImplementedError):  # a user's factor need not have a distribution function
                at = child, self.contexts[parent_cell], value, snapped.states.points[parent_cell, :size]
                noise = factors.apply(lambda factor, *at: continuous_part(factor).to_noise(*at), *at)
                jumps = (noise[:, 1:] * noise[:, :-1] <= 0) & (noise.diff().abs() > 4)
                is_after = snapped.is_spread[parent_cell, 1:size]
                found[:, 1:size].index_add_(0, parent_cell, (jumps & is_after).double())
                found[:, : size - 1].index_add_(0, parent_cell, (jumps & ~is_after).double())
        return found * snapped.is_spread

    def batches(self, chosen: Tensor, size: int) -> Iterator[Tensor]:
        """The cells in the mask `chosen`, in whole trees, and few enough for each to have a link of its own."""
        load = torch.zeros_like(self.root).index_add_(0, self.root, torch.where(self.depth > 0, size, 8) * chosen)
        batch = (load.cumsum(0) * size // _LINK_CELLS)[self.root]
        return ((chosen & (batch == number)).nonzero()[:, 0] for number in batch[chosen].unique())


def blur_error(trees: MissingTrees, forest: StateForest, masses: Tensor, is_spread: Tensor) -> Tensor:
    """At each root: half the variance that its tree's blurred links add, relative to the posterior's."""
    if not len(forest.links):
        return torch.zeros_like(masses[:, 0])
    peaks, heaviest = forest.links.detach().max(2)
    is_blurred = (peaks > math.log(0.45))[forest.key] & is_spread.gather(1, heaviest[forest.key])
    share = (masses[trees.parent] * is_blurred).sum(1) * (trees.depth > 0)
    variance = share * (masses * is_spread).amax(1).square() * (math.pi * BLUR**2)
    return torch.zeros_like(share).index_add_(0, trees.root, variance)
