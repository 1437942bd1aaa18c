"""Files that earlier releases wrote, from tests/data, open and run."""

import pickle
import platform
import re
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.traced import assert_like_eager

import torch_tvm_ops as tto
from torch_tvm_ops.builder import locate, runtime
from torch_tvm_ops.deploy import manifest

DATA = Path(__file__).parents[1] / "data"
RELEASES = sorted(bundle.parent for bundle in DATA.glob("*/ops.tto"))
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundles hold x86-64 code")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, monkeypatch):
    monkeypatch.setattr(runtime, "_offered", [])
    tto.load(request.param / "ops.tto")
    return request.param


@pytest.fixture
def device(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the bundles are for sm_90")
    return device


@pytest.mark.parametrize("shape", [(64, 64), (3, 37)], ids=["as built", "general"])
def test_a_relax_op_and_its_gradient(release, device, shape):
    a, b = (torch.randn(size, device=device, requires_grad=True) for size in (shape, shape[1]))
    ours, theirs = torch.ops.released.gate(a, b), F.softmax(F.silu(a) * b, -1)
    torch.testing.assert_close(ours, theirs)
    weights = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(y, (a, b), weights) for y in (ours, theirs)))


def test_a_relax_op_trains_under_inductor(release, device):
    a, b = (torch.randn(size, device=device, requires_grad=True) for size in ((3, 37), 37))
    compiled = torch.compile(lambda a, b: torch.ops.released.gate(a, b), fullgraph=True)
    results, weights = (compiled(a, b), F.softmax(F.silu(a) * b, -1)), torch.randn_like(a)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, (a, b), weights)) for y in results))


def test_a_mutating_tir_op(release, device):
    state = torch.tensor([8.0, 16.0], device=device)
    torch.ops.released.decay(torch.tensor([[2.0, 1.0], [4.0, 3.0]], device=device), state)
    assert state.tolist() == [4, 9]


def test_a_cuda_op(release, device):
    x = torch.arange(1000.0, device=device)
    if device == "cuda":
        assert torch.equal(torch.ops.released.axpy(x, x), 3 * x)
    else:
        with pytest.raises(tto.CallError, match="It has: sm_90"):
            torch.ops.released.axpy(x, x)


def test_an_open_op(release, device):
    if not (release / "open.tto").exists():
        pytest.skip("that release had none")
    square = tto.load(release / "open.tto")["square"]
    for shape, dtype in (((37,), torch.float32), ((3, 5), torch.float64)):
        x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
        torch.testing.assert_close((square(x), *torch.autograd.grad(square(x).sum(), x)), (x * x, 2 * x))


@pytest.mark.parametrize("bundle", sorted(DATA.glob("*/traced.tto")), ids=lambda bundle: bundle.parent.name)
def test_a_traced_op(bundle, device):
    op = tto.load(bundle)["shifted"]
    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 7), (7, 3)))
    assert_like_eager(
        lambda x, w: op(x, [w], 2),
        lambda x, w: [F.gelu(x @ w / 4, approximate="tanh").T, x.sort().values],
        x,
        w,
    )


@pytest.mark.parametrize("bundle", sorted(DATA.glob("*/expressions.tto")), ids=lambda path: path.parent.name)
def test_a_shape_that_follows_the_gpu(bundle, device):
    count = torch.cuda.get_device_properties().multi_processor_count if device == "cuda" else 1
    op, x = tto.load(bundle)["ramp"], torch.ones(3, dtype=torch.int32, device=device)
    assert op(x).tolist() == [*range(count + 4)] and op(x[:2]).tolist() == [*range(count)]


@pytest.mark.parametrize("bundle", sorted(DATA.glob("*/tied.tto")), ids=lambda path: path.parent.name)
def test_a_function_on_tensors_runs_under_its_torch_alone(bundle, device):
    with zipfile.ZipFile(bundle) as archive:
        (build,) = manifest.read(archive.read("manifest.json")).tied_ops()
    if build == locate.torch_build():
        assert tto.load(bundle)["twice"](torch.ones(2, device=device)).tolist() == [2, 2]
    else:
        with pytest.raises(tto.BundleError, match=f"released::twice .* built with, {re.escape(build)}"):
            tto.load(bundle)


@pytest.mark.parametrize("bundle", sorted(DATA.glob("*/*.tto")), ids=lambda path: str(path.relative_to(DATA)))
def test_a_manifest_is_written_again_as_it_was_read(bundle):
    with zipfile.ZipFile(bundle) as archive:
        assert manifest.read(data := archive.read("manifest.json")).to_bytes() == data


def test_pickled_ops(release, device):
    ops, x = pickle.loads((release / "ops.pickle").read_bytes()), torch.ones(1, 4, device=device)
    assert ops["gate"](x, x[0]).tolist() == [[0.25] * 4]
    assert ops["add"](x, x).tolist() == [[2] * 4]
