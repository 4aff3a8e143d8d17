"""Broadcasting rows against their context."""

import math

import torch
from torch import Tensor


def batch_shape(x: Tensor, context: Tensor | None) -> torch.Size:
    """Of rows broadcast against their context."""
    try:
        return x.shape[:-1] if context is None else torch.broadcast_shapes(x.shape[:-1], context.shape[:-1])
    except RuntimeError:
        shapes = tuple(x.shape), () if context is None else tuple(context.shape)
        raise ValueError("rows of shape {} do not match a context of shape {}".format(*shapes)) from None


def flatten(x: Tensor, context: Tensor | None) -> tuple[torch.Size, Tensor, Tensor | None]:
    """The batch shape, and the rows and their context as matrices."""
    shape = batch_shape(x, context)
    if context is not None:
        context = context.expand(*shape, -1).reshape(-1, context.shape[-1])
    return shape, x.expand(*shape, -1).reshape(math.prod(shape), x.shape[-1]), context
