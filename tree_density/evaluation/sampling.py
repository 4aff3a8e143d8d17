"""Drawing rows: level by level, or by contraction where a tree is deep."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..devices import when_out_of_memory
from ..factors.base import Given
from ..factors.gaussian import LinearGaussian
from ..factors.table import Table
from ..inference.contraction import lookup_sweep
from ..randomness import normal
from ..tensors import index, is_transformed, per_chunk, spans
from .factorisation import Factorisation
from .pathwise import needs_noise, with_gradients

# How many table cells can be drawn in the time that one level spends outside its kernels.
_CELLS_PER_LEVEL = 6000

Sweep = Callable[[int, Tensor | None, Tensor | None], Tensor]
"""From a number of rows, their (variables, rows) noise if any, and their context, to their columns."""


@when_out_of_memory("draw fewer rows at a time")
def draw(model: Factorisation, count: int, context: Tensor | None, noise: Tensor | None = None) -> Tensor:
    """`count` rows: the image of the (rows, variables) `noise`, or else random. With gradients on, they have them."""
    if not count:
        return model.loc.new_empty(0, len(model))
    if model.log_weights is not None:
        labels = model.draw_components(count)[:, None]
        context, model = labels if context is None else torch.cat([context, labels], 1), model.labelled
    sweep, step = _choose_sweep(model, count)
    row_spans = spans(count, step)
    noises = [None] * len(row_spans) if noise is None else noise.T.split(step, 1)
    contexts = [None] * len(row_spans) if context is None else context.split(step)
    chunks = (
        model.rows(sweep(span.stop - span.start, chunk_noise, model.context_columns(chunk_context)))
        for span, chunk_noise, chunk_context in zip(row_spans, noises, contexts, strict=True)
    )
    if torch.is_grad_enabled():
        return torch.cat(list(chunks)).contiguous()
    result = model.loc.new_empty(count, len(model))
    for span, chunk in zip(row_spans, chunks, strict=True):
        result[span] = chunk
    return result


def _choose_sweep(model: Factorisation, count: int) -> tuple[Sweep, int]:
    """The fastest sweep, and how many rows to give it at a time."""
    structure, device = model.layout.structure, model.loc.device
    factor, depth = model.terms[0].factor, max(structure.depths)
    if len(model.terms) == 1 and structure.max_parents == 1 and model.layout.components == 1:
        if type(factor) is LinearGaussian:
            return _affine(model, factor), per_chunk(len(model), device, least=16)
        if type(factor) is Table and depth > 4:
            cells = len(model) * factor.logits.shape[1]
            if count <= per_chunk(cells, device, depth * _CELLS_PER_LEVEL, least=0):
                return _lookup(model, factor), count
    is_implicit = torch.is_grad_enabled() and not is_transformed()
    return _pathwise(model) if is_implicit else _by_level(model), _level_rows(model)


def _pathwise(model: Factorisation) -> Sweep:
    with torch.no_grad():
        by_level = _by_level(model)

    def sweep(count: int, noise: Tensor | None, context: Tensor | None) -> Tensor:
        is_free = noise is None and not any(needs_noise(term.factor) for term in model.terms)
        noise = normal(model.loc, len(model), count) if noise is None else noise
        with torch.no_grad():
            columns = by_level(count, None if is_free else noise, context)
        return with_gradients(model, columns, noise, context)

    return sweep


@torch.no_grad()
def _drawn_where_missing(model: Factorisation, values: Tensor, context: Tensor | None) -> Tensor:
    sweep = _by_level(model, values.isnan().any(1).cpu().numpy())
    chunks = [
        sweep(span.stop - span.start, None, None if context is None else context[:, span], values[:, span])
        for span in spans(values.shape[1], _level_rows(model))
    ]
    return torch.cat(chunks, 1)


def complete(model: Factorisation, values: Tensor, context: Tensor | None) -> Tensor:
    """Standardised (variables, rows) `values`, with each NaN drawn given its parents alone."""
    missing = values.isnan()
    return torch.where(missing, _drawn_where_missing(model, values, context), values) if missing.any() else values


def _level_rows(model: Factorisation) -> int:
    runs = zip(model.terms, model.layout.schedule.runs, strict=True)
    widest = max(max(sizes) * (term.factor.cost + term.parents.shape[1]) for term, sizes in runs)
    return per_chunk(max(widest, len(model) // 4), model.loc.device, 1 << 21, least=256)


def _by_level(model: Factorisation, has_missing: np.ndarray | None = None) -> Callable[..., Tensor]:
    """With `has_missing` for each variable, the sweep takes `fixed` values, and draws only where they are NaN."""
    schedule, device = model.layout.schedule, model.loc.device
    runs = [
        term._replace(parents=index(links, device)).split(sizes)
        for term, links, sizes in zip(model.terms, schedule.links, schedule.runs, strict=True)
    ]
    steps = [[runs[factor][run] for factor, run in level.steps] for level in schedule.levels]
    position = index(schedule.position, device)
    sizes = [len(term.nodes) for terms in steps for term in terms]
    is_open: Any = (
        []
        if has_missing is None
        else np.add.reduceat(has_missing[schedule.position.argsort()], np.cumsum(sizes) - sizes)
    )

    def sweep(count: int, noise: Tensor | None, context: Tensor | None, fixed: Tensor | None = None) -> Tensor:
        noises = None if noise is None else iter(noise.index_select(0, position.argsort()).split(sizes))
        zeros, opens = model.loc.new_zeros(1, count), iter(is_open)
        drawn: list[list[Tensor]] = []
        for level, terms in zip(schedule.levels, steps, strict=True):
            known = torch.cat([zeros, *(block for source in level.sources for block in drawn[source])])
            drawn.append([])
            for term in terms:
                factor, given = term.factor, term.given(known, context)
                if fixed is not None:
                    observed = fixed[term.nodes]
                    drawn[-1].append(
                        torch.where(observed.isnan(), factor.sample(given), observed) if next(opens) else observed
                    )
                else:
                    drawn[-1].append(factor.sample(given) if noises is None else factor.from_noise(next(noises), given))
        return torch.cat([block for blocks in drawn for block in blocks]).index_select(0, position)

    return sweep


def _affine(model: Factorisation, factor: LinearGaussian) -> Sweep:
    (term,), size = model.terms, len(model)
    assert factor.loc.weight is not None
    solve = model.layout.affine_sweep
    order = index(solve.order, model.loc.device)
    slope = (factor.loc.weight[:, :, 0] * (term.parents < size))[order]
    position = term.nodes[order].argsort()

    def sweep(count: int, noise: Tensor | None, context: Tensor | None) -> Tensor:
        noise = normal(slope, size, count) if noise is None else noise.index_select(0, term.nodes)
        no_parents = slope.new_zeros(size + 1, 1 if context is None else count)
        offset = factor.from_noise(noise, term.given(no_parents, context))
        return solve(slope, offset.index_select(0, order)).index_select(0, position)

    return sweep


def _lookup(model: Factorisation, factor: Table) -> Sweep:
    (term,), size = model.terms, len(model)

    def sweep(count: int, noise: Tensor | None, context: Tensor | None) -> Tensor:
        # Draw an outcome for every level that the parent might take, then follow the ones that it does.
        levels = torch.arange(factor.logits.shape[1], dtype=model.loc.dtype, device=model.loc.device)
        codes = levels.repeat_interleave(count).expand(size, 1, -1)
        outcomes = factor.sample(Given(codes[:, :0], codes)).long().view(size, -1, count)
        outcomes = torch.where(term.parents[:, :, None] < size, outcomes, outcomes[:, :1])
        return lookup_sweep(model.layout.contraction, outcomes)[term.nodes.argsort()].to(model.loc.dtype)

    return sweep
