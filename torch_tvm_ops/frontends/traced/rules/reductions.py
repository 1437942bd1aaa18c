"""Reductions, scans, softmax, norms and losses."""

from collections.abc import Callable
from typing import Any

from torch_tvm_ops.compiler.ir import index, shaping
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.scalar import apply, cast
from torch_tvm_ops.compiler.ir.tensor import Tensor
from torch_tvm_ops.compiler.operators import few_largest, losses, normalization, reduction
from torch_tvm_ops.compiler.operators.operands import broadcasting, count, dims_of, wide
from torch_tvm_ops.compiler.operators.sizes import Unsupported
from torch_tvm_ops.spec import dtypes

from .site import Site, fixed, rule


def _dims(site: Site) -> list[int] | None:
    """An empty list means all, as None does."""
    dims = site.step.arguments.get("dim")
    return [dims] if isinstance(dims, int) else dims or None


def _simple(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The operand is cast to the result's dtype first, as integers are to int64."""

    def lower(site: Site, x: Tensor, *_: Any) -> Tensor:
        if site.dtype == "bool":
            raise Unsupported("a sum of bools is a bool")
        return shaping.reshape(function(shaping.astype(x, site.dtype), _dims(site), True), site.shape)

    return lower


rule("sum.default", "sum.dim_IntList")(_simple(reduction.sum))
rule("prod.default", "prod.dim_int")(_simple(reduction.prod))
rule("mean.default", "mean.dim")(_simple(reduction.mean))
rule("cumsum.default")(lambda site, x, dim, _: reduction.cumsum(shaping.astype(x, site.dtype), dim))
rule("cumprod.default")(lambda site, x, dim, _: reduction.cumprod(shaping.astype(x, site.dtype), dim))


def _is_max(site: Site) -> bool:
    return "max" in site.sizes.operator


@rule("amax", "amin", "max.default", "min.default")
def _extreme(site: Site, x: Tensor, *_: Any) -> Tensor:
    function = reduction.amax if _is_max(site) else reduction.amin
    return shaping.reshape(function(site.sizes, _as_numbers(x), _dims(site), True), site.shape)


def _as_numbers(x: Tensor) -> Tensor:
    return shaping.astype(x, "int32") if x.dtype == "bool" else x


@rule("argmax", "argmin")
def _position(site: Site, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    function = reduction.argmax if _is_max(site) else reduction.argmin
    return shaping.reshape(function(site.sizes, _as_numbers(x), dim, True), site.shape)


rule("max.dim", "min.dim")(lambda site, *args: (_extreme(site, *args), _position(site, *args)))


@rule("any.default", "any.dim", "any.dims", "all.default", "all.dim", "all.dims")
def _any(site: Site, x: Tensor, *_: Any) -> Tensor:
    flags, is_any = _as_numbers(shaping.astype(x, "bool")), site.sizes.operator == "any"
    dims = [] if site.step.arguments.get("dim") == [] else dims_of(_dims(site), x)  # Here that means none.
    folded = shaping.fold("max" if is_any else "min", flags, dims)
    return shaping.reshape(shaping.each(lambda flag: apply("lt", 0, flag), folded), site.shape)


@rule("var.correction", "std.correction", "var_mean.correction", "std_mean.correction")
def _spread(site: Site, x: Tensor, dim: Any, correction: Any, keepdim: bool) -> list[Tensor]:
    dims, source = dims_of(_dims(site), x), wide(x)
    center, variance = reduction.moments(source, dims)
    number = cast(count(x, dims), source.dtype)
    freedom = apply(
        "max", apply("sub", number, cast(1 if correction is None else correction, source.dtype)), 0
    )

    def corrected(value: Node) -> Node:
        value = value if correction == 0 else apply("divide", apply("mul", value, number), freedom)
        return apply("sqrt", value) if site.sizes.operator.startswith("std") else value

    results = [shaping.each(corrected, variance), center][: len(site.step.results)]
    return [shaping.reshape(result, site.shape) for result in results]


@rule("linalg_vector_norm")
def _norm(site: Site, x: Tensor, order: Any, *_: Any) -> Tensor:
    if fixed(order) not in (1, 2):
        raise Unsupported("it is neither the sum nor the length")
    source = wide(shaping.astype(x, site.dtype))
    terms = shaping.each(lambda v: apply("fabs", v) if order == 1 else apply("mul", v, v), source)
    total = shaping.fold("add", terms, dims_of(_dims(site), x))
    return shaping.reshape(
        total if order == 1 else shaping.each(lambda v: apply("sqrt", v), total), site.shape
    )


rule("_softmax")(lambda site, x, dim, _: normalization.softmax(shaping.astype(x, site.dtype), dim))
rule("_log_softmax")(lambda site, x, dim, _: normalization.log_softmax(shaping.astype(x, site.dtype), dim))
rule("_safe_softmax")(lambda site, x, dim, _: normalization.safe_softmax(shaping.astype(x, site.dtype), dim))


def _inverse_root(spread: Tensor, eps: Any) -> Tensor:
    return shaping.each(lambda v: apply("rsqrt", apply("add", v, cast(eps, v.dtype))), spread)


def _scaled(site: Site, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    for parameter, combine in ((weight, "mul"), (bias, "add")):
        if parameter is not None:
            other = site.sizes.expand(shaping.astype(parameter, x.dtype), x.shape)
            x = shaping.each(lambda a, b, combine=combine: apply(combine, a, b), x, other)
    return x


@rule("native_layer_norm")
def _layer_norm(site: Site, x: Tensor, shape: list[Any], weight: Any, bias: Any, eps: Any) -> list[Tensor]:
    if x.size is index.ZERO:
        raise Unsupported("torch's mean of nothing is 0 here")
    center, variance = reduction.moments(source := wide(x), dims_of(range(-len(shape), 0), x))
    scale = _inverse_root(variance, eps)
    normalized = broadcasting(lambda v, m, s: apply("mul", apply("sub", v, m), s), source, center, scale)
    return [_scaled(site, normalized, weight, bias), center, scale]


@rule("_fused_rms_norm")
def _rms_norm(site: Site, x: Tensor, shape: list[Any], weight: Any, eps: Any) -> list[Tensor]:
    source = wide(x)
    squares = reduction.mean(shaping.each(lambda v: apply("mul", v, v), source), range(-len(shape), 0), True)
    default = 2.0**-52 if source.dtype == "float64" else 2.0**-23
    scale = _inverse_root(squares, default if eps is None else eps)
    return [_scaled(site, broadcasting(lambda v, s: apply("mul", v, s), source, scale), weight, None), scale]


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(site: Site, x: Tensor, targets: Tensor, weight: Any, how: int, ignored: Any) -> list[Tensor]:
    """Its second result is the targets' total weight, or 0 if nothing is reduced."""
    name, ignored = ("none", "mean", "sum")[how], fixed(ignored)
    if len(x.shape) == 1 or not dtypes.is_float(x.dtype):
        raise Unsupported("it has no batch")
    loss = losses.nll_loss(site.sizes, x, targets, weight, name, ignored)
    weights = losses.nll_loss(
        site.sizes, shaping.full(x.shape, -1, dtypes.widened(x.dtype)), targets, weight, "sum", ignored
    )
    return [loss, weights if how else shaping.full((), 0, x.dtype)]


@rule("topk")
def _topk(site: Site, x: Tensor, k: Any, dim: int, largest: bool, is_sorted: bool) -> tuple[Tensor, Tensor]:
    case = site.sizes.case
    ranks = case and case.value_up_to(index.to_expr(index.of(k)), few_largest.MAX_RANKS)
    if not ranks or not few_largest.suits(site.sizes, x, ranks, dim):
        raise Unsupported("it is not a few from a short row")
    return few_largest.top(site.sizes, x, ranks, largest)
