"""A model's tensors at one moment, and how rows of data reach its factors."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..devices import when_out_of_memory
from ..domain import Domains
from ..factors.base import Factor, Given
from ..factors.gaussian import LinearGaussian
from ..factors.recorded import Recorded
from ..inference.states import draw_states
from ..tensors import by_chunks, index, is_transformed, per_chunk
from .layout import Layout
from .propagation import Propagation

_KEPT_CHUNKS = 2  # with more, the backward pass scores each again, and memory stays bounded


class Term(NamedTuple):
    """A factor, and the variables that it reads."""

    factor: Factor
    nodes: Tensor
    parents: Tensor
    """(nodes, slots): the continuous parents, then the discrete ones."""
    slots: int
    """How many of the slots are for continuous parents."""
    is_mixed: bool = False
    """Whether the last feature of the context is a mixture's component."""

    def given(self, columns: Tensor, context: Tensor | None) -> Given:
        """Gather the parents from (variables, rows) `columns`, and add the (features, rows) `context`."""
        parents = columns.index_select(0, self.parents.flatten()).view(*self.parents.shape, columns.shape[1])
        return self.assemble(parents, None if context is None else context[None])

    def assemble(self, parents: Tensor, context: Tensor | None) -> Given:
        """From (nodes, slots, rows) parents, and a context that broadcasts to (nodes, features, rows)."""
        inputs, codes = parents[:, : self.slots], parents[:, self.slots :]
        if context is not None:
            context = context.expand(len(parents), -1, parents.shape[2])
            if self.is_mixed:
                codes, context = torch.cat([codes, context[:, -1:]], 1), context[:, :-1]
            inputs = torch.cat([inputs, context], 1) if context.shape[1] else inputs
        return Given(inputs, codes)

    def read(self, columns: Tensor, context: Tensor | None) -> tuple[Tensor, Given]:
        return columns.index_select(0, self.nodes), self.given(columns, context)

    def select(self, places: Tensor, dtype: torch.dtype | None = None) -> "Term":
        """A copy of some of the nodes, which may repeat."""
        tensors = {name: tensor.index_select(0, places) for name, tensor in self.factor.tensors().items()}
        if dtype is not None:
            tensors = {
                name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()
            }
        return Term(self.factor.view(tensors), self.nodes[places], self.parents[places], *self[3:])

    def split(self, sizes: list[int]) -> list["Term"]:
        pieces = self.factor.split(sizes), self.nodes.split(sizes), self.parents.split(sizes)
        return [Term(*piece, *self[3:]) for piece in zip(*pieces, strict=True)]


