"""Which graphs are left to Inductor, and what settling a call's sizes does to one."""

import pytest

from torch_tvm_ops.compiler.ir import index, printer, shaping
from torch_tvm_ops.compiler.ir.scalar import apply, cast, checked
from torch_tvm_ops.compiler.ir.tensor import Graph, Input, compute, reduce, scan
from torch_tvm_ops.compiler.operators import normalization, reduction
from torch_tvm_ops.compiler.passes.plainness import NotPlain, plain_form
from torch_tvm_ops.compiler.passes.settling import settle
from torch_tvm_ops.spec import expr

n, d = index.symbol("n"), index.symbol("d")
x, q = Input("float32", (n, d), "x"), Input("int8", (n, d), "q")
v, at = Input("float32", (d,), "v"), Input("int64", (n,), "at")


def graph(output):
    return Graph({"x": x, "q": q, "v": v, "at": at}, {"y": output})


def weighted(matrix):
    return reduce("add", [n], [d], lambda i, k: apply("mul", cast(matrix[i + k], "float32"), v[k]))


def test_reductions_of_rows_and_then_of_columns_are_plain():
    rows = weighted(x)
    columns = reduce("add", [d], [n], lambda j, k: apply("mul", x[k + j], apply("exp", rows[k])))
    definitions, outputs = plain_form(graph(shaping.each(lambda e: apply("neg", e), columns)))
    assert list(definitions) == [rows, columns, outputs["y"]]
    assert "x[k0, i0]" in printer.text(definitions)


@pytest.mark.parametrize(
    ("output", "why"),
    [
        (normalization.softmax(x, 1), "an earlier one along the same row"),
        (reduction.var(x, [1]), "an earlier one along the same row"),
        (reduce("add", [n, n], [d], lambda i, k: apply("mul", x[i[:1] + k], x[i[1:] + k])), "a product"),
        (weighted(q), "a product"),
        (reduce("max", [index.sub(d, 2)], [3], lambda i, k: v[[index.add(*i, *k)]]), "a sliding window"),
        (scan("add", [d], 0, v.__getitem__), "a scan"),
        (compute([n], lambda i: v[[checked(at[i], d)]]), "from data"),
    ],
    ids=["softmax", "variance", "product", "quantised", "window", "scan", "gather"],
)
def test_what_a_rule_of_ours_does_better_is_not_plain(output, why):
    with pytest.raises(NotPlain, match=why):
        plain_form(graph(output))


def test_a_sum_that_turns_out_to_have_one_term_is_no_reduction():
    turns = index.symbol(formula := expr.parse("max(n, 1) - n + 1"))
    before = graph(reduce("add", [d], [turns], lambda i, k: v[[index.add(*i, *k)]]))
    assert "reduce" in printer.text(settle(before, lambda *_: False))
    assert "t0[i0]: float32[d] = v[i0]" in printer.text(settle(before, lambda a, b: (a, b) == (formula, 1)))
