"""Finds the reads whose lanes lie close together, so that one load of a vector serves them."""

from typing import NamedTuple

from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.node import Node, substitute, walk

MAX_SPREAD = 4  # Lanes are picked out of one load of up to this many vectors.


class Run(NamedTuple):
    first: Node  # the first lane's offset
    steps: list[int]  # each lane's, from that


def find(offset: Node, lane: Node, width: int) -> Run | None:
    if (stride := index.coefficient(offset, lane)) is not None:
        first = index.sub(offset, index.mul(stride, lane))
        distances = [index.mul(stride, i) for i in range(width)]
    elif _depends_on_data(offset, lane):
        return None
    else:
        offsets = [substitute(offset, {lane: index.of(i)}) for i in range(width)]
        first, distances = offsets[0], [index.sub(at, offsets[0]) for at in offsets]
    steps = [step for distance in distances if (step := index.static(distance)) is not None]
    return Run(first, steps) if len(steps) == width and max(steps) - min(steps) < MAX_SPREAD * width else None


def unwrapped(offset: Node, lane: Node, width: int) -> tuple[Node, Node]:
    """The offset in a vector within which no remainder starts again at 0, and the condition for that.
    It holds for most vectors of a repeat, or of `x[(i + 5) % n]`."""
    straight, condition = dict[Node, Node](), index.TRUE
    for node in () if _depends_on_data(offset, lane) else walk(offset):
        if node.op not in ("div", "mod") or index.coefficient(node.args[0], lane) is not index.ONE:
            continue
        first, period = index.sub(node.args[0], lane), node.args[1]
        if not period.varies_with(lane):
            place = index.mod(first, period)
            straight[node] = index.add(place, lane) if node.op == "mod" else index.div(first, period)
            condition = scalar.all_of(condition, index.less(index.add(place, width - 1), period))
    return substitute(offset, straight), condition


def _depends_on_data(offset: Node, lane: Node) -> bool:
    return any(node.op in ("cast", "checked") and node.varies_with(lane) for node in walk(offset))
