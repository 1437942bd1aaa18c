"""The layout in which a traced backward hands a gradient to ATen."""

import json

import pytest
import torch
import torch.nn.functional as F
from support.traced import assert_like_eager, of_tensors

pytestmark = pytest.mark.usefixtures("quick_linker")


def test_atens_backward_kernels_get_a_gradient_in_the_layout_that_they_assume(name, device):
    def tokens(x, w):
        return F.group_norm(x, 4, w, w).flatten(2).transpose(1, 2) * 2

    def images(x, w):
        return F.silu(F.group_norm(x, 4, w, w))

    x, w = torch.randn(2, 8, 5, 7, device=device), torch.randn(8, device=device, requires_grad=True)
    for function, data in ((tokens, x), (images, x.to(memory_format=torch.channels_last))):
        op = of_tensors(f"{name}_{function.__name__}", function)
        assert_like_eager(op, function, data.requires_grad_(), w, atol=1e-3, rtol=1e-3)


def test_a_transposed_gradient_is_copied_where_it_must_be(name):
    def function(x, g):
        pairs = torch.view_as_real(torch.fft.rfft(x)).transpose(0, 2)
        return pairs * 2, torch.cdist(x, x + 1, 1).T * 2, torch._weight_norm(x, g, 0).T * 2

    x, g = (torch.randn(6, n, requires_grad=True) for n in (8, 1))
    assert_like_eager(of_tensors(name, function), function, x, g, atol=1e-4, rtol=1e-4)


def test_other_backward_kernels_get_a_gradient_as_it_lies(name, tmp_path):
    def attention(q):
        return F.scaled_dot_product_attention(q, q, q).transpose(1, 2)

    def layout_of_the_gradient(function):
        q = torch.randn(2, 4, 10, 8, requires_grad=True)
        with torch.profiler.profile(record_shapes=True) as profile:
            function(q)[0].backward(torch.randn(2, 10, 4, 8))
        profile.export_chrome_trace(str(path := tmp_path / "trace.json"))
        events = json.loads(path.read_text())["traceEvents"]
        return next(e["args"]["Input Strides"][0] for e in events if e["name"].endswith("_for_cpu_backward"))

    op = of_tensors(name, attention)
    op(torch.randn(2, 4, 10, 8, requires_grad=True))[0].backward(
        torch.randn(2, 10, 4, 8)
    )  # It is traced here.
    assert layout_of_the_gradient(op) == layout_of_the_gradient(lambda q: [attention(q)])
