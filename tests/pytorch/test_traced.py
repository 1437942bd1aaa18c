"""A traced op among torch's features, and the back end for torch.compile."""

import copy
import pickle
import sys
import tomllib
import warnings
from importlib.metadata import EntryPoint

import pytest
import torch
import torch.nn.functional as F
from support import processes
from support.traced import assert_like_eager, assert_same, of_tensors
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import torch_tvm_ops as tto
from torch_tvm_ops.pytorch.traced.backend import compile_graph

pytestmark = pytest.mark.usefixtures("quick_linker")


def gated(x: Tensor, weights: list[Tensor], scale: float = 0.5, *, dim: int = -1) -> tuple[Tensor, Tensor]:
    h = (x @ weights[0]).tanh() * weights[1] * scale
    return h.softmax(dim), h.argmax(dim)


@pytest.fixture(scope="module")
def op():
    return tto.torch_op("test::gated", gated)


def inputs(device, rows=5, dtype=torch.float32):
    x, w, v = (
        torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
        for shape in ((rows, 4), (4, 6), (6,))
    )
    return x, [w, v]


def test_a_warm_forward_and_backward_never_enter_python(op, device):
    x, weights = inputs(device)
    assert_like_eager(op, gated, x, weights)
    seed, entered = torch.randn(5, 6, device=device), []
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code.co_filename))
    try:
        with torch.autograd.set_multithreading_enabled(False):
            torch.ops.test.gated(x, weights, 0.25)[0].backward(seed)
    finally:
        sys.setprofile(None)
    assert entered and not [file for file in entered if "torch_tvm_ops" in file]


def test_second_derivatives(op, device):
    x, weights = inputs(device, 2, torch.float64)
    assert torch.autograd.gradgradcheck(lambda x, *w: op(x, w)[0], (x, *weights), fast_mode=True)


def test_a_functions_own_backward_is_the_gradient_at_every_order(name, device):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].square()

    def function(x, unused):
        return Scaled.apply(x) * x.detach(), x.sqrt(), x.detach() + 1

    op, x = of_tensors(name, function), torch.tensor([0.0, 1.3, 2.6], device=device, requires_grad=True)
    found = []
    for each in (op, function):
        first, _, constant = each(x, unused := torch.ones_like(x, requires_grad=True))
        slope, none = torch.autograd.grad(first.sum(), (x, unused), create_graph=True, allow_unused=True)
        assert (
            none is None and not constant.requires_grad
        )  # The unused root's infinite slope does not show either.
        found.append((slope, torch.autograd.grad(slope.sum(), x)))
    assert_same(*found)


def test_an_unused_output_leaves_the_backward_with_the_forwards_values(name):
    scale = [2.0]
    op = of_tensors(name, lambda x, w: (x * torch.rand_like(x) * scale[0], x.sqrt() * w))
    x, w = (torch.tensor([1.0, 0.0, 1.0], requires_grad=True) for _ in range(2))
    with torch.autograd.set_detect_anomaly(True):
        used, _ = op(x, w)
    scale[0] = 5.0
    used.sum().backward()
    assert_same([x.grad * x, w.grad], [used, None])


def test_transforms_see_a_random_ops_draws(name):
    op, x = of_tensors(name, lambda x: x * torch.rand_like(x)), torch.ones(64, requires_grad=True)
    a, b = torch.compile(
        lambda x: (op.op([x])[0], checkpoint(op.op, [x], use_reentrant=False)[0]), backend="aot_eager"
    )(x)
    assert not torch.equal(a, b) and torch.equal(torch.autograd.grad(b.sum(), x)[0], b)
    rows = torch.vmap(lambda zero: zero + op(x.detach())[0], randomness="different")(torch.zeros(2))
    assert not torch.equal(*rows)


def test_vmap_keeps_a_registered_backward(name):
    op, x = of_tensors(name, torch.round), torch.randn(2, 3, requires_grad=True)
    op.op.register_autograd(lambda ctx, grads: (grads,))
    assert_same(torch.autograd.grad(torch.vmap(op)(x)[0].sum(), x), torch.ones(2, 3), strides=False)


