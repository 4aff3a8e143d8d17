"""Finding the hubs, and a forest on the other latents, from products with the Hessian."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, triu
from scipy.sparse.csgraph import minimum_spanning_tree

from ..randomness import generator, normal
from ..structure import Structure
from ..tensors import index
from .curvature import Curvature
from .hessian import sparse_hessian

SMALL = 64
"""With at most this many latents, every one is a hub."""
_SMALL_SITE = 8
_PROBES = 32
_HUB_CELLS = 200_000  # every hub costs a few passes over the data in each round


class Latents(NamedTuple):
    """What the model says of each latent."""

    site_sizes: np.ndarray
    is_local: np.ndarray
    """Those in subsampled plates can be neither hubs nor joined by arrows."""
    total: int
    """With those in the rows that set-up does not see."""
    cells: int
    """Of the latents and the data."""


class Skeleton(NamedTuple):
    """Hubs, which are parents of everything after them, and the arrows among the other latents."""

    hubs: np.ndarray
    arrows: np.ndarray
    """(2, arrows): children and their parents."""
    is_whole: bool = False
    """Whether the arrows are a forest that holds every link among the other latents."""

    @classmethod
    def of(cls, structure: Structure) -> "Skeleton":
        """The same graph: its hubs are the leading nodes that are parents of all the later ones."""
        arrows, order = _arrows(structure), np.array(structure.order)
        children = np.bincount(arrows[1], minlength=len(structure))
        hubs = order[np.cumprod(children[order] == np.arange(len(order))[::-1]) > 0]
        return cls(hubs, arrows[:, ~np.isin(arrows[1], hubs)])


def discover(curvature: Curvature, latents: Latents, least_share: float) -> Skeleton:
    """The maximum spanning forest is kept if it holds at least this share of the squared partial correlations."""
    size, none = len(latents.is_local), np.zeros((2, 0), np.int64)
    hubs, is_dense = _hubs(curvature, latents)
    hubs = hubs[latents.site_sizes[hubs].argsort(kind="stable")]  # small sites tend to set the scales of large ones
    nodes = np.setdiff1d(np.flatnonzero(~latents.is_local), hubs)
    if not len(nodes) or least_share > 1 or (is_dense and least_share):
        return Skeleton(hubs, none, not len(nodes))
    places = index(nodes, curvature.unit.device)
    hessian = sparse_hessian(curvature.among(places), curvature.unit[places])
    diagonal = np.abs(hessian.diagonal()) + 1e-6 * curvature.unit[places].cpu().numpy() ** -2
    links = triu(hessian, 1).tocoo()
    weights = (links.data**2 / (diagonal[links.row] * diagonal[links.col])).clip(max=1)
    kept = weights > 1e-10
    ends = links.row[kept].astype(np.int32), links.col[kept].astype(np.int32)
    forest = minimum_spanning_tree(csr_array((-weights[kept], ends), shape=hessian.shape))
    if -forest.sum() < least_share * weights[kept].sum():
        return Skeleton(hubs, none)
    edges = nodes[np.column_stack(forest.nonzero())].tolist()
    return Skeleton(hubs, _arrows(Structure.from_forest(edges, size)), len(edges) == kept.sum())


def _hubs(curvature: Curvature, latents: Latents) -> tuple[np.ndarray, bool]:
    """The latents with more links than a few parents could carry; and whether too many have, to be hubs."""
    joint, size = np.flatnonzero(~latents.is_local), len(latents.is_local)
    budget = int(np.clip(20_000 // latents.total, 6, SMALL))
    if len(joint) <= (budget if len(joint) < size else SMALL):
        return joint, False
    # A scale that serves only one group of effects has few links, but still makes a funnel.
    is_small = latents.site_sizes[joint] <= _SMALL_SITE
    is_small &= is_small.sum() <= budget
    for links in max(16, size / 16), size / 2:
        hubs = joint[is_small | _has_links(curvature, links)[joint]]
        if len(hubs) <= max(is_small.sum(), min(budget, _HUB_CELLS // latents.cells)):
            return hubs, False
    return joint[is_small], len(hubs) > size / 2


def _has_links(curvature: Curvature, links: float) -> np.ndarray:
    """Each probe moves so many random latents that one with this many links answers half of the probes."""
    unit = curvature.unit
    shape = max(1, round(0.7 * len(unit) / links)), _PROBES
    moved = torch.randint(len(unit), shape, device=unit.device, generator=generator(unit.device))
    probes = unit.new_zeros(len(unit), _PROBES).scatter_(0, moved, normal(unit, *shape)) * unit[:, None]
    return (((curvature @ probes != 0) & (probes == 0)).sum(1) > (probes == 0).sum(1) / 2).cpu().numpy()


def _arrows(structure: Structure) -> np.ndarray:
    return np.array(structure.edges, dtype=np.int64).reshape(-1, 2).T[::-1]
