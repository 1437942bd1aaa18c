"""Reductions that depend on another's result, in one pass with it.

Softmax's sum needs the maximum, a variance the mean, and argmax the maximum. Each is first taken
against the result of the elements seen so far, and is rebased whenever more of them come in.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.node import INDEX, Node, find, substitute
from torch_tvm_ops.compiler.ir.scalar import apply, cast, select
from torch_tvm_ops.compiler.passes.fusion import Group, Step
from torch_tvm_ops.spec import dtypes

from .context import Context, Declined, Temporary

State = Mapping[Node, Node]  # for each reduction's `result`, its total over some of the elements
# By `result`: given the state of some elements and that of a wider set, their share of the latter.
Rebasers = dict[Node, Callable[[State, State], Node]]


def _waiting(group: Group) -> list[Step]:
    return [step for step in group.with_role("reduce") if find("result", step.value)]


def applies(group: Group) -> bool:
    """Whether one pass serves, with nothing to write but for whole rows."""
    return obstacle(group) is None


def obstacle(group: Group) -> Declined | None:
    """Why one pass does not serve, if it does not."""
    if group.with_role("element", "column"):
        return Declined("it keeps no row in registers, so it can write only one value for each row")
    if not all(_match(group, step) for step in _waiting(group)):
        return Declined("one reduction needs another's result, which takes a second pass over the row")
    return None


def rebases_for_free(group: Group) -> bool:
    """Whether some reductions need another's result, and all can be rebased with no further total."""
    if not (waiting := _waiting(group)) or not all(_match(group, step) for step in waiting):
        return False
    return len(prepare(group)[0].with_role("reduce")) == len(group.with_role("reduce"))


def prepare(group: Group) -> tuple[Group, Rebasers]:
    """`group`, with values that are right for any part of a row."""
    rebasers: Rebasers = {}
    for step in _waiting(group):
        rule = _match(group, step)
        assert rule is not None
        group = rule(group, rebasers)
    return group, rebasers


def share(rebasers: Rebasers, step: Step, own: State, wider: State) -> Node:
    """What the elements behind `own` give to a wider total, of which earlier steps are in `wider`."""
    rebase = rebasers.get(step.result)
    return rebase(own, wider) if rebase else own[step.result]


def _match(group: Group, step: Step) -> Callable[[Group, Rebasers], Group] | None:
    for first in group.with_role("reduce"):
        if not find("result", first.value):
            if _is_sum_of_powers(step, first):
                return functools.partial(_sum_of_powers, step, first)
            if _is_sum_of_squares(step, first, group.extents[1]):
                return functools.partial(_sum_of_squares, step, first)
            if _is_position(step, first):
                return functools.partial(_position, step, first)
    return None


def _hidden(like: Step, value: Node, kind: str) -> Step:
    """A reduction that is not stored."""
    return replace(
        like, tensor=Temporary(value.dtype, like.tensor.shape), value=value, kind=kind, is_stored=False
    )


def _computed(group: Group, step: Step, reductions: list[Step], value: Node) -> Group:
    """`group`, in which `step` is `value`, a function of new reductions."""
    steps = []
    for other in group.steps:
        if other.tensor is step.tensor:
            steps += [*reductions, replace(other, role="row", value=value, kind="")]
        else:
            steps.append(replace(other, value=substitute(other.value, {step.result: value})))
    return replace(group, steps=steps)


def _power(value: Node, largest: Node) -> Node:
    return apply("exp", apply("sub", value, largest))


def _is_sum_of_powers(step: Step, first: Step) -> bool:
    """Of exp(x - m) or weight * exp(x - m), with m the greatest x."""
    weight, power = step.value.args if step.value.op == "mul" else (index.ZERO, step.value)
    is_pair = (step.kind, first.kind) == ("add", "max") and dtypes.is_float(first.tensor.dtype)
    return is_pair and not find("result", weight) and power is _power(first.value, first.result)


