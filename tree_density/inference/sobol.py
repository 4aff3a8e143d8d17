"""Randomised quasi-Monte Carlo: Sobol' points, each coordinate with a digital shift of its own."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..randomness import generator

_BITS, _DIMENSIONS = 23, 1024


def shifted_points(dimensions: Tensor, count: int, width: int) -> Tensor:
    """(len(dimensions), count) points inside (0, 1). Each is uniform, and the `dimensions` are below `width`.

    If `count` is a power of two, each aligned run of a smaller power is evenly spread as well.
    """
    width, device = min(_DIMENSIONS, 1 << (width - 1).bit_length()), dimensions.device
    digits = _digits(width, count, device) if width * count <= 1 << 20 else _digits.__wrapped__(width, count, device)
    shifts = torch.randint(1 << _BITS, (len(dimensions), 1), device=device, generator=generator(device)).int()
    return (digits[dimensions % width].bitwise_xor_(shifts).float() + 0.5) / (1 << _BITS)


@lru_cache(32)
def _digits(width: int, count: int, device: torch.device) -> Tensor:
    with torch.device("cpu"):
        points = SobolEngine(width).draw(count, dtype=torch.float32)
    return (points.T * (1 << _BITS)).int().contiguous().to(device)
