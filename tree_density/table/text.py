"""Telling what a column of text holds: numbers, dates, booleans or labels. It never guesses between two readings."""

import re
import threading
import unicodedata
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from .frames import distinct
from .reading import Reading, unescaped

MARKERS = ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "?")
"""In any column of a CSV file. In a data frame these are labels, unless the rest of the column is numbers."""
_MARKERS_AMONG_NUMBERS = {
    *map(str.lower, MARKERS),
    "none",
    "nat",
    "missing",
    "n.a.",
    "-",
    "--",
    "\u2013",
    "\u2014",
    ".",
    r"\n",
}
_SPELLINGS = (
    ("\u2212", "-"),
    (r"^\((.*\d.*)\)$|^(.*\d)-$", r"-\1\2"),  # as accounts write negatives
    (r"^([-+]?)[$€£¥]\s*|\s*[%$€£¥]$", r"\1"),
    *[("(\\d)[ '\u2019](\\d{3})\\b", r"\1\2")] * 3,  # thousands, whose matches overlap
)
_NUMBER = (
    r"^[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?$"
    r"|^[-+]?(?i:inf|infinity)$"
)
_NUMBERS = {".": _NUMBER.format(group=",", point=r"\."), ",": _NUMBER.format(group=r"\.", point=",")}
_PLAIN = r"^-?(?:0|[1-9]\d{0,15})(?:\.\d+)?(?:[eE][-+]?\d+)?$"
_NANOSECONDS = r"^1\d{18}$"
_CODE = r"^[A-Z]{2,5}$"
_OFFSET = r"\d:\d\d.*(?P<offset>Z|[-+]\d\d:?\d\d)\s*$"
_FILTERS_LOCK = threading.Lock()
"""Warning filters belong to the process, so two threads that saved and restored them at once would lose some."""


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def _all_match(texts: pa.Array, pattern: str) -> bool:
    return bool(_matches(texts[:64], pattern).all() and _matches(texts, pattern).all())


def _is_in(texts: pa.Array, options: Iterable[str]) -> np.ndarray:
    return pc.is_in(texts, pa.array(list(options), texts.type)).to_numpy(zero_copy_only=False)


def _mapped(texts: pa.Array, pattern: str, change: Callable[[str], str]) -> pa.Array:
    """With `change` applied to the few texts that match `pattern`."""
    chosen = pc.match_substring_regex(texts, pattern).fill_null(False)
    return pc.replace_with_mask(texts, chosen, pa.array(map(change, texts.filter(chosen).to_pylist()), texts.type))


def without_escapes(texts: pa.Array) -> pa.Array:
    return _mapped(texts, "^'", unescaped)


def has_mixed_offsets(texts: pa.Array) -> bool:
    return pc.count_distinct(pc.struct_field(pc.extract_regex(texts, _OFFSET), "offset")).as_py() > 1


def _date_formats(example: str) -> list[str]:
    """Those in which this date may be written. pandas guesses neither years of two digits nor most 12-hour clocks."""
    day, clock = example, ""
    if found := re.fullmatch(r"(.+?)(,? +)\d\d?:\d\d(:\d\d)?(?:( ?)([AaPp][Mm]))?", example):
        day, gap, seconds, space, half = found.groups("")
        clock = f"{gap}{'%I' if half else '%H'}:%M{seconds and ':%S'}{half and space + '%p'}"
    with _FILTERS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the order of day and month, which the whole column settles
        guesses = [guess_datetime_format(day, dayfirst=order) for order in (False, True)]
    is_year_first = day[:4].isdigit()
    forms = [form for form in guesses[: 1 if is_year_first else 2] if form]
    if not forms and not is_year_first:
        forms = [f"%{a}{mark}%{b}{mark}%y" for mark in "/.-" for a, b in ("dm", "md", "db")] + ["%d%b%Y"]
    forms += [form.replace(*names) for form in forms for names in (("%B", "%b"), ("%b", "%B"))]  # May is both
    return ["ISO8601"] * is_year_first + [form + clock for form in dict.fromkeys(forms)]


