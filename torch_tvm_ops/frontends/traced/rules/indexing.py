"""Gathers and scatters."""

from typing import Any

from torch_tvm_ops.compiler.ir import index, scalar, shaping
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.scalar import apply, cast, select
from torch_tvm_ops.compiler.ir.tensor import Tensor, compute
from torch_tvm_ops.compiler.operators import indexing
from torch_tvm_ops.compiler.operators.operands import dim_of
from torch_tvm_ops.compiler.operators.sizes import Unsupported

from .site import Site, rule


def _from_the_start(indices: Tensor) -> Tensor:
    """Most of torch's operators refuse a negative index, where ours count from the end. This puts it out of
    bounds."""

    def element(value: Node) -> Node:
        value = cast(value, "int64")
        return select(apply("lt", value, 0), scalar.identity("min", "int64"), value)

    return shaping.each(element, indices)


def _require_ranks(*tensors: Tensor) -> None:
    if not all(tensor.shape and tensor.size is not index.ZERO for tensor in tensors):
        raise Unsupported("torch treats a tensor with no dimensions, or no elements, in its own way")


@rule("index_select")
def _index_select(site: Site, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    _require_ranks(x)
    return shaping.reshape(indexing.index_select(x, dim, _from_the_start(indices)), site.shape)


@rule("embedding")
def _embedding(site: Site, weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return _index_select(site, weight, 0, indices)


@rule("gather.default")
def _gather(site: Site, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool) -> Tensor:
    _require_ranks(x, indices)
    return indexing.gather(site.sizes, x, dim, _from_the_start(indices))


def _indexed(x: Tensor, indices: list[Tensor | None]) -> dict[int, Tensor]:
    found = {dim: tensor for dim, tensor in enumerate(indices) if tensor is not None}
    if not found or any(tensor.dtype in ("bool", "uint8") for tensor in found.values()):
        raise Unsupported("it takes a mask")
    _require_ranks(x)
    return found


@rule("index.Tensor", "_unsafe_index.Tensor")
def _index(site: Site, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    """The indices' dimensions go first, unless they are neighbours in x: they then take their place."""
    found = _indexed(x, indices)
    others = [dim for dim in range(len(x.shape)) if dim not in found]
    taken = indexing.index_tensor(site.sizes, shaping.permute(x, [*found, *others]), list(found.values()))
    before = min(found) if max(found) - min(found) < len(found) else 0
    own = len(taken.shape) - len(others)
    return shaping.permute(
        taken, [*range(own, own + before), *range(own), *range(own + before, len(taken.shape))]
    )


@rule("index_put", "_unsafe_index_put")
def _index_put(
    site: Site, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    """A dimension before the indices is indexed by its own positions, along an axis before theirs."""
    found = _indexed(x, indices)
    if accumulate or max(found) - min(found) >= len(found):
        raise Unsupported("torch adds in a fixed order, and moves indices that are apart")
    rank = max(len(tensor.shape) for tensor in found.values())
    leading = [_positions(x.shape[dim], min(found) - dim - 1 + rank) for dim in range(min(found))]
    return indexing.index_put(site.sizes, x, [*leading, *found.values()], values)


def _positions(size: Node, trailing: int) -> Tensor:
    return compute([size, *[1] * trailing], lambda at: cast(at[0], "int64"))


@rule("index_copy.default")
def _index_copy(site: Site, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Tensor:
    _require_ranks(x, indices, source)
    return _index_put(site, x, [*[None] * dim_of(dim, x), _from_the_start(indices)], source, False)


@rule("scatter.src", "scatter.value")
def _scatter(site: Site, x: Tensor, dim: int, indices: Tensor, source: Any) -> Tensor:
    _require_ranks(x, indices)
    updates = source if isinstance(source, Tensor) else shaping.full(indices.shape, source, x.dtype)
    if not isinstance(source, Tensor) and _has_one_for_each_row(x, dim, indices):  # as in a loss's backward
        chosen, places = site.sizes.expand(_from_the_start(indices), x.shape), _places(x, dim)
        size, value = x.shape[dim], cast(source, x.dtype)

        def element(old: Node, i: Node, place: Node) -> Node:
            return select(apply("eq", cast(scalar.checked(i, size), "int64"), place), value, old)

        return shaping.each(element, x, chosen, site.sizes.expand(places, x.shape))
    return indexing.scatter_reduce(site.sizes, x, dim, _from_the_start(indices), updates)


def _places(x: Tensor, dim: int) -> Tensor:
    return _positions(x.shape[dim], len(x.shape) - dim_of(dim, x) - 1)


def _has_one_for_each_row(x: Tensor, dim: int, indices: Tensor) -> bool:
    """It is then elementwise work, and fuses."""
    return list(indices.shape) == shaping.replaced(x.shape, dim_of(dim, x), 1)


@rule("scatter_add.default")
def _scatter_add(site: Site, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Tensor:
    """Sums of floats are left to torch, which can make them deterministic."""
    _require_ranks(x, indices, source)
    if x.dtype not in ("int32", "int64"):
        raise Unsupported("the order of its additions shows")
    return indexing.scatter_reduce(site.sizes, x, dim, _from_the_start(indices), source, "sum")
