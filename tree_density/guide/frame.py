"""The guide's density: a Gaussian start, and trainable corrections measured in that start's own units."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..factors.base import Factor, Given, Shape
from ..factors.gaussian import noise_log_prob
from ..inference.affine import AffineSweep
from ..randomness import seeded
from ..structure import Structure
from ..tensors import index
from .discovery import Skeleton
from .gaussian import Gaussian

MAX_DENSE = 4096


def pack(q: Gaussian) -> Tensor:
    """Everything fixed about a guide as one float vector, which Pyro's parameter store can hold."""
    rest, position = q.rest.cpu().numpy(), np.empty(len(q.loc), np.int64)
    position[rest] = np.arange(len(rest))
    slots = max(1, q.skeleton.arrows.max_parents)
    if slots > 1 and len(rest) > MAX_DENSE:
        raise ValueError(f"beyond {MAX_DENSE:,} latents, the structure must be a tree and its hubs")
    parents = np.repeat(np.arange(len(rest))[:, None], slots, 1)  # an empty slot holds the node itself
    parents[:, 0] = q.sweep.parent
    for node in range(len(rest) if slots > 1 else 0):
        others = [p for p in position[list(q.skeleton.arrows.parents[rest[node]])] if p != parents[node, 0]]
        parents[node, 1 : 1 + len(others)] = others
    effects = q.response @ q.root
    spread = (q.sweep(q.slope.square(), q.scale.square()) + effects.square().sum(1, keepdim=True)).sqrt()
    whole = [np.array([len(q.loc), len(q.hubs), slots]), q.skeleton.hubs, rest, parents.ravel(), q.depth]
    tensors = [q.loc, q.root, q.scale, q.slope, spread, (effects - q.slope * effects[q.parent]).T]
    return torch.cat([q.loc.new_tensor(np.concatenate(whole)), *(tensor.flatten() for tensor in tensors)])


class Draw(NamedTuple):
    value: Tensor
    log_density: Tensor
    score: Tensor | None
    """Zero, with the gradient of the log-density at a fixed value, whose mean is zero too."""


