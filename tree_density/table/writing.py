"""Writing tables as CSV or Parquet."""

import csv
import os
import sys
from collections.abc import Iterable
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from ..files import replacing
from .frames import as_pandas
from .reading import HEADING, escaped, is_parquet


def write_table(
    parts: Iterable[pd.DataFrame | pa.Table], path: str | os.PathLike[str] | None, escape: bool = True
) -> None:
    """Write the `parts` of a table to standard output, or to a file that is replaced only once it is whole."""
    with nullcontext(sys.stdout) if path is None else replacing(path) as target:
        if path is not None and is_parquet(path):
            tables = map(_for_parquet, parts)
            with pyarrow.parquet.ParquetWriter(target, (first := next(tables)).schema) as writer:
                writer.write(first)
                for table in tables:
                    writer.write(table.cast(first.schema))
            return
        for number, part in enumerate(parts):
            cells, has_returns = _cells(part, escape)
            cells.to_csv(
                target,
                index=False,
                header=not number,
                mode="a" if number else "w",
                lineterminator="\n" if path is None else None,
                quoting=csv.QUOTE_ALL if has_returns else csv.QUOTE_MINIMAL,  # which may leave a carriage return bare
            )


def with_index(part: pa.Table, start: int) -> pa.Table:
    """With a column for any index that pandas stored as a range, unless it only numbers the rows from 0."""
    for index in (part.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and (index["name"], index["start"], index["step"]) != (None, 0, 1):
            labels = index["start"] + index["step"] * np.arange(start, start + len(part))
            part = part.add_column(0, str(index["name"] or "index"), [labels])
    return part


def _for_parquet(part: pd.DataFrame | pa.Table) -> pa.Table:
    if isinstance(part, pd.DataFrame):
        return pa.Table.from_pandas(part, preserve_index=False)
    fields = [field.remove_metadata() if HEADING in (field.metadata or {}) else field for field in part.schema]
    return pa.table(part.columns, schema=pa.schema(fields, part.schema.metadata))


def _cells(part: pd.DataFrame | pa.Table, escape: bool) -> tuple[pd.DataFrame, bool]:
    """What to write in a CSV file, and whether any of it holds a carriage return."""
    headings: list[bytes | None] = [None] * part.shape[1]
    if isinstance(part, pa.Table):
        headings = [(field.metadata or {}).get(HEADING) for field in part.schema]
        for place, field in enumerate(part.schema):
            if pa.types.is_nested(field.type):  # NumPy would abridge and round them
                texts = [None if cell is None else str(cell) for cell in part[place].to_pylist()]
                part = part.set_column(place, field.name, pa.array(texts, pa.string()))
        part = as_pandas(part.replace_schema_metadata())
    table, names, has_returns = part.copy(deep=False), [], False
    for place, (heading, (name, column)) in enumerate(zip(headings, part.items(), strict=True)):
        name, is_spelled = (name, False) if heading is None else (heading.decode(), True)
        names.append(escaped(name, is_spelled) if escape else name)
        if column.dtype.kind in "OU":
            strings = [value for value in column.dropna().unique().tolist() if isinstance(value, str)]
            has_returns |= any("\r" in text for text in strings)
            if escape and (safe := {text: new for text in strings if (new := escaped(text, is_spelled)) is not text}):
                table.isetitem(place, column.astype(object).map(safe).fillna(column.astype(object)))
    return table.set_axis(names, axis=1), has_returns
