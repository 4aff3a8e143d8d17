"""Conditions as the command takes them: `sex=female`, `region=N,S` and `age>=60`."""

import csv
import re
from collections.abc import Iterable
from typing import Any

from .codec import Codec
from .columns import Category, Column, Number
from .conditions import Range

_OPERATOR = r"\s*(>=|<=|==|=|>|<)(.*)"


def parse_conditions(texts: Iterable[str], codec: Codec, with_missing: bool = False) -> dict[Any, Any]:
    """In the form of `given`. A lower and an upper bound on one column make one range."""
    conditions: dict[Any, Any] = {}
    names = sorted(map(str, codec.names), key=len, reverse=True)  # a name may itself hold an operator
    pattern = re.compile(rf"\s*({'|'.join(map(re.escape, names))}|.*?){_OPERATOR}", re.DOTALL)
    for text in texts:
        name, operator, value = match.groups() if (match := pattern.fullmatch(text)) else ("", "", "")
        if not (name and ((value := value.strip()) or (operator == "=" and with_missing))):
            raise ValueError(f'a condition is NAME=VALUE, NAME=A,B or a bound such as NAME>=VALUE, not "{text}"')
        column, earlier = codec.columns[codec.place(name)], conditions.get(name, Range())
        if operator == "==" and isinstance(column, Category) and f"={value}" in column.levels:
            value = f"={value}"
        if operator[0] == "=" and name not in conditions:
            conditions[name] = _values(value, column) if value else None
        elif operator[0] == ">" and isinstance(earlier, Range) and earlier.low is None:
            conditions[name] = earlier._replace(low=value, excludes_low=operator == ">")
        elif operator[0] == "<" and isinstance(earlier, Range) and earlier.high is None:
            conditions[name] = earlier._replace(high=value, excludes_high=operator == "<")
        else:
            raise ValueError(f'the conditions name "{name}" twice; only a lower and an upper bound go together')
    return conditions


def _values(text: str, column: Column) -> str | list[str]:
    """Commas part the members of a set, as in a line of CSV, unless the whole text is one value."""
    if isinstance(column, Category) and text in map(str, column.levels):
        return text
    if isinstance(column, Number):
        if "," in (column.date_format or "") or (column.decimal == "," and not column.is_time and text.count(",") == 1):
            return text
        if re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text):
            raise ValueError(
                f'for column "{column.name}", {text} could be one number or several; '
                "leave the commas out, or put a space after each"
            )
    members = [member.strip() for member in next(csv.reader([text], skipinitialspace=True))]
    return members[0] if len(members) == 1 else members
