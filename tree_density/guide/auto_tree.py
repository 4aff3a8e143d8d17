"""`AutoTree`: the guide."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.util import sum_rightmost
from pyro.infer import Trace_ELBO, TraceEnum_ELBO
from pyro.infer.autoguide import init_to_feasible
from pyro.poutine.reparam_messenger import ReparamMessenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor

from ..factors.base import Factor
from ..factors.gaussian import LinearGaussian, noise_log_prob
from ..models.grouping import continuous_family
from ..randomness import foreign_draws, normal, seeded
from ..structure import Structure
from ..tensors import index, own_precision, per_chunk, spans, whole_number
from .diagnosis import Diagnosis
from .posterior import Point, Posterior, PosteriorTransform
from .potential import Potential, unblocked
from .setup import Options, hidden_sites, initialised
from .sites import Site, subsampled_plates
from .state import StatefulGuide


class AutoTree(StatefulGuide):
    """A guide whose latents have a few hubs and a few parents each, learned from the posterior's curvature.

    It stands wherever `AutoNormal` does. Its first call learns the structure, and starts the parameters
    at the best Gaussian that it can find.

    Args:
        model: A Pyro model. Its discrete latents must be enumerated, or hidden by `poutine.block`.
        factor: `"gaussian"`, whose scales depend on the hubs, `"flow"`, or a subclass of `Factor`.
        max_parents: The most parents that a latent has beyond the hubs. `"auto"` takes as many as pay.
        structure: To use in place of the learned one: a `Structure`, a networkx graph, pairs of indices or
            of names such as `"h[17]"`, or a mapping from sites to posterior draws to learn it from.
        init_loc_fn: Where the latents start, before set-up moves them.
        init_scale: Their scale there.
        setup_rounds: Newton rounds in set-up. With 0 the guide starts exactly as `AutoNormal` does.
        create_plates: As for `AutoNormal`.
    """

    def __init__(
        self,
        model: Callable,
        *,
        factor: str | type[Factor] = "gaussian",
        max_parents: int | Literal["auto"] = "auto",
        structure: Any = None,
        init_loc_fn: Callable = init_to_feasible,
        init_scale: float = 0.1,
        setup_rounds: int = 30,
        create_plates: Callable | None = None,
    ) -> None:
        if not isinstance(init_scale, int | float) or not 0 < init_scale < math.inf:
            raise ValueError(f"init_scale must be a positive number, not {init_scale!r}")
        family, rounds = continuous_family(factor), whole_number(setup_rounds, "setup_rounds")
        if isinstance(max_parents, str) and max_parents != "auto":
            raise ValueError(f'max_parents must be "auto" or a whole number, not {max_parents!r}')
        limit = max_parents if max_parents == "auto" else whole_number(max_parents, "max_parents")
        options = Options(model, structure, limit, init_loc_fn, float(init_scale), rounds)
        super().__init__(options, None if family is LinearGaussian else family, create_plates)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Sample every latent site, and return their values by name."""
        posterior = self._posterior(args, kwargs)
        if not torch.jit.is_tracing():
            self._check_shapes(args, kwargs)
        latent = pyro.sample(f"_{self._pyro_name}_latent", posterior, infer={"is_auxiliary": True})
        plates, segments, result = self._create_plates(*args, **kwargs), self._split(latent), {}
        for site in self._sites:
            with ExitStack() as stack:
                for plate in (plates[name] for name in site.plates):
                    stack.enter_context(plate)
                    if not site.is_local and not torch.jit.is_tracing() and plate.subsample_size != plate.size:
                        raise ValueError(
                            f"the site {site.name!r} is now subsampled, but was not when the guide was set up; "
                            "make the guide's first call with a minibatch"
                        )
                free = self._sample_local(site, posterior, latent) if site.is_local else segments[site.name]
                value, log_density = site.transform(free), 0.0
                if value is not free and poutine.get_mask() is not False:
                    log_density = -site.transform.log_abs_det_jacobian(free, value)
                    log_density = sum_rightmost(log_density, log_density.dim() - value.dim() + site.event_dim)
                point = Point(value, log_density, site.event_dim, validate_args=False)
                result[site.name] = pyro.sample(site.name, point)
        return result

    def _sample_local(self, site: Site, posterior: Posterior, latent: Tensor) -> Tensor:
        """Inside its plates, which scale its density as they do the model's, so that the ELBO is unbiased."""
        event_dim, batch = len(site.shape) - site.plate_dims, latent.shape[:-1]
        places = pyro.subsample(self._local_places[site.name].to(latent.device), event_dim=event_dim)
        rows = latent.reshape(batch.numel(), latent.shape[-1])
        moments = posterior.frame.locals_given(posterior.parameters, rows, places.flatten())
        mean, scale = (moment.reshape(_outside(site, batch) + places.shape) for moment in moments)
        conditional = dist.Normal(mean, scale, validate_args=False).to_event(event_dim)
        return pyro.sample(f"{site.name}_unconstrained", conditional, infer={"is_auxiliary": True})

    def _split(self, latent: Tensor) -> dict[str, Tensor]:
        sites, batch = self._joint_sites, latent.shape[:-1]
        segments = latent.split([site.shape.numel() for site in sites], -1) if len(sites) > 1 else [latent]
        pairs = zip(sites, segments, strict=False)
        return {site.name: segment.reshape(_outside(site, batch) + site.shape) for site, segment in pairs}

    def _check_shapes(self, args: tuple, kwargs: dict) -> None:
        """Run the model again whenever its arguments take new shapes."""
        values = (*args, *kwargs.values())
        shapes = tuple(value if isinstance(value, int) else tuple(getattr(value, "shape", ())) for value in values)
        if self._model is None or (signature := (torch.is_grad_enabled(), shapes)) in self._checked:
            return
        try:
            with poutine.block(), seeded(0), foreign_draws(), torch.no_grad():
                trace = poutine.trace(self.model).get_trace(*args, **kwargs)
        except Exception:  # as in a forecast, it may run only under its caller's handlers, who will call it next
            pass
        else:
            for site in self._sites:
                site.check(trace.nodes.get(site.name))
        self._checked.add(signature)

    def _posterior(self, args: tuple, kwargs: dict) -> Posterior:
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        return Posterior(*self._state())

    def get_posterior(self, *args: Any, **kwargs: Any) -> Posterior:
        """The unconstrained latents outside subsampled plates, as one vector in the order of `structure.names`."""
        return self._posterior(args, kwargs) if args or kwargs else Posterior(*self._state())

    def get_base_dist(self) -> dist.TorchDistribution:
        return dist.Normal(torch.zeros_like(self._state()[0].start.loc), 1.0).to_event(1)

    def get_transform(self, *args: Any, **kwargs: Any) -> PosteriorTransform:
        """The bijection from `get_base_dist()` to `get_posterior()`."""
        frame, parameters = self._state()
        first, copies = self._sites[0], 1
        # NeuTraReparam calls this inside the first site's plates, and adds the log-Jacobian to each element.
        if any(isinstance(handler, ReparamMessenger) for handler in _PYRO_STACK):
            if local := next(iter(self._local_places), None):
                raise ValueError(f"the site {local!r} is subsampled, so the guide cannot reparameterise the model")
            if set(first.plates) <= {plate.name for plate in poutine.runtime.get_plates()}:
                copies = first.value_shape[: first.plate_dims].numel()
        return PosteriorTransform(frame, parameters, 1 / copies)

    @property
    def structure(self) -> Structure:
        """The graph on the unconstrained latents outside subsampled plates, with names such as `h[17]`."""
        return self._state()[0].structure([label for site in self._joint_sites for label in site.labels])

    @property
    def hubs(self) -> list[str]:
        """The names of the latents that are parents of all the later ones."""
        frame, labels = self._state()[0], [label for site in self._joint_sites for label in site.labels]
        return [labels[hub] for hub in frame.start.order[: frame.hubs].tolist()]

    @torch.no_grad()
    def _loc_scale(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The marginal means and standard deviations of the unconstrained latents."""
        posterior = self.get_posterior(*args, **kwargs)
        return posterior.mean, posterior.stddev

    @torch.no_grad()
    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The marginal quantiles of each element of each site, along a new first axis, estimated from draws."""
        sites = self._site_draws(self.get_posterior(*args, **kwargs))
        return {site.name: _quantiles(site.transform(draws), quantiles) for site, draws in sites}

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each site at the medians of its unconstrained elements, so always within its support."""
        sites = self._site_draws(self.get_posterior(*args, **kwargs))
        return {site.name: site.transform(_quantiles(draws, [0.5])[0]) for site, draws in sites}

    def _site_draws(self, posterior: Posterior) -> Iterator[tuple[Site, Tensor]]:
        """Each site's fixed unconstrained draws, along a new first axis."""
        joint, start = posterior.fixed_draws, 0
        for site in self._sites:
            if site.is_local:
                places = self._local_places[site.name].flatten().to(joint.device)
                mean, scale = posterior.frame.locals_given(posterior.parameters, joint, places)
                with seeded(0):
                    noise = normal(mean, len(mean) // 2, len(places))
                draws = mean + scale * torch.cat([noise, -noise])
            else:
                draws = joint[:, start : (start := start + site.shape.numel())]
            yield site, draws.reshape(len(draws), *site.full_shape)

    def diagnose(self, *args: Any, **kwargs: Any) -> Diagnosis:
        """Judge the fit to the model with these arguments, by the Pareto k of the importance weights."""
        if self._options is None:
            raise RuntimeError("a pickled guide has no model to be judged against; load its state_dict into a new one")
        posterior, model = (
            self._posterior(args, kwargs),
            functools.partial(unblocked(self._options.model), *args, **kwargs),
        )
        self._check_shapes(args, kwargs)
        frame, like = posterior.frame, posterior.frame.start.loc
        with poutine.block(), own_precision(like.device), seeded(0):
            with foreign_draws():
                trace = poutine.trace(initialised(model, self._options.init_loc_fn)).get_trace()
            if hidden := hidden_sites(trace, self._sites):
                raise ValueError(f"the site {hidden[0]['name']!r} is not in this guide, which must hold every latent")
            sites = self._joint_sites + [site._replace(shape=site.full_shape) for site in self._sites if site.is_local]
            potential = Potential(model, sites, trace)
            if any(subsampled_plates(site) for site in trace.nodes.values() if site["type"] == "sample"):
                estimator = TraceEnum_ELBO(200, potential.nesting) if potential.enumerates else Trace_ELBO(200)
                with foreign_draws():
                    return Diagnosis(-estimator.loss(model, functools.partial(self, *args, **kwargs)), 200)
            count, places = (
                4000 if potential.cells < 10_000 else 1000,
                index(range(len(frame.start.local_loc)), like.device),
            )
            potential(torch.cat([like, frame.start.local_loc])[None], 0)  # one point shows whether it can vectorise
            log_joint, log_guide = [], []
            for span in spans(count, per_chunk(potential.cells, like.device)):
                z, log_q, _ = frame.draw(posterior.parameters, normal(like, span.stop - span.start, frame.size))
                if len(places):
                    mean, scale = frame.locals_given(posterior.parameters, z, places)
                    z = torch.cat([z, mean + scale * (noise := normal(mean))], 1)
                    log_q = log_q + noise_log_prob(noise) - scale.log().sum(1)
                log_joint.append(-potential(z, 0))
                log_guide.append(log_q)
        return Diagnosis.of(torch.cat(log_joint), torch.cat(log_guide), like.dtype)


def _outside(site: Site, batch: torch.Size) -> torch.Size:
    """Batch axes from outer plates, such as that of the particles, already leave room for the model's."""
    return batch[: max(0, len(batch) - site.plate_dims)]


def _quantiles(draws: Tensor, levels: Sequence[float]) -> Tensor:
    shares = torch.as_tensor(levels, dtype=draws.dtype, device=draws.device)
    blocks = draws.reshape(len(draws), -1).T.split(per_chunk(len(draws), draws.device, 1 << 22))
    return torch.cat([block.quantile(shares, 1) for block in blocks], -1).view(*shares.shape, *draws.shape[1:])
