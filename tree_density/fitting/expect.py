"""The E step, in which the missing cells and the component are both latent. It is exact, or else it draws them."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.rows import Rows
from ..evaluation.factorisation import Factorisation
from ..factors.table import Table
from ..inference.states import IMPOSSIBLE, draw_states
from ..models.density import TreeDensity
from ..queries.gaussian import GaussianEngine
from ..queries.gibbs import Gibbs
from ..randomness import generator
from ..tensors import per_chunk, spans
from .holdout import rough_query
from .maximise import Block
from .spec import Spec
from .train import Columns

_AFFORDABLE = 1 << 24  # floats, to sum over the latents of every incomplete row
_LIGHT = 32  # floats for each cell, which any number of rows can afford
_NEGLIGIBLE = 1e-4  # a responsibility
_CACHED_CELLS = 1 << 26
_BURN_IN, _FIRST_DRAWS = 2, 16  # Gibbs sweeps; and importance draws


def is_exact(model: TreeDensity, rows: Rows) -> bool:
    """Whether the expected statistics of every factor can be computed, at a fair cost."""
    view = model.factorisation()
    if not (has_closed_form(model) and rows.has_missing):
        return has_closed_form(model)
    return (view.labelled.is_linear or not len(rows.schema.continuous)) and _is_direct(view, rows.resident)


def has_closed_form(model: TreeDensity) -> bool:
    return all(term.factor.has_closed_form for term in model.factorisation().terms)


def _is_direct(view: Factorisation, rows: Rows) -> bool:
    query = rough_query(view, rows)
    is_linear_in_size = view.is_linear or view.layout.structure.max_parents <= 1
    is_light = view.log_weights is None and (is_linear_in_size or query.row_cost <= _LIGHT * len(view))
    return query.draws_directly and (is_light or query.row_cost * len(rows) <= _AFFORDABLE)


def expected_counts(view: Factorisation, rows: Rows, spec: Spec) -> tuple[float, list[Tensor]] | None:
    """For tables: the log-likelihood, and its gradient in the logarithms of each table and then of the weights.

    That gradient is the expected counts. There is no result if the deadline passes first.
    """
    tables = [term.factor.unnormalised() for term in view.terms if isinstance(term.factor, Table)]
    free: list[Tensor] = [table.logits for table in tables]
    view = replace(view, terms=[term._replace(factor=table) for term, table in zip(view.terms, tables, strict=True)])
    if view.log_weights is not None:
        free.append(view.log_weights.detach().requires_grad_())
        view = replace(view, log_weights=free[-1])
    total, *counts = (torch.zeros_like(tensor, dtype=torch.float64) for tensor in (view.loc[0], *free))

    def scores() -> Iterator[tuple[Tensor, Tensor]]:
        for chunk in rows.chunks(per_chunk(len(view), rows.device, 1 << 24) if rows.has_missing else view.chunk_rows()):
            if not rows.has_missing:
                yield view.log_joint(view.columns(chunk.values), None).logsumexp(0), chunk.row_weights
                continue
            query, start = rough_query(view, chunk), 0
            for block in query.blocks():
                yield query.engine.log_evidence(block), chunk.row_weights[start : (start := start + block.rows)]

    with torch.enable_grad():
        for score, weights in scores():
            if rows.processes.size == 1 and spec.is_late:
                return None
            total += score.detach().double() @ weights
            for count, gradient in zip(counts, torch.autograd.grad(score, free, weights.to(score)), strict=True):
                count += gradient
    rows.processes.add(total, *counts)
    return float(total), [count.clamp_(min=0) for count in counts]


class ExpectedRows:
    """Each row under each likely component, weighted by the responsibility, with the moments of its missing cells.

    Calling it gives the blocks, as often as the M step likes. They are kept if they are few.
    """

    def __init__(self, model: TreeDensity, rows: Rows) -> None:
        length = len(rows) if rows.whole is None else rows.whole.local_length
        cells = length * len(rows.schema) * min(model.components, 8)
        cells *= (model.structure.max_parents + 1) ** 2 if rows.has_missing else 1
        is_small = cells <= _CACHED_CELLS
        self.rows, self.view = rows, (model if is_small else copy.deepcopy(model)).factorisation()
        self.kept = list(self._blocks()) if is_small else None

    def __call__(self) -> Iterator[Block]:
        return self._blocks() if self.kept is None else iter(self.kept)

    def _blocks(self) -> Iterator[Block]:
        """A pass also leaves the components' `counts`, and the `log_likelihood` less a constant."""
        view, labelled = self.view, self.view.labelled
        self.log_likelihood = view.loc.new_zeros((), dtype=torch.float64)
        self.counts = self.log_likelihood.new_zeros(view.layout.components)
        for chunk in self.rows.chunks(per_chunk(len(view) + view.layout.components, view.loc.device, 1 << 22)):
            if view.log_weights is not None:
                log_joint = _log_joint(view, chunk).double()
                scores = log_joint.logsumexp(0)
                self.log_likelihood += scores.clamp(min=scores.median() - 1e3) @ chunk.row_weights
                responsibilities = (log_joint - scores).exp_()
                places, labels = (responsibilities.T > _NEGLIGIBLE).nonzero(as_tuple=True)
                weights = responsibilities[labels, places] * chunk.row_weights[places]
                chunk = replace(chunk[places], labels=labels, weights=weights)
                self.counts += labels.bincount(weights, len(self.counts))
            if not self.rows.has_missing:
                yield from (Block(Columns.of(view, part), part.weights) for part in chunk.chunks(labelled.chunk_rows()))
                continue
            query, start = rough_query(labelled, chunk), 0
            assert isinstance(query.engine, GaussianEngine)
            for block in query.blocks():
                posterior, weights = (
                    query.engine.posterior(block),
                    chunk.row_weights[start : (start := start + block.rows)],
                )
                if view.log_weights is None:
                    self.log_likelihood += posterior.log_evidence() @ weights
                columns = Columns(pad(posterior.mean, (0, 0, 0, 1)), block.context)
                yield Block(columns, weights, posterior.family_covariance())


