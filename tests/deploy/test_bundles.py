"""save and load."""

import contextlib
import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import languages, processes
from support.graphs import define
from tvm.relax import op as R

import torch_tvm_ops as tto
from torch_tvm_ops.builder import runtime
from torch_tvm_ops.deploy import manifest
from torch_tvm_ops.pytorch.op import registry
from torch_tvm_ops.spec import expr

VERSION_1 = Path(__file__).parents[1] / "data/manifest_v1.json"
LOADED = 'print([m for m in ("tvm", "tvm_ffi", "cutlass", "triton", "sympy") if m in sys.modules], "libtvm_compiler" in open("/proc/self/maps").read())'


@pytest.fixture(autouse=True)
def _forget_offered_runtimes(monkeypatch):
    monkeypatch.setattr(runtime, "_offered", [])


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path, x = tmp_path_factory.mktemp("bundle") / "ops.tto", torch.empty(4, 64, device="meta")
    norm, axpy = tto.tvm_op("bundled::norm", languages.rms_norm), languages.Tir.axpy("bundled::axpy")
    text = '@R.function\ndef f(x: R.Tensor((2,), "float32")):\n    return R.call_dps_packed("axpy", (x, x), R.Tensor((2,), "float32"))'
    outer = tto.tvm_op("bundled::outer", text, externs={"axpy": axpy})
    builds = [norm.build(x, x[0], arch=arch) for arch in ("cpu", "sm_80", "sm_90")]
    tto.save(path, [*builds, outer.build(x[0, :2], arch="cpu")])
    return path


def rewritten(bundle, path, change):
    with zipfile.ZipFile(bundle) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members["manifest.json"])
    change(document, members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(document)}).items():
            archive.writestr(name, data)
    return path


def test_a_bundle_runs_with_no_compiler_and_an_empty_cache(bundle, tmp_path):
    code = f"""
    ops = tto.load("{bundle}")
    x, w = torch.randn(3, 37, requires_grad=True), torch.randn(37)
    ours, theirs = torch.ops.bundled.norm(x, w), torch.nn.functional.rms_norm(x, (37,), w, 1e-5)
    for a, b in ((ours, theirs), (torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs))):
        assert a.shape == b.shape and torch.allclose(a, b, rtol=1.3e-6, atol=1e-5)
    print(sorted(ops), ops["outer"](torch.ones(2)).tolist())
    {LOADED}
    """
    output = processes.run(code, tmp_path, PATH="", TORCH_TVM_OPS_CACHE_DIR=tmp_path / "cache")
    assert output == "['bundled::axpy', 'bundled::norm', 'bundled::outer'] [3.0, 3.0]\n[] False"


def test_checking_sizes_imports_nothing_slow(name, tmp_path):
    requires = ["not n == 3", "max(n, 2) > min(n, 1) or next_pow2(n) == ceildiv(n, 2)"]
    op = define(name, R.negative, (("n",), torch.float32), requires=requires)
    tto.save(path := tmp_path / "ops.tto", op.build(torch.ones(4)))
    code = f"""
    print(tto.load("{path}")["{name}"](torch.ones(1)).item())
    {LOADED}
    """
    assert processes.run(code, tmp_path) == "-1.0\n[] False"


def test_loaded_ops_outlive_the_cache_and_their_file(bundle, tmp_path):
    shutil.copy(bundle, copy := tmp_path / "copy.tto")
    code = f"""
    import os, shutil
    ops = tto.load("{copy}")
    os.remove("{copy}")
    shutil.rmtree("{tmp_path}/cache")
    y = ops["norm"](torch.ones(2, 4), w := torch.ones(4, requires_grad=True))
    shutil.rmtree("{tmp_path}/cache")
    y.sum().backward()
    print(y.round().tolist(), w.grad.round().tolist())
    """
    output = processes.run(code, tmp_path, PATH="", TORCH_TVM_OPS_CACHE_DIR=tmp_path / "cache")
    assert output == f"{[[1.0] * 4] * 2} {[2.0] * 4}"


