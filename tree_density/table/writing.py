"""Writing tables as CSV or Parquet."""

import os
import sys
from collections.abc import Iterable

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from ..files import replacing
from .reading import escaped, is_parquet


def write_table(chunks: Iterable[pd.DataFrame], path: str | os.PathLike[str] | None, escape: bool = True) -> None:
    """Write the `parts` of a table to standard output, or to a file that is replaced only once it is whole."""
    if path is None:
        for number, chunk in enumerate(chunks):
            (_escaped(chunk) if escape else chunk).to_csv(
                sys.stdout, index=False, header=not number, lineterminator="\n"
            )
        return
    with replacing(path) as partial:
        if is_parquet(path):
            tables = (pa.Table.from_pandas(chunk, preserve_index=False) for chunk in chunks)
            with pyarrow.parquet.ParquetWriter(partial, (first := next(tables)).schema) as writer:
                writer.write(first)
                for table in tables:
                    writer.write(table.cast(first.schema))
        else:
            for number, chunk in enumerate(chunks):
                (_escaped(chunk) if escape else chunk).to_csv(
                    partial, index=False, header=not number, mode="a" if number else "w"
                )


def _escaped(table: pd.DataFrame) -> pd.DataFrame:
    table = table.copy(deep=False)
    for name in table.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz", "timedelta"]):
        changed = {value: safe for value in table[name].dropna().unique() if (safe := escaped(value)) is not value}
        table[name] = table[name].astype(object).replace(changed) if changed else table[name]
    return table.rename(columns=escaped)
