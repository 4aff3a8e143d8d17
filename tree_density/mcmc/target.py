"""A Pyro model as the sampler's target: its checks, its log-density, and its sites at given draws."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import infer_discrete
from pyro.infer.autoguide import init_to_feasible, init_to_uniform
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..guide.potential import Potential
from ..guide.setup import hidden_sites, initialised
from ..guide.sites import Site, flatten, is_enumerated, not_always_sampled, subsampled_plates
from ..randomness import foreign_draws, normal, uniform
from ..tensors import per_chunk, spans
from .hmc import Density
from .recording import Function, Recording
from .tape import agrees, vectorised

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
        nearby = self.start + 0.1 * normal(self.start)  # torch cannot see numpy's draws, but their effect shows
        first, second = self._alone(nearby), self._alone(nearby)
        if self.potential.is_random or not first.isclose(second, rtol=1e-5, atol=1e-3, equal_nan=True):
            raise ValueError(
                "the model draws random numbers that are not latent sites, as minibatches, dropout or "
                "sequential enumeration do, so it has no fixed log-density"
            )
        if pyro.poutine.is_validation_enabled():  # data outside their support can have a finite log-density
            poutine.trace(
                poutine.condition(self.potential.model, self.latents(self.start))
            ).get_trace().compute_log_prob()
        self.potential(self.start.expand(2, -1), 0)  # finds out whether it can be vectorised
        self._replay = None if self.potential.is_vectorised else self._batched_replay()
        self.is_batched = self.potential.is_vectorised or self._replay is not None

    def _batched_replay(self) -> Function | None:
        """What `vmap` refuses can still be batched kernel by kernel, unless it reads its latents' values."""
        one = Density.of(lambda z: -self.potential(z, 0)).both
        points = self.start + normal(self.start, 4, len(self.start))
        try:
            replay = vectorised(Recording.of(one, [self.start[None]]))
            found = [result[:, 0] for result in replay(points[:, None])]
        except Exception:
            return None
        return replay if all(map(agrees, found, Density.of(self._in_turn).both(points))) else None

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
        if self._replay is None:
            with contextlib.suppress(torch.linalg.LinAlgError):  # one point's fault must not stop the others
                if self.is_batched:
                    return -self.potential.at_once(points, 0)
            return self._in_turn(points)
        with torch.no_grad():
            values, gradients = self._replay(points.detach()[:, None])
        return values[:, 0] + ((points - points.detach()) * gradients[:, 0]).sum(1)

    def _in_turn(self, points: Tensor) -> Tensor:
        return torch.stack([self._alone(point) for point in points])

    def _alone(self, point: Tensor) -> Tensor:
        """Here the model may branch on its latents, so each call must be seen to have the same sites."""
        try:
            with poutine.trace() as tracer:
                value = -self.potential(point[None], 0)[0]
        except (ArithmeticError, ValueError):  # Python and numpy raise on a diverging trajectory, where torch gives NaN
            return point.new_full((), -math.inf, dtype=torch.float64)
        if value.isfinite():
            for node in hidden_sites(tracer.trace, self.sites):
                raise not_always_sampled(node["name"])
            for site in self.sites:
                site.check(tracer.trace.nodes.get(site.name))
        return value

    def prior_draw(self) -> Tensor:
        """Unconstrained. Where the model fails at it, the start stands in."""

        def drawn(site: Any) -> Any:
            try:
                return site["fn"].sample()
            except NotImplementedError:  # an improper prior
                return init_to_uniform(site)

        try:
            with foreign_draws(), pyro.validation_enabled(False):
                nodes: Any = poutine.trace(initialised(self.model, drawn)).get_trace().nodes
            return flatten(self.sites, {site.name: nodes[site.name]["value"] for site in self.sites})
        except (ArithmeticError, LookupError, RuntimeError, ValueError):
            return self.start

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

        names, columns = self.discrete + self.deterministic, list(values.values())

        def others(*given: Tensor) -> tuple[Tensor, ...]:
            model = poutine.condition(self.model, dict(zip(values, given, strict=True)))
            if self.discrete:
                model = infer_discrete(model, first_available_dim=-1 - self.potential.nesting)
            with pyro.validation_enabled(False), foreign_draws():
                nodes: Any = poutine.trace(model).get_trace().nodes
            return tuple(torch.as_tensor(nodes[name]["value"]) for name in names)

        try:  # a recording also leaves out the likelihood, where these sites do not need it
            recording = Recording.of(others, [column[0] for column in columns])
            chunks = spans(len(points), per_chunk(self.potential.cells, points.device, 1 << 21))
            parts = [vectorised(recording)(*(column[chunk] for column in columns)) for chunk in chunks]
        except Exception:  # as in `Potential`, a real fault is raised again here
            parts = [tuple(value[None] for value in others(*row)) for row in zip(*columns, strict=True)]
        return values | dict(zip(names, map(torch.cat, zip(*parts, strict=True)), strict=True))


def _is_data(node: Any) -> bool:
    return not (node["infer"].get("_deterministic") or node["infer"].get("is_auxiliary"))
