"""Mixtures of a few components, by EM. Given each row's component, the factors are fitted as they always are."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..data.rows import Rows
from ..evaluation.factorisation import Factorisation
from ..factors.gaussian import LinearGaussian
from ..inference.states import draw_states
from ..information.counts import Indicators
from ..models.density import TreeDensity
from ..randomness import generator, normal
from ..structure import Structure
from ..tensors import index, per_chunk
from .factors import Recipe, fit_factors
from .structure import pose

_SEARCH_ROWS, _SEARCH_CELLS = 8192, 1 << 21
_COPIES = 4
_PROGRESS = 2e-4  # nats a row, for each variable


def fit_given_labels(structure: Structure, labelled: Rows, validation: Rows | None, recipe: Recipe) -> TreeDensity:
    """The M step. The last column of the rows' context is the component."""
    model = fit_factors(structure, labelled, validation, recipe)
    assert labelled.context is not None and model.mixing is not None
    counts = labelled.context[:, -1].long().bincount(labelled.row_weights, recipe.components)
    model.mixing.copy_((counts + 0.5 / recipe.components**0.5).log())
    return model


def with_labels(rows: Rows, labels: Tensor, shares: Tensor | None = None) -> Rows:
    """Each row once for each of its (rows, copies) `labels`, with those `shares` of its weight, or equal ones."""
    copies = labels.shape[1]
    if copies > 1:
        weights = rows.row_weights[:, None] * (labels.new_ones(copies) / copies if shares is None else shares)
        rows = rows[torch.arange(len(rows), device=rows.device).repeat_interleave(copies)]
        rows = replace(rows, weights=weights.flatten(), copies=copies)
    column = labels.reshape(-1, 1).to(rows.dtype)
    return replace(rows, context=column if rows.context is None else torch.cat([rows.context, column], 1))


def relabelled(model: Factorisation, rows: Rows, is_soft: bool, copies: int = _COPIES) -> tuple[Rows, float]:
    """The E step, and the rows' mean score. Soft labels are the likeliest few; the others are draws."""
    copies = max(1, min(copies, model.layout.components, (1 << 25) // rows.values.numel()))
    parts = []
    for values, context in model.chunks(rows.values, rows.context):
        joint = model.log_joint(model.columns(values), model.context_columns(context)).T.nan_to_num(-1e30, neginf=-1e30)
        scores, labels = joint.topk(copies, 1)
        parts.append(
            (labels if is_soft and copies > 1 else draw_states(joint, copies), scores.softmax(1), joint.logsumexp(1))
        )
    labels, shares, scores = (torch.cat(part) for part in zip(*parts, strict=True))
    score = float(scores.clamp(min=scores.median() - 1e3).double() @ rows.row_weights) / rows.count
    return with_labels(rows, labels, shares if is_soft else None), score


def climb(model: TreeDensity, rows: Rows, recipe: Recipe, rounds: int) -> tuple[TreeDensity, float]:
    """Soft EM on closed forms, and the mean score before its last round."""
    last = -math.inf
    for _ in range(rounds):
        labelled, score = relabelled(model.factorisation(), rows, is_soft=True)
        model = fit_given_labels(model.structure, labelled, None, recipe)
        if (last > score - _PROGRESS * len(rows.schema)) or recipe.is_late:
            break
        last = score
    return model, score


def find_clusters(rows: Rows, recipe: Recipe, restarts: int = 1) -> Rows:
    """`rows` with labels, from k-means and then a mixture of linear trees on a sample."""
    quick = replace(recipe.untrained, family=LinearGaussian, smoothing=None)
    plain = rows if recipe.family is LinearGaussian else _tamed(rows)
    sample = plain.sample(max(1024, min(_SEARCH_ROWS, _SEARCH_CELLS // len(rows.schema))))
    points, found, levels = _embedded(sample), [], rows.schema.levels
    for _ in range(restarts if sample.values.numel() * recipe.components < 1 << 18 else 1):
        labels = _k_means(points, recipe.components)
        model = fit_given_labels(Structure([()] * len(rows.schema)), with_labels(sample, labels[:, None]), None, quick)
        if not len(rows.schema.continuous):  # k-means is a poor judge of codes
            model = climb(model, sample, quick, 10)[0]
        for rounds in 4, 12:
            labelled = relabelled(model.factorisation(), sample, is_soft=False, copies=1)[0]
            tree = pose(sample, quick, "bic", None, labels_of(labelled))[0].tree
            # A discrete child of a continuous parent has no closed form.
            tree = Structure.from_edges([(a, b) for a, b in tree.edges if levels[a] or not levels[b]], len(levels))
            model, score = climb(fit_given_labels(tree, labelled, None, quick), sample, quick, rounds)
        found.append((score, model))
    labelled = relabelled(max(found, key=lambda pair: pair[0])[1].factorisation(), plain, is_soft=False, copies=1)[0]
    return with_labels(rows, labels_of(labelled)[:, None])


def labels_of(labelled: Rows) -> Tensor:
    """The first label of each row."""
    assert labelled.context is not None
    return labelled.context[:: labelled.copies, -1].long()


def _tamed(rows: Rows) -> Rows:
    """With heavy tails drawn in and ties broken, so that Gaussians spend no component on either."""
    if not len(continuous := rows.schema.continuous):
        return rows
    sample = rows.sample(2048).columns(continuous).to(rows.dtype)
    centre = sample.median(0).values
    spread = (sample - centre).abs().mean(0).clamp(min=torch.finfo(rows.dtype).tiny)
    tamed = ((rows.columns(continuous) - centre) / spread).asinh()
    tamed += 0.03 * normal(tamed)
    return replace(rows, values=rows.values.to(rows.dtype).index_copy(1, index(continuous, rows.device), tamed))


def _embedded(rows: Rows) -> Tensor:
    """The leading principal components of the standardised columns and the indicators."""
    schema, parts = rows.schema, []
    if len(schema.continuous):
        values = rows.columns(schema.continuous).double()
        values = (values - values.mean(0)) / values.std(0, correction=0).clamp(min=1e-300)
        parts.append(values.clamp(-5, 5).float())
    if len(schema.discrete):
        parts.append(
            2
            * Indicators(schema.array[schema.discrete], rows.device).encode(
                rows.columns(schema.discrete), torch.float32
            )
        )
    points = torch.cat(parts, 1)
    points = points - points.mean(0)
    return points if min(points.shape) <= 16 else points @ torch.pca_lowrank(points, 16)[2]


def _k_means(points: Tensor, count: int) -> Tensor:
    """Lloyd's algorithm, from the best of a few k-means++ candidates at each step."""
    centres, distances = points[:0], torch.full_like(points[:, 0], 1e20)
    for _ in range(count):
        candidates = points[
            torch.multinomial(distances + 1e-12, 4, replacement=True, generator=generator(points.device))
        ]
        options = torch.cdist(candidates, points).square().minimum(distances)
        best = options.sum(1).argmin()
        centres, distances = torch.cat([centres, candidates[best, None]]), options[best]
    for _ in range(10):
        parts = points.split(per_chunk(count, points.device))
        labels = torch.cat([torch.cdist(part, centres).argmin(1) for part in parts])
        centres = _means(points, labels, centres)
    return labels


def _means(points: Tensor, labels: Tensor, centres: Tensor) -> Tensor:
    counts = labels.bincount(minlength=len(centres))[:, None]
    return torch.where(
        counts > 0, torch.zeros_like(centres).index_add_(0, labels, points) / counts.clamp(min=1), centres
    )
