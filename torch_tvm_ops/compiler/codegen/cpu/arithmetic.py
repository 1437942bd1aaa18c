"""The graph's operations and casts, on scalars or vectors. A narrow float is carried as a float32."""

from torch_tvm_ops.builder import numerics
from torch_tvm_ops.compiler.ir.kinds import FUNCTIONS
from torch_tvm_ops.compiler.ir.node import INDEX
from torch_tvm_ops.spec import dtypes

from .functions import Functions
from .llvm import Function, Value, constant, size_of

_ON_FLOATS = {
    "add": "fadd", "sub": "fsub", "mul": "fmul", "divide": "fdiv",
    "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une",
}  # fmt: skip
# A "?" becomes "s" or "u".
_ON_INTEGERS = {
    "add": "add", "sub": "sub", "mul": "mul", "and": "and", "or": "or", "xor": "xor",
    "lt": "icmp ?lt", "le": "icmp ?le", "eq": "icmp eq", "ne": "icmp ne",
}  # fmt: skip
_INTRINSICS = ("sqrt", "fabs", "floor", "ceil", "trunc", "round", "rint", "copysign", "fma")


def element_of(dtype: str) -> str:
    """LLVM's type for a value in a register."""
    if dtypes.is_float(dtype):
        return "double" if dtype == "float64" else "float"
    return "i1" if dtype == "bool" else "i64" if dtype == INDEX else f"i{8 * dtypes.DTYPES[dtype].size}"


def stored_element(dtype: str) -> str:
    """And for one in memory."""
    is_bits = dtype == "bool" or dtypes.is_narrow_float(dtype)
    return f"i{8 * dtypes.DTYPES[dtype].size}" if is_bits else element_of(dtype)


def _sign(dtype: str) -> str:
    return "u" if dtype.startswith("u") or dtype == "bool" else "s"


