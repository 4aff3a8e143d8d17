"""Maximum spanning trees, and the choice of their roots."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..structure import Edge, Structure
from ..tensors import as_tensor, index, per_chunk, spans

_SMALL = 512  # variables, whose weights are quicker to move to the host than to search where they are


def chow_liu(weights: Any, *, threshold: float = -math.inf) -> Structure:
    """The maximum spanning tree of a symmetric matrix, rooted at its centre.

    Args:
        weights: A (variables, variables) tensor or array, such as `mutual_information(x)`. Its
            diagonal is ignored, and `-inf` forbids an edge.
        threshold: Edges no heavier than this are left out, so that the result may be a forest.
    """
    matrix = as_tensor(weights, "weights").detach()
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not len(matrix):
        raise ValueError(f"weights must be a square matrix, but has shape {tuple(matrix.shape)}")
    matrix = matrix.to(torch.float32 if matrix.dtype == torch.float32 else torch.float64, copy=True)
    if matrix.fill_diagonal_(0).isnan().any():
        raise ValueError(f"weights holds NaN at {tuple(matrix.isnan().nonzero()[0].tolist())}")
    rounding = 1e-6 * float(matrix.nan_to_num(0, 0, 0).abs_().max())
    unequal = ~torch.isclose(matrix, matrix.T, rtol=1e-4, atol=rounding)
    if unequal.any():
        i, j = unequal.nonzero()[0].tolist()
        raise ValueError(f"weights must be symmetric, but [{i}, {j}] differs from [{j}, {i}]")
    return spanning_forest(matrix, threshold)


def spanning_forest(weights: Tensor, threshold: float) -> Structure:
    """Boruvka's algorithm: in each round every tree but the largest takes its heaviest edge to another.

    There are at most log2(d) rounds, and a large matrix stays on its device.
    """
    size = len(weights)
    weights = weights.cpu() if size <= _SMALL else weights
    leader = list(range(size))
    edges: list[Edge] = []

    def find(node: int) -> int:
        while leader[node] != node:
            leader[node] = node = leader[leader[node]]
        return node

    tree, has_edge = np.arange(size), np.ones(size, dtype=bool)
    while len(nodes := np.flatnonzero(has_edge & (tree != np.bincount(tree).argmax()))):
        best, partners = _heaviest_edges(weights, nodes, tree)
        has_edge[nodes] = best > threshold
        by_weight = np.argsort(-best, kind="stable")[: (best > threshold).sum()]
        chosen = by_weight[np.unique(tree[nodes[by_weight]], return_index=True)[1]]
        for a, b in zip(nodes[chosen].tolist(), partners[chosen].tolist(), strict=True):
            if (root_a := find(a)) != (root_b := find(b)):  # equal weights could close a cycle
                leader[root_a] = root_b
                edges.append((a, b))
        tree = np.array(leader)
        while (tree != tree[tree]).any():
            tree = tree[tree]
    return Structure.from_forest(edges, size)


def _heaviest_edges(weights: Tensor, nodes: np.ndarray, tree: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weight and the far end of each node's heaviest edge out of its own tree."""
    # numpy's comparisons and argmax are several times faster than torch's, and the indexing reads the same.
    is_host = weights.device.type == "cpu"
    matrix: Any = weights.numpy() if is_host else weights
    integers: Any = partial(np.asarray, dtype=np.int32) if is_host else partial(index, device=weights.device)
    rows, labels, counter = map(integers, (nodes, tree, np.arange(len(nodes))))
    best, partners = matrix[0][rows], integers(np.zeros_like(nodes))
    for span in spans(len(nodes), per_chunk(len(tree), weights.device, 1 << 17)):
        block = matrix[rows[span]]
        block[labels[rows[span], None] == labels] = -math.inf
        partners[span] = block.argmax(1)
        best[span] = block[counter[: len(block)], partners[span]]
    return (best, partners) if is_host else (best.cpu().numpy(), partners.cpu().numpy())


def best_roots(forest: Structure, reversal_gains: np.ndarray) -> Structure:
    """Move each root to where it gains most, given the gain from reversing each of `forest.edges`."""
    if not reversal_gains.any():
        return forest
    gain = dict(zip((child for _, child in forest.edges), reversal_gains.tolist(), strict=True))
    score, root = [0.0] * len(forest), list(range(len(forest)))
    best: dict[int, int] = {}
    for node in forest.order:  # shallow nodes first, so that ties keep the tree shallow
        for parent in forest.parents[node]:
            score[node], root[node] = score[parent] + gain[node], root[parent]
        if root[node] not in best or score[node] > score[best[root[node]]]:
            best[root[node]] = node
    parents = list(forest.parents)
    for node in best.values():
        parents[node] = ()
        while forest.parents[node]:
            (parent,) = forest.parents[node]
            parents[parent], node = (node,), parent
    return Structure(parents)
