"""Row reductions and all that surrounds them, in one kernel that reads each row once.

A row stays in registers from its load to its last use. Its threads are part of a warp, a block, or
from Hopper on a cluster of blocks. Their number is set at launch, so a few builds serve all widths.
"""

from dataclasses import dataclass, replace

from torch_tvm_ops.compiler.codegen import online, partials
from torch_tvm_ops.compiler.codegen.columns import reduces_columns
from torch_tvm_ops.compiler.codegen.context import (
    MULTIPROCESSORS,
    Context,
    Declined,
    row_threads,
    shown,
)
from torch_tvm_ops.compiler.codegen.edges import PeeledRows
from torch_tvm_ops.compiler.codegen.kernel import Kernel, Variable
from torch_tvm_ops.compiler.codegen.lanes import Lanes, combine, prefetch, start_loads
from torch_tvm_ops.compiler.codegen.rows import Rows, launch_rows
from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.index import ONE, ZERO
from torch_tvm_ops.compiler.ir.node import Node, substitute
from torch_tvm_ops.compiler.ir.tensor import Reduce, Tensor
from torch_tvm_ops.compiler.passes.fusion import Group, Step, neutral

from . import column_reduction

ELEMENTS = 32  # for each thread, over all the inputs that it holds
BLOCK = 512
SHORT_ROW = 16  # vectors
# An unaligned row up to this long goes element by element: in vectors, too much of it is edges.
SCALAR_ROW = 64
ONE_WAVE = MULTIPROCESSORS * 1024  # With fewer vectors than this, latency is all that counts.
MANY_REDUCTIONS = 4  # With so many, shuffles cost more than memory, so a short row gets fewer threads.
CLUSTER = 8
CLUSTER_BLOCK = 256  # Smaller blocks let one load while another on its multiprocessor computes.
ROWS_AHEAD = 32  # that a cluster prefetches. So many of the longest packed rows still stay in the L2 cache.
COLUMN_SLOTS = 8192  # elements of column sums that a multiprocessor keeps


@dataclass
class Layout:
    rows: Rows
    chunks: int  # vectors for each thread
    threads: Node
    max_block: int
    cluster: Node | None = None
    by_warps: bool = False  # Each warp has a run of the row, so its addresses differ by constants.
    is_packed: bool = False  # Halves stay two to a register, and are decoded for each use.
    rebasers: online.Rebasers | None = None  # With these, a cluster's blocks meet once for all reductions.

    def vector(self, number: Node, chunk: int) -> Node:
        """Which of the row's vectors a thread's chunk is."""
        if self.by_warps:
            return index.add(index.mul(index.div(number, 32), 32 * (self.chunks - 1)), number, 32 * chunk)
        return index.add(index.mul(self.threads, self.cluster or ONE, chunk), number)


def _is_short_or_small(context: Context, rows: Rows, chunks: int) -> bool:
    """One question, so that the shapes with each answer share a variant."""
    is_short = index.host("<=", rows.vectors, chunks * SHORT_ROW * (1 if rows.width > 1 else 2))
    fits = index.host("<=", rows.vectors, chunks * BLOCK * 2)
    is_small = index.host("<=", index.mul(rows.count, rows.vectors), chunks * ONE_WAVE)
    return is_short is ONE or context.at_most(1, index.add(is_short, index.mul(fits, is_small)))


def plan(context: Context, group: Group) -> Layout | Declined | None:
    if not isinstance(group.leader, Reduce) or reduces_columns(group):
        return None
    return _layout(context, online.narrow_positions(context, group))


