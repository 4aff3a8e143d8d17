"""EM in closed form, for tables and for linear Gaussians."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch.nn.functional import pad

from ..data.rows import Rows
from ..evaluation.factorisation import Factorisation
from ..factors.base import Batch, Statistic
from ..factors.table import Table
from ..queries.base import Engine, Evidence
from ..queries.gaussian import GaussianEngine
from ..queries.query import Query
from ..tensors import index, per_chunk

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


def _blocks(model: Factorisation, rows: Rows) -> Iterator[tuple[Engine, Evidence, torch.Tensor]]:
    for chunk in rows.chunks(per_chunk(len(model), rows.device, 1 << 24)):
        query, weights, start = Query(model, chunk.values, chunk.context, None), chunk.row_weights, 0
        for block in query.blocks():
            yield query.engine, block, weights[start : (start := start + block.rows)]


def _table_step(model: Factorisation, rows: Rows, smoothing: float | None) -> float:
    """The expected counts are the gradient of the log-likelihood in the tables' logarithms."""
    tables = [term.factor for term in model.terms if isinstance(term.factor, Table)]
    free = [table.unnormalised() for table in tables]
    terms = [term._replace(factor=own) for term, own in zip(model.terms, free, strict=True)]
    total = model.loc.new_zeros((), dtype=torch.float64)
    counts = [torch.zeros_like(table.logits, dtype=torch.float64) for table in tables]
    for engine, block, weights in _blocks(replace(model, terms=terms), rows):
        with torch.enable_grad():
            score = engine.log_evidence(block).double() @ weights
            for count, part in zip(counts, torch.autograd.grad(score, [own.logits for own in free]), strict=True):
                count += part
        total += score.detach()
    rows.processes.add(total, *counts)
    for table, count in zip(tables, counts, strict=True):
        table.set_counts(count.clamp_(min=0), smoothing)
    return float(total)


def _gaussian_step(model: Factorisation, rows: Rows, smoothing: float | None) -> float:
    """The expected moments are those of the posterior means, plus the posterior covariances."""
    total = model.loc.new_zeros((), dtype=torch.float64)
    seen: list[list[tuple[Batch, torch.Tensor]]] = [[] for _ in model.terms]
    for engine, block, weights in _blocks(model, rows):
        assert isinstance(engine, GaussianEngine)
        posterior = engine.posterior(block)
        total += posterior.log_evidence() @ weights
        covariance, columns = posterior.family_covariance(), pad(posterior.mean, (0, 0, 0, 1))
        for batches, term in zip(seen, model.terms, strict=True):
            members = index([*range(term.slots), -1], rows.device)
            batch = Batch(*term.read(columns, block.context), weights)
            batches.append((batch, covariance[term.nodes][:, members[:, None], members]))
    rows.processes.add(total)

    def expect(batches: list[tuple[Batch, torch.Tensor]], statistic: Statistic) -> tuple[torch.Tensor, ...]:
        sums = tuple(map(torch.stack, zip(*(statistic(*pair) for pair in batches), strict=True)))
        rows.processes.add(*(sums := tuple(stacked.sum(0) for stacked in sums)))
        return sums

    for term, batches in zip(model.terms, seen, strict=True):
        term.factor.maximise(partial(expect, batches), smoothing)
    return float(total)
