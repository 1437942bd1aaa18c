"""Opens the ops of ours that a traced function calls, so that their graphs fuse with what is around them."""

from typing import Any

from torch_tvm_ops.builder.recipe import NoGradient
from torch_tvm_ops.compiler.ir import index, scalar, shaping
from torch_tvm_ops.compiler.ir.node import INDEX, Node
from torch_tvm_ops.compiler.ir.tensor import Tensor
from torch_tvm_ops.compiler.operators.sizes import Unsupported
from torch_tvm_ops.compiler.passes.instantiation import can_instantiate, instantiate
from torch_tvm_ops.compiler.passes.settling import settle
from torch_tvm_ops.errors import CallError, CompileError
from torch_tvm_ops.frontends.graphs.recipe import GraphRecipe
from torch_tvm_ops.frontends.graphs.shapes import size
from torch_tvm_ops.spec import expr, reals
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.expr import Expr
from torch_tvm_ops.spec.signature import Signature

from .rules import Site


def opened(site: Site, *arguments: Any) -> list[Tensor]:
    """As a rule. An op that has no graph, such as a hand-written kernel, stays a call."""
    callee, outer = site.step.callee, site.sizes.case
    if callee is None or not isinstance(callee.recipe, GraphRecipe) or outer is None:
        raise Unsupported("it has no graph")
    signature = callee.case.signature
    given = dict(zip(signature.schema.names, arguments, strict=True))
    tensors = {name: _flattened(x, signature, name) for name, x in given.items() if isinstance(x, Tensor)}
    scalars = {name: given[name] for name in signature.scalars}
    values = _sizes(signature, tensors, scalars)
    try:
        graph = callee.recipe.graph(case := Case(callee.case.binding, outer.target, general=True))
    except (CallError, CompileError, NoGradient, NotImplementedError) as why:
        raise Unsupported(str(why)) from None
    if (
        case.pins
        or not can_instantiate(graph)
        or any(not isinstance(values.get(n, 0), int) for n in signature.specialize)
    ):
        raise Unsupported("its graph is for its own calls only")
    for condition, reason in graph.conditions:
        site.sizes.require_that(expr.substitute(condition, values), reason)
    graph = settle(graph, lambda a, b: outer.holds(expr.substitute(expr.apply("==", a, b), values)))
    numbers = {
        name: x if isinstance(x, Node) else scalar.const(x, _DTYPES[type(x)]) for name, x in scalars.items()
    }

    def resolved(formula: Expr) -> Node:
        return size(expr.substitute(formula, values), outer.signature.scalars)

    outputs = instantiate(graph, tensors, numbers, resolved)
    shapes = ([size(n, ()) for n in value.shape] for value in site.step.results)
    return [*map(shaping.reshape, outputs, shapes)]


_DTYPES = {bool: "bool", int: "int64", float: "float64"}


def _flattened(tensor: Tensor, signature: Signature, name: str) -> Tensor:
    """With the leading dimensions that a `*n` stands for as one."""
    declared = signature.inputs[name]
    lead = len(tensor.shape) - len(declared.shape) + 1
    return (
        shaping.reshape(tensor, [index.product(tensor.shape[:lead]), *tensor.shape[lead:]])
        if declared.starred
        else tensor
    )


def _sizes(signature: Signature, tensors: dict[str, Tensor], scalars: dict[str, Any]) -> dict[str, Expr]:
    """The callee's integers as formulas in the caller's."""
    values: dict[str, Expr] = {}
    for name, x in scalars.items():
        if isinstance(x, Node):
            values[name] = index.to_expr(x) if x.dtype == INDEX else x.attr
        else:
            values[name] = reals.bits(x) if isinstance(x, float) else int(x)
    for solution in signature.solutions:
        if solution.tensor in tensors and solution.symbol not in values:
            extent = index.to_expr(tensors[solution.tensor].shape[solution.axis])
            if (solution.scale, solution.offset) != (1, 0):
                rest = expr.apply("-", extent, expr.substitute(solution.offset, values))
                extent = expr.apply("//", rest, solution.scale)
            values[solution.symbol] = extent
    return {name: 0 for name in signature.symbols if name != expr.NUM_SMS} | values
