"""Picks the rule for each group, from its structure."""

from ..graph.fusion import Group
from ..graph.node import find
from ..graph.tensor import Scan
from . import column_reduction, elementwise, long_reduction, row_reduction, scan, serial, transpose
from .context import Context
from .kernel import Kernel


def admits(context: Context, group: Group) -> bool:
    """Whether some rule makes one kernel of `group`."""
    if not context.case.target.is_cuda:
        return not group.with_role("column")
    if group.leader is None or isinstance(group.leader, Scan):
        return True
    if column_reduction.applies(group):
        waits = find("result", *(step.value for step in group.with_role("reduce")))
        return not waits and not group.with_role("element", "column")
    return long_reduction.applies(group) or row_reduction.configure(context, group) is not None


def schedule(context: Context, group: Group) -> list[Kernel]:
    if not context.case.target.is_cuda:
        return serial.schedule(context, group)
    if group.leader is None:
        return transpose.schedule(context, group) or elementwise.schedule(context, group)
    if isinstance(group.leader, Scan):
        return scan.schedule(context, group)
    if column_reduction.applies(group):
        return column_reduction.schedule(context, group)
    if layout := row_reduction.configure(context, group):
        return row_reduction.schedule(context, layout)
    return long_reduction.schedule(context, group)
