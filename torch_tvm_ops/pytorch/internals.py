"""Every private torch call that the package makes, but for those in direct.py and inductor/, so that a new
release has little to check."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

allow_single_level_function = enable_single_level_autograd_function
parse_schema = torch._C.parse_schema
below_autograd: Any = torch._C._AutoDispatchBelowAutograd

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_WRAPPER_KEYS: list[Any] = [
    torch._C._parse_dispatch_key(name)
    for name in ("Python", "Functionalize", "FuncTorchGradWrapper", "FuncTorchBatched", "Batched")
]
_HANDLE_CALLS = (
    torch._ops.OpOverloadPacket.__call__.__code__,
    torch._ops.OpOverload.__call__.__code__,
    torch._ops.OpOverload.redispatch.__code__,
)


class _SingleLevelFunction(torch.autograd.function._SingleLevelFunction):
    """Unlike autograd.Function, this one may be applied inside a dispatcher kernel under torch.func."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


SingleLevelFunction: Any = _SingleLevelFunction


def _keyset(name: str) -> Any:
    return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))


def packet(name: str) -> Any:
    namespace, op = name.split("::")
    return getattr(getattr(torch.ops, namespace), op)


def name_of(handle: Any) -> str:
    """Of a packet, or of an overload's."""
    return str(getattr(handle, "overloadpacket", handle)._qualified_op_name)


def is_defined(name: str) -> bool:
    return bool(torch._C._jit_get_schemas_for_operator(name))


def is_defined_in_python(name: str) -> bool:
    """The dispatcher knows where each schema was registered, which for C++ is a source file."""
    if not is_defined(name):
        return False
    places = re.findall(r"^debug: registered at (.*):\d+$", torch._C._dispatch_dump(name), re.MULTILINE)
    return any(not place.endswith((".cpp", ".cc", ".cxx", ".cu", ".h")) for place in places)


def call_backend(overload: Any, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    return overload.redispatch(_keyset(device.type.upper()), *args, **kwargs)


def autocast_key(device_type: str) -> str | None:
    return _AUTOCAST_KEYS.get(device_type)


def without_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_keyset("AutocastCPU") | _keyset("AutocastCUDA"))


def past_vmap_mode() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_keyset("FuncTorchVmapMode"))


def single_level_function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(SingleLevelFunction)(name, (SingleLevelFunction,), members)
    function._backward_cls.apply = backward  # The engine calls this, and the usual one only looks for that.
    return function


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether it is negated, conjugated or zero by a flag alone, and not in its memory."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Whether a subclass or a transform sees its operators. csrc/runtime/autograd.h asks the same."""
    return any(map(torch._C._dispatch_keys(tensor).has, _WRAPPER_KEYS))


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it is one of torch.compile's stand-ins for a plain tensor."""
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor

    return isinstance(tensor, FakeTensor | FunctionalTensor)


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Lets a build use tensors of its own, whatever modes and transforms the caller is under."""
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        yield


def remove(library: torch.library.Library) -> None:
    """Takes back what a library registered, but leaves the ops' packets in `torch.ops`."""
    from torch.fx.operator_schemas import _SCHEMA_TO_SIGNATURE_CACHE

    while library._op_defs:
        _SCHEMA_TO_SIGNATURE_CACHE.pop((library._op_defs.pop(), ""), None)
    library._destroy()


def renew_overload(packet: Any, earlier: Sequence[Any]) -> Any:
    """Gives a packet the overload for its new schema, and makes the earlier ones call that too."""
    packet._dir.remove("default")
    del packet.default
    for overload in earlier:
        vars(overload).update(vars(packet.default))
    return packet.default


def copy_of(overload: Any) -> Any:
    """Another handle for an op, which can be given a function of its own."""
    handle = object.__new__(type(overload))
    vars(handle).update(vars(overload))
    return handle


def function_of(handle: Any) -> Any:
    """What a packet or an overload calls."""
    return handle._op


def set_function(handle: Any, function: Any) -> None:
    handle._op = function


def called_handle(frame: FrameType) -> Any:
    """The packet or overload that this frame is a call of, if it is one."""
    return frame.f_locals.get("self") if frame.f_code in _HANDLE_CALLS else None


def mark_for_compile_caches(name: str, fingerprint: str) -> None:
    """torch.compile's disk caches know an op only by name. This puts its content in their keys."""
    if "torch._dynamo" in sys.modules:
        from torch._inductor import config

        key = "torch.ops." + name.replace("::", ".")
        if config.unsafe_marked_cacheable_functions.get(key) != fingerprint:
            marked = {**config.unsafe_marked_cacheable_functions, key: fingerprint}
            config.unsafe_marked_cacheable_functions = dict(sorted(marked.items()))


def mark_as_random(overload: Any) -> None:
    """Inductor's freezing then neither folds a call into a constant, nor merges two equal ones. A tag would
    not do: only a trace shows that an op is random, and by then the op is declared."""
    if "torch._dynamo" in sys.modules:
        from torch._functorch.compile_utils import rand_ops
        from torch._inductor.constant_folding import _dont_constant_fold

        if overload not in _dont_constant_fold:
            _dont_constant_fold.append(overload)
        if overload.overloadpacket not in rand_ops:
            rand_ops.append(overload.overloadpacket)


def is_dynamo_tracing() -> bool:
    """Whether Dynamo is running an op on fake tensors, which it does even if its graph is in the caches."""
    from torch._dynamo.utils import get_current_node

    return get_current_node() is not None


def handle_dtensors(overload: Any, handler: Callable[..., Any]) -> None:
    """`handler(overload, args, kwargs)` then takes each call that has a DTensor."""
    from torch.distributed.tensor import DTensor

    DTensor._op_dispatcher._custom_op_handlers[overload] = handler


def local_tensor(tensor: Any, placements: Sequence[Any]) -> torch.Tensor:
    """A DTensor's share under other placements, for use below autograd."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec
    from torch.distributed.tensor._redistribute import redistribute_local_tensor

    wanted = DTensorSpec(tensor.device_mesh, tuple(placements), tensor._spec.tensor_meta)
    local: torch.Tensor = tensor._local_tensor
    return local if wanted == tensor._spec else redistribute_local_tensor(local, tensor._spec, wanted)


def distributed(local: torch.Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    """The DTensor of this shape that `local` is a share of."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    strides = torch.empty_permuted(shape, local.dim_order(), device="meta").stride()
    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), strides, local.dtype))
    return DTensor(local, spec, requires_grad=False)


def forget_traces() -> None:
    """Drops the graphs and shapes that this process derived from an op's earlier definition."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    FakeTensorMode.cache_clear()
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache

        _clear_sharding_prop_cache()
