"""Checking the arguments of a public function, and making `Rows` of them."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..randomness import foreign_draws, seeded
from ..schema import Discrete, DomainsArgument, Schema, Summary, infer_schema
from ..tensors import as_tensor
from .processes import ProcessGroup
from .rows import Rows, joined
from .sources import BATCH_CELLS, RawBatch, gives_batches, is_sparse, source_of
from .stream import RESIDENT_BYTES, Stream

MAX_VARIABLES = 40_000
_EXACT_IN_FLOAT32 = 1 << 24
_FEWEST_STEPS, _AMPLE_STEPS = 64, 4096  # between neighbouring floats, across the range of a column
Device = torch.device | str | None


def read_rows(
    x: Any,
    discrete: Discrete = None,
    weights: Any = None,
    context: Any = None,
    validation: Any = None,
    device: Device = None,
    processes: ProcessGroup = ProcessGroup(),  # noqa: B008 (it is frozen)
    domains: DomainsArgument = None,
) -> tuple[Rows, Rows | None]:
    """The training and validation rows."""
    if hasattr(x, "columns") or isinstance(x, str | os.PathLike):
        raise TypeError(f"x must be a tensor or an array, not a {type(x).__name__}; for a table, use td.fit_table")
    is_far = device is not None and torch.device(device).type != "cpu" and not getattr(x, "is_cuda", False)
    if (
        processes.size > 1
        or is_sparse(x)
        or isinstance(x, np.memmap)
        or gives_batches(x)
        or (is_far and getattr(x, "nbytes", 0) > 8 * RESIDENT_BYTES)
    ):
        rows = _streamed(x, weights, context, device, processes)
    else:
        rows = _batch(x, weights, context, device)
        if rows.weights is not None:
            rows = replace(rows, weights=rows.weights * _weight_scale([rows.weights], ProcessGroup())[0])
            if not rows.row_weights.all():
                Schema((0,) * rows.values.shape[1]).check(
                    rows.values, allow_missing=True
                )  # with the caller's row numbers
                rows = rows[rows.row_weights > 0]
    if rows.dtype != torch.float64 and _needs_float64(rows):
        rows = replace(rows, dtype=torch.float64).standing_for(rows.whole)
    splits = {"x": rows}
    if rows.has_missing and (is_empty := rows.summary.has_missing & (rows.summary.low > rows.summary.high)).any():
        column = is_empty.argmax()
        raise ValueError(f"column {column} of x is all missing (NaN), so nothing can be learned of it; drop it")
    if (
        held_out := processes.together(lambda: None if validation is None else _validation(validation, rows))
    ) is not None:
        splits["validation"] = (
            joined([shard.to(rows.device) for shard in processes.gather(held_out.to("cpu"))])
            if processes.size > 1
            else held_out
        )
    schema = infer_schema([split.summary for split in splits.values()], discrete, rows.count, domains)
    _check_resolution(rows)
    for name, split in splits.items():
        if split.whole is None:
            schema.check(split.values, name, split.summary, allow_missing=True)
        else:
            split.whole.check(schema)
        if len(schema.recorded):
            processes.together(partial(_check_domains, split, schema, name))
        object.__setattr__(split, "schema", schema)  # in place, to keep the cached summary
    return rows, splits.get("validation")


def _check_domains(rows: Rows, schema: Schema, name: str) -> None:
    first_row = 0
    for chunk in rows.chunks(1 << 16):
        schema.check_domains(chunk.values, name, first_row)
        first_row += len(chunk)


def _needs_float64(rows: Rows) -> bool:
    """Whether float32 would round the rows' integers, or blur the spread of them or of their context."""
    wide = torch.int32, torch.int64, torch.float64
    summaries = [rows.summary] if rows.values.dtype in wide else []
    if rows.context is not None and rows.context.dtype in wide:
        summaries.append(Summary(rows.context))
    for summary in summaries:
        size, span = np.maximum(-summary.low, summary.high), summary.high - summary.low
        is_rounded = (size > _EXACT_IN_FLOAT32) & (not summary.x.is_floating_point())
        if (is_rounded | (span > 0) & (span < _AMPLE_STEPS * size / _EXACT_IN_FLOAT32)).any():
            return True
    return False


def _check_resolution(rows: Rows) -> None:
    """Refuse a column of integers so large, and so close together, that even float64 loses their spread."""
    if rows.values.dtype == torch.int64:
        low, high = rows.summary.low, rows.summary.high
        step = np.spacing(np.maximum(-low, high))
        for column in np.flatnonzero((step > 1) & (high - low < _FEWEST_STEPS * step)):
            if (cells := rows.values[:, column]).min() < cells.max():
                raise ValueError(
                    f"column {column} of x varies too little about {int(cells[0]):,} for float64; subtract an offset"
                )


def _batch(x: Any, weights: Any, context: Any, device: Device) -> Rows:
    values = _matrix(x, "x", device)
    if values.shape[1] > MAX_VARIABLES:
        raise ValueError(
            f"x has {values.shape[1]:,} columns, and the limit is {MAX_VARIABLES:,}; "
            "check that it is (rows, variables), or select fewer columns"
        )
    dtype = torch.promote_types(
        values.dtype if values.is_floating_point() else torch.get_default_dtype(), torch.float32
    )
    return Rows(values, Schema(()), dtype, _weights(weights, values), _context(context, values, "context"))


