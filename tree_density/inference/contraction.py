"""Parallel tree contraction: pushing values down a forest in logarithmic depth.

Each node has a map from its parent's value to its own. A round folds the maps at odd depths into
their children's, which halves every depth; the skipped values are filled in on the way back. On a
chain the work is linear, forwards and under autograd.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Maps = tuple[Tensor, ...]
"""Tensors whose first axis runs over the nodes. A root's map must be constant."""


class Plan(NamedTuple):
    order: np.ndarray
    """The nodes, from the roots to those that the first round removes."""
    rounds: list[tuple[np.ndarray, np.ndarray]]
    """The parents of the nodes that stay, among those that leave, and the reverse."""


def plan_contraction(parent: np.ndarray, depth: np.ndarray) -> Plan:
    """The rounds for a forest in which each root is its own parent."""
    lowest_bit = np.where(depth > 0, depth & -depth, 2 * depth.max(initial=0) + 1)
    order = np.argsort(-lowest_bit, kind="stable")
    parent, depth = order.argsort()[parent[order]], depth[order]
    rounds = []
    while depth.any():
        stay = int((depth % 2 == 0).sum())
        rounds.append(((parent[:stay] - stay).clip(min=0), parent[stay:]))
        parent, depth = parent[parent[:stay]], depth[:stay] // 2
    return Plan(order, rounds)


def contract(
    plan: Plan, maps: Maps, compose: Callable[[Maps, Maps], Maps], apply: Callable[[Maps, Tensor | None], Tensor]
) -> Tensor:
    """Every node's value. `compose(outer, inner)` chains maps; `apply(maps, None)` reads constant ones."""
    arrays = [plan.order, plan.order.argsort(), *(array for both in plan.rounds for array in both)]
    indices = torch.from_numpy(np.concatenate(arrays)).to(maps[0].device)
    order, position, *links = indices.split([len(array) for array in arrays])
    maps = tuple(array.index_select(0, order) for array in maps)
    skipped = []
    for upward, downward in zip(links[::2], links[1::2], strict=True):
        staying, leaving = zip(*(array.split([len(upward), len(downward)]) for array in maps), strict=True)
        maps = compose(staying, tuple(array.index_select(0, upward) for array in leaving))
        skipped.append((leaving, downward))
    values = apply(maps, None)
    for leaving, downward in reversed(skipped):
        values = torch.cat([values, apply(leaving, values.index_select(0, downward))])
    return values.index_select(0, position)


def lookup_sweep(plan: Plan, outcomes: Tensor) -> Tensor:
    """Solve x = outcomes[x[parent]] for a (nodes, parent levels, rows) tensor of int64 codes."""

    def apply(maps: Maps, values: Tensor | None) -> Tensor:
        return maps[0][:, 0] if values is None else maps[0].gather(1, values[:, None])[:, 0]

    return contract(plan, (outcomes,), lambda outer, inner: (outer[0].gather(1, inner[0]),), apply)
