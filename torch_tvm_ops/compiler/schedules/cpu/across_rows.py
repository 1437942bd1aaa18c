"""Reductions and scans on the CPU whose rows are neighbours in memory, as down a matrix's columns.

A task takes a strip of rows, with each one's total in an array on the stack, and each lane has a row of its
own. It takes a few steps down at a time, all along the strip, so that memory is read in long runs. Where
neighbouring rows are far apart, as for a scan along a contiguous row, it does the same with a few scalars,
whose chains then overlap.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch_tvm_ops.compiler.codegen.columns import reduces_columns
from torch_tvm_ops.compiler.codegen.context import Context, Declined
from torch_tvm_ops.compiler.codegen.cpu.code import Code, Placement
from torch_tvm_ops.compiler.codegen.cpu.llvm import Variable
from torch_tvm_ops.compiler.codegen.cpu.nest import Nest, piece, tasks, width_for
from torch_tvm_ops.compiler.codegen.cpu.reductions import Parts, chain_dtype, identity, objection, total_dtype
from torch_tvm_ops.compiler.codegen.cpu.stash import Stash
from torch_tvm_ops.compiler.codegen.kernel import Kernel
from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.index import ZERO
from torch_tvm_ops.compiler.ir.node import Node, substitute
from torch_tvm_ops.compiler.ir.tensor import Scan, Tensor
from torch_tvm_ops.compiler.passes.fusion import AFFINE, Group, Step
from torch_tvm_ops.compiler.passes.inlining import read

STRIP, SCALAR_STRIP = 512, 4
DEPTH, SCALAR_DEPTH = 8, 64  # steps down at a time
_Loop = Callable[[Callable[[Placement], None]], None]  # It calls its argument inside the loop.


def plan(context: Context, group: Group) -> Group | Declined | None:
    if not isinstance(group.leader, Scan) and not reduces_columns(group):
        return None
    return objection(context, group, index.ceildiv(group.extents[0], STRIP)) or group


def schedule(context: Context, group: Group) -> list[Kernel]:
    return kernels(context, Nest.of(group))


def kernels(context: Context, nest: Nest, may_split: bool = True) -> list[Kernel]:
    *outer, last = nest.with_last(nest.rows)
    width = 1 if nest.scattered(last) > nest.scattered(nest.columns[-1]) else width_for(context, last, False)
    size, code = SCALAR_STRIP if width == 1 else STRIP, Code(context, "columns")
    extents = [*map(index.extent, outer), index.ceildiv(index.extent(last), size)]
    parts = Parts.of(context, nest, index.product(extents)) if may_split else None
    first, *others = map(index.extent, nest.columns)
    work = index.mul(
        index.minimum(index.extent(last), size), parts.size if parts else first, *others, nest.work
    )
    with tasks(code, [parts.count if parts else 1, *extents], work) as (part, *places, number):
        down = piece(code, part, parts.size, first) if parts else (ZERO, first)
        span = piece(code, number, size, index.extent(last))
        strip = _Strip(code, nest, dict(zip(outer, places, strict=True)), last, span, width, size, down)
        stash = Stash.of(context, code, nest, may_use_stack=False)
        for steps in nest.passes():
            strip.reduce(steps, stash)
        if parts:
            strip.leave_totals(parts, part)
        else:
            strip.along(lambda at, _: code.finish(nest.with_role("reduce", "row"), at))
            strip.finish(stash)
    return [code.to_kernel(), *(kernels(context, parts.combination(nest), may_split=False) if parts else ())]


@dataclass
class _Strip:
    code: Code
    nest: Nest
    outer: Placement
    axis: Node
    span: tuple[Node, Node]  # along that axis
    width: int
    size: int
    down: tuple[Node, Node]  # along the first column axis

    def __post_init__(self) -> None:
        self._totals: dict[Node, Tensor] = {}  # by the steps' results

    def along(self, body: Callable[[Placement, Node], None]) -> None:
        """`body` is given the rows and their totals, and their place in the strip."""

        def placed(position: Node) -> None:
            slot = index.sub(position, self.span[0])
            totals = {result: scalar.cast(read(t, slot), result.dtype) for result, t in self._totals.items()}
            body({**self.outer, self.axis: position, **totals}, slot)

        self.code.sweep(*self.span, self.width, placed)

    def _start(self, steps: list[Step], first: Callable[[Step], Node]) -> list[Tensor]:
        arrays = [self.code.local(first(step).dtype, self.size) for step in steps]

        def fill(_: Placement, slot: Node) -> None:
            for step, array in zip(steps, arrays, strict=True):
                self.code.write(array, slot, self.code.bits_of(first(step)))

        self.along(fill)
        return arrays

    def _descend(self, body: Callable[[Node, _Loop], None]) -> None:
        """for each few steps down:
        for each vector along the strip:
            body(its place in the strip, the loop over those steps)
        """
        code, (*others, inner) = self.code, self.nest.columns
        spans = [self.down, *((ZERO, index.extent(axis)) for axis in self.nest.columns[1:])]
        (start, stop), depth = spans.pop(), SCALAR_DEPTH if self.width == 1 else DEPTH
        with code.spanned(others, spans) as outside, code.pieces(start, stop, depth) as steps:

            def few(at: Placement, slot: Node) -> None:
                def loop(each: Callable[[Placement], None]) -> None:
                    with code.count(*steps) as column:
                        if self.nest.group.is_reversed:
                            column = code.position(code.value(index.sub(index.sub(stop, 1), column)))
                        each({**at, **outside, inner: column})

                body(slot, loop)

            self.along(few)

    def reduce(self, steps: list[Step], stash: Stash | None) -> None:
        code, arrays = self.code, self._start(steps, lambda step: identity(step, total_dtype(step)))

        def body(slot: Node, loop: _Loop) -> None:
            chains = [
                Variable(code, code.spread(code.value(identity(s, chain_dtype(s))), self.width))
                for s in steps
            ]

            def each(at: Placement) -> None:
                for step, chain in zip(steps, chains, strict=True):
                    value = scalar.cast(substitute(step.value, at), dtype := chain_dtype(step))
                    chain.set(code.operation(step.kind, dtype, chain.get(), code.value(value)))
                if stash:
                    stash.keep(code, steps, at)

            loop(each)
            for step, chain, array in zip(steps, chains, arrays, strict=True):
                more = code.cast(chain.get(), chain_dtype(step), array.dtype)
                code.write(
                    array, slot, code.operation(step.kind, array.dtype, code.bits_at(array, slot), more)
                )

        self._descend(body)
        self._totals |= {step.result: array for step, array in zip(steps, arrays, strict=True)}

    def leave_totals(self, parts: Parts, part: Node) -> None:
        def body(at: Placement, slot: Node) -> None:
            offset = substitute(parts.offset(self.nest, part), at)
            for result, array in self._totals.items():
                self.code.write(parts.totals[result.attr], offset, self.code.bits_at(array, slot))

        self.along(body)

    def finish(self, stash: Stash | None) -> None:
        """The scans, and what has a value for each row and column."""
        code, scans = self.code, self.nest.with_role("scan")
        if not self.nest.with_role("scan", "element"):
            return
        arrays = self._start(
            scans, lambda s: scalar.const(0, "float32") if s.kind == AFFINE else identity(s, total_dtype(s))
        )

        def body(slot: Node, loop: _Loop) -> None:
            totals = [Variable(code, code.bits_at(array, slot)) for array in arrays]

            def each(at: Placement) -> None:
                results = {}
                for step, total, array in zip(scans, totals, arrays, strict=True):
                    after = _advanced(
                        step, code.capture(total.get(), array.dtype), substitute(step.value, at)
                    )
                    total.set(code.value(after))
                    results[step.result] = scalar.cast(after, step.tensor.dtype)
                code.finish(
                    self.nest.with_role("scan", "element"),
                    {**(stash.recalled(at) if stash else at), **results},
                )

            loop(each)
            for total, array in zip(totals, arrays, strict=True):
                code.write(array, slot, total.get())

        self._descend(body)


def _advanced(step: Step, total: Node, value: Node) -> Node:
    if step.kind == AFFINE:
        factor, term = value.args
        return scalar.apply("add", scalar.apply("mul", factor, total), term)
    return scalar.apply(step.reduction, total, scalar.cast(value, total.dtype))
