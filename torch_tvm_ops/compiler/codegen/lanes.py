"""A thread's run of neighbouring elements, which it moves with 16-byte accesses where it can."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.index import TRUE, ZERO
from torch_tvm_ops.compiler.ir.kinds import PER_ROW, PER_ROW_UNDONE, Reduction
from torch_tvm_ops.compiler.ir.node import Node, find, rewrite, substitute, walk
from torch_tvm_ops.compiler.ir.tensor import Tensor, positions
from torch_tvm_ops.compiler.passes.contractions import extent_of, unfolded
from torch_tvm_ops.compiler.passes.fusion import Group, Step, accumulator_dtype
from torch_tvm_ops.spec.dtypes import DTYPES

from .context import Context, shown
from .kernel import Kernel

VECTOR_BYTES = 16
Placement = Mapping[Node, Node]  # a group's axes, in terms of threads and lanes
Loaded = Mapping[Node, list[list[Node]]]  # a value for each step's `result`, then each chunk, then each lane


def new_lane(width: int) -> Node:
    return index.axis(width) if width > 1 else ZERO


def _vector_start(tensor: Tensor, offset: Node, lane: Node, width: int) -> Node | None:
    start = index.sub(offset, lane)
    is_vector = width > 1 and tensor.is_aligned and not start.varies_with(lane)
    return start if is_vector and index.exact_quotient(start, width) else None


@dataclass
class Lanes:
    kernel: Kernel
    width: int
    lane: Node
    placement: Placement
    active: Node = TRUE  # whether any lane is inside the data
    window: list[Node] = field(default_factory=list)  # [low, high): those lanes, if not all
    # A read that varies with none of these axes is the same for the whole row, and under `outer`.
    inner: Sequence[Node] | None = None
    outer: Node = TRUE

    def valid(self, lane: Node | int) -> Node:
        if not self.window:
            return self.active
        low, high = self.window
        return scalar.all_of(self.active, scalar.negation(index.less(lane, low)), index.less(lane, high))

    def expand(self, value: Node, results: Mapping[Node, Sequence[Node]] | None = None) -> list[Node]:
        """`value` for each lane. `results` has the same for nodes that the schedule computed."""

        def per_row(node: Node) -> Node | None:
            if node.op in scalar.MASKED and self.inner is not None and not node.varies_with(*self.inner):
                args = [*node.args[:-1], scalar.all_of(node.args[-1], self.outer)]
                return Node(PER_ROW[node.op], node.dtype, args, node.attr)
            return None

        placed = rewrite(substitute(rewrite(value, per_row), self.placement), self._guard)
        lanes = []
        for lane in range(self.width):
            values = {node: each[lane] for node, each in (results or {}).items()}
            lanes.append(substitute(placed, values | ({self.lane: index.of(lane)} if self.width > 1 else {})))
        return lanes

    def _guard(self, node: Node) -> Node | None:
        if node.op in PER_ROW_UNDONE:
            return Node(PER_ROW_UNDONE[node.op], node.dtype, node.args, node.attr)
        if node.op not in scalar.MASKED:
            return None
        *args, mask = node.args
        if node.op == "read" and not mask.varies_with(self.lane):
            if start := _vector_start(node.attr, args[0], self.lane, self.width):
                parts = (start, scalar.all_of(mask, self.active), *self.window)
                vector = Node("vector", node.dtype, parts, (node.attr, self.width))
                return Node("lane", node.dtype, (vector, self.lane))
        guard = self.valid(self.lane) if node.varies_with(self.lane) else self.active
        return Node(node.op, node.dtype, (*args, scalar.all_of(mask, guard)), node.attr)

    def fold(self, step: Step, values: Sequence[Node], neutral: Node) -> Node:
        """Combines the lanes that are inside the data."""
        values = [scalar.cast(value, accumulator_dtype(value.dtype)) for value in values]
        if self.window:
            return combine(
                step.reduction, [scalar.select(self.valid(i), v, neutral) for i, v in enumerate(values)]
            )
        return scalar.select(self.active, combine(step.reduction, values), neutral)

    def store(self, tensor: Tensor, offset: Node, values: Sequence[Node]) -> None:
        placed = substitute(offset, self.placement)
        if start := _vector_start(self.kernel.context.home(tensor), placed, self.lane, self.width):
            self.kernel.write_vector(tensor, start, values, self.active, self.window)
        else:
            for lane, (at, value) in enumerate(zip(self.expand(offset), values, strict=True)):
                self.kernel.write(tensor, at, value, self.valid(lane))

    def finish(self, steps: Iterable[Step], results: Mapping[Node, Sequence[Node]] | None = None) -> None:
        """Stores those steps that are needed later. All are computed first: one may overwrite an input."""
        pending = [(step, self.expand(step.result, results)) for step in steps if step.is_stored]
        for read in find("read", *(value for _, values in pending for value in values)):
            self.kernel.value(read)
        start_loads(self.kernel, (value for _, values in pending for value in values))
        for step, values in pending:
            self.store(step.tensor, step.offset, values)


def combine(kind: Reduction, values: Sequence[Node]) -> Node:
    """Pairwise, for accuracy and so that the operations overlap."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return scalar.apply(kind, combine(kind, values[:half]), combine(kind, values[half:]))


def start_loads(kernel: Kernel, values: Iterable[Node]) -> None:
    """Issues the loads that wait for nothing, so that all are in flight before the first is used."""
    waiting: set[Node] = set()
    for node in walk(*values, skip=kernel.known):
        if node.op == "result" or not waiting.isdisjoint(node.args):
            waiting.add(node)
        elif node.op in ("vector", "read"):
            kernel.value(node)


