"""Tensors that torch negates, conjugates or zeroes by a flag, and not in their memory."""

import pytest
import torch
from support import processes
from support.traced import assert_like_eager, assert_same, of_tensors
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import torch_tvm_ops as tto
from torch_tvm_ops.pytorch.traced.entry import compile_graph

pytestmark = pytest.mark.usefixtures("quick_linker")

LAZY = {
    "negated": lambda x: torch.complex(x, x).conj().imag,
    "negated and dense": lambda x: x._neg_view(),
    "zero": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
}


def square(x):
    return x * x


@pytest.mark.parametrize("lazy", LAZY.values(), ids=LAZY)
@pytest.mark.parametrize("is_back_end", [False, True], ids=["op", "back end"])
def test_a_gradient(name, device, lazy, is_back_end):
    ours = torch.compile(square, backend=compile_graph) if is_back_end else of_tensors(name, square)
    x, seed = torch.randn(5, device=device, requires_grad=True), torch.randn(5, device=device)
    for each in (lazy(seed), seed, lazy(seed)):  # Neither's build may serve the other wrongly.
        assert_same(*(torch.autograd.grad(f(x), x, each) for f in (ours, square)), strides=False)


def test_a_conjugated_gradient(name, device):
    op, x = of_tensors(name, square), torch.randn(5, dtype=torch.cfloat, device=device, requires_grad=True)
    for seed in (x.detach().conj(), x.detach()):
        assert_same(*(torch.autograd.grad(f(x), x, seed) for f in (op, square)))


@pytest.mark.filterwarnings("error:the tvm_ops back end")
@pytest.mark.parametrize(
    ("function", "lazy"),
    [
        (lambda z: (z.conj() * z, z.imag * 2, z.T), torch.conj),
        (lambda z: z * z.real, lambda z: z.conj()._neg_view()),
        (lambda x: x.as_strided((2,), (2,)) * 2, lambda z: z.conj().imag),
        (lambda z: z * z.exp(), torch.clone),
    ],
    ids=["conjugated", "both", "negated", "saved for the backward"],
)
def test_an_input_of_the_back_end(device, function, lazy):
    ours = torch.compile(function, backend=compile_graph)
    z = torch.randn(2, 3, dtype=torch.cfloat, device=device, requires_grad=True)
    assert_like_eager(lambda z: ours(lazy(z)), lambda z: function(lazy(z)), z)


def test_the_back_end_leaves_the_mutation_of_one_to_eager():
    def function(z):
        return z.mul_(2j).abs(), z

    ours, z = torch.compile(function, backend=compile_graph), torch.randn(5, dtype=torch.cfloat)
    with pytest.warns(UserWarning, match="mutates a tensor that is conjugated or negated lazily"):
        assert_same(*(f(z.clone().conj()) for f in (ours, function)))


def test_an_operator_that_makes_its_own_under_a_dispatch_mode(name, device):
    def inverse(z):
        return torch.linalg.pinv(z)

    z = torch.eye(3, 4, device=device) + torch.randn(3, 4, dtype=torch.cfloat, device=device) / 8
    with FlopCounterMode(display=False):
        counted = of_tensors(name, inverse)(z)
    for result in (counted, torch.compile(inverse, backend=compile_graph)(z)):
        assert_same(result, inverse(z), strides=False)


def test_the_first_call_of_a_process_with_a_strided_one_among_optional_tensors(tmp_path):
    code = """
@tto.torch_op("doubled")
def doubled(tensors: list[torch.Tensor | None]) -> torch.Tensor:
    return tensors[0] * 2

x = torch.randn(5, dtype=torch.cfloat).conj().imag
torch.testing.assert_close(doubled([x, None]), x * 2)
print("same")
"""
    assert processes.run(code, tmp_path) == "same"


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("lazy", LAZY.values(), ids=LAZY)
def test_an_argument_alone_and_among_optional_tensors(name, device, lazy, needs_gradient):
    def function(x: Tensor, others: list[Tensor | None]) -> Tensor:
        return x.exp() * others[0] + others[0]

    op, plain = tto.torch_op(name, function), torch.randn(5, device=device, requires_grad=needs_gradient)
    for x, other in ((plain, lazy(plain)), (lazy(plain), plain), (plain, plain)):
        x, other = (each.detach().requires_grad_(needs_gradient) for each in (x, other))
        results = [f(x, [other, None]) for f in (op, function)]
        assert_same(*results, strides=False)
        if needs_gradient:
            assert_same(*(torch.autograd.grad(y.sum(), (x, other)) for y in results), strides=False)


def accumulate(y: Tensor, x: Tensor) -> None:
    x.add_(y)


def accumulate_and_double(y: Tensor, x: Tensor) -> Tensor:
    return x.add_(y) * 2


def accumulate_in_a_list(y: Tensor, x: list[Tensor | None]) -> None:
    x[0].add_(y)


@pytest.mark.parametrize("lazy", LAZY.values(), ids=LAZY)
@pytest.mark.parametrize("function", [accumulate, accumulate_and_double, accumulate_in_a_list])
def test_one_cannot_be_mutated(name, function, lazy):
    op, y, x = tto.torch_op(name, function, mutates_args=["x"]), torch.ones(3), lazy(torch.ones(3))
    before = x.clone()
    with pytest.raises(tto.CallError, match="'x' is mutated, but it is negated, conjugated or zero lazily"):
        op(y, [x, None] if function is accumulate_in_a_list else x)
    assert x.clone().equal(before)
