"""Choosing the number of parents by held-out likelihood."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.rows import Rows
from ..factors.gaussian import LinearGaussian
from ..information.penalties import Penalty
from ..search.constraints import Constraints, complexity
from ..structure import Structure
from .factors import Recipe, fit_factors
from .gaps import completed
from .preparation import hold_out
from .structure import pose

LADDER = (1, 2, 4, 8, 16)
_FEWEST_ROWS = 20


class Point(NamedTuple):
    """One model on the curve that trades complexity against fit."""

    max_parents: int
    complexity: int
    """Free parameters, counted as for tables and linear Gaussians."""
    weight: float
    """The structure's mutual information on the training rows, in nats."""
    held_out: float
    """The mean log-density of the held-out rows."""
    structure: Structure


def split(rows: Rows, validation: Rows | None, seed: int) -> tuple[Rows, Rows]:
    """Rows to fit and rows to score, with nothing in common."""
    if validation is not None:
        return rows.resident, validation
    rows, validation = hold_out(rows.resident, torch.Generator(rows.device).manual_seed(seed))
    assert rows.weights is not None
    rows = rows[rows.weights > 0]
    return replace(rows, weights=None) if (rows.weights == 1).all() else rows, validation  # type: ignore[union-attr]


def curve(
    rows: Rows,
    validation: Rows,
    limits: Iterable[int],
    recipe: Recipe,
    penalty: Penalty,
    constraints: Constraints | None,
) -> Iterator[tuple[Point, Tensor]]:
    """A point for each of the increasing `limits`, with its score on each held-out row."""
    problem, counts = pose(rows, recipe, penalty, constraints)
    validation, previous, scores = validation.sample(1 << 16), None, None
    validation = completed(validation, recipe, rows) if validation.has_missing else validation
    for limit in limits:
        structure = problem.solve(limit, recipe.seed, previous if previous and previous.max_parents > 1 else None)
        if scores is None or structure != previous:
            model = fit_factors(structure, rows, validation, recipe, counts)
            scores = model.factorisation().log_prob(validation.values, validation.context).double()
        weight = float(problem.scores.totals(structure)[0])
        yield (Point(limit, complexity(structure, rows.schema), weight, float(scores.mean()), structure), scores)
        previous = structure


def is_better(scores: Tensor, rival: Tensor, leeway: float) -> bool:
    """Whether the held-out `scores` beat the `rival` ones, given a start of `leeway` standard errors."""
    gains = (scores - rival).nan_to_num()
    if leeway < 0 and not gains.sum() > 0:
        return False
    bound = gains.abs().quantile(0.99, interpolation="lower")  # one wild row must not decide
    gains = gains.clamp(-bound, bound) if bound > 0 else gains
    return bool(gains.sum() > -leeway * (gains.var(correction=0) * len(gains)).sqrt())


def choose_max_parents(
    rows: Rows, validation: Rows | None, recipe: Recipe, penalty: Penalty, constraints: Constraints | None
) -> tuple[int, Structure | None]:
    """Double the limit until the held-out rows clearly lose by it, or no node can use more parents.

    Trained factors are judged by their closed-form start. That start is blind to curved links, so for
    them a larger structure is preferred unless it is worse by two standard errors. The chosen
    structure comes back too, as a start for the search on all the rows.
    """
    least = 1 if constraints is None else max(1, constraints.smallest(rows.schema, len(rows.schema)).max_parents)
    if validation is None and rows.count < _FEWEST_ROWS:
        return least, None
    trial = recipe.untrained
    limits = [least, *(limit for limit in LADDER if limit > least)]
    points = curve(*split(rows, validation, recipe.seed), limits, trial, penalty, constraints)
    leeway = 2 if len(rows.schema.continuous) and recipe.family is not LinearGaussian else 0
    chosen, best = next(points)
    for point, scores in points:
        if is_better(scores, best, leeway):
            chosen, best = point, scores if is_better(scores, best, 0) else best
        if point.structure.max_parents < point.max_parents or point.max_parents > 4 * chosen.max_parents:
            break
    return chosen.max_parents, chosen.structure if chosen.structure.max_parents > 1 else None
