"""What a CuteDSL function is passed: streams, views, and tensors past 32 bits."""

import inspect
import re

import pytest
import torch
from support import languages

import torch_tvm_ops as tto
from torch_tvm_ops.frontends.cute import cute_kernels
from torch_tvm_ops.frontends.launch import Passed
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.target import Target

ROWS = 2**20 + 8  # of 4096 bytes, so the last eight start past 2**32
LONG, SHORT = (torch.empty(rows, 4096, dtype=torch.int8, device="meta") for rows in (ROWS, 8))


@pytest.fixture
def kernels():
    return languages.Cute.kernels()


@pytest.mark.parametrize(
    ("parameters", "streams"),
    [
        ("upstream, out", []),
        ("residual_stream, out, scale=2.0", []),
        ("upstream, out, stream", ["stream"]),
        ("stream, upstream, out", ["stream"]),
        ("upstream, out, cuda_stream", ["cuda_stream"]),
        ("x, out, cuda_stream=None, num_streams=2", ["cuda_stream"]),
        ("x, out, queue: 'cuda.CUstream', plan: 'StreamKPlan' = None", ["queue"]),
    ],
)
def test_which_parameters_are_streams(parameters, streams):
    exec(f"def function({parameters}): pass", scope := {})
    passed = [Passed(name, "tensor", "", source=name) for name in ("x", "out")]
    assert (
        cute_kernels.stream_parameters(list(inspect.signature(scope["function"]).parameters.values()), passed)
        == streams
    )


def test_launch_options_are_kept_in_a_temporary_folder_of_any_name(
    kernels, name, tmp_path, monkeypatch, has_gpu
):
    (folder := tmp_path / "Jo's files, 2").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    op = tto.cute_op(name, kernels.cluster_ranks, signature="(upstream: float32[n]) -> int32[n]")
    assert ".minnctapersm 3" in op.build(torch.empty(4, device="meta"), arch="sm_90").source
    if has_gpu and torch.cuda.get_device_capability() >= (9, 0):
        assert op(torch.empty(4, device="cuda")).tolist() == [0, 1, 0, 1]


def test_settings_that_change_the_code_change_the_cache_key(kernels, name, monkeypatch):
    from cutlass.cutlass_dsl import CuTeDSL

    op = tto.cute_op(name, kernels.first_column("coordinates"), signature="(x: int8[n, d]) -> int8[n]")
    assert ".loc" not in op.build(SHORT, arch="sm_90").source.replace(".local", "")
    monkeypatch.setattr(CuTeDSL._get_dsl().envar, "lineinfo", True)  # as CUTE_DSL_LINEINFO=1 would
    assert re.search(r"\.loc\s", op.build(SHORT, arch="sm_90").source)


def test_a_gpu_before_ampere_is_refused(name):
    with pytest.raises(tto.CompileError, match="CuteDSL cannot compile for sm_75, only for sm_80"):
        languages.Cute.axpy(name).build(*[torch.empty(8, device="meta")] * 2, arch="sm_75")


@pytest.mark.parametrize(
    ("how", "tensor"),
    [("coordinates", "int8[n, 4096]"), ("tiles", "strided[int8[n, 4096]]"), ("wide_pointer", "int8[n, d]")],
)
def test_offsets_past_32_bits_are_right(how, tensor, kernels, name, device):
    op = tto.cute_op(name, kernels.first_column(how), signature=f"(x: {tensor}) -> int8[n]")
    source = op.build(LONG, arch="sm_90").source
    assert re.search(r"(mul|mad)\.(lo\.s64|wide)", source) and not re.search(r"(shl\.b|mul\.lo\.s)32", source)
    if device == "cuda":
        x = torch.zeros_like(LONG, device="cuda")
        x[:8, 0], x[-8:, 0] = 3, 7
        assert torch.equal(op(x[:8]), x[:8, 0]) and torch.equal(op(x), x[:, 0])


def test_a_short_tensor_keeps_its_static_strides(kernels, name):
    op = tto.cute_op(name, kernels.first_column("coordinates"), signature="(x: int8[n, 4096]) -> int8[n]")
    short, long = (op.build(x, arch="sm_90") for x in (SHORT, LONG))
    assert short.path != long.path and "lo.s64" not in short.source


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("pointer", "adds an offset to a pointer"),
        ("layout", "makes a layout of its own"),
        ("flat", "indexes several axes with one number"),
        ("size", "counts a tensor's elements with cute.size"),
    ],
)
def test_a_function_with_32_bit_offsets_is_refused_a_long_tensor(how, message, kernels, name):
    op = tto.cute_op(name, kernels.first_column(how), signature="(x: strided[int8[n, d]]) -> int8[n]")
    op.build(SHORT, arch="sm_90")
    with pytest.raises(tto.CallError, match=f"'x' is too large for a function that {message} in 32 bits"):
        op.build(LONG[:: 2**16], arch="sm_90")  # few elements, far apart


def test_a_view_that_a_vector_copy_cannot_read_is_named(kernels, name, device):
    op = tto.cute_op(name, kernels.vector_copy, signature="(x: strided[float32[n, 4]]) -> float32[n, 4]")
    x = torch.randn(6, 8, device=device)
    run = op if device == "cuda" else lambda view: op.build(view, arch="sm_90")
    for view, problem in (
        (x[:, 1:5], "'x' is not aligned to 16 bytes"),
        (x[:, ::2], "'x' has no axis of stride 1"),
    ):
        with pytest.raises(tto.CompileError, match=problem):
            run(view)
    assert device == "cpu" or torch.equal(op(x[:, 4:]), x[:, 4:])


def test_what_requires_promises_holds_in_the_general_variant(kernels, name):
    requires = "address(x) % 16 == 0 and stride(x, 0) % 4 == 0 and stride(x, 1) == 1"
    signature = "(x: strided[float32[n, 4]]) -> float32[n, 4]"
    op = tto.cute_op(name, kernels.vector_copy, signature=signature, requires=requires)
    build = op.build(torch.empty(6, 8, device="meta")[:, :4], arch="sm_90")
    assert "cp.async" in op.build_case(Case(build.example, Target("sm_90"), general=True)).source


def test_a_promise_of_less_alignment_is_not_taken_for_16_bytes(kernels, name):
    signature = "(x: strided[float32[n, 4]]) -> float32[n, 4]"
    op = tto.cute_op(name, kernels.vector_copy, signature=signature, requires="address(x) % 8 == 0")
    with pytest.raises(tto.CompileError, match="'x' is not aligned to 16 bytes"):
        op.build(torch.randn(6, 8)[:, 2:6], arch="sm_90")
