"""A call in an exported model, whose sizes are formulas, and where a signature fits it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import expr, reals
from .arrangement import Leaves
from .dtypes import DTYPES, name_of
from .expr import Expr
from .regions import Point
from .schema import Argument, Schema
from .signature import Signature, TensorType

_FROM_INTEGER: dict[str, Callable[[int], Any]] = {
    "int": int,
    "bool": bool,
    "float": reals.value,
    "dtype": lambda code: next(dtype.torch for dtype in DTYPES.values() if dtype.code == code),
}


@dataclass(frozen=True)
class Shaped:
    """A tensor. Its offset is from an aligned address."""

    dtype: str
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    offset: Expr = 0
    on_cpu: bool = False  # though the call is on a GPU

    @staticmethod
    def contiguous(dtype: str, shape: Sequence[Expr]) -> "Shaped":
        strides = (expr.fold("*", list(shape[axis + 1 :]), 1) for axis in range(len(shape)))
        return Shaped(dtype, tuple(shape), tuple(strides))


@dataclass(frozen=True)
class Number:
    kind: str  # "int", "bool", "dtype", or "float", whose formula gives its bits
    formula: Expr

    @staticmethod
    def kind_of(parameter: Argument) -> str:
        return next(kind for kind in _FROM_INTEGER if kind in str(parameter.type))

    @staticmethod
    def of(parameter: Argument, value: float | torch.dtype) -> "Number":
        if isinstance(value, torch.dtype):
            return Number("dtype", DTYPES[name_of(value)].code)
        kind = Number.kind_of(parameter)
        return Number(kind, reals.bits(value) if kind == "float" else int(value))


def leaves_of(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from leaves_of(value) if isinstance(value, list | tuple) else [value]


def symbols_of(values: Iterable[Any]) -> list[str]:
    formulas: list[Expr] = []
    for value in leaves_of(values):
        formulas += [*value.shape, *value.strides, value.offset] if isinstance(value, Shaped) else []
        formulas += [value.formula] if isinstance(value, Number) else []
    return list(dict.fromkeys(name for formula in formulas for name in expr.symbols(formula)))


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    return [map_leaves(change, item) for item in value] if isinstance(value, list | tuple) else change(value)


def example(arguments: Sequence[Any], point: Point) -> list[Any]:
    """The call at these sizes, on tensors with no data."""

    def at_point(value: Any) -> Any:
        if isinstance(value, Number):
            return _FROM_INTEGER[value.kind](expr.evaluate(value.formula, point))
        if not isinstance(value, Shaped):
            return value
        shape, strides = ([expr.evaluate(n, point) for n in part] for part in (value.shape, value.strides))
        dtype = DTYPES[value.dtype].torch
        if value.on_cpu:
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        empty = torch.empty(0, dtype=dtype, device="meta")
        return empty.as_strided(shape, strides, expr.evaluate(value.offset, point))

    return map_leaves(at_point, arguments)


@dataclass
class Match:
    """What `bind` gives for a call with numbers, as formulas."""

    arguments: dict[str, Any]
    dtypes: dict[str, str]
    values: dict[str, Expr]  # of the signature's symbols
    condition: Expr = 1  # for the call to fit

    def formula(self, value: Expr) -> Expr:
        return expr.substitute(value, self.values)


def match(schema: Schema, signature: Signature, arguments: Sequence[Any], num_sms: int) -> Match | None:
    """None if the signature fits at no sizes. A dense argument fits in any layout, by a copy."""
    given = dict(zip(schema.names, arguments, strict=True))
    if signature.arrangement:
        given = (leaves := Leaves(schema, arguments)).given
        if leaves.structure != signature.arrangement.structure:
            return None
    if list(given) != [parameter.name for parameter in signature.parameters]:
        return None
    if not all(isinstance(given[name], Number) for name in signature.scalars):
        return None
    found = Match(given, {}, {name: given[name].formula for name in signature.scalars})
    sizes = {}
    for name, declared in signature.inputs.items():
        if given[name] is not None or not declared.optional:
            if not _fits(declared, given[name], found.dtypes):
                return None
            sizes[name] = _flat_sizes(name, declared, given[name], found.values)
    for variable in signature.dtype_variables:
        found.dtypes.setdefault(variable, "float32")
    for symbol, subject in signature.traits.items():
        is_absence = subject in signature.inputs
        found.values[symbol] = (
            int(given[subject] is None) if is_absence else DTYPES[found.dtypes[subject]].size
        )
    for each in signature.solutions:
        if each.tensor in sizes and each.symbol not in found.values:
            size = sizes[each.tensor][each.axis]
            if (each.scale, each.offset) != (1, 0):
                size = expr.apply("//", expr.apply("-", size, found.formula(each.offset)), each.scale)
            found.values[each.symbol] = size
    for symbol in signature.symbols:
        found.values.setdefault(symbol, num_sms if symbol == expr.NUM_SMS and signature.has_num_sms else 0)
    equalities = [
        expr.apply("==", size, found.formula(dim))
        for name, actual in sizes.items()
        for size, dim in zip(actual, signature.inputs[name].shape, strict=True)
    ]
    found.condition = all_of([*equalities, *map(found.formula, signature.requires)])
    return found


def all_of(conditions: Sequence[Expr]) -> Expr:
    """A balanced tree, as a trace may have hundreds."""
    rest = [condition for condition in dict.fromkeys(conditions) if condition != 1]
    if len(rest) < 2:
        return rest[0] if rest else 1
    return expr.apply("and", all_of(rest[: len(rest) // 2]), all_of(rest[len(rest) // 2 :]))


def _fits(declared: TensorType, tensor: Any, dtypes: dict[str, str]) -> bool:
    if not isinstance(tensor, Shaped) or tensor.on_cpu != declared.on_cpu:
        return False
    dtype = declared.dtype if declared.dtype in DTYPES else dtypes.setdefault(declared.dtype, tensor.dtype)
    extra = len(tensor.shape) - len(declared.shape)
    return dtype == tensor.dtype and (extra >= -1 if declared.starred else extra == 0)


def _flat_sizes(name: str, declared: TensorType, tensor: Shaped, values: dict[str, Expr]) -> list[Expr]:
    sizes, strides = list(tensor.shape), list(tensor.strides)
    if declared.starred:
        lead = len(sizes) - len(declared.shape) + 1
        stride: Expr = 0  # that of the last leading dimension that is not 1
        for size, own in zip(sizes[:lead], strides, strict=False):
            stride = expr.apply("if", expr.apply("==", size, 1), stride, own)
        sizes, strides = [expr.fold("*", sizes[:lead], 1), *sizes[lead:]], [stride, *strides[lead:]]
    if declared.strided:
        values |= {expr.stride_symbol(name, axis): stride for axis, stride in enumerate(strides)}
        values[expr.address_symbol(name)] = expr.apply("*", tensor.offset, DTYPES[tensor.dtype].size)
    return sizes
