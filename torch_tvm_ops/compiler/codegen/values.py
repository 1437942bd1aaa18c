"""Translates scalar expressions to TIR.

Each node is bound to a variable once in a scope, so a value that a later phase of a kernel uses
again is simply still in its register. What only the host need compute becomes a parameter.
"""

import math
import struct
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from torch_tvm_ops.builder import numerics
from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.node import INDEX, Node, walk
from torch_tvm_ops.compiler.ir.tensor import Tensor
from torch_tvm_ops.spec import dtypes
from torch_tvm_ops.spec.expr import Expr

from .context import Context

_BINARY = {
    "add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul, "divide": tirx.Div, "shl": tirx.LShift,
    "shr": tirx.RShift, "lt": tirx.LT, "le": tirx.LE, "eq": tirx.EQ, "ne": tirx.NE,
    "and": tirx.BitwiseAnd, "or": tirx.BitwiseOr, "xor": tirx.BitwiseXor,
}  # fmt: skip
_LOGICAL = {"and": tirx.And, "or": tirx.Or, "not": tirx.Not}
_LOGICAL["xor"] = lambda a, b: tirx.And(tirx.Or(a, b), tirx.Not(tirx.And(a, b)))
# Each use of these brings its own copy of a long path for huge angles, which takes the CUDA compiler
# 20 ms. Past this many in a kernel, the rest call one shared copy, from numerics.h.
_BULKY = ("sinf", "cosf", "tanf")
MAX_BULKY_COPIES = 32
OUT_OF_BOUNDS = ("IndexError", "an index is out of bounds")
DIVISION_BY_ZERO = ("ValueError", "integer division by zero")


@dataclass(frozen=True)
class Parameter:
    """A scalar that the host passes: `function` of an expression, or an argument of the op."""

    dtype: str
    source: Expr
    function: str = ""


class Shared(Tensor):
    """An array in a block's shared memory."""

    @property
    def is_aligned(self) -> bool:
        return False


def storage_dtype(dtype: str) -> str:
    if dtype == "bool" or dtypes.is_narrow_float(dtype):
        return f"uint{8 * dtypes.DTYPES[dtype].size}"
    return dtype


def extern(dtype: str, name: str, *args: Any) -> Any:
    return ir.Call("tirx.call_extern", [ir.StringImm(name), *args], ret_ty=dtype)


def number(value: int | float, dtype: str) -> Any:
    if not dtypes.is_float(dtype):
        if (dtype, value) == ("int32", -(2**31)) or value >= 2**63:  # C has no literal for these.
            return tirx.Cast(dtype, tirx.IntImm("int64", int(value) - 2**64 * (value > 0)))
        return tirx.IntImm(dtype, int(value))
    if math.isfinite(value) and (value or math.copysign(1, value) > 0):
        return tirx.FloatImm(dtype, value)
    (bits,) = struct.unpack("I", struct.pack("f", value))
    return tirx.Cast(dtype, extern("float32", "tto_float", number(bits, "uint32")))


