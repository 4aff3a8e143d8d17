"""The usual objective of gradient training: the log-likelihood, node by node."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.rows import Rows
from ..data.supply import Supply, shuffled
from ..evaluation.factorisation import Factorisation, Term
from ..factors.base import Given, ScoredGiven
from ..factors.flow import Flow
from ..factors.marginal_transform import Curve
from ..queries.base import has_evidence_below
from ..randomness import uniform
from ..tensors import per_chunk, spans
from .ascent import Adam, History, annealed, ascend
from .budget import Budget
from .spec import Spec

_POOL_CELLS, _POOL_STEPS = 1 << 26, 250
_CHECK_EVERY = 25
_PATIENCE = 3  # checks without progress before a node's learning rate is cut
_CUT, _CUTS = 0.3, 3  # a node stops at its third cut
_SURPRISE = 30.0  # nats below the median row
_EVIDENCE = 3.0  # nats over all held-out rows
_CLIP = 5.0  # of a node's gradient: one outlier's would swamp Adam's memory for hundreds of steps


class Columns(NamedTuple):
    """Standardised complete rows, laid out for `Term.read`."""

    values: Tensor
    context: Tensor | None
    is_observed: Tensor | None = None
    """`observed_cells`, if an E step drew some of the cells."""
    scores: Tensor | None = None
    """Like `values`: their normal scores, which saves finding those for every child."""

    @classmethod
    def of(cls, view: Factorisation, rows: Rows, transforms: Curve | None = None) -> "Columns":
        context = view.context_columns(rows.labelled_context)
        return cls(view.columns(rows.values), context, observed_cells(view, rows)).scored(transforms)

    def scored(self, transforms: Curve | None) -> "Columns":
        if transforms is None:
            return self
        chunks = self.values.split(per_chunk(len(self.values), self.values.device, 1 << 16), 1)
        return self._replace(scores=torch.cat([transforms.scores(chunk)[0] for chunk in chunks], 1))

    def show(self, needed: Tensor) -> Tensor:
        """(nodes, rows): whether all the (nodes, members) cells `needed` were observed."""
        assert self.is_observed is not None
        return self.is_observed[needed].all(1)


def observed_cells(view: Factorisation, rows: Rows) -> Tensor | None:
    """(2 variables + 1, rows): the observed cells, a row of true for empty slots, and then the informed cells.

    A cell is informed if it or a descendant is observed. Any other integrates to 1, and would only echo the last model.
    """
    if rows.imputed is None:
        return None
    return torch.cat([~pad(rows.imputed.T, (0, 0, 0, 1)), has_evidence_below(view, ~rows.imputed.T)])


class Task(NamedTuple):
    """Some nodes to train."""

    term: Term
    jitter: Tensor | None
    """(nodes, 1 + continuous parents, 1): the widths of the uniform noise that dequantises what they read."""
    needed: Tensor | None = None
    """(nodes, members): the cells that must be observed for a row to count."""

    @property
    def parameters(self) -> dict[str, Tensor]:
        """Those that are not frozen."""
        return {name: tensor for name, tensor in self.term.factor.named_parameters() if tensor.requires_grad}

    def read(self, data: Columns) -> tuple[Tensor, Given]:
        value, (inputs, codes) = self.term.read(data.values, data.context)
        if self.jitter is not None:
            noise = uniform(value, *self.jitter.shape[:2], value.shape[1]).sub_(0.5).mul_(self.jitter)
            value += noise[:, 0]
            inputs[:, : self.term.slots] += noise[:, 1:]
        if self.jitter is not None or data.scores is None:
            return value, Given(inputs, codes)
        given = ScoredGiven(inputs, codes)
        given.scores = data.scores[self.term.parents[:, : self.term.slots]]
        return value, given

    def prepare(self, data: Columns) -> tuple[Tensor, ...]:
        """The factor's own preparation, and then whether each row counts for each node."""
        value, given = self.read(data)
        counts = value.new_ones(()).expand_as(value)
        if self.needed is not None and data.is_observed is not None:
            counts = data.show(self.needed).to(value.dtype)
        return *self.term.factor.prepare(value, given), counts


