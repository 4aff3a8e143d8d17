"""The public ways from rows to a model: check the options, select a spec and its structure, then run EM."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch

from ..data.copies import without_repeats
from ..data.processes import ProcessGroup
from ..data.reading import read_rows
from ..data.rows import Rows
from ..data.supply import Supply
from ..devices import when_out_of_memory
from ..factors.base import Factor
from ..information.penalties import Penalty
from ..models.density import TreeDensity, rebuild
from ..randomness import seeded
from ..rules import Rule
from ..schema import Discrete, DomainsArgument, Schema
from ..search.constraints import Constraints, complexity
from ..structure import Structure, as_structure
from ..tensors import own_precision, whole_number
from .em import Estimate, converge
from .expect import draw
from .holdout import can_split
from .initialise import initialise
from .ordered import with_order
from .search import Search
from .select import PARENTS, Judge, select
from .spec import Spec, Training

_SMALLER = (
    "lower Training(batch_size=), max_parents or components, fit fewer columns, "
    "or leave the rows on the host and pass device=, which streams them"
)


def fit(
    x: Any,
    *,
    max_parents: int | Literal["auto"] = 1,
    factor: str | type[Factor] = "flow",
    components: int | Literal["auto"] = 1,
    discrete: Discrete = None,
    domains: DomainsArgument = None,
    discrete_factor: Literal["auto", "table", "logistic", "neural"] = "auto",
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
    rules: Iterable[Rule] = (),
) -> TreeDensity:
    """Learn a structure, and fit its factors to minimise the cross-entropy of the rows.

    It leaves `x` and torch's global state, the random stream included, as they were.

    Args:
        x: A (rows, variables) tensor, array, memory map or sparse matrix, or a re-iterable source of
            batches. NaN marks a missing cell, and no row is dropped.
        max_parents: The most parents a node may have: 1 is a tree. `"auto"` chooses by held-out likelihood.
        factor: The family of the continuous nodes: `"flow"`, `"neural"` (Gaussians whose mean and
            scale are networks), `"gaussian"` (linear, in closed form) or a subclass of `Factor`.
        components: The size of a mixture, or `"auto"` to choose it by held-out likelihood.
        discrete_factor: For discrete nodes with discrete parents: `"table"` or `"logistic"`. `"auto"` tries
            logistic factors on discrete rows where tables would be too large, unless `smoothing` is given.
            Without `discrete` it also tries ordered factors, for codes such as ratings, counts and pixels.
        discrete: The columns that hold codes 0..K-1, or a mapping from each to its K. By default,
            every column of integer or bool data, and float columns of repeated whole numbers from 0 to 20.
            Integers that are negative, or reach 1,024, are numbers on a whole grid.
        domains: A `Domain` for every column, or a mapping from some columns to theirs: bounds, a grid, point masses.
        structure: A `Structure`, `(parent, child)` pairs or a networkx graph, to use as it is.
        constraints: Limits on the learned structure.
        penalty: `"auto"` keeps an edge if it is expected to gain on new rows, allowing for how many pairs were
            compared. `"aic"` and `"bic"` charge for its degrees of freedom, and `"none"` keeps every edge.
        smoothing: Pseudo-counts for each table cell; 0 is maximum likelihood. By default each table
            chooses its own by leave-one-out likelihood.
        context: (rows, c) values that every factor also sees. `model(c)` is then f(x | c).
        weights: Row weights. For discrete rows, whole numbers are counts. Otherwise they are relative, and
            are rescaled to sum to their effective sample size; so are the copies of a continuous row.
        validation: Rows for early stopping and `"auto"`, or `(rows, their context)`. By default they
            are split off `x`.
        training: Limits and settings for gradient training.
        device: Where to work and to put the model. By default, where `x` is.
        seed: The same seed gives the same model.
        distributed: `True`, or a process group, to fit the shards `x` of all its ranks together.
        rules: Linear rules between columns of numbers, as `fit_table` makes them from text.

    Example:
        >>> x = torch.randn(500, 3).cumsum(1)
        >>> fit(x, factor="gaussian").structure
        Structure(3 variables: 1 -> 0, 1 -> 2)
    """
    spec = _checked(locals())
    processes = ProcessGroup.of(distributed, device)
    rows, held_out = read_rows(x, discrete, weights, context, validation, device, processes, domains)
    if rules := list(rules):
        spec, rows, held_out = _under_rules(rules, spec, rows, held_out)
    return fit_rows(spec, rows, held_out)


def _under_rules(rules: list[Rule], spec: Spec, rows: Rows, held_out: Rows | None) -> tuple[Spec, Rows, Rows | None]:
    """The rules' arrows follow any directions that the user gave, and are added to a given structure."""
    size, limits = len(rows.schema), spec.constraints or Constraints()
    earlier = [*limits.required, *itertools.pairwise(limits.order or ())]
    if spec.structure is not None:
        earlier = list(as_structure(spec.structure, size).edges)
    schema = rows.schema.with_rules(
        rules, earlier, rows.values.isnan().float().mean(0).tolist() if rows.has_missing else ()
    )
    if spec.structure is not None:
        spec = replace(spec, structure=Structure.from_edges([*earlier, *schema.arrows], size))
    return spec, *_with_schema(schema, rows, held_out)


