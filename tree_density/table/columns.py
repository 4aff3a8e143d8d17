"""The kinds of column. Each takes typed cells to one variable of the core, and back."""

import base64
import datetime
import math
from collections.abc import Hashable
from dataclasses import asdict, dataclass
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..domain import Domain, Domains
from .calendars import DAY, digits_of_seconds, in_zone, on_clocks, seconds_of_digits
from .frames import distinct, is_text
from .reading import Reading
from .text import Text
from .units import Units, decimals, on_grid

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_STEPS_IN_FLOAT32 = 1 << 20  # farther from 0, its rounding is a fair part of a step
_SHORT_RANGE = 128  # so that a difference fits any integer type


@dataclass
class Column:
    name: Hashable
    template: pa.Array
    """Of the column's Arrow type: its levels, or nothing."""
    dtype: str | None
    """As `Frame.dtype`."""

    @property
    def kind(self) -> str:
        raise NotImplementedError

    @property
    def allowed(self) -> str:
        """The values that it can take, in words."""
        raise NotImplementedError

    def typed(self, array: pa.Array, reading: Reading, is_from_file: bool) -> pa.Array:
        """`array`, with any text read as this column's kind."""
        raise NotImplementedError

    def encode(self, array: pa.Array) -> Any:
        raise NotImplementedError

    def decode(self, values: np.ndarray) -> pa.Array:
        raise NotImplementedError

    def description(self) -> dict[str, Any]:
        batch, sink = pa.record_batch([self.template], names=["levels"]), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as stream:
            stream.write(batch)
        fields = {
            key: asdict(value) if isinstance(value, Domain | Units) else value for key, value in vars(self).items()
        }
        name = self.name if isinstance(self.name, str | int | float | tuple) else str(self.name)
        return fields | {"name": name, "template": base64.b64encode(sink.getvalue()).decode()}


def column_from(description: dict[str, Any]) -> Column:
    template = pa.ipc.open_stream(base64.b64decode(description["template"])).read_next_batch().column(0)
    template.validate(full=True)
    name = description["name"]
    fields: dict[str, Any] = description | {
        "name": tuple(name) if isinstance(name, list) else name,
        "template": template,
    }
    if "domain" not in fields:
        return Category(**fields)
    return Number(domain=Domain(**fields.pop("domain")), units=Units(**fields.pop("units")), **fields)


@dataclass
class Category(Column):
    pool: str | None = None
    """The level that stands for every value that is not one of the others."""

    @property
    def levels(self) -> list[Any]:
        return self.template.to_pylist()

    @property
    def scores(self) -> np.ndarray | None:
        """Where its levels lie, if they have an order: at their values, or at their places in an ordered type."""
        levels = self.template
        if pa.types.is_dictionary(levels.type):
            if self._are_ranked:
                return levels.indices.to_numpy().astype(float)
            levels = levels.dictionary_decode()
        return as_floats(self.name, levels) if is_numeric(levels.type) or pa.types.is_temporal(levels.type) else None

    @property
    def _are_ranked(self) -> bool:
        kind = self.template.type
        is_ordered = pa.types.is_dictionary(kind) and (kind.ordered or self.dtype == "enum")
        return is_ordered and not is_numeric(kind.value_type) and self.pool is None

    def score_of(self, cell: pa.Array) -> float:
        """Where a value lies among the `scores`, or NaN. It need not be a level that the data showed."""
        if self._are_ranked:
            ranks = {str(level): rank for rank, level in enumerate(self.template.dictionary.to_pylist())}
            return ranks.get(str(cell[0].as_py()), math.nan)
        if (code := self.encode(cell)[0]) >= 0 and (scores := self.scores) is not None:
            return float(scores[int(code)])
        is_alike = is_numeric if isinstance(self.levels[0], int | float | Decimal) else pa.types.is_temporal
        return float(as_floats(self.name, cell)[0]) if is_alike(cell.type) else math.nan

    @property
    def kind(self) -> str:
        return (
            "constant"
            if len(self.template) == 1
            else "boolean"
            if pa.types.is_boolean(self.template.type)
            else "category"
        )

    @property
    def allowed(self) -> str:
        more = f" and {len(self.template) - 5} more" * (len(self.template) > 5)
        return ", ".join(map(str, self.levels[:5])) + more

    def typed(self, array: pa.Array, reading: Reading, is_from_file: bool) -> pa.Array:
        if not is_text(array.type):
            return array
        level = self.levels[0]
        if isinstance(level, str) and not is_from_file and reading.missing is None:
            return array
        text = Text(self.name, array, reading, is_from_file)
        if isinstance(level, bool) and (booleans := text.booleans()) is not None:
            return booleans
        if isinstance(level, int | float) and text.share(text.is_number["."] | text.is_number[","]) == 1:
            return text.numbers(None)
        if isinstance(level, datetime.date) and (dates := text.dates()):
            return dates[0].cast(self.template.type, safe=False)
        return text.labels(self.levels)

    def encode(self, array: pa.Array) -> np.ndarray:
        """Codes, with NaN for a missing cell and -1 for a level that is not known."""
        values, places = _short_range(array) or distinct(array)
        known: dict[Any, int] = {str(level): code for code, level in enumerate(self.levels)}
        known |= {level: code for code, level in enumerate(self.levels)}
        if pa.types.is_floating(self.template.type) and pa.types.is_floating(values.type):
            values = values.cast(self.template.type, safe=False)
        other = -1 if self.pool is None else known[self.pool]
        codes = [
            known.get(value, known.get(str(value), other)) if value == value and value is not None else math.nan
            for value in values.to_pylist()
        ]
        is_same = codes == list(range(len(codes))) and not array.null_count
        return places.astype(np.float32) if is_same else np.array([*codes, math.nan], dtype=np.float32)[places]

    def decode(self, values: np.ndarray) -> pa.Array:
        # The core gives a constant a second level, which must never show.
        return self.template.take(values.astype(np.int32).clip(max=len(self.template) - 1))


