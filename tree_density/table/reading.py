"""CSV and Parquet files, as Arrow tables. A standard reader parses each; this module notices a misreading."""

import csv
import itertools
import os
import re
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from pandas.io.common import get_handle

from ..data.reading import MAX_VARIABLES
from .cells import STAND_IN, Dialect

_ADVICE = "If a title lies above the header, set skip_rows; if the separator was misjudged, set separator"
_SEPARATORS = ",;\t|"
_BLOCK_CELLS, _BLOCK_ROWS = 1 << 18, 1000  # a block has that many cells, or that many rows if they are more
_HEAD_CELLS, _HEAD_ROWS = 1 << 16, (20, 1000)  # likewise for the rows against which the header is checked
_TOTAL = r"(?i)^\s*(grand |sub)?(totals?|sum):?\s*$"
HEADING = b"heading"
"""The key, in a field's metadata, of its name as the CSV file wrote it."""


@dataclass(frozen=True)
class Reading:
    """What a reader cannot tell of a file, or the inference of a column of text.

    Args:
        separator: By default, whichever of a comma, a semicolon, a tab and a bar fits the first lines.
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


def read_file(
    path: str | os.PathLike[str], reading: Reading, rows: int | None = None, every_row: bool = False
) -> Iterator[pa.Table]:
    """The file whole, or in parts of about `rows` rows.

    A CSV file's cells are all text. Without `every_row` the file is one to fit: its lines of only separators teach
    nothing and are left out, and it may have no more columns than a model can.
    """
    if not Path(path).exists():
        raise FileNotFoundError(f"there is no file {path}")
    if Path(path).is_file() and not Path(path).stat().st_size:
        raise ValueError(f"{path} is empty")
    with _explained(path):
        if not is_parquet(path):
            yield from _joined(_read_csv(Path(path), reading, every_row), rows)
        elif Path(path).is_dir():
            yield pyarrow.parquet.read_table(path)
        else:
            with pyarrow.parquet.ParquetFile(path, pre_buffer=rows is None, buffer_size=1 << 16) as file:
                if not every_row:
                    check_width(len(file.schema_arrow), path)
                if rows is None or not file.metadata.num_rows:
                    yield file.read()
                else:
                    yield from (pa.Table.from_batches([batch], file.schema_arrow) for batch in file.iter_batches(rows))


def check_width(columns: int, source: object) -> None:
    if columns > MAX_VARIABLES:
        raise ValueError(f"{source} has {columns:,} columns, and the limit is {MAX_VARIABLES:,}; select fewer")


def _joined(blocks: Iterator[pa.Table], rows: int | None) -> Iterator[pa.Table]:
    waiting: list[pa.Table] = []
    for block in blocks:
        waiting.append(block)
        if rows is not None and sum(map(len, waiting)) >= rows:
            yield pa.concat_tables(waiting)
            waiting = []
    if waiting:
        yield pa.concat_tables(waiting)


def _read_csv(path: Path, reading: Reading, every_row: bool) -> Iterator[pa.Table]:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; if it holds partitioned Parquet, end its name with .parquet")
    with get_handle(path, "r", encoding=reading.encoding, compression="infer") as opened:
        dialect, lines = _dialect(path, itertools.islice(opened.handle, reading.skip_rows, None), reading)
        if not every_row:
            check_width(dialect.width, path)
        lines, ahead = itertools.tee(lines)
        head = list(itertools.islice(dialect.records(ahead), np.clip(_HEAD_CELLS // dialect.width, *_HEAD_ROWS)))
        del ahead  # or it would keep every line
        if not (body := head[reading.header :]):
            raise ValueError(f"{path} has no rows of data")
        headings = head[0] if reading.header else [f"x{place}" for place in range(dialect.width)]
        names = _checked_names(path, [unescaped(heading.strip()) for heading in headings], body, reading)
        schema = pa.schema(
            pa.field(name, pa.large_string(), metadata={HEADING: headings[p]}) for p, name in names.items()
        )
        size, usual = max(_BLOCK_ROWS, _BLOCK_CELLS // dialect.width), statistics.mode(map(len, body))
        start, recent = 1, deque[pa.Table](maxlen=2)
        for cells, lengths in dialect.blocks(lines, size, usual):
            if start == 1 and reading.header:
                cells, lengths, start = cells[1:], lengths[1:], 2
            is_blank = _are_blank(cells.columns, len(cells))
            _check_lengths(path, cells, np.where(is_blank, dialect.width, lengths), list(names), dialect.width, start)
            table, start = pa.table(cells.select(list(names)).columns, schema=schema), start + len(cells)
            if not is_blank.all():
                recent.append(table.filter(~is_blank) if is_blank.any() else table)
            if every_row:  # a line of spaces is no more a row than an empty line is
                yield table.filter(~is_blank | (lengths >= min(2, dialect.width))) if is_blank.any() else table
            elif not is_blank.all():
                yield recent[-1]
    if not recent and not every_row:
        raise ValueError(f"{path} has no rows of data")
    if recent and _ends_in_totals(pa.concat_tables(recent)):
        raise ValueError(f"the last row of {path} holds totals, which would be taken for data; remove it")


def _dialect(path: Path, lines: Iterator[str], reading: Reading) -> tuple[Dialect, Iterator[str]]:
    """How the cells are written, and the lines from the header on."""
    lines = itertools.dropwhile(lambda line: not line.strip(f"{_SEPARATORS} \r\n"), lines)
    head = list(itertools.islice(lines, 50))
    separator = {"tab": "\t", "\\t": "\t"}.get(reading.separator or "", reading.separator)
    if head and (stated := re.fullmatch(r'"?sep=(.)"?\1*\r?\n?', head[0])):  # Excel's own line
        separator, head = separator or stated[1], head[1:]
    if not (head := list(itertools.dropwhile(lambda line: not line.strip(), head))):
        raise ValueError(f"{path} is empty")
    separator = separator or _separator(path, head)
    if len(pattern := separator) > 1:  # a regular expression, which the parser does not take
        separator = STAND_IN
        lines = (re.sub(pattern, STAND_IN, line.strip()) + "\n" for line in itertools.chain(head, lines))
        head = list(itertools.islice(lines, len(head)))
    # Spaces belong to their cells, unless the first line shows that they follow every separator.
    _, *others = next(csv.reader(head, delimiter=separator))
    is_padded = separator == " " or (bool(others) and all(cell[:1] in " " for cell in others) and any(others))
    width = len(next(csv.reader(head, delimiter=separator, skipinitialspace=is_padded)))
    return Dialect(separator, is_padded, width), itertools.chain(head, lines)


def _separator(path: Path, lines: list[str]) -> str:
    def widths(mark: str) -> list[int]:
        try:
            return [len(cells) for cells in csv.reader(lines, delimiter=mark, skipinitialspace=True) if cells]
        except csv.Error:  # a long line that this mark leaves whole
            return [1]

    splits = {mark: found for mark in _SEPARATORS if (found := widths(mark))[0] > 1}
    fitting = [mark for mark, found in splits.items() if len(set(found)) == 1]
    if len(fitting) > 1:
        raise ValueError(f"both {fitting[0]!r} and {fitting[1]!r} could separate the cells of {path}; set separator")
    if not splits and len(words := set(widths(" "))) == 1 < min(words):
        raise ValueError(f'{path} has one column, or several with spaces between them; set separator to "," or " "')
    return max(fitting or splits, key=lambda mark: splits[mark][0], default=",")


def _are_blank(columns: list[pa.ChunkedArray], rows: int) -> np.ndarray:
    """Whether each row has only spaces in these columns."""
    is_blank = np.ones(rows, bool)
    for column in columns:
        if not is_blank.any():
            break
        is_blank &= pc.binary_length(pc.utf8_trim_whitespace(column)).fill_null(0).to_numpy() == 0
    return is_blank


def _check_lengths(path: Path, cells: pa.Table, lengths: np.ndarray, places: list[int], width: int, start: int) -> None:
    """Each row must reach the last of these `places`, and hold nothing at any other."""
    unnamed = [cells[place] for place in set(range(width)).difference(places)]
    is_short, is_long = lengths <= max(places), (lengths > width) | ~_are_blank(unnamed, len(cells))
    if (is_bad := is_short | is_long).any():
        row = int(is_bad.argmax())
        problem = "fewer" if is_short[row] else "more"
        raise ValueError(f"row {start + row} of {path} has {problem} cells than its header has names. {_ADVICE}")


def _ends_in_totals(table: pa.Table) -> bool:
    """Whether the last row is numbers and one word, such as Total, that no other row has there."""
    last = [column[-1].as_py() for column in table.columns]
    words = [place for place, cell in enumerate(last) if any(map(str.isalpha, cell))]
    return (
        len(words) == 1
        and re.match(_TOTAL, last[words[0]]) is not None
        and any(map(str.isdigit, "".join(last)))
        and pc.sum(pc.match_substring_regex(table[words[0]], _TOTAL)).as_py() == 1 < len(table)
    )


def _checked_names(path: Path, names: list[str], rows: list[list[str]], reading: Reading) -> dict[int, str]:
    """The name of each column that has one, or has data."""
    columns = itertools.islice(itertools.zip_longest(names, *rows, fillvalue=""), len(names))
    cells = [[*filter(None, map(str.strip, column[1:]))] for column in columns]
    used = [place for place, cell in enumerate(cells) if cell]
    unnamed = [place for place in used if not names[place]]
    # A wrong separator leaves whole lines in one cell, and each then holds the true one equally often.
    is_unsplit = (
        reading.separator is None
        and len(names) == 1 < len(cells[0])
        and any(0 not in (counts := {cell.count(mark) for cell in cells[0]}) and len(counts) == 1 for mark in ";\t|")
    )
    if unnamed not in ([], [0]) or (unnamed and len(used) == 1) or is_unsplit:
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
    except pa.ArrowInvalid as error:
        raise ValueError(f"{path} could not be read: {error}") from error
    except csv.Error as error:
        raise ValueError(f"{path} could not be read as CSV: {str(error).strip()}. {_ADVICE}") from error


_FORMULA = r"[=@\t\r]|[-+](?![\d.,]*(?:[eE][-+]?\d+)?\s*$)"


def escaped(text: Any, is_spelled: bool = False) -> Any:
    """With an apostrophe before anything that a spreadsheet would run as a formula.

    Text that `is_spelled` as a file had it is not escaped a second time.
    """
    pattern = _FORMULA if is_spelled else f"'*(?:{_FORMULA})"
    return f"'{text}" if isinstance(text, str) and re.match(pattern, text) else text


def unescaped(text: str) -> str:
    return text[1:] if text.startswith("'") and re.match(f"'+(?:{_FORMULA})", text) else text
