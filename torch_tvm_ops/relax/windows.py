"""Convolution, which ATen runs, and pooling."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..graph import index, scalar, shaping
from ..graph.node import Node
from ..graph.scalar import apply, cast
from ..graph.tensor import Call, Tensor, compute, reduce
from ..spec import dtypes
from .contraction import common_dtype
from .layout import pad, sliced
from .site import Site, integers, lowers, real, wide
from .sizes import Unsupported

_RANKS = ("1d", "2d", "3d")


def _order(actual: Any, wanted: str) -> list[int]:
    if sorted(str(actual)) != sorted(wanted):
        raise Unsupported(f"the layout {actual} is not a permutation of {wanted}")
    return [str(actual).index(letter) for letter in wanted]


def _spatial(x: Tensor) -> str:
    return "DHW"[5 - len(x.shape) :]


def _padding(site: Site, rank: int) -> list[tuple[int, int]]:
    flat = integers(site.attrs.padding)
    return list(zip(flat[:rank], flat[rank:], strict=True))


def _positions(site: Site, size: Node, reach: index.Index, step: int) -> Node:
    """How many windows that span `reach` fit."""
    site.sizes.require(">=", size, reach, "the window must not be larger than the padded input")
    return index.add(index.div(index.sub(size, reach), step), 1)


@lowers(*(f"nn.conv{rank}{suffix}" for rank in _RANKS for suffix in ("", "_transpose")))
def _convolution(site: Site, x: Tensor, weight: Tensor) -> Tensor:
    attrs, spatial, is_transposed = site.attrs, _spatial(x), site.name.endswith("transpose")
    dtype = common_dtype(site, x, weight)
    if dtype not in ("float16", "bfloat16", "float32", "float64"):  # exact for integers up to 2^53
        dtype = "float32" if dtypes.is_float(dtype) else "float64"
    x = shaping.permute(shaping.astype(x, dtype), _order(attrs.data_layout, f"NC{spatial}"))
    weight = shaping.permute(
        shaping.astype(weight, dtype),
        _order(attrs.kernel_layout, ("IO" if is_transposed else "OI") + spatial),
    )
    steps, dilations, groups = integers(attrs.strides), integers(attrs.dilation), int(attrs.groups)
    extra = integers(attrs.output_padding) if is_transposed else [0] * len(spatial)
    padding = _padding(site, len(spatial))
    # ATen pads both ends alike. The rest is padded beforehand, or cut off afterwards.
    even = [min(pair) for pair in padding]
    rest = [(before - both, after - both) for (before, after), both in zip(padding, even, strict=True)]
    x = x if is_transposed else pad(x, [(0, 0), (0, 0), *rest])
    taken, made = (
        (weight.shape[0], index.mul(weight.shape[1], groups))
        if is_transposed
        else (index.mul(weight.shape[1], groups), weight.shape[0])
    )
    site.sizes.same(x.shape[1], taken, "the channels must match the weight's")
    shape = [x.shape[0], made]
    for size, window, step, dilation, both, more in zip(
        x.shape[2:], weight.shape[2:], steps, dilations, even, extra, strict=True
    ):
        reach = index.add(index.mul(index.sub(window, 1), dilation), 1)
        grown = index.add(index.mul(index.sub(size, 1), step), reach, more - 2 * both)
        shape.append(
            site.sizes.extent(grown)
            if is_transposed
            else _positions(site, index.add(size, 2 * both), reach, step)
        )
    options = [steps, even, dilations, is_transposed, extra, groups]

    def pullback(gradient: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        gradient = shaping.astype(gradient, dtype)
        for position, source in enumerate((x, weight)):
            wanted = [position == 0, position == 1, False]
            call = Call(
                "aten::convolution_backward", [gradient, x, weight, None, *options, wanted], [None] * position
            )
            yield source, call.returns(dtype, source.shape)

    result: Tensor = Call("aten::convolution", [x, weight, None, *options], pullback=pullback).returns(
        dtype, shape
    )
    for axis, (before, after) in enumerate(rest if is_transposed else (), 2):
        if before or after:
            result = sliced(
                result, axis, index.of(before), site.sizes.extent(index.sub(shape[axis], before + after))
            )
    result = result if dtypes.is_float(site.dtype) else shaping.astype(result, "int64")
    return shaping.permute(result, _order(f"NC{spatial}", str(attrs.out_layout)))


def _pool(
    site: Site, x: Tensor, counts: Sequence[Node], windows: Sequence[index.Index], locate: Any
) -> Tensor:
    """`locate(axis, output position, window position)` gives a position in x and whether it counts."""
    is_max, layout = "max" in site.name, str(site.attrs.layout)
    x, axes = wide(x) if is_max else real(x), _order(layout, f"NC{_spatial(x)}")[2:]
    kind, shape = "max" if is_max else "add", list(x.shape)
    for axis, size in zip(axes, counts, strict=True):
        shape[axis] = size

    def element(at: list[Node], over: list[Node]) -> Node:
        places, inside = list(at), index.TRUE
        for number, axis in enumerate(axes):
            places[axis], is_inside = locate(number, at[axis], over[number])
            inside = scalar.all_of(inside, is_inside)
        return scalar.choose(inside, x[places], scalar.identity(kind, x.dtype))

    pooled = reduce(kind, shape, windows, element)
    pooled.first_wins = True
    return pooled


def _average(site: Site, totals: Tensor, members: Any) -> Tensor:
    axes = _order(site.attrs.layout, f"NC{_spatial(totals)}")[2:]

    def element(at: list[Node]) -> Node:
        sizes = [cast(members(number, at[axis]), totals.dtype) for number, axis in enumerate(axes)]
        return apply("divide", totals[at], _product(sizes))

    return compute(totals.shape, element)


def _product(values: Sequence[Node]) -> Node:
    return values[0] if len(values) == 1 else apply("mul", values[0], _product(values[1:]))


def _spatial_sizes(site: Site, x: Tensor) -> list[Node]:
    return [x.shape[axis] for axis in _order(site.attrs.layout, f"NC{_spatial(x)}")[2:]]


@lowers(*(f"nn.{kind}_pool{rank}" for kind in ("max", "avg") for rank in _RANKS))
def _sliding_pool(site: Site, x: Tensor) -> Tensor:
    attrs, sizes = site.attrs, _spatial_sizes(site, x)
    windows, steps, dilations = map(integers, (attrs.pool_size, attrs.strides, attrs.dilation))
    padding, counts = _padding(site, len(sizes)), []
    for size, window, step, dilation, (before, after) in zip(
        sizes, windows, steps, dilations, padding, strict=True
    ):
        number = _positions(
            site,
            index.add(size, before + after + (step - 1) * bool(attrs.ceil_mode)),
            (window - 1) * dilation + 1,
            step,
        )
        # As in torch, no window may start in the padding on the right.
        counts.append(
            index.minimum(number, index.ceildiv(index.add(size, before), step)) if attrs.ceil_mode else number
        )

    def locate(axis: int, at: Node, within: Node) -> tuple[Node, Node]:
        place = index.add(index.mul(at, steps[axis]), index.mul(within, dilations[axis]), -padding[axis][0])
        return place, scalar.inside(place, sizes[axis]) if attrs.ceil_mode or any(
            padding[axis]
        ) else index.TRUE

    def members(axis: int, at: Node) -> Node:
        before, after = padding[axis]
        low, high = (-before, index.add(sizes[axis], after)) if attrs.count_include_pad else (0, sizes[axis])
        start, dilation = locate(axis, at, index.ZERO)[0], dilations[axis]
        first, end = (
            index.div(index.add(index.sub(edge, start), dilation - 1), dilation) for edge in (low, high)
        )
        return index.sub(index.minimum(end, windows[axis]), index.maximum(first, 0))

    pooled = _pool(site, x, counts, windows, locate)
    pooled = pooled if "max" in site.name else _average(site, pooled, members)
    return shaping.permute(pooled, _order(attrs.layout, str(attrs.out_layout)))


@lowers(*(f"nn.adaptive_avg_pool{rank}" for rank in _RANKS))
def _adaptive_pool(site: Site, x: Tensor) -> Tensor:
    sizes = _spatial_sizes(site, x)
    counts = (
        sizes if site.attrs.output_size is None else [index.of(n) for n in integers(site.attrs.output_size)]
    )
    even = [index.exact_quotient(size, number) for size, number in zip(sizes, counts, strict=True)]
    windows = [
        e or index.add(index.ceildiv(size, n), 1) for e, size, n in zip(even, sizes, counts, strict=True)
    ]

    def start(axis: int, at: Node) -> Node:
        return index.div(index.mul(at, sizes[axis]), counts[axis])

    def members(axis: int, at: Node) -> Node:
        end = index.div(index.add(index.mul(index.add(at, 1), sizes[axis]), counts[axis], -1), counts[axis])
        return even[axis] or index.sub(end, start(axis, at))

    def locate(axis: int, at: Node, within: Node) -> tuple[Node, Node]:
        return index.add(start(axis, at), within), index.less(within, members(axis, at))

    pooled = _average(site, _pool(site, x, counts, windows, locate), members)
    return shaping.permute(pooled, _order(site.attrs.layout, str(site.attrs.out_layout)))
