"""What happens when a call needs a gradient: it is registered, derived, or raises at backward.

The C++ kernel records calls on plain tensors. This tells it how, at the first of each kind, and records
the rest with an autograd.Function: those of torch.func, of tensor subclasses and of torch.compile's tracing.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import methodcaller
from typing import Any

import torch

from torch_tvm_ops.builder import runtime
from torch_tvm_ops.builder.family import Member
from torch_tvm_ops.spec.binding import Binding, complete
from torch_tvm_ops.spec.gradient import ARGUMENTS

from . import derivation, internals, missing_gradient, schema
from .declaration import Declaration
from .derivation import Derivation, recording, requires_grad
from .deriver import Define, Deriver, Handle

_library = torch.library.Library("torch_tvm_ops", "FRAGMENT")


_recorders = itertools.count()


class Gradient:
    def __init__(
        self,
        op: Declaration,
        define: Define,
        backward: Callable[..., Any] | None = None,
        setup_context: Callable[..., Any] | None = None,
    ) -> None:
        self._op, self._deriver = op, Deriver(op, define)
        self.rules = (backward, setup_context)
        self._node_name = op.name.replace("::", "_")
        self._told: set[object] = set()  # the kinds of call that the C++ kernel knows how to record

    def dispatch(self, given: Sequence[Any]) -> Any:
        """The op's Python kernel for the Autograd keys."""
        op = self._op
        args = complete(op.name, op.signature, given)
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if any(map(internals.has_tangent, tensors)):
            raise NotImplementedError(f"{op.name} has no forward-mode derivative; use reverse mode")
        if not torch.is_grad_enabled() or not any(map(requires_grad, args)):
            with internals.below_autograd():
                return op.overload(*args)
        if op.schema.mutates:
            return self._mutate(args)
        binding = op.bind(args)
        is_plain = binding.device.type in ("cpu", "cuda") and not any(map(internals.is_wrapped, tensors))
        if is_plain and self._tell_native(binding):
            return op.overload(*args)
        found = None if self.rules[0] else self._deriver.for_python(binding)
        result = self._record(args, found)
        # If another thread has redefined the op, the result may be the new one's, with this gradient.
        return result if op.is_current else op.overload(*args)

    def derived(self, wanted: tuple[str, ...], member: Member | None = None) -> Handle | None:
        """The backward that needs only the arguments saved. An open op has one for each of its members."""
        return self._deriver.backward(member or self._op.member(()), wanted, ARGUMENTS)

    def install_registered(self, native: runtime.NativeOp) -> None:
        """The C++ kernel then runs every call by itself, and passes the arguments and the results to an op
        that only records them. That op is kept for good, as a call may be on its way."""
        apply = self._function.apply
        count, outputs = len(self._op.schema.parameters), len(self._op.schema.returns)

        def record(*values: Any) -> None:
            recording.result = (values[count] if outputs == 1 else values[count:], None)
            apply(*values[:count])

        name = f"record{next(_recorders)}"
        _library.define(f"{name}({', '.join(f'Any value{i}' for i in range(count + outputs))}) -> ()")
        _library.impl(name, record, "CPU")
        native.register_gradient(f"torch_tvm_ops::{name}")

    def _tell_native(self, binding: Binding) -> bool:
        """Tells the C++ kernel how to record such a call. False if there is no way, or if it has been told
        already, and so has declined this one."""
        signature, description = binding.signature, b""
        tell: Callable[[runtime.NativeOp], None] = self.install_registered
        if self.rules[0] is None:
            if (found := self._deriver.for_native(binding)) is None:
                return False
            description = found.encode(f"{self._node_name}Backward", binding)
            tell = methodcaller("derive_gradient", signature, description, self._op.voice)
        if (signature, description) in self._told:
            return False
        self._op.with_native(tell)
        self._told.add((signature, description))
        return True

    def _mutate(self, args: Sequence[Any]) -> Any:
        op = self._op
        mutated = {name: args[op.schema.names.index(name)] for name in op.schema.mutates}
        missing_gradient.refuse_mutation(mutated, lambda problem: op.bind(args).error(problem))
        result = self._record(args, None)
        missing_gradient.record_mutation(op.name, mutated, args)
        return result

    def _record(self, args: Sequence[Any], found: Derivation | None) -> Any:
        """Runs the op, and gives its results a Python node."""
        with internals.below_autograd():
            result = (found.forward_op if found else self._op.overload)(*args)
        recording.result = (result, found)
        with internals.allow_single_level_function():
            result = self._function.apply(*args)
        if found is None or not found.saves.values:
            return result
        return schema.pack(result[: len(self._op.schema.returns)])

    @cached_property
    def _function(self) -> Any:
        """Its forward only takes up `recording.result`. An argument for that would show in
        `needs_input_grad`."""
        (registered, setup_context), name = self.rules, self._op.name
        count = len(self._op.schema.parameters)

        def forward(ctx: Any, *args: Any) -> Any:
            (result, found), recording.result = recording.result, None
            if setup_context is not None:
                setup_context(ctx, args, result)
            elif found is not None:
                found.save(ctx, args, schema.unpack(result))
            elif registered is None:
                ctx.backward_op, ctx.layouts = None, missing_gradient.layouts(args)
            return result

        def derived_backward(ctx: Any, *grads: Any) -> Any:
            if ctx.backward_op is None:
                return missing_gradient.backward(grads[0], ctx.layouts, missing_gradient.message(name))
            return derivation.backward(ctx, grads)

        def registered_backward(ctx: Any, *grads: Any) -> Any:
            assert registered is not None
            given = registered(ctx, *grads)
            return (
                given if type(given) is tuple and len(given) == count else _completed(name, count, ctx, given)
            )

        backward = derived_backward if registered is None else registered_backward
        return internals.single_level_function(self._node_name, forward, backward)


def _completed(name: str, count: int, ctx: Any, grads: Any) -> tuple[Any, ...]:
    """As with custom_op, trailing arguments that need no gradient may be left out."""
    grads = tuple(grads) if isinstance(grads, tuple | list) else (grads,)
    if len(grads) > count or any(ctx.needs_input_grad[len(grads) :]):
        raise RuntimeError(
            f"the backward of {name} returned {len(grads)} gradient(s) for {count} argument(s)"
        )
    return (*grads, *[None] * (count - len(grads)))
