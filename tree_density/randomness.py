"""Where random numbers come from.

Inside `seeded` they come from generators that the call owns, so threads cannot disturb one another.
Outside it they come from torch's global stream, as Pyro expects. Nothing here reseeds that stream.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

_streams: ContextVar[tuple[int, dict[torch.device, torch.Generator]] | None] = ContextVar("streams", default=None)
_FILLS: dict[Any, Callable[..., Tensor]] = {  # for kernels that take no generator in older versions of torch
    torch.ops.aten.rand_like.default: Tensor.uniform_,
    torch.ops.aten.randn_like.default: Tensor.normal_,
}


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Give the enclosed code, in this thread alone, a fresh generator on each device that it draws on."""
    token = _streams.set((seed, {}))
    try:
        yield
    finally:
        _streams.reset(token)


def generator(device: torch.device | str | None) -> torch.Generator | None:
    """The innermost `seeded` block's generator, or None for the global stream. No `device` means the default one."""
    if (streams := _streams.get()) is None:
        return None
    seed, generators = streams
    device = torch.empty(0).device if device is None else torch.device(device)
    if device.type == "meta":
        return None
    if device.index is None and device.type != "cpu":  # "cuda" and "cuda:0" must not replay the same numbers
        device = torch.empty(0, device=device).device
    if device not in generators:
        generators[device] = torch.Generator(device).manual_seed(seed)
    return generators[device]


def has_drawn() -> bool:
    """Whether anything has asked for a generator in the innermost `seeded` block."""
    return (streams := _streams.get()) is not None and bool(streams[1])


def replayable(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, drawing the same numbers at every call, as a backward pass that repeats it needs.

    Outside `seeded`, torch's checkpoint would do that by rewinding the global stream under other threads.
    """
    seed = int(torch.randint(1 << 62, (), device="cpu", generator=generator("cpu")))
    return seeded(seed)(function)


def normal(like: Tensor, *shape: int) -> Tensor:
    """Standard normal draws with the dtype and device of `like`, and by default its shape."""
    return (like.new_empty(shape) if shape else torch.empty_like(like)).normal_(generator=generator(like.device))


def uniform(like: Tensor, *shape: int) -> Tensor:
    """Likewise, uniform on [0, 1)."""
    return (like.new_empty(shape) if shape else torch.empty_like(like)).uniform_(generator=generator(like.device))


@contextmanager
def foreign_draws() -> Iterator[None]:
    """Make code that names no generator, such as a user's, draw from the current one.

    It slows every torch call inside it, so the library's own code passes `generator` instead.
    """
    with nullcontext() if _streams.get() is None else _PassGenerator():
        yield


class ThreadMode(TorchDispatchMode):
    """A mode is local to its thread, and sees each kernel however deeply a Python function calls it."""

    # The base class also saves and restores flags for the whole process, which two threads could leave set.
    def __enter__(self) -> None:
        _push_mode(self)

    def __exit__(self, *_: object) -> None:
        _pop_mode()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would otherwise import its compiler, which takes seconds


class _PassGenerator(ThreadMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        overload = _taking_generator(func)
        if overload is None and (fill := _FILLS.get(func)) is not None:
            like = torch.empty_like(*args, **kwargs)
            return fill(like, generator=generator(like.device))
        if overload is None or any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        device = kwargs.get("device") or next((value.device for value in args if isinstance(value, Tensor)), "cpu")
        return overload(*args, **kwargs | {"generator": generator(device)})


@cache
def _taking_generator(kernel: Any) -> Any:
    """The overload of a random kernel that has the same arguments and a generator, or None."""
    if torch.Tag.nondeterministic_seeded not in getattr(kernel, "tags", ()):
        return None
    wanted = {argument.name: str(argument.type) for argument in kernel._schema.arguments}
    for name in kernel.overloadpacket.overloads():
        overload = getattr(kernel.overloadpacket, name)
        found = {argument.name: str(argument.type) for argument in overload._schema.arguments}
        if "generator" in found and found == {"generator": found["generator"]} | wanted:
            return overload
    return None
