"""Functions that are bound to threads: what TVM's own pipeline would get wrong in them, or refuse."""

import re

import pytest
import torch
from support.scripts import script

import torch_tvm_ops as tto
from torch_tvm_ops.builder import nvidia, tvm_patches

pytestmark = pytest.mark.usefixtures("quick_linker")

THREADS = 'for i in T.thread_binding(n, thread="blockIdx.x"):\n    for j in T.thread_binding(64, thread="threadIdx.x"):\n'


def define(name, parameters, body, **options):
    text = script(parameters, body).replace("prim_func", "prim_func(s_tir=True)")
    return tto.tvm_op(name, text, **options)


@pytest.fixture
def check(has_gpu):
    def check(op, x, expected):
        """Without a GPU this only builds."""
        source = op.build(x, arch="sm_90").source
        if has_gpu:
            assert torch.equal(op(x.cuda()).cpu(), expected)
        return source

    return check


def test_a_small_global_temporary_of_a_thread_is_in_registers(name, check):
    body = '        h = T.alloc_buffer((2,), "float32")\n        h[0] = x[i, j]\n        h[1] = -h[0]\n        y[i, j] = h[j % 2]'
    op, x = define(name, "x[n, 64], y[n, 64]", THREADS + body), torch.randn(3, 64)
    source = check(op, x, x * torch.tensor([1, -1] * 32))
    assert re.search(r"float h\w*\[2\];", source) and "h_all" not in source


def test_a_global_temporary_of_symbolic_size_has_a_slice_for_each_thread(name, check):
    body = """\
        h = T.alloc_buffer((n,), "float32")
        for k in range(n):
            h[k] = x[k, j] + T.Cast("float32", i)
        y[i, j] = h[(i + j) % n]"""
    op, x = define(name, "x[n, 64], y[n, 64]", THREADS + body), torch.randn(3, 64)
    i, j = torch.arange(3)[:, None], torch.arange(64)
    assert "h_all" in check(op, x, x[(i + j) % 3, j] + i)


@pytest.mark.parametrize(
    ("shape", "at"), [("(64,)", ""), ("(n, 64)", "i, ")], ids=["of a block", "of the grid"]
)
def test_threads_that_share_a_global_temporary_wait_for_each_other(shape, at, name, check):
    body = f"""
h = T.sblock_alloc_buffer({shape}, "float32")
for i in T.thread_binding(n, thread="blockIdx.x"):
    for j in T.thread_binding(64, thread="threadIdx.x"):
        h[{at}j] = x[i, j] * T.float32(2)
    for j in T.thread_binding(64, thread="threadIdx.x"):
        y[i, j] = h[{at}63 - j]
"""
    op, x = define(name, "x[n, 64], y[n, 64]", body), torch.randn(300, 64)
    assert re.search(r"(?s)x(_ptr)?\[.*__syncthreads.*y(_ptr)?\[", check(op, x, 2 * x.flip(1)))


def test_loops_keep_their_start_their_step_and_their_first_bound(name, check):
    body = """\
        left = x[i, j]
        total = 0
        for a in range(3, 0, -1):
            for b in range(a, left):
                left -= 1
                total += b
        y[i, j] = total"""

    def expected(left, total=0):
        for a in range(3, 0, -1):
            for b in range(a, left):
                left, total = left - 1, total + b
        return total

    op, x = define(name, "x[n, 64]int32, y[n, 64]int32", THREADS + body), torch.randint(9, (3, 64)).int()
    assert "bound" in check(op, x, x.clone().apply_(expected))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_narrow_reduction_across_threads_has_its_barriers(dtype, name, check):
    body = f"""\
        with T.sblock("sum"):
            vi, vj = T.axis.remap("SR", [i, j])
            with T.init():
                y[vi] = T.{dtype}(0)
            y[vi] = y[vi] + x[vi, vj]"""
    op = define(name, f"x[n, 64]{dtype}, y[n]{dtype}", THREADS + body)
    x = torch.randint(-1, 2, (500, 64), dtype=getattr(torch, dtype))
    source = check(op, x, x.sum(1, dtype=x.dtype))
    assert source.count("__syncwarp(taken") == 10 and "__ballot_sync" in source


def test_a_float64_constant_keeps_every_digit(name, device):
    op = define(
        name, "x[n, 64]float64, y[n, 64]float64", THREADS + "        y[i, j] = x[i, j] * T.float64(1e-20)"
    )
    x = torch.ones(1, 64, dtype=torch.float64, device=device)
    assert "__longlong_as_double" in op.build(x, arch="sm_90").source
    assert device == "cpu" or op(x).unique().item() == 1e-20


@pytest.mark.parametrize("code", ["", "static_assert(std::is_same_v<int, int>);", "#include <cuda_fp8.h>"])
def test_type_traits_are_parsed_only_for_code_that_may_use_them(code, name):
    op = define(name, "x[n, 64], y[n, 64]", THREADS + "        y[i, j] = x[i, j]")
    source = op.build(torch.ones(3, 64), arch="sm_90").source
    source = tvm_patches.without_libcudacxx(source[source.index("#ifdef __CUDACC_RTC__") :] + code)
    assert ("type_traits.cuh" in source) == bool(code)
    assert nvidia.compile_cubin(nvidia.Unit(source, "sm_90"))
