"""CSV and Parquet files. One call of the reader parses each; this module only notices when it has misread one."""

import csv
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet

_ADVICE = "If a title lies above the header, set skip_rows; if the separator was misjudged, set separator"


@dataclass(frozen=True)
class Reading:
    """What a reader cannot tell of a file, or the inference of a column of text.

    Args:
        separator: By default the reader finds it from the header. Stating it makes large files much faster.
        skip_rows: The lines above the header.
        header: Whether the first line holds names. If not, they are `x0`, `x1` and so on.
        encoding: The default is UTF-8, with or without a byte-order mark.
        decimal: `"."` or `","`, for numbers such as 1,234 that could be read both ways.
        date_format: As for `strptime`, for dates such as 01/02/2024.
        missing: The texts that mark a missing cell, in place of the usual ones. An empty cell is always a missing cell.
    """

    separator: str | None = None
    skip_rows: int = 0
    header: bool = True
    encoding: str = "utf-8-sig"
    decimal: str | None = None
    date_format: str | None = None
    missing: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", not {self.decimal!r}')
        if self.missing is not None:
            object.__setattr__(
                self, "missing", (self.missing,) if isinstance(self.missing, str) else tuple(self.missing)
            )


def is_parquet(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in (".parquet", ".pq")


def read_file(path: str | os.PathLike[str], reading: Reading, rows: int | None = None) -> Iterator[pd.DataFrame]:
    """The file whole, or in parts of `rows` rows. A CSV file's cells are all text."""
    if not Path(path).exists():
        raise FileNotFoundError(f"there is no file {path}")
    if Path(path).is_file() and not Path(path).stat().st_size:
        raise ValueError(f"{path} is empty")
    with _explained(path):
        if is_parquet(path) and rows is None:
            yield pd.read_parquet(Path(path))
        elif is_parquet(path):
            yield from (
                batch.to_pandas()
                for batch in pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16).iter_batches(rows)
            )
        else:
            yield from _read_csv(Path(path), reading, rows)


def _read_csv(path: Path, reading: Reading, rows: int | None) -> Iterator[pd.DataFrame]:
    separator = {"tab": "\t", "\\t": "\t"}.get(reading.separator or "", reading.separator)
    options: dict[str, Any] = {"sep": separator, "engine": "c" if separator and len(separator) == 1 else "python"}
    options |= {"skiprows": reading.skip_rows, "encoding": reading.encoding, "chunksize": rows, "iterator": True}
    with pd.read_csv(path, header=None, dtype=str, na_filter=False, skipinitialspace=True, **options) as reader:
        first = _without_blank_rows(next(reader))
        if len(first) <= reading.header:
            raise ValueError(f"{path} has no rows of data")
        names = [unescaped(str(name).strip()) for name in first.iloc[0].fillna("")]
        names = names if reading.header else [f"x{number}" for number in range(len(names))]
        first = first.iloc[int(reading.header) :]
        kept = _checked_names(path, names, first.head(1000), reading)
        for chunk in itertools.chain([first], map(_without_blank_rows, reader)):
            if (is_short := chunk.iloc[:, max(kept)].isna()).any():
                raise ValueError(f"row {is_short.idxmax() + 1} of {path} has fewer cells than its header. {_ADVICE}")
            yield chunk[list(kept)].rename(columns=kept).reset_index(drop=True)


def _without_blank_rows(chunk: pd.DataFrame) -> pd.DataFrame:
    """A spreadsheet saves an empty row as a line of separators."""
    blank = chunk
    for column in chunk.columns:
        blank = blank[blank[column].fillna("").str.strip() == ""]
    return chunk.drop(blank.index)


def _checked_names(path: Path, names: list[str], rows: pd.DataFrame, reading: Reading) -> dict[int, str]:
    """The name of each column that has one, or has data."""
    cells = [[cell for cell in rows[place].dropna().str.strip() if cell] for place in rows.columns]
    used = [place for place, cell in enumerate(cells) if cell]
    unnamed = [place for place in used if not names[place]]
    # A wrong separator leaves whole lines in one cell, and each then holds the true one equally often.
    is_unsplit = reading.separator is None and any(
        len({cell.count(mark) for cell in cells[0]}) == 1
        and mark in cells[0][0]
        and (len(used) == 1 or (len(cells[0]) > 1 and mark in names[0]))
        for mark in (";\t|," if cells[0] else "")
    )
    if (
        unnamed not in ([], [0])
        or (unnamed and len(used) == 1)
        or is_unsplit
        or (len(used) == 1 < len(names) and not reading.separator)
    ):
        raise ValueError(
            f"the first line of {path} does not fit its rows as a header: it was read as {names[:6]}. {_ADVICE}"
        )
    numbers = [name for name in names if re.fullmatch(r"[-+]?\d*[.,]?\d+", name)]
    is_counted = all(map(str.isdigit, numbers)) and all(int(a) < int(b) for a, b in itertools.pairwise(numbers))
    repeated = [place for place in used if names[place] in cells[place]]
    if reading.header and ((len(numbers) > len(used) / 2 and not is_counted) or len(repeated) > len(used) / 3):
        raise ValueError(
            f"the first line of {path}, {names[:6]}, looks like its data. If it has no header, set header to false; "
            "if the header is repeated further down, remove the copies"
        )
    return {place: name or "index" for place, name in enumerate(names) if name or place in used}


@contextmanager
def _explained(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not text in that encoding ({error}); set encoding, such as cp1252 or utf-16"
        ) from error
    except (pd.errors.EmptyDataError, StopIteration) as error:
        raise ValueError(f"{path} is empty") from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(f"{path} could not be read as CSV: {str(error).strip()}. {_ADVICE}") from error


_FORMULA = r"[=@\t\r]|[-+](?![\d.,]*(?:[eE][-+]?\d+)?\s*$)"


def escaped(text: Any) -> Any:
    """With an apostrophe before anything that a spreadsheet would run as a formula."""
    return f"'{text}" if isinstance(text, str) and re.match(f"'*(?:{_FORMULA})", text) else text


def unescaped(text: str) -> str:
    return text[1:] if text.startswith("'") and re.match(f"'+(?:{_FORMULA})", text) else text
