"""Which columns of codes are ordered, as ratings, counts and pixels are.

An ordered variable is discrete, and also has the domain 0..K-1. Queries see its levels, while its factor, its
children and the search read it as a number. So it costs a few parameters where a table costs K for each parent level.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..data.rows import Rows
from ..randomness import seeded
from ..schema import Schema
from ..tensors import index, per_chunk, spans
from .holdout import LARGE_GAIN, beats, can_split
from .initialise import initialise
from .select import Judge
from .spec import Spec

_SCREENED_ROWS = 4096
_SIGNIFICANT = 3.0  # standard errors
_WILD = 10.0  # mean deviations
_LINEAR_SHARE = 0.75  # of what K unordered levels explain; a random order of them gets about 1 / (K - 1)
_TRIAL_COLUMNS, _TRIAL_LEVELS, _TRIAL_ROWS = 16, 1024, 1 << 16
_MOST_FROM_TRAINING = 0.25  # nats a variable: a start that is further behind is not worth training


def with_order(spec: Spec, rows: Rows, validation: Rows | None) -> tuple[Spec, Rows, Rows | None]:
    """The rows with their ordered variables as numbers, and the spec that gives the model their levels back."""
    schema = rows.schema
    if spec.infers_order and (noise := _table_noise(spec, rows)).any():
        with seeded(spec.seed):  # a trial that tables win must leave their fit as it was
            schema = schema.with_order(rows.processes.first(_ordered_columns(spec, rows, validation, noise)))
    return _as_numbers(schema, spec, rows, validation) if len(schema.ordered) else (spec, rows, validation)


def _as_numbers(schema: Schema, spec: Spec, rows: Rows, validation: Rows | None) -> tuple[Spec, Rows, Rows | None]:
    numeric = schema.numeric
    validation = None if validation is None else replace(validation, schema=numeric)
    return replace(spec, schema=schema), replace(rows, schema=numeric).standing_for(rows.whole), validation


def _table_noise(spec: Spec, rows: Rows) -> np.ndarray:
    """The nats a row that each column's table loses to estimation and an order could save, or 0 if that is little.

    It is half the parameters saved, over the rows, with parents that have as many levels as the column.
    """
    levels = rows.schema.array.astype(float)
    parents, components = (2 if count == "auto" else count for count in (spec.max_parents, spec.components))
    noise = (components * levels ** min(parents, 2) * (levels - 1) - levels) / (2 * rows.count)
    return noise * ((levels > 2) & (noise > LARGE_GAIN))


def _ordered_columns(spec: Spec, rows: Rows, validation: Rows | None, noise: np.ndarray) -> np.ndarray:
    """The noisy columns that look ordered, if held-out rows are more likely when they are."""
    columns = np.flatnonzero(noise)
    if validation is None and not can_split(rows):
        return columns[:0]
    looks_ordered, partners = _screen(rows.sample(_SCREENED_ROWS), columns)
    columns, partners, size = columns[looks_ordered], partners[looks_ordered], len(rows.schema)
    if not len(columns):
        return columns
    # Tables for every pixel of an image would not fit in memory, so some columns and their partners stand for all.
    count, tried = min(_TRIAL_COLUMNS, max(2, _TRIAL_LEVELS // int(rows.schema.array[columns].max()))), np.arange(size)
    if size > 2 * count:
        places = np.linspace(0, len(columns) - 1, count).round().astype(np.int64)
        tried = np.intersect1d(tried, np.append(columns[places], partners[places]))
        spec = replace(spec, structure=None, constraints=None)
    judge = Judge(_cut(rows.sample(_TRIAL_ROWS), tried), None if validation is None else _cut(validation, tried), spec)
    (chosen,) = np.isin(tried, columns).nonzero()
    return columns if _order_wins(judge, chosen, noise[tried[chosen]].clip(max=_MOST_FROM_TRAINING)) else columns[:0]


def _cut(rows: Rows, columns: np.ndarray) -> Rows:
    return replace(rows, values=rows.columns(columns), schema=rows.schema.select(columns))


def _order_wins(judge: Judge, columns: np.ndarray, reach: np.ndarray) -> bool:
    """Single models are compared at their closed-form starts, and again trained if the order is within `reach`."""
    spec, size = judge.spec, len(judge.rows.schema)
    limit = max(2, spec.fewest_parents(judge.rows)) if spec.max_parents == "auto" else spec.max_parents
    spec = replace(spec, components=1, max_parents=limit)
    ordered_spec, rows, held_out = _as_numbers(judge.rows.schema.with_order(columns), spec, judge.rows, judge.held_out)
    twin = Judge(rows, held_out, ordered_spec)
    tables = judge.ranked(initialise(spec, judge.rows, tries=1))
    ordered = twin.ranked(initialise(ordered_spec, twin.rows, tries=1))
    if beats(ordered.scores, tables.scores, 1, size):
        return True
    if spec.is_late or not beats(ordered.scores + reach.sum(), tables.scores, 0, size):
        return False
    return beats(twin.finished(ordered.estimate).scores, judge.finished(tables.estimate).scores, 1, size)


def _screen(sample: Rows, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each of the `columns` looks ordered, and the column or context feature that it is most correlated with.

    It does if its histogram is smooth, or if a line explains most of what its levels say of that partner.
    """
    values, found = sample.values.T.to(sample.dtype).contiguous(), []
    vectors = _unit_vectors(values if sample.context is None else torch.cat([values, sample.context.T.to(values)]))
    # The largest of m squared standard scores is about 2 log m by chance.
    least_smoothness = (_SIGNIFICANT**2 + 2 * math.log(len(columns))) ** 0.5
    least = (least_smoothness**2 + 2 * math.log(len(vectors))) / len(sample)
    for span in spans(len(columns), per_chunk(len(vectors) + len(sample), sample.device, least=64)):
        chosen, levels = index(columns[span], sample.device), index(sample.schema.array[columns[span]], sample.device)
        explained, partners = (vectors[chosen] @ vectors.T).square_().scatter_(1, chosen[:, None], 0).max(1)
        codes, is_observed = values[chosen].nan_to_num(0).long(), ~values[chosen].isnan()
        counts, sums, squares = (
            vectors.new_zeros(len(chosen), int(levels.max())).scatter_add_(
                1, codes, vectors[partners] ** power * is_observed
            )
            for power in range(3)
        )
        # The analysis of variance: each level explains one row's worth of the variance within levels by chance.
        between, seen = (sums.square() / counts.clamp(min=1)).sum(1), (counts > 0).sum(1)
        chance = (squares.sum(1) - between) / (counts.sum(1) - seen).clamp(min=1) * (seen + (2 * seen).sqrt())
        is_linear = (explained > least) & (explained > _LINEAR_SHARE * (between - chance))
        is_smooth = _smoothness(counts, levels) > least_smoothness
        found.append(torch.stack([(is_linear | is_smooth) & (seen > 2), partners]))
    looks_ordered, partners = torch.cat(found, 1).cpu().numpy()
    return looks_ordered > 0, partners


def _unit_vectors(values: Tensor) -> Tensor:
    """Each row of `values`, centred and of length 1, with 0 for a missing cell. No wild value dominates one."""
    centred = (values - values.nanmean(1, keepdim=True)).nan_to_num_(0)
    scores = (centred / centred.abs().mean(1, keepdim=True)).nan_to_num_(0).clamp_(-_WILD, _WILD).float()
    return normalize(scores - scores.mean(1, keepdim=True), dim=1)


def _smoothness(counts: Tensor, levels: Tensor) -> Tensor:
    """The correlation of neighbouring levels' counts, in standard errors. In a random order its variance is 1 / K."""
    heights, is_level = counts.log1p(), torch.arange(counts.shape[1], device=counts.device) < levels[:, None]
    heights = (heights - heights.sum(1, keepdim=True) / levels[:, None]) * is_level
    return (heights[:, 1:] * heights[:, :-1]).sum(1) * levels.sqrt() / (heights.square().sum(1) + 1e-3)
