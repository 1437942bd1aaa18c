"""Relax's operators that order or search."""

from torch_tvm_ops.compiler.ir import shaping
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.tensor import Tensor
from torch_tvm_ops.compiler.operators import ordering
from torch_tvm_ops.compiler.operators.operands import count, dims_of

from .site import Site, Value, dims, lowers


@lowers("sort", "argsort")
def _sort(site: Site, x: Tensor) -> Tensor:
    values, places = ordering.sort(site.sizes, x, int(site.attrs.axis), bool(site.attrs.descending))
    return values if site.name == "sort" else places


@lowers("topk")
def _top_k(site: Site, x: Tensor) -> Value:
    """A `k` below 1 asks for all."""
    dim, k = int(site.attrs.axis), int(site.attrs.k)
    length = k if k > 0 else count(x, dims_of([dim], x))
    both = ordering.topk(site.sizes, x, length, dim, bool(site.attrs.largest))
    return {"values": both[0], "indices": both[1]}.get(str(site.attrs.ret_type), both)


@lowers("median")
def _median(site: Site, x: Tensor) -> Value:
    """Relax gives the position too where it has inferred a tuple, which is for a single axis."""
    over, keepdim = dims_of(dims(site.attrs.axis) or None, x), bool(site.attrs.keepdims)
    if hasattr(site.declared, "fields"):
        return ordering.median(site.sizes, x, over, keepdim)
    if len(over) < len(x.shape):
        return ordering.median(site.sizes, x, over, keepdim)[0]
    return shaping.reshape(ordering.median_of_all(x), [1] * len(over) if keepdim else [])


@lowers("bucketize")
def _bucketize(site: Site, x: Tensor, boundaries: Tensor) -> Tensor:
    return ordering.bucketize(x, boundaries, bool(site.attrs.right))


@lowers("nonzero")
def _nonzero(site: Site, x: Tensor) -> Tensor:
    """Relax has a row for each axis, where torch has a column, and takes a scalar as a vector."""
    return ordering.nonzero(site.sizes, shaping.reshape(x, x.shape or [1]), transposed=True)


@lowers("unique")
def _unique(
    site: Site, x: Tensor, is_sorted: Node, first: Node, inverse: Node, counts: Node, axis: Node | None = None
) -> Value:
    results = ordering.unique(
        site.sizes,
        x,
        None if axis is None else axis.attr,
        is_sorted=bool(is_sorted.attr),
        return_index=bool(first.attr),
        return_inverse=bool(inverse.attr),
        return_counts=bool(counts.attr),
    )
    return results if len(results) > 1 else results[0]
