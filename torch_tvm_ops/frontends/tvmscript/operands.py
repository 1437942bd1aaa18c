"""A signature's operands as graph values, and TVM's sizes as a signature's. For TIR and Relax alike."""

import keyword
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tvm import ir

from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.tensor import Input
from torch_tvm_ops.errors import DefinitionError
from torch_tvm_ops.frontends.graphs.shapes import sizes
from torch_tvm_ops.spec import dtypes, expr
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.signature import DYNAMIC, Signature

from .tir import syntax
from .tir.expressions import Converter, Irregular, dtype_of, key

Externs = Mapping[str, Any]  # ops, by the names that a Relax function calls them by


class Names:
    """Gives each size variable a name of its own. TVM's may be empty, or the same for two."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {*taken, DYNAMIC, "out"}

    def fresh(self, wanted: str) -> str:
        stem = re.sub(r"\W", "_", wanted, flags=re.ASCII)[:100]
        stem = stem if stem.isidentifier() and not keyword.iskeyword(stem) else f"n{stem}"
        name = next(n for i in range(len(self._taken) + 1) if (n := f"{stem}{i or ''}") not in self._taken)
        self._taken.add(name)
        return name

    def shape(self, declared: Iterable[Any], converter: Converter) -> tuple[Node, ...]:
        declared = list(declared)
        for variable in syntax.contains(declared, ir.Var):
            if key(variable) not in converter.values:
                converter.values[key(variable)] = index.symbol(self.fresh(variable.name))
        try:
            shape = tuple(map(converter.position, declared))
        except Irregular as what:
            raise DefinitionError(f"a shape uses {what}, which a signature cannot express") from None
        if not all(map(index.is_uniform, shape)):
            raise DefinitionError(f"the shape {declared} uses more than + - * // % min max")
        return shape


def scalar_kind(parameter: Any) -> str:
    if not ir.is_prim_expr(parameter) or dtype_of(parameter) not in dtypes.DTYPES:
        raise DefinitionError(f"parameter {parameter.name!r} is neither a tensor nor a number")
    dtype = dtype_of(parameter)
    return "float" if dtypes.is_float(dtype) else "bool" if dtype == "bool" else "int"


def scalar_value(case: Case, name: str, dtype: str) -> Node:
    kind = case.signature.scalars[name]
    if kind == "int" and not dtypes.is_float(dtype) and dtype not in ("int64", "bool"):
        low, high = dtypes.integer_range(dtype)
        fits = expr.apply(
            "and", expr.apply("<=", low, name), expr.apply("<=", name, min(high, expr.INT64_MAX))
        )
        case.require(fits, f"argument {name!r} does not fit the kernel's {dtype}")
    return scalar.cast(
        case.specialized[name] if name in case.specialized else scalar.argument(name, kind), dtype
    )


def graph_inputs(signature: Signature, case: Case) -> dict[str, Input]:
    inputs = {}
    for name, declared in signature.inputs.items():
        dtype = case.binding.dtype(declared)
        if dtype.startswith("float4"):
            raise case.refuse(f"argument {name!r} has dtype {dtype}, which TVMScript has no arithmetic for")
        inputs[name] = Input(dtype, sizes(case, declared.shape), name)
    return inputs
