"""The guide's density: a Gaussian start, and trainable changes that are measured in that start's own units."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..factors.base import Factor, Given, Shape
from ..factors.gaussian import noise_log_prob
from ..inference.triangular import Arrows
from ..randomness import seeded
from ..structure import Structure
from ..tensors import index
from .covariance import stretched

Tensors = Mapping[str, Tensor]

_FACTOR_UNIT = 0.25
_MOST_LOG_SCALE = 15


class Start(torch.nn.Module):
    """What set-up found, as buffers. The latents outside subsampled plates are the hubs, and then the nodes."""

    sites: Tensor
    """The sites' names and shapes, as JSON."""
    order: Tensor
    """The place of each hub and node in the model's vector of latents."""
    loc: Tensor
    root: Tensor
    """(hubs, hubs): the Cholesky factor of their covariance."""
    scales: Tensor
    effects: Tensor
    """(hubs, nodes): of each whitened hub on each node's mean."""
    arrows: Tensor
    """(2, arrows): children and their parents, among the nodes."""
    slopes: Tensor
    slope_units: Tensor
    directions: Tensor
    duals: Tensor
    stretches: Tensor
    """With `directions` and `duals`, as in a `Covariance`."""
    local_loc: Tensor
    local_scales: Tensor
    local_effects: Tensor

    def __init__(self, buffers: Tensors) -> None:
        super().__init__()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)


class Units(NamedTuple):
    r"""A parameter p is the weight :math:`u \sinh(r p) / r`.

    Near the start, an optimiser's step is a small part of a standard deviation. Far from it, the step is a small
    part of the way already gone, so that any distance takes a number of steps that is only logarithmic in it.
    """

    rate: Tensor
    size: Tensor
    """u / r."""

    @classmethod
    def of(cls, hubs: int, bias: float, like: Tensor) -> "Units":
        """For (1 + hubs, 2, latents) weights: a bias and each hub's effect, on the mean and on the log-scale."""
        # An optimiser's jitter costs a little for every weight, so many hubs get small units.
        unit, rate = like.new_full((1 + hubs, 2, 1), bias * min(0.6, 1 / max(hubs, 1))), like.new_full((1, 2, 1), 2.0)
        rate = rate.repeat(1 + hubs, 1, 1)
        unit[0], rate[0, 1] = bias, 0.5  # a log-scale is logarithmic already
        return cls(rate, unit / rate)

    def weights(self, parameters: Tensor) -> Tensor:
        return (self.rate * parameters).sinh() * self.size

    def parameters(self, weights: Tensor) -> Tensor:
        return (weights / self.size).nan_to_num(0).asinh() / self.rate


class Draw(NamedTuple):
    value: Tensor
    log_density: Tensor
    score: Tensor | None
    """Zero, with the gradient of the log-density at a fixed value, whose mean is zero too."""


