"""A continuous model as a bijection from standard normal noise."""

import torch
from torch import Tensor
from torch.distributions import Transform, constraints

from ..evaluation.batches import flatten
from ..evaluation.factorisation import Factorisation
from ..evaluation.sampling import draw
from ..evaluation.support import RowSupport
from ..factors.gaussian import noise_log_prob
from .copying import Copyable


class TreeTransform(Copyable, Transform):
    """Each variable is an increasing function of its own noise, given its parents."""

    domain = constraints.real_vector
    bijective = True

    def __init__(self, factorisation: Factorisation, context: Tensor | None, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.factorisation, self.context = factorisation, context
        schema = factorisation.layout.schema
        self.codomain = RowSupport(schema) if schema.domains else constraints.real_vector

    def with_cache(self, cache_size: int = 1) -> "TreeTransform":
        return TreeTransform(self.factorisation, self.context, cache_size)

    def forward_shape(self, shape: tuple[int, ...]) -> torch.Size:
        if tuple(shape[-1:]) != (len(self.factorisation),):
            raise ValueError(f"expected {len(self.factorisation)} columns, but the shape is {tuple(shape)}")
        return torch.broadcast_shapes(shape, () if self.context is None else (*self.context.shape[:-1], 1))

    inverse_shape = forward_shape

    def _call(self, noise: Tensor) -> Tensor:
        _, rows, context = flatten(noise, self.context)
        shape = self.forward_shape(noise.shape)
        return draw(self.factorisation, len(rows), context, rows.to(self.factorisation.loc.dtype)).view(shape)

    def _inverse(self, x: Tensor) -> Tensor:
        _, rows, context = flatten(x, self.context)
        shape = self.inverse_shape(x.shape)
        return self.factorisation.to_noise(rows, context).reshape(shape)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """For the noise `x` and its image `y`: the ratio of their densities."""
        shape, rows, context = flatten(y, self.context)
        return noise_log_prob(x) - self.factorisation.log_prob(rows, context).view(shape)
