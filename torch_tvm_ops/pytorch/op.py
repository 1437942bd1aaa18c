"""Op: one definition, registered with torch.

The kernels in this file stand behind the C++ ones. They serve an op's first call, which brings
the C++ kernels in, and afterwards only what csrc/runtime/kernels.h hands back.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..engine import runtime
from ..engine.recipe import Recipe
from ..engine.variant import Variant
from ..errors import DefinitionError
from ..spec import expr
from ..spec.binding import Binding, bind, complete
from ..spec.case import Case
from ..spec.dtypes import DTYPES
from ..spec.fingerprint import digest
from ..spec.reader import check_name
from ..spec.signature import Signature
from ..spec.target import CPU, Target
from . import autograd, batching, internals, schema, sharding

BUILT_IN = "torch_tvm_ops"  # the owner of an op that gives way to a user's

registry: dict[str, "Op"] = {}
_lock = threading.RLock()
_retrying = threading.local()


@dataclass(frozen=True)
class Build:
    """The compiled code for one kind of call."""

    op: "Op"
    variant: Variant = field(repr=False)
    example: Binding = field(repr=False)
    callees: tuple["Build", ...] = field(repr=False)

    @property
    def path(self) -> Path:
        """The shared library."""
        return self.variant.library

    @property
    def source(self) -> str:
        """The generated code."""
        return self.variant.source.read_text(encoding="utf-8")

    @property
    def arch(self) -> str:
        return self.variant.facts.arch


def qualified(name: object) -> str:
    if not isinstance(name, str):
        raise DefinitionError(f"an op's name must be a string, not {type(name).__name__}")
    namespace, separator, op = name.rpartition("::")
    namespace = check_name(namespace if separator else "tvm", "the namespace")
    is_taken = hasattr(type(torch.ops), namespace) or namespace == "loaded_libraries"
    if is_taken or namespace in ("aten", "prim", "prims", "_", "higher_order"):
        raise DefinitionError(f"the namespace {namespace!r} is torch's own")
    if check_name(op, "the op name") in ("name", "_dir") or op.startswith("__"):
        raise DefinitionError(f"the op name {op!r} would hide an attribute of torch.ops.{namespace}")
    return f"{namespace}::{op}"


class Op:
    """A registered operator. Calling it is the same as calling `torch.ops.<namespace>.<op>`."""

    def __init__(
        self, name: str, signature: Signature, recipe: Recipe, owner: str, batch_dim: str | None = None
    ) -> None:
        self.name = qualified(name)
        self.signature = signature
        self.recipe = recipe
        self.owner = owner
        self.declared_batch_dim = batching.check_batch_dim(signature, batch_dim)
        self.gradient = autograd.Gradient(self)
        self.vmap_rule: Callable[..., Any] | None = None
        self.autocast_dtypes: dict[str, torch.dtype] = {}
        self._native: runtime.NativeOp | None = None
        self._earlier_packets: list[Any] = []
        self._was_traced = False
        self._fingerprint: str | None = None
        with _lock:
            self._register()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._packet(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Op {self.name}{self.signature}>"

    def __fingerprint__(self) -> str:
        return digest(self.name, repr(self.signature), self.recipe.fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        """A module that holds an op can be copied and pickled: the op goes by name."""
        return lookup, (self.name,)

    @property
    def overload(self) -> Any:
        return self._packet.default

    def build(self, *example_args: Any, arch: str | None = None, **example_kwargs: Any) -> Build:
        """Compiles what this call would need, without running it.

        With `arch`, such as "sm_90", no GPU is needed and the examples may be on any device.
        """
        args = complete(self.name, self.signature, example_args, example_kwargs)
        binding = bind(self.name, self.signature, args, any_device=arch is not None)
        target = Target.of(binding.device) if arch is None else Target.named(arch)
        return self.build_case(Case(binding, target, can_run=_can_run(binding, target)))

    def build_case(self, case: Case) -> Build:
        variant = self.recipe.obtain(case)
        callees = []
        for call in variant.facts.callees:
            callee = lookup(call["name"])
            args = [_example(argument, case.binding) for argument in call["arguments"]]
            binding = bind(callee.name, callee.signature, args)
            callees.append(callee.build_case(Case(binding, case.target, case.general)))
        return Build(self, variant, _without_data(case.binding), tuple(callees))

    def register_autograd(
        self, backward: Callable[..., Any], /, *, setup_context: Callable[..., Any] | None = None
    ) -> None:
        """As on `torch.library.custom_op`. It replaces a derived gradient."""
        if self.signature.mutates:
            raise DefinitionError(f"{self.name} mutates its arguments, so it cannot have a backward")
        self.gradient = autograd.Gradient(self, backward, setup_context)
        self._changed()

    def register_vmap(self, func: Callable[..., Any] | None = None) -> Any:
        """As on `torch.library.custom_op`: `func(info, in_dims, *args)` gives `(out, out_dims)`."""
        if func is None:
            return self.register_vmap
        self.vmap_rule = func
        self._changed()
        return func

    def register_autocast(self, device_type: str, cast_inputs: torch.dtype) -> None:
        """As on `torch.library.custom_op`: under autocast, casts floating-point arguments."""
        key = internals.autocast_key(device_type)
        if key is None or not isinstance(cast_inputs, torch.dtype):
            raise DefinitionError('register_autocast takes "cpu" or "cuda", and a torch.dtype')
        if device_type not in self.autocast_dtypes:
            self._library.impl(self._short_name, self._autocast, key)
        self.autocast_dtypes[device_type] = cast_inputs
        self._changed()

    def bind(self, args: Sequence[Any]) -> Binding:
        return bind(self.name, self.signature, args)

    def batch_dim(self, binding: Binding) -> str | None:
        """The dimension whose slices are independent: as declared, else as proved."""
        if self.declared_batch_dim or any(
            type(v) is not int for v in map(binding.values.get, self.signature.specialize)
        ):
            return self.declared_batch_dim
        with internals.outside_tracing():
            proved = self.recipe.batch_dim(Case(binding, CPU, general=True))
        return proved if proved and not batching.objection(self.signature, proved) else None

    def derive(self, suffix: str, signature: Signature, recipe: Recipe) -> "Op":
        """An op that serves this one. Its name changes with its content, so it is never stale."""
        stem = self.name.replace("::", "_")[:64]
        name = f"torch_tvm_ops::{stem}_{suffix}_{digest(repr(signature), recipe.fingerprint)[:12]}"
        with _lock:
            return registry.get(name) or Op(name, signature, recipe, owner=name)

    @property
    def _short_name(self) -> str:
        return self.name.partition("::")[2]

    def _register(self) -> None:
        earlier = registry.get(self.name)
        check_available(self.name, self.owner)
        text = self._short_name + schema.schema(self.signature)
        try:
            torch._C.parse_schema(text)
        except RuntimeError as error:
            raise DefinitionError(f"torch does not accept the schema {text}: {error}") from None
        if earlier is not None:
            earlier._retire()
        library = self._library = torch.library.Library(self.name.partition("::")[0], "FRAGMENT")
        library.define(text, tags=schema.tags(self.signature))
        library.impl(self._short_name, self._prepare_and_call, "CompositeExplicitAutograd")
        library.impl(self._short_name, lambda *args: self.gradient.dispatch(args), "Autograd")
        torch.library.register_fake(self.name, self._fake, lib=library)
        torch.library.register_vmap(self.name, self._vmap, lib=library)
        self._packet = internals.packet(self.name)
        self._earlier_packets = [*earlier._earlier_packets, earlier._packet] if earlier else []
        for packet in self._earlier_packets:
            internals.forward_handles(packet, self._packet)
        registry[self.name] = self
        if runtime.is_loaded():
            self._activate()

    def _retire(self) -> None:
        if self._native is not None:
            self._native.close()
        internals.undefine(self.name, self._library)
        self._changed()

    def _changed(self) -> None:
        self._fingerprint = None
        if self._was_traced:
            self._was_traced = False
            internals.forget_traces()

    def _activate(self) -> runtime.NativeOp:
        with _lock:
            if self._native is None:
                self._native = runtime.NativeOp(self.name, self.signature)
            return self._native

    def _prepare_and_call(self, *args: Any) -> Any:
        binding = self.bind(args)
        device = binding.device
        if device.type not in ("cpu", "cuda"):
            raise binding.error(f"ops run on CUDA and on the CPU, but the arguments are on {device}")
        if getattr(_retrying, "op", None) is self:
            raise binding.error("the runtime refused these arguments, although they fit the signature")
        target = Target.of(device)
        with internals.outside_tracing():
            case = Case(binding, target, can_run=_can_run(binding, target))
            variants = [self.recipe.obtain(case), *self.recipe.ready(case)]
        with _lock:
            for variant in variants:
                self._activate().install(variant, device)
        _retrying.op = self
        try:
            return internals.call_backend(self.overload, device, list(binding.arguments.values()))
        finally:
            _retrying.op = None

    def _fake(self, *args: Any) -> Any:
        self._was_traced = True
        if self.owner != self.name:  # A derived op has its content in its name.
            rules = (self.gradient.rules, self.vmap_rule, self.autocast_dtypes)
            with internals.outside_tracing():  # A rule may capture real tensors.
                self._fingerprint = self._fingerprint or digest(self, rules, self.declared_batch_dim)
            internals.mark_for_compile_caches(self.name, self._fingerprint)
        sharding.register(self)
        return schema.fake_outputs(self.bind(args))

    def _vmap(self, info: Any, in_dims: Sequence[Any], *args: Any) -> Any:
        full = complete(self.name, self.signature, args)
        dims = (*in_dims, *[None] * (len(full) - len(in_dims)))
        if self.vmap_rule is not None:
            return self.vmap_rule(info, dims, *full)
        return batching.vmap(self, info.batch_size, dims, full)

    def _autocast(self, *args: Any) -> Any:
        def cast(parameter: Any, value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or parameter.name in self.signature.mutates:
                return value
            dtype = self.autocast_dtypes.get(value.device.type)
            is_eligible = value.is_floating_point() and value.dtype != torch.float64
            return value.to(dtype) if dtype and is_eligible else value

        with internals.without_autocast():
            return self.overload(*map(cast, self.signature.parameters, args))


def check_available(name: str, owner: str) -> None:
    earlier = registry.get(name)
    if earlier is None and internals.is_defined(name):
        raise DefinitionError(f"{name} is already an operator, defined outside this package")
    if earlier is not None and earlier.owner not in (owner, BUILT_IN):
        raise DefinitionError(
            f"{name} is already defined by module {earlier.owner!r}; "
            f"choose another name, or a namespace such as 'mine::{name.partition('::')[2]}'"
        )


def lookup(name: str) -> Op:
    if name not in registry:
        raise DefinitionError(f"{name} is not defined in this process")
    return registry[name]


def _can_run(binding: Binding, target: Target) -> bool:
    if binding.device.type != "cuda" or Target.of(binding.device) != target:
        return False
    with torch.cuda.device(binding.device):
        return not torch.cuda.is_current_stream_capturing()


def _without_data(binding: Binding) -> Binding:
    """The same call on meta tensors, so that a Build keeps no memory alive."""

    def hollow(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        empty = torch.empty(0, dtype=value.dtype, device="meta")
        return empty.as_strided(value.shape, value.stride(), value.storage_offset())

    return bind(binding.name, binding.signature, [*map(hollow, binding.arguments.values())])


def _example(argument: Any, caller: Binding) -> Any:
    """A stand-in for one argument of a callee, from its description in Facts.callees."""

    def size(text: str) -> int:
        value = expr.parse(text)
        return int(expr.evaluate(value, dict.fromkeys(expr.symbols(value), 1) | caller.values))

    if isinstance(argument, dict):
        shape = [size(text) for text in argument["shape"]]
        return torch.empty(shape, dtype=DTYPES[argument["dtype"]].torch, device="meta")
    if isinstance(argument, str):
        return caller.arguments[argument] if argument in caller.arguments else size(argument)
    return argument
