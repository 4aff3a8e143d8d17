"""Small tensor helpers that every layer shares."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.utils.checkpoint import checkpoint

# glibc hands freed memory back once it exceeds twice the largest block that it has freed, up to 32 MB. Without
# this untouched block, every chunk of a loop would fault its pages in afresh, which can take half its time.
np.empty(30 << 20, np.uint8)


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


def by_chunks(function: Callable[..., Tensor], step: int, rows: Sequence[Tensor], shared: Sequence[Tensor]) -> Tensor:
    """`function(*rows, *shared)`, which gives a number for each row, `step` rows at a time.

    It keeps no work for the backward pass, which does each chunk again. Only its arguments get gradients.
    """
    return _ByChunks.apply(function, step, len(rows), *rows, *shared)


class _ByChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], step: int, count: int, *tensors: Tensor) -> Tensor:
        ctx.job, result = (function, step, count), None
        ctx.save_for_backward(*tensors)
        for span in spans(len(tensors[0]), step):
            values = function(*(tensor[span] for tensor in tensors[:count]), *tensors[count:])
            # A small result kept between large blocks would pin their memory.
            result = values.new_empty(len(tensors[0])) if result is None else result
            result[span] = values
        assert result is not None
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (function, step, count), tensors, goes_higher = ctx.job, ctx.saved_tensors, torch.is_grad_enabled()
        totals = {at: torch.zeros_like(tensors[at]) for at, wanted in enumerate(ctx.needs_input_grad[3:]) if wanted}
        for span in spans(len(gradient), step):
            cuts = [span if at < count else ... for at in range(len(tensors))]
            with torch.enable_grad():
                parts = [tensor[cut] for tensor, cut in zip(tensors, cuts, strict=True)]
                values = function(*parts)
            if values.requires_grad:
                wanted = [parts[at] for at in totals]
                found = torch.autograd.grad(
                    values, wanted, gradient[span], create_graph=goes_higher, materialize_grads=True
                )
                for (at, total), addend in zip(totals.items(), found, strict=True):
                    total[cuts[at]] += addend
        return None, None, None, *map(totals.get, range(len(tensors)))


def is_transformed() -> bool:
    """Whether a trace, a compiler, `torch.func` or forward differentiation is at work. They need plain operations."""
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return torch.jit.is_tracing() or torch.compiler.is_compiling() or is_dual or _are_functorch_transforms_active()


@contextmanager
def own_precision(device: torch.device) -> Iterator[None]:
    """Work in the dtypes that we choose, and with ordinary tensors, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
