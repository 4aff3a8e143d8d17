"""Hamiltonian Monte Carlo with a unit mass, for many chains in step: pure functions of a batched log-density."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..randomness import generator, normal, uniform

_UNSTABLE, _DIVERGENCE = 20, 1000  # nats of energy error; the second is Stan's
_MOST_LEAPFROGS = 256
_INSTABILITY_COST = 10  # rejections


class Density(NamedTuple):
    """Functions of (chains, size) positions."""

    both: Callable[[Tensor], tuple[Tensor, ...]]
    """Their (chains,) log-densities, and the gradients of those."""
    gradient: Callable[[Tensor], Tensor]
    """It can cost much less alone, and is all that a trajectory needs until its end."""

    @classmethod
    def of(cls, log_density: Callable[[Tensor], Tensor]) -> "Density":
        def both(position: Tensor) -> tuple[Tensor, Tensor]:
            with torch.enable_grad():
                values = log_density(position := position.detach().requires_grad_())
                if not values.requires_grad:
                    return values, torch.zeros_like(position)
                return values.detach(), torch.autograd.grad(values, position, torch.ones_like(values))[0]

        return cls(both, lambda position: both(position)[1])


class State(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor

    @classmethod
    def at(cls, density: Density, position: Tensor) -> "State":
        return cls(position, *density.both(position))

    @property
    def is_finite(self) -> Tensor:
        return (self.log_density + self.gradient.sum(1)).isfinite()

    def where(self, is_kept: Tensor, other: "State") -> "State":
        pairs = zip(self, other, strict=True)
        return State(*(a.where(is_kept[:, None] if a.dim() == 2 else is_kept, b) for a, b in pairs))


class Transition(NamedTuple):
    """(chains,) statistics, under ArviZ's names."""

    acceptance_rate: Tensor
    diverging: Tensor
    energy: Tensor
    energy_error: Tensor
    n_steps: Tensor
    step_size: Tensor


def leapfrog(
    density: Density, state: State, momentum: Tensor, steps: Tensor, count: int
) -> tuple[State, Tensor, Tensor]:
    """Where `count` steps end, the momentum there, and the energy error."""
    step, energy = steps[:, None], _energy(state, momentum)
    momentum = momentum.addcmul(step, state.gradient, value=0.5)
    position = state.position.addcmul(step, momentum)
    for _ in range(count - 1):
        position.addcmul_(step, momentum.addcmul_(step, density.gradient(position)))
    state = State.at(density, position)
    momentum.addcmul_(step, state.gradient, value=0.5)
    return state, momentum, (_energy(state, momentum) - energy).nan_to_num(math.inf, math.inf, math.inf)


def transition(
    density: Density, state: State, steps: Tensor, count: int, refinements: int = 0
) -> tuple[State, Transition]:
    """One trajectory for each chain, with its own step size, and the Metropolis test.

    An unstable trajectory is taken again in steps a quarter as long, up to `refinements` times, so that a chain can
    enter a funnel's neck and leave it. For detailed balance, the way back must be unstable at each longer step too,
    as in delayed rejection (Modi, Barnett and Carpenter, 2024).
    """
    momentum = normal(state.position)
    proposal, _, error = leapfrog(density, state, momentum, steps, count)
    is_reversible, splits = torch.ones_like(error, dtype=torch.bool), torch.ones_like(error, dtype=torch.long)
    for level in range(1, refinements + 1):
        if not len(chains := (error.abs() > _UNSTABLE).nonzero()[:, 0]):
            break
        start, step, splits[chains] = State(*(field[chains] for field in state)), steps[chains], 4**level
        end, last, error[chains] = leapfrog(density, start, momentum[chains], step / 4**level, count * 4**level)
        proposal = State(*(field.index_copy(0, chains, new) for field, new in zip(proposal, end, strict=True)))
        is_reversible[chains] = error[chains].abs() <= _UNSTABLE
        for longer in range(level):
            if is_reversible[chains].any():
                back = leapfrog(density, end, -last, step / 4**longer, count * 4**longer)[2]
                is_reversible[chains] &= back.abs() > _UNSTABLE
    acceptance, energy = (-error).clamp(max=0).exp() * is_reversible, _energy(state, momentum)
    is_taken = uniform(acceptance) < acceptance
    energy = energy + error.where(is_taken, 0)
    return proposal.where(is_taken, state), Transition(
        acceptance, error > _DIVERGENCE, energy, error, count * splits, steps / splits
    )


def _energy(state: State, momentum: Tensor) -> Tensor:
    return momentum.square().sum(1) / 2 - state.log_density


def jittered(step: float, length: float, like: Tensor) -> tuple[Tensor, int]:
    """A step size for each chain, and a common number of leapfrogs. Both vary, so that no orbit is periodic."""
    share, rounding = torch.rand(2, device="cpu", generator=generator("cpu")).tolist()
    leapfrogs = int(min(length / step, _MOST_LEAPFROGS) * (0.5 + share) + rounding)
    return step * (0.8 + 0.4 * uniform(like, len(like))), max(1, leapfrogs)


def adapted_step(step: float, errors: Tensor, target: float, number: int) -> float:
    """Robbins and Monro's update from the energy errors of transition `number`, which with many chains tell much."""
    rejection, is_stable = -(-errors.clamp(min=0)).expm1(), errors < _UNSTABLE
    typical, unstable = float(rejection[is_stable].mean().nan_to_num(1)), 1 - float(is_stable.double().mean())
    # Refining an unstable trajectory keeps all the chains waiting. But at a hard edge, no step is short enough.
    excess = typical + _INSTABILITY_COST * unstable * (typical > (1 - target) / 10) - (1 - target)
    if errors.abs().kthvalue(1 + len(errors) // 4).values < (1 - target) / 40:
        excess = -abs(excess)  # the steps are all but exact, so any rejections are from jumps in the density
    return step * math.exp(max(-1, -excess / math.sqrt((1 - target) * (1 + number))))


def trajectory_length(centred: Tensor) -> float:
    r"""From centred (draws, chains, size): a quarter of the period in the widest direction, :math:`\pi \sigma / 2`.

    On a Gaussian, that makes both the position there and its square independent of their last values. Half of the
    chains find the principal axis and the others measure it, since among many axes one is always wide by chance.
    """
    finding, measuring = (half.flatten(0, 1) for half in centred.chunk(2, 1))
    variances = centred.square().mean((0, 1))
    axis = variances - variances.median() + 1e-3 * normal(variances)
    for _ in range(10):
        axis = torch.nn.functional.normalize(finding @ axis @ finding, dim=0)
    return math.pi / 2 * float((measuring @ axis).square().mean().maximum(variances.max()).sqrt())
