"""The public ways from rows to a model."""

import math
import time
from collections.abc import Iterable
from numbers import Real
from typing import Any, Literal

import torch

from ..data.processes import ProcessGroup
from ..data.reading import read_rows
from ..factors.base import Factor
from ..information.penalties import Penalty, charge_for
from ..models.density import TreeDensity, checked_components, rebuild
from ..models.grouping import continuous_family
from ..schema import Discrete
from ..search.constraints import Constraints
from ..structure import Structure, as_structure
from ..tensors import own_precision, whole_number
from .factors import Recipe
from .gaps import completed
from .learning import learn
from .request import Request
from .rivals import fit_request
from .selection import LADDER, Point, curve, split
from .training import Training


def fit(
    x: Any,
    *,
    max_parents: int | Literal["auto"] = 1,
    factor: str | type[Factor] = "flow",
    components: int | Literal["auto"] = 1,
    discrete: Discrete = None,
    discrete_factor: Literal["auto", "table", "logistic"] = "auto",
    structure: Any = None,
    constraints: Constraints | None = None,
    penalty: Penalty = "auto",
    smoothing: float | None = None,
    context: Any = None,
    weights: Any = None,
    validation: Any = None,
    training: Training | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    distributed: Any = False,
) -> TreeDensity:
    """Learn a structure, and fit its factors to minimise the cross-entropy of the rows.

    It leaves `x` and torch's global state, the random stream included, as they were.

    Args:
        x: A (rows, variables) tensor, array, memory map or sparse matrix, or a re-iterable source of
            batches. NaN marks a gap, and no row is dropped.
        max_parents: The most parents a node may have: 1 is a tree. `"auto"` chooses by held-out likelihood.
        factor: The family of the continuous nodes: `"flow"`, `"neural"` (Gaussians whose mean and
            scale are networks), `"gaussian"` (linear, in closed form) or a subclass of `Factor`.
        components: The size of a mixture, or `"auto"` to choose it by held-out likelihood.
        discrete_factor: For discrete nodes with discrete parents: `"table"` or `"logistic"`. `"auto"` tries
            logistic factors on discrete rows where tables would be too large.
        discrete: The columns that hold codes 0..K-1, or a mapping from each to its K. By default,
            every column of integer or bool data, and float columns of repeated whole numbers from 0 to 20.
        structure: A `Structure`, `(parent, child)` pairs or a networkx graph, to use as it is.
        constraints: Limits on the learned structure.
        penalty: `"auto"` keeps an edge if it is expected to gain on new rows, allowing for how many pairs were
            compared. `"aic"` and `"bic"` charge for its degrees of freedom, and `"none"` keeps every edge.
        smoothing: Pseudo-counts for each table cell; 0 is maximum likelihood. By default each table
            chooses its own by leave-one-out likelihood.
        context: (rows, c) values that every factor also sees. `model(c)` is then f(x | c).
        weights: Row weights. Whole numbers are counts. Others are relative, and are rescaled to sum
            to their effective sample size.
        validation: Rows for early stopping and `"auto"`, or `(rows, their context)`. By default they
            are split off `x`.
        training: Limits and settings for gradient training.
        device: Where to work and to put the model. By default, where `x` is.
        seed: The same seed gives the same model.
        distributed: `True`, or a process group, to fit the shards `x` of all its ranks together.

    Example:
        >>> x = torch.randn(500, 3).cumsum(1)
        >>> fit(x, factor="gaussian").structure
        Structure(3 variables: 1 -> 0, 1 -> 2)
    """
    recipe = make_recipe(factor, penalty, smoothing, training, seed)
    check_search(max_parents, constraints, structure)
    if components != "auto" and not isinstance(components, str):
        checked_components(components)
    elif components != "auto":
        raise ValueError(f'components must be a whole number or "auto", not {components!r}')
    if discrete_factor not in ("auto", "table", "logistic"):
        raise ValueError(f'discrete_factor must be "auto", "table" or "logistic", not {discrete_factor!r}')
    rows, held_out = read_rows(
        x, discrete, weights, context, validation, device, processes := ProcessGroup.of(distributed, device)
    )
    structure = None if structure is None else as_structure(structure, len(rows.schema))
    request = Request(structure, max_parents, penalty, constraints, components, discrete_factor)
    with own_precision(rows.device):
        model = fit_request(rows, held_out, recipe, request)
    if processes.size > 1:
        state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        model = rebuild(*processes.first((model.description(), state)), recipe.family).to(rows.device)
    return model


