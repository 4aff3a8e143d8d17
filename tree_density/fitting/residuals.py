"""Taking the context's effect out of the rows, so that a structure can be learned given the context."""

from dataclasses import replace

import torch

from ..rows import Rows
from ..structure import Structure
from .factors import Recipe
from .gaps import fit_model


def without_context(rows: Rows, recipe: Recipe) -> Rows:
    """Rows of the same schema, in which each column on its own is independent of the context.

    Each cell is replaced by its quantile under a model of its column given only the context. Columns
    that the context alone linked become independent, and every other link remains.
    """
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
