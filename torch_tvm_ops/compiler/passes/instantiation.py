"""Puts one graph inside another: a copy of it that reads given tensors, at given sizes."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.node import Node, rewrite, substitute
from torch_tvm_ops.compiler.ir.tensor import Call, Computed, Graph, Reduce, Result, Scan, Scatter, Tensor
from torch_tvm_ops.spec.expr import Expr


def can_instantiate(graph: Graph) -> bool:
    """Not with a size from data, a mutated argument, or kernels that were compiled for its own signature."""
    results = [tensor for tensor in graph.tensors() if isinstance(tensor, Result)]
    is_plain = all(isinstance(r.call.target, str) and r not in r.call.arguments for r in results)
    return is_plain and not graph.measures and graph.outputs.keys().isdisjoint(graph.inputs)


def instantiate(
    graph: Graph, tensors: Mapping[str, Tensor], scalars: Mapping[str, Node], size: Callable[[Expr], Node]
) -> list[Tensor]:
    """The outputs. `tensors` and `scalars` are by name, and `size` gives a formula's value in the outer
    graph."""
    new: dict[Tensor, Tensor] = {graph.inputs[name]: tensor for name, tensor in tensors.items()}
    calls: dict[Call, Call] = {}

    def change(node: Node) -> Node | None:
        if node.op == "load":
            return Node("load", node.dtype, node.args, new.get(node.attr, node.attr))
        if node.op == "argument":
            return scalar.cast(scalars[node.attr], node.dtype)
        return index.opaque(size(index.formula(node))) if node.op == "symbol" else None

    def argument(value: object) -> object:
        if isinstance(value, list | tuple):
            return [*map(argument, value)]
        if isinstance(value, Tensor):
            return new.get(value, value)
        return rewrite(value, change) if isinstance(value, Node) else value

    def computed(old: Computed, tensor: Computed) -> None:
        def loops(axes: tuple[Node, ...]) -> tuple[Node, ...]:
            return tuple(index.axis(rewrite(index.extent(axis), change)) for axis in axes)

        tensor.axes = loops(old.axes) if isinstance(old, Scatter) else tuple(map(index.axis, tensor.shape))
        if isinstance(tensor, Reduce):
            tensor.over = loops(tensor.over)
        pairs = zip(old.loops(), tensor.loops(), strict=True)
        places = {rewrite(a, change): index.ZERO if index.extent(b) is index.ONE else b for a, b in pairs}

        def moved(node: Node) -> Node:
            return substitute(rewrite(node, change), places)

        tensor.value = moved(tensor.value)
        if isinstance(tensor, Scan) and tensor.factor:
            tensor.factor = moved(tensor.factor)
        if isinstance(tensor, Scatter):
            tensor.base, tensor.mask = new.get(tensor.base, tensor.base), moved(tensor.mask)
            tensor.indices = tuple(map(moved, tensor.indices))

    for old in graph.tensors():
        if not isinstance(old, Computed | Result):
            continue
        new[old] = tensor = old.copy()
        tensor.shape = tuple(rewrite(n, change) for n in old.shape)
        if isinstance(old, Computed) and isinstance(tensor, Computed):
            computed(old, tensor)
        elif isinstance(old, Result) and isinstance(tensor, Result):
            if (call := tensor.call) not in calls:
                arguments = [*map(argument, call.arguments)]
                calls[call] = replace(call, arguments=arguments, results=[None] * len(call.results))
            tensor.call = calls[call]
            tensor.call.results[call.results.index(old)] = tensor
    return [new.get(output, output) for output in graph.outputs.values()]
