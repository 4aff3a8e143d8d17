"""The one gradient loop, over any objective and source of batches."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..data.processes import ProcessGroup
from ..progress import progress_bar
from .spec import Spec

History = list[tuple[int, float]]
"""Steps, with the held-out rows' mean gain over the start by then, in nats."""


class Objective(Protocol):
    def step(self, share: Any, *batch: Any) -> None:
        """One update, with `share` of the steps still to come. It has static shapes, and neither draws nor waits."""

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
    history = [(0, 0.0)]
    with progress_bar(steps, "training", spec.training.progress) as bar:
        for step, batch in enumerate(batches, 1):
            objective.step(1 - (step - 1) / steps, *batch)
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
        self.steps = start.new_zeros((), dtype=torch.float64)  # a compiled step cannot count on the host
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
