r"""Pathwise derivatives of draws, by implicit differentiation (Figurnov, Mohamed and Mnih, 2018).

A draw solves :math:`R_i(x_i, x_{pa(i)}; \theta) = 0` at every node, for fixed noise. So
:math:`dx = -(\partial R / \partial x)^{-1} \, \partial R / \partial \theta \, d\theta`. Drawing goes level by level,
but R is evaluated at all nodes at once, and its Jacobian is triangular: the backward pass is one sparse solve.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..factors.base import Factor, Given
from ..factors.flow import Flow
from ..inference.triangular import Arrows
from ..tensors import index, spans
from .factorisation import Factorisation, Term


def needs_noise(factor: Factor) -> bool:
    """Otherwise any exact draw will do. A flow's distribution function is cheap, and its inverse is not."""
    return type(factor) is not Flow


def with_gradients(model: Factorisation, columns: Tensor, noise: Tensor, context: Tensor | None) -> Tensor:
    """The standardised (variables, rows) draws `columns`, as a function of the parameters, noise and context."""
    return _Implicit.apply(model, columns.detach(), noise, noise[:0] if context is None else context, *model.tensors())


class _Implicit(torch.autograd.Function):
    """It keeps only the draws. Its backward pass is differentiable, so all derivatives are exact."""

    @staticmethod
    def forward(ctx: Any, model: Factorisation, columns: Tensor, *causes: Tensor) -> Tensor:
        ctx.model, columns = model, columns.clone()
        ctx.save_for_backward(columns, *causes)
        return columns

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        model, (columns, *causes), is_wanted = ctx.model, ctx.saved_tensors, ctx.needs_input_grad[2:]
        groups = list(zip(model.layout.groups, model.layout.parents, strict=True))
        parents = np.concatenate([slots.ravel() for _, slots in groups])
        children = np.concatenate([nodes.repeat(slots.shape[1]) for nodes, slots in groups])
        is_arrow = parents < len(model)
        arrows = Arrows(len(model), children[is_arrow], parents[is_arrow], columns.device)
        slots, goes_higher = index(is_arrow.nonzero()[0], columns.device), torch.is_grad_enabled()
        with torch.enable_grad():
            # A derivative by an alias is partial, though the draws depend on the same tensors.
            noise, context, *parameters = aliases = [tensor.view_as(tensor) for tensor in causes]
            terms, totals = model.with_tensors(parameters).terms, None
            wanted = [alias for alias, flag in zip(aliases, is_wanted, strict=True) if flag]
            for span in spans(columns.shape[1], model.chunk_rows(1 << 22)):
                data = columns[:, span], noise[:, span], context[:, span] if len(context) else None
                residuals, own, slopes = _linearised(model, terms, *data, goes_higher)
                adjoint = arrows.solve(slopes[slots], gradient[:, span], transposed=True) / own
                found = torch.autograd.grad(
                    residuals, wanted, -adjoint, create_graph=goes_higher, materialize_grads=True
                )
                totals = found if totals is None else tuple(map(torch.add, totals, found))
        results = iter(totals or ())
        return None, None, *(next(results) if flag else None for flag in is_wanted)


def _linearised(
    model: Factorisation, terms: list[Term], columns: Tensor, noise: Tensor, context: Tensor | None, create_graph: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """R, its slope in each node's own value, and (slots, rows): how far each node follows each of its parents."""
    columns = pad(columns, (0, 0, 0, 1))
    values, parents = [columns[term.nodes] for term in terms], [columns[term.parents] for term in terms]
    residuals = [
        _residual(
            term.factor, value, noise[term.nodes], term.assemble(above, None if context is None else context[None])
        )
        for term, value, above in zip(terms, values, parents, strict=True)
    ]
    residual, position = torch.cat(residuals), model.position
    found = torch.autograd.grad(
        residual.sum(), values + parents, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )
    own = [slope.clamp(min=torch.finfo(slope.dtype).tiny) for slope in found[: len(terms)]]
    slopes = [(-above / slope[:, None]).flatten(0, 1) for slope, above in zip(own, found[len(terms) :], strict=True)]
    return residual[position], torch.cat(own)[position], torch.cat(slopes)


def _residual(factor: Factor, value: Tensor, noise: Tensor, given: Given) -> Tensor:
    if needs_noise(factor):
        return value - factor.from_noise(noise, given)
    return factor.to_noise(value, given) - noise
