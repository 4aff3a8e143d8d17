"""A structure in Graphviz's DOT language."""

from collections.abc import Sequence
from typing import Any

from .structure import Structure

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "", "&": "&amp;"})


def to_dot(structure: Structure, weights: Any = None, names: Sequence[Any] | None = None) -> str:
    """`weights` is a (variables, variables) matrix, such as the mutual information, to label the edges with."""
    labels = names or structure.names or range(len(structure))
    lines = [f'  n{node} [label="{str(label).translate(_ESCAPES)}"];' for node, label in enumerate(labels)]
    own = [None if weights is None else float(weights[edge]) for edge in structure.edges]
    heaviest = max([1e-9, *filter(None, own)])
    for (parent, child), weight in zip(structure.edges, own, strict=True):
        style = "" if weight is None else f' [label="{weight:.2f}", penwidth={0.5 + 3 * weight / heaviest:.2f}]'
        lines.append(f"  n{parent} -> n{child}{style};")
    return "\n".join(["digraph {", "  rankdir=LR;", "  node [shape=box, style=rounded];", *lines, "}", ""])
