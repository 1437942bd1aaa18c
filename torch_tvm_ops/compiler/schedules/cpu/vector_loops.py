"""Elementwise work on the CPU: vectors along the last axis, of which a task takes a piece."""

from torch_tvm_ops.compiler.codegen.context import Context
from torch_tvm_ops.compiler.codegen.cpu.code import Code
from torch_tvm_ops.compiler.codegen.cpu.nest import Nest, piece, tasks, width_for
from torch_tvm_ops.compiler.codegen.kernel import Kernel
from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.passes.contractions import extent_of
from torch_tvm_ops.compiler.passes.fusion import Group

PIECE = 2048
MAX_UNROLLED = 16  # points


def plan(context: Context, group: Group) -> Group | None:
    return group if group.leader is None else None


def schedule(context: Context, group: Group) -> list[Kernel]:
    nest, code = Nest.of(group), Code(context, "loops")
    *outer, last = nest.rows or [index.axis(1)]
    width, inner = width_for(context, last, may_be_short=bool(outer)), list[Node]()
    # A few points of fixed number, as of a tiny matrix, are written out inside a loop over the axis before.
    while width == 1 and outer and 0 < (index.static(extent_of([last, *inner])) or 0) <= MAX_UNROLLED:
        inner.insert(0, last)
        last = outer.pop()
    length = index.extent(last)
    work = index.mul(index.minimum(length, PIECE), extent_of(inner), nest.work)
    with tasks(code, [*map(index.extent, outer), index.ceildiv(length, PIECE)], work) as (*places, number):

        def body(position: Node) -> None:
            with code.spanned(inner, ((index.ZERO, index.extent(axis)) for axis in inner)) as at:
                code.finish(nest.group.steps, at | dict(zip(outer, places, strict=True)) | {last: position})

        code.sweep(*piece(code, number, PIECE, length), width, body)
    return [code.to_kernel()]
