"""What the CPU's rules for reductions have in common: their totals' dtypes, and cutting a long one into
parts."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch_tvm_ops.compiler.codegen.context import Context, Declined, Temporary
from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.node import Node, find
from torch_tvm_ops.compiler.ir.tensor import Tensor, positions
from torch_tvm_ops.compiler.passes.contractions import extent_of
from torch_tvm_ops.compiler.passes.fusion import Group, Step
from torch_tvm_ops.compiler.passes.inlining import read

from .code import WIDTH
from .nest import Nest

MAX_REDUCTIONS = 4  # Each is a pass that computes its operand anew.
FEW_TASKS = 4  # With fewer, a kernel of several passes would leave threads idle.
MAX_PARTS, PART_SIZE = 64, 2**15  # tasks in all, and the fewest points that are worth one


def total_dtype(step: Step) -> str:
    """Long chains of float32 would lose far more than torch's sums do. So short ones are added in doubles."""
    dtype = step.value.dtype
    return "float64" if dtype == "float32" and step.kind == "add" else "int32" if dtype == "bool" else dtype


def chain_dtype(step: Step) -> str:
    return "int32" if step.value.dtype == "bool" else step.value.dtype


def identity(step: Step, dtype: str) -> Node:
    return scalar.cast(scalar.identity(step.reduction, step.tensor.dtype), dtype)


def objection(context: Context, group: Group, task_count: Node) -> Declined | None:
    """Why neither rule should take the group, if so."""
    if group.with_role("column"):
        return Declined("it cannot sum rows and columns in one loop")
    if len(reductions := group.with_role("reduce")) > MAX_REDUCTIONS:
        return Declined(f"its loops would repeat too much work with over {MAX_REDUCTIONS} reductions")
    is_one_pass = not group.with_role("element") and not find("result", *(step.value for step in reductions))
    if (
        reductions
        and not is_one_pass
        and _is_long(context, group.extents)
        and context.at_most(task_count, FEW_TASKS - 1)
    ):
        return Declined("its few long rows can be shared among threads only one reduction at a time")
    return None


def _is_long(context: Context, extents: Iterable[Node]) -> bool:
    return context.at_most(4 * PART_SIZE, index.product(extents))


@dataclass
class Parts:
    """A reduction with too few rows for the threads is cut along its first column axis. One kernel leaves a
    total for each part, and another combines those. The cuts follow the sizes alone, so the result has
    the same bits with any number of threads."""

    count: Node
    size: Node
    totals: dict[Tensor, Tensor]  # for each step's tensor, by part and row

    @staticmethod
    def of(context: Context, nest: Nest, task_count: Node) -> "Parts | None":
        extents = [*map(index.extent, (*nest.rows, *nest.columns))]
        if nest.with_role("element", "scan") or len(nest.passes()) > 1:
            return None
        if not _is_long(context, extents) or not context.at_most(task_count, MAX_PARTS // 2):
            return None
        wanted = index.minimum(
            index.ceildiv(index.product(extents), PART_SIZE), index.div(MAX_PARTS, task_count)
        )
        length = index.extent(nest.columns[0])
        step = WIDTH if len(nest.columns) == 1 else 1
        size = index.mul(
            step, index.maximum(index.ceildiv(length, index.mul(step, index.maximum(wanted, 1))), 1)
        )
        shape = (count := index.ceildiv(length, size), extent_of(nest.rows))
        return Parts(
            count, size, {s.tensor: Temporary(total_dtype(s), shape) for s in nest.with_role("reduce")}
        )

    def offset(self, nest: Nest, part: Node) -> Node:
        return index.flatten([part, *positions(nest.rows)], [self.count, *map(index.extent, nest.rows)])

    def combination(self, nest: Nest) -> Nest:
        """What the second kernel does."""
        part = index.axis(self.count)
        steps = [
            replace(step, value=read(self.totals[step.tensor], self.offset(nest, part)))
            if step.kind
            else step
            for step in nest.group.steps
        ]
        return Nest(replace(nest.group, steps=steps), nest.rows, [part])
