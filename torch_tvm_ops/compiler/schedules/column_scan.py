"""Scans down the columns of a wide tensor: a block takes a strip of them, tile by tile.

In a tile, each thread scans a run of its columns in registers, and the threads above it pass their
totals down. `carries` has the total of the tiles before.

A recurrence spends long on a tile, during which it loads nothing. So it prefetches the next one.
"""

import itertools

from torch_tvm_ops.compiler.codegen.columns import Columns, Strip
from torch_tvm_ops.compiler.codegen.context import MULTIPROCESSORS, Context, Declined, power_of_two, shown
from torch_tvm_ops.compiler.codegen.kernel import Kernel, Variable
from torch_tvm_ops.compiler.codegen.lanes import accesses, is_unit_stride, load_chunks, prefetch
from torch_tvm_ops.compiler.codegen.running import Running
from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.tensor import Scan
from torch_tvm_ops.compiler.passes.fusion import AFFINE, Group

THREADS = 256
ELEMENTS = 32  # for each thread
ENOUGH_BLOCKS = MULTIPROCESSORS * 4
ENOUGH_COLUMNS = 256
# A recurrence has two registers for each element, and a block passes maps down for each lane of a vector.
RECURRENCE_ELEMENTS = 16
RECURRENCE_VECTOR_BYTES = 4
SECTOR, LINE = 8, 32  # such vectors in 32 and in 128 bytes
RECURRENCE_THREADS = 2**15  # in all. Their prefetches keep memory busy, and more only pass more maps down.


def plan(context: Context, group: Group) -> Group | Declined | None:
    if not isinstance(group.leader, Scan):
        return None
    if any(is_unit_stride(offset, group.axes[1]) for _, offset, _ in accesses(group)):
        return None
    if not context.at_most(ENOUGH_COLUMNS, count := group.extents[0]):
        return Declined(f"it needs {ENOUGH_COLUMNS} columns to fill the GPU, and there are {shown(count)}")
    return group


def _block_for_totals(columns: Columns, unroll: int) -> tuple[Node, Node]:
    """A block's threads, and how many of them lie down a column."""
    # The widest strip that still fills the chip, and no narrower than whole sectors of memory.
    widest = index.maximum(index.ceildiv(columns.vectors, ENOUGH_BLOCKS), 4 if columns.width > 1 else 16)
    deepest = index.div(THREADS, power_of_two(widest, THREADS))
    return index.of(THREADS), power_of_two(index.ceildiv(columns.length, unroll), deepest)


def _block_for_recurrence(columns: Columns, unroll: int) -> tuple[Node, Node]:
    """The same, with no more threads down a column than it takes to keep memory busy."""
    vectors = index.maximum(columns.vectors, 1)
    # A strip is a cache line wide, or less if multiprocessors would be idle, or more if blocks abound.
    narrowest = power_of_two(index.maximum(index.ceildiv(vectors, MULTIPROCESSORS), SECTOR), LINE)
    across = power_of_two(index.maximum(index.ceildiv(vectors, ENOUGH_BLOCKS), narrowest), THREADS)
    wanted = index.maximum(index.ceildiv(RECURRENCE_THREADS, vectors), 2)
    runs = index.ceildiv(columns.length, unroll)
    down = power_of_two(index.minimum(wanted, runs), index.div(THREADS, across))
    return index.maximum(index.mul(across, down), 32), down


def schedule(context: Context, group: Group) -> list[Kernel]:
    if is_recurrence := group.with_role("scan")[0].kind == AFFINE:
        columns = Columns.of(context, group, RECURRENCE_VECTOR_BYTES)
        unroll = context.tuned("column_scan.elements", RECURRENCE_ELEMENTS, 8, 32) // columns.width
        threads, down = _block_for_recurrence(columns, unroll)
    else:
        columns = Columns.of(context, group)
        unroll = min(ELEMENTS // columns.width, 16)
        threads, down = _block_for_totals(columns, unroll)
    group, width, across = columns.group, columns.width, index.div(threads, down)
    (step,) = group.with_role("scan")
    running = Running.of(step)
    context.notes += running.notes
    empty, tile = running.empty, index.mul(down, unroll)

    kernel = Kernel(context, "column_scan")
    block, thread = kernel.launch(index.ceildiv(columns.vectors, across), threads, THREADS)
    strip = Strip(kernel, columns, block, thread, across)
    carries, total = [Variable(kernel, empty) for _ in range(width)], Variable(kernel, empty)
    with kernel.loop(index.ceildiv(columns.length, tile)) as turn:
        first = kernel.position(index.mul(index.add(index.mul(turn, down), strip.depth), unroll))
        chunks = [strip.lanes(index.add(first, i)) for i in range(unroll)]
        inputs = load_chunks(kernel, [step], chunks)[step.result]
        if is_recurrence:
            ahead = (strip.lanes(index.add(first, i, tile)) for i in range(unroll))
            prefetch(kernel, [value for lanes in ahead for value in lanes.expand(step.value)])
        results = []
        for i, carry in enumerate(carries):
            elements_of_column = (
                running.element(v[i], lanes.active) for lanes, v in zip(chunks, inputs, strict=True)
            )
            own = list(itertools.accumulate(elements_of_column, running.then))
            helper = f"tto::column_prefix<{running.combiner}>"
            above = kernel.call(helper, empty.dtype, total.address(), own[-1], empty, across)
            start = running.then(before := carry.get(), above)
            carry.set(running.then(before, total.get()))
            results.append([running.result(running.then(start, value)) for value in own])
        for lanes, values in zip(chunks, zip(*results, strict=True), strict=True):
            lanes.finish(group.steps, {step.result: values})
    return [kernel]
