"""What a user gives or asks about: cells, ranges and sets by name, as the core's evidence and `Event`."""

import datetime
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from ..domain import Domains
from ..queries.event import Event
from .calendars import DAY
from .codec import Codec
from .columns import Category, Column, Number
from .frames import as_cell
from .kinds import listed
from .reading import Reading

_CLEAR_OF_ROUNDING = 2e-6  # relative: a few times as far as float32 can move an atom


class Range(NamedTuple):
    """A slice whose ends may be left out, as the command's `<` and `>` ask."""

    low: Any = None
    high: Any = None
    excludes_low: bool = False
    excludes_high: bool = False

    def __str__(self) -> str:
        above = f"{'above' if self.excludes_low else 'at least'} {self.low}"
        below = f"{'below' if self.excludes_high else 'at most'} {self.high}"
        return " and ".join(text for text, end in ((above, self.low), (below, self.high)) if end is not None)


class Conditions:
    """Reads a mapping from names to values, slices and lists.

    Args:
        sizes: How large each variable's values typically are, in the core's units.
        is_event: Whether a single value is a set of one, whose probability is wanted. Otherwise it is evidence.
        with_missing: Whether a cell may be given as missing.

    Attributes:
        row: The cells that are evidence, and NaN elsewhere.
        cells: Each of those as one typed cell, and a null for each that is given as missing.
        impossible: Why the conditions have probability zero, if one column alone shows that.
    """

    def __init__(
        self,
        conditions: Any,
        codec: Codec,
        reading: Reading,
        sizes: list[float],
        is_event: bool = False,
        with_missing: bool = False,
    ) -> None:
        if not isinstance(conditions, Mapping | None):
            raise TypeError(
                f"{'event' if is_event else 'given'} must map column names to values, not be {conditions!r}"
            )
        self.codec, self.reading, self.sizes = codec, reading, sizes
        self.row = torch.from_numpy(np.full(len(codec.columns), np.nan, dtype=codec.dtype))
        self.cells: dict[int, pa.Array] = {}
        self.ranges: dict[int, tuple[float, float]] = {}
        self.sets: dict[int, list[float]] = {}
        self.impossible: str | None = None
        for name, value in (conditions or {}).items():
            self._add(codec.place(name), value, is_event, with_missing)

    @property
    def event(self) -> Event | None:
        if not (self.ranges or self.sets):
            return None
        ends = [self.ranges.get(place, (-math.inf, math.inf)) for place in range(len(self.row))]
        low, high = torch.tensor(ends, dtype=torch.float64, device="cpu").T
        return Event(low, high, self.sets)

    @property
    def missing(self) -> dict[int, bool]:
        """For each column that is named, whether it is given as missing."""
        known = {place: bool(cell.null_count) for place, cell in self.cells.items()}
        return dict.fromkeys([*self.ranges, *self.sets], False) | known

    def _add(self, place: int, value: Any, is_event: bool, with_missing: bool) -> None:
        column = self.codec.columns[place]
        if isinstance(value, slice):
            if value.step is not None:
                raise ValueError(f'column "{column.name}" is given a slice with a step; give a list of the values')
            value = Range(value.start, value.stop)
        if isinstance(value, Range):
            self._add_range(place, value)
        elif _is_set(value, column):
            self._add_set(place, value.tolist() if hasattr(value, "tolist") else list(value))
        elif is_event:
            self._add_set(place, [value])
        elif with_missing and self._typed(column, value).is_null(nan_is_null=True)[0].as_py():
            self.cells[place] = pa.nulls(1)
        else:
            self.row[place] = encoded = self._encoded(column, value)
            if isinstance(column, Number):
                column.check(cell := self._typed(column, value))
                self.cells[place] = _in_own_type(cell, column)
            else:
                self.cells[place] = column.decode(np.array([encoded]))

    def _typed(self, column: Column, value: Any) -> pa.Array:
        try:
            return column.typed(as_cell(value), self.reading, is_from_file=False)
        except (ValueError, OverflowError, pa.ArrowException) as error:
            raise ValueError(f'column "{column.name}" is a {column.kind}, so it cannot be {value!r}') from error

    def _encoded(self, column: Column, value: Any) -> float:
        """A level's code, or a number in the core's units."""
        cell = self._typed(column, value)
        if isinstance(column, Number):
            encoded = float(column.encode(cell)[0][0])
        else:
            assert isinstance(column, Category)
            if pa.types.is_nested(cell.type) or (encoded := float(column.encode(cell)[0])) < 0:
                raise ValueError(
                    f'column "{column.name}" has no level {value!r}; its levels are {listed(column.levels)}'
                )
        if math.isnan(encoded):
            raise ValueError(
                f'column "{column.name}" is given as {value!r}, a missing cell; give a value, or leave it out. '
                "Only a sample with missing cells can be given one"
            )
        return encoded

    def _add_set(self, place: int, values: list[Any]) -> None:
        column = self.codec.columns[place]
        if not values:
            raise ValueError(f'column "{column.name}" is given an empty set of values')
        members = [self._encoded(column, value) for value in values]
        if isinstance(column, Number):
            domain, points = Domains.of([column.units.domain(column.domain)], "cpu"), np.array([members])
            is_possible = domain.atom_at(torch.from_numpy(points))[0].numpy() > 0
            if column.domain.step:
                is_possible |= domain.spans(torch.from_numpy(points))[0].numpy()
            elif not is_possible.all():
                stray = values[is_possible.argmin()]
                raise ValueError(f'column "{column.name}" is continuous, so it is never exactly {stray}; give a range')
            members = points[0, is_possible].tolist()
        self._keep(place, members, f"among {listed(values)}")

    def _keep(self, place: int, members: Sequence[float], wanted: str) -> None:
        column = self.codec.columns[place]
        if not members:
            self.impossible = f'column "{column.name}" is never {wanted}; its values are: {column.allowed}'
        else:  # the core gives a constant a second level, which stands for the first
            self.sets[place] = [0, 1] if column.kind == "constant" else [*members]

    def _add_range(self, place: int, range_: Range) -> None:
        column, (low, high, excludes_low, excludes_high) = self.codec.columns[place], range_
        if isinstance(column, Category) and column.scores is None:
            raise ValueError(f'the levels of column "{column.name}" have no order; give a list of them, not a range')
        low, high = self._end(column, low, -math.inf), self._end(column, high, math.inf)
        if low > high or (low == high and (excludes_low or excludes_high)):
            raise ValueError(f'column "{column.name}" is given an empty range: {range_}')
        if isinstance(column, Category):
            scores = np.asarray(column.scores)
            is_out = (scores == low) & excludes_low | (scores == high) & excludes_high
            self._keep(place, np.flatnonzero((low <= scores) & (scores <= high) & ~is_out).tolist(), str(range_))
            return
        assert isinstance(column, Number)
        if column.kind == "date":  # as an end, a date stands for its whole day
            if _is_day(range_.high) and not excludes_high:
                high, excludes_high = high + DAY, True
            if _is_day(range_.low) and excludes_low:
                low, excludes_low = low + DAY, False
        low = self._inward(place, low, 1, excludes_low)
        high = self._inward(place, high, -1, excludes_high)
        least, most = column.domain.ends
        if max(low, least) > min(high, most):
            self._keep(place, [], str(range_))
        else:
            self.ranges[place] = column.units.to_core(low), column.units.to_core(high)

    def _end(self, column: Column, value: Any, open_: float) -> float:
        """In the column's own units, or on the scale of its levels' `scores`."""
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            return open_ if value is None or math.isnan(value) else value
        cell = self._typed(column, value)
        if isinstance(column, Number):
            end = float(column.floats(cell)[0])
        else:
            assert isinstance(column, Category)
            end = column.score_of(cell)
        if math.isnan(end):
            raise ValueError(f'a range of column "{column.name}" cannot end at {value!r}; it holds: {column.allowed}')
        return end

    def _inward(self, place: int, end: float, sign: int, is_excluded: bool) -> float:
        """The nearest value to `end`, on the side of `sign`, that the range holds."""
        column = self.codec.numbers[place]
        domain = column.domain
        if not math.isfinite(end):
            return end
        atoms = [atom for atom in domain.point_masses if sign * (atom - end) > 0 or (atom == end and not is_excluded)]
        if domain.step:
            steps = sign * (end - domain.anchor) / domain.step
            slack = max(1e-6, 4 * math.ulp(steps))
            point = domain.anchor + sign * domain.step * math.ceil(steps + (slack if is_excluded else -slack))
            return sign * min(sign * each for each in (point, *atoms))
        size = abs(end - column.units.centre) + self.sizes[place] * column.units.unit
        return end + sign * _CLEAR_OF_ROUNDING * size * (is_excluded and end in domain.point_masses)


def _is_set(value: Any, column: Column) -> bool:
    """A tuple may also be a level, which is then known by its text."""
    if isinstance(value, Hashable) and isinstance(column, Category) and str(value) in map(str, column.levels):
        return False
    return (
        isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping) and getattr(value, "ndim", 1) > 0
    )


def _is_day(value: Any) -> bool:
    return type(value) is datetime.date or (isinstance(value, str) and ":" not in value)


def _in_own_type(cell: pa.Array, column: Column) -> pa.Array:
    try:
        return cell.cast(column.template.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise ValueError(f'column "{column.name}" holds {column.template.type}, so it cannot be {cell[0]}') from None
