"""Which engine serves a model and a pattern of gaps."""

import numpy as np
import torch
from torch import Tensor

from ..evaluation.factorisation import Factorisation
from .base import Engine, NeedsTolerance
from .elimination import EliminationEngine
from .gaussian import GaussianEngine
from .importance import ImportanceEngine, Tolerance
from .mixture import MixtureEngine
from .quadrature import QuadratureEngine
from .tables import TableEngine


def choose_engine(model: Factorisation, gaps: Tensor, contexts: Tensor | None, tolerance: Tolerance | None) -> Engine:
    """For the (rows, variables) mask `gaps`, and standardised (features, contexts)."""
    engine = _for_one_component(model.labelled, gaps, _with_every_component(model, contexts))
    if isinstance(engine, NeedsTolerance):
        return ImportanceEngine(model, np.flatnonzero(gaps.any(0).cpu().numpy()), tolerance, engine.reason)
    return engine if model.log_weights is None else MixtureEngine(model, engine)


def _with_every_component(model: Factorisation, contexts: Tensor | None) -> Tensor | None:
    """A few contexts that stand for all those that a component will see."""
    if model.log_weights is None:
        return contexts
    steps = torch.arange(max(model.layout.components, 1024), device=model.loc.device)
    chosen = None if contexts is None else contexts[:, steps * contexts.shape[1] // len(steps)]
    return model.with_component(chosen, steps % model.layout.components)


def _for_one_component(model: Factorisation, gaps: Tensor, contexts: Tensor | None) -> Engine | NeedsTolerance:
    levels, is_forest = model.layout.schema.array, model.layout.structure.max_parents <= 1
    if model.is_linear:
        return GaussianEngine(model, 0 if is_forest or not len(gaps) else int(gaps.sum(1).max()))
    is_lopsided = levels.max() > 32 and levels.max() ** 2 > 16 * np.square(levels).mean()  # padding would be dear
    if is_forest and levels.all() and not is_lopsided:
        return TableEngine(model)
    open_ = np.flatnonzero(gaps.any(0).cpu().numpy())
    reason = "a network with continuous gaps has no exact answer unless it is linear and Gaussian"
    open_ = open_ if len(open_) or not levels.all() else np.zeros(1, dtype=np.int64)  # elimination needs a variable
    if len(open_) and levels[open_].all() and (not is_forest or len(open_) < 64 or levels.all()):
        try:
            return EliminationEngine(model, open_)
        except NeedsTolerance as refusal:
            reason = refusal.reason
    if is_forest:
        return QuadratureEngine(model, contexts, float(gaps.count_nonzero()) / max(1, gaps.numel()))
    return NeedsTolerance(reason)