@dataclass
class Text:
    """A column of text, examined through its different values."""

    name: Hashable
    array: pa.Array
    reading: Reading
    is_from_file: bool

    def __post_init__(self) -> None:
        self.coded = self.array.dictionary_encode()
        values, self.places = distinct(self.coded)
        self.raw = values.cast(pa.large_string())
        # Most columns of many values are numbers as programs write them, which need no second look.
        self.is_odd = ~_matches(self.raw, _PLAIN)
        odd = pc.filter(self.raw, self.is_odd)
        odd = pc.utf8_trim_whitespace(without_escapes(odd) if self.is_from_file else odd)
        # Arrow's own NFC decomposes, in many of its versions.
        odd = _mapped(odd, "[^[:ascii:]]", lambda text: unicodedata.normalize("NFC", text))
        self.digits = self.values = pc.replace_with_mask(self.raw, self.is_odd, odd)
        self.counts = np.bincount(self.places, minlength=len(values) + 1)[:-1]
        stated = self.reading.missing
        self.is_missing = _is_in(self.values, ["", *stated]) if stated else self._where_odd(_is_in(odd, [""]))
        self.is_marker = self.is_missing | self._where_odd(
            _is_in(pc.utf8_lower(odd), _MARKERS_AMONG_NUMBERS if stated is None else ())
        )
        if _matches(odd, r"\pN").any() and _matches(odd, r"[^\d.,eE+-]|\d-$")[~self.is_marker[self.is_odd]].any():
            odd = pc.utf8_normalize(odd, "NFKC")
            for pattern, plain in _SPELLINGS:
                odd = pc.replace_substring_regex(odd, pattern, plain)
            self.digits = pc.replace_with_mask(self.raw, self.is_odd, odd)
        self.is_number = {
            ".": ~self.is_odd | self._odd_matches(self.digits, _NUMBERS["."]),
            ",": _matches(self.digits, _NUMBERS[","]),
        }

    def _where_odd(self, found: np.ndarray) -> np.ndarray:
        """From a mask of the odd values to one of all the values."""
        mask = self.is_odd.copy()
        mask[self.is_odd] = found
        return mask

    def _odd_matches(self, texts: pa.Array, pattern: str) -> np.ndarray:
        """`_matches`, for a pattern that no plain number fits."""
        return self._where_odd(_matches(pc.filter(texts, self.is_odd), pattern))

    def _spread(self, values: pa.Array, is_missing: np.ndarray) -> pa.Array:
        return values.take(pa.array(self.places, mask=np.append(is_missing, True)[self.places]))

    def _error(self, is_bad: np.ndarray, problem: str) -> ValueError:
        row = int(np.append(is_bad, False)[self.places].argmax())
        value = self.values[self.places[row]].as_py()
        return ValueError(f'column "{self.name}" holds {value!r} in row {row + self.is_from_file}, {problem}')

    def share(self, chosen: np.ndarray) -> float:
        return float(self.counts[chosen].sum() / max(1, self.counts[~self.is_marker].sum()))

    @property
    def decimal(self) -> str | None:
        """The only decimal mark under which this is a column of numbers, if there is just one."""
        fits = [point for point, found in self.is_number.items() if (found | self.is_marker).all()]
        return fits[0] if len(fits) == 1 else None

    def looks_numeric(self) -> bool:
        """Whether it is a column of numbers, perhaps with a few strays. Codes such as 007 are labels."""
        is_number = self.is_number["."] | self.is_number[","]
        is_code = self._odd_matches(self.values, r"^(?:0\d+|\d{17,})$")
        if is_code.any() and not _all_match(pc.filter(self.values, ~self.is_marker), _NANOSECONDS):
            return False
        if self._is_numbering():
            return False
        is_few = is_number.sum() <= 20 and not _matches(self.digits, r"\d[.,]\d")[is_number].any()
        if (is_number | self.is_marker).all():  # in a data frame, a few whole numbers were made text on purpose
            return is_number.any() and (
                self.is_from_file or not is_few or bool((self.is_marker & ~self.is_missing).any())
            )
        strays = self.counts[~is_number & ~self.is_marker]
        return self.share(is_number) >= (0.9 if len(strays) > 3 else 0.5) and (
            not is_few or strays.sum() == 1 < is_number.sum()
        )

    def _is_numbering(self) -> bool:
        """Whether it counts after a point, as versions and sections do: 1.1 and 1.10 both occur, and no 1.05."""
        values = pc.filter(self.values, ~self.is_marker)
        if not _all_match(values, r"^\d+\.(0|[1-9]\d?)$"):
            return False
        tens = pc.filter(values, _matches(values, r"\.\d0$"))
        return bool(_is_in(pc.utf8_slice_codeunits(tens, 0, -1), values.to_pylist()).any()) if len(tens) else False

    def numbers(self, decimal: str | None) -> pa.Array:
        """`decimal` is the mark that the rest of the table uses, if that is known."""
        point = self.reading.decimal or self.decimal or decimal
        if (
            point is None
            and self.is_number["."].all(where=~self.is_marker)
            and (has_comma := self._odd_matches(self.digits, ",")).any()
        ):
            raise self._error(has_comma, 'whose comma may mark decimals or thousands; set decimal to "," or "."')
        point = point or max(self.is_number, key=lambda mark: self.is_number[mark].sum())
        if (is_stray := ~self.is_number[point] & ~self.is_marker).any():
            raise self._error(
                is_stray,
                "among numbers. If that marks a missing cell, list it in missing; if the column is labels, list it in "
                "categorical; if the header lies further down, set skip_rows",
            )
        if (is_infinite := self._odd_matches(self.digits, "[fF]") & ~self.is_marker).any():
            raise self._error(is_infinite, "which is not finite; mend it, or list it in missing")
        values = pc.if_else(pa.array(self.is_marker), "0", self.digits)
        if point == "," or (self.is_odd & ~self.is_marker).any():
            values = pc.replace_substring(values, "," if point == "." else ".", "")
            values = pc.utf8_ltrim(pc.replace_substring(values, ",", "."), "+")
        if _all_match(values, r"^-?\d+$"):
            with suppress(pa.ArrowInvalid):  # past 64 bits
                return self._spread(values.cast(pa.int64()), self.is_marker)
        return self._spread(values.cast(pa.float64()), self.is_marker)

    def booleans(self) -> pa.Array | None:
        lower = pc.utf8_lower(self.values)
        is_true = _is_in(lower, ["true"])
        is_boolean = is_true | _is_in(lower, ["false"])
        return (
            self._spread(pa.array(is_true), ~is_boolean)
            if is_boolean.any() and (is_boolean | self.is_marker).all()
            else None
        )

    def dates(self, known: str | None = None) -> tuple[pa.Array, str] | None:
        """The dates and their format. `known` is one that settles a doubt between two."""
        is_shaped = _matches(
            self.values,
            r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(?:\b|T\d)|"
            r"(?:\b|\d)(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*(?:\b.*|\d\d)?\d\d(?i: ?[ap]m)?$",
        )
        if not self.reading.date_format and self.share(is_shaped) < 0.9:
            return None
        texts = self.values.to_pandas().mask(self.is_marker)
        first = self.values[int(is_shaped.argmax())].as_py()
        forms = [self.reading.date_format, "ISO8601"] if self.reading.date_format else _date_formats(first)
        has_zone = bool(_matches(self.values, _OFFSET).any())
        readings = {form: pd.to_datetime(texts, format=form, errors="coerce", utc=has_zone) for form in forms}
        if not (
            readings := {form: parsed for form, parsed in readings.items() if self.share(parsed.notna().to_numpy()) > 0}
        ):
            return None
        best = max(readings, key=lambda form: (readings[form].notna().sum(), form == known))
        if (is_stray := readings[best].isna().to_numpy() & ~self.is_marker).any():
            if self.share(is_stray) > 0.5:
                return None
            raise self._error(is_stray, f"which is no date of the form {best}; mend it, or list it in missing")
        for other in readings.values():
            differs = (other != readings[best]).to_numpy() & ~self.is_marker
            if best != known and differs.any() and other.notna().sum() == readings[best].notna().sum():
                raise self._error(
                    differs, 'whose day and month could be either way round; set date_format, such as "%d/%m/%Y"'
                )
        return self._spread(pa.array(readings[best]), self.is_marker), best

    def labels(self, known: Collection[Any] = ()) -> pa.Array:
        """A level that is `known` is never taken for a missing cell."""
        if not self.is_from_file:
            return (
                self.array
                if self.reading.missing is None
                else self._spread(self.raw, self.is_missing).cast(self.array.type)
            )
        if self.reading.missing is not None:
            return self._spread(self.values, self.is_missing)
        is_absent = self.is_missing | _is_in(self.values, set(MARKERS).difference(known))
        if (is_doubtful := is_absent & _is_in(self.values, ["NA"])).any():
            others = pa.array([*map(str, known)], pa.string()) if known else pc.filter(self.values, ~is_absent)
            if 3 * _matches(others, _CODE).sum() >= max(1, len(others)):
                raise self._error(
                    is_doubtful,
                    'which among such codes may be one of them; set missing to "NA" if it marks a missing cell, '
                    'or to "" if it is a level',
                )
        return self._spread(self.values, is_absent)

    def odd_markers(self, parsed: pa.Array) -> list[str]:
        """The texts that became missing cells in `parsed`, other than the commonest spellings."""
        if not parsed.null_count:
            return []
        lost = np.unique(self.places[parsed.is_null().to_numpy(zero_copy_only=False)])
        texts = self.values.take(lost[lost < len(self.values)]).to_pylist()
        return sorted(set(texts) - {"", "NA", "NaN", "nan", *(self.reading.missing or ())})
