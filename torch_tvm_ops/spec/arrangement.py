"""How the calls of a traced op, which has lists, strings and None, meet signatures, which have none.

A call's tensors and numbers are its leaves, and a trace's signature takes those. All else is its structure:

    call        f([a, b], None, 0.5)
    leaves      xs_0 = a, xs_1 = b, scale = 0.5
    structure   before leaf 0 starts a list of 2, and before leaf 2 is None: (0, 2, 2, -1)

csrc/runtime/leaves.h splits a call the same way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .dtypes import DTYPES, name_of
from .expr import Expr
from .schema import Schema

_NONE, _TEXT = -1, -2
SINGLE = -1  # among `Arrangement.groups`: a tensor that is in no list


@dataclass(frozen=True)
class Layout:
    """An output is written as a contiguous tensor. Unless it is that in eager too, it is then seen with this
    shape and these strides, or, where those depend on data, with its axes in this order."""

    shape: tuple[Expr, ...] = ()
    strides: tuple[Expr, ...] = ()
    axes: tuple[int, ...] = ()
    device: str = ""  # if it is not the call's


@dataclass(frozen=True)
class Arrangement:
    structure: tuple[int, ...]
    device_type: str
    groups: tuple[int, ...]  # for each of the schema's results, the length of its list
    layouts: tuple[Layout, ...]  # for each of the signature's
    is_random: bool = False  # It draws from torch's generator.


class Leaves:
    def __init__(self, schema: Schema, args: Sequence[Any]) -> None:
        self._args = args
        self.given: dict[str, Any] = {}  # by the leaf's name
        self.parameters: dict[str, str] = {}  # the one that each leaf is of
        structure: list[int] = []

        def add(name: str, parameter: str, value: Any) -> None:
            if isinstance(value, list | tuple):
                structure.extend((len(self.given), len(value)))
                for position, item in enumerate(value):
                    add(f"{name}_{position}", parameter, item)
            elif isinstance(value, str | torch.device):
                structure.extend((len(self.given), _TEXT, len(text := str(value).encode()), *text))
            elif value is None:
                structure.extend((len(self.given), _NONE))
            else:
                while name in self.given or (name != parameter and name in schema.names):
                    name += "_"
                self.given[name], self.parameters[name] = value, parameter

        for name, value in zip(schema.names, args, strict=True):
            add(name, name, value)
        self.structure = tuple(structure)

    @property
    def values(self) -> list[Any]:
        """As the C++ kernel sees them, to which a dtype is a number."""
        return [DTYPES[name_of(v)].code if isinstance(v, torch.dtype) else v for v in self.given.values()]

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self.given.items() if isinstance(value, torch.Tensor)}

    def rebuilder(self) -> Callable[[Sequence[Any]], list[Any]]:
        """A function from other leaves to the arguments of such a call. It keeps no tensor alive."""
        hole = object()
        outline = _map_leaves(self._args, lambda _: hole)

        def rebuild(leaves: Sequence[Any]) -> list[Any]:
            rest = iter(leaves)
            return _map_leaves(outline, lambda _: next(rest))

        return rebuild


def _map_leaves(values: Sequence[Any], change: Callable[[Any], Any]) -> list[Any]:
    def mapped(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return _map_leaves(value, change)
        return value if value is None or isinstance(value, str | torch.device) else change(value)

    return list(map(mapped, values))


def group(outputs: Sequence[Any], groups: Sequence[int]) -> list[Any]:
    """An op's results, from its outputs."""
    rest = iter(outputs)
    return [next(rest) if n == SINGLE else [next(rest) for _ in range(n)] for n in groups]


def spread(results: Sequence[Any]) -> tuple[list[Any], tuple[int, ...]]:
    """The outputs among an op's results, and their groups."""
    lists = [result if isinstance(result, list | tuple) else None for result in results]
    outputs = [
        x
        for result, items in zip(results, lists, strict=True)
        for x in ([result] if items is None else items)
    ]
    return outputs, tuple(SINGLE if items is None else len(items) for items in lists)
