"""Fitting the factors to rows that have gaps."""

from dataclasses import replace

from ..data.rows import Rows
from ..evaluation.table_form import holds_only_tables
from ..information.counts import PairCounts
from ..information.edges import edge_gains
from ..models.density import TreeDensity
from ..randomness import seeded
from ..search.spanning import spanning_forest
from ..structure import Structure
from .completion import direct_query, from_model, from_own_columns
from .expectation import maximise
from .factors import Recipe, fit_factors

_MAX_ROUNDS = 6
_PROGRESS = 0.01  # nats a row, for each variable that has gaps
_FEW = 0.035  # the share of a column's cells
_COPIES, _COPIED_CELLS = 4, 1 << 24


def fit_model(
    structure: Structure,
    rows: Rows,
    validation: Rows | None,
    recipe: Recipe,
    counts: PairCounts | None = None,
    filled: Rows | None = None,
) -> TreeDensity:
    """Fit the factors to any rows. `filled` is a completion of them to start from, if there is one.

    With gaps, each node is first fitted where its family is present. EM then brings in every other row:
    exactly for tables and linear Gaussians, and otherwise on draws of the gaps.
    """
    if not rows.has_missing:
        validation = (
            completed(validation, recipe, rows.resident) if validation and validation.has_missing else validation
        )
        return fit_factors(structure, rows, validation, recipe, counts)
    whole, rows = rows, rows.resident
    with seeded(recipe.seed):
        if filled is None:
            is_network = rows.has_missing and structure.max_parents > 1
            filled = completed(rows, recipe) if is_network else from_own_columns(rows, rows)
        held_out = validation and from_own_columns(validation, rows)
        model = fit_factors(structure, filled, held_out, _first_round(recipe, rows))
        view = model.factorisation()
        if (view.is_linear or holds_only_tables(view)) and (not rows.has_missing or direct_query(view, rows)):
            maximise(view, whole, recipe.smoothing)
            return model
        if not (structure.edges or has_few_gaps(rows)):  # the cells present are all that there is to know
            return model
        copies = max(1, min(_COPIES, _COPIED_CELLS // rows.values.numel()))
        for _ in range(_MAX_ROUNDS):
            filled = from_model(view, rows, filled, copies) if rows.has_missing else filled
            if validation is not None and held_out is not None:
                held_out = from_model(view, validation, held_out, 1) if validation.has_missing else validation
            model = fit_factors(structure, filled, held_out, recipe)
            if has_few_gaps(rows):
                break
            sample, earlier, view = filled.sample(8192), view, model.factorisation()
            before, after = (own.log_prob(sample.values, sample.context) for own in (earlier, view))
            if (
                not (after - before).clamp(-20, 20).mean() > _PROGRESS * rows.summary.has_missing.sum()
                or recipe.is_late
            ):
                break
    return model


def completed(rows: Rows, recipe: Recipe, training: Rows | None = None) -> Rows:
    """`rows`, with their gaps drawn from a tree that is fitted to them, or to other `training` rows."""
    training, rows = training or rows, rows.resident
    with seeded(recipe.seed):
        gains = edge_gains(training, recipe.estimator, "auto").gains
        filled = from_own_columns(training.resident, training.resident)
        tree = fit_factors(spanning_forest(gains, 0.0), filled, None, _first_round(recipe, training.resident))
        return from_model(tree.factorisation(), rows, filled, 1)


def has_few_gaps(rows: Rows) -> bool:
    """Whether so few cells of any column are missing that rough draws of them cannot move the fit."""
    return not rows.has_missing or bool(rows.values.isnan().sum(0).max() < _FEW * len(rows))


def _first_round(recipe: Recipe, rows: Rows) -> Recipe:
    recipe = recipe.untrained if has_few_gaps(rows) else recipe
    # Without smoothing, a table could rule out for ever what only the incomplete rows show.
    return replace(recipe, skips_imputed=True, smoothing=recipe.smoothing or None)
