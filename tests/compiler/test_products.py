"""Matrix products and their relatives: through ATen, in tiles, written out, and against quantised weights."""

import math

import pytest
import torch
from support.graphs import assert_like_torch, define, dtype_name, steps
from support.scripts import script
from tvm import relax
from tvm.relax import op as R

import torch_tvm_ops as tto

pytestmark = pytest.mark.usefixtures("quick_linker")
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def random(device, dtype, *shapes):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def codes(device, dtype, *shape):
    size = torch.empty((), dtype=dtype).element_size()
    return torch.randint(0, 256, (*shape[:-1], shape[-1] * size), dtype=torch.uint8, device=device).view(
        dtype
    )


def loops(
    name, parameters, term, result="{}", dtype="float32", start="T.float32(0)", update="s + {}", length="d"
):
    """y[i, j] from a sum of `term` over k."""
    body = f"""
for i, j in T.grid(m, n):
    s = {start}
    for k in range({length}):
        s = {update.format(f"({term})")}
    y[i, j] = T.Cast("{dtype}", {result.format("s")})
"""
    return tto.tvm_op(name, script(f"{parameters}, y[m, n]{dtype}", body))


@pytest.mark.parametrize(
    ("dtype", "result", "reference", "expected"),
    [
        (F16, "{}", lambda y, c: y, ["mm"]),
        (F32, "{}", lambda y, c: y, ["mm"]),
        (BF16, "{} + T.float32(c[j])", lambda y, c: y + c, ["addmm"]),
        (F16, "T.max({}, 0)", lambda y, c: y.relu(), ["mm", "elementwise"]),
        (F16, "T.tanh({} * 0.1)", lambda y, c: (y * 0.1).tanh(), ["mm.dtype", "elementwise"]),
    ],
)
def test_a_product_in_loops_goes_to_aten(gpu_code, name, dtype, result, reference, expected):
    t = dtype_name(dtype)
    op = loops(name, f"a[m, d]{t}, b[n, d]{t}, c[n]{t}", "T.float32(a[i, k]) * T.float32(b[j, k])", result, t)
    for m, n, d in [(33, 40, 64), (1, 40, 64), (0, 40, 64), (33, 40, 0), (3, 2, 5)]:
        inputs = random(gpu_code, dtype, (m, d), (n, d), (n,))
        assert_like_torch(op(*inputs), lambda a, b, c: reference(a @ b.T, c), *inputs)
    assert steps(op, *random(gpu_code, dtype, (33, 64), (40, 64), (40,))) == expected


def test_a_batched_product_with_a_transposed_result(gpu_code, name):
    body = """
for p, i, j in T.grid(3, m, n):
    y[j, p, i] = 0
    for k in range(d):
        y[j, p, i] += a[k, p, i] * T.exp(b[p, k, j])
"""
    op = tto.tvm_op(name, script("a[d, 3, m], b[3, d, n], y[n, 3, m]", body))
    a, b = random(gpu_code, F32, (20, 3, 17), (3, 20, 19))
    expected = torch.einsum("kpi,pkj->jpi", a, b.exp())
    assert "bmm" in steps(op, a, b)
    torch.testing.assert_close(op(a, b), expected)


def test_distances_in_tiles(gpu_code, name):
    op = define(
        name,
        lambda p, q: R.sum(R.abs(R.expand_dims(p, 1) - R.expand_dims(q, 0)), axis=2),
        (("m", "d"), F32),
        (("n", "d"), F32),
    )
    for m, n, d in [(64, 64, 32), (65, 129, 33), (13, 52, 70), (70, 68, 0), (0, 20, 40), (1, 20, 40)]:
        inputs = random(gpu_code, F32, (m, d), (n, d))
        assert_like_torch(op(*inputs), lambda p, q: (p[:, None] - q).abs().sum(2), *inputs)
    assert steps(op, *random("meta", F32, (2048, 128), (4096, 128))) == ["tiled_product"]
    p, q = (x.requires_grad_() for x in random(gpu_code, F32, (20, 24), (30, 24)))
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), (p, q)) for y in (op(p, q), torch.cdist(p, q, 1)))
    )


