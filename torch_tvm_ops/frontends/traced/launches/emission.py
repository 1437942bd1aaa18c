"""The host code of a launch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch_tvm_ops.builder.program import Program, c_double
from torch_tvm_ops.compiler.assemble import KernelFailed
from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.tensor import Input, View
from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.frontends.launch import Original, Passed
from torch_tvm_ops.frontends.traced.steps import Number, Step
from torch_tvm_ops.frontends.triton import triton_kernels
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.dtypes import DTYPES
from torch_tvm_ops.spec.expr import Expr

from .addresses import ALIGNMENT
from .choices import choice_of
from .launch import Candidate, Pointer, Slot, formula_of, launch_of


class Redirection(NamedTuple):
    """What a launch loads from in the place of a root: see triton/out_of_place.py."""

    view: int  # It comes after those of the roots.
    jumps: list[tuple[Expr, Expr]]


def emit(
    step: Step,
    roots: Sequence[View],
    redirections: Mapping[int, Redirection],
    program: Program,
    addresses: Sequence[str],
) -> None:
    """With the configuration that a tuner asks for, or else the first that fits the GPU."""
    launch, case = launch_of(step.arguments), program.case
    chosen = case.settings.get(choice_of(step))
    failures = []
    for candidate in launch.candidates if chosen is None else [launch.candidates[chosen]]:
        try:
            _Arguments(program, step.arguments["numbers"], roots, redirections, addresses).launch(candidate)
        except CompileError as error:
            failures.append(error)
            continue
        if len(launch.candidates) > 1:
            case.choices[choice_of(step)] = tuple(range(len(launch.candidates)))
            program.notes.append(f"{candidate.kernel.__name__} runs with {candidate.configuration}")
        return
    raise KernelFailed(f"{failures[0]}\n  {step.arguments['line']}") from failures[0].__cause__


class _Arguments:
    def __init__(
        self,
        program: Program,
        numbers: Sequence[Any],
        roots: Sequence[View],
        redirections: Mapping[int, Redirection],
        addresses: Sequence[str],
    ) -> None:
        self._redirections = redirections
        self._program, self._numbers, self._roots, self._addresses = program, numbers, roots, addresses

    def launch(self, candidate: Candidate) -> None:
        grid = [self._program.local(formula_of(self._numbers, size)) for size in candidate.grid]
        passed = candidate.arguments(self._passed)
        triton_kernels.launch_kernel(
            self._program, candidate.kernel, passed, candidate.constants, candidate.options, grid
        )

    def _value(self, item: Any) -> Any:
        return self._numbers[item.position] if isinstance(item, Slot) else item

    def _passed(self, name: str, item: Any) -> Passed:
        program, label = self._program, repr(name)
        if isinstance(item, Pointer):
            return self._pointer(label, item)
        if isinstance(value := self._value(item), float | bool):
            code = c_double(value) if isinstance(value, float) else str(int(value))
            return Passed(label, type(value).__name__, code, known=value)
        if isinstance(value, Number) and value.kind is float:
            return Passed(label, "float", program.real(value.formula))
        return Passed(label, "int", program.local(formula := formula_of(self._numbers, item)), source=formula)

    def _pointer(self, label: str, pointer: Pointer) -> Passed:
        root = self._roots[pointer.root]
        start = expr.apply("*", index.to_expr(root.offset), DTYPES[root.base.dtype].size)
        offset = expr.apply("+", start, formula_of(self._numbers, pointer.offset))
        owner, address = root.base.first_owner, offset
        if isinstance(owner, Input) and owner.strides is not None:
            address = expr.apply("+", expr.address_symbol(owner.name), offset)
        is_aligned = self._program.case.holds(expr.apply("==", expr.apply("%", address, ALIGNMENT), 0))
        code = f"((char*){self._addresses[pointer.root]} + {self._program.local(offset)})"
        passed = Passed(label, "tensor", code, pointer.dtype, is_aligned=is_aligned)
        if (redirection := self._redirections.get(pointer.root)) is None:
            return passed
        original = self._pointer(label, replace(pointer, root=redirection.view))
        jumps = tuple(
            (self._program.local(run), self._program.local(jump)) for run, jump in redirection.jumps
        )
        return replace(passed, loads_from=Original(original, jumps))
