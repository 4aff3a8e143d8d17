"""Questions about rows with missing cells, put to an engine in blocks that bound the memory."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..evaluation.batches import batch_shape
from ..evaluation.factorisation import Factorisation
from ..inference.states import IMPOSSIBLE
from ..randomness import replayable
from ..tensors import index, per_chunk, recomputed, spans
from .base import Engine, Evidence
from .choice import choose_engine, route_rows
from .errors import Tolerance
from .event import Event


class Query:
    """Its results are in the data's units, with the batch flattened to one axis of rows."""

    _is_rough = False

    def __init__(
        self,
        model: Factorisation,
        x: Tensor,
        context: Tensor | None,
        tolerance: Tolerance | None,
        event: Event | None = None,
    ) -> None:
        x = x.to(model.loc.device)
        x = x if event is None else x.expand(*batch_shape(x, event.low), -1)
        self.model, self.x, self.context, self.tolerance, self.event = model, x, context, tolerance, event
        self.shape, self.contexts, leading = batch_shape(x, context), None, 0
        if context is not None:  # rows share their context along the trailing axes that it does not span
            sizes = (1,) * (len(self.shape) + 1 - context.ndim) + context.shape[:-1]
            leading = max((axis + 1 for axis, size in enumerate(sizes) if size != 1), default=0)
            context = context.reshape(*sizes[:leading], context.shape[-1]).expand(*self.shape[:leading], -1)
            self.contexts = model.context_columns(context.reshape(-1, context.shape[-1]))
        counts = math.prod(self.shape[:leading]), math.prod(self.shape[leading:])
        self.values = x.expand(*self.shape, -1).reshape(*counts, len(model))
        self.loc, self.scale = model.loc[: len(model)], model.scale[: len(model)]
        self.bounds = self.sets = self.restricted = None
        if event is not None:
            sides = (
                side.to(x.device).expand(*self.shape, -1).reshape(self.values.shape) for side in (event.low, event.high)
            )
            bounds, sets = torch.stack([*sides]), event.sets(len(model)).to(x.device)
            self.bounds = (
                ((bounds.nan_to_num(0, 0, 0) - self.loc) / self.scale)
                .where(bounds.isfinite(), bounds)
                .to(self.loc.dtype)
            )
            self.sets = ((sets - self.loc[:, None]) / self.scale[:, None]).detach().to(self.loc.dtype)
            self.restricted = bounds.isfinite().flatten(0, 2).any(0) | ~sets[:, 0].isnan()

    @cached_property
    def engine(self) -> Engine:
        """One engine that can answer every row."""
        missing = self.x.isnan().reshape(-1, len(self.model))
        engine = choose_engine(self.model, missing, self.contexts, self.tolerance, self._is_rough, self.restricted)
        if torch.jit.is_tracing() and not engine.is_traceable:
            raise ValueError("this model's work depends on which cells are missing, so it cannot be traced")
        return engine

    @cached_property
    def _routes(self) -> list[tuple[Engine, Tensor]]:
        """Engines and their rows, where `engine` would sample a row that has an exact answer. Otherwise none."""
        if self._is_rough or self.draws_directly:
            return []
        routes = list(route_rows(self.model, self.values.isnan().flatten(0, 1), self.tolerance, self.engine))
        return [] if all(engine is self.engine for engine, _ in routes) else routes

    @property
    def draws_directly(self) -> bool:
        """Whether `engine` draws straight from the posterior. Otherwise it samples by importance, to a tolerance."""
        return self.engine.draws_directly

    @property
    def row_cost(self) -> int:
        """About how many floats `engine` computes for a row under all the components, or for each importance draw."""
        return self.engine.row_cost

    def on_coarse_grids(self) -> "Query":
        """The same query, on coarse grids if it needs any. They serve for imputing, but not for scores."""
        new = copy.copy(self)
        new.engine = self.engine.coarse()
        return new

    def roughly(self) -> "Query":
        """For fitting: on coarse grids, by importance sampling where elimination is dear, and all by one `engine`."""
        new = Query(self.model, self.x, self.context, self.tolerance, self.event)
        new._is_rough = True
        return new

    def blocks(self, draws: int = 1) -> Iterator[Evidence]:
        """The rows in order, for `engine`."""
        count, run, _ = self.values.shape
        cost, device = self.engine.cost * draws, self.loc.device
        cells = self.engine.block_cells
        for contexts in spans(count, per_chunk(run * cost + self.engine.context_cost, device, cells)):
            for rows in spans(run, per_chunk(cost, device, cells)):
                yield self._evidence(contexts, rows)

    def _evidence(self, contexts: Tensor | slice, rows: Tensor | slice) -> Evidence:
        size = len(self.model)
        columns = self.model.columns(self.values[contexts, rows].reshape(-1, size))[:-1]
        bounds = None if self.bounds is None else self.bounds[:, contexts, rows].reshape(2, -1, size).mT
        return Evidence(columns, None if self.contexts is None else self.contexts[:, contexts], bounds, self.sets)

    def _tasks(self, draws: int = 1) -> Iterator[tuple[Engine, Evidence]]:
        """Every row in a block, with the engine that answers it."""
        if not self._routes:
            yield from ((self.engine, block) for block in self.blocks(draws))
        for engine, routed in self._routes:
            for rows in routed.split(per_chunk(engine.cost * draws, routed.device, engine.block_cells)):
                yield engine, self._evidence(rows // self.values.shape[1], rows % self.values.shape[1])

    def _in_order(self, results: Tensor) -> Tensor:
        """From the order of `_tasks` to that of the rows, along the last axis."""
        return results[..., torch.cat([rows for _, rows in self._routes]).argsort()] if self._routes else results

    def _each(
        self,
        answer: Callable[[Engine, Evidence], Tensor],
        shape: tuple[int, ...],
        draws: int = 1,
        is_random: bool = False,
    ) -> Tensor:
        """The blocks' answers, of which each is `shape` followed by its rows."""
        if not self.shape.numel():
            return self.loc.new_empty(*shape, 0)
        answers = []
        for engine, block in self._tasks(draws):
            is_repeated = torch.is_grad_enabled() and engine.is_heavy and self.shape.numel() * engine.cost > 1 << 19
            function = answer
            if is_repeated:
                function = replayable(answer) if is_random else engine.repeatable(answer)
            answers.append(recomputed(function, engine, block, if_=is_repeated))
        return answers[0] if len(answers) == 1 and not self._routes else self._in_order(torch.cat(answers, -1))

    def log_evidence(self) -> Tensor:
        inferred = [bool(domain and domain.is_inferred) for domain in self.model.layout.schema.domains]
        is_inferred = index(inferred, self.loc.device).bool()[:, None]

        def answer(engine: Engine, evidence: Evidence) -> Tensor:
            missing, is_possible = evidence.values.isnan(), None
            if (domains := self.model.domains) is not None:  # an engine would search long for mass that is not there
                is_allowed = missing | domains.contains(evidence.values) | is_inferred
                values = evidence.values.where(is_allowed, domains.nearest(evidence.values).to(evidence.values))
                evidence, is_possible = evidence._replace(values=values), is_allowed.all(0)
            scores = engine.log_evidence(evidence)
            if is_possible is not None:
                scores = scores.where(is_possible, IMPOSSIBLE)
            if len(self.model.layout.schema.continuous):
                scores = scores - self.scale.log() @ (~missing).to(self.scale.dtype)
            return scores.masked_fill(scores < IMPOSSIBLE / 2, -math.inf).where(evidence.is_given.any(0), 0)

        scores = self._each(answer, ()).to(self.loc.dtype)
        return scores if self.event is None else scores.masked_fill(self.contradictions().any(1), -math.inf)

    def contradictions(self) -> Tensor:
        """(rows, variables): the cells that are observed outside the event, or to which it plainly leaves no value."""
        evidence, levels = (
            self._evidence(slice(None), slice(None)),
            index(self.model.layout.schema.array, self.loc.device),
        )
        assert evidence.bounds is not None
        nodes, rows = torch.meshgrid(
            *(torch.arange(size, device=levels.device) for size in evidence.values.shape), indexing="ij"
        )
        is_outside = ~evidence.allows(nodes, rows, evidence.values[..., None])[..., 0]
        low, high = evidence.bounds.detach().double()
        is_empty = (low.ceil().clamp(min=0) > high.floor().minimum(levels[:, None] - 1)).where(
            levels[:, None] > 0, low >= high
        )
        if (domains := self.model.domains) is not None:
            least, most = domains.inward(*evidence.bounds.detach())
            least, most = least.maximum(domains.low), most.minimum(domains.high)
            has_room = torch.where(domains.step > 0, least <= most + domains.step / 2, least < most)
            has_room |= domains._replace(low=low, high=high).holds_atoms().any(1)
            is_empty = is_empty.where(levels[:, None] > 0, ~has_room)
        return is_empty.where(evidence.values.isnan(), is_outside).T

    def log_joint(self) -> Tensor:
        """(components, rows), up to a constant for each row."""
        return self._each(lambda engine, block: engine.log_joint(block), (self.model.layout.components,)).to(
            self.loc.dtype
        )

    def _tallies(
        self, engine: Engine, evidence: Evidence, node: int | None, size: int, with_moments: bool
    ) -> tuple[Tensor, Tensor]:
        """One pass over the atoms of a block, for one variable or for all.

        It gives the (2, variables, rows) means and variances, and the (size, variables, rows) probabilities.
        """
        values = evidence.values if node is None else evidence.values[node, None]
        sums, shares = (
            values.new_zeros(count, values.numel(), dtype=torch.float64) for count in (3 * with_moments, size)
        )
        for cells, points, masses, _ in engine.marginals(evidence, node):
            cells, points, masses = cells - (node or 0) * evidence.rows, points.T.double(), masses.T.double()
            if with_moments:
                weighted = masses * points
                sums = sums.index_add(
                    1, cells, torch.stack([masses.sum(0), weighted.sum(0), (weighted * points).sum(0)])
                )
            if size:
                by_level = shares.new_zeros(size, len(cells)).scatter_add(0, points.clamp(0, size - 1).long(), masses)
                shares = shares.index_add(1, cells, by_level)
        missing, codes = values.isnan(), torch.arange(size, device=values.device)[:, None, None]
        if with_moments:
            mean, square = sums[1:].view(2, *values.shape) / sums[0].view_as(values).where(missing, 1)
            sums = torch.stack([mean, (square - mean.square()).clamp(min=0) * missing])
        shares = torch.where(missing, shares.view(size, *values.shape), values == codes)
        return sums, shares / shares.sum(0)

    def moments(self) -> tuple[Tensor, Tensor]:
        """The (rows, variables) means and variances."""
        shape = 2, len(self.model)
        mean, variance = self._each(lambda engine, block: self._tallies(engine, block, None, 0, True)[0], shape)
        variance = variance.T * (self.scale * ~self.model.constant).double().square()
        return self._rows(mean.T), variance.to(self.loc.dtype)

    def probabilities(self, node: int | None) -> Tensor:
        """(variables, levels, rows) for a discrete model, or (1, levels, rows) for one discrete variable."""
        levels = self.model.layout.schema.levels
        size, count = (max(levels), len(levels)) if node is None else (levels[node], 1)

        def answer(engine: Engine, evidence: Evidence) -> Tensor:
            return self._tallies(engine, evidence, node, size, False)[1].to(self.loc.dtype)

        return self._each(answer, (size, count)).transpose(0, 1)

    def best_values(self) -> tuple[Tensor, Tensor]:
        """(rows, variables): each discrete cell's most probable level or continuous one's mean, and its spread."""
        levels = index(self.model.layout.schema.array, self.loc.device)[:, None]
        size = max(1, *self.model.layout.schema.levels)

        def answer(engine: Engine, evidence: Evidence) -> Tensor:
            (mean, variance), shares = self._tallies(engine, evidence, None, size, True)
            return torch.stack([torch.where(levels > 0, shares.argmax(0), mean), variance.sqrt()])

        best, spread = self._each(answer, (2, len(levels)), 1 + size // 32)
        return self._rows(best.T), spread.T * self.scale

    def atoms(self, node: int) -> tuple[Tensor, Tensor, Tensor]:
        """One continuous variable's marginal, in float64: (rows, atoms) increasing points, their masses, and edges.

        The last are those of `Atoms`, with NaN where the engine does not know them.
        """
        found, start = [], 0
        for engine, evidence in self._tasks():
            (known,) = (~evidence.values[node].isnan()).nonzero(as_tuple=True)
            values = evidence.values[node, known, None].double().expand(-1, 3)
            found.append((start + known, values, torch.ones_like(values[:, 0])))
            for cells, points, masses, edges in engine.marginals(evidence, node):
                rows = (cells - node * evidence.rows)[:, None].expand_as(points)
                is_kept = (masses > 0) & evidence.values[node].isnan()[rows]
                places = pad(points[is_kept].double()[:, None], (0, 2), value=math.nan)
                if edges is not None:
                    places[:, 1:] = edges[is_kept]
                found.append((start + rows[is_kept], places, masses[is_kept].double()))
            start += evidence.rows
        rows, places, masses = (torch.cat(field) for field in zip(*found, strict=True))
        order = places[:, 0].argsort()
        order = order[rows[order].argsort(stable=True)]
        counts = rows.bincount(minlength=start)[:, None]
        steps = torch.arange(max(2, int(counts.max())), device=rows.device)
        chosen = order[counts.cumsum(0) - counts + steps.minimum(counts - 1)]  # padding repeats the last point
        masses = masses[chosen] * (steps < counts)
        places = places[chosen] * self.scale[node] * ~self.model.constant[node] + self.loc[node]
        places = self._in_order(places.movedim(0, -1)).movedim(-1, 0)
        return places[:, :, 0], self._in_order(masses.T / masses.sum(1)).T, places[:, :, 1:]

    def sample(self, count: int) -> Tensor:
        """(count, rows, variables)."""
        engines, size = [engine for engine, _ in self._routes] or [self.engine], len(self.model)
        step = min(per_chunk(engine.cost, self.loc.device, 4 * engine.block_cells) for engine in engines)

        def draw(draws: int) -> Tensor:
            def answer(engine: Engine, evidence: Evidence) -> Tensor:
                return engine.sample(evidence, draws).permute(2, 0, 1)

            return self._each(answer, (draws, size), draws, is_random=True)

        chunks = [self._recorded_rows(draw(span.stop - span.start).mT) for span in spans(count, step)]
        return torch.cat([self.loc.new_empty(0, self.shape.numel(), size), *chunks])

    def mode(self) -> Tensor:
        return self._recorded_rows(self._each(lambda engine, block: engine.mode(block), (len(self.model),)).T)

    def _recorded_rows(self, standardised: Tensor) -> Tensor:
        """`_rows` for values that are on their domains, and must be exactly so."""
        if not self.model.layout.schema.domains:
            return self._rows(standardised)
        values, rows = self.values.flatten(0, 1), self.model.rows(standardised.flatten(0, -2).T.to(self.loc.dtype))
        rows = torch.where(self.model.constant, self.loc, rows).reshape(standardised.shape)
        return torch.where(values.isnan(), rows, values).to(self.loc.dtype)

    def _rows(self, standardised: Tensor) -> Tensor:
        """(..., rows, variables) in the data's units, with the observed cells exactly as they were."""
        values = self.values.flatten(0, 1)
        rows = torch.addcmul(self.loc, self.scale * ~self.model.constant, standardised)
        return torch.where(values.isnan(), rows, values).to(self.loc.dtype)
