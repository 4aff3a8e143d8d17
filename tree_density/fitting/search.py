"""From rows to the structure that suits them and a spec's factors."""

from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from ..data.rows import Rows
from ..factors.flow import Flow
from ..factors.gaussian import LinearGaussian
from ..information.counts import PairCounts
from ..information.direction import reversal_gains
from ..information.edges import class_edge_gains, edge_gains, family_scorer
from ..information.gram import mirrored
from ..randomness import uniform
from ..search.networks import Problem
from ..search.ordered import earlier_parents, prim_order
from ..structure import Structure
from ..tensors import index
from .expect import draw_marginally
from .maximise import maximise
from .selection_bias import against_selection_bias
from .spec import Spec

_MAX_CLASSES = 32  # values of a context within which discrete pairs are counted
_MOST_LOGISTIC_PARENTS = 24


class Search:
    """The mutual information of some rows, given their context or their components. It serves any `max_parents`."""

    def __init__(self, rows: Rows, spec: Spec) -> None:
        schema, is_linear, labels = rows.schema, spec.family is LinearGaussian, rows.labels
        constraints = spec.constraints
        if constraints is None and len(schema.continuous) and not is_linear:
            constraints = against_selection_bias(rows)  # where EM is exact, it needs no help
        self.rows = residuals = rows = rows if rows.context is None else rows.resident
        if labels is not None:
            residuals = _within_components(rows, labels)
            labels = labels.unique(return_inverse=True)[1] if len(schema.discrete) else None
        elif rows.context is not None and ((labels := _classes(rows)) is None or len(schema.continuous)):
            residuals = _given_context(rows, spec)
        if labels is None:
            edges = edge_gains(residuals, "gaussian" if is_linear else "binned", spec.penalty)
        else:
            edges = class_edge_gains(rows, labels, residuals, "gaussian" if is_linear else "binned", spec.penalty)
        scorer = partial(family_scorer, rows, labels, residuals, spec.penalty, None if is_linear else edges.gains)
        reversals = partial(reversal_gains, residuals, linear=is_linear, ranked=spec.family is Flow)
        self.problem = Problem(
            schema,
            edges.gains,
            scorer,
            edges.charge,
            constraints,
            reversals if len(schema.continuous) else None,
            edges.support,
        )
        self.counts = edges.counts if residuals is rows and labels is None and not rows.has_missing else None
        """Of the discrete pairs, if tables can be made from them."""

    def best(self, spec: Spec, start: Structure | None = None) -> Structure:
        """A network that was found for a smaller limit, or for other draws, is a `start` that saves time."""
        limit = _MOST_LOGISTIC_PARENTS if spec.max_parents == "auto" else spec.max_parents
        if spec.is_all_logistic(self.rows) and limit > 1 and self.problem.is_free:
            # A parent costs a few weights here, not a doubled table, so it is chosen by partial correlation.
            least, order = max(6 / self.rows.count, 2 * self.problem.charge), prim_order(self.problem.gains)
            return earlier_parents(self._correlation.float(), self._pairs.indicators.owners, order, limit, least)
        if self.rows.has_missing and self.rows.schema.arrows:  # only pairs can be weighed on such rows
            return self.rows.processes.first(self.problem.tree_with_rules())
        is_usable = start is not None and 1 < start.max_parents <= limit
        structure = self.problem.solve(limit, spec.seed, start if is_usable else None, spec.deadline)
        if spec.is_pilot:
            levels = self.rows.schema.levels
            edges = [(parent, child) for parent, child in structure.edges if levels[parent] or not levels[child]]
            structure = Structure.from_edges(edges, len(levels))
        return self.rows.processes.first(structure)

    @cached_property
    def _pairs(self) -> PairCounts:
        return self.counts or PairCounts.of(self.rows)

    @cached_property
    def _correlation(self) -> Tensor:
        """Among the indicators of the levels."""
        mean = self._pairs.single / self._pairs.count
        covariance = mirrored(self._pairs.joint.double() / self._pairs.count) - mean.outer(mean)
        inverse = covariance.diagonal().rsqrt().nan_to_num(0, 0, 0) * (covariance.diagonal() > 1e-12)
        return covariance * inverse.outer(inverse)


def _classes(rows: Rows) -> Tensor | None:
    """Each row's class, if there are discrete columns and a context that takes only a few values."""
    if rows.context is None or not len(rows.schema.discrete) or len(rows.context[:1024].unique(dim=0)) > _MAX_CLASSES:
        return None
    classes, labels = rows.context.unique(dim=0, return_inverse=True)
    return labels if len(classes) <= min(_MAX_CLASSES, rows.count / 10) else None


def _given_context(rows: Rows, spec: Spec) -> Rows:
    """Each cell as its quantile given the context alone. Links that the context made vanish, and others remain."""
    rows = replace(rows, schema=replace(rows.schema, rules=(), arrows=()))
    edgeless = replace(spec, structure=Structure([()] * len(rows.schema)), components=1, discrete_factor="table")
    view = maximise(edgeless.on_available_cases, draw_marginally(rows, rows)).factorisation()
    sample = rows.sample(max(5000, min(200_000, 50_000_000 // len(view))))
    result = view.loc.new_empty(len(view), len(sample))
    for term in view.terms:
        is_discrete, quantiles, totals = rows.schema.levels[int(term.nodes[0])] > 0, [], []
        for values, context in view.chunks(sample.values.nan_to_num(0), sample.context):
            value, given = term.read(view.columns(values), view.context_columns(context))
            if not is_discrete:
                quantiles.append(term.factor.to_noise(value, given))
                continue
            probabilities, code = term.factor(given).probs, value.long()[:, :, None]
            top, mass = probabilities.cumsum(2).gather(2, code), probabilities.gather(2, code)
            quantiles.append((top - mass * uniform(mass))[:, :, 0])
            totals.append(probabilities.sum(1))
        residuals = torch.cat(quantiles, 1)
        if is_discrete:  # back to codes, with the column's own frequencies
            bounds = torch.stack(totals).sum(0).cumsum(1) / len(sample)
            last = term.nodes.new_tensor(rows.schema.levels)[term.nodes, None] - 1
            residuals = torch.searchsorted(bounds, residuals).minimum(last).to(result)
        result[term.nodes] = residuals
    constant = torch.from_numpy(rows.summary.low == rows.summary.high).to(rows.device)
    result = result.masked_fill(constant[:, None], 0).T.masked_fill(sample.values.isnan(), torch.nan)
    return replace(sample, values=result.contiguous(), context=None)


def _within_components(rows: Rows, labels: Tensor) -> Rows:
    """Rows with no context, whose continuous columns are standardised within each component."""
    if not len(continuous := rows.schema.continuous):
        return replace(rows, context=None, labels=None)
    values, weights = rows.columns(continuous).double(), rows.row_weights[:, None]
    counts = labels.bincount(weights[:, 0])[:, None]

    def totals(cells: Tensor) -> Tensor:
        return cells.new_zeros(len(counts), cells.shape[1]).index_add_(0, labels, cells * weights)

    values = values - values[0]
    values -= (totals(values) / counts)[labels]
    scatter = totals(values.square())
    values /= ((scatter + scatter.sum(0) / rows.count) / (counts + 1)).sqrt().clamp(min=1e-300)[labels]
    values = rows.values.to(rows.dtype).index_copy(1, index(continuous, rows.device), values.to(rows.dtype))
    return replace(rows, values=values, context=None, labels=None)
