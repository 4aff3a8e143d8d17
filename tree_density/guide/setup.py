"""From a Pyro model to the start of its guide."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..fitting.fit import learn_structure
from ..progress import progress_bar
from ..randomness import foreign_draws, generator, normal, seeded
from ..structure import Structure, as_structure
from .covariance import stretched
from .discovery import Latents, Skeleton
from .frame import Tensors
from .gaussian import Gaussian
from .newton import Objective
from .potential import Energy, Potential, unblocked
from .sites import Site, bijection, described, flatten, is_enumerated, not_always_sampled, subsampled_plates
from .stages import Stages


class Options(NamedTuple):
    """The arguments of `AutoTree` that set-up reads."""

    model: Callable
    structure: Any
    max_parents: int | Literal["auto"]
    init_loc_fn: Callable
    init_scale: float
    rounds: int


def initialised(model: Callable, init_loc_fn: Callable) -> Callable:
    """The model, with its continuous latents at their initial values."""

    def value(site: Any) -> Any:
        try:
            return None if site["fn"].support.is_discrete else init_loc_fn(site)
        except NotImplementedError:
            bijection(site)  # names the site, if its support is the cause
            raise

    return InitMessenger(value)(model)


def hidden_sites(trace: Any, sites: list[Site]) -> list[Any]:
    """The latent sites that another guide must hold."""
    names, nodes = {site.name for site in sites}, trace.iter_stochastic_nodes()
    return [node for name, node in nodes if not (name in names or site_is_subsample(node) or is_enumerated(node))]


def set_up(
    options: Options,
    args: tuple,
    kwargs: dict,
    sites: list[Site],
    values: Tensors,
    subsampled: Collection[str],
    is_late: Callable[[], bool] = bool,
    progress: bool | None = None,
) -> Tensors:
    """The buffers of a `Start` for `sites`, which begin at `values`. The model may have further latents.

    `subsampled` names the plates that `create_plates` subsamples. Once it `is_late`, no new round begins.
    """
    if not any(site.shape.numel() for site in sites):  # such a guide only makes plates
        none = torch.zeros(0)
        return start_buffers(Gaussian.independent(none, none), sites, none)
    model = functools.partial(unblocked(options.model), *args, **kwargs)
    ordered = sorted(sites, key=lambda site: site.is_local)
    joint, loc = [site for site in sites if not site.is_local], flatten(ordered, values)
    given = None if options.structure is None else Skeleton.of(_read_structure(options, joint))
    seed = int(torch.randint(1 << 62, (), device="cpu", generator=generator("cpu")))  # so that restarts differ
    with seeded(seed), progress_bar(None, "setting up AutoTree", progress) as bar:
        with foreign_draws():
            prototype = poutine.trace(initialised(model, options.init_loc_fn)).get_trace()
        for site in sites:
            site.check(prototype.nodes.get(site.name))
            _check_batches(site, prototype, subsampled)
        others = [node for node in hidden_sites(prototype, sites) if not node["fn"].support.is_discrete]
        potential = Potential(model, ordered + [Site.of(node) for node in others], prototype)
        point = flatten(potential.sites, potential.values | dict(values)).double()
        _check_sites(potential, point, sites, prototype if unblocked(options.model) is options.model else None)
        # Find out whether the model can be vectorised, and so how many points are affordable.
        potential(point[None], 0), potential(point.expand(2, -1), 0)
        is_cheap = potential.is_vectorised and not potential.is_random

        def fitted(energy: Energy, among: list[Site], skeleton: Skeleton | None) -> Gaussian:
            sizes = [site.shape.numel() for site in among]
            is_local = np.repeat([site.is_local for site in among], sizes)
            total, first = sum(site.full_shape.numel() for site in among), point[: sum(sizes)]
            latents = Latents(np.repeat(sizes, sizes), is_local, total, potential.cells)
            stages = Stages(
                Objective(energy, first, potential.cells, is_cheap, bar.update, is_late),
                latents,
                skeleton,
                options.max_parents,
            )
            return stages.run(first, options.init_scale, options.rounds)

        def given_others(points: Tensor, seed: int) -> Tensor:
            return potential(torch.cat([points, point[len(loc) :].expand(len(points), -1)], 1), seed)

        if others and options.rounds:  # find where another guide's latents will settle, and hold them there
            point = fitted(potential, [site._replace(is_local=False) for site in potential.sites], None).loc
        return start_buffers(fitted(given_others if others else potential, ordered, given), sites, loc)


def start_buffers(q: Gaussian, sites: list[Site], like: Tensor) -> Tensors:
    """The buffers of the `Start` that is `q`, in the dtype of `like`."""
    buffers = _buffers(q, sites)
    buffers = {name: (tensor.to(like) if tensor.is_floating_point() else tensor) for name, tensor in buffers.items()}
    buffers = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in buffers.items()}
    return buffers | {"sites": described(sites, like.device)}


def _check_batches(site: Site, prototype: Any, subsampled: Collection[str]) -> None:
    """Left to itself, the guide would draw other rows than those whose data the model reads."""
    for plate in subsampled_plates(prototype.nodes[site.name]):
        if plate.name not in subsampled and prototype.nodes[plate.name]["fn"].subsample_size is None:
            raise ValueError(
                f"the site {site.name!r} is in the plate {plate.name!r}, whose rows the model picks with subsample=; "
                "give the guide the same plate with create_plates"
            )


def _check_sites(potential: Potential, point: Tensor, sites: list[Site], whole: Any) -> None:
    """At another point, the model must have the same sites, with the same shapes and supports.

    `whole` is the model's first trace, or None if some of its sites are blocked, and so free to come and go.
    """
    try:
        trace = potential.trace(point + 0.1 * normal(point))[0]
    except torch.linalg.LinAlgError:
        return
    if whole is not None and (new := [node for node in hidden_sites(trace, sites) if node["name"] not in whole]):
        raise not_always_sampled(new[0]["name"])
    for site in sites:
        site.check(node := trace.nodes.get(site.name))
        origin = node["value"].new_zeros(site.shape)
        if not subsampled_plates(node) and not Site.of(node).transform(origin).allclose(site.transform(origin)):
            raise ValueError(
                f"the support of the site {site.name!r} depends on other latents; "
                "sample a variable of fixed support, and compute this one from it"
            )


def _buffers(q: Gaussian, sites: list[Site]) -> dict[str, Tensor]:
    """The local latents come last. Where set-up saw only a batch of a plate, every row starts at that batch's mean."""
    covariance, local = q.covariance, [site for site in sites if site.is_local]
    arrows, slopes, scales, directions, duals, stretches = covariance
    sizes = [site.shape.numel() for site in local]
    size, nodes = len(q.loc) - sum(sizes), len(q.nodes) - sum(sizes)
    effects = stretched(q.response @ q.root, directions, duals, -stretches)
    # A slope's unit moves its child by a small part of the child's own noise.
    variances = arrows.solve(slopes, scales[:, None] * normal(scales, len(scales), 32)).square().mean(1)
    variances = variances.maximum(scales.square()) + effects.square().sum(1)
    siblings = arrows.children.bincount()[arrows.children]
    effects = effects - arrows.apply(slopes, effects)
    columns = torch.column_stack([q.loc[size:], scales[nodes:], effects[nodes:]])
    blocks = zip(local, columns.split(sizes), strict=False)
    columns = torch.cat([columns[:0], *(_for_every_row(site, block) for site, block in blocks)])
    return {
        "order": torch.cat([q.hubs, q.nodes[:nodes]]),
        "loc": q.loc[:size],
        "root": q.root,
        "scales": scales[:nodes],
        "effects": effects[:nodes].T,
        "arrows": torch.stack([arrows.children, arrows.parents]),
        "slopes": slopes,
        "slope_units": 0.3 * scales[arrows.children] / (variances[arrows.parents] * siblings).sqrt(),
        "directions": directions[:nodes],
        "duals": duals[:nodes],
        "stretches": stretches,
        "local_loc": columns[:, 0],
        "local_scales": columns[:, 1],
        "local_effects": columns[:, 2:].T,
    }


def _for_every_row(site: Site, columns: Tensor) -> Tensor:
    block = columns.reshape(*site.shape, columns.shape[1])
    partial = [dim for dim, size in enumerate(site.shape) if size != site.full_shape[dim]]
    block = block.mean(partial, keepdim=True) if partial else block
    return block.expand(*site.full_shape, -1).reshape(-1, columns.shape[1])


def _read_structure(options: Options, sites: list[Site]) -> Structure:
    structure, labels = options.structure, [label for site in sites for label in site.labels]
    if isinstance(structure, Mapping):
        if missing := [site.name for site in sites if site.name not in structure]:
            raise ValueError(f"the draws in structure= lack the site {missing[0]!r}")
        draws = flatten(sites, dict(structure), batch_dims=1)
        if draws.shape[1] != len(labels):
            raise ValueError("each site's draws in structure= must have shape (draws, *the site's shape)")
        limit = (4 if len(labels) <= 1024 else 1) if options.max_parents == "auto" else options.max_parents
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
