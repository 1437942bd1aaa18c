"""Scans down the columns of a wide tensor: a block takes a strip of them, tile by tile.

In a tile, each thread scans a run of its columns in registers, and the threads above it pass their
totals down. `carries` has the total of the tiles before.
"""

import itertools

from torch_tvm_ops.compiler.codegen.columns import Columns, Strip
from torch_tvm_ops.compiler.codegen.context import MULTIPROCESSORS, Context, Declined, power_of_two, shown
from torch_tvm_ops.compiler.codegen.kernel import Kernel, Variable
from torch_tvm_ops.compiler.codegen.lanes import accesses, is_unit_stride, load_chunks
from torch_tvm_ops.compiler.codegen.running import Running
from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.tensor import Scan
from torch_tvm_ops.compiler.passes.fusion import AFFINE, Group

THREADS = 256
ELEMENTS = 32  # for each thread
ENOUGH_BLOCKS = MULTIPROCESSORS * 4
ENOUGH_COLUMNS = 256


def plan(context: Context, group: Group) -> Group | Declined | None:
    if not isinstance(group.leader, Scan):
        return None
    if any(is_unit_stride(offset, group.axes[1]) for _, offset, _ in accesses(group)):
        return None
    if not context.at_most(ENOUGH_COLUMNS, count := group.extents[0]):
        return Declined(f"it needs {ENOUGH_COLUMNS} columns to fill the GPU, and there are {shown(count)}")
    return group


def schedule(context: Context, group: Group) -> list[Kernel]:
    columns = Columns.of(context, group)
    group, width, length = columns.group, columns.width, columns.length
    (step,) = group.with_role("scan")
    running = Running.of(step)
    context.notes += running.notes
    # A recurrence has two registers for each element.
    elements = context.tuned("column_scan.elements", 32, 8, 16) if step.kind == AFFINE else ELEMENTS
    unroll, empty = min(max(elements // width, 2), 16), running.empty
    # The widest strip that still fills the chip, and no narrower than whole sectors of memory.
    widest = index.maximum(index.ceildiv(columns.vectors, ENOUGH_BLOCKS), 4 if width > 1 else 16)
    down = power_of_two(index.ceildiv(length, unroll), index.div(THREADS, power_of_two(widest, THREADS)))
    across = index.div(THREADS, down)

    kernel = Kernel(context, "column_scan")
    block, thread = kernel.launch(index.ceildiv(columns.vectors, across), THREADS)
    strip = Strip(kernel, columns, block, thread, across)
    carries, total = [Variable(kernel, empty) for _ in range(width)], Variable(kernel, empty)
    with kernel.loop(index.ceildiv(length, index.mul(down, unroll))) as turn:
        first = kernel.position(index.mul(index.add(index.mul(turn, down), strip.depth), unroll))
        chunks = [strip.lanes(index.add(first, i)) for i in range(unroll)]
        inputs = load_chunks(kernel, [step], chunks)[step.result]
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
