"""Sums of outer products over chunks of rows: the matrix products behind every estimate.

The results are symmetric, so only the blocks on and above the diagonal are computed.
"""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from ..tensors import scratch, spans

_ALIGNMENT = 48  # divisible by 16, for vector and tensor cores, and by the 3 columns packed in a float
_SPARE_ROWS = 64  # of zeros, so that a chunk can be rounded up
_SPARSE_WIDTH, _SPARSE_PRICE = 1000, 20_000  # where sparse products begin to pay, and their cost in dense ones


def upper_blocks(height: int, width: int, device: torch.device) -> list[tuple[slice, slice]]:
    """Blocks that cover the upper triangle of the first `height` rows of a symmetric matrix."""
    smallest, largest = (260, 528) if device.type == "cpu" else (2048, 12288)

    def rectangle(top: int, bottom: int, left: int, right: int) -> list[tuple[slice, slice]]:
        return [
            (slice(top + rows.start, top + rows.stop), slice(left + columns.start, left + columns.stop))
            for rows in spans(bottom - top, largest)
            for columns in spans(right - left, largest)
        ]

    def triangle(start: int, stop: int) -> list[tuple[slice, slice]]:
        if stop - start <= smallest:
            return rectangle(start, stop, start, stop)
        middle = start + round((stop - start) / (2 * _ALIGNMENT)) * _ALIGNMENT
        return triangle(start, middle) + rectangle(start, middle, middle, stop) + triangle(middle, stop)

    return triangle(0, height) + rectangle(0, height, height, width)


def add_products(total: Tensor, features: Tensor, weights: Tensor | None = None) -> None:
    """Add the upper triangle of `features.T @ diag(weights) @ features` to `total`, as far as it has rows."""
    left = features if weights is None else features[:, : len(total)] * weights.to(features.dtype)[:, None]
    for rows, columns in upper_blocks(len(total), total.shape[1], total.device):
        total[rows, columns].addmm_(left[:, rows].T, features[:, columns])


def mirrored(upper: Tensor) -> Tensor:
    """The symmetric matrix with this upper triangle."""
    return upper.triu() + upper.triu(1).T


class Counter:
    """Exact counts of how often two columns of zeros and ones are both 1, by the device's fastest route."""

    def __init__(self, width: int, rows: int, device: torch.device) -> None:
        self.width = width
        self.integer = has_int8_products(device)
        self.packed = not self.integer and width > 96 and _has_exact_products(device)
        unit = 16 if self.integer else 3 if self.packed else 1
        padded = max(-(-width // unit) * unit, 32 * (self.integer and device.type != "cpu"), 1)
        self.chunk_rows = max(4080, (1 << 20) // padded // 16 * 16)
        if device.type != "cpu":
            self.chunk_rows = min(1 << 22, (1 << 28) // padded // 16 * 16)
        count_type = torch.int32 if rows < 1 << 31 else torch.int64
        self.total = scratch((padded, padded), count_type, device).zero_()
        self.blocks = upper_blocks(padded, padded, device)
        length = min(self.chunk_rows, rows) + _SPARE_ROWS
        dtype = torch.int8 if self.integer else torch.float32
        self.buffer = scratch((length, padded), dtype, device)
        self.buffer[:, width:] = 0
        self.digits = scratch((length, padded // 3 * self.packed), dtype, device)

    @property
    def counts(self) -> Tensor:
        return self.total[: self.width, : self.width]

    def add(self, indicators: Tensor) -> None:
        """Count at most `chunk_rows` more rows."""
        length = len(indicators)
        if self._is_sparse(indicators):
            self._add_sparse(indicators)
            return
        self.buffer[:length, : self.width] = indicators
        self.buffer[length : length + _SPARE_ROWS] = 0
        if self.integer:
            left = self.buffer[: -(-length // 16) * 16].T
            if left.is_cuda:  # tensor cores want the summed axis contiguous, and sizes in multiples of 16
                left = left.contiguous()
            for rows, columns in self.blocks:
                self.total[rows, columns] += torch._int_mm(left[rows], left[columns].T)
        elif self.packed:
            self._add_packed(length)
        else:
            chunk = self.buffer[:length]
            for rows, columns in self.blocks:
                self.total[rows, columns] += (chunk[:, rows].T @ chunk[:, columns]).int()

    def _is_sparse(self, indicators: Tensor) -> bool:
        """A row with k ones costs k^2 sparse products, in place of width^2 dense ones."""
        if indicators.device.type != "cpu" or self.width < _SPARSE_WIDTH:
            return False
        return all(
            _SPARSE_PRICE * rows.count_nonzero(1).double().square().mean() < self.width**2
            for rows in (indicators[:64], indicators)  # a glance rules most data out
        )

    def _add_sparse(self, indicators: Tensor) -> None:
        rows, columns = np.divmod(np.flatnonzero(indicators.bool().numpy()), self.width)
        matrix = csr_array((np.ones(len(rows), np.int32), (rows, columns)), shape=indicators.shape)
        products = (matrix.T @ matrix).tocoo()
        self.total.numpy()[products.row, products.col] += products.data

    def _add_packed(self, length: int) -> None:
        """Put three columns in the three bytes of a float's significand, so that one product makes three."""

        def cut(blocks: int) -> Tensor:
            return self.buffer[: -(-length // blocks) * blocks].unflatten(0, (blocks, -1))

        # No count exceeds its columns' sums. So cut the rows into blocks in which no sum passes 255.
        safe = -(-length // 255)
        blocks = min(safe, 1 + int(self.buffer[:length:8].sum(0).max()) * 8 // 215)  # a guess, checked next
        while blocks < safe and cut(blocks).sum(1).max() > 255:
            blocks = min(safe, 2 * blocks)
        chunk = cut(blocks)
        packed = self.digits[: chunk.shape[0] * chunk.shape[1]].unflatten(0, (blocks, -1))
        torch.add(chunk[:, :, ::3], chunk[:, :, 1::3], alpha=1 << 8, out=packed)
        packed.add_(chunk[:, :, 2::3], alpha=1 << 16)
        for rows, columns in self.blocks:
            products = (packed[:, :, rows.start // 3 : rows.stop // 3].mT @ chunk[:, :, columns]).int()
            everything = products.sum(0, dtype=torch.int32)
            outer = products.bitwise_and_(0xFF00FF).sum(0, dtype=torch.int32)  # with room to carry
            total = self.total[rows, columns]
            total[::3].add_(outer & 0xFFFF)
            total[1::3].add_(everything.sub_(outer).bitwise_right_shift_(8))
            total[2::3].add_(outer.bitwise_right_shift_(16))


def has_int8_products(device: torch.device) -> bool:
    """Whether the private `torch._int_mm` has a fast kernel here. Its fallback is 40 times too slow."""
    if device.type == "cuda":
        return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and getattr(torch.cpu, "_is_vnni_supported", bool)()
    )


def _has_exact_products(device: torch.device) -> bool:
    """Whether float32 products keep all 24 bits, which torch's precision settings can forbid."""
    if device.type != "cpu":
        return False
    probe = torch.full((32, 32), 4097.0, dtype=torch.float32, device=device)
    return float((probe @ torch.ones_like(probe))[0, 0]) == 32 * 4097
