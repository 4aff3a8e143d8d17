"""Recording a function's kernels once, to replay them without Pyro, `vmap` or autograd.

On a small model those take nine tenths of a gradient's time. `torch.compile` would need seconds, and a C++ compiler.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Function = Callable[..., tuple[Tensor, ...]]
aten = torch.ops.aten


def taped(function: Function, example: Sequence[Tensor], check: Sequence[Tensor]) -> Function:
    """A faster `function` for arguments shaped like `example`, if it gives the same at `check`; else `function`."""
    expected = function(*check)
    try:
        inputs = [tensor.clone() for tensor in example]
        with _Recorder() as recorder:
            outputs = function(*inputs)
        replay = _compiled(recorder.calls, inputs, outputs)
        for found, wanted in zip(replay(*check), expected, strict=True):
            size = float(wanted.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(found, wanted, rtol=1e-4, atol=1e-4 * min(size, 1), equal_nan=True):
                return function
    except Exception:  # the function reads its tensors' values, or does something else that a tape cannot hold
        return function
    return replay


class _View:
    """A tensor as it was at one call. Autograd makes many objects for one value, so its memory is what names it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.storage = tensor, tensor.untyped_storage()._cdata
        self.key = self.storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class _Call(NamedTuple):
    kernel: Any
    arguments: Any
    """The positional and the named ones, with a `_View` for each tensor."""
    result: Any


def _viewed(values: Any) -> Any:
    def viewed(value: Any) -> Any:
        return _View(value) if isinstance(value, Tensor) else value

    return fx.node.map_aggregate(values, viewed)


def _storages(values: Any) -> set[int]:
    return {leaf.storage for leaf in tree_leaves(values) if isinstance(leaf, _View)}


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = _viewed((args, kwargs or {}))
        result = func(*args, **kwargs or {})
        self.calls.append(_Call(func, arguments, _viewed(result)))
        return result


def _needed(calls: list[_Call], inputs: set[int], outputs: set[int]) -> tuple[list[_Call], set[int]]:
    """The calls that lead from the inputs to the outputs, and the storages that vary. All else is constant."""
    varying = inputs.union(*(_storages(call.result) for call in calls if call.kernel._schema.is_mutable))
    for call in calls:
        if _storages(call.arguments) & varying:
            if isinstance(call.result, bool | int | float):
                raise NotImplementedError("the function may branch on its arguments")
            varying |= _storages(call.result)
    kept, wanted = [], set(outputs)
    for call in reversed(calls):
        if _storages(call.result) & wanted & varying:
            kept.append(call)
            wanted |= _storages(call.arguments)
    return kept[::-1], varying


def _compiled(calls: list[_Call], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Function:
    calls, varying = _needed(calls, _storages(_viewed(inputs)), _storages(_viewed(outputs)))
    graph, constants = fx.Graph(), []
    nodes = {_View(tensor).key: graph.placeholder(f"input_{i}") for i, tensor in enumerate(inputs)}
    table = graph.placeholder("constants")

    def node(view: Any) -> Any:
        if not isinstance(view, _View):
            return view
        if view.storage in varying:
            return nodes[view.key]
        constants.append(view.tensor.detach())
        return graph.call_function(operator.getitem, (table, len(constants) - 1))

    for kernel, arguments, result in calls:
        if isinstance(result, _View) and result.key in nodes and not kernel._schema.is_mutable:
            continue  # a view that exists already
        made = graph.call_function(_REPLACEMENTS.get(kernel, kernel), *fx.node.map_aggregate(arguments, node))
        if isinstance(result, _View):
            nodes[result.key] = made
        else:
            parts = ((i, part) for i, part in enumerate(result) if isinstance(part, _View))
            nodes |= {part.key: graph.call_function(operator.getitem, (made, i)) for i, part in parts}
    graph.output(tuple(map(node, _viewed(outputs))))
    forward = fx.GraphModule({}, graph).forward
    return lambda *tensors: forward(*tensors, constants)


def _cholesky(matrices: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """One chain's singular matrix must not stop the others."""
    factors, failures = torch.linalg.cholesky_ex(matrices, **options)
    return factors.masked_fill_((failures != 0)[..., None, None], math.nan), failures


_REPLACEMENTS = {aten.linalg_cholesky_ex.default: _cholesky}
