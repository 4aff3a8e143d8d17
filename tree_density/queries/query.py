"""Questions about rows with gaps, put to an engine in blocks that bound the memory."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..evaluation.batches import batch_shape
from ..evaluation.factorisation import Factorisation
from ..inference.states import IMPOSSIBLE
from ..tensors import index, per_chunk, recomputed, spans
from .base import Engine, Evidence
from .choice import choose_engine
from .importance import Tolerance


class Query:
    """Its results are in the data's units, with the batch flattened to one axis of rows."""

    def __init__(self, model: Factorisation, x: Tensor, context: Tensor | None, tolerance: Tolerance | None) -> None:
        x = x.to(model.loc.device)
        self.model, self.x, self.tolerance = model, x, tolerance
        self.shape, self.contexts, leading = batch_shape(x, context), None, 0
        if context is not None:  # rows share their context along the trailing axes that it does not span
            sizes = (1,) * (len(self.shape) + 1 - context.ndim) + context.shape[:-1]
            leading = max((axis + 1 for axis, size in enumerate(sizes) if size != 1), default=0)
            context = context.reshape(*sizes[:leading], context.shape[-1]).expand(*self.shape[:leading], -1)
            self.contexts = model.context_columns(context.reshape(-1, context.shape[-1]))
        counts = math.prod(self.shape[:leading]), math.prod(self.shape[leading:])
        self.values = x.expand(*self.shape, -1).reshape(*counts, len(model))
        self.loc, self.scale = model.loc[: len(model)], model.scale[: len(model)]

    @cached_property
    def engine(self) -> Engine:
        gaps = self.x.isnan().reshape(-1, len(self.model))
        engine = choose_engine(self.model, gaps, self.contexts, self.tolerance)
        if torch.jit.is_tracing() and not engine.is_traceable:
            raise ValueError(
                "this model's work depends on where the gaps are, so it cannot be traced; do not use the JIT"
            )
        return engine

    def roughly(self) -> "Query":
        """This query, on coarse grids if it needs any. They serve for imputing, but not for scores."""
        self.engine = self.engine.coarse()
        return self

    def blocks(self, draws: int = 1) -> Iterator[Evidence]:
        """The rows in order."""
        count, run, size = self.values.shape
        cost, device = self.engine.cost * draws, self.loc.device
        cells = self.engine.block_cells
        for contexts in spans(count, per_chunk(run * cost + self.engine.context_cost, device, cells)):
            for rows in spans(run, per_chunk(cost, device, cells)):
                columns = self.model.columns(self.values[contexts, rows].reshape(-1, size))[:-1]
                yield Evidence(columns, None if self.contexts is None else self.contexts[:, contexts])

    def _each(self, answer: Callable[[Evidence], Tensor], shape: tuple[int, ...], draws: int = 1) -> Tensor:
        """The blocks' answers, of which each is `shape` followed by its rows."""
        if not self.shape.numel():
            return self.loc.new_empty(*shape, 0)
        is_large = self.shape.numel() * self.engine.cost > 1 << 19
        parts = [recomputed(answer, block, if_=is_large and self.engine.is_heavy) for block in self.blocks(draws)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def log_evidence(self) -> Tensor:
        def answer(evidence: Evidence) -> Tensor:
            scores = self.engine.log_evidence(evidence)
            gaps = evidence.values.isnan()
            if len(self.model.layout.schema.continuous):
                scores = scores - self.scale.log() @ (~gaps).to(self.scale.dtype)
            return scores.masked_fill(scores < IMPOSSIBLE / 2, -math.inf).masked_fill(gaps.all(0), 0)

        return self._each(answer, ()).to(self.loc.dtype)

    def log_joint(self) -> Tensor:
        """(components, rows), up to a constant for each row."""
        return self._each(self.engine.log_joint, (self.model.layout.components,)).to(self.loc.dtype)

    def _tallies(self, evidence: Evidence, node: int | None, size: int, with_moments: bool) -> tuple[Tensor, Tensor]:
        """One pass over the atoms of a block, for one variable or for all.

        It gives the (2, variables, rows) means and variances, and the (size, variables, rows) probabilities.
        """
        values = evidence.values if node is None else evidence.values[node, None]
        sums, shares = (
            values.new_zeros(count, values.numel(), dtype=torch.float64) for count in (3 * with_moments, size)
        )
        for cells, points, masses in self.engine.marginals(evidence, node):
            cells, points, masses = cells - (node or 0) * evidence.rows, points.T.double(), masses.T.double()
            if with_moments:
                weighted = masses * points
                sums = sums.index_add(
                    1, cells, torch.stack([masses.sum(0), weighted.sum(0), (weighted * points).sum(0)])
                )
            if size:
                own = shares.new_zeros(size, len(cells)).scatter_add(0, points.clamp(0, size - 1).long(), masses)
                shares = shares.index_add(1, cells, own)
        gaps, codes = values.isnan(), torch.arange(size, device=values.device)[:, None, None]
        if with_moments:
            mean, square = sums[1:].view(2, *values.shape) / sums[0].view_as(values).where(gaps, 1)
            sums = torch.stack([mean, (square - mean.square()).clamp(min=0) * gaps])
        shares = torch.where(gaps, shares.view(size, *values.shape), values == codes)
        return sums, shares / shares.sum(0)

    def moments(self) -> tuple[Tensor, Tensor]:
        """The (rows, variables) means and variances."""
        mean, variance = self._each(lambda block: self._tallies(block, None, 0, True)[0], (2, len(self.model)))
        variance = variance.T * (self.scale * ~self.model.constant).double().square()
        return self._rows(mean.T), variance.to(self.loc.dtype)

    def probabilities(self, node: int | None) -> Tensor:
        """(variables, levels, rows) for a discrete model, or (1, levels, rows) for one discrete variable."""
        levels = self.model.layout.schema.levels
        size, count = (max(levels), len(levels)) if node is None else (levels[node], 1)
        shares = self._each(lambda block: self._tallies(block, node, size, False)[1].to(self.loc.dtype), (size, count))
        return shares.transpose(0, 1)

    def best_values(self) -> tuple[Tensor, Tensor]:
        """(rows, variables): each discrete gap's most probable level or continuous one's mean, and its spread."""
        levels = index(self.model.layout.schema.array, self.loc.device)[:, None]
        size = max(1, *self.model.layout.schema.levels)

        def answer(evidence: Evidence) -> Tensor:
            (mean, variance), shares = self._tallies(evidence, None, size, True)
            return torch.stack([torch.where(levels > 0, shares.argmax(0), mean), variance.sqrt()])

        best, spread = self._each(answer, (2, len(levels)), 1 + size // 32)
        return self._rows(best.T), spread.T * self.scale

    def atoms(self, node: int) -> tuple[Tensor, Tensor]:
        """One continuous variable's marginal, as (rows, atoms) increasing points and their masses, in float64."""
        found, start = [], 0
        for evidence in self.blocks():
            (known,) = (~evidence.values[node].isnan()).nonzero(as_tuple=True)
            values = evidence.values[node, known].double()
            found.append((start + known, values, torch.ones_like(values)))
            for cells, points, masses in self.engine.marginals(evidence, node):
                rows = (cells - node * evidence.rows)[:, None].expand_as(points)
                is_kept = (masses > 0) & evidence.values[node].isnan()[rows]
                found.append((start + rows[is_kept], points[is_kept].double(), masses[is_kept].double()))
            start += evidence.rows
        rows, points, masses = (torch.cat(part) for part in zip(*found, strict=True))
        order = points.argsort()
        order = order[rows[order].argsort(stable=True)]
        counts = rows.bincount(minlength=start)[:, None]
        steps = torch.arange(max(2, int(counts.max())), device=rows.device)
        chosen = order[counts.cumsum(0) - counts + steps.minimum(counts - 1)]  # padding repeats the last point
        masses = masses[chosen] * (steps < counts)
        points = points[chosen] * self.scale[node] * ~self.model.constant[node] + self.loc[node]
        return points, masses / masses.sum(1, keepdim=True)

    def sample(self, count: int) -> Tensor:
        """(count, rows, variables)."""
        step, size = per_chunk(self.engine.cost, self.loc.device, 4 * self.engine.block_cells), len(self.model)

        def draw(draws: int) -> Tensor:
            return self._each(lambda block: self.engine.sample(block, draws).permute(2, 0, 1), (draws, size), draws)

        parts = [self._rows(draw(span.stop - span.start).mT) for span in spans(count, step)]
        return torch.cat([self.loc.new_empty(0, self.shape.numel(), size), *parts])

    def mode(self) -> Tensor:
        return self._rows(self._each(self.engine.mode, (len(self.model),)).T)

    def _rows(self, standardised: Tensor) -> Tensor:
        """(..., rows, variables) in the data's units, with the cells that were present exactly as they were."""
        values = self.values.flatten(0, 1)
        rows = torch.addcmul(self.loc, self.scale * ~self.model.constant, standardised)
        return torch.where(values.isnan(), rows, values).to(self.loc.dtype)
