"""Gaussians in a form that makes their closed forms cheap, and linear Gaussian models read as equations."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, LowRankMultivariateNormal, MultivariateNormal, Normal
from torch.nn.functional import pad

from ..factors.gaussian import LOG_ROOT_TAU, LinearGaussian
from ..tensors import index, per_chunk, spans
from .factorisation import Factorisation

MAX_DENSE = 20_000


class GaussianForm(NamedTuple):
    """N(mean, factor @ factor.T + diag(diagonal)), in float64, with any batch axes in front."""

    mean: Tensor
    factor: Tensor
    diagonal: Tensor

    @classmethod
    def of(cls, g: Distribution) -> "GaussianForm | None":
        """The form of one of torch's Gaussians over vectors, or None for any other distribution."""
        if isinstance(g, MultivariateNormal):
            return cls(g.loc.double(), g.scale_tril.double(), torch.zeros_like(g.loc, dtype=torch.float64))
        if isinstance(g, LowRankMultivariateNormal):
            return cls(g.loc.double(), g.cov_factor.double(), g.cov_diag.double())
        if isinstance(g, Independent) and isinstance(g.base_dist, Normal) and len(g.event_shape) == 1:
            mean = g.base_dist.loc.double()
            return cls(mean, mean.new_zeros(*mean.shape, 0), g.base_dist.scale.double().square())
        return None

    @property
    def covariance(self) -> Tensor:
        if self.mean.shape[-1] > MAX_DENSE:
            raise ValueError(f"this needs a dense covariance, for which the limit is {MAX_DENSE:,} variables")
        return self.factor @ self.factor.mT + self.diagonal.diag_embed()

    @property
    def variance(self) -> Tensor:
        return self.factor.square().sum(-1) + self.diagonal

    def blocks(self, members: Tensor) -> Tensor:
        """The covariance of each row of `members`. The index d stands for an independent standard normal."""
        padded = torch.cat([self.factor, torch.zeros_like(self.factor[..., :1, :])], -2)  # it may have no columns
        diagonal = pad(self.diagonal, (0, 1), value=1.0)[..., members].diag_embed()
        step = per_chunk(members.shape[1] * padded[..., 0, :].numel(), members.device, 1 << 22)
        products = [(rows := padded[..., members[span], :]) @ rows.mT for span in spans(len(members), step)]
        return torch.cat(products, -3) + diagonal

    def cross_entropy(self, other: "GaussianForm") -> Tensor:
        offset = (self.mean - other.mean)[..., None]
        if not other.factor.shape[-1]:
            spread = (self.variance + offset[..., 0].square()) / other.diagonal
            return (0.5 * (spread + other.diagonal.log()) + LOG_ROOT_TAU).sum(-1)
        root = torch.linalg.cholesky(other.covariance)
        moments = self.covariance + offset @ offset.mT
        trace = torch.cholesky_solve(moments, root).diagonal(dim1=-2, dim2=-1)
        return (0.5 * trace + root.diagonal(dim1=-2, dim2=-1).log() + LOG_ROOT_TAU).sum(-1)


class Equations(NamedTuple):
    """x = offset + slopes . x[parents] + scale * noise, in the data's units and in float64."""

    parents: Tensor
    """(variables, slots), with d in an empty slot."""
    slopes: Tensor
    offset: Tensor
    """(..., variables), batched like the context."""
    scale: Tensor

    @classmethod
    def of(cls, model: Factorisation, context: Tensor | None) -> "Equations | None":
        """The equations of a model whose factors are all linear Gaussians, or None for any other."""
        if not model.is_linear:
            return None
        size, batch = len(model), () if context is None else context.shape[:-1]
        features = model.context_columns(None if context is None else context.reshape(-1, context.shape[-1]))
        parents, slopes, loc, scale = cls.standardised(model, features)
        centre, unit = (pad(tensor[:size].double(), (0, 1), value=1.0) for tensor in (model.loc, model.scale))
        slopes = slopes * unit[:size, None] / unit[parents]
        offset = centre[:size] - (slopes * centre[parents]).sum(1) + unit[:size] * loc
        return cls(parents, slopes, offset.view(*batch, size), (unit[:size] * scale).view(*batch, size))

    @classmethod
    def standardised(cls, model: Factorisation, features: Tensor | None) -> "Equations":
        """The same in standardised units, with one batch axis: the columns of `features`."""
        size = len(model)
        zeros = model.loc.new_zeros(size + 1, 1 if features is None else features.shape[1])
        slots = max(term.slots for term in model.terms)
        equations = []
        for term in model.terms:
            assert isinstance(term.factor, LinearGaussian)
            loc, log_scale = term.factor.loc_and_log_scale(term.given(zeros, features))
            weight = term.factor.loc.weight
            slopes = loc[:, :0] if weight is None else weight[:, 0, : term.slots] * (term.parents < size)
            spare = 0, slots - term.slots
            equations.append((pad(term.parents, spare, value=size), pad(slopes, spare), loc, log_scale.expand_as(loc)))
        position = model.position
        parents, *rest = (torch.cat(field)[position] for field in zip(*equations, strict=True))
        slopes, loc, log_scale = (field.double() for field in rest)
        return cls(parents, slopes, loc.T.contiguous(), log_scale.T.exp().contiguous())

    def entropy(self) -> Tensor:
        return (self.scale.log() + 0.5 + LOG_ROOT_TAU).sum(-1)

    def form(self, order: tuple[int, ...]) -> GaussianForm:
        """The joint Gaussian, given an `order` that puts parents first."""
        size = len(order)
        if size > MAX_DENSE:
            raise ValueError(f"this needs a dense covariance, for which the limit is {MAX_DENSE:,} variables")
        nodes = index(order, self.parents.device)
        position = nodes.argsort()
        columns = pad(position, (0, 1))[self.parents[nodes]]  # an empty slot has no slope
        identity = torch.eye(size, dtype=torch.float64, device=nodes.device)
        system = identity.scatter_add(1, columns, -self.slopes[nodes])
        response = torch.linalg.solve_triangular(system, identity, upper=False)[position][:, position]
        return GaussianForm(
            self.offset @ response.T, response * self.scale[..., None, :], torch.zeros_like(self.offset)
        )

    def cross_entropy_from(self, g: GaussianForm) -> Tensor:
        """h(g, f), where these are the equations of f."""
        members = torch.cat([torch.arange(len(self.parents), device=self.parents.device)[:, None], self.parents], 1)
        contrast = pad(-self.slopes, (1, 0), value=1.0)
        bias = (pad(g.mean, (0, 1))[..., members] * contrast).sum(-1) - self.offset
        variance = (contrast[:, None] @ g.blocks(members) @ contrast[:, :, None])[..., 0, 0]
        return (0.5 * (variance + bias.square()) / self.scale.square() + self.scale.log() + LOG_ROOT_TAU).sum(-1)
