"""From a Pyro model to the fixed part of its guide."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from ..fitting.fit import learn_structure
from ..randomness import foreign_draws, seeded
from ..structure import Structure, as_structure
from .discovery import Skeleton
from .frame import MAX_DENSE, pack
from .newton import fit_gaussian
from .potential import Potential, Site, flatten, is_subsampled


def initialised(model: Callable, init_loc_fn: Callable) -> Callable:
    """The model, with its continuous latents at their initial values."""
    return InitMessenger(lambda site: None if site["fn"].support.is_discrete else init_loc_fn(site))(model)


def set_up(
    model: Callable[[], Any],
    sites: list[Site],
    start: dict[str, Tensor],
    structure: Any,
    init_loc_fn: Callable,
    init_scale: float,
    rounds: int,
) -> Tensor:
    """The packed frame for `sites`, which begin at `start`. `model` may have further latents."""
    loc = flatten(sites, start)
    skeleton = None if structure is None else Skeleton.of(_read_structure(structure, sites))
    with seeded(0):
        with foreign_draws():
            prototype: Any = prune_subsample_sites(poutine.trace(initialised(model, init_loc_fn)).get_trace())
            again = poutine.trace(initialised(model, init_loc_fn)).get_trace()
        for site in sites:
            site.check(prototype.nodes.get(site.name))
            site.check(again.nodes.get(site.name))
        others = [
            Site.of(site)
            for name, site in prototype.iter_stochastic_nodes()
            if name not in start and not site["fn"].support.is_discrete and not is_subsampled(site)
        ]
        potential = Potential(model, sites + others, prototype)
        point = flatten(potential.sites, potential.values | start).double()
        if others and rounds:  # find where another guide's latents will settle, and hold them there
            point = fit_gaussian(potential, point, init_scale, None, _precedence(potential.sites), rounds).loc

        def energy(z: Tensor, seed: int) -> Tensor:
            return potential(torch.cat([z, point[len(loc) :]]) if others else z, seed)

        q = fit_gaussian(energy, point[: len(loc)], init_scale, skeleton, _precedence(sites), rounds)
    return pack(q).to(loc.dtype)


def _precedence(sites: list[Site]) -> np.ndarray:
    """Small sites come first, in the model's order, since they tend to set the scales of large ones."""
    sizes = [site.shape.numel() for site in sites]
    return np.repeat(sizes, sizes)


def _read_structure(structure: Any, sites: list[Site]) -> Structure:
    labels = [label for site in sites for label in site.labels]
    if isinstance(structure, Mapping):
        if missing := [site.name for site in sites if site.name not in structure]:
            raise ValueError(f"the draws in structure= lack the site {missing[0]!r}")
        draws = flatten(sites, dict(structure), batch_dims=1)
        if draws.shape[1] != len(labels):
            raise ValueError("each site's draws in structure= must have shape (draws, *the site's shape)")
        limit = 4 if len(labels) <= MAX_DENSE // 4 else 1
        return learn_structure(draws, max_parents=limit, factor="gaussian", discrete=[], penalty="bic")
    if hasattr(structure, "is_directed") and any(isinstance(node, str) for node in structure):
        structure = Structure.from_networkx(structure)
    if isinstance(structure, Structure) and structure.names:
        structure = [(structure.names[a], structure.names[b]) for a, b in structure.edges]
    if isinstance(structure, list | tuple):
        number = {label: i for i, label in enumerate(labels)}
        if unknown := [end for edge in structure for end in edge if isinstance(end, str) and end not in number]:
            raise ValueError(f"structure= names {unknown[0]!r}, but the latents are {', '.join(labels[:6])}, ...")
        structure = [tuple(number.get(end, end) for end in edge) for edge in structure]
    return as_structure(structure, len(labels))
