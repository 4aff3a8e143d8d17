"""Telling the columns whose values would point to a row: identifiers, addresses and free text."""

import re
from collections.abc import Hashable

import numpy as np

MANY_VALUES = 20
"""A column with no more values than this is a grouping, whatever its name."""
_SINGLES_SHARE = 0.3  # of the different values
_PERSON = "user|customer|client|member|patient|employee|student|person|subject"
_RECORD = f"{_PERSON}|account|acct|card|order|invoice|policy|serial|licen[cs]e|security"
_IDENTIFIER = re.compile(
    rf"^id |^name$|\b(id|uuid|guid|identifier|ssn|iban|mrn|passport|({_RECORD})(id| ?(number|num|no))"
    rf"|({_PERSON}|first|last|full|given|family|sur) ?name"
    r"|(e ?mail|ip|street)( ?address)?|(tele|cell)?phone(number)?|address|addr|zip|(zip|post|postal) ?code)"
    r"( (number|num|no|line|\d+))*$"
)
_MEASURE = re.compile(r"\b(at|of|on|per|since)\b")  # as in "years at address"
_KEY = re.compile(
    r"\b(key|index)$|^unnamed \d+$|^row ?(names?|number)$"
)  # these may also be measures, such as a price index


def _words(name: Hashable) -> str:
    """`homeAddress2` and `HOME_ADDRESS_2` are both "home address 2"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\D)(?=\d)", " ", str(name))
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


def names_an_identifier(name: Hashable) -> bool:
    """The last word decides: `work_phone` does, and `phone_calls` does not."""
    return bool(_IDENTIFIER.search(words := _words(name))) and not _MEASURE.search(words)


def is_free_text(counts: np.ndarray, rows: int) -> bool:
    """Whether many of the values, which occur `counts` times in a column of `rows` cells, occur once."""
    singles, filled = (counts == 1).sum(), counts.sum()
    # Fewer are enough where they are most of what the column holds, and fewer still if it is mostly empty.
    least = 10 if 2 * singles <= filled else 5 if 2 * filled >= rows else 3
    return bool(singles >= least and singles > _SINGLES_SHARE * np.count_nonzero(counts))


def is_row_key(name: Hashable, values: np.ndarray, present: int) -> bool:
    """Whole numbers that never repeat, and that either nearly fill their range or are named as keys are."""
    is_dense = present >= 20 and np.fmax.reduce(values) - np.fmin.reduce(values) < 1.5 * present
    if not (is_dense or (present >= 5 and (names_an_identifier(name) or _KEY.search(_words(name))))):
        return False
    return all(
        len(np.unique(observed := sample[~np.isnan(sample)])) >= 0.95 * len(observed) and not (observed % 1).any()
        for sample in (values[:4096], values)
    )
