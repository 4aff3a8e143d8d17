"""What edges and families are worth under a penalty: all that a search is told of the rows."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.rows import Rows
from ..schema import Schema
from ..tensors import index, per_chunk
from .binned import sample_size
from .counts import PairCounts
from .families import MixedScorer, Scorer
from .gram import add_products, mirrored
from .leave_one_out import LeaveOneOutScorer, is_sparse, sparse_pair_gains
from .pairs import Estimator, check_width, pair_gains
from .penalties import Penalty, charge_for
from .regression_families import FeatureScorer, GaussianScorer
from .table_families import CountScorer

_KURTOSIS_ROWS = 4096


class EdgeGains(NamedTuple):
    """Every pair's information less its charge, in nats a row."""

    gains: Tensor
    charge: float
    """Of one degree of freedom."""
    support: Tensor | float | None
    """The rows behind each gain, if the penalty allows for how many pairs were compared."""
    counts: PairCounts | None
    """Of the discrete pairs."""


def edge_gains(rows: Rows, estimator: Estimator, penalty: Penalty) -> EdgeGains:
    """The gain from an edge between each pair of columns."""
    charge = charge_for(penalty, rows.count)
    overlap = _overlap(rows)
    gains, counts = _gains(rows, estimator, charge, penalty, overlap)
    edges = EdgeGains(gains, charge, _support(rows, estimator, penalty, overlap), counts)
    fits_variances = counts is not None and len(rows.schema.continuous) and not _is_binned(rows, estimator)
    return _allow_for_tails(rows, edges) if penalty == "auto" and fits_variances else edges


def class_edge_gains(rows: Rows, labels: Tensor, residuals: Rows, estimator: Estimator, penalty: Penalty) -> EdgeGains:
    """The same given each row's class: exactly for discrete pairs, and for others from the `residuals` of the rows."""
    discrete, charge = rows.schema.discrete, charge_for(penalty, residuals.count)
    codes = replace(rows, values=rows.columns(discrete), schema=Schema(tuple(rows.schema.array[discrete].tolist())))
    total = torch.zeros(len(discrete), len(discrete), dtype=rows.dtype, device=rows.device)
    for label in range(int(labels.max()) + 1):
        members = codes[labels == label]
        if share := members.count / rows.count:
            total.add_(_gains(members, estimator, charge / share, penalty, _overlap(members))[0], alpha=share)
    if not len(rows.schema.continuous):
        return EdgeGains(total, charge, _support(rows, estimator, penalty, _overlap(rows)), None)
    edges, chosen = edge_gains(residuals, estimator, penalty), index(discrete, rows.device)
    edges.gains[chosen[:, None], chosen] = total
    return edges._replace(counts=None)


def family_scorer(rows: Rows, labels: Tensor | None, residuals: Rows, penalty: Penalty, gains: Tensor | None) -> Scorer:
    """The scorer of nodes with several parents. Discrete ones are counted within their `labels`, if any.

    Args:
        residuals: The rows, with the effect of a context or of the labels taken out.
        gains: Those of the pairs, or None if the continuous factors are linear.
    """
    schema, charge = rows.schema, charge_for(penalty, residuals.count)
    if not len(schema.discrete):
        return GaussianScorer.of(residuals, charge) if gains is None else FeatureScorer(residuals, charge, gains)
    counted = CountScorer(residuals if labels is None else rows, charge, labels)
    # One rule for all of a child's families, or a useless parent could gain just by changing the rule.
    has_many_levels = is_sparse((counted.seen[: len(schema)] - 1) ** 2 * counted.seen[-1], counted.count)
    tables: Scorer = counted
    if penalty == "auto" and (has_many_levels & (schema.array > 0)).any():
        tables = MixedScorer(has_many_levels, LeaveOneOutScorer(counted), counted)
    if not len(schema.continuous):
        return tables
    return MixedScorer(schema.array > 0, tables, FeatureScorer(residuals, charge, gains))


