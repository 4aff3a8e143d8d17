"""The one training loop: minibatch descent on the cross-entropy, node by node.

h(g, f) is a sum over nodes that share no parameters. So each node has its own learning rate, its own
best state and its own moment to stop, while one batched step serves them all.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..data.processes import ProcessGroup
from ..evaluation.factorisation import Term
from ..factors.base import Given
from ..randomness import generator
from ..tensors import per_chunk, whole_number
from .availability import usable_rows

_POOL_CELLS, _POOL_STEPS = 1 << 26, 250
_CHECK_EVERY = 25
_PATIENCE = 3  # checks without progress before a node's learning rate is cut
_CUT, _CUTS = 0.3, 3  # a node stops at its third cut
_PROGRESS = 1e-3  # nats a row
_SURPRISE = 30.0  # nats below the median row
_EVIDENCE = 3.0  # nats over all held-out rows

History = list[tuple[int, float]]
"""Steps, with the held-out rows' mean gain over the start by then, in nats."""


@dataclass(frozen=True)
class Training:
    """Limits and settings for gradient training. Those left as `None` are chosen from the data.

    Args:
        max_steps: The most gradient steps. With 0, the model is its closed-form start.
        max_seconds: Take no step once this long has passed since the fit began.
        batch_size: Rows in each step.
        learning_rate: Adam's first learning rate. Each node lowers its own as it converges.
        progress: Whether to show a progress bar. By default it appears after two seconds.
    """

    max_steps: int | None = None
    max_seconds: float | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        for name, least in ("max_steps", 0), ("batch_size", 1):
            if getattr(self, name) is not None:
                whole_number(getattr(self, name), name, least)
        if not (self.max_seconds is None or (isinstance(self.max_seconds, Real) and self.max_seconds >= 0)):
            raise ValueError(f"max_seconds must be a number that is not negative, not {self.max_seconds!r}")
        rate = self.learning_rate
        if not (rate is None or (isinstance(rate, Real) and 0 < rate < math.inf)):
            raise ValueError(f"learning_rate must be a positive number, not {rate!r}")


class Columns(NamedTuple):
    """Standardised rows, laid out for `Term.read`."""

    values: Tensor
    context: Tensor | None
    is_present: Tensor | None = None
    """Like `values`, if some cells are only stand-ins."""


class Task(NamedTuple):
    """Some nodes to train, and the widths of the uniform noise that dequantises what they read."""

    term: Term
    jitter: Tensor | None
    """(nodes, 1 + continuous parents, 1)."""
    needed: Tensor | None = None
    """(nodes, members): what a row must show to count."""

    def read(self, data: Columns) -> tuple[Tensor, Given]:
        value, (inputs, codes) = self.term.read(data.values, data.context)
        if self.jitter is not None:
            noise = (
                value.new_empty(*self.jitter.shape[:2], value.shape[1]).uniform_(
                    -0.5, 0.5, generator=generator(value.device)
                )
                * self.jitter
            )
            value += noise[:, 0]
            inputs[:, : self.term.slots] += noise[:, 1:]
        return value, Given(inputs, codes)

    def prepare(self, data: Columns) -> tuple[Tensor, ...]:
        """The factor's own preparation, and then whether each row counts for each node."""
        value, given = self.read(data)
        counts = value.new_ones(()).expand_as(value)
        if self.needed is not None and data.is_present is not None:
            counts = usable_rows(self.needed, data.is_present).to(value.dtype)
        return *self.term.factor.prepare(value, given), counts


class Source(NamedTuple):
    """Where training rows come from."""

    draw: Callable[[int], Columns]
    rows: float
    """How many rows it is worth."""
    is_endless: bool
    """Whether every draw is new."""
    processes: ProcessGroup
    """The processes whose gradients are averaged. Each takes its share of a batch."""


