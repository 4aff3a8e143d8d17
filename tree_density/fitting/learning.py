"""Learning a structure from rows, with or without gaps."""

from dataclasses import replace
from typing import Literal, NamedTuple

from ..data.rows import Rows
from ..information.counts import PairCounts
from ..information.penalties import Penalty
from ..randomness import seeded
from ..search.constraints import Constraints
from ..structure import Structure
from .completion import from_model
from .factors import Recipe, fit_factors
from .gaps import completed, has_few_gaps
from .selection import choose_max_parents
from .structure import pose

_SEARCHES = 3


class Learned(NamedTuple):
    structure: Structure
    counts: PairCounts | None
    """Of the discrete pairs, if the factors can reuse them."""
    filled: Rows | None = None
    """The completion that the search last saw."""


def learn(
    rows: Rows,
    validation: Rows | None,
    recipe: Recipe,
    max_parents: int | Literal["auto"],
    penalty: Penalty,
    constraints: Constraints | None,
) -> Learned:
    if constraints is not None and max_parents != "auto":
        constraints.smallest(rows.schema, max_parents)  # refuses contradictions before the long work

    def search(own: Rows) -> Learned:
        limit, start = max_parents, None
        if limit == "auto":
            limit, start = rows.processes.first(choose_max_parents(own, validation, recipe, penalty, constraints))
        problem, counts = pose(own, recipe, penalty, constraints)
        return Learned(rows.processes.first(problem.solve(limit, recipe.seed, start)), counts)

    if not rows.has_missing or (max_parents in (0, 1) and (constraints is None or constraints.is_local)):
        return search(rows)
    # Structural EM: few rows hold a whole large family, so its information is read from completed rows.
    # A tree's draws hide part of what a tree lacks, and each network's draws then show more of it.
    filled = completed(rows, recipe)
    structure = search(filled).structure
    quick = replace(recipe.untrained, skips_imputed=True)
    for _ in range(_SEARCHES - 1):
        if structure.max_parents <= 1 or has_few_gaps(rows.resident) or rows.processes.first(recipe.is_late):
            break
        with seeded(recipe.seed):
            redrawn = from_model(fit_factors(structure, filled, None, quick).factorisation(), rows.resident, filled, 1)
        earlier, filled, structure = structure, redrawn, search(redrawn).structure
        if structure == earlier:
            break
    return Learned(structure, None, filled)
