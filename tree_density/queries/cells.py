"""Evaluating a forest's factors at chosen cells, each with its own points."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..evaluation.factorisation import Factorisation, Term
from ..factors.base import Factor, Given
from ..factors.recorded import continuous_part
from ..inference.grids import Grids, interpolate
from ..inference.states import IMPOSSIBLE, exp_or_zero
from ..tensors import index, per_chunk, recomputed

BLUR = 0.6
"""The narrowest standard deviation that a grid resolves, in its own steps."""
_FINE = 8
"""With so many points of a lattice in every cell, a density stands for their probabilities."""


class CellFactors:
    """A factor takes each cell as a node of its own, and that cell's points as its rows."""

    def __init__(self, model: Factorisation, contexts: Tensor | None, dtype: torch.dtype) -> None:
        self.model, self.contexts, self.dtype = model, contexts, dtype
        self.group, self.place = (index(array, model.loc.device) for array in model.layout.homes)
        self.levels = index(model.layout.schema.array, model.loc.device)
        self.domains = model.domains

    def apply(
        self,
        method: Callable[[Factor, Tensor, Given], Tensor],
        nodes: Tensor,
        contexts: Tensor,
        value: Tensor,
        parent: Tensor,
    ) -> Tensor:
        """`method` at (cells, points) values, given the parents' (cells, points or 1) values and contexts' numbers."""

        def evaluate(term: Term, cells: Tensor) -> Tensor:
            selected = term.select(self.place[nodes[cells]], self.dtype)
            slots = parent[cells, None].to(self.dtype) * (selected.parents < len(self.model))[:, :, None]
            context = None if self.contexts is None else self.contexts.T[contexts[cells], :, None].to(self.dtype)
            return method(selected.factor, value[cells].to(self.dtype), selected.assemble(slots, context))

        results, order = [value.new_empty(0, value.shape[1], dtype=self.dtype)], [nodes[:0]]
        for number, term in enumerate(self.model.terms):
            (chosen,) = (self.group[nodes] == number).nonzero(as_tuple=True)
            parameters = sum(tensor[0].numel() for tensor in term.factor.tensors().values())
            step = per_chunk(parameters + value.shape[1] * term.factor.cost, nodes.device, 1 << 21)
            for cells in chosen.split(step) if len(chosen) else ():
                results.append(recomputed(evaluate, term, cells, if_=len(chosen) > 16 * step))
                order.append(cells)
        return torch.cat(results)[torch.cat(order).argsort()].double()

    def log_prob(self, nodes: Tensor, contexts: Tensor, value: Tensor, parent: Tensor, varying: Tensor) -> Tensor:
        """(cells, points), where the points are those of the variables `varying`. A discrete one needs few."""
        size = max(value.shape[1], parent.shape[1])
        result = value.new_empty(len(nodes), size, dtype=torch.float64)
        levels = self.levels[varying]
        for (cells,) in (levels > 0).nonzero(as_tuple=True), (levels == 0).nonzero(as_tuple=True):
            if len(cells):
                width = int(levels[cells].max()) or size
                points = value[cells, :width].expand(-1, width), parent[cells, :width]
                scores = self.apply(lambda factor, *at: factor.log_prob(*at), nodes[cells], contexts[cells], *points)
                result[cells] = pad(scores.clamp(min=IMPOSSIBLE), (0, size - width))
        return result

    def log_masses(self, nodes: Tensor, contexts: Tensor, grids: Grids, size: int, parent: Tensor) -> Tensor:
        """(cells, states): each cell's conditional on `Snapped.states`, given its parent's (cells,) value."""
        if size == grids.points.shape[1]:
            masses = self.log_prob(nodes, contexts, grids.points, parent[:, None], nodes) + grids.log_weights
            return self._blurred(nodes, contexts, grids, parent, masses, None)
        assert self.domains is not None
        points, log_weights = grids.points[:, :size], grids.log_weights[:, :size]
        is_fine = ((log_weights > (_FINE * self.domains.step[nodes]).log()) | (log_weights <= IMPOSSIBLE)).all(1)
        kind, scores = self.domains.restricts[nodes, 0] * (1 + is_fine), torch.zeros_like(grids.points)

        def parts(factor: Any, value: Tensor, given: Given) -> Tensor:
            found = factor.log_parts(value[:, :size], given, is_fine=number == 2)
            return pad(found, (0, value.shape[1] - found.shape[1])).clamp(min=IMPOSSIBLE)

        for number in kind.unique().tolist():
            (cells,) = (kind == number).nonzero(as_tuple=True)
            at, above = (nodes[cells], contexts[cells]), parent[cells, None]
            if number:
                scores[cells] = self.apply(parts, *at, grids.points[cells], above)
            else:
                scores[cells, :size] = self.log_prob(*at, points[cells], above, nodes[cells])
        own = scores[:, size:].masked_fill(grids.log_weights[:, size:] <= IMPOSSIBLE, IMPOSSIBLE)
        total = 1 - exp_or_zero(own).sum(1, keepdim=True)
        masses = scores[:, :size] + log_weights
        return torch.cat([self._blurred(nodes, contexts, Grids(points, log_weights), parent, masses, total), own], 1)

    def _blurred(
        self, nodes: Tensor, contexts: Tensor, grids: Grids, parent: Tensor, masses: Tensor, total: Tensor | None
    ) -> Tensor:
        """A conditional that is too narrow for its grid is widened to it, and keeps its mass: `total`, or else 1."""
        weights, whole = exp_or_zero(masses.detach()), 1 if total is None else total[:, 0].detach()
        is_doubtful = ((weights.sum(1) - whole).abs() > 0.01) | (weights.amax(1) > 0.69 * whole + 0.01)
        is_doubtful &= self.levels[nodes] == 0
        least = 0 if self.domains is None else 1.5 * self.domains.step[nodes]
        if total is not None:  # a cell that holds one point of a lattice is exact
            heaviest = grids.log_weights.gather(1, masses.argmax(1, keepdim=True))
            is_doubtful &= (heaviest.exp() > least)[:, 0] | ((weights.sum(1) - whole).abs() > 0.01)
        (cells,) = is_doubtful.nonzero(as_tuple=True)
        if not len(cells):
            return masses
        noise, at = masses.new_tensor([-1, 0, 1]).expand(len(cells), 3), parent[cells, None].expand(-1, 3)
        try:
            quantiles = self.apply(_quantiles, nodes[cells], contexts[cells], noise, at)
        except NotImplementedError:  # a user's factor need not have quantiles
            return masses
        steps = torch.arange(masses.shape[1], dtype=masses.dtype, device=masses.device).expand(len(cells), -1)
        log_widths, places = grids.log_weights[cells], interpolate(quantiles, grids.points[cells], steps)
        is_empty = log_widths <= IMPOSSIBLE
        first, last = steps.masked_fill(is_empty, masses.shape[1]).amin(1, True), (steps * ~is_empty).amax(1, True)
        low, centre, high = places.clamp(first, last).split(1, 1)
        offsets = steps - centre
        # Where the grid widens fast, a blur in steps would carry mass ever further out.
        growth = log_widths.diff().abs().gather(1, centre.long().clamp(max=masses.shape[1] - 2))
        blurred = -0.5 * (offsets / (BLUR / (1 + 4 * growth.clamp(max=0.4)))).square()
        blurred = blurred.masked_fill(is_empty, IMPOSSIBLE).log_softmax(1)
        if total is not None:
            blurred = blurred + total[cells].clamp(min=1e-30).log()
        is_coarse = log_widths.exp() > quantiles.diff().sum(1, keepdim=True) / 4
        is_replaced = (high - low < 2 * BLUR) & (offsets.abs() < 4 * BLUR) & is_coarse
        return masses.index_copy(0, cells, torch.where(is_replaced, blurred, masses[cells]))


def _quantiles(factor: Factor, noise: Tensor, given: Given) -> Tensor:
    return continuous_part(factor).from_noise(noise, given)
