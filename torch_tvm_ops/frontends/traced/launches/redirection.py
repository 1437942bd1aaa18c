"""Whether a launch that overwrites a copy of a tensor can read the tensor itself, so that none is made."""

import functools

from torch_tvm_ops.frontends.launch import Passed
from torch_tvm_ops.frontends.traced.header import span
from torch_tvm_ops.frontends.traced.steps import Step, Value
from torch_tvm_ops.frontends.triton import coverage, out_of_place, ttir
from torch_tvm_ops.frontends.triton.coverage import Affine
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import DTYPES
from torch_tvm_ops.spec.expr import Expr

from .launch import Candidate, Pointer, formula_of, launch_of


def jumps_to_load_from(source: Value, step: Step, root: int, case: Case) -> list[tuple[Expr, Expr]] | None:
    """None unless the launch may, under each of its configurations, load from `source` in the place of a root
    that has the same elements. What that takes of the sizes becomes guards. For the jumps, of which there are
    none if the two lie alike, see triton/out_of_place.py."""
    old: Value = step.arguments["roots"][root]
    axes = [axis for axis in reversed(old.order) if old.shape[axis] != 1]  # the innermost first
    sizes, strides = [old.shape[axis] for axis in axes], [source.strides[axis] for axis in axes]
    if not old.is_dense or not source.is_plain or strides[:1] not in ([], [1]):
        return None
    jumps: list[tuple[Expr, Expr]] = []
    conditions = [expr.apply("<", size, 2**31) for size in (span(old), span(source))]
    if not source.is_dense or [axis for axis in reversed(source.order) if axis in axes] != axes:
        # A last stride of 0 takes a careless load past the end back to the start, and not far away.
        for place, stride in enumerate([*strides[1:], 0]):
            reach = expr.apply("*", sizes[place], strides[place])
            jumps.append((expr.product(sizes[: place + 1]), expr.apply("-", stride, reach)))
        conditions += [expr.apply("==", expr.apply("%", n, 16), 0) for n in (*sizes[:1], *strides[1:])]
    for candidate in launch_of(step.arguments).candidates:
        if (found := _conditions(step, candidate, root, case)) is None:
            return None
        conditions += found
    return jumps if all(map(case.holds, conditions)) else None


def _conditions(step: Step, candidate: Candidate, root: int, case: Case) -> list[Expr] | None:
    old, formula = step.arguments["roots"][root], functools.partial(formula_of, step.arguments["numbers"])
    parameters, items = candidate.stand_in_parameters()
    leaves = [leaf for _, leaf in parameters.leaves]
    has_other_ir = candidate.kernel.is_gluon() or candidate.options.get("ir_override")
    if has_other_ir or not all(isinstance(leaf, Passed) for leaf in leaves):
        return None
    text = ttir.Text(ttir.module_of(candidate.kernel, parameters, candidate.options, case.target))
    values, pointers = {}, []
    for name, (kind, leaf) in zip(text.arguments, parameters.leaves, strict=True):
        item = items[id(leaf)]
        if isinstance(item, Pointer) and item.root == root:
            if item.dtype is None or DTYPES[item.dtype].size != DTYPES[old.dtype].size or item.offset != 0:
                return None
            values[name] = Affine()
            pointers.append(name)
        elif kind in ("i32", "i64") and isinstance(leaf, Passed) and leaf.kind == "int":
            values[name] = Affine.of(formula(item))
    stores = out_of_place.stores_after_loads(text, pointers)
    return (
        coverage.conditions(text, values, stores, [*map(formula, candidate.grid)], span(old))
        if stores
        else None
    )