def learn_structure(
    x: Any,
    *,
    max_parents: int | Literal["auto"] = 1,
    factor: str | type[Factor] = "flow",
    components: int | Literal["auto"] = 1,
    discrete: Discrete = None,
    constraints: Constraints | None = None,
    penalty: Penalty = "auto",
    smoothing: float | None = None,
    context: Any = None,
    weights: Any = None,
    validation: Any = None,
    training: Training | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
) -> Structure:
    """The structure that `fit` would learn with the same options. It fits factors only where they decide that."""
    if components != 1:
        return fit(**locals()).structure
    recipe = make_recipe(factor, penalty, smoothing, training, seed)
    check_search(max_parents, constraints)
    rows, held_out = read_rows(x, discrete, weights, context, validation, device)
    with own_precision(rows.device):
        return learn(rows, held_out, recipe, max_parents, penalty, constraints).structure


def trade_off(
    x: Any,
    max_parents: Iterable[int] = (0, *LADDER),
    *,
    factor: str | type[Factor] = "flow",
    discrete: Discrete = None,
    constraints: Constraints | None = None,
    penalty: Penalty = "auto",
    smoothing: float | None = None,
    context: Any = None,
    weights: Any = None,
    validation: Any = None,
    training: Training | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
) -> list[Point]:
    """Fit a model for each limit in `max_parents`, and give its complexity, weight and held-out score.

    The options are those of `fit`. Limits too small for the required arrows are left out.
    """
    recipe = make_recipe(factor, penalty, smoothing, training, seed)
    check_search(1, constraints)
    limits = sorted({whole_number(limit, "max_parents") for limit in max_parents})
    rows, held_out = read_rows(x, discrete, weights, context, validation, device)
    if held_out is None and rows.count < 2:
        raise ValueError("there are too few rows to hold some out; pass validation=")
    if constraints is not None:
        least = constraints.smallest(rows.schema, max(limits, default=0)).max_parents
        limits = [limit for limit in limits if limit >= least]
    with own_precision(rows.device):
        rows = completed(rows, recipe) if rows.has_missing else rows
        return [point for point, _ in curve(*split(rows, held_out, seed), limits, recipe, penalty, constraints)]


def check_search(max_parents: int | str, constraints: Constraints | None, structure: Any = None) -> None:
    if isinstance(max_parents, str) and max_parents != "auto":
        raise ValueError(f'max_parents must be a whole number or "auto", not {max_parents!r}')
    if max_parents != "auto":
        whole_number(max_parents, "max_parents")
    if not isinstance(constraints, Constraints | None):
        raise TypeError(f"constraints must be a td.Constraints, not {constraints!r}")
    if structure is not None and constraints is not None:
        raise ValueError("a given structure is used as it is, so pass structure or constraints, not both")


def make_recipe(
    factor: str | type[Factor],
    penalty: Penalty,
    smoothing: float | None,
    training: Training | None,
    seed: int,
) -> Recipe:
    """Check the options before any work is done on the data."""
    charge_for(penalty, 1)
    if not (smoothing is None or (isinstance(smoothing, Real) and 0 <= smoothing < math.inf)):
        raise ValueError(f"smoothing must be a number that is not negative, not {smoothing!r}")
    if not isinstance(training, Training | None):
        raise TypeError(f"training must be a td.Training, not {training!r}")
    family = continuous_family(factor)
    return Recipe(family, smoothing, training or Training(), whole_number(seed, "seed"), time.monotonic())
