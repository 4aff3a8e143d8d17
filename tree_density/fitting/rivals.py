"""Choosing among a single network, mixtures and logistic factors."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ..data.rows import Rows
from ..models.density import TreeDensity
from ..randomness import seeded
from ..structure import Structure
from .clusters import find_clusters, fit_given_labels
from .factors import Recipe
from .gaps import fit_model
from .logistic import wants_logistic
from .mixtures import LADDER, decoded, fit_mixture, polished, structure_given, without_gaps
from .request import Request, fit_single, learned
from .selection import is_better, split

_FEWEST_ROWS, _FEWEST_TO_DECODE = 40, 500
_SMALL_CELLS = 1 << 17
_LARGE_GAIN = 0.01  # nats a variable


class _Candidate(NamedTuple):
    model: TreeDensity
    scores: Tensor
    refit: Callable[[], TreeDensity]
    """The same kind of model on all the rows."""


def fit_request(rows: Rows, validation: Rows | None, recipe: Recipe, request: Request) -> TreeDensity:
    is_logistic, is_discrete = request.discrete_factor == "logistic", not len(rows.schema.continuous)
    if is_logistic and not is_discrete:
        recipe = replace(recipe, discrete_factor="logistic")
    model = None
    if request.components == 1 and not (is_discrete and is_logistic):
        model = fit_single(rows, validation, recipe, request)
        if (
            request.discrete_factor != "auto"
            or recipe.smoothing is not None
            or not wants_logistic(model, rows.resident, request)
        ):
            return model
    with seeded(recipe.seed):
        if model is not None or request.components == "auto":
            return best_of_rivals(rows.resident, validation, recipe, request, model)
        return fit_mixture(rows.resident, validation, recipe, request, request.components)


def best_of_rivals(
    rows: Rows, validation: Rows | None, recipe: Recipe, request: Request, fitted: TreeDensity | None
) -> TreeDensity:
    """Fit the single network and its rivals on some of the rows, and keep the best on the rest.

    `fitted` is the single network on all the rows, if there already is one.
    """
    plain = replace(request, components=1)
    if validation is None and rows.count < _FEWEST_ROWS:
        return fit_single(rows, None, recipe, plain)
    train, held_out = split(rows, validation, recipe.seed)
    filled, checks = without_gaps(train, held_out, recipe)
    assert checks is not None
    checks = checks.sample(1 << 14)

    def scored(model: TreeDensity, refit: Callable[[], TreeDensity]) -> _Candidate:
        return _Candidate(model, model.factorisation().log_prob(checks.values, checks.context).double(), refit)

    is_discrete, rivals = not len(rows.schema.continuous), []
    decodes = is_discrete and request.discrete_factor != "table" and train.count >= _FEWEST_TO_DECODE
    structure, counts, searched = learned(train, held_out, recipe, plain)
    tries_few = request.components == "auto" and (not decodes or train.values.numel() < _SMALL_CELLS)
    start = _best_start(structure, filled, checks, recipe, request) if tries_few else None
    if start is None and not decodes and validation is None:
        return fit_single(rows, None, recipe, plain)
    if fitted is not None and validation is not None:  # it has not seen the held-out rows
        single = fitted
    else:
        single = fit_model(structure, train, held_out, recipe, counts, searched)
    best = scored(single, lambda: fitted or fit_single(rows, None, recipe, plain))
    if start is not None:
        own = replace(recipe, components=start.components)
        mixture = polished(start, train, filled, checks, own)
        rivals.append(scored(mixture, lambda: polished(mixture, rows, without_gaps(rows, None, recipe)[0], None, own)))
    if decodes and not recipe.is_late:
        model = decoded(train, filled, checks, recipe, request)
        rivals.append(scored(model, lambda: model))  # its training needs held-out rows in any case
    for rival in rivals:
        best = rival if _wins(rival.scores, best.scores, rows) else best
    return best.model if validation is not None or recipe.is_late else best.refit()


def _wins(scores: Tensor, simpler: Tensor, rows: Rows) -> bool:
    """Whether the gain is beyond a standard error, or else too large to pass over for the sake of simplicity."""
    return is_better(scores, simpler, -1) or is_better(scores - _LARGE_GAIN * len(rows.schema), simpler, -1e-9)


def _best_start(structure: Structure, rows: Rows, checks: Rows, recipe: Recipe, request: Request) -> TreeDensity | None:
    """Double the components while their closed-form starts score better than the last."""
    quick = recipe.untrained

    def scored(model: TreeDensity) -> tuple[TreeDensity, Tensor]:
        return model, model.factorisation().log_prob(checks.values, checks.context).double()

    limit = request.max_parents if request.max_parents != "auto" else max(1, structure.max_parents)
    best, last, kept = scored(fit_model(structure, rows, None, quick))[1], None, None
    for count in LADDER:
        if recipe.is_late or count > rows.count / 10:
            break
        own = replace(quick, components=count)
        labelled = find_clusters(rows, own)
        if limit <= 1 or not len(rows.schema.continuous) or count in LADDER[:3:2]:  # other searches are dear
            structure = structure_given(rows, labelled, own, replace(request, max_parents=limit))
        model, scores = scored(fit_given_labels(structure, labelled, None, own))
        if _wins(scores, best, rows):
            best, kept = scores, model
        elif last is not None and not _wins(scores, last, rows):
            break
        last = scores
    return kept
