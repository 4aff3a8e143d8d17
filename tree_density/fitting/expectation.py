"""EM in closed form, for tables and for linear Gaussians."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.nn.functional import pad

from ..distributions.engines.base import Evidence
from ..distributions.engines.gaussian import GaussianEngine
from ..distributions.factorisation import Factorisation
from ..distributions.query import Query
from ..factors.base import Batch
from ..factors.gaussian import LinearGaussian
from ..factors.regression import moments
from ..factors.table import Table
from ..rows import Rows
from ..tensors import index

_MAX_ROUNDS = 300
_PROGRESS = 1e-3  # nats for each variable, in total over the rows


def maximise(model: Factorisation, rows: Rows, smoothing: float | None) -> None:
    """Raise the likelihood of the cells that are present until it stops rising."""
    step, last = _gaussian_step if model.is_linear else _table_step, -math.inf
    for _ in range(_MAX_ROUNDS):
        score = step(model, rows, smoothing)
        if not score > last + _PROGRESS * len(model):
            break
        last = score


def _weighted(query: Query, rows: Rows) -> Iterator[tuple[Evidence, torch.Tensor]]:
    weights, start = rows.row_weights, 0
    for block in query.blocks():
        yield block, weights[start : (start := start + block.rows)]


def _table_step(model: Factorisation, rows: Rows, smoothing: float | None) -> float:
    """The expected counts are the gradient of the log-likelihood in the tables' logarithms."""
    tables = [term.factor for term in model.terms if isinstance(term.factor, Table)]
    free = [table.unnormalised() for table in tables]
    terms = [term._replace(factor=own) for term, own in zip(model.terms, free, strict=True)]
    query, total = Query(replace(model, terms=terms), rows.values, rows.context, None), 0.0
    counts = [torch.zeros_like(table.logits, dtype=torch.float64) for table in tables]
    for block, weights in _weighted(query, rows):
        with torch.enable_grad():
            score = query.engine.log_evidence(block).double() @ weights
            for count, part in zip(counts, torch.autograd.grad(score, [own.logits for own in free]), strict=True):
                count += part
        total += float(score)
    for table, count in zip(tables, counts, strict=True):
        table.set_counts(count.clamp_(min=0), smoothing)
    return total


def _gaussian_step(model: Factorisation, rows: Rows, smoothing: float | None) -> float:
    """The expected moments are those of the posterior means, plus the posterior covariances."""
    query, total = Query(model, rows.values, rows.context, None), 0.0
    assert isinstance(query.engine, GaussianEngine)
    sums: list[torch.Tensor | int] = [0] * len(model.terms)
    for block, weights in _weighted(query, rows):
        posterior = query.engine.posterior(block)
        total += float(posterior.log_evidence() @ weights)
        covariance, columns = posterior.family_covariance() @ weights, pad(posterior.mean, (0, 0, 0, 1))
        for number, term in enumerate(model.terms):
            assert isinstance(term.factor, LinearGaussian)
            own = moments(term.factor.loc, [Batch(*term.read(columns, block.context), weights)])
            members, places = (index([*range(first, first + term.slots), -1], rows.device) for first in (0, 1))
            own[:, places[:, None], places] += covariance[term.nodes][:, members[:, None], members]
            sums[number] = sums[number] + own
    for term, moments_ in zip(model.terms, sums, strict=True):
        term.factor.solve_moments(moments_, smoothing)  # type: ignore[operator]
    return total
