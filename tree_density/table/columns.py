"""The kinds of column. Each takes typed cells to one variable of the core, and back."""

import base64
import datetime
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .frames import distinct, is_text
from .reading import Reading
from .scales import Scale
from .text import Text

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY = 86_400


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
    def detail(self) -> str:
        raise NotImplementedError

    def typed(self, array: pa.Array, reading: Reading, is_from_file: bool) -> pa.Array:
        """`array`, with any text read as this column's kind."""
        raise NotImplementedError

    def decode(self, values: np.ndarray) -> pa.Array:
        raise NotImplementedError

    def best(self, values: np.ndarray, spread: np.ndarray) -> pa.Array:
        """The cells that stand for the core's best values."""
        return self.decode(values)

    def description(self) -> dict[str, Any]:
        batch, sink = pa.record_batch([self.template], names=["levels"]), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as stream:
            stream.write(batch)
        fields = {key: value.description() if isinstance(value, Scale) else value for key, value in vars(self).items()}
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
    return Number(scale=Scale.rebuild(fields.pop("scale")), **fields) if "scale" in fields else Category(**fields)


@dataclass
class Category(Column):
    @property
    def levels(self) -> list[Any]:
        return self.template.to_pylist()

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
    def detail(self) -> str:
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
        values, places = distinct(array)
        known = {str(level): code for code, level in enumerate(self.levels)}
        known |= {level: code for code, level in enumerate(self.levels)}
        if pa.types.is_floating(self.template.type) and pa.types.is_floating(values.type):
            values = values.cast(self.template.type, safe=False)
        codes = [
            known.get(value, known.get(str(value), -1)) if value == value and value is not None else math.nan
            for value in values.to_pylist()
        ]
        return np.array([*codes, math.nan], dtype=np.float32)[places]

    def decode(self, values: np.ndarray) -> pa.Array:
        # The core gives a constant a second level, which must never show.
        return self.template.take(values.astype(np.int32).clip(max=len(self.template) - 1))


@dataclass
class Number(Column):
    scale: Scale
    decimal: str | None = None
    date_format: str | None = None
    """These say how the column was written, if it came as text."""

    @property
    def is_time(self) -> bool:
        return pa.types.is_temporal(self.template.type)

    @property
    def kind(self) -> str:
        if self.is_time:
            return "date" if is_date(self.template.type) else "time"
        return "number" if self.scale.decimals != 0 else "count" if self.scale.low >= 0 else "integer"

    @property
    def detail(self) -> str:
        scale = self.scale
        if self.is_time:
            return f"in steps of {datetime.timedelta(seconds=scale.step)}" if scale.step else ""
        phrases = [f"from {scale.low:.6g}"] * (scale.low > -1e300) + [f"to {scale.high:.6g}"] * (scale.high < 1e300)
        phrases += [f"in steps of {scale.step:g}"] * (scale.step not in (0, 1))
        atoms = f"a point mass at {scale.atoms[0]:g}" if len(scale.atoms) == 1 else f"{len(scale.atoms)} point masses"
        return " ".join(phrases + [f"with {atoms}"] * bool(scale.atoms))

    def typed(self, array: pa.Array, reading: Reading, is_from_file: bool) -> pa.Array:
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        if is_text(array.type):
            text = Text(self.name, array, reading, is_from_file)
            if not self.is_time or text.is_marker.all():
                array = text.numbers(self.decimal)
            elif dates := text.dates(self.date_format):
                array = dates[0]
        is_fitting = pa.types.is_temporal(array.type) if self.is_time else is_numeric(array.type)
        if not is_fitting and not pc.all(array.is_null(nan_is_null=True)).as_py() and len(array):
            example = array.drop_null()[0].as_py()
            raise ValueError(
                f'column "{self.name}" must hold {"dates" if self.is_time else "numbers"}, not {example!r}'
            )
        return array

    def encode(self, array: pa.Array, place: np.ndarray | float = 0.5) -> tuple[np.ndarray, np.ndarray | float]:
        """The core's values, and the log-Jacobians. A date's density is for a day."""
        values, log_jacobian = self.scale.encode(as_floats(self.name, array), place)
        return values, log_jacobian + math.log(_DAY) * is_date(self.template.type)

    def decode(self, values: np.ndarray) -> pa.Array:
        return self.from_floats(self.scale.rounded(self.scale.decode(values, is_draw=True)))

    def best(self, values: np.ndarray, spread: np.ndarray) -> pa.Array:
        return self.from_floats(self.scale.rounded(self.scale.best(values, spread)))

    def from_floats(self, values: np.ndarray) -> pa.Array:
        """The inverse of `as_floats`."""
        kind = self.template.type
        if self.is_time:
            whole, ticks = np.floor(values), _ticks_per_second(kind)
            if pa.types.is_time(kind):
                whole %= _DAY
            counts = (
                np.rint(values * ticks)
                if ticks < 1
                else whole.astype(np.int64) * ticks
                + np.rint(values % 1 * min(ticks, 1e6)).astype(np.int64) * max(1, ticks // 10**6)
            )
            return pa.array(counts.astype(np.int32 if kind.bit_width == 32 else np.int64)).view(kind)
        if pa.types.is_integer(kind):
            limits = np.iinfo(kind.to_pandas_dtype())
            values = np.rint(values).clip(limits.min, np.nextafter(limits.max + 1.0, 0))
        return pa.array(values).cast(kind, safe=False)


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def is_date(kind: pa.DataType) -> bool:
    return pa.types.is_date(kind) or pa.types.is_timestamp(kind)


def _ticks_per_second(kind: pa.DataType) -> Any:
    return 1 / _DAY if kind == pa.date32() else 1000 if kind == pa.date64() else _PER_SECOND[kind.unit]


def as_floats(name: Hashable, array: pa.Array) -> np.ndarray:
    """Float64, with NaN for a missing cell. Dates and times are in seconds."""
    if pa.types.is_temporal(kind := array.type):
        ticks = array.view(pa.int32() if kind.bit_width == 32 else pa.int64()).cast(pa.float64(), safe=False)
        seconds = ticks.to_numpy(zero_copy_only=False)
        return seconds * _DAY if kind == pa.date32() else seconds / _ticks_per_second(kind)
    values = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if pa.types.is_floating(kind) and (is_infinite := np.isinf(values)).any():
        row = int(is_infinite.argmax())
        raise ValueError(
            f'column "{name}" holds {values[row]} in row {row}; use NaN or an empty cell for a missing value'
        )
    return values
