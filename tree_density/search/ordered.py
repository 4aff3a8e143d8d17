"""Many parents for each node, chosen greedily among those that come earlier in one order."""

import numpy as np
import torch
from torch import Tensor

from ..structure import Structure
from ..tensors import index, per_chunk


def prim_order(gains: Tensor) -> np.ndarray:
    """The order in which Prim's algorithm adds the variables to the heaviest tree, from the best connected."""
    weights = gains.cpu().numpy()
    order, reach = [int(weights.clip(min=0).sum(1).argmax())], np.full(len(weights), -1e30)
    for _ in range(len(weights) - 1):
        reach[order[-1]] = np.nan
        np.maximum(reach, weights[order[-1]], out=reach)
        order.append(int(np.nanargmax(reach)))
    return np.array(order)


def earlier_parents(correlation: Tensor, owners: Tensor, order: np.ndarray, most: int, least: float) -> Structure:
    """Forward selection by partial correlation: a pivoted Cholesky factorisation, batched over the children.

    Args:
        correlation: Among the variables' features, such as the indicators of their levels.
        owners: The variable of each feature.
        most: Parents for a node.
        least: The squared partial correlation that a parent must add.
    """
    size, width, device = len(order), len(owners), correlation.device
    rank = index(order.argsort(), device)[owners]
    strengths = correlation.new_zeros(size, size)
    for children in torch.arange(width, device=device).split(per_chunk(width * most, device, 1 << 22)):
        is_open = rank < rank[children, None]
        overlap, left = correlation[children], correlation.diagonal().repeat(len(children), 1)
        unexplained, factors = left.gather(1, children[:, None]), correlation.new_zeros(len(children), most, width)
        for step in range(most):
            partial = (overlap.square() / (left * unexplained + 1e-5)).where(is_open & (left > 1e-3), 0)
            best, pivot = partial.max(1, keepdim=True)
            if not (is_taken := best > least).any():
                break
            strengths.index_put_((owners[children, None], owners[pivot]), best * is_taken, accumulate=True)
            column = correlation[pivot[:, 0]] - (factors.take_along_dim(pivot[:, None], 2).mT @ factors)[:, 0]
            factors[:, step] = column = column * left.gather(1, pivot).clamp(min=1e-3).rsqrt() * is_taken
            along = column.gather(1, children[:, None])
            overlap, left, unexplained = (
                overlap - along * column,
                left - column.square(),
                (unexplained - along.square()).clamp(min=0),
            )
    strength, parents = strengths.topk(min(most, size), 1)
    return Structure([[node for node in slots if node >= 0] for slots in parents.where(strength > 0, -1).tolist()])
