"""`infer`: the public call."""

import functools
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from pyro import poutine
from pyro.infer.autoguide import init_to_feasible, init_to_value
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..guide.auto_tree import AutoTree
from ..guide.setup import Options, set_up
from ..progress import progress_bar
from ..randomness import foreign_draws, generator, seeded
from ..tensors import own_precision, whole_number
from .chains import Chains
from .refit import Map
from .result import Inference
from .target import Target

_SETUP_ROUNDS = 30


def infer(
    model: Callable,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    draws: int = 400,
    seed: int | None = None,
    device: torch.device | str | None = None,
    max_seconds: float | None = None,
    progress: bool | None = None,
) -> Inference:
    """Draw from the posterior of `model(*args, **kwargs)`, by Hamiltonian Monte Carlo in the noise space of a guide.

    If the draws cannot be trusted, the result's `converged` is false, and a warning says why.

    Args:
        model: A Pyro model that does not subsample. Its discrete latents must be marked for parallel enumeration.
        draws: The least effective sample size of any continuous latent.
        seed: Fixes the draws, and leaves torch's random stream alone. By default it is drawn from that stream.
        device: Where to move the arguments' tensors and run the model. By default, where they are.
        max_seconds: When to stop, converged or not.
        progress: Whether to show a bar. By default it shows for a long run in a terminal or a notebook.
    """
    if not callable(model):
        raise TypeError(f"model must be a Pyro model, not {type(model).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the model's arguments, such as (x,), not {type(args).__name__}")
    if not (max_seconds is None or (isinstance(max_seconds, Real) and float(max_seconds) > 0)):
        raise ValueError(f"max_seconds must be a positive number, not {max_seconds!r}")
    draws, deadline = whole_number(draws, "draws", 1), time.monotonic() + (max_seconds or math.inf)
    if seed is None:
        seed = int(torch.randint(1 << 62, (), device="cpu", generator=generator("cpu")))
    model, args, kwargs, device = _placed(model, tuple(args), dict(kwargs or {}), device)

    def is_late() -> bool:
        return time.monotonic() > deadline

    with poutine.block(), seeded(whole_number(seed, "seed")), own_precision(device):
        target = Target(functools.partial(model, *args, **kwargs))
        if not target.is_batched:
            warnings.warn(
                "the model cannot be vectorised, so infer runs a few chains in turn, which is slow. "
                f"torch.vmap says: {target.potential.obstacle}",
                stacklevel=2,
            )
        values = target.latents(target.start)
        options = Options(
            model, None, "auto", init_to_value(values=values, fallback=init_to_feasible), 0.1, _SETUP_ROUNDS
        )
        guide = Map.of(set_up(options, args, kwargs, target.sites, values, (), is_late, progress))
        with progress_bar(None, "exploring", progress) as bar:
            chains = Chains(target, guide, is_late, bar)
            run = chains.run(draws)
        state = dict(chains.guide.frame.start.named_buffers(remove_duplicate=False)), chains.guide.parameters
        result = Inference(target, run, chains.gradients, functools.partial(_guide, model, args, kwargs, *state))
    if not result.converged:
        warnings.warn(" ".join(["infer has not converged.", *result.problems]), stacklevel=2)
    return result


def _placed(model: Callable, args: tuple, kwargs: dict, device: Any) -> tuple[Callable, tuple, dict, torch.device]:
    """The model and its arguments on one device, where its constants, such as those of `Normal(0, 1)`, are made too."""
    default = torch.empty(0).device
    if device is None:
        found = (leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        device = next((place for place in found if place.type != "cpu"), default)
    else:
        device = torch.empty(0, device=device).device
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    return model if device == default else functools.partial(_on_device, device, model), args, kwargs, device


def _on_device(device: torch.device, model: Callable, /, *args: Any, **kwargs: Any) -> Any:
    with device:
        return model(*args, **kwargs)


def _guide(model: Callable, args: tuple, kwargs: dict, buffers: Mapping, parameters: Mapping) -> AutoTree:
    guide = AutoTree(model)
    guide._pyro_name = "InferredAutoTree"  # any saved state of the user's own guide is left for it
    with seeded(0), foreign_draws():
        guide._adopt(buffers, parameters, args, kwargs)
    return guide
