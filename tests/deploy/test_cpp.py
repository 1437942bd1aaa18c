"""Bundles and packages in a process with no Python, and the loader's refusals."""

import ast
import ctypes
import json
import platform
import subprocess
import zipfile
import zlib
from pathlib import Path

import pytest
import torch
from support import languages, libtorch, processes
from torch import Tensor

import torch_tvm_ops as tto
from torch_tvm_ops.__main__ import main
from torch_tvm_ops.spec.target import CPUS, Target

DATA = Path(__file__).parents[1] / "data"
# `tto::load` for ctypes. It gives the ops' names, or the error.
SHIM = """
#include <torch_tvm_ops.h>
extern "C" const char* load(const char* path) {
  static std::string text;
  try {
    text = c10::Join(" ", tto::load(path));
  } catch (const c10::Error& error) {
    text = error.what_without_backtrace();
  }
  return text.c_str();
}
"""
# A driver with one GPU, which is enough to choose variants by.
DRIVER = """
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGetAttribute(int* value, int which, int) { return *value = which == 75 ? MAJOR : MINOR, 0; }
}
"""
LOAD = """
    import ctypes
    shim = ctypes.CDLL("{}")
    shim.load.restype = ctypes.c_char_p
    load = lambda path: shim.load(path.encode()).decode()
"""


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    (source := tmp_path_factory.mktemp("shim") / "shim.cc").write_text(SHIM)
    return libtorch.build(source, source.with_suffix(".so"), "-shared", "-fPIC")


def load(shim, path):
    (function := ctypes.CDLL(shim).load).restype = ctypes.c_char_p
    return function(bytes(path)).decode()


def both(x: Tensor, more: list[Tensor], *, step: int = 1) -> list[Tensor]:
    return [torch.ops.in_cpp.norm(x, more[0]) + step, x.sort().values]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path, x = tmp_path_factory.mktemp("cpp") / "ops.tto", torch.empty(4, 8, device="meta")
    norm, traced = (
        tto.tvm_op("in_cpp::norm", languages.rms_norm, fuse=False),
        tto.torch_op("in_cpp::both", both),
    )
    traced.register_autograd(lambda *_: None)  # Its gradient would take long to build.
    total = languages.Tir.accumulate("in_cpp::total")
    builds = [
        traced.build(x, [x[0]], arch="cpu"),
        norm.build(x, x[0], arch="cpu"),
        total.build(x, x, arch="cpu"),
    ]
    tto.save(path, builds, for_cpp=True)
    return path


