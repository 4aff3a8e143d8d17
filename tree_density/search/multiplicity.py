r"""Which edges of a forest are more than the luckiest of many pairs.

An edge's *evidence* is its gain times its rows: about its log Bayes factor. It is expected to gain on new rows if
that outweighs the prior odds against a link, :math:`\log(m / k)` where k of m pairs are linked. We estimate k from the
pairs themselves (empirical Bayes), by the step-up rule of Benjamini and Hochberg. So where many pairs are weakly
linked, weak edges stay, and where none are, the bar is Bonferroni's.
"""

import math

import numpy as np
from torch import Tensor

from ..structure import Edge, Structure
from ..tensors import index, per_chunk, spans

# Under independence, a pair passes log(m / k) with a chance of about k / 10m: a false discovery rate of a tenth.
# But an edge breaks even when it is as likely false as true. So where all columns have links, the odds are this
# much shorter.
_LENIENCE = 4


def credible_edges(
    forest: Structure, gains: Tensor, support: Tensor | float, compared: np.ndarray | None = None
) -> list[Edge]:
    """The edges of `forest` that pass, given every pair's gain and the number of rows behind it.

    Args:
        compared: A symmetric mask of the pairs that could have been edges, if not all.
    """
    size, edges = len(forest), forest.edges
    parents, children = np.array(edges, dtype=np.int64).reshape(-1, 2).T
    ends = index(parents, gains.device), index(children, gains.device)
    evidence = (gains[ends] * (support[ends] if isinstance(support, Tensor) else support)).cpu().numpy()
    is_sure = evidence > math.log(max(size * (size - 1) if compared is None else compared.sum(), 2) / 2)
    if is_sure.all():
        return list(edges)
    # Pairs that sure edges already connect are no candidates, and say nothing of the odds among those that are.
    tree = np.arange(size)
    tree[children[is_sure]] = parents[is_sure]
    while (tree != tree[tree]).any():
        tree = tree[tree]
    nodes = np.union1d(parents, children)
    others = np.setdiff1d(np.arange(size), nodes)
    first, last = (gains[index(others, gains.device), node] for node in nodes[[0, -1]].tolist())
    nodes = np.union1d(nodes, others[(first != last).cpu().numpy()])  # a constant column was never in the running
    pairs, ordered = _candidates(gains, support, compared, nodes, tree, 0.99 * float(evidence.min()))
    bars = np.log(pairs / np.arange(1, len(ordered) + 1))

    def passes(bars: np.ndarray) -> np.ndarray:
        return is_sure | (evidence > bars[ordered > bars].min(initial=math.inf))

    linked = passes(bars).sum() / (len(nodes) - 1)
    is_kept = passes(bars - math.log1p((_LENIENCE - 1) * linked))
    return [edge for edge, kept in zip(edges, is_kept.tolist(), strict=True) if kept]


def _candidates(
    gains: Tensor,
    support: Tensor | float,
    compared: np.ndarray | None,
    nodes: np.ndarray,
    tree: np.ndarray,
    least: float,
) -> tuple[int, np.ndarray]:
    """How many pairs of `nodes` lie in different trees, and in falling order their evidence that exceeds `least`."""
    sizes = np.bincount(tree[nodes])
    if compared is None:
        pairs = (len(nodes) ** 2 - int((sizes**2).sum())) // 2
    else:
        pairs = int((compared[np.ix_(nodes, nodes)] & (tree[nodes, None] != tree[nodes])).sum()) // 2
    # Every such pair has an end outside the largest tree, and counts from its end in the lower-numbered tree.
    tree = np.where(tree == sizes.argmax(), len(tree), tree)
    outside, found = nodes[tree[nodes] < len(tree)], []
    for span in spans(len(outside), per_chunk(len(tree), gains.device, 1 << 17)):
        chosen = index(outside[span], gains.device)
        block = gains.index_select(0, chosen).mul_(support[chosen] if isinstance(support, Tensor) else support)
        evidence = block.cpu().numpy().ravel()
        cells = np.flatnonzero(evidence > least)
        rows, columns = outside[span][cells // len(tree)], cells % len(tree)
        is_candidate = (tree[rows] < tree[columns]) & (compared is None or compared[rows, columns])
        found.append(evidence[cells[is_candidate]])
    return pairs, np.sort(np.concatenate(found))[::-1]
