"""Loops in which each turn builds on the one before: linear ones as scans, and others through shared memory."""

import math
import re

import pytest
import torch
from support.graphs import steps
from support.scripts import script

import torch_tvm_ops as tto

pytestmark = pytest.mark.usefixtures("quick_linker")
ROWS = "a[n, d], x[n, d], y[n, d]"
SIZES = [(3, 64), (37, 301), (2, 1), (5, 0), (0, 8), (1, 2500), (2, 20004)]


def inputs(device, *shape):
    return torch.rand(shape, device=device) * 2 - 1, torch.randn(shape, device=device)


def unrolled(step, a, x, first=0.0, backwards=False, dim=1):
    """h = step(h, a[t], x[t]), in float64."""
    pairs = list(zip(a.cpu().double().unbind(dim), x.cpu().double().unbind(dim), strict=True))
    h, values = first, []
    for pair in pairs[:: -1 if backwards else 1]:
        values.append(h := step(h, *pair))
    return torch.stack(values[:: -1 if backwards else 1], dim).float().to(x.device) if values else x.clone()


def linear(h, a, x):
    return a * h + x


def in_variable(update, t="s", first="T.float32(0)", result="h"):
    return f"for i in range(n):\n    h = {first}\n    for s in range(d):\n        t = {t}\n        {update}\n        y[i, t] = {result}"


def in_result(value, first, t, before):
    return f"for i in range(n):\n    if d > 0:\n        y[i, {first}] = x[i, {first}]\n    for s in range(1, d):\n        t = {t}\n        y[i, t] = {value.format(f'y[i, {before}]')}"


LINEAR = {
    "forward": (in_variable("h = a[i, t] * h + x[i, t]"), linear, {}),
    "backward": (in_variable("h = x[i, t] + h * a[i, t]", "d - 1 - s"), linear, {"backwards": True}),
    "average": (
        in_variable("h = h + 0.25 * (x[i, t] - h)", first="T.float32(3)"),
        lambda h, a, x: h + (x - h) / 4,
        {"first": 3.0},
    ),
    "conditional": (
        in_variable("if a[i, t] > 0:\n            h = (x[i, t] - h) / 2"),
        lambda h, a, x: torch.where(a > 0, (x - h) / 2, h),
        {},
    ),
    "sum backward": (
        in_variable("h += x[i, t] / 64", "d - 1 - s"),
        lambda h, a, x: h + x / 64,
        {"backwards": True},
    ),
    "in the result": (in_result("a[i, t] * {} + x[i, t]", "0", "s", "t - 1"), linear, {}),
    "in the result, backward": (
        in_result("a[i, t] * {} + x[i, t]", "d - 1", "d - 1 - s", "t + 1"),
        linear,
        {"backwards": True},
    ),
    "with a head": (
        "for i, t in T.grid(n, d):\n    y[i, t] = T.if_then_else(t == 0, x[i, t], a[i, t] * y[i, t - 1] + x[i, t])",
        linear,
        {},
    ),
}


@pytest.mark.parametrize("kind", LINEAR)
def test_a_linear_recurrence_is_a_scan(gpu_code, name, kind):
    body, step, options = LINEAR[kind]
    op = tto.tvm_op(name, script(ROWS, body))
    for shape in SIZES if kind.endswith("ward") else SIZES[:2]:
        a, x = inputs(gpu_code, *shape)
        torch.testing.assert_close(op(a, x), unrolled(step, a, x, **options), atol=2e-5, rtol=1e-5)
    assert steps(op, *inputs(gpu_code, *SIZES[0])) == ["scan"]


@pytest.mark.parametrize("backwards", [False, True])
def test_a_recurrence_down_columns_with_a_first_and_a_last_state(gpu_code, name, backwards):
    body = f"""
for i, j in T.grid(n, m):
    h = first[i, j]
    for s in range(d):
        t = {"d - 1 - s" if backwards else "s"}
        h = a[i, t, j] * h + x[i, t, j]
        y[i, t, j] = h
    last[i, j] = h
"""
    op = tto.tvm_op(name, script("a[n, d, m], x[n, d, m], first[n, m], y[n, d, m], last[n, m]", body))
    for length in (0, 5, 150):
        (a, x), first = inputs(gpu_code, 2, length, 132), torch.randn(2, 132, device=gpu_code)
        expected = unrolled(linear, a, x, first.cpu(), backwards)
        torch.testing.assert_close(
            op(a, x, first), (expected, expected[:, 0 if backwards else -1] if length else first)
        )
    assert steps(op, a, x, first) == ["column_scan", "elementwise"]


