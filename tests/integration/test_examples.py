"""The kernels in examples/: built for sm_90 everywhere, and run where there is a GPU."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from support import traced
from support.binaries import gpu_kernels

import torch_tvm_ops as tto
from torch_tvm_ops.builder import locate

needs_nvcc = pytest.mark.skipif(locate.nvcc() is None, reason="needs nvcc")
NORMS = [(8, torch.float32), (4096, torch.bfloat16), (5120, torch.float16), (32768, torch.bfloat16)]
TRANSPOSES = [((8, 8), torch.float32), ((1000, 2056), torch.float32), ((72, 200), torch.bfloat16)]


def example(module, *needs):
    """A missing package skips the test. An example that cannot be imported fails it."""
    for package in needs:
        pytest.importorskip(package)
    return importlib.import_module(f"examples.{module}")


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def build_with_kernel(kernel, op, *inputs):
    """The build for sm_90, which must have machine code for a kernel with this in its name."""
    build = op.build(*inputs, arch="sm_90")
    assert b"sm_90" in build.path.read_bytes() and any(kernel in name for name in gpu_kernels(build))
    return build


@needs_nvcc
def test_cub_reduction_builds():
    build_with_kernel("DeviceReduce", example("cub_reduction").arg_max, meta(1001, 999, dtype=torch.float32))


@pytest.mark.gpu
@needs_nvcc
def test_cub_reduction():
    op, x = example("cub_reduction").arg_max, torch.randn(1001, 999, device="cuda")
    assert op(x) == tuple(x.flatten().max(0))
    tto.check(op, lambda x: tuple(x.flatten().max(0)), x)


@pytest.mark.parametrize(("d", "dtype"), NORMS)
def test_residual_rms_norm_builds(d, dtype):
    op = example("residual_rms_norm").residual_rms_norm
    x, residual, weight = (meta(*shape, dtype=dtype) for shape in ((2, 3, d), (2, 3, d), (d,)))
    for shift in (None, weight):
        build_with_kernel("rms_norm", op, x, residual, weight, shift)


@pytest.mark.gpu
@pytest.mark.parametrize(("d", "dtype"), NORMS)
def test_residual_rms_norm(d, dtype):
    op = example("residual_rms_norm").residual_rms_norm
    x, residual, (weight, bias) = (
        torch.randn(shape, device="cuda").to(dtype) for shape in ((2, 3, d), (2, 3, d), (2, d))
    )

    def reference(x, residual, weight, bias):
        residual.copy_(residual.double() + x + (0 if bias is None else bias))
        return F.rms_norm(residual, weight.shape, weight, 1e-6)

    for shift in (None, bias):
        tto.check(op, reference, x, residual, weight, shift, large=False)


def test_kv_cache_write_builds():
    inputs = (meta(3, 9, 16, 80).transpose(1, 2), meta(3, 3, 9, 80)[:, 2], meta(3, dtype=torch.int64))
    build_with_kernel("write_cache", example("kv_cache_write").write_cache, *inputs)


@pytest.mark.gpu
def test_kv_cache_write():
    op = example("kv_cache_write").write_cache
    cache = torch.zeros(2, 3, 9, 16, 80, device="cuda").half()
    qkv, at = torch.randn(3, 3, 9, 80, device="cuda").half(), torch.tensor([15, -1, 4], device="cuda")
    expected = torch.zeros_like(cache)
    expected[1, 0, :, 15], expected[1, 2, :, 4] = qkv[0, 2], qkv[2, 2]

    def write(cache, qkv, at):
        op(cache[1].transpose(1, 2), qkv[:, 2], at)

    torch.compile(write, fullgraph=True)(cache, qkv, at)
    assert torch.equal(cache, expected)
    cache.zero_()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    write(cache, qkv, at)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert torch.equal(cache, expected)


@pytest.mark.parametrize(("shape", "dtype"), TRANSPOSES)
def test_cute_tma_transpose_builds(shape, dtype):
    op = example("cute_tma_transpose", "cutlass").transpose
    assert "cp.async.bulk.tensor" in build_with_kernel("kernel", op, meta(*shape, dtype=dtype)).source


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dtype"), TRANSPOSES)
def test_cute_tma_transpose(shape, dtype):
    op, x = example("cute_tma_transpose", "cutlass").transpose, torch.randn(shape, device="cuda").to(dtype)
    assert torch.equal(op(x), x.T)
    tto.check(op, torch.t, x, large=False)


def test_triton_matmul_builds():
    op = example("triton_matmul", "triton").matmul
    assert "mma" in build_with_kernel("matmul", op, meta(2, 150, 512), meta(1000, 512).T).source


@pytest.mark.gpu
def test_triton_matmul():
    op = example("triton_matmul", "triton").matmul
    x, weight = torch.randn(2, 150, 512, device="cuda").half(), torch.randn(1000, 512, device="cuda").half()
    tto.check(op, torch.matmul, x, weight.T, large=False)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    op(x, weight.T)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


def test_pretrained_llama_has_the_same_logits_and_gradients():
    llama = example("llama_ops", "transformers")
    try:
        stock = llama.transformers.AutoModelForCausalLM.from_pretrained(llama.MODEL, dtype=torch.float32)
    except OSError:
        pytest.skip("the model hub cannot be reached")
    tokens, ours = torch.randint(1000, (2, 9)), llama.with_our_ops(stock)
    outputs = [model(tokens, labels=tokens) for model in (ours, stock)]
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits, atol=1e-3, rtol=1e-3)
    (outputs[0].loss + outputs[1].loss).backward()
    for own, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        assert (own.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm()


def test_a_decoder_layer_as_one_op(device):
    ours, model = example("decoder_layer"), example("llama_ops", "transformers").random_model(layers=1).model
    stock, x = model.layers[0].to(device), torch.randn(2, 9, 576, device=device, requires_grad=True)
    cos, sin = model.rotary_emb.to(device)(x, torch.arange(9, device=device)[None])
    weights, seed = ours.weights_of(stock), torch.randn_like(x)
    results = ours.decoder_layer(x, weights, cos[0], sin[0]), stock(x, position_embeddings=(cos, sin))
    found = [(y, torch.autograd.grad(y, (x, *weights), seed)) for y in results]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_adamw_as_one_op(device):
    adamw = example("adamw")
    ours = [torch.randn(shape, device=device) for shape in ((5, 8), (5,), (16, 3))]
    theirs = [param.clone() for param in ours]
    optimizers = adamw.AdamW(ours), torch.optim.AdamW(theirs)
    for lr in (0.1, 0.05, 0.01):
        optimizers[0].settings["lr"] = optimizers[1].param_groups[0]["lr"] = lr
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
    assert len([m for m in adamw.adamw.recipe.members if m.signature.arrangement.device_type == device]) == 1
    assert traced.steps(adamw.adamw, ours, ours, ours, ours, 1) == ["launch"] * 3
