"""Fitting a mixture of a given size, and choosing the size."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from torch import Tensor

from ..data.rows import Rows
from ..factors.gaussian import LinearGaussian
from ..information.pairs import Penalty
from ..models.density import TreeDensity
from ..search.constraints import Constraints
from ..structure import Structure
from ..tensors import seeded
from .clusters import climb, find_clusters, fit_given_labels, labels_of, relabelled
from .completion import from_model
from .factors import Recipe
from .gaps import completed, fit_model, has_few_gaps
from .learning import Learned, learn
from .logistic import fit_logistic, logistic_structure, wants_logistic
from .selection import is_better, split
from .structure import pose

LADDER = (2, 4, 8, 16, 32)
"""The sizes that `"auto"` tries by EM. A larger mixture of discrete variables decodes its components."""
_FEWEST_ROWS, _FEWEST_TO_DECODE = 40, 500
_SMALL_CELLS = 1 << 17
_LARGE_GAIN = 0.01  # nats a variable


@dataclass(frozen=True)
class Request:
    """What `fit` was asked for, beyond the recipe for the factors."""

    structure: Structure | None
    max_parents: int | Literal["auto"]
    penalty: Penalty
    constraints: Constraints | None
    components: int | Literal["auto"] = 1
    discrete_factor: Literal["auto", "table", "logistic"] = "table"


class _Candidate(NamedTuple):
    model: TreeDensity
    scores: Tensor
    refit: Callable[[], TreeDensity]
    """The same kind of model on all the rows."""


def fit_request(rows: Rows, validation: Rows | None, recipe: Recipe, request: Request) -> TreeDensity:
    is_discrete = not len(rows.schema.continuous)
    if request.discrete_factor == "logistic" and not is_discrete:
        recipe = replace(recipe, discrete_factor="logistic")
    if request.components == 1 and not (is_discrete and request.discrete_factor == "logistic"):
        model = _single(rows, validation, recipe, request)
        if request.discrete_factor != "auto" or not wants_logistic(
            model, rows.resident, request.structure, request.max_parents
        ):
            return model
    rows = rows.resident
    with seeded(recipe.seed, rows.device):
        if request.components == "auto" or (request.components == 1 and request.discrete_factor == "auto"):
            return _choose(rows, validation, recipe, request)
        filled, held_out = _filled(rows, validation, recipe)
        is_large = request.components > LADDER[-1] and request.discrete_factor == "auto"
        if is_discrete and (is_large or request.discrete_factor == "logistic"):
            return _decoded(rows, filled, held_out, recipe, request)
        recipe = replace(recipe, components=request.components)
        limit = request.max_parents
        if limit == "auto" and request.structure is None:
            single = learn(
                filled, held_out, replace(recipe, components=1), "auto", request.penalty, request.constraints
            )
            limit = max(1, single.structure.max_parents)
        labelled = find_clusters(filled, recipe, restarts=3)
        structure = _structure_given(filled, labelled, recipe, replace(request, max_parents=limit))
        return _polished(fit_given_labels(structure, labelled, None, recipe.untrained), rows, filled, held_out, recipe)


def _structure(rows: Rows, validation: Rows | None, recipe: Recipe, request: Request) -> Learned:
    if request.structure is not None:
        return Learned(request.structure, None)
    return learn(rows, validation, recipe, request.max_parents, request.penalty, request.constraints)


def _single(rows: Rows, validation: Rows | None, recipe: Recipe, request: Request) -> TreeDensity:
    structure, counts, filled = _structure(rows, validation, recipe, request)
    return fit_model(structure, rows, validation, recipe, counts, filled)


def _filled(rows: Rows, validation: Rows | None, recipe: Recipe) -> tuple[Rows, Rows | None]:
    if validation is not None and validation.has_gaps:
        validation = completed(validation, recipe, rows)
    return completed(rows, recipe) if rows.has_gaps else rows, validation


def _structure_given(rows: Rows, labelled: Rows, recipe: Recipe, request: Request) -> Structure:
    if request.structure is not None:
        return request.structure
    assert request.max_parents != "auto"
    single = replace(recipe, components=1)
    return pose(rows, single, request.penalty, request.constraints, labels_of(labelled))[0].solve(
        request.max_parents, recipe.seed
    )


def _polished(model: TreeDensity, rows: Rows, filled: Rows, validation: Rows | None, recipe: Recipe) -> TreeDensity:
    """EM from `model`, with the gaps drawn afresh in each round, and with training in the last."""
    is_solved = not len(rows.schema.continuous) or (recipe.family is LinearGaussian and not len(rows.schema.discrete))
    is_solved &= recipe.discrete_factor == "table" and (rows.context is None or not len(rows.schema.discrete))
    rounds = 6 if rows.has_gaps and is_solved else 1 if is_solved else 2
    for number in range(rounds):
        if rows.has_gaps and (number + 1 == rounds or not has_few_gaps(rows)):
            filled = from_model(model.factorisation(), rows, filled, 1)
        if is_solved:
            model = climb(model, filled, recipe, 30 // rounds)[0]
            continue
        view, is_last = model.factorisation(), number + 1 == rounds or recipe.is_late
        held_out = relabelled(view, validation, is_soft=False, copies=1)[0] if validation and is_last else None
        labelled = relabelled(view, filled, is_soft=False, copies=4 if is_last else 1)[0]
        model = fit_given_labels(model.structure, labelled, held_out, recipe if is_last else recipe.untrained)
        if is_last:
            break
    return model


def _decoded(rows: Rows, filled: Rows, validation: Rows | None, recipe: Recipe, request: Request) -> TreeDensity:
    """Logistic factors, and for a mixture a decoder. With gaps, a second fit sees the first one's draws."""
    for number in range(1 + rows.has_gaps):
        structure = request.structure
        if structure is None and request.max_parents == 1 and request.components != 1:
            # The one edge of a node should go to what the components leave unexplained.
            count = max(2, min(16, int(rows.count // 1000), 16 if request.components == "auto" else request.components))
            labelled = find_clusters(filled, replace(recipe, components=count))
            structure = _structure_given(filled, labelled, recipe, replace(request, penalty="none"))
        elif structure is None:
            structure = logistic_structure(filled, recipe, request.max_parents, request.penalty, request.constraints)
        model = fit_logistic(structure, filled, validation, recipe, request.components)
        if number or not rows.has_gaps or recipe.is_late:
            break
        filled = from_model(model.factorisation(), rows, filled, 1)
    return model


def _choose(rows: Rows, validation: Rows | None, recipe: Recipe, request: Request) -> TreeDensity:
    """Fit the single network and its rivals on some of the rows, and keep the best on the rest."""
    plain = replace(request, components=1)
    if validation is None and rows.count < _FEWEST_ROWS:
        return _single(rows, None, recipe, plain)
    train, held_out = split(rows, validation, recipe.seed)
    filled, checks = _filled(train, held_out, recipe)
    assert checks is not None
    checks = checks.sample(1 << 14)

    def scored(model: TreeDensity, refit: Callable[[], TreeDensity]) -> _Candidate:
        return _Candidate(model, model.factorisation().log_prob(checks.values, checks.context).double(), refit)

    is_discrete, rivals = not len(rows.schema.continuous), []
    decodes = is_discrete and request.discrete_factor != "table" and train.count >= _FEWEST_TO_DECODE
    structure, counts, searched = _structure(train, held_out, recipe, plain)
    tries_few = request.components == "auto" and (not decodes or train.values.numel() < _SMALL_CELLS)
    start = _best_start(structure, filled, checks, recipe, request) if tries_few else None
    if start is None and not decodes and validation is None:
        return _single(rows, None, recipe, plain)
    single = fit_model(structure, train, held_out, recipe, counts, searched)
    best = scored(single, lambda: _single(rows, None, recipe, plain))
    if start is not None:
        own = replace(recipe, components=start.components)
        mixture = _polished(start, train, filled, checks, own)
        rivals.append(scored(mixture, lambda: _polished(mixture, rows, _filled(rows, None, recipe)[0], None, own)))
    if decodes and not recipe.is_late:
        decoded = _decoded(train, filled, checks, recipe, request)
        rivals.append(scored(decoded, lambda: decoded))  # its training needs held-out rows in any case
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
            structure = _structure_given(rows, labelled, own, replace(request, max_parents=limit))
        model, scores = scored(fit_given_labels(structure, labelled, None, own))
        if _wins(scores, best, rows):
            best, kept = scores, model
        elif last is not None and not _wins(scores, last, rows):
            break
        last = scores
    return kept
