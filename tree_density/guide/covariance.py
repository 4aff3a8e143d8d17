r"""A covariance whose square root costs time linear in the latents.

.. math:: x = (I + U (e^{s} - 1) V^\top) \, (I - B)^{-1} \, \mathrm{diag}(\sigma) \, \epsilon, \qquad V^\top U = I

The sparse B makes each latent a regression on a few parents. The few columns of U are the directions that no sparse
graph can fit, such as that of a sum-to-zero constraint, and the first factor stretches each of them.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..inference.triangular import Arrows


class Covariance(NamedTuple):
    arrows: Arrows
    slopes: Tensor
    """(arrows,): B."""
    scales: Tensor
    """(size,): sigma."""
    directions: Tensor
    """(size, rank): U."""
    duals: Tensor
    """(size, rank): V."""
    stretches: Tensor
    """(rank,): s."""

    @classmethod
    def sparse(cls, arrows: Arrows, slopes: Tensor, scales: Tensor) -> "Covariance":
        empty = scales.new_zeros(len(scales), 0)
        return cls(arrows, slopes, scales, empty, empty, scales[:0])

    @classmethod
    def diagonal(cls, scales: Tensor) -> "Covariance":
        none = np.zeros(0, np.int64)
        return cls.sparse(Arrows(len(scales), none, none, scales.device), scales[:0], scales)

    def root(self, noise: Tensor) -> Tensor:
        """The square root, times (size, rows) noise."""
        sparse = self.arrows.solve(self.slopes, self.scales[:, None] * noise)
        return stretched(sparse, self.directions, self.duals, self.stretches)

    def root_transposed(self, gradients: Tensor) -> Tensor:
        gradients = stretched(gradients, self.duals, self.directions, self.stretches)
        return self.scales[:, None] * self.arrows.solve(self.slopes, gradients, transposed=True)

    @property
    def log_volume(self) -> Tensor:
        """The log-determinant of the square root."""
        return self.scales.log().sum() + self.stretches.sum()


def stretched(values: Tensor, directions: Tensor, duals: Tensor, stretches: Tensor) -> Tensor:
    """Negating `stretches` gives the inverse."""
    if not directions.shape[1]:
        return values
    return torch.addmm(values, directions, stretches.expm1()[:, None] * (duals.T @ values))
