"""A Pyro model as the sampler's target: its checks, its log-density, and its sites at given draws."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import infer_discrete
from pyro.infer.autoguide import init_to_feasible
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..guide.potential import Potential
from ..guide.setup import initialised
from ..guide.sites import Site, flatten, is_enumerated, subsampled_plates
from ..randomness import foreign_draws, uniform
from ..tensors import per_chunk

_TRIES = 20  # starts, before a log-density counts as never finite


class Target:
    """The posterior of a model's continuous latents, as one unconstrained vector."""

    def __init__(self, model: Callable[[], Any]) -> None:
        with foreign_draws(), pyro.validation_enabled(False):
            prototype: Any = poutine.trace(initialised(model, init_to_feasible)).get_trace()
        nodes = [node for node in prototype.nodes.values() if node["type"] == "sample" and not site_is_subsample(node)]
        for node in nodes:
            if plates := subsampled_plates(node):
                raise ValueError(
                    f"the site {node['name']!r} is in the subsampled plate {plates[0].name!r}; "
                    "infer needs all the data at each step, so give it the model without subsampling, or use AutoTree"
                )
        latents = [node for node in nodes if not node["is_observed"]]
        self.model, self.sites = model, [Site.of(node) for node in latents if not is_enumerated(node)]
        self.discrete = [node["name"] for node in latents if is_enumerated(node)]
        self.deterministic = [node["name"] for node in nodes if node["infer"].get("_deterministic")]
        self.observed = {n["name"]: n["value"] for n in nodes if n["is_observed"] and _is_data(n)}
        if not any(site.shape.numel() for site in self.sites):
            raise ValueError("the model has no continuous latent site to infer")
        self.potential = Potential(model, self.sites, prototype)
        self.start = self._finite_start(flatten(self.sites, self.potential.values))
        if self.potential.is_random:
            raise ValueError(
                "the model draws random numbers that are not latent sites, as minibatches, dropout or "
                "sequential enumeration do, so it has no fixed log-density"
            )
        if pyro.poutine.is_validation_enabled():  # data outside their support can have a finite log-density
            poutine.trace(
                poutine.condition(self.potential.model, self.latents(self.start))
            ).get_trace().compute_log_prob()
        self.potential(self.start.expand(2, -1), 0)  # finds out whether it can be vectorised

    def _finite_start(self, origin: Tensor) -> Tensor:
        points = torch.cat([origin[None], origin + 4 * uniform(origin, _TRIES, len(origin)) - 2])
        for point in points:
            if self.potential(point[None], 0).isfinite():
                return point
        trace = self.potential.trace(origin)[0]
        with pyro.validation_enabled(False):
            trace.compute_log_prob()
        terms = {name: float(node["log_prob"].sum()) for name, node in trace.nodes.items() if "log_prob" in node}
        faults = [f"{term} at the site {name!r}" for name, term in terms.items() if not math.isfinite(term)]
        raise ValueError(f"the log-density is not finite at any of {len(points)} starts: it is {', '.join(faults)}")

    def log_density(self, points: Tensor) -> Tensor:
        if self.potential.is_vectorised:
            return -self.potential(points, 0)
        return torch.stack([self._alone(point) for point in points])

    def _alone(self, point: Tensor) -> Tensor:
        """Python's arithmetic and numpy's raise errors on a diverging trajectory, where torch's gives NaN."""
        try:
            if point.isfinite().all():
                return -self.potential(point[None], 0)[0]
        except (ArithmeticError, ValueError):
            pass
        return point.new_full((), -math.inf, dtype=torch.float64)

    def split(self, points: Tensor) -> list[tuple[Site, Tensor]]:
        """Each site's columns."""
        return list(zip(self.sites, points.split([site.shape.numel() for site in self.sites], -1), strict=True))

    def latents(self, points: Tensor) -> dict[str, Tensor]:
        """Each continuous site's constrained values."""
        first, batch = self.potential.values, points.shape[:-1]
        parts = ((site, part.reshape(batch + site.shape).to(first[site.name])) for site, part in self.split(points))
        return {site.name: site.transform(part) for site, part in parts}

    def values(self, points: Tensor) -> dict[str, Tensor]:
        """Each latent and deterministic site at (draws, size) points. Enumerated sites are drawn given the rest."""
        values = self.latents(points)
        if not self.discrete and not self.deterministic:
            return values

        def others(given: dict[str, Tensor]) -> dict[str, Tensor]:
            model = poutine.condition(self.model, given)
            if self.discrete:
                model = infer_discrete(model, first_available_dim=-1 - self.potential.nesting)
            nodes: Any = poutine.trace(model).get_trace().nodes
            return {name: nodes[name]["value"] for name in self.discrete + self.deterministic}

        with pyro.validation_enabled(False), foreign_draws(), warnings.catch_warnings(action="ignore"):
            try:
                chunk = per_chunk(self.potential.cells, points.device)
                return values | torch.vmap(others, randomness="different", chunk_size=chunk)(values)
            except Exception:  # as in `Potential`, a real fault is raised again below
                rows = [others({name: value[i] for name, value in values.items()}) for i in range(len(points))]
                return values | {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def _is_data(node: Any) -> bool:
    return not (node["infer"].get("_deterministic") or node["infer"].get("is_auxiliary"))
