"""What `fit` was asked for, and the single model that answers it."""

from dataclasses import dataclass
from typing import Literal

from ..data.rows import Rows
from ..information.penalties import Penalty
from ..models.density import TreeDensity
from ..search.constraints import Constraints
from ..structure import Structure
from .factors import Recipe
from .gaps import fit_model
from .learning import Learned, learn


@dataclass(frozen=True)
class Request:
    """What `fit` was asked for, beyond the recipe for the factors."""

    structure: Structure | None
    max_parents: int | Literal["auto"]
    penalty: Penalty
    constraints: Constraints | None
    components: int | Literal["auto"] = 1
    discrete_factor: Literal["auto", "table", "logistic"] = "table"


def learned(rows: Rows, validation: Rows | None, recipe: Recipe, request: Request) -> Learned:
    if request.structure is not None:
        return Learned(request.structure, None)
    return learn(rows, validation, recipe, request.max_parents, request.penalty, request.constraints)


def fit_single(rows: Rows, validation: Rows | None, recipe: Recipe, request: Request) -> TreeDensity:
    structure, counts, filled = learned(rows, validation, recipe, request)
    return fit_model(structure, rows, validation, recipe, counts, filled)