def train(tasks: list[Task], source: Source, held_out: Columns, options: Training, began: float) -> History:
    """Train the factors of `tasks` in place."""
    count = round(source.rows)
    batch_size = min(count, options.batch_size or (128 if count < 2000 else 256 if count < 30_000 else 512))
    max_steps = int(min(5000, 500 + count / 8)) if options.max_steps is None else options.max_steps
    deadline = began + (math.inf if options.max_seconds is None else options.max_seconds)
    processes, batch_size = source.processes, -(-batch_size // source.processes.size)
    if not max_steps or processes.first(time.monotonic() >= deadline):
        return []
    gains = []
    learners = active = [_Learner(task, held_out, options.learning_rate or 0.01, processes) for task in tasks]
    # Rows are prepared in pools. One that holds every row serves until its noise should be renewed.
    width = sum(part[..., 0].numel() for learner in learners for part in learner.held_out)
    pool = max(batch_size, min(count, _POOL_CELLS // width, _POOL_STEPS * batch_size, max_steps * batch_size))
    lifetime = _POOL_STEPS if pool == count and not source.is_endless else pool // batch_size
    with progress_bar(max_steps, options) as bar:
        for step in range(max_steps):
            if step % lifetime == 0:
                rows = source.draw(pool)
                for learner in active:
                    learner.pool = learner.task.prepare(rows)
            if (place := step % lifetime % (pool // batch_size)) == 0:
                batches = torch.randperm(
                    pool, device=held_out.values.device, generator=generator(held_out.values.device)
                ).split(batch_size)
            for learner in active:
                learner.step(batches[place])
            bar.update()
            is_due = (step + 1) % _CHECK_EVERY == 0
            last = step + 1 == max_steps or (
                (is_due or processes.size == 1) and processes.first(time.monotonic() >= deadline)
            )
            if last or is_due:
                active = [learner for learner in active if learner.check()]
                gains.append((step + 1, sum(learner.gain for learner in learners)))
                if last or not active:
                    break
    for learner in learners:
        learner.finish()
    return [(0, 0.0), *((step, float(gain)) for step, gain in gains)]


def progress_bar(steps: int, options: Training) -> tqdm:
    hidden, delay = options.progress is False, 0 if options.progress else 2
    return tqdm(total=steps, desc="training", unit="step", leave=False, disable=hidden, delay=delay)


class Adam:
    """Adam's ascent on one tensor, with a warm-up, and a running average of its path."""

    def __init__(self, start: Tensor) -> None:
        self.current, self.average, self.steps = start.clone(), start.clone(), 0
        self.momentum, self.power = torch.zeros_like(start), torch.zeros_like(start)

    def step(self, gradient: Tensor, rate: Tensor | float) -> None:
        self.steps = step = self.steps + 1
        self.momentum.lerp_(gradient, 0.1)
        self.power.lerp_(gradient.square_(), 0.01)
        rate = rate * (min(1, step / 10) * math.sqrt(1 - 0.99**step) / (1 - 0.9**step))
        self.current.addcdiv_(self.momentum * rate, self.power.sqrt().add_(1e-8))
        # Late weights wander about the optimum, and their average lies nearer to it.
        self.average.lerp_(self.current, max(0.02, 5 / (step + 4)))

    def keep(self, rows: Tensor) -> None:
        for name in "current", "average", "momentum", "power":
            setattr(self, name, getattr(self, name)[rows])


class _Learner:
    """Adam on one (nodes, parameters) matrix, so that everything done per node is one operation."""

    def __init__(self, task: Task, held_out: Columns, learning_rate: float, processes: ProcessGroup) -> None:
        self.task, self.processes = task, processes
        self.parameters = dict(task.term.factor.named_parameters())
        self.start = torch.cat([tensor.detach().reshape(len(tensor), -1) for tensor in self.parameters.values()], 1)
        self.held_out = self.pool = task.prepare(held_out)
        self.adam, self.best = Adam(self.start), self.start.clone()
        self.rate = self.start.new_full((len(self.start), 1), learning_rate)
        self.active = torch.arange(len(self.start), device=self.start.device)
        self.stalls, self.cuts = torch.zeros_like(self.active), torch.zeros_like(self.active)
        self.whole = task, self.held_out
        # A row that is already a wild outlier gets less say, or it alone would choose the best state.
        scores = self._held_out_scores(self.start)
        self.say = (_SURPRISE / (scores.median(1, keepdim=True).values - scores).clamp(min=_SURPRISE)).nan_to_num(1)
        self.say *= self.held_out[-1]
        self.start_scores = scores * self.say
        self.best_score = self.start_scores.mean(1).nan_to_num(-math.inf, -math.inf, -math.inf)

    @property
    def gain(self) -> Tensor:
        return (self.best_score - self.start_scores.mean(1)).nan_to_num(0, 0, 0).sum()

    def _unpack(self, matrix: Tensor) -> dict[str, Tensor]:
        shapes = [tensor.shape[1:] for tensor in self.parameters.values()]
        parts = matrix.split([shape.numel() for shape in shapes], 1)
        return {
            name: part.view(len(matrix), *shape)
            for name, part, shape in zip(self.parameters, parts, shapes, strict=True)
        }

    def _held_out_scores(self, matrix: Tensor) -> Tensor:
        factor = self.task.term.factor.view(self._unpack(matrix))
        step = per_chunk(len(matrix) * factor.cost, matrix.device, least=256)
        chunks = zip(*(part.split(step, -1) for part in self.held_out[:-1]), strict=True)
        scores = torch.cat([factor.prepared_log_prob(*chunk) for chunk in chunks], 1)
        self.processes.add(scores)  # so that every rank decides alike
        return scores / self.processes.size

    def step(self, rows: Tensor) -> None:
        *batch, counts = [part.gather(-1, rows.expand(*part.shape[:-1], -1)) for part in self.pool]
        with torch.enable_grad():
            current = self.adam.current.detach().requires_grad_()
            scores = self.task.term.factor.view(self._unpack(current)).prepared_log_prob(*batch)
            (gradient,) = torch.autograd.grad(scores, current, counts / (len(rows) * self.processes.size))
        # One outlier's gradient would swamp Adam's memory for hundreds of steps.
        self.processes.add(gradient.nan_to_num_(0, 0, 0))
        gradient *= (5 / gradient.norm(dim=1, keepdim=True)).clamp(max=1)
        self.adam.step(gradient, self.rate)

    def check(self) -> bool:
        """Score the held-out rows, keep each node's best state, and say whether any node goes on."""
        scores = self._held_out_scores(self.adam.average) * self.say[self.active]
        score = scores.mean(1).nan_to_num(-math.inf, -math.inf, -math.inf)
        record = self.best_score[self.active]
        self.best[self.active] = torch.where((score > record)[:, None], self.adam.average, self.best[self.active])
        self.best_score[self.active] = torch.maximum(score, record)
        self.stalls = (self.stalls + 1) * ~(score > record + _PROGRESS)
        cut = self.stalls >= _PATIENCE
        self.rate = torch.where(cut[:, None], self.rate * _CUT, self.rate)
        self.stalls, self.cuts = self.stalls * ~cut, self.cuts + cut
        # A node that stalls before it has shown any real gain would be left at its start anyway.
        gain = (self.best_score - self.start_scores.mean(1))[self.active] * scores.shape[1]
        (going,) = (self.cuts < torch.where(gain < _EVIDENCE, 1, _CUTS)).nonzero(as_tuple=True)
        if 0 < len(going) < len(self.active):
            self._keep(going)
        return len(going) > 0

    def _keep(self, nodes: Tensor) -> None:
        self.adam.keep(nodes)
        for name in "rate", "active", "stalls", "cuts":
            setattr(self, name, getattr(self, name)[nodes])
        self.task = Task(self.task.term.select(nodes), *(own if own is None else own[nodes] for own in self.task[1:]))
        self.held_out, self.pool = (tuple(part[nodes] for part in parts) for parts in (self.held_out, self.pool))

    def finish(self) -> None:
        """Store each node's best state, unless its gain over the start could be luck."""
        if not self.best_score.isfinite().all():
            raise ValueError(
                f"{type(self.task.term.factor).__name__} never gave the held-out rows a finite score; "
                "check the data for extreme values, or lower the learning rate"
            )
        self.task, self.held_out = self.whole
        gains = self._held_out_scores(self.best) * self.say - self.start_scores
        # A likelihood ratio must be large, and must not rest on a few rows.
        is_luck = gains.sum(1) <= _EVIDENCE + (gains.var(1, correction=0) * gains.shape[1]).sqrt()
        for name, tensor in self._unpack(torch.where(is_luck[:, None], self.start, self.best)).items():
            self.parameters[name].copy_(tensor)
