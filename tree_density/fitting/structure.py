"""Posing the search for a structure that suits the rows and a family of factors."""

from functools import partial

from torch import Tensor

from ..data.rows import Rows
from ..factors.flow import Flow
from ..factors.gaussian import LinearGaussian
from ..information.counts import PairCounts
from ..information.direction import reversal_gains
from ..information.edges import class_edge_gains, edge_gains, family_scorer
from ..information.penalties import Penalty
from ..search.constraints import Constraints
from ..search.networks import Problem
from .factors import Recipe
from .residuals import within_classes, without_context

_MAX_CLASSES = 32


def pose(
    rows: Rows, recipe: Recipe, penalty: Penalty, constraints: Constraints | None, labels: Tensor | None = None
) -> tuple[Problem, PairCounts | None]:
    """The problem, given a mixture's `labels` if any, and the discrete pairs' counts if factors can reuse them."""
    schema, is_linear = rows.schema, recipe.family is LinearGaussian
    rows = rows if rows.context is None else rows.resident
    is_plain, plain = labels is None and rows.context is None and not rows.has_missing, rows
    if labels is None:
        labels = _classes(rows)
        if rows.context is not None and (labels is None or len(schema.continuous)):
            plain = without_context(rows, recipe)
    else:
        plain, labels = (
            within_classes(rows, labels),
            labels.unique(return_inverse=True)[1] if len(schema.discrete) else None,
        )
    if labels is None:
        edges = edge_gains(plain, recipe.estimator, penalty)
    else:
        edges = class_edge_gains(rows, labels, plain, recipe.estimator, penalty)
    make_scorer = partial(family_scorer, rows, labels, plain, penalty, None if is_linear else edges.gains)
    directions = partial(reversal_gains, plain, linear=is_linear, ranked=recipe.family is Flow)
    problem = Problem(
        schema,
        edges.gains,
        make_scorer,
        edges.charge,
        constraints,
        directions if len(schema.continuous) else None,
        edges.support,
    )
    return problem, edges.counts if is_plain else None


def _classes(rows: Rows) -> Tensor | None:
    """Each row's class, if there are discrete columns and a context that takes only a few values."""
    if rows.context is None or not len(rows.schema.discrete) or len(rows.context[:1024].unique(dim=0)) > _MAX_CLASSES:
        return None
    classes, labels = rows.context.unique(dim=0, return_inverse=True)
    return labels if len(classes) <= min(_MAX_CLASSES, rows.count / 10) else None