def test_it_saves_products_and_computes_cheap_steps_again(name):
    op, saved = of_tensors(name, lambda x, w, b: F.gelu(x @ w).sigmoid() + b), []
    x, w, b = (torch.randn(shape, requires_grad=True) for shape in ((3, 4), (4, 5), (5,)))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t.shape), t)[1], lambda t: t):
        op(x, w, b)
    assert saved == [(3, 4), (4, 5), (3, 5)]


def test_an_output_may_be_changed_before_the_backward(name):
    op, x = of_tensors(name, lambda x: x.cumsum(0).exp()), torch.randn(4, requires_grad=True)
    ours, theirs = (torch.autograd.grad(y.mul_(2).sum(), x) for y in (op(x)[0], x.cumsum(0).exp().clone()))
    assert_same(ours, theirs)


def test_a_first_call_under_any_mode(name, device):
    x = torch.randn(4, 4, device=device, requires_grad=True)
    with torch.inference_mode(), torch.autocast(device):
        assert_same(of_tensors(name, lambda x: x @ x)(x), (x.double() @ x.double()).float())
    op = of_tensors(name, lambda x: (x @ x).sin())
    assert_like_eager(lambda x: checkpoint(op, x, use_reentrant=False), lambda x: (x @ x).sin(), x)


def test_registered_rules(name, device):
    op, (x, weights) = tto.torch_op(name, gated), inputs(device)
    op(x, weights)

    def setup(ctx, inputs, keyword_only_inputs, output):
        ctx.scale = inputs[2] + keyword_only_inputs["dim"]

    def backward(ctx, grad, _):
        assert ctx.needs_input_grad == (False, [True, True], False, False)
        return None, [None, grad.sum(0) * ctx.scale], None

    op.register_autograd(backward, setup_context=setup)
    assert_same(torch.autograd.grad(op(x.detach(), weights, 3.0)[0].sum(), weights[1]), x.new_full((6,), 10))
    op.register_autocast(device, torch.bfloat16)
    with torch.autocast(device):
        assert op(x, weights, dim=0)[0].dtype == torch.bfloat16


def test_vmap_and_func(op, device):
    x, (w, v) = inputs(device)
    many = torch.randn(6, 3, device=device)

    def both(f):
        per_row = torch.vmap(torch.func.grad(lambda w, row: f(row, [w, v])[0][0]), (None, 0))(
            w.detach(), x.detach()
        )
        return torch.vmap(lambda v: f(x, [w, v], dim=0), 1)(many), per_row

    with torch.no_grad():
        assert_same(both(op), both(gated), strides=False)


def test_opcheck_export_and_pickle(op, device):
    x, weights = inputs(device)
    torch.library.opcheck(op.overload, (x, weights), {"dim": 0})
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x, weights: op(x, weights)})()
    shapes = {"x": {0: torch.export.Dim("rows")}, "weights": [None, None]}
    program = torch.export.export(module, (x, weights), dynamic_shapes=shapes)
    assert "test.gated" in program.graph_module.code
    assert_like_eager(program.module(), gated, *inputs(device, 9))
    assert pickle.loads(pickle.dumps(op)) is op


def test_under_torch_compile(op, has_gpu):
    def model(f):
        return lambda x, weights: f(x.cos(), weights)[0].T * 2

    compiled = torch.compile(
        model(op), fullgraph=True, dynamic=True, backend="inductor" if has_gpu else "aot_eager"
    )
    for rows in (5, 7):
        assert_like_eager(compiled, model(gated), *inputs("cuda" if has_gpu else "cpu", rows))


@pytest.mark.gpu
def test_cuda_graphs(op):
    x, weights = inputs("cuda")
    with torch.no_grad():
        op(x, weights)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = op(x, weights)
        x.normal_()
        graph.replay()
        assert_same(results, gated(x, weights))


@pytest.mark.gpu
def test_tuning(name):
    op, x = of_tensors(name, lambda x: x.softmax(-1).T, tune=True), torch.randn(512, 4096, device="cuda")
    assert_same(op(x), x.softmax(-1).T)
    assert "Tuning chose" in op.op.build([x]).explain()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        h = self.norm(self.linear(x)).relu()
        torch._dynamo.graph_break()
        return (h * h.shape[0]).flatten()[1:].chunk(2), x.T, h.shape[0] + 1


