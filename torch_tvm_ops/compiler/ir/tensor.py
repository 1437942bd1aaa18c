"""The kinds of tensor in a graph. Each is a value: defined once, and never changed."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from torch_tvm_ops.spec.expr import Expr

from . import index
from .index import TRUE, Index
from .kinds import Reduction, Update
from .node import Node, walk

_serials = itertools.count()
OWN_DEVICE = torch.device("meta")  # As a call's argument, it stands for the device of the op's own call.


@dataclass(eq=False, repr=False)
class Tensor:
    dtype: str
    shape: tuple[Node, ...]
    # Creation order, which is also an order in which they can be computed.
    serial: int = field(init=False, default_factory=_serials.__next__)
    origin: str = field(init=False, default="")  # the operator that made it, for messages

    def __getitem__(self, indices: Sequence[Index]) -> Node:
        assert len(indices) == len(self.shape)
        return Node("load", self.dtype, (*map(index.of, indices), TRUE), self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.serial}"

    @property
    def size(self) -> Node:
        return index.product(self.shape)

    @property
    def span(self) -> Node:
        """The elements from its first to its last, with any gaps, unless it is empty."""
        return index.add(self.offset([index.sub(size, 1) for size in self.shape]), 1)

    @property
    def is_aligned(self) -> bool:
        return True

    @property
    def first_owner(self) -> "Tensor":
        """Of its memory: see Overwritten."""
        return self

    def offset(self, indices: Sequence[Index]) -> Node:
        return index.flatten(indices, self.shape)

    def expressions(self) -> tuple[Node, ...]:
        return ()

    def copy(self) -> Self:
        """One that counts as created now, so that it may be changed to use any tensor that there is."""
        other = copy.copy(self)
        other.serial = next(_serials)
        return other

    def sources(self) -> list["Tensor"]:
        """The tensors that it is made from."""
        nodes = walk(*self.expressions())
        return list(dict.fromkeys(node.attr for node in nodes if isinstance(node.attr, Tensor)))


@dataclass(eq=False, repr=False)
class Input(Tensor):
    """An argument of the op. Without `strides`, it is contiguous."""

    name: str
    strides: tuple[Node, ...] | None = None
    aligned: bool = True

    @property
    def is_aligned(self) -> bool:
        return self.aligned

    def offset(self, indices: Sequence[Index]) -> Node:
        if self.strides is None:
            return super().offset(indices)
        return index.recombine(index.add(*map(index.mul, indices, self.strides)))


@dataclass(eq=False, repr=False)
class Constant(Tensor):
    data: bytes | memoryview


@dataclass(eq=False, repr=False)
class Computed(Tensor):
    """A tensor that is given by an expression, `value`, in its `axes`."""

    axes: tuple[Node, ...]
    value: Node

    def expressions(self) -> tuple[Node, ...]:
        return (self.value,)

    def loops(self) -> tuple[Node, ...]:
        """All the axes that its expressions may use."""
        return self.axes


class Map(Computed):
    """self[axes] = value."""


@dataclass(eq=False, repr=False)
class Reduce(Computed):
    """self[axes] = `value` combined over the `over` axes."""

    kind: Reduction
    over: tuple[Node, ...]
    first_wins: bool = False  # A tied maximum gives its gradient to the first, not to all.

    def loops(self) -> tuple[Node, ...]:
        return (*self.axes, *self.over)


@dataclass(eq=False, repr=False)
class Scan(Computed):
    """The running combination of `value` along one axis, each element included.

    With a `factor`, a float32 sum becomes the recurrence self[t] = factor * self[t - 1] + value, from 0.
    """

    kind: Reduction
    along: int
    is_reversed: bool = False  # It starts at the axis's end.
    factor: Node | None = None

    def expressions(self) -> tuple[Node, ...]:
        return (self.value, self.factor) if self.factor else (self.value,)


@dataclass(eq=False, repr=False)
class Scatter(Computed):
    """`base`, and then self[indices] combined with `value`, for all `axes` where `mask` holds."""

    kind: Update
    base: Tensor
    indices: tuple[Node, ...]
    mask: Node = TRUE

    def expressions(self) -> tuple[Node, ...]:
        return (self.value, self.mask, *self.indices)

    def sources(self) -> list[Tensor]:
        return [self.base, *super().sources()]


@dataclass
class View:
    """A window on a tensor's memory. As a call's argument, it has that tensor stored."""

    base: Tensor
    offset: Node
    shape: tuple[Node, ...]
    strides: list[Node]
    is_whole: bool = False  # of an opaque result, which is passed on as it came
    is_copied: bool = False  # The operator changes it, so it gets a copy, which follows its results.

    @staticmethod
    def of(tensor: Tensor) -> "View":
        """All of it, as it lies."""
        dense = [index.product(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape))]
        return View(tensor, index.ZERO, tensor.shape, list(getattr(tensor, "strides", None) or dense))


@dataclass(eq=False)
class Call:
    """A torch operator or a compiled function. It takes tensors, views, scalars, constants and lists."""

    target: Any  # "aten::sort.stable", another op's name, or a function that emits the call
    arguments: list[Any]  # A Result of this very call is a buffer for it to fill.
    results: list["Result | None"] = field(default_factory=list)
    defines: list[Node] = field(default_factory=list)  # sizes that are known only afterwards
    # From a gradient for each result (or None) to (tensor, its gradient) pairs.
    pullback: Callable[..., Iterable[tuple[Tensor, Tensor]]] | None = None
    # If `target` gives only the first result: the operator, with the same arguments, that gives them all.
    for_all_results: str | None = None
    is_ours: bool = False  # It is an op of this package, which a bundle must then hold too.
    checks_shapes: bool = False  # Those of its results are a guess, so it is made even if none is read.

    def operands(self) -> list[Tensor | View]:
        items = (item for a in self.arguments for item in (a if isinstance(a, list) else [a]))
        return [item for item in items if isinstance(item, Tensor | View)]

    def returns(self, dtype: str, shape: Iterable[Index], order: Sequence[int] | None = None) -> "Result":
        result = Result(dtype, tuple(map(index.of, shape)), self, order)
        self.results.append(result)
        return result


@dataclass(eq=False, repr=False)
class Result(Tensor):
    """A tensor that a call returns or fills."""

    call: Call
    order: Sequence[int] | None = None  # It is the operator's result, permuted so.
    is_number: bool = False  # The operator returns a Python int, which is shape[0].
    layout: Sequence[int] | None = None  # its dimensions as they lie in memory, if not in order
    is_opaque: bool = False  # No kernel reads it, so it may be of any layout and on any device.

    @property
    def strides(self) -> tuple[Node, ...] | None:
        if (layout := self.layout) is None:
            return None
        inner = (layout[layout.index(dim) + 1 :] for dim in range(len(layout)))
        return tuple(index.product(self.shape[dim] for dim in dims) for dims in inner)

    def offset(self, indices: Sequence[Index]) -> Node:
        dims = self.layout or range(len(self.shape))
        return index.flatten([indices[dim] for dim in dims], [self.shape[dim] for dim in dims])

    def sources(self) -> list[Tensor]:
        tensors = (given.base if isinstance(given, View) else given for given in self.call.operands())
        return [t for t in tensors if not (isinstance(t, Result) and t.call is self.call)]


@dataclass(eq=False, repr=False, kw_only=True)
class Overwritten(Result):
    """What a call leaves in the memory of one of its arguments, which nothing may read afterwards. If
    something does, the front end is told the `label`, and tries again with a copy."""

    old: Tensor
    label: str

    @property
    def first_owner(self) -> Tensor:
        return self.old.first_owner

    @property
    def is_aligned(self) -> bool:
        return self.old.is_aligned

    @property
    def strides(self) -> tuple[Node, ...] | None:
        return getattr(self.old, "strides", None)

    def offset(self, indices: Sequence[Index]) -> Node:
        return self.old.offset(indices)


class Effect(Result):
    """Stands for a call that is made only for what it does, such as a check or a copy into an argument."""


@dataclass
class Graph:
    """What an op computes. Its tensors are whatever its outputs and measures are made from."""

    inputs: dict[str, Input]
    outputs: dict[str, Tensor] = field(default_factory=dict)  # and new values of mutated inputs
    # Effects, and Results that set or check a size, which are computed even if nothing reads them.
    measures: list[Result] = field(default_factory=list)
    conditions: list[tuple[Expr, str]] = field(default_factory=list)  # each with its reason

    def tensors(self) -> list[Tensor]:
        return list(reachable([*self.outputs.values(), *self.measures]))


def reachable(
    roots: Iterable[Tensor], sources: Callable[[Tensor], list[Tensor]] = lambda tensor: tensor.sources()
) -> Iterator[Tensor]:
    """`roots` and all that they depend on, each after its sources."""
    stack, seen = list(roots), set()
    while stack:
        if (tensor := stack.pop()) not in seen:
            seen.add(tensor)
            stack += sources(tensor)
    return iter(sorted(seen, key=lambda tensor: tensor.serial))


def axes_for(shape: Iterable[Index]) -> tuple[Node, ...]:
    return tuple(index.axis(size) for size in shape)


def positions(axes: Iterable[Node]) -> list[Node]:
    """The axes as indices: one of extent 1 is 0."""
    return [index.ZERO if index.extent(axis) is index.ONE else axis for axis in axes]


def compute(shape: Iterable[Index], value: Callable[[list[Node]], Node]) -> Map:
    sizes = tuple(map(index.of, shape))
    axes = axes_for(sizes)
    element = value(positions(axes))
    return Map(element.dtype, sizes, axes, element)


def reduce(
    kind: Reduction,
    shape: Iterable[Index],
    over: Iterable[Index],
    value: Callable[[list[Node], list[Node]], Node],
) -> Reduce:
    sizes = tuple(map(index.of, shape))
    axes, inner = axes_for(sizes), axes_for(over)
    element = value(positions(axes), positions(inner))
    return Reduce(element.dtype, sizes, axes, element, kind, inner)


def scan(kind: Reduction, shape: Iterable[Index], along: int, value: Callable[[list[Node]], Node]) -> Scan:
    sizes = tuple(map(index.of, shape))
    axes = axes_for(sizes)
    element = value(positions(axes))
    return Scan(element.dtype, sizes, axes, element, kind, along)


def scatter(
    kind: Update,
    base: Tensor,
    over: Iterable[Index],
    update: Callable[[list[Node]], tuple[Sequence[Node], Node]],
) -> Scatter:
    """`update` gives the indices and the value for each point of `over`."""
    axes = axes_for(over)
    indices, value = update(positions(axes))
    return Scatter(base.dtype, base.shape, axes, value, kind, base, tuple(indices))
