"""Puts what is known of a call's sizes into a graph that was made for any.

Where a dimension may broadcast, its position is multiplied by `(c != 1)`, and its gradient is a sum with
either one term or all. Once that question is settled, such a sum is often no reduction at all:

    dx[i] = sum(g[i + k] for k < (b != 1 ? 1 : n))      becomes      dx[i] = g[i]
"""

from collections.abc import Callable
from dataclasses import replace

from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.node import Node, rewrite, substitute
from torch_tvm_ops.compiler.ir.tensor import Constant, Graph, Input, Map, Reduce, Tensor
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.expr import Expr


def settle(graph: Graph, is_equal: Callable[[Expr, Expr], bool]) -> Graph:
    """Replaces each symbol that `is_equal` to 0, 1 or a name in its formula. Only a graph of Maps and
    Reduces is changed."""
    tensors = graph.tensors()
    if graph.measures or not all(isinstance(t, Input | Constant | Map | Reduce) for t in tensors):
        return graph
    simpler: dict[Node, Node | None] = {}
    new: dict[Tensor, Tensor] = {}

    def change(node: Node) -> Node | None:
        if node.op == "load":
            return Node("load", node.dtype, node.args, new.get(node.attr, node.attr))
        if node.op != "symbol":
            return None
        if node not in simpler:
            formula = index.formula(node)
            options: list[Expr] = [0, 1, *dict.fromkeys(expr.symbols(formula))]
            values = (
                index.symbol(each, index.is_signed(node)) for each in options if is_equal(formula, each)
            )
            simpler[node] = next(values, None)
        return simpler[node]

    for tensor in tensors:
        if not isinstance(tensor, Map | Reduce):
            continue
        shape, loops = (tuple(rewrite(n, change) for n in nodes) for nodes in (tensor.shape, tensor.loops()))
        single = [axis for axis in loops if index.extent(axis) is index.ONE]
        value = substitute(rewrite(tensor.value, change), dict.fromkeys(single, index.ZERO))
        axes, over = loops[: len(shape)], tuple(a for a in loops[len(shape) :] if a not in single)
        if isinstance(tensor, Reduce) and over:
            new[tensor] = Reduce(tensor.dtype, shape, axes, value, tensor.kind, over)
        else:
            new[tensor] = Map(tensor.dtype, shape, axes, value)
    return replace(graph, outputs={name: new.get(t, t) for name, t in graph.outputs.items()})
