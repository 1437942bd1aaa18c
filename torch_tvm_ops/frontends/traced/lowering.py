"""Takes a trace's steps to a graph. A step goes to its rule if it has one, and else becomes a call of
torch's."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_tvm_ops.compiler.ir import index, scalar, shaping
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.tensor import (
    Call,
    Constant,
    Effect,
    Graph,
    Input,
    Map,
    Overwritten,
    Scatter,
    Tensor,
    View,
    compute,
    reachable,
)
from torch_tvm_ops.compiler.operators.sizes import Sizes, Unsupported
from torch_tvm_ops.frontends.graphs.shapes import size
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import DTYPES, name_of
from torch_tvm_ops.spec.expr import Expr

from . import callees
from .header import as_returned
from .launches import launch
from .launches.lowering import Launching
from .memory import Memory, copy_of
from .rules import RULES, Site
from .steps import Number, Step, Steps, Value, values_in

# As c10 numbers them.
_ENUMS: dict[Any, int] = {
    **{layout: code for code, layout in enumerate((torch.strided, torch.sparse_coo, torch.sparse_csr))},
    **{layout: code for code, layout in enumerate((torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc), 4)},
    torch.contiguous_format: 0, torch.preserve_format: 1, torch.channels_last: 2, torch.channels_last_3d: 3,
}  # fmt: skip


class Lowering:
    """What is mutated is written in place, unless `not_in_place` names it. An argument is then copied into at
    the end, and any other tensor is copied before the launch that writes it. `known` has the sizes that the
    variant's guards fix."""

    def __init__(
        self, steps: Steps, case: Case, not_in_place: Collection[str], known: Mapping[str, int]
    ) -> None:
        self._known = known
        self._steps, self._case, self._signature = steps, case, case.signature
        self.graph = Graph({})
        self._sizes = Sizes(self.graph, case)
        self._signed = {*case.signature.scalars}  # the names whose values may be negative
        self.size: Callable[[Expr], Node] = functools.cache(self._size)
        self._memory = Memory(self._extent)
        self._finals = {
            value: steps.inputs[name] for name, value in steps.new_values.items() if name not in not_in_place
        }
        self._launching = Launching(steps, self._memory, self.graph, case, not_in_place)
        for name, value in steps.inputs.items():
            self._input(name, value)
        for step in steps.steps:
            self._step(step)
        self._finish(not_in_place)

    def _size(self, formula: Expr) -> Node:
        return size(expr.substitute(formula, self._known), self._signed)

    def _extent(self, formula: Expr) -> Node:
        """A size, a stride or an offset, which torch has made sure is not negative."""
        node = self.size(formula)
        return node if len(index.terms(node)) > 1 or index.is_nonnegative(node) else index.symbol(formula)

    def _input(self, name: str, value: Value) -> None:
        tensor = self.graph.inputs[name] = Input(value.dtype, self._memory.shape(value), name)
        if self._signature.inputs[name].strided:
            tensor.strides = tuple(map(self._extent, value.strides))
            tensor.aligned = self._case.holds(expr.parse(f"address({name}) % 16 == 0"))
        self._memory.set_input(value, tensor)

    def _step(self, step: Step) -> None:
        self._sizes.operator = step.target.name().removeprefix("aten::").partition(".")[0]
        first = Tensor("bool", ()).serial
        if step.target is launch.OPERATOR:
            self._launching.lower(step)
        elif (tensors := self._by_rule(step)) is not None:
            for tensor in reachable(filter(None, tensors), lambda t: t.sources() if t.serial > first else []):
                tensor.origin = tensor.origin or (self._sizes.operator if tensor.serial > first else "")
            for value, result in zip(step.results, tensors, strict=False):
                if value.is_used and result is not None:
                    self._memory.set_computed(value, self._conformed(result, value))
        elif not (views := values_in(step.results)) or not all(view.base for view in views):
            self._call(step)

    def _by_rule(self, step: Step) -> Sequence[Tensor | None] | None:
        """None if the step is not one for our kernels."""
        operands, results = values_in(step.arguments), values_in(step.results)
        name = step.target._schema.name
        if step.callee:
            rule: Callable[..., Any] | None = callees.opened
        else:
            rule = RULES.get(f"{name}.{step.target._overloadname}") or RULES.get(name)
        is_plain = all(v.is_plain or _number_in(v) is not None for v in operands) and all(
            v.is_plain for v in results
        )
        if rule is None or not is_plain or step.sets or step.copied or not results:
            return None
        overwritten = self._finals.get(results[0])
        site = Site(
            step, self._sizes, self._memory.shape(results[0]), results[0].dtype,
            self.graph.inputs[overwritten.name] if overwritten else None,
        )  # fmt: skip
        conditions = len(self.graph.conditions)
        try:
            made = rule(site, *map(self._operand, step.arguments.values()))
        except Unsupported:
            del self.graph.conditions[conditions:]
            return None
        tensors: Sequence[Tensor | None] = made if isinstance(made, list | tuple) else [made]
        return tensors

    def _conformed(self, tensor: Tensor, value: Value) -> Tensor:
        """With the tracer's own formulas for its sizes, so that the next steps see which are the same."""
        shape = self._memory.shape(value)
        assert len(shape) == len(tensor.shape), f"{self._sizes.operator} gave another rank than in eager"
        tensor = tensor if tensor.shape == shape else compute(shape, tensor.__getitem__)
        return shaping.astype(tensor, value.dtype)

    def _operand(self, argument: Any) -> Any:
        """As a rule takes it."""
        if isinstance(argument, list):
            return [*map(self._operand, argument)]
        if isinstance(argument, Number):
            return self._number(argument)
        if isinstance(argument, Value) and (number := _number_in(argument)) is not None:
            return shaping.full((), number, argument.dtype)
        return self._memory.tensor(argument) if isinstance(argument, Value) else argument

    def _number(self, number: Number) -> Node:
        if number.kind is not int:
            return scalar.argument(number.formula, number.kind.__name__)
        # Index arithmetic takes a divisor to be a size, so one that may be negative is left to the host.
        is_signed = not self._signed.isdisjoint(expr.symbols(number.formula))
        return index.symbol(number.formula, signed=True) if is_signed else self.size(number.formula)

    def _call(self, step: Step) -> None:
        formals = step.target._schema.arguments
        arguments = [
            self._argument(step.arguments[p.name], str(p.type), p.name in step.copied) for p in formals
        ]
        call = Call(
            step.target.name(),
            arguments,
            is_ours=step.callee is not None,
            checks_shapes=step.has_guessed_shapes,
        )
        self._signed |= {r.formula for r in step.results if isinstance(r, Number) and r.formula in step.sets}
        call.defines = [*map(self.size, step.sets)]
        for value in step.results:
            if isinstance(value, Value):
                result = self._memory.set_result(value, call)
            elif step.sets and len(step.results) == 1:
                (result := call.returns("int64", call.defines)).is_number = True
            else:
                call.results.append(None)
                continue
            result.origin = self._sizes.operator
            is_checked = isinstance(value, Value) and value.is_plain and call.checks_shapes
            result.is_opaque &= not is_checked  # The runtime compares all but an opaque result with its type.
            if is_checked or any(extent in call.defines for extent in result.shape):
                self.graph.measures.append(result)
        if step.is_effect:
            self._keep(call)

    def _keep(self, call: Call) -> None:
        call.results.append(effect := Effect("bool", (), call))
        self.graph.measures.append(effect)

    def _argument(self, argument: Any, kind: str, is_copied: bool) -> Any:
        """As a call takes it. `kind` is its type in the operator's schema."""
        if isinstance(argument, list):
            return [self._argument(item, kind, is_copied) for item in argument]
        if isinstance(argument, Value):
            if argument.data is not None and argument.device:
                return self._moved(argument)
            return replace(self._memory.window(argument), is_copied=is_copied)
        if isinstance(argument, Number):
            if argument.kind is int and "float" in kind:
                argument = Number(float, expr.apply("ratio", argument.formula, 1))
            return self._number(argument)
        if isinstance(argument, torch.dtype):
            return DTYPES[name_of(argument)].code
        if isinstance(argument, torch.layout | torch.memory_format):
            return _ENUMS[argument]
        if type(argument) in (int, bool):
            return float(argument) if "float" in kind else bool(argument) if "bool" in kind else argument
        return argument

    def _moved(self, constant: Value) -> Any:
        """A constant is kept on the call's device, so one of another is sent there, which waits for the
        GPU."""
        arguments = [self._memory.window(constant), None, None, torch.device(constant.device)]
        moved = replace(constant, data=None)
        self._memory.set_result(moved, Call("aten::_to_copy", arguments))
        return self._memory.window(moved)

    def _finish(self, not_in_place: Collection[str]) -> None:
        graph, memory, steps = self.graph, self._memory, self._steps
        for name, value in zip(self._signature.outputs, steps.outputs, strict=True):
            graph.outputs[name] = self._output(value)
        late = []
        for name, value in steps.new_values.items():
            if name in not_in_place or not value.is_plain:
                source = View.of(copy_of(memory.tensor(value))) if value.is_plain else memory.window(value)
                late.append([memory.window(steps.inputs[name]), source])
            else:
                graph.outputs[name] = self._in_place(memory.tensor(value), graph.inputs[name])
        for arguments in late:
            self._keep(Call("aten::copy_", arguments))

    def _output(self, value: Value) -> Tensor:
        """An operator's result that no kernel reads is handed on as it comes. All else is written as a
        buffer."""
        memory, taken = self._memory, self.graph.outputs.values()
        if (result := memory.opaque_result(value)) and result not in taken:
            return result
        if not value.is_plain:
            clone = Call("aten::clone", [self._argument(value, "Tensor", False)])
            return memory.set_result(replace(value), clone)
        returned = as_returned(value, self._steps.inputs.values())
        if (whole := self._launching.whole_of(returned)) and whole not in taken:
            return whole
        tensor = memory.tensor(value)
        has_own = value.base is None and value.is_dense and not isinstance(tensor.first_owner, Input)
        buffer = memory.buffer(value) if has_own else memory.laid_out(tensor, returned)
        return (
            copy_of(buffer) if isinstance(buffer.first_owner, Input | Constant) or buffer in taken else buffer
        )

    def _in_place(self, tensor: Tensor, argument: Input) -> Tensor:
        """Later steps read the new value from the argument, if that lies as they expect."""
        is_update = isinstance(tensor, Scatter) and tensor.base is argument
        is_update |= isinstance(tensor, Overwritten) and tensor.first_owner is argument
        is_direct = is_update or (isinstance(tensor, Map) and argument.strides is None)
        return tensor if is_direct and tensor not in self.graph.outputs.values() else copy_of(tensor)


def _number_in(value: Value) -> Any:
    """Of a constant with no dimensions, which torch lets meet a tensor of any device."""
    if value.data is None or value.shape or value.dtype.startswith("complex"):
        return None
    return torch.frombuffer(bytearray(value.data), dtype=DTYPES[value.dtype].torch).item()
