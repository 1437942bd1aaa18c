"""Build.explain(), the host code in Build.source, and the list of rules that both tell of."""

import re
import subprocess

import pytest
import torch
from support import languages, thread_rows
from support.graphs import define
from tvm.relax import op as R

import torch_tvm_ops as tto
from torch_tvm_ops.builder import cubin, explanation, locate, nvidia, recipe
from torch_tvm_ops.compiler import rules
from torch_tvm_ops.spec import expr

F32 = torch.float32
ROWS = (("n", "d"), F32)


def meta(*shape):
    return torch.empty(shape, device="meta")


def lines(text, label):
    return re.findall(rf"^ +{label} +(.*)", text, re.MULTILINE)


@pytest.fixture
def uncompiled(monkeypatch):
    """For what needs no machine code. These builds are cached apart from real ones."""
    versions = (*locate.tool_versions(), "uncompiled")
    monkeypatch.setattr(locate, "tool_versions", lambda: versions)
    monkeypatch.setattr(nvidia, "compile_cubin", lambda unit: b"none")


def test_a_launch_has_its_rule_its_operators_and_its_sizes(name):
    op = define(name, lambda x: R.tanh(x) * x, ROWS)
    build = op.build(meta(100, 64), arch="sm_90")
    text = build.explain()
    assert "n = 100, d = 64" in text and re.search(r"^  d \* n <= \d+$", text, re.MULTILINE)
    assert lines(text, "rule") == ["elementwise"] and lines(text, "fused") == ["R.tanh, R.multiply"]
    assert lines(text, "grid") == ["7 = ceildiv(d * n, 1024)"] and lines(text, "block") == ["256"]
    assert 8 <= int(lines(text, "registers")[0].split()[0]) <= 255 and lines(text, "note") == []
    host, _, kernels = build.source.partition("__global__")
    assert "tto_main" in host and '"tto_elementwise_0"' in host and "threadIdx.x" in kernels

    made = recipe.builds_made.total()
    larger = op.build(meta(1000, 64), arch="sm_90")  # The cached text is worked out for each example.
    assert recipe.builds_made.total() == made and larger.path == build.path
    assert lines(larger.explain(), "grid") == ["63 = ceildiv(d * n, 1024)"]


@pytest.mark.parametrize(
    ("function", "shape", "label", "reason"),
    [
        (R.nn.softmax, (2, 2**22), "not taken", "row_reduction: a row of 4194304 = d elements is too long"),
        (R.nn.softmax, (64, 1023), "note", "1023 = d is not a multiple of 4"),
        (R.negative, (2**16, 2**16), "note", "64-bit indices"),
        (R.permute_dims, (4, 4096), "not taken", "transpose: the input has only 4 = n rows"),
        (lambda x: R.cumsum(x, 0), (999, 8), "not taken", "column_scan: it needs 256 columns"),
    ],
    ids=["long row", "odd row", "huge", "thin transpose", "few columns"],
)
def test_it_says_why_a_faster_way_was_not_taken(function, shape, label, reason, name, uncompiled):
    text = define(name, function, ROWS).build(meta(*shape), arch="sm_90").explain()
    assert any(reason in line for line in lines(text, label)), text


def test_calls_and_temporaries_on_the_cpu(name):
    op = define(name, lambda x: R.exp(R.matmul(R.permute_dims(x), x)), ROWS)
    text = op.build(torch.ones(30, 5)).explain()
    assert re.findall(r"^  \d\. (\w+ [\w:]+)", text, re.MULTILINE) == ["call aten::matmul", "run tto_loops_0"]
    assert lines(text, "reads") == ["a view of x0, x0"] and lines(text, "fused") == ["R.exp"]
    (temporary,) = lines(text, "gives")
    assert f"{temporary}: float32[5, 5], 100 bytes, from aten::matmul" in text


@pytest.mark.parametrize(
    ("language", "needs", "grid", "block"),
    [
        (languages.Cuda, "torch", "4 = ceildiv(n, 256)", "256"),
        (languages.Triton, "triton", "1 = ceildiv(n, 1024)", "128"),
        (languages.Cute, "cutlass", "set by the function", "256"),
    ],
)
def test_hand_written_kernels(language, needs, grid, block, name):
    pytest.importorskip(needs)
    build = language.axpy(name).build(meta(1000), meta(1000), arch="sm_90")
    text = build.explain()
    assert lines(text, "grid")[0].startswith(grid) and lines(text, "block") == [block]
    assert int(lines(text, "registers")[0].split()[0]) > 0 and "tto_main" in build.source


