"""Converts TVM's scalar expressions to graph nodes."""

from collections.abc import Callable
from typing import Any

from tvm import ir

from ..graph import index, scalar
from ..graph.node import INDEX, Node, walk
from ..spec import dtypes

_OPS = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "LShift": "shl", "RShift": "shr", "And": "and",
    "Or": "or", "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor", "LT": "lt", "LE": "le",
    "EQ": "eq", "NE": "ne",
}  # fmt: skip
_ON_POSITIONS: dict[str, Callable[[Node, Node], Node]] = {
    "LT": index.less,
    "LE": lambda a, b: scalar.negation(index.less(b, a)),
    "EQ": index.equal,
    "NE": lambda a, b: scalar.negation(index.equal(a, b)),
    "Min": index.minimum,
    "Max": index.maximum,
    "FloorDiv": index.div,
    "FloorMod": index.mod,
}
_RENAMED = {"round": "rint", "nearbyint": "rint"}  # TVM rounds ties to even


class Irregular(Exception):
    """Something that a graph cannot express. The message says what."""


def key(variable: Any) -> int:
    """TVM's variables overload ==, so they are told apart by address."""
    return int(variable.__chandle__())


def dtype_of(typed: Any) -> str:
    dtype = str(typed.ty.dtype)
    return "float4_e2m1fn_x2" if dtype == "float4_e2m1fnx2" else dtype


def is_position(node: Node) -> bool:
    """Whether an index depends on loop variables and sizes alone."""
    return all(part.dtype == INDEX for part in walk(node))


class Converter:
    def __init__(self, keeps_nan: bool = False) -> None:
        self.values: dict[int, Node] = {}
        self.keeps_nan = keeps_nan  # in max and min, where TVM's own code drops it

    def position(self, source: Any) -> Node:
        return scalar.cast(self.value(source), INDEX)

    def value(self, source: Any) -> Node:
        kind = type(source).__name__
        if not ir.is_prim_expr(source) or (dtype := dtype_of(source)) not in dtypes.DTYPES:
            raise Irregular(f"a value of type {getattr(source, 'ty', kind)}")
        if kind in ("IntImm", "FloatImm"):
            return scalar.const(source.value, dtype)
        if kind == "Var":
            return scalar.cast(self.variable(source), dtype)
        if kind == "Cast":
            return scalar.cast(self.value(source.value), dtype)
        if kind in ("Not", "BitwiseNot"):
            return scalar.apply("not", self.value(source.a))
        if kind == "Select":
            return self.choose(source.condition, source.true_value, source.false_value)
        if kind == "Let":
            self.values[key(source.var)] = self.value(source.value)
            return self.value(source.body)
        if kind == "TensorLoad":
            return self.load(source)
        if kind == "Call":
            return self.call(source)
        if not hasattr(source, "b"):
            raise Irregular(f"the expression {kind}")
        return self._binary(kind, self.value(source.a), self.value(source.b), dtype)

    def variable(self, source: Any) -> Node:
        if key(source) not in self.values:
            raise Irregular(f"the unbound variable {source.name or '(unnamed)'}")
        return self.values[key(source)]

    def choose(self, condition: Any, yes: Any, no: Any) -> Node:
        return scalar.choose(self.value(condition), self.value(yes), self.value(no))

    def load(self, source: Any) -> Node:
        raise Irregular("a read of a buffer")

    def call(self, source: Any) -> Node:
        name = str(getattr(source.op, "name", "a function")).rpartition(".")[2]
        if name == "if_then_else":
            return self.choose(*source.args)
        name = _RENAMED.get(name, name)
        if name not in (*scalar.FUNCTIONS, "sigmoid", "likely", "isnan", "reinterpret"):
            raise Irregular(f"a call to {name}")
        args = [self.value(arg) for arg in source.args]
        if name == "likely":
            return args[0]
        if name == "isnan":
            return scalar.apply("ne", args[0], args[0])
        if name == "reinterpret":
            return Node("bitcast", dtype_of(source), args)
        if not dtypes.is_float(args[0].dtype):
            raise Irregular(f"{name} of an integer")
        return scalar.apply(name, *args)

    def _binary(self, kind: str, a: Node, b: Node, dtype: str) -> Node:
        if kind in ("GT", "GE"):
            kind, a, b = kind.replace("G", "L"), b, a
        is_float = dtypes.is_float(a.dtype)
        if a.dtype in ("int32", "int64"):
            left, right = scalar.cast(a, INDEX), scalar.cast(b, INDEX)
            if kind in ("Div", "Mod") and index.is_nonnegative(left) and index.is_nonnegative(right):
                kind = f"Floor{kind}"
            if (
                "Floor" in kind
                and index.is_uniform(left)
                and index.is_uniform(right)
                and not index.is_nonnegative(right)
            ):
                return scalar.cast(
                    index.host("//" if kind == "FloorDiv" else "%", left, right, signed=True), dtype
                )
            is_size = index.is_uniform(right) and index.is_nonnegative(right) and right is not index.ZERO
            can_see = is_position(left) and is_position(right) and (is_size or "Floor" not in kind)
            if kind in _ON_POSITIONS and can_see:
                return scalar.cast(_ON_POSITIONS[kind](left, right), dtype)
        if kind in ("Min", "Max"):
            return scalar.apply(("f" if is_float and not self.keeps_nan else "") + kind.lower(), a, b)
        if kind in ("Div", "Mod", "FloorDiv", "FloorMod"):
            quotient, remainder = scalar.divide(a, b, floor="Floor" in kind)
            if kind == "Div" and is_float:
                return scalar.apply("divide", a, b)
            return quotient if kind.endswith("Div") else remainder
        return scalar.apply(_OPS[kind], a, b)