class Frame:
    """Maps (rows, size) noise to latents, under named parameters that start at zero.

    The hubs come first: each has a mean and a log-scale that are linear in the noise of the earlier ones.
    Each node has a mean that is linear in its parents and the hubs, and a log-scale that is linear in the hubs.
    With a `family`, its factors first reshape each latent's noise. Local latents are nodes with no arrows.
    """

    def __init__(self, start: Start, family: type[Factor] | None) -> None:
        self.start, self.size, self.hubs, like = start, len(start.loc), len(start.root), start.loc
        self.nodes, self.position = self.size - self.hubs, start.order.argsort()
        self.arrows = Arrows(self.nodes, *start.arrows.cpu().numpy(), like.device)  # type: ignore[call-arg]
        self.log_determinant = float(start.root.diagonal().double().log().sum() + start.scales.double().log().sum())
        self.node_units, self.hub_units = Units.of(self.hubs, 0.5, like), Units.of(self.hubs, 1.0, like)
        is_earlier = like.new_ones(1 + self.hubs, self.hubs).triu()[:, None]
        self.hub_units = self.hub_units._replace(size=self.hub_units.size * is_earlier)
        shapes: dict[str, tuple[int, ...]] = {
            "hub_weights": (1 + self.hubs, 2, self.hubs),
            "node_weights": (1 + self.hubs, 2, self.nodes),
            "local_weights": (1 + self.hubs, 2, len(start.local_loc)),
            "slope_changes": (len(self.arrows),),
            "stretch_changes": (len(start.stretches),),
        }
        self.factor = None
        if family is not None and self.size:
            inputs, levels = self._readers.shape[1], torch.zeros(self.size, dtype=torch.long, device="cpu")
            with seeded(0), torch.device("cpu"):
                self.factor = family(Shape(self.size, inputs, inputs, levels[:, None][:, :0], levels))
            self.factor.to(like.device, like.dtype).requires_grad_(False)
            shapes |= {_key(name): tuple(tensor.shape) for name, tensor in self.factor.named_parameters()}
        self.shapes = {name: shape for name, shape in shapes.items() if math.prod(shape)}

    def structure(self, names: list[str]) -> Structure:
        order = self.start.order.tolist()
        parents = {latent: order[: min(place, self.hubs)] for place, latent in enumerate(order)}
        for child, parent in self.start.order[self.hubs + self.start.arrows].T.tolist():
            parents[child].append(parent)
        return Structure([sorted(parents[latent]) for latent in range(self.size)], names)

    def draw(self, parameters: Tensors, noise: Tensor, with_score: bool = False) -> Draw:
        """`noise` is in the frame's own order: the hubs, and then the nodes."""
        start = self.start
        if self.factor is None:
            shaped, log_density = noise, noise_log_prob(noise)
        else:
            factor, given = self._factor(parameters), self._given(noise)
            shaped = factor.from_noise(noise.T, given).T
            log_density, with_score = factor.log_prob(shaped.T, given).sum(0), False
        values, scores, hubs = [], [], shaped[:, : self.hubs]
        centred = hubs
        if self.hubs:
            weights = self.hub_units.weights(parameters["hub_weights"])
            shift, log_scale = _linear(weights, hubs)
            hubs = torch.addcmul(shift, growth := log_scale.exp(), hubs)
            centred = hubs - weights[0, 0]
            values.append(hubs @ start.root.T)
            log_density = log_density - log_scale.sum(1)
            if with_score:
                scores.append(_score(shift, log_scale, growth, noise[:, : self.hubs]))
        if self.nodes:
            shift, log_scale = _linear(self.node_units.weights(parameters["node_weights"]), centred)
            offset = start.scales * torch.addcmul(shift, growth := log_scale.exp(), shaped[:, self.hubs :])
            offset = torch.addmm(offset, hubs, start.effects) if self.hubs else offset
            slopes, stretches = self._slopes(parameters), self._stretches(parameters)
            nodes = self.arrows.solve(slopes, offset.T)
            values.append(stretched(nodes, start.directions, start.duals, stretches).T)
            log_density = log_density - log_scale.sum(1)
            log_density = log_density - stretches.sum() if len(stretches) else log_density
            if with_score:
                scores.append(_score(shift, log_scale, growth, noise[:, self.hubs :]))
            if with_score and len(self.arrows):
                pull = noise[:, self.hubs :] / (growth.detach() * start.scales)
                scores.append(slopes @ self.arrows.products(pull.T, nodes.detach()))
        deviations = torch.cat(values, 1) if len(values) > 1 else values[0] if values else noise
        value = start.loc + deviations.gather(1, self.position.expand(len(noise), -1))
        score = sum(scores[1:], scores[0]) if scores else None
        return Draw(value, log_density - self.log_determinant, None if score is None else score - score.detach())

    def noise(self, parameters: Tensors, value: Tensor) -> Tensor:
        """The inverse of `draw`. What is parallel there is sequential here: one pass for each hub."""
        start, (hubs, centred) = self.start, self._whitened_hubs(parameters, value)
        shaped = hubs[:, :0]
        columns = self.hub_units.weights(parameters["hub_weights"]).split(1, 2) if self.hubs else ()
        for done, (hub, weights) in enumerate(zip(hubs.split(1, 1), columns, strict=False)):
            shift, log_scale = _linear(weights[: 1 + done], shaped)
            shaped = torch.cat([shaped, (hub - shift) / log_scale.exp()], 1)
        if self.nodes:
            nodes = (value - start.loc)[:, start.order[self.hubs :]].T
            nodes = stretched(nodes, start.directions, start.duals, -self._stretches(parameters))
            residual = (nodes - self.arrows.apply(self._slopes(parameters), nodes)).T - hubs @ start.effects
            shift, log_scale = _linear(self.node_units.weights(parameters["node_weights"]), centred)
            shaped = torch.cat([shaped, (residual / start.scales - shift) * torch.exp(-log_scale)], 1)
        noise = shaped
        for _ in range(0 if self.factor is None else self.hubs + self.arrows.depths.max(initial=0) + 1):
            previous, noise = noise, self._factor(parameters).to_noise(shaped.T, self._given(noise)).T
            if torch.equal(noise, previous):
                break
        return noise

    def locals_given(self, parameters: Tensors, value: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The (rows, chosen) means and scales of some local latents, given the (rows, size) others."""
        start, (hubs, centred) = self.start, self._whitened_hubs(parameters, value)
        shift, log_scale = _linear(self.node_units.weights(parameters["local_weights"][:, :, chosen]), centred)
        scales = start.local_scales[chosen]
        mean = start.local_loc[chosen] + hubs @ start.local_effects[:, chosen] + scales * shift
        return mean, (scales * log_scale.exp()).expand_as(mean)

    def _whitened_hubs(self, parameters: Tensors, value: Tensor) -> tuple[Tensor, Tensor]:
        """From the start, and from where they have moved to. The second stay small however far that is."""
        places = self.start.order[: self.hubs]
        hubs = value[:, places] - self.start.loc[places]
        if not self.hubs:
            return hubs, hubs
        hubs = torch.linalg.solve_triangular(self.start.root.T, hubs, upper=True, left=False)
        return hubs, hubs - self.hub_units.weights(parameters["hub_weights"])[0, 0]

    def _slopes(self, parameters: Tensors) -> Tensor:
        start = self.start
        return (
            start.slopes.addcmul(start.slope_units, parameters["slope_changes"]) if len(self.arrows) else start.slopes
        )

    def _stretches(self, parameters: Tensors) -> Tensor:
        stretches = self.start.stretches
        return stretches + parameters["stretch_changes"] if "stretch_changes" in self.shapes else stretches

    def _factor(self, parameters: Tensors) -> Factor:
        assert self.factor is not None
        named = self.factor.named_parameters()
        return self.factor.view(
            {name: first.add(parameters.get(_key(name), 0), alpha=_FACTOR_UNIT) for name, first in named}
        )

    def _given(self, noise: Tensor) -> Given:
        """Each latent's factor reads the noise of its parents, so that all of them can be drawn at once."""
        columns = pad(noise.T, (0, 0, 0, 1))
        return Given(columns[self._readers], columns.new_empty(self.size, 0, len(noise)))

    @cached_property
    def _readers(self) -> Tensor:
        """(size, hubs + slots): each latent's hubs and parents. An empty slot holds `size`."""
        children, parents = self.start.arrows.cpu().numpy() + self.hubs
        hubs, by_child = np.arange(self.hubs), children.argsort(kind="stable")
        readers = np.full((self.size, self.hubs + max(1, self.arrows.max_parents)), self.size)
        readers[:, hubs] = np.where(hubs < np.arange(self.size)[:, None], hubs, self.size)
        children, parents = children[by_child], parents[by_child]
        readers[children, self.hubs + np.arange(len(children)) - children.searchsorted(children)] = parents
        return index(readers, self.start.loc.device)


def _key(name: str) -> str:
    return "factor_" + name.replace(".", "_")


def _linear(weights: Tensor, hubs: Tensor) -> tuple[Tensor, Tensor]:
    """The shifts and log-scales, which broadcast to (rows, latents)."""
    both = torch.addmm(weights[0].flatten(), hubs, weights[1:].flatten(1)) if hubs.shape[1] else weights.flatten(1)
    shift, log_scale = both.chunk(2, 1)
    return shift, log_scale.clamp(-_MOST_LOG_SCALE, _MOST_LOG_SCALE)


def _score(shift: Tensor, log_scale: Tensor, growth: Tensor, noise: Tensor) -> Tensor:
    """Its gradient is that of a Gaussian's log-density in its mean and log-scale, at a fixed value."""
    return torch.addcmul(shift * (noise / growth.detach()), log_scale, noise.square() - 1).sum(1)