def _checked_batches(source: Callable[[], Iterator[RawBatch]], is_borrowed: bool) -> Iterator[Rows]:
    """Without rows of no weight, and joined where the source's are small. A borrowed batch may be overwritten."""
    with seeded(0), foreign_draws():  # a DataLoader draws from the global stream when it starts
        raw_batches = source()
        first = list(itertools.islice(raw_batches, 1))
    waiting, layout, cells = [], None, 0
    for raw in itertools.chain(first, raw_batches):
        batch = _batch(*raw, None)
        found = batch.values.shape[1], batch.weights is None, None if batch.context is None else batch.context.shape[1]
        if found != (layout := layout or found):
            raise ValueError(
                f"the batches differ in their weights, context or columns ({layout[0]}, and then {found[0]})"
            )
        waiting.append(batch[batch.row_weights > 0] if is_borrowed or batch.weights is not None else batch)
        if (cells := cells + waiting[-1].values.numel()) > BATCH_CELLS // 2:
            yield joined(waiting)
            waiting, cells = [], 0
    if cells:
        yield joined(waiting)


def _streamed(x: Any, weights: Any, context: Any, device: Device, processes: ProcessGroup) -> Rows:
    source = processes.together(lambda: source_of(x, weights, context))

    def batches() -> Iterator[Rows]:
        return _checked_batches(source, is_borrowed=gives_batches(x))

    whole = Stream.of(batches, processes)
    rows = whole.sample.to(device or (x.device if isinstance(x, Tensor) else whole.device or "cpu"))
    if rows.weights is not None:
        every = (
            [rows.weights]
            if len(rows) == whole.length and processes.size == 1
            else (batch.row_weights for batch in batches())
        )
        whole.weight_scale, whole.count = _weight_scale(every, processes)
        rows = replace(rows, weights=rows.weights * whole.weight_scale)
    return rows if len(rows) == whole.length and processes.size == 1 else rows.standing_for(whole)


def _matrix(data: Any, name: str, device: Device) -> Tensor:
    matrix = as_tensor(data, name).detach()
    if matrix.ndim != 2:
        advice = f"; for one column use {name}[:, None]" if matrix.ndim == 1 else ""
        raise ValueError(f"{name} must be 2-d, (rows, columns), but has shape {tuple(matrix.shape)}{advice}")
    if not matrix.numel():
        raise ValueError(f"{name} is empty: it has no {'columns' if len(matrix) else 'rows'}")
    return matrix if device is None else matrix.to(device)


def _context(context: Any, values: Tensor, name: str) -> Tensor | None:
    if context is None:
        return None
    matrix = _matrix(context, name, values.device)
    if len(matrix) != len(values):
        raise ValueError(f"{name} has {len(matrix)} rows, but the data has {len(values)}")
    Schema((0,) * matrix.shape[1]).check(matrix, name)
    return matrix


def _weights(weights: Any, values: Tensor) -> Tensor | None:
    if weights is None:
        return None
    weights = as_tensor(weights, "weights").detach().to(values.device, torch.float64)
    if weights.shape != (len(values),):
        raise ValueError(f"weights must have shape ({len(values)},), one a row, not {tuple(weights.shape)}")
    invalid = ~(weights.isfinite() & (weights >= 0))
    if invalid.any():
        row = int(invalid.byte().argmax())
        raise ValueError(f"weights must be finite and not negative, but row {row} has {weights[row].item()}")
    return weights


def _weight_scale(batches: Any, processes: ProcessGroup) -> tuple[float, float]:
    """What to multiply the weights by, and their sum then. Whole ones are counts; others get their effective size."""
    sums = [
        (
            float(weights.max()),
            float(weights.sum()),
            float((weights / weights.max()).square().sum()),
            bool(weights.frac().any()),
        )
        for weights in batches
        if weights.any()
    ]
    if not (sums := list(itertools.chain(*processes.gather(sums)))):
        raise ValueError("weights are all zero")
    peaks, totals, squares, is_fraction = map(np.array, zip(*sums, strict=True))
    size = (
        (totals.sum() / peaks.max()) ** 2 / (squares @ (peaks / peaks.max()) ** 2)
        if is_fraction.any()
        else totals.sum()
    )
    return float(size / totals.sum()), float(size)


def _validation(validation: Any, rows: Rows) -> Rows:
    context = None
    if rows.context is not None:
        if not isinstance(validation, tuple) or len(validation) != 2:
            raise TypeError("with a context, validation must be a tuple: (rows, their context)")
        validation, context = validation
    if is_sparse(validation) or gives_batches(validation):
        held_out = _streamed(validation, None, context, rows.device, ProcessGroup())
        validation, context = held_out.values, held_out.context
    values = _matrix(validation, "validation", rows.device)
    context = _context(context, values, "the validation context")
    for name, fitted, held in ("x", rows.values, values), ("context", rows.context, context):
        if fitted is not None and (held is None or held.shape[1] != fitted.shape[1]):
            found = 0 if held is None else held.shape[1]
            raise ValueError(f"{name} has {fitted.shape[1]} columns, but in validation it has {found}")
    return replace(rows, values=values, weights=None, context=context)
