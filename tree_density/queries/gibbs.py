r"""Metropolis within Gibbs on the missing cells of completed rows, for any network. Each move keeps

.. math:: p(x_i \mid \text{rest}) \propto f_i(x_i \mid x_{pa(i)}) \prod_{c \in ch(i)} f_c(x_c \mid x_{pa(c)}).
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..domain import Domains
from ..evaluation.factorisation import Factorisation, Term
from ..inference.states import IMPOSSIBLE, draw_states
from ..randomness import normal, uniform
from ..tensors import index, spans

_WALKS = 2
_SHORTEST_STEP = 3e-3


class _Colour(NamedTuple):
    """Variables that share no factor, so that they can all move at once."""

    nodes: Tensor
    levels: Tensor
    terms: list[Term]
    below: list[Term]
    """The factors of their children."""
    owner: Tensor
    """For each variable that is one of `nodes` or a child of one, that one's place."""
    domains: Domains | None


class Gibbs:
    """Each visit proposes from the cell's own factor, and then makes some random-walk proposals."""

    def __init__(self, model: Factorisation, open_: np.ndarray) -> None:
        self.model, self.colours = model, []
        layout, device, domains = model.layout, model.loc.device, model.domains
        parents, children = np.array(layout.structure.edges, dtype=np.int64).reshape(-1, 2).T
        for colour in np.unique(layout.colours[open_]):
            nodes = open_[layout.colours[open_] == colour]
            owner = np.zeros(len(model), dtype=np.int64)
            owner[nodes] = np.arange(len(nodes))
            is_below = np.isin(parents, nodes)
            owner[children[is_below]] = owner[parents[is_below]]
            terms = model.terms_of(nodes), model.terms_of(children[is_below])
            levels = index(layout.schema.array[nodes, None], device)
            own = None if domains is None else domains.select(index(nodes, device))
            self.colours.append(_Colour(index(nodes, device), levels, *terms, index(owner, device), own))

    @torch.no_grad()
    def labelled(self, values: Tensor, context: Tensor | None) -> Tensor | None:
        """The context for `sweep`. In a mixture it ends with a component drawn for each row, which is dear."""
        if self.model.log_weights is None:
            return context
        joint = self.model.log_joint(pad(values, (0, 0, 0, 1)), context).nan_to_num(IMPOSSIBLE, neginf=IMPOSSIBLE)
        return self.model.with_component(context, draw_states(joint.T, 1)[:, 0])

    @torch.no_grad()
    def sweep(self, values: Tensor, missing: Tensor, context: Tensor | None, sharpness: float = 1.0) -> Tensor:
        """New (variables, rows) values. The target is the density to the power `sharpness`."""
        columns = pad(values, (0, 0, 0, 1))
        for colour in self.colours:
            (rows,) = missing[colour.nodes].any(0).nonzero(as_tuple=True)
            cost = sum(len(term.nodes) * term.factor.cost for term in colour.terms + colour.below)
            for span in spans(len(rows), max(256, (1 << 21) // cost)):
                chunk = rows[span]
                arguments = (
                    columns[:, chunk],
                    missing[colour.nodes[:, None], chunk],
                    None if context is None else context[:, chunk],
                )
                columns[colour.nodes[:, None], chunk] = self._visit(colour, *arguments, sharpness)
        return columns[:-1]

    def _visit(
        self, colour: _Colour, columns: Tensor, missing: Tensor, context: Tensor | None, sharpness: float
    ) -> Tensor:
        def scores(values: Tensor) -> Tensor:
            """The log-densities of the nodes themselves, and of their children."""
            columns[colour.nodes] = values
            result = values.new_zeros(2, *values.shape)
            for total, terms in zip(result, (colour.terms, colour.below), strict=True):
                for term in terms:
                    total.index_add_(0, colour.owner[term.nodes], term.factor.log_prob(*term.read(columns, context)))
            return result

        current = columns[colour.nodes]
        held, proposal = scores(current), torch.empty_like(current)
        for term in colour.terms:
            proposal[colour.owner[term.nodes]] = term.factor.sample(term.given(columns, context))
        for walk in range(1 + _WALKS):
            if walk:
                length = uniform(current)
                step = normal(current) * (length * math.log(_SHORTEST_STEP)).exp() * (2 / sharpness**0.5)
                proposal = torch.where(
                    colour.levels > 0, (length * colour.levels).floor(), _walk(current, step, colour.domains)
                )
            offered = scores(proposal := torch.where(missing, proposal, current))
            at_node, below = offered - held
            is_taken = uniform(at_node).log() < sharpness * (at_node + below) - (0 if walk else at_node)
            is_taken |= held.sum(0) == -math.inf
            if colour.domains is not None:  # a chain may start off a domain, where an inferred one has a finite score
                is_taken |= ~colour.domains.contains(current)
            current, held = torch.where(is_taken, proposal, current), torch.where(is_taken, offered, held)
        return current


def _walk(current: Tensor, step: Tensor, domains: Domains | None) -> Tensor:
    """A symmetric proposal: whole steps on a grid, and no move to or from an atom that is on none."""
    if domains is None:
        return current + step
    moved = domains.on_grid(current + step + step.sign() * domains.step / 2).to(current.dtype)
    is_inside = (moved > domains.low - domains.step / 2) & (moved < domains.high + domains.step / 2)
    return moved.where(is_inside & ~domains.is_apart(moved) & ~domains.is_apart(current), current)