def _layout(context: Context, group: Group) -> Layout | Declined:
    """The first of these that holds a row: a vector for each thread, a warp, a block, a cluster.

    A float32 row of 4096 is 1024 vectors. At 4 chunks for each thread, that is a block of 256 threads.
    """
    sums_columns = bool(group.with_role("column"))
    rows = Rows.of(context, group)
    most = 4 * rows.width if rows.width > 1 else 16  # elements in 64 bytes
    if rows.is_clipped:
        shortest = context.tuned("row_reduction.scalar_row", SCALAR_ROW, 4096, 192)
        is_scalar = sums_columns or context.at_most(rows.length, shortest)
        rows = Rows(rows.group, 1, ZERO) if is_scalar else PeeledRows.where_clipped(rows)
    vectors, (row, column) = rows.vectors, rows.group.axes

    def threads(chunks: int) -> Node:
        return row_threads(index.maximum(index.ceildiv(vectors, chunks), rows.least_threads))

    def layout(chunks: int, max_block: int) -> Layout:
        if (known := index.static(vectors)) is not None:  # Leave no chunk that no thread fills.
            chunks = max(1, -(-known // (index.static(threads(chunks)) or 1)))
        by_warps = rows.width == 1 and chunks > 4 and context.at_most(16 * chunks + 1, vectors)
        return Layout(rows, chunks, threads(chunks), max_block, by_warps=by_warps)

    def too_long(limit: int, unit: str) -> Declined:
        verb = "may be" if context.case.general else "is"
        return Declined(
            f"a row of {shown(rows.length)} elements {verb} too long for registers, "
            f"where {unit} keeps {limit * rows.width}"
        )

    streams = sum(r.varies_with(row) and r.varies_with(column) for r in rows.group.reads())
    held = ELEMENTS // (4 if sums_columns else 2 if streams > 1 else 1)
    chunks = max(1, min(held, most, context.tuned("row_reduction.elements", ELEMENTS, 16)) // rows.width)
    least = 1 if rows.width > 1 else 4
    if len(group.with_role("reduce")) >= MANY_REDUCTIONS:
        least = max(least, min(chunks, context.tuned("row_reduction.least_chunks", 4, 2, 1)))
    if not sums_columns and _is_short_or_small(context, rows, least):
        return layout(least, 2 * BLOCK)
    for count in (8, 12, 16, 24):  # A warp takes the row, and computes its empty chunks too.
        if rows.width == 1 and chunks > count and context.at_most(vectors, 32 * count):
            return layout(count, BLOCK)
    for count in range(2, chunks) if rows.is_clipped else ():  # Likewise, where a warp would be half idle.
        if context.at_most(vectors, count * (rows.least_threads if count == 2 else 32)):
            return layout(count, BLOCK)
    for count in (chunks, 2 * chunks) if sums_columns else (chunks,):
        if context.at_most(vectors, count * BLOCK):
            return layout(count, BLOCK)
    if sums_columns or online.applies(group):  # With one pass, a loop along the row is as fast.
        return too_long(count * BLOCK, "a block")
    has_clusters, wide = context.case.target.capability >= 90, max(1, min(ELEMENTS // rows.width, 16))
    if not has_clusters:
        return (
            layout(wide, 1024) if context.at_most(vectors, wide * 1024) else too_long(wide * 1024, "a block")
        )
    if not context.at_most(vectors, wide * BLOCK * CLUSTER):
        return too_long(wide * BLOCK * CLUSTER, "a cluster of blocks")
    is_packed = streams == 1 and rows.width >= 8
    wide *= 2 if is_packed else 1
    block = context.tuned("row_reduction.cluster_block", CLUSTER_BLOCK, BLOCK)
    cluster = index.minimum(index.ceildiv(vectors, wide * block), CLUSTER)
    warps = index.ceildiv(vectors, index.mul(cluster, wide * 32))
    spread = Layout(rows, wide, index.mul(warps, 32), BLOCK, cluster, is_packed=is_packed)
    is_lean = is_packed and len(rows.group.reads()) == 1 and len(rows.group.with_role("reduce")) == 2
    if not (is_lean and online.rebases_for_free(rows.group)):
        return spread
    group, rebasers = online.prepare(rows.group)
    # The larger bound keeps ptxas to 64 registers, which a lean group fits in. More would cost occupancy.
    return replace(spread, rows=replace(rows, group=group), max_block=2 * BLOCK, rebasers=rebasers)


def schedule(context: Context, layout: Layout) -> list[Kernel]:
    if layout.rows.group.with_role("column"):
        return _with_column_sums(context, layout)
    kernel, rows = Kernel(context, "row"), layout.rows
    if layout.cluster is None:
        row, number = launch_rows(kernel, rows.count, layout.threads, layout.max_block)
        is_row = index.less(row, rows.count)
        _one_row(kernel, layout, kernel.position(row, rows.count), is_row, number)
        return [kernel]
    block, thread = kernel.launch(index.mul(rows.count, layout.cluster), layout.threads, layout.max_block)
    kernel.cluster = layout.cluster
    kernel.do("tto::cluster_start")
    row, rank = index.divmod_(block, layout.cluster)
    number = kernel.position(index.add(index.mul(rank, layout.threads), thread))
    _one_row(kernel, layout, kernel.position(row, rows.count), index.TRUE, number, rank)
    return [kernel]


def _one_row(
    kernel: Kernel, layout: Layout, row: Node, is_row: Node, number: Node, rank: Node = ZERO
) -> list[Lanes]:
    rows, group = layout.rows, layout.rows.group
    chunks = _vectors(kernel, layout, row, is_row, number) + rows.edges(kernel, row, is_row, number)
    start_loads(kernel, _streamed(rows, chunks))
    if layout.rebasers is None:
        _reduce_in_turn(kernel, layout, chunks, rank)
    else:  # The blocks of a cluster load and compute in step, so memory would idle in between.
        later = index.add(row, ROWS_AHEAD)
        is_later, later = index.less(later, rows.count), kernel.position(later, rows.count)
        prefetch(kernel, _streamed(rows, _vectors(kernel, layout, later, is_later, number)))
        _reduce_blocks_then_cluster(kernel, layout, layout.rebasers, chunks, rank)
    rows.single(kernel, row, is_row, index.equal(number, 0)).finish(group.with_role("reduce", "row"))
    for lanes in chunks:
        lanes.finish(group.with_role("element"))
    return chunks


def _vectors(kernel: Kernel, layout: Layout, row: Node, is_row: Node, number: Node) -> list[Lanes]:
    return [
        layout.rows.lanes(kernel, row, is_row, layout.vector(number, chunk), chunk == 0)
        for chunk in range(layout.chunks)
    ]


def _streamed(rows: Rows, chunks: list[Lanes]) -> list[Node]:
    """What these chunks read that other rows do not."""
    reads = [read for read in rows.group.reads() if read.varies_with(rows.group.axes[0]) or rows.count is ONE]
    return [value for read in reads for lanes in chunks for value in lanes.expand(read)]


def _reduce_in_turn(kernel: Kernel, layout: Layout, chunks: list[Lanes], rank: Node) -> None:
    """Each reduction is over the whole row before the next starts."""
    group = layout.rows.group
    for position, step in enumerate(group.with_role("reduce")):
        empty = neutral(step)
        own = combine(step.reduction, [lanes.fold(step, lanes.expand(step.value), empty) for lanes in chunks])
        if layout.cluster is None:
            helper = (
                f"row_reduce<{partials.combiner(step)}, {position}, {len(group.with_role('column')[:1])}>"
            )
            total = kernel.call(f"tto::{helper}", empty.dtype, own, empty, layout.threads)
        else:
            helper = f"cluster_reduce<{partials.combiner(step)}, {position}, {int(position == 0)}>"
            total = kernel.call(f"tto::{helper}", empty.dtype, own, empty, layout.cluster, rank)
        kernel.known[step.result] = kernel.value(scalar.cast(total, step.tensor.dtype))
        if layout.is_packed:
            kernel.keep_packed()


def _reduce_blocks_then_cluster(
    kernel: Kernel, layout: Layout, rebasers: online.Rebasers, chunks: list[Lanes], rank: Node
) -> None:
    """Each block reduces its part as if that were the row, so softmax waits for the others only once."""
    steps = layout.rows.group.with_role("reduce")
    in_block: dict[Node, Node] = {}
    totals = []
    for position, step in enumerate(steps):
        empty, helper = neutral(step), f"tto::row_reduce<{partials.combiner(step)}, {position}, 0>"
        parts = [
            lanes.fold(step, [substitute(value, in_block) for value in lanes.expand(step.value)], empty)
            for lanes in chunks
        ]
        totals.append(kernel.call(helper, empty.dtype, combine(step.reduction, parts), empty, layout.threads))
        in_block[step.result] = scalar.cast(totals[-1], step.tensor.dtype)
        kernel.keep_packed()
    for position, total in enumerate(totals):
        kernel.do(f"tto::cluster_send<{position}, {int(position == 0)}>", total, layout.cluster, rank)
    kernel.do("tto::cluster_barrier")
    received: dict[Node, Node] = {}
    for position, step in enumerate(steps):
        empty = neutral(step)
        total = kernel.call(f"tto::cluster_receive<{position}>", empty.dtype, empty, layout.cluster)
        received[step.result] = scalar.cast(total, step.tensor.dtype)
    in_row: dict[Node, Node] = {}
    for step in steps:
        empty = neutral(step)
        share = scalar.cast(online.share(rebasers, step, received, in_row), empty.dtype)
        helper = f"tto::warp_reduce<{partials.combiner(step)}>"
        total = kernel.call(helper, empty.dtype, share, index.of(CLUSTER))
        in_row[step.result] = scalar.cast(total, step.tensor.dtype)
        kernel.known[step.result] = kernel.value(in_row[step.result])


def _with_column_sums(context: Context, layout: Layout) -> list[Kernel]:
    """Each set of threads takes many rows in turn and sums their columns, as a norm's weight
    gradient needs. That saves a second pass over the inputs."""
    rows, kernel = layout.rows, Kernel(context, "row_and_column")
    steps, column_axis = rows.group.with_role("column"), rows.group.axes[1]
    per_multiprocessor = index.maximum(index.div(COLUMN_SLOTS, rows.length), 1)
    slots = index.maximum(index.minimum(rows.count, index.mul(per_multiprocessor, MULTIPROCESSORS)), 1)
    slot, number = launch_rows(kernel, slots, layout.threads, layout.max_block)
    is_slot = index.less(slot, slots)
    sums = {
        (step.tensor, chunk): [Variable(kernel, neutral(step)) for _ in range(rows.width)]
        for step in steps
        for chunk in range(layout.chunks)
    }
    with kernel.loop(index.ceildiv(rows.count, slots)) as turn:
        row = index.add(index.mul(turn, slots), slot)
        is_row = scalar.all_of(is_slot, index.less(row, rows.count))
        for chunk, lanes in enumerate(
            _one_row(kernel, layout, kernel.position(row, rows.count), is_row, number)
        ):
            for step in steps:
                for total, value in zip(sums[step.tensor, chunk], lanes.expand(step.value), strict=True):
                    part = scalar.select(lanes.active, scalar.cast(value, neutral(step).dtype), 0)
                    total.set(scalar.apply("add", total.get(), part))
    stored: dict[Tensor, Tensor] = {}
    offset = index.add(index.mul(slot, rows.length), column_axis)
    for step in steps:
        stored[step.tensor] = partials.buffer(step, slots, rows.length)
        for chunk in range(layout.chunks):
            lanes = rows.lanes(kernel, ZERO, is_slot, layout.vector(number, chunk))
            lanes.store(stored[step.tensor], offset, [total.get() for total in sums[step.tensor, chunk]])
    sums_only = [Step(s.tensor, "reduce", s.value, s.indices, s.offset, s.kind, s.is_stored) for s in steps]
    rest = partials.remainder(
        Group((column_axis, index.axis(slots)), sums_only), {}, stored, slots, by_row=False
    )
    return [kernel, *column_reduction.combine_partials(context, rest, {})]
