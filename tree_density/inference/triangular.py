"""Solving x = B x + offset, where the sparse matrix B holds a slope for each arrow of an acyclic graph."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import pad

from ..tensors import index
from .affine import AffineSweep, Solve


class Arrows:
    """The plan for a graph. A forest takes logarithmic depth, and any other graph one step for each level.

    Slopes are (arrows,) or (arrows, rows) tensors in the order of `children` and `parents`. Values are (size, rows).
    """

    def __init__(self, size: int, children: np.ndarray, parents: np.ndarray, device: torch.device) -> None:
        self.size, self.children, self.parents = size, index(children, device), index(parents, device)
        self.max_parents = int(np.bincount(children, minlength=1).max())
        self.count, self.sweep, self.steps = len(children), None, []
        if self.max_parents == 1:
            parent, arrow = np.arange(size), np.full(size, len(children))
            parent[children], arrow[children] = parents, np.arange(len(children))
            self.depths = _forest_depths(parent)
            self.sweep = AffineSweep(parent, self.depths)
            self.order, self.places = index(self.sweep.order, device), index(self.sweep.order.argsort(), device)
            self.by_level = index(arrow[self.sweep.order], device)
            return
        self.depths = _depths(size, children, parents)
        levels = self.depths[children]
        self.by_level = index(levels.argsort(kind="stable"), device)
        self.sizes = np.bincount(levels)[1:].tolist()
        ends = (end[self.by_level].split(self.sizes) for end in (self.children, self.parents))
        self.steps = list(zip(*ends, strict=True)) if len(children) else []

    def __len__(self) -> int:
        return self.count  # a trace would record the length of a tensor

    def apply(self, slopes: Tensor, values: Tensor, transposed: bool = False) -> Tensor:
        """B @ values."""
        targets, sources = (self.parents, self.children) if transposed else (self.children, self.parents)
        return torch.zeros_like(values).index_add(0, targets, slopes[:, None] * values.index_select(0, sources))

    def solve(self, slopes: Tensor, offset: Tensor, transposed: bool = False) -> Tensor:
        """(I - B)^-1 @ offset, with derivatives of every order."""
        return Solve.apply(slopes, offset, self, transposed) if len(self) else offset

    def products(self, at_children: Tensor, at_parents: Tensor) -> Tensor:
        """(arrows, rows): for each arrow, the product of the values at its two ends."""
        return _take(at_children, self.children) * _take(at_parents, self.parents)

    def substitute(self, slopes: Tensor, offset: Tensor, transposed: bool) -> Tensor:
        """`solve`, without gradients."""
        if self.sweep is not None:
            slopes = _take(pad(slopes.reshape(len(self), -1), (0, 0, 0, 1)), self.by_level)
            return _take(self.sweep.substitute(slopes, _take(offset, self.order), transposed), self.places)
        result = offset.detach().clone(memory_format=torch.contiguous_format)
        x = result[:, 0] if result.shape[1] == 1 else result
        slopes = _take(slopes.detach().reshape(len(self), -1), self.by_level)
        weights = (slopes[:, 0] if x.dim() == 1 else slopes).split(self.sizes)
        for (targets, sources), weight in list(zip(self.steps, weights, strict=True))[:: -1 if transposed else 1]:
            if transposed:
                targets, sources = sources, targets
            x.index_add_(0, targets, x.index_select(0, sources).mul_(weight))
        return result


def _take(values: Tensor, rows: Tensor) -> Tensor:
    """torch gathers from a vector several times as fast as from a matrix of one column."""
    return values.flatten().index_select(0, rows)[:, None] if values.shape[1] == 1 else values.index_select(0, rows)


def _forest_depths(parent: np.ndarray) -> np.ndarray:
    """By pointer doubling. A root is its own parent."""
    depths = (parent != np.arange(len(parent))).astype(np.int64)
    for _ in range(len(parent).bit_length()):
        depths, parent = depths + depths[parent], parent[parent]
    return depths


def _depths(size: int, children: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """The longest path to each node, by Kahn's algorithm, a level at a time."""
    below = csr_array((np.ones(len(children), bool), (parents, children)), shape=(size, size))
    waiting, depths = np.bincount(children, minlength=size), np.zeros(size, np.int64)
    level, depth = np.flatnonzero(waiting == 0), 0
    while len(level):
        depths[level], depth = depth, depth + 1
        reached, counts = np.unique(below[level].indices, return_counts=True)
        waiting[reached] -= counts
        level = reached[waiting[reached] == 0]
    return depths
