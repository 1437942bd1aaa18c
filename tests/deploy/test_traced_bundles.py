import json
import zipfile

import pytest
import torch
from support import processes
from support.traced import assert_like_eager
from torch import Tensor

import torch_tvm_ops as tto


def layer(
    x: Tensor, weights: list[Tensor], scale: float = 2.0, *, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    return [(x @ weights[0] + weights[1]).tanh().T.to(dtype) * scale, x.sort().values]


def inputs(device, rows):
    x, *weights = (
        torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, 4), (4, 3), (3,))
    )
    return x, weights


def test_a_traced_op_runs_and_trains_from_a_bundle_with_no_compiler(tmp_path, device):
    op, (x, weights) = tto.torch_op("test::bundled_layer", layer), inputs("cpu", 5)
    arch = "cpu" if device == "cpu" else "sm_{}{}".format(*torch.cuda.get_device_capability())
    tto.save(tmp_path / "ops.tto", [op.build(x, weights, arch=arch), op.build(x[:1], weights, arch=arch)])
    code = f"""
    from support.traced import assert_like_eager
    from test_traced_bundles import inputs, layer
    ops = tto.load({str(tmp_path / "ops.tto")!r})
    (op,) = ops.values()
    for rows in (7, 1):
        x, weights = inputs({device!r}, rows)
        assert_like_eager(op, layer, x, weights, 0.5)
    sums = [sum(y.sum() for y in f(x.detach(), weights)[:1]) for f in (op, layer)]
    torch.testing.assert_close(*(torch.autograd.grad(total, weights) for total in sums))
    x = torch.randn(4, 6, device={device!r}).T
    torch.testing.assert_close(op(x, weights), layer(x, weights))
    print("tvm" in sys.modules, "torch._dynamo" in sys.modules)
    """
    assert processes.run(code, tmp_path, TORCH_TVM_OPS_CACHE_DIR=tmp_path / "empty", PATH="") == "False False"


def test_a_loaded_op_is_saved_again_and_says_what_it_lacks(tmp_path, name):
    x, weights = inputs("cpu", 5)
    tto.save(tmp_path / "a", tto.torch_op(name, layer).build(x, weights))
    tto.save(tmp_path / "b", tto.load(tmp_path / "a")[name].build(x, weights))
    op = tto.load(tmp_path / "b")[name]
    assert_like_eager(op, layer, *inputs("cpu", 3))
    many = torch.randn(2, 5, 4)
    torch.testing.assert_close(*(torch.vmap(f, (0, None))(many, weights) for f in (op, layer)))
    with pytest.raises(tto.CallError, match=r"no trace for these arguments.*x_0 >= 2"):
        op(x[:1], weights)
    with zipfile.ZipFile(tmp_path / "b") as good, zipfile.ZipFile(tmp_path / "c", "w") as bad:
        manifest = json.loads(good.read("manifest.json"))
        assert manifest["version"] == 1.2
        manifest["traced_ops"][0]["traces"][0]["signature"]["groups"] = [3]
        for member in good.namelist():
            bad.writestr(member, json.dumps(manifest) if member == "manifest.json" else good.read(member))
    with pytest.raises(tto.BundleError, match="groups is malformed"):
        tto.load(tmp_path / "c")


def test_a_bundle_for_the_gpu_is_built_without_one(tmp_path, name):
    tto.save(tmp_path / "a", tto.torch_op(name, layer).build(*inputs("meta", 50), arch="sm_90"))
    with zipfile.ZipFile(tmp_path / "a") as bundle:
        ops = json.loads(bundle.read("manifest.json"))["traced_ops"]
    assert len(ops) == 3 and {trace["signature"]["device"] for op in ops for trace in op["traces"]} == {
        "cuda"
    }


@pytest.mark.filterwarnings("error:.*no gradient")
def test_each_device_has_its_own_gradient(tmp_path, name):
    def function(x: Tensor) -> Tensor:
        return x + torch.arange(x.shape[0], device=x.device) * x

    op, x = tto.torch_op(name, function), torch.empty(4, device="meta")
    tto.save(tmp_path / "ops.tto", [op.build(x, arch=arch) for arch in ("cpu", "sm_90")])
    assert len({split.backward for split in op.recipe.splits}) == 2