def draw(model: TreeDensity, rows: Rows, chain: Rows | None = None, copies: int = 1, labelled: bool = True) -> Rows:
    """Monte Carlo: `copies` adjacent draws of each row's latents, which share its weight.

    In a dense network of discrete variables, Gibbs sampling goes on from an earlier result, `chain`.
    A mixture's copies differ only in their component, which is dropped unless `labelled`.
    """
    view, completed = model.factorisation(), rows.resident
    is_mixed = view.log_weights is not None
    if completed.has_missing:
        given, state = completed, None if chain is None else chain[:: chain.copies]
        if is_mixed:
            evidence = given if state is None or _is_direct(view, given) else state
            given = replace(given, labels=draw_states(_log_joint(view, evidence).T, 1)[:, 0])
        draws = _missing_cells(view.labelled, given, state, 1 if is_mixed else copies)
        completed = _repeated(replace(given, imputed=given.values.isnan()), len(draws))
        completed = replace(completed, values=draws.transpose(0, 1).flatten(0, 1))
    if not (is_mixed and labelled):
        return replace(completed, labels=None)
    if completed.labels is not None and copies == 1:
        return completed
    chunks = completed.chunks(view.chunk_rows())
    labels = torch.cat([draw_states(_log_joint(view, chunk).T, copies) for chunk in chunks])
    return replace(_repeated(completed, copies), labels=labels.flatten())


def draw_marginally(rows: Rows, donors: Rows) -> Rows:
    """With no model yet, each missing cell takes a random value from the same column of `donors`."""
    if not rows.has_missing:
        return rows
    values = rows.values.to(rows.dtype, copy=True)
    for span in spans(values.shape[1], per_chunk(len(donors), rows.device)):
        pool, cells = donors.values[:, span].T.to(values.dtype), values[:, span]
        places = torch.randint(1 << 62, cells.T.shape, device=rows.device, generator=generator(rows.device))
        drawn = pool.sort(1).values.gather(1, places % (~pool.isnan()).sum(1, keepdim=True).clamp(min=1))
        cells.copy_(torch.where(cells.isnan(), drawn.T.nan_to_num(0), cells))
    return replace(rows, values=values, imputed=rows.values.isnan())


def _log_joint(view: Factorisation, rows: Rows) -> Tensor:
    """(components, rows): log p(component, observed cells), in standardised units."""
    rows = replace(rows, labels=None)
    if rows.has_missing:
        return rough_query(view, rows, _FIRST_DRAWS).log_joint().nan_to_num(IMPOSSIBLE, neginf=IMPOSSIBLE)
    return view.log_joint(*Columns.of(view, rows)[:2]).nan_to_num(IMPOSSIBLE, neginf=IMPOSSIBLE)


def _missing_cells(view: Factorisation, rows: Rows, state: Rows | None, copies: int) -> Tensor:
    """(copies, rows, variables), given the component if there is one."""
    query = rough_query(view, rows, _FIRST_DRAWS)
    if query.draws_directly or len(rows.schema.continuous):
        return query.sample(copies)
    start, is_missing = query.sample(1)[0] if state is None else state.values, rows.values.isnan()
    gibbs, draws = Gibbs(view, np.flatnonzero(rows.summary.has_missing)), []
    columns, context, *_ = Columns.of(view, replace(rows, values=start))
    columns = columns[:-1]
    for sweep in range(_BURN_IN + copies):
        columns = gibbs.sweep(columns, is_missing.T, context)
        if sweep >= _BURN_IN:
            draws.append(torch.where(is_missing & ~view.constant, view.rows(columns), start))
    return torch.stack(draws)


def _repeated(rows: Rows, copies: int) -> Rows:
    if copies == 1:
        return rows
    rows = rows[torch.arange(len(rows), device=rows.device).repeat_interleave(copies)]
    return replace(rows, weights=rows.row_weights / copies, copies=copies)
