"""The autograd node of a call: where it runs, what it saves, and that it acts like one of torch's."""

import gc
import sys
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import languages
from support.graphs import define, emit
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from tvm.relax import op as R

import torch_tvm_ops as tto
from torch_tvm_ops.builder import runtime

pytestmark = pytest.mark.usefixtures("quick_linker")
F64 = torch.float64
X, W = (("n", 40), F64), ((40, 48), F64)
ANY_SIZES = "(x: float64[n, k], w: float64[j, m]) -> float64[n, m]"


@pytest.fixture(scope="module")
def layer():
    return define("test::layer", lambda x, w: R.nn.gelu(R.matmul(x, w)), X, W)


def eager_layer(x, w):
    return F.gelu(x @ w)


def products_and_tanh(x):
    """The backward reads its first output."""
    return (products := emit(R.cumprod(x, 1))), R.tanh(products)


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, dtype=F64, requires_grad=True) for shape in shapes]


def gradients(function, inputs, **options):
    return torch.autograd.grad(function(*inputs).sin().sum(), inputs, **options)


def saved_by(function, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function(*args)
    return saved


def own_frames(work):
    """This package's functions that a warm `work` runs, on this thread and on autograd's."""
    frames = []
    with torch.autograd.set_multithreading_enabled(False):
        work()
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
        try:
            work()
        finally:
            sys.setprofile(None)
    return [code.co_name for code in frames if "torch_tvm_ops/" in code.co_filename]


def test_a_warm_forward_and_backward_never_enter_python(layer, device):
    inputs, op = leaves(device, (35, 40), (40, 48)), layer.overload
    assert own_frames(lambda: gradients(op, inputs)) == []
    assert own_frames(lambda: gradients(lambda w: op(inputs[0].detach(), w), inputs[1:])) == []
    torch.testing.assert_close(gradients(op, inputs), gradients(eager_layer, inputs))
    assert op(*inputs).grad_fn.name() == "test_layerBackward"


def test_a_registered_backward_runs_little_but_the_users_functions(device, name):
    op, x = tto.tvm_op(name, languages.square), torch.randn(4, device=device, requires_grad=True)
    op(x).sum().backward(inputs=[torch.ones((), requires_grad=True)])
    op.register_autograd(
        lambda ctx, grad: 2 * ctx.saved_tensors[0] * grad,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    overload = op.overload
    assert len(own_frames(lambda: gradients(overload, [x]))) <= 5
    torch.testing.assert_close(gradients(op, [x]), gradients(torch.square, [x]))


def test_the_backward_of_a_layer_runs_two_products(layer):
    inputs = leaves("cpu", (35, 40), (40, 48))
    loss = layer(*inputs).sum()
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        loss.backward()
    assert sum(event.name in ("aten::mm", "aten::bmm") for event in recording.events()) == 2


def test_only_what_the_backward_reads_is_saved(layer, device, name):
    x, w = leaves(device, (35, 40), (40, 48))
    assert [t.shape for t in saved_by(layer, x, w)] == [x.shape, w.shape, (35, 48)]
    assert [t.shape for t in saved_by(layer, x, w.detach())] == [w.shape, (35, 48)]
    shifted = define(name, lambda x, y, z: x * y + z, X, X, X)
    y, z = leaves(device, (35, 40), (35, 40))
    assert [t.data_ptr() for t in saved_by(shifted, x, y.detach(), z)] == [y.data_ptr()]

    spent = x * 2
    result, reference = shifted(spent, y.detach(), z), weakref.ref(spent)
    spent.zero_()
    del spent
    gc.collect()
    assert reference() is None
    torch.testing.assert_close(torch.autograd.grad(result.sum(), (x, z)), (2 * y, torch.ones_like(z)))


def test_saved_tensors_are_checked_and_freed(layer, device):
    x, w = leaves(device, (35, 40), (40, 48))
    loss = layer(changed := x * 1, w).sum()
    changed.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    loss = layer(x, w).sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    assert torch.equal(torch.autograd.grad(loss, x)[0], first[0])
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        torch.autograd.grad(loss, x)


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_a_result_that_is_saved_may_still_be_changed_in_place(backend, device, name):
    op, (x,) = define(name, products_and_tanh, X), leaves(device, (3, 40))
    outputs = []
    saved = saved_by(lambda: outputs.extend(op(x)))
    assert outputs[0].data_ptr() in [tensor.data_ptr() for tensor in saved]

    products, result = (torch.compile(lambda x: op(x), backend=backend, fullgraph=True) if backend else op)(x)
    expected = gradients(lambda x: x.cumprod(1) * 2 + x.cumprod(1).tanh(), [x])
    torch.testing.assert_close(gradients(lambda _: products.mul_(2) + result, [x]), expected)


def test_a_changed_result_spoils_no_later_derivative(name):
    op, (x,) = define(name, products_and_tanh, X), leaves("cpu", (3, 40))
    (expected,) = torch.autograd.grad(x.cumprod(1).tanh().sum(), x, create_graph=True)

    products, result = op(x)
    (first,) = torch.autograd.grad(result.sum(), x, create_graph=True)
    products.mul_(2)
    torch.testing.assert_close(*(torch.autograd.grad(g.square().sum(), x) for g in (first, expected)))

    products, result = op(x)
    products.mul_(2)
    define(name, lambda x: (R.exp(x), R.sin(x)), X)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], expected)