def test_min_plus_keeps_infinities(gpu_code, name):
    op = loops(
        name,
        "a[m, d]float16, b[d, n]float16",
        "T.float32(a[i, k]) + T.float32(b[k, j])",
        "{} * 2",
        start='T.infinity("float32")',
        update="T.min(s, {})",
    )
    for m, n, d in [(50, 70, 45), (1500, 1500, 17)]:
        a, b = random(gpu_code, F16, (m, d), (d, n))
        a[3], b[:, 5], a[7, 2] = math.inf, math.inf, -math.inf
        b[2, 5] = 0
        assert steps(op, a, b) == ["tiled_product"]
        assert torch.equal(op(a, b), (a.float()[:, :, None] + b).amin(1) * 2)


def test_a_batch_of_integer_products_in_tiles(gpu_code, name):
    op = define(
        name,
        lambda a, b: R.matmul(a, b, "int32"),
        (("p", "m", "d"), torch.int8),
        (("p", "d", "n"), torch.int8),
    )
    a, b = codes(gpu_code, torch.int8, 2, 130, 37), codes(gpu_code, torch.int8, 2, 37, 133)
    assert steps(op, a, b) == ["tiled_product"]
    assert torch.equal(op(a, b).cpu(), a.cpu().int() @ b.cpu().int())


@pytest.mark.parametrize("sizes", [("m", "d", "n"), (4, 4, 4)])
def test_tiny_products_are_elementwise(gpu_code, name, sizes):
    m, d, n = sizes
    op = define(name, R.matmul, (("p", m, d), F32), (("p", d, n), F32))
    for count, m, d, n in [
        (1000, 4, 4, 4),
        (0, 4, 4, 4),
        *([(77, 3, 3, 3), (5, 2, 7, 1)] * (sizes[0] == "m")),
    ]:
        a, b = random(gpu_code, F32, (count, m, d), (count, d, n))
        assert_like_torch(op(a, b), torch.matmul, a, b)
    a, b = (x.requires_grad_() for x in random(gpu_code, F32, (9, 4, 4), (9, 4, 4)))
    assert steps(op, a, b) == ["stencil"]
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (a, b)) for y in (op(a, b), a @ b)))


