"""Where a guide's state comes from: set-up, the parameter store, a `state_dict` or a pickle."""

import copy
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoContinuous, AutoGuide
from pyro.nn import PyroParam
from pyro.nn.module import pyro_method
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..factors.base import Factor
from . import store
from .frame import Frame, Start, Tensors
from .migration import unpacked
from .setup import Options, initialised, set_up
from .sites import Site, described, description, is_enumerated

_LARGEST_GRADIENT = 1e15  # Adam squares it, in float32
_guarded = WeakIdKeyDictionary()


class StatefulGuide(AutoContinuous):
    """The buffers are those of `start`, and the parameters are those that its `Frame` names."""

    start: Start | None

    def __init__(self, options: Options, family: type[Factor] | None, create_plates: Callable | None) -> None:
        AutoGuide.__init__(self, initialised(options.model, options.init_loc_fn), create_plates=create_plates)
        self._options: Options | None = options
        self._family, self._carrier = family, store.new_carrier()
        self._frame: Frame | None = None
        self._sites: list[Site] = []
        self._checked: set[tuple] = set()
        self.register_module("start", None)

    def reset(self) -> None:
        """Forget all that was learned, in the parameter store too. The next call sets the guide up afresh."""
        if self._options is None:
            raise RuntimeError("a pickled guide has no model to be set up for; make a new one")
        self._drop_parameters(keeping={})
        store.discard_saved(self._pyro_name, self._carrier)
        self._carrier, self._frame, self.start, self.prototype_trace = store.new_carrier(), None, None, None

    def _adopt(self, buffers: Tensors, values: Tensors, args: tuple, kwargs: dict) -> None:
        """Take this state in place of set-up, under a name that no other guide is using."""
        self._restore()
        self._install(buffers, values)
        self._setup_prototype(*args, **kwargs)

    def _prototype_hide_fn(self, msg: Any) -> bool:
        if msg["type"] != "sample" or msg["is_observed"] or site_is_subsample(msg) or is_enumerated(msg):
            return True
        if sequential := [frame.name for frame in msg["cond_indep_stack"] if not frame.vectorized]:
            raise NotImplementedError(
                f"the site {msg['name']!r} is in the sequential plate {sequential[0]!r}; use `with`, or a plain range"
            )
        return False

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        try:
            with poutine.block(), torch.inference_mode(False), torch.no_grad():
                self._read_model(args, kwargs)
        except BaseException:
            self.prototype_trace = None  # so that the next call starts afresh
            raise

    def _read_model(self, args: tuple, kwargs: dict) -> None:
        self._restore()
        AutoGuide._setup_prototype(self, *args, **kwargs)
        trace, saved = self.prototype_trace, None if self._frame is None else self._frame.start
        nodes = dict(trace.iter_stochastic_nodes())
        if saved is None:
            create_plates = (self if self.master is None else self.master()).create_plates
            plates = [] if create_plates is None else create_plates(*args, **kwargs)
            plates = [plates] if isinstance(plates, pyro.plate) else plates
            subsampled = [plate.name for plate in plates if plate.subsample_size != plate.size]
            self._hold([Site.of(site, subsampled) for site in nodes.values()])
            assert self._options is not None
            values = {name: site["value"] for name, site in nodes.items()}
            self._install(set_up(self._options, args, kwargs, self._sites, values, subsampled), None)
        else:  # sites that it was not trained for, such as observations left out to be predicted, are the model's
            self._hold(_saved_sites(saved, nodes, self._pyro_name))
        for name in set(trace.nodes) - {site.name for site in self._sites}:
            trace.remove_node(name)  # with the arguments, which would put the training data into a pickle
        used = {plate for site in self._sites for plate in site.plates}
        self._prototype_frames = {name: frame for name, frame in self._prototype_frames.items() if name in used}

    def _hold(self, sites: list[Site]) -> None:
        self._sites, self._joint_sites, self._checked = sites, [site for site in sites if not site.is_local], set()
        self._unconstrained_shapes = {site.name: site.shape for site in self._joint_sites}
        self.latent_dim, self._local_places, end = sum(site.shape.numel() for site in self._joint_sites), {}, 0
        for site in sites:
            if site.is_local:
                places = torch.arange(end, end := end + site.full_shape.numel(), device="cpu")
                self._local_places[site.name] = places.view(site.full_shape)

    @pyro_method
    def _state(self) -> tuple[Frame, Tensors]:
        """The frame and the parameters, which the parameter store may have replaced."""
        if self.prototype_trace is None:
            raise RuntimeError("the guide is not set up yet: call it once with the model's arguments")
        self._restore()
        assert self._frame is not None
        parameters = {name: getattr(self, name) for name in self._frame.shapes}
        for leaf in self.parameters():
            if leaf.requires_grad and leaf not in _guarded:
                _guarded[leaf] = leaf.register_hook(_finite)
        return self._frame, parameters

    def _restore(self) -> None:
        """Take any saved state under this guide's name. A name that another guide is using is left to it."""
        name, numbers = self._pyro_name, itertools.count(2)
        while store.is_taken(carrier := store.other_carrier(self._pyro_name, self._carrier)):
            self._pyro_name = f"{name}_{next(numbers)}"
        if self._pyro_name != name and carrier is None and self._frame is None and store.was_loaded(name):
            warnings.warn(
                f"this guide is not restored, since an earlier one took the loaded state of {name}; "
                "to restore it, load the parameter store again",
                stacklevel=2,
            )
        name = self._pyro_name
        if store.has(name, "frame") and store.has(name, "raw"):
            saved = store.contents(name)
            self._install(*unpacked(saved["frame"], saved["raw"], self._family))
            store.remove(name, ["frame", "raw"])
            store.take(self._carrier, is_loaded=True)
        elif carrier is not None:
            if not hasattr(carrier, "buffers"):
                raise ValueError(
                    f"the parameters of {name} were stored without their constraints, so it cannot be restored; "
                    "save the store with its own save() or get_state(), or call pyro.clear_param_store()"
                )
            self._install(carrier.buffers, store.contents(name, carrier), carrier)
            store.take(carrier, is_loaded=True)
        store.take(self._carrier)

    def _install(self, buffers: Tensors, values: Tensors | None, carrier: Any = None) -> None:
        """Take this start, with parameters at `values` or zero. Those that keep their shape stay the same objects."""
        frame = Frame(Start(buffers), self._family)
        if values is not None and {name: tuple(value.shape) for name, value in values.items()} != frame.shapes:
            raise _mismatch(self._pyro_name, "its parameters differ")
        if self.prototype_trace is not None and values is not None:
            self._hold(_saved_sites(frame.start, dict(self.prototype_trace.iter_stochastic_nodes()), self._pyro_name))
        self._drop_parameters(keeping=frame.shapes if carrier is None else {})
        self._frame, self.start, self._carrier = frame, frame.start, carrier or self._carrier
        self._carrier.buffers = dict(frame.start.named_buffers(remove_duplicate=False))
        present = dict(self.named_parameters())
        with poutine.block(), torch.no_grad():
            for name, shape in frame.shapes.items():
                value = frame.start.loc.new_zeros(shape) if values is None else values[name]
                if (leaf := present.get(f"{name}_unconstrained")) is None:
                    setattr(self, name, PyroParam(value.clone(), self._carrier))
                else:
                    leaf.data = value.clone()

    def _drop_parameters(self, keeping: dict[str, tuple[int, ...]]) -> None:
        stored = store.contents(self._pyro_name, self._carrier)
        for name, shape in {} if self._frame is None else self._frame.shapes.items():
            if keeping.get(name) != shape:
                store.remove(self._pyro_name, [name] * (name in stored))
                del self._pyro_params[name], self._parameters[f"{name}_unconstrained"]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **options: Any) -> None:
        """A state_dict brings its own structure, and may be loaded before the guide's first call."""
        saved = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if "packed" in saved and "raw_unconstrained" in saved:
            buffers, values = unpacked(saved["packed"], saved["raw_unconstrained"], self._family)
            del state_dict[prefix + "packed"], state_dict[prefix + "raw_unconstrained"]
        else:
            buffers = {key[6:]: value.clone() for key, value in saved.items() if key.startswith("start.")}
            values = {key[:-14]: value.detach() for key, value in saved.items() if key.endswith("_unconstrained")}
        if buffers:
            self._install(buffers, values)
            store.discard_saved(self._pyro_name, self._carrier)
            state_dict.update(self.state_dict(prefix=prefix))
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        if self._frame is not None:  # `to()` has replaced the buffers
            self._frame = Frame(self._frame.start, self._family)
            self._carrier.buffers = dict(self._frame.start.named_buffers(remove_duplicate=False))
        return self

    def __getstate__(self) -> dict[str, Any]:
        # Pyro's version also takes the model from the original.
        for tensor in self.parameters():
            vars(tensor).pop("unconstrained", None)  # the store's weak reference, which cannot be pickled
        options = self._options if self.prototype_trace is None else None
        return {**vars(self), "_model": None, "master": None, "_options": options, "_frame": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "packed" in state["_buffers"]:
            raise ValueError(
                "this guide was pickled by tree_density 0.2 or earlier; "
                "save its state_dict() under that version, and load that into a new guide"
            )
        super().__setstate__(state)
        self._frame = None if self.start is None else Frame(self.start, self._family)
        if self._options is not None:
            self._model = (initialised(self._options.model, self._options.init_loc_fn),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StatefulGuide":
        """Unlike a pickle, a copy shares the model, so it can be diagnosed and reset."""
        twin = memo[id(self)] = object.__new__(type(self))
        state = copy.deepcopy(self.__getstate__() | {"_options": None}, memo)
        twin.__setstate__(state | {"_options": self._options})
        return twin


def _saved_sites(start: Start, nodes: dict[str, Any], name: str) -> list[Site]:
    """The sites among `nodes` that a saved start holds."""
    if not len(start.sites):  # a migrated start knows only its size, so it holds the leading sites
        sites: list[Site] = []
        for node in nodes.values():
            if sum(site.shape.numel() for site in sites) < len(start.loc):
                sites.append(Site.of(node))
        if sum(site.shape.numel() for site in sites) != len(start.loc):
            raise _mismatch(name, f"it has {len(start.loc)} latents")
        start.sites = described(sites, start.loc.device)
    sites = []
    for site_name, entry in description(start.sites).items():
        if site_name not in nodes or list((site := Site.of(nodes[site_name])).full_shape) != entry["shape"]:
            raise _mismatch(name, f"it has a site {site_name!r} of shape {tuple(entry['shape'])}")
        sites.append(site._replace(is_local=entry["is_local"], shape=site.full_shape))
    return sites


def _mismatch(name: str, cause: str) -> ValueError:
    return ValueError(
        f"the saved state of {name} is from another model or factor: {cause}. If it is not wanted, call guide.reset()"
    )


def _finite(gradient: Tensor) -> Tensor | None:
    """One step on a gradient that is not finite would spoil the parameters, and the optimiser's state, for ever."""
    if torch.linalg.vector_norm(gradient) < _LARGEST_GRADIENT:
        return None
    warnings.warn("AutoTree ignored a gradient that was not finite; check the model's values", RuntimeWarning, 2)
    return torch.zeros_like(gradient)