def test_loaded_ops_compile_and_name_a_missing_variant(bundle):
    ops = tto.load(bundle)
    x = torch.ones(2, 5)
    torch.library.opcheck(ops["bundled::norm"].overload, (x, torch.ones(5, requires_grad=True)))
    assert (torch.compile(lambda x: torch.ops.bundled.axpy(x, x), fullgraph=True)(x) == 3).all()
    with pytest.raises(tto.CallError, match=r"no variant for cpu, F=float64.*It has: cpu, F=float32"):
        ops["axpy"](x.double(), x.double())


def test_every_language_from_a_bundle_that_was_built_with_no_gpu(device, tmp_path):
    pytest.importorskip("cutlass")
    path = tmp_path / "ops.tto"
    code = f"""
    from support import languages
    x = torch.empty(4096, device="meta")
    builds = [each.axpy("all::" + each.__name__).build(x, x, arch="sm_90") for each in languages.ALL]
    tto.save("{path}", [*builds, languages.Triton.accumulate("tuned").build(x, x, arch="sm_90")])
    """
    processes.run(code, tmp_path, CUDA_VISIBLE_DEVICES="")
    code = f"""
    ops = tto.load("{path}")
    for n in (4096, 77) if "{device}" == "cuda" else ():
        x = torch.ones(n, device="cuda")
        ops["tuned"](x, x.clone())
        assert all((op(x, x) == 6).all() for name, op in ops.items() if name.startswith("all::"))
    print(len(ops))
    {LOADED}
    """
    assert processes.run(code, tmp_path, PATH="", TORCH_TVM_OPS_CACHE_DIR=tmp_path / "cache") == "7\n[] False"


def test_under_another_torch_the_runtime_is_rebuilt_or_the_message_says_how(bundle, tmp_path):
    other = rewritten(
        bundle, tmp_path / "other.tto", lambda document, _: document["runtime"].update(key="other")
    )
    assert tto.load(other)["outer"](torch.ones(2)).tolist() == [3, 3] and not runtime._offered
    code = f"""
    try:
        tto.load("{other}")
    except tto.CompileError as error:
        print(error)
    """
    output = processes.run(code, tmp_path, PATH="", CXX="", TORCH_TVM_OPS_CACHE_DIR=tmp_path / "cache")
    assert "python -m torch_tvm_ops prebuild" in output


def _first(document):
    return document["ops"][0]["variants"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d, m: m.update({_first(d)["library"]: b"other"}), "fails its checksum"),
        (lambda d, m: m.pop(_first(d)["library"]), "is missing"),
        (lambda d, m: m.update({"../escape": b""}), "'../escape', a path that is not one of its own"),
        (lambda d, m: _first(d).update(library="/bin/sh"), "not inside the bundle"),
        (lambda d, m: d.update(version=2), "format version 2.*upgrade"),
        (lambda d, m: _first(d)["facts"].update(guards=["q > 1"]), "uses 'q'"),
        (lambda d, m: d["ops"][-1].update(signature=7), "signature is malformed"),
    ],
)
def test_a_bad_bundle_is_refused_and_changes_nothing(change, message, bundle, tmp_path):
    before = dict(registry)
    with pytest.raises(tto.BundleError, match=message):
        tto.load(rewritten(bundle, tmp_path / "bad.tto", change))
    assert registry == before


@settings(max_examples=150)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255), st.booleans())
def test_damage_anywhere_is_refused_or_harmless(bundle, where, flip, is_cut):
    data = bytearray(bundle.read_bytes())
    position = int(
        (where**4 if flip % 2 else 1 - where**4 / 100) * (len(data) - 1)
    )  # mostly the manifest and the index
    data[position] ^= flip
    (path := bundle.with_name("damaged.tto")).write_bytes(data[:position] if is_cut else data)
    with contextlib.suppress(tto.BundleError):
        assert tto.load(path)["outer"](torch.ones(2)).tolist() == [3, 3]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda v: st.lists(v, max_size=2) | st.dictionaries(st.text(max_size=3), v, max_size=2),
    max_leaves=3,
)


@settings(max_examples=500)
@given(st.lists(st.integers(0, 20), min_size=1, max_size=7), values)
def test_a_mangled_manifest_is_refused_or_read_faithfully(path, value):
    place = document = json.loads(VERSION_1.read_text())
    for step in path:
        keys = list(place) if isinstance(place, dict) else range(len(place))
        parent, key = place, keys[step % len(keys)]
        if not isinstance(place := parent[key], dict | list) or not place:
            break
    parent[key] = value
    with contextlib.suppress(tto.BundleError):
        assert json.loads(manifest.read(json.dumps(document).encode()).to_bytes()) == document


