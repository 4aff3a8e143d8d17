"""Fitting the factors of a model whose structure is fixed."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch.nn.functional import pad

from ..data.rows import Rows
from ..evaluation.factorisation import Factorisation, Term
from ..factors.base import SMALLEST_SCALE, Batch, Factor, Statistic
from ..factors.gaussian import LinearGaussian
from ..factors.marginal_transform import Curve
from ..factors.neural import NetworkFactor
from ..factors.regression import regress
from ..factors.table import Table
from ..factors.transform_fitting import fit_transform
from ..information.counts import PairCounts
from ..information.pairs import Estimator
from ..models.density import TreeDensity
from ..randomness import generator, seeded, uniform
from ..structure import Structure
from ..tensors import per_chunk, spans
from .availability import needed_cells, start_on_usable_rows, usable_rows
from .preparation import MAX_HELD_OUT, grid_steps, hold_out, set_units
from .training import Columns, History, Source, Task, Training, train

_START_ROWS = 32_768
_FEWEST_TO_TRAIN = 20


@dataclass(frozen=True)
class Recipe:
    """How factors are fitted."""

    family: type[Factor]
    smoothing: float | None
    training: Training
    seed: int
    began: float
    source: Callable[[int], Rows] | None = None
    """Gives fresh rows to train on, in place of the stored ones."""
    skips_imputed: bool = False
    """Whether each node sees only the rows that show its family."""
    components: int = 1
    """With more than one, the last column of the rows' context is each row's component."""
    discrete_factor: Literal["table", "logistic"] = "table"

    @property
    def estimator(self) -> Estimator:
        return "gaussian" if self.family is LinearGaussian else "binned"

    @property
    def untrained(self) -> "Recipe":
        """For the closed-form starts alone."""
        return replace(self, training=replace(self.training, max_steps=0))

    @property
    def is_late(self) -> bool:
        return self.training.max_seconds is not None and time.monotonic() > self.began + self.training.max_seconds


def blank_model(
    structure: Structure,
    rows: Rows,
    recipe: Recipe,
    components: int,
    discrete_factor: Literal["table", "logistic"],
    labels: int = 0,
) -> TreeDensity:
    """An untrained model in the units of `rows`, whose context ends in that many columns of `labels`."""
    with torch.device("cpu"):
        model = TreeDensity(
            structure,
            factor=recipe.family,
            discrete=rows.schema,
            context_size=0 if rows.context is None else rows.context.shape[1] - labels,
            components=components,
            discrete_factor=discrete_factor,
        )
    set_units(model.to(rows.device, rows.dtype), rows)
    return model


def fit_factors(
    structure: Structure, rows: Rows, validation: Rows | None, recipe: Recipe, counts: PairCounts | None = None
) -> TreeDensity:
    """Solve the factors that have a closed form, and train the rest. `counts` saves a pass over the rows."""
    with seeded(recipe.seed):
        model = blank_model(structure, rows, recipe, recipe.components, recipe.discrete_factor, recipe.components > 1)
        view = model.factorisation().labelled
        trained = []
        for term in view.terms:
            factor = term.factor
            if isinstance(factor, Table) and counts and term.parents.shape[1] <= 1:
                factor.set_counts(_pair_tables(counts, rows, term, factor), recipe.smoothing)
            elif factor.has_closed_form:
                needed = needed_cells(term, _is_present(rows)) if recipe.skips_imputed else None
                factor.maximise(_Batches(view, term, rows, needed).expect, recipe.smoothing)
            else:
                trained.append(term)
        if trained:
            model.history = _start_and_train(view, trained, rows, validation, recipe)
    return model


def _pair_tables(counts: PairCounts, rows: Rows, term: Term, factor: Table) -> torch.Tensor:
    position = term.nodes.new_full((len(rows.schema) + 1,), -1)
    position[rows.schema.discrete] = torch.arange(len(rows.schema.discrete), device=rows.device)
    parents = position[term.parents[:, 0]] if term.parents.shape[1] else torch.full_like(term.nodes, -1)
    return counts.tables(parents, position[term.nodes], (factor.logits.shape[1], factor.logits.shape[2]))


@dataclass
class _Batches:
    """All the rows as one factor sees them, a chunk at a time and as often as it likes."""

    view: Factorisation
    term: Term
    rows: Rows
    needed: torch.Tensor | None

    def __iter__(self) -> Iterator[Batch]:
        for chunk in self.rows.chunks(self.view.chunk_rows()):
            weights = chunk.weights
            if self.needed is not None:
                weights = usable_rows(self.needed, _is_present(chunk)).double() * (1 if weights is None else weights)
            yield Batch(*self.term.read(*_columns(self.view, chunk)[:2]), weights)

    def expect(self, statistic: Statistic) -> tuple[torch.Tensor, ...]:
        no_rows = Batch(*self.term.read(*_columns(self.view, self.rows[:0])[:2]))  # a rank may have none
        sums = statistic(no_rows, None)
        for batch in self:
            sums = tuple(map(torch.add, sums, statistic(batch, None)))
        self.rows.processes.add(*sums)
        return sums


def _is_present(rows: Rows) -> torch.Tensor:
    assert rows.imputed is not None
    return ~pad(rows.imputed.T, (0, 0, 0, 1))


def _columns(view: Factorisation, rows: Rows) -> Columns:
    is_present = None if rows.imputed is None else _is_present(rows)
    return Columns(view.columns(rows.values), view.context_columns(rows.context), is_present)


def _start_and_train(
    view: Factorisation, terms: list[Term], rows: Rows, validation: Rows | None, recipe: Recipe
) -> History:
    sample = _columns(view, rows.sample(min(_START_ROWS, max(4096, (1 << 26) // len(view)))))
    shown = sample.values if sample.is_present is None else sample.values.where(sample.is_present, torch.nan)
    parts = shown.split(per_chunk(sample.values.shape[1], rows.device))
    steps = torch.cat([grid_steps(part) for part in parts])
    steps[rows.schema.discrete] = 0
    warps = _column_warps(terms, sample.values, steps)
    tasks = []
    for whole in terms:
        if warps is not None and isinstance(whole.factor, NetworkFactor):
            whole.factor.parent_warp.assign(Curve(*(part[whole.parents[:, : whole.slots]] for part in warps)))
        # Blocks of nodes that fit the cache keep the time of a step linear in the number of nodes.
        width = 256 * (whole.factor.cost + whole.parents.shape[1] + view.layout.context_size)
        blocks = spans(len(whole.nodes), per_chunk(width, rows.device, 1 << 20))
        for term in whole.split([block.stop - block.start for block in blocks]):
            tasks.append(_started(term, steps, sample, recipe.skips_imputed))
    tasks = [task for task in tasks if list(task.term.factor.parameters())]
    processes, rows = rows.processes, rows.resident
    if (validation is None and min(rows.count, len(rows) * 10) < _FEWEST_TO_TRAIN) or recipe.training.max_steps == 0:
        return []
    if validation is None:
        rows, validation = hold_out(rows, torch.Generator(rows.device).manual_seed(recipe.seed))
    count = rows.count
    if processes.size > 1:  # every rank starts from the same state, and then trains on its own part of the rows
        for tensor in (own for term in terms for own in term.factor.tensors().values() if own.is_floating_point()):
            processes.add(tensor.mul_(processes.rank == 0))
        rows = rows[rows.row_weights > 0]
        rows = rows[processes.rank % len(rows) :: processes.size]
    cumulative = None if rows.weights is None else rows.weights.cumsum(0)

    def draw(size: int) -> Columns:
        if recipe.source is not None:
            return _columns(view, recipe.source(size))
        # One row from each of `size` equal strata: every row once, if that is how many there are.
        points = torch.rand(size, dtype=torch.float64, device=rows.device, generator=generator(rows.device))
        points = (points + torch.arange(size, device=rows.device)) * (rows.count / size * (1 - 1e-12))
        return _columns(view, rows[points.long() if cumulative is None else torch.searchsorted(cumulative, points)])

    held_out = _columns(view, validation.sample(2 * MAX_HELD_OUT))
    return train(
        tasks, Source(draw, count, recipe.source is not None, processes), held_out, recipe.training, recipe.began
    )


def _column_warps(terms: list[Term], columns: torch.Tensor, steps: torch.Tensor) -> Curve | None:
    """The warp of each dequantised column, if any factor reads its parents through them."""
    if not any(term.slots and isinstance(term.factor, NetworkFactor) for term in terms):
        return None
    blocks = (columns + steps[:, None] * (uniform(columns) - 0.5)).split(per_chunk(4096, steps.device))
    return Curve(*map(torch.cat, zip(*(fit_transform(block)[0] for block in blocks), strict=True)))


def _started(term: Term, steps: torch.Tensor, sample: Columns, skips_imputed: bool) -> Task:
    """Give some nodes their closed-form start, and return the task of training them."""
    jitter = steps[torch.cat([term.nodes[:, None], term.parents[:, : term.slots]], 1), None]
    # Neither noise nor imputed cells may blur an exact linear relation.
    if sample.is_present is None:
        task = Task(term, jitter * ~_is_exact(term, sample, 1)[:, None, None] if jitter.any() else None)
        term.factor.start(Batch(*task.read(sample)))
        return task
    needed = needed_cells(term, sample.is_present)
    is_exact = _is_exact(term, sample, usable_rows(needed, sample.is_present)[:, None])[:, None]
    task = Task(term, jitter * ~is_exact[:, None], needed.where(is_exact | skips_imputed, len(sample.values) - 1))
    start_on_usable_rows(term, Batch(*task.read(sample)), usable_rows(task.needed, sample.is_present))  # type: ignore[arg-type]
    return task


def _is_exact(term: Term, sample: Columns, usable: torch.Tensor | int) -> torch.Tensor:
    value, given = term.read(sample.values, sample.context)
    columns = torch.cat([value.new_ones(len(value), 1, value.shape[1]), given.inputs, value[:, None]], 1).double()
    return regress((columns * usable) @ columns.mT, shrink=True)[1] <= (2 * SMALLEST_SCALE) ** 2