def nibbles(packed, bits=4):
    whole = packed.view(torch.uint8).int()
    return torch.stack([whole >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1).flatten(-2)


def check_product(y, x, weights):
    exact = x.double() @ weights.double().T
    error = torch.finfo(y.dtype).eps * exact.abs() + 2e-6 * (x.double().abs() @ weights.double().abs().T)
    assert y.shape == exact.shape and ((y - exact).abs() <= error).all()


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_int4_from_relax_is_decoded_in_registers(gpu_code, name, dtype):
    t = dtype_name(dtype)

    def ours(x, packed, scales):
        n, groups = scales.ty.shape
        shifted = R.right_shift(R.expand_dims(packed, 2), relax.const(list(range(0, 32, 4)), "int32"))
        values = R.astype(R.bitwise_and(shifted, relax.const(15, "int32")), t) - R.astype(relax.const(8), t)
        weights = R.reshape(values, (n, groups, 128)) * R.expand_dims(scales, 2)
        return R.matmul(x, R.permute_dims(R.reshape(weights, (n, groups * 128))))

    op = define(name, ours, (("m", "d"), dtype), (("n", "w"), torch.int32), (("n", "g"), dtype))
    for m, n, d in [(1, 64, 1024), (16, 37, 384), (35, 40, 128), (130, 32, 128), (0, 64, 128)]:
        (x, scales), packed = (
            random(gpu_code, dtype, (m, d), (n, d // 128)),
            codes(gpu_code, torch.int32, n, d // 8),
        )
        check_product(
            op(x, packed, scales), x, (nibbles(packed) - 8).to(dtype) * scales.repeat_interleave(128, 1)
        )
        if 0 < m <= 128:
            assert steps(op, x, packed, scales) == ["quantised_product"]


# A weight in loops; the dtype that it is packed in, and how many to an element; the same in torch.
WEIGHTS = {
    "int8": ("T.float32(w[j, k])", torch.int8, 1, lambda w, t: w.float()),
    "uint8": ("T.float32(w[j, k]) - 3", torch.uint8, 1, lambda w, t: w.float() - 3),
    "float8": ("T.float32(w[j, k])", torch.float8_e4m3fn, 1, lambda w, t: w.float()),
    "e5m2": ("T.float32(w[j, k])", torch.float8_e5m2, 1, lambda w, t: w.float()),
    "int4": ("T.float32((w[j, k // 8] >> k % 8 * 4 & 15) - 8)", torch.int32, 8, lambda w, t: nibbles(w) - 8),
    "signed int4": (
        "T.float32(w[j, k // 8] << 28 - k % 8 * 4 >> 28)",
        torch.int32,
        8,
        lambda w, t: (nibbles(w) ^ 8) - 8,
    ),
    "by division": (
        "T.float32(T.Select(k % 2 == 0, w[j, k // 2] % T.uint8(16), w[j, k // 2] // T.uint8(16)))",
        torch.uint8,
        2,
        lambda w, t: nibbles(w),
    ),
    "int2": ("T.float32(T.int32(w[j, k // 4]) >> k % 4 * 2 & 3)", torch.uint8, 4, lambda w, t: nibbles(w, 2)),
    "table": (
        "T.float32(t[w[j, k // 8] >> k % 8 * 4 & 15])",
        torch.int32,
        8,
        lambda w, t: t[nibbles(w)].float(),
    ),
}


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((kind, BF16) for kind in WEIGHTS), ("int8", F16), ("float8", F16), ("int4", F32), ("table", F32)],
)
def test_weights_in_loops(gpu_code, name, kind, dtype):
    (weight, packing, count, decode), t = WEIGHTS[kind], dtype_name(dtype)
    parameters = f"x[m, d]{t}, w[n, d // {count}]{dtype_name(packing)}, scales[n, d // 32], t[16]{t}"
    op = loops(name, parameters, f"T.float32(x[i, k]) * (({weight}) * scales[j, k // 32] + 0.5)")
    x, table, scales = *random(gpu_code, dtype, (3, 288), (16,)), torch.rand(34, 9, device=gpu_code)
    w = codes(gpu_code, packing, 34, 288 // count)
    w = w.float().nan_to_num(1, 1, 1).to(packing) if packing.is_floating_point else w
    check_product(
        op(x, w, scales, table), x, decode(w, table).double() * scales.repeat_interleave(32, 1) + 0.5
    )
    assert ("on tensor cores" in str(op.build(x, w, scales, table, arch="sm_90").explain())) == (dtype != F32)


@pytest.mark.parametrize("order", ["j, k", "k, j"])
def test_int8_weights_at_any_size(gpu_code, name, order):
    shape = order.replace("j", "n").replace("k", "d")
    term = f"T.float32(x[i, k]) * T.float32(w[{order}])"
    op = loops(name, f"x[m, d]float16, w[{shape}]int8, c[n]", term, "{} * c[j]")
    for m, n, d in [(4, 64, 256), (9, 33, 77), (2, 48, 80), (2, 3, 5), (2, 40, 0)]:
        x, w, c = (
            *random(gpu_code, F16, (m, d)),
            codes(gpu_code, torch.int8, n, d + 1)[:, 1:],
            torch.rand(n, device=gpu_code),
        )
        check_product(op(x, (w if order == "j, k" else w.T).contiguous(), c), x, w.double() * c[:, None])


def test_few_columns_of_long_sums_get_sixteen_warps(gpu_code, name):
    op = loops(name, "x[m, d]float16, w[n, d]int8", "T.float32(x[i, k]) * T.float32(w[j, k])")
    for m, n, d in [(8, 40, 1088), (1, 33, 601)]:
        (x,), w = random(gpu_code, F16, (m, d)), codes(gpu_code, torch.int8, n, d)
        check_product(op(x, w), x, w)
        assert "__launch_bounds__(512)" in op.build(x, w, arch="sm_90").source


def test_what_is_not_finite_stays_in_its_row_and_column(gpu_code, name):
    op = loops(name, "x[m, d]float16, w[n, d]float8_e5m2", "T.float32(x[i, k]) * T.float32(w[j, k])")
    x, w = torch.ones(3, 70, dtype=F16, device=gpu_code), torch.ones(35, 70, device=gpu_code)
    x[2, 69], w[34, 69], w[5, 0] = math.inf, math.inf, math.nan
    torch.testing.assert_close(op(x, w.to(torch.float8_e5m2)), x.float() @ w.T, equal_nan=True)


def test_the_gradient_of_a_quantised_product(gpu_code, name):
    op = define(
        name,
        lambda x, w, s: R.linear(x, R.astype(w, "float32") * s),
        (("m", "d"), F32),
        (("n", "d"), torch.int8),
        (("n", 1), F32),
    )
    (x, s), w = (
        (t.requires_grad_() for t in random(gpu_code, F32, (2, 64), (40, 1))),
        codes(gpu_code, torch.int8, 40, 64),
    )
    assert steps(op, x, w, s) == ["quantised_product"]
    gradients = (torch.autograd.grad(y.sum(), (x, s)) for y in (op(x, w, s), x @ (w * s).T))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


@pytest.mark.gpu
def test_weights_past_two_to_the_31(name):
    op = loops(name, "x[m, d]float16, w[n, d]int8", "T.float32(x[i, k]) * T.float32(w[j, k])")
    x, w = *random("cuda", F16, (2, 8192)), torch.zeros(2**18 + 40, 8192, dtype=torch.int8, device="cuda")
    w[-64:] = codes("cuda", torch.int8, 64, 8192)
    check_product(op(x, w)[:, -100:], x, w[-100:])


@pytest.mark.parametrize(("dtype", "bits"), [(F16, 10), (F16, 11), (BF16, 7), (BF16, 9)])
def test_fields_about_as_wide_as_a_half_has_digits(gpu_code, name, dtype, bits):
    term = f"T.float32(x[i, k]) * T.float32(w[j, k] & T.int16({2**bits - 1}))"
    op = loops(name, f"x[m, d]{dtype_name(dtype)}, w[n, d]int16", term)
    x, w = *random(gpu_code, dtype, (2, 64)), codes(gpu_code, torch.int16, 32, 64)
    check_product(op(x, w), x, w & 2**bits - 1)


@pytest.mark.parametrize(("update", "scale"), [("s - {} / 8", -0.125), ("T.fma(T.float32(2), {}, s)", 2)])
def test_a_scaled_product_keeps_its_halves(gpu_code, name, update, scale):
    op = loops(
        name, "a[m, d]float16, b[n, d]float16", "T.float32(a[i, k]) * T.float32(b[j, k])", update=update
    )
    a, b = random(gpu_code, F16, (33, 64), (40, 64))
    check_product(op(a, b), a, b * scale)
    assert steps(op, a, b) == ["mm.dtype", "elementwise"]


@pytest.mark.parametrize(("m", "rule"), [(3, "quantised_product"), (130, "tiled_product")])
def test_a_product_accumulates_into_its_argument(gpu_code, name, m, rule):
    body = "for i, j, k in T.grid(m, n, d):\n    y[i, j] += T.int32(x[i, k]) * T.int32(w[j, k])"
    op = tto.tvm_op(name, script("x[m, d]int8, w[n, d]int8, y[m, n]int32", body), mutates_args=("y",))
    x, w, y = (
        codes(gpu_code, torch.int8, m, 64),
        codes(gpu_code, torch.int8, 133, 64),
        codes(gpu_code, torch.int32, m, 133),
    )
    expected = y.cpu() + x.cpu().int() @ w.cpu().int().T
    op(x, w, y)
    assert torch.equal(y.cpu(), expected) and steps(op, x, w, y) == [rule]


def test_a_product_that_is_not_tiled_is_owned_up_to(name):
    op = loops(name, "a[m, d], b[n, d]", "T.if_then_else(j <= i, a[i, k] * b[j, k], 0.0)")
    with pytest.warns(UserWarning, match="is slow: it has a product that is not tiled"):
        op.build(*random("meta", F32, (512, 512), (512, 512)), arch="sm_90")
