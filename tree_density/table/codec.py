"""A whole table as the core's matrix."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from ..domain import Domain
from .columns import Category, Column, Number
from .frames import Frame, build
from .kinds import listed
from .reading import Reading


class Encoded(NamedTuple):
    values: Tensor
    """(rows, columns). A level that is not known is NaN here."""
    log_jacobians: np.ndarray
    unknown: np.ndarray
    """How many such levels each row has."""


class Codec:
    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = list(columns)
        self.names = [column.name for column in columns]
        self.discrete = {
            place: max(2, len(column.template)) for place, column in enumerate(columns) if isinstance(column, Category)
        }
        self.numbers = {place: column for place, column in enumerate(columns) if isinstance(column, Number)}
        self.dtype = np.float64 if any(column.needs_float64 for column in self.numbers.values()) else np.float32

    @property
    def domains(self) -> dict[int, Domain]:
        """In the core's units."""
        return {place: column.units.domain(column.domain) for place, column in self.numbers.items()}

    def place(self, name: Hashable) -> int:
        if name in self.names:
            return self.names.index(name)
        if str(name) in (texts := [*map(str, self.names)]):
            return texts.index(str(name))
        raise ValueError(f'the model has no column "{name}"; its columns are {listed(self.names)}')

    def name_in(self, frame: Frame) -> list[Hashable]:
        """What `frame` calls each column. A file's names are text, whatever the model's are."""
        by_text = {str(name): name for name in frame.names}
        if lacking := [name for name in self.names if str(name) not in by_text]:
            raise ValueError(f"the data lacks the column {listed(lacking)}; it has {listed(frame.names)}")
        return [by_text[str(name)] for name in self.names]

    def typed(self, frame: Frame, reading: Reading) -> list[pa.Array]:
        pairs = zip(self.columns, self.name_in(frame), strict=True)
        return [column.typed(frame.array(name), reading, frame.is_text) for column, name in pairs]

    def checked(self, arrays: Sequence[pa.Array]) -> Sequence[pa.Array]:
        """Rows to fit must lie in the domains that were declared."""
        for place, column in self.numbers.items():
            column.check(arrays[place])
        return arrays

    def encode(self, arrays: Sequence[pa.Array]) -> Encoded:
        rows = len(arrays[0])
        values = np.empty((len(arrays), rows), dtype=self.dtype)
        log_jacobians, unknown = np.zeros(rows), np.zeros(rows, dtype=np.int16)
        for number, (column, array) in enumerate(zip(self.columns, arrays, strict=True)):
            if isinstance(column, Category):
                values[number] = codes = column.encode(array)
                if (is_unknown := codes < 0).any():
                    values[number, is_unknown], unknown = np.nan, unknown + is_unknown
                continue
            assert isinstance(column, Number)
            encoded, log_jacobian = column.encode(array)
            np.clip(encoded, -1e30, 1e30, out=values[number], casting="same_kind")
            if np.any(log_jacobian):
                log_jacobians += np.where(np.isnan(encoded), 0, log_jacobian)
        return Encoded(torch.from_numpy(values).T, log_jacobians, unknown)

    def table(self, backend: str, arrays: Sequence[pa.Array], missing: Mapping[int, np.ndarray]) -> Any:
        """A table of that library. The columns in `missing` lack those cells, and have types that allow it."""
        named = dict(zip(self.names, arrays, strict=True))
        dtypes = {column.name: column.dtype for column in self.columns}
        if backend != "pandas":
            for place, is_missing in missing.items():
                named[self.names[place]] = arrays[place].take(pa.array(np.arange(len(is_missing)), mask=is_missing))
            return build(backend, named, dtypes)
        table = build(backend, named, dtypes)  # blanked afterwards, or integers would pass through floats
        for place, is_missing in missing.items():
            series, kind = table.iloc[:, place], arrays[place].type
            if isinstance(series.dtype, np.dtype) and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
                series = pd.Series(pd.array(arrays[place].to_numpy(zero_copy_only=False)))
            table.isetitem(place, series.mask(is_missing))
        return table
