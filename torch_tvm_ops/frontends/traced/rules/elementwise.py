"""Elementwise operators. As in eager, tensors are cast to one dtype, narrow floats are computed on in
float32, and a Python number joins in unrounded."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_tvm_ops.compiler.ir import shaping
from torch_tvm_ops.compiler.ir.kinds import operation
from torch_tvm_ops.compiler.ir.node import INDEX, Node
from torch_tvm_ops.compiler.ir.scalar import apply, cast, select
from torch_tvm_ops.compiler.ir.tensor import Tensor, compute
from torch_tvm_ops.compiler.operators import activations
from torch_tvm_ops.compiler.operators.elementwise import FORMULAS, Formula, power
from torch_tvm_ops.compiler.operators.sizes import Unsupported
from torch_tvm_ops.spec import dtypes
from torch_tvm_ops.spec.dtypes import DTYPES, name_of

from .site import Site, rule


def mapped(site: Site, formula: Formula, *operands: Any, dtype: str | None = None) -> Tensor:
    """`formula` of the operands in `dtype`, which is the result's unless it is given."""
    common = dtype or site.dtype
    wide = dtypes.widened(common)
    # A tensor with no dimensions is as a number, such as a loss scale that float16 cannot hold.
    firsts = [common if dtype or (isinstance(x, Tensor) and x.shape) else wide for x in operands]
    spread = [site.sizes.expand(x, site.shape) if isinstance(x, Tensor) else x for x in operands]

    def element(at: list[Node]) -> Node:
        values = (
            cast(cast(x[at], first) if isinstance(x, Tensor) else x, wide)
            for x, first in zip(spread, firsts, strict=True)
        )
        return cast(formula(*values), site.dtype)

    return compute(site.shape, element)


