r"""The M step: the factors that maximise :math:`\sum_n w_n \log f(x_n, k_n)` over completed rows.

The sum has one term for each node. Those with a closed form are solved, and the others started and trained.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.processes import ProcessGroup
from ..data.rows import Rows
from ..data.supply import Supply
from ..data.units import grid_steps, robust_units
from ..devices import on_host
from ..evaluation.factorisation import Factorisation, Term
from ..factors.base import SMALLEST_SCALE, Batch, Given, Statistic
from ..factors.marginal_transform import Curve
from ..factors.neural import NetworkFactor
from ..factors.regression import regress
from ..factors.table import Table
from ..factors.transform_fitting import fit_transform
from ..information.counts import PairCounts
from ..models.density import TreeDensity
from ..randomness import uniform
from ..schema import Summary
from ..tensors import index, per_chunk, spans
from .budget import Budget
from .continuous_mixture import fit_logistic
from .holdout import can_split, split
from .spec import Spec
from .train import Columns, Task, observed_cells, train_nodes

_START_ROWS = 32_768
_FEWEST_AVAILABLE, _LEAST_AVAILABLE_SHARE = 20, 0.2  # of the rows that show a node, how many must show its family


class Block(NamedTuple):
    """Some rows, as an E step leaves them."""

    columns: Columns
    weights: Tensor | None = None
    covariance: Tensor | None = None
    """(variables, slots + 1, slots + 1, rows): within each family, if missing cells hold their posterior means."""


def maximise(
    spec: Spec, rows: Rows, held_out: Rows | None = None, counts: PairCounts | None = None, supply: Supply | None = None
) -> TreeDensity:
    """A new model for complete or completed rows. The `counts` of their pairs save a pass over them.

    Completed rows no longer know where they came from, so an E step names their `supply`.
    """
    supply = supply or Supply(rows)
    if spec.is_all_logistic(rows):
        return fit_logistic(partial(_blank_model, spec, rows), rows.resident, held_out, supply, spec)
    model = _blank_model(spec, rows, spec.components) if spec.present is None else copy.deepcopy(spec.present)
    view, to_train = model.factorisation(), []
    is_observed = observed_cells(view, rows)

    def blocks() -> Iterator[Block]:
        return (Block(Columns.of(view, chunk), chunk.weights) for chunk in rows.chunks(view.labelled.chunk_rows()))

    for term in view.terms:
        if spec.present is not None or not term.factor.has_closed_form:
            to_train.append(term)
        elif isinstance(term.factor, Table) and counts is not None and term.parents.shape[1] <= 1:
            term.factor.set_counts(_pair_tables(counts, rows, term, term.factor), spec.smoothing)
        else:
            needed = None if is_observed is None else _needed_cells(term, is_observed, spec.uses_available_cases)
            solve(view, term, blocks, rows.processes, spec.smoothing, needed)
    if rows.labels is not None:
        set_mixing(model, rows.labels.bincount(rows.row_weights, model.components))
    if to_train:
        budget = Budget.of(to_train, rows, supply, spec)
        tasks, transforms = _tasks(view, to_train, rows, spec, budget.batch_size // supply.processes.size)
        if budget.steps and (held_out is not None or can_split(rows)):
            parts = split(rows, spec.seed, budget.held_out) if held_out is None else (rows.resident, held_out)
            model.history = train_nodes(view, tasks, transforms, *parts, supply, budget, spec)
    return model


def solve(
    view: Factorisation,
    term: Term,
    blocks: Callable[[], Iterable[Block]],
    processes: ProcessGroup,
    smoothing: float | None,
    needed: Tensor | None = None,
) -> None:
    """Set a factor that has a closed form. A row counts for a node only if it shows the `needed` cells."""
    members, features = index([*range(term.slots), -1], view.loc.device), view.layout.context_size + term.is_mixed

    def expect(statistic: Statistic) -> tuple[Tensor, ...]:
        sums = None
        for columns, weights, covariance in blocks():
            if needed is not None:
                weights = columns.show(needed).double() * (1 if weights is None else weights)
            if covariance is not None:
                covariance = covariance[term.nodes][:, members[:, None], members]
            addends = statistic(Batch(*term.read(*columns[:2]), weights), covariance)
            sums = addends if sums is None else tuple(map(torch.Tensor.add_, sums, addends))
        if sums is None:  # a process may have no rows
            sums = statistic(
                Batch(*term.read(view.loc.new_zeros(len(view) + 1, 0), view.loc.new_zeros(features, 0))), None
            )
        processes.add(*sums)
        return sums

    term.factor.maximise(expect, smoothing)


def set_mixing(model: TreeDensity, counts: Tensor) -> None:
    """The mode of the weights' Dirichlet posterior, under a prior that keeps every component alive."""
    if model.mixing is not None and model.mixing.requires_grad:
        model.mixing.copy_((counts + 0.5 / model.components**0.5).log())


def _blank_model(spec: Spec, rows: Rows, components: int) -> TreeDensity:
    """An untrained model, in the units of `rows`."""
    schema = spec.schema or rows.schema
    continuous, size = schema.continuous, len(schema)
    with on_host():
        model = TreeDensity(
            spec.structure,
            factor=spec.family,
            discrete=schema,
            context_size=0 if rows.context is None else rows.context.shape[1],
            components=components,
            width=spec.width,
            discrete_factor="table" if spec.discrete_factor == "auto" else spec.discrete_factor,
        )
    model.to(rows.device, rows.dtype)
    if len(continuous):
        nodes, span = index(continuous, rows.device), (rows.summary.high - rows.summary.low)[continuous]
        model.loc[nodes], model.scale[nodes] = robust_units(rows.sample(255).columns(continuous).to(rows.dtype), span)
        model.constant[nodes] = torch.from_numpy(span == 0).to(rows.device)
    if rows.context is not None and (features := rows.sample(255).context) is not None:
        summary = Summary(rows.context)
        model.loc[size:], model.scale[size:] = robust_units(features.to(rows.dtype), summary.high - summary.low)
    if rows.schema.domains:
        model.set_units(model.loc, model.scale)
    return model


