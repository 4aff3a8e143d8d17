"""EM on a decoded mixture of trees, which frees its components from the decoder where rows are plentiful."""

import torch
from torch import Tensor

from ..data.rows import Rows
from ..factors.logistic import Logistic
from ..inference.states import exp_or_zero
from ..models.density import TreeDensity
from ..randomness import generator
from .factors import Recipe

_PRIOR_ROWS = 8.0  # how many rows the decoded table is worth, for each level of each component's parent
_ROWS_A_COMPONENT = 8
_MAX_ROUNDS, _WORK = 60, 5e11  # and multiplications in all


def refine(model: TreeDensity, rows: Rows, held_out: Rows, recipe: Recipe) -> None:
    """Change `model` in place, for as long as the held-out rows gain."""
    if rows.context is not None or model.mixing is None or rows.count < _ROWS_A_COMPONENT * model.components:
        return
    view = model.factorisation()
    factors = [term.factor for term in view.terms if isinstance(term.factor, Logistic)]
    decoded = [factor.log_tables(factor.shifts).exp() for factor in factors if factor.shifts is not None]
    sizes = [table[..., 0].numel() for table in decoded]
    train, checks = _distinct(rows), _distinct(held_out.sample(1 << 16))

    def expect(own: Rows, log_tables: Tensor, log_weights: Tensor) -> tuple[float, Tensor]:
        """The mean score, and each component's expected count of each cell."""
        total, counts = 0.0, torch.zeros_like(log_tables)
        for chunk in own.chunks(256):
            columns = view.columns(chunk.values)
            reads = (term._replace(is_mixed=False).read(columns, None) for term in view.terms)
            cells = torch.cat([factor.cells(*read) for factor, read in zip(factors, reads, strict=True)])
            joint = torch.addmm(log_weights, cells.T, log_tables)
            peaks = joint.amax(1, keepdim=True)
            shares = exp_or_zero(joint.sub_(peaks))
            sums = shares.sum(1)
            counts.addmm_(cells * (chunk.row_weights / sums).to(cells), shares)
            total += float((peaks[:, 0] + sums.log()).double() @ chunk.row_weights)
        return total / own.count, counts

    tables, weights, record, stalls = decoded, model.mixing.softmax(0), -torch.inf, 0
    for _ in range(
        min(_MAX_ROUNDS, int(_WORK / (2 * (len(train) + len(checks)) * (sum(sizes) + 100) * model.components)))
    ):
        state = torch.cat([table.flatten(0, 2) for table in tables]).log().clamp(min=-1e4), weights.log()
        score = expect(checks, *state)[0]
        if score > record:
            record, stalls = score, 0
            model.mixing.copy_(state[1])
            for factor, table in zip(factors, tables, strict=True):
                factor.set_tables(table)
        elif (stalls := stalls + 1) == 2 or recipe.is_late:
            break
        counts = [part.view_as(own) for part, own in zip(expect(train, *state)[1].split(sizes), decoded, strict=True)]
        tables = [own + _PRIOR_ROWS * prior for own, prior in zip(counts, decoded, strict=True)]
        tables = [table / table.sum(1, keepdim=True) for table in tables]
        weights = counts[0][0].sum((0, 1)) + _PRIOR_ROWS
        weights /= weights.sum()


def _distinct(rows: Rows) -> Rows:
    """Equal rows as one, with their weights added."""
    keys = torch.randint(1 << 52, (len(rows.schema),), device=rows.device, generator=generator(rows.device))
    hashes = torch.cat([(chunk.values.long() * keys).sum(1) for chunk in rows.chunks(4096)])
    _, group = hashes.unique(return_inverse=True)
    first = group.new_zeros(int(group.max()) + 1).scatter_(0, group, torch.arange(len(rows), device=rows.device))
    weights = group.bincount(rows.row_weights)
    return Rows(rows.values[first[weights > 0]], rows.schema, rows.dtype, weights[weights > 0])
