"""A forest of discrete variables, as the potentials of sum-product."""

import torch
from torch import Tensor

from ..inference.levels import Levels
from ..inference.states import IMPOSSIBLE, StateForest
from ..tensors import index, per_chunk, recomputed, spans
from .factorisation import Factorisation, Term


class DiscreteForest:
    """Each context has its own copy of the forest, and the rows that share it are one matrix."""

    def __init__(self, model: Factorisation) -> None:
        self.model = model
        self.size = max(model.layout.schema.levels)
        self.parent, self.depth = (index(array, model.loc.device) for array in model.layout.forest)
        self.counts = index(model.layout.schema.array, model.loc.device)
        self.codes = torch.arange(self.size, dtype=model.loc.dtype, device=model.loc.device)

    def log_tables(self, contexts: Tensor | None) -> Tensor:
        """(variables, contexts, parent's level, level). Levels past the last repeat it."""
        size, copies = self.size, 1 if contexts is None else contexts.shape[1]
        context = None if contexts is None else contexts.repeat_interleave(size * size, 1)
        last = torch.cat([self.counts - 1, self.counts.new_zeros(1)])[:, None]
        child, above = (
            codes.minimum(last).repeat(1, copies)
            for codes in (self.codes.repeat(size), self.codes.repeat_interleave(size))
        )

        def scores(term: Term) -> Tensor:
            return term.factor.log_prob(child[term.nodes], term.given(above, context))

        # A network's work on every cell of every table at once could outgrow the memory.
        parts = [part for term in self.model.terms for part in _parts(term, child.shape[1])]
        tables = torch.cat([recomputed(scores, part, if_=len(parts) > len(self.model.terms)) for part in parts])
        return tables[self.model.position].view(-1, copies, size, size)

    def given(self, values: Tensor, contexts: Tensor | None) -> StateForest:
        """For (variables, rows) `values`. The rows of one context are adjacent, and equally many."""
        tables = self.log_tables(contexts).clamp(min=IMPOSSIBLE)
        copies = tables.shape[1]
        values = values.detach().view(len(self.parent), copies, 1, -1)
        codes = self.codes[:, None]
        # The distance to a missing cell is NaN, which leaves every level open.
        unary = (values - codes).abs_().nan_to_num_(0).clamp_(max=1).mul_(IMPOSSIBLE)
        padding = (codes >= self.counts[:, None, None, None]) * IMPOSSIBLE
        unary = unary + (padding + tables[:, :, 0, :, None] * (self.depth == 0)[:, None, None, None])
        copy = torch.arange(copies, device=tables.device)
        levels = Levels((self.parent[:, None] * copies + copy).flatten(), self.depth.repeat_interleave(copies))
        links, unary = tables.flatten(0, 1), unary.flatten(0, 1)
        by_products = values.shape[3] > 1 and bool(links.min() > -30)
        return StateForest(levels, unary, links, torch.arange(len(links), device=links.device), by_products)


def _parts(term: Term, cells: int) -> list[Term]:
    step = (
        len(term.nodes)
        if term.factor.has_closed_form
        else per_chunk(cells * term.factor.cost, term.nodes.device, 1 << 22)
    )
    return (
        [term]
        if step >= len(term.nodes)
        else term.split([span.stop - span.start for span in spans(len(term.nodes), step)])
    )
