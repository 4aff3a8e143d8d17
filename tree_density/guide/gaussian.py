"""A Gaussian on a skeleton, and how it follows the curvature."""

import math

import numpy as np
import torch
from torch import Tensor

from ..inference.affine import AffineSweep
from ..randomness import generator
from ..tensors import index
from .discovery import Skeleton
from .potential import Curvature, Energy, mean_energy

_GROWTH = 3.0  # the most that a scale may grow in one round


class Gaussian:
    """About `loc`: hubs = root @ noise, and rest = response @ hubs + sweep(slope, scale * noise)."""

    def __init__(self, skeleton: Skeleton, loc: Tensor, unit: Tensor) -> None:
        self.skeleton, self.loc, device = skeleton, loc, loc.device
        rest = np.setdiff1d(np.arange(len(loc)), skeleton.hubs)
        depths, parents = skeleton.arrows.depths, skeleton.arrows.parents
        # A node with several parents starts with only its deepest.
        parent = [max(parents[node], key=depths.__getitem__, default=node) for node in rest.tolist()]
        depth = np.array(depths)[rest]
        self.sweep = AffineSweep(rest.searchsorted(parent), depth)
        self.depth = depth[self.sweep.order]
        self.hubs, self.rest = index(skeleton.hubs, device), index(rest[self.sweep.order], device)
        self.parent = index(self.sweep.parent, device)
        self.root, self.scale = unit[self.hubs].diag(), unit[self.rest, None]
        self.slope, self.response = torch.zeros_like(self.scale), loc.new_zeros(len(rest), len(self.hubs))

    def join(self, hubs: Tensor, rest: Tensor) -> Tensor:
        """(hubs, count) and (rest, count) parts as (size, count) vectors."""
        vectors = self.loc.new_empty(len(self.loc), hubs.shape[1])
        vectors[self.hubs], vectors[self.rest] = hubs, rest
        return vectors

    @property
    def unit(self) -> Tensor:
        """Each latent's scale given its parents."""
        return self.join(self.root.diagonal()[:, None], self.scale)[:, 0]

    def deviations(self, noise: Tensor) -> Tensor:
        hubs = self.root @ noise[self.hubs]
        return self.join(hubs, self.response @ hubs + self.sweep(self.slope, self.scale * noise[self.rest]))

    def pairs(self, noise: Tensor) -> Tensor:
        """Antithetic points: (2 * count, size)."""
        deviations = self.deviations(noise).T
        return self.loc + torch.stack([deviations, -deviations], 1).flatten(0, 1)

    def signs(self, count: int) -> Tensor:
        # Signs have the second moments of normal noise, with less variance and no far tails.
        return self.loc.new_empty(len(self.loc), count).bernoulli_(generator=generator(self.loc.device)).mul_(2).sub_(1)

    def update(self, curvature: Curvature, noise: Tensor, rate: float, floor: float) -> Tensor:
        """Move the covariance by `rate` towards the curvature, and return Newton's step for the mean."""
        count, gradient = len(self.hubs), curvature.gradients.mean(0)[:, None]
        change = (curvature.gradients[::2] - curvature.gradients[1::2]).T / 2
        hub_change = self.root.T @ (change[self.hubs] + self.response.T @ change[self.rest])
        if len(self.rest):
            rest_change = self.scale * self.sweep(self.slope, change[self.rest], transposed=True)
            self._update_tree(curvature, (rest_change * noise[self.rest]).mean(1), rate)
        # How the rest follow each hub, and their own Newton step, refined from the last round's answer.
        following = self.join(self.root, self.response @ self.root)
        vectors, images = self._refine(
            curvature, torch.cat([following, gradient * 0], 1), torch.cat([curvature @ following, gradient], 1)
        )
        following, rest_step = vectors[:, :count], vectors[:, count]
        precision = following.T @ images[:, :count]
        spectrum, axes = torch.linalg.eigh((precision + precision.T) / 2)
        turned = axes.T @ noise[self.hubs]
        secant = (turned * (axes.T @ hub_change)).sum(1) / turned.square().sum(1).clamp(min=0.5)
        bends, spectrum = spectrum.abs().clamp(min=floor), _guarded(spectrum, secant)
        newton = axes @ (axes.T @ (following.T @ -images[:, count:]) / bends[:, None])
        response = torch.linalg.solve_triangular(self.root, following[self.rest], upper=False, left=False)
        self.response = self.response.lerp(response, rate)
        spread = axes * (1 + rate * (spectrum - 1)).rsqrt()
        upper = torch.linalg.qr(spread.T).R
        self.root = self.root @ (upper * upper.diagonal().sign()[:, None]).T
        return rest_step + (following @ newton)[:, 0]

    def _update_tree(self, curvature: Curvature, secant: Tensor, rate: float) -> None:
        """Read the Hessian's entries on the tree, and eliminate the nodes from the leaves up."""
        # A node, its parent and its children have three different colours. Random signs make the
        # links that are not in the tree cancel on average.
        colour = index(self.depth % 3, self.loc.device)[:, None, None]
        weights = (self.signs(2)[self.rest] * self.scale)[:, None]
        probes = (weights * (colour == torch.arange(3, device=colour.device)[:, None])).flatten(1)
        answers = (curvature @ self.join(probes.new_zeros(len(self.hubs), 6), probes))[self.rest].view(-1, 3, 2)
        diagonal = (answers.take_along_dim(colour, 1) / weights).mean((1, 2))
        link = (answers.take_along_dim(colour[self.parent], 1) / weights[self.parent]).mean((1, 2))
        old = self.scale[:, 0] ** -2
        floor = _guarded(torch.zeros_like(secant), secant) * old
        diagonal, link = diagonal.abs(), link * (colour != colour[self.parent])[:, 0, 0]
        pivots, links, floors, olds = diagonal.tolist(), link.tolist(), floor.tolist(), old.tolist()
        parents = self.sweep.parent.tolist()
        for node in np.argsort(-self.depth, kind="stable").tolist():  # a recurrence that no product can do
            if pivots[node] < olds[node] / 2:
                pivots[node] = max(abs(pivots[node]), floors[node])
            pivots[parents[node]] -= links[node] ** 2 / pivots[node]
        pivot = old.lerp(old.new_tensor(pivots), rate)
        self.slope = ((self.slope[:, 0] * old).lerp(-link, rate) / pivot)[:, None]
        self.scale = pivot.rsqrt()[:, None]

    def _refine(self, curvature: Curvature, vectors: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Move the rest of `vectors` until the rest of their `images` under the Hessian vanishes.

        It uses conjugate gradients. If the Hessian of the rest is a tree, one step is enough.
        """
        direction, previous = torch.zeros_like(images[self.rest]), images.new_ones(images.shape[1])
        is_going = previous > 0
        for iteration in range(int(np.clip(40 // len(previous), 1, 8)) if len(self.rest) else 0):
            residual = -images[self.rest]
            guess = self.sweep(self.slope, self.scale.square() * self.sweep(self.slope, residual, transposed=True))
            size = (residual * guess).sum(0)
            if not (is_going := is_going & (size > (1e-3 if iteration else 1e-8))).any():
                break
            direction, previous = guess + direction * size / previous.clamp(min=1e-300), size
            move = self.join(images.new_zeros(len(self.hubs), len(size)), direction)
            bend = (move * (image := curvature @ move)).sum(0)
            is_going &= bend > 0.01 * size
            # Where the curvature is not positive, the first step is the preconditioner's own.
            step = torch.where(is_going, size / bend, float(iteration == 0))
            vectors, images = vectors + step * move, images + step * image
        return vectors, images

    def bound(self, energy: Energy) -> float:
        """A rough estimate of the evidence lower bound, up to a constant."""
        value = self.unit.log().sum() - mean_energy(energy, self.pairs(self.signs(4)), 0)
        return float(value.nan_to_num(-math.inf, -math.inf))


def _guarded(curvature: Tensor, secant: Tensor) -> Tensor:
    """Whitened curvatures. Where one is small, a kink that only the secant sees may stop the growth."""
    guarded = torch.maximum(curvature.abs(), secant.clamp(_GROWTH**-2, 4))
    return torch.where(curvature < 0.5, guarded, curvature)
