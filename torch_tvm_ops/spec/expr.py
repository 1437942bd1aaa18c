"""Integer expressions over an op's dimensions: sizes, grids, `requires` and variant guards.

Text is read with `ast` and never evaluated. Generated code is printed from the tree, so no text of
the user's reaches it.
"""

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from torch_tvm_ops.errors import DefinitionError

from . import reals
from .dtypes import ALIASES, DTYPES

MAX_TEXT = 16_384
MAX_DEPTH = 64
INT64_MAX = 2**63 - 1
MEASURED = "tto_size"  # starts the name of a number that comes from data
NUM_SMS = "num_sms"


@dataclass(frozen=True)
class Apply:
    op: str
    args: tuple["Expr", ...]


# A string is a symbol: a dimension, a scalar argument, `stride(x, 0)`, `address(x)`, `num_sms`,
# `sizeof(T)` or `(x is None)`.
Expr: TypeAlias = int | str | Apply


def _next_pow2(value: Any) -> int:
    power = 1
    while power < value:  # On a symbolic size this guards on a range, not on one value.
        power *= 2
    return power


def _not(value: Any) -> Any:
    """torch.sym_not imports sympy, which takes up to seconds."""
    value = truth(value)
    return not value if isinstance(value, bool) else torch.sym_not(value)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "ceildiv": lambda a, b: (a + b - 1) // b if isinstance(b, int) and b > 0 else -(-a // b),
    "next_pow2": _next_pow2,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda a, b: truth(a) & truth(b),
    "or": lambda a, b: truth(a) | truth(b),
    "not": _not,
    **reals.FUNCTIONS,
}
_SYNTAX: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
    ast.And: "and", ast.Or: "or",
}  # fmt: skip
_PRECEDENCE = {"or": 1, "and": 2, "+": 5, "-": 5, "*": 6, "//": 6, "%": 6} | dict.fromkeys(
    ("==", "!=", "<", "<=", ">", ">="), 4
)
_ARITY = {"ceildiv": (2, 2), "next_pow2": (1, 1), "min": (2, MAX_DEPTH), "max": (2, MAX_DEPTH)}
_ARITY |= dict.fromkeys(reals.FUNCTIONS, (2, 2))


def truth(value: Any) -> Any:
    return value if isinstance(value, bool | torch.SymBool) else value != 0


def apply(op: str, *args: Expr) -> Expr:
    """`op` over `args`, with constants folded."""
    if op in ("//", "%", "ceildiv") and args[1] == 0:
        return Apply(op, args)
    if op == "if":  # (condition, then, otherwise)
        return args[1 if args[0] else 2] if isinstance(args[0], int) else Apply(op, args)
    if all(isinstance(arg, int) for arg in args):
        return int(_FUNCTIONS[op](*args))
    identity = {"+": 0, "*": 1}.get(op)
    if identity in args:
        return args[1] if args[0] == identity else args[0]
    return Apply(op, args)


def fold(op: str, args: list[Expr], empty: Expr = 0) -> Expr:
    """`op` over any number of operands."""
    result = args[0] if args else empty
    for arg in args[1:]:
        result = apply(op, result, arg)
    return result


def product(factors: Sequence[Expr]) -> Expr:
    """In one form whatever their order, so that a call checks equal guards once."""
    formulas = sorted((factor for factor in factors if not isinstance(factor, int)), key=text)
    return fold("*", [math.prod(factor for factor in factors if isinstance(factor, int)), *formulas])


def stride_symbol(tensor: str, axis: int) -> str:
    return f"stride({tensor}, {axis})"


def address_symbol(tensor: str) -> str:
    return f"address({tensor})"


def sizeof_symbol(variable: str) -> str:
    return f"sizeof({variable})"


def absence_symbol(tensor: str) -> str:
    return f"({tensor} is None)"


