"""Attention's gradient, from each of ATen's kernels."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.graphs import define
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from tvm.relax import op as R

pytestmark = pytest.mark.usefixtures("quick_linker")
KERNELS = [
    ("cpu", torch.float32, None),
    ("cpu", torch.float32, "MATH"),
    *(
        pytest.param("cuda", dtype, backend, marks=pytest.mark.gpu)
        for dtype, backend in [
            (torch.float32, None),
            (torch.float16, None),
            (torch.float16, "FLASH_ATTENTION"),
            (torch.float16, "CUDNN_ATTENTION"),
            (torch.float16, "EFFICIENT_ATTENTION"),
            (torch.float16, "MATH"),
        ]
    ),
]
# (queries, keys, heads, shared heads, depth)
SIZES = [(128, 128, 4, 4, 64), (37, 53, 4, 4, 32), (64, 64, 4, 2, 64), (19, 19, 2, 2, 20), (1, 70, 2, 2, 16)]


def reference(q, k, v, mask=None, **options):
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options).transpose(1, 2)


KINDS = {
    "plain": (R.nn.attention, reference),
    "causal": (
        partial(R.nn.attention, causal_mask="TopLeft", scale=0.2),
        partial(reference, is_causal=True, scale=0.2),
    ),
    "bias": (R.nn.attention_bias, reference),
}


def attention(name, kind, dtype):
    specs = [("b", "n", "h", "d"), ("b", "m", "g", "d"), ("b", "m", "g", "d"), ("b", "h", "n", "m")]
    return define(name, KINDS[kind][0], *((shape, dtype) for shape in specs[: 3 + (kind == "bias")]))


def results(function, inputs, seed):
    inputs = [t.detach().requires_grad_(i < 3) for i, t in enumerate(inputs)]
    output = function(*inputs)
    return [t.double() for t in (output, *torch.autograd.grad(output, inputs[:3], seed.to(output.dtype)))]


def fused_kernels(function, inputs, seed):
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        results(function, inputs, seed)
    return [e.name for e in recording.events() if e.name.startswith("aten::_scaled") and "math" not in e.name]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("device", "dtype", "backend"), KERNELS)
def test_each_kernel_gives_torchs_gradient(device, dtype, backend, kind, name):
    op, tolerance = attention(name, kind, dtype), 1e-2 if dtype == torch.float16 else 1e-4
    # Where the kernel does not take a call, torch falls back on the formula.
    choice = [getattr(SDPBackend, backend), SDPBackend.MATH] if backend else None
    for n, m, h, g, d in SIZES:
        shapes = [(2, n, h, d), (2, m, g, d), (2, m, g, d), (2, h, n, m)][: 3 + (kind == "bias")]
        inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
        seed = torch.randn_like(inputs[0])
        expected = results(KINDS[kind][1], [t.double() for t in inputs], seed)
        with sdpa_kernel(choice, set_priority=True) if choice else contextlib.nullcontext():
            found = results(op, inputs, seed)
            if (n, m, h, g, d) == SIZES[0]:
                assert fused_kernels(op, inputs, seed) == fused_kernels(KINDS[kind][1], inputs, seed)
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def test_a_backward_may_run_under_another_choice_of_kernel_than_its_forward(device, name):
    op = attention(name, "causal", torch.float32)
    inputs = [torch.randn(2, 40, 2, 16, device=device) for _ in range(3)]

    def by_formula(*args):
        with sdpa_kernel(SDPBackend.MATH):
            return op(*args)

    expected = results(KINDS["causal"][1], inputs, inputs[0])
    torch.testing.assert_close(results(by_formula, inputs, inputs[0]), expected, atol=1e-4, rtol=1e-4)


def test_the_backward_neither_repeats_the_forward_nor_holds_the_scores(name):
    op = attention(name, "causal", torch.float32)
    inputs = [torch.randn(1, 2048, 1, 8, requires_grad=True) for _ in range(3)]
    loss = op(*inputs).sum()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        loss.backward()
    assert [e.name for e in recording.events() if "scaled_dot" in e.name] == [
        "aten::_scaled_dot_product_flash_attention_for_cpu_backward"
    ]
    assert max(event.cpu_memory_usage for event in recording.events()) < 2048 * 2048
