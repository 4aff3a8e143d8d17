"""How a `TableModel` shows itself: as text, as HTML, and as arrays to draw."""

import html
from collections.abc import Hashable, Sequence

import numpy as np
import pyarrow as pa
from torch import Tensor

from ..models.density import TreeDensity
from .codec import Codec
from .columns import Category, Number
from .rules import Stated

_YEAR = 365.2425 * 86_400


class Summary:
    """A line for each column, and one for each rule."""

    def __init__(
        self,
        codec: Codec,
        density: TreeDensity,
        information: Tensor,
        set_aside: dict[Hashable, str],
        rows: int,
        rules: Sequence[Stated],
    ):
        edges, mixture = len(density.structure.edges), f", {density.components} components" * (density.components > 1)
        self.title = f"TableModel of {rows:,} rows: {len(codec.names)} columns, {edges} edges{mixture}"
        self.lines = [("column", "kind", "parents (nats)", "seen", "domain")]
        for column, parents, weights in zip(codec.columns, density.structure.parents, information, strict=True):
            heaviest = sorted(((float(weights[parent]), parent) for parent in parents), reverse=True)
            shown = [f"{codec.names[parent]} ({weight:.2f})" for weight, parent in heaviest[:3]]
            shown += [f"+{len(parents) - 3}"] * (len(parents) > 3)
            seen = column.seen if isinstance(column, Number) else ""
            self.lines.append((str(column.name), column.kind, ", ".join(shown), seen, column.allowed))
        self.lines += [(str(name), "set aside", "", "", reason) for name, reason in set_aside.items()]
        self.lines += [("", "found rule" if rule.is_found else "rule", "", "", rule.text) for rule in rules]

    def text(self) -> str:
        lines = [[cell if cell.isprintable() else repr(cell) for cell in line] for line in self.lines]
        widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
        return "\n".join([self.title, *("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)])

    def html(self) -> str:
        rows = ""
        for number, line in enumerate(self.lines):
            tag = "td" if number else "th"
            cells = (html.escape(cell).replace("$", "<span>$</span>") for cell in line)  # a notebook reads $ as maths
            rows += "<tr>" + "".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in cells) + "</tr>"
        return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{self.title}</caption>{rows}</table>'


def level_names(codec: Codec) -> dict[int, list[str]]:
    return {
        place: [*map(str, column.levels)] for place, column in enumerate(codec.columns) if isinstance(column, Category)
    }


def plottable(codec: Codec, arrays: list[pa.Array]) -> list[np.ndarray]:
    """Codes for categories, years for dates, and numbers as they are."""
    columns = []
    for column, array in zip(codec.columns, arrays, strict=True):
        assert isinstance(column, Category | Number)
        values = column.encode(array) if isinstance(column, Category) else column.floats(array)
        columns.append(1970 + values / _YEAR if column.kind == "date" else values)
    return columns
