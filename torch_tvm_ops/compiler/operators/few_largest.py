"""A small top-k of short rows as k reductions, which join the kernel that makes the rows.

An element's key is an int64 with its value above its position. No two keys are equal, so the next in rank
is the largest key below the last one found. Of equal values the first comes first. NaN is the largest,
and 0.0 is above -0.0.
"""

from torch_tvm_ops.compiler.ir import index, scalar, shaping
from torch_tvm_ops.compiler.ir.node import INDEX, Node
from torch_tvm_ops.compiler.ir.scalar import apply, cast, select
from torch_tvm_ops.compiler.ir.tensor import Tensor, compute, reduce
from torch_tvm_ops.compiler.passes.contractions import is_at_most
from torch_tvm_ops.compiler.passes.derivatives import with_gradient_of
from torch_tvm_ops.spec import dtypes

from .sizes import Sizes

MAX_RANKS = 8
MAX_LENGTH = 4096
_INT32_MAX = 2**31 - 1


def _in_order(bits: Node) -> Node:
    """Between a float's bits and an int32 that compares as the float does, in either direction."""
    return apply("xor", bits, apply("and", apply("shr", bits, 31), _INT32_MAX))


def _encoded(value: Node) -> Node:
    if not dtypes.is_float(value.dtype):
        return apply("xor", cast(value, "int32"), -(2**31) * (value.dtype == "uint32"))
    bits = Node("bitcast", "int32", [cast(value, "float32")])
    return select(apply("ne", value, value), _INT32_MAX, _in_order(bits))


def _decoded(code: Node, dtype: str) -> Node:
    if not dtypes.is_float(dtype):
        return cast(apply("xor", code, -(2**31) * (dtype == "uint32")), dtype)
    return cast(Node("bitcast", "float32", [_in_order(code)]), dtype)


def suits(sizes: Sizes, x: Tensor, ranks: int, dim: int) -> bool:
    is_last = bool(x.shape) and dim in (-1, len(x.shape) - 1)
    is_small = 0 < ranks <= MAX_RANKS and is_last and dtypes.DTYPES[x.dtype].size <= 4
    return is_small and (case := sizes.case) is not None and is_at_most(case, x.shape[-1], MAX_LENGTH)


def top(sizes: Sizes, x: Tensor, ranks: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The values and their positions, along the last dimension."""
    *rows, length = x.shape

    def directed(code: Node) -> Node:
        return code if largest else apply("not", code)

    def key(at: list[Node]) -> Node:
        earliness = cast(index.sub(MAX_LENGTH, at[-1]), "int64")
        return apply("or", apply("shl", cast(directed(_encoded(x[at])), "int64"), 32), earliness)

    keys, found = compute(x.shape, key), list[Tensor]()

    def candidate(at: list[Node], over: list[Node]) -> Node:
        own = keys[[*at, *over]]
        return select(apply("lt", own, found[-1][at]), own, scalar.identity("max", "int64")) if found else own

    for _ in range(ranks):
        found.append(reduce("max", rows, [length], candidate))

    def winner(at: list[Node]) -> Node:
        result = found[0][at[:-1]]
        for rank, later in enumerate(found[1:], 1):
            result = select(index.less(at[-1], rank), result, later[at[:-1]])
        return result

    winners = compute([*rows, ranks], winner)
    unmarked = shaping.each(lambda k: apply("sub", MAX_LENGTH, apply("and", k, _INT32_MAX)), winners)
    places = sizes.landmarks.mark("places", unmarked)

    def value(at: list[Node]) -> Node:
        decoded = _decoded(directed(cast(apply("shr", winners[at], 32), "int32")), x.dtype)
        return with_gradient_of(x[[*at[:-1], Node("cast", INDEX, [places[at]])]], decoded)

    return compute(places.shape, value), places
