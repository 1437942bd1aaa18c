"""Operators that order or search. ATen runs them, from C++, inside the one op, but for a small top-k."""

from collections.abc import Iterator, Sequence

from torch_tvm_ops.compiler.ir import index, scalar, shaping
from torch_tvm_ops.compiler.ir.index import Index
from torch_tvm_ops.compiler.ir.node import INDEX, Node
from torch_tvm_ops.compiler.ir.scalar import apply, cast, select
from torch_tvm_ops.compiler.ir.tensor import Call, Tensor, compute, scatter
from torch_tvm_ops.compiler.passes.gradient import is_extreme

from . import few_largest
from .operands import broadcasting, count, dim_of, dims_of
from .reduction import squeezed
from .sizes import Sizes


def _orderable(x: Tensor) -> Tensor:
    """In a dtype with the same order that ATen has kernels for on every device."""
    wider = {"bool": "uint8", "uint16": "int32", "uint32": "int64"}
    return shaping.astype(x, "float32" if x.dtype.startswith("float8") else wider.get(x.dtype, x.dtype))


def _select(
    sizes: Sizes, target: str, x: Tensor, dim: int, length: Index, *options: Index
) -> tuple[Tensor, Tensor]:
    """Calls an operator that gives some of x's elements along a dimension, and their positions."""
    call = Call(target, [source := _orderable(x), *options])
    shape = shaping.replaced(x.shape, dim, length) if x.shape else []
    values, places = (
        call.returns(source.dtype, shape),
        sizes.landmarks.mark("places", call.returns("int64", shape)),
    )

    def pullback(gradient: Tensor, _: None) -> Iterator[tuple[Tensor, Tensor]]:
        def update(at: list[Node]) -> tuple[Sequence[Node], Node]:
            return shaping.replaced(at, dim, cast(places[at], INDEX)) if at else [], gradient[at]

        yield source, scatter("set", shaping.full(x.shape, 0, gradient.dtype), shape, update)

    call.pullback = pullback
    return shaping.astype(values, x.dtype), places


def sort(sizes: Sizes, x: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The values and their positions. Equal ones keep their order."""
    dim = dim_of(dim, x)
    return _select(sizes, "aten::sort.stable", x, dim, count(x, dims_of([dim], x)), True, dim, descending)


def topk(sizes: Sizes, x: Tensor, k: Index, dim: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    dim = dim_of(dim, x)
    if k is not (size := count(x, dims_of([dim], x))):
        sizes.require("<=", k, size, "k must not be larger than the axis")
    if few_largest.suits(sizes, x, ranks := index.static(index.of(k)) or 0, dim):
        return few_largest.top(sizes, x, ranks, largest)
    return _select(sizes, "aten::topk", x, dim, k, k, dim, largest, True)


def median(sizes: Sizes, x: Tensor, dims: Sequence[int], keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The lower of two middle values, or NaN if there is one, and its position among `dims` flattened."""
    dims = dims_of(dims, x)
    kept = [dim for dim in range(len(x.shape)) if dim not in dims]
    sizes.require(">", length := count(x, dims), 0, "a reduced axis must not be empty")
    rows = shaping.reshape(shaping.permute(x, [*kept, *dims]), [*(x.shape[dim] for dim in kept), length])
    shape = [size if dim in kept else index.ONE for dim, size in enumerate(x.shape)]
    both = _select(sizes, "aten::median.dim", rows, len(kept), 1, len(kept), True)
    values, places = (squeezed(shaping.reshape(part, shape), dims, keepdim) for part in both)
    return values, places


def median_of_all(x: Tensor) -> Tensor:
    """It has no position, so the elements that are equal to it share its gradient."""
    call = Call("aten::median", [source := _orderable(x)])
    middle = call.returns(source.dtype, ())

    def pullback(gradient: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        ties = broadcasting(is_extreme, source, middle)
        number = shaping.fold("add", shaping.astype(ties, gradient.dtype), range(len(x.shape)))
        shares = broadcasting(lambda tie, g, n: select(tie, apply("divide", g, n), 0), ties, gradient, number)
        yield source, shares

    call.pullback = pullback
    return shaping.astype(middle, x.dtype)


def bucketize(x: Tensor, boundaries: Tensor, right: bool = False) -> Tensor:
    arguments = [_orderable(x), _orderable(boundaries), False, right]
    return Call("aten::bucketize.Tensor", arguments).returns("int64", x.shape)


def nonzero(sizes: Sizes, x: Tensor, transposed: bool = False) -> Tensor:
    """A row of coordinates for each element that is not zero, or a column if `transposed`."""
    call = Call("aten::nonzero", [x if x.dtype == "bool" else _orderable(x)])
    shape = [sizes.measure(call), index.of(len(x.shape))]
    if transposed:
        return sizes.measured(call.returns("int64", shape[::-1], order=[1, 0]))
    return sizes.measured(call.returns("int64", shape))


def unique(
    sizes: Sizes, x: Tensor, dim: int | None = None, *, is_sorted: bool = True, return_index: bool = False,
    return_inverse: bool = False, return_counts: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The distinct slices along `dim`, or elements of x flattened: sorted, or else in order of appearance.

    Those that are asked for follow. [7, 5, 7] has the values [5, 7], the index of each one's first
    appearance [1, 0], the inverse [1, 0, 1] and the counts [1, 2].
    """
    flags = [True, return_index or return_inverse or not is_sorted, return_counts]
    if dim is None:
        dim, source = 0, _orderable(shaping.reshape(x, [x.size]))
        call = Call("aten::_unique2", [source, *flags])
    else:
        dim, source = dim_of(dim, x), _orderable(x)
        call = Call("aten::unique_dim", [source, dim, *flags])
    number = sizes.measure(call)
    values: Tensor = sizes.measured(call.returns(source.dtype, shaping.replaced(source.shape, dim, number)))
    inverse: Tensor = call.returns("int64", [source.shape[dim]])
    counts: Tensor = call.returns("int64", [number])
    first = _first_appearances(inverse, number)
    if not is_sorted:
        order = sort(sizes, first)[1]
        ranks = sort(sizes, order)[1]
        values, first = _taken(values, dim, order), _taken(first, 0, order)
        inverse, counts = _taken(ranks, 0, inverse), _taken(counts, 0, order)
    optional = ((first, return_index), (inverse, return_inverse), (counts, return_counts))
    return shaping.astype(values, x.dtype), *(result for result, is_wanted in optional if is_wanted)


def _first_appearances(inverse: Tensor, number: Node) -> Tensor:
    unseen = shaping.full([number], scalar.identity("min", "int64"), "int64")
    return scatter(
        "min", unseen, inverse.shape, lambda at: ([cast(inverse[at], INDEX)], cast(at[0], "int64"))
    )


def _taken(x: Tensor, dim: int, places: Tensor) -> Tensor:
    """`index_select`, for places that need no check."""
    shape = shaping.replaced(x.shape, dim, places.shape[0])
    return compute(shape, lambda at: x[shaping.replaced(at, dim, cast(places[[at[dim]]], INDEX))])
