"""Files too large for memory: the kinds are inferred from a sample, and the rows are encoded into a file on disk."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ..schema import MAX_LEVELS
from .codec import Codec
from .columns import Category, Column, Number
from .frames import Frame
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
    random, sample, keys, bound = np.random.default_rng(0), None, np.empty(0), 1.0
    unseen: set[str] = set()
    for chunk in chunks:
        rows, fresh = chunk.table.to_native(), random.random(len(chunk))
        unseen = set(rows) if sample is None else unseen
        for name in list(unseen):
            if (is_shown := (rows[name].notna() & ~rows[name].isin(["", "NA"])).to_numpy()).any():
                fresh[is_shown.argmax()] = -1
                unseen.remove(name)
        sample, keys = pd.concat([sample, rows[fresh < bound]]), np.append(keys, fresh[fresh < bound])
        if len(keys) > (size := max(20_000, min(200_000, _SAMPLE_CELLS // rows.shape[1]))):
            bound = np.partition(keys, size)[size]
            sample, keys = sample[keys < bound], keys[keys < bound]
    return Frame(sample, chunk.is_text)


def encoded_on_disk(
    chunks: Iterator[Frame], columns: list[Column], reading: Reading, path: Path, visit: Callable[[Frame], None]
) -> np.memmap:
    """The matrix of all the rows. `columns` gain whatever levels and extremes the sample lacked."""
    codec, start = Codec(columns), 0
    with path.open("wb") as file:
        for chunk in chunks:
            try:
                arrays = codec.checked(codec.typed(chunk, reading))
                for column, array in zip(columns, arrays, strict=True):
                    _widen(column, array)
            except ValueError as error:
                raise ValueError(f"counting rows from row {start:,}: {error}") from error
            codec.encode(arrays).values.contiguous().numpy().tofile(file)
            visit(chunk)
            start += len(chunk)
    return np.memmap(path, codec.dtype, "r", shape=(start, len(columns)))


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
            for labels in (column.template, array.filter(is_new))
        )
        levels = pa.concat_arrays([old, pc.unique(new).cast(old.type)])
        if len(levels) > MAX_LEVELS:
            raise ValueError(f'column "{column.name}" has over {MAX_LEVELS:,} levels; list it in ignore or in numeric')
        column.template = levels.dictionary_encode() if pa.types.is_dictionary(column.template.type) else levels
