"""A graph's expressions as calls of Inductor's `ops`, with the numerics of our own kernels.

As there, a float16 or a bfloat16 is carried as a float32 that has been rounded. Inductor leaves such
roundings out of its own operators, but here they are part of what the op computes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.ops_handler import OpsHandler
from torch._inductor.virtualized import ops

from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.node import INDEX, Node, walk
from torch_tvm_ops.spec import dtypes
from torch_tvm_ops.spec.binding import Binding

from .sizes import Declined, symbolic

HALVES = ("float16", "bfloat16")
DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", *HALVES, "float32", "float64")

_SAME = (
    "add", "sub", "mul", "lt", "le", "eq", "ne", "fma", "exp", "exp2", "log", "log2", "log10", "log1p",
    "sqrt", "rsqrt", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh",
    "erf", "erfc", "floor", "ceil", "trunc", "pow", "atan2", "fmod", "copysign", "hypot", "nextafter",
)  # fmt: skip
_NAMES = {name: name for name in _SAME} | {
    "max": "maximum", "min": "minimum", "rint": "round", "fabs": "abs", "select": "where",
    "shl": "bitwise_left_shift", "shr": "bitwise_right_shift",
}  # fmt: skip
# In float32, Inductor's vector code for the CPU loses digits of these near 0, or overflows on the way.
_WIDER_ON_THE_CPU = ("erf", "sinh", "cosh", "asinh", "acosh", "fmod")

Value = Any  # whatever the handler behind `ops` gives


def torch_dtype(dtype: str) -> torch.dtype:
    if dtype not in DTYPES:
        raise Declined(f"a {dtype} value")
    return dtypes.DTYPES[dtype].torch


def constant(value: bool | int | float, dtype: str) -> Value:
    if value == 0 and math.copysign(1, value) < 0:
        raise Declined("the constant -0.0, which Inductor may take for 0.0")
    return ops.constant(value, torch_dtype(dtypes.widened(dtype)))


def rounded(value: Value, dtype: str, on_gpu: bool) -> Value:
    """A float32, rounded to `dtype` if that is a half."""
    if dtype not in HALVES:
        return value
    value = ops.to_dtype(value, torch_dtype(dtype), use_compute_types=False)
    # On the CPU, Inductor answers a conversion straight back with the value that it started from.
    return ops.to_dtype(value if on_gpu else ops.to_dtype(value, torch.float64), torch.float32)


class Elements:
    """Translates the nodes at one point of a loop nest. A kind with a method here needs more than a name."""

    def __init__(
        self,
        binding: Binding,
        position: Callable[[Node], sympy.Expr],
        loader: Callable[[Node], Callable[[], Value]],
    ) -> None:
        self._binding, self._position, self._loader = binding, position, loader
        self._on_gpu = binding.device.type == "cuda"
        self._known: dict[Node, Value] = {}

    def value(self, root: Node) -> Value:
        for node in walk(root, skip=self._known):
            if node.dtype != INDEX:
                torch_dtype(node.dtype)
                self._known[node] = self._translate(node, [self._known.get(arg) for arg in node.args])
        return self._known[root]

    def _translate(self, node: Node, args: Sequence[Value]) -> Value:
        if special := getattr(self, f"_{node.op}", None):
            return special(node, *args)
        if node.op in ("and", "or", "xor", "not"):
            return getattr(ops, f"{'logical' if node.dtype == 'bool' else 'bitwise'}_{node.op}")(*args)
        if node.op not in _NAMES or any(arg.dtype == INDEX for arg in node.args):
            raise Declined(f"a node of the kind {node.op!r}")
        function = getattr(ops, _NAMES[node.op])
        if node.op in _WIDER_ON_THE_CPU and node.dtype == "float32" and not self._on_gpu:
            return ops.to_dtype(function(*(ops.to_dtype(arg, torch.float64) for arg in args)), torch.float32)
        return function(*args)

    def _const(self, node: Node) -> Value:
        return constant(node.attr, node.dtype)

    def _argument(self, node: Node) -> Value:
        given = self._binding.arguments[node.attr]
        if isinstance(given, torch.SymInt) and node.dtype == "int64":
            return _integer(symbolic(given))
        if not isinstance(given, int | float):
            raise Declined(f"the symbolic argument {node.attr!r}")
        return self._const(scalar.const(given, node.dtype))

    def _load(self, node: Node, *args: Value) -> Value:
        load = self._loader(node)
        if node.args[-1] is index.TRUE:
            return load()
        return ops.masked(args[-1], load, scalar.const(0, node.dtype).attr)

    def _negative(self, node: Node, _: None) -> Value:
        return ops.lt(ops.index_expr(self._position(node.args[0]), torch.int64), constant(0, "int64"))

    def _zero(self, node: Node, _: None) -> Value:
        return ops.eq(ops.index_expr(self._position(node.args[0]), torch.int64), constant(0, "int64"))

    def _cast(self, node: Node, value: Value) -> Value:
        source, target = dtypes.widened(node.args[0].dtype), dtypes.widened(node.dtype)
        if source == INDEX:
            value, source = _integer(self._position(node.args[0])), "int64"
        if target == "bool":
            return ops.ne(value, constant(0, source))
        if dtypes.is_float(source) and target in ("uint8", "int8", "int16"):  # torch wraps these around
            value, source = ops.to_dtype(value, torch.int64, src_dtype=torch_dtype(source)), "int64"
        if source != target:
            value = ops.to_dtype(value, torch_dtype(target), src_dtype=torch_dtype(source))
        return rounded(value, node.dtype, self._on_gpu)

    def _bitcast(self, node: Node, value: Value) -> Value:
        if dtypes.DTYPES[node.dtype].size < 4:
            raise Declined(f"the bits of a {node.dtype}")
        return ops.to_dtype_bitcast(value, torch_dtype(node.dtype), torch_dtype(node.args[0].dtype))

    def _neg(self, node: Node, value: Value) -> Value:
        """Triton's own negation makes 0.0 of 0.0."""
        if dtypes.is_float(node.dtype):
            return ops.mul(value, constant(-1.0, node.dtype))
        return ops.sub(constant(0, node.dtype), value)

    def _divide(self, node: Node, a: Value, b: Value) -> Value:
        """Triton's own division may be two ulps off, which shows in a quotient that is then made whole."""
        if not self._on_gpu or node.dtype != "float32":
            return ops.truediv(a, b)
        if hasattr(OpsHandler, "div_rn"):
            return ops.div_rn(a, b)
        return ops.inline_asm_elementwise(a, b, asm="div.rn.f32 $0, $1, $2;", constraints="=f,f,f")

    def _quot(self, node: Node, a: Value, b: Value) -> Value:
        """The divisor is a constant. The least integer over -1 would trap."""
        return self._neg(node, a) if node.args[1].attr == -1 else ops.truncdiv(a, b)

    def _normalizer(self, node: Node, value: Value) -> Value:
        return ops.truediv(constant(1.0, node.dtype), value)

    def _sigmoid(self, node: Node, value: Value) -> Value:
        return self._normalizer(node, ops.add(constant(1.0, node.dtype), ops.exp(self._neg(node, value))))

    def _average(self, node: Node, total: Value, _: None) -> Value:
        """As in torch, the CPU divides by the count, and the GPU multiplies by its inverse."""
        count = self._position(node.args[1])
        if count.is_number and count != 0 and self._on_gpu and node.dtype == "float32":
            return ops.mul(total, self._const(scalar.const(1 / int(count), node.dtype)))
        return self._divide(node, total, ops.to_dtype(_integer(count), torch_dtype(node.dtype)))

    def _fmax(self, node: Node, a: Value, b: Value) -> Value:
        extreme = (ops.maximum if node.op == "fmax" else ops.minimum)(a, b)
        return ops.where(ops.isnan(a), b, ops.where(ops.isnan(b), a, extreme))

    _fmin = _fmax

    def _round(self, node: Node, value: Value) -> Value:
        """Halves go away from zero."""
        whole, one = ops.trunc(value), constant(1.0, node.dtype)
        is_far = ops.le(constant(0.5, node.dtype), ops.abs(ops.sub(value, whole)))
        return ops.where(is_far, ops.add(whole, ops.copysign(one, value)), whole)

    def _exp10(self, node: Node, value: Value) -> Value:
        return ops.pow(constant(10.0, node.dtype), value)

    # Inductor's vector code for the CPU has formulas for these two that lose every digit near 0.

    def _expm1(self, node: Node, value: Value) -> Value:
        if self._on_gpu:
            return ops.expm1(value)
        half = ops.mul(value, constant(0.5, node.dtype))
        return ops.mul(ops.tanh(half), ops.add(ops.exp(value), constant(1.0, node.dtype)))

    def _atanh(self, node: Node, value: Value) -> Value:
        if self._on_gpu:
            return ops.atanh(value)
        return ops.mul(
            ops.sub(ops.log1p(value), ops.log1p(self._neg(node, value))), constant(0.5, node.dtype)
        )


def _integer(position: sympy.Expr) -> Value:
    """A position as an int64 like any other. Without the `or`, Inductor would go on computing with it
    symbolically, where nothing rounds, and in the 32 bits that its indices may have."""
    if position.is_number:
        return constant(int(position), "int64")
    return ops.bitwise_or(ops.index_expr(position, torch.int64), constant(0, "int64"))
