"""Reductions of rows too long for registers, and of whole tensors: threads loop along the row.

Few rows are split among blocks, so that the chip is full. A maximum and a sum of exp(x - maximum),
as in softmax and cross-entropy, take one pass: the sum is rescaled whenever the maximum grows.
"""

import math
from dataclasses import replace

from ..graph import index, scalar
from ..graph.fusion import Group, Step, neutral
from ..graph.index import ONE
from ..graph.node import Node, find, substitute
from ..graph.tensor import Tensor
from ..spec import dtypes
from . import partials
from .context import MULTIPROCESSORS, Context, either, power_of_two
from .kernel import Kernel, Variable
from .lanes import combine, start_loads
from .rows import Rows, launch_rows

THREADS = 256
UNROLL = 4
ENOUGH_BLOCKS = MULTIPROCESSORS * 16
ONE_WAVE_VECTORS = 2**22  # Up to here a second wave of blocks costs more than it evens out.


def _rescaled(group: Group, step: Step) -> Step | None:
    """The maximum m, if `step` adds up exp(x - m) or weight * exp(x - m), with m the greatest x."""
    weight, power = step.value.args if step.value.op == "mul" else (index.ZERO, step.value)
    for other in group.with_role("reduce"):
        is_pair = (step.kind, other.kind) == ("add", "max") and not find("result", weight, other.value)
        if is_pair and dtypes.is_float(other.tensor.dtype) and power is _power(other.value, other.result):
            return other
    return None


def _power(value: Node, largest: Node) -> Node:
    return scalar.apply("exp", scalar.apply("sub", value, largest))


def _finite(largest: Node) -> Node:
    """While every element so far is -inf, their sum is 0 and not NaN."""
    return scalar.select(scalar.apply("lt", -math.inf, largest), largest, 0)


def applies(group: Group) -> bool:
    """Whether one pass serves, with nothing to write but for whole rows."""
    waiting = (step for step in group.with_role("reduce") if find("result", step.value))
    return not group.with_role("element", "column") and all(_rescaled(group, step) for step in waiting)


def schedule(context: Context, group: Group, may_split: bool = True) -> list[Kernel]:
    rows = Rows.of(context, group) if may_split else Rows(group, 1, index.ZERO)
    group, steps = rows.group, rows.group.with_role("reduce")
    unroll = 2 * UNROLL if rows.width == 1 else UNROLL // 2 if rows.is_clipped else UNROLL
    threads = power_of_two(index.ceildiv(rows.vectors, unroll), THREADS)
    stride = index.mul(threads, unroll)
    splits = ONE
    if may_split and not context.at_most(ENOUGH_BLOCKS, rows.count):
        is_small = index.host("<=", index.mul(rows.count, rows.vectors), ONE_WAVE_VECTORS)
        blocks = either(is_small, ENOUGH_BLOCKS // 2, ENOUGH_BLOCKS)
        wanted = index.ceildiv(blocks, index.maximum(rows.count, 1))
        splits = index.maximum(index.minimum(wanted, index.ceildiv(rows.vectors, stride)), 1)

    kernel = Kernel(context, "long_row")
    unit, number = launch_rows(kernel, index.mul(rows.count, splits), threads, THREADS)
    row, split = index.divmod_(unit, splits)
    is_row, row = index.less(row, rows.count), kernel.position(row, rows.count)
    totals = {step.tensor: Variable(kernel, neutral(step)) for step in steps}
    maxima = {step.tensor: _rescaled(group, step) for step in steps}
    with kernel.loop(index.ceildiv(rows.vectors, index.mul(stride, splits))) as turn:
        first = kernel.position(
            index.add(index.mul(index.add(index.mul(turn, splits), split), stride), number)
        )
        chunks = [
            rows.lanes(kernel, row, is_row, index.add(first, index.mul(threads, i)), i == 0)
            for i in range(unroll)
        ]
        start_loads(
            kernel, (value for step in steps for lanes in chunks for value in lanes.expand(step.value))
        )
        before = {tensor: total.get() for tensor, total in totals.items()}
        after: dict[Tensor, Node] = {}
        for step in steps:
            value, so_far = step.value, before[step.tensor]
            if largest := maxima[step.tensor]:
                value = substitute(value, {largest.result: (shift := _finite(after[largest.tensor]))})
                so_far = scalar.apply("mul", so_far, _power(before[largest.tensor], shift))
            parts = [lanes.fold(step, lanes.expand(value), neutral(step)) for lanes in chunks]
            after[step.tensor] = scalar.apply(step.kind, so_far, combine(step.kind, parts))
            totals[step.tensor].set(after[step.tensor])

    writer = rows.single(kernel, row, is_row, index.equal(number, 0))
    buffers = {step.tensor: partials.buffer(step, splits, rows.count) for step in steps}
    reduced: dict[Tensor, Node] = {}
    for position, step in enumerate(steps):
        value = totals[step.tensor].get()
        if largest := maxima[step.tensor]:
            is_last = (
                index.less(0, rows.length) if splits is ONE else index.FALSE
            )  # Then a row of -inf gives NaN.
            shift = scalar.select(is_last, reduced[largest.tensor], _finite(reduced[largest.tensor]))
            value = scalar.apply("mul", value, _power(totals[largest.tensor].get(), shift))
        helper = f"tto::row_reduce<{partials.combiner(step)}, {position}, 0>"
        reduced[step.tensor] = kernel.call(helper, value.dtype, value, neutral(step), threads)
        if splits is ONE:
            kernel.known[step.result] = kernel.value(scalar.cast(reduced[step.tensor], step.tensor.dtype))
        else:
            kernel.write(buffers[step.tensor], unit, reduced[step.tensor], writer.active)
    if splits is ONE:
        writer.finish(group.steps)
        return [kernel]
    rest = partials.remainder(group, buffers, splits, by_row=True)
    parts_of = {step.tensor: step.value for step in rest.steps}
    for position, step in enumerate(rest.steps):
        if largest := maxima.get(step.tensor):
            rest.steps[position] = replace(
                step, value=scalar.apply("mul", step.value, _power(parts_of[largest.tensor], largest.result))
            )
    return [kernel, *schedule(context, rest, may_split=False)]
