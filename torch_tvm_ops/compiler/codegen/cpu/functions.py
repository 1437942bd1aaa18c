"""The common functions of float32, on vectors. Each reduces its argument to a short interval, where a
polynomial stands for it. tests/compiler/test_cpu_functions.py holds each to torch's own accuracy."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .llvm import Function, Operand, Value, Variable

_LN2_HIGH = 0.693145751953125  # It has so few bits that its multiples are exact.
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.
_LARGEST_ANGLE = 2.0**20  # that doubles can reduce


def _fit(
    function: Callable[[float], float], low: float, high: float, degree: int,
    weight: Callable[[float], float] = lambda _: 1.0,
) -> list[float]:  # fmt: skip
    """A polynomial's coefficients, the highest first. Least squares on Chebyshev's points is nearly
    minimax."""
    points = low + (high - low) * (1 + np.polynomial.chebyshev.chebpts1(64)) / 2
    found = np.polynomial.Polynomial.fit(points, [*map(function, points)], degree, w=[*map(weight, points)])
    return [float(c) for c in reversed(found.convert().coef)]


@functools.cache
def _polynomials() -> dict[str, list[float]]:
    """Each gives what is left of a function after the first terms of its series, which are exact."""
    root, quarter = math.sqrt, (math.pi / 4) ** 2
    return {
        "exp": _fit(lambda r: (math.expm1(r) - r) / r**2, -0.347, 0.347, 4, lambda r: r * r),
        "expm1": _fit(lambda x: (math.expm1(x) - x) / x**2, -1, 1, 8),
        "log": _fit(lambda f: (math.log1p(f) - f + f * f / 2) / f**3, -0.293, 0.415, 7, lambda f: f * f),
        "tanh": _fit(lambda s: (math.tanh(root(s)) / root(s) - 1) / s, 0, 1, 7, lambda s: s),
        "small erf": _fit(lambda s: math.erf(root(s)) / root(s) - 1, 0, 1, 6),
        "large erf": _fit(lambda u: math.log2(math.erfc(1 + u)), 0, 3, 6, lambda u: math.erfc(1 + u) + 1e-5),
        "exp2": _fit(lambda r: (2**r - 1) / r, -0.5, 0.5, 5, abs),
        "sin": _fit(lambda s: (math.sin(root(s)) / root(s) - 1) / s, 0, quarter, 3),
        "cos": _fit(lambda s: (math.cos(root(s)) - 1) / s, 0, quarter, 3),
    }


class Functions:
    """A method for each function that it has, under its name in the graph."""

    def __init__(self, code: Function) -> None:
        self._code = code
        self._add, self._sub, self._mul, self._less = (
            functools.partial(code.binary, name) for name in ("fadd", "fsub", "fmul", "fcmp olt")
        )

    def _fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        return self._code.intrinsic("fmuladd", a, b, c)

    def _horner(self, x: Value, coefficients: Sequence[float]) -> Value:
        total = self._fma(coefficients[0], x, coefficients[1])
        for coefficient in coefficients[2:]:
            total = self._fma(total, x, coefficient)
        return total

    def _rest(self, name: str, x: Value) -> Value:
        return self._horner(x, _polynomials()[name])

    def _bits(self, x: Value) -> Value:
        return self._code.convert("bitcast", x, "i32")

    def _float(self, bits: Value) -> Value:
        return self._code.convert("bitcast", bits, "float")

    def _at_most(self, x: Value, limit: float) -> Value:
        """It keeps NaN."""
        return self._code.select(self._less(limit, x), limit, x)

    def _power_of_two(self, rounded: Value) -> Value:
        """Of the integer in the low bits of a number that _ROUNDER was added to."""
        return self._float(
            self._code.binary("add", self._code.binary("shl", self._bits(rounded), 23), 127 << 23)
        )

    def _scaled(self, x: Value, rounded: Value) -> Value:
        """In two steps, so that it may overflow, or be subnormal."""
        code = self._code
        half = self._fma(self._sub(rounded, _ROUNDER), 0.5, _ROUNDER)
        other = self._float(code.binary("sub", self._bits(rounded), self._bits(half)))
        return self._mul(self._mul(x, self._power_of_two(half)), self._power_of_two(other))

    def _exp_near_zero(self, x: Value) -> tuple[Value, Value]:
        """exp(x) over a power of two, and that power's exponent, plus _ROUNDER."""
        rounded = self._fma(x, 1 / math.log(2), _ROUNDER)
        whole = self._sub(rounded, _ROUNDER)
        r = self._fma(whole, _LN2_HIGH - math.log(2), self._fma(whole, -_LN2_HIGH, x))
        return self._add(self._fma(self._mul(r, r), self._rest("exp", r), r), 1.0), rounded

    def _exp2_near_zero(self, x: Value) -> tuple[Value, Value]:
        r = self._sub(x, self._sub(rounded := self._add(x, _ROUNDER), _ROUNDER))
        return self._fma(self._rest("exp2", r), r, 1.0), rounded

    def _exponential(
        self, x: Value, near_zero: Callable[[Value], tuple[Value, Value]], low: float, high: float
    ) -> Value:
        """Below `low` it is 0, as for a masked score. Underflowing to that would be slow."""
        vanishes = self._less(x, low)
        result = self._scaled(*near_zero(self._at_most(self._code.select(vanishes, 0.0, x), high)))
        return self._code.select(vanishes, 0.0, result)

    def exp(self, x: Value) -> Value:
        return self._exponential(x, self._exp_near_zero, -104.0, 89.0)

    def exp2(self, x: Value) -> Value:
        return self._exponential(x, self._exp2_near_zero, -150.0, 129.0)

    def expm1(self, x: Value) -> Value:
        small = self._fma(self._mul(x, x), self._rest("expm1", x), x)
        result = self._code.select(self._less(self._abs(x), 1.0), small, self._sub(self.exp(x), 1.0))
        return self._code.intrinsic("copysign", result, x)

    def _abs(self, x: Value) -> Value:
        return self._code.intrinsic("fabs", x)

    def _logarithm(self, x: Value, join: Callable[[Value, Value, Value], Value]) -> Value:
        """x is 2**e * (1 + f), and log(1 + f) is f + rest. `join` makes the result of e, f and that rest."""
        code = self._code
        is_tiny = self._less(x, 2.0**-126)
        bits = self._bits(code.select(is_tiny, self._mul(x, 2.0**32), x))
        exponent = code.binary("ashr", code.binary("sub", bits, 0x3F3504F3), 23)  # the bits of sqrt(1 / 2)
        f = self._sub(self._float(code.binary("sub", bits, code.binary("shl", exponent, 23))), 1.0)
        e = code.convert("sitofp", exponent, "float")
        rest = self._mul(self._mul(f, f), self._fma(self._rest("log", f), f, -0.5))
        result = join(code.select(is_tiny, self._sub(e, 32.0), e), f, rest)
        result = code.select(self._less(x, math.inf), result, x)
        return code.select(
            code.binary("fcmp oeq", x, 0.0), -math.inf, code.select(self._less(x, 0.0), math.nan, result)
        )

    def _natural(self, e: Value, f: Value, rest: Value) -> Value:
        return self._fma(e, _LN2_HIGH, self._add(f, self._fma(e, math.log(2) - _LN2_HIGH, rest)))

    def log(self, x: Value) -> Value:
        return self._logarithm(x, self._natural)

    def log2(self, x: Value) -> Value:
        excess = 1 / math.log(2) - 1

        def join(e: Value, f: Value, rest: Value) -> Value:
            return self._add(e, self._add(f, self._fma(f, excess, self._mul(rest, 1 + excess))))

        return self._logarithm(x, join)

    def log1p(self, x: Value) -> Value:
        """What rounding took from 1 + x is made up for by the slope there."""
        code, near = self._code, self._add(x, 1.0)
        lost = code.binary("fdiv", self._sub(x, self._sub(near, 1.0)), near)
        result = self._logarithm(near, lambda e, f, rest: self._natural(e, f, self._add(rest, lost)))
        return code.select(code.binary("fcmp oeq", x, 0.0), x, result)

    def tanh(self, x: Value) -> Value:
        code, size, square = self._code, self._abs(x), self._mul(x, x)
        small = self._fma(self._mul(size, square), self._rest("tanh", square), size)
        fraction, rounded = self._exp_near_zero(self._at_most(self._add(size, size), 20.0))
        large = self._sub(
            1.0, code.binary("fdiv", 2.0, self._fma(fraction, self._power_of_two(rounded), 1.0))
        )
        return code.intrinsic("copysign", code.select(self._less(size, 1.0), small, large), x)

    def erf(self, x: Value) -> Value:
        code, size = self._code, self._abs(x)
        small = self._fma(size, self._rest("small erf", self._mul(x, x)), size)
        fraction, rounded = self._exp2_near_zero(
            self._rest("large erf", self._at_most(self._sub(size, 1.0), 3.0))
        )
        large = self._sub(1.0, self._mul(fraction, self._power_of_two(rounded)))
        return code.intrinsic("copysign", code.select(self._less(size, 1.0), small, large), x)

    def _wave(self, x: Value, name: str, quarter_turns: int) -> Value:
        """sin(x + quarter_turns * pi / 2). The turns are taken out in doubles, and a huge angle goes to
        libm."""
        code, rounder = self._code, 1.5 * 2**52
        rounded = self._fma(wide := code.convert("fpext", x, "double"), 2 / math.pi, rounder)
        turns, high = self._sub(rounded, rounder), float(np.float32(math.pi / 2))
        low = (math.pi / 2 - high) + math.cos(math.pi / 2)  # The cosine is what math.pi lacks.
        r = code.convert("fptrunc", self._fma(turns, -low, self._fma(turns, -high, wide)), "float")
        quadrant = code.binary(
            "add", code.convert("trunc", code.convert("bitcast", rounded, "i64"), "i32"), quarter_turns
        )
        square = self._mul(r, r)
        sine = code.intrinsic("copysign", self._fma(self._mul(r, square), self._rest("sin", square), r), r)
        value = code.select(
            code.convert("trunc", quadrant, "i1"), self._fma(square, self._rest("cos", square), 1.0), sine
        )
        sign = code.binary("shl", code.binary("and", quadrant, 2), 30)
        result = Variable(code, self._float(code.binary("xor", self._bits(value), sign)))
        with code.when(code.any_of(is_huge := self._less(_LARGEST_ANGLE, self._abs(x))), is_rare=True):
            result.set(code.select(is_huge, code.call(name, "float", x), result.get()))
        return result.get()

    def sin(self, x: Value) -> Value:
        return self._code.select(self._code.binary("fcmp oeq", x, 0.0), x, self._wave(x, "sinf", 0))

    def cos(self, x: Value) -> Value:
        return self._wave(x, "cosf", 1)