def _gains(
    rows: Rows, estimator: Estimator, charge: float, penalty: Penalty, overlap: Tensor | None
) -> tuple[Tensor, PairCounts | None]:
    """`pair_gains`, less two standard errors of the extra doubt about a pair that few rows hold."""
    gains, counts = pair_gains(rows, estimator, charge)
    if penalty == "auto" and counts and (sparse := sparse_pair_gains(rows, counts.freedom.cpu().numpy())):
        first, second, left_out = sparse
        gains[first, second] = gains[second, first] = gains[first, second].maximum(left_out)
    if overlap is not None:
        # An estimate of I from N rows has a variance of about 2 I / (N - 3). Three rows say nothing at all.
        spare = (overlap - 3).clamp_(min=1e-6)
        gains -= 2 * (2 * gains.clamp(min=0)).sqrt() * (spare.rsqrt() - spare.max().rsqrt())
        gains = gains.where(spare > 0.5, gains.clamp(max=0))
    return gains, counts


def _overlap(rows: Rows) -> Tensor | None:
    """How many rows hold both cells of each pair, with a zero diagonal; None if no cell is missing."""
    if not rows.has_missing:
        return None
    check_width(rows)
    overlap = torch.zeros(len(rows.schema), len(rows.schema), dtype=rows.dtype, device=rows.device)
    for chunk in rows.chunks(per_chunk(len(overlap), rows.device, least=1024)):
        add_products(overlap, (~chunk.values.isnan()).to(rows.dtype), chunk.weights)
    rows.processes.add(overlap)
    return mirrored(overlap).fill_diagonal_(0)


def _support(rows: Rows, estimator: Estimator, penalty: Penalty, overlap: Tensor | None) -> Tensor | float | None:
    if penalty != "auto":
        return None
    share = 1.0
    if _is_binned(rows, estimator):
        share = min(1.0, sample_size(rows) / rows.count)
        if rows.weights is not None:  # rounding a weight to whole copies at random adds to the noise
            share /= 1 + float((rows.weights.frac() * (1 - rows.weights.frac())).sum()) / rows.resident_count
    # Two rows fewer is about Bartlett's correction, which keeps a small sample's statistic to its chi-square.
    return max(share * rows.count - 2, 1.0) if overlap is None else (share * overlap - 2).clamp_(min=1)


def _is_binned(rows: Rows, estimator: Estimator) -> bool:
    """Whether the pairs with a continuous column, or at least the mixed ones, are read from a sample in bins."""
    is_mixed = len(rows.schema.discrete) > 0
    return len(rows.schema.continuous) > 0 and (estimator == "binned" or (is_mixed and rows.has_missing))


def _allow_for_tails(rows: Rows, edges: EdgeGains) -> EdgeGains:
    """Takeuchi's charge for a variance in each level, whose noise is (kurtosis - 1) / 2 times a Gaussian's."""
    assert edges.counts is not None and isinstance(edges.support, float)
    continuous, discrete = (index(nodes, rows.device) for nodes in (rows.schema.continuous, rows.schema.discrete))
    values = rows.sample(_KURTOSIS_ROWS).columns(rows.schema.continuous).double()
    squares = ((values - values.mean(0)) / values.std(0, correction=0)).square()
    noise = ((squares.square().mean(0) - 1) / 2).nan_to_num(1).clamp(min=1).to(rows.dtype)[:, None]
    gains, support = edges.gains, torch.full_like(edges.gains, edges.support)
    mixed = gains[continuous[:, None], discrete] - (noise - 1) * edges.counts.freedom.to(noise) * edges.charge
    gains[continuous[:, None], discrete] = gains[discrete, continuous[:, None]] = mixed
    support[continuous[:, None], discrete] = support[discrete, continuous[:, None]] = edges.support / noise
    return edges._replace(support=support)
