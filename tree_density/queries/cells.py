"""Evaluating a forest's factors at chosen cells, each with its own points."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..evaluation.factorisation import Factorisation, Term
from ..factors.base import Factor, Given
from ..inference.grids import Grids, interpolate
from ..inference.states import IMPOSSIBLE, exp_or_zero
from ..tensors import index, per_chunk, recomputed

BLUR = 0.6
"""The narrowest standard deviation that a grid resolves, in its own steps."""


class CellFactors:
    """A factor takes each cell as a node of its own, and that cell's points as its rows."""

    def __init__(self, model: Factorisation, contexts: Tensor | None, dtype: torch.dtype) -> None:
        self.model, self.contexts, self.dtype = model, contexts, dtype
        self.group, self.place = (index(array, model.loc.device) for array in model.layout.homes)
        self.levels = index(model.layout.schema.array, model.loc.device)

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

    def log_masses(self, nodes: Tensor, contexts: Tensor, grids: Grids, parent: Tensor, blur: bool) -> Tensor:
        """(cells, points): each cell's conditional on its grid, given its parent's (cells,) value.

        With `blur`, a conditional that is too narrow for the grid is widened to it, and keeps its mass.
        """
        masses = self.log_prob(nodes, contexts, grids.points, parent[:, None], nodes) + grids.log_weights
        if not blur:
            return masses
        weights = exp_or_zero(masses.detach())
        is_doubtful = ((weights.sum(1) - 1).abs() > 0.01) | (weights.amax(1) > 0.7)
        (cells,) = (is_doubtful & (self.levels[nodes] == 0)).nonzero(as_tuple=True)
        if not len(cells):
            return masses
        noise, at = masses.new_tensor([-1, 0, 1]).expand(len(cells), 3), parent[cells, None].expand(-1, 3)
        try:
            quantiles = self.apply(lambda factor, *at: factor.from_noise(*at), nodes[cells], contexts[cells], noise, at)
        except NotImplementedError:  # a user's factor need not have quantiles
            return masses
        steps = torch.arange(masses.shape[1], dtype=masses.dtype, device=masses.device).expand(len(cells), -1)
        low, centre, high = interpolate(quantiles, grids.points[cells], steps).split(1, 1)
        log_widths, offsets = grids.log_weights[cells], steps - centre
        # Where the grid widens fast, a blur in steps would carry mass ever further out.
        growth = log_widths.diff().abs().gather(1, centre.long().clamp(max=masses.shape[1] - 2))
        blurred = (-0.5 * (offsets / (BLUR / (1 + 4 * growth.clamp(max=0.4)))).square()).log_softmax(1)
        is_coarse = log_widths.exp() > quantiles.diff().sum(1, keepdim=True) / 4
        is_replaced = (high - low < 2 * BLUR) & (offsets.abs() < 4 * BLUR) & is_coarse
        return masses.index_copy(0, cells, torch.where(is_replaced, blurred, masses[cells]))
