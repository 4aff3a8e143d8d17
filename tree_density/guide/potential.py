"""A Pyro model's negative log-density as a function of one unconstrained vector, and its curvature."""

import functools
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor
from torch.distributions import Transform, biject_to

from ..randomness import foreign_draws, has_drawn, seeded
from ..tensors import per_chunk


class Site(NamedTuple):
    """A continuous latent site, and its place in the vector."""

    name: str
    transform: Transform
    shape: torch.Size
    """Unconstrained."""
    value_shape: torch.Size
    event_dim: int
    plates: tuple[str, ...]

    @classmethod
    def of(cls, site: Any) -> "Site":
        transform, value = biject_to(site["fn"].support), site["value"]
        plates = tuple(frame.name for frame in site["cond_indep_stack"])
        return cls(site["name"], transform, transform.inv(value).shape, value.shape, site["fn"].event_dim, plates)

    @property
    def labels(self) -> list[str]:
        return [f"{self.name}[{','.join(map(str, at))}]" if at else self.name for at in np.ndindex(*self.shape)]

    def check(self, site: Any) -> None:
        if site is None:
            raise ValueError(f"the site {self.name!r} is not sampled in every call of the model, as AutoTree needs")
        if (shape := site["fn"].batch_shape + site["fn"].event_shape) != self.value_shape:
            raise ValueError(
                f"the site {self.name!r} had shape {tuple(self.value_shape)}, and now has {tuple(shape)}; "
                "AutoTree needs latent shapes that never change"
            )


def is_enumerated(site: Any) -> bool:
    return bool(site["infer"].get("enumerate")) and site["fn"].has_enumerate_support


def is_subsampled(site: Any) -> bool:
    return any(frame.full_size not in (None, frame.size) for frame in site["cond_indep_stack"])


def unblocked(model: Callable) -> Callable:
    """The model inside any `poutine.block`, whose hidden sites still shape the posterior."""
    wrapper = model
    while isinstance(wrapper, functools.partial):
        if wrapper.args and isinstance(wrapper.args[0], BlockMessenger):
            return unblocked(wrapper.args[1])
        wrapper = wrapper.func
    return model


def flatten(sites: Iterable[Site], values: dict[str, Tensor], batch_dims: int = 0) -> Tensor:
    """Constrained values as unconstrained vectors."""
    segments = [site.transform.inv(values[site.name]).detach() for site in sites]
    return torch.cat([segment.reshape(*segment.shape[:batch_dims], -1) for segment in segments], -1)


class Potential:
    """-log p(z, data), with enumerated sites summed out. Other sites that it is not given are sampled."""

    def __init__(self, model: Callable[[], Any], sites: list[Site], prototype: Any) -> None:
        self.sites, self.is_random = sites, True
        self.values = {site.name: prototype.nodes[site.name]["value"] for site in sites}
        samples = [site for site in prototype.nodes.values() if site["type"] == "sample"]
        self.enumerates = any(is_enumerated(site) and not site["is_observed"] for site in samples)
        frames = [frame for site in samples for frame in site["cond_indep_stack"] if frame.vectorized]
        self.nesting = max((-frame.dim for frame in frames), default=0)
        self.model = poutine.enum(model, first_available_dim=-1 - self.nesting) if self.enumerates else model

    def __call__(self, z: Tensor, seed: int) -> Tensor:
        """Equal seeds give equal subsamples."""
        values, log_density = {}, z.new_zeros((), dtype=torch.float64)
        for site, segment in zip(self.sites, z.split([site.shape.numel() for site in self.sites]), strict=True):
            segment = segment.view(site.shape).to(self.values[site.name].dtype)
            values[site.name] = site.transform(segment)
            log_density = log_density + site.transform.log_abs_det_jacobian(segment, values[site.name]).sum()
        with seeded(seed), foreign_draws() if self.is_random else nullcontext(), pyro.validation_enabled(False):
            try:
                trace = poutine.trace(poutine.condition(self.model, values)).get_trace()
            except torch.linalg.LinAlgError:
                return log_density + math.inf
            self.is_random = has_drawn()  # most models draw nothing here, and are spared the slow mode from now on
            trace = prune_subsample_sites(trace)
            if self.enumerates:
                return -log_density - TraceEinsumEvaluator(trace, True, self.nesting).log_prob(trace)
            trace.compute_log_prob()
        terms = [site["log_prob"].sum(dtype=torch.float64) for site in trace.nodes.values() if "log_prob" in site]
        return -log_density - sum(terms)


Energy = Callable[[Tensor, int], Tensor]


class Curvature:
    """The mean gradient of an energy over some points, and products with its mean Hessian there."""

    def __init__(self, energy: Energy, points: Tensor, seed: int, unit: Tensor) -> None:
        """Consecutive points share a seed. `unit` is a rough scale for each coordinate."""
        self.energy, self.seed, self.unit = energy, seed, unit
        self.points = points.detach().requires_grad_()
        self.routes = [self._batched, self._one_by_one, self._by_differences]
        self.value, self.graph = self._gradients(self.points, create_graph=True)
        self.gradients = self.graph.detach()
        self.is_finite = bool(self.value.isfinite() and self.gradients.isfinite().all())

    def _gradients(self, points: Tensor, create_graph: bool = False) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            total = mean_energy(self.energy, points, self.seed) * len(points)
            if not total.requires_grad:
                return total, torch.zeros_like(points)
            (gradients,) = torch.autograd.grad(total, points, create_graph=create_graph)
        # A once-differentiable function hides from second derivatives, and would give silent zeros.
        if create_graph and _has_opaque_step(gradients):
            del self.routes[:2]
        return total.detach() / len(points), gradients

    def __matmul__(self, vectors: Tensor) -> Tensor:
        """For (size, count) vectors, by the fastest route that the model's operations support."""
        if not vectors.shape[1]:
            return vectors
        products = []
        for chunk in vectors.T.split(min(64, per_chunk(self.points.numel(), vectors.device, 1 << 19))):
            while len(self.routes) > 1:
                try:
                    if (product := self.routes[0](chunk)).isfinite().all():
                        break
                except RuntimeError:  # an operation has no batching rule, or no second derivative
                    pass
                del self.routes[0]
            else:
                product = self.routes[0](chunk).nan_to_num(0, 0, 0)
            products.append(product)
        return torch.cat(products).T

    def _batched(self, vectors: Tensor) -> Tensor:
        if len(vectors) == 1:
            return self._one_by_one(vectors)
        outputs = vectors[:, None].expand(-1, *self.points.shape)
        return torch.autograd.grad(self.graph, self.points, outputs, True, is_grads_batched=True)[0].mean(1)

    def _one_by_one(self, vectors: Tensor) -> Tensor:
        products = [torch.autograd.grad(self.graph, self.points, v.expand_as(self.points), True)[0] for v in vectors]
        return torch.stack(products).mean(1)

    def _by_differences(self, vectors: Tensor) -> Tensor:
        steps = 0.1 / (vectors / self.unit).abs().amax(1, keepdim=True).clamp(min=1e-30)
        moved = [self._gradients((self.points.detach() + move).requires_grad_())[1] for move in steps * vectors]
        return (torch.stack(moved) - self.gradients).mean(1) / steps


def mean_energy(energy: Energy, points: Tensor, seed: int) -> Tensor:
    return torch.stack([energy(point, seed + i // 2) for i, point in enumerate(points.unbind())]).mean()


def _has_opaque_step(result: Tensor) -> bool:
    pending, seen = [result.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if node.name().endswith("Error"):
                return True
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return False