def _sum_of_powers(step: Step, first: Step, group: Group, rebasers: Rebasers) -> Group:
    def finite(largest: Node) -> Node:
        """While every element so far is -inf, their sum is 0 and not NaN."""
        return select(apply("eq", largest, -math.inf), 0, largest)

    largest = first.result
    total = _hidden(step, substitute(step.value, {largest: finite(largest)}), "add")
    rebasers[total.result] = lambda own, wider: apply(
        "mul", own[total.result], _power(own[largest], finite(wider[largest]))
    )
    is_undefined = scalar.all_of(apply("eq", largest, -math.inf), index.less(0, group.extents[1]))
    return _computed(group, step, [total], select(is_undefined, math.nan, total.result))


def _square(value: Node, center: Node) -> Node:
    return apply("mul", difference := apply("sub", value, center), difference)


def _is_sum_of_squares(step: Step, first: Step, length: Node) -> bool:
    """Of x - m, with m the mean x."""
    mean = Node("average", first.tensor.dtype, (first.result, length))
    is_pair = step.kind == first.kind == "add" and first.tensor.dtype in ("float32", "float64")
    return is_pair and step.value is _square(first.value, mean)


def _sum_of_squares(step: Step, first: Step, group: Group, rebasers: Rebasers) -> Group:
    """Chan's update. The deviations from a rounded mean do not add up to 0, and carrying their sum
    keeps the accuracy of two passes."""
    count = _hidden(step, scalar.const(1, first.tensor.dtype), "add")

    def mean(state: State) -> Node:
        """A product with a reciprocal could be fused into its uses, and then differ between them."""
        return apply("divide", state[first.result], apply("max", state[count.result], 1))

    def shift(own: State, wider: State) -> Node:
        return apply("sub", mean(own), mean(wider))

    def deviations(own: State, wider: State) -> Node:
        return apply("add", own[residue.result], apply("mul", own[count.result], shift(own, wider)))

    def squares(own: State, wider: State) -> Node:
        both = apply("add", own[residue.result], deviations(own, wider))
        return apply("add", own[total.result], apply("mul", both, shift(own, wider)))

    center = mean({result: result for result in (first.result, count.result)})
    residue = _hidden(step, apply("sub", first.value, center), "add")
    total = _hidden(step, _square(first.value, center), "add")
    rebasers.update({residue.result: deviations, total.result: squares})
    return _computed(group, step, [count, residue, total], total.result)


def _wins(value: Node, best: Node) -> Node:
    return apply("or", apply("eq", value, best), apply("ne", value, value))


def _is_ranking(step: Step) -> bool:
    """The least of some values, among the elements that meet a condition."""
    is_choice = step.kind == "min" and step.value.op == "select"
    return is_choice and step.value.args[2] is scalar.identity("min", step.value.dtype)


def _is_position(step: Step, first: Step) -> bool:
    """The first place of the greatest or least x, or of a NaN."""
    if not _is_ranking(step) or first.kind not in ("max", "min"):
        return False
    condition, place, _ = step.value.args
    return condition is _wins(first.value, first.result) and not find("result", place)


def _position(step: Step, first: Step, group: Group, rebasers: Rebasers) -> Group:
    nowhere = scalar.identity("min", step.value.dtype)
    rebasers[step.result] = lambda own, wider: select(
        _wins(own[first.result], wider[first.result]), own[step.result], nowhere
    )
    return group


def narrow_positions(context: Context, group: Group) -> Group:
    """Ranks int64 positions in 32 bits where they fit, which halves the work of an argmax."""
    for step in group.with_role("reduce"):
        if not context.narrow or not _is_ranking(step):
            continue
        condition, place, nowhere = step.value.args
        is_index = (place.op, place.dtype) == ("cast", "int64") and place.args[0].dtype == INDEX
        if is_index and not find("read", place):
            last = scalar.identity("min", "int32")
            narrow = _hidden(step, select(condition, cast(place.args[0], "int32"), last), "min")
            wide = select(apply("eq", narrow.result, last), nowhere, cast(narrow.result, "int64"))
            return narrow_positions(context, _computed(group, step, [narrow], wide))
    return group
