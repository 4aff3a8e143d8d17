"""Exact answers for linear Gaussians, on any structure."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..evaluation.factorisation import Factorisation
from ..evaluation.gaussian_form import MAX_DENSE, Equations
from ..inference.gaussian import ForestPosterior, GaussianPosterior, NetworkPosterior
from ..inference.levels import Levels
from ..randomness import normal
from ..tensors import index
from .base import Atoms, Engine, Evidence


class GaussianEngine(Engine):
    """In float64, so that exact relations keep their digits.

    Args:
        most_missing: In any one row.
    """

    def __init__(self, model: Factorisation, most_missing: int) -> None:
        super().__init__(model)
        slots, self.levels = model.layout.structure.max_parents, None
        if slots <= 1:
            self.levels = Levels(*(index(array, model.loc.device) for array in model.layout.forest))
            self.cost, self.is_traceable = 4 * len(model), True
        elif most_missing > MAX_DENSE:
            raise ValueError(f"a row has {most_missing:,} missing cells; a Gaussian network allows {MAX_DENSE:,}")
        else:
            self.cost, self.is_heavy = 2 * (len(model) * (slots + 1) ** 2 + most_missing**2), True

    def posterior(self, evidence: Evidence) -> GaussianPosterior:
        parents, slopes, *rest = Equations.standardised(self.model, evidence.contexts)
        offset, scale = (
            tensor.T if len(tensor) == 1 else tensor.T.repeat_interleave(evidence.run, 1) for tensor in rest
        )
        equations = parents, slopes, offset, scale, evidence.values.double()
        return NetworkPosterior(*equations) if self.levels is None else ForestPosterior(self.levels, *equations)

    def log_evidence(self, evidence: Evidence) -> Tensor:
        return self.posterior(evidence).log_evidence()

    def marginals(self, evidence: Evidence, node: int | None) -> Iterator[Atoms]:
        posterior = self.posterior(evidence)
        mean, spread = posterior.mean.flatten(), posterior.variance().flatten().clamp(min=1e-300).sqrt()
        cells = torch.arange(len(mean), device=mean.device)
        noise = mean.new_tensor([-1, 1])  # these have a Gaussian's mean and variance
        if node is not None:
            cells, mean, spread = (tensor[node * evidence.rows :][: evidence.rows] for tensor in (cells, mean, spread))
            noise = torch.linspace(-6, 6, 97).to(mean)
        points = torch.addcmul(mean, spread, noise[:, None]).T
        yield Atoms(cells, points, (-0.5 * noise.square()).softmax(0).expand_as(points))

    def sample(self, evidence: Evidence, count: int) -> Tensor:
        posterior = self.posterior(evidence)
        noise = normal(evidence.values, *evidence.values.shape, count)
        return posterior.mean[:, :, None] + posterior.deviations(noise.double())

    def mode(self, evidence: Evidence) -> Tensor:
        return self.posterior(evidence).mean
