"""Keeping a guide's start in Pyro's parameter store, beside the parameters that were trained for it.

The store holds parameters and their constraints, and users expect gradients for all that it lists. So the start,
which says what the parameters mean, rides on their constraint.
"""

from typing import Any

import pyro
from torch import Tensor
from torch.distributions import constraints
from torch.utils.weak import WeakIdKeyDictionary

from .frame import Tensors

_WEIGHTS = "hub_weights", "node_weights", "local_weights"  # a guide has at least one of these

# For each carrier that a guide is using, the store's table of constraints at the time. Clearing the store or
# loading into it makes other objects, so a carrier that is not here is a saved one, free to restore.
_taken, _loaded = WeakIdKeyDictionary(), WeakIdKeyDictionary()


def new_carrier() -> Any:
    """A constraint to the reals of torch's own class, so that any program can load the store."""
    return constraints.independent(constraints.real, 0)


def _table() -> dict[str, Any]:
    return {} if pyro.settings.get("module_local_params") else pyro.get_param_store()._constraints


def other_carrier(name: str, own: Any) -> Any:
    """The constraint of the parameters that are stored under a guide's `name`, unless it is its `own`."""
    found = (_table().get(f"{name}.{key}", own) for key in _WEIGHTS)
    return next((carrier for carrier in found if carrier is not own), None)


def take(carrier: Any, is_loaded: bool = False) -> None:
    if _taken.get(carrier) is not (table := _table()):
        _taken[carrier] = table
    if is_loaded:
        _loaded[carrier] = True


def was_loaded(name: str) -> bool:
    """Whether the guide that is using `name` got its state from the store."""
    return other_carrier(name, None) in _loaded


def is_taken(carrier: Any) -> bool:
    return carrier is not None and _taken.get(carrier) is _table()


def contents(name: str, carrier: Any = None) -> dict[str, Tensor]:
    """The parameters of the guide `name`, by their own names. With a `carrier`, only those that it constrains."""
    keys = [key for key, found in _table().items() if key.rpartition(".")[0] == name and carrier in (None, found)]
    return {key.rpartition(".")[2]: pyro.get_param_store()[key].detach() for key in keys}


def has(name: str, key: str) -> bool:
    return f"{name}.{key}" in _table()


def remove(name: str, keys: Tensors | list[str]) -> None:
    for key in keys:
        if has(name, key):
            del pyro.get_param_store()[f"{name}.{key}"]


def discard_saved(name: str, own: Any) -> None:
    """Remove any state under `name` that is waiting to be restored, in today's form or that of version 0.2."""
    remove(name, ["frame", "raw"])
    if (other := other_carrier(name, own)) is not None and not is_taken(other):
        remove(name, contents(name, other))
