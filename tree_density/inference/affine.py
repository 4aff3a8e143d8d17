"""Solving x = slope * x[parent] + offset on a forest: contraction, with its own backward pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..tensors import index
from .contraction import plan_contraction


class AffineSweep:
    """For a forest in which each root is its own parent, and has a slope of 0.

    Its tensors are (nodes, rows), with the nodes arranged as in `order`.
    """

    def __init__(self, parent: np.ndarray, depth: np.ndarray) -> None:
        self.order, rounds = plan_contraction(parent, depth)
        self.parent = self.order.argsort()[parent[self.order]]
        # Each step adds a multiple of x[sources] to a run of nodes: folding maps, and then unfolding.
        self.folds = [(slice(0, len(up)), up + len(up)) for up, _ in rounds]
        self.unfolds = [(slice(len(up), len(up) + len(down)), down) for up, down in reversed(rounds)]

    def __call__(self, slope: Tensor, offset: Tensor, transposed: bool = False) -> Tensor:
        """With `transposed`, values flow up instead: x = offset + the sum of the children's slope * x."""
        return Solve.apply(slope, offset, self, transposed)

    def products(self, at_children: Tensor, at_parents: Tensor) -> Tensor:
        """(nodes, rows): the product of each node's value and its parent's."""
        return at_children * at_parents.index_select(0, torch.from_numpy(self.parent).to(at_parents.device))

    def substitute(self, slope: Tensor, offset: Tensor, transposed: bool) -> Tensor:
        result, folded_slope = (tensor.detach().flatten().clone().view(tensor.shape) for tensor in (offset, slope))
        x: Any = result
        gain: Any = folded_slope
        steps: list[tuple[slice, Any]] = self.folds + self.unfolds
        # For one row the cost of an operation is its overhead, and numpy's is a fifth of torch's.
        is_numpy = x.device.type == "cpu" and x.shape[1] == 1 and not torch.jit.is_tracing()
        if is_numpy:
            x, gain = x.numpy()[:, 0], gain.numpy()[:, 0]
        elif steps:
            sources = index(np.concatenate([source for _, source in steps]), x.device)
            steps = list(
                zip((run for run, _ in steps), sources.split([len(source) for _, source in steps]), strict=True)
            )
        gains = []
        for run, sources in steps[: len(self.folds)]:
            gains.append(gain[run] * 1)
            gain[run] *= gain[sources]
        gains += [gain[run] for run, _ in self.unfolds]
        for (run, sources), weight in list(zip(steps, gains, strict=True))[:: -1 if transposed else 1]:
            if not transposed:
                x[run] += weight * x[sources]
            elif is_numpy:
                np.add.at(x, sources, weight * x[run])
            else:
                x.index_add_(0, sources, weight * x[run])
        return result


class Solve(torch.autograd.Function):
    """For any plan with `substitute` and `products`. Its gradient is the transposed solve, so all derivatives are."""

    @staticmethod
    def forward(ctx: Any, slopes: Tensor, offset: Tensor, plan: Any, transposed: bool) -> Tensor:
        with np.errstate(all="ignore"):
            result = plan.substitute(slopes, offset, transposed)
        ctx.plan, ctx.transposed = plan, transposed
        ctx.save_for_backward(slopes, result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        slopes, result = ctx.saved_tensors
        adjoint = Solve.apply(slopes, gradient, ctx.plan, not ctx.transposed)
        ends = (result, adjoint) if ctx.transposed else (adjoint, result)
        of_slopes = ctx.plan.products(*ends) if ctx.needs_input_grad[0] else None
        if of_slopes is not None and of_slopes.shape != slopes.shape:  # the rows share them
            of_slopes = of_slopes.sum(1).view_as(slopes)
        return of_slopes, adjoint, None, None
