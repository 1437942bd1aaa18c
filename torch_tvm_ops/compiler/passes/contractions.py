"""Recognises a matrix product, or a relative of one, in a reduction.

What makes one is that its operands are used many times, and not which arithmetic joins them. In

    y[b, i, j] = sum(abs(p[b, i, k] - q[b, j, k]) for k)

p does not vary with j, nor q with i. So i is a row, j is a column, b is a batch, and k is the inner axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.node import Node, find
from torch_tvm_ops.compiler.ir.tensor import Computed, Reduce, positions
from torch_tvm_ops.spec import dtypes, expr
from torch_tvm_ops.spec.case import Case

HALVES = ("float16", "bfloat16")

Axes = tuple[Node, ...]


def extent_of(axes: Sequence[Node]) -> Node:
    return index.product(map(index.extent, axes))


def unfolded(axes: Sequence[Node], flat: Node) -> dict[Node, Node]:
    """Each of the axes, at a position that runs over them all."""
    return dict(zip(axes, index.unflatten(flat, [index.extent(axis) for axis in axes]), strict=True))


def is_quantised(dtype: str) -> bool:
    return dtype.startswith("float8") or not (dtypes.is_float(dtype) or dtype == "bool")


def factors(term: Node) -> list[Node]:
    """What a sum's term is the product of. If that product is rounded to a half, it need not be: as in a
    fused multiply-add, the sum is only the more exact."""
    if term.op == "cast" and term.args[0].op == "cast" and term.args[0].dtype in HALVES:
        product = term.args[0].args[0]
        term = product if product.op == "mul" and product.dtype == term.dtype else term
    return _flattened(term)


def _flattened(node: Node) -> list[Node]:
    return [factor for arg in node.args for factor in _flattened(arg)] if node.op == "mul" else [node]


def has_few_rows(case: Case, rows: Node) -> bool:
    """With more, it is faster to decode quantised weights into memory once, for ATen."""
    return is_at_most(case, rows, 128 if case.target.is_cuda else 8)


def is_at_most(case: Case, size: Node, limit: int) -> bool:
    return case.holds(expr.apply("<=", index.to_expr(size), limit))


@dataclass(frozen=True)
class Contraction:
    """Axes of extent 1 are in none of the four. A matrix times a vector has no rows."""

    batch: Axes
    rows: Axes
    columns: Axes
    inner: Axes
    reads: tuple[Node, ...]  # those that vary with the inner axes

    @staticmethod
    def of(definition: Computed | None) -> "Contraction | None":
        """`definition` is inlined."""
        if not isinstance(definition, Reduce):
            return None
        outer, inner = (
            [a for a in positions(axes) if a.op == "axis"] for axes in (definition.axes, definition.over)
        )
        reads = tuple(read for read in find("read", definition.value) if read.varies_with(*inner))
        # A span is the outer axes that a read varies with. A product has two that no other contains. A matrix
        # times a vector has one, and there the smallest stands in for the other side.
        spans = list(dict.fromkeys(frozenset(filter(read.varies_with, outer)) for read in reads))
        widest = [span for span in spans if not any(span < other for other in spans)]
        if len(widest) == 1 and len(spans) > 1:
            widest.insert(0, min(spans, key=len))
        if len(widest) != 2:
            return None
        left, right = widest
        rows, columns = (tuple(axis for axis in outer if axis in own) for own in (left - right, right - left))
        batch = tuple(axis for axis in outer if axis not in (*rows, *columns))
        found = Contraction(batch, rows, columns, tuple(inner), reads)
        return found.transposed() if rows and outer.index(rows[-1]) > outer.index(columns[-1]) else found

    def transposed(self) -> "Contraction":
        return replace(self, rows=self.columns, columns=self.rows)

    def against_weights(self, case: Case) -> "Contraction | None":
        """If it is a few rows against quantised weights: itself, turned so that those have the columns."""
        for turned in (self, self.transposed()):
            weights = [
                read for read in self.reads if read.varies_with(*turned.columns) and is_quantised(read.dtype)
            ]
            if weights and has_few_rows(case, extent_of(turned.rows)):
                return turned
        return None
