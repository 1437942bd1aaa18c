"""Reductions in two kernels: blocks leave partial results, and a second kernel combines them.

Atomics would need one kernel, but would give other bits on each run.
"""

from collections.abc import Mapping
from dataclasses import replace

from ..graph import index, scalar
from ..graph.fusion import Group, Step, accumulator_dtype
from ..graph.inlining import read
from ..graph.node import Node
from ..graph.tensor import Tensor, positions
from .context import Temporary


def combiner(step: Step) -> str:
    """The operation's name in csrc/kernels/memory.cuh."""
    return f"tto::{step.kind.capitalize()}"


def buffer(step: Step, splits: Node, rows: Node) -> Tensor:
    return Temporary(accumulator_dtype(step.tensor.dtype), (splits, rows))


def offset(row: Node, rows: Node, split: Node, splits: Node, by_row: bool) -> Node:
    return index.add(index.mul(row, splits), split) if by_row else index.add(index.mul(split, rows), row)


def remainder(group: Group, buffers: Mapping[Tensor, Tensor], splits: Node, by_row: bool) -> Group:
    """`group`, reducing over the partial results in place of the data."""
    axes = (group.axes[0], index.axis(splits))
    row, split = positions(axes)
    at = offset(row, group.extents[0], split, splits, by_row)
    steps = [
        replace(step, value=scalar.cast(read(buffers[step.tensor], at), step.tensor.dtype))
        if step.role == "reduce"
        else step
        for step in group.steps
    ]
    return replace(group, axes=axes, steps=steps)
