"""Operators whose fake results torch gets wrong, in some release."""

import pytest
import torch
from support.traced import assert_like_eager, assert_same, of_tensors
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

from torch_tvm_ops.frontends.traced import fakes
from torch_tvm_ops.pytorch.traced.entry import compile_graph

pytestmark = pytest.mark.usefixtures("quick_linker")
aten = torch.ops.aten


def test_unique(native, device):
    def function(x):
        results = []
        for unique in (torch.unique, torch.unique_consecutive):
            for dim in (None, 0, -1):
                values, indices, counts = unique(x, return_inverse=True, return_counts=True, dim=dim)
                results += [values * 2, indices.float(), counts.float(), counts / 2]
        return results

    ours = native(function)
    for _ in range(2):
        x = torch.randint(2, (5, 3), device=device).float()
        assert_same(ours(x), function(x), strides=False)


def test_bincount(native, device):
    def function(indices, weights):
        sums = [torch.bincount(indices, w) for w in (None, weights, weights.half())]
        return [
            *(x.int() for x in sums),
            *(x * 2 for x in sums),
            torch.bincount(indices[:0], weights[:0], 3).float(),
        ]

    indices, weights = torch.tensor([0, 1, 1], dtype=torch.int32), torch.tensor([0.5, 0.75, 0.75])
    assert_like_eager(native(function), function, indices.to(device), weights.to(device))


NORMS = {
    "group": lambda x, w: functional.group_norm(x, 2, w, w),
    "layer": lambda x, w: functional.layer_norm(x, (4,), w, w),
    "batch": lambda x, w: functional.batch_norm(x, None, None, w, w, training=True),
}


@pytest.mark.filterwarnings("error:(?s).*fake tensors said")
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_norm_of_bfloat16_with_float32_parameters(native, norm):
    x, w = torch.randn(3, 4, 4).bfloat16().requires_grad_(), torch.randn(4, requires_grad=True)
    assert_like_eager(native(norm), norm, x, w, atol=0.1, rtol=0.03)


@pytest.mark.parametrize(
    ("operator", "buffers", "flags"),
    [
        (aten.native_batch_norm.default, 2, [True]),
        (aten._native_batch_norm_legit.default, 2, [True]),
        (aten._native_batch_norm_legit.no_stats, 0, [True]),
        (aten._native_batch_norm_legit_functional.default, 2, [True]),
        (aten._native_batch_norm_legit_no_training.default, 2, []),
        (aten._batch_norm_with_update.default, 2, []),
        (aten._batch_norm_with_update_functional.default, 2, []),
        (aten._batch_norm_no_update.default, 2, []),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_form_of_batch_norm_has_the_dtypes_of_eager(operator, buffers, flags, dtype):
    def dtypes():
        parameters = [torch.ones(4, dtype=dtype) for _ in range(2 + buffers)]
        results = operator(torch.ones(3, 4, dtype=torch.bfloat16), *parameters, *flags, 0.1, 1e-5)
        return [result.dtype for result in results]

    fakes.correct(mode := FakeTensorMode())
    with mode:
        traced = dtypes()
    assert traced == dtypes()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", [torch.nn.BatchNorm1d, torch.nn.InstanceNorm1d])
def test_a_norm_updates_its_statistics_in_half_precision(kind, dtype, device):
    def run(wrap):
        torch.manual_seed(0)
        norm = kind(4, affine=True, track_running_stats=True).to(device, dtype)
        wrapped, x = wrap(norm), torch.randn(8, 4, 5).to(device, dtype).requires_grad_()
        for is_training in (True, True, False):
            norm.train(is_training)
            (y := wrapped(x)).backward(torch.randn_like(y))
        return y, x.grad, norm.weight.grad, *norm.buffers()

    ours = run(lambda norm: torch.compile(norm, backend=compile_graph, fullgraph=True))
    torch.testing.assert_close(ours, run(lambda norm: norm), atol=0.05, rtol=0.02)


def test_results_that_have_their_first_arguments_dtype(native):
    def function(x, y):
        losses = functional.huber_loss(x, y), functional.soft_margin_loss(x, y)
        return *losses, torch.normal(x, y * 0).float()

    x, y = torch.randn(5).bfloat16(), torch.rand(5)
    assert_same(native(function)(x, y), function(x, y), atol=0.01, rtol=0.02)


@pytest.fixture
def wide(name):
    """An operator whose fake result has the wrong dtype."""

    @torch.library.custom_op(f"fakes::{name.rpartition('::')[2]}", mutates_args=())
    def wide(x: torch.Tensor) -> torch.Tensor:
        return x.double()

    wide.register_fake(torch.empty_like)
    return wide


def test_a_fault_that_is_not_corrected_is_reported(name, wide):
    x = torch.randn(3)
    with pytest.warns(UserWarning, match="result of Double, where torch's fake tensors said Float"):
        assert_same(of_tensors(name, wide)(x), x.double())
    with pytest.raises(RuntimeError, match=r"returned Double\[3\], but the function declares Float"):
        of_tensors(name, lambda x: wide(x) * 2)(x)


def test_a_wrong_fake_dtype_is_reported_in_a_backward(name, wide):
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: wide(gradient))

    x, gradient = torch.randn(3, requires_grad=True), torch.randn(3)
    (y,) = of_tensors(name, Copy.apply)(x)
    with pytest.warns(UserWarning, match="result of Double, where torch's fake tensors said Float"):
        y.backward(gradient)
    assert_same(x.grad, gradient)