def _pair_tables(counts: PairCounts, rows: Rows, term: Term, factor: Table) -> Tensor:
    position = term.nodes.new_full((len(rows.schema) + 1,), -1)
    position[rows.schema.discrete] = torch.arange(len(rows.schema.discrete), device=rows.device)
    parents = position[term.parents[:, 0]] if term.parents.shape[1] else torch.full_like(term.nodes, -1)
    return counts.tables(parents, position[term.nodes], (factor.logits.shape[1], factor.logits.shape[2]))


def _needed_cells(term: Term, is_observed: Tensor, uses_available_cases: bool = True) -> Tensor:
    """(nodes, members) places in `observed_cells`, which say whether a row counts for each node.

    In EM the node must be informed. An available case shows its whole family, or if too few do, the node alone.
    """
    if not uses_available_cases:
        return term.nodes[:, None] + len(is_observed) // 2 + 1
    family = torch.cat([term.nodes[:, None], term.parents], 1)
    least = (_LEAST_AVAILABLE_SHARE * is_observed[term.nodes].sum(1)).clamp(min=_FEWEST_AVAILABLE)
    return torch.where((is_observed[family].all(1).sum(1) >= least)[:, None], family, family[:, :1])


def _tasks(
    view: Factorisation, terms: list[Term], rows: Rows, spec: Spec, batch_size: int
) -> tuple[list[Task], Curve | None]:
    """The nodes to train, in blocks that fit the cache. Unless they are `spec.present`, each gets its start.

    The transforms by which networks read their parents come too, if they are new.
    """
    sample = Columns.of(view, rows.sample(min(_START_ROWS, max(4096, (1 << 22) // len(view)))))
    observed = sample.values
    if sample.is_observed is not None:
        observed = observed.where(sample.is_observed[: len(observed)], torch.nan)
    steps = torch.cat([grid_steps(block) for block in observed.split(per_chunk(observed.shape[1], rows.device))])
    steps[rows.schema.discrete] = 0
    networks = [
        (module, term.parents[:, : term.slots])
        for term in terms
        for module in term.factor.modules()
        if term.slots and isinstance(module, NetworkFactor)
    ]
    transforms = None
    if networks and spec.present is None:  # they read their parents through marginal transforms
        dequantised = sample.values + steps[:, None] * (uniform(sample.values) - 0.5)
        curves = (fit_transform(block)[0] for block in dequantised.split(per_chunk(4096, rows.device)))
        transforms = Curve(*(torch.cat(tensors) for tensors in zip(*curves, strict=True)))
        transforms = transforms.with_end_slopes(1, 2)  # a parent just past a sharp end is not far out
        for factor, parents in networks:
            factor.parent_warp.assign(Curve(*(tensor[parents] for tensor in transforms)))
    steps[rows.schema.recorded] = 0  # these are scored and read as they were recorded
    tasks = []
    for term in terms:
        width = max(256, batch_size // 2) * (term.factor.cost + term.parents.shape[1] + view.layout.context_size)
        sizes = [span.stop - span.start for span in spans(len(term.nodes), per_chunk(width, rows.device, 1 << 20))]
        tasks += [_task(block, steps, sample, spec.uses_available_cases) for block in term.split(sizes)]
    sample = sample.scored(transforms)
    for task in tasks if spec.present is None else ():
        _start(task, sample)
    return tasks, transforms


def _task(term: Term, steps: Tensor, sample: Columns, uses_available_cases: bool) -> Task:
    """Neither dequantising noise nor drawn cells may blur an exact linear relation."""
    jitter = steps[torch.cat([term.nodes[:, None], term.parents[:, : term.slots]], 1), None]
    if sample.is_observed is None and not jitter.any():
        return Task(term, None)
    needed = None if sample.is_observed is None else _needed_cells(term, sample.is_observed)
    value, given = term.read(*sample[:2])
    design = pad(torch.cat([given.inputs, value[:, None]], 1), (0, 0, 1, 0), value=1.0).double()
    moments = (design if needed is None else design * sample.show(needed)[:, None]) @ design.mT
    is_exact = (regress(moments, shrink=True)[1] <= (2 * SMALLEST_SCALE) ** 2)[:, None]
    if needed is not None and sample.is_observed is not None:
        needed = needed.where(is_exact, _needed_cells(term, sample.is_observed, uses_available_cases))
    return Task(term, jitter * ~is_exact[:, None], needed)


def _start(task: Task, sample: Columns) -> None:
    """`Factor.start`, on the rows that count for each node. Nodes that have about as many share a call."""
    term, (value, given) = task.term, task.read(sample)
    if task.needed is None:
        term.factor.start(Batch(value, given))
        return
    counts_for = sample.show(task.needed)
    counts, order = counts_for.sum(1).clamp(min=1), counts_for.byte().argsort(dim=1, descending=True, stable=True)
    bucket = (2 * counts.log2()).long()
    for number in bucket.unique():
        (places,) = (bucket == number).nonzero(as_tuple=True)
        size = int(counts[places].min())
        chosen = order[places].gather(1, torch.arange(size, device=order.device) * counts[places, None] // size)
        inputs = Given(*(tensor[places].take_along_dim(chosen[:, None], 2) for tensor in given))
        factor = term.select(places).factor
        factor.start(Batch(value[places].gather(1, chosen), inputs))
        for name, tensor in term.factor.tensors().items():
            tensor[places] = factor.tensors()[name]
