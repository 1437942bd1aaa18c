"""An op's schema: what all of its calls share, and all that torch is told of it.

Ranks, dtypes and shapes are not in it. They are in a signature, of which an op may have many:

    schema      (x: Tensor, k: int) -> Tensor
    signatures  (x: float32[x_0], k: int) -> float32[x_0]
                (x: float16[x_0, x_1], k: int) -> float16[x_0, x_1]
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

Scalar = bool | int | float
# As Python spells each type, and as torch does. Only a traced op has the last three.
SCALARS = {"int": "SymInt", "float": "float", "bool": "bool"}
SCALARS |= {"str": "str", "dtype": "ScalarType", "device": "Device"}


@dataclass(frozen=True)
class TensorKind:
    optional: bool = False
    strided: bool = False  # A kernel may read it where it lies.
    is_dynamic: bool = False  # Its shape may depend on data.
    # Only a traced op has lists.
    is_list: bool = field(default=False, repr=False)
    has_gaps: bool = field(default=False, repr=False)  # An item of the list may be None.

    def __str__(self) -> str:
        text = f"list[Tensor{' | None' * self.has_gaps}]" if self.is_list else "Tensor"
        return text + " | None" * self.optional


@dataclass(frozen=True)
class Argument:
    name: str
    type: TensorKind | str  # or a key of SCALARS, a list of those, or either with " | None"
    has_default: bool = False
    default: Any = None
    is_keyword_only: bool = field(default=False, repr=False)

    def __str__(self) -> str:
        return f"{self.name}: {self.type}" + (f" = {self.default!r}" if self.has_default else "")


@dataclass(frozen=True)
class Schema:
    parameters: tuple[Argument, ...]
    returns: tuple[TensorKind, ...]
    mutates: tuple[str, ...] = ()
    is_traced: bool = field(default=False, repr=False)  # Its signatures are for a call's leaves.

    def __str__(self) -> str:
        return spelled(self.parameters, self.returns)

    def call(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """With one value for each parameter, of which torch takes the keyword-only ones by name."""
        named = {p.name: value for p, value in zip(self.parameters, args, strict=False) if p.is_keyword_only}
        return function(*args[: len(args) - len(named)], **named)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters)

    @cached_property
    def inputs(self) -> dict[str, TensorKind]:
        return {p.name: p.type for p in self.parameters if isinstance(p.type, TensorKind)}


def spelled(parameters: tuple[object, ...], returns: tuple[object, ...]) -> str:
    """As a Python function's header is written."""
    results = ", ".join(map(str, returns)) or "None"
    return f"({', '.join(map(str, parameters))}) -> {f'({results})' if len(returns) > 1 else results}"
