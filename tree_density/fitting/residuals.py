"""Taking the context's effect out of the rows, so that a structure can be learned given the context."""

from dataclasses import replace

import torch

from ..data.rows import Rows
from ..structure import Structure
from ..tensors import index
from .factors import Recipe
from .gaps import fit_model


def without_context(rows: Rows, recipe: Recipe) -> Rows:
    """Rows of the same schema, in which each column on its own is independent of the context.

    Each cell is replaced by its quantile under a model of its column given only the context. Columns
    that the context alone linked become independent, and every other link remains.
    """
    rows = rows.resident
    model = fit_model(Structure([()] * len(rows.schema)), rows, None, recipe)
    view = model.factorisation()
    generator = torch.Generator(rows.device).manual_seed(recipe.seed)
    sample = rows.sample(max(5000, min(200_000, 50_000_000 // len(view))))
    result = model.loc.new_empty(len(view), len(sample))
    for term in view.terms:
        is_discrete = rows.schema.levels[int(term.nodes[0])] > 0
        quantiles, totals = [], []
        for values, context in view.chunks(sample.values.nan_to_num(0), sample.context):
            value, given = term.read(view.columns(values), view.context_columns(context))
            if not is_discrete:
                quantiles.append(term.factor.to_noise(value, given))
                continue
            probabilities, code = term.factor(given).probs, value.long()[:, :, None]
            top, own = probabilities.cumsum(2).gather(2, code), probabilities.gather(2, code)
            quantiles.append((top - own * torch.empty_like(own).uniform_(generator=generator))[:, :, 0])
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


def within_classes(rows: Rows, labels: torch.Tensor) -> Rows:
    """Rows with no context, whose continuous columns are standardised within each class."""
    if not len(continuous := rows.schema.continuous):
        return replace(rows, context=None)
    values, weights = rows.columns(continuous).double(), rows.row_weights[:, None]
    counts = labels.bincount(weights[:, 0])[:, None]

    def by_class(cells: torch.Tensor) -> torch.Tensor:
        return cells.new_zeros(len(counts), cells.shape[1]).index_add_(0, labels, cells * weights)

    values = values - values[0]
    values -= (by_class(values) / counts)[labels]
    scatter = by_class(values.square())
    spread = ((scatter + scatter.sum(0) / rows.count) / (counts + 1)).sqrt().clamp(min=1e-300)
    values = rows.values.to(rows.dtype).index_copy(
        1, index(continuous, rows.device), (values / spread[labels]).to(rows.dtype)
    )
    return replace(rows, values=values, context=None)