def _short_range(array: pa.Array) -> tuple[pa.Array, np.ndarray] | None:
    """As `distinct`, for integers that lie close together. It hashes nothing, and may list values that do not occur."""
    if not (pa.types.is_integer(array.type) and len(array) > _SHORT_RANGE) or array.null_count:
        return None
    cells = array.to_numpy()
    low, high = cells.min(), int(cells.max())
    return (pa.array(range(low, high + 1), array.type), cells - low) if high - int(low) < _SHORT_RANGE else None


@dataclass
class Number(Column):
    domain: Domain
    """In the column's own units, which for dates and times are seconds."""
    units: Units
    extremes: list[float] | None
    """Of the training rows. A table from a file of format 2 does not know them."""
    decimal: str | None = None
    date_format: str | None = None
    """These say how the column was written, if it came as text."""
    calendar: Literal["digits", "local"] | None = None
    """Whether it holds dates written as 20240131, or times that are counted on the clocks of its time zone."""
    is_ruled: bool = False

    @property
    def is_time(self) -> bool:
        return pa.types.is_temporal(self.template.type) or self.calendar is not None

    @property
    def kind(self) -> str:
        if self.is_time:
            return "date" if is_date(self.template.type) or self.calendar else "time"
        least = self.domain.ends[0] if self.extremes is None else self.extremes[0]
        return "number" if decimals(self.domain) != 0 else "count" if least >= 0 else "integer"

    @property
    def seen(self) -> str:
        return " to ".join(map(self._written, self.extremes or ()))

    @property
    def allowed(self) -> str:
        if not self.is_time:
            return str(self.domain)
        ends = ("from", self.domain.low), ("until", self.domain.high)
        phrases = [" ".join(f"{word} {self._written(end)}" for word, end in ends if end is not None)]
        if self.domain.step:
            phrases.append(f"in steps of {datetime.timedelta(seconds=self.domain.step)}".removesuffix(", 0:00:00"))
        if count := len(self.domain.point_masses):
            phrases.append(f"with {count} point masses" if count > 1 else "with a point mass")
        if self.domain.is_periodic:
            phrases.append("with a weekly pattern")
        return ", ".join(filter(None, phrases)) or "any time"

    def shown(self, value: float) -> str:
        """One of the core's values, for a message."""
        number = float(self.units.from_core(np.array(value)))
        return self._written(number) if self.is_time else f"{number:.12g}"

    def _written(self, value: float) -> str:
        if self.calendar == "digits":
            return f"{digits_of_seconds(np.array([value]))[0]:.0f}"
        if self.is_time:
            return str(self.from_floats(np.array([value]))[0]).removesuffix(" 00:00:00")
        return f"{value:.6g}" if self.domain.step is None else f"{value:.12g}"

    @property
    def needs_float64(self) -> bool:
        """Whether float32 cannot resolve its grid, or must not round a rule or a cycle."""
        if self.is_ruled or self.domain.cycle:
            return True
        if self.extremes is None or self.domain.step is None:
            return self.extremes is None
        return max(abs(end - self.units.centre) for end in self.extremes) > _STEPS_IN_FLOAT32 * self.domain.step

    def typed(self, array: pa.Array, reading: Reading, is_from_file: bool) -> pa.Array:
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        is_temporal = pa.types.is_temporal(self.template.type)
        if is_text(array.type):
            text = Text(self.name, array, reading, is_from_file)
            if not is_temporal or text.is_marker.all():
                array = text.numbers(self.decimal)
            elif dates := text.dates(self.date_format):
                array = dates[0]
        is_fitting = pa.types.is_temporal(array.type) if is_temporal else is_numeric(array.type)
        if not is_fitting and not pc.all(array.is_null(nan_is_null=True)).as_py() and len(array):
            example = array.drop_null()[0].as_py()
            raise ValueError(f'column "{self.name}" must hold {"dates" if is_temporal else "numbers"}, not {example!r}')
        if self.calendar == "local" and is_date(array.type) and getattr(array.type, "tz", None) is None:
            return in_zone(array, self.template.type)
        return array

    def floats(self, array: pa.Array) -> np.ndarray:
        """As `as_floats`. A narrow float stands for the point of the grid that it is the nearest to."""
        if self.calendar == "local" and pa.types.is_timestamp(array.type):
            array = on_clocks(array, self.template.type.tz)
        values = as_floats(self.name, array)
        if self.calendar == "digits":
            seconds = seconds_of_digits(values)
            if (is_stray := np.isnan(seconds) & ~np.isnan(values)).any():
                raise ValueError(f'column "{self.name}" holds dates such as 20240131, not {array[is_stray.argmax()]}')
            return seconds
        if self.domain.step is None or array.type not in (pa.float16(), pa.float32()):
            return values
        points = on_grid(values, self.domain)
        return np.where(np.abs(points - values) <= 2 * precision(array.type) * np.abs(values), points, values)

    def encode(self, array: pa.Array) -> tuple[np.ndarray, np.ndarray | float]:
        """The core's values, and the log-Jacobians. A date's density is for a day."""
        values = self.floats(array)
        log_jacobian = math.log((DAY if self.kind == "date" else 1) / self.units.unit)
        if log_jacobian and len(atoms := np.array(self.domain.point_masses)):
            # An atom that is on no grid scores a probability, which has no units.
            apart = atoms[on_grid(atoms, self.domain) != atoms] if self.domain.step else atoms
            return self.units.to_core(values), log_jacobian * ~np.isin(values, apart)
        return self.units.to_core(values), log_jacobian

    def check(self, array: pa.Array) -> None:
        """Raise an error that names the first cell outside a domain that was declared."""
        if self.domain.is_inferred:
            return
        values, domains = self.floats(array), Domains.of([self.units.domain(self.domain)], "cpu")
        is_outside = ~domains.contains(torch.tensor(self.units.to_core(values))[None])[0].numpy() & ~np.isnan(values)
        if is_outside.any():
            row = int(is_outside.argmax())
            cell = f"holds {array[row]} in row {row}" if len(array) > 1 else f"cannot be {array[row]}"
            raise ValueError(f'column "{self.name}" {cell}, which is outside its domain: {self.allowed}')

    def exact(self, values: np.ndarray) -> np.ndarray:
        """The values of the domain that the core's floats stand for."""
        numbers = on_grid(self.units.from_core(values), self.domain).clip(*self.domain.ends)
        if not len(atoms := np.array(self.domain.point_masses)):
            return numbers
        slots = Domains.of([self.units.domain(self.domain)], "cpu").atom_at(torch.tensor(values)[None])[0].numpy()
        return np.where(slots > 0, atoms[slots - 1], numbers)

    def decode(self, values: np.ndarray) -> pa.Array:
        return self.from_floats(self.exact(values))

    def from_floats(self, values: np.ndarray) -> pa.Array:
        """The inverse of `floats`."""
        kind = self.template.type
        if self.calendar == "digits":
            values = digits_of_seconds(values)
        elif self.is_time:
            whole, ticks = np.floor(values), _ticks_per_second(kind)
            if pa.types.is_time(kind):
                whole %= DAY
            counts = (
                np.rint(values * ticks)
                if ticks < 1
                else whole.astype(np.int64) * ticks
                + np.rint(values % 1 * min(ticks, 1e6)).astype(np.int64) * max(1, ticks // 10**6)
            )
            stored = pa.array(counts.astype(np.int32 if kind.bit_width == 32 else np.int64))
            return in_zone(stored, kind) if self.calendar == "local" else stored.view(kind)
        if pa.types.is_integer(kind):
            limits = np.iinfo(kind.to_pandas_dtype())
            values = np.rint(values).clip(limits.min, np.nextafter(limits.max + 1.0, 0))
        return pa.array(values).cast(kind, safe=False)


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def precision(kind: pa.DataType) -> float:
    """The relative precision to which numbers of this type are stored."""
    return float(np.finfo(kind.to_pandas_dtype() if pa.types.is_floating(kind) else float).eps)


def is_date(kind: pa.DataType) -> bool:
    return pa.types.is_date(kind) or pa.types.is_timestamp(kind)


def _ticks_per_second(kind: pa.DataType) -> Any:
    return 1 / DAY if kind == pa.date32() else 1000 if kind == pa.date64() else _PER_SECOND[kind.unit]


def as_floats(name: Hashable, array: pa.Array) -> np.ndarray:
    """Float64, with NaN for a missing cell. Dates and times are in seconds."""
    if pa.types.is_temporal(kind := array.type):
        ticks = array.view(pa.int32() if kind.bit_width == 32 else pa.int64()).cast(pa.float64(), safe=False)
        seconds = ticks.to_numpy(zero_copy_only=False)
        return seconds * DAY if kind == pa.date32() else seconds / _ticks_per_second(kind)
    values = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if pa.types.is_floating(kind) and (is_infinite := np.isinf(values)).any():
        row = int(is_infinite.argmax())
        raise ValueError(
            f'column "{name}" holds {values[row]} in row {row}; use NaN or an empty cell for a missing value'
        )
    return values
