"""What an accelerator changes: products that round, and memory that runs out."""

import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor


def product_dtype(dtype: torch.dtype) -> torch.dtype:
    """One in which products keep the digits of `dtype`. Under TF32, float32 products keep only three."""
    try:
        is_lowered = not torch.compiler.is_compiling() and torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # it was set for one backend
        is_lowered = True
    return torch.float64 if is_lowered and dtype == torch.float32 else dtype


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for answers that are called exact."""
    dtype = product_dtype(left.dtype)
    return left @ right if dtype == left.dtype else (left.to(dtype) @ right.to(dtype)).to(left.dtype)


def on_host() -> AbstractContextManager[Any]:
    """Make new tensors on the CPU. Setting a default device slows every call of torch, so do it only if need be."""
    return nullcontext() if torch.empty(0).device.type == "cpu" else torch.device("cpu")


@contextmanager
def when_out_of_memory(advice: str) -> Iterator[None]:
    """Add `advice` to the device's error, and free the failed work, which a notebook's traceback would hold."""
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)
        raise torch.cuda.OutOfMemoryError(f"the device ran out of memory; {advice}") from error