def test_the_version_1_manifest_is_read():
    (op,) = manifest.read(VERSION_1.read_bytes()).ops
    assert (op.name, str(op.read_signature())) == ("tvm::rms_norm", "(x: F[*n, d], w: F[d]) -> F[*n, d]")
    assert [(v.facts.arch, v.facts.dtypes, v.facts.general) for v in op.variants] == [
        ("sm_90", {"F": "bfloat16"}, flag) for flag in (False, True)
    ]
    assert op.gradients == ["x", "w"] and len(op.backward) == 2 and op.batch_dim == "n"


@pytest.mark.parametrize("part", ["variants", "backward"])
def test_a_later_expression_in_any_guard_needs_the_later_version(part):
    document = json.loads(VERSION_1.read_bytes())
    document["ops"][0][part][0]["facts"]["guards"].append("(n if d > 1 else d) > 0")
    assert manifest.read(json.dumps(document | {"version": 1.3}).encode()).version == 1.3


ANY_RANK = "@R.function\ndef f(x: R.Tensor):\n    return x * x"


@pytest.fixture(scope="module")
def open_bundles(tmp_path_factory):
    """Two of one op: for 1-d and 2-d float32, and for 0-d int64."""
    folder, op = tmp_path_factory.mktemp("open"), tto.tvm_op("bundled::open", ANY_RANK)
    tto.save(folder / "floats.tto", [op.build(torch.ones(4)), op.build(torch.ones(4, 4))])
    tto.save(folder / "ints.tto", op.build(torch.tensor(1)))
    return folder / "floats.tto", folder / "ints.tto"


def test_an_open_op_has_the_signatures_that_were_saved_and_they_add_up(open_bundles, tmp_path):
    op = tto.load(open_bundles[0])["open"]
    for x in (torch.randn(3, requires_grad=True), torch.randn(2, 5, requires_grad=True)):
        torch.testing.assert_close((op(x), *torch.autograd.grad(op(x).sum(), x)), (x * x, 2 * x))
    assert op.batch_dim(op.bind([x])) == "x_0"
    with pytest.raises(tto.CallError, match=r"0-d int64.*It has: \(x: 1-d float32\); \(x: 2-d float32\)"):
        op(torch.tensor(3))
    tto.load(open_bundles[1])
    assert op(torch.tensor(3)).item() == 9 and op(torch.full((1,), 2.0)).item() == 4
    tto.save(again := tmp_path / "again.tto", op.build(x))
    assert _document(again)["ops"] == [entry for path in open_bundles for entry in _document(path)["ops"]]


def _document(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("manifest.json"))


def test_only_a_bundle_with_an_open_op_needs_the_later_version(bundle, open_bundles):
    assert [_document(path)["version"] for path in (bundle, open_bundles[0])] == [1, 1.1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d, m: d.update(version=1), "version is malformed"),
        (lambda d, m: d["ops"].append(d["ops"][0]), "lists an op twice"),
        (lambda d, m: d["ops"][0].pop("open"), "lists an op twice"),
        (lambda d, m: d["ops"][0].update(fingerprint="other"), "not of one op"),
        (lambda d, m: _first(d)["facts"].update(novel=1), r"variants\[0\].facts .* has the field 'novel'"),
        (lambda d, m: _first(d)["facts"].pop("guards"), "lacks the field 'guards'"),
    ],
)
def test_a_bad_open_op_is_refused(change, message, open_bundles, tmp_path):
    with pytest.raises(tto.BundleError, match=message):
        tto.load(rewritten(open_bundles[0], tmp_path / "bad.tto", change))


def test_every_field_that_is_written_is_documented(bundle, open_bundles):
    def fields(value):
        if isinstance(value, dict):
            for field, part in value.items():
                yield field
                yield from () if field in ("dtypes", "specialized", "scratch") else fields(part)
        elif isinstance(value, list):
            for part in value:
                yield from fields(part)

    text = (Path(__file__).parents[2] / "docs/deployment.md").read_text().partition("## The format")[2]
    written = set(fields([_document(bundle), _document(open_bundles[0])]))
    assert "arguments" in written and not {field for field in written if f"`{field}`" not in text}


