"""Every kind of node, and what it means. There are no others: `Node` refuses them, and so does mypy.

A comment reads `(arguments) [attr]: meaning`. A kind without brackets has no attr. verifier.py holds
a graph to these forms, and docs/ir.md shows them at work.
"""

from typing import Literal, cast, get_args

Leaf = Literal[
    "const",  # () [a bool, int or float, already rounded to the dtype]
    # () [its name]: a scalar argument of the op, as a value. For a float, or a formula of its bits.
    "argument",
]

# Sizes and positions, of the dtype INDEX. Only index.py makes them, as it keeps them in normal form.
Position = Literal[
    "symbol",  # () [see index.formula and index.is_signed]: an integer that the host computes
    "axis",  # (extent), or () if that is unknown [a unique number]: a variable in [0, extent)
    "poly",  # (*atoms) [pairs of a monomial and its coefficient]: a sum of products of its atoms
    "div",  # (position, size): rounds down. The size is positive.
    "mod",  # (position, size): in [0, size)
    "imin",  # (position, position)
    "imax",  # (position, position)
]
PositionTest = Literal[
    "negative",  # (position): whether it is below 0. `a < b` is negative(a - b).
    "zero",  # (position): whether it is 0
]

# Arguments and result have one dtype, never a float narrower than 32 bits. Integers wrap around.
Arithmetic = Literal[
    "add",  # (a, b)
    "sub",  # (a, b)
    "mul",  # (a, b)
    "neg",  # (a)
    "max",  # (a, b): keeps NaN, where fmax drops it
    "min",  # (a, b): keeps NaN, where fmin drops it
]
FloatArithmetic = Literal[
    "divide",  # (a, b)
    "sigmoid",  # (a): 1 / (1 + exp(-a))
    "normalizer",  # (a): 1 / a, where a is a sum of exponentials, so that a fast reciprocal will do
]
IntegerArithmetic = Literal[
    "quot",  # (a, b): rounds to zero. b is not 0: see "nonzero".
    "shl",  # (a, bits): bits is less than the dtype's width
    "shr",  # (a, bits): the same. It keeps the sign of a signed integer.
]
# Logical on bools, and bitwise on integers.
Logic = Literal[
    "and",  # (a, b)
    "or",  # (a, b)
    "xor",  # (a, b)
    "not",  # (a)
]
# (a, b) of one dtype, to a bool. With a NaN, only "ne" holds.
Comparison = Literal["lt", "le", "eq", "ne"]

# C's functions of float32 and float64, under C's names. They take one, two and three arguments.
UnaryFunction = Literal[
    "exp", "exp2", "exp10", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
    "erf", "erfc", "floor", "ceil", "trunc", "round", "rint", "fabs",
]  # fmt: skip
BinaryFunction = Literal["pow", "atan2", "fmod", "fmax", "fmin", "copysign", "hypot", "nextafter"]
Function = Literal[UnaryFunction, BinaryFunction, "fma"]

# What `scalar.apply` takes.
Operation = Literal[Arithmetic, FloatArithmetic, IntegerArithmetic, Logic, Comparison, Function]

Special = Literal[
    "cast",  # (value): converted to the node's dtype, as torch converts
    "bitcast",  # (value): its bits, as the node's dtype, which is as wide
    "select",  # (condition, yes, no): both are computed, whichever is chosen
    "average",  # (total, count): a float over a size, rounded as torch's mean is on that device
    "detach",  # (value) or (value, stand-in): the value, with no gradient or with the stand-in's
]

# These touch memory or may fail. Where the mask is false they do neither, and their value is unspecified.
Masked = Literal[
    "load",  # (*indices, mask) [the tensor]: an element of any tensor, whether it is stored or not
    "read",  # (offset, mask) [the tensor]: an element of memory. A load of a stored tensor becomes one.
    "checked",  # (an int64, size, mask): that int64 as a position. Outside [0, size) it is an error.
    "nonzero",  # (an integer, mask): that integer as a divisor. 0 is an error on the CPU, and 1 on CUDA.
]

# Only while TIR is being read. No graph has one.
Unlifted = Literal[
    "unknown",  # (*loop axes) [a unique number]: a value that the IR cannot express
]

# Only while a kernel is being put together. No graph has one.
KernelOnly = Literal[
    "result",  # () [the tensor]: a fused reduction's or scan's value, which the schedule supplies
    "captured",  # () [a unique number]: a value that the kernel already has in a register
    "exact",  # (a float32): the same number in a narrower dtype, which is known to hold it
    "helper",  # (*arguments) [its name]: a function from csrc/kernels that touches no memory
    "vector",  # (offset, mask) or (offset, mask, low, high) [tensor, width]: lanes [low, high) in one access
    "lane",  # (vector, position): one element of it
]
# A masked node that is the same for a whole row, renamed so that the mask of a single lane passes it by.
PerRow = Literal["row load", "row read", "row checked", "row nonzero"]

GraphKind = Literal[Leaf, Position, PositionTest, Operation, Special, Masked]
Kind = Literal[GraphKind, Unlifted, KernelOnly, PerRow]

# How a Reduce or a Scan combines its values: by the operation of that name, in any order.
Reduction = Literal["add", "mul", "max", "min", "fmax", "fmin"]
# A Scatter may also overwrite.
Update = Literal[Reduction, "set"]


def members(*groups: object) -> frozenset[Kind]:
    """The kinds in some of the groups above, for a test at run time."""
    return frozenset(kind for group in groups for kind in get_args(group))


ALL = members(Kind)
COMPARISONS = members(Comparison)
FUNCTIONS = members(Function)
MASKED = members(Masked)
OPERATIONS = members(Operation)
REDUCTIONS = members(Reduction)
PER_ROW: dict[Kind, Kind] = dict(zip(get_args(Masked), get_args(PerRow), strict=True))
PER_ROW_UNDONE = {per_row: plain for plain, per_row in PER_ROW.items()}


def operation(name: str) -> Operation:
    """An operation whose name was put together at run time, as from another IR's."""
    if name not in OPERATIONS:
        raise ValueError(f"{name!r} is not an operation")
    return cast(Operation, name)


def reduction(name: str) -> Reduction:
    if name not in REDUCTIONS:
        raise ValueError(f"{name!r} is not a reduction")
    return cast(Reduction, name)
