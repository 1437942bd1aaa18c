"""Reductions whose outputs are neighbours in memory: threads lie across them, and loop down.

Few outputs are split among blocks, so that the chip is full.
"""

from torch_tvm_ops.compiler.codegen import online, partials
from torch_tvm_ops.compiler.codegen.columns import Columns, Strip, reduces_columns
from torch_tvm_ops.compiler.codegen.context import MULTIPROCESSORS, Context, Declined, either, power_of_two
from torch_tvm_ops.compiler.codegen.kernel import Kernel
from torch_tvm_ops.compiler.codegen.lanes import load_chunks
from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.index import ONE
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.passes.fusion import Group, Step, neutral

THREADS = 256
ACROSS = 32
SECTOR = 8  # columns: a narrower strip would leave part of each 32 bytes that it fetches unused
UNROLL = 4
FEW_TURNS = 8  # These take less time than a second kernel.
CACHED = 2**20  # vectors


def plan(context: Context, group: Group) -> Group | Declined | None:
    return (online.obstacle(group) or group) if reduces_columns(group) else None


def schedule(context: Context, group: Group) -> list[Kernel]:
    group, rebasers = online.prepare(online.narrow_positions(context, group))
    return _kernels(context, Columns.of(context, group), rebasers, may_split=True)


def combine_partials(context: Context, remainder: Group, rebasers: online.Rebasers) -> list[Kernel]:
    """The second kernel of a reduction whose first left a row of partial results for each split."""
    return _kernels(context, Columns(remainder, 1), rebasers, may_split=False)


def _resident_blocks(totals: int) -> int:
    """How many run at once, when each thread keeps this many totals. One more would start a second wave."""
    registers = 24 + 3 * totals  # about what ptxas takes
    return MULTIPROCESSORS * max(1, min(6, 65536 // (THREADS * registers)))


def _kernels(context: Context, columns: Columns, rebasers: online.Rebasers, may_split: bool) -> list[Kernel]:
    group, width, count, length = columns.group, columns.width, columns.count, columns.length
    steps, vectors = group.with_role("reduce"), columns.vectors
    unroll = UNROLL if width > 1 else 2 * UNROLL
    # Small inputs and partial results are cached, so they go for depth and many blocks, not for wide lines.
    is_small = index.host("<=", index.mul(vectors, length), CACHED) if may_split else ONE
    sector = max(SECTOR // width, 2)
    filling = power_of_two(index.maximum(index.ceildiv(vectors, MULTIPROCESSORS), sector), ACROSS // 4)
    widest = power_of_two(vectors, index.maximum(filling, either(is_small, 1, ACROSS)))
    down = power_of_two(index.ceildiv(length, unroll), index.div(THREADS, widest))
    across = index.div(THREADS, down)
    blocks, stride = index.ceildiv(vectors, across), index.mul(down, unroll)
    turns, splits = index.ceildiv(length, stride), ONE
    enough = _resident_blocks(len(steps) * width)
    if may_split and not context.at_most(
        index.minimum(index.sub(turns, FEW_TURNS), index.sub(enough, blocks)), 0
    ):
        wanted = index.div(enough, index.maximum(blocks, 1))
        splits = index.maximum(index.minimum(wanted, index.ceildiv(turns, 2)), 1)

    kernel = Kernel(context, "column")
    block, thread = kernel.launch(index.mul(blocks, splits), THREADS)
    split, block = index.divmod_(block, blocks)
    strip = Strip(kernel, columns, block, thread, across)
    totals = [partials.Totals(kernel, steps, rebasers) for _ in range(width)]
    with kernel.loop(index.ceildiv(turns, splits)) as turn:
        first = kernel.position(
            index.add(index.mul(index.add(index.mul(turn, splits), split), stride), strip.depth)
        )
        chunks = [strip.lanes(index.add(first, index.mul(down, chunk))) for chunk in range(unroll)]
        loaded = load_chunks(kernel, steps, chunks)
        for lane, lane_totals in enumerate(totals):
            lane_totals.include(chunks, loaded, lane)

    def over_threads(step: Step, own: Node, _: online.State) -> Node:
        helper = f"tto::column_reduce<{partials.combiner(step)}, {int(bool(rebasers))}>"
        return kernel.call(helper, own.dtype, own, across)

    states = [lane_totals.update(over_threads) for lane_totals in totals]
    results = {step.result: [state[step.result] for state in states] for step in steps}
    writer = strip.writer()
    if splits is ONE:
        writer.finish(group.steps, results)
        return [kernel]
    buffers = {step.tensor: partials.buffer(step, splits, count) for step in steps}
    for step in steps:
        parts = [scalar.cast(value, neutral(step).dtype) for value in results[step.result]]
        writer.store(buffers[step.tensor], partials.offset(group.axes[0], count, split, splits, False), parts)
    rest = partials.remainder(group, rebasers, buffers, splits, by_row=False)
    return [kernel, *combine_partials(context, rest, rebasers)]
