"""A traced op's calls that need a gradient. As in pytorch/autograd.py, the C++ kernel records those on plain
tensors once it has been told how, and an autograd.Function records the rest. Here that takes a call's
leaves."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from torch_tvm_ops.builder.family import Split
from torch_tvm_ops.frontends.traced.function import TracedFunction
from torch_tvm_ops.pytorch import derivation, internals, missing_gradient, schema
from torch_tvm_ops.pytorch.derivation import Derivation, requires_grad
from torch_tvm_ops.spec.arrangement import Leaves, group, spread
from torch_tvm_ops.spec.binding import Binding

from .calls import TracedCall
from .served import Served


class Packed:
    """Calls one of the ops that serve a gradient, as `call_packed` in csrc/runtime/leaves.h does."""

    def __init__(self, name: str) -> None:
        self._overload = internals.packet(name).default

    def name(self) -> str:
        return str(self._overload.name())

    def __call__(self, *values: Any) -> Any:
        return self._overload(*packed(values))


def packed(values: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    tensors = [x for x in values if x is None or isinstance(x, torch.Tensor)]
    ints = [int(x) if isinstance(x, bool) else x for x in values if isinstance(x, (int, torch.SymInt))]
    return tensors, ints, [x for x in values if isinstance(x, (float, torch.SymFloat))]


class TracedGradient:
    def __init__(
        self,
        op: Served,
        backward: Callable[..., Any] | None = None,
        setup_context: Callable[..., Any] | None = None,
    ) -> None:
        self._op, self.rules = op, (backward, setup_context)
        self._node_name = op.name.replace("::", "_")
        self._told: set[object] = set()

    def dispatch(self, args: Sequence[Any]) -> Any:
        """The op's Python kernel for the Autograd keys."""
        op = self._op
        tensors = Leaves(op.schema, args).tensors.values()
        if any(map(internals.has_tangent, tensors)):
            raise NotImplementedError(f"{op.name} has no forward-mode derivative; use reverse mode")
        if not torch.is_grad_enabled() or not any(map(requires_grad, tensors)):
            return self._run(args)
        call = op.call(args)
        if op.schema.mutates:
            return self._mutate(call)
        if op.has_own_backward:
            return self._record(call, *spread(schema.results(op.schema, self._run(args))), None)
        is_plain = call.device.type in ("cpu", "cuda") and not any(map(internals.is_wrapped, tensors))
        is_plain = is_plain and not internals.has_dispatch_mode()
        if (found := self.split(call, shares_outputs=is_plain)) is None:
            return self._record(call, *spread(schema.results(op.schema, self._run(args))), None)
        split, binding = found
        derived = _derivation(split, binding, op.recipe.is_prebuilt)
        if is_plain and self._tell_native(derived, binding):
            return op.schema.call(op.overload, args)
        with internals.below_autograd():
            results = derived.forward_op(*call.leaves.values)
        assert split.signature.arrangement
        return self._record(call, results, split.signature.arrangement.groups, derived)

    def unfolded(self, args: Sequence[Any], run: Callable[..., Any]) -> Any:
        """For a call that `run` makes of torch's operators. They have their own gradients, unless one is
        registered."""
        if not self._op.has_own_backward:
            return run(*args)
        with torch.no_grad():
            results = schema.results(self._op.schema, run(*args))
        return self._record(self._op.call(args), *spread(results), None)

    def split(
        self, call: TracedCall, shares_outputs: bool, wanted: Sequence[str] = ()
    ) -> tuple[Split, Binding] | None:
        """None for a loaded op that was saved with no gradient."""
        recipe = self._op.recipe
        wanted = tuple(wanted or (name for name, x in call.leaves.tensors.items() if x.requires_grad))
        for split in recipe.splits:
            is_shared = any(value.position < len(split.signature.returns) for value in split.saves.values)
            has_them = set(wanted) <= set(split.wanted) if recipe.is_prebuilt else wanted == split.wanted
            if has_them and (shares_outputs or not is_shared) and (binding := call.match(split.signature)):
                break
        else:
            if not isinstance(recipe, TracedFunction):
                return None
            split = self._new_split(recipe, call, wanted, shares_outputs)
            binding = call.match_own(split.signature)
        call.symbolic_binding(split.signature)
        return split, binding

    def _new_split(
        self, recipe: TracedFunction, call: TracedCall, wanted: tuple[str, ...], shares_outputs: bool
    ) -> Split:
        from torch_tvm_ops.frontends.traced.joint import differentiate

        op = self._op
        halves = differentiate(
            recipe, call.request(recipe.settings.specialize, op.others), wanted, shares_outputs
        )
        forward, backward = (op.derive(role, getattr(halves, role)).name for role in ("forward", "backward"))
        split = Split(
            halves.signature, wanted, halves.gradients, halves.saves, halves.constants, forward, backward
        )
        recipe.splits.append(split)
        return split

    def _tell_native(self, derived: Derivation, binding: Binding) -> bool:
        """False if the C++ kernel has been told already, and so has declined this call."""
        description = derived.encode(f"{self._node_name}Backward", binding)
        if (binding.signature, description) in self._told:
            return False
        self._op.with_native(
            lambda native: native.derive_gradient(binding.signature, description, self._op.voice)
        )
        self._told.add((binding.signature, description))
        return True

    def _run(self, args: Sequence[Any]) -> Any:
        with internals.below_autograd():
            return self._op.schema.call(self._op.overload, args)

    def _mutate(self, call: TracedCall) -> Any:
        op, leaves = self._op, call.leaves
        mutated = {
            name: x for name, x in leaves.tensors.items() if leaves.parameters[name] in op.schema.mutates
        }
        missing_gradient.refuse_mutation(mutated, call.error)
        result = self._record(call, *spread(schema.results(op.schema, self._run(call.args))), None)
        missing_gradient.record_mutation(op.name, mutated, leaves.values)
        return result

    def _record(
        self, call: TracedCall, results: Sequence[Any], groups: tuple[int, ...], derived: Derivation | None
    ) -> Any:
        """Gives a Python node to the results, of which any beyond the `groups` are saved values."""
        derivation.recording.result = (call, tuple(results), groups, derived)
        with internals.allow_single_level_function():
            return schema.pack(group(self._function.apply(*call.leaves.values), groups))

    @cached_property
    def _function(self) -> Any:
        (registered, setup_context), op = self.rules, self._op

        def forward(ctx: Any, *values: Any) -> Any:
            (call, results, groups, derived), derivation.recording.result = derivation.recording.result, None
            ctx.backward_op = None
            if registered is not None:
                ctx.tto_outline = call.leaves.rebuilder()(range(len(values))), groups
                if setup_context is not None:
                    _set_up(setup_context, ctx, call, schema.pack(group(results, groups)))
            elif derived is not None:
                derived.save(ctx, values, results)
            else:
                ctx.layouts = missing_gradient.layouts(values)
            return results

        def backward(ctx: Any, *grads: Any) -> Any:
            if registered is not None:
                return _run_registered(op.name, registered, ctx, grads)
            if ctx.backward_op is None:
                return missing_gradient.backward(grads[0], ctx.layouts, missing_gradient.message(op.name))
            return derivation.backward(ctx, grads)

        return internals.single_level_function(self._node_name, forward, backward)


