"""pandas, Polars and Arrow tables, read and written as Arrow columns."""

import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .reading import Reading, is_parquet, read_file

PART_ROWS = 50_000


class Frame:
    """A table of any library. In one that `is_text`, from a CSV file, even missing cells have to be spelled."""

    def __init__(self, data: Any, is_text: bool = False) -> None:
        if isinstance(data, pd.DataFrame | pa.Table):
            names = list(data.columns) if isinstance(data, pd.DataFrame) else data.column_names
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"more than one column is named {repeated[0]!r}; give each its own name")
        try:
            frame = nw.from_native(data)
        except TypeError:
            raise TypeError(
                "data must be a pandas, Polars or Arrow table, or the path of a CSV or Parquet file, "
                f"not a {type(data).__name__}; for a tensor or an array, use td.fit"
            ) from None
        self.table = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
        self.names: list[Hashable] = list(self.table.columns)
        self.backend, self.is_text = self.table.implementation.value, is_text

    @classmethod
    def of(cls, data: Any, reading: Reading, every_row: bool = False) -> "Frame":
        if isinstance(data, str | os.PathLike):
            (whole,) = read_file(data, reading, None, every_row)
            return cls(as_pandas(whole), not is_parquet(data))
        return data if isinstance(data, Frame) else cls(data)

    @classmethod
    def parts(
        cls, path: str | os.PathLike[str], reading: Reading, rows: int = PART_ROWS, every_row: bool = False
    ) -> Iterator["Frame"]:
        """As `read_file`, and still in Arrow."""
        return (cls(part, not is_parquet(path)) for part in read_file(path, reading, rows, every_row))

    def __len__(self) -> int:
        return len(self.table)

    def array(self, name: Any) -> pa.Array:
        if self.backend != "pandas":
            is_arrow = isinstance(native := self.table.to_native(), pa.Table)
            array = native[name] if is_arrow else self.table.get_column(name).to_arrow()
            if isinstance(array.type, pa.BaseExtensionType):  # such as UUIDs and periods, which are read as their text
                array = pa.array(array.to_pandas().map(str, na_action="ignore"), pa.string(), from_pandas=True)
        elif (array := _as_arrow(series := self.table.to_native()[name])) is None:
            array = pa.array(series.map(str, na_action="ignore"), from_pandas=True)
        if pa.types.is_dictionary(array.type):
            chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
            array = pa.chunked_array([*map(_without_null_levels, chunks)], array.type)
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()  # which always copies
        return array if (kind := _computable(array.type)) == array.type else array.cast(kind)

    def dtype(self, name: Any) -> str | None:
        """The column's type in its own library, where Arrow's type does not settle it."""
        if self.backend == "pandas":
            return None if self.is_text else str(self.table.to_native()[name].dtype)
        return "enum" if self.table.schema[name] == nw.Enum else None

    def like(self, numbers: Mapping[Any, np.ndarray]) -> Any:
        """A table of floats with the same library, names and index. It is missing wherever `numbers` says nothing."""
        nothing = np.full(len(self), np.nan)
        arrays = {name: pa.array(numbers.get(name, nothing), pa.float64(), from_pandas=True) for name in self.names}
        table = build(self.backend, arrays, dict.fromkeys(arrays))
        return table.set_axis(self.table.to_native().index) if self.backend == "pandas" else table

    def replaced(self, arrays: Mapping[Any, pa.Array], missing: Mapping[Any, np.ndarray]) -> Any:
        """A copy with these columns in place of its own, in their own types where those can hold them.

        Python objects are replaced only where they are `missing`, since Arrow gives a whole column one type.
        """
        if isinstance(table := self.table.to_native(), pa.Table):
            for name, array in arrays.items():
                field = table.field(place := self.names.index(name))
                if isinstance(field.type, pa.BaseExtensionType):  # back from text to the values that it spells
                    array = table[name].take(pc.index_in(array, self.array(name)))
                    if array.null_count:
                        raise ValueError(f'column "{name}" holds {field.type}, which cannot be filled; make it text')
                elif array.type == _computable(field.type):
                    array = array.cast(field.type)
                table = table.set_column(place, field.with_type(array.type), array)
            return table
        dtypes = {
            name: self.dtype(name) if array.type == self.array(name).type else None for name, array in arrays.items()
        }
        if self.backend != "pandas":
            fresh = nw.from_native(build(self.backend, arrays, dtypes))
            return self.table.with_columns(*map(fresh.get_column, arrays)).to_native()
        result = self.table.to_native().copy()
        for name, array in arrays.items():
            series = _series(array, dtypes[name]).set_axis(result.index)
            if _as_arrow(old := result[name]) is None:  # back from text to the objects that it spells
                objects = old.cat.categories if old.dtype == "category" else old.dropna().unique()
                spelled = {str(value): value for value in objects}
                series = series.astype(str).map(lambda text, known=spelled: known.get(text, text)).astype(old.dtype)
            if old.dtype == object and not self.is_text:
                series = old.mask(missing[name], series.to_numpy(object))
            result[name] = series
        return result


