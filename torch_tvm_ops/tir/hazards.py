"""Steers a function around the places where TVM 0.27's lowering would change its meaning."""

import functools
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from . import reading
from .expressions import dtype_of, key

_DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)


def pass_context() -> Any:
    """HoistIfThenElse can lift an inner test over an outer `else`, which then never runs.
    The code generators make the same move safely."""
    return tvm.transform.PassContext(disabled_pass=["s_tir.HoistIfThenElse"])


def hide_falling_dividends(function: Any) -> Any:
    """FlattenBuffer gets `x[(7 - i) // 2]` and `x[(n - i) % 4]` wrong. It does not look inside
    `~~(7 - i)`, which costs nothing once compiled."""
    declared = [p.ty if reading.is_buffer(p) else p for p in function.params]
    fixed = {key(variable) for variable in reading.contains(declared, ir.Var)}
    values = _definitions(function.body)

    def moves(value: Any) -> bool:
        return any(key(variable) not in fixed for variable in reading.contains(value, ir.Var))

    @functools.cache
    def variable_falls(variable: int) -> bool:
        return variable in values and falls(values[variable])

    def falls(value: Any) -> bool:
        return (
            any(moves(node.b) for node in reading.contains(value, tirx.Sub))
            or any(map(_has_a_negative_factor, filter(moves, reading.contains(value, tirx.Mul))))
            or any(variable_falls(key(variable)) for variable in reading.contains(value, ir.Var))
        )

    def hide(node: Any) -> Any:
        if dtype_of(node) not in ("int32", "int64") or not falls(node.a):
            return node
        return type(node)(tirx.bitwise_not(tirx.bitwise_not(node.a)), node.b)

    return function.with_body(tvm_ffi.structural_map(function.body, (_DIVISIONS, hide)))


def _has_a_negative_factor(product: Any) -> bool:
    return any(isinstance(factor, tirx.IntImm) and factor.value < 0 for factor in (product.a, product.b))


def _definitions(body: Any) -> dict[int, Any]:
    """What TVM may put in each variable's place."""
    values = {key(node.var): node.value for node in reading.contains(body, tirx.Bind, tirx.Let)}
    values |= {key(loop.loop_var): loop.min for loop in reading.contains(body, tirx.For)}
    for realize in reading.contains(body, s_tir.SBlockRealize):
        values |= {key(v.var): x for v, x in zip(realize.block.iter_vars, realize.iter_values, strict=True)}
    return values
