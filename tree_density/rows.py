"""Checked training rows, with their weights and context."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .schema import Discrete, Schema, Summary, infer_schema
from .tensors import as_tensor, index, spans

MAX_VARIABLES = 40_000


@dataclass(frozen=True)
class Rows:
    """A (rows, variables) matrix in the caller's own dtype, known to fit `schema`."""

    values: Tensor
    schema: Schema
    dtype: torch.dtype
    """The float dtype of results."""
    weights: Tensor | None = None
    """How many rows each one counts as, in float64."""
    context: Tensor | None = None
    imputed: Tensor | None = None
    """Which cells were gaps, in rows that have been completed."""
    copies: int = 1
    """How many adjacent rows are completions of the same one."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, chosen: slice | Tensor) -> "Rows":
        weights, context, imputed = (
            own if own is None else own[chosen] for own in (self.weights, self.context, self.imputed)
        )
        return Rows(self.values[chosen], self.schema, self.dtype, weights, context, imputed)

    @property
    def device(self) -> torch.device:
        return self.values.device

    @cached_property
    def count(self) -> float:
        """The number of rows, by weight."""
        return len(self) if self.weights is None else float(self.weights.sum())

    @cached_property
    def summary(self) -> Summary:
        return Summary(self.values)

    @property
    def row_weights(self) -> Tensor:
        return self.values.new_ones(len(self), dtype=torch.float64) if self.weights is None else self.weights

    @property
    def has_gaps(self) -> bool:
        return self.values.is_floating_point() and bool(self.summary.has_gaps.any())

    def chunks(self, size: int) -> Iterator["Rows"]:
        return (self[span] for span in spans(len(self), size))

    def columns(self, chosen: np.ndarray) -> Tensor:
        """The columns with these increasing indices."""
        everything = len(chosen) == len(self.schema)
        return self.values if everything else self.values.index_select(1, index(chosen, self.device))

    def positions(self, size: int, generator: torch.Generator) -> Tensor:
        """The indices of `size` of the rows, drawn by weight, one from each of `size` equal strata."""
        units = float(max(round(self.count), size))
        bounds = (torch.arange(size + 1, device=self.device, dtype=torch.float64) * units / size).floor()
        offsets = torch.rand(size, generator=generator, device=self.device, dtype=torch.float64)
        chosen = bounds[:-1] + (offsets * bounds.diff()).floor()
        if self.weights is None:
            return chosen.long()
        return torch.searchsorted(self.weights.cumsum(0)[:-1], (chosen + 0.5) * (self.count / units))

    def sample(self, limit: int) -> "Rows":
        """At most `limit` unweighted rows that stand for these. Whole weights become repeats."""
        if self.weights is None and len(self) <= limit:
            return self
        generator = torch.Generator(self.device).manual_seed(0)
        return replace(self[self.positions(min(limit, round(self.count)), generator)], weights=None)


def read_rows(
    x: Any,
    discrete: Discrete = None,
    weights: Any = None,
    context: Any = None,
    validation: Any = None,
    device: torch.device | str | None = None,
) -> tuple[Rows, Rows | None]:
    """Check the arguments of a public function, and return the training and validation rows."""
    values = _matrix(x, "x", device)
    if values.shape[1] > MAX_VARIABLES:
        raise ValueError(
            f"x has {values.shape[1]:,} columns, and the limit is {MAX_VARIABLES:,}; "
            "check that it is (rows, variables), or select fewer columns"
        )
    dtype = values.dtype if values.is_floating_point() else torch.get_default_dtype()
    dtype = torch.promote_types(dtype, torch.float32)
    rows = Rows(values, Schema(()), dtype, _weights(weights, values), _context(context, values, "context"))
    parts = {"x": rows}
    if rows.weights is not None and not rows.weights.all():
        Schema((0,) * values.shape[1]).check(values, allow_gaps=True)  # while an error can still name the caller's row
        parts["x"] = rows[rows.weights > 0]
    if validation is not None:
        parts["validation"] = _validation(validation, rows)
    if (is_empty := parts["x"].summary.high == -np.inf).any() and parts["x"].values[:, is_empty.argmax()].isnan().all():
        raise ValueError(f"column {is_empty.argmax()} of x is all gaps (NaN), so nothing can be learned of it; drop it")
    schema = infer_schema([part.summary for part in parts.values()], discrete, parts["x"].count)
    for name, part in parts.items():
        schema.check(part.values, name, part.summary, allow_gaps=True)
        object.__setattr__(part, "schema", schema)  # in place, to keep the cached summary
    return parts["x"], parts.get("validation")


def _matrix(data: Any, name: str, device: torch.device | str | None) -> Tensor:
    if name == "x" and (hasattr(data, "columns") or isinstance(data, str | os.PathLike)):
        raise TypeError(f"x must be a tensor or an array, not a {type(data).__name__}; for a table, use td.fit_table")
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
    if not weights.any():
        raise ValueError("weights are all zero")
    if not weights.frac().any():
        return weights
    weights = weights / weights.max()
    return weights * (weights.sum() / weights.square().sum())  # they now sum to the effective sample size


def _validation(validation: Any, rows: Rows) -> Rows:
    context = None
    if rows.context is not None:
        if not isinstance(validation, tuple) or len(validation) != 2:
            raise TypeError("with a context, validation must be a tuple: (rows, their context)")
        validation, context = validation
    values = _matrix(validation, "validation", rows.device)
    context = _context(context, values, "the validation context")
    for name, ours, theirs in ("x", rows.values, values), ("context", rows.context, context):
        if ours is not None and (theirs is None or theirs.shape[1] != ours.shape[1]):
            found = 0 if theirs is None else theirs.shape[1]
            raise ValueError(f"{name} has {ours.shape[1]} columns, but in validation it has {found}")
    return replace(rows, values=values, weights=None, context=context)
