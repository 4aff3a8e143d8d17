"""Small tensor helpers that every layer shares."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def as_tensor(data: Any, name: str) -> Tensor:
    """View a tensor, an array or nested lists of real numbers as a tensor, without a copy if possible."""
    if not isinstance(data, Tensor):
        array = np.asarray(data)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, not {array.dtype}; code categories as 0..K-1")
        if not array.dtype.isnative or min(array.strides, default=0) < 0:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        if not array.flags.writeable:  # we only read it, and a filter on torch's warning would reach every thread
            interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
            array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
        data = torch.from_numpy(array)
    if data.is_complex() or data.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor of real numbers, not {data.layout} of {data.dtype}")
    if data.dtype == torch.bool:
        return data.view(torch.uint8)
    if data.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch has few kernels for these
        return data.long()
    return data


def whole_number(value: Any, name: str, least: int = 0) -> int:
    """Return `value` as an int, or raise an error that names it."""
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if operator.index(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def index(array: Any, device: torch.device) -> Tensor:
    """Host integers as an int64 tensor on `device`."""
    return torch.tensor(np.asarray(array, dtype=np.int64), device=device)


def scratch(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty` for large work space. numpy asks for huge pages, which are much faster to touch first."""
    if device.type != "cpu" or 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def per_chunk(cost: int, device: torch.device, cells: int = 1 << 19, least: int = 1) -> int:
    """How many items of `cost` cells make a chunk: about a CPU cache, or enough to fill a GPU."""
    return max(least, (cells if device.type == "cpu" else cells << 7) // max(cost, 1))


def spans(length: int, step: int) -> list[slice]:
    """Consecutive slices of at most `step` that cover `range(length)`."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def recomputed(function: Callable[..., Any], *arguments: Any, if_: bool = True) -> Any:
    """Call `function`, and have the backward pass call it again instead of keeping its work.

    A function that draws random numbers must be `replayable`.
    """
    if if_ and torch.is_grad_enabled():
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
    return function(*arguments)


@contextmanager
def own_precision(device: torch.device) -> Iterator[None]:
    """Work in the dtypes that we choose, and with ordinary tensors, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
