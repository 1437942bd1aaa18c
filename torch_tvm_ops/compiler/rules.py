"""Picks the rule for each group: the first in a list that takes it.

A rule is a module in schedules/ with the two functions of `Rule`. To add one, write those and list the
module here, before the more general rules that it beats. tests/support/thread_rows.py is a small one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from torch_tvm_ops.errors import CompileError

from .codegen.context import Choice, Context, Declined
from .codegen.kernel import Kernel
from .passes.fusion import Group
from .schedules import (
    column_reduction,
    column_scan,
    elementwise,
    long_reduction,
    quantised_product,
    row_reduction,
    scan,
    short_reduction,
    stencil,
    tiled_product,
    transpose,
)
from .schedules.cpu import across_rows, along_rows, cache_tiles, vector_loops


class Rule(Protocol):
    """A plan is whatever a rule's `plan` wants its `schedule` to have: for most, the group itself."""

    __name__: str

    def plan(self, context: Context, group: Group, /) -> object:
        """A plan; or Declined, with the reason that `explain()` gives; or None for a group of another
        pattern. Fusion asks this of each group that it tries, so it writes no code."""

    def schedule(self, context: Context, plan: Any, /) -> list[Kernel]:
        """The kernels, in order. What it adds to `context.notes` is shown with the first."""


# For each pattern, the fastest rule comes first and the most general one last.
CUDA_RULES: list[Rule] = [
    transpose,
    stencil,
    elementwise,
    column_scan,
    scan,
    quantised_product,
    tiled_product,
    short_reduction,
    column_reduction,
    row_reduction,
    long_reduction,
]
CPU_RULES: list[Rule] = [cache_tiles, vector_loops, along_rows, across_rows]


def objection(context: Context, group: Group) -> str | None:
    """Why no rule makes one kernel of `group`, or None if one does."""
    reasons = []
    # The general rules go first, as they ask least about sizes, and each answer becomes a guard.
    for rule, _, plan in _plans(context, group, reversed(_rules(context))):
        if not isinstance(plan, Declined):
            return None
        reasons.append(f"{_name(rule)}: {plan.reason}")
    return "; ".join(reversed(reasons)) or "no rule has its pattern"


def schedule(context: Context, group: Group) -> list[Kernel]:
    declined = []
    for rule, own, plan in _plans(context, group, _rules(context)):
        if isinstance(plan, Declined):
            declined.append(f"{_name(rule)}: {plan.reason}")
            continue
        first, *rest = kernels = rule.schedule(own, plan)
        if rule in (column_reduction, row_reduction, long_reduction):
            tiled_product.warn_if_not_tiled(own, group)
        tensors = list(dict.fromkeys(step.tensor for step in group.steps))
        apart = [f"it is not part of the step before: {group.reason}"] if group.reason else []
        first.choice = Choice(_name(rule), tensors, declined, [*own.notes, *apart])
        for kernel in rest:
            kernel.choice = Choice(f"{_name(rule)}, to finish the launch before", tensors)
        return kernels
    raise CompileError(f"no rule takes a group of {len(group.steps)} tensors ({objection(context, group)})")


def _plans(context: Context, group: Group, rules: Iterable[Rule]) -> Iterator[tuple[Rule, Context, object]]:
    """The answers of the rules that have the group's pattern. Each has a context with its own notes."""
    for rule in rules:
        if (plan := rule.plan(own := replace(context, notes=[]), group)) is not None:
            yield rule, own, plan


def _rules(context: Context) -> list[Rule]:
    return CUDA_RULES if context.case.target.is_cuda else CPU_RULES


def _name(rule: Rule) -> str:
    return rule.__name__.rpartition(".")[2]
