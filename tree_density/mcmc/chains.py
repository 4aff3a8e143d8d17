"""The chains' schedule: explore, tune and refit in turn, and then sample until the verdict is in."""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..randomness import normal, uniform
from ..tensors import per_chunk
from . import hmc
from .convergence import SUPERCHAINS, Mixing
from .recording import Function
from .refit import Map, refitted
from .tape import Tape, taped
from .target import Target

_EXPLORING, _TUNING, _LEAST_LENGTH, _BLOCK = 24, 16, 100, 20  # transitions
_REFITS = 6
_FREE_CELLS = 1 << 15  # for all chains together: about as costly as starting the kernels
_ACCEPTANCE_RATES = 0.8, 0.95  # after a divergence, sampling starts again at the second
_FINEST = 4096  # leapfrogs in a refined trajectory
_ESS_PER_CHAIN = 16  # many chains that never move would otherwise add up to many effective draws
_PATIENCE = 800  # transitions, before chains that do not improve are given up
_HOPELESS = 4000  # transitions that the chains seem to need, for which they are given up sooner
_USUAL_LEAPFROGS = 16  # with longer trajectories, patience runs out sooner
_MOST_CELLS = 1 << 27  # of stored draws; beyond that they are thinned


class Run(NamedTuple):
    points: Tensor
    """(draws, chains, size), unconstrained."""
    statistics: hmc.Transition
    """(draws, chains) each."""
    mixing: Mixing
    wanted: int
    """Effective draws."""
    ending: Literal["mixed", "diverged", "late", "stuck"] = "mixed"


def chain_count(target: Target) -> int:
    """As many as cost little more than one. It must not depend on a timing, or a seed would not fix the draws."""
    if not target.is_batched:
        return 2 * SUPERCHAINS
    device = target.start.device
    affordable = per_chunk(target.potential.cells, device, _FREE_CELLS, least=16)
    return min(1 << affordable.bit_length() - 1, 64 if device.type == "cpu" else 256)


