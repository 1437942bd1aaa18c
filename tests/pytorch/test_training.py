"""Gradients, torch.func, autocast and export."""

import pytest
import torch
import torch.nn.functional as F
from support import languages, libtorch, processes
from support.graphs import define
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from tvm.relax import op as R

import torch_tvm_ops as tto

F64 = torch.float64


class Calls(TorchDispatchMode):
    """Records this package's ops."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.seen += [(func, result)] if func.namespace != "aten" else []
        return result


def leaves(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def rms_norm(x, w):
    return F.rms_norm(x, w.shape, w, 1e-5)


def with_backward(op, factor=2):
    op.register_autograd(
        lambda ctx, grad: factor * ctx.saved_tensors[0] * grad,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return op


@pytest.mark.parametrize("compiled", [False, True])
def test_a_parameter_goes_forward_and_backward_raises_with_no_gradient(compiled, device, name):
    op, weight = tto.tvm_op(name, languages.square), torch.nn.Parameter(torch.full((3,), 2.0, device=device))
    call = torch.compile(lambda x: op(x) + 1, fullgraph=True) if compiled else lambda x: op(x) + 1
    with torch.no_grad():
        assert call(weight).tolist() == [5] * 3
    result = call(weight)
    assert result.tolist() == [5] * 3
    with pytest.raises(RuntimeError, match=f"{name} has no gradient.*register_autograd"):
        result.sum().backward()


def test_mutation_and_gradients(device, name):
    op, (x,) = languages.Tir.accumulate(name), leaves(device, 3)
    with pytest.raises(tto.CallError, match="'total' is mutated, but it requires grad"):
        op(x, torch.ones(3, device=device))
    op(total := torch.zeros(3, device=device), x)
    with pytest.raises(RuntimeError, match="no gradient for writing 'total'"):
        total.sum().backward()
    saved = x * (factor := torch.ones(3, device=device))
    op(factor, factor.clone())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
    with torch.no_grad():
        op(x, torch.ones(3, device=device))


def test_a_registered_gradient(device, name):
    op, (x,) = with_backward(tto.tvm_op(name, languages.square)), leaves(device, 5)
    torch.library.opcheck(op.overload, (x,))
    torch.testing.assert_close(
        torch.func.grad(lambda x: torch.func.grad(lambda x: op(x).sum())(x).sum())(x), torch.full_like(x, 2)
    )
    for forward_mode in (lambda: torch.func.jvp(op, (x,), (x,)), lambda: torch.func.jacfwd(op)(x)):
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            forward_mode()


@pytest.mark.gpu
@pytest.mark.parametrize("language", languages.HANDWRITTEN, ids=lambda language: language.__name__)
def test_rules_for_handwritten_kernels(language, name):
    op, (x, y) = language.axpy(name), leaves("cuda", (4, 8), (4, 8))
    op.register_autograd(
        lambda ctx, grad: (ctx.a * grad, grad, None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "a", inputs[2]),
    )
    op.register_vmap(lambda info, dims, x, y, a: (op(x, y, a), 0))
    op.register_autocast("cuda", torch.float16)
    torch.library.opcheck(op.overload, (x, y, 3.0))
    with torch.autocast("cuda"):
        result = torch.vmap(op)(x, y)
    result.sum().backward()
    assert result.dtype == torch.float16 and (x.grad == 2).all() and (y.grad == 1).all()


def test_a_derived_gradient_under_opcheck_compile_and_checkpoint(device, name):
    op, (x, w) = tto.tvm_op(name, languages.rms_norm), leaves(device, (6, 16), 16)
    torch.library.opcheck(op.overload, (x, w))
    expected = torch.autograd.grad(rms_norm(x, w).sin().sum(), (x, w))
    compiled = torch.compile(lambda x, w: op(x, w), fullgraph=True, dynamic=True)
    for call in (op, compiled, lambda *args: checkpoint(op, *args, use_reentrant=False)):
        torch.testing.assert_close(torch.autograd.grad(call(x, w).sin().sum(), (x, w)), expected)


def test_only_the_gradients_asked_for_are_computed(name):
    op, (x, w) = tto.tvm_op(name, languages.rms_norm), leaves("cpu", (6, 16), 16)
    result = op(x.detach(), w)
    with Calls() as calls:
        result.sum().backward()
    assert [gradient.shape for _, gradient in calls.seen] == [w.shape]


def test_double_backward_and_torch_func(device, name):
    op = define(name, lambda x, w: R.nn.silu(R.nn.rms_norm(x, w)), (("n", "d"), F64), (("d",), F64))
    x, w = leaves(device, (3, 4), 4, dtype=F64)
    assert torch.autograd.gradgradcheck(op, (x, w))
    for transform in (
        lambda f: torch.func.grad(lambda *args: f(*args).sum(), (0, 1))(x, w),
        lambda f: torch.func.vjp(f, x, w)[1](x),
        lambda f: torch.func.jacrev(f, (0, 1))(x, w),
        lambda f: torch.vmap(torch.func.grad(lambda w, x: f(x[None], w).sum()), (None, 0))(w, x),
    ):
        torch.testing.assert_close(transform(op), transform(lambda x, w: F.silu(rms_norm(x, w))))


def test_products_with_zeros_and_tied_maxima_follow_torch(name):
    op = define(
        name,
        lambda x: R.prod(x, 1) + R.sum(R.cumprod(x, 1), 1) + R.max(x, 1) + R.sum(R.nn.relu(x), 1),
        (("n", "d"), F64),
    )
    x = torch.tensor([[2, 0, 3, 3], [0, 1, 0, 2], [1, 2, 2, 0.5]], dtype=F64, requires_grad=True)
    theirs = x.prod(1) + x.cumprod(1).sum(1) + x.amax(1) + x.relu().sum(1)
    torch.testing.assert_close(torch.autograd.grad(op(x).sum(), x), torch.autograd.grad(theirs.sum(), x))


def test_an_operator_with_no_rule_raises_at_backward_by_name(name):
    text = """
    @R.function
    def f(x: R.Tensor((4,), "float32")):
        return R.call_dps_packed("square", (x,), R.Tensor((4,), "float32")) + x
    """
    op, (x,) = (
        tto.tvm_op(name, text, externs={"square": tto.tvm_op(f"{name}_inner", languages.square)}),
        leaves("cpu", 4),
    )
    with pytest.raises(RuntimeError, match=r"no rule for R\.call_dps_packed\(square\)"):
        op(x).sum().backward()


@pytest.mark.parametrize(
    ("in_dims", "launches"), [((0, None), 1), ((2, None), 1), ((0, 0), 5), ((None, 1), 5)]
)
def test_vmap_is_one_call_where_slices_are_proved_independent(in_dims, launches, device, name):
    op = tto.tvm_op(name, languages.rms_norm)
    shapes = [
        [*shape[:dim], 5, *shape[dim:]] if dim is not None else shape
        for shape, dim in zip(((3, 8), (8,)), in_dims, strict=True)
    ]
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    with Calls() as calls:
        result = torch.vmap(op, in_dims)(*inputs)
    torch.testing.assert_close(
        result, torch.vmap(lambda x, w: x * (x.square().mean(1, True) + 1e-5).rsqrt() * w, in_dims)(*inputs)
    )
    assert len(calls.seen) == launches


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: R.cumsum(x, 0), lambda x: x.cumsum(0)),
        (lambda x: x - R.mean(x, 0), lambda x: x - x.mean(0)),
        (lambda x: R.flip(x, 0), lambda x: x.flip(0)),
        (R.tril, torch.tril),
        (lambda x: x * R.astype(R.size(x), "float32"), lambda x: x * x.numel()),
        (lambda x: R.matmul(R.matmul(x, R.permute_dims(x)), x), lambda x: x @ x.T @ x),
        (lambda x: R.sort(x, 0), lambda x: x.sort(0)[0]),
    ],
)
def test_vmap_does_not_fold_a_dimension_that_is_not_a_batch(ours, theirs, name):
    x = torch.randn(2, 3, 4)
    torch.testing.assert_close(
        torch.vmap(define(name, ours, (("n", 4), torch.float32)))(x),
        torch.stack([theirs(each) for each in x]),
    )


def test_vmap_with_leading_dimensions_and_mutation(name):
    x, total = torch.randn(4, 2, 3), torch.zeros(2, 4, 3)
    assert torch.equal(torch.vmap(tto.vector_add, (0, None))(x, x[0]), x + x[0])
    op = languages.Tir.accumulate(name)
    torch.vmap(lambda total, x: op(total, x) or x, (1, 0))(total, x)
    assert torch.equal(total, x.transpose(0, 1))


def test_autocast(name):
    op = languages.Tir.axpy(name)
    op.register_autocast("cpu", torch.bfloat16)
    product = define(f"{name}_product", lambda x: R.matmul(x, x), ((2, 2), torch.float32))
    with torch.autocast("cpu"):
        assert op(torch.ones(2), torch.ones(2, dtype=torch.float16)).dtype == torch.bfloat16
        assert product(torch.ones(2, 2)).dtype == torch.float32
    assert op(torch.ones(2), torch.ones(2)).dtype == torch.float32


def test_a_changed_backward_is_never_stale(name, tmp_path):
    code = """
    from support import languages
    from test_training import with_backward
    op, x = with_backward(tto.tvm_op("stale", languages.square), {factor}), torch.ones(4, requires_grad=True)
    compiled = torch.compile(lambda x: torch.ops.tvm.stale(x).sum())
    print(torch.autograd.grad(compiled(x), x)[0][0].item())
    with_backward(op, 5)
    print(torch.autograd.grad(compiled(x), x)[0][0].item())
    derived = tto.tvm_op("derived", languages.rms_norm)
    torch.compile(lambda x: derived(x[None], x).sum())(x).backward()
    print(round(x.grad[0].item()))
    """
    outputs = [
        processes.run_preloaded(
            code.format(factor=factor), tmp_path, TORCHINDUCTOR_CACHE_DIR=tmp_path / "inductor"
        )
        for factor in (2, 3, 3)
    ]
    assert outputs == ["2.0\n5.0\n1", "3.0\n5.0\n1", "3.0\n5.0\n1"]


def test_export_and_aot_inductor_from_a_bundle(device, name, tmp_path):
    """The package holds the code of the fused op, so that one need not be loaded."""
    op, fused = tto.tvm_op(name, languages.rms_norm, fuse=False), languages.Relax.axpy(f"{name}_fused")

    class Model(torch.nn.Module):
        def forward(self, x, w):
            y = op(x + 1, w)
            return fused(y, y, 1.0)

    x, w = torch.randn(4, 8, device=device), torch.randn(8, device=device)
    exported = torch.export.export(Model(), (x, w), dynamic_shapes=({0: torch.export.Dim("n")}, None))
    torch.testing.assert_close(exported.module()(x[:3], w), 2 * rms_norm(x[:3] + 1, w))

    package = torch._inductor.aoti_compile_and_package(
        exported, package_path=str(tmp_path / "model.pt2"), inductor_configs=libtorch.QUICKLY
    )
    tto.save(tmp_path / "ops.tto", [op.build(x, w)])
    code = f"""
    tto.load("{tmp_path / "ops.tto"}")
    x, w = torch.ones(9, 8, device="{device}"), torch.ones(8, device="{device}")
    print(round(torch._inductor.aoti_load_package("{package}")(x, w).sum().item()), "tvm" in sys.modules)
    """
    assert processes.run(code, tmp_path) == "144 False"


def test_a_specialised_dimension_trains_under_dynamic_shapes(name):
    op, (x, w) = tto.tvm_op(name, languages.rms_norm, specialize="d"), leaves("cpu", (6, 16), 16)
    compiled = torch.compile(lambda x, w: op(x, w), fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(x, w).sum(), (x, w)) for f in (compiled, rms_norm)))
