"""What the tracer asks about the package's other ops, which only a later layer knows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch_tvm_ops.builder.recipe import Recipe
from torch_tvm_ops.spec.case import Case


@dataclass(frozen=True)
class Callee:
    """One call of an op of ours."""

    recipe: Recipe | None  # if it may be opened
    case: Case
    content: str
    is_random: bool = False

    def __repr__(self) -> str:
        return self.content


class Others(Protocol):
    def function(self, handle: Any) -> Callable[..., Any] | None:
        """The function of the traced op that a packet or an overload stands for, if that is all there is to
        it."""

    def callee(self, name: str, arguments: Sequence[Any]) -> Callee | None:
        """None for an op that is not ours."""

    def lose_gradient(self, why: str, written: Sequence[Any], sources: Sequence[Any]) -> None:
        """Has a backward raise if it comes to one of the tensors that were `written` from the `sources`."""
