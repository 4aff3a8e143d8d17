"""Splitting the lines of a CSV file into cells of text, a block at a time, with Arrow's parser."""

import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

STAND_IN = "\x1f"
"""For a separator that Arrow does not take."""


@dataclass(frozen=True)
class Dialect:
    separator: str
    is_padded: bool
    """Whether the spaces after a separator belong to no cell."""
    width: int
    """How many cells the header has."""

    def records(self, lines: Iterator[str]) -> Iterator[list[str]]:
        """For a few lines. An empty one is a missing cell if there is one column, and otherwise no row."""
        records = csv.reader(lines, delimiter=self.separator, skipinitialspace=self.is_padded, strict=True)
        return filter(None, records) if self.width > 1 else (cells or [""] for cells in records)

    def blocks(self, lines: Iterator[str], size: int, usual: int) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """The cells of about `size` rows, and how many each row had. Most rows should have the `usual` number.

        A table has at least `width` columns, and a short row's last cells are empty.
        """
        ends, space = re.escape(self.separator) + r"\r\n", " " * self.is_padded
        starts_cell, padding, quoted = f"(?<![^{ends}])", " *+" * self.is_padded, '"(?:[^"]++|"")*+"'
        # Arrow would let a quote stay open to the end of a block, or close in the middle of a cell.
        tokens = f'[^"{space}]++', f"{starts_cell}{padding}{quoted}(?![^{ends}])", f'(?<=[^{ends}])["{space}]'
        well_quoted = re.compile(f"""(?:{"|".join(tokens)}| ++(?!"))*+""")
        while text := "".join(itertools.islice(lines, size)):
            if '"' in text and (found := well_quoted.match(text)) and found.end() < len(text):
                text += self._rest_of_row(text[found.end() :], lines)
            if self.is_padded:
                text = re.sub(f"{starts_cell}(?: *({quoted})| +)", r"\1", text)
            yield self._parsed(text, usual)

    def _rest_of_row(self, start: str, lines: Iterator[str]) -> str:
        """The further lines of a row that is cut off inside quotes. Quotes out of place raise `csv.Error`."""
        taken = []

        def noted() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line

        next(self.records(itertools.chain([start], noted())))
        return "".join(taken)

    def _parsed(self, text: str, length: int) -> tuple[pa.Table, np.ndarray]:
        ragged: dict[int, dict[int, str]] = defaultdict(dict)

        def put_aside(row: pyarrow.csv.InvalidRow) -> str:
            ragged[row.actual_columns][row.number - 1] = row.text
            return "skip"

        mark = self.separator if self.separator.isascii() else STAND_IN
        data, names = text.replace(self.separator, mark).encode(), [*map(str, range(length))]
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=mark,
                newlines_in_values=True,
                ignore_empty_lines=self.width > 1,
                invalid_row_handler=put_aside,
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())),
        )
        columns = [c if mark == self.separator else pc.replace_substring(c, mark, self.separator) for c in table]
        columns = [*columns, *[pa.repeat(pa.scalar("", pa.large_string()), len(table))] * (self.width - length)]
        table, lengths = pa.table(columns, names=[*map(str, range(len(columns)))]), np.full(len(table), length)
        if not ragged:
            return table, lengths
        # Rows of each other length are parsed together, and then put back in their places.
        others = [self._parsed("\n".join([*rows.values(), ""]), count) for count, rows in ragged.items()]
        tables, all_lengths = zip((table, lengths), *others, strict=True)
        places = [place for rows in ragged.values() for place in rows]
        order = np.append(np.delete(np.arange(len(table) + len(places)), places), places).argsort()
        return pa.concat_tables(tables, promote_options="default").take(order), np.concatenate(all_lengths)[order]
