"""Replaying a function's recorded kernels, in fixed memory and with no wait for the device.

On a small model, Pyro, `vmap` and autograd take nine tenths of a gradient's time. `torch.compile` would remove them
too, but needs many seconds and a C++ compiler.
"""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .recording import Call, Function, Recording, mapped
from .rewrites import View

aten = torch.ops.aten


class Tape:
    """The recorded function, for arguments of the recorded shapes."""

    def __init__(self, recording: Recording) -> None:
        self.recording, memory = recording, _allocated(recording)

        def tensor(view: View) -> Tensor:
            return view.of_memory(memory[view.storage]) if view.storage in memory else recording.constant(view)

        self.inputs, self.outputs = mapped(tensor, (recording.inputs, recording.outputs))
        self.steps = [_step(call.kernel, *mapped(tensor, call[1:])) for call in recording.calls]

    def __call__(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        with torch.inference_mode():
            for fixed, argument in zip(self.inputs, arguments, strict=True):
                fixed.copy_(argument)
            for step in self.steps:
                step()
        return tuple(output.clone() for output in self.outputs)

    def only(self, outputs: slice) -> "Tape":
        return Tape(self.recording.only(self.recording.outputs[outputs]))


def taped(function: Function, example: Sequence[Tensor], check: Sequence[Tensor]) -> Function:
    """A `Tape` for arguments shaped like `example`, if it agrees with `function` at `check`; else `function`."""
    expected = function(*check)
    try:
        tape = Tape(Recording.of(function, example))
        return tape if all(map(agrees, tape(*check), expected)) else function
    except Exception:  # the function reads its tensors' values, or does something else that a tape cannot hold
        return function


def agrees(found: Tensor, expected: Tensor) -> bool:
    """To rounding, which a badly conditioned model magnifies. A few points may be ones where the model fails."""
    is_finite = found.isfinite() & expected.isfinite()
    tolerance = 1e-2 * (expected - expected.nanmedian()).abs().nanmedian() + 1e-4 * expected.abs()
    return bool(is_finite.double().mean() >= 0.5 and ((found - expected).abs() <= tolerance)[is_finite].all())


def vectorised(recording: Recording) -> Function:
    """The recorded function, for a batch of arguments.

    It takes what `vmap` refuses in the function itself: writing into a fresh tensor, masked assignment, and
    autograd functions such as those of Pyro's enumeration.
    """

    def function(*arguments: Tensor) -> tuple[Tensor, ...]:
        count, memory = len(arguments[0]), dict[int, Tensor]()

        def tensor(view: View) -> Tensor:
            if (base := memory.get(view.storage)) is None:
                return recording.constant(view)
            return base.as_strided((count, *view.shape), (_cells(recording, view.storage), *view.stride), view.offset)

        def store(view: View, value: Tensor) -> None:
            wanted = view._replace(shape=(count, *view.shape), stride=(_cells(recording, view.storage), *view.stride))
            if value.storage_offset() or not View.of(value).is_like(wanted):
                value = value.new_empty_strided(value.shape, wanted.stride).copy_(value)
            memory[view.storage] = value

        def one(call: Call, batched: dict[View, Tensor], _: Tensor) -> list[Tensor]:
            args, kwargs = mapped(lambda view: batched[view] if view in batched else tensor(view), call[1:3])
            results = call.kernel(*args, **kwargs)
            return [results] if isinstance(results, Tensor) else [each for each in results if each is not None]

        for view, argument in zip(recording.inputs, arguments, strict=True):
            store(view, argument)
        with warnings.catch_warnings(action="ignore"):  # of operations that vmap must loop over
            for call in recording.calls:
                batched = {view: tensor(view) for view in call.operands if view.storage in memory}
                results = torch.vmap(functools.partial(one, call), randomness="different")(batched, arguments[0])
                for view, result in () if call.is_in_place else zip(filter(None, call.results), results, strict=True):
                    store(view, result)
        return tuple(tensor(view).expand(count, *view.shape) for view in recording.outputs)

    return function


def _cells(recording: Recording, storage: int) -> int:
    return (tensor := recording.tensors[storage]).untyped_storage().nbytes() // tensor.element_size()


def _allocated(recording: Recording) -> dict[int, Tensor]:
    """Memory for each storage that varies. It is reused as soon as possible, so that it stays in the cache."""
    calls, memory, free = recording.calls, dict[int, Tensor](), defaultdict[tuple, list[Tensor]](list)
    last_use = {view.storage: number for number, call in enumerate(calls) for view in call.operands}
    last_use |= {view.storage: len(calls) for view in recording.outputs}

    def kind(storage: int) -> tuple:
        return _cells(recording, storage), recording.tensors[storage].dtype, recording.tensors[storage].device

    def take(storage: int) -> None:
        pool = free[key := kind(storage)]
        memory[storage] = pool.pop() if pool else recording.tensors[storage].new_empty(key[0])

    for view in recording.inputs:
        take(view.storage)
    for number, call in enumerate(calls):
        ending = {view.storage for view in call.operands if last_use[view.storage] == number} & memory.keys()
        overwritten = set()
        if torch.Tag.pointwise in call.kernel.tags:  # its result may replace an operand that lies just as it does
            unlike = (view for view in call.operands if view[1:] != call.results[0][1:])
            overwritten = ending - {view.storage for view in unlike}
        for storage in overwritten:
            free[kind(storage)].append(memory[storage])
        for storage in () if call.is_in_place else call.written:
            take(storage)
        for storage in ending - overwritten:
            free[kind(storage)].append(memory[storage])
    return memory


def _step(kernel: Any, args: tuple, kwargs: dict, results: tuple) -> Callable[[], object]:
    """The kernel, writing into `results`."""
    if kernel._schema.is_mutable:
        return functools.partial(kernel, *args, **kwargs)
    if kernel in (aten.clone.default, aten._to_copy.default):
        return functools.partial(results[0].copy_, args[0])
    if kernel in _ARITHMETIC:  # torch's own functions start faster than the operators, and with tensors than numbers
        operands = [value if isinstance(value, Tensor) else results[0].new_tensor(value) for value in args]
        return functools.partial(getattr(torch, kernel.overloadpacket.__name__), *operands, **kwargs, out=results[0])
    if (writing := _writing(kernel)) is not None:
        names = [argument.name for argument in writing._schema.arguments if argument.is_out]
        return functools.partial(writing, *args, **kwargs, **dict(zip(names, results, strict=True)))

    def step() -> None:
        values = kernel(*args, **kwargs)
        for result, value in zip(results, [values] if isinstance(values, Tensor) else values, strict=True):
            if result is not None:
                result.copy_(value)

    return step


_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.neg.default}


@functools.cache
def _writing(kernel: Any) -> Any:
    """The overload that has the same arguments and `out`, unless it would only copy too."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments if not argument.is_out]

    for name in kernel.overloadpacket.overloads():
        other = getattr(kernel.overloadpacket, name)
        if other._schema.is_mutable and inputs(other) == inputs(kernel) and torch.Tag.generated not in other.tags:
            return other
    return None
