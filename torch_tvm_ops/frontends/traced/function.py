"""A Python function as an op's recipe."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_tvm_ops.builder.family import Traces
from torch_tvm_ops.builder.recipe import Recipe
from torch_tvm_ops.spec.arrangement import spread
from torch_tvm_ops.spec.fingerprint import digest
from torch_tvm_ops.spec.schema import Argument, Schema, TensorKind

# Of the ops that serve a gradient: see joint.py.
PACKED = Schema(
    (
        Argument("tensors", TensorKind(strided=True, is_list=True, has_gaps=True)),
        Argument("ints", "list[int]"),
        Argument("floats", "list[float]"),
    ),
    (TensorKind(is_list=True),),
    is_traced=True,
)


@dataclass(frozen=True)
class Settings:
    specialize: Collection[str] = ()  # parameters, or single leaves
    fast_math: bool = False
    finish: Callable[[Recipe], Recipe] = lambda recipe: recipe  # for each trace's, as `tune=True` needs


class TracedFunction(Traces):
    """`differentiated` stands in for `function` where a gradient is traced. A backward reads saved values,
    but is differentiated as a function of the forward's arguments."""

    def __init__(
        self, function: Callable[..., Any], schema: Schema, settings: Settings, fingerprint: str,
        differentiated: Callable[..., Any] | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.function, self.differentiated = function, differentiated or function
        self.signature, self.settings = schema, settings
        self.fingerprint = digest(fingerprint, repr(schema), sorted(settings.specialize), settings.fast_math)


def outputs_of(schema: Schema, result: Any) -> tuple[list[torch.Tensor], tuple[int, ...]]:
    """The tensors that a function returned, and their groups. Raises TypeError unless its annotation fits."""
    count = len(schema.returns)
    results = (
        [result] if count == 1 and not (_is_sequence(result) and not schema.returns[0].is_list) else result
    )
    results = () if result is None and not count else results
    fits = _is_sequence(results) and len(results) == count
    fits = fits and all(
        _is_sequence(x) == kind.is_list for x, kind in zip(results, schema.returns, strict=True)
    )
    if not fits or not all(isinstance(x, torch.Tensor) for x in spread(results)[0]):
        raise TypeError(f"it returns {_outline(result)}, but is annotated {str(schema).rpartition('-> ')[2]}")
    return spread(results)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _outline(value: Any) -> str:
    if _is_sequence(value):
        return f"({', '.join(map(_outline, value))})"
    return "Tensor" if isinstance(value, torch.Tensor) else type(value).__name__.removeprefix("Sym")


def call(function: Callable[..., Any], schema: Schema, args: Sequence[Any]) -> Any:
    """With one value for each parameter."""
    named = {p.name: value for p, value in zip(schema.parameters, args, strict=True) if p.is_keyword_only}
    return function(*args[: len(args) - len(named)], **named)
