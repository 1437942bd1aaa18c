"""Arithmetic on element values.

A float narrower than 32 bits is only ever loaded, stored, selected or cast: arithmetic on one is
a cast to float32, the operation, and a cast back. Nothing here reassociates or assumes that a
float is finite.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce

import torch

from torch_tvm_ops.spec import dtypes
from torch_tvm_ops.spec.expr import Expr

from . import index
from .index import FALSE, TRUE
from .kinds import COMPARISONS, MASKED, Kind, Operation, Reduction, operation
from .kinds import FUNCTIONS as FUNCTIONS
from .node import INDEX, Node, rebuilders, rewrite

Value = Node | bool | int | float

_ON_BOOLS: dict[Operation, Operation] = {"add": "or", "max": "or", "mul": "and", "min": "and", "sub": "xor"}


def const(value: bool | int | float, dtype: str) -> Node:
    if dtype == "bool":
        return TRUE if value else FALSE
    if dtype == INDEX:
        return index.of(int(value))
    if dtypes.is_float(dtype):
        return Node("const", dtype, attr=_rounded(float(value).hex(), dtype))
    low, high = dtypes.integer_range(dtype)
    if not math.isfinite(value):
        return Node("const", dtype, attr=high if value > 0 else low)
    return Node("const", dtype, attr=(int(value) - low) % (high - low + 1) + low)


@lru_cache(maxsize=4096)
def _rounded(value: str, dtype: str) -> float:
    exact = torch.tensor(float.fromhex(value), dtype=torch.float64, device="cpu")
    return float(exact.to(dtypes.DTYPES[dtype].torch).item())


def argument(name: Expr, kind: str) -> Node:
    """A scalar argument of the op, or a float that the host works out, as in spec/reals.py."""
    return Node("argument", {"int": "int64", "float": "float64"}.get(kind, kind), attr=name)


def cast(value: Value, dtype: str) -> Node:
    if not isinstance(value, Node):
        return const(value, dtype)
    if value.dtype == dtype:
        return value
    if value.op == "const":
        return const(value.attr, dtype)
    if value.op == "argument" and (value.dtype, dtype) == ("float64", "float32"):
        return Node("argument", dtype, attr=value.attr)
    if value.op == "cast":
        source = value.args[0]
        if source.dtype == dtype and dtypes.widened(dtype) == value.dtype:
            return source
    if dtype == INDEX and (known := _as_index(value)):
        return known
    if "float32" not in (value.dtype, dtype) and any(map(dtypes.is_narrow_float, (value.dtype, dtype))):
        return cast(cast(value, "float32"), dtype)
    return Node("cast", dtype, [value])


def _as_index(value: Node) -> Node | None:
    """Arithmetic on positions, which a schedule can see through."""
    if value.op == "argument" and not dtypes.is_float(value.dtype):
        return index.symbol(value.attr, signed=True)
    if value.dtype not in ("int32", "int64"):
        return None
    if value.op == "cast" and value.args[0].dtype in ("int32", INDEX):
        return cast(value.args[0], INDEX)
    if value.op == "cast" and value.args[0].op == "argument":
        return _as_index(value.args[0])
    operations: dict[Kind, Callable[..., Node]] = {"add": index.add, "sub": index.sub, "mul": index.mul}
    if value.op in operations:
        return operations[value.op](*(cast(arg, INDEX) for arg in value.args))
    return None


def apply(op: Operation, *values: Value) -> Node:
    """`op` on values of one dtype. A Python number takes the dtype of the others."""
    dtype = next(value.dtype for value in values if isinstance(value, Node))
    if dtypes.is_narrow_float(dtype):
        result = apply(op, *(cast(value, "float32") for value in values))
        return result if op in COMPARISONS else cast(result, dtype)
    args = [cast(value, dtype) for value in values]
    if dtype == "bool":
        op = _ON_BOOLS.get(op, op)
        if op in ("and", "or"):
            neutral = TRUE if op == "and" else FALSE
            kept = [arg for arg in dict.fromkeys(args) if arg is not neutral]
            if len(kept) < 2 or any(arg.op == "const" for arg in kept):
                return next((arg for arg in kept if arg.op == "const"), kept[0] if kept else neutral)
        elif op == "not" and args[0].op in ("const", "not"):
            return args[0].args[0] if args[0].op == "not" else const(not args[0].attr, "bool")
        elif op not in ("not", "xor"):
            result = apply(op, *(cast(arg, "int32") for arg in args))
            return result if op in COMPARISONS else cast(result, "bool")
    if op == "mul" and (one := const(1, dtype)) in args:
        return args[1] if args[0] is one else args[0]
    if op in COMPARISONS and args[0].op == args[1].op == "const":
        a, b = (arg.attr for arg in args)
        return const({"lt": a < b, "le": a <= b, "eq": a == b, "ne": a != b}[op], "bool")
    return Node(op, "bool" if op in COMPARISONS else dtype, args)


def all_of(*conditions: Node) -> Node:
    return reduce(lambda a, b: apply("and", a, b), conditions, TRUE)


def product(factors: Sequence[Node]) -> Node:
    return reduce(lambda a, b: apply("mul", a, b), factors)


def negation(condition: Node) -> Node:
    return apply("not", condition)


def inside(position: Node, size: index.Index) -> Node:
    return all_of(negation(index.less(position, 0)), index.less(position, size))


def select(condition: Node, yes: Value, no: Value) -> Node:
    """Both values are computed. `choose` is for one that may be read only where it is chosen."""
    dtype = next(value.dtype for value in (yes, no) if isinstance(value, Node))
    yes, no = cast(yes, dtype), cast(no, dtype)
    if condition.op == "const" or yes is no:
        return yes if condition.attr or yes is no else no
    return Node("select", dtype, (condition, yes, no))


def masked(value: Node, condition: Node) -> Node:
    """`value`, touching no memory and raising no error unless `condition` holds."""
    if condition is TRUE:
        return value

    def guard(node: Node) -> Node | None:
        if node.op not in MASKED:
            return None
        return node.rebuilt([*node.args[:-1], all_of(node.args[-1], condition)])

    return rewrite(value, guard)


def choose(condition: Node, yes: Value, no: Value) -> Node:
    if isinstance(yes, Node):
        yes = masked(yes, condition)
    if isinstance(no, Node):
        no = masked(no, negation(condition))
    return select(condition, yes, no)


def checked(position: Node, size: Node) -> Node:
    """An index from data. Outside [0, size) it is an error, as in torch."""
    if inside(known := cast(position, INDEX), size) is TRUE:
        return known
    return Node("checked", INDEX, (cast(position, "int64"), index.opaque(size), TRUE))


def divide(a: Node, b: Node, floor: bool) -> tuple[Node, Node]:
    """The whole quotient and the remainder, rounding down as Python does or to zero as C does.

    As in torch, an integer division by zero is an error on the CPU, and no trap on CUDA.
    """
    if dtypes.is_narrow_float(a.dtype) or a.dtype == "bool":
        wide = "int32" if a.dtype == "bool" else "float32"
        quotient, remainder = divide(cast(a, wide), cast(b, wide), floor)
        return cast(quotient, a.dtype), cast(remainder, a.dtype)
    if dtypes.is_float(a.dtype):
        remainder = apply("fmod", a, b)
        whole = apply("rint", apply("divide", apply("sub", a, remainder), b))
        quotient = select(apply("eq", b, 0), apply("divide", a, b), whole)
    else:
        b = b if b.op == "const" and b.attr else Node("nonzero", b.dtype, (b, TRUE))
        quotient = apply("quot", a, b)
        remainder = apply("sub", a, apply("mul", quotient, b))
    if not floor or a.dtype.startswith("u"):
        return quotient, remainder
    signs_differ = apply("xor", apply("lt", remainder, 0), apply("lt", b, 0))
    is_off = all_of(apply("ne", remainder, 0), signs_differ)
    quotient = select(is_off, apply("sub", quotient, 1), quotient)
    return detach(quotient), select(is_off, apply("add", remainder, b), remainder)


def detach(value: Node) -> Node:
    """`value`, which no gradient flows through."""
    return Node("detach", value.dtype, [value]) if dtypes.is_float(value.dtype) else value


def identity(kind: Reduction, dtype: str) -> Node:
    """What a reduction of no elements gives."""
    if kind in ("add", "mul"):
        return const(kind == "mul", dtype)
    if dtype == "bool":
        return const(kind == "min", dtype)
    if kind in ("fmax", "fmin"):
        return const(math.nan, dtype)
    return const(-math.inf if kind == "max" else math.inf, dtype)


for _kind in ("and", "or", "not", *COMPARISONS):
    rebuilders[_kind] = lambda node, args: apply(operation(node.op), *args)
rebuilders["select"] = lambda _, args: select(*args)
rebuilders["cast"] = lambda node, args: cast(args[0], node.dtype)
