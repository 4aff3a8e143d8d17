"""The richest candidate: the variables in one order, each a network of all the earlier ones, or of many."""

from dataclasses import replace

import numpy as np
import torch

from ..data.rows import Rows
from ..factors.gaussian import LinearGaussian
from ..factors.layers import WIDE
from ..information.gaussian import gaussian_information
from ..information.ranks import rank
from ..schema import Schema
from ..search.ordered import earlier_parents, prim_order
from ..structure import Structure
from ..tensors import per_chunk
from .em import drawn_rounds
from .search import Search
from .spec import Spec

_NARROW = 48  # variables, up to which each reads all the earlier ones
_MOST_PARENTS = 16  # otherwise
_ROWS_A_VARIABLE = 10
_SAMPLE_ROWS = 16_384


def may_be_autoregressive(spec: Spec, rows: Rows) -> bool:
    """Whether the options leave it open, and the rows can support it. EM on so many parents is too dear."""
    size, is_open = len(rows.schema), spec.max_parents == "auto" and spec.components in (1, "auto")
    is_open &= spec.constraints is None and spec.smoothing is None and spec.discrete_factor in ("auto", "neural")
    if not (is_open and len(rows.schema.continuous) and spec.family is not LinearGaussian):
        return False
    is_possible = size <= _NARROW or not len(rows.schema.discrete)
    return is_possible and size > 2 and rows.count >= _ROWS_A_VARIABLE * size and drawn_rounds(rows) == 1


def autoregressive(spec: Spec, rows: Rows, search: Search | None) -> Spec:
    """The order is Prim's, with the categories first: they often decide which numbers are possible."""
    size = len(rows.schema)
    if size <= _NARROW:
        order = prim_order((search or Search(rows, spec)).problem.gains).tolist()
        order.sort(key=lambda node: not rows.schema.levels[node])
        order = _after_ruling_parents(order, rows.schema)
        structure = Structure([order[: order.index(node)] for node in range(size)])
    else:
        columns = rows.sample(_SAMPLE_ROWS).values.T.to(rows.dtype)
        scores = torch.cat(
            [rank(chunk).scores.float() for chunk in columns.split(per_chunk(_SAMPLE_ROWS, rows.device))]
        )
        correlation = scores.nan_to_num_(0).corrcoef().nan_to_num_(0)
        ranking = prim_order(gaussian_information(correlation).fill_diagonal_(0))
        if rows.schema.arrows:
            ranking = np.array(_after_ruling_parents(ranking.tolist(), rows.schema))
        owners, least = torch.arange(size, device=rows.device), (2 + np.log(size)) / scores.shape[1]
        structure = earlier_parents(correlation, owners, ranking, _MOST_PARENTS, least)
    if rows.schema.rules:
        edges = (edge for edge in structure.edges if edge[1] not in rows.schema.determined)
        structure = Structure.from_edges([*edges, *rows.schema.arrows], size)
    width = WIDE if size <= _NARROW else spec.width
    return replace(
        spec,
        structure=structure,
        max_parents=structure.max_parents,
        components=1,
        discrete_factor="neural",
        width=width,
    )


def _after_ruling_parents(order: list[int], schema: Schema) -> list[int]:
    """`order`, with each node put off until the parents that its rules need have come."""
    ruled, place = Structure.from_edges(schema.arrows, len(schema)), np.argsort(order).tolist()
    for node in ruled.order:
        place[node] = max(place[each] for each in (node, *ruled.parents[node]))
    return sorted(order, key=lambda node: (place[node], ruled.depths[node]))