def test_the_example_runs_a_package_and_a_bundle(device, tmp_path, monkeypatch):
    from examples import serve

    if device == "cuda":
        libtorch.offer_cuda(monkeypatch, tmp_path)
    serve.write(tmp_path, device, libtorch.QUICKLY)
    program = libtorch.build(processes.ROOT / "examples/serve.cc", tmp_path / "serve")
    row = torch.arange(3.0).softmax(0).tolist()
    for file, expected in (("ops.tto", row * 2), ("model.pt2", row[::-1] * 2)):
        result = subprocess.run([program, tmp_path / file, device], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert ast.literal_eval(result.stdout) == pytest.approx(expected, abs=1e-5)


def test_calls_and_their_errors(shim, bundle):
    code = f"""{LOAD.format(shim)}
    assert load("{bundle}") == load("{bundle}") == "in_cpp::norm in_cpp::total in_cpp::both"
    ops, x, w = torch.ops.in_cpp, torch.randn(5, 7), torch.randn(7)
    for each in (x, x.T.contiguous().T):  # The second fits no trace, and is copied.
        y, ordered = ops.both(each, [w], step=2)
        assert torch.allclose(y, torch.nn.functional.rms_norm(x, (7,), w, 1e-5) + 2, atol=1e-5)
        assert ordered.equal(x.sort().values)
    assert torch.allclose(ops.both(x._neg_view(), [w._neg_view()])[0], ops.both(-x, [-w])[0])
    ops.total((sums := torch.ones(7, 2))[:, 0], w)
    assert sums[:, 0].equal(w + 1) and sums[:, 1].eq(1).all()
    for call in (
        lambda: ops.norm(x, w[:3]),
        lambda: ops.total(w.double(), w.double()),
        lambda: ops.both(x, [w, w]),
        lambda: ops.norm(x.to("meta"), w.to("meta")),
        lambda: ops.total(w.clone()._neg_view(), w),
        lambda: ops.norm(x, w.requires_grad_()),
    ):
        try:
            call()
        except RuntimeError as error:
            print(str(error).replace("\\n", " / "))
    """
    wrong, missing, untraced, meta, lazy, gradient = processes.run_with_torch_alone(code).splitlines()
    assert wrong == (
        "in_cpp::norm(x: float32[n, d], w: float32[d]) -> float32[n, d] / "
        "the arguments do not fit: x = float32[5, 7] on cpu, w = float32[3] on cpu"
    )
    assert "no variant for total = float64[7] on cpu" in missing and "It has: cpu, F=float32" in missing
    assert (
        "more = [float32[7] on cpu, float32[7] on cpu], step = 1. It takes: (x: float32[x_0, x_1]" in untraced
    )
    assert "on CUDA and on the CPU, but got x = float32[5, 7] on meta" in meta
    assert "'total' is mutated, but it is negated, conjugated or zero lazily" in lazy
    assert gradient.startswith("in_cpp::norm has no gradient in C++")


def rewritten(bundle, path, change):
    with zipfile.ZipFile(bundle) as archive, zipfile.ZipFile(path, "w") as out:
        change(members := {name: archive.read(name) for name in archive.namelist()})
        for name, data in members.items():
            out.writestr(name, data)
    return path


def index_with(old, new):
    def change(members):
        text = members["cpp.txt"].partition(b"\n")[2].replace(old, new)
        members["cpp.txt"] = b"%d\n%s" % (zlib.adler32(text), text)

    return change


def damaged(field):
    def change(members):
        name = field(json.loads(members["manifest.json"]))
        members[name] = members[name][:-1] + bytes([members[name][-1] ^ 1])

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda members: None, "in_cpp::norm is already an operator"),
        (lambda members: members.clear(), "it is damaged, or not a bundle"),
        (damaged(lambda manifest: "cpp.txt"), "cpp.txt fails its checksum"),
        (index_with(b" 2.", b" 1."), "it is for torch 1."),
    ],
    ids=["taken", "empty", "index", "torch"],
)
def test_a_bundle_that_cannot_be_used(change, message, shim, bundle, tmp_path):
    path = rewritten(bundle, tmp_path / "bad.tto", change)
    assert (error := load(shim, path)).startswith(f"cannot load {path}: ") and message in error


def test_a_damaged_library_is_refused_and_nothing_is_registered(shim, bundle, tmp_path):
    renamed = rewritten(bundle, tmp_path / "renamed.tto", index_with(b"in_cpp::", b"unseen::"))
    for field in (lambda m: m["runtime"]["library"], lambda m: m["ops"][-1]["variants"][-1]["library"]):
        path = rewritten(renamed, tmp_path / "bad.tto", damaged(field))
        assert "fails its checksum" in load(shim, path) and not hasattr(torch.ops.unseen, "norm")
    with pytest.raises(tto.BundleError, match=r"cpp\.txt fails its checksum"):
        tto.load(renamed)


def test_files_that_are_not_for_cpp(shim, bundle, tmp_path):
    for released in {*DATA.glob("*/*.tto")} - {*DATA.glob("*/cpp.tto")}:
        assert "no part for C++. Save it with tto.save(path, builds, for_cpp=True)" in load(shim, released)
    assert "No such file" in load(shim, tmp_path / "none.tto")
    (cut := tmp_path / "cut.tto").write_bytes(bundle.read_bytes()[:-100])
    assert "damaged, or not a bundle" in load(shim, cut)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundles hold x86-64 code")