def test_a_sparse_gradient_is_made_dense(layer):
    inputs, rows = leaves("cpu", (35, 40), (40, 48)), torch.tensor([0, 3, 0])
    found = gradients(lambda *args: F.embedding(rows, layer(*args), sparse=True), inputs)
    torch.testing.assert_close(found, gradients(lambda *args: eager_layer(*args)[rows], inputs))


def test_hooks_and_checkpoints(layer, device):
    inputs = leaves(device, (35, 40), (40, 48))
    expected = gradients(eager_layer, inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous(), lambda t: t.mT):
        torch.testing.assert_close(gradients(layer, inputs), expected)
    with torch.autograd.graph.save_on_cpu():
        torch.testing.assert_close(gradients(layer, inputs), expected)
    for is_reentrant in (False, True):
        copies = [t.detach().requires_grad_() for t in inputs]
        checkpoint(layer, *copies, use_reentrant=is_reentrant).sin().sum().backward()
        torch.testing.assert_close([t.grad for t in copies], list(expected))


def test_a_dispatch_mode_sees_the_op_under_its_own_name(layer):
    inputs = leaves("cpu", (35, 40), (40, 48))
    expected = gradients(layer, inputs)
    with FlopCounterMode(display=False, custom_mapping={torch.ops.test.layer: lambda *_, **__: 7}) as counter:
        torch.testing.assert_close(gradients(layer, inputs), expected)
    assert counter.get_total_flops() == 7
    contexts = partial(create_selective_checkpoint_contexts, [layer.overload])
    selective = partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(gradients(selective, inputs), expected)


def test_python_records_what_a_runtime_without_the_node_declines(monkeypatch, name):
    told = []
    monkeypatch.setattr(runtime.NativeOp, "derive_gradient", lambda *args: told.append(args))
    op, inputs = define(name, lambda x, w: R.nn.gelu(R.matmul(x, w)), X, W), leaves("cpu", (35, 40), (40, 48))
    for _ in range(2):
        torch.testing.assert_close(gradients(op, inputs), gradients(eager_layer, inputs))
    assert len(told) == 1 and len(saved_by(op, *inputs)) == 3


def test_a_wrong_call_names_the_op_while_it_saves(name):
    op = define(
        name, lambda x, w: R.tanh(R.matmul(x, w)), (("n", "k"), F64), (("j", "m"), F64), signature=ANY_SIZES
    )
    op(*leaves("cpu", (35, 40), (40, 48)))
    with pytest.raises(RuntimeError, match=f"^{name}"):
        op(*leaves("cpu", (35, 40), (41, 48)))


def test_anomaly_mode_names_the_op_and_the_forwards_line(layer):
    x, w = leaves("cpu", (35, 40), (40, 48))
    with pytest.warns(UserWarning) as seen, torch.autograd.detect_anomaly():
        result = layer(x, w)
        with pytest.raises(RuntimeError, match="'test_layerBackward' returned nan"):
            result.backward(torch.full_like(result, torch.nan))
    assert "result = layer(x, w)" in str(seen[-1].message)


def test_higher_derivatives_pass_through_what_is_saved(layer, device):
    inputs = leaves(device, (35, 40), (40, 48))

    def penalty(function):
        return lambda *args: sum(g.square().sum() for g in gradients(function, args, create_graph=True)).log()

    torch.testing.assert_close(gradients(penalty(layer), inputs), gradients(penalty(eager_layer), inputs))


def test_compiled_autograd(layer, device):
    graphs = []

    def compiler(graph):
        graphs.append(graph)
        return torch.compile(graph, backend="aot_eager", fullgraph=True)

    for rows in (35, 36, 37):
        inputs = leaves(device, (rows, 40), (40, 48))
        loss = layer(*inputs).sin().sum()
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()
        torch.testing.assert_close([t.grad for t in inputs], list(gradients(eager_layer, inputs)))
    assert 1 <= len(graphs) <= 2


def test_an_exported_program_names_only_the_op_itself(layer):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.randn(40, 48, dtype=F64))

        def forward(self, x):
            return layer(x, self.w)

    exported = torch.export.export(Model(), (torch.randn(35, 40, dtype=F64),))
    for program in (exported, exported.run_decompositions()):
        assert [n.target for n in program.graph.nodes if n.op == "call_function"] == [layer.overload]


def test_sorting_is_not_repeated_and_any_name_may_be_an_arguments(device, name):
    text = """
    @R.function
    def f(out1: R.Tensor(("n", "saved0"), "float64"), grad_out: R.Tensor(("n", "saved0"), "float64")):
        return R.sort(out1) * grad_out
    """
    op, inputs = tto.tvm_op(name, text), leaves(device, (3, 9), (3, 9))
    torch.testing.assert_close(gradients(op, inputs), gradients(lambda x, y: x.sort()[0] * y, inputs))
    loss = op(*inputs).sum()
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        loss.backward()
    assert not [event for event in recording.events() if "sort" in event.name and "aten" in event.name]


def test_what_is_saved_serves_every_form_of_an_operator(gpu_code, name):
    """On the GPU a small product becomes loops, and a top-k of short rows stays in the row's kernel."""

    def routed(x, w):
        return emit(R.topk(R.tanh(R.matmul(x, w)), 2))[0]

    op = define(name, routed, (("b", "n", "k"), torch.float32), (("b", "k", "m"), torch.float32))
    for n, k, m in ((3, 4, 4), (40, 50, 60)):
        inputs = [torch.randn(2, *s, device=gpu_code).div(k).requires_grad_() for s in ((n, k), (k, m))]
        expected = gradients(lambda x, w: (x @ w).tanh().topk(2)[0], inputs)
        torch.testing.assert_close(gradients(op, inputs), expected)
