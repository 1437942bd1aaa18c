"""The parts of `check` that need no build: what counts as close, and the values of a relative."""

import ctypes

import pytest
import torch
import torch.nn.functional as F

from torch_tvm_ops.tools.calls import Layout
from torch_tvm_ops.tools.closeness import Expected, Tolerance
from torch_tvm_ops.tools.fence import Fence
from torch_tvm_ops.tools.resizing import resized


def difference(ours, reference, *args):
    values = {str(i): x for i, x in enumerate(args)}
    expected = Expected(lambda t: {"out": reference(*t.values())}, values, torch.device("cpu"), Tolerance())
    return expected.difference({"out": ours(*args)})


def serial_sum(x):
    return torch.from_numpy(x.float().numpy().cumsum(-1)[..., -1:]).squeeze(-1).to(x.dtype)


def rounding_layer_norm(x):
    centered = x - x.mean(-1, keepdim=True)
    return centered * (centered.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_is_no_fault(dtype):
    x, w = torch.randn(64, 512).to(dtype), torch.randn(512, 16).to(dtype)
    long = torch.randn(300_000).to(dtype)
    for values in (long, long.abs() / 8, long - long.mean()):
        assert difference(serial_sum, torch.sum, values) is None
    assert difference(lambda x, w: serial_sum(x[:, None].float() * w.T).to(dtype), torch.mm, x, w) is None
    assert difference(rounding_layer_norm, lambda x: F.layer_norm(x, (512,)), x + 3) is None
    assert difference(lambda x: (y := x.exp()) / y.sum(1, True), lambda x: x.softmax(1), x * 2) is None
    assert difference(lambda x: 511 - x.flip(1).argmax(1), lambda x: x.argmax(1), x) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_small_fault_is_one(dtype):
    x = torch.randn(64, 32).to(dtype)
    assert difference(lambda x: x[:, :-1].sum(1), lambda x: x.sum(1), x)
    assert difference(lambda x: x.exp() * 1.1, torch.exp, x)
    assert difference(lambda x: x.topk(2).indices[:, 1], lambda x: x.argmax(1), x)
    assert difference(lambda x: x.log().nan_to_num(), torch.log, x)
    assert difference(lambda x: x.round(), torch.floor, x)
    for share in (0.1, 0.9):  # A mask's huge values must not hide the others.
        mask = torch.where(torch.rand(64, 32) < share, -1e30, 0).to(dtype)
        assert difference(lambda x, mask: 2 * x + mask, torch.add, x, mask)


def test_a_random_reference_is_held_to_its_draws():
    x = torch.randn(100)
    assert "wrong" in difference(lambda x: x + torch.rand(100).flip(0), lambda x: x + torch.rand_like(x), x)


def resize(values, length, *changes):
    x = torch.tensor(values)
    y = resized(x, [length], [(len(x), length), *changes], torch.Generator().manual_seed(0))
    return y if y is None else y.tolist()


def test_indices_stay_valid():
    assert set(resize([90, -100, 3, 90, 41], 50, (100, 7))) == {6, -100, 0, 3}
    assert resize([90, 3, 90], 2, (100, 0)) is None
    assert sorted(resize([2, 0, 3, 1], 9)) == list(range(9))
    assert len(set(resize([90, 3, 2, 1], 4, (100, 5)))) == 4 and resize([90, 3, 2, 1], 6, (100, 5)) is None


def test_offsets_stay_sorted_and_span_their_dimension():
    for length, total in ((3, 7), (9, 7), (4, 1000)):
        offsets = resize([0, 10, 25, 64], length, (64, total))
        assert offsets == sorted(offsets) and (offsets[0], offsets[-1]) == (0, total)


def test_other_values_come_from_the_example():
    assert set(resize([0.5, 0.25, 4.0], 40)) == {0.5, 0.25, 4.0}


@pytest.mark.parametrize(("place", "words"), [(-1, "before the start"), (1, "between"), (7, "past the end")])
def test_a_write_beside_a_strided_argument(place, words):
    x = (fence := Fence()).argument("x", Layout((4,), (2,)), torch.empty(0), is_mutated=True).fill_(1)
    assert fence.breach({}) is None
    ctypes.c_float.from_address(x.data_ptr() + 4 * place).value += 1
    assert f"1 element(s) {words}" in fence.breach({})
