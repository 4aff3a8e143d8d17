"""Structures that state the same independences, and so describe the same family of densities."""

import heapq
from collections.abc import Callable

import numpy as np

from ..structure import Structure


def compelled_parents(structure: Structure) -> list[set[int]]:
    """For each node, the parents that it has in every equivalent structure (Chickering, 1995)."""
    compelled: list[set[int]] = [set() for _ in structure.parents]
    for child in structure.order:
        if parents := set(structure.parents[child]):
            last = max(parents, key=structure.depths.__getitem__)
            is_free = compelled[last] <= parents <= {last, *structure.parents[last]}
            compelled[child] = compelled[last] if is_free else parents
    return compelled


def random_equivalent(
    structure: Structure, random: np.random.Generator, may_reverse: Callable[[int, int], bool]
) -> Structure:
    """Point the other arrows afresh, along a maximum cardinality search, which makes no new collider."""
    compelled = compelled_parents(structure)
    neighbours: list[list[int]] = [[] for _ in compelled]
    for parent, child in structure.edges:
        if parent not in compelled[child]:
            neighbours[parent].append(child)
            neighbours[child].append(parent)
    parents, priority = list(structure.parents), random.random(len(structure)).tolist()
    seen: set[int] = set()
    for start in sorted(range(len(structure)), key=priority.__getitem__):
        earlier: dict[int, list[int]] = {start: []}
        queue = [(0, 0.0, start)] if neighbours[start] and start not in seen else []
        is_allowed = bool(queue)
        while queue:
            if (node := heapq.heappop(queue)[2]) in seen:
                continue
            seen.add(node)
            for other in neighbours[node]:
                if other not in seen:
                    earlier.setdefault(other, []).append(node)
                    heapq.heappush(queue, (-len(earlier[other]), priority[other], other))
                    is_allowed &= node in structure.parents[other] or may_reverse(other, node)
        if is_allowed:
            for node, undirected in earlier.items():
                parents[node] = (*compelled[node], *undirected)
    return Structure(parents)
