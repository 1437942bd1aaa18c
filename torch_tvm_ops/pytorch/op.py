"""Op: the handle that a user holds. It stands for a name, and so follows each new definition of it."""

import functools
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from torch_tvm_ops.builder import locks
from torch_tvm_ops.builder.family import Traces
from torch_tvm_ops.builder.recipe import Recipe
from torch_tvm_ops.errors import DefinitionError
from torch_tvm_ops.spec.binding import complete
from torch_tvm_ops.spec.fingerprint import digest
from torch_tvm_ops.spec.reader import check_name
from torch_tvm_ops.spec.schema import Schema
from torch_tvm_ops.spec.signature import Signature
from torch_tvm_ops.spec.target import Target

from . import internals, registration
from .build import Compiled
from .definition import Definition
from .registration import BUILT_IN
from .traced import sharding
from .traced.definition import TracedDefinition

__all__ = ["BUILT_IN", "Build", "Op", "lookup", "qualified", "registry"]

Rule = TypeVar("Rule", bound=Callable[..., Any])
_ON_THE_DEFINITION = (
    "autocast_dtypes", "batch_dim", "bind", "declared_batch_dim", "gradient", "owner", "recipe", "vmap_rule",
)  # fmt: skip
registry: dict[str, "Op"] = {}


def lookup(name: str) -> "Op":
    """Pickles name this function, in this module."""
    return registry[registration.of(name).current.name]


class Build(Compiled):
    """The compiled code for one kind of call. It stays as it is when the op is defined again."""

    @property
    def op(self) -> "Op":
        return lookup(self.definition.name)

    def __repr__(self) -> str:
        return f"<Build of {self.definition.name} for {self.arch}>"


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
        self,
        name: str,
        signature: Signature | Schema,
        recipe: Recipe,
        owner: str,
        batch_dim: str | None = None,
        fuse: bool = True,
    ) -> None:
        self.name = qualified(name)
        definition: Definition
        if isinstance(recipe, Traces):
            definition = TracedDefinition(self.name, recipe.signature, recipe, owner, _derive)
        else:
            definition = Definition(self.name, signature, recipe, owner, batch_dim, _derive)
        definition.fuse = fuse
        self._packet: Any = registration.register(definition).packet
        registry[self.name] = self
        if isinstance(definition, TracedDefinition):
            sharding.register(definition)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._packet(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Op {self.name}{self.signature}>"

    def __fingerprint__(self) -> str:
        return self._definition.fingerprint

    def __reduce__(self) -> tuple[Any, ...]:
        """A module that holds an op can be copied and pickled: the op goes by name."""
        return lookup, (self.name,)

    if not TYPE_CHECKING:

        def __getattr__(self, member: str) -> Any:
            """Members that were released but are not documented, such as `recipe`, keep working."""
            if member == "build_case":
                return functools.partial(Build.of, self._definition)
            if member == "derive":
                return functools.partial(_derive, self.name)
            if member not in _ON_THE_DEFINITION:
                raise AttributeError(f"'Op' object has no attribute {member!r}")
            return getattr(self._definition, member)

        def __setattr__(self, member: str, value: Any) -> None:
            object.__setattr__(self._definition if member in _ON_THE_DEFINITION else self, member, value)

    @property
    def _definition(self) -> Definition:
        return registration.of(self.name).current

    @property
    def signature(self) -> Signature | Schema:
        """Its schema, if its ranks or dtypes are left to the call."""
        return self._definition.signature

    @property
    def overload(self) -> "torch._ops.OpOverload[..., Any]":
        """As `torch.library.opcheck` takes it."""
        return self._packet.default

    def build(self, *example_args: Any, arch: str | None = None, **example_kwargs: Any) -> Build:
        """Compiles what this call would need, without running it.

        With `arch`, such as "sm_90", no GPU is needed and the examples may be on any device.
        """
        definition = self._definition
        args = complete(self.name, definition.signature, example_args, example_kwargs)
        binding = definition.bind(args) if arch is None else definition.bind_for(args, Target.named(arch))
        target = Target.of(binding.device) if arch is None else Target.named(arch)
        return Build.of(definition, definition.case_of(binding, target)[0])

    def register_autograd(
        self, backward: Callable[..., Any], /, *, setup_context: Callable[..., Any] | None = None
    ) -> None:
        """As on `torch.library.custom_op`. It replaces a derived gradient."""
        definition = self._definition
        if definition.schema.mutates:
            raise DefinitionError(f"{self.name} mutates its arguments, so it cannot have a backward")
        definition.register_gradient(backward, setup_context)
        definition.forget_traces()

    @typing.overload
    def register_vmap(self, func: Rule) -> Rule: ...
    @typing.overload
    def register_vmap(self, func: None = None) -> Callable[[Rule], Rule]: ...
    def register_vmap(self, func: Callable[..., Any] | None = None) -> Any:
        """As on `torch.library.custom_op`: `func(info, in_dims, *args)` gives `(out, out_dims)`."""
        if func is None:
            return self.register_vmap
        self._definition.vmap_rule = func
        self._definition.forget_traces()
        return func

    def register_autocast(self, device_type: str, cast_inputs: torch.dtype) -> None:
        """As on `torch.library.custom_op`: under autocast, casts floating-point arguments."""
        key = internals.autocast_key(device_type)
        if key is None or not isinstance(cast_inputs, torch.dtype):
            raise DefinitionError('register_autocast takes "cpu" or "cuda", and a torch.dtype')
        self._definition.autocast_dtypes[device_type] = cast_inputs
        registration.of(self.name).enable_autocast(key)
        self._definition.forget_traces()


def _derive(served: str, suffix: str, signature: Signature | Schema, recipe: Recipe) -> Op:
    """An op that serves another. Its name changes with its content, so it is never stale."""
    stem = served.replace("::", "_")[:64]
    fuse = registration.of(served).current.fuse
    name = f"torch_tvm_ops::{stem}_{suffix}_{digest(repr(signature), recipe.fingerprint)[:12]}"
    name += "" if fuse else "_unfused"
    with locks.registration:
        return registry.get(name) or Op(name, signature, recipe, owner=name, fuse=fuse)
