"""Attention, which ATen runs, and its masks."""

import math
from collections.abc import Callable, Iterator, Sequence

from torch_tvm_ops.compiler.ir import index, scalar, shaping
from torch_tvm_ops.compiler.ir.index import ONE, Index
from torch_tvm_ops.compiler.ir.node import INDEX, Node
from torch_tvm_ops.compiler.ir.scalar import apply, cast
from torch_tvm_ops.compiler.ir.tensor import Call, Tensor, compute, reduce
from torch_tvm_ops.compiler.passes.gradient import differentiate
from torch_tvm_ops.spec import dtypes

from .contraction import batched_product
from .normalization import safe_softmax, softmax
from .operands import broadcasting, wide
from .sizes import Sizes, Unsupported

# csrc/runtime/attention.h has these two.
_FORWARD, _BACKWARD = "torch_tvm_ops::attention", "torch_tvm_ops::attention_backward"

# Whether a query sees a key: from their positions, and the numbers of queries and of keys.
Visibility = Callable[[Node, Node, Node, Node], Node]


def sees(query: Node, key: Node, offset: Index = 0, window: int | None = None) -> Node:
    """The causal rule: a query sees the keys up to `query + offset`, or the last `window` of those."""
    last = index.add(query, offset)
    is_recent = index.TRUE if window is None else index.less(index.sub(last, window), key)
    return scalar.all_of(scalar.negation(index.less(last, key)), is_recent)


def _segments(starts: Tensor, length: Node) -> Tensor:
    """The number of the sequence that each position is in: starts [0, 2, 5] give [0, 0, 1, 1, 1]."""

    def has_begun(at: list[Node], over: list[Node]) -> Node:
        return cast(
            apply("le", cast(starts[[index.add(over[0], 1)]], "int64"), cast(at[0], "int64")), "int64"
        )

    return reduce("add", [length], [index.maximum(index.sub(starts.shape[0], 2), 0)], has_begun)


def packed_mask(
    sizes: Sizes, queries: Node, keys: Node, starts: Sequence[Tensor], rule: Visibility
) -> Tensor:
    """For sequences that lie end to end: a query sees keys of its own sequence alone, and those by `rule`.
    `starts` has, for the queries and for the keys, where each sequence starts and the last one ends."""
    starts = [starts[0], sizes.conform(starts[1], starts[0].shape)]
    segments = [_segments(*pair) for pair in zip(starts, (queries, keys), strict=True)]

    def element(at: list[Node]) -> Node:
        own = cast(segments[0][at[:1]], INDEX)
        first, end = ([cast(s[[index.add(own, step)]], INDEX) for s in starts] for step in (0, 1))
        local = (*map(index.sub, at, first), *map(index.sub, end, first))
        return scalar.all_of(apply("eq", segments[0][at[:1]], segments[1][at[1:]]), rule(*local))

    return compute([queries, keys], element)


def masked(bias: Tensor, allowed: Tensor) -> Tensor:
    """`bias`, with -inf where a query may not see a key."""
    return broadcasting(lambda b, keep: scalar.select(keep, b, -math.inf), bias, allowed)


def scaled_dot_product_attention(
    sizes: Sizes, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False,
    scale: float | None = None, order: Sequence[int] | None = None,
) -> Tensor:  # fmt: skip
    """Of [batch, heads, length, depth], where several heads of queries may share one of keys and values.

    A mask of bools says which keys a query sees, and any other is added to the scores. `order` permutes
    the result where ATen left it, which saves the copy that a `permute` after this would make.
    """
    (batch, heads, queries, depth), (_, shared_heads, keys, _) = q.shape, k.shape
    k = sizes.conform(k, [batch, shared_heads, keys, depth], "keys must match queries")
    v = sizes.conform(v, [*k.shape[:3], v.shape[3]], "values must match keys")
    sizes.require("==", index.mod(heads, shared_heads), 0, "the key heads must divide the query heads")
    if is_causal and attn_mask is not None:
        raise Unsupported("attention takes a mask or `is_causal`, and not both")
    mask = _additive(sizes, attn_mask, is_causal, [batch, heads, queries, keys], q.dtype)
    operands = [
        q,
        k,
        v,
        None if attn_mask is None else mask,
        0.0,
        is_causal,
        scale,
        heads is not shared_heads,
    ]
    order = list(order or range(4))

    def result(call: Call, shape: Sequence[Node]) -> Tensor:
        return call.returns(q.dtype, [shape[dim] for dim in order], order)

    def heads_first(tensor: Tensor) -> Tensor:
        return shaping.permute(tensor, [order.index(dim) for dim in range(4)])

    def pullback(gradient: Tensor | None, _: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        """ATen's backward. It has none for the mask, nor one of its own: those come from the formula."""
        if gradient is None:
            return
        grad = heads_first(shaping.astype(gradient, q.dtype))
        formula = _formula(q, k, v, mask, scale, safe_softmax if attn_mask else softmax)
        *by_formula, of_mask = differentiate([(formula, grad)], [q, k, v, mask])

        def second(*seeds: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
            pairs = [
                (first, heads_first(seed)) for first, seed in zip(by_formula, seeds, strict=True) if seed
            ]
            return zip(variables := [q, k, v, mask, grad], differentiate(pairs, variables), strict=True)

        backward = Call(_BACKWARD, [grad, heads_first(output), logsumexp, *operands], pullback=second)
        yield from [(tensor, heads_first(result(backward, tensor.shape))) for tensor in (q, k, v)]
        yield mask, of_mask

    call = Call("aten::scaled_dot_product_attention", operands, pullback=pullback, for_all_results=_FORWARD)
    both = (
        result(call, [batch, heads, queries, v.shape[3]]),
        call.returns(dtypes.widened(q.dtype), q.shape[:3]),
    )
    output, logsumexp = map(sizes.landmarks.mark, ("output", "logsumexp"), both)
    return output


def _formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    scale: float | None,
    normalize: Callable[[Tensor, int], Tensor],
) -> Tensor:
    """It holds the whole matrix of scores."""
    (batch, heads, _, depth), shared_heads = q.shape, k.shape[1]
    group = index.div(heads, shared_heads) if heads is not shared_heads else ONE

    def for_each_head(shared: Tensor) -> Tensor:
        rest = shared.shape[2:]
        copies = compute([batch, shared_heads, group, *rest], lambda at: shared[at[:2] + at[3:]])
        return shaping.reshape(copies, [batch, heads, *rest])

    own_k, own_v = for_each_head(wide(k)), for_each_head(wide(v))
    products = batched_product(wide(q), shaping.transpose(own_k))
    factor = apply("rsqrt", cast(depth, products.dtype)) if scale is None else scale
    scores = broadcasting(lambda p, m: apply("add", apply("mul", p, factor), m), products, wide(mask))
    return batched_product(normalize(scores, 3), own_v)


def _additive(
    sizes: Sizes, mask: Tensor | None, is_causal: bool, scores: Sequence[Node], dtype: str
) -> Tensor:
    """What to add to scores of this shape."""
    if is_causal:
        mask = compute(scores[-2:], lambda at: sees(at[0], at[1]))
    if mask is None:
        return shaping.full(scores[-2:], 0, dtype)
    if mask.dtype != "bool":
        return sizes.expand(shaping.astype(mask, dtype), scores)
    mask = sizes.expand(mask, scores if len(mask.shape) > 2 else scores[-2:])
    return masked(shaping.full(mask.shape, 0, dtype), mask)
