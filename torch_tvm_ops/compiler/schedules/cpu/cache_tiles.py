"""Elementwise work on the CPU with an input that is contiguous along another axis than the output.

A task turns a tile of that input around on the stack, a square of registers at a time. It then goes on as any
elementwise work, so both the input and the output move in whole cache lines.
"""

from dataclasses import dataclass

from torch_tvm_ops.compiler.codegen.context import Context, Declined
from torch_tvm_ops.compiler.codegen.cpu import memory
from torch_tvm_ops.compiler.codegen.cpu.arithmetic import stored_element
from torch_tvm_ops.compiler.codegen.cpu.code import WIDTH, Code, Placement, Span
from torch_tvm_ops.compiler.codegen.cpu.llvm import Value
from torch_tvm_ops.compiler.codegen.cpu.nest import Nest, piece, tasks
from torch_tvm_ops.compiler.codegen.kernel import Kernel
from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.index import ZERO
from torch_tvm_ops.compiler.ir.node import Node, substitute
from torch_tvm_ops.compiler.ir.tensor import Tensor, positions
from torch_tvm_ops.compiler.passes.fusion import Group
from torch_tvm_ops.compiler.passes.inlining import read

SQUARE = 8
LINES, LENGTH = 32, 128  # of a tile, as the output sees it
MAX_STAGED = 4


@dataclass
class Plan:
    nest: Nest
    across: Node  # the axis along which the staged reads are contiguous
    staged: list[Node]


def _crossing(group: Group, axis: Node, last: Node) -> list[Node]:
    return [
        node
        for node in group.reads()
        if node.args[1] is index.TRUE
        and index.coefficient(node.args[0], axis) is index.ONE
        and node.varies_with(last)
        and index.coefficient(node.args[0], last) not in (None, index.ONE)
    ]


def plan(context: Context, group: Group) -> Plan | Declined | None:
    axes = [axis for axis in positions(group.axes) if axis.op == "axis"]
    if group.leader is not None or not any(_crossing(group, axis, axes[-1]) for axis in axes[:-1]):
        return None
    *outer, last = (nest := Nest.of(group)).rows
    across = max(outer, key=lambda axis: len(_crossing(nest.group, axis, last)), default=last)
    if not 0 < len(staged := _crossing(nest.group, across, last)) <= MAX_STAGED:
        return None
    if any(context.at_most(index.extent(axis), SQUARE - 1) for axis in (across, last)):
        return Declined(f"a side is shorter than {SQUARE}")
    return Plan(nest, across, staged)


def schedule(context: Context, plan: Plan) -> list[Kernel]:
    code, across, last = Code(context, "tiles"), plan.across, plan.nest.rows[-1]
    outer = [axis for axis in plan.nest.rows[:-1] if axis is not across]
    counts = [index.ceildiv(index.extent(last), LENGTH), index.ceildiv(index.extent(across), LINES)]
    work = index.mul(
        index.minimum(index.extent(across), LINES), index.minimum(index.extent(last), LENGTH), plan.nest.work
    )
    with tasks(code, [*map(index.extent, outer), *counts], work) as (*places, along, down):
        at = dict(zip(outer, places, strict=True))
        lines, run = (
            piece(code, down, LINES, index.extent(across)),
            piece(code, along, LENGTH, index.extent(last)),
        )
        tiles = {node: _staged(code, node, at, {across: lines, last: run}) for node in plan.staged}
        with code.count(*lines) as line:

            def body(position: Node) -> None:
                slot = index.add(index.mul(index.sub(line, lines[0]), LENGTH), index.sub(position, run[0]))
                cached = {node: read(tile, slot) for node, tile in tiles.items()}
                code.finish(plan.nest.group.steps, at | cached | {across: line, last: position})

            code.sweep(*run, WIDTH, body)
    return [code.to_kernel()]


def _staged(code: Code, node: Node, at: Placement, spans: dict[Node, Span]) -> Tensor:
    tile, element = code.local(node.dtype, LINES * LENGTH), stored_element(node.dtype)
    (across, lines), (last, run) = spans.items()
    heights, lengths = (index.sub(stop, start) for start, stop in (lines, run))

    def address(line: Node, column: Node, is_in_tile: bool) -> Value:
        if is_in_tile:
            return code.address(
                code.base(tile), element, code.value(index.add(index.mul(line, LENGTH), column))
            )
        place = {**at, across: index.add(lines[0], line), last: index.add(run[0], column)}
        return code.address(code.base(node.attr), element, code.value(substitute(node.args[0], place)))

    squares = [code.position(code.value(index.div(extent, SQUARE))) for extent in (heights, lengths)]
    with code.count(ZERO, squares[1]) as j, code.count(ZERO, squares[0]) as i:
        line, column = index.mul(i, SQUARE), index.mul(j, SQUARE)
        loaded = [
            code.load(address(line, index.add(column, k), False), element, SQUARE) for k in range(SQUARE)
        ]
        for k, vector in enumerate(memory.transposed(code, loaded)):
            code.store(vector, address(index.add(line, k), column, True))
    covered = [index.mul(count, SQUARE) for count in squares]
    below, beside = ((covered[0], heights), (ZERO, lengths)), ((ZERO, covered[0]), (covered[1], lengths))
    for rows, columns in (below, beside):  # The edges that whole squares leave go one element at a time.
        with code.count(*rows) as line, code.count(*columns) as column:
            code.store(code.load(address(line, column, False), element), address(line, column, True))
    return tile
