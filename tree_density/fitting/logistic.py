"""Logistic factors for discrete rows: when to try them, on what structure, and with how many components."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..data.rows import Rows
from ..information.counts import PairCounts
from ..information.gram import mirrored
from ..information.regression_families import GaussianScorer
from ..models.density import TreeDensity
from ..search.ordered import earlier_parents, prim_order
from ..structure import Structure
from .factors import Recipe, blank_model
from .latent import LatentTrainer
from .preparation import hold_out
from .refining import refine
from .request import Request
from .structure import pose

SIZES = (64, 256, 1024, 4096)
_MOST_PARENTS = 24
_MANY_PARENTS = 5
_SHIFT_CELLS = 1 << 22
_NEGLIGIBLE = 0.003  # nats a row


def _correlation(counts: PairCounts) -> Tensor:
    """Among the indicators of the levels."""
    joint, mean = counts.joint.double() / counts.count, counts.single / counts.count
    covariance = mirrored(joint) - mean.outer(mean)
    inverse = covariance.diagonal().rsqrt().nan_to_num(0, 0, 0) * (covariance.diagonal() > 1e-12)
    return covariance * inverse.outer(inverse)


def wants_logistic(model: TreeDensity, rows: Rows, request: Request) -> bool:
    """Whether some table is too large for the rows, or too dear to take a parent that plainly matters."""
    structure, levels, max_parents = model.structure, rows.schema.array, request.max_parents
    if structure.max_parents < _MANY_PARENTS:
        return False
    crowded = [(node, own) for node, own in enumerate(structure.parents) if len(own) >= _MANY_PARENTS]
    if not levels.all() or rows.context is not None or rows.count < 500:
        return False
    if request.structure is not None:
        return any(np.prod(levels[list(own)], dtype=float) > rows.count / 20 for _, own in crowded)
    crowded = [(node, own) for node, own in crowded if max_parents == "auto" or len(own) < max_parents]
    if not crowded or levels.max() > 2 or rows.has_missing:
        return False
    scorer = GaussianScorer(_correlation(PairCounts.of(rows)))
    information = scorer(crowded, np.tile(np.arange(len(levels) + 1), (len(crowded), 1)))[0]
    return bool(((information - information[:, -1:]).max(1) * rows.count > 12 + np.log(len(levels))).mean() >= 0.25)


def logistic_structure(rows: Rows, recipe: Recipe, request: Request) -> Structure:
    """A parent costs a few weights here, not a doubled table, so it is chosen by partial correlation."""
    problem, counts = pose(rows, recipe, request.penalty, request.constraints)
    limit = _MOST_PARENTS if request.max_parents == "auto" else request.max_parents
    if limit <= 1 or not problem.is_free:
        return problem.solve(limit, recipe.seed)
    counts = counts or PairCounts.of(rows)
    least = max(6 / rows.count, 2 * problem.charge)
    return earlier_parents(
        _correlation(counts).float(), counts.indicators.owners, prim_order(problem.gains), limit, least
    )


def fit_logistic(
    structure: Structure, rows: Rows, validation: Rows | None, recipe: Recipe, components: int | Literal["auto"]
) -> TreeDensity:
    """With `"auto"`, the smallest of `SIZES` that the held-out rows can hardly tell from the largest."""

    def blank(count: int) -> TreeDensity:
        return blank_model(structure, rows, recipe, count, "logistic")

    if validation is None:
        rows, validation = hold_out(rows, torch.Generator(rows.device).manual_seed(recipe.seed))
    width = int((rows.schema.array - 1).sum())
    sizes = (
        [size for size in SIZES if size * width <= _SHIFT_CELLS] or SIZES[:1] if components == "auto" else [components]
    )
    trainer = LatentTrainer(blank(min(2, sizes[-1])).factorisation(), rows, sizes[-1], recipe)
    trainer.train(validation)
    if len(sizes) > 1:
        checks = validation.sample(2048)
        scores = [float(trainer.scores(checks, size).mean()) for size in sizes]
        sizes = [size for size, score in zip(sizes, scores, strict=True) if score > max(scores) - _NEGLIGIBLE]
    model = blank(sizes[0])
    trainer.store(model)
    if structure.max_parents <= 1:
        refine(model, rows, validation, recipe)
    return model
