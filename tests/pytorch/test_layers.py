"""The back end traces and builds a layer once, however often a model repeats it."""

import copy
import gc
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from support.traced import assert_same
from torch import nn
from torch.autograd import forward_ad

from torch_tvm_ops.pytorch.traced import repetition
from torch_tvm_ops.pytorch.traced.backend import compile_graph

pytestmark = pytest.mark.usefixtures("quick_linker")
DEPTH, CPU = 3, [torch.profiler.ProfilerActivity.CPU]


@pytest.fixture
def short_layers(monkeypatch):
    monkeypatch.setattr(repetition, "MIN_LAYER_NODES", 2)
    monkeypatch.setattr(repetition, "MIN_SPARED_NODES", 2)


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(8, 8), nn.Linear(8, 8), function
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        return self.function(self, x)


class Model(nn.Module):
    """`step(layer, x)` stands between the layers, and `layer(self, x)` in each."""

    def __init__(self, layer, step=lambda layer, x: layer(x)):
        super().__init__()
        self.start, self.step = nn.Linear(8, 8), step
        self.layers = nn.ModuleList(Layer(layer) for _ in range(DEPTH))

    def forward(self, x):
        x = self.start(x)
        for layer in self.layers:
            x = self.step(layer, x)
        return x


def residual(layer, x):
    return x + layer.second(layer.first(x).tanh())


def repeated_calls(model, *inputs, tolerance=1e-4, **options):
    """Compares with eager. Gives how often each op ran for the last input, of those that ran more than once."""
    stock, compiled = copy.deepcopy(model), torch.compile(model, backend=compile_graph, **options)

    def run(function, module, x):
        torch.manual_seed(1)
        y, weights = function(x), [w for w in module.parameters() if w.requires_grad]
        grads = torch.autograd.grad(y.sin().sum(), weights, allow_unused=True) if y.requires_grad else ()
        return y, grads, list(module.buffers())

    for x in inputs:
        with torch.profiler.profile(activities=CPU) as recording:
            gc.collect()
            ours = run(compiled, model, x)
        assert_same(ours, run(stock, stock, x), strides=False, atol=tolerance, rtol=tolerance)
    return repeated_in(recording)


def repeated_in(recording):
    counts = Counter(e.name for e in recording.events() if e.name.startswith("torch_tvm_ops::graph"))
    return [count for count in counts.values() if count > 1]


def twice(device, *shape):
    """The first call builds, which calls an op again."""
    return [torch.randn(shape or (2, 5, 8), device=device) for _ in range(2)]


def test_a_transformer_trains_with_one_op_for_its_layers_and_one_for_their_backwards(device):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.up, self.down = nn.Linear(16, 48), nn.Linear(16, 32), nn.Linear(32, 16)

        def forward(self, x):
            h = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
            q, k, v = self.qkv(h).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
            return x + self.down(F.gelu(self.up(x)))

    model = nn.Sequential(nn.Linear(16, 16), *(Block() for _ in range(10))).to(device)
    assert repeated_calls(model, *twice(device, 2, 6, 16), tolerance=2e-3) == [10, 10]


