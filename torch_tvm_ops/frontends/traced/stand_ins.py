"""What a function is given while it is traced: fake tensors and symbolic numbers, like one call's.

Each size gets a symbol of its own, so two that are equal by chance stay apart. Sizes of 0 and 1 are
constants, as they broadcast and squeeze unlike any other, and the symbols then stand for 2 or more.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from . import fakes
from .formulas import hint
from .refusals import users_line


@dataclass(frozen=True)
class Example:
    """A tensor argument without its data."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device
    is_dense: bool  # contiguous, and aligned to 16 bytes
    misalignment: int = 0  # its address, modulo 16


class _Guards(list[Any]):
    """Takes the place of a ShapeEnv's list, to note the user's line with each guard."""

    def __init__(self) -> None:
        self.lines: dict[Any, str] = {}

    def append(self, guard: Any) -> None:
        super().append(guard)
        self.lines[guard.expr] = users_line()


class StandIns:
    def __init__(self, examples: dict[str, Any], pinned: Collection[str]) -> None:
        """`examples` has an Example or a number for each leaf. The `pinned` ones get no symbols."""
        self.shape_env = ShapeEnv(duck_shape=False)
        self.guards = self.shape_env.guards = _Guards()
        self.mode = FakeTensorMode(shape_env=self.shape_env, allow_non_fake_inputs=True)
        fakes.correct(self.mode)
        self.examples = examples
        self.addresses: dict[str, int] = {}  # the misalignments that the function has asked for
        self._sources = (ConstantSource(f"source{n}") for n in itertools.count())
        self.values = {
            name: (self._tensor if isinstance(value, Example) else self._number)(value, name in pinned)
            for name, value in examples.items()
        }

    def misalignment(self, name: str) -> int:
        example = self.examples[name]
        return 0 if example.is_dense else self.addresses.setdefault(name, example.misalignment)

    def _size(self, value: int, is_pinned: bool) -> Any:
        if is_pinned or value < 2:
            return value
        symbol = self.shape_env.create_symbol(value, next(self._sources), DimDynamic.DYNAMIC)
        return self.shape_env.create_symintnode(symbol, hint=value)

    def _tensor(self, example: Example, is_pinned: bool) -> torch.Tensor:
        """A stride is the span of the next smaller dimension, or else a size like any other."""
        shape, strides = [self._size(n, is_pinned) for n in example.shape], list[Any](example.strides)
        axes, span = list(reversed(range(len(shape)))), 1
        for axis in axes if example.is_dense else sorted(axes, key=example.strides.__getitem__):
            follows = example.is_dense or example.shape[axis] < 2 or example.strides[axis] == hint(span)
            strides[axis] = span if follows else self._size(example.strides[axis], is_pinned)
            if hint(strides[axis]) and example.shape[axis] > 1:
                span = strides[axis] * shape[axis]
        with self.mode:
            return torch.empty_strided(shape, strides, dtype=example.dtype, device=example.device)

    def _number(self, value: Any, is_pinned: bool) -> Any:
        if is_pinned or type(value) not in (int, float) or not abs(value) < 2**62 or repr(value) == "-0.0":
            return value
        symbol = self.shape_env.create_unspecified_symbol(value, next(self._sources), DimDynamic.DYNAMIC)
        create = (
            self.shape_env.create_symintnode if type(value) is int else self.shape_env.create_symfloatnode
        )
        return create(symbol, hint=value)
