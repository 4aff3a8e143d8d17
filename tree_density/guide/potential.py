"""A Pyro model's negative log-density, as a function of unconstrained vectors."""

import functools
import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites, site_is_subsample
from torch import Tensor

from ..randomness import foreign_draws, has_drawn, seeded
from ..tensors import per_chunk
from .sites import Site, is_enumerated, subsampled_plates

Energy = Callable[[Tensor, int], Tensor]
"""From (points, size) vectors and a seed to (points,) values."""


def unblocked(model: Callable) -> Callable:
    """The model inside any `poutine.block`, whose hidden sites still shape the posterior."""
    wrapper = model
    while isinstance(wrapper, functools.partial):
        if wrapper.args and isinstance(wrapper.args[0], BlockMessenger):
            return unblocked(wrapper.args[1])
        wrapper = wrapper.func
    return model


class Potential:
    """-log p(z, data), with enumerated sites summed out. Other sites that it is not given are sampled.

    A subsampled plate that holds some of the `sites` keeps the `prototype`'s batch, as if that were all its rows.
    """

    def __init__(self, model: Callable[[], Any], sites: list[Site], prototype: Any) -> None:
        self.sites, self.is_random, self.is_vectorised = sites, True, True
        self.obstacle = ""
        """Why the model cannot be vectorised."""
        self.values = {site.name: prototype.nodes[site.name]["value"] for site in sites}
        samples = [site for site in prototype.nodes.values() if site["type"] == "sample"]
        self.cells = sum(site["value"].numel() for site in samples if isinstance(site["value"], Tensor))
        """A rough measure of the cost of one point."""
        self.enumerates = any(is_enumerated(site) and not site["is_observed"] for site in samples)
        frames = [frame for site in samples for frame in site["cond_indep_stack"] if frame.vectorized]
        self.nesting = max((-frame.dim for frame in frames), default=0)
        self.model = poutine.enum(model, first_available_dim=-1 - self.nesting) if self.enumerates else model
        if plates := {frame.name for site in sites for frame in subsampled_plates(prototype.nodes[site.name])}:
            self.model = _OneBatch({name: prototype.nodes[name]["value"] for name in plates})(self.model)

    def __call__(self, points: Tensor, seed: int) -> Tensor:
        """Equal seeds give equal subsamples, and each pair of points has its own."""
        if self.is_vectorised and not self.is_random and len(points) > 1:
            try:
                return self.at_once(points, seed)
            except torch.linalg.LinAlgError:
                pass
            except Exception as error:  # a model may branch on its latents, or leave torch; a fault recurs below
                self.is_vectorised, self.obstacle = False, str(error)
        return torch.stack([self._or_infinite(point, seed + i // 2) for i, point in enumerate(points.unbind())])

    def at_once(self, points: Tensor, seed: int) -> Tensor:
        batched = torch.vmap(functools.partial(self._at, seed=seed))
        with warnings.catch_warnings(action="ignore"):  # of operations that vmap must loop over
            return torch.cat([batched(chunk) for chunk in points.split(per_chunk(self.cells, points.device))])

    def trace(self, z: Tensor) -> tuple[Any, Tensor]:
        """The model's trace at one point, and the log-Jacobian of its values."""
        values, log_jacobian = {}, z.new_zeros((), dtype=torch.float64)
        for site, segment in zip(self.sites, z.split([site.shape.numel() for site in self.sites]), strict=True):
            segment = segment.view(site.shape).to(self.values[site.name].dtype)
            values[site.name] = value = site.transform(segment)
            if value is not segment:
                log_jacobian = log_jacobian + site.transform.log_abs_det_jacobian(segment, value).sum()
        with foreign_draws() if self.is_random else nullcontext(), pyro.validation_enabled(False):
            return prune_subsample_sites(poutine.trace(poutine.condition(self.model, values)).get_trace()), log_jacobian

    def _at(self, z: Tensor, seed: int) -> Tensor:
        with seeded(seed), pyro.validation_enabled(False):
            trace, log_jacobian = self.trace(z)
            self.is_random = has_drawn()  # most models draw nothing here, and are spared the slow mode from now on
            if self.enumerates:
                return -log_jacobian - TraceEinsumEvaluator(trace, True, self.nesting).log_prob(trace)
            trace.compute_log_prob()
        terms = [site["log_prob"].sum(dtype=torch.float64) for site in trace.nodes.values() if "log_prob" in site]
        return -log_jacobian - sum(terms)

    def _or_infinite(self, z: Tensor, seed: int) -> Tensor:
        try:
            return self._at(z, seed)
        except torch.linalg.LinAlgError:
            return z.new_full((), math.inf, dtype=torch.float64)


class _OneBatch(Messenger):
    def __init__(self, batches: dict[str, Tensor]) -> None:
        super().__init__()
        self.batches = batches

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg) and msg["name"] in self.batches:
            msg["value"] = self.batches[msg["name"]]
        for frame in subsampled_plates(msg):
            if frame.name in self.batches:
                msg["scale"] = msg["scale"] * frame.size / frame.full_size