def prefetch(kernel: Kernel, values: Iterable[Node]) -> None:
    """Has the L2 cache fetch what these will load, but for loads that would have to wait for others."""
    for node in walk(*values, skip=kernel.known):
        if node.op in ("vector", "read") and {"vector", "read"}.isdisjoint(n.op for n in walk(*node.args)):
            tensor = node.attr[0] if node.op == "vector" else node.attr
            offset, mask, *_ = node.args
            kernel.do("tto::prefetch", kernel.address(tensor, offset), mask)


def load_chunks(kernel: Kernel, steps: Sequence[Step], chunks: Sequence[Lanes]) -> Loaded:
    """What each step combines, in each of a thread's chunks, with all the loads started."""
    loaded = {step.result: [lanes.expand(step.value) for lanes in chunks] for step in steps}
    start_loads(kernel, (value for each in loaded.values() for values in each for value in values))
    return loaded


def accesses(group: Group) -> list[tuple[Tensor, Node, Node]]:
    """(tensor, offset, mask) for each read and each write."""
    reads = [(read.attr, read.args[0], read.args[1]) for read in group.reads()]
    return reads + [(step.tensor, step.offset, TRUE) for step in group.steps if step.is_stored]


def coalesced(group: Group, axes: Sequence[Node]) -> tuple[Group, list[Node]]:
    """The axes but for those of extent 1, with neighbours merged where no access minds."""

    def divisions(candidate: Group) -> int:
        nodes = walk(*(node for step in candidate.steps for node in (step.value, step.offset)))
        return sum(node.op in ("div", "mod") for node in nodes)

    kept = [axis for axis in positions(axes) if axis.op == "axis"]
    for position in reversed(range(1, len(kept))):
        merged = index.axis(extent_of(pair := kept[position - 1 : position + 1]))
        if divisions(candidate := group.substituted(unfolded(pair, merged))) <= divisions(group):
            group, kept[position - 1 : position + 1] = candidate, [merged]
    return group, kept


def is_unit_stride(offset: Node, axis: Node) -> bool:
    """Whether `offset` mostly grows by one with `axis`: everywhere but where an inner axis wraps."""
    terms = index.terms(offset)
    inner = (m[0] for m, c in terms.items() if c == 1 and len(m) == 1)
    return any(atom is axis or (atom.op == "mod" and is_unit_stride(atom.args[0], axis)) for atom in inner)


def vector_width(group: Group, axis: Node) -> int:
    """Lanes enough for 16 bytes of the narrowest streamed tensor, and 32 at most of the widest."""
    sizes = [DTYPES[t.dtype].size for t, offset, _ in accesses(group) if is_unit_stride(offset, axis)]
    return min(VECTOR_BYTES // min(sizes), 2 * VECTOR_BYTES // max(sizes)) if sizes else 1


def at_flat_position(group: Group, flat: Node) -> Placement:
    return dict(zip(group.axes, index.unflatten(flat, group.extents), strict=True))


def align(
    context: Context,
    group: Group,
    width: int,
    place: Callable[[Group, Node], Placement],
    whole: Sequence[int] = (),
) -> Group:
    """`group`, with the fewest sizes known to be multiples of `width` that give the most vectors.

    `place` lays the group's axes over a position. The extents numbered in `whole` should divide too.
    Each size that is relied on becomes a guard. For `x[n, d] + b[d]` and a width of 4, a vector of `b`
    needs `d % 4 == 0` and nothing of `n`. So `d` is rewritten as `4 * (d // 4)`, from which the index
    algebra can see that every vector is aligned.
    """
    if width == 1:
        return group
    lane = new_lane(width)
    position = index.add(index.mul(index.axis(), width), lane)

    def scaled(symbols: Iterable[Node]) -> dict[Node, Node]:
        return {s: index.mul(width, index.host("//", s, width, signed=s.attr[1])) for s in symbols}

    def faults(symbols: Iterable[Node]) -> int:
        """How many accesses would still not be whole vectors, if these were multiples of `width`."""
        values = scaled(symbols)
        bare = Group(tuple(substitute(axis, values) for axis in group.axes))
        placement = place(bare, position)
        count = sum(index.exact_quotient(bare.extents[i], width) is None for i in whole)
        for tensor, *nodes in accesses(group):
            offset, mask = (substitute(substitute(node, values), placement) for node in nodes)
            is_whole = not offset.varies_with(lane) or _vector_start(tensor, offset, lane, width)
            count += not is_whole or mask.varies_with(lane)
        return count

    nodes = [node for _, *pair in accesses(group) for node in pair]
    candidates = sorted(find("symbol", *nodes, *group.axes), key=lambda s: str(s.attr))
    ragged: list[Node] = []
    while True:
        needed, best = list(candidates), faults(candidates)
        for symbol in candidates:
            if faults(fewer := [s for s in needed if s is not symbol]) <= best:
                needed = fewer
        failed = next((symbol for symbol in needed if not context.divides(width, symbol)), None)
        if failed is None:
            if best:
                note_narrow_accesses(context, width, ragged)
            return group.substituted(scaled(needed))
        candidates.remove(failed)
        ragged.append(failed)


def note_narrow_accesses(context: Context, width: int, sizes: Sequence[Node]) -> None:
    """Tells `explain()` that vectors were given up. `sizes` are to blame, if any are known to be."""
    what = " or ".join(map(shown, sizes)) or "a fixed size, a stride or an offset"
    verb = "is not" if sizes and not context.case.general else "is not known to be"
    context.notes.append(f"some accesses are not whole vectors, as {what} {verb} a multiple of {width}")
