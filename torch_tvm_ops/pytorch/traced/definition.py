"""The Python kernels of a traced op. Each finds the trace that a call fits, and makes one if there is
none."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tvm_ops.builder import locate, locks
from torch_tvm_ops.builder.family import Member, Split, Traces
from torch_tvm_ops.frontends.traced.function import PACKED, TracedFunction
from torch_tvm_ops.frontends.traced.others import Callee
from torch_tvm_ops.pytorch import internals, missing_gradient, registration
from torch_tvm_ops.pytorch.declaration import Declaration
from torch_tvm_ops.pytorch.definition import Definition
from torch_tvm_ops.pytorch.deriver import Define
from torch_tvm_ops.spec.arrangement import Leaves
from torch_tvm_ops.spec.binding import Binding
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.fingerprint import digest, following_imports
from torch_tvm_ops.spec.schema import Schema
from torch_tvm_ops.spec.target import CPU, Target

from . import batching, sharding
from .calls import TracedCall, without_symbols
from .gradient import TracedGradient, packed


class TracedDefinition(Definition):
    recipe: Traces

    def __init__(self, name: str, schema: Schema, recipe: Traces, owner: str, define: Define) -> None:
        super().__init__(name, schema, recipe, owner, None, define)
        self.gradient: Any = TracedGradient(self)
        self._compiled: set[str] = set()  # the traces that torch.compile has seen

    def call(self, args: Sequence[Any], device_type: str | None = None) -> TracedCall:
        return TracedCall(self.voice.name, self.schema, args, device_type)

    def find(self, call: TracedCall) -> tuple[Member, Binding]:
        for member in self.recipe.members:
            if binding := call.match(member.signature):
                return member, binding
        if not isinstance(self.recipe, TracedFunction):
            raise call.error(call.missing(member.signature for member in self.recipe.members))
        from torch_tvm_ops.frontends.traced.recipe import trace

        member = self.recipe.add(
            trace(self.recipe, call.request(self.recipe.settings.specialize, self.others))
        )
        return member, call.match_own(member.signature)

    @property
    def others(self) -> "_Others":
        return _Others(self)

    def derive(self, role: str, function: TracedFunction) -> Declaration:
        derived = self._define(
            self.name, f"{role}{self.edition or ''}", function.signature, function
        )._definition
        derived.derived_from, derived.is_backward = self.derived_from or self.name, role == "backward"
        return derived

    def member(self, args: Sequence[Any]) -> Member:
        return self.find(self.call(args))[0]

    def bind(self, args: Sequence[Any], any_device: bool = False) -> Binding:
        return self.find(self.call(args))[1]

    def bind_for(self, args: Sequence[Any], target: Target) -> Binding:
        return self.find(self.call(args, "cuda" if target.is_cuda else "cpu"))[1]

    def case_of(self, binding: Binding, target: Target) -> tuple[Case, bool]:
        """A trace has its arguments' strides among its guards, so none is copied."""
        return Case(binding, target, can_run=self.can_run(binding, target)), False

    def training_cases(
        self, args: Sequence[Any], target: Target, wanted: Sequence[str]
    ) -> tuple[Split, list[tuple["TracedDefinition", Case]]]:
        """What to build for the gradient of a call on meta tensors, if each output is given one."""
        device_type = "cuda" if target.is_cuda else "cpu"
        split, _ = self.gradient.split(call := self.call(args, device_type), False, wanted)
        forward, backward = (registration.of(name).current for name in (split.forward, split.backward))
        assert isinstance(forward, TracedDefinition) and isinstance(backward, TracedDefinition)
        member, first = forward.find(saving := forward.call(packed(call.leaves.values), device_type))
        results = saving.empty_results(member.signature, lambda: 2)
        leaves = [
            x.new_empty([1] * x.dim()).expand(x.shape) if name in split.saves.unread else x
            for name, x in zip(call.leaves.given, call.leaves.values, strict=True)
        ]
        saved = [results[value.position] for value in split.saves.values]
        grads = [None if i in split.constants else x.new_empty(x.shape) for i, x in enumerate(results)]
        second = backward.bind_for(packed([*leaves, *saved, *grads]), target)
        return split, [(forward, Case(first, target)), (backward, Case(second, target))]

    def register_gradient(
        self, backward: Callable[..., Any], setup_context: Callable[..., Any] | None
    ) -> None:
        self.gradient = TracedGradient(self, backward, setup_context)
        self.restart()

    def retrace(self) -> None:
        """For when an op that it has opened is defined again."""
        self.recipe.forget()
        self.gradient = TracedGradient(self, *self.gradient.rules)
        self._compiled.clear()
        self.restart()
        self.forget_traces()

    def _adapted(self, args: Sequence[Any]) -> Sequence[Any]:
        """A loaded op cannot be traced for other strides, so it copies an argument if it then has a trace."""
        if not self.recipe.is_prebuilt:
            return args
        call, signatures = self.call(args), [member.signature for member in self.recipe.members]
        if any(map(call.match, signatures)):
            return args
        return next((dense for s in signatures if self.call(dense := call.densified(s)).match(s)), args)

    def prepare_and_call(self, *args: Any) -> Any:
        return super().prepare_and_call(*self._adapted(args))

    def call_with_gradient(self, *args: Any) -> Any:
        sharding.register(self)
        tensors = Leaves(self.schema, args).tensors.values()
        # A compiler would merge two equal calls, or make one again for a checkpoint, unless it saw the draws.
        if torch.is_grad_enabled() and any(map(internals.is_traced, tensors)) and self.is_random(args):
            self.note_compiled(self.member(self._adapted(args)))
            return self.gradient.unfolded(args, self.unfolded)
        return self.gradient.dispatch(self._adapted(args))

    def fake(self, *args: Any) -> Any:
        member, _ = self.find(call := self.call(self._adapted(args)))
        self.note_compiled(member)
        if member.signature.is_random:
            internals.mark_as_random(self.overload)
        sharding.register(self)
        return call.empty_results(member.signature, lambda: torch.library.get_ctx().new_dynamic_size())

    def note_compiled(self, member: Member) -> None:
        """Puts the trace in the keys of torch.compile's caches."""
        self._was_traced = True
        # Packed ops need no mark: a gradient's has its content in its name, and the back end's are never
        # in a graph that torch caches.
        if self.schema != PACKED:
            with internals.outside_tracing(), following_imports():
                rules = digest(
                    self.gradient.rules, self.vmap_rule, self.autocast_dtypes, locate.tool_versions()
                )
            self._compiled.add(digest(member.recipe.fingerprint, self.edition, rules))
            self._compiled.update(split.backward for split in self.recipe.splits)
            internals.mark_for_compile_caches(self.name, digest(sorted(self._compiled)))

    def is_random(self, args: Sequence[Any]) -> bool:
        return self.member(self._adapted(args)).signature.is_random

    def unfolded(self, *args: Any) -> Any:
        """Runs the function itself, for a transform that must see the operators in it."""
        if not isinstance(self.recipe, TracedFunction):
            raise self.call(args).error(
                "torch needs its function for this transform, and a bundle holds none"
            )
        return self.schema.call(functools.partial(self.recipe.as_its_op, self.name), args)

    def under_vmap(self, *args: Any) -> Any:
        """Each member of a batch may need its own random numbers, even if no argument is batched."""
        return self.unfolded(*args) if self.is_random(args) else super().under_vmap(*args)

    def default_vmap(self, info: Any, in_dims: Sequence[Any], args: Sequence[Any]) -> Any:
        return batching.vmap(self, info, in_dims, args)


