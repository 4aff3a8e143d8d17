"""Which engine serves a model, and which serves each row."""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..evaluation.factorisation import Factorisation
from ..tensors import index
from .base import Engine, NeedsTolerance
from .elimination import EliminationEngine
from .errors import Tolerance
from .exact_groups import most_states
from .gaussian import GaussianEngine
from .importance import ImportanceEngine
from .mixture import MixtureEngine
from .quadrature import QuadratureEngine
from .tables import TableEngine

_CELLS_PER_PLAN = 1 << 21
"""About how many cells of tables can be summed in the time that it takes to plan an elimination."""
_ROUGH_CELLS = 200
"""Of elimination's tables, for each variable. Beyond this, a few dozen draws or a few Gibbs sweeps are cheaper."""
_MOST_SUMMED = 16
"""Where cells are sampled, the components of a larger mixture are sampled with them."""
_TREE_TOLERANCE, _GAUSSIAN_TOLERANCE = Tolerance(0.01, 1 << 22, None), Tolerance(0.002, 1 << 22, None)
"""For ranges and rules, in models that need no `with_tolerance` for anything else."""


def choose_engine(
    model: Factorisation,
    missing: Tensor,
    contexts: Tensor | None,
    tolerance: Tolerance | None,
    is_rough: bool,
    restricted: Tensor | None = None,
) -> Engine:
    """One engine for all the rows of the (rows, variables) mask `missing`, and standardised (features, contexts).

    `restricted` marks the variables that an event keeps to a range or a set.
    """
    layout, is_network = model.layout, model.layout.structure.max_parents > 1
    has_jumps = torch.zeros_like(model.constant) if restricted is None else restricted
    has_jumps = has_jumps if model.rules is None else has_jumps | model.rules.members
    engine: Engine | NeedsTolerance
    if (restricted is not None or model.rules) and (has_jumps & missing.any(0))[layout.schema.continuous].any():
        engine = NeedsTolerance("a network has no exact answer for ranges of numbers, or for cells that obey rules")
        if tolerance is None and (model.labelled.is_linear or not is_network):
            tolerance = _GAUSSIAN_TOLERANCE if model.is_linear else _TREE_TOLERANCE
    elif is_network and not is_rough and _has_few_states(model, missing.cpu().numpy(), tolerance).all():
        engine = NeedsTolerance("")  # it will sum every group
    else:
        most_cells = _ROUGH_CELLS * len(model) if is_rough else _most_cells(model, tolerance)
        contexts = _with_every_component(model, contexts)
        engine = _for_one_component(model.labelled, missing, contexts, most_cells if is_network else math.inf)
    if not isinstance(engine, NeedsTolerance):
        return _summed_over_components(model, engine.coarse() if is_rough else engine)
    if layout.components > _MOST_SUMMED:
        return ImportanceEngine(model, tolerance, engine.reason)
    return _summed_over_components(model, ImportanceEngine(model.labelled, tolerance, engine.reason))


def _has_few_states(model: Factorisation, mask: np.ndarray, tolerance: Tolerance | None) -> np.ndarray:
    """Which rows are best summed group by group. Elimination suits tables, which a model of numbers has few of."""
    levels = model.layout.schema.array
    if levels.all() or not levels.any() or model.layout.components > _MOST_SUMMED:
        return np.zeros(len(mask), bool)
    return np.asarray(mask @ np.log2(np.where(levels > 0, levels, 1e9)) <= math.log2(most_states(tolerance)))


def _most_cells(model: Factorisation, tolerance: Tolerance | None) -> float:
    """Of elimination's tables, before they cost far more than the draws that are allowed."""
    if tolerance is None or model.layout.schema.array.all():
        return math.inf
    return max(_ROUGH_CELLS * len(model), 16 * tolerance.max_draws)


def route_rows(
    model: Factorisation, missing: Tensor, tolerance: Tolerance | None, fallback: Engine
) -> Iterator[tuple[Engine, Tensor]]:
    """Engines and their rows. A row that elimination would answer alone gets it, and the rest get `fallback`."""
    mask = missing.cpu().numpy()
    is_left = np.asarray(mask[:, model.layout.schema.continuous].any(1) | ~mask.any(1))
    is_left |= _has_few_states(model, mask, tolerance)
    rows = np.flatnonzero(~is_left)
    rows = rows[np.lexsort(np.packbits(mask[rows], 1).T)]  # like patterns become neighbours

    @cache
    def plan(*nodes: int) -> Engine | None:
        try:
            return EliminationEngine(model.labelled, np.array(nodes), _most_cells(model, tolerance))
        except NeedsTolerance:
            return None

    pending = [rows] if len(rows) else []
    while pending:
        rows = pending.pop()
        starts = np.flatnonzero(np.diff(mask[rows], axis=0).any(1)) + 1  # of each pattern after the first
        engine = plan(*np.flatnonzero(mask[rows].any(0)).tolist())
        cells = np.inf if engine is None else engine.cost * len(rows) * model.layout.components
        if len(starts) and cells > _CELLS_PER_PLAN * len(starts):
            pending += np.split(rows, np.unique(starts[np.arange(1, 4) * len(starts) // 4]))
        elif engine is None:
            is_left[rows] = True
        else:
            yield _summed_over_components(model, engine), index(rows, missing.device)
    if is_left.any():
        yield fallback, index(np.flatnonzero(is_left), missing.device)


def _summed_over_components(model: Factorisation, engine: Engine) -> Engine:
    return engine if model.log_weights is None else MixtureEngine(model, engine)


def _with_every_component(model: Factorisation, contexts: Tensor | None) -> Tensor | None:
    """A few contexts that stand for all those that a component will see."""
    if model.log_weights is None:
        return contexts
    steps = torch.arange(max(model.layout.components, 1024), device=model.loc.device)
    chosen = None if contexts is None else contexts[:, steps * contexts.shape[1] // len(steps)]
    return model.with_component(chosen, steps % model.layout.components)


def _for_one_component(
    model: Factorisation, missing: Tensor, contexts: Tensor | None, most_cells: float
) -> Engine | NeedsTolerance:
    levels, is_forest = model.layout.schema.array, model.layout.structure.max_parents <= 1
    if model.is_linear:
        return GaussianEngine(model, 0 if is_forest or not len(missing) else int(missing.sum(1).max()))
    is_lopsided = levels.max() > 32 and levels.max() ** 2 > 16 * np.square(levels).mean()  # padding would be dear
    if is_forest and levels.all() and not is_lopsided:
        return TableEngine(model)
    open_ = np.flatnonzero(missing.any(0).cpu().numpy())
    reason = "a network has no exact answer for missing continuous cells unless it is linear and Gaussian"
    open_ = open_ if len(open_) or not levels.all() else np.zeros(1, dtype=np.int64)  # elimination needs a variable
    if len(open_) and levels[open_].all() and (not is_forest or len(open_) < 64 or levels.all()):
        try:
            return EliminationEngine(model, open_, most_cells)
        except NeedsTolerance as refusal:
            reason = refusal.reason
    if is_forest:
        return QuadratureEngine(model, contexts, float(missing.count_nonzero()) / max(1, missing.numel()))
    return NeedsTolerance(reason)