def train_nodes(
    view: Factorisation,
    tasks: list[Task],
    transforms: Curve | None,
    rows: Rows,
    held_out: Rows,
    supply: Supply,
    budget: Budget,
    spec: Spec,
) -> History:
    """Train the factors of `tasks` in place, on `rows` and then on the rest of their `supply`."""
    processes, steps = supply.processes, budget.steps
    batch_size = -(-budget.batch_size // processes.size)
    for tensor in (tensor for task in tasks for tensor in task.term.factor.tensors().values()):
        if tensor.is_floating_point():
            processes.agreed(tensor)
    checks = Columns.of(view, held_out.sample(budget.checked), transforms)
    # A flow's network sees only normal scores, so it can train in float32, twice as fast.
    dtype = torch.float32 if spec.family is Flow and spec.present is None else view.loc.dtype
    blocks = [_Block(task, checks, budget, dtype, supply) for task in tasks if task.parameters]
    if not blocks:
        return []
    objective = _Nodes(blocks)
    # Rows are prepared in pools. One that holds every row serves until its noise should be renewed.
    width = sum(tensor[..., 0].numel() for block in blocks for tensor in block.held_out)
    count = max(1, int(rows.count) // processes.size)
    pool = min(count, _POOL_CELLS // width, _POOL_STEPS * min(batch_size, 512), steps * batch_size)
    pool = max(pool, batch_size)
    epochs = -(-_POOL_STEPS * batch_size // pool) if pool == count and not (spec.source or supply.unseen) else 1
    pools = supply.pools(rows, pool, batch_size) if spec.source is None else map(spec.source, itertools.repeat(pool))

    def batches() -> Iterator[list[Tensor]]:
        for drawn in pools:
            columns = Columns.of(view, drawn, transforms)
            for block in objective.active:
                block.pool = block.prepare(columns)
            for _ in range(epochs):
                for chosen in shuffled(drawn, batch_size):
                    prepared = (tensor for block in objective.active for tensor in block.pool)
                    yield [tensor.gather(-1, chosen.expand(*tensor.shape[:-1], -1)) for tensor in prepared]

    check_every = max(_CHECK_EVERY, steps // 60)
    history = ascend(objective, batches(), steps, check_every, spec, processes)
    for block in blocks if history else ():
        block.finish(drops_luck=spec.present is None)  # `td.train` judges the whole model itself
    return history


class _Nodes:
    """The log-likelihood is a sum over nodes that share no parameters, so each can stop on its own."""

    def __init__(self, blocks: list["_Block"]) -> None:
        self.blocks = self.active = blocks

    def step(self, share: Tensor | float, *batch: Tensor) -> None:
        tensors, pace = iter(batch), annealed(share)
        for block in self.active:
            block.step(pace, *itertools.islice(tensors, len(block.pool)))

    def check(self, is_last: bool) -> tuple[float, bool]:
        self.active = [block for block in self.active if block.check()]
        return float(sum(block.gain for block in self.blocks)), bool(self.active)


class _Block:
    """Adam on one (nodes, parameters) matrix, so that each node's rate, best state and stop cost no loop."""

    def __init__(self, task: Task, held_out: Columns, budget: Budget, dtype: torch.dtype, supply: Supply) -> None:
        self.task, self.progress, self.dtype = task, budget.progress, dtype
        self.processes, self.share = supply.processes, supply.share
        self.parameters = task.parameters
        self.start = torch.cat([tensor.detach().reshape(len(tensor), -1) for tensor in self.parameters.values()], 1)
        self.start = self.start.to(dtype)
        self.held_out = self.pool = self.prepare(held_out)
        self.factor = task.term.select(torch.arange(len(self.start), device=self.start.device), dtype).factor
        self.adam, self.best = Adam(self.start), self.start.clone()
        self.rate = self.start.new_full((len(self.start), 1), budget.rate)
        self.active = torch.arange(len(self.start), device=self.start.device)
        self.stalls, self.cuts = torch.zeros_like(self.active), torch.zeros_like(self.active)
        self.whole = self.factor, self.held_out
        # A row that is already a wild outlier gets less say, or it alone would choose the best state.
        scores = self._held_out_scores(self.start)
        self.say = (_SURPRISE / (scores.median(1, keepdim=True).values - scores).clamp(min=_SURPRISE)).nan_to_num(1)
        self.say *= self.held_out[-1]
        self.start_scores = scores * self.say
        self.best_score = self.start_scores.mean(1).nan_to_num(-math.inf, -math.inf, -math.inf)

    @property
    def gain(self) -> Tensor:
        return (self.best_score - self.start_scores.mean(1)).nan_to_num(0, 0, 0).sum()

    def prepare(self, columns: Columns) -> tuple[Tensor, ...]:
        return tuple(each.to(self.dtype) if each.is_floating_point() else each for each in self.task.prepare(columns))

    def _unpack(self, matrix: Tensor) -> dict[str, Tensor]:
        shapes = [tensor.shape[1:] for tensor in self.parameters.values()]
        pieces = zip(self.parameters, matrix.split([shape.numel() for shape in shapes], 1), shapes, strict=True)
        return {name: piece.view(len(matrix), *shape) for name, piece, shape in pieces}

    def _held_out_scores(self, matrix: Tensor) -> Tensor:
        factor = self.factor.view(self._unpack(matrix))
        step = per_chunk(len(matrix) * factor.cost, matrix.device, least=256)
        scores = torch.zeros_like(self.held_out[-1], memory_format=torch.contiguous_format)
        for span in spans(scores.shape[1], step)[self.processes.rank :: self.processes.size]:
            scores[:, span] = factor.prepared_log_prob(*(tensor[..., span] for tensor in self.held_out[:-1]))
        self.processes.add(scores)  # so that every rank decides alike
        return scores

    def step(self, pace: Tensor | float, *prepared: Tensor) -> None:
        *batch, counts = prepared
        with torch.enable_grad():
            current = self.adam.current.detach().requires_grad_()
            scores = self.factor.view(self._unpack(current)).prepared_log_prob(*batch)
            # Weights passed as `grad_outputs` would make torch import sympy, which takes longer than a small fit.
            (gradient,) = torch.autograd.grad((scores * (counts * (self.share / counts.shape[1]))).sum(), current)
        self.processes.add(gradient.nan_to_num_(0, 0, 0))
        gradient *= (_CLIP / gradient.norm(dim=1, keepdim=True)).clamp(max=1)
        self.adam.step(gradient, self.rate * pace)

    def check(self) -> bool:
        """Score the held-out rows, keep each node's best state, and say whether any node goes on."""
        scores = self._held_out_scores(self.adam.average) * self.say[self.active]
        score = scores.mean(1).nan_to_num(-math.inf, -math.inf, -math.inf)
        record = self.best_score[self.active]
        self.best[self.active] = torch.where((score > record)[:, None], self.adam.average, self.best[self.active])
        self.best_score[self.active] = torch.maximum(score, record)
        self.stalls = (self.stalls + 1) * ~(score > record + self.progress)
        cut = self.stalls >= _PATIENCE
        self.rate.copy_(torch.where(cut[:, None], self.rate * _CUT, self.rate))
        self.stalls, self.cuts = self.stalls * ~cut, self.cuts + cut
        # A node that stalls before it has shown any real gain would be left at its start anyway.
        gain = (self.best_score - self.start_scores.mean(1))[self.active] * scores.shape[1]
        (going,) = (self.cuts < torch.where(gain < _EVIDENCE, 1, _CUTS)).nonzero(as_tuple=True)
        # New shapes cost a GPU more than a few idle nodes do.
        if 0 < len(going) < len(self.active) * (1 if going.device.type == "cpu" else 0.5):
            self._keep(going)
        return len(going) > 0

    def _keep(self, nodes: Tensor) -> None:
        self.adam.keep(nodes)
        for name in "rate", "active", "stalls", "cuts":
            setattr(self, name, getattr(self, name)[nodes])
        extras = (None if tensor is None else tensor[nodes] for tensor in self.task[1:])
        self.factor = self.task.term.select(nodes, self.dtype).factor
        self.task = Task(self.task.term.select(nodes), *extras)
        self.held_out, self.pool = (tuple(tensor[nodes] for tensor in data) for data in (self.held_out, self.pool))

    def finish(self, drops_luck: bool) -> None:
        """Store each node's best state, unless its gain over the start could be luck."""
        if not self.best_score.isfinite().all():
            raise ValueError(
                f"{type(self.task.term.factor).__name__} never gave the held-out rows a finite score; "
                "check the data for extreme values, or lower the learning rate"
            )
        self.factor, self.held_out = self.whole
        gains = self._held_out_scores(self.best) * self.say - self.start_scores
        # A likelihood ratio must be large, and must not rest on a few rows.
        is_luck = gains.sum(1) <= _EVIDENCE + (gains.var(1, correction=0) * gains.shape[1]).sqrt()
        for name, tensor in self._unpack(torch.where(is_luck[:, None] & drops_luck, self.start, self.best)).items():
            self.parameters[name].copy_(tensor)
