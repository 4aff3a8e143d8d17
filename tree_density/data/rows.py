"""Checked training rows, with their weights and context."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..schema import Schema, Summary
from ..tensors import index, spans
from .processes import ProcessGroup


class Whole(Protocol):
    """All the rows that a resident sample stands for, such as a `Stream`."""

    processes: ProcessGroup
    length: int
    local_length: int
    count: float
    """The number of rows, by weight."""
    sample: "Rows"
    share: float
    """Of all the weight, this process's."""

    @property
    def summary(self) -> Summary: ...

    def parts(self, like: "Rows") -> Iterator[tuple["Rows | None", float]]:
        """This process's rows beyond the sample, as uniform samples; and the size of each over all processes."""

    def chunks(self, like: "Rows", size: int) -> Iterator["Rows"]:
        """This process's rows, with the schema, dtype and device of `like`."""

    def check(self, schema: Schema) -> None:
        """Raise an error that names the first cell that does not fit `schema`."""


@dataclass(frozen=True)
class Rows:
    """A (rows, variables) matrix in the caller's own dtype, known to fit `schema`.

    It may be the sample of a larger `whole`. Then `count`, `summary` and `chunks` cover all of that, and
    everything else sees the sample. Any rows made from these are just what they hold.
    """

    values: Tensor
    schema: Schema
    dtype: torch.dtype
    """The float dtype of results."""
    weights: Tensor | None = None
    """How many rows each one counts as, in float64."""
    context: Tensor | None = None
    imputed: Tensor | None = None
    """Which cells an E step drew."""
    labels: Tensor | None = None
    """The components that an E step drew."""
    copies: int = 1
    """How many adjacent rows are completions of the same one."""
    whole: Whole | None = field(default=None, init=False)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, chosen: slice | Tensor) -> "Rows":
        if isinstance(chosen, Tensor):
            chosen = (chosen.nonzero()[:, 0] if chosen.dtype == torch.bool else chosen).to(self.device)

        def taken(tensor: Tensor) -> Tensor:  # `index_select` copies whole rows, and indexing a cell at a time
            return (
                tensor.index_select(0, chosen)
                if isinstance(chosen, Tensor) and tensor.is_contiguous()
                else tensor[chosen]
            )

        extras = self.weights, self.context, self.imputed, self.labels
        weights, context, imputed, labels = (None if tensor is None else taken(tensor) for tensor in extras)
        return Rows(taken(self.values), self.schema, self.dtype, weights, context, imputed, labels)

    @property
    def device(self) -> torch.device:
        return self.values.device

    @cached_property
    def count(self) -> float:
        """The number of rows, by weight."""
        return self.resident_count if self.whole is None else self.whole.count

    @cached_property
    def resident_count(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum())

    @property
    def resident(self) -> "Rows":
        return self if self.whole is None else replace(self)

    @property
    def processes(self) -> ProcessGroup:
        """The processes over which sums of `chunks` must be added."""
        return ProcessGroup() if self.whole is None else self.whole.processes

    def standing_for(self, whole: Whole | None) -> "Rows":
        rows = replace(self)
        object.__setattr__(rows, "whole", whole)
        return rows

    def to(self, device: torch.device | str) -> "Rows":
        weights, context = (None if tensor is None else tensor.to(device) for tensor in (self.weights, self.context))
        return replace(self, values=self.values.to(device), weights=weights, context=context)

    @cached_property
    def summary(self) -> Summary:
        return Summary(self.values) if self.whole is None else self.whole.summary

    @property
    def row_weights(self) -> Tensor:
        return self.values.new_ones(len(self), dtype=torch.float64) if self.weights is None else self.weights

    @property
    def labelled_context(self) -> Tensor | None:
        """The context, followed by the component if that is known."""
        if self.labels is None:
            return self.context
        column = self.labels[:, None].to(self.dtype)
        return column if self.context is None else torch.cat([self.context, column], 1)

    def weighty(self) -> "Rows":
        """Without the rows of no weight."""
        rows = self[self.row_weights > 0]
        return replace(rows, weights=None) if (rows.row_weights == 1).all() else rows

    @property
    def has_missing(self) -> bool:
        return self.values.is_floating_point() and bool(self.summary.has_missing.any())

    def chunks(self, size: int) -> Iterator["Rows"]:
        if self.whole is not None:
            return self.whole.chunks(self, size)
        return (self[span] for span in spans(len(self), size))

    def columns(self, chosen: np.ndarray) -> Tensor:
        """The columns with these increasing indices."""
        everything = len(chosen) == len(self.schema)
        return self.values if everything else self.values.index_select(1, index(chosen, self.device))

    def positions(self, size: int, generator: torch.Generator) -> Tensor:
        """The indices of `size` of the rows, drawn by weight, one from each of `size` equal strata."""
        units = float(max(round(self.resident_count), size))
        bounds = (torch.arange(size + 1, device=self.device, dtype=torch.float64) * units / size).floor()
        offsets = torch.rand(size, generator=generator, device=self.device, dtype=torch.float64)
        chosen = bounds[:-1] + (offsets * bounds.diff()).floor()
        if self.weights is None:
            return chosen.long()
        return torch.searchsorted(self.weights.cumsum(0)[:-1], (chosen + 0.5) * (self.resident_count / units))

    def sample(self, limit: int) -> "Rows":
        """At most `limit` unweighted rows that stand for these. Whole weights become repeats."""
        if self.weights is None and len(self) <= limit:
            return self.resident
        generator = torch.Generator(self.device).manual_seed(0)
        return replace(self[self.positions(min(limit, max(1, round(self.resident_count))), generator)], weights=None)


def joined(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    values, weights, context = (
        None if tensors[0] is None else torch.cat(tensors)
        for tensors in zip(*((part.values, part.weights, part.context) for part in parts), strict=True)
    )
    return replace(parts[0], values=values, weights=weights, context=context)  # type: ignore[arg-type]