def down_columns(update, backwards=False, result="h"):
    t = "d - 1 - s" if backwards else "s"
    return f"for j in range(m):\n    h = T.float32(0)\n    for s in range(d):\n        t = {t}\n        {update}\n        y[t, j] = {result}"


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_recurrence_down_columns_in_blocks_of_every_shape(gpu_code, name, dtype, backwards):
    body = down_columns("h = T.float32(a[t, j]) * h + T.float32(x[t, j])", backwards)
    op = tto.tvm_op(name, script(f"a[d, m]{dtype}, x[d, m]{dtype}, y[d, m]", body))
    deep = [(1, 256), (17, 258), (1025, 257), (300, 2200), (129, 4097), (65, 10242)]
    for shape in [*deep, (33, 16386), (33, 40001), (17, 140000)]:
        a, x = (t.to(getattr(torch, dtype)) for t in inputs(gpu_code, *shape))
        x[shape[0] // 2, -1] = math.nan
        expected = unrolled(linear, a, x, backwards=backwards, dim=0)
        torch.testing.assert_close(op(a, x), expected, equal_nan=True)
        assert steps(op, a, x) == ["column_scan"]


def test_a_recurrence_prefetches_only_what_needs_no_other_load(gpu_code, name):
    body = down_columns("h = a[rows[t, j], j] * h + x[t, j]")
    op = tto.tvm_op(name, script("a[n, m], x[d, m], rows[d, m]int32, y[d, m]", body))
    (a, x), rows = inputs(gpu_code, 600, 260), torch.randint(600, (600, 260), device=gpu_code).int()
    torch.testing.assert_close(op(a, x, rows), unrolled(linear, a.gather(0, rows.long()), x, dim=0))
    source = op.build(a, x, rows, arch="sm_90").source
    assert set(re.findall(r"tto::prefetch\(\(&\((?:p_)?([a-z]+)_", source)) == {"x", "rows"}


def test_factors_may_multiply_to_more_or_less_than_a_float_holds(gpu_code, name):
    op = tto.tvm_op(name, script(ROWS, LINEAR["forward"][0]))
    a, x = torch.full((5, 1024), 4.0), torch.zeros(5, 1024)
    x[0, -3] = 1  # 0 stays 0, however large the factors before.
    a[1], x[1, 7] = 0.25, math.inf  # An infinity stays, however small those after.
    a[2, 700], a[2, 701:], x[2, 700] = 0, 1, 5
    a[3], a[3, 500], a[3, 600] = 1, math.nan, 0
    x[4, 0] = 1
    expected = unrolled(linear, a, x)
    torch.testing.assert_close(op(a.to(gpu_code), x.to(gpu_code)).cpu(), expected, equal_nan=True)


@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_the_gradient_of_a_recurrence(gpu_code, name, kind):
    check_gradients(gpu_code, name, kind)


def test_the_gradient_of_a_recurrence_on_the_cpu(name):
    check_gradients("cpu", name, "backward")


def check_gradients(device, name, kind):
    function = script(ROWS, LINEAR[kind][0]).replace("\n", "\n    ")
    op = tto.tvm_op(
        name,
        f"""@I.ir_module
class Module:
    {function}
    @R.function
    def main(a: R.Tensor(("n", "d"), "float32"), x: R.Tensor(("n", "d"), "float32")):
        n, d = T.int64(), T.int64()
        return R.call_tir(Module.f, (a, x), R.Tensor((n, d), "float32"))
""",
    )
    a, x = (t.requires_grad_() for t in inputs(device, 3, 40))
    results = []
    for y in (op(a, x), unrolled(linear, a, x, **LINEAR[kind][2])):
        da, dx = torch.autograd.grad(y.square().sum(), (a, x), create_graph=True)
        results.append((y, da, dx, *torch.autograd.grad((da * dx).sum(), (a, x))))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


def squashed(h, a, x):
    return (a * h + x).tanh()


OTHERS = {
    "forward": (in_variable("h = T.tanh(a[i, t] * h + x[i, t])"), squashed, {}),
    "backward": (
        in_variable("h = T.tanh(a[i, t] * h + x[i, t])", "d - 1 - s"),
        squashed,
        {"backwards": True},
    ),
    "reset": (
        in_variable("h = T.Select(a[i, t] > 0, x[i, t], h / 2)"),
        lambda h, a, x: torch.where(a > 0, x, h / 2),
        {},
    ),
    "in the result": (
        "for i, t in T.grid(n, d):\n    if t == 0:\n        y[i, t] = T.tanh(x[i, t])\n    else:\n        y[i, t] = T.tanh(a[i, t] * y[i, t - 1] + x[i, t])",
        squashed,
        {},
    ),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_any_other_recurrence_moves_its_rows_through_shared_memory(gpu_code, name, kind):
    body, step, options = OTHERS[kind]
    op = tto.tvm_op(name, script(ROWS, body))
    for shape in SIZES[:5]:
        a, x = inputs(gpu_code, *shape)
        torch.testing.assert_close(op(a, x), unrolled(step, a, x, **options))
    assert op.build(*inputs(gpu_code, 3, 64), arch="sm_90").source.count("__shared__") == 6


def test_a_staged_loop_keeps_what_it_does_not_write(gpu_code, name):
    body = "for i in range(n):\n    for t in range(2, d - 1):\n        if y[i, t - 2] > y[i, t + 1]:\n            y[i, t] = y[i, t - 1] ^ T.int8(5)"
    op = tto.tvm_op(name, script("y[n, d]int8", body), mutates_args=("y",))
    y = torch.randint(-99, 99, (35, 77), dtype=torch.int8, device=gpu_code)
    expected = y.clone()
    for t in range(2, 76):
        expected[:, t] = torch.where(
            expected[:, t - 2] > expected[:, t + 1], expected[:, t - 1] ^ 5, expected[:, t]
        )
    op(y)
    assert torch.equal(y, expected) and "__shared__" in op.build(y, arch="sm_90").source


@pytest.mark.gpu
@pytest.mark.parametrize(
    "update", ["h = 0.5 * h + T.float32(x[i, t])", "h = T.abs(0.5 * h) + T.float32(x[i, t])"]
)
def test_recurrences_past_two_to_the_31(name, update):
    op = tto.tvm_op(name, script("x[n, d]int8, y[n, d]float16", in_variable(update, result="T.float16(h)")))
    x = torch.zeros(2**19 + 3, 4096, dtype=torch.int8, device="cuda")
    x[-4:].random_(0, 9)
    torch.testing.assert_close(op(x)[-5:], unrolled(linear, torch.full((5, 4096), 0.5), x[-5:]).half())


def test_the_loops_of_a_kernel_share_its_shared_memory(name):
    loop = "\n    for t in range(d):\n        h = T.tanh(h + a[i, t] * b[i, t] + c[i, t] * x[i, t])\n        y[i, t] = h"
    op = tto.tvm_op(
        name, script("b[n, d], c[n, d], " + ROWS, "for i in range(n):\n    h = T.float32(0)" + loop * 3)
    )
    source = op.build(*torch.empty(4, 64, 64, device="meta"), arch="sm_90").source
    assert source.count("__shared__") == 20


def test_a_recurrence_in_place(gpu_code, name):
    body = "for i in range(n):\n    for t in range(1, d):\n        x[i, t] += a[i, t] * x[i, t - 1]"
    op = tto.tvm_op(name, script("a[n, d], x[n, d]", body), mutates_args=("x",))
    for shape in SIZES[:3]:
        expected = unrolled(linear, *(pair := inputs(gpu_code, *shape)))
        op(*pair)
        torch.testing.assert_close(pair[1], expected)
    assert steps(op, *inputs("meta", 3, 64)) == ["scan"]


def test_a_recurrence_of_which_only_the_end_is_kept(gpu_code, name):
    body = "for i in range(n):\n    y[i] = 1\n    for t in range(d):\n        y[i] = a[i, t] * y[i] + x[i, t]"
    op, (a, x) = tto.tvm_op(name, script("a[n, d], x[n, d], y[n]", body)), inputs(gpu_code, 5, 301)
    torch.testing.assert_close(op(a, x), unrolled(linear, a, x, 1.0)[:, -1])
    assert op(a[:, :0], x[:, :0]).tolist() == [1] * 5 and steps(op, a, x) == ["scan", "elementwise"]


def test_a_loop_that_cannot_be_staged_is_owned_up_to(name):
    body = in_variable("h = T.tanh(h + x[i, t])").replace("range(d)", "range(lengths[i])")
    op = tto.tvm_op(name, script("x[n, d], lengths[n]int32, y[n, d]", body), mutates_args=("y",))
    x, lengths = torch.empty(8192, 4096, device="meta"), torch.empty(8192, dtype=torch.int32, device="meta")
    with pytest.warns(UserWarning, match="is slow: .* neighbouring threads read x far apart"):
        assert "it is slow" in op.build(x, lengths, x, arch="sm_90").explain()
