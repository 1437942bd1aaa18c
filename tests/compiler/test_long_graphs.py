"""Long graphs and large constants, as whole ops. benchmarks/scaling.py has their times."""

import re

import numpy as np
import pytest
import torch
from support.graphs import assert_like_torch, define, emit
from support.traced import assert_same, of_tensors
from tvm import relax
from tvm.relax import op as R

import torch_tvm_ops as tto
from torch_tvm_ops.builder import process
from torch_tvm_ops.compiler import rules
from torch_tvm_ops.compiler.codegen import values


def repeated(step, count, keep=lambda v: v):
    def body(v):
        for _ in range(count):
            v = keep(step(v))
        return v

    return body


def test_stored_residuals_give_torchs_values(name, gpu_code):
    op = define(name, repeated(lambda v: v + R.nn.softmax(v), 12, emit), (("n", 64), torch.float32))
    x = torch.randn(3, 64, device=gpu_code)
    assert_like_torch(op(x), repeated(lambda v: v + v.softmax(-1), 12), x)


def test_identical_kernels_are_compiled_once(name, gpu_code):
    """Each sum needs the whole of the one before, so each has a launch."""
    ours = repeated(lambda v: R.cumsum(R.flip(v, 0), 1), 3, emit)
    op, x = define(name, ours, (("n", 8), torch.float32)), torch.randn(5, 8, device=gpu_code)
    assert_like_torch(op(x), repeated(lambda v: v.flip(0).cumsum(1), 3), x)
    assert len(set(re.findall(r"\btto_[a-z_]+_\d+\(", op.build(x).source))) == 1


def test_kernels_that_differ_in_a_constant_are_not_shared(name, device):
    def ours(v):
        for scale in (1e-20, 2e-20):
            v = emit(R.cumsum(R.flip(v, 0) * relax.const(scale, "float64"), 1))
        return v

    x = torch.randn(5, 8, dtype=torch.float64, device=device)
    expected = ((x.flip(0) * 1e-20).cumsum(1).flip(0) * 2e-20).cumsum(1)
    torch.testing.assert_close(define(name, ours, (("n", 8), x.dtype))(x) * 1e40, expected * 1e40)


@pytest.mark.parametrize("constant", [1e-20, -1.2345678901234567e-12, 1 / 3, 5e-324])
def test_a_float64_constant_keeps_every_digit(constant, name, gpu_code):
    op = define(name, lambda v: v * relax.const(constant, "float64"), (("n",), torch.float64))
    assert op(torch.ones(1, dtype=torch.float64, device=gpu_code)).item() == constant


def test_many_sines_share_one_copy(name, gpu_code, monkeypatch):
    monkeypatch.setattr(values, "MAX_BULKY_COPIES", 2)
    op = define(name, lambda v: (R.sin(v), R.cos(v), R.tan(v)), (("n",), torch.float32))
    x = torch.tensor([0.5, -2.0, 1e6, 3e20, 0.0], device=gpu_code)
    assert_like_torch(op(x), lambda v: (v.sin(), v.cos(), v.tan()), x)
    source = op.build(x).source
    assert len(re.findall(r" (sin|cos|tan)f\(", source)) == 2 and "tto_called_tanf(" in source


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_ops_that_differ_only_in_a_constant_get_their_own_builds(name, dtype):
    x = torch.zeros(4, dtype=getattr(torch, dtype))
    for number, weights in enumerate(([1, 2, 3, 4], [1, 2, 3, 5])):
        constant = relax.const(np.array(weights, dtype))
        assert define(f"{name}_{number}", constant.__add__, ((4,), x.dtype))(x).tolist() == weights


def test_repeated_layers_are_scheduled_once_and_keep_their_own_tensors(name, gpu_code, monkeypatch):
    def layers(x, *weights):
        sums = []
        for w in weights:  # A column sum of many rows has working memory.
            x = (x.softmax(-1) * w).t().contiguous().t() @ torch.eye(64, device=x.device)
            sums.append((x * w).sum(0))
        return x, *sums

    scheduled, schedule = [], rules.schedule
    monkeypatch.setattr(rules, "schedule", lambda *args: scheduled.append(1) or schedule(*args))
    counts = []
    for depth in (3, 6):
        args = torch.randn(700, 64, device=gpu_code), *torch.randn(depth, 64, device=gpu_code).unbind()
        op = of_tensors(f"{name}_{depth}", layers, specialize=["tensors"])
        assert_same(op(*args), layers(*args), atol=1e-4, rtol=1e-4)
        counts.append(len(scheduled) - sum(counts))
    assert counts[0] == counts[1] > 0


def test_kernels_that_are_compiled_side_by_side_work_together(name, gpu_code, monkeypatch):
    def function(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return x.softmax(0).cumsum(1).sum(0), x.t().contiguous().log_softmax(1)

    monkeypatch.setattr(process, "processors", lambda: 3)
    op, x = tto.torch_op(name, function), torch.randn(300, 200, device=gpu_code)
    assert_same(op(x), function(x), atol=1e-4, rtol=1e-4)
    assert op.build(x).source.count('#include "prelude.cuh"') == 3
