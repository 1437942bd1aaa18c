"""A launch as plain data, and the operator that stands for it in a trace."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_tvm_ops.frontends.launch import Passed
from torch_tvm_ops.frontends.triton.host_values import Descriptor, Table
from torch_tvm_ops.frontends.triton.parameters import Parameters, same_kind
from torch_tvm_ops.spec.expr import Expr


@dataclass(frozen=True)
class Slot:
    """One of the operator's `numbers`."""

    position: int
    kind: str  # int or float


@dataclass(frozen=True)
class Pointer:
    root: int  # among the operator's `roots`
    offset: Slot | int  # in bytes
    dtype: str | None  # None if the kernel takes it as an integer


@dataclass(frozen=True)
class Candidate:
    """The launch under one of an autotuner's configurations."""

    kernel: Any
    grid: tuple[Slot | int, ...]
    passed: dict[str, Any]  # Pointers, Slots, numbers, Descriptors, Tables, and tuples of those
    constants: dict[str, Any]
    options: dict[str, Any]
    configuration: str = ""

    def arguments(self, convert: Callable[[str, Any], Any]) -> dict[str, Any]:
        """`passed`, with what `convert` makes of each pointer and number. It is told the parameter's name."""

        def each(name: str, value: Any) -> Any:
            if isinstance(value, tuple):
                return same_kind(value, [each(name, item) for item in value])
            if isinstance(value, Table):
                return replace(value, entries=each(name, value.entries))
            if isinstance(value, Descriptor):
                base, shape, strides = each(name, (value.base, value.shape, value.strides))
                return replace(value, base=base, shape=shape, strides=strides)
            return convert(name, value) if isinstance(value, Pointer | Slot | int | float) else value

        return {name: each(name, value) for name, value in self.passed.items()}

    def stand_in_parameters(self) -> tuple[Parameters, dict[int, Any]]:
        """Parameters that are enough to make the kernel's IR, and by the `id` of each that is `Passed`, the
        pointer or the number that it stands for."""
        items = {}

        def stand_in(name: str, item: Any) -> Passed:
            if isinstance(item, Pointer):
                passed = Passed(name, "tensor", "", item.dtype)
            elif isinstance(item, Slot):
                passed = Passed(name, item.kind, "")
            else:
                passed = Passed(name, type(item).__name__, "", known=item)
            items[id(passed)] = item
            return passed

        return Parameters(None, self.kernel, self.arguments(stand_in), self.constants), items


@dataclass(frozen=True)
class TracedLaunch:
    candidates: tuple[Candidate, ...]
    written: tuple[int, ...]  # the roots, in the order of the operator's results
    key: tuple[Slot, ...] = ()  # The autotuner chooses anew for each value of these.
    bench: Callable[..., Any] | None = None  # its `do_bench`, if it was given one


LAUNCHES: dict[str, TracedLaunch] = {}  # by a digest, which is all of one that a graph can hold


def _fake(
    roots: Sequence[torch.Tensor], numbers: Sequence[Any], digest: str, line: str
) -> list[torch.Tensor]:
    written = (roots[position] for position in LAUNCHES[digest].written)
    return [x.new_empty_strided(x.shape, x.stride()) for x in written]


_library = torch.library.Library("torch_tvm_ops", "FRAGMENT")
_library.define("launch(Tensor[] roots, Scalar[] numbers, str digest, str line) -> Tensor[]")
_library.impl("launch", _fake, "Meta")
_library.impl("launch", torch.library.fallthrough_kernel, "Autograd")
OPERATOR = torch.ops.torch_tvm_ops.launch.default


def formula_of(numbers: Sequence[Any], item: Slot | int) -> Expr:
    """`numbers` are those of a step, each a constant or with a formula."""
    number = numbers[item.position] if isinstance(item, Slot) else item
    formula: Expr = getattr(number, "formula", number)
    return formula


def launch_of(arguments: Mapping[str, Any]) -> TracedLaunch:
    return LAUNCHES[arguments["digest"]]
