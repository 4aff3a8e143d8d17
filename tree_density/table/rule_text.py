"""Rules as people write them. The text is parsed to a linear form, and never evaluated."""

import ast
import itertools
import keyword
import math
import re
from collections.abc import Hashable
from typing import NamedTuple

_LONGEST = 20_000
_SIGNS = {ast.Lt: 1, ast.LtE: 1, ast.Eq: -1, ast.Gt: -1, ast.GtE: -1}

Form = dict[str | None, float]
"""The coefficient of each column, and under None a constant."""


class Comparison(NamedTuple):
    """`form` is at least 0, above it, or equal to it. Its last column is the one that the text starts with."""

    form: Form
    is_identity: bool
    is_strict: bool


def written(name: Hashable) -> str:
    """As a rule names this column."""
    text = str(name)
    return text if text.isidentifier() and not keyword.iskeyword(text) else f"`{text.replace('`', '``')}`"


def parse(text: str) -> list[Comparison]:
    """One comparison for each link of a chain such as `a <= b <= c`."""
    if len(text) > _LONGEST:
        raise ValueError(f"a rule has {len(text):,} characters, and the limit is {_LONGEST:,}")
    names: list[str] = []

    def numbered(match: re.Match[str]) -> str:
        names.append(match[2] or match[1].replace("``", "`"))
        return f" _{len(names) - 1} "

    try:
        source = re.sub(r"`((?:[^`]|``)*)`|(?<![\w.])([^\W\d]\w*)", numbered, text)
        tree = ast.parse(" ".join(source.split()).replace("#", "?"), mode="eval").body
        if not isinstance(tree, ast.Compare) or any(type(op) not in _SIGNS for op in tree.ops):
            raise SyntaxError
        sides = [_form(side, names) for side in (tree.left, *tree.comparators)]
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
        raise ValueError(
            f'the rule "{text}" cannot be read. A rule compares sums of columns and numbers by <=, <, ==, > or >=, as '
            'in "end == start + 2 * length". It cannot multiply two columns, and a name with spaces needs `backticks`'
        ) from None
    comparisons = []
    for op, (left, right) in zip(tree.ops, itertools.pairwise(sides), strict=True):
        form = _scaled(_sum(_scaled(left, -1), right), _SIGNS[type(op)])
        form = {name: weight for name, weight in reversed(form.items()) if weight}
        if not form.keys() - {None}:
            raise ValueError(f'the rule "{text}" names no column')
        comparisons.append(Comparison(form, isinstance(op, ast.Eq), isinstance(op, ast.Lt | ast.Gt)))
    return comparisons


def _form(node: ast.expr, names: list[str]) -> Form:
    match node:
        case ast.Name(id=number):
            return {names[int(number[1:])]: 1.0}
        case ast.Constant(value=int() | float() as value):
            return _scaled({None: 1.0}, value)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as op, operand=operand):
            return _scaled(_form(operand, names), -1 if isinstance(op, ast.USub) else 1)
        case ast.BinOp(left=first, op=op, right=second):
            left, right = _form(first, names), _form(second, names)
            if isinstance(op, ast.Add | ast.Sub):
                return _sum(left, _scaled(right, -1 if isinstance(op, ast.Sub) else 1))
            if isinstance(op, ast.Mult | ast.Div) and right.keys() == {None}:
                return _scaled(left, right[None] if isinstance(op, ast.Mult) else 1 / right[None])
            if isinstance(op, ast.Mult) and left.keys() == {None}:
                return _scaled(right, left[None])
    raise SyntaxError


def _sum(first: Form, second: Form) -> Form:
    return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}


def _scaled(form: Form, times: float) -> Form:
    form = {name: weight * times for name, weight in form.items()}
    if not all(map(math.isfinite, form.values())):
        raise OverflowError
    return form
