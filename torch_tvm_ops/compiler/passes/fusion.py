"""Groups stored tensors into kernels.

A kernel ranges over `rows` by `columns`. Tensors share one when, written in terms of that row and
column, each reads the others only at the element that its own thread holds. For softmax:

    reduce   m[row]         = max of x[row, column]
    reduce   s[row]         = sum of exp(x[row, column] - m)
    element  y[row, column] = exp(x[row, column] - m) / s

Only y is written. A step that read m[column] would need another row's threads, and so another kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.kinds import Reduction, reduction
from torch_tvm_ops.compiler.ir.node import Node, find, rewrite, substitute
from torch_tvm_ops.compiler.ir.tensor import (
    Computed,
    Constant,
    Input,
    Map,
    Reduce,
    Result,
    Scan,
    Tensor,
    positions,
)

from .inlining import Stored

MAX_MEMBERS = 16  # More would save little traffic, and cost registers and time to compile.
LOOK_BACK = 8  # how many earlier kernels a tensor may try to join
FEW = 8  # results of a row, as of a small top-k
AFFINE = "affine"  # the kind of a scan that has a factor: see codegen/running.py


# "element": a value for each row and column. "row": one for each row. "reduce" and "scan" combine
# along a row, and "column" adds up each column.
Role = Literal["element", "row", "reduce", "scan", "column"]


@dataclass
class Step:
    tensor: Tensor
    role: Role
    value: Node
    indices: list[Node]
    offset: Node  # where it is stored
    kind: str = ""
    is_stored: bool = True  # written to memory, as another kernel or the caller reads it

    @property
    def reduction(self) -> Reduction:
        """`kind`, of a step that has one."""
        return reduction(self.kind)

    @property
    def result(self) -> Node:
        """What later steps use for this one. The schedule supplies a reduction's or a scan's."""
        return Node("result", self.tensor.dtype, attr=self.tensor) if self.kind else self.value


@dataclass
class Group:
    axes: tuple[Node, ...]  # (row, column) with a reduction or scan, else the first tensor's
    steps: list[Step] = field(default_factory=list)
    leader: Computed | None = None  # the reduction or scan that sets the rows and columns
    reason: str = ""  # why its first tensor did not join the step before; empty if there is none

    @property
    def extents(self) -> list[Node]:
        return [axis.args[0] for axis in self.axes]

    @property
    def is_reversed(self) -> bool:
        return isinstance(self.leader, Scan) and self.leader.is_reversed

    def with_role(self, *roles: Role) -> list[Step]:
        return [step for step in self.steps if step.role in roles]

    def reads(self) -> list[Node]:
        return find("read", *(step.value for step in self.steps))

    def substituted(self, values: Mapping[Node, Node]) -> "Group":
        steps = [
            replace(step, value=substitute(step.value, values), offset=substitute(step.offset, values))
            for step in self.steps
        ]
        return replace(self, axes=tuple(substitute(axis, values) for axis in self.axes), steps=steps)


Objection = Callable[[Group], str | None]  # why no rule makes one kernel of a group, if none does


def fuse(stored: Stored, objection: Objection) -> list[Group | Tensor]:
    """The kernels, and the tensors that no group computes, in the order to run them."""
    items: list[Group | Tensor] = []
    homes: dict[Tensor, int] = {}
    barrier = 0
    for tensor in stored.order:
        definition = stored.definitions.get(tensor)
        if isinstance(tensor, Input | Constant):
            homes[tensor] = -1
            continue
        if not isinstance(definition, Map | Reduce | Scan):
            homes[tensor] = len(items)
            items.append(tensor)
            if isinstance(tensor, Result) and tensor.call.defines:
                barrier = len(items)  # What follows may have a size that only now is known.
            continue
        # It cannot run before its sources. Of the kernels since, it joins the first that takes it.
        first = max(barrier, len(items) - LOOK_BACK, *(homes[s] for s in stored.sources(tensor)))
        refusals = []
        for position in range(len(items) if tensor in stored.copies else first, len(items)):
            joined = _join(stored, items[position], tensor, objection)
            if isinstance(joined, Group):
                items[position], homes[tensor] = joined, position
                break
            refusals.append(joined)
        else:
            if items and not refusals and tensor not in stored.copies:
                refusals.append("it follows a call that sets a size")
            homes[tensor] = len(items)
            items.append(replace(alone(tensor, definition), reason=refusals[-1] if refusals else ""))
    needed = {s for t in stored.order for s in stored.sources(t) if homes[s] != homes[t]}
    for item in items:
        for step in item.steps if isinstance(item, Group) else ():
            step.is_stored = step.tensor in needed or step.tensor in stored.operands
    return items


def _join(stored: Stored, item: Group | Tensor, tensor: Tensor, objection: Objection) -> Group | str:
    """`item` with `tensor` as its last step, or the reason why that cannot be."""
    if isinstance(item, Group) and item.steps[0].tensor in stored.copies:
        return "it follows a copy that turns its input around"
    if not isinstance(item, Group):
        return f"it follows {'a call' if isinstance(item, Result) else 'a scatter'}, which nothing can join"
    if len({step.tensor for step in item.steps}) >= MAX_MEMBERS:
        return f"the earlier kernel is full, with {MAX_MEMBERS} tensors"
    group, members = replace(item, steps=list(item.steps)), [tensor]
    if item.leader is None and not isinstance(definition := stored.definitions[tensor], Map):
        # The first reduction or scan brings rows and columns, over which the others are laid anew.
        group = replace(_domain(definition), reason=item.reason)
        members = [*(step.tensor for step in item.steps), tensor]
    for member in members:
        options = [_connect(group, step) for step in _placements(group, member, stored.definitions[member])]
        steps = [option for option in options if isinstance(option, Step)][:1]
        if not (steps := steps or _few_for_each_row(group, member, stored.definitions[member])):
            return str(options[0]) if options else "it does not fit the earlier kernel's rows and columns"
        group.steps += steps
    return f"no rule takes it with the earlier kernel ({why})" if (why := objection(group)) else group


def _few_for_each_row(group: Group, tensor: Tensor, definition: Computed) -> list[Step]:
    """A tensor with a few elements for each row, all made of the row's results, is so many "row" steps."""
    count = index.static(definition.shape[-1]) if isinstance(definition, Map) and definition.shape else None
    if not count or count > FEW or not isinstance(group.leader, Reduce):
        return []
    *rows, last = definition.axes
    if _size(rows) is not group.extents[0] or any(
        r.varies_with(last) for r in find("read", definition.value)
    ):
        return []
    steps = []
    for column in map(index.of, range(count)):
        at = [*index.unflatten(positions(group.axes)[0], definition.shape[:-1]), column]
        value = substitute(definition.value, dict(zip(definition.axes, at, strict=True)))
        if not isinstance(step := _connect(group, Step(tensor, "row", value, at, tensor.offset(at))), Step):
            return []
        steps.append(step)
    return steps


