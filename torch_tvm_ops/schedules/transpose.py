"""Transposes: a tile is read along the input's rows, and written along the output's."""

from dataclasses import replace

from ..graph import index, scalar
from ..graph.fusion import Group
from ..graph.inlining import read
from ..graph.node import Node, find, substitute
from ..graph.tensor import positions
from ..spec.dtypes import DTYPES
from .context import Context
from .kernel import Kernel
from .lanes import VECTOR_BYTES, Lanes, accesses, new_lane, start_loads

THREADS = 512
TILE = 64
MIN_EXTENT = 16  # Below this, most of a tile would be empty, and caches do the job.
MAX_STAGED = 2  # tiles that fit in a block's shared memory


def _coalesced(group: Group) -> Group:
    """`group` without axes of extent 1, and with neighbours merged where no access minds."""

    def divisions(candidate: Group) -> int:
        nodes = [node for step in candidate.steps for node in (step.value, step.offset)]
        return len(find("div", *nodes) + find("mod", *nodes))

    axes = [axis for axis in positions(group.axes) if axis.op == "axis"]
    for position in reversed(range(1, len(axes))):
        pair = axes[position - 1 : position + 1]
        sizes = [axis.args[0] for axis in pair]
        merged = index.axis(index.product(sizes))
        candidate = group.substituted(dict(zip(pair, index.unflatten(merged, sizes), strict=True)))
        if divisions(candidate) <= divisions(group):
            group, axes[position - 1 : position + 1] = candidate, [merged]
    return replace(group, axes=tuple(axes))


def schedule(context: Context, group: Group) -> list[Kernel] | None:
    """None unless an input is contiguous along another axis than the output is."""
    group = _coalesced(group)
    for across in reversed(group.axes[:-1]):
        staged = [
            node
            for node in group.reads()
            if index.coefficient(node.args[0], across) is index.ONE
            and node.varies_with(group.axes[-1])
            and index.coefficient(node.args[0], group.axes[-1]) is not index.ONE
            and not find("read", *node.args)
        ]
        extents = (across.args[0], group.extents[-1])
        if staged and not any(context.at_most(extent, MIN_EXTENT - 1) for extent in extents):
            return [_tiled(context, group, group.axes.index(across), staged[:MAX_STAGED])]
    return None


def _tiled(context: Context, group: Group, across: int, staged: list[Node]) -> Kernel:
    sizes = [DTYPES[tensor.dtype].size for tensor, _, _ in accesses(group)]
    tile = TILE if max(sizes) < 8 else TILE // 2
    width = min(VECTOR_BYTES // min(sizes), tile * tile // THREADS, 8)
    widths, scaled = [], {}
    for extent in (group.extents[across], group.extents[-1]):
        divides = index.exact_quotient(extent, width) is not None
        symbols = find("symbol", extent)
        if not divides and symbols and (divides := context.divides(width, symbols[-1])):
            scaled[symbols[-1]] = index.mul(width, index.host("//", symbols[-1], width))
        widths.append(width if divides else 1)
    group, staged = group.substituted(scaled), [substitute(node, scaled) for node in staged]
    a, b = group.axes[across], group.axes[-1]
    counts = [index.ceildiv(axis.args[0], tile) if axis in (a, b) else axis.args[0] for axis in group.axes]
    kernel = Kernel(context, "transpose")
    block, thread = kernel.launch(index.product(counts), THREADS)
    corner = dict(zip(group.axes, map(kernel.position, index.unflatten(block, counts)), strict=True))
    tiles = [kernel.shared(node.dtype, tile * (tile + 1)) for node in staged]  # padded against bank conflicts

    def sweep(along: Node, other: Node, lanes_wide: int) -> list[tuple[Lanes, Node]]:
        """A thread's runs along one axis, each with its place in the shared tile."""
        runs = []
        line, vector = index.divmod_(thread, tile // lanes_wide)
        lines = THREADS * lanes_wide // tile
        for first_line in range(0, tile, lines):
            lane = new_lane(lanes_wide)
            local = {
                along: index.add(index.mul(vector, lanes_wide), lane),
                other: index.add(line, first_line),
            }
            at = corner | {axis: index.add(index.mul(corner[axis], tile), local[axis]) for axis in (a, b)}
            inside = scalar.all_of(
                *(index.less(substitute(at[x], {lane: index.ZERO}), x.args[0]) for x in (a, b))
            )
            runs.append(
                (
                    Lanes(kernel, lanes_wide, lane, at, inside),
                    index.add(index.mul(local[a], tile + 1), local[b]),
                )
            )
        return runs

    loads = [
        (lanes, place, lanes.expand(node), t)
        for lanes, place in sweep(a, b, widths[0])
        for node, t in zip(staged, tiles, strict=True)
    ]
    start_loads(kernel, (value for _, _, values, _ in loads for value in values))
    for lanes, place, values, shared in loads:
        for at, value in zip(lanes.expand(place), values, strict=True):
            kernel.write(shared, at, scalar.cast(value, shared.dtype))
    kernel.do("__syncthreads")
    for lanes, place in sweep(b, a, widths[1]):
        cached = {
            node: Node("exact", node.dtype, [read(t, place)]) for node, t in zip(staged, tiles, strict=True)
        }
        lanes.finish(replace(step, value=substitute(step.value, cached)) for step in group.steps)
    return kernel
