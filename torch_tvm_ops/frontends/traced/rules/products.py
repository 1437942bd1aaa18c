"""Products, convolutions and pools. Most are torch's; a rule takes those for which our kernels are faster."""

from typing import Any

from torch_tvm_ops.compiler.ir import index, shaping
from torch_tvm_ops.compiler.ir.scalar import apply
from torch_tvm_ops.compiler.ir.tensor import Tensor
from torch_tvm_ops.compiler.operators import contraction, convolution, pooling
from torch_tvm_ops.compiler.operators.operands import wide
from torch_tvm_ops.compiler.operators.pooling import Window
from torch_tvm_ops.compiler.operators.sizes import Unsupported
from torch_tvm_ops.compiler.passes.contractions import is_at_most
from torch_tvm_ops.compiler.passes.windows import SHORT
from torch_tvm_ops.spec import dtypes

from .site import Site, fixed, rule


def _is_one_row(site: Site, a: Tensor) -> bool:
    """One token through a linear layer is a sum along each row of the weights. It is bound by memory, and a
    launch costs the host a fraction of a call of cuBLAS."""
    is_linear = site.step.arguments["mat2"].order == (1, 0) and a.dtype in ("float16", "bfloat16", "float32")
    return bool(site.sizes.gpu_case) and is_linear and a.shape[0] is index.ONE


def _fix_if_tiny(site: Site, a: Tensor, b: Tensor) -> None:
    """A batch of 3 x 3 matrices gets a build of its own, as most of a kernel's work for any other size would
    be to divide by the sides."""
    case, sides = site.sizes.case, (*a.shape[1:], b.shape[-1])
    if case and len(a.shape) == 3 and all(is_at_most(case, side, SHORT) for side in sides):
        for side in sides:
            case.value_up_to(index.to_expr(side), SHORT)


@rule("mm.default", "bmm.default")
def _product(site: Site, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != b.dtype or not (_is_one_row(site, a) or contraction.is_faster_as_loops(site.sizes, a, b)):
        raise Unsupported("ATen is as fast")
    _fix_if_tiny(site, a, b)
    inner = shaping.replaced(b.shape, len(b.shape) - 2, a.shape[-1])
    return contraction.product_as_loops(a, site.sizes.conform(b, inner))


def _plus(site: Site, total: Tensor, bias: Tensor) -> Tensor:
    return shaping.each(
        lambda t, b: apply("add", t, b), wide(total), site.sizes.expand(wide(bias), total.shape)
    )


@rule("addmm.default")
def _addmm(site: Site, bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    if (beta, alpha) != (1, 1) or bias.dtype != a.dtype:
        raise Unsupported("it is scaled")
    return _plus(site, _product(site, a, b), bias)


def _windows(sizes: list[Any], *options: list[Any]) -> list[Window]:
    """The options are the stride, padding and dilation, of which one number may stand for all dimensions."""
    stride, padding, dilation = (fixed(o) * (len(sizes) // len(o)) for o in options)
    return list(map(Window, sizes, stride, zip(padding, padding, strict=True), dilation))


@rule("convolution")
def _convolution(
    site: Site, x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[Any], padding: list[Any],
    dilation: list[Any], transposed: bool, output_padding: list[Any], groups: Any,
) -> Tensor:  # fmt: skip
    is_plain = not transposed and dtypes.is_float(x.dtype) and x.dtype == weight.dtype
    if not is_plain or not convolution.is_small_and_depthwise(site.sizes, x, weight, groups):
        raise Unsupported("ATen is as fast")
    result = convolution.depthwise(
        x, weight, site.shape, _windows([*weight.shape[2:]], stride, padding, dilation)
    )
    return (
        result
        if bias is None
        else _plus(site, result, shaping.reshape(bias, [bias.size, *[1] * (len(x.shape) - 2)]))
    )


def _pooled(site: Site, size: list[Any], stride: list[Any], *options: list[Any]) -> dict[int, Window]:
    sizes = fixed(size) * (2 // len(size))
    return dict(zip((-2, -1), _windows(sizes, stride or sizes, *options), strict=True))


@rule("max_pool2d_with_indices")
def _max_pool(
    site: Site, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Tensor:
    if site.uses(1):
        raise Unsupported("its indices are used")
    return pooling.max_pool(site.sizes, x, _pooled(site, size, stride, padding, dilation), ceil_mode)


@rule("avg_pool2d")
def _avg_pool(
    site: Site,
    x: Tensor,
    size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: Any,
) -> Tensor:
    if divisor is not None or not dtypes.is_float(x.dtype):
        raise Unsupported("it is no plain mean")
    return pooling.avg_pool(
        site.sizes, x, _pooled(site, size, stride, padding, [1]), ceil_mode, counts_padding
    )
