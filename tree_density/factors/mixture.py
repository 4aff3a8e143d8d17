"""The monotone map that takes a mixture of Gaussians to a standard normal, and its inverse."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import log_ndtr

from ..randomness import normal
from .gaussian import LOG_ROOT_TAU, normal_log_prob
from .softmax import draw_category

_MAX_ITERATIONS, _TRACED_ITERATIONS = 60, 12
_FAR = 8.0  # erfc is 1e-29 here, and slows down as it nears underflow


class Mixture(NamedTuple):
    """(nodes, components, rows) parameters. Its methods take and return (nodes, rows) tensors."""

    log_weight: Tensor
    loc: Tensor
    log_scale: Tensor

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.log_weight + normal_log_prob(value[:, None], self.loc, self.log_scale)).logsumexp(1)

    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        """The log-probability of each interval."""
        sharpness = torch.exp(-math.log(2) / 2 - self.log_scale)
        start, end = (low[:, None] - self.loc) * sharpness, (high[:, None] - self.loc) * sharpness
        # Each component's interval is reflected to its upper tail, where erfc keeps its digits.
        near, far = torch.maximum(start, -end).clamp(-_FAR, _FAR), torch.maximum(end, -start).clamp(max=_FAR)
        mass = (self.log_weight.clamp(min=-20).exp() * (near.erfc() - far.erfc())).sum(1) / 2
        # Beyond that reach, a score still falls with the distance.
        return (mass + 1e-30 / (1 + torch.maximum(low, -high).relu().square())).clamp(min=1e-37).log()

    def sample(self) -> Tensor:
        component = draw_category(self.log_weight)
        loc, log_scale = self.loc.gather(1, component)[:, 0], self.log_scale.gather(1, component)[:, 0]
        return loc + log_scale.exp() * normal(loc)

    def to_noise(self, value: Tensor) -> Tensor:
        """The standard normal value with the same cumulative probability."""
        exact, point = Mixture(*(tensor.double() for tensor in self)), value.double()
        with torch.no_grad():
            below = self.log_weight.exp() * torch.special.ndtr((value[:, None] - self.loc) / self.log_scale.exp())
            sign = torch.where(below.sum(1) > 0.5, -1.0, 1.0).double()
        return (sign * inverse_log_ndtr(exact._mirrored(sign)._log_cdf(sign * point))).to(value.dtype)

    def from_noise(self, noise: Tensor) -> Tensor:
        """The inverse of `to_noise`, found numerically and differentiated implicitly."""
        sign = torch.where(noise > 0, -1.0, 1.0).double()
        lower = Mixture(*(tensor.double() for tensor in self))._mirrored(sign)
        point = sign * noise
        with torch.no_grad():
            root = lower._solve(point, tolerance=torch.finfo(noise.dtype).eps ** 0.6)
        target = log_ndtr(point)

        def equation(value: Tensor) -> tuple[Tensor, Tensor]:
            log_cdf = lower._log_cdf(value)
            return log_cdf - target, lower.log_prob(value) - log_cdf

        if target.requires_grad or lower.loc.requires_grad:
            root = _with_gradients(root, equation)
        return (sign * root).to(noise.dtype)

    def _mirrored(self, sign: Tensor) -> "Mixture":
        # Probabilities near 1 have no digits left, so the upper tail is reflected to the lower.
        return self._replace(loc=self.loc * sign[:, None])

    def _log_cdf(self, value: Tensor) -> Tensor:
        return (self.log_weight + log_ndtr((value[:, None] - self.loc) * torch.exp(-self.log_scale))).logsumexp(1)

    def _logs(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return self._log_cdf(value), self.log_prob(value)

    def _bulk_logs(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """`_logs` for values that are not far out. A CPU vectorises erfc, but not log_ndtr."""
        weight, sharpness = self.log_weight.exp(), (-math.log(2) / 2 - self.log_scale).exp_()
        distance = (self.loc - value[:, None]).mul_(sharpness).clamp_(-2 * _FAR, 2 * _FAR)
        cdf = distance.erfc().mul_(weight).sum(1) / 2
        density = distance.square_().neg_().exp_().mul_(weight).mul_(sharpness).sum(1) / math.pi**0.5
        return cdf.log_(), density.log_()

    def _solve(self, noise: Tensor, tolerance: float) -> Tensor:
        """Newton's method, held inside a shrinking bracket. Finished cells leave the batch."""
        mixture = Mixture(*(tensor.transpose(0, 1).flatten(1)[None] for tensor in self))
        quantiles = mixture.loc + mixture.log_scale.exp() * noise.flatten()
        low, high = quantiles.amin(1), quantiles.amax(1)  # the components' quantiles enclose the mixture's
        value = (mixture.log_weight.exp() * quantiles).sum(1)
        target = log_ndtr(noise).reshape(1, -1)
        result, cells = value[0].clone(), torch.arange(value.numel(), device=value.device)
        last_move = high - low
        is_bulk = value.device.type == "cpu" and not torch.jit.is_tracing() and bool((noise > -_FAR).all())
        for iteration in range(_TRACED_ITERATIONS if torch.jit.is_tracing() else _MAX_ITERATIONS):
            log_cdf, log_density = mixture._bulk_logs(value) if is_bulk else mixture._logs(value)
            error = log_cdf - target
            low, high = torch.where(error < 0, value, low), torch.where(error < 0, high, value)
            step = error * (log_cdf - log_density).exp()
            solved = error.abs() <= tolerance * (1 - target)
            newton = value - step
            trusted = (newton >= low) & (newton <= high) & (solved | (step.abs() < last_move))
            moved = torch.where(trusted, newton, torch.where(solved, value, (low + high) / 2))
            last_move, value = (moved - value).abs() * 0.9, moved
            result[cells] = value[0]
            if torch.jit.is_tracing():  # a trace would freeze which cells are finished, and when
                continue
            if iteration >= 2 if value.device.type == "cpu" else iteration % 12 == 11:  # a GPU must wait
                (left,) = (~solved[0] & (last_move[0] > 0)).nonzero(as_tuple=True)
                if not len(left):
                    break
                mixture = Mixture(*(tensor[..., left] for tensor in mixture))
                cells, value, target, low, high, last_move = (
                    tensor[..., left] for tensor in (cells, value, target, low, high, last_move)
                )
        return result.view_as(noise)


def inverse_log_ndtr(log_cdf: Tensor) -> Tensor:
    """The standard normal quantile of a log-probability, which may be far too small to exponentiate."""

    def equation(z: Tensor) -> tuple[Tensor, Tensor]:
        reached = log_ndtr(z)
        return reached - log_cdf, -0.5 * z.square() - LOG_ROOT_TAU - reached

    with torch.no_grad():
        square = -2 * log_cdf
        for _ in range(3):  # the asymptotic series of the tail, solved for z^2 by iteration
            square = -2 * (log_cdf + LOG_ROOT_TAU) - square.log() - 2 / square + 5 / square.square()
        z = torch.where(log_cdf > -700, torch.special.ndtri(log_cdf.exp()), -square.sqrt())
    return _with_gradients(z, equation) if log_cdf.requires_grad else z


def _with_gradients(root: Tensor, equation: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """Give a root its derivatives. `equation` returns the residual and the logarithm of its slope.

    Newton steps of length zero leave the value alone. One makes first derivatives exact, and two the
    second and third as well.
    """
    for _ in range(2):
        residual, log_slope = equation(root)
        root = root - (residual - residual.detach()) * torch.exp(-log_slope.clamp(-40, 40))
    return root