def _common_dtype(*operands: Any) -> str:
    def stand_in(x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.empty([1] * bool(x.shape), dtype=DTYPES[x.dtype].torch, device="meta")
        return {INDEX: 0, "bool": True}.get(x.dtype, 0.0) if isinstance(x, Node) else x

    return name_of(torch.result_type(*map(stand_in, operands)))


def _enter(names: str, formula: Callable[[str], Formula]) -> None:
    for name in names.split():
        rule(name)(functools.partial(lambda f, site, *operands: mapped(site, f, *operands), formula(name)))


_enter(
    """abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil cos cosh erf exp floor floor_divide fmod log logaddexp maximum
    minimum mul neg remainder rsqrt sigmoid sign sin sinh sqrt tan tanh trunc""",
    FORMULAS.__getitem__,
)
_enter(
    "copysign erfc exp2 expm1 hypot log10 log1p log2", lambda name: functools.partial(apply, operation(name))
)
_enter("__lshift__", lambda _: FORMULAS["bitwise_left_shift"])
_enter("__rshift__", lambda _: FORMULAS["bitwise_right_shift"])
_enter("round.default", lambda _: FORMULAS["round"])
_enter("sgn", lambda _: FORMULAS["sign"])
_enter("reciprocal", lambda _: lambda x: apply("divide", 1, x))


@rule("eq", "ne", "lt", "le", "gt", "ge")
def _compare(site: Site, a: Tensor, b: Any) -> Tensor:
    dtype = _common_dtype(a, b)
    b = b if isinstance(b, Tensor) else cast(b, dtype)
    return mapped(site, FORMULAS[site.sizes.operator], a, b, dtype=dtype)


@rule("logical_and", "logical_or", "logical_xor", "logical_not")
def _logical(site: Site, *operands: Tensor) -> Tensor:
    return mapped(site, FORMULAS[site.sizes.operator], *operands, dtype="bool")


@rule("isnan", "isinf")
def _classify(site: Site, x: Tensor) -> Tensor:
    return mapped(site, FORMULAS[site.sizes.operator], x, dtype=x.dtype)


@rule("add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar")
def _add(site: Site, a: Any, b: Any, alpha: Any) -> Tensor:
    combine = FORMULAS[site.sizes.operator]
    return mapped(site, lambda x, y, scale: combine(x, apply("mul", y, scale)), a, b, alpha)


@rule("rsub")
def _rsub(site: Site, a: Tensor, b: Any, alpha: Any) -> Tensor:
    return mapped(site, lambda x, y, scale: apply("sub", y, apply("mul", x, scale)), a, b, alpha)


@rule("div")
def _div(site: Site, a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return mapped(site, FORMULAS["floor_divide"], a, b)
    if rounding_mode == "trunc":
        return mapped(site, lambda x, y: FORMULAS["trunc"](cast(FORMULAS["div"](x, y), site.dtype)), a, b)
    # On the GPU, torch multiplies by a number's inverse.
    if site.sizes.gpu_case and isinstance(b, int | float) and b and math.isfinite(1 / b):
        return mapped(site, FORMULAS["mul"], a, 1 / b)
    return mapped(site, FORMULAS["div"], a, b)


@rule("pow")
def _pow(site: Site, base: Any, exponent: Any) -> Tensor:
    if site.dtype == "bool" or (not dtypes.is_float(site.dtype) and isinstance(exponent, Node)):
        raise Unsupported("torch refuses some of these powers")
    return mapped(site, power(exponent if isinstance(exponent, int | float) else None), base, exponent)


@rule("addcmul", "addcdiv")
def _addc(site: Site, x: Tensor, a: Tensor, b: Tensor, value: Any) -> Tensor:
    combine = FORMULAS[site.sizes.operator.removeprefix("addc")]
    return mapped(site, lambda x, a, b, v: apply("add", x, apply("mul", v, combine(a, b))), x, a, b, value)


@rule("lerp")
def _lerp(site: Site, start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """From the nearer end, which a weight of 0 or 1 then gives exactly."""

    def formula(a: Node, b: Node, w: Node) -> Node:
        is_near = apply("lt", apply("fabs", w), 0.5)
        return apply(
            "add",
            select(is_near, a, b),
            apply("mul", select(is_near, w, apply("sub", w, 1)), apply("sub", b, a)),
        )

    return mapped(site, formula, start, end, weight)


@rule("clamp", "clamp_min")
def _clamp(site: Site, x: Tensor, low: Any, high: Any = None) -> Tensor:
    limits = {name: limit for name, limit in (("max", low), ("min", high)) if limit is not None}
    if not dtypes.is_float(site.dtype) and not all(_fits(limit, site.dtype) for limit in limits.values()):
        raise Unsupported("a limit may lie outside the dtype's range")

    def formula(value: Node, *ends: Node) -> Node:
        for name, end in zip(limits, ends, strict=True):
            value = apply(operation(name), value, end)
        return value

    return mapped(site, formula, x, *limits.values())


def _fits(limit: Any, dtype: str) -> bool:
    low, high = dtypes.integer_range(dtype)
    return isinstance(limit, Tensor) or (
        dtype == "int64" if isinstance(limit, Node) else low <= limit <= high
    )


rule("clamp_max")(lambda site, x, high: _clamp(site, x, None, high))


@rule("where.self")
def _where(site: Site, condition: Tensor, yes: Any, no: Any) -> Tensor:
    def element(x: Any, at: list[Node]) -> Node:
        return cast(x[at] if isinstance(x, Tensor) else x, site.dtype)

    test, yes, no = (
        site.sizes.expand(x, site.shape) if isinstance(x, Tensor) else x for x in (condition, yes, no)
    )
    return compute(site.shape, lambda at: select(cast(test[at], "bool"), element(yes, at), element(no, at)))


rule("masked_fill")(lambda site, x, mask, value: _where(site, mask, value, x))


@rule("_to_copy", "clone", "lift_fresh_copy")
def _convert(site: Site, x: Tensor, *_: Any) -> Tensor:
    return shaping.astype(x, site.dtype)


@rule("copy.default")
def _copy(site: Site, _: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    extra = max(len(source.shape) - len(site.shape), 0)  # Leading sizes of 1 may be dropped.
    return site.sizes.expand(shaping.reshape(source, source.shape[extra:]), site.shape)


def _floats_only(activation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lower(site: Site, x: Tensor, *options: Any) -> Tensor:
        if not dtypes.is_float(x.dtype):
            raise Unsupported("torch has it only for floats")
        return activation(
            x, *(cast(o, dtypes.widened(x.dtype)) if isinstance(o, Node) else o for o in options)
        )

    return lower


rule("relu")(lambda site, x: activations.relu(x))
for _activation in (activations.silu, activations.gelu, activations.leaky_relu, activations.softplus):
    rule(_activation.__name__)(_floats_only(_activation))
