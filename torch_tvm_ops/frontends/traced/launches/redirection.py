"""Whether a launch that overwrites a tensor can leave it as it is, and write a new one with no copy first."""

import functools

from torch_tvm_ops.frontends.launch import Passed
from torch_tvm_ops.frontends.traced.header import span
from torch_tvm_ops.frontends.traced.steps import Step
from torch_tvm_ops.frontends.triton import coverage, out_of_place, ttir
from torch_tvm_ops.frontends.triton.coverage import Affine
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import DTYPES
from torch_tvm_ops.spec.expr import Expr

from .emission import formula_of
from .launch import Candidate, Pointer, launch_of


def can_redirect(step: Step, root: int, case: Case) -> bool:
    """Under each of its configurations. What that takes of the sizes becomes the build's guards."""
    conditions: list[Expr] = []
    for candidate in launch_of(step.arguments).candidates:
        if (found := _conditions(step, candidate, root, case)) is None:
            return False
        conditions += found
    return all(map(case.holds, conditions))


def _conditions(step: Step, candidate: Candidate, root: int, case: Case) -> list[Expr] | None:
    old, formula = step.arguments["roots"][root], functools.partial(formula_of, step.arguments["numbers"])
    parameters, items = candidate.for_any_call()
    leaves = [leaf for _, leaf in parameters.leaves]
    if candidate.kernel.is_gluon() or not all(isinstance(leaf, Passed) for leaf in leaves):
        return None
    text = ttir.Text(ttir.module_of(candidate.kernel, parameters, candidate.options, case.target))
    values, pointers = {}, []
    for name, leaf in zip(text.arguments, leaves, strict=True):
        item = items[id(leaf)]
        if isinstance(item, Pointer) and item.root == root:
            if item.dtype is None or DTYPES[item.dtype].size != DTYPES[old.dtype].size or item.offset != 0:
                return None
            values[name] = Affine()
            pointers.append(name)
        elif isinstance(leaf, Passed) and leaf.kind == "int":
            values[name] = Affine.of(formula(item))
    stores = out_of_place.stores_after_loads(text, pointers)
    return (
        coverage.conditions(text, values, stores, [*map(formula, candidate.grid)], span(old))
        if stores
        else None
    )
