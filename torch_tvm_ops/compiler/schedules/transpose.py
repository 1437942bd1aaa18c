"""Transposes: a tile is read along the input's rows, and written along the output's."""

import contextlib
from dataclasses import dataclass, replace

from torch_tvm_ops.compiler.codegen.context import MULTIPROCESSORS, Context, Declined, power_of_two, shown
from torch_tvm_ops.compiler.codegen.crossings import MAX_STAGED
from torch_tvm_ops.compiler.codegen.kernel import Kernel
from torch_tvm_ops.compiler.codegen.lanes import (
    VECTOR_BYTES,
    Lanes,
    accesses,
    coalesced,
    new_lane,
    note_narrow_accesses,
    start_loads,
)
from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.node import Node, find, substitute
from torch_tvm_ops.compiler.passes.fusion import Group
from torch_tvm_ops.compiler.passes.inlining import read
from torch_tvm_ops.spec.dtypes import DTYPES

THREADS = 512
TILE = 64
BANKS = 32
SMALL_MATRIX = 1024  # elements: most of a tile would be empty, and caches do the job
FEW_ROWS = 8  # A warp reads whole sectors from so few input rows, with no tile.
FEW_ELEMENTS = MULTIPROCESSORS * TILE * TILE  # Full tiles would leave multiprocessors idle.


def _coalesced(group: Group) -> Group:
    group, axes = coalesced(group, group.axes)
    return replace(group, axes=tuple(axes))


