"""Cheaper kernels for what models often do, put in as a function is recorded."""

import math
from collections.abc import Callable, Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..randomness import ThreadMode

aten = torch.ops.aten

_LARGE = 4096  # cells; a smaller tensor's kernel takes less time to run than to start
_SCALINGS = {aten.mul.Tensor, aten.div.Tensor, aten.neg.default}
_SUMS = {aten.add.Tensor, aten.sub.Tensor}
_OF_SHAPE = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}
_OF_SHAPE |= {aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full}


class View(NamedTuple):
    """Where a tensor lies. Autograd makes many objects for one value, so its memory is what names it."""

    storage: int
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        place = tensor.untyped_storage()._cdata, int(tensor.storage_offset())
        return cls(*place, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def of_memory(self, tensor: Tensor) -> Tensor:
        """This view of the storage of `tensor`, which has the same dtype."""
        return tensor.detach().as_strided(self.shape, self.stride, self.offset)

    def is_like(self, other: "View") -> bool:
        pairs = zip(self.shape, self.stride, other.stride, strict=False)
        return (self.shape, self.dtype) == (other.shape, other.dtype) and all(n == 1 or a == b for n, a, b in pairs)


class Rewriter(ThreadMode):
    """If it `may_share` memory, it computes once what is the same along an axis, such as a scale in a plate."""

    class SharedMemoryError(BaseException):
        """The function writes where that would be wrong. No handler for a model's own errors may take this."""

    def __init__(self, may_share: bool) -> None:
        super().__init__()
        self.may_share = may_share
        self.linear: dict[View, tuple[Any, tuple, Tensor]] = {}
        self.shared: dict[int, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in (aten.mul, aten.div) and func._overloadname == "Scalar":
            func = func.overloadpacket.Tensor
        if func.overloadpacket in _OF_SHAPE:  # so that the result does not seem to depend on the values
            with torch._C._DisableTorchDispatch():
                args = (torch.empty_like(args[0]), *args[1:])
        if func._schema.is_mutable:
            self.linear.clear()
            if View.of(kwargs.get("out", args[0])).storage in self.shared:
                raise self.SharedMemoryError
        if func in _RULES and (result := _RULES[func](*args, **kwargs)) is not NotImplemented:
            return result
        if func is aten.sum.dim_IntList and args[1] and View.of(args[0]) in self.linear:
            dims = [dim % args[0].dim() for dim in args[1]]
            total = self._sum(args[0], dims, kwargs.get("dtype"))
            return total if args[2:] == (True,) else total.squeeze(dims)
        if self.may_share and func in (aten.view.default, aten._unsafe_view.default):
            return args[0].reshape(args[1]) if View.of(args[0]).storage in self.shared else func(*args)
        if torch.Tag.pointwise not in func.tags or func._schema.is_mutable or func is aten.clone.default:
            return func(*args, **kwargs)
        return self._pointwise(func, args, kwargs)

    def _pointwise(self, func: Any, args: tuple, kwargs: dict) -> Any:
        tensors = [value for value in args if isinstance(value, Tensor)]
        if self.may_share and any(0 in tensor.stride() for tensor in tensors):
            small = func(*(_compact(value) for value in args), **kwargs)
            result = small.expand(torch.broadcast_tensors(*tensors)[0].shape)
            if result.shape != small.shape:
                self.shared[View.of(small).storage] = small
        else:
            result = func(*args, **kwargs)
        if func in _SCALINGS | _SUMS and not kwargs and result.is_floating_point() and result.numel() > _LARGE:
            self.linear[View.of(result)] = func, args, result
        return result

    def _sum(self, tensor: Tensor, dims: list[int], dtype: torch.dtype | None) -> Tensor:
        """Take outside the sum any factors and terms that are constant in it."""

        def is_constant(value: Any) -> bool:
            return not isinstance(value, Tensor) or all(value.expand(tensor.shape).stride(dim) == 0 for dim in dims)

        def total(value: Any) -> Any:
            if is_constant(value):
                value = _compact(value)
                value = value.to(dtype) if isinstance(value, Tensor) and dtype else value
                return value * math.prod(tensor.shape[dim] for dim in dims)
            return self._sum(value if value.shape == tensor.shape else value.expand(tensor.shape), dims, dtype)

        func, args, _ = self.linear.get(View.of(tensor), (None, (), None))
        if func is aten.mul.Tensor and is_constant(args[0]):
            args = args[::-1]
        if args and not all(map(is_constant, args)):
            if func in _SCALINGS and all(map(is_constant, args[1:])):
                return func(total(args[0]), *map(_compact, args[1:]))
            if func in _SUMS and any(map(is_constant, args)):
                return func(*map(total, args))
        return tensor.sum(dims, True, dtype=dtype)


def _compact(value: Any) -> Any:
    """A tensor without the repeats that `expand` gave it."""
    if not isinstance(value, Tensor) or 0 not in value.stride():
        return value
    return value[tuple(slice(None if stride else 1) for stride in value.stride())]


def _lone_index(tensor: Tensor, indices: Sequence[Tensor | None]) -> tuple[int, Tensor] | None:
    """The axis and the places, if one vector of integers is all the index."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dim() != 1 or given[0][1].dtype != torch.long:
        return None
    return given[0][0], given[0][1].to(tensor.device) % tensor.shape[given[0][0]]


def indexed(tensor: Tensor, index: Any) -> Tensor:
    """`tensor[index]`. torch itself would read an index of no dimensions, such as a hidden state, into Python."""
    entries = list(index) if isinstance(index, tuple) else [index]
    is_place = [isinstance(entry, Tensor) and entry.dtype == torch.long for entry in entries]
    others = {type(entry) for entry, found in zip(entries, is_place, strict=True) if not found}
    if not others <= {int, slice, NoneType, EllipsisType}:  # a mask takes any number of axes
        return tensor[index]
    for at, entry in enumerate(entries):
        if is_place[at] and not entry.dim():
            before, after = (sum(each is not None for each in part) for part in (entries[:at], entries[at:]))
            dim = -after if any(each is ... for each in entries[:at]) else before
            tensor, entries[at] = tensor.index_select(dim, entry[None].to(tensor.device) % tensor.shape[dim]), 0
    return tensor[tuple(entries)]


def _index_select(tensor: Tensor, dim: int, places: Tensor) -> Tensor:
    """Along the last axis, `gather` is five times as fast."""
    if tensor.dim() < 2 or dim % tensor.dim() != tensor.dim() - 1:
        return tensor.index_select(dim, places)
    return tensor.gather(dim, places.long().expand(*tensor.shape[:-1], -1))


def _index(tensor: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return NotImplemented if (lone := _lone_index(tensor, indices)) is None else _index_select(tensor, *lone)


def _index_put(is_in_place: bool) -> Callable[..., Any]:
    def rule(tensor: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
        if accumulate and values.dim() == tensor.dim() and (lone := _lone_index(tensor, indices)):
            values = values.expand(*tensor.shape[: lone[0]], len(lone[1]), *tensor.shape[lone[0] + 1 :])
            return (tensor.index_add_ if is_in_place else tensor.index_add)(*lone, values)
        mask = indices[0] if len(indices) == 1 and not accumulate and not values.dim() else None
        if mask is None or mask.dtype != torch.bool:
            return NotImplemented
        filled = torch.where(mask[(..., *[None] * (tensor.dim() - mask.dim()))], values, tensor)  # has a fixed shape
        return tensor.copy_(filled) if is_in_place else filled

    return rule


def _cholesky(matrices: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """One chain's singular matrix must not stop the others."""
    factors, failures = torch.linalg.cholesky_ex(matrices, upper=upper)
    return factors.masked_fill_((failures != 0)[..., None, None], math.nan), failures


_RULES: dict[Any, Callable[..., Any]] = {
    aten.lift_fresh.default: torch.clone,  # of `torch.tensor`, whose result the function may then change
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.index_put.default: _index_put(False),
    aten.index_put_.default: _index_put(True),
    aten.log_sigmoid_backward.default: lambda outer, x, _: outer * (-x).sigmoid(),  # torch's own warns under vmap
    aten.linalg_cholesky_ex.default: _cholesky,
    aten._linalg_check_errors.default: lambda *args, **kwargs: None,
}
