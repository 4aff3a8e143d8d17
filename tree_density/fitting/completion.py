"""Filling the gaps of training rows with draws."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..data.rows import Rows
from ..evaluation.factorisation import Factorisation
from ..queries.elimination import EliminationEngine
from ..queries.gibbs import Gibbs
from ..queries.importance import ImportanceEngine
from ..queries.query import Query
from ..randomness import generator
from ..tensors import per_chunk, spans

_SWEEPS = 2  # before the first that is kept
_DEAREST_ELIMINATION = 200  # cells for each variable of a row; beyond that a few sweeps are cheaper


def from_own_columns(rows: Rows, donors: Rows) -> Rows:
    """Each gap takes a random value of the same column of `donors`."""
    values = rows.values.to(rows.dtype, copy=True)
    for span in spans(values.shape[1], per_chunk(len(donors), rows.device)):
        pool = donors.values[:, span].T.to(values.dtype)
        counts = (~pool.isnan()).sum(1, keepdim=True)
        places = (
            torch.randint(1 << 62, (len(pool), len(rows)), device=rows.device, generator=generator(rows.device))
            % counts
        )
        own = values[:, span]
        own.copy_(torch.where(own.isnan(), pool.sort(1).values.gather(1, places).T, own))
    return replace(rows, values=values, imputed=rows.values.isnan())


def direct_query(model: Factorisation, rows: Rows) -> Query | None:
    """A query about `rows`, if one can be answered cheaply and without a Markov chain."""
    if model.log_weights is not None:
        return None
    query = Query(model, rows.values, rows.context, None).roughly()
    engine = query.engine
    is_dear = isinstance(engine, EliminationEngine) and engine.cost > _DEAREST_ELIMINATION * len(model)
    is_dear &= model.layout.structure.max_parents > 1
    return None if is_dear or isinstance(engine, ImportanceEngine) else query


def from_model(model: Factorisation, rows: Rows, earlier: Rows, copies: int) -> Rows:
    """`copies` adjacent completions of each row, which share its weight. A chain starts from the `earlier` ones."""
    query = direct_query(model, rows)
    draws = _chain(model, rows, earlier.values[:: earlier.copies], copies) if query is None else query.sample(copies)
    repeated = replace(rows, imputed=rows.values.isnan())
    if copies > 1:
        repeated = repeated[torch.arange(len(rows), device=rows.device).repeat_interleave(copies)]
        repeated = replace(repeated, weights=repeated.row_weights / copies, copies=copies)
    return replace(repeated, values=draws.transpose(0, 1).flatten(0, 1))


def _chain(model: Factorisation, rows: Rows, start: Tensor, copies: int) -> Tensor:
    """(copies, rows, variables): the last states of each row's chain."""
    gaps = rows.values.isnan()
    gibbs = Gibbs(model, np.flatnonzero(rows.summary.has_missing))
    state, context, draws = model.columns(start)[:-1], model.context_columns(rows.context), []
    context = gibbs.labelled(state, context)
    for sweep in range(_SWEEPS + copies):
        state = gibbs.sweep(state, gaps.T, context)
        if sweep >= _SWEEPS:
            draws.append(torch.where(gaps & ~model.constant, model.rows(state), start))
    return torch.stack(draws)
