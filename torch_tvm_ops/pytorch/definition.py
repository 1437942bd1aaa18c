"""Definition: a declaration with the rules that were registered for it, and the Python kernels that run it.

These kernels stand behind the C++ ones. They serve an op's first call, which brings the C++ kernels
in, and afterwards only what csrc/runtime/kernels.h hands back.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_tvm_ops.builder import locate, locks, runtime
from torch_tvm_ops.builder.recipe import NoGradient, Recipe
from torch_tvm_ops.builder.variant import Variant
from torch_tvm_ops.errors import CallError
from torch_tvm_ops.spec.binding import Binding, complete
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.fingerprint import digest, following_imports
from torch_tvm_ops.spec.loosening import loosened
from torch_tvm_ops.spec.schema import Argument, Schema
from torch_tvm_ops.spec.signature import Signature
from torch_tvm_ops.spec.target import Target

from . import autograd, batching, inductor, internals, missing_gradient, schema, sharding
from .declaration import Declaration
from .deriver import Define

_retrying = threading.local()


class Definition(Declaration):
    def __init__(
        self,
        name: str,
        signature: Signature | Schema,
        recipe: Recipe,
        owner: str,
        batch_dim: str | None,
        define: Define,
    ) -> None:
        super().__init__(name, signature, recipe, owner, batch_dim)
        self._define = define
        self.gradient = autograd.Gradient(self, define)
        self.vmap_rule: Callable[..., Any] | None = None
        self.autocast_dtypes: dict[str, torch.dtype] = {}
        # Given when it is registered.
        self.install: Callable[[Signature, Iterable[Variant], torch.device, bool], None]
        self.restart: Callable[[], None]  # has the C++ kernels forget all that they were given
        # The traced ops that have looked into this one.
        self.dependents: weakref.WeakSet[Any] = weakref.WeakSet()
        self._was_traced = False
        self._compile_key: str | None = None

    def forget_traces(self) -> None:
        """For when this is replaced, or gets another rule."""
        self._compile_key = None
        dependents, self.dependents = self.dependents, weakref.WeakSet()
        for dependent in list(dependents):
            dependent.retrace()
        if self._was_traced:
            self._was_traced = False
            internals.forget_traces()

    @property
    def has_own_backward(self) -> bool:
        """From `register_autograd`, in place of a derived one."""
        return self.gradient.rules[0] is not None

    def register_gradient(
        self, backward: Callable[..., Any], setup_context: Callable[..., Any] | None
    ) -> None:
        self.gradient = autograd.Gradient(self, self._define, backward, setup_context)
        if runtime.is_loaded():  # The C++ kernel may be recording a derived gradient.
            self.with_native(self.gradient.install_registered)

    def bind_for(self, args: Sequence[Any], target: Target) -> Binding:
        """For examples, which may be on any device."""
        return self.bind(args, any_device=True)

    def prepare_and_call(self, *args: Any) -> Any:
        binding = self.bind(args)
        device = binding.device
        if device.type not in ("cpu", "cuda"):
            raise binding.error(f"ops run on CUDA and on the CPU, but the arguments are on {device}")
        with locks.registration:  # Half way through a redefinition, the C++ kernels refuse every call.
            if getattr(_retrying, "definition", None) is self and self.is_current:
                raise binding.error("the runtime refused these arguments, although they fit the signature")
        try:
            with internals.outside_tracing():
                case, copies = self.case_of(binding, Target.of(device))
                variants = [self.recipe.obtain(case), *self.recipe.ready(case)]
        except NoGradient as error:
            raise RuntimeError(missing_gradient.message(self.derived_from or self.name, error)) from None
        self.install(case.signature, variants, device, copies)
        _retrying.definition = self
        try:
            return self.schema.call(functools.partial(internals.call_backend, self.overload, device), args)
        finally:
            _retrying.definition = None

    def case_of(self, binding: Binding, target: Target) -> tuple[Case, bool]:
        """What to build for a call, and whether arguments that are not dense will be copied for it."""
        case = Case(binding, target, can_run=self.can_run(binding, target))
        if self.recipe.takes_strides(twin := replace(case, binding=loosened(binding))):
            return twin, False
        return case, True

    @staticmethod
    def can_run(binding: Binding, target: Target) -> bool:
        if binding.device.type != "cuda" or Target.of(binding.device) != target:
            return False
        with torch.cuda.device(binding.device):
            return not torch.cuda.is_current_stream_capturing()

    def call_with_gradient(self, *args: Any) -> Any:
        return self.gradient.dispatch(args)

    def with_lazy_tensors(self, *args: Any) -> Any:
        """Calls the op with plain copies. torch's own fallback skips lists of optional tensors, in which a
        backward gets its gradients, and corrupts memory if an op does not return what it mutates."""

        def plain(parameter: Argument, value: torch.Tensor) -> torch.Tensor:
            if not internals.is_lazy(value):
                return value
            if parameter.name in self.schema.mutates:
                raise CallError(
                    f"{self.name}: argument {parameter.name!r} is mutated, but it is negated, conjugated or "
                    "zero lazily; pass a clone, and copy that back"
                )
            return value.clone()

        return self._call_converted(plain, args)

    def fake(self, *args: Any) -> Any:
        self._was_traced = True
        if self.derived_from is None:  # A derived op has its content in its name.
            if self._compile_key is None:
                options = (self.autocast_dtypes, self.declared_batch_dim, self.fuse)
                rules = (self.gradient.rules, self.vmap_rule, *options)
                with internals.outside_tracing(), following_imports():  # A rule may capture real tensors.
                    self._compile_key = digest(self.fingerprint, self.edition, rules, locate.tool_versions())
            internals.mark_for_compile_caches(self.name, self._compile_key)
        sharding.register(self)
        inductor.register(self, binding := self.bind(args))
        return schema.fake_outputs(binding)

    def vmap(self, info: Any, in_dims: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        full = complete(self.name, self.signature, args, kwargs)
        dims = (*in_dims, *[None] * (len(full) - len(in_dims)))
        if self.vmap_rule is not None:
            return self.schema.call(functools.partial(self.vmap_rule, info, dims), full)
        return self.default_vmap(info, dims, full)

    def under_vmap(self, *args: Any) -> Any:
        """Any call under vmap passes here, if the name has ever been a traced op's."""
        with internals.past_vmap_mode():
            return self.schema.call(self.overload, args)

    def default_vmap(self, info: Any, in_dims: Sequence[Any], args: Sequence[Any]) -> Any:
        return batching.vmap(self, info.batch_size, in_dims, args)

    def autocast(self, *args: Any) -> Any:
        def cast(parameter: Argument, value: torch.Tensor) -> torch.Tensor:
            if parameter.name in self.schema.mutates:
                return value
            dtype = self.autocast_dtypes.get(value.device.type)
            is_eligible = value.is_floating_point() and value.dtype != torch.float64
            return value.to(dtype) if dtype and is_eligible else value

        with internals.without_autocast():
            return self._call_converted(cast, args)

    def _call_converted(
        self, convert: Callable[[Argument, torch.Tensor], torch.Tensor], args: Sequence[Any]
    ) -> Any:
        """Calls the op with each tensor converted, those in lists too."""

        def converted(parameter: Argument, value: Any) -> Any:
            if isinstance(value, list):
                return [converted(parameter, item) for item in value]
            return convert(parameter, value) if isinstance(value, torch.Tensor) else value

        return self.schema.call(self.overload, [*map(converted, self.schema.parameters, args)])
