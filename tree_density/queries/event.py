"""`Event`: ranges and sets of values, whose probability can be asked for, or which can be given."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..schema import Schema
from ..tensors import as_tensor, whole_number


class EmptyEvent(ValueError):
    """An event that leaves one `variable` no value."""

    def __init__(self, variable: int, reason: str) -> None:
        super().__init__(f"variable {variable} {reason}")
        self.variable, self.reason = variable, reason


@dataclass(frozen=True, eq=False)
class Event:
    """That each variable lies in its range, and in its set if it has one. `a & b` is that both happen.

    Args:
        low: (..., variables) inclusive bounds, batched like rows. NaN leaves a side open.
        high: Likewise. A discrete variable's bounds are on its code.
        among: For some variables, the values that they may take: codes, atoms, or points of a grid.

    Example:
        >>> old_in_the_north = Event(low=[60, math.nan], among={1: [0, 3]})
    """

    low: Any = None
    high: Any = None
    among: Mapping[int, Iterable[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        sides = []
        for name, open_ in ("low", -math.inf), ("high", math.inf):
            side = as_tensor(math.nan if getattr(self, name) is None else getattr(self, name), name).double()
            sides.append(side.masked_fill(side.isnan(), open_))
        try:
            low, high = torch.broadcast_tensors(*_together(*sides))
        except RuntimeError:
            shapes = (tuple(side.shape) for side in sides)
            raise ValueError("low has shape {}, which does not match high's {}".format(*shapes)) from None
        if not isinstance(self.among, Mapping):
            raise TypeError(f"among must map variables to lists of values, not be {self.among!r}")
        among = {
            whole_number(node, "a variable in among"): as_tensor(
                [*values] if isinstance(values, set) else values, "among"
            )
            for node, values in self.among.items()
        }
        vars(self).update(low=low, high=high, among={n: tuple(v.double().unique().tolist()) for n, v in among.items()})

    def __and__(self, other: "Event") -> "Event":
        shared = {node: set(self.among[node]) & set(other.among[node]) for node in self.among.keys() & other.among}
        low, high = torch.maximum(*_together(self.low, other.low)), torch.minimum(*_together(self.high, other.high))
        return Event(low, high, {**self.among, **other.among, **shared})

    def checked(self, schema: Schema) -> "Event":
        """The same event, with a bound for every variable. An error names any that has an empty range or set."""
        size = len(schema)
        if self.low.shape[-1:] != (size,) and (self.low.ndim or self.low > -math.inf or self.high < math.inf):
            raise ValueError(f"low and high must have {size} columns, but have shape {tuple(self.low.shape)}")
        low, high = (side.expand(*side.shape[:-1], size) for side in (self.low, self.high))
        if (is_empty := (low > high) | low.isposinf() | high.isneginf()).any():
            at = tuple(is_empty.nonzero()[0].tolist())
            raise EmptyEvent(at[-1], f"has an empty range, from {low[at]:g} to {high[at]:g}")
        for node, members in self.among.items():
            if node >= size:
                raise ValueError(f"variable {node} is out of range for {size} variables")
            if not (values := torch.tensor([[*members]], dtype=torch.float64, device="cpu")).numel():
                raise EmptyEvent(node, "has an empty set of values")
            if schema.levels[node]:
                is_value = (values >= 0) & (values < schema.levels[node]) & (values.frac() == 0)
            else:
                domain = schema.domains_of([node], "cpu")
                is_value = (domain.spans(values) & (domain.step > 0)) | (domain.atom_at(values) > 0)
            if not is_value.all():
                raise EmptyEvent(node, f"has no probability of being exactly {values[~is_value][0]:g}")
        return Event(low, high, self.among)

    def sets(self, size: int) -> Tensor:
        """(variables, members): `among`, padded with NaN. An empty set holds only infinity."""
        width = max([1, *(len([*members]) for members in self.among.values())])
        table = torch.full((size, width), math.nan, dtype=torch.float64, device="cpu")
        for node, members in self.among.items():
            values = table.new_tensor([*members] or [math.inf])
            table[node, : len(values)] = values
        return table


def _together(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return (a.to(b.device), b) if a.device.type == "cpu" else (a, b.to(a.device))