def _with_schema(schema: Schema, rows: Rows, held_out: Rows | None) -> tuple[Rows, Rows | None]:
    rows = replace(rows, schema=schema).standing_for(rows.whole)
    return rows, None if held_out is None else replace(held_out, schema=schema)


def fit_rows(spec: Spec, rows: Rows, validation: Rows | None) -> TreeDensity:
    with _job(spec, rows, validation) as (spec, rows, validation):
        estimate = _agreed(select(spec, rows, validation), rows)
        if estimate.is_final and Supply(rows).unseen and not rows.processes.first(spec.is_late):
            estimate = Estimate(estimate.spec, estimate.model)  # it has seen only the sample
        return _agreed(converge(estimate, rows, validation), rows).fitted


def _agreed(estimate: Estimate, rows: Rows) -> Estimate:
    """The first process's choices and model, so that rounding on different hardware cannot part their ways."""
    if rows.processes.size == 1:
        return estimate
    spec, model = estimate.spec, estimate.model
    choices = {name: getattr(spec, name) for name in ("max_parents", "components", "discrete_factor", "width")}
    saved = model and (model.description(), {name: tensor.cpu() for name, tensor in model.state_dict().items()})
    choices, structure, saved, is_final = rows.processes.first((choices, spec.structure, saved, estimate.is_final))
    model = rebuild(*saved, spec.family).to(rows.device) if isinstance(saved, tuple) else None
    return Estimate(replace(spec, structure=structure, **choices), model, None, estimate.search, is_final)


