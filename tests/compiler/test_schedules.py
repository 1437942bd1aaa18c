"""Each schedule rule at its boundaries: on the GPU, and emulated where there is none."""

import itertools
import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from support.graphs import assert_like_torch, define
from tvm import relax
from tvm.relax import op as R

from torch_tvm_ops.builder import recipe

pytestmark = pytest.mark.usefixtures("quick_linker")
F32, BF16 = torch.float32, torch.bfloat16
ROWS = ("n", "d")


def around(*edges):
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)})


def patterns(op, *inputs):
    return re.findall(r"\btto_([a-z_]+)_\d+\(.*\{", op.build(*inputs, arch="sm_90").source)


def meta(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype, device="meta")


def check(op, reference, device, dtype, *shapes):
    inputs = [(torch.randn(shape, device=device) + 1).to(dtype) for shape in shapes]  # so sums do not cancel
    assert_like_torch(op(*inputs), reference, *inputs)


@pytest.mark.parametrize("dtype", [F32, BF16, torch.float64, torch.int8])
def test_elementwise_with_broadcast(gpu_code, name, dtype):
    op = define(name, lambda x, b, s: x * s + b, (ROWS, dtype), (("d",), dtype), (("n", 1), dtype))
    for n, d in [(3, d) for d in around(1, 4, 8, 16, 1024)] + [(0, 8), (700, 3), (130, 64)]:
        check(op, lambda x, b, s: x * s + b, gpu_code, dtype, (n, d), (d,), (n, 1))


def test_elementwise_with_mixed_dtypes_and_two_outputs(gpu_code, name):
    def ours(x, y):
        return R.astype(x, "float32") + y, R.greater(R.astype(y, "bfloat16"), x)

    op = define(name, ours, (("n",), BF16), (("n",), F32))
    assert patterns(op, meta(99, dtype=BF16), meta(99)) == ["elementwise"]
    for n in around(8, 1024, 2048):
        x, y = torch.randn(n, device=gpu_code).to(BF16), torch.randn(n, device=gpu_code)
        total, greater = op(x, y)
        assert torch.equal(total, x + y) and torch.equal(greater, y.to(BF16) > x)


