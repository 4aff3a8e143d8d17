"""The maximum branching: the heaviest structure of at most one parent a node, when arrows have directions."""

import numpy as np


def maximum_branching(weights: np.ndarray, alone: np.ndarray) -> list[int]:
    """Each node's parent, or -1, by the algorithm of Chu, Liu and Edmonds in O(d^2).

    Args:
        weights: [child, parent], with -inf for an arrow that is not allowed.
        alone: What each node is worth with no parent.
    """
    size = len(weights)
    # A row describes the arrows into a group of nodes: what each source offers, and which member it enters.
    offers = np.column_stack([weights, alone]).astype(np.float64)
    np.fill_diagonal(offers, -np.inf)
    enters = np.broadcast_to(np.arange(size, dtype=np.int32)[:, None], offers.shape).copy()
    group = np.arange(size + 1)  # the last source is "no parent"
    row = list(range(size + 1))
    merged_into = [-1] * (size + 1)
    arrow: dict[int, tuple[int, int]] = {}
    settled = {size}
    for start in range(size):
        path = [int(group[start])]
        while path[-1] not in settled:
            current = row[path[-1]]
            source = int(offers[current].argmax())
            arrow[path[-1]] = source, int(enters[current, source])
            offers[current] -= offers[current, source]  # from now on, the gain from replacing this arrow
            reached = int(group[source])
            if reached not in path:
                path.append(reached)
                continue
            first = path.index(reached)
            cycle, path[first:] = path[first:], [len(row)]
            rows = np.array([row[member] for member in cycle])
            best = rows[offers[rows].argmax(0)], np.arange(size + 1)
            offers[current], enters[current] = offers[best], enters[best]
            for member in cycle:
                merged_into[member] = len(row)
                group[group == member] = len(row)
            offers[current, group == len(row)] = -np.inf
            row.append(current)
            merged_into.append(-1)
        settled.update(path)

    # An arrow into a cycle displaces the arrow of each nested group that it enters.
    parents, displaced = [-1] * size, set()
    for member in sorted(arrow, reverse=True):
        if member not in displaced:
            source, node = arrow[member]
            parents[node] = -1 if source == size else source
            while node != member:
                displaced.add(node)
                node = merged_into[node]
    return parents
