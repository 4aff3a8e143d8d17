"""The one gradient loop, and its usual objective: the log-likelihood, node by node."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.processes import ProcessGroup
from ..data.rows import Rows
from ..evaluation.factorisation import Factorisation, Term
from ..factors.base import Given, ScoredGiven
from ..factors.flow import Flow
from ..factors.layers import WIDE
from ..factors.marginal_transform import Curve
from ..launches import replayed
from ..progress import progress_bar
from ..randomness import generator, uniform
from ..tensors import per_chunk
from .holdout import MAX_HELD_OUT
from .spec import Spec

_POOL_CELLS, _POOL_STEPS = 1 << 26, 250
_MOST_CELLS, _CHECKED_CELLS = 200_000_000, 1 << 20  # that training reads by default, and that each check does
_MOST_PRODUCTS = 5e11  # rows times parameters, likewise
_MANY_NODES = 256  # their steps are dear, so they get small batches and a high rate
_CHECK_EVERY = 25
_PATIENCE = 3  # checks without progress before a node's learning rate is cut
_CUT, _CUTS = 0.3, 3  # a node stops at its third cut
_PROGRESS = 1e-3  # nats a row
_SURPRISE = 30.0  # nats below the median row
_EVIDENCE = 3.0  # nats over all held-out rows
_CLIP = 5.0  # of a node's gradient: one outlier's would swamp Adam's memory for hundreds of steps

History = list[tuple[int, float]]
"""Steps, with the held-out rows' mean gain over the start by then, in nats."""


class Objective(Protocol):
    @property
    def graph_device(self) -> torch.device | None:
        """Where its steps run, if they are known to be fit for `replayed`."""

    def step(self, share: Any, *batch: Any) -> None:
        """One update, with `share` of the steps still to come."""

    def check(self, is_last: bool) -> tuple[float, bool]:
        """Score the held-out rows and keep the best state. Give the gain so far, and whether to go on."""


def ascend(
    objective: Objective,
    batches: Iterator[Sequence[Tensor | None]],
    steps: int,
    check_every: int,
    spec: Spec,
    processes: ProcessGroup,
) -> History:
    """Step until `steps`, the deadline, or the objective's own stop."""
    if not steps or processes.first(spec.is_late):
        return []
    history, device = [(0, 0.0)], objective.graph_device
    update = objective.step if device is None else replayed(objective.step, device)
    with progress_bar(steps, "training", spec.training.progress) as bar:
        for step, batch in enumerate(batches, 1):
            update(1 - (step - 1) / steps, *batch)
            bar.update()
            is_due = step % check_every == 0
            is_last = step == steps or ((is_due or processes.size == 1) and processes.first(spec.is_late))
            if is_due or is_last:
                gain, goes_on = objective.check(is_last)
                history.append((step, gain))
                if is_last or not goes_on:
                    break
    return history


def annealed(share: Tensor | float) -> Tensor | float:
    """What multiplies the learning rate: it falls to 0 over the second half of the steps."""
    return (2 * share).clamp(max=1) if isinstance(share, Tensor) else min(1.0, 2 * share)


class Adam:
    """Adam's ascent on one tensor, with a warm-up, and Polyak averaging of its path."""

    def __init__(self, start: Tensor, memory: float = 0.99) -> None:
        self.current, self.average, self.memory = start.clone(), start.clone(), memory
        self.steps = start.new_zeros((), dtype=torch.float64)  # a replayed step cannot count on the host
        self.momentum, self.power = torch.zeros_like(start), torch.zeros_like(start)

    def step(self, gradient: Tensor, rate: Tensor | float) -> None:
        step = self.steps.add_(1)
        self.momentum.lerp_(gradient, 0.1)
        self.power.lerp_(gradient.square_(), 1 - self.memory)
        rate = rate * ((step / 10).clamp(max=1) * (1 - self.memory**step).sqrt() / (1 - 0.9**step))
        self.current.addcdiv_(self.momentum * rate, self.power.sqrt().add_(1e-8))
        self.average.lerp_(self.current, (5 / (step + 4)).clamp(min=0.02).to(self.current.dtype))

    def keep(self, rows: Tensor) -> None:
        for name in "current", "average", "momentum", "power":
            setattr(self, name, getattr(self, name)[rows])


class Columns(NamedTuple):
    """Standardised complete rows, laid out for `Term.read`."""

    values: Tensor
    context: Tensor | None
    is_observed: Tensor | None = None
    """Like `values`, if an E step drew some of the cells."""
    scores: Tensor | None = None
    """Like `values`: their normal scores, which saves finding those for every child."""

    @classmethod
    def of(cls, view: Factorisation, rows: Rows, transforms: Curve | None = None) -> "Columns":
        columns = cls(view.columns(rows.values), view.context_columns(rows.labelled_context), observed_cells(rows))
        return columns.scored(transforms)

    def scored(self, transforms: Curve | None) -> "Columns":
        if transforms is None:
            return self
        chunks = self.values.split(per_chunk(len(self.values), self.values.device, 1 << 16), 1)
        return self._replace(scores=torch.cat([transforms.scores(chunk)[0] for chunk in chunks], 1))

    def show(self, needed: Tensor) -> Tensor:
        """(nodes, rows): whether all the (nodes, members) cells `needed` were observed."""
        assert self.is_observed is not None
        return self.is_observed[needed].all(1)


