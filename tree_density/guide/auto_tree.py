"""`AutoTree`: the guide."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.util import sum_rightmost
from pyro.infer.autoguide import AutoContinuous, AutoGuide, init_to_feasible
from pyro.nn import PyroParam
from pyro.nn.module import pyro_method
from pyro.poutine.reparam_messenger import ReparamMessenger
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..factors.base import Factor
from ..factors.gaussian import LinearGaussian
from ..models.grouping import continuous_family
from ..randomness import foreign_draws, seeded
from ..structure import Structure
from ..tensors import per_chunk, whole_number
from . import store
from .frame import Frame
from .posterior import Point, Posterior, PosteriorTransform
from .potential import Site, is_enumerated, is_subsampled, unblocked
from .setup import initialised, set_up


class AutoTree(AutoContinuous):
    """A guide whose latents form a tree and a few hubs, learned from the posterior's curvature.

    It stands wherever `AutoNormal` does. Its first call learns the structure, and starts the parameters
    at the best Gaussian that it can find.

    Args:
        model: A Pyro model. Its discrete latents must be enumerated, or hidden by `poutine.block`.
        factor: `"gaussian"`, whose scales depend on the hubs, `"flow"`, or a subclass of `Factor`.
        structure: To use in place of the learned one: a `Structure`, a networkx graph, pairs of indices or
            of names such as `"h[17]"`, or a mapping from sites to posterior draws to learn it from.
        init_loc_fn: Where the latents start, before set-up moves them.
        init_scale: Their scale there.
        setup_rounds: Newton rounds in set-up. With 0 the guide starts exactly as `AutoNormal` does.
        create_plates: As for `AutoNormal`.
    """

    raw: Any
    packed: Tensor | None

    def __init__(
        self,
        model: Callable,
        *,
        factor: str | type[Factor] = "gaussian",
        structure: Any = None,
        init_loc_fn: Callable = init_to_feasible,
        init_scale: float = 0.1,
        setup_rounds: int = 30,
        create_plates: Callable | None = None,
    ) -> None:
        if not isinstance(init_scale, int | float) or not 0 < init_scale < math.inf:
            raise ValueError(f"init_scale must be a positive number, not {init_scale!r}")
        family, rounds = continuous_family(factor), whole_number(setup_rounds, "setup_rounds")
        AutoGuide.__init__(self, initialised(model, init_loc_fn), create_plates=create_plates)
        self._family = None if family is LinearGaussian else family
        self._options: Any = model, structure, init_loc_fn, float(init_scale), rounds
        self._frame: Frame | None = None
        self._checked: set[tuple] = set()
        self.register_buffer("packed", None)

    @staticmethod
    def _prototype_hide_fn(msg: Any) -> bool:
        return msg["type"] != "sample" or msg["is_observed"] or site_is_subsample(msg) or is_enumerated(msg)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        try:
            with poutine.block(), torch.inference_mode(False), torch.no_grad():
                self._read_model(args, kwargs)
        except BaseException:
            self.prototype_trace = None  # so that the next call starts afresh
            raise

    def _read_model(self, args: tuple, kwargs: dict) -> None:
        AutoGuide._setup_prototype(self, *args, **kwargs)
        nodes = dict(self.prototype_trace.iter_stochastic_nodes())
        for name, site in nodes.items():
            if site["fn"].support.is_discrete:
                raise ValueError(
                    f"the site {name!r} is discrete and not enumerated; mark it with "
                    'infer={"enumerate": "parallel"} and use TraceEnum_ELBO, or hide it with poutine.block'
                )
            if is_subsampled(site):
                raise ValueError(
                    f"the site {name!r} is in a subsampled plate, which AutoTree cannot hold; hide it with "
                    "poutine.block and give it an AutoNormal in an AutoGuideList, or do not subsample"
                )
        self._sites = [Site.of(site) for site in nodes.values()]
        self._unconstrained_shapes = {site.name: site.shape for site in self._sites}
        self.latent_dim = sum(site.shape.numel() for site in self._sites)
        if not self.latent_dim:
            raise ValueError("the model has no continuous latent variables for AutoTree to hold")
        self._checked.add(_signature(args, kwargs))
        self._pyro_name = store.free_name(self._pyro_name)
        if self.packed is None and (saved := store.frame(self._pyro_name)) is not None:
            self.packed = saved
        if self.packed is None:
            model, *options = self._options
            whole = functools.partial(unblocked(model), *args, **kwargs)
            self.packed = set_up(whole, self._sites, {name: site["value"] for name, site in nodes.items()}, *options)
        if "raw" not in self._pyro_params:
            self.raw = PyroParam(self.packed.new_zeros(sum(Frame(self.packed, self._family).sizes)))

    @pyro_method
    def _state(self) -> tuple[Frame, Tensor]:
        """The frame and the parameters, which the parameter store may have replaced."""
        if self.prototype_trace is None or self.packed is None:
            raise RuntimeError("the guide is not set up yet: call it once with the model's arguments")
        packed = store.synchronise(self._pyro_name, self.packed)
        if self._frame is None or self._frame.packed is not packed:
            self.packed, self._frame = packed, Frame(packed, self._family)
        raw = self.raw
        if self._frame.size != self.latent_dim or (not torch.jit.is_tracing() and len(raw) != sum(self._frame.sizes)):
            raise ValueError(
                f"the saved state of {self._pyro_name} is from another model or factor; "
                "if it is not wanted, call pyro.clear_param_store()"
            )
        return self._frame, raw

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Sample every latent site, and return their values by name."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        if self._model and not torch.jit.is_tracing():
            self._check_shapes(args, kwargs)
        latent = self.sample_latent(*args, **kwargs)
        plates, result = self._create_plates(*args, **kwargs), {}
        for site, unconstrained in zip(self._sites, self._split(latent), strict=True):
            value, log_density = site.transform(unconstrained), 0.0
            if value is not unconstrained and poutine.get_mask() is not False:
                log_density = -site.transform.log_abs_det_jacobian(unconstrained, value)
                log_density = sum_rightmost(log_density, log_density.dim() - value.dim() + site.event_dim)
            with ExitStack() as stack:
                for name in site.plates:
                    stack.enter_context(plates[name])
                result[site.name] = pyro.sample(
                    site.name, Point(value, log_density, site.event_dim, validate_args=False)
                )
        return result

    def _check_shapes(self, args: tuple, kwargs: dict) -> None:
        """Run the model again whenever its arguments take new shapes."""
        if (signature := _signature(args, kwargs)) not in self._checked:
            with poutine.block(), seeded(0), foreign_draws(), torch.no_grad():
                trace = poutine.trace(self.model).get_trace(*args, **kwargs)
            for site in self._sites:
                site.check(trace.nodes.get(site.name))
            self._checked.add(signature)

    def _split(self, latent: Tensor) -> list[Tensor]:
        """Batch axes from outer plates, such as that of the particles, already leave room for the model's."""
        segments = latent.split([site.shape.numel() for site in self._sites], -1) if len(self._sites) > 1 else [latent]
        batch, shaped = latent.shape[:-1], []
        for site, segment in zip(self._sites, segments, strict=True):
            plate_dims = len(site.value_shape) - site.event_dim
            shaped.append(segment.reshape(batch[: max(0, len(batch) - plate_dims)] + site.shape))
        return shaped

    def get_posterior(self, *args: Any, **kwargs: Any) -> Posterior:
        """The distribution of the unconstrained latents, as one vector in the order of `structure.names`."""
        if self.prototype_trace is None and (args or kwargs):
            self._setup_prototype(*args, **kwargs)
        return Posterior(*self._state())

    def get_base_dist(self) -> dist.TorchDistribution:
        return dist.Normal(torch.zeros_like(self._state()[0].loc), 1.0).to_event(1)

    def get_transform(self, *args: Any, **kwargs: Any) -> PosteriorTransform:
        """The bijection from `get_base_dist()` to `get_posterior()`."""
        frame, raw = self._state()
        first, copies = self._sites[0], 1
        # NeuTraReparam calls this inside the first site's plates, and adds the log-Jacobian to each element.
        is_reparam = any(isinstance(handler, ReparamMessenger) for handler in _PYRO_STACK)
        if is_reparam and set(first.plates) <= {plate.name for plate in poutine.runtime.get_plates()}:
            copies = first.value_shape[: len(first.value_shape) - first.event_dim].numel()
        return PosteriorTransform(frame, raw, 1 / copies)

    @property
    def structure(self) -> Structure:
        """The graph on the unconstrained latents, with names such as `h[17]`."""
        return self._state()[0].skeleton.structure([label for site in self._sites for label in site.labels])

    @property
    def hubs(self) -> list[str]:
        """The names of the latents that are parents of all the later ones."""
        labels = [label for site in self._sites for label in site.labels]
        return [labels[hub] for hub in self._state()[0].skeleton.hubs.tolist()]

    @torch.no_grad()
    def _draws(self, *args: Any, **kwargs: Any) -> Tensor:
        """(size, draws), antithetic and always from the same noise, so that summaries repeat."""
        posterior = self.get_posterior(*args, **kwargs)
        frame, raw = posterior.frame, posterior.raw
        cost = frame.size * (1 if self._family is None else 16)
        pairs = min(16_384, max(128, 4_000_000 // cost))
        noise = raw.new_empty(pairs, frame.size).normal_(generator=torch.Generator(raw.device).manual_seed(0))
        if pairs >= 2 * frame.size:  # with exact second moments, a Gaussian's standard deviations are exact
            root = torch.linalg.cholesky(noise.T @ noise / pairs, upper=True)
            noise = torch.linalg.solve_triangular(root, noise, upper=True, left=False)
        chunks = noise.split(per_chunk(cost, raw.device))
        return torch.cat([frame.draw(raw, torch.cat([chunk, -chunk])).value.T for chunk in chunks], 1)

    def _loc_scale(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The marginal means and standard deviations of the unconstrained latents."""
        draws = self._draws(*args, **kwargs)
        return draws.mean(1), draws.std(1, correction=0)

    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each site's marginal quantiles, along a new first axis, estimated from draws."""
        draws = self._draws(*args, **kwargs)
        levels = torch.as_tensor(quantiles, dtype=draws.dtype, device=draws.device)
        blocks = draws.split(per_chunk(draws.shape[1], draws.device, 1 << 22))
        rows = [self._split(row) for row in torch.cat([block.quantile(levels, 1) for block in blocks], 1)]
        return {
            site.name: site.transform(torch.stack(by_quantile))
            for site, *by_quantile in zip(self._sites, *rows, strict=True)
        }

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each site's marginal medians, estimated from draws."""
        return {name: value[0] for name, value in self.quantiles([0.5], *args, **kwargs).items()}

    def __getstate__(self) -> dict[str, Any]:
        # Pyro's version also takes the model from the original.
        for tensor in *self.parameters(), *self.buffers():
            vars(tensor).pop("unconstrained", None)  # the store's weak reference, which cannot be pickled
        options = None if self.prototype_trace is not None else self._options
        return {**vars(self), "_model": None, "master": None, "_options": options, "_frame": None}

    def _apply(self, *args: Any, **kwargs: Any) -> "AutoTree":
        store.forget(self._pyro_name, self.packed)  # after `to()`, the stored frame would be the old one
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **options: Any) -> None:
        """A state_dict brings its own structure, and may be loaded before the guide's first call."""
        if prefix + "packed" in state_dict and prefix + "raw_unconstrained" in state_dict:
            packed = state_dict[prefix + "packed"].detach().clone()
            raw = state_dict[prefix + "raw_unconstrained"]
            if self.prototype_trace is not None and int(packed[0]) != self.latent_dim:
                raise ValueError(f"the state_dict is for {int(packed[0])} latents, but the model has {self.latent_dim}")
            store.forget(self._pyro_name, self.packed)
            self.packed = packed
            if "raw" not in self._pyro_params or self.raw_unconstrained.shape != raw.shape:
                self.raw = PyroParam(raw.detach().clone())
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)


def _signature(args: tuple, kwargs: dict) -> tuple:
    """What about the model's arguments could change its shapes."""
    return tuple(
        value if isinstance(value, int) else tuple(getattr(value, "shape", ())) for value in (*args, *kwargs.values())
    )
