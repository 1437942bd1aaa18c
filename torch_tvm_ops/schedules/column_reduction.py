"""Reductions whose outputs are neighbours in memory: threads lie across them, and loop down.

Few outputs are split among blocks, so that the chip is full.
"""

from ..graph import index, scalar
from ..graph.fusion import Group, neutral
from ..graph.index import ONE
from ..graph.tensor import Reduce
from . import partials
from .context import MULTIPROCESSORS, Context, either, power_of_two
from .kernel import Kernel, Variable
from .lanes import Lanes, align, combine, is_unit_stride, new_lane, start_loads, vector_width

THREADS = 256
ACROSS = 32
UNROLL = 4
ENOUGH_BLOCKS = MULTIPROCESSORS * 6  # These all run at once, with up to 40 registers a thread.
FEW_TURNS = 8  # These take less time than a second kernel.
CACHED = 2**20  # vectors
SMALL_WINDOW = 32


def applies(group: Group) -> bool:
    row, column = group.axes
    offsets = [read.args[0] for read in group.reads() if read.varies_with(column)]
    if group.extents[0] is ONE:
        return False
    if any(not index.sub(offset, column).varies_with(column) for offset in offsets):
        return (
            any(is_unit_stride(offset, row) for offset in offsets)
            and len(offsets) > 1
            and _is_contraction(group)
        )
    assert isinstance(group.leader, Reduce)
    window = index.static(group.leader.over[-1].args[0]) if group.leader.over else 1
    is_long = window is None or window >= SMALL_WINDOW
    return not (is_long and any(is_unit_stride(offset, column) for offset in offsets))


def _is_contraction(group: Group) -> bool:
    """As in a matrix product: no input has an element for each point."""
    return all(read.attr.size is not index.product(group.extents) for read in group.reads())


def schedule(context: Context, group: Group, may_split: bool = True) -> list[Kernel]:
    width = vector_width(group, group.axes[0]) if may_split else 1
    group = align(context, group, width, lambda bare, at: {bare.axes[0]: at}, whole=[0])
    (row_axis, column_axis), (count, length) = group.axes, group.extents
    width = width if index.exact_quotient(count, width) else 1
    steps, vectors = group.with_role("reduce"), index.ceildiv(count, width)
    unroll = UNROLL if width > 1 else 2 * UNROLL
    # Small inputs and partial results are cached, so they go for depth and not for wide lines.
    is_small = index.host("<=", index.mul(vectors, length), CACHED) if may_split else ONE
    widest = power_of_two(vectors, either(is_small, ACROSS // 4, ACROSS))
    down = power_of_two(index.ceildiv(length, unroll), index.div(THREADS, widest))
    across = index.div(THREADS, down)
    blocks, stride = index.ceildiv(vectors, across), index.mul(down, unroll)
    turns, splits = index.ceildiv(length, stride), ONE
    if may_split and not context.at_most(
        index.minimum(index.sub(turns, FEW_TURNS), index.sub(ENOUGH_BLOCKS, blocks)), 0
    ):
        wanted = index.div(ENOUGH_BLOCKS, index.maximum(blocks, 1))
        splits = index.maximum(index.minimum(wanted, index.ceildiv(turns, 2)), 1)

    kernel = Kernel(context, "column")
    block, thread = kernel.launch(index.mul(blocks, splits), THREADS)
    (split, block), (depth, number) = index.divmod_(block, blocks), index.divmod_(thread, across)
    vector, lane = kernel.position(index.add(index.mul(block, across), number)), new_lane(width)
    row, is_row = index.add(index.mul(vector, width), lane), index.less(vector, vectors)
    totals = [[Variable(kernel, neutral(step)) for _ in range(width)] for step in steps]
    with kernel.loop(index.ceildiv(turns, splits)) as turn:
        first = kernel.position(
            index.add(index.mul(index.add(index.mul(turn, splits), split), stride), depth)
        )
        chunks = []
        for chunk in range(unroll):
            column = index.add(first, index.mul(down, chunk))
            active = scalar.all_of(is_row, index.less(column, length))
            chunks.append(Lanes(kernel, width, lane, {row_axis: row, column_axis: column}, active))
        values = [[lanes.expand(step.value) for lanes in chunks] for step in steps]
        start_loads(kernel, (value for each in values for chunk_values in each for value in chunk_values))
        for step, step_totals, each in zip(steps, totals, values, strict=True):
            for i, total in enumerate(step_totals):
                parts = [
                    lanes.fold(step, [v[i]], neutral(step)) for lanes, v in zip(chunks, each, strict=True)
                ]
                total.set(scalar.apply(step.kind, total.get(), combine(step.kind, parts)))

    writer = Lanes(kernel, width, lane, {row_axis: row}, scalar.all_of(is_row, index.equal(depth, 0)))
    buffers = {step.tensor: partials.buffer(step, splits, count) for step in steps}
    results = {}
    for step, step_totals in zip(steps, totals, strict=True):
        helper = f"tto::column_reduce<{partials.combiner(step)}>"
        reduced = [kernel.call(helper, neutral(step).dtype, total.get(), across) for total in step_totals]
        results[step.result] = [scalar.cast(value, step.tensor.dtype) for value in reduced]
        if splits is not ONE:
            writer.store(
                buffers[step.tensor], partials.offset(row_axis, count, split, splits, False), reduced
            )
    if splits is ONE:
        writer.finish(group.steps, results)
        return [kernel]
    return [kernel, *schedule(context, partials.remainder(group, buffers, splits, by_row=False), False)]
