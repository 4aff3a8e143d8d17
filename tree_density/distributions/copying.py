"""Deep copies of distributions whose tensors are part of an autograd graph."""

import copy
from typing import Any, Self

import pyro.distributions as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Copyable:
    """torch refuses to deep-copy a computed tensor. Here its copy is a new leaf, as it is after pickling."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        new = memo[id(self)] = object.__new__(type(self))
        with _CopyAsLeaves():
            state: Any = copy.deepcopy(self.__getstate__(), memo)
        vars(new).update(state)
        return new


class _CopyAsLeaves(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone().requires_grad_()
        return func(*args, **(kwargs or {}))


class Categorical(Copyable, dist.Categorical):
    """A discrete variable's marginal."""


class Normal(Copyable, dist.Normal):
    """A linear Gaussian's marginal."""
