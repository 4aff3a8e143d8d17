"""The guide's distribution over the unconstrained vector, and its transform from noise."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from pyro.distributions.score_parts import ScoreParts
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints, register_kl

from ..distributions.copying import Copyable
from ..distributions.tree import TreeDistribution
from ..factors.gaussian import noise_log_prob
from ..randomness import normal, seeded
from ..tensors import per_chunk
from .frame import Draw, Frame, Tensors


class Posterior(Copyable, dist.TorchDistribution):
    """It remembers its last draw, whose density is then free. Its moments are estimated from fixed draws."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, frame: Frame, parameters: Tensors) -> None:
        self.frame, self.parameters = frame, parameters
        self.last: Draw | None = None
        super().__init__(event_shape=torch.Size([frame.size]), validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Posterior":  # type: ignore[override]
        new = copy.copy(self)
        new._batch_shape = torch.Size(batch_shape)
        return new

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        noise = normal(self.frame.start.loc, math.prod(shape[:-1]), shape[-1])
        draw = self.frame.draw(self.parameters, noise, with_score=torch.is_grad_enabled())
        value = draw.value.view(shape)
        self.last = draw._replace(value=value)
        return value

    def log_prob(self, value: Tensor) -> Tensor:
        last = self.last
        if last is not None and value is last.value and (last.log_density.requires_grad or not torch.is_grad_enabled()):
            return last.log_density.view(value.shape[:-1])
        noise = self.frame.noise(self.parameters, value.reshape(value.shape[:-1].numel(), self.frame.size))
        log_density = self.frame.draw(self.parameters, noise).log_density.view(value.shape[:-1])
        return log_density.expand(torch.broadcast_shapes(log_density.shape, self.batch_shape))

    def score_parts(self, x: Tensor, *args: Any, **kwargs: Any) -> ScoreParts:
        """Leave the score out of the ELBO's gradient, which then has no noise at an exact fit."""
        log_prob = entropy_term = self.log_prob(x)
        if self.last is not None and x is self.last.value and self.last.score is not None:
            entropy_term = log_prob - self.last.score.view(log_prob.shape)
        return ScoreParts(log_prob, 0, entropy_term)  # type: ignore[arg-type]

    @cached_property
    def fixed_draws(self) -> Tensor:
        """(draws, size), antithetic and always from the same noise, so that summaries repeat."""
        frame, like = self.frame, self.frame.start.loc
        cost = frame.size * (1 if frame.factor is None else 16) + len(frame.start.local_loc) or 1
        pairs = min(16_384, max(128, 4_000_000 // cost))
        with seeded(0):
            noise = normal(like, pairs, frame.size)
        if pairs >= 2 * frame.size:  # with exact second moments, a Gaussian's standard deviations are exact
            root = torch.linalg.cholesky(noise.T @ noise / pairs, upper=True)
            noise = torch.linalg.solve_triangular(root, noise, upper=True, left=False)
        chunks = noise.split(per_chunk(cost, like.device))
        return torch.cat([frame.draw(self.parameters, torch.cat([chunk, -chunk])).value for chunk in chunks])

    @property
    def mean(self) -> Tensor:
        return self.fixed_draws.mean(0).expand(self.shape())

    @property
    def variance(self) -> Tensor:
        return self.fixed_draws.var(0, correction=0).expand(self.shape())


class PosteriorTransform(Copyable, Transform):
    """From standard normal noise to the unconstrained latents. `share` multiplies the log-Jacobian."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, frame: Frame, parameters: Tensors, share: float = 1.0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.frame, self.parameters, self.share = frame, parameters, share

    def with_cache(self, cache_size: int = 1) -> "PosteriorTransform":
        return PosteriorTransform(self.frame, self.parameters, self.share, cache_size)

    def _draw(self, noise: Tensor) -> Draw:
        return self.frame.draw(self.parameters, noise.reshape(-1, self.frame.size)[:, self.frame.start.order])

    def _call(self, noise: Tensor) -> Tensor:
        return self._draw(noise).value.view(noise.shape)

    def _inverse(self, value: Tensor) -> Tensor:
        noise = self.frame.noise(self.parameters, value.reshape(-1, self.frame.size))
        return noise[:, self.frame.position].view(value.shape)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        base = noise_log_prob(x)
        return self.share * (base - self._draw(x).log_density.view(base.shape))


class Point(dist.Delta):
    """A site's value. Unlike Pyro's own `Delta`, it keeps its log-Jacobian under `TraceMeanField_ELBO`."""


@register_kl(Point, Distribution)
@register_kl(Point, dist.Distribution)
@register_kl(Point, TreeDistribution)
def _kl_from_point(q: Point, p: Distribution) -> Tensor:
    return q.log_density - p.log_prob(q.v)
