"""Differentiation: a graph in, and its gradient's out, inlined so as to be short. test_gradients.py
checks values."""

import pytest
from support.small_graphs import D, N, called, each, given, graph_of

from torch_tvm_ops.compiler.ir import printer, scalar, shaping
from torch_tvm_ops.compiler.ir.tensor import Call, Input, compute, scan
from torch_tvm_ops.compiler.ir.verifier import verify
from torch_tvm_ops.compiler.passes.gradient import MissingRule, differentiate
from torch_tvm_ops.compiler.passes.inlining import inline


def gradient(output, wanted):
    verify(graph := graph_of(*differentiate([(output, given("g", *output.shape))], [wanted])))
    stored = inline(graph)
    return printer.text(
        {t: stored.definitions[t] for t in stored.order if t in stored.definitions}
    ).splitlines()


def test_a_transpose_is_undone():
    assert gradient(shaping.transpose(each("sin", x := given("x"))), x) == [
        "t0[i0, i1]: float32[n, d] = mul(read(g, i0 + n * i1), cos(read(x, d * i0 + i1)))"
    ]


def test_a_broadcast_becomes_a_sum():
    assert gradient(each("add", given("x"), w := given("w", D)), w) == [
        "t0[i0]: float32[d] = reduce add for k0 < n: read(g, d * k0 + i0)",
        "t1[i0]: float32[d] = read(t0, i0)",
    ]


def test_a_running_sum_runs_backwards():
    x = given("x", N)
    assert gradient(scan("add", x.shape, 0, x.__getitem__), x) == [
        "t0[i0]: float32[n] = scan add back along i0: read(g, i0)",
    ]


def test_a_gather_becomes_a_scatter():
    x, chosen = given("x", D), Input("int64", (N,), "chosen")
    assert gradient(compute([N], lambda at: x[[scalar.checked(chosen[at], D)]]), x) == [
        "t0[i0]: float32[d] = 0.0",
        "t1: float32[d] = scatter add into t0 for k0 < n: [checked(read(chosen, k0), d)] <- read(g, k0)",
    ]


def test_nothing_flows_through_detach():
    assert gradient(shaping.each(scalar.detach, x := given("x", N)), x) == ["t0[i0]: float32[n] = 0.0"]


def test_a_call_with_no_rule_is_named():
    result = called(x := given("x"))
    result.origin = "sort"
    with pytest.raises(MissingRule, match="no rule for sort"):
        gradient(result, x)


def test_a_call_waits_for_the_readers_of_all_its_results():
    call = Call("aten::twice", [x := given("x", N)], pullback=lambda a, b: [(x, each("add", a, b))])
    first = each("sin", call.returns("float32", [N]))
    text = "\n".join(gradient(each("add", first, call.returns("float32", [N])), x))
    assert text.endswith("add(mul(v0, cos(read(t1, i0))), v0)")
