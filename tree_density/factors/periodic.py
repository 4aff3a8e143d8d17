r"""Times with a weekly or daily pattern: any continuous family, on a clock that runs at the pattern's pace.

The clock is :math:`u = W(x)`, whose slope is the `Cycle`'s share of each slot, so :math:`f(x) = f_0(W(x)) W'(x)`.
Parents that are times are read on the same clock, so that a wait of two working days stays a constant.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..domain import ESCAPE, Cycle
from .base import Batch, Factor, Given, Interval, Shape


class Periodic(Factor):
    """`cycles` holds, for each node, those of its continuous parents and last its own."""

    pace: Tensor
    """(nodes, slots): the clock's slope, whose mean is 1."""
    frames: Tensor
    """(nodes, parents + 1, 2): where the node's cycle starts in each variable's units, and its length, or else 0."""

    def __init__(
        self, shape: Shape, family: Callable[[Shape], Factor], cycles: Sequence[Sequence[Cycle | None]]
    ) -> None:
        super().__init__(shape)
        self.base = family(shape)
        self.cost, self.mass_parts, self.cycles = self.base.cost + 8, self.base.mass_parts, cycles
        shares = np.array([own[-1].shares for own in cycles if own[-1]])
        self.register_buffer("pace", _normalised(torch.tensor(shares, dtype=torch.get_default_dtype())))
        self.register_buffer("frames", torch.zeros(len(cycles), len(cycles[0]), 2))
        self.set_units(torch.zeros(self.frames.shape[:2]), torch.ones(self.frames.shape[:2]))

    def set_units(self, loc: Tensor, scale: Tensor) -> None:
        """As for `Limits`."""
        fields = [[(0, 0) if each is None else (each.start, each.period) for each in own] for own in self.cycles]
        start, period = torch.tensor(fields, dtype=torch.float64, device=loc.device).unbind(2)
        start = (start - loc.double()).remainder(period.where(period > 0, 1))
        self.frames.copy_(torch.stack([start, period], 2) / scale[..., None])

    def _clock(self, times: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """W and its slope, at (nodes, variables, rows) times."""
        (start, period), size = frames.split(1, 2), self.pace.shape[1]
        place = ((times - start) / period.where(period > 0, 1)).nan_to_num(0, 0, 0).remainder(1) * size
        slot = place.detach().long().clamp(0, size - 1)
        pace, passed = (each[:, None].take_along_dim(slot, 2) for each in (self.pace, self._passed))
        return times + period / size * (passed + pace * (place - slot) - place), pace

    @property
    def _passed(self) -> Tensor:
        return self.pace.cumsum(1) - self.pace

    def _own(self, value: Tensor) -> tuple[Tensor, Tensor]:
        clock, pace = self._clock(value[:, None], self.frames[:, -1:])
        return clock[:, 0], pace[:, 0]

    def _time(self, clock: Tensor) -> Tensor:
        """The inverse of W."""
        (start, period), size, passed = self.frames[:, -1].split(1, 1), self.pace.shape[1], self._passed
        place = ((clock - start) / period).nan_to_num(0, 0, 0).remainder(1) * size
        slot = torch.searchsorted(passed, place.detach().to(passed.dtype).contiguous(), right=True).clamp(min=1) - 1
        within = ((place - passed.gather(1, slot)) / self.pace.gather(1, slot)).clamp(0, 1)
        return clock + period / size * (slot + within - place)

    def _read(self, given: Given) -> Given:
        slots = self.frames.shape[1] - 1
        parents = self._clock(given.inputs[:, :slots], self.frames[:, :slots])[0]
        return Given(torch.cat([parents, given.inputs[:, slots:]], 1), given.codes)

    def log_prob(self, value: Tensor, given: Given) -> Tensor:
        return self.prepared_log_prob(*self.prepare(value, given))

    def prepare(self, value: Tensor, given: Given) -> tuple[Tensor, ...]:
        clock, pace = self._own(value)
        return *self.base.prepare(clock, self._read(given)), pace.log()

    def prepared_log_prob(self, *prepared: Tensor) -> Tensor:
        return self.base.prepared_log_prob(*prepared[:-1]) + prepared[-1]

    def prepare_mass(self, interval: Interval, given: Given) -> tuple[Tensor, ...]:
        low, high = (self._own(edge)[0] for edge in interval.edges)
        half = torch.maximum(high - low, ESCAPE * (interval.below + interval.above)) / 2  # rounding may hide it
        return self.base.prepare_mass(Interval(low + half, half, half, *interval[3:]), self._read(given))

    def prepared_log_mass(self, *prepared: Tensor) -> Tensor:
        return self.base.prepared_log_mass(*prepared)

    def sample(self, given: Given) -> Tensor:
        return self._time(self.base.sample(self._read(given)))

    def from_noise(self, noise: Tensor, given: Given) -> Tensor:
        return self._time(self.base.quantile(noise, self._read(given)))

    def to_noise(self, value: Tensor, given: Given) -> Tensor:
        return self.base.to_noise(self._own(value)[0], self._read(given))

    def opened(self, low: Tensor, high: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """Points of a grid, each moved inward past any closed slots, since an end cell takes a whole tail."""
        nudge = 1e-3 * step
        first, last = self._own(low - step / 2)[0] + nudge, self._own(high + step / 2)[0] - nudge
        ahead, back = ((self._time(first) - low) / step).round(), ((self._time(last) - high) / step).round()
        return low + step * ahead.nan_to_num(0).clamp(min=0), high + step * back.nan_to_num(0).clamp(max=0)

    def start(self, batch: Batch) -> None:
        """A time that follows another closely inherits its pattern, and fits better with only its closed slots."""
        uneven, even = _normalised(self.pace), _normalised((self.pace > 2 * ESCAPE).to(self.pace.dtype))
        totals = [self._started(batch, pace) for pace in (even, uneven)]
        self._started(batch, uneven.where((totals[1] >= totals[0])[:, None], even))

    def _started(self, batch: Batch, pace: Tensor) -> Tensor:
        self.pace.copy_(pace)
        self.base.start(Batch(self._own(batch.value)[0], self._read(batch.given)))
        return self.log_prob(batch.value, batch.given).sum(1)


def _normalised(shares: Tensor) -> Tensor:
    pace = (shares / shares.mean(1, keepdim=True)).clamp(min=ESCAPE)
    return pace / pace.mean(1, keepdim=True)