def alone(tensor: Tensor, definition: Computed) -> Group:
    """A kernel for one tensor."""
    group = _domain(definition)
    group.steps.append(_placements(group, tensor, definition)[0])
    return group


def _domain(definition: Computed) -> Group:
    """A group with no steps yet, which ranges over what `definition` does."""
    if isinstance(definition, Map):
        return Group(definition.axes)
    return Group(tuple(index.axis(_size(axes)) for axes in split_axes(definition)), leader=definition)


def split_axes(definition: Computed) -> tuple[Sequence[Node], Sequence[Node]]:
    """The axes that make up the rows, and those along a row."""
    if isinstance(definition, Scan):
        along = definition.axes[definition.along]
        return [axis for axis in definition.axes if axis is not along], [along]
    return definition.axes, definition.over if isinstance(definition, Reduce) else ()


def _size(axes: Sequence[Node]) -> Node:
    return index.product(axis.args[0] for axis in axes)


def _placements(group: Group, tensor: Tensor, definition: Computed) -> list[Step]:
    """The ways in which a tensor's axes could be laid over the group's.

    An option is a role, and for some runs of the tensor's axes the flat position that each unfolds. In
    a group of b * n rows by d columns, y[b, n, d] is an "element" at row * d + column, m[b, n] is a
    "row" at row, and a sum over b and n, of shape [d], is a "column".
    """
    outer, inner = split_axes(definition)
    options: list[tuple[Role, list[tuple[Sequence[Node], Node]]]] = []
    at, extents = positions(group.axes), group.extents
    if isinstance(definition, Map):
        if _size(outer) is index.product(extents):
            options.append(("element", [(outer, index.flatten(at, extents))]))
        if isinstance(group.leader, Reduce) and _size(outer) is extents[0]:
            options.append(("row", [(outer, at[0])]))
        if isinstance(group.leader, Reduce) and len(kept := group.leader.shape) == len(outer):
            # The reduced dimensions were kept, with size 1, as for a softmax over a middle axis.
            across = [axis for axis, size in zip(outer, kept, strict=True) if size is not index.ONE]
            along = [axis for axis in outer if axis not in across]
            if [_size(across), _size(along)] == extents:
                options.append(("element", [(across, at[0]), (along, at[1])]))
        if isinstance(scan := group.leader, Scan) and definition.shape == scan.shape:
            across = [axis for position, axis in enumerate(outer) if position != scan.along]
            options.insert(0, ("element", [(across, at[0]), ([outer[scan.along]], at[1])]))
    elif isinstance(definition, Scan):
        if definition is group.leader:
            options.append(("scan", [(outer, at[0]), (inner, at[1])]))
    elif isinstance(definition, Reduce) and isinstance(group.leader, Reduce):
        if [_size(outer), _size(inner)] == extents:
            options.append(("reduce", [(outer, at[0]), (inner, at[1])]))
        if [_size(inner), _size(outer)] == extents and definition.kind == "add":
            options.append(("column", [(outer, at[1]), (inner, at[0])]))
    steps = []
    for role, layout in options:
        values: dict[Node, Node] = {}
        for axes, flat in layout:
            values |= zip(axes, index.unflatten(flat, [axis.args[0] for axis in axes]), strict=True)
        indices = [values[axis] for axis in definition.axes]
        kind = getattr(definition, "kind", "")
        value = substitute(definition.value, values)
        if isinstance(definition, Scan) and definition.factor:
            kind, factor = AFFINE, substitute(definition.factor, values)
            value = Node("helper", "uint64", (factor, value), "tto_affine")
        steps.append(Step(tensor, role, value, indices, tensor.offset(indices), kind))
    return steps


