"""The gradient and the Hessian of an energy, averaged over some points."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..tensors import per_chunk
from .potential import Energy


class Curvature:
    """The mean gradient of an energy over some points, and products with its mean Hessian there."""

    def __init__(self, energy: Energy, points: Tensor, seed: int, unit: Tensor) -> None:
        """`unit` is a rough scale for each coordinate."""
        self.energy, self.seed, self.unit = energy, seed, unit
        self.points = points.detach().requires_grad_()
        self.routes = [self._batched, self._one_by_one, self._by_differences]
        self.value, self.graph = self._gradients(self.points, create_graph=True)
        self.gradients = self.graph.detach()
        self.is_finite = bool(self.value.isfinite() and self.gradients.isfinite().all())

    def _gradients(self, points: Tensor, create_graph: bool = False) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            total = self.energy(points, self.seed).sum()
            if not total.requires_grad:
                return total, torch.zeros_like(points)
            (gradients,) = torch.autograd.grad(total, points, create_graph=create_graph)
        # A once-differentiable function hides from second derivatives, and would give silent zeros.
        if create_graph and _has_opaque_step(gradients):
            del self.routes[:2]
        return total.detach() / len(points), gradients

    def __matmul__(self, vectors: Tensor) -> Tensor:
        """For (size, count) vectors, by the fastest route that the model's operations support."""
        if not vectors.shape[1]:
            return vectors
        products = []
        for chunk in vectors.T.split(min(64, per_chunk(self.points.numel(), vectors.device, 1 << 19))):
            while len(self.routes) > 1:
                try:
                    if (product := self.routes[0](chunk)).isfinite().all():
                        break
                except RuntimeError:  # an operation has no batching rule, or no second derivative
                    pass
                del self.routes[0]
            else:
                product = self.routes[0](chunk).nan_to_num(0, 0, 0)
            products.append(product)
        return torch.cat(products).T

    def among(self, latents: Tensor) -> Callable[[Tensor], Tensor]:
        """Products with the block of the Hessian for these `latents`."""

        def product(vectors: Tensor) -> Tensor:
            return (self @ vectors.new_zeros(len(self.unit), vectors.shape[1]).index_copy_(0, latents, vectors))[
                latents
            ]

        return product

    def _batched(self, vectors: Tensor) -> Tensor:
        if len(vectors) == 1:
            return self._one_by_one(vectors)
        outputs = vectors[:, None].expand(-1, *self.points.shape)
        return torch.autograd.grad(self.graph, self.points, outputs, True, is_grads_batched=True)[0].mean(1)

    def _one_by_one(self, vectors: Tensor) -> Tensor:
        products = [torch.autograd.grad(self.graph, self.points, v.expand_as(self.points), True)[0] for v in vectors]
        return torch.stack(products).mean(1)

    def _by_differences(self, vectors: Tensor) -> Tensor:
        steps = 0.1 / (vectors / self.unit).abs().amax(1, keepdim=True).clamp(min=1e-30)
        moved = [self._gradients((self.points.detach() + move).requires_grad_())[1] for move in steps * vectors]
        return (torch.stack(moved) - self.gradients).mean(1) / steps


def _has_opaque_step(result: Tensor) -> bool:
    pending, seen = [result.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if node.name().endswith("Error"):
                return True
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return False
