"""Fitting a mixture of a given size."""

from dataclasses import replace

from ..data.rows import Rows
from ..factors.gaussian import LinearGaussian
from ..models.density import TreeDensity
from ..structure import Structure
from .clusters import climb, find_clusters, fit_given_labels, labels_of, relabelled
from .completion import from_model
from .factors import Recipe
from .gaps import completed, has_few_gaps
from .logistic import fit_logistic, logistic_structure
from .request import Request, learned
from .structure import pose

LADDER = (2, 4, 8, 16, 32)
"""The sizes that `"auto"` tries by EM. A larger mixture of discrete variables decodes its components."""


def fit_mixture(rows: Rows, validation: Rows | None, recipe: Recipe, request: Request, components: int) -> TreeDensity:
    filled, held_out = without_gaps(rows, validation, recipe)
    is_large = components > LADDER[-1] and request.discrete_factor == "auto"
    if not len(rows.schema.continuous) and (is_large or request.discrete_factor == "logistic"):
        return decoded(rows, filled, held_out, recipe, request)
    if request.max_parents == "auto":
        request = replace(request, max_parents=max(1, learned(filled, held_out, recipe, request).structure.max_parents))
    recipe = replace(recipe, components=components)
    labelled = find_clusters(filled, recipe, restarts=3)
    start = fit_given_labels(structure_given(filled, labelled, recipe, request), labelled, None, recipe.untrained)
    return polished(start, rows, filled, held_out, recipe)


def without_gaps(rows: Rows, validation: Rows | None, recipe: Recipe) -> tuple[Rows, Rows | None]:
    if validation is not None and validation.has_missing:
        validation = completed(validation, recipe, rows)
    return completed(rows, recipe) if rows.has_missing else rows, validation


def structure_given(rows: Rows, labelled: Rows, recipe: Recipe, request: Request) -> Structure:
    if request.structure is not None:
        return request.structure
    assert request.max_parents != "auto"
    single = replace(recipe, components=1)
    return pose(rows, single, request.penalty, request.constraints, labels_of(labelled))[0].solve(
        request.max_parents, recipe.seed
    )


def polished(model: TreeDensity, rows: Rows, filled: Rows, validation: Rows | None, recipe: Recipe) -> TreeDensity:
    """EM from `model`, with the gaps drawn afresh in each round, and with training in the last."""
    is_solved = not len(rows.schema.continuous) or (recipe.family is LinearGaussian and not len(rows.schema.discrete))
    is_solved &= recipe.discrete_factor == "table" and (rows.context is None or not len(rows.schema.discrete))
    rounds = 6 if rows.has_missing and is_solved else 1 if is_solved else 2
    for number in range(rounds):
        if rows.has_missing and (number + 1 == rounds or not has_few_gaps(rows)):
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


def decoded(rows: Rows, filled: Rows, validation: Rows | None, recipe: Recipe, request: Request) -> TreeDensity:
    """Logistic factors, and for a mixture a decoder. With gaps, a second fit sees the first one's draws."""
    for number in range(1 + rows.has_missing):
        structure = request.structure
        if structure is None and request.max_parents == 1 and request.components != 1:
            # The one edge of a node should go to what the components leave unexplained.
            count = max(2, min(16, int(rows.count // 1000), 16 if request.components == "auto" else request.components))
            labelled = find_clusters(filled, replace(recipe, components=count))
            structure = structure_given(filled, labelled, recipe, replace(request, penalty="none"))
        elif structure is None:
            structure = logistic_structure(filled, recipe, request)
        model = fit_logistic(structure, filled, validation, recipe, request.components)
        if number or not rows.has_missing or recipe.is_late:
            break
        filled = from_model(model.factorisation(), rows, filled, 1)
    return model
