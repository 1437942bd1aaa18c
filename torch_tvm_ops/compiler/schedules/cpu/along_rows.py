"""Reductions on the CPU along contiguous rows. A task takes a row, which stays in the cache from one pass
over it to the next. Each lane has a chain of its own, and those are combined at the end of a block."""

from torch_tvm_ops.compiler.codegen.columns import reduces_columns
from torch_tvm_ops.compiler.codegen.context import Context, Declined
from torch_tvm_ops.compiler.codegen.cpu.code import Code, Placement, Span
from torch_tvm_ops.compiler.codegen.cpu.llvm import Value, Variable
from torch_tvm_ops.compiler.codegen.cpu.nest import Nest, piece, tasks, width_for
from torch_tvm_ops.compiler.codegen.cpu.reductions import Parts, chain_dtype, identity, objection, total_dtype
from torch_tvm_ops.compiler.codegen.cpu.stash import Stash
from torch_tvm_ops.compiler.codegen.kernel import Kernel
from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.index import ZERO
from torch_tvm_ops.compiler.ir.node import Node, substitute
from torch_tvm_ops.compiler.ir.tensor import Reduce
from torch_tvm_ops.compiler.passes.contractions import extent_of
from torch_tvm_ops.compiler.passes.fusion import Group, Step

from . import across_rows

BLOCK = 1024  # elements, after which the lanes' chains are combined, and so stay short
SHORT_ROW = 64  # Up to here, a loop over blocks would be much of a row's cost.


def plan(context: Context, group: Group) -> Group | Declined | None:
    if not isinstance(group.leader, Reduce) or reduces_columns(group):
        return None
    return objection(context, group, group.extents[0]) or group


def schedule(context: Context, group: Group) -> list[Kernel]:
    nest, code = Nest.of(group), Code(context, "rows")
    nest.columns = nest.with_last(nest.columns)
    width, parts = width_for(context, nest.columns[-1], False), Parts.of(context, nest, extent_of(nest.rows))
    first, *others = map(index.extent, nest.columns)
    work = index.mul(parts.size if parts else first, *others, nest.work)
    with tasks(code, [parts.count if parts else 1, *map(index.extent, nest.rows)], work) as (part, *places):
        spans = [
            piece(code, part, parts.size, first) if parts else (ZERO, first),
            *((ZERO, n) for n in others),
        ]
        at = dict(zip(nest.rows, places, strict=True))
        stash = Stash.of(context, code, nest, may_use_stack=True)
        for steps in nest.passes():
            for step, total in zip(steps, _totals(code, nest, steps, at, spans, width, stash), strict=True):
                if parts:
                    code.write(parts.totals[step.tensor], substitute(parts.offset(nest, part), at), total)
                at[step.result] = code.capture(
                    code.cast(total, total_dtype(step), step.tensor.dtype), step.tensor.dtype
                )
        if not parts:
            code.finish(nest.with_role("reduce", "row"), at)
        if elements := nest.with_role("element"):
            with code.spanned(nest.columns[:-1], spans[:-1]) as outside:

                def body(position: Node) -> None:
                    here = at | outside | {nest.columns[-1]: position}
                    code.finish(elements, stash.recalled(here) if stash else here)

                code.sweep(*spans[-1], width, body)
    return [
        code.to_kernel(),
        *(across_rows.kernels(context, parts.combination(nest), False) if parts else ()),
    ]


def _totals(
    code: Code,
    nest: Nest,
    steps: list[Step],
    at: Placement,
    spans: list[Span],
    width: int,
    stash: Stash | None,
) -> list[Value]:
    """One pass over the row."""
    *others, inner = nest.columns

    def of_block(outside: Placement, block: Span) -> list[Value]:
        empties = [code.spread(code.value(identity(step, chain_dtype(step))), width) for step in steps]
        chains = [Variable(code, empty) for empty in empties]

        def body(position: Node) -> None:
            here = {**at, **outside, inner: position}
            for step, chain, empty in zip(steps, chains, empties, strict=True):
                value = code.value(scalar.cast(substitute(step.value, here), chain_dtype(step)))
                value = value if (active := code.active()) is None else code.select(active, value, empty)
                chain.set(code.operation(step.kind, chain_dtype(step), chain.get(), value))
            if stash:
                stash.keep(code, steps, here)

        code.sweep(*block, width, body)
        return [
            code.cast(_combined(code, step, chain.get()), chain_dtype(step), total_dtype(step))
            for step, chain in zip(steps, chains, strict=True)
        ]

    if not others and code.kernel.context.at_most(index.extent(inner), SHORT_ROW):
        return of_block({}, spans[-1])
    totals = [Variable(code, code.value(identity(step, total_dtype(step)))) for step in steps]
    with code.spanned(others, spans[:-1]) as outside, code.pieces(*spans[-1], BLOCK) as block:
        for step, total, more in zip(steps, totals, of_block(outside, block), strict=True):
            total.set(code.operation(step.kind, total_dtype(step), total.get(), more))
    return [total.get() for total in totals]


def _combined(code: Code, step: Step, lanes: Value) -> Value:
    while (half := lanes.lanes // 2) > 0:
        halves = (code.shuffle(lanes, range(first, first + half)) for first in (0, half))
        lanes = code.operation(step.kind, chain_dtype(step), *halves)
    return lanes
