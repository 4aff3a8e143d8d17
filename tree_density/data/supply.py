"""Rows for gradient training, a pool at a time: the resident ones, and then the rest of a stream."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..randomness import generator, uniform
from .processes import ProcessGroup
from .rows import Rows

_POOL_BATCHES, _POOL_CELLS = 64, 1 << 24


@dataclass(frozen=True)
class Supply:
    """Where the training rows came from. Every process holds the same sample of `origin`, and its own shard."""

    origin: Rows
    complete: Callable[[Rows], Rows] | None = None
    """An E step, for rows from beyond the sample."""
    is_limited: bool = False
    """Whether to keep to the sample."""

    @property
    def processes(self) -> ProcessGroup:
        return self.origin.processes

    @property
    def unseen(self) -> int:
        """How many rows lie beyond the sample. If most of that were copies, the rest would repeat held-out rows."""
        whole = self.origin.whole
        if whole is None or self.is_limited or 2 * len(self.origin) < len(whole.sample):
            return 0
        return whole.length - len(whole.sample)

    @property
    def share(self) -> float:
        """The weight of this process's gradient."""
        whole = self.origin.whole
        return whole.share if whole is not None and self.unseen else 1 / self.processes.size

    def pools(self, resident: Rows, size: int, least: int = 1) -> Iterator[Rows]:
        """Endless uniform samples by weight, of `least` to `size` rows. They use every row before they repeat any."""
        processes, length = self.processes, len(resident) // resident.copies
        if processes.size > 1:
            resident = resident.weighty()
            resident = resident[processes.rank % len(resident) :: processes.size]
        if not self.unseen:
            yield from _strata(resident, size)
        while True:
            for part, count in itertools.chain([(resident, length)], self._rest(resident)):
                # The count is over all processes, so they move on to the next part together.
                turns = math.ceil(count / processes.size / size)
                yield from itertools.islice(_strata(part, max(least, math.ceil(count / processes.size / turns))), turns)

    def batches(self, resident: Rows, size: int) -> Iterator[Rows]:
        """Likewise, for steps that prepare nothing ahead."""
        count = max(1, min(_POOL_BATCHES, int(resident.count) // size, _POOL_CELLS // (size * len(resident.schema))))
        for pool in self.pools(resident, count * size, size):
            yield from (pool[chosen] for chosen in shuffled(pool, size))

    def _rest(self, fallback: Rows) -> Iterator[tuple[Rows, float]]:
        assert self.origin.whole is not None
        for part, count in self.origin.whole.parts(self.origin):
            count = len(part) if part is not None and self.processes.size == 1 else count
            yield fallback if part is None else part if self.complete is None else self.complete(part), count


def shuffled(pool: Rows, size: int) -> tuple[Tensor, ...]:
    """The positions of whole batches."""
    order = torch.randperm(len(pool), device=pool.device, generator=generator(pool.device))
    return order.split(size)[: len(pool) // size]


def _strata(rows: Rows, size: int) -> Iterator[Rows]:
    """One row from each of `size` strata of equal weight. Successive draws fill a lattice that misses no row."""
    cumulative, turns = None if rows.weights is None else rows.weights.cumsum(0), math.ceil(len(rows) / size)
    strata = torch.arange(size, device=rows.device, dtype=torch.float64)
    while True:
        firsts, shift = (uniform(strata) * turns).floor(), uniform(strata, 1)
        for turn in range(turns):
            points = (strata + ((firsts + turn) % turns + shift) / turns) * (rows.count / size * (1 - 1e-12))
            chosen = points.long() if cumulative is None else torch.searchsorted(cumulative, points)
            yield replace(rows[chosen], weights=None)
