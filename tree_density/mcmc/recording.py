"""A function as the list of kernels that it runs, without the Pyro, `vmap` and autograd calls that chose them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..randomness import ThreadMode
from .rewrites import Rewriter, View, indexed

Function = Callable[..., tuple[Tensor, ...]]
aten = torch.ops.aten

# These read values with no kernel that a mode can see: of a tensor, or of the tensors in a list.
_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_READERS |= {Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__}
_BUILDERS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_INDEXERS = {Tensor.__getitem__, Tensor.__setitem__}


class Call(NamedTuple):
    """With a `View` for each tensor."""

    kernel: Any
    args: tuple
    kwargs: dict[str, Any]
    results: tuple

    @property
    def operands(self) -> list[View]:
        return list(_views((self.args, self.kwargs)))

    @property
    def written(self) -> set[int]:
        return {view.storage for view in _views(self.results)}

    @property
    def is_in_place(self) -> bool:
        return self.kernel._schema.is_mutable


class Recording(NamedTuple):
    calls: list[Call]
    """Those whose results vary with the inputs. Views need no call, since a `View` says where it lies."""
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    tensors: dict[int, Tensor]
    """One in each storage, as recorded."""

    @classmethod
    def of(cls, function: Function, example: Sequence[Tensor]) -> "Recording":
        """Raises NotImplementedError if Python reads a value that varies, since it may then branch on it."""
        try:
            return _recorded(function, example, Rewriter(may_share=True))
        except Rewriter.SharedMemoryError:
            return _recorded(function, example, Rewriter(may_share=False))

    def only(self, outputs: Sequence[View]) -> "Recording":
        """Without the calls that these outputs do not need."""
        kept, wanted = [], {view.storage for view in outputs}
        for call in reversed(self.calls):
            if call.written & wanted:
                kept.append(call)
                wanted.update(view.storage for view in call.operands)
        return self._replace(calls=kept[::-1], outputs=tuple(outputs))

    def constant(self, view: View) -> Tensor:
        return view.of_memory(self.tensors[view.storage])


def mapped(function: Callable[[Any], Any], values: Any, kind: type = View) -> Any:
    """Nested arguments, with `function` applied to each of this `kind`."""
    if isinstance(values, kind):
        return function(values)
    if isinstance(values, dict):
        return {key: mapped(function, value, kind) for key, value in values.items()}
    return tuple(mapped(function, value, kind) for value in values) if isinstance(values, list | tuple) else values


def _views(values: Any) -> Iterator[View]:
    found: list[View] = []
    mapped(found.append, values)
    return iter(found)


class _Recorder(ThreadMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.tensors: dict[int, Tensor] = {}  # while it is held, no other storage can take its address
        self.read: list[View] = []

    def viewed(self, values: Any) -> Any:
        def view(tensor: Tensor) -> View:
            self.tensors.setdefault((found := View.of(tensor)).storage, tensor)
            return found

        return mapped(view, values, Tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        views, named_views = self.viewed((args, kwargs or {}))
        result = func(*args, **kwargs or {})
        call = Call(func, views, named_views, self.viewed(result if isinstance(result, tuple | list) else (result,)))
        if isinstance(result, bool | int | float):
            self.read += call.operands
            return result
        if torch.Tag.dynamic_output_shape in func.tags:  # Python can see the shape
            self.read += [view for view in call.operands if func is not aten.index.Tensor or view.dtype == torch.bool]
        if call.is_in_place or not call.written <= {view.storage for view in call.operands}:
            self.calls.append(call)
        return result


class _Reads(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = [args[0]] if func in _READERS else []
        if func in _BUILDERS:
            read += [value for value in (*args, *(kwargs or {}).values()) if not isinstance(value, Tensor)]
        elif func in _INDEXERS:
            mapped(read.append, args[1], list)
        with contextlib.suppress(NotImplementedError):  # it has no storage, and `vmap` will refuse the call
            self.recorder.read += _views(self.recorder.viewed(read))
        return (indexed if func is Tensor.__getitem__ else func)(*args, **kwargs or {})


def _recorded(function: Function, example: Sequence[Tensor], rewriter: Rewriter) -> Recording:
    arguments, recorder = [tensor.clone(memory_format=torch.contiguous_format) for tensor in example], _Recorder()
    with _Reads(recorder), recorder, rewriter:
        results = function(*arguments)
    inputs, outputs = recorder.viewed(arguments), recorder.viewed(results)
    drawn = [call.written for call in recorder.calls if torch.Tag.nondeterministic_seeded in call.kernel.tags]
    changed = set().union(*drawn, *(call.written for call in recorder.calls if call.is_in_place))
    dependent = {view.storage for view in inputs}.union(*drawn)
    for call in recorder.calls:
        if any(view.storage in dependent for view in call.operands):
            dependent |= call.written
    if any(view.storage in dependent for view in recorder.read):
        raise NotImplementedError("the function reads a value that depends on its arguments")
    whole = Recording(recorder.calls, inputs, outputs, recorder.tensors).only(outputs)
    return _without_repeats(whole, changed)


def _without_repeats(recording: Recording, changed: set[int]) -> Recording:
    """Leave out calls on constants, calls made before, and those that only copy. `changed` storages are exempt."""
    varying, kept = changed | {view.storage for view in recording.inputs}, []
    made: dict[str, Call] = {}
    twins: dict[int, View] = {}

    def moved(view: View) -> View:
        twin = twins.get(view.storage)
        return view if twin is None else view._replace(storage=twin.storage, offset=view.offset + twin.offset)

    def is_one(value: Any) -> bool:
        if isinstance(value, View):
            return value.storage not in varying and bool((recording.constant(value) == 1).all())
        return value == 1

    for call in recording.calls:
        call = call._replace(args=mapped(moved, call.args), kwargs=mapped(moved, call.kwargs))
        touched = call.written.union(view.storage for view in call.operands)
        if not touched & varying:
            continue
        if not touched & changed:
            sources = made.setdefault(repr(call[:3]), call).results
            if call.kernel.overloadpacket in (aten.mul, aten.div, aten.pow) and is_one(call.args[1]):
                sources = call.args[:1]
            elif call.kernel.overloadpacket is aten.mul and is_one(call.args[0]):
                sources = call.args[1:]
            elif call.kernel is aten.clone.default:
                sources = call.args
            pairs = list(zip(call.results, sources, strict=True))
            if all(isinstance(a, View) and isinstance(b, View) and a != b and a.is_like(b) for a, b in pairs):
                twins |= {result.storage: source for result, source in pairs}
                continue
        varying |= call.written
        kept.append(call)
    return recording._replace(calls=kept, outputs=mapped(moved, recording.outputs))
