"""The one split of the rows, the one score of a model, and the one comparison of two."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..data.copies import POINT_MASS
from ..data.rows import Rows
from ..evaluation.factorisation import Factorisation
from ..models.density import TreeDensity
from ..queries.errors import Tolerance
from ..queries.query import Query
from ..randomness import seeded

MAX_HELD_OUT = 4096
_FEWEST_TO_SPLIT = 20
LARGE_GAIN = 0.01  # nats a variable: too much to pass over for the sake of a simpler model
_DRAWS = 32  # for each row, where only importance sampling can integrate its missing cells


def can_split(rows: Rows) -> bool:
    return min(rows.resident_count, 10 * len(rows)) >= _FEWEST_TO_SPLIT


def split(rows: Rows, seed: int, most: int = MAX_HELD_OUT) -> tuple[Rows, Rows]:
    """Hold out a fifth of the rows, up to `most`. The training part is `rows`, less their weight.

    Whole weights are counts, so some of a row's copies can be held out. Any other row goes to one side
    whole, unless it is a point mass.
    """
    rows, generator = rows.resident, torch.Generator(rows.device).manual_seed(seed)
    weights = rows.row_weights
    if rows.copies > 1:  # the completions of one row stay together
        kept, held_out = split(replace(rows[:: rows.copies], weights=weights[:: rows.copies] * rows.copies), seed, most)
        return replace(rows, weights=kept.row_weights.repeat_interleave(rows.copies) / rows.copies), held_out
    if not weights.frac().any():
        held = rows.positions(max(1, min(round(rows.count) // 5, most)), generator)
        left = weights.index_add(0, held, weights.new_full(held.shape, -1))
        return replace(rows, weights=left), replace(rows[held], weights=None)
    size = max(1, min(len(rows) // 5, round(most * len(rows) / rows.count)))
    shares = torch.zeros_like(weights).index_fill_(0, replace(rows, weights=None).positions(size, generator), 1)
    shares = shares.where(weights < POINT_MASS, size / len(rows))
    return replace(rows, weights=weights * (1 - shares)), replace(rows, weights=weights * shares).weighty()


def rough_query(model: Factorisation, rows: Rows, draws: int = _DRAWS) -> Query:
    """About the missing cells of `rows`: exact where that is cheap, and otherwise at a bounded cost."""
    return Query(model, rows.values, rows.labelled_context, Tolerance(math.inf, draws, report=lambda _: None)).roughly()


def scored_part(held_out: Rows, is_linear: bool = False) -> Rows:
    """As many of the rows as it is worth scoring each candidate on."""
    if not held_out.has_missing:
        return held_out.sample(1 << 14)
    return held_out.sample(max(256, (1 << 17 if is_linear else 1 << 15) // len(held_out.schema)))


def log_likelihoods(model: TreeDensity, rows: Rows) -> Tensor:
    """log p(observed cells) of each row: the objective by which everything is stopped and compared."""
    if not rows.has_missing:
        return model.factorisation().log_prob(rows.values, rows.context).double()
    with seeded(0):
        return rough_query(model.factorisation(), rows).log_evidence().double()


def mean_log_likelihood(model: TreeDensity, rows: Rows) -> float:
    """With a floor, so that one impossible row does not hide every other difference."""
    scores = log_likelihoods(model, rows).nan_to_num(-1e30, neginf=-1e30)
    return float(scores.clamp(min=scores.median() - 1e3).mean())


def beats(scores: Tensor, other: Tensor, margin: float, variables: int) -> bool:
    """Whether the paired gain of `scores` over `other` exceeds `margin` standard errors, or is large."""
    gains = (scores - other).nan_to_num(0, 1e30, -1e30)
    if margin > 0 and not gains.sum() > 0:
        return False
    bound = gains.abs().quantile(0.99, interpolation="lower")  # one wild row must not decide
    gains = gains.clamp(-bound, bound) if bound > 0 else gains
    error = float(gains.var(correction=0) / len(gains)) ** 0.5
    return float(gains.mean()) > min(margin * error, LARGE_GAIN * variables)
