"""An accelerator for machines that have none. Its tensors compute on the CPU, and keep CUDA's rules.

It also counts what bounds a GPU's speed: kernel launches, and waits of the host. Registering a backend cannot be
undone, so it needs a process of its own.
"""

import collections
import contextlib
import math

import torch
from torch.utils import backend_registration
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map

from tree_density.information import gram

NAME = "simulated"
counts, limits = collections.Counter(), {"bytes": math.inf}

_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_linalg_check_errors"}
_WAITS |= {"_unique2", "unique_consecutive", "unique_dim", "_linalg_eigh", "_linalg_svd", "allclose", "is_nonzero"}
_INDEXING = {"index", "index_put", "_index_put_impl"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}
_COPIES = {"copy", "_to_copy", "_has_compatible_shallow_copy_type"}
_libraries, _generators = [], {}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        remote = cls._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=torch.device(NAME, 0))
        remote.host = host
        return remote

    def __repr__(self):
        return f"Remote({self.host})"

    def _become(self, other):
        torch._C._TensorBase.data.__set__(self, other)
        self.host = other.host

    data = property(torch._C._TensorBase.data.__get__, _become)

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin._is_param = getattr(self, "_is_param", False)
        return twin

    @classmethod
    def __torch_dispatch__(cls, kernel, types, args=(), kwargs=None):
        return _launch(kernel, *args, **kwargs or {})


def _is_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, Remote)


def _enforce_rules(kernel, name, args, kwargs):
    indices = args[1] if name in _INDEXING else ()
    strays = [each for each in tree_leaves((args, kwargs)) if _is_host(each) and each.ndim]
    strays = [each for each in strays if not any(each is index for index in indices)]
    assert not strays, f"{name} mixes a host tensor with the device's"
    assert not (kernel._schema.is_mutable and _is_host(args[0])), f"{name} writes to a host tensor"
    assert name not in _PRODUCTS or args[0].is_floating_point(), f"CUDA has no {name} for integers"
    assert kwargs.get("generator") is None or kwargs["generator"]._cdata in _generators, f"{name}: a host generator"
    if name == "_int_mm":
        (rows, inner), columns = args[0].shape, args[1].shape[1]
        assert rows > 16 and inner % 8 == columns % 8 == 0 and args[0].stride(1) == args[1].stride(0) == 1
    is_masked = any(isinstance(index, Remote) and index.dtype == torch.bool for index in indices)
    is_unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
    counts["waits"] += name in _WAITS or is_masked or is_unsized


def _rounded(factor):
    """To the ten bits of TF32."""
    return (
        (factor.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32) if factor.dtype == torch.float32 else factor
    )


def _launch(kernel, *args, **kwargs):
    name, target = kernel._schema.name.split("::")[1].rstrip("_"), kwargs.get("device")
    is_remote = target is None or target.type == NAME
    if name in _COPIES:
        counts["waits"] += _is_host(args[0]) if name == "copy" else not is_remote
    else:
        _enforce_rules(kernel, name, args, kwargs)
    counts["launches"] += not kernel.is_view and "empty" not in name and name != "_unsafe_view"
    if target is not None and is_remote:
        kwargs["device"] = torch.device("cpu")
    owners = {id(each.host): each for each in tree_leaves((args, kwargs)) if isinstance(each, Remote)}
    host_args, host_kwargs = tree_map(lambda each: each.host if isinstance(each, Remote) else each, (args, kwargs))
    if name in _PRODUCTS and torch.backends.cuda.matmul.allow_tf32:
        host_args = (*host_args[:-2], *map(_rounded, host_args[-2:]))
    with torch._C.DisableTorchFunction():
        results = kernel(*host_args, **host_kwargs)

    if any(isinstance(each, torch.Tensor) and each.nbytes > limits["bytes"] for each in tree_leaves(results)):
        raise torch.cuda.OutOfMemoryError("simulated")

    def returned(result):
        if not isinstance(result, torch.Tensor):
            return result
        if kernel._schema.is_mutable and id(result) in owners:
            with no_dispatch():  # its shape may have changed
                if (owners[id(result)].shape, owners[id(result)].stride()) != (result.shape, result.stride()):
                    owners[id(result)]._become(Remote(result))
            return owners[id(result)]
        return Remote(result) if is_remote and not kernel._schema.is_mutable else result

    return tree_map(returned, results)


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, device):
        return contextlib.nullcontext()


class _GeneratorType(type):
    real = torch.Generator

    def __instancecheck__(cls, value):
        return isinstance(value, cls.real)

    def __call__(cls, device="cpu"):
        made = cls.real()
        if torch.device(device).type == NAME:
            _generators[made._cdata] = made
        return made


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.autograd.set_multithreading_enabled(False)
    _libraries[:] = everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_launch, "PrivateUse1")
    aten.impl("_copy_from", lambda source, to, *_: _launch(torch.ops.aten.copy_.default, to, source), "PrivateUse1")
    for name in "arange", "linspace", "logspace", "eye", "randperm", "tril_indices", "triu_indices":
        packet = getattr(torch.ops.aten, name)  # these would otherwise resize an empty tensor
        for kernel in (getattr(packet, overload) for overload in packet.overloads()):
            if any(argument.name == "device" for argument in kernel._schema.arguments):
                aten.impl(
                    kernel, lambda *args, kernel=kernel, **kwargs: _launch(kernel, *args, **kwargs), "PrivateUse1"
                )
    torch.Generator = _GeneratorType("Generator", (), {})
    gram.has_int8_products = lambda device: device.type == NAME
    return torch.device(NAME, 0)