def as_pandas(table: pa.Table) -> pd.DataFrame:
    """With a nullable or an Arrow type wherever NumPy's would round a value."""

    def exact_type(kind: pa.DataType) -> pd.ArrowDtype | None:
        return pd.ArrowDtype(kind) if pa.types.is_nested(kind) or kind == pa.time64("ns") else None

    frame = table.to_pandas(types_mapper=exact_type, integer_object_nulls=True)
    for place, (name, dtype) in enumerate(frame.dtypes.items()):
        field = table.schema.get_field_index(str(name))
        if dtype == "object" and field >= 0 and pa.types.is_integer(kind := table.field(field).type):
            frame.isetitem(place, frame.iloc[:, place].astype(str(kind).replace("u", "U").replace("i", "I")))
    return frame


def _computable(kind: pa.DataType) -> pa.DataType:
    """A type that holds the same values, for those that many of Arrow's functions do not take."""
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def _without_null_levels(array: pa.DictionaryArray) -> pa.DictionaryArray:
    """Arrow lets a missing cell point to a null in the dictionary."""
    if not array.dictionary.null_count:
        return array
    levels = array.dictionary.drop_null()
    codes = pc.index_in(array.dictionary, levels).take(array.indices).cast(array.type.index_type)
    return pa.DictionaryArray.from_arrays(codes, levels, ordered=array.type.ordered)


def _as_arrow(series: pd.Series) -> pa.Array | None:
    """None for objects of several types, intervals and periods, which are read as their text."""
    try:
        array = pa.array(series, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError):
        return None
    return None if isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType) else array


def as_cell(value: Any) -> pa.Array:
    array = _as_arrow(pd.Series([value], dtype=object))
    return pa.array([str(value)]) if array is None else array


def build(backend: str, arrays: Mapping[Any, pa.Array], dtypes: Mapping[Any, str | None]) -> Any:
    """A new table of that library."""
    if backend == "pandas":
        return pd.DataFrame({name: _series(array, dtypes[name]) for name, array in arrays.items()}, copy=False)
    frame = nw.from_arrow(pa.table(dict(arrays)), backend=backend)  # type: ignore[arg-type]
    enums = (
        nw.col(name).cast(nw.Enum(arrays[name].dictionary.to_pylist())) for name in arrays if dtypes[name] == "enum"
    )
    return frame.with_columns(*enums).to_native()


def _series(array: pa.Array, dtype: str | None) -> pd.Series:
    if dtype is not None and dtype.endswith("[pyarrow]"):
        return array.to_pandas(types_mapper=pd.ArrowDtype)
    series, dtype = array.to_pandas(), "category" if dtype == "enum" else dtype  # pandas' name for Polars' type
    return series if dtype is None or str(series.dtype) == dtype else series.astype(dtype)


def distinct(array: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The different values, and each cell's place among them. A missing cell's place is one past the last."""
    if pa.types.is_null(array.type):
        array = array.cast(pa.string())
    if pa.types.is_float16(array.type):  # which only the newest Arrow can hash
        values, places = distinct(array.cast(pa.float32()))
        return values.cast(array.type), places
    coded = array if pa.types.is_dictionary(array.type) else array.dictionary_encode()
    places = coded.indices.cast(pa.int32())
    return coded.dictionary, (places.fill_null(len(coded.dictionary)) if places.null_count else places).to_numpy()


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)
