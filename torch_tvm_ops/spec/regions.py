"""Finds sizes, within their ranges, for which none of some conditions holds, or proves that there are none.

A *box* has a `range` for each symbol. Within one, a condition is *settled* as far as bounds and divisibility
decide it: `n % 4 == 0 and d > 1` is just `d > 1` where n is `range(8, 100, 4)`. A box that this leaves open
is split, by the remainders or by the size of a symbol that an open comparison has.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from . import expr
from .expr import Apply, Expr

Box = Mapping[str, range]
Point = dict[str, int]
_Sum = dict[tuple[Expr, ...], int]  # a polynomial: the coefficient of each product of factors
_Bounds = tuple[float, float]

MAX_BOXES = 4000
_MAX_CASES = 256
_MAX_DIVISOR = 1024
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")


class Undecided(Exception):
    """Its argument is a comparison that splitting did not settle."""


def uncovered(conditions: Sequence[Expr], box: Box) -> Point | None:
    """A point of the box at which no condition holds. Small sizes are tried first."""
    pending = [(box, list(conditions))]
    for count in itertools.count():
        if not pending:
            return None
        box, given = pending.pop()
        settler = _Settler(box)
        settled = [(condition, truth) for condition in given if (truth := settler.truth(condition)) != 0]
        if _always([truth for _, truth in settled], iter(range(_MAX_CASES))):
            continue
        corner = {symbol: values[0] for symbol, values in box.items()}
        if (holding := next((truth for c, truth in settled if holds(c, corner)), None)) is None:
            return corner
        comparison = _first_comparison(holding)
        if count > MAX_BOXES or not any(expr.symbols(comparison)):
            raise Undecided(next(c for c, truth in settled if truth is holding))
        pending += [(part, [c for c, _ in settled]) for part in reversed(_split(box, comparison))]
    raise AssertionError


def holds(condition: Expr, point: Point) -> bool:
    try:
        return bool(expr.evaluate(condition, point))
    except ArithmeticError:
        return False


def is_possible(condition: Expr, box: Box) -> bool:
    """False only if it is sure not to hold anywhere in the box."""
    return _Settler(box).truth(condition) != 0


def spread(value: Expr, box: Box) -> float:
    """At least the difference between its greatest and its least value in the box."""
    settler = _Settler(box)
    low, high = settler.bounds(settler.sum(value))
    return high - low


def _always(conditions: list[Expr], cases: Iterator[int]) -> bool:
    """Whether one holds whatever their comparisons come to, as of `a and b`, `a and not b` and `not a`."""
    if 1 in conditions or not conditions or next(cases, None) is None:
        return 1 in conditions
    comparison = _first_comparison(conditions[0])
    given = ([_assuming(c, comparison, truth) for c in conditions] for truth in (0, 1))
    return all(_always([c for c in each if c != 0], cases) for each in given)


def _first_comparison(condition: Expr) -> Expr:
    is_logical = isinstance(condition, Apply) and condition.op in ("and", "or", "not")
    return _first_comparison(condition.args[0]) if is_logical and isinstance(condition, Apply) else condition


def _assuming(condition: Expr, comparison: Expr, truth: int) -> Expr:
    if isinstance(condition, Apply) and condition.op in ("and", "or", "not"):
        return _logical(condition.op, *(_assuming(arg, comparison, truth) for arg in condition.args))
    return truth if condition == comparison else condition


def _logical(op: str, *args: Expr) -> Expr:
    if op == "not":
        return expr.apply(op, *args)
    decisive = int(op == "or")
    if decisive in args:
        return decisive
    rest = [arg for arg in args if arg != 1 - decisive]
    return Apply(op, args) if len(rest) == 2 else rest[0] if rest else 1 - decisive


def _split(box: Box, comparison: Expr) -> list[Box]:
    """A settled comparison is in the symbols' positions in their ranges."""
    for part in _parts(comparison):
        if part.op == "%" and isinstance(divisor := part.args[1], int) and 1 < divisor <= _MAX_DIVISOR:
            for symbol in expr.symbols(part.args[0]):
                if (period := divisor // math.gcd(divisor, (values := box[symbol]).step)) > 1:
                    prime = next(p for p in range(2, period + 1) if period % p == 0)
                    return [{**box, symbol: values[i::prime]} for i in range(min(prime, len(values)))]
    symbol = max(expr.symbols(comparison), key=lambda name: (box[name][0] in (0, 1), len(box[name])))
    values = box[symbol]
    if values[0] in (0, 1):  # Such sizes are often special.
        middle = 1
    elif values[0] < 0:
        middle = len(values) // 2
    else:
        middle = max(1, (math.isqrt(values[0] * values[-1]) - values[0]) // values.step)
    return [{**box, symbol: values[:middle]}, {**box, symbol: values[middle:]}]


def _parts(value: Expr) -> Iterator[Apply]:
    if isinstance(value, Apply):
        yield value
        for arg in value.args:
            yield from _parts(arg)


def _constant(value: int) -> _Sum:
    return {(): value} if value else {}


def _add(a: _Sum, b: _Sum, sign: int = 1) -> _Sum:
    total = {term: a.get(term, 0) + sign * b.get(term, 0) for term in (*a, *b)}
    return {term: n for term, n in total.items() if n}


def _multiply(a: _Sum, b: _Sum) -> _Sum:
    total: Counter[tuple[Expr, ...]] = Counter()
    for (left, m), (right, n) in itertools.product(a.items(), b.items()):
        total[tuple(sorted(left + right, key=expr.text))] += m * n
    return {term: n for term, n in total.items() if n}


def _ordered(total: _Sum) -> list[tuple[tuple[Expr, ...], int]]:
    return sorted(total.items(), key=lambda item: (not item[0], [*map(expr.text, item[0])]))


def _as_expr(total: _Sum) -> Expr:
    """Equal polynomials give equal expressions."""
    return expr.fold("+", [expr.fold("*", [n, *term]) for term, n in _ordered(total)])


def _product(a: _Bounds, b: _Bounds) -> _Bounds:
    ends = [x * y if x and y else 0 for x in a for y in b]
    return min(ends), max(ends)


class _Settler:
    """In its results a symbol stands for a position in its range, which counts from 0."""

    def __init__(self, box: Box) -> None:
        self._box = box
        self._bounds: dict[Expr, _Bounds] = {name: (0, len(values) - 1) for name, values in box.items()}
        self._sums: dict[Expr, _Sum] = {}

    def truth(self, value: Expr) -> Expr:
        """0, 1, or logic over comparisons with 0. Opposite ones are spelled alike, but for a `not`."""
        if isinstance(value, Apply) and value.op in ("and", "or", "not"):
            first = self.truth(value.args[0])
            if value.op != "not" and first == int(value.op == "or"):
                return first
            return _logical(value.op, first, *map(self.truth, value.args[1:]))
        if not isinstance(value, Apply) or value.op not in _COMPARISONS:
            return self.truth(Apply("!=", (value, 0)))
        a, b = map(self.sum, value.args[:: -1 if "<" in value.op else 1])
        if value.op in ("==", "!="):
            is_zero = self._is_zero(_add(a, b, -1))
            return is_zero if value.op == "==" else _logical("not", is_zero)
        return self._is_positive(_add(_add(a, b, -1), _constant("=" in value.op)))

    def _is_zero(self, total: _Sum) -> Expr:
        low, high = self.bounds(total)
        if low > 0 or high < 0 or low == high:
            return int(low == high == 0)
        if total.get((), 0) % math.gcd(*(n for term, n in total.items() if term)):
            return 0
        return Apply("==", (_as_expr(total if _ordered(total)[0][1] > 0 else _add({}, total, -1)), 0))

    def _is_positive(self, total: _Sum) -> Expr:
        low, high = self.bounds(total)
        if low > 0 or high <= 0:
            return int(low > 0)
        if _ordered(total)[0][1] > 0:
            return Apply(">", (_as_expr(total), 0))
        return _logical("not", Apply(">", (_as_expr(_add(_constant(1), total, -1)), 0)))

    def bounds(self, total: _Sum) -> _Bounds:
        low: float = 0
        high: float = 0
        for term, n in total.items():
            ends: _Bounds = (n, n)
            for factor in term:
                ends = _product(ends, self._bounds[factor])
            low, high = low + ends[0], high + ends[1]
        return low, high

    def sum(self, value: Expr) -> _Sum:
        if value not in self._sums:
            self._sums[value] = self._sum(value)
        return self._sums[value]

    def _sum(self, value: Expr) -> _Sum:
        if isinstance(value, int):
            return _constant(value)
        if isinstance(value, str):
            values = self._box[value]
            return _add(_constant(values[0]), {(value,): values.step} if len(values) > 1 else {})
        if value.op in (*_COMPARISONS, "and", "or", "not"):
            return self._factor(self.truth(value), (0, 1))
        if value.op == "if":
            test, (yes, no) = self.sum(Apply("!=", (value.args[0], 0))), map(self.sum, value.args[1:])
            return _add(no, _multiply(test, _add(yes, no, -1)))
        args = [*map(self.sum, value.args)]
        if value.op in ("+", "-", "*"):
            return (
                _multiply(*args) if value.op == "*" else _add(args[0], args[1], 1 if value.op == "+" else -1)
            )
        if value.op in ("min", "max"):
            low, high = self.bounds(_add(args[0], args[1], -1))
            if low >= 0 or high <= 0:
                return args[(low >= 0) == (value.op == "min")]
        if value.op in ("//", "%", "ceildiv") and list(args[1]) == [()] and (divisor := args[1][()]) > 0:
            dividend = _add(args[0], _constant(divisor - 1)) if value.op == "ceildiv" else args[0]
            return self._divided(dividend, divisor)[value.op == "%"]
        try:
            return self._factor(expr.apply(value.op, *map(_as_expr, args)), self._bounds_of(value.op, args))
        except ArithmeticError:
            return self._factor(Apply(value.op, tuple(map(_as_expr, args))), (-math.inf, math.inf))

    def _divided(self, dividend: _Sum, divisor: int) -> tuple[_Sum, _Sum]:
        whole = {term: n // divisor for term, n in dividend.items() if n // divisor}
        rest = {term: n % divisor for term, n in dividend.items() if n % divisor}
        low, high = (end // divisor if math.isfinite(end) else end for end in self.bounds(rest))
        quotient = _add(whole, self._factor(Apply("//", (_as_expr(rest), divisor)), (low, high)))
        if low == high:
            return quotient, _add(rest, _constant(int(low) * divisor), -1)
        return quotient, self._factor(Apply("%", (_as_expr(rest), divisor)), (0, divisor - 1))

    def _bounds_of(self, op: str, args: Sequence[_Sum]) -> _Bounds:
        (a, b), *others = map(self.bounds, args)
        if op == "next_pow2" and math.isfinite(a) and math.isfinite(b):
            return 1 << max(int(a) - 1, 0).bit_length(), 1 << max(int(b) - 1, 0).bit_length()
        c, d = others[0] if others else (0, 0)
        if op in ("min", "max"):
            return (min(a, c), min(b, d)) if op == "min" else (max(a, c), max(b, d))
        if op in ("//", "ceildiv", "%") and a >= 0 and c > 0 and math.isfinite(b) and math.isfinite(d):
            ends = {"//": (a // d, b // c), "ceildiv": (-(-a // d), -(-b // c))}
            return ends.get(op, (0, min(b, d - 1)))
        return -math.inf, math.inf

    def _factor(self, value: Expr, bounds: _Bounds) -> _Sum:
        if isinstance(value, int) or bounds[0] == bounds[1]:
            return _constant(value if isinstance(value, int) else int(bounds[0]))
        self._bounds[value] = bounds
        return {(value,): 1}