@dataclass(frozen=True, eq=False)
class Factorisation:
    """Factors work on standardised columns, laid out as (variables, rows) so that rows are contiguous."""

    layout: Layout
    terms: list[Term]
    loc: Tensor
    """(variables + context features,), and 0 for a discrete variable."""
    scale: Tensor
    """Likewise, and 1 for a discrete variable."""
    constant: Tensor
    """(variables,): the continuous columns that never varied in training."""
    log_weights: Tensor | None = None
    """(components,), for a mixture whose component is hidden. Where it is known, it ends the context."""

    def __len__(self) -> int:
        return len(self.constant)

    @property
    def is_linear(self) -> bool:
        """Whether the variables are jointly Gaussian."""
        return self.log_weights is None and all(type(term.factor) is LinearGaussian for term in self.terms)

    @property
    def domains(self) -> Domains | None:
        """Those of `Layout.number_domains` in standardised units, if there are any."""
        if (domains := self.layout.number_domains) is None:
            return None
        return domains.to(self.loc.device).standardised(self.loc[: len(self)], self.scale[: len(self)])

    @cached_property
    def rules(self) -> Propagation | None:
        """In standardised units, if there are any rules or cycles."""
        schema, size = self.layout.schema, len(self)
        if not (schema.rules or schema.periodic) or (domains := self.domains) is None:
            return None
        return Propagation(schema.rules, domains, self.loc[:size], self.scale[:size], schema.periodic)

    @property
    def position(self) -> Tensor:
        """Each variable's place among the terms' nodes, laid end to end."""
        return torch.cat([term.nodes for term in self.terms]).argsort()

    @property
    def labelled(self) -> "Factorisation":
        """The same factors, with the component known."""
        return replace(self, log_weights=None)

    def tensors(self) -> list[Tensor]:
        """Every tensor that a result may be differentiated by."""
        own = [self.loc, self.scale] if self.log_weights is None else [self.loc, self.scale, self.log_weights]
        return [*(tensor for term in self.terms for tensor in term.factor.tensors().values()), *own]

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Factorisation":
        """The same model, with others in place of its `tensors()`."""
        rest = iter(tensors)
        factors = [term.factor.view({name: next(rest) for name in term.factor.tensors()}) for term in self.terms]
        terms = [term._replace(factor=factor) for term, factor in zip(self.terms, factors, strict=True)]
        return replace(self, terms=terms, loc=next(rest), scale=next(rest), log_weights=next(rest, None))

    def terms_of(self, nodes: np.ndarray) -> list[Term]:
        """The terms, cut down to `nodes`."""
        group, place = (array[nodes] for array in self.layout.homes)
        return [
            self.terms[number].select(index(place[group == number], self.loc.device)) for number in np.unique(group)
        ]

    def node_terms(self) -> dict[int, Term]:
        """A term for each single node."""
        groups = zip(self.terms, self.layout.groups, strict=True)
        pairs = (zip(nodes.tolist(), term.split([1] * len(nodes)), strict=True) for term, nodes in groups)
        return dict(itertools.chain.from_iterable(pairs))

    def columns(self, x: Tensor) -> Tensor:
        """(rows, variables) data as standardised columns, with a last row of zeros for empty slots."""
        size, x = len(self), x.to(self.loc.device)
        if len(self.layout.schema.continuous):
            x = (x - self.loc[:size]) / self.scale[:size]
        columns = self.loc.new_empty(size + 1, len(x))
        columns[:size], columns[size] = x.T, 0
        return columns

    def context_columns(self, context: Tensor | None) -> Tensor | None:
        if context is None:
            return None
        label = 0, context.shape[1] - self.layout.context_size
        loc, scale = pad(self.loc[len(self) :], label), pad(self.scale[len(self) :], label, value=1.0)
        return ((context - loc) / scale).to(self.loc.dtype).T.contiguous()

    def rows(self, columns: Tensor) -> Tensor:
        """The inverse of `columns`, without its row of zeros."""
        if not len(self.layout.schema.continuous):
            return columns.T
        rows = torch.addcmul(self.loc[: len(self)], self.scale[: len(self)], columns.T)
        for term, domains in zip(self.terms, self.layout.domains, strict=True) if self.layout.schema.domains else ():
            if isinstance(term.factor, Recorded):  # undo the rounding of the change of units
                values, standardised = rows.T[term.nodes], columns[term.nodes]
                exact = domains.to(rows.device).exact(values.double(), term.factor.domains.atom_at(standardised))
                exact = exact.where(term.factor.domains.contains(standardised), values)
                rows = rows.index_copy(1, term.nodes, exact.T.to(rows.dtype))
        return rows

    def chunk_rows(self, cells: int = 1 << 21) -> int:
        """How many rows to score at once: few enough for the cache, but enough to outweigh the parameters."""
        cost = sum(len(term.nodes) * (term.factor.cost + term.parents.shape[1]) for term in self.terms)
        cost += len(self) * self.layout.context_size
        parameters = sum(tensor.numel() for term in self.terms for tensor in term.factor.parameters())
        if self.log_weights is not None:  # few enough for the components' scores, and enough for their products
            return min(
                per_chunk(len(self.log_weights), self.loc.device, 1 << 19, least=256),
                per_chunk(cost, self.loc.device, 1 << 22, least=256),
            )
        return per_chunk(cost, self.loc.device, max(cells, 4 * parameters), least=64)

    def chunks(self, x: Tensor, context: Tensor | None) -> list[tuple[Tensor, Tensor | None]]:
        row_chunks = x.split(step := self.chunk_rows())
        return list(zip(row_chunks, [None] * len(row_chunks) if context is None else context.split(step), strict=True))

    @when_out_of_memory("score fewer rows at a time, or leave them on the host")
    def log_prob(self, x: Tensor, context: Tensor | None) -> Tensor:
        """The log-density of each row of a matrix."""
        step = self.chunk_rows()
        if len(x) <= _KEPT_CHUNKS * step or is_transformed():
            scores = torch.cat([self._standard_log_prob(*chunk) for chunk in self.chunks(x, context)])
        else:

            def score(rows: Tensor, features: Tensor, *tensors: Tensor) -> Tensor:
                model = self.with_tensors(tensors) if torch.is_grad_enabled() else self
                return model._standard_log_prob(rows, None if context is None else features)

            scores = by_chunks(score, step, (x, x.new_empty(len(x), 0) if context is None else context), self.tensors())
        return scores - self.scale[: len(self)].log().sum()

    def _standard_log_prob(self, x: Tensor, context: Tensor | None) -> Tensor:
        data = self.columns(x), self.context_columns(context)
        if self.log_weights is not None:
            return self.log_joint(*data).logsumexp(0)
        return torch.stack([term.factor.log_prob(*term.read(*data)).sum(0) for term in self.terms]).sum(0)

    def log_joint(self, columns: Tensor, context: Tensor | None) -> Tensor:
        """(components, rows): the log-density of each component together with each standardised row."""
        assert self.log_weights is not None
        total, joints = self.log_weights[:, None], []
        context = columns[-1:] if context is None else pad(context, (0, 0, 0, 1))
        if not columns.shape[1]:
            return total[:, :0]
        for data in zip(columns.split(step := self.chunk_rows(), 1), context.split(step, 1), strict=True):
            scores = (term.factor.log_prob_by_component(*term.read(*data), len(total)) for term in self.terms)
            joints.append(sum(scores, total))
        return torch.cat(joints, 1)

    def with_component(self, context: Tensor | None, labels: Tensor) -> Tensor:
        """Context columns, followed by the (rows,) components."""
        labels = labels.to(self.loc.dtype)[None]
        return labels if context is None else torch.cat([context, labels])

    def draw_components(self, count: int) -> Tensor:
        assert self.log_weights is not None
        return draw_states(self.log_weights.detach(), count)

    def node_log_probs(self, columns: Tensor, context: Tensor | None) -> Tensor:
        """(variables, rows): each standardised cell's log-density given its parents."""
        position = self.position
        column_chunks = columns.split(step := self.chunk_rows(), 1)
        chunks = zip(
            column_chunks, [None] * len(column_chunks) if context is None else context.split(step, 1), strict=True
        )
        scores = [torch.cat([term.factor.log_prob(*term.read(*data)) for term in self.terms]) for data in chunks]
        return torch.cat(scores, 1).index_select(0, position)

    def mean_log_probs(self, x: Tensor, context: Tensor | None, weights: Tensor | None) -> Tensor:
        """Each variable's mean log-density given its parents, in float64."""
        weights = x.new_ones(len(x), dtype=torch.float64) if weights is None else weights
        shares = (weights / weights.sum()).split(self.chunk_rows())
        total = -self.scale[: len(self)].double().log()
        for (rows, features), share in zip(self.chunks(x, context), shares, strict=True):
            data = self.columns(rows), self.context_columns(features)
            for term in self.terms:
                total = total.index_add(0, term.nodes, term.factor.log_prob(*term.read(*data)).double() @ share)
        return total

    def to_noise(self, x: Tensor, context: Tensor | None) -> Tensor:
        """The standard normal noise that gives each row of a matrix."""
        position = self.position
        noise = []
        for rows, features in self.chunks(x, context):
            data = self.columns(rows), self.context_columns(features)
            noise.append(torch.cat([term.factor.to_noise(*term.read(*data)) for term in self.terms])[position].T)
        return torch.cat(noise)