def parse_python(text: str, what: str, mode: str = "eval") -> Any:
    """`ast.parse`, with every way that it fails turned into a DefinitionError."""
    if len(text) > MAX_TEXT:
        raise DefinitionError(f"{what} has {len(text)} characters; the limit is {MAX_TEXT}")
    try:
        return ast.parse(text, mode=mode)
    except SyntaxError as error:
        raise DefinitionError(f"{what} is not valid Python syntax: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise DefinitionError(f"{what} cannot be read: {error or 'it nests too deeply'}") from None


def parse(source: object, what: str = "the expression") -> Expr:
    if isinstance(source, int):
        return from_ast(ast.Constant(source))
    if not isinstance(source, str):
        raise DefinitionError(f"{what} must be an integer or a string, not {source!r}")
    return from_ast(parse_python(source.strip(), f"{what} {source[:80]!r}").body)


def from_ast(node: ast.AST, depth: int = 0) -> Expr:
    if depth > MAX_DEPTH:
        raise DefinitionError(f"an expression nests deeper than the limit of {MAX_DEPTH}")

    def read(child: ast.AST) -> Expr:
        return from_ast(child, depth + 1)

    result: Expr
    match node:
        case ast.Constant(value=int(value)):
            result = int(value)
        case ast.Name(id=name):
            result = name
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            result = apply("-", 0, read(operand))
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            result = apply("not", read(operand))
        case ast.BinOp(op=op) if type(op) in _SYNTAX:
            result = apply(_SYNTAX[type(op)], read(node.left), read(node.right))
            if isinstance(result, Apply) and result.op in ("//", "%") and result.args[1] == 0:
                raise DefinitionError(f"`{text(result)}` divides by zero")
        case ast.BoolOp(op=op, values=values) if len(values) <= MAX_DEPTH:
            result = fold(_SYNTAX[type(op)], [read(value) for value in values])
        case ast.IfExp(test, body, orelse):
            result = apply("if", read(test), read(body), read(orelse))
        case ast.Compare(ast.Name(tensor), [ast.Is()], [ast.Constant(None)]):
            result = absence_symbol(tensor)
        case ast.Compare(ast.Name(tensor), [ast.IsNot()], [ast.Constant(None)]):
            result = apply("not", absence_symbol(tensor))
        case ast.Compare(ops=ops) if len(ops) < 8 and all(type(op) in _SYNTAX for op in ops):
            terms = [read(term) for term in (node.left, *node.comparators)]
            pairs = zip(ops, terms, terms[1:], strict=False)
            result = fold("and", [apply(_SYNTAX[type(op)], a, b) for op, a, b in pairs])
        case ast.Call(ast.Name("stride"), [ast.Name(tensor), axis], []):
            if not isinstance(index := read(axis), int):
                raise DefinitionError(f"the axis in stride({tensor}, ...) must be a number")
            result = stride_symbol(tensor, index)
        case ast.Call(ast.Name("address"), [ast.Name(tensor)], []):
            result = address_symbol(tensor)
        case ast.Call(ast.Name("sizeof"), [ast.Name(dtype)], []):
            known = DTYPES.get(ALIASES.get(dtype, dtype))
            result = known.size if known else sizeof_symbol(dtype)
        case ast.Call(ast.Name(name), args, []) if name in _ARITY:
            if not _ARITY[name][0] <= len(args) <= _ARITY[name][1]:
                raise DefinitionError(f"{name} cannot take {len(args)} argument(s)")
            operands = [read(arg) for arg in args]
            result = apply(name, *operands) if len(args) == 1 else fold(name, operands)
        case _:
            raise DefinitionError(
                f"`{quote(node)}` is not allowed in an expression; use integers, names, "
                "+ - * // %, comparisons, `a if c else b`, `x is None`, ceildiv, next_pow2, min, max, "
                "stride and sizeof. For more logic than that, launch the kernel from a torch_op"
            )
    if isinstance(result, int) and abs(result) > INT64_MAX:
        raise DefinitionError("a number in an expression does not fit in 64 bits")
    return result


def quote(node: ast.AST) -> str:
    """A short rendering of a syntax tree, for messages."""
    try:
        return ast.unparse(node)[:80]
    except (RecursionError, ValueError):
        return "..."


def text(expr: Expr, context: int = 0) -> str:
    """Text that `parse` reads back as the same expression."""
    if not isinstance(expr, Apply):
        return str(expr)
    if expr.op == "not":
        return f"(not {text(expr.args[0], 3)})"
    if expr.op == "if":
        return "({1} if {0} else {2})".format(*map(text, expr.args))
    if expr.op not in _PRECEDENCE:
        return f"{expr.op}({', '.join(text(arg) for arg in expr.args)})"
    level = _PRECEDENCE[expr.op]
    left = text(expr.args[0], level + (level == 4))
    body = f"{left} {expr.op} {text(expr.args[1], level + 1)}"
    return f"({body})" if level < context else body


def symbols(expr: Expr) -> Iterator[str]:
    if isinstance(expr, str):
        yield expr
    elif isinstance(expr, Apply):
        for arg in expr.args:
            yield from symbols(arg)


def has_choice(expr: Expr) -> bool:
    return isinstance(expr, Apply) and (expr.op == "if" or any(map(has_choice, expr.args)))


def is_measured(*exprs: Expr) -> bool:
    """Whether any of them depends on a tensor's data."""
    return any(name.startswith(MEASURED) for each in exprs for name in symbols(each))


def substitute(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    if isinstance(expr, Apply):
        return apply(expr.op, *(substitute(arg, values) for arg in expr.args))
    return values.get(expr, expr) if isinstance(expr, str) else expr


def without_implied(conditions: list[Expr]) -> list[Expr]:
    """Drops, from conditions that all hold, those that an equality settles: `n > 4` beside `n == 8`."""
    equalities: dict[str, Expr] = {}
    for condition in conditions:
        match condition:
            case Apply("==", (str(symbol), int())):
                equalities[symbol] = condition
    rest = (condition for condition in conditions if not set(symbols(condition)) <= equalities.keys())
    return [*equalities.values(), *dict.fromkeys(rest)]


def evaluate(expr: Expr, values: Mapping[str, Any]) -> Any:
    """The value for integers or torch's symbolic ones. Raises ArithmeticError where C++ would."""
    if not isinstance(expr, Apply):
        return values[expr] if isinstance(expr, str) else expr
    first = evaluate(expr.args[0], values)
    if expr.op == "if":  # A symbolic condition becomes a guard.
        return evaluate(expr.args[1 if truth(first) else 2], values)
    if expr.op in ("and", "or") and isinstance(first, int) and bool(first) == (expr.op == "or"):
        return bool(first)
    try:
        result = _FUNCTIONS[expr.op](first, *(evaluate(arg, values) for arg in expr.args[1:]))
    except ZeroDivisionError:
        raise ArithmeticError(f"`{text(expr)}` divides by zero") from None
    if isinstance(result, int) and not -INT64_MAX - (expr.op in reals.FUNCTIONS) <= result <= INT64_MAX:
        raise ArithmeticError(f"`{text(expr)}` does not fit in 64 bits")
    return result


def linear(expr: Expr, symbol: str) -> tuple[int, Expr] | None:
    """(a, b) such that `expr` is a * symbol + b, if there are such."""
    if expr == symbol:
        return 1, 0
    if not isinstance(expr, Apply) or symbol not in symbols(expr):
        return 0, expr
    if expr.op not in ("+", "-", "*"):
        return None
    left, right = (linear(arg, symbol) for arg in expr.args)
    if left is None or right is None:
        return None
    if expr.op != "*":
        return _FUNCTIONS[expr.op](left[0], right[0]), apply(expr.op, left[1], right[1])
    for (slope, offset), (other_slope, factor) in ((left, right), (right, left)):
        if other_slope == 0 and isinstance(factor, int):
            return slope * factor, apply("*", offset, factor)
    return None
