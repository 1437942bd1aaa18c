"""A graph's sizes and positions as sympy expressions, for one call.

Nothing here adds a guard. A backward is lowered after its guards have been installed, so one that came now
would never be checked. What cannot be proved for every size that the compiled graph serves is `Declined`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.functions import FloorDiv, Max, Min, ModularIndexing

from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.binding import Binding
from torch_tvm_ops.spec.expr import Expr


class Declined(Exception):
    """The op stays a call. The message says what it has, as in "a float8 value"."""


def is_proved(condition: Expr, binding: Binding) -> bool:
    return statically_known_true(expr.truth(binding.evaluate(condition)))


def is_equal(a: Expr, b: Expr, binding: Binding) -> bool:
    try:
        return statically_known_true(_evaluate(a, binding) == _evaluate(b, binding))
    except Declined:
        return False


def symbolic(value: Any) -> sympy.Expr:
    return value.node.expr if isinstance(value, torch.SymInt) else sympy.Integer(value)


def size(formula: Expr, binding: Binding) -> sympy.Expr:
    return symbolic(_evaluate(formula, binding))


def _evaluate(formula: Expr, binding: Binding) -> Any:
    """A comparison among sizes, such as whether one is 1 and broadcasts, must have one answer."""
    if not isinstance(formula, expr.Apply):
        return binding.evaluate(formula)
    operands = {str(place): _evaluate(arg, binding) for place, arg in enumerate(formula.args)}
    if formula.op != "next_pow2" or type(operands["0"]) is int:
        value = expr.evaluate(expr.Apply(formula.op, tuple(operands)), operands)
        if not isinstance(value, torch.SymBool):
            return int(value) if isinstance(value, bool) else value
        if (is_true := statically_known_true(value)) or statically_known_true(torch.sym_not(value)):
            return int(is_true)
    raise Declined(f"code that depends on `{expr.text(formula)}`, which the compiled graph leaves open")


def position(node: Node, binding: Binding, axes: Mapping[Node, sympy.Expr]) -> sympy.Expr:
    if node.op == "const":
        return sympy.Integer(node.attr)
    if node.op == "symbol":
        return size(index.formula(node), binding)
    if node.op == "axis":
        return axes[node]
    if node.op not in ("poly", "imin", "imax", "div", "mod"):
        raise Declined("a position from data")
    args = {arg: position(arg, binding, axes) for arg in node.args}
    if node.op == "poly":
        return sympy.Add(*(sympy.Mul(scale, *(args[atom] for atom in atoms)) for atoms, scale in node.attr))
    a, b = (args[arg] for arg in node.args)
    if node.op in ("imin", "imax"):
        return (Min if node.op == "imin" else Max)(a, b)
    if not index.is_nonnegative(node.args[0]):  # Inductor's kernels round such a division either way.
        raise Declined("a division of a position that may be negative")
    return FloorDiv(a, b) if node.op == "div" else ModularIndexing(a, sympy.S.One, b)


def flatten(indices: Sequence[sympy.Expr], sizes: Sequence[sympy.Expr]) -> sympy.Expr:
    return sympy.Add(*(at * sympy.Mul(*sizes[dim + 1 :]) for dim, at in enumerate(indices)))


def unflatten(flat: sympy.Expr, sizes: Sequence[sympy.Expr]) -> list[sympy.Expr]:
    if len(sizes) == 1:
        return [flat]
    return [ModularIndexing(flat, sympy.Mul(*sizes[dim + 1 :]), size) for dim, size in enumerate(sizes)]
