"""A training step as one launch. On CUDA its hundreds of small kernels take less time to run than to start."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

_EAGER_CALLS = 3  # libraries load their kernels on first use, which a capture forbids


def replayed(step: Callable[..., None], device: torch.device) -> Callable[..., None]:
    """`step`, through a CUDA graph where that is possible.

    It must never draw or wait for the device, and must change its state in place for as long as the shapes of its
    arguments stay the same. These are tensors, None, and floats, which may reach it as scalar tensors.
    """
    # During a capture, another thread's draw from the global stream would raise.
    is_alone = sum(not thread.daemon for thread in threading.enumerate()) == 1
    return _Graph(step, device) if device.type == "cuda" and is_alone else step


class _Graph:
    def __init__(self, step: Callable[..., None], device: torch.device) -> None:
        self.step, self.device, self.calls = step, device, 0
        self.shapes: list[Any] = []

    def __call__(self, *arguments: Tensor | float | None) -> None:
        shapes = [getattr(argument, "shape", None) for argument in arguments]
        self.calls, self.shapes = 1 + self.calls * (shapes == self.shapes), shapes
        if self.calls <= _EAGER_CALLS:
            self.step(*arguments)
            return
        with torch.cuda.device(self.device):
            if self.calls == _EAGER_CALLS + 1:
                self._capture(arguments)
            for fixed, argument in zip(self.inputs, arguments, strict=True):
                if isinstance(argument, Tensor):
                    fixed.copy_(argument)
                elif argument is not None:
                    fixed.fill_(argument)
            self.graph.replay()

    def _capture(self, arguments: tuple[Tensor | float | None, ...]) -> None:
        scalar = torch.zeros((), dtype=torch.float64, device=self.device)
        self.inputs: list[Any] = [
            None if each is None else (each if isinstance(each, Tensor) else scalar).clone() for each in arguments
        ]
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=_stream(self.device), capture_error_mode="thread_local"):
            self.step(*self.inputs)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps work space for every stream that it has seen."""
    return torch.cuda.Stream(device)
