"""Traces a function for one call, and builds the trace."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch_tvm_ops.builder.family import Member
from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.builder.recipe import Autotuner, Recipe
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.expr import Apply, Expr
from torch_tvm_ops.spec.fingerprint import digest
from torch_tvm_ops.spec.signature import Signature

from . import decompositions
from .capture import Captured, Request, capture
from .function import Flat, Settings, TracedFunction
from .launches import launch
from .launches.choices import choice_of, key_of
from .launches.recording import content_of
from .steps import Steps, describe

PINS_BEFORE_WARNING = 4


class TraceRecipe(Recipe):
    def __init__(self, steps: Steps, assertions: Mapping[Expr, str], fast_math: bool) -> None:
        self._steps, self._assertions, self._fast_math = steps, assertions, fast_math
        self.fingerprint = digest(describe(steps, assertions), fast_math)
        self._launches = [step for step in steps.steps if step.target is launch.OPERATOR]

    def content(self, case: Case) -> str:
        """A kernel's globals, or Triton's knobs, may have changed since the trace."""
        launches = (launch.launch_of(step.arguments) for step in self._launches)
        return digest(self.fingerprint, [content_of(each.candidates[0]) for each in launches])

    def autotuners(self) -> dict[str, Autotuner]:
        tuned = [step for step in self._launches if len(launch.launch_of(step.arguments).candidates) > 1]
        return {choice_of(s): Autotuner(key_of(s), launch.launch_of(s.arguments).bench) for s in tuned}

    def generate(self, case: Case) -> Program:
        """A rule may fix a small size, such as a window's. All of the graph is then built again for that
        size."""
        program = self._assembled(case, {})
        fixed = {c.args[0]: c.args[1] for c in case.guards if isinstance(c, Apply) and c.op == "=="}
        known = {d: n for d in case.signature.dimensions if isinstance(n := fixed.get(d), int)}
        return self._assembled(case, known) if known else program

    def _assembled(self, case: Case, known: Mapping[str, int]) -> Program:
        from torch_tvm_ops.compiler.assemble import assemble
        from torch_tvm_ops.compiler.passes.hazards import InPlaceHazard

        from .lowering import Lowering

        not_in_place: set[str] = set()
        while True:
            graph = Lowering(self._steps, case, not_in_place, known).graph
            graph.conditions += self._assertions.items()
            try:
                program = assemble(graph, case, self._fast_math)
            except InPlaceHazard as hazard:
                if hazard.names <= not_in_place:
                    raise
                not_in_place |= hazard.names
                continue
            if names := ", ".join(sorted(not_in_place & self._steps.inputs.keys())):
                program.notes.append(
                    f"These cannot be updated in place, and are copied into at the end: {names}"
                )
            return program

    def independent_dimensions(self, case: Case) -> list[str]:
        """Those along which the slices are computed apart, and alike."""
        from torch_tvm_ops.compiler.passes.independence import is_independent

        from .lowering import Lowering

        graph = Lowering(self._steps, case, (), {}).graph
        return [dim for dim in case.signature.dimensions if is_independent(graph, dim)]


def trace(function: TracedFunction, request: Request) -> Member:
    flat = Flat(function.function, function.signature, request.leaves)

    def read(captured: Captured) -> tuple[Member, dict[str, Any]]:
        header, steps = captured.read(request)
        signature = header.signature(steps, request.leaves.structure, flat.groups, request.mutable)
        assertions = header.assertions(captured.stand_ins.shape_env)
        return member_of(signature, steps, assertions, function.settings), _pins(captured)

    member, pins = capture(request, flat, read, decompositions.table())
    _warn_of_pins(function, request.name, pins)
    return member


def member_of(
    signature: Signature, steps: Steps, assertions: Mapping[Expr, str], settings: Settings
) -> Member:
    return Member(signature, settings.finish(TraceRecipe(steps, assertions, settings.fast_math)))


def _pins(captured: Captured) -> dict[str, Any]:
    """For each line that needed a size or a scalar to have one value, which values those were."""
    pins: dict[str, Any] = defaultdict(tuple)
    for guard, line in captured.stand_ins.guards.lines.items():
        if getattr(guard, "rel_op", "") == "==" and line:
            pins[line] += tuple(side for side in guard.args if side.is_number)
    if captured.pinned_by:
        pins[captured.pinned_by] = repr(captured.stand_ins.examples)
    return pins


_pinned: "WeakKeyDictionary[TracedFunction, dict[str, set[Any]]]" = WeakKeyDictionary()


def _warn_of_pins(function: TracedFunction, name: str, pins: dict[str, Any]) -> None:
    seen = _pinned.setdefault(function, defaultdict(set))
    for line, values in pins.items():
        if values not in seen[line] and len(seen[line]) == PINS_BEFORE_WARNING - 1:
            warnings.warn(
                f"{name} has been built {PINS_BEFORE_WARNING} times, as this needs the value of a size or "
                f"a scalar, and each new value takes another build:\n  {line}\n"
                "Use torch's operators on it, or name its parameter in `specialize` if that is as meant.",
                stacklevel=2,
            )
        seen[line].add(values)
