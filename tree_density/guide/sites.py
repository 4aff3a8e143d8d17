"""A model's continuous latent sites, and their places in one unconstrained vector."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Transform, biject_to


class Site(NamedTuple):
    name: str
    transform: Transform
    shape: torch.Size
    """Unconstrained, in the call that it was read from."""
    full_shape: torch.Size
    """Unconstrained, with every plate whole."""
    value_shape: torch.Size
    """Constrained, with every plate whole."""
    event_dim: int
    plates: tuple[str, ...] = ()  # with defaults, a pickle of version 0.2 gets as far as the error that explains it
    is_local: bool = False
    """Whether it is in a subsampled plate."""

    @classmethod
    def of(cls, site: Any, subsampled: Collection[str] = ()) -> "Site":
        """`subsampled` names further plates that the guide will subsample."""
        name, support, frames = site["name"], site["fn"].support, site["cond_indep_stack"]
        if support.is_discrete:
            raise ValueError(
                f"the site {name!r} is discrete and not enumerated; mark it with "
                'infer={"enumerate": "parallel"} and use TraceEnum_ELBO, or hide it with poutine.block '
                "(see https://pyro.ai/examples/enumeration.html)"
            )
        transform, value_shape, event_dim = bijection(site), _whole_shape(site), site["fn"].event_dim
        plates = tuple(frame.name for frame in frames)
        is_local = bool(subsampled_plates(site)) or any(plate in subsampled for plate in plates)
        shape = transform.inv(site["value"]).shape
        full_shape = value_shape[: len(value_shape) - event_dim] + shape[len(value_shape) - event_dim :]
        return cls(name, transform, shape, full_shape, value_shape, event_dim, plates, is_local)

    @property
    def plate_dims(self) -> int:
        return len(self.value_shape) - self.event_dim

    @property
    def labels(self) -> list[str]:
        return labels(self.name, self.shape)

    def check(self, site: Any) -> None:
        """`site` is from another call of the model."""
        if site is None:
            raise not_always_sampled(self.name)
        # Pyro's forecasters take the guide's draws as the first part of a longer time plate.
        if (shape := _whole_shape(site)) != self.value_shape and (torch.is_grad_enabled() or "time" not in self.plates):
            raise ValueError(
                f"the site {self.name!r} had shape {tuple(self.value_shape)}, and now has {tuple(shape)}; "
                "after guide.reset(), the next call sets the guide up for new shapes"
            )


def bijection(site: Any) -> Transform:
    try:
        return biject_to(support := site["fn"].support)
    except NotImplementedError:
        raise ValueError(
            f"the site {site['name']!r} has the support {support}, which no bijection maps to real numbers; "
            "rewrite it with poutine.reparam (ProjectedNormalReparam, on a sphere), as LKJCholesky and scales "
            "(a covariance), or as a flat prior and a pyro.factor (a mixture); or hide it with poutine.block"
        ) from None


def labels(name: str, shape: Sequence[int]) -> list[str]:
    """A name for each element, such as `h[17]`."""
    return [f"{name}[{','.join(map(str, at))}]" if at else name for at in np.ndindex(*shape)]


def not_always_sampled(name: str) -> ValueError:
    return ValueError(f"the site {name!r} is not sampled in every call of the model, as AutoTree and infer need")


def is_enumerated(site: Any) -> bool:
    return bool(site["infer"].get("enumerate")) and site["fn"].has_enumerate_support


def subsampled_plates(site: Any) -> list[Any]:
    return [frame for frame in site["cond_indep_stack"] if frame.full_size not in (None, frame.size)]


def _whole_shape(site: Any) -> torch.Size:
    shape = list(site["fn"].batch_shape)
    for frame in subsampled_plates(site):
        shape[frame.dim] = frame.full_size
    return torch.Size(shape) + site["fn"].event_shape


def flatten(sites: Iterable[Site], values: Mapping[str, Tensor], batch_dims: int = 0) -> Tensor:
    """Constrained values as unconstrained vectors."""
    segments = [site.transform.inv(values[site.name]).detach() for site in sites]
    return torch.cat([segment.reshape(*segment.shape[:batch_dims], -1) for segment in segments], -1)


def described(sites: Sequence[Site], device: torch.device) -> Tensor:
    """The table of sites that is saved with a guide, as bytes, which any format for tensors can hold."""
    table = {site.name: {"shape": list(site.full_shape), "is_local": site.is_local} for site in sites}
    return torch.tensor(list(json.dumps(table).encode()), dtype=torch.uint8, device=device)


def description(table: Tensor) -> dict[str, Any]:
    return json.loads(bytes(table.tolist()))
