"""Compiled: an op's compiled code for one kind of call, with that of the ops that it calls."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from torch_tvm_ops.builder import explanation
from torch_tvm_ops.builder.variant import Variant
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.binding import Binding, bind, complete
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import DTYPES
from torch_tvm_ops.spec.target import Target

from . import registration
from .definition import Definition


@dataclass(frozen=True)
class Compiled:
    """All of a `Build` but its handle to the op."""

    variant: Variant = field(repr=False)
    example: Binding = field(repr=False)
    callees: tuple["Compiled", ...] = field(repr=False)
    definition: Definition = field(repr=False)  # what it was built from

    @classmethod
    def of(cls, definition: Definition, case: Case) -> Self:
        variant = definition.recipe.obtain(case)
        callees = []
        for call in variant.facts.callees:
            callee = registration.of(call["name"]).current
            examples = [_example(argument, case.binding) for argument in call["arguments"]]
            binding = callee.bind_for(complete(callee.name, callee.schema, examples), case.target)
            callees.append(cls.of(callee, Case(binding, case.target, case.general)))
        return cls(variant, _without_data(case.binding), tuple(callees), definition)

    @property
    def path(self) -> Path:
        """The shared library."""
        return self.variant.library

    @property
    def source(self) -> str:
        """The generated code: the host's, then the kernels. It is empty if the op only calls torch."""
        return self.variant.source.read_text(encoding="utf-8")

    @property
    def arch(self) -> str:
        """Such as "sm_90", or "cpu"."""
        return self.target.kind

    @property
    def target(self) -> Target:
        """Its `arch` also names a CPU's instruction set, as "cpu_avx2" does."""
        return Target(self.variant.facts.arch)

    def explain(self) -> str:
        """Text for a person: which calls this build serves, what one does, and why it is not faster.

        Sizes are those of the example that it was built with. The wording may change between releases.
        """
        facts, example, signature = self.variant.facts, self.example, self.example.signature
        sizes = {name: example.values[name] for name in signature.dimensions if name in example.values}
        given = ", ".join(f"{name} = {value}" for name, value in (facts.dtypes | sizes).items())
        kind = "The general build, which assumes least and may be slower," if facts.general else "Built"
        guards = [
            *(f"{name} is None" for name in facts.absent),
            *(f"{name} == {example.arguments.get(name, n)}" for name, n in facts.specialized.items()),
            *map(explanation.guard, facts.conditions),
        ]
        try:
            account = self.variant.source.with_name(explanation.FILE).read_text(encoding="utf-8")
        except FileNotFoundError:
            account = "No more is known: a bundle does not keep how its builds were made."
        sections = [
            f"{example.name}{signature}\n{kind} for {self.target.arch}"
            + (f", shown with {given}" if given else ""),
            explanation.section("Guards (a call that fails one needs another build)", guards),
            account,
        ]
        text = explanation.worked_out("\n\n".join(sections), example.values, facts.conditions)
        return "\n\n".join([text, *(f"It calls {callee.explain()}" for callee in self.callees)])


def _without_data(binding: Binding) -> Binding:
    """The same call on meta tensors, so that a Build keeps no memory alive."""

    def hollow(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        empty = torch.empty(0, dtype=value.dtype, device="meta")
        return empty.as_strided(value.shape, value.stride(), value.storage_offset())

    hollowed = bind(binding.name, binding.signature, [*map(hollow, binding.arguments.values())])
    return replace(hollowed, whole=binding.whole)


def _example(argument: Any, caller: Binding) -> Any:
    """A stand-in for one argument of a callee, from its description in Facts.callees."""

    def size(text: str) -> int:
        value = expr.parse(text)
        return int(expr.evaluate(value, dict.fromkeys(expr.symbols(value), 1) | caller.values))

    if isinstance(argument, list):
        return [_example(item, caller) for item in argument]
    if isinstance(argument, dict) and "text" in argument:
        return argument["text"]
    if isinstance(argument, dict):
        shape = [size(text) for text in argument["shape"]]
        return torch.empty(shape, dtype=DTYPES[argument["dtype"]].torch, device="meta")
    if isinstance(argument, str):
        return caller.arguments[argument] if argument in caller.arguments else size(argument)
    return argument