def test_slices_and_concatenation_keep_their_vectors(gpu_code, name):
    def ours(x):
        half = x.ty.shape[1] // 2
        low, high = (R.strided_slice(x, (1,), (a,), (b,)) for a, b in ((0, half), (half, 2**63 - 1)))
        return R.concat((R.negative(high), low), 1) * x

    op = define(name, ours, (ROWS, BF16))
    whole, ragged = (op.build(meta(9, d, dtype=BF16), arch="sm_90").source for d in (128, 6))
    # Each half and x itself are one load of 8 elements. Halves of 3 are read an element at a time.
    assert re.findall(r"tto::load<(\d+)", whole) == ["8"] * 3
    assert "tto_from_bfloat16" in ragged and "tto_from_bfloat16" not in whole
    for d in (1, 6, 7, 16, 24, 128):
        check(op, lambda x, d=d: torch.cat((-x[:, d // 2 :], x[:, : d // 2]), 1) * x, gpu_code, BF16, (9, d))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_softmax_rows_of_every_class(gpu_code, name, dtype):
    op, lanes = define(name, R.nn.softmax, (ROWS, dtype)), 16 // dtype.itemsize
    widths = around(1, lanes, 16 * lanes, 32 * lanes, 1024 * lanes, 2048 * lanes, 4096, 50258, 131072)
    for n, d in [(3, d) for d in widths] + [
        (0, 8),
        (5000, 28 * lanes),
        (1100, 129 * lanes),
        (1100, 128 * lanes + 1),
        (5000, 129),
        (1200, 511),
        (1200, 513),
        (5000, 127),
        (5001, 257),
        (2201, 255),
        *((1500, d) for d in (383, 385, 767, 769)),
        (5, 64 * lanes),
    ]:
        check(op, lambda x: x.softmax(-1), gpu_code, dtype, (n, d))


def test_rows_with_nan_and_infinities(gpu_code, name):
    op = define(name, lambda x: (R.nn.softmax(x), R.max(x, 1), R.argmax(x, 1), R.sum(x, 1)), (ROWS, F32))
    for d in (3, 200, 1000, 20001, 140000):
        x = torch.rand(7, d, device=gpu_code)
        x[4], x[5, 1] = -1 - x[4], -math.nan
        x[0, -1], x[1, 0], x[2, d // 2], x[3] = math.nan, math.inf, -math.inf, -math.inf
        assert_like_torch(op(x), lambda x: (x.softmax(1), x.amax(1), x.argmax(1), x.sum(1)), x)


def test_a_chain_that_the_user_spelled_out_is_one_kernel(gpu_code, name):
    def ours(x, residual, w):
        total = x + residual
        centered = total - R.mean(total, 1, keepdims=True)
        return total, centered / R.max(R.abs(centered), 1, keepdims=True) * w, R.sum(centered * centered, 1)

    def theirs(x, residual, w):
        centered = (total := x + residual) - total.mean(1, True)
        return total, centered / centered.abs().amax(1, True) * w, (centered * centered).sum(1)

    op = define(name, ours, (ROWS, F32), (ROWS, F32), (("d",), F32))
    for d in (24, 1001, 4096, 30000):
        assert patterns(op, meta(4, d), meta(4, d), meta(d)) == ["row"]
        check(op, theirs, gpu_code, F32, (4, d), (4, d), (d,))


def test_cross_entropy_of_long_rows_takes_one_pass(gpu_code, name):
    op = define(
        name,
        lambda x, y: R.nn.nll_loss(R.nn.log_softmax(x), y, reduction="none"),
        (ROWS, F32),
        (("n",), torch.int64),
    )
    assert patterns(op, meta(4096, 50257), meta(4096, dtype=torch.int64)) == ["long_row"]
    for n, d in ((4, 8193), (4, 300000), (2200, 8196)):
        x, y = 9 * torch.randn(n, d, device=gpu_code), torch.randint(d - 5, d, (n,), device=gpu_code)
        x[0, : d - 5], x[1], x[2, 7] = -math.inf, -math.inf, math.nan
        assert_like_torch(op(x, y), lambda x, y: F.cross_entropy(x, y, reduction="none"), x, y)


DEPENDENT = {
    "variance": (lambda x, axis: R.variance(x, axis), lambda x, axis: x.var(axis, correction=0)),
    "argmax": (R.argmax, torch.argmax),
    "argmin": (R.argmin, torch.argmin),
    "softmax": (R.nn.softmax, torch.softmax),
}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("kind", DEPENDENT)
def test_a_reduction_takes_one_pass_with_the_one_that_it_needs(gpu_code, name, kind, axis):
    ours, theirs = DEPENDENT[kind]
    op, rule = define(name, lambda x: ours(x, axis), (ROWS, F32)), "long_row" if axis else "column"
    assert patterns(op, meta(*(10**6, 8)[:: 1 - 2 * axis])) == [rule, rule] + ["elementwise"] * (
        kind == "softmax"
    )
    for count, length in ((8, 140001), (9, 140000), (8, 1), (12, 33), (1000, 1025)):
        x = torch.randint(-99, 99, (count, length), device=gpu_code) / 8 + 50  # with ties
        x[0, -1], x[1, 0], x[2, : length - 1], x[3], x[4] = math.nan, math.inf, -math.inf, -math.inf, 3
        x[5, length // 3 :: 1000], x[6, -1], x[7] = math.nan, 70, x[7].sort().values
        x = x if axis else x.T.contiguous()
        assert_like_torch(op(x), lambda x: theirs(x, axis), x)


def test_a_variance_in_one_pass_does_not_cancel(gpu_code, name):
    op = define(name, lambda x: (R.variance(x), R.variance(x, 0)), (ROWS, F32))
    x = torch.randn(20000, 8, device=gpu_code) + 1000
    x[0] += 50
    for ours, right in zip(
        op(x), (x.double().var(correction=0), x.double().var(0, correction=0)), strict=True
    ):
        torch.testing.assert_close(ours.double(), right, rtol=2e-6, atol=0)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("points", [1, 3, 32, 33])
def test_reductions_over_a_few_known_points(gpu_code, name, dtype, points):
    op = define(name, lambda x: (R.nn.softmax(x, 1), R.argmax(x, 1)), (("n", points, "d"), dtype))
    assert (set(patterns(op, meta(4, points, 64, dtype=dtype))) == {"elementwise"}) == (points <= 32)
    for n, d in ((3, 8), (2, 1025), (0, 4)):
        check(op, lambda x: (x.softmax(1), x.argmax(1)), gpu_code, dtype, (n, points, d))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_the_blocks_of_a_long_row_of_halves_meet_once(gpu_code, name, dtype):
    op = define(name, R.nn.log_softmax, (ROWS, dtype))
    source = op.build(meta(8, 50257, dtype=dtype), arch="sm_90").source.partition("__global__")[2]
    assert source.count("tto::cluster_barrier") == 1 and "tto::prefetch" in source
    for n, d in ((8, 50257), (35, 16392), (8, 131072)):
        x = (4 * torch.randn(n, d, device=gpu_code)).to(dtype)
        x[0, -1], x[1, 0], x[2, : d - 3], x[3], x[4] = math.nan, math.inf, -math.inf, -math.inf, 3
        x[5, -1], x[6, d // 2 :] = 200, -200  # Blocks whose maxima are far apart.
        for ours, row in zip(op(x), x, strict=True):  # On the CPU, torch's own sum of float16 overflows.
            assert_like_torch(ours, lambda x: x.double().log_softmax(0).to(x.dtype), row)


def test_long_rows_without_clusters(gpu_code, name, monkeypatch):
    op = define(name, R.nn.log_softmax, (ROWS, F32))
    assert "cluster" in op.build(meta(2, 30000), arch="sm_90").source
    assert "cluster" not in op.build(meta(2, 30000), arch="sm_80").source
    monkeypatch.setattr("torch_tvm_ops.spec.target.Target.capability", property(lambda target: 80))
    versions = (*recipe.locate.tool_versions(), "no clusters")
    monkeypatch.setattr(recipe.locate, "tool_versions", lambda: versions)
    for d in (30000, 40001):
        check(op, lambda x: x.log_softmax(1), gpu_code, F32, (2, d))


@pytest.mark.parametrize("dtype", [F32, BF16, torch.int64])
def test_whole_tensor_and_long_row_sums(gpu_code, name, dtype):
    op = define(name, lambda x: (R.sum(x), R.max(x * x, 1)), (ROWS, dtype))
    for shape in [(1, d) for d in around(8, 8192, 16384)] + [(3, 100003), (2200, 9)]:
        check(op, lambda x: (x.sum().to(x.dtype), (x * x).amax(1)), gpu_code, dtype, shape)


def test_a_whole_tensor_has_whole_blocks_however_few_its_partial_sums(gpu_code, name):
    op = define(name, R.sum, (("n",), F32))
    source = op.build(meta(2**16), arch="sm_90").source
    assert len(re.findall(r"tto::row_reduce<.*, \(uint\)256\);", source)) == 2
    for n in (8196, *around(4096 * 256), 4096 * 1025):
        check(op, torch.sum, gpu_code, F32, (n,))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_column_reductions(gpu_code, name, dtype):
    op = define(name, lambda x: (R.mean(x, 0), R.min(x, 0)), (ROWS, dtype))
    for shape in [(n, d) for n in (1, 33, 129, 1500) for d in (1, *around(8, 256))] + [(40000, 4), (3, 9000)]:
        check(op, lambda x: (x.mean(0), x.amin(0)), gpu_code, dtype, shape)


def test_small_column_reductions_have_strips_of_every_width(gpu_code, name):
    op = define(name, lambda x: (R.sum(x, 0), R.argmax(x, 0)), (ROWS, F32))
    for d in (1024, 1056, 1060, 2116, 1057):
        check(op, lambda x: (x.sum(0), x.argmax(0)), gpu_code, F32, (515, d))


def test_reductions_over_middle_and_outer_axes(gpu_code, name):
    op = define(name, lambda x: (R.nn.softmax(x, 1), R.variance(x, (0, 2))), (("a", "b", "c"), F32))
    for shape in ((3, 50, 8), (2, 7, 33), (20, 3, 400)):
        check(op, lambda x: (x.softmax(1), x.var((0, 2), correction=0)), gpu_code, F32, shape)


@pytest.mark.parametrize("dtype", [F32, BF16, torch.float64, torch.bool])
def test_transposes(gpu_code, name, dtype):
    op = define(
        name,
        lambda x, y: R.permute_dims(x, (0, 2, 1)) + y,
        (("b", "n", "d"), dtype),
        (("b", "d", "n"), dtype),
    )
    assert patterns(op, meta(2, 64, 99, dtype=dtype), meta(2, 99, 64, dtype=dtype)) == ["transpose"]
    for n, d in [*zip(around(16, 64), reversed(around(16, 64)), strict=True), (128, 72), (200, 3), (65, 128)]:
        check(op, lambda x, y: x.transpose(1, 2) + y, gpu_code, dtype, (2, n, d), (2, d, n))
    for n, d in [(512, 528), (520, 527), (577, 512), (511, 575)]:  # enough to fill the chip with full tiles
        check(op, lambda x, y: x.transpose(1, 2) + y, gpu_code, dtype, (2, n, d), (2, d, n))


@pytest.mark.parametrize("dtype", [F32, BF16, torch.float64])
def test_transposes_with_a_short_axis(gpu_code, name, dtype):
    op = define(name, lambda x, y: R.permute_dims(x - y, (0, 2, 1)), *[(("b", "n", "d"), dtype)] * 2)
    assert patterns(op, *[meta(2, 5000, 3, dtype=dtype)] * 2) == ["transpose"]
    for short, long in itertools.product(around(1, 4, 8, 16, 32), (1027, 4104)):
        for shape in ((2, short, long), (2, long, short)):
            check(op, lambda x, y: (x - y).transpose(1, 2), gpu_code, dtype, shape, shape)


@pytest.mark.parametrize("dtype", [F32, BF16, torch.int8])
def test_short_lines_that_follow_each_other_move_in_vectors(gpu_code, name, dtype):
    op = define(name, lambda x: R.permute_dims(x, (0, 2, 1)), (("b", "n", "d"), dtype))
    for shape in ((2, 4104, 17), (2, 17, 4104)):
        source = op.build(meta(*shape, dtype=dtype), arch="sm_90").source
        assert "tto::load<" in source and "tto::store<" in source
    for short, long in itertools.product((2, 11, 17, 20, 31), (120, 224, 232, 4104)):
        for shape in ((3, short, long), (3, long, short)):
            x = torch.randint(-128, 128, shape, device=gpu_code).to(dtype)
            assert torch.equal(op(x), x.transpose(1, 2))


def test_transposes_of_part_of_a_tensor(gpu_code, name):
    op = define(name, lambda x: R.permute_dims(R.strided_slice(x, (1,), (1,), (2**63 - 1,))), (ROWS, F32))
    for shape in ((4104, 16), (4104, 18), (4104, 1), (17, 4104), (17, 4105), (800, 800)):
        check(op, lambda x: x[:, 1:].T, gpu_code, F32, shape)


def test_transposes_of_axes_that_are_not_neighbours(gpu_code, name):
    op = define(name, lambda x: R.permute_dims(x, (2, 1, 0)), (("a", "b", "c"), F32))
    for shape in ((3, 50, 8), (32, 7, 32), (1, 3, 400), (400, 3, 1), (0, 3, 400), (70, 2, 40)):
        check(op, lambda x: x.permute(2, 1, 0), gpu_code, F32, shape)


@pytest.mark.parametrize("dtype", [F32, BF16, torch.int64])
def test_scans_along_rows(gpu_code, name, dtype):
    op, lanes = define(name, lambda x: R.cumsum(x + x, 1) + x, (ROWS, dtype)), 16 // dtype.itemsize
    assert patterns(op, meta(2, 10**7, dtype=dtype)) == ["scan"]
    widths = around(1, lanes, 32 * lanes, 128 * lanes, 1024 * lanes, 2048 * lanes)
    for shape in [(3, d) for d in widths] + [(2000, 6), (1, 1024 * lanes * 258 + 3), (530, 2049 * lanes)]:
        check(
            op,
            lambda x: (
                (x + x).cumsum(1, dtype=torch.float64 if x.is_floating_point() else None).to(x.dtype) + x
            ),
            gpu_code,
            dtype,
            shape,
        )


def test_scans_down_columns(gpu_code, name):
    op = define(name, lambda x: R.cumsum(x, 0), (ROWS, F32))
    for shape in ((17, 8193), (16, 8191), (9000, 3)):
        check(op, lambda x: x.cumsum(0), gpu_code, F32, shape)


@pytest.mark.parametrize("dtype", [F32, BF16, torch.int64])
def test_scans_along_a_middle_axis(gpu_code, name, dtype):
    op = define(name, lambda x: R.cumsum(x + x, 1) + x, (("a", "b", "c"), dtype))
    assert patterns(op, meta(2, 99, 128, dtype=dtype)) == ["column_scan"]

    def theirs(x):
        return (x + x).cumsum(1, dtype=torch.float64 if x.is_floating_point() else None).to(x.dtype) + x

    for b, c in [*((b, 256) for b in around(1, 8, 512)), *((300, c) for c in around(256)), (40, 70000)]:
        check(op, theirs, gpu_code, dtype, (1, b, c))
    check(op, theirs, gpu_code, dtype, (70, 33, 8))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_norms_backward_reads_its_inputs_once(gpu_code, name, dtype):
    op = define(
        name, lambda x, w, b: R.nn.layer_norm(x, w, b, -1), (ROWS, dtype), (("d",), dtype), (("d",), dtype)
    )

    def gradients(function, x, w, b, g):
        leaves = [t.detach().requires_grad_() for t in (x, w, b)]
        return torch.autograd.grad(function(*leaves), leaves, g)

    for n, d in ((3, 8), (700, 4096), (50, 333)):
        inputs = [torch.randn(shape, device=gpu_code).to(dtype) for shape in ((n, d), d, d, (n, d))]
        assert_like_torch(
            gradients(op, *inputs),
            lambda *a: gradients(lambda x, w, b: F.layer_norm(x, w.shape, w, b), *a),
            *inputs,
        )
    backward, big = op.gradient.derived(("x0", "x1", "x2")), meta(9999, 4096, dtype=dtype)
    assert patterns(backward, big, *[meta(4096, dtype=dtype)] * 2, big)[0] == "row_and_column"


def test_gathers_scatters_and_pools(gpu_code, name):
    def ours(x, i):
        image = R.reshape(x, (1, 1, *x.ty.shape))
        return (
            R.take(x, i, 0),
            R.scatter_nd(x, R.expand_dims(i, 1), R.take(x, i, 0), "add"),
            R.nn.max_pool2d(image, 3, 2, 1),
        )

    op = define(name, ours, (ROWS, F32), (("m",), torch.int64))
    for d in (7, 64):
        x, i = torch.randn(9, d, device=gpu_code), torch.randint(0, 9, (40,), device=gpu_code)
        assert_like_torch(
            op(x, i), lambda x, i: (x[i], x.index_add(0, i, x[i]), F.max_pool2d(x[None, None], 3, 2, 1)), x, i
        )


def test_when_a_rule_fails_the_next_is_tried(gpu_code, name, monkeypatch):
    monkeypatch.setattr("torch_tvm_ops.compiler.schedules.row_reduction.schedule", lambda *_: 1 / 0)
    op = define(name, lambda x: R.nn.softmax(R.cos(x)), (ROWS, F32))
    with pytest.warns(UserWarning, match=r"got slower kernels.*division by zero"):
        check(op, lambda x: x.cos().softmax(1), gpu_code, F32, (5, 100))


def test_the_general_variant_serves_any_shape(gpu_code, name, monkeypatch):
    monkeypatch.setattr(recipe, "MAX_SPECIALIZED_BUILDS", 0)
    op = define(
        name,
        lambda x: (R.nn.softmax(x), R.sum(x, 0), R.cumsum(x, 1), R.permute_dims(x) + relax.const(1.0)),
        (ROWS, F32),
    )
    before = recipe.builds_made.total()
    for shape in ((1, 1), (300, 5), (2, 9001), (0, 3), (64, 64)):
        check(op, lambda x: (x.softmax(1), x.sum(0), x.cumsum(1), x.T + 1), gpu_code, F32, shape)
    assert recipe.builds_made.total() - before <= 1


@pytest.mark.parametrize(
    "body",
    [R.nn.softmax, lambda x: R.sum(x, 0), lambda x: R.cumsum(x, 1), R.permute_dims],
    ids=["rows", "columns", "scan", "transpose"],
)
def test_a_thousand_shapes_need_few_builds(name, body):
    op, generator = define(name, body, (ROWS, torch.float16)), random.Random(0)
    shapes = [[int(2 ** generator.uniform(0, 18)) for _ in ROWS] for _ in range(1000)]
    builds = {op.build(meta(*shape, dtype=torch.float16), arch="sm_90").path for shape in shapes}
    assert len(builds) <= recipe.MAX_SPECIALIZED_BUILDS  # so none had to be the general one


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_every_rule_builds_for(arch, name):
    op = define(
        name,
        lambda x: (R.nn.softmax(x), R.sum(x), R.sum(x, 0), R.cumsum(x, 1), R.permute_dims(x)),
        (ROWS, BF16),
    )
    for shape in ((64, 1024), (64, 65537)):
        assert arch.encode() in op.build(meta(*shape, dtype=BF16), arch=arch).path.read_bytes()


@pytest.mark.gpu
def test_sums_and_scans_have_the_same_bits_on_every_run(name):
    op = define(name, lambda x: (R.sum(x), R.sum(x, 0), R.cumsum(x)), (ROWS, F32))
    x = torch.randn(20000, 1000, device="cuda")
    first = op(x)
    assert all(torch.equal(a, b) for _ in range(5) for a, b in zip(first, op(x), strict=True))


@pytest.mark.gpu
def test_past_two_to_the_31_elements(name):
    x = torch.randn(4194305, 512, dtype=torch.float16, device="cuda")
    last, spec = x[-3:], (ROWS, torch.float16)
    for number, (ours, theirs) in enumerate(
        (
            (R.nn.softmax, lambda x: x.softmax(1)),
            (R.negative, torch.neg),
            (lambda x: R.cumsum(x, 1), lambda x: x.float().cumsum(1).to(x.dtype)),
        )
    ):
        assert_like_torch(define(f"{name}_{number}", ours, spec)(x)[-3:], theirs, last)
    assert torch.equal(define(f"{name}_t", R.permute_dims, spec)(x)[:, -3:], last.T)
    x[-1] = 100
    whole, columns = define(f"{name}_r", lambda x: (R.argmax(x), R.max(x, 0)), spec)(x)
    assert whole == 4194304 * 512 and (columns == 100).all()