def test_a_failed_save_keeps_the_old_file(tmp_path):
    (path := tmp_path / "ops.tto").write_text("old")
    with pytest.raises(tto.BundleError, match="list of one or more Builds"):
        tto.save(path, [tto.vector_add])
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def _stored(path):
    with zipfile.ZipFile(path) as archive:
        return {op.name: op for op in manifest.read(archive.read("manifest.json")).ops}


def test_a_loaded_op_is_saved_again_whole(bundle, tmp_path):
    ops, x = tto.load(bundle), torch.ones(4, 2)
    tto.save(again := tmp_path / "again.tto", [ops["norm"].build(x, x[0]), ops["outer"].build(x[0])])
    assert _stored(again) == _stored(bundle)


def test_a_later_bundle_adds_to_the_backward_too(name, tmp_path):
    text = "@R.function\ndef f(x: R.Tensor((1,), F)):\n    return x * x"
    op, dtypes = tto.tvm_op(name, text, signature="(x: F[1]) -> F[1]"), (torch.float32, torch.float64)
    examples = [torch.full((1,), 3.0, dtype=dtype, requires_grad=True) for dtype in dtypes]
    for x in examples:
        tto.save(tmp_path / f"{x.dtype}.tto", op.build(x))
    for count, x in enumerate(examples, 1):
        tto.load(tmp_path / f"{x.dtype}.tto")
        assert [torch.autograd.grad(op(x), x)[0].item() for x in examples[:count]] == [6] * count


def test_a_build_keeps_the_definition_that_it_came_from(name, tmp_path):
    x, path = torch.full((1,), 3.0), tmp_path / "ops.tto"
    op = define(name, R.negative, (("n",), torch.float32))
    earlier = op.build(x)
    define(name, R.square, (("n",), torch.float32))
    with pytest.raises(tto.BundleError, match="two different definitions"):
        tto.save(path, [earlier, op.build(x)])
    tto.save(path, earlier)
    op.owner = __name__
    assert op(x).item() == 9 and tto.load(path)[name](x).item() == op(x).item() == -3


def test_bundles_from_before_and_after_an_edit_are_not_mixed(name, tmp_path):
    source, builds = tmp_path / "kernel.py", []
    for factor, dtypes in ((2, (torch.int32, torch.int64)), (3, (torch.int32,))):
        source.write_text(f'@R.function\ndef f(x: R.Tensor(("n",), F)):\n    return x * R.const({factor}, F)')
        op = tto.tvm_op(name, lambda F: source, signature="(x: F[n]) -> F[n]")
        builds.append([op.build(torch.ones(1, dtype=dtype)) for dtype in dtypes])
        tto.save(tmp_path / f"{factor}.tto", builds[-1])
    with pytest.raises(tto.BundleError, match="two different definitions"):
        tto.save(tmp_path / "both.tto", builds[0] + builds[1])
    tto.load(tmp_path / "2.tto")
    assert tto.load(tmp_path / "3.tto")[name](torch.ones(1, dtype=torch.int32)).item() == 3
    with pytest.raises(tto.CallError, match="no variant for cpu, F=int64"):
        op(torch.ones(1, dtype=torch.int64))


def test_an_op_with_no_general_variant_is_saved_for_its_example(name, tmp_path, monkeypatch):
    def needs_even_sizes(case):
        if not case.holds(expr.parse("n % 2 == 0")):
            raise tto.CompileError("cannot vectorize")
        return generate(case)

    op = tto.tvm_op(name, languages.square, requires="n < 99")
    generate = op.recipe.generate
    monkeypatch.setattr(op.recipe, "generate", needs_even_sizes)
    with pytest.warns(UserWarning, match="only for calls like its example.*cannot vectorize"):
        tto.save(tmp_path / "ops.tto", op.build(torch.ones(4)))
    assert tto.load(tmp_path / "ops.tto")[name](torch.ones(2)).tolist() == [1, 1]
    with pytest.raises(tto.CallError, match=r"no variant for cpu at these sizes. It has: cpu, .*n % 2"):
        op(torch.ones(3))
