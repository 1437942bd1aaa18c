"""What a rule is given, and the table that it is entered in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.tensor import Input, Tensor
from torch_tvm_ops.compiler.operators.sizes import Sizes, Unsupported
from torch_tvm_ops.frontends.traced.steps import Step

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}  # by an operator's name, with its overload's or for all of them


@dataclass(frozen=True)
class Site:
    step: Step
    sizes: Sizes
    shape: tuple[Node, ...]  # of its first result in eager
    dtype: str
    overwritten: Input | None  # the mutated argument that ends as that result

    def uses(self, result: int) -> bool:
        return bool(self.step.results[result].is_used)


def rule(*names: str) -> Callable[[Rule], Rule]:
    """The function takes a Site and the operator's arguments, in the schema's order. A tensor is the graph's,
    and a number that only a call knows is a Node. It gives a tensor for each result, which is then rounded to
    eager's dtype. If it raises Unsupported, the operator is called instead."""

    def enter(function: Rule) -> Rule:
        RULES.update({f"aten::{name}": function for name in names})
        return function

    return enter


def fixed(value: Any) -> Any:
    """An argument that the rule needs the value of."""
    if isinstance(value, list):
        return [*map(fixed, value)]
    if isinstance(value, Node | Tensor):
        raise Unsupported("an argument is known only at the call")
    return value


def position(value: Any, size: Node) -> Node:
    """An index that torch has checked, which counts from the end if it is negative."""
    value = index.of(value)
    if index.is_nonnegative(value):
        return value
    is_negative = index.ONE if value.op == "const" else index.host("<", value, 0)
    return index.add(value, index.mul(size, is_negative))
