"""A signature: the dtypes and shapes of a kind of call. The fake function and C++ checks derive from it.

Each variant is built for one. Most ops have only one, and their schema derives from it too.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from . import expr
from .arrangement import Arrangement
from .dtypes import DTYPES
from .expr import Expr
from .schema import Argument, Schema, TensorKind, spelled
from .schema import Scalar as Scalar

DYNAMIC = "dynamic"


@dataclass(frozen=True)
class TensorType:
    dtype: str  # a torch dtype's name, or a capitalised variable
    shape: tuple[Expr, ...]
    starred: bool = False  # shape[0] stands for any number of leading dimensions
    strided: bool = False
    zeros: bool = False
    optional: bool = False
    on_cpu: bool = field(default=False, repr=False)  # though the call is on a GPU, as a traced one's may be

    def __str__(self) -> str:
        dims = ", ".join(expr.text(dim) for dim in self.shape) or "()"
        text = f"{self.dtype}[{'*' if self.starred else ''}{dims}]"
        text = f"strided[{text}]" if self.strided else f"zeros[{text}]" if self.zeros else text
        return f"{text} | None" if self.optional else text

    @property
    def is_dynamic(self) -> bool:
        return DYNAMIC in self.shape

    @property
    def kind(self) -> TensorKind:
        return TensorKind(self.optional, self.strided, self.is_dynamic)


@dataclass(frozen=True)
class Parameter:
    name: str
    type: TensorType | str  # or "int", "float", "bool"
    has_default: bool = False
    default: Scalar | None = None

    def __str__(self) -> str:
        return f"{self.name}: {self.type}" + (f" = {self.default!r}" if self.has_default else "")


@dataclass(frozen=True)
class Solution:
    """symbol = (the size of `tensor` along `axis` - offset) // scale."""

    symbol: str
    tensor: str
    axis: int
    scale: int = 1
    offset: Expr = 0


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]
    returns: tuple[TensorType, ...]
    mutates: tuple[str, ...] = ()
    requires: tuple[Expr, ...] = ()
    specialize: tuple[str, ...] = ()
    scratch: tuple[tuple[str, TensorType], ...] = ()
    loosened: tuple[str, ...] = ()  # declared dense, but strided in this twin: see loosening.py
    output_stem: str = field(default="out", repr=False)  # A derived one may have an argument called out0.
    arrangement: Arrangement | None = field(default=None, repr=False)  # of a trace

    def __str__(self) -> str:
        return spelled(self.parameters, self.returns)

    @cached_property
    def schema(self) -> Schema:
        arguments = (
            Argument(p.name, p.type if isinstance(p.type, str) else p.type.kind, p.has_default, p.default)
            for p in self.parameters
        )
        return Schema(tuple(arguments), tuple(output.kind for output in self.returns), self.mutates)

    @property
    def is_random(self) -> bool:
        """As far as is known: only a trace says."""
        return self.arrangement is not None and self.arrangement.is_random

    @cached_property
    def inputs(self) -> dict[str, TensorType]:
        return {p.name: p.type for p in self.parameters if isinstance(p.type, TensorType)}

    @cached_property
    def scalars(self) -> dict[str, str]:
        return {p.name: p.type for p in self.parameters if isinstance(p.type, str)}

    @cached_property
    def outputs(self) -> dict[str, TensorType]:
        if len(self.returns) == 1:
            return {self.output_stem: self.returns[0]}
        return {f"{self.output_stem}{i}": output for i, output in enumerate(self.returns)}

    @cached_property
    def tensors(self) -> dict[str, TensorType]:
        return self.inputs | self.outputs | dict(self.scratch)

    @cached_property
    def operands(self) -> tuple[str, ...]:
        """What a built library receives, in order: arguments, outputs, scratch."""
        return (*(p.name for p in self.parameters), *self.outputs, *dict(self.scratch))

    @cached_property
    def dtype_variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(t.dtype for t in self.inputs.values() if t.dtype not in DTYPES))

    @cached_property
    def dimensions(self) -> tuple[str, ...]:
        """The names that take their values from the inputs' shapes."""
        names = (name for _, _, dim in self._input_dims() for name in expr.symbols(dim))
        return tuple(dict.fromkeys(n for n in names if n not in self.scalars and n.isidentifier()))

    @cached_property
    def solutions(self) -> tuple[Solution, ...]:
        """Where each dimension is read from, in order. An absent optional tensor is passed over."""
        found: list[Solution] = []
        solved: defaultdict[str, set[str]] = defaultdict(set)  # by tensor
        certain = {*self.scalars, *self.traits}  # known in every call
        for optional in (False, True):
            sites = [s for s in self._input_dims() if self.inputs[s[0]].optional == optional]
            sites.sort(key=lambda site: not isinstance(site[2], str))
            for _ in self.dimensions:
                count = len(found)
                for tensor, axis, dim in sites:
                    unknown = set(expr.symbols(dim)) - certain - solved[tensor]
                    if len(unknown) != 1:
                        continue
                    (symbol,) = unknown
                    if (form := expr.linear(dim, symbol)) and form[0] > 0:
                        found.append(Solution(symbol, tensor, axis, *form))
                        solved[tensor].add(symbol)
                        certain |= set() if optional else {symbol}
                if len(found) == count:
                    break
        return tuple(found)

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        """Every name that has an integer value in a call. A float's value is its bits."""
        layout: list[str] = []
        for name, tensor in self.inputs.items():
            if tensor.strided:
                layout += [expr.stride_symbol(name, axis) for axis in range(len(tensor.shape))]
                layout.append(expr.address_symbol(name))
        # Built libraries find a value by its position, so new kinds of symbol go at the end.
        own = (*self.scalars, *self.dimensions, *layout)
        traits = (name for name in self.traits if name in self.mentioned)
        return (*own, *[expr.NUM_SMS] * self.has_num_sms, *traits)

    @cached_property
    def has_num_sms(self) -> bool:
        """Whether that name means the GPU's count, as it does unless the signature has its own."""
        return expr.NUM_SMS not in (*self.operands, *self.dimensions)

    @cached_property
    def traits(self) -> dict[str, str]:
        """Each `sizeof(T)` and `x is None`, with the name that it is about. A variant fixes them."""
        sizes = {expr.sizeof_symbol(variable): variable for variable in self.dtype_variables}
        return sizes | {expr.absence_symbol(name): name for name, t in self.inputs.items() if t.optional}

    @property
    def expressions(self) -> list[Expr]:
        return [*(dim for tensor in self.tensors.values() for dim in tensor.shape), *self.requires]

    @cached_property
    def mentioned(self) -> frozenset[str]:
        """The symbols in its shapes and conditions."""
        return frozenset(name for value in self.expressions for name in expr.symbols(value))

    def strides(self, name: str) -> tuple[Expr, ...]:
        tensor = self.tensors[name]
        axes = range(len(tensor.shape))
        if tensor.strided:
            return tuple(expr.stride_symbol(name, axis) for axis in axes)
        return tuple(expr.fold("*", list(tensor.shape[axis + 1 :]), 1) for axis in axes)

    def _input_dims(self) -> Iterator[tuple[str, int, Expr]]:
        for name, tensor in self.inputs.items():
            for axis, dim in enumerate(tensor.shape):
                yield name, axis, dim
