"""Reductions of rows too long for registers, and of whole tensors: threads loop along the row.

Few rows are split among blocks, so that the chip is full.
"""

from ..graph import index, scalar
from ..graph.fusion import Group, neutral
from ..graph.index import ONE
from . import partials
from .context import MULTIPROCESSORS, Context, power_of_two
from .kernel import Kernel, Variable
from .lanes import combine, start_loads
from .rows import Rows, launch_rows

THREADS = 256
UNROLL = 4
ENOUGH_BLOCKS = MULTIPROCESSORS * 16


def schedule(context: Context, group: Group, may_split: bool = True) -> list[Kernel]:
    rows = Rows.of(context, group) if may_split else Rows(group, 1, index.ZERO)
    group, steps = rows.group, rows.group.with_role("reduce")
    unroll = UNROLL if rows.width > 1 else 2 * UNROLL
    threads = power_of_two(index.ceildiv(rows.vectors, unroll), THREADS)
    stride = index.mul(threads, unroll)
    splits = ONE
    if may_split and not context.at_most(ENOUGH_BLOCKS, rows.count):
        wanted = index.ceildiv(ENOUGH_BLOCKS, index.maximum(rows.count, 1))
        splits = index.maximum(index.minimum(wanted, index.ceildiv(rows.vectors, stride)), 1)

    kernel = Kernel(context, "long_row")
    unit, number = launch_rows(kernel, index.mul(rows.count, splits), threads, THREADS)
    row, split = index.divmod_(unit, splits)
    is_row, row = index.less(row, rows.count), kernel.position(row, rows.count)
    totals = [Variable(kernel, neutral(step)) for step in steps]
    with kernel.loop(index.ceildiv(rows.vectors, index.mul(stride, splits))) as turn:
        first = kernel.position(index.add(index.mul(index.add(index.mul(turn, splits), split), stride), number))
        chunks = [rows.lanes(kernel, row, is_row, index.add(first, index.mul(threads, i)), i == 0) for i in range(unroll)]
        parts = [[lanes.fold(step, lanes.expand(step.value), neutral(step)) for lanes in chunks] for step in steps]
        start_loads(kernel, (part for each in parts for part in each))
        for step, total, each in zip(steps, totals, parts, strict=True):
            total.set(scalar.apply(step.kind, total.get(), combine(step.kind, each)))

    writer = rows.single(kernel, row, is_row, index.equal(number, 0))
    buffers = {step.tensor: partials.buffer(step, splits, rows.count) for step in steps}
    for position, (step, total) in enumerate(zip(steps, totals, strict=True)):
        helper = f"tto::row_reduce<{partials.combiner(step)}, {position}, 0>"
        value = kernel.call(helper, neutral(step).dtype, total.get(), neutral(step), threads)
        if splits is ONE:
            kernel.known[step.result] = kernel.value(scalar.cast(value, step.tensor.dtype))
        else:
            kernel.write(buffers[step.tensor], unit, value, writer.active)
    if splits is ONE:
        writer.finish(group.steps)
        return [kernel]
    return [kernel, *schedule(context, partials.remainder(group, buffers, splits, by_row=True), False)]