@dataclass
class _Tile:
    """Its sides lie along the input's rows and along the output's. They are powers of two, unless flat."""

    sides: tuple[Node, Node]
    area: int
    threads: int
    width: int  # of a vector, where a side's extent allows one
    narrow: int | None = None  # the side that was cut down to a short axis
    may_overrun = False  # An idle thread's place may lie outside the tile, or be another's.

    @property
    def slots(self) -> int:
        """In shared memory, which is padded against bank conflicts."""
        return self.area + (TILE if self.narrow is None else self.area // BANKS + BANKS * BANKS)

    def slot(self, at: list[Node]) -> Node:
        if self.narrow is None:
            return index.add(index.mul(at[0], index.add(self.sides[1], 1)), at[1])
        short, long = at[self.narrow], at[1 - self.narrow]
        length = self.sides[1 - self.narrow]
        padded = index.mul(index.ceildiv(index.add(length, index.div(length, BANKS)), BANKS), BANKS)
        stride = index.opaque(index.add(padded, index.div(BANKS, self.sides[self.narrow])))
        return index.add(index.mul(short, stride), long, index.div(long, BANKS))

    def step(self, along: int, width: int) -> Node:
        """A side, as a multiple of the width of its vectors."""
        return index.mul(index.maximum(index.div(self.sides[along], width), 1), width)

    def place(self, along: int, width: int, thread: Node, first: int, lane: Node) -> tuple[list[Node], Node]:
        """Where a lane of run `thread + first` along one side lies, and whether that run is in the tile."""
        vectors = index.maximum(index.div(self.sides[along], width), 1)
        # With powers of two there is no carry, so the host can divide its part.
        line, vector = map(index.add, *(index.divmod_(n, vectors) for n in (thread, first)))
        return [index.add(index.mul(vector, width), lane), line][:: -1 if along else 1], index.TRUE


class _FlatTile(_Tile):
    """Whole short lines that follow each other in memory, as those of an [n, 17] tensor do. They are one
    long run, in shared memory too, so a vector may go on from the end of one line into the next."""

    may_overrun = True

    @staticmethod
    def of(tile: _Tile, short: Node) -> "_FlatTile":
        long = index.mul(index.div(tile.area // BANKS, index.maximum(short, 1)), BANKS)
        sides = (long, short) if tile.narrow else (short, long)
        return _FlatTile(sides, tile.area, tile.threads, tile.width, tile.narrow)

    @property
    def slots(self) -> int:
        return self.area + self.area // BANKS + 2 * BANKS

    def slot(self, at: list[Node]) -> Node:
        step = -1 if self.narrow else 1
        short, long = at[::step]
        flat = index.add(index.mul(long, self.sides[::step][0]), short)
        return index.add(flat, index.div(flat, BANKS))

    def step(self, along: int, width: int) -> Node:
        return self.sides[along]

    def place(self, along: int, width: int, thread: Node, first: int, lane: Node) -> tuple[list[Node], Node]:
        start = index.mul(index.add(thread, first), width)
        line, place = index.divmod_(index.add(start, lane), self.sides[along])
        return [place, line][:: -1 if along else 1], index.less(start, index.product(self.sides))


@dataclass
class Plan:
    group: Group
    across: int  # the axis along which the staged inputs are contiguous
    staged: list[Node]  # the reads that go through shared memory
    tile: _Tile


def plan(context: Context, group: Group) -> Plan | Declined | None:
    """Its pattern is elementwise work where an input is contiguous along another axis than the output."""
    if group.leader is not None:
        return None
    group, declined = _coalesced(group), None
    for across in reversed(group.axes[:-1]):
        staged = [
            node
            for node in group.reads()
            if index.coefficient(node.args[0], across) is index.ONE
            and node.varies_with(group.axes[-1])
            and index.coefficient(node.args[0], group.axes[-1]) is not index.ONE
            and not find("read", *node.args)
        ]
        if not staged:
            continue
        if not isinstance(tile := _choose_tile(context, group, across), Declined):
            return Plan(group, group.axes.index(across), staged[:MAX_STAGED], tile)
        declined = tile
    return declined


def _choose_tile(context: Context, group: Group, across: Node) -> _Tile | Declined:
    extents = (across.args[0], group.extents[-1])
    if across is group.axes[-2]:
        if context.at_most(extents[1], FEW_ROWS):
            return Declined(f"the input has only {shown(extents[1])} rows, which need no tile")
        if context.at_most(size := index.product(extents), SMALL_MATRIX):
            return Declined(f"a matrix of {shown(size)} elements would leave most of a tile empty")
    sizes = [DTYPES[tensor.dtype].size for tensor, _, _ in accesses(group)]
    side = TILE if max(sizes) < 8 else TILE // 2
    area, half = side * side, index.of(TILE // 2)
    width = min(VECTOR_BYTES // min(sizes), area // THREADS)
    narrow = [context.at_most(extent, side // 2) for extent in extents]
    threads = context.tuned("transpose.threads", THREADS // 2 if any(narrow) else THREADS, 128, 256, 512)
    if narrow[0] != narrow[1]:
        short = power_of_two(extents[narrow[1]], side // 2)
        long = index.div(area, short)
        return _Tile((long, short) if narrow[1] else (short, long), area, threads, width, narrow.index(True))
    if all(narrow) or context.at_most(index.product(group.extents), FEW_ELEMENTS):
        return _Tile((half, half), TILE * TILE // 4, THREADS // 2, 1)
    return _Tile((index.of(side), index.of(side)), area, threads, width)


def _has_dense_lines(plan: Plan, short: Node, long: Node) -> bool:
    written = [step.offset for step in plan.group.steps if step.is_stored]
    offsets = written if plan.tile.narrow else [node.args[0] for node in plan.staged]
    return all(index.coefficient(offset, long) is index.extent(short) for offset in offsets)


def _with_vectors(context: Context, plan: Plan) -> tuple[Plan, list[int]]:
    """The width of the accesses along each side, and `plan` with the sizes known to be multiples of it."""
    tile, pair, scaled = plan.tile, (plan.group.axes[plan.across], plan.group.axes[-1]), {}
    ragged: dict[Node, list[Node]] = {}  # for each such axis, the size to blame
    for axis in pair:
        if index.exact_quotient(extent := index.extent(axis), tile.width) is not None:
            continue
        symbols = find("symbol", extent)[-1:]
        if symbols and context.divides(tile.width, symbols[0]):
            scaled[symbols[0]] = index.mul(tile.width, index.host("//", symbols[0], tile.width))
        else:
            ragged[axis] = symbols or [extent]
    short, long = pair[:: -1 if tile.narrow else 1]
    if tile.narrow is not None and list(ragged) == [short] and _has_dense_lines(plan, short, long):
        tile, ragged = _FlatTile.of(tile, substitute(index.extent(short), scaled)), {}
    for sizes in ragged.values():
        note_narrow_accesses(context, tile.width, sizes)
    group, staged = plan.group.substituted(scaled), [substitute(node, scaled) for node in plan.staged]
    return Plan(group, plan.across, staged, tile), [1 if axis in ragged else tile.width for axis in pair]


def schedule(context: Context, plan: Plan) -> list[Kernel]:
    plan, widths = _with_vectors(context, plan)
    group, staged, tile = plan.group, plan.staged, plan.tile
    pair = (group.axes[plan.across], group.axes[-1])
    steps = dict(zip(pair, map(tile.step, (0, 1), widths), strict=True))
    counts = [index.ceildiv(axis.args[0], steps.get(axis, 1)) for axis in group.axes]
    kernel = Kernel(context, "transpose")
    block, thread = kernel.launch(index.product(counts), tile.threads)
    numbers = zip(group.axes, map(kernel.position, index.unflatten(block, counts)), strict=True)
    corner = {axis: index.mul(number, steps.get(axis, 1)) for axis, number in numbers}
    tiles = [kernel.shared(node.dtype, tile.slots) for node in staged]

    def sweep(along: int) -> list[tuple[Lanes, Node]]:
        """A thread's runs along one side, each with its place in the shared tile."""
        runs = []
        for first in range(0, tile.area // widths[along], tile.threads):
            lane = new_lane(widths[along])
            local, is_in_tile = tile.place(along, widths[along], thread, first, lane)
            at = corner | {axis: index.add(corner[axis], n) for axis, n in zip(pair, local, strict=True)}
            inside = scalar.all_of(
                is_in_tile, *(index.less(substitute(at[x], {lane: index.ZERO}), x.args[0]) for x in pair)
            )
            runs.append((Lanes(kernel, widths[along], lane, at, inside), tile.slot(local)))
        return runs

    loads = [
        (lanes, place, lanes.expand(node), t)
        for lanes, place in sweep(0)
        for node, t in zip(staged, tiles, strict=True)
    ]
    start_loads(kernel, (value for _, _, values, _ in loads for value in values))
    for lanes, place, values, shared in loads:
        with kernel.when(lanes.active) if tile.may_overrun else contextlib.nullcontext():
            for at, value in zip(lanes.expand(place), values, strict=True):
                kernel.write(shared, at, scalar.cast(value, shared.dtype))
    kernel.do("__syncthreads")
    for lanes, place in sweep(1):
        cached = {
            node: Node("exact", node.dtype, [read(t, place)]) for node, t in zip(staged, tiles, strict=True)
        }
        lanes.finish(replace(step, value=substitute(step.value, cached)) for step in group.steps)
    return [kernel]