def observed_cells(rows: Rows) -> Tensor | None:
    """(variables + 1, rows), and true in the last row, which empty slots read."""
    return None if rows.imputed is None else ~pad(rows.imputed.T, (0, 0, 0, 1))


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
    spec: Spec,
    processes: ProcessGroup,
) -> History:
    """Train the factors of `tasks` in place. Every process holds the same `rows`, and steps on its share of them."""
    options, count, device = spec.training, max(1, int(rows.count)), rows.device
    nodes = sum(len(task.term.nodes) for task in tasks)
    batch_size = 128 if count < 2000 or nodes > _MANY_NODES else 256 if count < 30_000 or spec.width > 32 else 512
    batch_size = -(-min(count, options.batch_size or batch_size) // processes.size)
    parameters = sum(tensor.numel() for task in tasks for tensor in task.parameters.values())
    affordable = min(_MOST_CELLS / nodes, _MOST_PRODUCTS / max(parameters, 1)) / batch_size
    steps = int(min(5000, 500 + count / 8, max(1000, affordable)))
    steps = steps if options.max_steps is None else options.max_steps
    if processes.size > 1:
        for tensor in (tensor for task in tasks for tensor in task.term.factor.tensors().values()):
            if tensor.is_floating_point():
                processes.add(tensor.mul_(processes.rank == 0))  # so that all start alike
        rows = rows.weighty()
        rows = rows[processes.rank % len(rows) :: processes.size]
    cumulative = None if rows.weights is None else rows.weights.cumsum(0)

    def draw(size: int) -> Rows:
        """One row from each of `size` equal strata: every row once, if that is how many there are."""
        strata = torch.arange(size, device=device, dtype=torch.float64)
        points = (strata + uniform(strata)) * (rows.count / size * (1 - 1e-12))
        return rows[points.long() if cumulative is None else torch.searchsorted(cumulative, points)]

    checks = Columns.of(view, held_out.sample(min(2 * MAX_HELD_OUT, max(512, _CHECKED_CELLS // nodes))), transforms)
    rate = options.learning_rate or (0.02 if nodes > _MANY_NODES else 0.01) * 32 / spec.width
    # A flow's network sees only normal scores, so a wide one can train in float32, twice as fast.
    dtype = torch.float32 if spec.family is Flow and spec.width >= WIDE else view.loc.dtype
    blocks = [_Block(task, checks, rate, dtype, processes) for task in tasks if task.parameters]
    if not blocks:
        return []
    is_own = all(
        type(each).__module__.startswith("tree_density.") for block in blocks for each in block.factor.modules()
    )
    objective = _Nodes(blocks, device if is_own and processes.size == 1 else None)
    # Rows are prepared in pools. One that holds every row serves until its noise should be renewed.
    width = sum(tensor[..., 0].numel() for block in blocks for tensor in block.held_out)
    pool = max(batch_size, min(count, _POOL_CELLS // width, _POOL_STEPS * batch_size, steps * batch_size))
    epochs = -(-_POOL_STEPS * batch_size // pool) if pool == count and spec.source is None else 1

    def batches() -> Iterator[list[Tensor]]:
        while True:
            columns = Columns.of(view, (spec.source or draw)(pool), transforms)
            for block in objective.active:
                block.pool = block.prepare(columns)
            for _ in range(epochs):
                order = torch.randperm(pool, device=device, generator=generator(device))
                for chosen in order.split(batch_size)[: pool // batch_size]:
                    prepared = (tensor for block in objective.active for tensor in block.pool)
                    yield [tensor.gather(-1, chosen.expand(*tensor.shape[:-1], -1)) for tensor in prepared]

    check_every = max(_CHECK_EVERY, steps // 60)
    history = ascend(objective, batches(), steps, check_every, spec, processes)
    for block in blocks if history else ():
        block.finish(drops_luck=spec.present is None)  # `td.train` judges the whole model itself
    return history


class _Nodes:
    """The log-likelihood is a sum over nodes that share no parameters, so each can stop on its own."""

    def __init__(self, blocks: list["_Block"], graph_device: torch.device | None) -> None:
        self.blocks, self.active, self.graph_device = blocks, blocks, graph_device

    def step(self, share: Tensor | float, *batch: Tensor) -> None:
        tensors, pace = iter(batch), annealed(share)
        for block in self.active:
            block.step(pace, *itertools.islice(tensors, len(block.pool)))

    def check(self, is_last: bool) -> tuple[float, bool]:
        self.active = [block for block in self.active if block.check()]
        return float(sum(block.gain for block in self.blocks)), bool(self.active)


class _Block:
    """Adam on one (nodes, parameters) matrix, so that each node's rate, best state and stop cost no loop."""

    def __init__(self, task: Task, held_out: Columns, rate: float, dtype: torch.dtype, processes: ProcessGroup) -> None:
        self.task, self.dtype, self.processes = task, dtype, processes
        self.parameters = task.parameters
        self.start = torch.cat([tensor.detach().reshape(len(tensor), -1) for tensor in self.parameters.values()], 1)
        self.start = self.start.to(dtype)
        self.held_out = self.pool = self.prepare(held_out)
        self.factor = task.term.select(torch.arange(len(self.start), device=self.start.device), dtype).factor
        self.adam, self.best = Adam(self.start), self.start.clone()
        self.rate = self.start.new_full((len(self.start), 1), rate)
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
        chunks = zip(*(tensor.split(step, -1) for tensor in self.held_out[:-1]), strict=True)
        scores = torch.cat([factor.prepared_log_prob(*chunk) for chunk in chunks], 1)
        self.processes.add(scores)  # so that every rank decides alike
        return scores / self.processes.size

    def step(self, pace: Tensor | float, *prepared: Tensor) -> None:
        *batch, counts = prepared
        with torch.enable_grad():
            current = self.adam.current.detach().requires_grad_()
            scores = self.factor.view(self._unpack(current)).prepared_log_prob(*batch)
            (gradient,) = torch.autograd.grad(scores, current, counts / (counts.shape[1] * self.processes.size))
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
        self.stalls = (self.stalls + 1) * ~(score > record + _PROGRESS)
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
