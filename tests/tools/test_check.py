"""`check` on the CPU: each kind of fault is found, and right ops pass."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import languages
from torch import Tensor

import torch_tvm_ops as tto
from torch_tvm_ops.builder import recipe
from torch_tvm_ops.tools import large

pytestmark = pytest.mark.usefixtures("quick_linker")
LOOP = """
@T.prim_func
def main(x: T.Buffer(("n",), "{dtype}"), y: T.Buffer(("n",), "{dtype}")):
    n = T.int32()
    for i in range({count}):
        {statement}
"""
COPY = 'T.call_extern("int32", "memmove", {}, {}, T.int64({}))'


def loop(name, statement, count="n", dtype="float32", **options):
    text = LOOP.format(statement=statement, count=count, dtype=dtype)
    return tto.tvm_op(name, text, signature=f"(x: {dtype}[n]) -> {dtype}[n]", **options)


def copy(to, source, size=4):
    """One element, through pointers that no bounds check sees."""
    return COPY.format(*(f"T.address_of({place})" for place in (to, source)), size)


def failure(op, reference, *args, **options):
    with pytest.raises(AssertionError) as caught:
        tto.check(op, reference, *args, **options)
    return str(caught.value)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_missing_tail(name, dtype):
    """For integers the right answer is -1, which is also the first poison."""
    op = loop(name, copy("y[i]", "x[i]"), count="T.max(n // 8 * 8, T.min(n, 20))", dtype=dtype)
    message = failure(op, torch.clone, -torch.ones(64, dtype=getattr(torch, dtype)))
    assert (
        f"(x={dtype}[21])" in message
        and "1 of 21 element(s), the first at [20], are never written" in message
    )


def test_a_write_past_the_end(name):
    op = loop(name, copy("y[i]", "x[i]"), count="T.ceildiv(n, 4) * 4")
    message = failure(op, torch.clone, torch.randn(64))
    assert "(x=float32[1])" in message and "3 element(s) past the end of the output" in message


def test_a_write_past_a_temporary_in_a_torch_op(name):
    inner = loop(f"{name}_inner", copy("y[i]", "x[i]"), count="T.ceildiv(n, 4) * 4")

    def outer(x: Tensor) -> Tensor:
        return inner(x).cumsum(0)

    message = failure(tto.torch_op(name, outer), lambda x: x.cumsum(0), torch.randn(8))
    assert "past the end of a temporary, float32[1]" in message


def test_an_undeclared_mutation(name):
    op = loop(name, f"{copy('y[i]', 'x[i]')}; {copy('x[i]', 'y[0]')}")
    x = torch.randn(16)
    before = x.clone()
    message = failure(op, torch.clone, x)
    assert "(x=float32[2])" in message and "writes argument 'x', which is not in mutates_args" in message
    assert torch.equal(x, before)


def test_a_wrong_registered_gradient(name):
    op, x = tto.tvm_op(name, languages.square), torch.randn(16)

    def register(backward):
        op.register_autograd(
            backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
        )

    register(lambda ctx, grad: grad * ctx.saved_tensors[0] * 2.01)
    message = failure(op, torch.square, x)
    assert "(x=float32[1])" in message and "in the gradient of 'x'" in message
    register(lambda ctx, grad: None)
    assert "in the gradient of 'x'" in failure(op, torch.square, x.clone().requires_grad_())
    register(lambda ctx, grad: grad * ctx.saved_tensors[0] * 2)
    assert tto.check(op, torch.square, x).gradients == ("x",)


def test_what_only_opcheck_finds(name):
    op = tto.tvm_op(name, languages.square)
    op.register_autograd(
        lambda ctx, grad: torch.from_numpy(grad.numpy() * ctx.x.detach().numpy() * 2),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0]),
    )
    assert "test_aot_dispatch_dynamic" in failure(op, torch.square, torch.randn(16))


def test_a_missing_gradient_fails_only_if_an_example_asks_for_it(name):
    op, x = loop(name, copy("y[i]", "x[i]")), torch.randn(16)
    assert "has no gradient" in str(tto.check(op, torch.clone, x))
    assert "has no gradient" in failure(op, torch.clone, x.requires_grad_())
    assert "is float32[0] on cpu, but the reference's is float64[0]" in failure(op, Tensor.double, x)
    assert "returns 1 tensor(s), but the reference returns 2" in failure(op, lambda x: (x, x), x)
    assert "pass rtol and atol" in failure(op, lambda x: x * 1.0003, x.detach())
    assert tto.check(op, lambda x: x * 1.0003, x.detach(), rtol=1e-3).calls


def test_a_strided_argument_that_is_read_as_dense(name):
    text = """
    @T.prim_func
    def main(a: T.handle, y: T.Buffer(("n",), "float32")):
        n, step = T.int32(), T.int32()
        x = T.match_buffer(a, (n,), "float32", strides=(step,))
        T.call_extern("int32", "memmove", y.data, x.data, 4 * n)
    """
    op = tto.tvm_op(name, text, signature="(x: strided[float32[n]]) -> float32[n]")
    message = failure(op, torch.clone, torch.randn(16))
    assert "(x=float32[2] with strides (2,))" in message and "A read outside an argument" in message


def test_a_position_that_overflows(name, monkeypatch):
    """As on the GPU, but with 16 bits for 32."""
    monkeypatch.setattr(large, "LIMIT", 2**15)
    monkeypatch.setattr(large, "MAX_SECONDS", math.inf)
    monkeypatch.setattr(large, "room", lambda device: 2**30)
    statement = copy('y[T.Cast("int64", T.Cast("int16", i))]', "x[i]")
    op, x = loop(name, statement), torch.randn(64)
    message = failure(op, torch.clone, x)
    assert "(x=float32[32856])" in message and "overflows 32 bits" in message
    assert "counting from position 32745 of axis 0" in message and "the first at [23], are never" in message
    assert "2^31" not in str(tto.check(op, torch.clone, x, large=False))
    assert "does not admit" in str(tto.check(loop(name, statement, requires="n < 32768"), torch.clone, x))
    assert "float32[32856]" in tto.check(tto.vector_add, torch.add, x, x).calls[-1]
    monkeypatch.setattr(large, "MAX_SECONDS", 0)
    assert "would take over" in str(tto.check(tto.vector_add, torch.add, x, x))
    monkeypatch.setattr(large, "room", lambda device: 2**10)
    assert "half of the free memory" in str(tto.check(tto.vector_add, torch.add, x, x))


def test_a_mutating_op_leaves_the_caller_as_it_was(name):
    op, total, x = languages.Tir.accumulate(name), torch.randn(3, 8), torch.randn(3, 8, requires_grad=True)
    before, builds = total.clone(), recipe.builds_made.copy()
    states = torch.get_rng_state(), random.getstate()
    with torch.inference_mode():
        calls = tto.check(op, Tensor.add_, total, x).calls
    assert torch.equal(total, before) and total._version == 0 and x.grad is None
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert recipe.builds_made == builds
    for part in ("[0, 8]", "[3, 0]", "[3, 37]", "[7, 13] with strides (1, 7)", "[7, 13] at offset 1"):
        assert any(f"total=float32{part}" in call for call in calls), part
    assert "in argument 'total'" in failure(op, Tensor.sub_, total, x)


def test_an_open_op_in_half_precision(name):
    text = "@R.function\ndef main(x: R.Tensor): return R.nn.softmax(x)"
    op, x = tto.tvm_op(name, text), 4 * torch.randn(5, 300, dtype=torch.bfloat16)
    assert tto.check(op, lambda x: x.softmax(-1), x).gradients == ("x",)
    assert "wrong" in failure(op, lambda x: (x * 1.1).softmax(-1), x)


def test_an_op_from_a_bundle(name, tmp_path):
    x, w = torch.randn(4, 8), torch.randn(8)
    tto.save(tmp_path / "ops.tto", tto.tvm_op(name, languages.rms_norm).build(x, w))
    op = tto.load(tmp_path / "ops.tto")[name]
    coverage = tto.check(op, lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), x, w)
    assert coverage.gradients == ("x", "w") and len(coverage.calls) > 10


def test_a_torch_op_with_lists_optionals_and_indices(name):
    def lookup(tables: list[Tensor], rows: Tensor, bias: Tensor | None = None, *, scale: float = 1) -> Tensor:
        assert rows.shape[0] > 1 and tables[0].shape[0] == 9
        return (tables[0][rows] + tables[1][rows]) * scale

    tables, rows = [torch.randint(99, (9,), dtype=torch.int16) for _ in range(2)], torch.tensor([8, 0, 8, 3])
    calls = tto.check(tto.torch_op(name, lookup), lookup, tables, rows, scale=0.5).calls
    assert any("tables=[int16[9], int16[9]], rows=int64[37], bias=None, scale=0.5" in call for call in calls)


def test_sizes_are_rounded_to_what_a_torch_op_takes(name):
    def flip(x: Tensor) -> Tensor:
        assert x.shape[0] % 4 == 0 and x.shape[0] > 100 and x.is_contiguous()
        return ~x

    coverage = tto.check(tto.torch_op(name, flip), torch.logical_not, torch.rand(128) < 0.5)
    assert any("bool[148]" in call for call in coverage.calls) and "that the op refuses" in str(coverage)


def test_bad_input():
    x = torch.randn(3)
    with pytest.raises(TypeError, match="check takes an Op"):
        tto.check(torch.add, torch.add, x, x)
    with pytest.raises(TypeError, match="a PyTorch function as its second argument"):
        tto.check(tto.vector_add, x, x, x)
    with pytest.raises(TypeError, match="the reference returned None"):
        tto.check(tto.vector_add, lambda x, y: None, x, x)
    with pytest.raises(ValueError, match="rtol and atol"):
        tto.check(tto.vector_add, torch.add, x, x, rtol=-1)
    with pytest.raises(tto.CallError, match="argument 'y' has shape"):
        tto.check(tto.vector_add, torch.add, x, x[:2])
    with pytest.raises(tto.CallError, match="on the CPU or on CUDA"):
        tto.check(tto.vector_add, torch.add, x.to("meta"), x.to("meta"))
