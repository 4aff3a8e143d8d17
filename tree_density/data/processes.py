"""The processes that share a fit, through `torch.distributed`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class ProcessGroup:
    """With no `group`, a process on its own."""

    group: Any = None

    @classmethod
    def of(cls, wanted: Any, device: torch.device | str | None) -> "ProcessGroup":
        """From `fit`'s `distributed=`. Under `torchrun`, it starts the default group if there is none."""
        if wanted is None or wanted is False:
            return cls()
        if wanted is not True:
            return cls(wanted)
        if not distributed.is_initialized():
            if "RANK" not in os.environ:
                raise ValueError("distributed=True needs torchrun, or a call of torch.distributed.init_process_group")
            is_cuda = device is not None and torch.device(device).type == "cuda"
            distributed.init_process_group("nccl" if is_cuda else "gloo", timeout=timedelta(minutes=30))
        return cls(distributed.group.WORLD)

    @property
    def rank(self) -> int:
        return 0 if self.group is None else distributed.get_rank(self.group)

    @property
    def size(self) -> int:
        return 1 if self.group is None else distributed.get_world_size(self.group)

    def add(self, *tensors: Tensor) -> None:
        """Replace each tensor by its sum over the ranks."""
        for tensor in tensors if self.group is not None else ():
            if tensor.numel():
                contiguous = tensor.contiguous()
                distributed.all_reduce(contiguous, group=self.group)
                tensor.copy_(contiguous)

    def agreed(self, tensor: Tensor) -> Tensor:
        """`tensor`, overwritten by the first rank's."""
        if self.group is not None:
            self.add(tensor if self.rank == 0 else tensor.zero_())
        return tensor

    def gather(self, value: _Value) -> list[_Value]:
        values = [value] * self.size
        if self.group is not None:
            distributed.all_gather_object(values, value, self.group)
        return values

    def first(self, value: _Value) -> _Value:
        """The first rank's `value`, so that rounding on different hardware cannot part the ranks' ways."""
        values = [value]
        if self.group is not None:
            distributed.broadcast_object_list(values, distributed.get_global_rank(self.group, 0), self.group)
        return values[0]

    def together(self, work: Callable[[], _Value]) -> _Value:
        """Do `work` on every rank. If it fails on one, it raises on all, and none is left waiting."""
        try:
            result = work()
        except Exception as error:
            self.gather(str(error) or type(error).__name__)
            raise
        for rank, message in enumerate(self.gather("")):
            if message:
                raise ValueError(f"rank {rank} failed: {message}")
        return result
