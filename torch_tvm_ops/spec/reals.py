"""Python's float arithmetic in expressions, whose values are all integers: a float is a double's bits.

So `lr / (1 - beta**step)` in a traced function is worked out on the host at each call, as a size is.
csrc/reals.h has the same functions, in the same order.
"""

import math
import operator
import struct
from collections.abc import Callable


def bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


def value(of_bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", of_bits))[0])


def _on_floats(function: Callable[[float, float], float]) -> Callable[[int, int], int]:
    def on_bits(a: int, b: int) -> int:
        try:
            result = function(value(a), value(b))
        except ValueError as error:
            raise ArithmeticError(error) from None
        return bits(result) if isinstance(result, float) else result

    return on_bits


FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "ratio": lambda a, b: bits(float(a) / float(b)),  # of two integers
    "real_add": _on_floats(operator.add),
    "real_mul": _on_floats(operator.mul),
    "real_div": _on_floats(operator.truediv),
    "real_pow": _on_floats(math.pow),
    "real_floor_ratio": _on_floats(lambda a, b: math.floor(a / b)),  # gives an integer
    "real_less": _on_floats(operator.lt),
    "real_equal": _on_floats(operator.eq),
}