class Arithmetic(Function):
    def operation(self, op: str, dtype: str, *operands: Value) -> Value:
        """`dtype` is the operands'."""
        return (self._of_floats if dtypes.is_float(dtype) else self._of_integers)(op, dtype, *operands)

    def _of_floats(self, op: str, dtype: str, *operands: Value) -> Value:
        a = operands[0]
        if op in _ON_FLOATS:
            return self.binary(_ON_FLOATS[op], *operands)
        if op in _INTRINSICS:
            return self.intrinsic(op, *operands)
        if op == "neg":
            return self.emit(f"fneg {a}", a.element, a.lanes)
        if op in ("max", "min", "fmax", "fmin"):
            return self._extreme(op, *operands)
        if op in ("normalizer", "rsqrt", "sigmoid"):
            if op == "sigmoid":
                a = self.binary("fadd", self.operation("exp", dtype, self.operation("neg", dtype, a)), 1.0)
            return self.binary("fdiv", 1.0, self.intrinsic("sqrt", a) if op == "rsqrt" else a)
        if dtype == "float32" and hasattr(Functions, op):
            result: Value = getattr(Functions(self), op)(a)
            return result
        assert op in FUNCTIONS, f"{op} is not an operation on floats"
        return self.call(op + "f" * (dtype == "float32"), a.element, *operands)

    def _extreme(self, op: str, a: Value, b: Value) -> Value:
        """The select is one instruction, which keeps `a` if either is NaN."""
        a, b = self.alike(a, b)
        chosen = self.select(self.binary("fcmp ogt" if "max" in op else "fcmp olt", b, a), b, a)
        if op.startswith("f"):
            return self.select(self.binary("fcmp uno", a, a), b, chosen)
        bits = f"i{8 * size_of(a.element)}"
        flooded = self.convert("sext", self.binary("fcmp uno", b, b), bits)  # All ones is a NaN.
        return self.convert(
            "bitcast", self.binary("or", self.convert("bitcast", chosen, bits), flooded), a.element
        )

    def _of_integers(self, op: str, dtype: str, *operands: Value) -> Value:
        a, sign = operands[0], _sign(dtype)
        if op in ("shl", "shr"):  # An idle lane may have any count, which LLVM would make poison of.
            count = self.binary("and", operands[1], 8 * size_of(a.element) - 1)
            return self.binary("shl" if op == "shl" else "ashr" if sign == "s" else "lshr", a, count)
        if op in _ON_INTEGERS:
            return self.binary(_ON_INTEGERS[op].replace("?", sign), *operands)
        if op in ("max", "min"):
            return self.intrinsic(sign + op, *operands)
        if op in ("neg", "not"):
            return self.binary("sub", 0, a) if op == "neg" else self.binary("xor", a, -1)
        assert op == "quot", f"{op} is not an operation on integers"
        if sign == "u":
            return self.binary("udiv", *operands)
        is_flip = self.binary("icmp eq", operands[1], -1)  # The least integer over -1 would trap.
        return self.select(
            is_flip, self.binary("sub", 0, a), self.binary("sdiv", a, self.select(is_flip, 1, operands[1]))
        )

    def cast(self, value: Value, source: str, dtype: str) -> Value:
        element, is_from_float = element_of(dtype), dtypes.is_float(source)
        if dtype == "bfloat16":
            return self.convert(
                "bitcast", self.binary("and", self._nearest_bfloat16(value), -0x10000), "float"
            )
        if dtypes.is_narrow_float(dtype):
            return self.decoded(self.encoded(value, dtype), dtype)
        if dtype == "bool":
            return self.binary("fcmp une" if is_from_float else "icmp ne", value, 0)
        is_wider = source == "bool" or size_of(element) > size_of(value.element)
        if dtypes.is_float(dtype):
            return self.convert(
                ("fpext" if is_wider else "fptrunc") if is_from_float else f"{_sign(source)}itofp",
                value,
                element,
            )
        if is_from_float:  # torch wraps the narrow ones around.
            wide = "i32" if dtype == "int32" else "i64"
            whole = self.convert("fptoui" if dtype == "uint64" else "fptosi", value, wide)
            return self.convert("trunc", self.emit(f"freeze {whole}", wide, value.lanes), element)
        return self.convert(
            ("zext" if _sign(source) == "u" else "sext") if is_wider else "trunc", value, element
        )

    def _nearest_bfloat16(self, value: Value) -> Value:
        """In the upper half of 32 bits."""
        bits = self.convert("bitcast", value, "i32")
        is_odd = self.binary("and", self.binary("lshr", bits, 16), 1)
        rounded = self.binary("add", self.binary("add", bits, 0x7FFF), is_odd)
        return self.select(self.binary("fcmp uno", value, value), 0x7FC00000, rounded)

    def _nearest_e4m3(self, value: Value) -> Value:
        """As tto_to_float8_e4m3fn, the one float8 that activations are commonly stored in."""
        size = self.intrinsic("fabs", value)
        bits, large = self.convert("bitcast", size, "i32"), 2.0**14  # Adding that rounds a subnormal.
        small = self.binary("and", self.convert("bitcast", self.binary("fadd", size, large), "i32"), 0xFF)
        rounding = self.binary(
            "add", self.binary("and", self.binary("lshr", bits, 20), 1), 0x7FFFF - (120 << 23)
        )
        code = self.select(
            self.binary("fcmp olt", size, 2.0**-6),
            small,
            self.binary("lshr", self.binary("add", bits, rounding), 20),
        )
        code = self.select(
            self.binary("fcmp uno", value, value),
            0x7F,
            self.intrinsic("umin", code, 0x7F - numerics.SATURATES),
        )
        sign = self.binary("and", self.binary("lshr", self.convert("bitcast", value, "i32"), 24), 0x80)
        return self.convert("trunc", self.binary("or", code, sign), "i8")

    def encoded(self, value: Value, dtype: str) -> Value:
        """Its bits in memory. A narrow float need not have been rounded yet."""
        if dtype == "bfloat16":
            return self.convert("trunc", self.binary("lshr", self._nearest_bfloat16(value), 16), "i16")
        if dtype == "float16":
            return self.convert("bitcast", self.convert("fptrunc", value, "half"), "i16")
        if dtype == "float8_e4m3fn":
            return self._nearest_e4m3(value)
        if dtypes.is_narrow_float(dtype):
            return self.call(numerics.encoder(dtype), "i8", value)
        return self.convert("zext", value, "i8") if dtype == "bool" else value

    def decoded(self, bits: Value, dtype: str) -> Value:
        if dtype == "bfloat16":
            return self.convert("bitcast", self.binary("shl", self.convert("zext", bits, "i32"), 16), "float")
        if dtype == "float16":
            return self.convert("fpext", self.convert("bitcast", bits, "half"), "float")
        if dtypes.is_narrow_float(dtype):
            return self.call(f"tto_from_{dtype}", "float", bits)
        return self.binary("icmp ne", bits, constant(0, "i8")) if dtype == "bool" else bits
