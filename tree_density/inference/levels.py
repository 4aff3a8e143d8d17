"""The one message-passing routine: up a forest and down again, a whole depth at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Levels:
    """A forest's nodes by depth. Each root is its own parent, and tensors have the nodes first."""

    def __init__(self, parent: Tensor, depth: Tensor) -> None:
        self.parent = parent
        self.order = depth.argsort(stable=True)
        self.position = torch.empty_like(self.order).scatter_(0, self.order, torch.arange(len(depth)).to(depth))
        widths = depth.bincount()
        self.sizes: list[int] = widths.tolist()
        place = self.position - (widths.cumsum(0) - widths)[depth]
        self.parents = self.split(place[parent])

    def split(self, tensor: Tensor) -> Sequence[Tensor]:
        # One split has one backward pass; a slice for each level would make deep trees quadratic.
        return tensor.index_select(0, self.order).split(self.sizes)

    def join(self, by_level: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(by_level)).index_select(0, self.position)

    def upward(self, local: Tensor, send: Callable[[int, Tensor], Tensor]) -> list[Tensor]:
        """For each level, `own` plus the children's messages. `send(level, sums)` makes a level's messages."""
        sums = list(self.split(local))
        for level in range(len(sums) - 1, 0, -1):
            sums[level - 1] = sums[level - 1].index_add(0, self.parents[level], send(level, sums[level]))
        return sums

    def downward(self, roots: Tensor, receive: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Every node's value. `receive(level, parents' values)` gives a level's."""
        values = [roots]
        for level in range(1, len(self.sizes)):
            values.append(receive(level, values[-1].index_select(0, self.parents[level])))
        return self.join(values)


def depths_and_roots(parent: Tensor) -> tuple[Tensor, Tensor]:
    """By pointer doubling, for a forest in which each root is its own parent."""
    depth, root = (parent != torch.arange(len(parent), device=parent.device)).long(), parent
    while (further := depth[root]).any():
        depth, root = depth + further, root[root]
    return depth, root
