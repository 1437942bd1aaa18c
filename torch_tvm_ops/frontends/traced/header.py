"""The signature of a trace: the calls that its graph holds for, and the shapes and strides that they give."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.arrangement import Arrangement, Layout
from torch_tvm_ops.spec.dtypes import DTYPES, name_of
from torch_tvm_ops.spec.expr import Expr, is_measured
from torch_tvm_ops.spec.gradient import with_free_output_names
from torch_tvm_ops.spec.signature import DYNAMIC, Parameter, Signature, TensorType

from .formulas import SYMBOLIC, Formulas
from .steps import Steps, Value

_KINDS = {torch.SymInt: "int", torch.SymFloat: "float", torch.dtype: "int"}


class Header:
    """Names the symbols of a graph's inputs: x_0 for the first size of x. `inputs` has a fake tensor or a
    number for each leaf, and `dense` the tensors that are contiguous and aligned."""

    def __init__(self, inputs: Mapping[str, Any], dense: Iterable[str], device: torch.device) -> None:
        self.formulas, self._inputs, self._dense, self._device = Formulas(), inputs, set(dense), device
        self._conditions: list[Expr] = []
        tensors = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
        taken = {*inputs, DYNAMIC}
        for name, value in inputs.items():
            self.formulas.name(value, name)
        for name, tensor in tensors.items():
            for axis, size in enumerate(tensor.shape):
                dim = f"{name}_{axis}"
                while dim in taken:
                    dim += "_"
                taken |= {dim} if self.formulas.name(size, dim) else set()
        for name in [name for name in tensors if name not in self._dense]:
            for axis, stride in enumerate(tensors[name].stride()):
                self.formulas.name(stride, expr.stride_symbol(name, axis))
        self._parameters = tuple(self._parameter(name, value) for name, value in inputs.items())

    def _parameter(self, name: str, value: Any) -> Parameter:
        of = self.formulas.of
        if not isinstance(value, torch.Tensor):
            self._require_equal(
                name, of(DTYPES[name_of(value)].code if isinstance(value, torch.dtype) else value)
            )
            return Parameter(name, _KINDS.get(type(value), type(value).__name__))
        shape, is_strided = tuple(map(of, value.shape)), name not in self._dense
        for axis, stride in enumerate(value.stride() if is_strided else ()):
            if shape[axis] not in (0, 1):
                self._require_equal(expr.stride_symbol(name, axis), of(stride))
        on_cpu = value.device != self._device
        return Parameter(name, TensorType(name_of(value.dtype), shape, strided=is_strided, on_cpu=on_cpu))

    def _require_equal(self, name: str, formula: Expr) -> None:
        if formula == -expr.INT64_MAX - 1:  # The bits of -0.0, which no literal spells.
            self._conditions.append(expr.apply("<", name, -expr.INT64_MAX))
        elif formula != name:
            self._conditions.append(expr.apply("==", name, formula))

    def require_guards(self, shape_env: Any) -> None:
        """All that the tracer took for granted. A guard that made two symbols one is in the shapes by now."""
        for symbol in shape_env.backed_var_to_val:
            if symbol.is_positive:  # It stood for a size of 2 or more.
                self._conditions.append(expr.apply(">=", self.formulas.convert(shape_env.replace(symbol)), 2))
        self._conditions += [
            self.formulas.convert(shape_env.replace(guard.expr)) for guard in shape_env.guards
        ]

    def require_addresses(self, misalignments: Mapping[str, int]) -> None:
        self._conditions += [expr.parse(f"address({name}) % 16 == {n}") for name, n in misalignments.items()]

    def assertions(self, shape_env: Any) -> dict[Expr, str]:
        """What the function states of numbers from data, which is checked once they are known."""
        stated = [each.expr for group in shape_env.deferred_runtime_asserts.values() for each in group]
        known = self.formulas.names.keys() | shape_env.backed_var_to_val.keys()
        backed = {s: shape_env.replace(s) for formula in stated for s in formula.free_symbols}
        backed = {s: value for s, value in backed.items() if s in shape_env.backed_var_to_val}
        conditions = (self.formulas.convert(f.xreplace(backed)) for f in stated if f.free_symbols <= known)
        return {
            c: f"a number from a tensor's data fails the check {expr.text(c)}" for c in conditions if c != 1
        }

    def signature(
        self, steps: Steps, structure: tuple[int, ...], groups: tuple[int, ...], mutable: Collection[str]
    ) -> Signature:
        outputs = [as_returned(value, steps.inputs.values()) for value in steps.outputs]
        written = [buffer_and_layout(output) for output in outputs]
        device_type = "cuda" if self._device.type == "meta" else self._device.type
        layouts = tuple(layout for _, layout in written)
        signature = Signature(
            self._parameters,
            tuple(
                TensorType(output.dtype, shape) for output, (shape, _) in zip(outputs, written, strict=True)
            ),
            tuple(name for name in steps.inputs if name in mutable),
            tuple(dict.fromkeys(condition for condition in self._conditions if condition != 1)),
            arrangement=Arrangement(structure, device_type, groups, layouts, steps.is_random),
        )
        return with_free_output_names(signature)


def as_returned(output: Value, inputs: Iterable[Value]) -> Value:
    """A view of an argument is copied as `clone` copies it. So is one with gaps whose size depends on
    data."""
    is_copied = (output.base or output) in inputs or is_measured(*output.shape, *output.strides)
    if output.is_dense or not is_copied:
        return output
    return replace(output, strides=_dense_strides(output.shape, output.order), is_dense=True, base=None)


def _dense_strides(shape: Sequence[Expr], order: Sequence[int]) -> tuple[Expr, ...]:
    inner = (order[order.index(axis) + 1 :] for axis in range(len(shape)))
    return tuple(expr.fold("*", [shape[axis] for axis in axes if shape[axis] != 0], 1) for axes in inner)


def span(value: Value) -> Expr:
    """The elements from a tensor's first to its last, with any gaps, or 0 if it is empty."""
    if value.is_dense:
        return expr.product(value.shape)
    last = (
        expr.apply("*", expr.apply("-", n, 1), s) for n, s in zip(value.shape, value.strides, strict=True)
    )
    is_filled = expr.fold("min", [1, *value.shape])
    return expr.apply("*", is_filled, expr.fold("+", [1, *last]))


def buffer_and_layout(output: Value) -> tuple[tuple[Expr, ...], Layout]:
    """The shape of the contiguous tensor that holds an output, and how the caller sees that."""
    shape = tuple(output.shape[axis] for axis in output.order) if output.is_dense else (span(output),)
    axes = tuple(output.order.index(axis) for axis in range(len(output.order)))
    is_in_order = output.is_dense and list(axes) == sorted(axes)
    if is_measured(*output.shape):
        shape = tuple(DYNAMIC if is_measured(size) else size for size in shape)
        return shape, Layout(axes=() if is_in_order else axes, device=output.device)
    is_usual = is_in_order and (1 not in shape or output.strides == _dense_strides(shape, axes))
    if is_usual or is_measured(*output.strides):
        return shape, Layout(axes=() if is_in_order else axes, device=output.device)
    return shape, Layout(output.shape, output.strides, device=output.device)


def is_input(value: Any) -> bool:
    """Whether the graph has a placeholder for a stand-in."""
    return isinstance(value, (torch.Tensor, *SYMBOLIC))