def learn_structure(
    x: Any,
    *,
    max_parents: int | Literal["auto"] = 1,
    factor: str | type[Factor] = "flow",
    components: int | Literal["auto"] = 1,
    discrete: Discrete = None,
    domains: DomainsArgument = None,
    discrete_factor: Literal["auto", "table", "logistic", "neural"] = "auto",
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
    spec = _checked(locals())
    rows, held_out = read_rows(x, discrete, weights, context, validation, device, domains=domains)
    with _job(spec, rows, held_out) as (spec, rows, held_out):
        return as_structure(select(spec, rows, held_out).spec.structure)


class Point(NamedTuple):
    """One model on the curve that trades complexity against fit."""

    max_parents: int
    complexity: int
    """Free parameters, counted as for tables and linear Gaussians."""
    weight: float
    """The structure's mutual information on the training rows, in nats."""
    held_out: float
    """The mean log-density of the held-out rows' observed cells."""
    structure: Structure


def trade_off(
    x: Any,
    max_parents: Iterable[int] = (0, *PARENTS),
    *,
    factor: str | type[Factor] = "flow",
    discrete: Discrete = None,
    domains: DomainsArgument = None,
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
    spec = Spec.checked(factor, training, seed, constraints=constraints, penalty=penalty, smoothing=smoothing)
    limits = sorted({whole_number(limit, "max_parents") for limit in max_parents})
    rows, held_out = read_rows(x, discrete, weights, context, validation, device, domains=domains)
    if held_out is None and rows.count < 2:
        raise ValueError("there are too few rows to hold some out; pass validation=")
    least = 0 if constraints is None else constraints.smallest(rows.schema, max(limits, default=0)).max_parents
    points: list[Point] = []
    with _job(replace(spec, max_parents="auto"), rows, held_out) as (spec, rows, held_out):
        judge, earlier = Judge(rows, held_out, spec), None
        for limit in (limit for limit in limits if limit >= least):
            estimate = initialise(replace(spec, max_parents=limit), judge.rows, earlier if limit > 1 else None)
            structure = as_structure(estimate.spec.structure)
            if points and structure == points[-1].structure:
                points.append(points[-1]._replace(max_parents=limit))
                continue
            earlier, scores = judge.finished(estimate)
            search = (
                Search(draw(earlier.fitted, judge.rows, earlier.completed), spec)
                if rows.has_missing
                else earlier.search
            )
            assert search is not None
            weight = float(search.problem.scores.totals(structure)[0])
            points.append(Point(limit, complexity(structure, rows.schema), weight, float(scores.mean()), structure))
    return points


def train(
    model: TreeDensity,
    x: Any,
    *,
    context: Any = None,
    weights: Any = None,
    validation: Any = None,
    training: Training | None = None,
    seed: int = 0,
) -> TreeDensity:
    """Go on training `model` on the rows `x`, in place, and return it. Its structure stays.

    Training begins from the present parameters, and keeps them unless held-out rows gain. If the rows are so
    unlike the model that the closed-form start of `fit` beats it, as for a new `TreeDensity`, it begins from that.
    Parameters with `requires_grad=False` never change. The options are those of `fit`.

    Example:
        >>> x = 5 + torch.randn(500, 3).cumsum(1)
        >>> model = train(TreeDensity([(0, 1), (1, 2)], factor="gaussian"), x)
        >>> model().mean.round()
        tensor([5., 5., 5.], grad_fn=<RoundBackward0>)
    """
    if not isinstance(model, TreeDensity):
        raise TypeError(f"train takes a TreeDensity, not a {type(model).__name__}; for new rows alone, use td.fit")
    options = {"structure": model.structure, "components": model.components, "discrete_factor": model.discrete_factor}
    spec = Spec.checked(model.family, training, seed, **options)
    if (shape := getattr(x, "shape", ())) and len(shape) == 2 and shape[1] != len(model.structure):
        raise ValueError(f"this model has {len(model.structure)} variables, but the data has {shape[1]}")
    rows, held_out = read_rows(x, model.discrete, weights, context, validation, model.loc.device, domains=model.domains)
    if (width := 0 if rows.context is None else rows.context.shape[1]) != model.context_size:
        raise ValueError(f"this model needs a context of {model.context_size} values for each row, and got {width}")
    rows = replace(rows, dtype=model.loc.dtype).standing_for(rows.whole)
    rows, held_out = _with_schema(rows.schema.with_bounds(model.layout.schema.rules), rows, held_out)
    with _job(spec, rows, held_out) as (spec, rows, held_out):
        if held_out is None and not can_split(rows):
            raise ValueError("there are too few distinct rows to hold some out; pass validation=")
        if spec.training.max_steps == 0:
            return model
        judge, present = Judge(rows, held_out, spec), Estimate(replace(spec, present=model), model)
        candidates = [judge.scored(present)]
        if all(parameter.requires_grad for parameter in model.parameters()):
            fresh = judge.ranked(initialise(spec, judge.rows))
            candidates += [fresh] * _is_alike(fresh.estimate.fitted, model)
        if judge.best(candidates, 2).estimate is present:
            further = converge(present, judge.rows.standing_for(rows.whole), judge.held_out)
            trained = judge.best([candidates[0], judge.scored(further)], 0).estimate.fitted
        else:
            trained = converge(initialise(spec, rows), rows, held_out).fitted
        model.load_state_dict(trained.state_dict())
        model.history = trained.history
    return model


def _is_alike(first: TreeDensity, second: TreeDensity) -> bool:
    """A user may have changed the factors of a model since it was built."""
    shapes = ({name: tensor.shape for name, tensor in model.state_dict().items()} for model in (first, second))
    return repr(first) == repr(second) and next(shapes) == next(shapes)


def _checked(arguments: dict[str, Any]) -> Spec:
    """The spec that the arguments of `fit` ask for."""
    options = {name: value for name, value in arguments.items() if name in Spec.__dataclass_fields__}
    is_open = arguments["discrete"] is None and options["discrete_factor"] == "auto" and options["smoothing"] is None
    return Spec.checked(arguments["factor"], infers_order=is_open, **options)


@contextmanager
def _job(spec: Spec, rows: Rows, validation: Rows | None) -> Iterator[tuple[Spec, Rows, Rows | None]]:
    """The spec and the rows as the engine takes them, and the numerical settings in which it runs."""
    if spec.structure is not None:
        structure = as_structure(spec.structure, len(rows.schema))
        spec = replace(spec, structure=structure, max_parents=structure.max_parents)
    elif spec.constraints is not None and spec.max_parents != "auto":
        spec.constraints.smallest(rows.schema, spec.max_parents)  # refuses contradictions before the long work
    with own_precision(rows.device), seeded(spec.seed), when_out_of_memory(_SMALLER):
        yield with_order(spec, without_repeats(rows), validation)
