"""A Gaussian with hubs, and how it follows the curvature."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..inference.triangular import Arrows
from ..randomness import normal
from ..tensors import index
from .covariance import Covariance
from .curvature import Curvature
from .discovery import Skeleton

_GROWTH = 3.0  # the most that a scale may grow in one round


@dataclass(frozen=True, eq=False)
class Gaussian:
    """About `loc`: hubs = root @ noise, and nodes = response @ hubs + covariance.root(noise)."""

    loc: Tensor
    hubs: Tensor
    nodes: Tensor
    root: Tensor
    response: Tensor
    covariance: Covariance
    follows_forest: bool
    """Whether each round reads the slopes from the Hessian. Otherwise it only rescales the nodes."""

    @classmethod
    def independent(cls, loc: Tensor, unit: Tensor, skeleton: Skeleton | None = None) -> "Gaussian":
        skeleton = skeleton or Skeleton(np.zeros(0, np.int64), np.zeros((2, 0), np.int64))
        others = np.setdiff1d(np.arange(len(loc)), skeleton.hubs)
        children, parents = others.searchsorted(skeleton.arrows)
        arrows = Arrows(len(others), children, parents, loc.device)
        hubs, nodes = index(skeleton.hubs, loc.device), index(others, loc.device)
        covariance = Covariance.sparse(arrows, loc.new_zeros(len(arrows)), unit[nodes])
        response = loc.new_zeros(len(nodes), len(hubs))
        return cls(loc, hubs, nodes, unit[hubs].diag(), response, covariance, arrows.max_parents == 1)

    def join(self, hubs: Tensor, nodes: Tensor) -> Tensor:
        """(hubs, count) and (nodes, count) parts as (size, count) vectors."""
        vectors = self.loc.new_empty(len(self.loc), hubs.shape[1])
        vectors[self.hubs], vectors[self.nodes] = hubs, nodes
        return vectors

    @property
    def unit(self) -> Tensor:
        """Each latent's scale given its parents."""
        return self.join(self.root.diagonal()[:, None], self.covariance.scales[:, None])[:, 0]

    @property
    def log_volume(self) -> Tensor:
        return self.root.diagonal().log().sum() + self.covariance.log_volume

    def pairs(self, noise: Tensor) -> Tensor:
        """(2 * count, size) antithetic points, from (size, count) noise."""
        hubs = self.root @ noise[self.hubs]
        deviations = self.join(hubs, self.response @ hubs + self.covariance.root(noise[self.nodes])).T
        return self.loc + torch.stack([deviations, -deviations], 1).flatten(0, 1)

    def scaled(self, by: float) -> "Gaussian":
        covariance = self.covariance._replace(scales=self.covariance.scales * by)
        return replace(self, root=self.root * by, covariance=covariance)

    def updated(
        self, curvature: Curvature, noise: Tensor, rate: float, floor: float
    ) -> tuple["Gaussian", Tensor, Tensor]:
        """With its covariance moved by `rate` towards the curvature; and Newton's step for the mean, in two parts.

        The first moves the nodes alone, and the second the hubs with the nodes following.
        `noise` gave the curvature's points. No direction's curvature counts as less than `floor` in the step.
        """
        q, count, gradient = self, len(self.hubs), curvature.gradients.mean(0)[:, None]
        change = (curvature.gradients[::2] - curvature.gradients[1::2]).T / 2
        hub_change = self.root.T @ (change[self.hubs] + self.response.T @ change[self.nodes])
        if len(self.nodes):
            secant = (self.covariance.root_transposed(change[self.nodes]) * noise[self.nodes]).mean(1)
            follow = self._forest if self.follows_forest else self._rescaled
            q = replace(self, covariance=follow(curvature, secant, rate))
        # How the nodes follow each hub, and their own Newton step, refined from the last round's answer.
        following = self.join(self.root, self.response @ self.root)
        vectors, images = q._conjugate_gradients(
            curvature, torch.cat([following, gradient * 0], 1), torch.cat([curvature @ following, gradient], 1)
        )
        following, node_step = vectors[:, :count], vectors[:, count]
        precision = (following.T @ images[:, :count]).nan_to_num(0, 0, 0)
        spectrum, axes = torch.linalg.eigh((precision + precision.T) / 2)
        turned = axes.T @ noise[self.hubs]
        secant = (turned * (axes.T @ hub_change)).sum(1) / turned.square().sum(1).clamp(min=0.5)
        bends, spectrum = spectrum.abs().clamp(min=floor), _guarded(spectrum, secant)
        newton = axes @ (axes.T @ (following.T @ -images[:, count:]) / bends[:, None])
        response = torch.linalg.solve_triangular(self.root, following[self.nodes], upper=False, left=False)
        upper = torch.linalg.qr((axes * (1 + rate * (spectrum - 1)).rsqrt()).T).R
        root = self.root @ (upper * upper.diagonal().sign()[:, None]).T
        q = replace(q, root=root, response=self.response.lerp(response, rate))
        return q, node_step, (following @ newton)[:, 0]

    def _rescaled(self, curvature: Curvature, secant: Tensor, rate: float) -> Covariance:
        """The best scales make the diagonal of the whitened Hessian 1. Hutchinson's estimator reads it."""
        covariance, probes = self.covariance, normal(secant, len(secant), 8).sign()
        answers = covariance.root_transposed(curvature.among(self.nodes)(covariance.root(probes))) * probes
        diagonal, error = answers.mean(1), answers.std(1) / 8**0.5
        diagonal = _guarded(diagonal, secant).maximum(error.minimum(diagonal.abs().clamp(min=1)))  # no growth by chance
        return covariance._replace(scales=covariance.scales * (1 + rate * (diagonal - 1)).rsqrt())

    def _forest(self, curvature: Curvature, secant: Tensor, rate: float) -> Covariance:
        """Read the Hessian's entries on the forest, and eliminate the nodes from the leaves up."""
        arrows, slopes, scales = self.covariance[:3]
        parent = torch.arange(len(scales), device=scales.device).index_copy(0, arrows.children, arrows.parents)
        # A node, its parent and its children have three different colours. Random signs make the
        # links that are not in the forest cancel on average.
        colour = index(arrows.depths % 3, scales.device)[:, None, None]
        weights = (normal(scales, len(scales), 2).sign() * scales[:, None])[:, None]
        probes = (weights * (colour == torch.arange(3, device=colour.device)[:, None])).flatten(1)
        answers = curvature.among(self.nodes)(probes).view(-1, 3, 2)
        diagonal = (answers.take_along_dim(colour, 1) / weights).mean((1, 2)).abs()
        link = (answers.take_along_dim(colour[parent], 1) / weights[parent]).mean((1, 2))
        old, link = scales**-2, link * (colour != colour[parent])[:, 0, 0]
        floor = _guarded(torch.zeros_like(secant), secant) * old
        pivots, links, floors, olds, parents = (tensor.tolist() for tensor in (diagonal, link, floor, old, parent))
        for node in np.argsort(-arrows.depths, kind="stable").tolist():  # a recurrence that no product can do
            if not pivots[node] >= olds[node] / 2:
                pivots[node] = max(abs(pivots[node]), floors[node], 1e-300)
            pivots[parents[node]] -= links[node] * links[node] / pivots[node]
        pivot, children = old.lerp(old.new_tensor(pivots), rate), arrows.children
        slopes = (slopes * old[children]).lerp(-link[children], rate) / pivot[children]
        return Covariance.sparse(arrows, slopes, pivot.rsqrt())

    def _conjugate_gradients(self, curvature: Curvature, vectors: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Move the nodes of `vectors` until their `images` under the Hessian vanish at the nodes.

        The covariance is the preconditioner, so if that is exact, one step is enough.
        """
        direction, previous = torch.zeros_like(images[self.nodes]), images.new_ones(images.shape[1])
        is_going = previous > 0
        for iteration in range(int(np.clip(40 // len(previous), 2, 10)) if len(self.nodes) else 0):
            residual = -images[self.nodes]
            guess = self.covariance.root(self.covariance.root_transposed(residual))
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


def _guarded(curvature: Tensor, secant: Tensor) -> Tensor:
    """Whitened curvatures. Where one is small, a kink that only the secant sees may stop the growth."""
    guarded = torch.maximum(curvature.abs(), secant.clamp(_GROWTH**-2, 4))
    return torch.where(curvature < 0.5, guarded, curvature)
