"""Reductions of rows too long for registers, and of whole tensors: threads loop along the row.

Few rows are split among blocks, so that the chip is full.
"""

from torch_tvm_ops.compiler.codegen import online, partials
from torch_tvm_ops.compiler.codegen.columns import reduces_columns
from torch_tvm_ops.compiler.codegen.context import MULTIPROCESSORS, Context, Declined, either, power_of_two
from torch_tvm_ops.compiler.codegen.edges import PeeledRows
from torch_tvm_ops.compiler.codegen.kernel import Kernel
from torch_tvm_ops.compiler.codegen.lanes import load_chunks
from torch_tvm_ops.compiler.codegen.rows import Rows, launch_rows
from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.index import ONE
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.tensor import Reduce
from torch_tvm_ops.compiler.passes.fusion import Group, Step, neutral

THREADS = 256
UNROLL = 4
ENOUGH_BLOCKS = MULTIPROCESSORS * 16
ONE_WAVE_VECTORS = 2**22  # Up to here a second wave of blocks costs more than it evens out.


def plan(context: Context, group: Group) -> Group | Declined | None:
    if not isinstance(group.leader, Reduce) or reduces_columns(group):
        return None
    return online.obstacle(group) or group


def schedule(context: Context, group: Group) -> list[Kernel]:
    group, rebasers = online.prepare(online.narrow_positions(context, group))
    return _kernels(context, PeeledRows.where_clipped(Rows.of(context, group)), rebasers, may_split=True)


def _threads(context: Context, rows: Rows, unroll: int, may_split: bool) -> Node:
    """For a row. A constant spares them the divisions that find their place, and the branches of
    `row_reduce`, which are much of a short kernel. So a row gets a whole block unless it may be one
    of many short ones, as partial results are."""
    if rows.count is ONE or (may_split and context.at_most(THREADS, rows.vectors)):
        return index.of(THREADS)
    return index.maximum(power_of_two(index.ceildiv(rows.vectors, unroll), THREADS), rows.least_threads)


def _kernels(context: Context, rows: Rows, rebasers: online.Rebasers, may_split: bool) -> list[Kernel]:
    group, steps = rows.group, rows.group.with_role("reduce")
    unroll = UNROLL
    if may_split:
        unroll = context.tuned("long_reduction.unroll", UNROLL, 2, 8) * (2 if rows.width == 1 else 1)
    threads = _threads(context, rows, unroll, may_split)
    stride = index.mul(threads, unroll)
    splits = ONE
    if may_split and not context.at_most(ENOUGH_BLOCKS, rows.count):
        is_small = index.host("<=", index.mul(rows.count, rows.vectors), ONE_WAVE_VECTORS)
        blocks = either(is_small, ENOUGH_BLOCKS // 2, ENOUGH_BLOCKS)
        wanted = index.ceildiv(blocks, index.maximum(rows.count, 1))
        splits = index.maximum(index.minimum(wanted, index.ceildiv(rows.vectors, stride)), 1)

    kernel = Kernel(context, "long_row")
    unit, number = launch_rows(kernel, index.mul(rows.count, splits), threads, THREADS)
    row, split = index.divmod_(unit, splits)
    is_row, row = index.less(row, rows.count), kernel.position(row, rows.count)
    totals = partials.Totals(kernel, steps, rebasers)
    if edges := rows.edges(
        kernel, row, is_row, kernel.position(index.add(index.mul(split, threads), number))
    ):
        totals.include(edges, load_chunks(kernel, steps, edges))
    # A turn has enough loads in flight. Copies of it would only be more code to fetch.
    with kernel.loop(index.ceildiv(rows.vectors, index.mul(stride, splits)), may_unroll=False) as turn:
        first = kernel.position(
            index.add(index.mul(index.add(index.mul(turn, splits), split), stride), number)
        )
        chunks = [
            rows.lanes(kernel, row, is_row, index.add(first, index.mul(threads, i)), i == 0)
            for i in range(unroll)
        ]
        totals.include(chunks, load_chunks(kernel, steps, chunks))

    def over_threads(step: Step, own: Node, state: online.State) -> Node:
        helper = f"tto::row_reduce<{partials.combiner(step)}, {len(state)}, 0>"
        return kernel.call(helper, own.dtype, own, neutral(step), threads)

    results = totals.update(over_threads)
    writer = rows.single(kernel, row, is_row, index.equal(number, 0))
    if splits is ONE:
        kernel.known.update({result: kernel.value(value) for result, value in results.items()})
        writer.finish(group.steps)
        return [kernel]
    buffers = {step.tensor: partials.buffer(step, splits, rows.count) for step in steps}
    for step in steps:
        kernel.write(
            buffers[step.tensor], unit, scalar.cast(results[step.result], neutral(step).dtype), writer.active
        )
    rest = partials.remainder(group, rebasers, buffers, splits, by_row=True)
    return [kernel, *_kernels(context, Rows(rest, 1, index.ZERO), rebasers, may_split=False)]