class Values:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.on_gpu = context.case.target.is_cuda
        # Unsigned, since a polynomial's terms may overflow although their sum does not.
        self.word, self.signed_word = ("uint32", "int32") if context.narrow else ("int64", "int64")
        self.buffers: dict[Tensor, Any] = {}
        self.pointers: dict[Tensor, Any] = {}
        self.parameters: dict[Parameter, Any] = {}
        self.statements: list[Any] = []
        self.known: ChainMap[Node, Any] = ChainMap()
        self._count = self._bulky_copies = 0

    def type_of(self, dtype: str) -> str:
        return self.word if dtype == INDEX else dtypes.widened(dtype)

    def name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def let(self, value: Any, stem: str = "v") -> Any:
        if not self.on_gpu:
            # TVM's LLVM back end simplifies whatever is bound, and raises where that overflows.
            is_bool = str(value.ty.dtype) == "bool"
            cell = self.array("uint8" if is_bool else str(value.ty.dtype), 1)
            stored = tirx.Cast("uint8", value) if is_bool else value
            self.statements.append(tirx.BufferStore(cell, stored, [number(0, "int32")]))
            return self.decoded(cell[0], "bool") if is_bool else cell[0]
        variable = ir.Var(self.name(stem), value.ty)
        self.statements.append(tirx.Bind(variable, value))
        return variable

    def array(self, dtype: str, size: int, scope: str = "local") -> Any:
        buffer = tirx.decl_buffer(
            (size,), dtype, self.name(scope), scope=scope, data_alignment=16, layout=None
        )
        self.statements.append(tirx.AllocBuffer(buffer))
        return buffer

    def buffer(self, tensor: Tensor) -> Any:
        tensor = self.context.home(tensor)
        if tensor not in self.buffers:
            name = f"{getattr(tensor, 'name', 'tensor')}_{len(self.buffers)}"
            dtype = storage_dtype(tensor.dtype)
            self.pointers[tensor] = ir.Var(f"p_{name}", ir.PointerType(ir.PrimType(dtype), "global"))
            self.buffers[tensor] = tirx.decl_buffer((1,), dtype, name, data_alignment=1, layout=None)
        return self.buffers[tensor]

    def element(self, tensor: Tensor, offset: Node) -> Any:
        return tirx.BufferLoad(self.buffer(tensor), [self.displaced(offset)])

    def displaced(self, offset: Node) -> Any:
        """A constant that is added as a signed number becomes part of the load or store instruction."""
        shift = index.terms(offset).get((), 0)
        return (
            tirx.Add(self.signed(index.sub(offset, shift)), number(shift, self.signed_word))
            if 0 < shift < 2**20
            else self.signed(offset)
        )

    def signed(self, position: Node) -> Any:
        value = self.value(position)
        return value if self.word == self.signed_word else tirx.Cast(self.signed_word, value)

    def decoded(self, bits: Any, dtype: str) -> Any:
        if dtypes.is_narrow_float(dtype):
            return extern("float32", f"tto_from_{dtype}", bits)
        return tirx.NE(bits, number(0, "uint8")) if dtype == "bool" else bits

    def unrounded(self, node: Node) -> Any:
        """A value that is about to be encoded, which rounds it anyway."""
        is_rounding = node.op == "cast" and dtypes.is_narrow_float(node.dtype)
        return self.value(node.args[0] if is_rounding and node not in self.known else node)

    def encoded(self, node: Node) -> Any:
        if dtypes.is_narrow_float(node.dtype):
            return extern(storage_dtype(node.dtype), numerics.encoder(node.dtype), self.unrounded(node))
        return tirx.Cast("uint8", self.value(node)) if node.dtype == "bool" else self.value(node)

    def value(self, root: Node) -> Any:
        if root.dtype == INDEX and index.is_uniform(root):
            return self._uniform(root)
        for node in walk(root, skip=self.known):
            if node.dtype != INDEX or not index.is_uniform(node):
                value = self._translate(node)
                is_leaf = node.op in ("const", "vector") or isinstance(value, ir.Var)
                self.known[node] = value if is_leaf else self.let(value)
        return self.known[root]

    def parameter(self, parameter: Parameter) -> Any:
        if parameter not in self.parameters:
            self.parameters[parameter] = ir.Var(f"s{len(self.parameters)}", parameter.dtype)
        return self.parameters[parameter]

    def _uniform(self, node: Node, function: str = "") -> Any:
        if node.op == "const":
            return number(node.attr % 2**32 if self.context.narrow else node.attr, self.word)
        return self.parameter(Parameter(self.word, index.to_expr(node), function))

    def _translate(self, node: Node) -> Any:
        special: Callable[[Node], Any] | None = getattr(self, f"_{node.op}", None)
        if special is not None:
            return special(node)
        args = [self.value(arg) for arg in node.args]
        dtype = node.args[0].dtype
        if dtype == "bool":
            return _LOGICAL[node.op](*args)
        if node.op in ("add", "sub", "mul") and not dtypes.is_float(dtype):
            return self._modular(_BINARY[node.op], dtype, *args)
        if node.op in _BINARY:
            return _BINARY[node.op](*args)
        if node.op == "not":
            return tirx.BitwiseNot(*args)
        if node.op == "rsqrt" and not self.on_gpu:
            return tirx.Div(number(1, dtype), self._function("sqrt", dtype, *args))
        if node.op not in scalar.FUNCTIONS:
            raise AssertionError(f"{node.op} is not bound in this kernel")
        return self._function(node.op, dtype, *args)

    def _modular(self, operation: Callable[..., Any], dtype: str, *operands: Any) -> Any:
        """Integers wrap around, as in torch, but a compiler takes an overflow to be impossible.

        In CUDA that goes for signed ones. TVM tells LLVM so of unsigned ones too, so the CPU works in
        twice the width, which LLVM then narrows again.
        """
        if (bits := 8 * dtypes.DTYPES[dtype].size) < 32:
            return operation(*operands)
        steps = [f"uint{bits}"] if self.on_gpu else [f"int{bits}", f"int{2 * bits}"]
        for step in steps:
            operands = tuple(tirx.Cast(step, operand) for operand in operands)
        return tirx.Cast(dtype, operation(*operands))

    def _function(self, name: str, dtype: str, *args: Any) -> Any:
        name += "f" * (dtype == "float32")
        if self.on_gpu and name in _BULKY:
            self._bulky_copies += 1
            name = name if self._bulky_copies <= MAX_BULKY_COPIES else f"tto_called_{name}"
        return extern(dtype, name, *args)

    def _const(self, node: Node) -> Any:
        return number(node.attr, self.type_of(node.dtype))

    def _argument(self, node: Node) -> Any:
        if node.dtype == "bool":
            return tirx.NE(self.parameter(Parameter("int64", node.attr)), number(0, "int64"))
        return self.parameter(Parameter(node.dtype, node.attr))

    def _poly(self, node: Node) -> Any:
        scales: dict[tuple[Node, ...], list[Node]] = {}
        for monomial, coefficient in node.attr:
            varying = tuple(atom for atom in monomial if atom.op != "symbol")
            uniform = (atom for atom in monomial if atom.op == "symbol")
            scales.setdefault(varying, []).append(index.mul(coefficient, *uniform))
        if len(scales) > 1 and () in scales:  # Neighbouring lanes then share all but this addition.
            offset = index.add(*scales[()])
            return tirx.Add(self.value(index.sub(node, offset)), self.value(offset))
        total = None
        for varying, parts in scales.items():
            scale = index.add(*parts)
            term, *factors = [self.value(atom) for atom in (*varying, scale) if atom is not index.ONE]
            for factor in factors:
                term = tirx.Mul(term, factor)
            total = term if total is None else tirx.Add(total, term)
        return total

    def _div(self, node: Node) -> Any:
        value, divisor = self.value(node.args[0]), node.args[1]
        sign = None
        if not index.is_nonnegative(node.args[0]):  # floor(x / d) is ~(~x / d) for a negative x
            top = number(31 if self.context.narrow else 63, self.signed_word)
            sign = self.let(tirx.Cast(self.word, tirx.RShift(self.signed(node.args[0]), top)))
            value = self.let(tirx.BitwiseXor(value, sign))
        if self.context.narrow and divisor.op != "const" and index.is_uniform(divisor):
            high = extern("uint32", "__umulhi", value, self._uniform(divisor, "tto_multiplier"))
            quotient = tirx.RShift(tirx.Add(high, value), self._uniform(divisor, "tto_ceil_log2"))
        else:
            unsigned = "uint64" if self.on_gpu and self.word == "int64" else self.word
            operands = (tirx.Cast(unsigned, v) for v in (value, self.value(index.maximum(divisor, 1))))
            quotient = tirx.Cast(self.word, tirx.Div(*operands))
        return quotient if sign is None else tirx.BitwiseXor(quotient, sign)

    def _mod(self, node: Node) -> Any:
        quotient = self.value(Node("div", INDEX, node.args))
        return tirx.Sub(self.value(node.args[0]), tirx.Mul(quotient, self.value(node.args[1])))

    def _imin(self, node: Node) -> Any:
        a, b = node.args
        first = tirx.LT(self.signed(a), self.signed(b))
        return tirx.Select(first, *map(self.value, (a, b) if node.op == "imin" else (b, a)))

    _imax = _imin

    def _negative(self, node: Node) -> Any:
        shift = index.terms(node.args[0]).get((), 0)
        shift = (
            shift if abs(shift) < 2**20 else 0
        )  # Comparisons that differ by a constant then share the rest.
        return tirx.LT(self.signed(index.sub(node.args[0], shift)), number(-shift, self.signed_word))

    def _zero(self, node: Node) -> Any:
        return tirx.EQ(self.value(node.args[0]), number(0, self.word))

    def _select(self, node: Node) -> Any:
        return tirx.Select(*map(self.value, node.args))

    def _neg(self, node: Node) -> Any:
        value, dtype = self.value(node.args[0]), node.dtype
        return (
            tirx.Mul(value, number(-1, dtype))
            if dtypes.is_float(dtype)
            else self._modular(tirx.Sub, dtype, number(0, dtype), value)
        )

    def _sigmoid(self, node: Node) -> Any:
        one = number(1, node.dtype)
        return self._inverse_of(tirx.Add(one, self._function("exp", node.dtype, self._neg(node))), node.dtype)

    def _normalizer(self, node: Node) -> Any:
        """1 / a sum of exponentials."""
        return self._inverse_of(self.value(node.args[0]), node.dtype)

    def _inverse_of(self, value: Any, dtype: str) -> Any:
        is_float32_on_gpu = self.on_gpu and dtype == "float32"
        return (
            extern(dtype, "tto_reciprocal", value) if is_float32_on_gpu else tirx.Div(number(1, dtype), value)
        )

    def _average(self, node: Node) -> Any:
        """As in torch, the CPU divides by the count, and the GPU multiplies by its inverse."""
        total, count = node.args
        if not self.on_gpu or node.dtype != "float32":
            return tirx.Div(self.value(total), tirx.Cast(node.dtype, self.signed(count)))
        return tirx.Mul(
            self.value(total), self.parameter(Parameter("float32", index.to_expr(count), "1.0 / "))
        )

    def _max(self, node: Node) -> Any:
        a, b = map(self.value, node.args)
        if node.dtype == "float32" and self.on_gpu:
            return extern("float32", f"tto_{node.op}f", a, b)
        wins = (tirx.GT if node.op == "max" else tirx.LT)(a, b)
        return tirx.Select(tirx.Or(wins, self._is_nan(a)) if dtypes.is_float(node.dtype) else wins, a, b)

    _min = _max

    def _is_nan(self, value: Any) -> Any:
        return tirx.Not(tirx.EQ(value, value))  # TVM gives LLVM an ordered !=, false for NaN.

    def _ne(self, node: Node) -> Any:
        return tirx.Not(tirx.EQ(*map(self.value, node.args)))

    def _quot(self, node: Node) -> Any:
        """C's division, without the trap of the least integer over -1."""
        a, b = map(self.value, node.args)
        if node.dtype.startswith("u") or (node.args[1].op == "const" and node.args[1].attr != -1):
            return tirx.Div(a, b)
        is_flip = self.let(tirx.EQ(b, number(-1, node.dtype)))
        safe = self.let(tirx.Select(is_flip, number(1, node.dtype), b))
        return tirx.Select(is_flip, self._neg(node), tirx.Div(a, safe))

    def _cast(self, node: Node) -> Any:
        source, dtype = node.args[0], self.type_of(node.dtype)
        value = self.signed(source) if source.dtype == INDEX else self.value(source)
        if dtypes.is_narrow_float(node.dtype):
            if node.dtype == "bfloat16":
                return extern("float32", "tto_round_bfloat16", value)
            return self.decoded(
                extern(storage_dtype(node.dtype), numerics.encoder(node.dtype), value), node.dtype
            )
        if dtype == "bool":
            return tirx.Not(tirx.EQ(value, number(0, str(value.ty.dtype))))
        if dtypes.is_float(source.dtype) and dtype in ("uint8", "int8", "uint16", "int16", "uint32"):
            value = tirx.Cast("int64", value)  # torch wraps these around
        return value if str(value.ty.dtype) == dtype else tirx.Cast(dtype, value)

    def _exact(self, node: Node) -> Any:
        """A float32 that is known to be a value of the node's narrower dtype."""
        return self.value(node.args[0])

    def _helper(self, node: Node) -> Any:
        return extern(self.type_of(node.dtype), node.attr, *map(self.value, node.args))

    def _bitcast(self, node: Node) -> Any:
        bits = self.let(self.encoded(node.args[0]))
        return self.decoded(tirx.reinterpret(storage_dtype(node.dtype), bits), node.dtype)

    def fail_if(self, condition: Any, mask: Node, kind: str, message: str) -> None:
        failed = tirx.And(self.value(mask), condition)
        if self.on_gpu:
            stop = tirx.Evaluate(extern("int32", "tto::index_out_of_bounds"))
            self.statements.append(tirx.IfThenElse(failed, stop, None))
        else:
            self.statements.append(
                tirx.AssertStmt(tirx.Not(failed), ir.StringImm(kind), [ir.StringImm(message)])
            )

    def _checked(self, node: Node) -> Any:
        position, size, mask = node.args
        value, limit = (tirx.Cast("uint64", self.value(arg)) for arg in (position, size))
        self.fail_if(tirx.GE(value, limit), mask, *OUT_OF_BOUNDS)
        return tirx.Cast(self.word, self.value(position))

    def _nonzero(self, node: Node) -> Any:
        value = self.value(node.args[0])
        is_zero = self.let(tirx.EQ(value, number(0, node.dtype)))
        if not self.on_gpu:
            self.fail_if(is_zero, node.args[1], *DIVISION_BY_ZERO)
        return tirx.Select(is_zero, number(1, node.dtype), value)

    def _read(self, node: Node) -> Any:
        offset, mask = node.args
        bits = self.element(node.attr, offset)
        if mask is not index.TRUE and not isinstance(node.attr, Shared):
            dtype = storage_dtype(node.dtype)
            bits = self.let(
                ir.Call("prim.if_then_else", [self.value(mask), bits, number(0, dtype)], ret_ty=dtype)
            )
        return self.decoded(bits, node.dtype)

    def _vector(self, node: Node) -> Any:
        (tensor, width), (offset, mask, *window) = node.attr, node.args
        words = self.array("uint32", -(-width * dtypes.DTYPES[tensor.dtype].size // 4))
        self.move_vector(f"load<{width}, {len(window) // 2}>", words, tensor, offset, mask, window)
        return words

    def _lane(self, node: Node) -> Any:
        words, position = tirx.address_of(self.value(node.args[0])[0]), self.signed(node.args[1])
        getter = f"{vector_format(node.dtype)}::get"
        if node.dtype in ("float16", "bfloat16"):
            return extern("float32", getter, words, position)
        return self.decoded(extern(storage_dtype(node.dtype), getter, words, position), node.dtype)

    def move_vector(
        self, helper: str, registers: Any, tensor: Tensor, offset: Node, mask: Node, window: list[Node]
    ) -> None:
        ends = map(self.signed, window or [index.ZERO] * 2)
        memory = tirx.address_of(self.element(tensor, offset))
        call = extern(
            "int32", f"tto::{helper}", tirx.address_of(registers[0]), memory, self.value(mask), *ends
        )
        self.statements.append(tirx.Evaluate(call))


def vector_format(dtype: str) -> str:
    if dtype in ("float16", "bfloat16"):
        return f"tto::{dtype}"
    return f"tto::Plain<{dtypes.DTYPES[storage_dtype(dtype)].cuda}>"
