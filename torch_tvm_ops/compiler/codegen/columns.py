"""How threads are laid across a tensor's columns, for reductions and scans that run down them.

A group calls what it combines a row, however that lies in memory. For `x.sum(0)`, a group's rows are
the columns of `x`, and neighbouring ones are neighbours in memory. So a thread takes a vector of
them, and a block takes a strip that is `across` vectors wide, with its other threads further down:

    thread    0  1  2  3      across = 4
              4  5  6  7      depth 1
              8  9 10 11      depth 2
"""

from dataclasses import dataclass

from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.tensor import Reduce
from torch_tvm_ops.compiler.passes.fusion import Group

from .context import Context
from .kernel import Kernel
from .lanes import VECTOR_BYTES, Lanes, align, is_unit_stride, new_lane, vector_width

SMALL_WINDOW = 32


@dataclass
class Columns:
    group: Group
    width: int  # columns in a thread's vector

    @staticmethod
    def of(context: Context, group: Group, vector_bytes: int = VECTOR_BYTES) -> "Columns":
        width = max(vector_width(group, group.axes[0]) * vector_bytes // VECTOR_BYTES, 1)
        group = align(context, group, width, lambda bare, at: {bare.axes[0]: at}, whole=[0])
        return Columns(group, width if index.exact_quotient(group.extents[0], width) else 1)

    @property
    def count(self) -> Node:
        return self.group.extents[0]

    @property
    def length(self) -> Node:
        return self.group.extents[1]

    @property
    def vectors(self) -> Node:
        return index.ceildiv(self.count, self.width)


class Strip:
    """A thread's place in the strip with this number."""

    def __init__(self, kernel: Kernel, columns: Columns, strip: Node, thread: Node, across: Node) -> None:
        self._kernel, self._columns = kernel, columns
        self.depth, number = index.divmod_(thread, across)
        vector = kernel.position(index.add(index.mul(strip, across), number))
        self._lane = new_lane(columns.width)
        self._placement = {columns.group.axes[0]: index.add(index.mul(vector, columns.width), self._lane)}
        self._is_inside = index.less(vector, columns.vectors)

    def lanes(self, down: Node) -> Lanes:
        """The thread's vector, this far down the columns, or up them in a reversed scan."""
        active = scalar.all_of(self._is_inside, index.less(down, self._columns.length))
        if self._columns.group.is_reversed:
            down = self._kernel.position(index.sub(index.sub(self._columns.length, 1), down))
        placement = self._placement | {self._columns.group.axes[1]: down}
        return Lanes(self._kernel, self._columns.width, self._lane, placement, active)

    def writer(self) -> Lanes:
        """For what a column has one of, which the topmost thread writes."""
        active = scalar.all_of(self._is_inside, index.equal(self.depth, 0))
        return Lanes(self._kernel, self._columns.width, self._lane, self._placement, active)


def reduces_columns(group: Group) -> bool:
    """Whether `group` is a reduction whose threads should lie across its results, not along its rows."""
    return isinstance(group.leader, Reduce) and group.extents[0] is not index.ONE and _lies_across(group)


def _lies_across(group: Group) -> bool:
    row, column = group.axes
    offsets = [read.args[0] for read in group.reads() if read.varies_with(column)]
    if any(not index.sub(offset, column).varies_with(column) for offset in offsets):  # A row is contiguous.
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
