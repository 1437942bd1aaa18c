"""Convolution. ATen runs it, but for a depthwise one with a small window."""

from collections.abc import Iterator, Sequence

from torch_tvm_ops.compiler.ir import index, scalar, shaping
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.tensor import Call, Tensor, reduce
from torch_tvm_ops.compiler.passes.contractions import is_at_most
from torch_tvm_ops.compiler.passes.derivatives import computed_as
from torch_tvm_ops.compiler.passes.windows import MAX_POINTS, SHORT
from torch_tvm_ops.spec import dtypes, expr

from .contraction import ATEN_DTYPES, common_dtype
from .layout import pad
from .operands import wide
from .pooling import Window
from .sizes import Sizes
from .slicing import narrow

_DATA, _WEIGHT, _OUTPUT = range(3)


def _convolve(x: Tensor, weight: Tensor, shape: Sequence[Node], options: Sequence[int | list[int]]) -> Tensor:
    """sum(y * convolution(x, weight)) is linear in each of x, weight and y. The convolution and its two
    gradients are that sum's three derivatives, and so the gradient of each is made of the other two."""
    shapes = [x.shape, weight.shape, shape]

    def derivative(of: int, others: dict[int, Tensor]) -> Tensor:
        def pullback(*gradients: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
            assert gradients[-1] is not None
            every = others | {of: shaping.astype(gradients[-1], x.dtype)}
            for role, operand in others.items():
                yield operand, derivative(role, {r: tensor for r, tensor in every.items() if r != role})

        if of == _OUTPUT:
            call = Call("aten::convolution", [others[_DATA], others[_WEIGHT], None, *options])
        else:  # ATen takes only the shape from the operand whose gradient it computes.
            operands = others.get(_DATA, x), others.get(_WEIGHT, weight)
            wanted = [of == _DATA, of == _WEIGHT, False]
            arguments = [others[_OUTPUT], *operands, None, *options, wanted]
            call = Call("aten::convolution_backward", arguments, [None] * of)
        call.pullback = pullback
        return call.returns(x.dtype, shapes[of])

    return derivative(_OUTPUT, {_DATA: x, _WEIGHT: weight})


def depthwise(x: Tensor, weight: Tensor, shape: Sequence[Node], windows: Sequence[Window]) -> Tensor:
    """Each channel of the result has a window on one channel of x."""
    data, taps = wide(x), wide(weight)

    def term(at: list[Node], over: list[Node]) -> Node:
        places = [window.place(i, k) for window, i, k in zip(windows, at[2:], over, strict=True)]
        tests = (
            scalar.inside(i, n)
            for i, n, w in zip(places, x.shape[2:], windows, strict=True)
            if any(w.padding)
        )
        element = scalar.choose(scalar.all_of(*tests), data[[*at[:2], *places]], 0)
        return scalar.apply("mul", element, taps[[at[1], 0, *over]])

    return reduce("add", shape, weight.shape[2:], term)


def is_small_and_depthwise(sizes: Sizes, x: Tensor, weight: Tensor, groups: index.Index) -> bool:
    """On the CPU, ATen's is the faster one over two or more dimensions."""
    if (case := sizes.case) is None or (len(x.shape) > 3 and not case.target.is_cuda):
        return False
    return (
        case.holds(
            expr.fold(
                "and",
                [
                    expr.apply("==", index.to_expr(n), index.to_expr(index.of(groups)))
                    for n in (x.shape[1], weight.shape[0])
                ],
            )
        )
        and all(n.op == "const" or is_at_most(case, n, SHORT) for n in weight.shape[2:])
        and is_at_most(case, index.product(weight.shape[2:]), MAX_POINTS)
    )


def convolution(
    sizes: Sizes, x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[tuple[int, int]],
    dilation: Sequence[int], transposed: bool = False, output_padding: Sequence[int] | None = None,
    groups: int = 1, out_dtype: str | None = None,
) -> Tensor:  # fmt: skip
    """x is [batch, in, ...], and `weight` is [out, in / groups, ...], or [in, out / groups, ...] if
    transposed. `padding` has a (before, after) for each of the other dimensions."""
    dtype = common_dtype(out_dtype := out_dtype or x.dtype, x, weight)
    if dtype not in ATEN_DTYPES:  # exact for integers up to 2^53
        dtype = "float32" if dtypes.is_float(dtype) else "float64"
    x, weight = shaping.astype(x, dtype), shaping.astype(weight, dtype)
    # ATen pads both ends alike. The rest is padded beforehand, or cut off afterwards.
    even = [min(pair) for pair in padding]
    rest = [(before - both, after - both) for (before, after), both in zip(padding, even, strict=True)]
    x = x if transposed else pad(sizes, x, [(0, 0), (0, 0), *rest])
    whole, grouped = weight.shape[0], index.mul(weight.shape[1], groups)
    sizes.same(x.shape[1], whole if transposed else grouped, "the channels must match the weight's")
    shape, extra = [x.shape[0], grouped if transposed else whole], list(output_padding or [0] * len(padding))
    windows = list(map(Window, weight.shape[2:], stride, zip(even, even, strict=True), dilation))
    for n, (length, window) in enumerate(zip(x.shape[2:], windows, strict=True)):
        if transposed:
            spanned = index.add(index.mul(index.sub(length, 1), window.stride), window.reach)
            shape.append(sizes.extent(index.add(spanned, extra[n] - 2 * even[n])))
        else:
            shape.append(window.positions(sizes, length))
    result = _convolve(x, weight, shape, [list(stride), even, list(dilation), transposed, extra, groups])
    if not transposed and is_small_and_depthwise(sizes, x, weight, groups):
        result = computed_as(depthwise(x, weight, shape, windows), result)
    for dim, (before, after) in enumerate(rest if transposed else (), 2):
        if before or after:
            result = narrow(result, dim, before, sizes.extent(index.sub(shape[dim], before + after)))
    # By way of int64, a sum that is too large for an integer dtype wraps.
    return shaping.astype(
        result if dtypes.is_float(out_dtype) else shaping.astype(result, "int64"), out_dtype
    )
