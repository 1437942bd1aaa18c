"""Every private torch call that the package makes, so that a new release has one file to check."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

# Unlike autograd.Function, this one may be applied inside a dispatcher kernel under torch.func.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
allow_single_level_function = enable_single_level_autograd_function
below_autograd: Any = torch._C._AutoDispatchBelowAutograd

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_pins: dict[str, torch.library.Library] = {}


def _keyset(name: str) -> Any:
    return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))


def packet(name: str) -> Any:
    namespace, op = name.split("::")
    return getattr(getattr(torch.ops, namespace), op)


def is_defined(name: str) -> bool:
    return bool(torch._C._jit_get_schemas_for_operator(name))


def call_backend(overload: Any, device: torch.device, args: Sequence[Any]) -> Any:
    return overload.redispatch(_keyset(device.type.upper()), *args)


def autocast_key(device_type: str) -> str | None:
    return _AUTOCAST_KEYS.get(device_type)


def without_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_keyset("AutocastCPU") | _keyset("AutocastCUDA"))


@contextlib.contextmanager
def outer_transforms_on() -> Iterator[None]:
    """A Function's forward runs with gradients off, which would blind an outer torch.func.grad."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Lets a build use tensors of its own, whatever modes and transforms the caller is under."""
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        yield


def undefine(name: str, library: torch.library.Library) -> None:
    """Removes an op. Its dispatcher entry stays, since old handles to it may still be called."""
    namespace, op = name.split("::")
    if name not in _pins:
        _pins[name] = torch.library.Library(namespace, "IMPL")
        _pins[name].impl(op, torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    library._destroy()


def forward_handles(old: Any, new: Any) -> None:
    """Makes a packet from before a redefinition, and its overload, call the new op."""
    overload = old.default
    vars(overload).update(vars(new.default))
    vars(old).update(vars(new))


def mark_for_compile_caches(name: str, fingerprint: str) -> None:
    """torch.compile's disk caches know an op only by name. This puts its content in their keys."""
    if "torch._dynamo" in sys.modules:
        from torch._inductor import config

        key = "torch.ops." + name.replace("::", ".")
        if config.unsafe_marked_cacheable_functions.get(key) != fingerprint:
            marked = {**config.unsafe_marked_cacheable_functions, key: fingerprint}
            config.unsafe_marked_cacheable_functions = dict(sorted(marked.items()))


def forget_traces() -> None:
    """Drops the graphs and shapes that this process derived from an op's earlier definition."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    FakeTensorMode.cache_clear()
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache

        _clear_sharding_prop_cache()