def test_tir_that_is_bound_to_threads(name):
    text = languages.BoundTir.axpy(name).build(meta(1000), meta(1000), arch="sm_90").explain()
    assert "as it is written" in lines(text, "rule")[0] and len(lines(text, "registers")) == 1
    assert lines(text, "grid") == ["8 = (n + 127) // 128"] and lines(text, "block") == ["128"]


def test_a_build_from_a_bundle_has_its_guards(name, tmp_path, uncompiled):
    build = define(name, R.nn.softmax, ROWS).build(meta(8, 64), arch="sm_90")
    guards = build.explain().split("\n\n")[1]
    tto.save(tmp_path / "ops.tto", [build])
    text = tto.load(tmp_path / "ops.tto")[name].build(meta(8, 64), arch="sm_90").explain()
    assert "d % 4 == 0" in guards and guards in text and "a bundle does not keep" in text


@pytest.fixture
def with_a_new_rule(name, monkeypatch):
    """An op that no other test builds, as the cache does not know of the rule."""
    monkeypatch.setattr(rules, "CUDA_RULES", [thread_rows, *rules.CUDA_RULES])
    return define(name, lambda x: R.sum(R.sinh(x) * x, 1), ROWS)


def test_a_new_rule_is_taken_or_says_why_not(with_a_new_rule, uncompiled):
    short, long = (with_a_new_rule.build(meta(9, d), arch="sm_90").explain() for d in (4, 8))
    assert (lines(short, "rule"), lines(short, "note")) == (["thread_rows"], ["it uses no vectors"])
    assert lines(long, "rule") == ["row_reduction"]
    assert lines(long, "not taken") == ["thread_rows: a row of 8 = d elements is over 4"]
    assert "d <= 4\n" in short and "d > 4\n" in long


def test_the_example_rule_is_right(with_a_new_rule, gpu_code):
    for shape in ((300, 3), (1, 4), (5, 0)):
        x = torch.randn(shape, device=gpu_code)
        torch.testing.assert_close(with_a_new_rule(x), (x.sinh() * x).sum(1))
    assert "tto_thread_rows_0" in with_a_new_rule.build(x).source


def test_a_note_on_the_whole_op_is_kept(name, monkeypatch):
    def schedule(context, group, original=rules.schedule):
        context.notes.append(f"there are {explanation.shown('n')} elements")
        return original(context, group)

    monkeypatch.setattr(rules, "schedule", schedule)
    text = define(name, lambda x: R.cosh(R.asinh(x)), (("n",), F32)).build(torch.ones(7)).explain()
    assert text.endswith("Notes:\n  - there are 7 = n elements")


def test_formulas_are_worked_out_and_their_repeated_parts_named():
    part = "min(next_pow2(4 * (d // 4)), 1048576)"
    formulas = (f"ceildiv(n, {part})", f"2 * {part}", "count + 1")
    text = "; ".join(explanation.shown(expr.parse(formula)) for formula in formulas)
    text = explanation.worked_out(text, {"n": 99, "d": 12}, [expr.parse("d % 4 == 0")])
    assert (
        text == "7 = ceildiv(n, $1); 32 = 2 * $1; count + 1\n\nWhere:\n  $1 = 16 = min(next_pow2(d), 1048576)"
    )


@pytest.mark.skipif(locate.nvcc() is None, reason="needs nvcc")
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_resources_are_those_that_ptxas_reports(arch, tmp_path):
    (source := tmp_path / "k.cu").write_text("""
    extern "C" __global__ void k(float* x, int i) {
      __shared__ float shared[300];
      float local[999];
      for (int j = 0; j < i; j++) local[j] = x[j];
      shared[threadIdx.x] = local[i / 2];
      __syncthreads();
      x[0] = shared[i];
    }""")
    command = [locate.nvcc(), f"-arch={arch}", "-cubin", "-Xptxas=-v", source, "-o", tmp_path / "k.cubin"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    reported = [
        int(re.search(rf"(\d+) {what}", log)[1]) for what in ("registers", "bytes stack", "bytes smem")
    ]
    assert min(reported) > 0
    assert cubin.kernels((tmp_path / "k.cubin").read_bytes()) == {"k": cubin.Resources(*reported, ())}


def test_tir_that_no_rule_takes_says_why(name):
    text = """
    @T.prim_func
    def f(x: T.Buffer((4, 4), "float32"), y: T.Buffer((4,), "float32")):
        for i in range(4):
            for j in range(i + 1):
                y[i] = x[i, j]
    """
    explained = tto.tvm_op(name, text).build(torch.empty(4, 4), arch="sm_90").explain()
    assert "runs as written: it has a loop whose length varies" in explained
