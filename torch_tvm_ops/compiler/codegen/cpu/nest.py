"""A group as loops, and the share of them that a thread takes."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch_tvm_ops.compiler.codegen.context import Context
from torch_tvm_ops.compiler.codegen.lanes import accesses, coalesced
from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.index import ZERO, Index
from torch_tvm_ops.compiler.ir.node import Node, find, walk
from torch_tvm_ops.compiler.ir.tensor import Tensor, positions
from torch_tvm_ops.compiler.passes.fusion import Group, Step, split_axes
from torch_tvm_ops.compiler.passes.storage import arithmetic

from .code import BEGIN, END, WIDTH, Code

SHORT = 4  # A loop of so few turns is left scalar.


@dataclass
class Nest:
    """`rows` are computed apart, and `columns` are combined. Without a reduction or a scan, all are rows."""

    group: Group
    rows: list[Node]
    columns: list[Node]

    @staticmethod
    def of(group: Group) -> "Nest":
        if group.leader is None:
            return Nest(*coalesced(group, group.axes), [])
        sides = []
        for flat, own in zip(group.axes, split_axes(group.leader), strict=True):
            axes = [index.axis(index.extent(axis)) for axis in own]
            whole = index.flatten(positions(axes), [*map(index.extent, axes)])
            group, axes = coalesced(replace(group.substituted({flat: whole}), axes=()), axes)
            sides.append(axes or [index.axis(1)])
        return Nest(group, *sides)

    def with_role(self, *roles: str) -> list[Step]:
        return [step for step in self.group.steps if step.role in roles]

    def scattered(self, axis: Node) -> int:
        """How many of the accesses in the innermost loop would take a vector along `axis` lane by lane."""
        offsets = (offset for _, offset, _ in accesses(self.group))
        inner = [offset for offset in offsets if not self.columns or offset.varies_with(*self.columns)]
        return sum(offset.varies_with(axis) and not _is_near(offset, axis) for offset in inner)

    def with_last(self, axes: Sequence[Node]) -> list[Node]:
        """The axes, ending with the one that is best for vectors."""
        best = min(reversed(axes), key=self.scattered)
        return [*(axis for axis in axes if axis is not best), best]

    def passes(self) -> list[list[Step]]:
        """The reductions, with those together that need only earlier passes' results."""
        depths: dict[Tensor, int] = {}
        for step in self.with_role("reduce"):
            depths[step.tensor] = max(
                (depths[node.attr] + 1 for node in find("result", step.value)), default=0
            )
        steps = self.with_role("reduce")
        return [[s for s in steps if depths[s.tensor] == depth] for depth in sorted(set(depths.values()))]

    @property
    def work(self) -> int:
        """For each point."""
        return 4 + arithmetic(walk(*(step.value for step in self.group.steps)))


def _is_near(offset: Node, axis: Node) -> bool:
    """Whether neighbours along `axis` are mostly neighbours in memory, as in `i`, `2 * i` or `i // 8`."""
    terms = [(m, c) for m, c in index.terms(offset).items() if any(atom.varies_with(axis) for atom in m)]
    return all(
        len(m) == 1
        and abs(c) <= 2
        and (m[0] is axis or (m[0].op in ("div", "mod") and _is_near(m[0].args[0], axis)))
        for m, c in terms
    )


def width_for(context: Context, axis: Node, may_be_short: bool = True) -> int:
    """Asking whether a symbolic extent is short makes a variant, so that is done only where it may pay."""
    extent = index.extent(axis)
    if (may_be_short or extent.op == "const") and context.at_most(extent, SHORT):
        return 1
    return WIDTH // 2 if (index.static(extent) or WIDTH) <= WIDTH // 2 else WIDTH


@contextlib.contextmanager
def tasks(code: Code, extents: Sequence[Index], work: Index) -> Iterator[list[Node]]:
    """The loop over a thread's tasks, which gives each one's place among `extents`. `work` is a task's."""
    code.kernel.share(index.product(extents), work)
    with code.loop(END, BEGIN, may_unroll=False) as task, code.scope():
        places = index.unflatten(code.position(task), extents)
        yield [
            place if place is ZERO else code.position(code.value(place), extent)
            for place, extent in zip(places, extents, strict=True)
        ]


def piece(code: Code, number: Node, size: Index, extent: Node) -> tuple[Node, Node]:
    """Where this one starts and stops, when `extent` is cut into pieces of this size."""
    if number is ZERO and index.less(extent, index.add(size, 1)) is index.TRUE:
        return ZERO, extent
    start = index.mul(number, size)
    return start, code.position(code.value(index.minimum(index.add(start, size), extent)))