class Frame:
    """Maps (rows, size) noise to latents, under a flat vector of corrections that starts at zero.

    The hubs come first: each has a mean and a log-scale that are linear in the noise of the earlier ones.
    Every other latent has a mean that is linear in its parent and the hubs, and a log-scale that is linear
    in the hubs. With a `family`, its factors first reshape each latent's noise.
    """

    def __init__(self, packed: Tensor, family: type[Factor] | None) -> None:
        self.packed, data = packed, packed.detach()
        self.size, self.hubs, self.slots = size, hubs, slots = [int(number) for number in data[:3].tolist()]
        rest = size - hubs
        sizes = [3, size, rest * slots, rest, size, hubs * hubs, rest, rest, rest, hubs * rest]
        _, order, parents, depth, self.loc, root, self.scale, self.slope, spread, effects = data.split(sizes)
        self.order, self.parents = order.long(), parents.long().view(rest, slots)
        self.position = self.order.argsort()
        self.root, self.effects = root.view(hubs, hubs), effects.view(hubs, rest)
        self.sweep = AffineSweep(self.parents[:, 0].cpu().numpy(), depth.long().cpu().numpy())
        self.depth = int(depth.max()) if rest else 0

        # In these units an optimiser's jitter costs about the same in every block of parameters.
        is_arrow = self.parents != torch.arange(rest, device=data.device)[:, None]
        self.slope_unit = (0.3 * is_arrow * self.scale[:, None] / spread[self.parents]).T
        self.slope = pad(self.slope[None], (0, 0, 0, slots - 1))
        self.feature_unit = 0.3 / math.sqrt(max(hubs, 1))
        earlier = torch.ones_like(self.root).triu(1) * (1.5 / math.sqrt(max(hubs, 1)))
        # The few hubs of a large model can be far narrower than the distance that they must travel.
        ones = torch.ones_like(self.root[:1])
        biases = torch.cat([ones * math.sqrt(size / max(hubs, 1)), ones], 1)
        self.hub_unit = torch.cat([biases, earlier.repeat(1, 2)])
        self.log_determinant = float(self.root.diagonal().log().sum() + self.scale.double().log().sum())
        self.sizes = [self.hub_unit.numel(), 2 * rest, 2 * hubs * rest, slots * rest]
        self.factor = None
        if family is not None:
            levels = torch.zeros(size, dtype=torch.long, device="cpu")
            with seeded(0), torch.device("cpu"):
                self.factor = family(Shape(size, hubs + slots, hubs + slots, levels.view(size, 1)[:, :0], levels))
            self.factor.to(data.device, data.dtype)
            self.sizes += [parameter.numel() for parameter in self.factor.parameters()]

    @cached_property
    def skeleton(self) -> Skeleton:
        order = self.order.tolist()
        arrows: list[tuple[int, ...]] = [()] * self.size
        for node, parents in enumerate(self.parents.tolist()):
            arrows[order[self.hubs + node]] = tuple(order[self.hubs + parent] for parent in parents if parent != node)
        return Skeleton(np.array(order[: self.hubs], dtype=np.int64), Structure(arrows))

    def draw(self, raw: Tensor, noise: Tensor, with_score: bool = False) -> Draw:
        """`noise` is in the frame's own order: the hubs, and then the rest."""
        segments = raw.split(self.sizes)
        if self.factor is None:
            shaped, log_density = noise, noise_log_prob(noise)
        else:
            factor, given = self._factor(segments), self._given(noise)
            shaped = factor.from_noise(noise.T, given).T
            log_density, with_score = factor.log_prob(shaped.T, given).sum(0), False
        values, score, hubs = [], None, shaped[:, :0]
        if self.hubs:
            shift, stretch = self._hub_corrections(segments, shaped[:, : self.hubs])
            hubs = torch.addcmul(shift, growth := stretch.exp(), shaped[:, : self.hubs])
            values.append(hubs @ self.root.T)
            log_density = log_density - stretch.sum(1)
            if with_score:
                score = _score(shift, stretch, growth, noise[:, : self.hubs])
        if self.hubs < self.size:
            shift, stretch = self._corrections(segments, hubs)
            offset = self.scale * torch.addcmul(shift, growth := stretch.exp(), shaped[:, self.hubs :])
            tilt = segments[3].view_as(self.slope) * self.slope_unit
            values.append(
                self._solve(self.slope + tilt, torch.addmm(offset, hubs, self.effects) if self.hubs else offset)
            )
            log_density = log_density - stretch.sum(1)
            if with_score:
                pull = self._from_parents(tilt, values[-1].detach())
                rest = _score(torch.addcdiv(shift, pull, self.scale), stretch, growth, noise[:, self.hubs :])
                score = rest if score is None else score + rest
        centred = torch.cat(values, 1) if len(values) > 1 else values[0]
        value = self.loc + centred.gather(1, self.position.expand(len(noise), -1))
        return Draw(value, log_density - self.log_determinant, None if score is None else score - score.detach())

    def noise(self, raw: Tensor, value: Tensor) -> Tensor:
        """The inverse of `draw`. What is parallel there is sequential here: one pass for each hub."""
        segments, centred = raw.split(self.sizes), (value - self.loc)[:, self.order]
        hubs = torch.linalg.solve_triangular(self.root.T, centred[:, : self.hubs], upper=True, left=False)
        shaped = torch.zeros_like(hubs)
        for done in range(self.hubs):
            shift, stretch = self._hub_corrections(segments, shaped)
            shaped = torch.cat([((hubs - shift) * torch.exp(-stretch))[:, : done + 1], shaped[:, done + 1 :]], 1)
        shift, stretch = self._corrections(segments, hubs)
        rest, slope = centred[:, self.hubs :], self.slope + segments[3].view_as(self.slope) * self.slope_unit
        residual = (rest - self._from_parents(slope, rest) - hubs @ self.effects) / self.scale
        noise = shaped = torch.cat([shaped, (residual - shift) * torch.exp(-stretch)], 1)
        for _ in range(0 if self.factor is None else self.hubs + self.depth + 1):
            previous, noise = noise, self._factor(segments).to_noise(shaped.T, self._given(noise)).T
            if torch.equal(noise, previous):
                break
        return noise

    def _hub_corrections(self, segments: tuple[Tensor, ...], noise: Tensor) -> tuple[Tensor, ...]:
        bias, weight = (segments[0].view_as(self.hub_unit) * self.hub_unit).split([1, self.hubs])
        shift, stretch = torch.addmm(bias, noise, weight).chunk(2, 1) if self.hubs else (noise, noise)
        return shift, stretch.clamp(-15, 15)

    def _corrections(self, segments: tuple[Tensor, ...], hubs: Tensor) -> tuple[Tensor, ...]:
        weight = segments[2].view(self.hubs, len(segments[1]))
        both = torch.addmm(segments[1], hubs, weight, beta=0.5, alpha=self.feature_unit)
        shift, stretch = both.view(len(hubs), 2, self.size - self.hubs).unbind(1)
        return shift, stretch

    def _from_parents(self, slope: Tensor, values: Tensor) -> Tensor:
        gathered = values.gather(1, self.parents.T.reshape(1, -1).expand(len(values), -1))
        return gathered * slope if self.slots == 1 else (gathered.view(len(values), *slope.shape) * slope).sum(1)

    def _solve(self, slope: Tensor, offset: Tensor) -> Tensor:
        if self.slots == 1:
            return self.sweep(slope.T, offset.T).T
        system = torch.eye(len(self.parents), dtype=slope.dtype, device=slope.device).scatter_add(
            1, self.parents, -slope.T
        )
        return torch.linalg.solve(system, offset.T).T

    def _factor(self, segments: tuple[Tensor, ...]) -> Factor:
        assert self.factor is not None
        named = zip(self.factor.named_parameters(), segments[4:], strict=True)
        return self.factor.view(
            {name: start.detach().add(change.view_as(start), alpha=0.25) for (name, start), change in named}
        )

    def _given(self, noise: Tensor) -> Given:
        """Each latent's factor reads the noise of its parents, so that all of them can be drawn at once."""
        columns = pad(noise.T, (0, 0, 0, 1))
        return Given(columns[self._readers], columns.new_empty(self.size, 0, len(noise)))

    @cached_property
    def _readers(self) -> Tensor:
        nodes = index(np.arange(self.size), self.loc.device)[:, None]
        hubs = nodes[: self.hubs].T.expand(self.size, -1)
        parents = torch.cat([nodes[: self.hubs].expand(-1, self.slots), self.parents + self.hubs])
        return torch.cat([hubs.where(hubs < nodes, self.size), parents.where(parents != nodes, self.size)], 1)


def _score(shift: Tensor, stretch: Tensor, growth: Tensor, noise: Tensor) -> Tensor:
    """Its gradient is that of a Gaussian's log-density in its mean and log-scale, at a fixed value."""
    return torch.addcmul(shift * (noise / growth.detach()), stretch, noise.square() - 1).sum(1)
