"""torch's symbolic numbers, which are sympy's, as our expressions."""

import functools
from typing import Any

import sympy
import torch

from torch_tvm_ops.spec import expr, reals
from torch_tvm_ops.spec.expr import Expr

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
TYPICAL_SIZE = 1024  # stands for a size from data where only an order or a cost is wanted

_ONE, _MINUS_ONE = reals.bits(1.0), reals.bits(-1.0)
_ON_INTEGERS = {
    "Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "CeilDiv": "ceildiv", "Mod": "%",
    "PythonMod": "%", "Min": "min", "Max": "max", "And": "and", "Or": "or",
}  # fmt: skip
_ON_FLOATS = {
    "Add": "real_add", "Mul": "real_mul", "FloatTrueDiv": "real_div", "FloatPow": "real_pow",
    "Pow": "real_pow",
}  # fmt: skip


class NoFormula(Exception):
    """A symbolic number has a function or a symbol that expressions lack."""


def has_hint(value: Any) -> bool:
    """Whether it is known without the tensors' data."""
    return not isinstance(value, SYMBOLIC) or value.node.hint is not None


def hint(value: Any) -> Any:
    """A number's value in the call that is being traced. It adds no guard."""
    if not isinstance(value, SYMBOLIC):
        return value
    if value.node.hint is not None:
        return value.node.hint
    shape_env, formula = value.node.shape_env, value.node.expr
    return value.node.pytype(formula.xreplace({s: typical(s, shape_env) for s in formula.free_symbols}))


def typical(symbol: sympy.Symbol, shape_env: Any) -> Any:
    """Its value in the example. One from data has none, and gets a value in the range it was checked for."""
    if symbol in shape_env.backed_var_to_val:
        return shape_env.backed_var_to_val[symbol]
    bounds = shape_env.var_to_range.get(symbol)
    return TYPICAL_SIZE if bounds is None else max(bounds.lower, min(bounds.upper, TYPICAL_SIZE))


class Formulas:
    """Knows our name for each of torch's symbols."""

    def __init__(self) -> None:
        self.names: dict[sympy.Symbol, Expr] = {}
        self._known: dict[tuple[Any, bool], Expr] = {}

    def name(self, value: Any, name: Expr) -> bool:
        """Gives the name to a number that is one symbol, if that has none yet."""
        symbol = value.node.expr if isinstance(value, SYMBOLIC) else None
        if isinstance(symbol, sympy.Symbol) and symbol not in self.names:
            self.names[symbol] = name
            return True
        return False

    def of(self, value: Any) -> Expr:
        """For a float, the formula gives its bits."""
        if not isinstance(value, SYMBOLIC):
            return reals.bits(value) if isinstance(value, float) else int(value)
        return self.convert(value.node.expr, isinstance(value, torch.SymFloat))

    def convert(self, formula: Any, as_float: bool = False) -> Expr:
        if (key := (formula, as_float)) not in self._known:
            self._known[key] = self._float(formula) if as_float else self._integer(formula)
        return self._known[key]

    def _integer(self, formula: Any) -> Expr:
        kind, args = type(formula).__name__, formula.args
        if formula in self.names:
            return self.names[formula]
        if formula.is_Integer:  # torch compares sizes with 2**63, and a smaller bound does as well.
            return int(formula) if abs(formula) <= expr.INT64_MAX else 2**62 * (1 if formula > 0 else -1)
        if kind in ("BooleanTrue", "BooleanFalse"):
            return int(bool(formula))
        if formula.is_Relational:
            return self._comparison(formula.rel_op, *args)
        if kind in _ON_INTEGERS:
            return expr.fold(_ON_INTEGERS[kind], [*map(self.convert, args)])
        if kind in ("Pow", "PowByNatural") and args[1].is_Integer and 0 < args[1] <= 8:
            return expr.fold("*", [self.convert(args[0])] * int(args[1]))
        if kind == "Not":
            return expr.apply("not", self.convert(args[0]))
        if kind == "Abs":
            return expr.apply("max", self.convert(args[0]), self.convert(-args[0]))
        if kind == "Piecewise":
            choices = [(self.convert(test), self.convert(value)) for value, test in reversed(args)]
            return functools.reduce(
                lambda other, pair: _choice(pair[0], pair[1], other), choices[1:], choices[0][1]
            )
        if kind in ("FloorToInt", "CeilToInt", "TruncToInt"):
            value = self.convert(args[0], as_float=True)
            down = expr.apply("real_floor_ratio", value, _ONE)
            up = expr.apply("-", 0, expr.apply("real_floor_ratio", value, _MINUS_ONE))
            to_zero = expr.apply("+", expr.apply("max", down, 0), expr.apply("min", up, 0))
            return {"FloorToInt": down, "CeilToInt": up, "TruncToInt": to_zero}[kind]
        raise NoFormula(formula)

    def _float(self, formula: Any) -> Expr:
        kind, args = type(formula).__name__, formula.args
        if formula.is_Number:
            return reals.bits(float(formula))
        if kind == "ToFloat" or _is_integer(formula):
            return expr.apply("ratio", self.convert(args[0] if kind == "ToFloat" else formula), 1)
        if formula in self.names:
            return self.names[formula]
        if kind == "IntTrueDiv":
            return expr.apply("ratio", *map(self.convert, args))
        floats = [self.convert(arg, as_float=True) for arg in args]
        if kind in _ON_FLOATS:
            return expr.fold(_ON_FLOATS[kind], floats)
        if kind == "OpaqueUnaryFn_sqrt":
            return expr.apply("real_pow", floats[0], reals.bits(0.5))
        if kind in ("Min", "Max") and len(floats) == 2:
            is_less = expr.apply("real_less", *floats)
            return _choice(is_less, *(floats if kind == "Min" else floats[::-1]))
        raise NoFormula(formula)

    def _comparison(self, op: str, left: Any, right: Any) -> Expr:
        if _is_integer(left) and _is_integer(right):
            return expr.apply(op, self.convert(left), self.convert(right))
        a, b = (self.convert(side, as_float=True) for side in ((right, left) if ">" in op else (left, right)))
        less, equal = expr.apply("real_less", a, b), expr.apply("real_equal", a, b)
        if op in ("==", "!="):
            return equal if op == "==" else expr.apply("not", equal)
        return expr.apply("or", less, equal) if "=" in op else less


def _is_integer(formula: Any) -> bool:
    """sympy calls 2.0 * n an integer, and is unsure of max(n, 1) % k."""
    kind = type(formula).__name__
    if kind in ("Add", "Mul", "Min", "Max", "Piecewise", "Abs"):
        parts = [pair[0] for pair in formula.args] if kind == "Piecewise" else formula.args
        return all(map(_is_integer, parts))
    return kind != "ToFloat" and not formula.is_Float and bool(formula.is_integer)


def _choice(test: Expr, yes: Expr, no: Expr) -> Expr:
    """`test` is 0 or 1."""
    return expr.apply("+", expr.apply("*", test, yes), expr.apply("*", expr.apply("not", test), no))
