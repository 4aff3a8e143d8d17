r"""Refitting a guide to draws from the posterior and the gradients there, by the Fisher divergence.

If the guide maps noise :math:`\epsilon` to the latents, and p is the posterior's density for that noise, then

.. math:: D = E_p \| \nabla \log p(\epsilon) + \epsilon \|^2

is zero only where p is standard normal. It has no noise at an exact fit, so few draws are enough, and it weighs most
the places where leapfrog steps would fail (Seyboldt, Carlson and Carpenter's nutpie does the same).
"""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..factors.gaussian import noise_log_prob
from ..fitting.train import Adam
from ..guide.covariance import Covariance
from ..guide.curvature import Curvature
from ..guide.factorise import factorise
from ..guide.frame import Frame, Start, Tensors
from ..guide.gaussian import Gaussian
from ..guide.setup import start_buffers
from ..randomness import generator
from ..tensors import per_chunk
from .hmc import Density
from .tape import taped
from .target import Target

_STEPS, _CHECK_EVERY, _RATE = 400, 40, 0.04
_MOST_DRAWS = 2048
_CHANCE = 20  # what a squared correlation times the number of draws can reach by chance, as they are dependent


class Map(NamedTuple):
    """A guide, as a bijection from (rows, size) noise to unconstrained latents."""

    frame: Frame
    weights: Tensor
    """The frame's parameters, as one vector."""

    @classmethod
    def of(cls, buffers: Tensors) -> "Map":
        frame = Frame(Start(buffers), None)
        return cls(frame, frame.start.loc.new_zeros(sum(map(math.prod, frame.shapes.values()))))

    @property
    def parameters(self) -> Tensors:
        shapes = self.frame.shapes
        parts = self.weights.split([math.prod(shape) for shape in shapes.values()])
        return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    def __call__(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The latents, and the log-Jacobian."""
        value, log_density, _ = self.frame.draw(self.parameters, noise)
        return value, noise_log_prob(noise) - log_density

    def inverse(self, points: Tensor) -> Tensor:
        return self.frame.noise(self.parameters, points)


def fisher_divergence(guide: Map, points: Tensor, scores: Tensor) -> Tensor:
    """Its term at each point, where `scores` is the gradient of the posterior's log-density."""
    is_training = guide.weights.requires_grad
    with torch.enable_grad():
        noise = guide.inverse(points).requires_grad_()
        value, log_guide, _ = guide.frame.draw(guide.parameters, noise)
        (residual,) = torch.autograd.grad((value * scores).sum() - log_guide.sum(), noise, create_graph=is_training)
        return residual.square().sum(1)


def loss(guide: Map, points: Tensor, scores: Tensor) -> float:
    return float(fisher_divergence(guide, points, scores).mean().nan_to_num(math.inf, math.inf))


def trained(guide: Map, data: tuple[Tensor, ...], held_out: tuple[Tensor, ...], is_late: Callable[[], bool]) -> Map:
    """The guide after Adam's steps on `data`, as it was when best on `held_out`. Each is points and scores."""

    def ascent(weights: Tensor, points: Tensor, scores: Tensor) -> tuple[Tensor]:
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            # The logarithm gives every batch the same say, however wild one of its draws is.
            objective = -fisher_divergence(guide._replace(weights=weights), points, scores).mean().log()
            return (torch.autograd.grad(objective, weights)[0].nan_to_num(0, 0, 0),)

    def batch() -> list[Tensor]:
        device, size = data[0].device, max(16, min(256, 16_384 // guide.frame.size))
        rows = torch.randint(len(data[0]), (size,), device=device, generator=generator(device))
        return [tensor[rows] for tensor in data]

    gradient = taped(ascent, [guide.weights, *batch()], [guide.weights + 0.01, *batch()])
    adam, rate, best, record = Adam(guide.weights), _RATE, guide, loss(guide, *held_out)
    for step in range(1, _STEPS + 1):
        if is_late():
            break
        adam.step(gradient(adam.current, *batch())[0], rate)
        if step % _CHECK_EVERY == 0:
            candidate = guide._replace(weights=adam.average.clone())
            value, previous = loss(candidate, *held_out), record
            if value < record:
                best, record = candidate, value
            if not value < 0.95 * previous and (rate := rate / 3) < _RATE / 5:
                break
    return best


def scales_first(hubs: Tensor, points: Tensor, scores: Tensor) -> Tensor:
    """The hubs, by how much each changes the size of other latents' gradients. One can scale only those after it."""
    sizes = (scores.abs() + 1e-2 * scores.abs().median(0).values).log()
    a, b = (normalize(columns - columns.mean(0), dim=0).nan_to_num(0) for columns in (points[:, hubs], sizes))
    shared = (a.T @ b).square().scatter(1, hubs[:, None], 0)
    return hubs[(shared - _CHANCE / len(points)).relu().sum(1).argsort(descending=True, stable=True)]


def restructured(target: Target, guide: Map, points: Tensor, scores: Tensor) -> Map:
    """A Gaussian guide with the same hubs, whose arrows come from the Hessian where the draws are."""
    start, points, scores = guide.frame.start, points.double(), scores.double()
    hubs, nodes = start.order.split([guide.frame.hubs, guide.frame.nodes])
    hubs, loc = scales_first(hubs, points, scores), points.mean(0)
    centred = points - loc
    covariance = centred[:, hubs].T @ centred[:, hubs] / len(points)
    root = torch.linalg.cholesky(covariance + 1e-9 * covariance.diagonal().diag())
    whitened = torch.linalg.solve_triangular(root.T, centred[:, hubs], upper=True, left=False)
    unit = loc.index_copy(0, hubs, root.diagonal()).index_copy(0, nodes, start.scales.double())
    sparse = Covariance.diagonal(unit[nodes])
    if len(nodes):
        central = points[whitened.square().sum(1).argsort()[:2]]
        sparse = factorise(Curvature(target.potential, central, 0, unit).among(nodes), unit[nodes], "auto")
    # A Newton step takes each draw's nodes to about their mean given its hubs, which removes most of the noise.
    means = centred[:, nodes].T + sparse.root(sparse.root_transposed(scores[:, nodes].T))
    response = torch.linalg.solve_triangular(root, means @ whitened / len(points), upper=False, left=False)
    # The best covariance for the hubs is the geometric mean of theirs and of the inverse of their gradients'.
    pulls = (scores[:, hubs] + scores[:, nodes] @ response) @ root
    spectrum, axes = torch.linalg.eigh(pulls.T @ pulls / len(points))
    root = root @ torch.linalg.cholesky(axes * spectrum.clamp(min=1e-4).rsqrt() @ axes.T)
    q = Gaussian(loc.index_add(0, nodes, means.mean(1)), hubs, nodes, root, response, sparse, False)
    return Map.of(start_buffers(q, target.sites, start.loc))


def refitted(target: Target, guide: Map, draws: Tensor, is_late: Callable[[], bool]) -> tuple[Map, float, int]:
    """From (draws, chains, size): the best guide, by what factor it lowers the divergence, and the gradients spent."""
    draws = draws[:: math.ceil(draws.shape[:2].numel() / _MOST_DRAWS)]
    points = draws.transpose(0, 1).flatten(0, 1)
    chunks = points.split(per_chunk(target.potential.cells, points.device))
    scores = torch.cat([Density.of(target.log_density).gradient(chunk) for chunk in chunks]).nan_to_num(0, 0, 0)
    is_held = torch.arange(len(points), device=points.device) // len(draws) % 4 == 0  # whole chains
    data, held_out = (points[~is_held], scores[~is_held]), (points[is_held], scores[is_held])
    before = loss(guide, *held_out)
    start = guide
    with contextlib.suppress(torch.linalg.LinAlgError):  # the chains have not moved
        other = restructured(target, guide, *data)
        start = other if not guide.weights.any() or loss(other, *held_out) < before else guide
    best = trained(start, data, held_out, is_late)
    gain = before / max(loss(best, *held_out), 1e-30)
    return best if gain > 1 else guide, gain, len(points)
