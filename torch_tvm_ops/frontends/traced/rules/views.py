"""Operators that move elements. Their results' shapes are the tracer's, so a rule only says where each comes
from."""

from typing import Any

from torch_tvm_ops.compiler.ir import index, scalar, shaping
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.tensor import Tensor, compute, scatter
from torch_tvm_ops.compiler.operators import layout, slicing
from torch_tvm_ops.compiler.operators.operands import dim_of
from torch_tvm_ops.compiler.operators.sizes import Unsupported, is_measured

from .site import Site, position, rule

rule("alias", "detach", "lift_fresh")(lambda site, x: x)
rule("view.default", "_unsafe_view", "squeeze", "unsqueeze")(
    lambda site, x, *_: shaping.reshape(x, site.shape)
)
rule("expand")(lambda site, x, *_: site.sizes.expand(x, site.shape))
rule("permute")(lambda site, x, dims: layout.permute(x, dims))
rule("t")(lambda site, x: shaping.permute(x, range(len(x.shape))[::-1]))
rule("flip")(lambda site, x, dims: layout.flip(x, dims))
rule("repeat")(lambda site, x, repeats: layout.tile(x, [*map(site.sizes.extent, map(index.of, repeats))]))
rule("tril")(lambda site, x, diagonal: layout.tril(x, diagonal))
rule("triu")(lambda site, x, diagonal: layout.triu(x, diagonal))


@rule("transpose.int")
def _transpose(site: Site, x: Tensor, first: int, second: int) -> Tensor:
    swap = {dim_of(first, x): dim_of(second, x), dim_of(second, x): dim_of(first, x)}
    return shaping.permute(x, [swap.get(dim, dim) for dim in range(len(x.shape))])


def _start(start: Any, size: Node) -> Node:
    """Past the end it does not matter, as the slice is then empty."""
    start = index.of(start or 0)
    return start if index.is_nonnegative(start) else index.maximum(position(start, size), 0)


@rule("slice.Tensor")
def _slice(site: Site, x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    return slicing.narrow(x, dim, _start(start, x.shape[dim]), site.shape[dim], step)


def _inside(site: Site, place: Any, size: Node) -> Node:
    """The tracer has checked an index, unless it comes from data."""
    found = position(place, size)
    if is_measured(index.to_expr(index.add(found, size))):
        for op, limit in ((">=", index.ZERO), ("<", size)):
            site.sizes.require(op, found, limit, "the index must be inside the dimension")
    return found


@rule("select.int")
def _select(site: Site, x: Tensor, dim: int, place: Any) -> Tensor:
    dim = dim_of(dim, x)
    place = _inside(site, place, x.shape[dim])
    return compute(site.shape, lambda at: x[[*at[:dim], place, *at[dim:]]])


@rule("unbind.int")
def _unbind(site: Site, x: Tensor, dim: int) -> list[Tensor]:
    return [_select(site, x, dim, place) for place in range(len(site.step.results))]


@rule("split.Tensor", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes")
def _split(site: Site, x: Tensor, lengths: Any, dim: int) -> list[Tensor]:
    if not isinstance(lengths, list):  # The last part has what is left.
        lengths = [lengths] * (len(site.step.results) - 1)
        lengths.append(index.sub(x.shape[dim], index.add(*lengths)))
    lengths = [site.sizes.extent(index.of(length)) for length in lengths]
    return [slicing.narrow(x, dim, index.add(*lengths[:n]), length) for n, length in enumerate(lengths)]


@rule("diagonal.default")
def _diagonal(site: Site, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    shifts = {dim_of(first, x): max(-offset, 0), dim_of(second, x): max(offset, 0)}

    def element(at: list[Node]) -> Node:
        others = iter(at)
        return x[[index.add(at[-1], shifts[d]) if d in shifts else next(others) for d in range(len(x.shape))]]

    return compute(site.shape, element)


@rule("unfold")
def _unfold(site: Site, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.shape:
        raise Unsupported("it has no dimensions")
    dim = dim_of(dim, x)
    return compute(
        site.shape, lambda at: x[shaping.replaced(at[:-1], dim, index.add(index.mul(at[dim], step), at[-1]))]
    )


@rule("slice_scatter")
def _slice_scatter(
    site: Site, x: Tensor, source: Tensor, dim: int, start: Any, end: Any, step: Any
) -> Tensor:
    dim, step = dim_of(dim, x), site.sizes.extent(index.of(step))
    first, source = _start(start, x.shape[dim]), shaping.astype(source, x.dtype)
    if x is site.overwritten:  # A write to a part of an argument, such as a cache, leaves the rest alone.
        return scatter(
            "set", x, source.shape,
            lambda at: (shaping.replaced(at, dim, index.add(first, index.mul(at[dim], step))), source[at]),
        )  # fmt: skip

    def element(at: list[Node]) -> Node:
        place, rest = index.divmod_(index.sub(at[dim], first), step)
        is_new = scalar.all_of(scalar.inside(place, source.shape[dim]), index.equal(rest, 0))
        return scalar.choose(is_new, source[shaping.replaced(at, dim, place)], x[at])

    return compute(x.shape, element)


@rule("select_scatter")
def _select_scatter(site: Site, x: Tensor, source: Tensor, dim: int, place: Any) -> Tensor:
    first = _inside(site, place, x.shape[dim])
    return _slice_scatter(site, x, layout.unsqueeze(source, [dim_of(dim, x)]), dim, first, None, 1)


@rule("cat.default")
def _cat(site: Site, parts: list[Tensor], dim: int) -> Tensor:
    """torch passes over a part of shape [0], whatever the others' rank."""
    parts = [p for p in parts if len(p.shape) == len(site.shape) and p.shape[dim] is not index.ZERO]
    if not parts:
        return shaping.full(site.shape, 0, site.dtype)
    return layout.cat(site.sizes, [shaping.astype(part, site.dtype) for part in parts], dim)


rule("stack")(
    lambda site, parts, dim: layout.stack(site.sizes, [shaping.astype(p, site.dtype) for p in parts], dim)
)


@rule("constant_pad_nd")
def _pad(site: Site, x: Tensor, widths: list[Any], value: Any) -> Tensor:
    """The widths are in pairs, from the last dimension."""
    befores = dict(zip(reversed(range(len(x.shape))), widths[::2], strict=False))

    def element(at: list[Node]) -> Node:
        places = [index.sub(i, befores.get(dim, 0)) for dim, i in enumerate(at)]
        inside = scalar.all_of(*(scalar.inside(places[dim], x.shape[dim]) for dim in befores))
        return scalar.choose(inside, x[places], scalar.cast(value, x.dtype))

    return compute(site.shape, element)
