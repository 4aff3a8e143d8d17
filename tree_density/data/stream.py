"""Rows that are never all in memory.

Statistics add, so counts and moments are summed over every batch of every rank. Whatever needs random
access works on one uniform sample that stays resident, and training goes on to further samples, one a pass.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..schema import Schema, Summary
from .processes import ProcessGroup
from .rows import Rows, joined

RESIDENT_BYTES, RESIDENT_ROWS = 1 << 27, 4096
"""The sample has that many bytes, or that many rows if they take more."""


class Totals(Summary):
    """The `Summary` of all the rows, added up from those of their batches."""

    def __init__(self, batch: Tensor) -> None:
        summary, columns = Summary(batch), np.arange(batch.shape[1])
        self.x, self.low, self.high, self.has_missing = (
            batch[:0].cpu().clone(),
            summary.low,
            summary.high,
            summary.has_missing,
        )
        # A column that has shown a fraction in its first rows needs no more looking at.
        self._whole = Summary(batch[:16]).is_whole(columns)
        self._whole[self._whole] = summary.is_whole(columns[self._whole])

    def add(self, other: "Totals") -> "Totals":
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        self.has_missing, self._whole = self.has_missing | other.has_missing, self._whole & other._whole
        return self

    def is_whole(self, columns: np.ndarray) -> np.ndarray:
        return self._whole[columns]


@dataclass
class Scan:
    """What one pass over a rank's batches finds."""

    totals: Totals | None = None
    sample: Rows | None = None
    keys: Tensor | None = None
    """A uniform number for each row of the sample, which holds the rows with the smallest."""
    length: int = 0
    weight: float = 0.0
    device: torch.device | None = None

    @classmethod
    def of(cls, batches: Iterator[Rows], seed: int) -> "Scan":
        scan, bound = cls(), 1.0
        kept: list[Rows] = []
        keys: list[Tensor] = []
        for batch, fresh in _keyed(batches, seed):
            totals, scan.weight, scan.device = Totals(batch.values), scan.weight + batch.count, batch.device
            is_new = (
                (totals.high > -np.inf)
                & totals.has_missing
                & (True if scan.totals is None else scan.totals.high == -np.inf)
            )
            fresh[batch.values[:, is_new].isnan().byte().argmin(0).cpu()] = -1  # the sample must show every column
            scan.totals, scan.length = (
                totals if scan.totals is None else scan.totals.add(totals),
                scan.length + len(batch),
            )
            (chosen,) = (fresh < bound).nonzero(as_tuple=True)
            kept.append(batch[chosen.to(batch.device)].to("cpu"))
            keys.append(fresh[chosen])
            if sum(map(len, keys)) > 1.25 * resident_rows(batch):
                sample, smallest = _thinned(joined(kept), torch.cat(keys))
                kept, keys, bound = [sample], [smallest], float(smallest.max())
        if kept:
            scan.sample, scan.keys = _thinned(joined(kept), torch.cat(keys))
        return scan


def _keyed(batches: Iterator[Rows], seed: int) -> Iterator[tuple[Rows, Tensor]]:
    """With a uniform number for each row, which is the same in every pass that keeps the order."""
    generator = torch.Generator().manual_seed(seed)
    for batch in batches:
        yield batch, torch.rand(len(batch), generator=generator, dtype=torch.float64, device="cpu")


def resident_rows(rows: Rows) -> int:
    return max(RESIDENT_ROWS, min(1 << 20, RESIDENT_BYTES // (rows.values.shape[1] * rows.values.element_size())))


def _thinned(rows: Rows, keys: Tensor) -> tuple[Rows, Tensor]:
    if len(keys) <= resident_rows(rows):
        return rows, keys
    chosen = keys <= keys.kthvalue(resident_rows(rows)).values
    return rows[chosen], keys[chosen]


@dataclass
class Stream:
    """All the rows of all the ranks. Its chunks are this rank's."""

    batches: Callable[[], Iterator[Rows]]
    processes: ProcessGroup
    summary: Totals
    length: int
    local_length: int
    count: float
    sample: Rows
    largest_key: float
    """In the sample."""
    share: float
    device: torch.device | None
    """Of this rank's batches."""
    weight_scale: float = 1.0

    @classmethod
    def of(cls, batches: Callable[[], Iterator[Rows]], processes: ProcessGroup) -> "Stream":
        local = processes.together(lambda: Scan.of(batches(), processes.rank))
        scans = [scan for scan in processes.gather(local) if scan.length]
        if not scans:
            raise ValueError("x is empty: it has no rows")
        if len({scan.sample.values.shape[1] for scan in scans}) > 1:  # type: ignore[union-attr]
            raise ValueError("the ranks' shards have different numbers of columns")
        summary = scans[0].totals
        assert summary is not None
        for scan in scans[1:]:
            summary.add(scan.totals)  # type: ignore[arg-type]
        sample, keys = _thinned(joined([scan.sample for scan in scans]), torch.cat([scan.keys for scan in scans]))  # type: ignore[misc]
        summary.x, length = sample.values, sum(scan.length for scan in scans)
        share = local.weight / sum(scan.weight for scan in scans)
        return cls(
            batches, processes, summary, length, local.length, length, sample, float(keys.max()), share, local.device
        )

    def parts(self, like: Rows) -> Iterator[tuple[Rows | None, float]]:
        """Each is a range of keys, and takes a pass. So a sorted stream trains as well as a shuffled one."""
        unseen = self.length - len(self.sample)
        count = math.ceil(unseen / len(self.sample))
        for low, high in itertools.pairwise(np.linspace(self.largest_key, 1, count + 1)):
            keyed = _keyed(self.batches(), self.processes.rank)
            kept = [batch[((keys > low) & (keys <= high)).to(batch.device)] for batch, keys in keyed]
            yield self._as(like, joined(kept)) if any(map(len, kept)) else None, unseen / count

    def _as(self, like: Rows, batch: Rows) -> Rows:
        weights = None if batch.weights is None else batch.weights * self.weight_scale
        return replace(batch, schema=like.schema, dtype=like.dtype, weights=weights).to(like.device)

    def chunks(self, like: Rows, size: int) -> Iterator[Rows]:
        """Batches are joined or cut to `size` rows, since a wide product needs many rows to be worth its while."""
        seen, waiting = 0, []
        for batch in self.batches():
            waiting.append(self._as(like, batch))
            seen += len(batch)
            if sum(map(len, waiting)) >= size:
                *whole, last = joined(waiting).chunks(size)
                yield from whole
                waiting = [last]
        yield from joined(waiting).chunks(size) if waiting else ()
        if seen != self.local_length:
            raise ValueError(f"x gave {self.local_length:,} rows on its first pass, but {seen:,} on a later one")

    def check(self, schema: Schema) -> None:
        def name_the_cell() -> None:
            start = 0
            for batch in self.batches():
                schema.check(batch.values, allow_missing=True, first_row=start)
                start += len(batch)

        if not schema.accepts(self.summary, allow_missing=True).all():
            self.processes.together(name_the_cell)
