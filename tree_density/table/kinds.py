"""Inferring the kind of each column of a table."""

import unicodedata
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..domain import Domain
from ..schema import MAX_LEVELS
from .calendars import are_digit_dates, are_local_days
from .columns import Category, Column, Number, as_floats, is_numeric, precision
from .domains import following, infer_domain, infer_units
from .frames import Frame, distinct, is_text
from .identifiers import MANY_VALUES, is_free_text, is_row_key, names_an_identifier
from .reading import Reading, check_width
from .text import Text
from .units import Units, decimals

FEW_VALUES = 6
"""Numbers that take no more values than this are categories."""
POOL = "(other)"
"""The level that stands for all those seen fewer than `min_count` times."""
_NANOSECONDS = range(10**18, 2 * 10**18)  # since 1970, of times from 2001 to 2033
_SPREAD_BITS = 40  # of a float's 52, which leaves 4,096 steps across the values


@dataclass
class Inference:
    """The columns of `frame` to model, their cells once typed, and what the user should be told."""

    frame: Frame
    reading: Reading
    categorical: Collection[Hashable]
    numeric: Collection[Hashable]
    ignore: Collection[Hashable]
    domains: Domain | Mapping[Hashable, Domain]
    min_count: int = 1
    is_sample: bool = False
    """Whether `frame` holds only some of the rows."""
    columns: list[Column] = field(default_factory=list)
    arrays: list[pa.Array] = field(default_factory=list)
    set_aside: dict[Hashable, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        frame = self.frame
        check_width(len(frame.names) - len(set(self.ignore)), "the table")
        if not isinstance(self.domains, Domain | Mapping):
            raise TypeError(f"domains must be a td.Domain, or map column names to them, not {self.domains!r}")
        self.named = {} if isinstance(self.domains, Domain) else self.domains
        options = {"categorical": self.categorical, "numeric": self.numeric, "ignore": self.ignore}
        for option, names in (options | {"domains": self.named}).items():
            for name in names:
                if name not in frame.names:
                    raise ValueError(f'{option} names "{name}", but the columns are {listed(frame.names)}')
        if both := set(self.categorical) & set(self.numeric):
            raise ValueError(f'column "{both.pop()}" is listed as both categorical and numeric')
        if both := set(self.named) & {*self.categorical, *self.ignore}:
            raise ValueError(f'column "{both.pop()}" has a domain, so it cannot be categorical or ignored')
        self.numeric = {*self.numeric, *self.named}
        if not len(frame):
            raise ValueError("the table has no rows")
        arrays = {name: frame.array(name) for name in frame.names if name not in self.ignore}
        texts = {
            name: Text(name, array, self.reading, frame.is_text)
            for name, array in arrays.items()
            if is_text(array.type)
        }
        marks = {text.decimal for text in texts.values()} - {None}
        self.decimal = self.reading.decimal or (marks.pop() if len(marks) == 1 else None)
        for name, array in arrays.items():
            self._add(name, array, texts.get(name))
        self._give_domains()
        if self.set_aside:
            reasons = "; ".join(f'"{name}" ({reason})' for name, reason in self.set_aside.items())
            self.notes.append(f"set aside: {reasons}. To model one, list it in categorical or numeric")
        if not self.columns:
            raise ValueError("no column is left to model" + "".join(f"; {note}" for note in self.notes))

    def _add(self, name: Hashable, array: pa.Array, text: Text | None) -> None:
        if name not in self.categorical and name not in self.numeric and _is_identifier(name, array, text):
            self.set_aside[name] = "named as an ID or an address"
            return
        dtype, date_format = self.frame.dtype(name), None
        if text is not None:
            array, date_format = self._parsed(text)
            dtype = dtype if is_text(array.type) else None
            if markers := text.odd_markers(array):
                self.notes.append(
                    f'in column "{name}", {listed(markers)} marks a missing cell; set missing to choose otherwise'
                )
        if name in self.numeric and pa.types.is_dictionary(array.type):
            array, dtype = array.dictionary_decode(), None
        if pa.types.is_floating(array.type) and self.frame.backend != "pandas":
            array = pc.if_else(pc.is_nan(array), None, array)
        if array.null_count == len(array):
            raise ValueError(
                f'column "{name}" has only missing cells, so nothing can be learned of it; list it in ignore'
            )
        column: Column | str
        if pa.types.is_nested(array.type):
            column = "nested values"
        elif (is_numeric(array.type) or pa.types.is_temporal(array.type)) and name not in self.categorical:
            column = self._number(name, array, dtype, date_format)
        elif name in self.numeric:
            raise ValueError(f'column "{name}" must hold numbers, but holds {array.type}')
        else:
            coded = text.coded if text is not None and array is text.array else None
            column = self._category(name, array, dtype, coded)
            array = array if coded is None else coded
        if isinstance(column, str):
            self.set_aside[name] = column
        else:
            self.columns.append(column)
            self.arrays.append(array)

    def _parsed(self, text: Text) -> tuple[pa.Array, str | None]:
        name, is_from_file = text.name, self.frame.is_text
        if name in self.categorical:
            is_whole = (
                is_from_file and text.decimal is None and text.looks_numeric() and text.share(text.is_number["."]) == 1
            )
            return text.numbers(".") if is_whole else text.labels(), None
        if text.looks_numeric() and not _are_numerals_and_a_word(text):
            parsed = text.numbers(self.decimal), None
        elif (dates := text.dates()) is not None:
            parsed = dates  # type: ignore[assignment]
        elif name in self.numeric:
            parsed = text.numbers(self.decimal), None
        else:
            booleans = text.booleans() if is_from_file else None
            return text.labels() if booleans is None else booleans, None
        if not is_from_file:
            self.notes.append(f'column "{name}" is text, and was read as {"dates" if parsed[1] else "numbers"}')
        return parsed

    def _number(self, name: Hashable, array: pa.Array, dtype: str | None, date_format: str | None) -> Column | str:
        values, present = as_floats(name, array), len(array) - array.null_count
        if _are_wide_keys(array, values, name in self.numeric):
            return self._category(name, array, dtype)
        if len(np.unique(values[:256])) <= FEW_VALUES + 1:  # which rules out most columns without a full pass
            count = pc.count_distinct(array).as_py()
            if (count == 1 and name not in self.named) or (
                count <= min(FEW_VALUES, present / 3) and name not in self.numeric and is_numeric(array.type)
            ):
                return self._category(name, array, dtype)
        column = Number(name, pa.array([], array.type), dtype, Domain(), Units(), None, self.decimal, date_format)
        if is_numeric(array.type) and name not in self.numeric:
            if are_digit_dates(values):
                column.calendar = "digits"
                self.notes.append(f'column "{name}" was read as dates such as 20240131; if not, list it in numeric')
            elif is_row_key(name, values, present):
                return "IDs"
        elif name not in self.named and are_local_days(array):
            column.calendar = "local"
        values = column.floats(array) if column.calendar else values
        column.units = infer_units(values)
        column.extremes = [float(np.fmin.reduce(values)), float(np.fmax.reduce(values))]
        return column

    def _give_domains(self) -> None:
        pairs = [
            (column, array)
            for column, array in zip(self.columns, self.arrays, strict=True)
            if isinstance(column, Number)
        ]
        numbers = [column.floats(array) for column, array in pairs]
        copies = _copies(self.arrays) if pairs else 1
        for (column, array), values, follows in zip(pairs, numbers, following(numbers) if pairs else (), strict=True):
            if column.name in self.named:
                _declare(column, self.named[column.name])
            elif isinstance(self.domains, Domain) and not column.is_time:
                _declare(column, self.domains)
            else:
                column.domain = infer_domain(values, precision(array.type), not column.is_time, follows, copies)

    def _category(
        self, name: Hashable, array: pa.Array, dtype: str | None, coded: pa.Array | None = None
    ) -> Column | str:
        values, places = distinct(array if coded is None else coded)
        counts = np.bincount(places, minlength=len(values) + 1)[:-1]
        is_pooled = self.min_count > 1 and is_text(values.type)
        is_kept = counts >= (self.min_count if is_pooled else 1)
        has_pool = is_pooled and (self.is_sample or bool(counts[~is_kept].any()))
        size = int(is_kept.sum()) + has_pool
        if name not in self.categorical:
            # Pooling saves a few common levels with a long tail, but not names of which some happen to recur.
            is_saved = is_pooled and size <= MANY_VALUES and 2 * counts[is_kept].sum() > counts.sum()
            if is_free_text(counts, len(array)) and not is_saved:
                return "IDs or free text"
            if not is_kept.any():
                return f"no level is seen {self.min_count} times"
            if size > MAX_LEVELS:
                return f"{size:,} levels, past the limit of {MAX_LEVELS:,}"
        elif size > MAX_LEVELS:
            raise ValueError(f'column "{name}" has {size:,} levels, and the limit is {MAX_LEVELS:,}; merge rare ones')
        if is_pooled:
            if rare := np.count_nonzero(counts[~is_kept]):
                self.notes.append(f'column "{name}" has {rare:,} of its levels pooled as "{POOL}"')
            values = pa.concat_arrays([pc.filter(values, is_kept), pa.array([POOL] * has_pool, values.type)]).unique()
        pool = POOL if has_pool else None
        if is_text(values.type) and (twins := _twins(values.to_pylist())):
            self.notes.append(f'column "{name}" has the levels {listed(twins)}, which are kept apart; is one a slip?')
        if pa.types.is_dictionary(array.type):  # it keeps its order, and its unused levels as part of its type
            used = np.arange(len(values)) if is_pooled else np.flatnonzero(counts)
            if self.frame.backend == "polars" and dtype is None:  # there, other columns may share the dictionary
                values, used = values.take(used), np.arange(len(used))
            codes = pa.array(used, array.type.index_type)
            levels = pa.DictionaryArray.from_arrays(codes, values, ordered=array.type.ordered)
            return Category(name, levels, dtype, pool)
        return Category(name, values.sort(), dtype, pool)


def _is_identifier(name: Hashable, array: pa.Array, text: Text | None) -> bool:
    """Many labels or whole numbers, under the name of an identifier. A stray among them is no error."""
    if not names_an_identifier(name) or pa.types.is_temporal(array.type) or pa.types.is_nested(array.type):
        return False
    if text is not None and text.decimal is not None:
        array = text.numbers(text.decimal)
    if is_numeric(array.type) and (as_floats(name, array) % 1 > 0).any():
        return False
    return len(np.unique(distinct(array.drop_null())[1])) > MANY_VALUES


def _are_wide_keys(array: pa.Array, values: np.ndarray, is_declared: bool) -> bool:
    """Integers past 2^53, which floats round. They are numbers if they keep their spread and were meant as such."""
    if not pa.types.is_integer(array.type) or array.type.bit_width < 64:
        return False
    low, high = (end.as_py() for end in pc.min_max(array).values())
    if (size := max(-low, high)) <= 1 << 53:
        return False
    are_instants = (
        low in _NANOSECONDS and high in _NANOSECONDS and 2 * len(np.unique(values)) > len(array) - array.null_count
    )
    return not (is_declared or are_instants) or high - low < size >> _SPREAD_BITS


def _are_numerals_and_a_word(text: Text) -> bool:
    """Such as 4, 6, 8 and "rotary". The numerals alone would be levels, so the word is one more."""
    is_numeral = text.is_number["."] | text.is_number[","]
    is_word = ~is_numeral & ~text.is_marker
    is_few = is_numeral.sum() <= min(FEW_VALUES, text.counts[is_numeral].sum() / 3)
    return bool(is_few and is_word.any())


def _copies(arrays: list[pa.Array]) -> float:
    """How many times each of the first rows occurs among them, on average."""
    rows = np.stack([distinct(array[:4096])[1] for array in arrays], 1)
    return len(rows) / len(np.unique(rows, axis=0))


def _declare(column: Number, domain: Domain) -> None:
    """A column of integers stays whole, unless the domain has a grid of fractions."""
    if not isinstance(domain, Domain):
        raise TypeError(f'the domain of column "{column.name}" must be a td.Domain, not {domain!r}')
    is_integer = pa.types.is_integer(column.template.type)
    column.domain = replace(domain, step=1, origin=0) if is_integer and domain.step is None else domain
    column.domain.checked(f'"{column.name}"')
    if is_integer and decimals(column.domain) != 0:
        column.template, column.dtype = pa.array([], pa.float64()), None


def _twins(levels: list[str]) -> list[str]:
    """Two levels that differ only in their case, spacing or last full stop, if there are any."""
    seen: dict[str, str] = {}
    for level in filter(None, levels):
        key = " ".join(unicodedata.normalize("NFKC", level).casefold().split()).rstrip(".")
        if len(key) > 2 and seen.setdefault(key, level) != level:
            return [seen[key], level]
    return []


def listed(values: Collection[Any], most: int = 30) -> str:
    shown = ", ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in list(values)[:most])
    return shown + f" and {len(values) - most} more" * (len(values) > most)