class _Others:
    """Whatever a trace looks into, it must be made again if that is defined again."""

    def __init__(self, tracing: TracedDefinition) -> None:
        self._tracing = tracing

    def function(self, handle: Any) -> Callable[..., Any] | None:
        op = registration.current(internals.name_of(handle))
        if op is None or not isinstance(op.recipe, TracedFunction) or op.derived_from:
            return None
        op.dependents.add(self._tracing)
        if op.has_own_backward or op.vmap_rule or op.autocast_dtypes:
            return None
        return functools.partial(op.recipe.as_its_op, op.name)

    def callee(self, name: str, arguments: Sequence[Any]) -> Callee | None:
        if (op := registration.current(name)) is None:
            return None
        op.dependents.add(self._tracing)
        with internals.outside_tracing():
            plain = torch.utils._pytree.tree_map(without_symbols, arguments)
            if isinstance(op, TracedDefinition):
                (signature, traced), binding = op.find(op.call(arguments))
                return Callee(None, Case(binding, CPU), digest(name, traced.fingerprint), signature.is_random)
            case, recipe = Case(op.bind(plain), CPU, general=True), op.member(plain).recipe
            with locks.compiler, following_imports():
                content = digest(name, repr(case.signature), recipe.content(case), op.fuse)
        return Callee(recipe.untuned() if op.fuse else None, case, content)

    def lose_gradient(self, why: str, written: Sequence[Any], sources: Sequence[Any]) -> None:
        message = missing_gradient.message(self._tracing.voice.name, why)
        missing_gradient.record_writes(dict.fromkeys(written, message), sources)
