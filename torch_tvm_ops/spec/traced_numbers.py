"""Numbers that record, in a Case, what Python code finds out about them.

Each has its value in the call at hand, and the expression that gives it in any call. Arithmetic
builds a larger expression. A comparison gives a plain bool, and pins the answer:

    n % 128 == 0    ->  True, for the calls in which `n % 128 == 0`

Any other use, such as `math.log2(n)` or `table[n]`, pins the number itself. That serves fewer calls,
but is never wrong: they are not subclasses of int and float, so no value can be read unnoticed.
"""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

from . import expr
from .case import Case
from .expr import INT64_MAX, Expr
from .reals import bits as float_bits

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LONGEST = 3 * expr.MAX_DEPTH  # characters: so short an expression nests no deeper than `parse` allows


class Traced:
    def __init__(self, case: Case, expression: Expr, example: Any) -> None:
        self.case, self.example = case, example
        self._expression = expression

    @property
    def expression(self) -> Expr:
        return self._expression

    @property
    def is_pinned(self) -> bool:
        return isinstance(self._expression, int)

    def pin(self) -> Any:
        self._expression = self.case.pin(self.expression)
        return self.example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(n, int)` hold."""
        return type(self.example)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.example, name):
            raise AttributeError(f"{type(self.example).__name__!r} object has no attribute {name!r}")
        return getattr(self.pin(), name)

    def __bool__(self) -> bool:
        return bool(self != 0)  # type: ignore[comparison-overlap]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.example), (self.pin(),)

    def _operate(self, name: str, left: Any, right: Any) -> Any:
        """The binary operator of this name, with `self` on one side. None if it cannot be traced."""
        return None


class TracedFloat(Traced):
    """A float argument. Its expression is its name, which stands for its bits."""

    def _operate(self, name: str, left: Any, right: Any) -> Any:
        if name not in _COMPARISONS or type(right) not in (int, float) or float(right) != right:
            return None
        # Floats of one sign are ordered as their bits are, with NaNs past the infinity. So between
        # two neighbouring marks, a comparison with `right` has one answer.
        bits, marks = float_bits(self.example), [*map(float_bits, (right, 0.0, math.inf, -math.inf, -0.0))]
        if bits in marks:
            return None
        first = max(mark for mark in marks if mark < bits) + 1
        last = min((mark - 1 for mark in marks if mark > bits), default=INT64_MAX)
        _decide_range(self, first, last)
        return getattr(operator, name)(self.example, right)


class TracedInt(Traced):
    def bit_length(self) -> int:
        if self.example < 0:
            return int(self.pin().bit_length())
        length: int = self.example.bit_length()
        _decide_range(self, 2**length // 2, 2**length - 1)
        return length

    def __neg__(self) -> Any:
        return 0 - self  # type: ignore[operator]

    def __abs__(self) -> Any:
        return -self if self < 0 else self  # type: ignore[operator]

    def __index__(self) -> int:
        return int(self.pin())

    def _operate(self, name: str, left: Any, right: Any) -> Any:
        if name in _ARITHMETIC or name in _COMPARISONS:
            return self._apply(name, left, right)
        if name == "or":
            return _Shifted.merge(left, right)
        if type(right) is not int or right < 0:
            return None
        if name == "and" and right & (right + 1) == 0:
            return left % (right + 1)
        if name == "lshift":
            return left * 2**right
        if name == "rshift" and right < 63:
            source, shifts = _Shifted.parts(left)
            return _Shifted(source, {shift + right for shift in shifts}, left.example >> right)
        return None

    def _apply(self, name: str, left: Any, right: Any) -> Any:
        if name in _COMPARISONS and type(right) is float and right.is_integer():  # n > 1e6
            right = int(right)
        first, second = integer_expression(left), integer_expression(right)
        if first is None or second is None:
            return None
        if name in _COMPARISONS:
            return self.case.decide(expr.apply(_COMPARISONS[name], first, second))
        result = getattr(operator, name)(example_of(left), example_of(right))
        expression = expr.apply(_ARITHMETIC[name], first, second)
        if abs(result) > INT64_MAX or len(expr.text(expression)) > _LONGEST:
            return None
        return result if isinstance(expression, int) else TracedInt(self.case, expression, result)


class _Shifted(TracedInt):
    """`source >> shift` for each of `shifts`, or-ed together.

    This is how `triton.next_power_of_2` and its copies work: `n |= n >> 1; n |= n >> 2; ...`. Once
    there is a shift for each bit, all bits are set, and only the source's length matters.
    """

    def __init__(self, source: TracedInt, shifts: set[int], example: int) -> None:
        super().__init__(source.case, source.expression, example)
        self.source, self.shifts = source, shifts

    @property
    def expression(self) -> Expr:
        if self.is_pinned:
            return self._expression
        if len(self.shifts) == 1 and (divisor := 2 ** min(self.shifts)) <= INT64_MAX:
            return expr.apply("//", self.source.expression, divisor)
        self.source.pin()
        return int(self.example)

    @staticmethod
    def parts(value: TracedInt) -> tuple[TracedInt, set[int]]:
        return (value.source, value.shifts) if isinstance(value, _Shifted) else (value, {0})

    @staticmethod
    def merge(left: Any, right: Any) -> Any:
        if not isinstance(left, TracedInt) or not isinstance(right, TracedInt):
            return None
        (source, shifts), (other, more) = _Shifted.parts(left), _Shifted.parts(right)
        if source is not other or source.example < 0:
            return None
        if shifts | more >= set(range(source.example.bit_length())):
            return 2 ** source.bit_length() - 1
        return _Shifted(source, shifts | more, left.example | right.example)


def _decide_range(value: Traced, first: int, last: int) -> None:
    value.case.decide(expr.apply(">=", value.expression, first))
    value.case.decide(expr.apply("<=", value.expression, last))


def example_of(value: Any) -> Any:
    """The value in this call, with nothing recorded."""
    return value.example if isinstance(value, Traced) else value


def pinned(value: Any) -> Any:
    return value.pin() if isinstance(value, Traced) else value


def integer_expression(value: Any) -> Expr | None:
    if isinstance(value, Traced):
        return value.expression if isinstance(value, TracedInt) else None
    return int(value) if isinstance(value, int) and abs(value) <= INT64_MAX else None


def _binary(name: str, function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: Traced, other: Any) -> Any:
        if not isinstance(other, numbers.Number):
            return NotImplemented
        order = -1 if reflected else 1
        if self.is_pinned:  # It may have outlived its case, in a function's cache.
            return function(*(self.example, other)[::order])
        operands = (self, other)[::order]
        result = self._operate(name, *operands)
        return function(*map(pinned, operands)) if result is None else result

    return method


def _unary(function: Callable[..., Any]) -> Any:
    return lambda self, *rest: function(self.pin(), *rest)


for _name in (*_ARITHMETIC, "truediv", "pow", "lshift", "rshift", "and", "or", "xor", "divmod"):
    _function = getattr(operator, f"__{_name}__", divmod)
    setattr(Traced, f"__{_name}__", _binary(_name, _function))
    setattr(Traced, f"__r{_name}__", _binary(_name, _function, reflected=True))
for _name in _COMPARISONS:
    setattr(Traced, f"__{_name}__", _binary(_name, getattr(operator, _name)))
for _function in (int, float, hash, repr, format, round, abs, math.ceil, math.floor, math.trunc):
    setattr(Traced, f"__{_function.__name__}__", _unary(_function))
for _function in (operator.neg, operator.pos, operator.invert):
    setattr(Traced, f"__{_function.__name__}__", _unary(_function))
