"""Files too large for memory: the kinds are inferred from a sample, and the rows are encoded into a file on disk."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ..schema import MAX_LEVELS
from .codec import Codec
from .columns import Category, Column, Number
from .frames import Frame, as_pandas, is_text
from .reading import Reading, is_parquet
from .units import on_grid

LARGE_CELLS, LARGE_BYTES = 1 << 25, 1 << 27
_SAMPLE_CELLS = 1 << 22


def is_large(data: object) -> bool:
    if not isinstance(data, str | os.PathLike) or not Path(data).is_file():
        return False
    if is_parquet(data):
        metadata = pyarrow.parquet.read_metadata(data)
        return metadata.num_rows * metadata.num_columns > LARGE_CELLS
    return Path(data).stat().st_size * (1 if Path(data).suffix.lower() in (".csv", ".tsv", ".txt") else 5) > LARGE_BYTES


def sampled(chunks: Iterator[Frame]) -> Frame:
    """A uniform sample of the rows, in their order, with the first row that shows each column."""
    random, kept, keys, bound = np.random.default_rng(0), list[pa.Table](), np.empty(0), 1.0
    unseen = None
    for chunk in chunks:
        rows, fresh = chunk.table.to_native(), random.random(len(chunk))
        unseen = set(chunk.names) if unseen is None else unseen
        for name in list(unseen):
            if (is_shown := _is_shown(chunk.array(name))).any():
                fresh[is_shown.argmax()] = -1
                unseen.remove(name)
        kept.append(rows.take(np.flatnonzero(fresh < bound)))
        keys, size = np.append(keys, fresh[fresh < bound]), max(20_000, min(200_000, _SAMPLE_CELLS // rows.shape[1]))
        if len(keys) > 2 * size:
            kept, keys, bound = _thinned(kept, keys, size)
    return Frame(as_pandas(pa.concat_tables(_thinned(kept, keys, size)[0])), chunk.is_text)


def _is_shown(array: pa.Array) -> np.ndarray:
    is_missing = array.is_null(nan_is_null=True)
    if is_text(array.type):
        is_missing = pc.or_(is_missing, pc.is_in(array, pa.array(["", "NA"], array.type)))
    return np.asarray(pc.invert(is_missing))


def _thinned(parts: list[pa.Table], keys: np.ndarray, size: int) -> tuple[list[pa.Table], np.ndarray, float]:
    """The `size` rows with the smallest keys, those keys, and the bound that they lie under."""
    bound = np.partition(keys, size)[size] if len(keys) > size else 1.0
    return [pa.concat_tables(parts).take(np.flatnonzero(keys < bound))], keys[keys < bound], bound


def encoded_on_disk(
    chunks: Iterator[Frame], columns: list[Column], reading: Reading, path: Path, visit: Callable[[Frame], None]
) -> np.memmap:
    """The matrix of all the rows. `columns` gain whatever levels and extremes the sample lacked.

    Codes take a byte each, until a missing cell or a large code needs a float.
    """
    codec, start = Codec(columns), 0
    dtype = codec.dtype if codec.numbers else np.uint8
    for chunk in chunks:
        try:
            values = _encoded(codec, codec.checked(codec.typed(chunk, reading)))
        except ValueError as error:
            raise ValueError(f"counting rows from row {start:,}: {error}") from error
        if dtype == np.uint8 and not values.max() < 256:
            path, dtype = _as_floats(path, codec.dtype) if start else path, codec.dtype
        with path.open("ab") as file:
            np.ascontiguousarray(values.astype(dtype, copy=False)).tofile(file)
        visit(chunk)
        start += len(chunk)
    return np.memmap(path, dtype, "r", shape=(start, len(columns)))


def _encoded(codec: Codec, arrays: Sequence[pa.Array]) -> np.ndarray:
    for place, column in codec.numbers.items():
        _widen(column, arrays[place])
    if (encoded := codec.encode(arrays)).unknown.any():
        for place in codec.discrete:
            _widen(codec.columns[place], arrays[place])
        encoded = codec.encode(arrays)
    return encoded.values.numpy()


def _as_floats(path: Path, dtype: type[np.floating]) -> Path:
    """A file of floats, in place of one of bytes."""
    wider = path.with_suffix(".floats")
    with path.open("rb") as source, wider.open("wb") as target:
        while block := source.read(_SAMPLE_CELLS):
            np.frombuffer(block, np.uint8).astype(dtype).tofile(target)
    path.unlink()
    return wider


def _widen(column: Column, array: pa.Array) -> None:
    if isinstance(column, Number):
        values, domain = np.append(column.floats(array), column.extremes or []), column.domain
        column.extremes = [float(np.fmin.reduce(values)), float(np.fmax.reduce(values))]
        if domain.is_inferred:
            least, most = on_grid(np.array(column.extremes), domain)
            column.domain = replace(domain, low=min(least, domain.ends[0]), high=max(most, domain.ends[1]))
    elif isinstance(column, Category) and (is_new := column.encode(array) < 0).any():
        old, new = (
            labels.dictionary_decode() if pa.types.is_dictionary(labels.type) else labels
            for labels in (column.template, pc.filter(array, is_new))
        )
        levels = pa.concat_arrays([old, pc.unique(new).cast(old.type)])
        if len(levels) > MAX_LEVELS:
            raise ValueError(f'column "{column.name}" has over {MAX_LEVELS:,} levels; list it in ignore or in numeric')
        column.template = levels.dictionary_encode() if pa.types.is_dictionary(column.template.type) else levels