class Chains:
    """Their positions are the `guide`'s noise, where the posterior is near to standard normal."""

    def __init__(self, target: Target, guide: Map, is_late: Callable[[], bool], bar: tqdm) -> None:
        self.target, self.is_late, self.bar, self.count = target, is_late, bar, chain_count(target)
        self.gradients, self.length = 0, math.pi / 2
        self.step = self.ideal_step = min(1.0, 1.5 * guide.frame.size**-0.25)
        self._use(guide, normal(target.start, self.count, guide.frame.size))

    def run(self, draws: int) -> Run:
        self._explore()
        self._warm_up()
        run = self._sample(draws, _LEAST_LENGTH, may_restart=True)
        for rate in _ACCEPTANCE_RATES[1:]:
            if self.is_late() or not run.statistics.diverging.any():
                break
            self._refit(self.guide.inverse(run.points[-_LEAST_LENGTH:].flatten(0, 1)).unflatten(0, (-1, self.count)))
            self._tune(2 * _TUNING, rate)
            # A shorter run could miss the trouble by luck.
            again = self._sample(draws, max(_LEAST_LENGTH, len(run.points)), rate != _ACCEPTANCE_RATES[-1])
            if len(again.points) < _LEAST_LENGTH and self.is_late():
                break
            run = again
        return run

    def points(self, noise: Tensor) -> Tensor:
        return self.guide(noise.flatten(0, -2))[0].view(noise.shape)

    def _use(self, guide: Map, noise: Tensor) -> None:
        def log_density(noise: Tensor) -> Tensor:
            points, log_jacobian = guide(noise)
            return self.target.log_density(points) + log_jacobian

        plain, cells = hmc.Density.of(log_density), self.target.potential.cells

        @functools.cache
        def tapes(width: int) -> list[Function]:
            whole = taped(plain.both, [noise[:width]], [noise[-width:] * 0.9]) if self.target.is_batched else plain.both
            return [whole, whole.only(slice(1, 2)) if isinstance(whole, Tape) else whole]

        def evaluate(position: Tensor, is_partial: bool = False) -> tuple[Tensor, ...]:
            self.gradients += (count := len(position))
            if count == self.count or not self.target.is_batched:
                return tapes(self.count)[is_partial](position)
            # A tape has one shape, and most refinements are for a chain or two.
            width = 2 if count <= 2 and cells * self.count > _FREE_CELLS else self.count
            rows = torch.arange(width, device=position.device) % count
            return tuple(result[:count] for result in tapes(width)[is_partial](position[rows]))

        self.guide, self.density = guide, hmc.Density(evaluate, lambda position: evaluate(position, True)[-1])
        self.state = hmc.State.at(self.density, noise)

    def _advance(
        self, most_leapfrogs: float = math.inf, brakes: Tensor | float = 1.0, refines: bool = False
    ) -> hmc.Transition:
        length = 0 if self.is_late() else min(self.length, most_leapfrogs * self.step)
        steps, leapfrogs = hmc.jittered(self.step, length, self.state.position)
        refinements = int(math.log(_FINEST / leapfrogs, 4)) if refines and length else 0
        self.state, record = hmc.transition(self.density, self.state, steps * brakes, leapfrogs, refinements)
        self.bar.update()
        return record

    def _explore(self) -> None:
        """Seek other modes: half of the chains start at the guide's draws, some wider, and the rest ignore it.

        The superchains then start from the plausible chains that are furthest apart.
        """
        self.bar.set_description("exploring", refresh=False)
        near, eighth, origin = self.count // 2, self.count // 8, self.target.start
        blind = [4 * uniform(origin) - 2 for _ in range(eighth)] + [self.target.prior_draw() for _ in range(2 * eighth)]
        drawn, wider, _ = self.state.position.split([near, eighth, len(blind)])
        noise = torch.cat([drawn, 3 * wider, self.guide.inverse(torch.stack(blind))])
        state = hmc.State.at(self.density, noise)
        for fallback in self.state.position / 4, self.guide.inverse(origin[None]).expand_as(noise).contiguous():
            if not state.is_finite.all():
                state = state.where(state.is_finite, hmc.State.at(self.density, fallback))
        self.state = state
        self._tune(_EXPLORING, _ACCEPTANCE_RATES[0], most_leapfrogs=8, judges=near)
        # A chain far below the others is lost on its way, or in a mode of no weight.
        position, log_density = self.state.position, self.state.log_density.nan_to_num(-math.inf)
        size = position.shape[1]  # the neck of a funnel can be a few nats a latent higher, and have no more weight
        floor = (log_density[:near].median() - 10 - 3 * math.sqrt(size)).maximum(log_density.max() - 30 - 5 * size)
        plausible = position[log_density >= floor]
        distances = torch.cdist(plausible, plausible)
        chosen = [int(distances.sum(1).argmin())]
        while len(chosen) < SUPERCHAINS:
            chosen.append(int(distances[chosen].amin(0).argmax()))
        self.state = hmc.State.at(self.density, plausible[chosen].repeat_interleave(self.count // SUPERCHAINS, 0))

    def _tune(
        self, transitions: int, rate: float, most_leapfrogs: float = math.inf, judges: int | None = None
    ) -> Tensor:
        """Adapt the step to the first `judges` chains, or all, and return the later positions.

        A chain that cannot move at the common step takes shorter ones until it is free.
        """
        brakes, path = torch.ones_like(self.state.position[:, 0]), [self.state.position]
        for number in range(transitions):
            if self.is_late():
                break
            record = self._advance(most_leapfrogs, brakes)
            errors = record.energy_error.where(brakes == 1, math.inf)
            self.step = hmc.adapted_step(self.step, errors[:judges], rate, number)
            brakes = (brakes * torch.where(record.acceptance_rate < 0.01, 0.25, 4.0)).clamp(max=1)
            path.append(self.state.position)
        positions = torch.stack(path[len(path) // 4 :])
        grouped = positions.unflatten(1, (SUPERCHAINS, -1))  # no trajectory could span the gap between two modes
        centred = (grouped - grouped.mean((0, 2), keepdim=True)).flatten(1, 2)
        if judges is None and 0 < (length := hmc.trajectory_length(centred)) < math.inf:
            self.length = length
        return positions

    def _warm_up(self) -> None:
        """Refit the guide to the chains until trajectories are short, or refitting no longer helps."""
        rate, is_improving = _ACCEPTANCE_RATES[0], True
        for number in range(_REFITS + 1):
            self.bar.set_description("warming up", refresh=False)
            positions = self._tune(_TUNING * (2 + number * is_improving), rate, most_leapfrogs=8 << number)
            is_short = self.length / self.step < 2 * (math.pi / 2) / self.ideal_step
            if is_short or not is_improving or number == _REFITS or self.is_late():
                break
            is_improving = self._refit(positions)

    def _refit(self, positions: Tensor) -> bool:
        """Whether the guide is much the better for it."""
        self.bar.set_description("refitting the guide")
        guide, gain, gradients = refitted(self.target, self.guide, self.points(positions), self.is_late)
        self.gradients += gradients
        if guide is not self.guide:
            self._use(guide, guide.inverse(self.points(self.state.position)))
            self.step, self.length = math.sqrt(self.step * self.ideal_step), min(self.length, math.pi)
        return gain > 1.5

    def _sample(self, draws: int, length: int, may_restart: bool) -> Run:
        """Nothing adapts here. If it `may_restart`, it stops at a divergence."""
        self.bar.set_description("sampling", refresh=False)
        wanted, stride = max(draws, _ESS_PER_CHAIN * self.count), 1
        points: list[Tensor] = []
        records: list[hmc.Transition] = []
        diverged = False  # after that the verdict is lost, and a hard edge would make every refinement fail slowly
        while True:
            while len(points) < length and not ((diverged and may_restart) or (len(points) >= 4 and self.is_late())):
                positions = []
                for _ in range(4 if self.is_late() else _BLOCK):
                    passed = [self._advance(refines=not diverged) for _ in range(stride)]
                    records.append(passed[-1]._replace(diverging=torch.stack([r.diverging for r in passed]).any(0)))
                    positions.append(self.state.position)
                    diverged = diverged or bool(records[-1].diverging.any())
                points.extend(self.points(torch.stack(positions)))
            stacked, statistics = torch.stack(points), hmc.Transition(*map(torch.stack, zip(*records, strict=True)))
            run = Run(stacked, statistics, Mixing.of(stacked), wanted)
            shortfall, done = float(run.mixing.shortfall(wanted).max()), stride * len(points)
            self.bar.set_postfix_str(
                f"ESS {float(run.mixing.ess.min()):.0f}, R-hat {float(run.mixing.r_hat.max()):.3f}"
            )
            if shortfall < 1 and len(points) >= length:
                return run
            if self.is_late():
                return run._replace(ending="late")
            if diverged and (may_restart or len(points) >= _PATIENCE):
                return run._replace(ending="diverged")
            # Four times the work should leave a quarter of the shortfall. Noise alone can leave a small one.
            is_long = done * max(1, self.length / self.step / _USUAL_LEAPFROGS) >= _PATIENCE
            is_hopeless = done >= 2 * _LEAST_LENGTH and done * shortfall >= _HOPELESS
            if is_hopeless or (is_long and shortfall >= 2 * _PATIENCE / done):
                earlier = float(Mixing.of(stacked[: len(points) // 4]).shortfall(wanted).max())
                if shortfall >= earlier / 1.5:
                    return run._replace(ending="stuck")
            if stacked.numel() > _MOST_CELLS and len(points) * self.count > 4 * wanted:
                pairs = zip(records[::2], records[1::2], strict=True)
                records = [second._replace(diverging=first.diverging | second.diverging) for first, second in pairs]
                points, stride = points[1::2], 2 * stride
            length = math.ceil(len(points) * min(2, 1.15 * shortfall))
