"""What happens when a call needs a gradient: it is registered, derived, or raises at backward.

The C++ kernel records calls on plain tensors. This tells it how, at the first of each kind, and records
the rest with an autograd.Function: those of torch.func, of tensor subclasses and of torch.compile's tracing.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import torch

from torch_tvm_ops.builder import runtime
from torch_tvm_ops.builder.family import Member
from torch_tvm_ops.builder.recipe import Recipe
from torch_tvm_ops.builder.variant import identity
from torch_tvm_ops.spec.binding import Binding, complete
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.gradient import ARGUMENTS, Saves, backward_signature, may_be_absent, saving_signature
from torch_tvm_ops.spec.signature import Signature
from torch_tvm_ops.spec.target import CPU

from . import derivation, internals, schema
from .declaration import Declaration
from .derivation import Derivation

# torch.compile traces a backward while it compiles the forward. Raising from inside an op lets
# that succeed, so the error comes only if the backward runs.
_library = torch.library.Library("torch_tvm_ops", "FRAGMENT")
_library.define("missing_gradient(Tensor grad, SymInt[] size, ScalarType dtype, str why) -> Tensor")


def _raise(grad: torch.Tensor, size: Sequence[int], dtype: torch.dtype, why: str) -> torch.Tensor:
    raise RuntimeError(why)


_library.impl("missing_gradient", _raise, "CompositeExplicitAutograd")
_library.impl("missing_gradient", torch.library.fallthrough_kernel, "Autograd")
_library.impl("missing_gradient", lambda g, size, dtype, _: g.new_empty(size, dtype=dtype), "Meta")


def no_gradient(name: str, reason: object = None) -> str:
    return f"{name} has no gradient: {f'{reason}; ' if reason else ''}give it one with register_autograd"


def _layouts(args: Sequence[Any]) -> list[Any]:
    return [(arg.shape, arg.dtype) if _requires_grad(arg) else None for arg in args]


def _missing(grad: torch.Tensor, layouts: list[Any], why: str) -> tuple[Any, ...]:
    refuse = torch.ops.torch_tvm_ops.missing_gradient
    return tuple(layout and refuse(grad, *layout, why) for layout in layouts)


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


class _Mutated(internals.SingleLevelFunction):
    """Records that a tensor now depends on arguments that need gradients."""

    @staticmethod
    def forward(ctx: Any, why: str, tensor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.why, ctx.layouts = why, _layouts((why, tensor, *sources))
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return _missing(grad, ctx.layouts, ctx.why)


class Handle(Protocol):
    @property
    def _definition(self) -> Declaration: ...


# A derived backward is itself an op, with a gradient of its own. This defines one: it takes the name
# of the op that it serves, a suffix for its own name, its signature and its recipe.
Define = Callable[[str, str, Signature, Recipe], Handle]


class _Call(threading.local):
    result: Any = None  # of the call that is being recorded, for the Function's forward to return


_call = _Call()
_recorders = itertools.count()


class Gradient:
    def __init__(
        self,
        op: Declaration,
        define: Define,
        backward: Callable[..., Any] | None = None,
        setup_context: Callable[..., Any] | None = None,
    ) -> None:
        self._op, self._define = op, define
        self.rules = (backward, setup_context)
        self._derived: dict[tuple[Recipe, tuple[str, ...], Saves], Handle | None] = {}
        self._chosen: dict[object, Saves] = {}
        self._node_name = op.name.replace("::", "_")
        self._told: set[object] = set()  # the kinds of call that the C++ kernel knows how to record

    def dispatch(self, given: Sequence[Any]) -> Any:
        """The op's Python kernel for the Autograd keys."""
        op = self._op
        args = complete(op.name, op.signature, given)
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if any(map(internals.has_tangent, tensors)):
            raise NotImplementedError(f"{op.name} has no forward-mode derivative; use reverse mode")
        if not torch.is_grad_enabled() or not any(map(_requires_grad, args)):
            with internals.below_autograd():
                return op.overload(*args)
        if op.schema.mutates:
            return self._mutate(args)
        binding = op.bind(args)
        is_plain = binding.device.type in ("cpu", "cuda") and not any(map(internals.is_wrapped, tensors))
        if is_plain and self._tell_native(binding):
            return op.overload(*args)
        found = None if self.rules[0] else self._derivation(binding, self._saves(binding))
        result = self._record(args, found)
        # If another thread has redefined the op, the result may be the new one's, with this gradient.
        return result if op.is_current else op.overload(*args)

    def derived(
        self, wanted: tuple[str, ...], member: Member | None = None, saves: Saves = ARGUMENTS
    ) -> Handle | None:
        """The op that computes the gradients of the `wanted` arguments, if there can be one.
        An open op has one for each of its members."""
        forward, recipe = member or self._op.member(())
        if (key := (recipe, wanted, saves)) not in self._derived:
            backward = None if forward.mutates else recipe.backward(forward, wanted, saves)
            signature = backward_signature(forward, wanted, saves)
            self._derived[key] = None if backward is None else self._serving("backward", signature, backward)
        return self._derived[key]

    def install_registered(self, native: runtime.NativeOp) -> None:
        """The C++ kernel then runs every call by itself, and passes the arguments and the results to an op
        that only records them. That op is kept for good, as a call may be on its way."""
        apply = self._function.apply
        count, outputs = len(self._op.schema.parameters), len(self._op.schema.returns)

        def record(*values: Any) -> None:
            _call.result = (values[count] if outputs == 1 else values[count:], None)
            apply(*values[:count])

        name = f"record{next(_recorders)}"
        _library.define(f"{name}({', '.join(f'Any value{i}' for i in range(count + outputs))}) -> ()")
        _library.impl(name, record, "CPU")
        native.register_gradient(f"torch_tvm_ops::{name}")

    def _serving(self, role: str, signature: Signature, recipe: Recipe) -> Handle:
        handle = self._define(self._op.name, f"{role}{self._op.edition or ''}", signature, recipe)
        handle._definition.gradient_of = self._op.name
        return handle

    def _wanted(self, binding: Binding) -> tuple[Member, tuple[str, ...]]:
        member = self._op.member(list(binding.arguments.values()))
        needed = tuple(name for name, arg in binding.arguments.items() if _requires_grad(arg))
        return member, member.recipe.gradients(needed)

    def _best_saves(self, binding: Binding, may_share_outputs: bool) -> Saves:
        member, wanted = self._wanted(binding)
        key = (member.recipe, repr(identity(Case(binding, CPU))), wanted, may_share_outputs)
        if key not in self._chosen:
            with internals.outside_tracing():
                self._chosen[key] = member.recipe.saves(binding, wanted, may_share_outputs)
        return self._chosen[key]

    def _saves(self, binding: Binding) -> Saves:
        """For a call that Python records. Saving values puts another op in this one's place, which will not
        do where it is known by name: to vmap's and DTensor's rules, a FLOP counter, a checkpoint's policy."""
        wrapped = [
            a for a in binding.arguments.values() if isinstance(a, torch.Tensor) and internals.is_wrapped(a)
        ]
        is_concrete = all(type(binding.values[name]) is int for name in binding.signature.specialize)
        if not is_concrete or not all(map(internals.is_traced, wrapped)):
            return ARGUMENTS
        # Only the C++ node can tell that the caller has changed an output, and compute it again.
        saves = self._best_saves(binding, may_share_outputs=False)
        return ARGUMENTS if saves.values and not wrapped and internals.has_dispatch_mode() else saves

    def _derivation(self, binding: Binding, saves: Saves) -> Derivation | None:
        """Its ops are defined now and not in the backward: a graph from torch.compile's cache names them
        without tracing the backward again."""
        member, wanted = self._wanted(binding)
        if (backward := self.derived(wanted, member, saves)) is None:
            return None
        (forward, recipe), runs = member, self._op
        saving = saving_signature(forward, saves)
        if saves.values:
            runs = self._serving("forward", saving, recipe.saving(forward, saves))._definition
        return Derivation(
            saves,
            runs.overload,
            backward._definition.overload,
            places=tuple(
                wanted.index(n) if _requires_grad(a) else None for n, a in binding.arguments.items()
            ),
            unread=tuple(name in saves.unread for name in binding.arguments),
            # A bundle's backward was built with every output's gradient.
            fills_zeros=len(saving.returns) > 1 and (recipe.is_prebuilt or not may_be_absent(saving)),
        )

    def _tell_native(self, binding: Binding) -> bool:
        """Tells the C++ kernel how to record such a call. False if there is no way, or if it has been told
        already, and so has declined this one."""
        description = b""
        tell: Callable[[runtime.NativeOp], None] = self.install_registered
        if self.rules[0] is None:
            if (
                found := self._derivation(binding, self._best_saves(binding, may_share_outputs=True))
            ) is None:
                return False
            description = found.encode(f"{self._node_name}Backward", binding)
            tell = partial(
                runtime.NativeOp.derive_gradient, signature=binding.signature, description=description
            )
        if (binding.signature, description) in self._told:
            return False
        self._op.with_native(tell, True)
        self._told.add((binding.signature, description))
        return True

    def _mutate(self, args: Sequence[Any]) -> Any:
        op = self._op
        mutated = [(name, args[op.schema.names.index(name)]) for name in op.schema.mutates]
        for name, tensor in mutated:
            if _requires_grad(tensor):
                raise op.bind(args).error(
                    f"argument {name!r} is mutated, but it requires grad; "
                    "call the op under torch.no_grad(), or pass a detached tensor"
                )
        result = self._record(args, None)
        sources = [arg for arg in args if _requires_grad(arg)]
        with internals.allow_single_level_function():
            for name, tensor in mutated:
                if tensor is not None and tensor.is_floating_point():
                    _Mutated.apply(f"{op.name} has no gradient for writing {name!r}", tensor, *sources)
        return result

    def _record(self, args: Sequence[Any], found: Derivation | None) -> Any:
        """Runs the op, and gives its results a Python node."""
        with internals.below_autograd():
            result = (found.forward_op if found else self._op.overload)(*args)
        _call.result = (result, found)
        with internals.allow_single_level_function():
            result = self._function.apply(*args)
        if found is None or not found.saves.values:
            return result
        return schema.pack(result[: len(self._op.schema.returns)])

    @cached_property
    def _function(self) -> Any:
        """Its forward only takes up `_call.result`. An argument for that would show in `needs_input_grad`."""
        (registered, setup_context), name = self.rules, self._op.name
        count = len(self._op.schema.parameters)

        def forward(ctx: Any, *args: Any) -> Any:
            (result, found), _call.result = _call.result, None
            if setup_context is not None:
                setup_context(ctx, args, result)
            elif found is not None:
                found.save(ctx, args, schema.unpack(result))
            elif registered is None:
                ctx.backward_op, ctx.layouts = None, _layouts(args)
            return result

        def derived_backward(ctx: Any, *grads: Any) -> Any:
            if ctx.backward_op is None:
                return _missing(grads[0], ctx.layouts, no_gradient(name))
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