@pytest.mark.usefixtures("short_layers")
class TestShortLayers:
    def test_inference(self, device):
        with torch.no_grad():
            assert repeated_calls(Model(residual).to(device), *twice(device)) == [DEPTH]

    def test_changing_sizes(self, device):
        def layer(self, x):
            return self.first(torch.cat([x, x[:1]]))[1:].softmax(0) * x.shape[0]

        inputs = [torch.randn(rows, 8, device=device) for rows in (4, 7, 20, 20)]
        assert repeated_calls(Model(layer).to(device), *inputs) == [DEPTH, DEPTH]

    def test_each_call_draws_its_own_numbers(self, device):
        model = Model(lambda self, x: self.first(x) * torch.rand_like(x), lambda f, x: f(x) - 2 * f(x))
        assert repeated_calls(model.to(device), *twice(device)) == [2 * DEPTH] * 2

    def test_autocast(self, device):
        class Mixed(Model):
            def forward(self, x):
                with torch.autocast(x.device.type, torch.bfloat16):
                    return super().forward(x).float()

        assert repeated_calls(Mixed(residual).to(device), *twice(device), tolerance=0.1) == [DEPTH, DEPTH]

    def test_layers_that_differ_in_a_constant_or_a_frozen_weight_stay_apart(self):
        model = Model(lambda self, x: residual(self, x) * self.scale)
        model.layers.extend(copy.deepcopy(model.layers))
        for layer, scale in zip(model.layers, (0.5, 0.5, 0.75, 0.5, 0.5, 0.5), strict=True):
            layer.scale = scale
        model.layers[4].first.requires_grad_(False)
        assert repeated_calls(model, *twice("cpu"), dynamic=False) == [4, 4]

    def test_a_mode_that_changes_between_layers(self):
        def step(layer, x):
            with torch.no_grad():
                shift = layer(x)
            return layer(x) + shift

        assert not repeated_calls(Model(residual, step), *twice("cpu"))

    def test_an_input_and_an_output_that_are_written_to_later(self):
        def step(layer, x):
            y = layer(x)
            return y.mul_(0.5).view(-1).add_(1).view_as(y) + x.mul_(3)

        model = Model(lambda self, x: self.second((x + 1).sin()), step)
        assert repeated_calls(model, *twice("cpu")) == [DEPTH, DEPTH]

    def test_a_transposed_gradient_and_an_output_that_has_none(self, device):
        def step(layer, x):
            y, order = layer(x)
            return y.gather(0, order).T

        model = Model(lambda self, x: (F.group_norm(self.first(x), 2), x.argsort(0)), step).to(device)
        assert len(repeated_calls(model, *twice(device, 8, 8), tolerance=1e-3)) >= 2

    def test_an_output_that_gets_no_gradient_gives_its_weights_none(self):
        def step(layer, x):
            y, gate = layer(x)
            return y * gate.detach()

        assert not repeated_calls(Model(lambda self, x: (self.first(x), self.second(x)), step), *twice("cpu"))

    def test_caches_that_grow_together_and_then_apart(self):
        class Attending(nn.Linear):
            def forward(self, x, cache):
                return super().forward(x) + (x @ cache.T).softmax(-1) @ cache

        def decode(x, caches):
            for layer, cache in zip(layers, caches, strict=True):
                x = layer(x, cache)
            return x

        layers, compiled = (
            [Attending(8, 8) for _ in range(DEPTH)],
            torch.compile(decode, backend=compile_graph),
        )
        for lengths in ((4, 4, 4), (5, 5, 5), (9, 9, 9), (3, 6, 2)):
            x, caches = torch.randn(1, 8), [torch.randn(n, 8) for n in lengths]
            with torch.no_grad(), torch.profiler.profile(activities=CPU) as recording:
                assert_same(compiled(x, caches), decode(x, caches))
            assert lengths != (9, 9, 9) or repeated_in(recording) == [DEPTH]

    def test_an_operand_whose_value_torch_knows(self):
        class Indexed(nn.Linear):
            def forward(self, x, row):
                return super().forward(x).tanh() + self.weight[row]

        def run(x):
            for row in range(DEPTH):
                x = layer(x, torch.tensor(row))
            return x

        layer, x = Indexed(8, 8), torch.randn(5, 8)
        assert_same(torch.compile(run, backend=compile_graph, fullgraph=True)(x), run(x))

    @pytest.mark.skipif(
        not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="Dynamo breaks the graph"
    )
    def test_a_gradient_penalty(self):
        class Penalty(Model):
            def forward(self, x):
                (slope,) = torch.autograd.grad(super().forward(x).sum(), self.start.bias, create_graph=True)
                return slope.square()

        with torch._dynamo.config.patch(trace_autograd_ops=True):
            assert not repeated_calls(Penalty(residual), *twice("cpu"), tolerance=2e-3, fullgraph=True)

    def test_a_tangent(self):
        def slope(x):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent

        model, x = Model(residual), torch.randn(5, 8)
        with torch.no_grad():
            assert_same(torch.compile(slope, backend=compile_graph)(x), slope(x))

    def test_a_weight_that_moves_to_an_odd_address(self):
        model, x = Model(lambda self, x: self.first(x) * self.second.bias), torch.randn(5, 8)
        compiled = torch.compile(model, backend=compile_graph)
        for _ in range(2):
            with torch.no_grad():
                assert_same(compiled(x), model(x))
            model.layers[1].second.bias.data = torch.randn(9)[1:]
            gc.collect()

    @pytest.mark.parametrize(
        "layer",
        [
            lambda self, x: (self.total.add_(x.detach().sum((0, 1))), residual(self, x))[1],
            lambda self, x: x.add_(self.first(self.total).tanh()),
            lambda self, x: x.sin().cos() * self.first.bias,
            lambda self, x: self.first(x) * x[x > 0].mean(),
        ],
        ids=["mutates a buffer", "returns its argument", "has no product", "has a size from data"],
    )
    def test_what_is_traced_in_place(self, layer):
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            assert not repeated_calls(Model(layer), *twice("cpu"), fullgraph=True)