def test_the_back_end_with_dynamic_shapes_a_graph_break_and_buffers(device):
    model = Model().to(device)
    compiled, stock = torch.compile(model, backend=compile_graph, dynamic=True), copy.deepcopy(model)
    for rows in (5, 9):
        x, found = torch.randn(rows, 4, device=device), []
        for each in (compiled, stock):
            halves, view, number = each(x)
            assert view._base is x and number == rows + 1
            grads = torch.autograd.grad(halves[1].square().sum(), list(each.parameters()))
            found.append((halves, grads, list(each.buffers())))
        assert_same(*found, atol=1e-3, rtol=1e-3)


def test_the_back_end_with_one_piece_of_a_tensor_and_a_size_from_data():
    def function(x):
        low, high = (x @ x).chunk(2, -1)
        return (low @ x[:3] + high.sum()).unbind()[1], x[x > 0].sin().sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), warnings.catch_warnings():
        warnings.filterwarnings("error", "the tvm_ops")
        compiled = torch.compile(function, backend=compile_graph, fullgraph=True)
        assert_like_eager(compiled, function, torch.randn(6, 6, requires_grad=True), atol=1e-4, rtol=1e-4)


def test_the_back_end_with_an_operator_that_checks_its_result(device):
    def function(w):
        return torch.linalg.cholesky(w @ w.T - 1) + torch.linalg.inv(w)

    compiled, w = torch.compile(function, backend=compile_graph), torch.eye(4, device=device) * 3
    assert_like_eager(compiled, function, w.requires_grad_())
    if torch.__version__ >= "2.13":  # Before that, AOTAutograd drops the check.
        with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
            compiled((w / 3).detach().requires_grad_())


def test_the_back_end_draws_once_under_a_memory_budget(device):
    def function(x, w):
        for _ in range(4):
            x = x + F.dropout((x @ w).tanh()) @ w * torch.rand_like(x).bernoulli()
        return x

    x, w = torch.randn(5, 8, device=device), torch.randn(8, 8, device=device, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0.3):
        assert_like_eager(
            torch.compile(function, backend=compile_graph), function, x, w, atol=1e-2, rtol=1e-2
        )


def test_the_back_end_is_one_call_for_a_graph(device):
    compiled = torch.compile(lambda x: (x @ x).softmax(0).sin() + 1, backend=compile_graph)
    compiled(x := torch.randn(40, 40, device=device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recording:
        result = compiled(x)
    names = {event.name for event in recording.events()}
    assert any("torch_tvm_ops::graph" in name for name in names) and not names & {
        "aten::sin",
        "aten::_softmax",
    }
    assert_same(result, (x @ x).softmax(0).sin() + 1)


def test_the_package_declares_the_back_end():
    declared = tomllib.loads((processes.ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert EntryPoint("", declared["torch_dynamo_backends"]["tvm_ops"], "").load() is compile_graph


def test_the_back_end_names_what_it_does_not_take():
    x = torch.ones(2)
    for keywords, message in (
        ({"mode": "max-autotune"}, "mode='max-autotune'"),
        ({"options": {"a": 1}}, "option 'a'"),
    ):
        with pytest.raises(Exception, match=f"does not take.* {message}"):
            torch.compile(lambda x: x + 1, backend=compile_graph, **keywords)(x)
    with pytest.warns(UserWarning, match="leaves a graph to eager PyTorch, as it uses cond"):
        choose = torch.compile(
            lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), backend=compile_graph
        )
        assert_same(choose(x), x.sin())


def test_the_back_end_refuses_to_train_an_lstm_that_would_lack_its_workspace():
    lstm = torch.nn.LSTM(4, 4)
    with (
        torch._dynamo.config.patch(allow_rnn=True),
        pytest.raises(RuntimeError, match=r"leave .*allow_rnn off"),
    ):
        torch.compile(lambda x: lstm(x)[0], backend=compile_graph)(torch.randn(3, 2, 4))
