"""`check` on GPU kernels. Where there is no GPU, Triton's are interpreted, and the CUDA one is only built."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import languages, processes
from support.binaries import gpu_kernels
from torch import Tensor

import torch_tvm_ops as tto
from torch_tvm_ops.tools import large

COPY = """
template <typename T>
__global__ void copy(T* x, T* out, int64_t n) {{
  const {index} i = {index}(blockIdx.x * int64_t(256) + threadIdx.x);
  {statement};
}}
"""
FAULTS = {
    "never written": {"grid": "n // 256"},
    "past the end of the output": {"statement": "out[i] = x[i]"},
    "not in mutates_args": {"statement": "if (i < n) out[i] = x[i], x[i] = 0"},
}


def copy(name, statement="if (i < n) out[i] = x[i]", index="int64_t", grid="ceildiv(n, 256)"):
    source = COPY.format(statement=statement, index=index)
    return tto.cuda_op(name, source, signature="(x: T[n]) -> T[n]", grid=grid, block=256)


def test_the_kernel_builds(name):
    op = copy(name, **FAULTS["not in mutates_args"], index="int")
    assert gpu_kernels(op.build(torch.empty(8, dtype=torch.uint8), arch="sm_90"))


@pytest.mark.gpu
@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_found_in_the_smallest_call(name, words):
    with pytest.raises(AssertionError, match=rf"(?s)\(x=float32\[1\]\) on cuda.*{words}"):
        tto.check(copy(name, **FAULTS[words]), torch.clone, torch.randn(512, device="cuda"))


@pytest.mark.gpu
def test_a_position_that_overflows_is_found_and_cuda_lives_on(name, monkeypatch):
    monkeypatch.setattr(large, "MAX_SECONDS", math.inf)
    x, state = torch.randint(100, (512,), dtype=torch.uint8, device="cuda"), torch.cuda.get_rng_state()
    with pytest.raises(AssertionError, match=r"(?s)\(x=uint8\[21\d{8}\]\).*never written.*overflows 32 bits"):
        tto.check(copy(name, index="int"), torch.clone, x)
    coverage = tto.check(copy(name), torch.clone, x)
    assert "uint8[21495" in coverage.calls[-1], coverage
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.gpu
def test_a_kernel_that_faults_is_named(tmp_path):
    code = """
    from test_check_gpu import copy
    op = copy("faulty", "if (n == 37) __trap(); if (i < n) out[i] = x[i]")
    try:
        tto.check(op, torch.clone, torch.randn(512, device="cuda"))
    except AssertionError as error:
        print(error)
    """
    output = processes.run(code, tmp_path)
    assert "(x=float32[37])" in output and "CUDA cannot be used again" in output


@pytest.mark.gpu
@pytest.mark.parametrize("language", languages.ALL, ids=lambda language: language.__name__)
def test_right_ops_pass_in_every_language(language, name):
    x, y = torch.randn(2, 3, 100, device="cuda", dtype=torch.bfloat16)
    assert tto.check(language.axpy(name), lambda x, y, a: a * x + y, x, y, 0.3, large=False).calls
    if language is not languages.Relax:
        assert tto.check(language.accumulate(f"{name}_to"), Tensor.add_, x, y, large=False).calls


@pytest.mark.gpu
@pytest.mark.parametrize(
    "language", [languages.Cuda, languages.Triton], ids=lambda language: language.__name__
)
def test_a_long_sum_by_atomics_passes(language, name):
    x, bias = torch.randn(50_000, 12, device="cuda"), torch.randn(12, device="cuda")
    assert tto.check(language.columns(name), lambda x, bias: (x + bias).sum(0), x, bias, large=False).calls


@pytest.mark.gpu
def test_a_torch_op_with_indices_passes_with_its_gradients(name):
    def embed(table: Tensor, ids: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(table[ids], weight.shape, weight, 1e-5)

    table, weight = (torch.randn(shape, device="cuda").half() for shape in ((100, 64), (64,)))
    ids = torch.randint(100, (48,), device="cuda")
    coverage = tto.check(tto.torch_op(name, embed), embed, table, ids, weight, large=False)
    assert coverage.gradients == ("table", "weight")


@pytest.mark.parametrize(
    ("counted", "words"),
    [
        (lambda n: n + 1, "past the end of the output"),
        (lambda n: n - 1, "never written"),
        (lambda n: n, None),
    ],
    ids=["too many", "too few", "right"],
)
def test_a_triton_launch_in_a_torch_op(counted, words, name, triton_device):
    from support.launchers import affine_kernel

    def double(x: Tensor) -> Tensor:
        x, n = x.contiguous(), counted(x.numel())
        out = torch.empty_like(x)
        if x.numel():
            affine_kernel[(n // 128 + 1,)](x, out, n, 2.0, None, BLOCK=128)
        return out

    op, x = tto.torch_op(name, double), torch.randn(40, device=triton_device)
    if words is None:
        assert len(tto.check(op, lambda x: 2 * x, x, large=False).calls) > 5
        return
    with pytest.raises(AssertionError, match=rf"(?s)\(x=float32\[1\]\).*{words}"):
        tto.check(op, lambda x: 2 * x, x)