def _derivation(split: Split, binding: Binding, is_prebuilt: bool) -> Derivation:
    """A bundle's backward was built with a gradient for every output."""
    places = (
        split.gradients.index(name) if name in split.gradients and requires_grad(value) else None
        for name, value in binding.arguments.items()
    )
    unread = tuple(name in split.saves.unread for name in binding.arguments)
    forward, backward = Packed(split.forward), Packed(split.backward)
    return Derivation(split.saves, forward, backward, tuple(places), unread, is_prebuilt, split.constants)


def _set_up(setup_context: Callable[..., Any], ctx: Any, call: TracedCall, output: Any) -> None:
    """As `custom_op` calls it."""
    pairs = list(zip(call.schema.parameters, call.args, strict=True))
    inputs = tuple(value for parameter, value in pairs if not parameter.is_keyword_only)
    if named := {parameter.name: value for parameter, value in pairs if parameter.is_keyword_only}:
        setup_context(ctx=ctx, inputs=inputs, keyword_only_inputs=named, output=output)
    else:
        setup_context(ctx, inputs, output)


def _run_registered(
    name: str, backward: Callable[..., Any], ctx: Any, grads: Sequence[Any]
) -> tuple[Any, ...]:
    """It speaks of the op's arguments and results, and autograd of their leaves. The outline is the
    arguments, with each leaf's number in its place."""
    (outline, groups), needs = ctx.tto_outline, ctx.needs_input_grad

    def is_needed(part: Any) -> Any:
        return [*map(is_needed, part)] if isinstance(part, list) else type(part) is int and needs[part]

    ctx.needs_input_grad = tuple(map(is_needed, outline))
    try:
        given = backward(ctx, *group(grads, groups))
    finally:
        ctx.needs_input_grad = needs
    given = list(given) if isinstance(given, tuple) else [given]
    results: dict[int, Any] = {}
    for part, grad in zip(outline, given, strict=False):
        if isinstance(part, list):
            results |= zip(part, [None] * len(part) if grad is None else grad, strict=False)
        elif type(part) is int:
            results[part] = grad
    if len(given) > len(outline) or any(need and leaf not in results for leaf, need in enumerate(needs)):
        raise RuntimeError(
            f"the backward of {name} returned {len(given)} gradient(s) for {len(outline)} argument(s)"
        )
    return tuple(results.get(leaf) for leaf in range(len(needs)))
