"""Posing the search for a structure that suits the rows and a family of factors."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..data.rows import Rows
from ..factors.flow import Flow
from ..factors.gaussian import LinearGaussian
from ..information.counts import PairCounts
from ..information.direction import reversal_gains
from ..information.families import MixedScorer, Scorer
from ..information.pairs import Penalty, cautious_gains, charge_for
from ..information.regression_families import FeatureScorer, GaussianScorer
from ..information.table_families import CountScorer
from ..schema import Schema
from ..search.constraints import Constraints
from ..search.networks import Problem
from ..tensors import index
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
    charge = charge_for(penalty, plain.count)
    counts = None
    if labels is not None and not len(schema.continuous):
        gains = _gains_by_class(rows, labels, charge)
    else:
        gains, counts = cautious_gains(plain, recipe.estimator, charge)
        if labels is not None:
            discrete = index(schema.discrete, rows.device)
            gains[discrete[:, None], discrete] = _gains_by_class(rows, labels, charge)

    def make_scorer() -> Scorer:
        if not len(schema.discrete):
            return GaussianScorer.of(plain, charge) if is_linear else FeatureScorer(plain, charge, gains)
        tables = CountScorer(plain if labels is None else rows, charge, labels)
        if not len(schema.continuous):
            return tables
        return MixedScorer(schema.array > 0, tables, FeatureScorer(plain, charge, None if is_linear else gains))

    directions = partial(reversal_gains, plain, linear=is_linear, ranked=recipe.family is Flow)
    problem = Problem(schema, gains, make_scorer, charge, constraints, directions if len(schema.continuous) else None)
    return problem, counts if is_plain else None


def _classes(rows: Rows) -> Tensor | None:
    """Each row's class, if there are discrete columns and a context that takes only a few values."""
    if rows.context is None or not len(rows.schema.discrete) or len(rows.context[:1024].unique(dim=0)) > _MAX_CLASSES:
        return None
    classes, labels = rows.context.unique(dim=0, return_inverse=True)
    return labels if len(classes) <= min(_MAX_CLASSES, rows.count / 10) else None


def _gains_by_class(rows: Rows, labels: Tensor, charge: float) -> Tensor:
    """The discrete pairs' exact conditional information, less its charge."""
    discrete = rows.schema.discrete
    codes = replace(rows, values=rows.columns(discrete), schema=Schema(tuple(rows.schema.array[discrete].tolist())))
    total = torch.zeros(len(discrete), len(discrete), dtype=rows.dtype, device=rows.device)
    for label in range(int(labels.max()) + 1):
        members = codes[labels == label]
        share = members.count / rows.count
        total.add_(cautious_gains(members, "gaussian", charge / share)[0], alpha=share)
    return total
