"""When a kernel's stores reach every element of a tensor.

An integer, or a pointer's distance from the tensor's start, is followed as long as it has the form

    constants + step * program_id(0) + start

where the constants are an array, and the other two are formulas of the launch's sizes. If the constants
of the stores fill 0 to step - 1, the programs tile the tensor from its start. It remains that there are
enough of them, and that no mask cuts anything off: conditions on the sizes, which a build takes as guards.

With `offsets = program_id(0) * 4 + arange(4)`, a store at `offsets` has the constants 0 to 3 and a step of 4.
Its mask `offsets < n` is `offsets - n < 0`, which holds for all offsets under the size if `size - n <= 0`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torch_tvm_ops.spec.expr import Expr, apply

from . import ttir

_SHAPE = re.compile(r"tensor<((?:\d+x)+)")
_CONSTANT = re.compile(
    r"arith\.constant (?:dense<)?(-?\d+|true|false)>?(?: : (?:tensor<\S*)?i\d+>?)?(?: loc.*)?$"
)
_KEEP_VALUE = ("tt.splat", "tt.broadcast", "arith.extsi")


@dataclass(frozen=True)
class Affine:
    constants: Any = 0  # They broadcast to the value's shape.
    step: Expr = 0
    start: Expr = 0

    @staticmethod
    def of(value: Expr) -> "Affine":
        return Affine(value) if isinstance(value, int) else Affine(start=value)

    @property
    def is_constant(self) -> bool:
        return self.step == 0 and self.start == 0

    def plus(self, other: "Affine") -> "Affine":
        constants = np.add(self.constants, other.constants)
        return Affine(constants, apply("+", self.step, other.step), apply("+", self.start, other.start))

    def times(self, other: "Affine") -> "Affine | None":
        """It keeps the form if one is constant, or if both are scalars and one has no step."""
        for a, b in ((self, other), (other, self)):
            if b.is_constant and (a.is_constant or np.ndim(b.constants) == 0):
                factor = int(np.max(b.constants))
                return Affine(
                    np.multiply(a.constants, b.constants), _times(a.step, factor), _times(a.start, factor)
                )
            if b.step == 0 and np.ndim(a.constants) == np.ndim(b.constants) == 0:
                first, formula = (apply("+", x.start, int(x.constants)) for x in (a, b))
                return Affine(0, _times(a.step, formula), _times(first, formula))
        return None

    def minus(self, other: "Affine") -> "Affine":
        return self.plus(
            Affine(np.negative(other.constants), _times(other.step, -1), _times(other.start, -1))
        )


@dataclass(frozen=True)
class _Mask:
    constants: Any = True
    below_zero: tuple[Affine, ...] = ()  # It is true only where each of these is below 0 too.


def _times(a: Expr, b: Expr) -> Expr:
    return 0 if 0 in (a, b) else apply("*", a, b)


def conditions(
    text: ttir.Text,
    arguments: Mapping[str, Affine],
    stores: Sequence[ttir.Line],
    grid: Sequence[Expr],
    size: Expr,
) -> list[Expr] | None:
    """If they all hold, the stores reach the first `size` elements. None if that cannot be shown."""
    values: dict[Any, Any] = dict(arguments)
    for line in text.body:
        operands = [*map(values.get, line.operands)]
        values[line.result] = None if line.is_nested or None in operands else _value(line, operands)
    reached, found, steps = set[int](), list[Expr](), set[Expr]()
    for store in stores:
        address, _, mask, *_ = *map(values.get, store.operands), _Mask()  # It may have none.
        if address is None or mask is None or address.start != 0:
            return None
        offsets, is_on = np.broadcast_arrays(address.constants, mask.constants)
        reached.update(offsets[is_on].tolist())
        steps.add(step := address.step or size)  # With no step, each program has to store it all.
        for bound in mask.below_zero:
            # It must grow with the address, or with the part of that which is within one program.
            shifts = np.unique(np.subtract(bound.constants, offsets))
            if len(shifts) > 1 or bound.step not in (0, address.step):
                return None
            end = size if bound.step else step
            found.append(apply("<=", apply("+", end, apply("+", bound.start, int(shifts[0]))), 0))
    if len(steps) != 1:
        return None
    step, first_missed = steps.pop(), min(set(range(len(reached) + 1)) - reached)
    found += [apply("<", 0, step), apply("<=", step, first_missed), apply("<=", size, _times(grid[0], step))]
    return found + [apply("<", 0, extent) for extent in grid[1:]]


def _value(line: ttir.Line, operands: list[Any]) -> Any:
    """An Affine, a _Mask, or None if it is neither."""
    name, is_mask = line.name, any(isinstance(operand, _Mask) for operand in operands)
    if constant := _CONSTANT.search(line.text):
        return _Mask(constant[1] == "true") if constant[1].isalpha() else Affine(int(constant[1]))
    if name == "tt.get_program_id":
        return Affine(step=1) if "get_program_id x " in line.text else None
    if name == "tt.make_range":
        ends = dict(re.findall(r"(start|end) = (-?\d+)", line.text))
        return Affine(np.arange(int(ends["start"]), int(ends["end"])))
    if name in _KEEP_VALUE and not (is_mask and name == "arith.extsi"):
        return operands[0]
    if name in ("tt.expand_dims", "tt.reshape") and "allow_reorder" not in line.text:
        return _reshaped(operands[0], *([*map(int, s.split("x")[:-1])] for s in _SHAPE.findall(line.text)))
    if len(operands) != 2:
        return None
    a, b = operands
    if is_mask:
        is_both = name == "arith.andi"
        return (
            _Mask(np.logical_and(a.constants, b.constants), a.below_zero + b.below_zero) if is_both else None
        )
    if comparison := re.search(r"arith\.cmpi s([lg])([te]),", line.text):
        gap = (a.minus(b) if comparison[1] == "l" else b.minus(a)).minus(Affine(int(comparison[2] == "e")))
        return _Mask(np.less(gap.constants, 0)) if gap.is_constant else _Mask(below_zero=(gap,))
    method = {"tt.addptr": a.plus, "arith.addi": a.plus, "arith.subi": a.minus, "arith.muli": a.times}.get(
        name
    )
    return method(b) if method else None


def _reshaped(value: Any, old: list[int], new: list[int]) -> Any:
    if isinstance(value, _Mask):
        value = replace(value, below_zero=tuple(_reshaped(each, old, new) for each in value.below_zero))
    return (
        replace(value, constants=np.broadcast_to(value.constants, old).reshape(new))
        if np.ndim(value.constants)
        else value
    )
