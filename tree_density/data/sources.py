"""Rows that are read a batch at a time: mapped files, sparse matrices, host memory, and sources of batches."""

import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..tensors import as_tensor, spans

BATCH_CELLS = 1 << 22

RawBatch = tuple[Any, Any, Any]
"""Some rows, with their weights and their context, either of which may be None."""


def is_sparse(x: Any) -> bool:
    return scipy.sparse.issparse(x) or (isinstance(x, Tensor) and x.layout != torch.strided)


def gives_batches(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return bool(x) and (isinstance(x[0], Mapping) or getattr(x[0], "ndim", 0) == 2)
    return isinstance(x, Iterable) and not hasattr(x, "shape") and not isinstance(x, str | bytes | Mapping | range)


def dense_parts(x: Any) -> Iterator[Tensor]:
    """A matrix of any kind, as dense tensors of a bounded size."""
    if isinstance(x, Tensor) and is_sparse(x) and x.ndim == 2:
        x = x.detach().cpu().to_sparse_coo().coalesce()
        x = scipy.sparse.coo_array((x.values().numpy(), tuple(x.indices().numpy())), shape=x.shape)
    if len(x.shape) != 2:
        raise ValueError(f"x must be 2-d, (rows, columns), but has shape {tuple(x.shape)}")
    x = x.tocsr() if scipy.sparse.issparse(x) else x
    for span in spans(x.shape[0], max(256, BATCH_CELLS // max(1, x.shape[1]))):
        yield as_tensor(x[span].toarray() if scipy.sparse.issparse(x) else x[span], "x")
        _release(x)


def _release(x: Any) -> None:
    """Hand back the pages of a mapped file, which would otherwise stay counted against the process."""
    if isinstance(x, np.memmap) and x.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        while isinstance(x, np.ndarray):
            x = x.base
        if isinstance(x, mmap.mmap):
            x.madvise(mmap.MADV_DONTNEED)


def source_of(x: Any, weights: Any, context: Any) -> Callable[[], Iterator[RawBatch]]:
    """A function that starts a pass over the rows."""
    if not gives_batches(x):
        x = x if hasattr(x, "shape") else as_tensor(x, "x")
        return lambda: _sliced(x, weights, context)
    if isinstance(x, Iterator):
        raise TypeError(
            "x is an iterator, which can be read only once; pass something re-iterable, such as a DataLoader"
        )
    if weights is not None or context is not None:
        raise TypeError('with a source of batches, give each batch as {"x": ..., "weights": ..., "context": ...}')
    return lambda: (piece for batch in x for piece in _sliced(*_unpacked(batch)))


def _unpacked(batch: Any) -> RawBatch:
    if isinstance(batch, Mapping) and "x" in batch and set(batch) <= {"x", "weights", "context"}:
        return batch["x"], batch.get("weights"), batch.get("context")
    if isinstance(batch, list | tuple) and len(batch) == 1:  # as a TensorDataset gives
        (batch,) = batch
    if not hasattr(batch, "shape") or hasattr(batch, "columns"):
        kind = type(batch).__name__
        raise TypeError(f'a batch must be one matrix, or a mapping of "x", "weights" and "context", not a {kind}')
    return batch, None, None


def _sliced(x: Any, weights: Any, context: Any) -> Iterator[RawBatch]:
    for name, given in ("weights", weights), ("context", context):
        if given is not None and len(given) != x.shape[0]:
            raise ValueError(f"{name} has {len(given)} rows, but the data has {x.shape[0]}")
    start = 0
    for values in dense_parts(x):
        span = slice(start, start := start + len(values))
        yield values, None if weights is None else weights[span], None if context is None else context[span]