def _connect(group: Group, step: Step) -> Step | str:
    """`step`, taking the group's values from registers. Or why it cannot, or would gain nothing."""
    if not group.steps:
        return step
    # Of a tensor with several steps this has the last. A read of another fails the test of its offset.
    earlier = {other.tensor: other for other in group.steps}
    reads = find("read", step.value)
    inner = [read for read in reads if read.attr in earlier]
    for read in inner:
        source = earlier[read.attr]
        if source.role == "column":
            return "it needs a column's sum, which is whole only when the earlier kernel ends"
        if read.args[0] is not source.offset or (step.role, source.role) == ("row", "element"):
            return "it reads elements that other threads of the earlier kernel compute"
    if not inner:
        whole = [axis for axis in positions(group.axes) if axis.op == "axis"]
        if not any(all(map(read.varies_with, whole)) for read in set(reads) & set(group.reads())):
            return "it would save no reads by joining the earlier kernel"

    def forward(node: Node) -> Node | None:
        return earlier[node.attr].result if node.op == "read" and node.attr in earlier else None

    return replace(step, value=rewrite(step.value, forward))


def accumulator_dtype(dtype: str) -> str:
    """Shuffles and atomics work on 32 or 64 bits."""
    return dtype if dtype in ("float32", "float64", "int64", "uint64", "uint32") else "int32"


def neutral(step: Step) -> Node:
    """What the step's accumulator starts from."""
    dtype = step.tensor.dtype
    return scalar.cast(scalar.identity(step.reduction, dtype), accumulator_dtype(dtype))