@pytest.mark.parametrize("released", sorted(DATA.glob("*/cpp.tto")), ids=lambda path: path.parent.name)
def test_a_released_bundle_loads_in_python_and_under_its_torch_in_cpp(released, shim, tmp_path):
    with zipfile.ZipFile(released) as archive:
        release = json.loads(archive.read("manifest.json"))["runtime"]["torch"].partition("+")[0]
    if release == torch.__version__.partition("+")[0]:
        renamed = rewritten(released, tmp_path / "ops.tto", index_with(b"released::", b"earlier::"))
        assert load(shim, renamed) == "earlier::halve" and torch.ops.earlier.halve(torch.ones(1)) == 0.5
    else:
        assert f"it is for torch {release}, and this is torch" in load(shim, released)
    assert tto.load(released)["halve"](torch.ones(1)) == 0.5


def test_an_op_that_calls_python_is_refused(name, tmp_path):
    @torch.library.custom_op(f"{name}_theirs", mutates_args=())
    def theirs(x: Tensor) -> Tensor:
        return x + 1

    theirs.register_fake(torch.empty_like)

    @tto.torch_op(name)
    def op(x: Tensor) -> Tensor:
        return theirs(x)

    with pytest.raises(tto.BundleError, match=f"{name} cannot run without Python: it calls {name}_theirs"):
        tto.save(tmp_path / "ops.tto", op.build(torch.ones(3, dtype=torch.int64)), for_cpp=True)
    assert not list(tmp_path.iterdir())


def test_only_the_code_that_the_machine_runs_is_loaded(shim, tmp_path):
    """A made-up driver has a GPU of capability 8.6, and torch is told to use AVX2 at most. CuteDSL's library
    needs a cudart, which the bundle has."""
    pytest.importorskip("cutlass")
    x = torch.empty(64, device="meta")
    cuda, cute = languages.Cuda.axpy("chosen::cuda"), languages.Cute.axpy("chosen::cute")
    builds = [cuda.build(x, x, arch=arch) for arch in ("sm_80", "sm_89", "sm_90")] + [
        cute.build(x, x, arch="sm_86")
    ]
    relax, has_avx2 = (
        languages.Relax.axpy("chosen::relax"),
        Target("cpu_avx2").runs_on(Target.of(torch.device("cpu"))),
    )
    builds += [relax.build(x, x, arch=arch) for arch in (CPUS if has_avx2 else CPUS[:1])]
    tto.save(path := tmp_path / "ops.tto", builds, for_cpp=True)
    (source := tmp_path / "driver.cc").write_text(DRIVER)
    options = ["-shared", "-fPIC", "-DMAJOR=8", "-DMINOR=6", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["c++", *options, source, "-o", tmp_path / "libcuda.so.1"], check=True)
    code = f"""{LOAD.format(shim)}
    print(load("{path}"), open("/proc/self/maps").read())
    assert torch.ops.chosen.relax(x := torch.ones(100_001), x).eq(3).all()
    """
    output = processes.run_with_torch_alone(
        code, LD_LIBRARY_PATH=tmp_path, ATEN_CPU_CAPABILITY="avx2" if has_avx2 else "default"
    )
    with zipfile.ZipFile(path) as archive:
        variants = [v for op in json.loads(archive.read("manifest.json"))["ops"] for v in op["variants"]]
    assert output.startswith("chosen::cuda chosen::cute chosen::relax ")
    assert {v["facts"]["arch"] for v in variants if v["library"][:16] in output} == {
        "sm_80",
        "sm_86",
        *CPUS[: 1 + has_avx2],
    }


def test_the_command_finds_the_header(capsys):
    assert main(["include-dir"]) == 0
    assert Path(capsys.readouterr().out.strip(), "torch_tvm_ops.h").is_file()
