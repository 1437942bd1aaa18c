"""Matrix products and einsum. ATen runs the products of floats, unless the GPU has a better rule."""

import weakref
from collections.abc import Iterator, Sequence

from torch_tvm_ops.compiler.ir import index, shaping
from torch_tvm_ops.compiler.ir.index import ONE
from torch_tvm_ops.compiler.ir.node import Node, find, walk
from torch_tvm_ops.compiler.ir.scalar import apply, cast
from torch_tvm_ops.compiler.ir.tensor import Call, Map, Tensor, compute, reachable, reduce
from torch_tvm_ops.compiler.passes.contractions import has_few_rows, is_quantised
from torch_tvm_ops.compiler.passes.derivatives import computed_as
from torch_tvm_ops.compiler.passes.windows import is_tiny
from torch_tvm_ops.spec import dtypes

from .operands import wide
from .sizes import Sizes

ATEN_DTYPES = ("float16", "bfloat16", "float32", "float64")  # It multiplies others only on the CPU.
_TABLE_SIZES = range(257)  # An integer that picks from so few values is a code for one.
_Term = tuple[Tensor, list[str]]  # an operand of einsum, with a label for each dimension


def batched_product(a: Tensor, b: Tensor) -> Tensor:
    """Of [..., m, k] with [..., k, n] or [k, n], where the sizes are known to match."""
    shape = [*a.shape[:-1], b.shape[-1]]
    if a.dtype not in ATEN_DTYPES:
        return product_as_loops(a, b)

    def pullback(gradient: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        gradient = shaping.astype(gradient, a.dtype)
        yield a, batched_product(gradient, shaping.transpose(b))
        rows, gradient = (_as_matrix(t) if len(b.shape) == 2 else t for t in (a, gradient))
        yield b, batched_product(shaping.transpose(rows), gradient)

    return Call("aten::matmul", [a, b], pullback=pullback).returns(a.dtype, shape)


def product_as_loops(a: Tensor, b: Tensor) -> Tensor:
    left, right = wide(a), wide(b)

    def term(at: list[Node], over: list[Node]) -> Node:
        return apply("mul", left[[*at[:-1], *over]], right[[*at[: len(b.shape) - 2], *over, at[-1]]])

    return reduce("add", [*a.shape[:-1], b.shape[-1]], a.shape[-1:], term)


def is_faster_as_loops(sizes: Sizes, a: Tensor, b: Tensor) -> bool:
    """Tiny matrices, and a few rows against quantised weights, are faster so than through ATen."""
    if (case := sizes.case) is None or a.dtype not in ATEN_DTYPES:
        return False
    rows, columns = index.product(a.shape[:-1]) if len(b.shape) == 2 else a.shape[-2], b.shape[-1]
    return (
        (_is_decoded(b) and has_few_rows(case, rows))
        or (_is_decoded(a) and has_few_rows(case, columns))
        or is_tiny(case, rows, columns, a.shape[-1])
    )


def _best_product(sizes: Sizes, a: Tensor, b: Tensor) -> Tensor:
    if is_faster_as_loops(sizes, a, b):
        return computed_as(product_as_loops(a, b), batched_product(a, b))
    return batched_product(a, b)


# A model's residual stream is one long chain of Maps, which each of its products would go through again.
_known: "weakref.WeakKeyDictionary[Tensor, bool]" = weakref.WeakKeyDictionary()


def _is_decoded(operand: Tensor) -> bool:
    """Whether it is elementwise work on a quantised matrix, and not rows that integers pick."""

    def values_of(tensor: Tensor) -> list[Tensor]:
        if not isinstance(tensor, Map) or tensor in _known:
            return []
        picks = [
            node for node in find("checked", tensor.value) if index.static(node.args[1]) not in _TABLE_SIZES
        ]
        sources[tensor] = [node.attr for node in walk(tensor.value, skip=picks) if node.op == "load"]
        return sources[tensor]

    sources: dict[Tensor, list[Tensor]] = {}
    for tensor in reachable([operand], values_of):
        if tensor in sources:
            _known[tensor] = any(_known[source] for source in sources[tensor])
        elif not isinstance(tensor, Map):
            _known[tensor] = is_quantised(tensor.dtype) and len(tensor.shape) > 1
    return _known[operand]


def _as_matrix(x: Tensor) -> Tensor:
    return shaping.reshape(x, [index.product(x.shape[:-1]), x.shape[-1]])


def common_dtype(result: str, *operands: Tensor) -> str:
    """What a product is computed in: the result's dtype, unless that would round the operands."""
    every = {result, *(tensor.dtype for tensor in operands)}
    if len(every) == 1 or not any(map(dtypes.is_float, every)):
        return result
    return "float64" if "float64" in every else "float32"


def matmul(sizes: Sizes, a: Tensor, b: Tensor, out_dtype: str | None = None) -> Tensor:
    """A vector is taken as a row on the left and a column on the right. Leading sizes broadcast."""
    dtype = common_dtype(out_dtype := out_dtype or a.dtype, a, b)
    left = shaping.reshape(shaping.astype(a, dtype), a.shape if len(a.shape) > 1 else [1, *a.shape])
    right = shaping.reshape(shaping.astype(b, dtype), b.shape if len(b.shape) > 1 else [*b.shape, 1])
    inner = shaping.replaced(right.shape, len(right.shape) - 2, left.shape[-1])
    right = sizes.conform(right, inner, "the inner sizes must be equal")
    if len(right.shape) > 2:
        batch = sizes.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        left, right = (sizes.expand(t, [*batch, *t.shape[-2:]]) for t in (left, right))
    product = _best_product(sizes, left, right)
    shape = [*product.shape[:-2], *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ())]
    return shaping.astype(shaping.reshape(product, shape), out_dtype)


