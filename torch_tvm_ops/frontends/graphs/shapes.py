"""A signature's shapes and strides as a graph's."""

from collections.abc import Callable, Container, Iterable

from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.tensor import Input
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.expr import Expr

_OPERATIONS: dict[str, Callable[..., Node]] = {
    "+": index.add,
    "-": index.sub,
    "*": index.mul,
    "//": index.div,
    "min": index.minimum,
    "max": index.maximum,
}


def size(value: Expr, signed: Container[Expr]) -> Node:
    """`signed` has the names that may be negative."""
    if not isinstance(value, expr.Apply):
        return index.symbol(value, signed=value in signed)
    if value.op not in _OPERATIONS:
        return index.symbol(value, signed=value.op == "real_floor_ratio")
    return _OPERATIONS[value.op](*(size(arg, signed) for arg in value.args))


def sizes(case: Case, shape: Iterable[Expr]) -> tuple[Node, ...]:
    return tuple(size(case.fold(value), case.signature.scalars) for value in shape)


def lay_out(tensor: Input, case: Case) -> Input:
    """Gives a strided argument its strides. A guard finds each to be 0, 1, the span of the next smaller
    dimension, or anything else. So a channels-last image shows that its rows and columns are one run."""
    if not case.signature.inputs[tensor.name].strided:
        return tensor
    symbols, strides = case.signature.strides(tensor.name), {}
    span = index.ONE
    for axis in sorted(reversed(range(len(symbols))), key=lambda axis: case.hint(symbols[axis])):
        options = (
            n
            for n in dict.fromkeys((span, index.ONE, index.ZERO))
            if case.holds(expr.apply("==", symbols[axis], index.to_expr(n)))
        )
        strides[axis] = stride = next(options, index.symbol(symbols[axis]))
        span = span if stride is index.ZERO else index.product((stride, tensor.shape[axis]))
    tensor.strides = tuple(strides[axis] for axis in range(len(symbols)))
    tensor.aligned = case.holds(expr.parse(f"address({tensor.name}) % 16 == 0"))
    return tensor