def outer(a: Tensor, b: Tensor) -> Tensor:
    return compute([*a.shape, *b.shape], lambda at: apply("mul", a[at[:1]], b[at[1:]]))


def _labels(subscripts: str, operands: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
    """Each operand's labels and the result's. The dimensions of `...` are numbered from the right, so
    that they broadcast: "...ij" labels four dimensions 2, 1, i and j."""
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")

    def spell(text: str, hidden: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *(str(n) for n in range(hidden, 0, -1) if dots), *after]

    inputs = [
        spell(text, len(t.shape) - len(text) + 3) for text, t in zip(given.split(","), operands, strict=True)
    ]
    every = [label for labels in inputs for label in labels]
    once = "".join(sorted(label for label in every if label.isalpha() and every.count(label) == 1))
    hidden = max((int(label) for label in every if label.isdigit()), default=0)
    return inputs, spell(wanted if arrow else f"...{once}", hidden)


def einsum(sizes: Sizes, subscripts: str, operands: Sequence[Tensor]) -> Tensor:
    """Contracts two operands at a time, from the left.

    In "bik,bkj->bij", b is a batch label (in both, and needed later), k an inner one (in both, and not
    needed), i a row and j a column. A pair with the last three kinds is one matrix product, and any
    other pair a plain sum, which fuses.
    """
    inputs, output = _labels(subscripts, operands)
    size_of: dict[str, Node] = {}
    for labels, tensor in zip(inputs, operands, strict=True):
        for label, size in zip(labels, tensor.shape, strict=True):
            (size_of[label],) = sizes.broadcast_shapes([size_of.get(label, ONE)], [size])
    terms = [
        (sizes.expand(t, [size_of[x] for x in labels]), labels)
        for t, labels in zip(operands, inputs, strict=True)
    ]

    def summed(parts: Sequence[_Term], kept: list[str]) -> Tensor:
        """One term, or the product of two, summed over the labels that are not kept."""
        gone = [x for x in dict.fromkeys(x for _, labels in parts for x in labels) if x not in kept]

        def term(at: list[Node], over: Sequence[Node] = ()) -> Node:
            place = dict(zip([*kept, *gone], [*at, *over], strict=True))
            first, *rest = (
                cast(t[[place[x] for x in labels]], dtypes.widened(t.dtype)) for t, labels in parts
            )
            return apply("mul", first, rest[0]) if rest else first

        shape, over = [size_of[x] for x in kept], [size_of[x] for x in gone]
        total = reduce("add", shape, over, term) if gone else compute(shape, term)
        return shaping.astype(total, operands[0].dtype)

    def packed(part: _Term, *groups: list[str]) -> Tensor:
        """With one dimension for each group of labels."""
        arranged = summed([part], [label for group in groups for label in group])
        return shaping.reshape(arranged, [index.product(size_of[x] for x in group) for group in groups])

    while len(terms) > 1:
        (left, right), terms = terms[:2], terms[2:]
        later = {*output, *(x for _, labels in terms for x in labels)}
        shared = [x for x in dict.fromkeys(left[1]) if x in right[1]]
        batch, inner = [x for x in shared if x in later], [x for x in shared if x not in later]
        rows, columns = (
            [x for x in dict.fromkeys(p[1]) if x in later and x not in shared] for p in (left, right)
        )
        kept = [*batch, *rows, *columns]
        if inner and rows and columns:
            product = _best_product(
                sizes, packed(left, batch, rows, inner), packed(right, batch, inner, columns)
            )
            product = sizes.landmarks.mark("product", product)
            terms.insert(0, (shaping.reshape(product, [size_of[x] for x in kept]), kept))
        else:
            terms.insert(0, (summed([left, right], kept), kept))
    return summed(terms, output)
