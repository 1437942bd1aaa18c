"""A kernel that overwrites an argument needs no copy of it, if it stores every element after its last load."""

import re

import pytest
import torch
import triton
import triton.language as tl
from support.traced import assert_same, of_tensors

from torch_tvm_ops.builder.recipe import Recipe

pytestmark = pytest.mark.usefixtures("quick_linker")


@triton.jit
def flat(x, n, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) * 2, at < n)


@triton.jit
def rows(x, n, width, BLOCK: tl.constexpr):
    x += tl.program_id(0).to(tl.int64) * width
    at = tl.arange(0, BLOCK)
    row = tl.load(x + at, width > at, 0.0)
    tl.store(x + at, row - tl.sum(row), at <= width - 1)


@triton.jit
def halves_of_heads(x, n, width, BLOCK: tl.constexpr):
    """Swaps those of 3 heads of 6, as a rotary embedding would."""
    heads, half = tl.arange(0, 4)[:, None], tl.arange(0, 4)[None, :]
    at, mask = x + tl.program_id(0) * width + heads * 6 + half, (heads < 3) & (half < 3)
    low, high = tl.load(at, mask), tl.load(at + 3, mask)
    tl.store(at, high, mask)
    tl.store(at + 3, low, mask)


@triton.jit
def all_but_the_last(x, n, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) * 2, at < n - 1)


@triton.jit
def every_other(x, n, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK // 2) * 2
    tl.store(x + at, tl.load(x + at, at < n) * 2, at < n)


@triton.jit
def where_positive(x, n, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n, 0.0)
    tl.store(x + at, -value, (at < n) & (value > 0))


@triton.jit
def loads_what_it_stored(x, n, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) * 2, at < n)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)


@triton.jit
def in_some_programs(x, n, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if tl.program_id(0) != 1:
        tl.store(x + at, tl.load(x + at, at < n) * 2, at < n)


@triton.jit
def returns_early(x, n, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if tl.program_id(0) == 1:
        return
    tl.store(x + at, tl.load(x + at, at < n) * 2, at < n)


@triton.jit
def may_wait_for_others(x, n, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n, volatile=True) * 2, at < n)


def overwriting(kernel):
    """A function that launches one program for each row."""

    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            kernel[(len(x),)](x, x.numel(), x.shape[1], BLOCK=32)
            return x

    return lambda x: InPlace.apply(x)


@pytest.mark.parametrize(
    ("kernel", "width", "needs_copy"),
    [
        (flat, 32, False),
        (flat, 19, False),
        (flat, 33, True),  # There are too few programs.
        (rows, 32, False),
        (rows, 19, False),
        (rows, 33, True),  # A row is longer than the block.
        (halves_of_heads, 18, False),
        (halves_of_heads, 19, True),
        (all_but_the_last, 32, True),
        (every_other, 32, True),
        (where_positive, 32, True),
        (loads_what_it_stored, 32, True),
        (in_some_programs, 32, True),
        (returns_early, 32, True),
        (may_wait_for_others, 32, True),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
class TestAKernelInPlace:
    def test_gives_its_own_result_and_leaves_the_argument(
        self, name, triton_device, kernel, width, needs_copy
    ):
        op = of_tensors(name, function := overwriting(kernel))
        for shape in ((5, 18), (5, width)):  # The first one's build must not serve the second wrongly.
            x = torch.randn(shape, device=triton_device)
            kept = x.clone()
            assert_same(op(x), function(x.clone()))
            assert torch.equal(x, kept)

    def test_is_built_with_a_copy_only_if_it_needs_one(self, name, kernel, width, needs_copy):
        build = of_tensors(name, overwriting(kernel)).op.build([torch.empty(5, width)], arch="sm_90")
        assert build.explain().count(". launch ") == 1 + needs_copy


def test_an_argument_at_an_odd_address_and_passed_twice(name, triton_device):
    @triton.jit
    def mirror(source: tl.const, target, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        values = tl.load(source + BLOCK - 1 - at)
        tl.debug_barrier()
        tl.store(target + at, values)

    class Mirror(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            mirror[(1,)](x, x, BLOCK=1024)
            return x

    op, x = of_tensors(name, lambda x: Mirror.apply(x)), torch.randn(1025, device=triton_device)
    for part in (x[:-1], x[1:]):
        assert_same(op(part), part.flip(0))
    assert op.op.build([part], arch="sm_90").explain().count(". launch ") == 1


@pytest.mark.parametrize(
    ("view", "needs_copy"),
    [
        (lambda x: x, False),
        (lambda x: x.transpose(1, 2), False),
        (lambda x: x.permute(2, 0, 1, 3)[1:, :, ::2], False),
        (lambda x: x[:, :1, :, 1:17].expand(-1, 4, -1, -1), False),
        (lambda x: x[..., :24], True),  # Its runs would split a vector.
        (lambda x: x.transpose(2, 3), True),
    ],
    ids=["clone", "heads", "gaps", "broadcast and misaligned", "short runs", "transposed"],
)
@pytest.mark.parametrize("kernel", [flat, rows], ids=["flat", "rows"])
def test_the_launcher_s_own_copy_is_not_made(name, triton_device, monkeypatch, kernel, view, needs_copy):
    def function(x):
        copy = view(x).clone(memory_format=torch.contiguous_format)
        return overwriting(kernel)(copy.flatten(0, 2))

    op = of_tensors(name, function)
    for shape in ((2, 3, 5, 32), (3, 4, 2, 32)):
        x = torch.randn(shape, device=triton_device)
        assert_same(op(x), function(x))
    monkeypatch.undo()  # No more interpreting.
    assert op.op.build([x], arch="sm_90").explain().count(". launch ") == 1 + needs_copy


@pytest.mark.parametrize(("kernel", "needs_copy"), [(rows, False), (every_other, True)], ids=["all", "some"])
def test_the_gradient_of_a_transposed_result(name, triton_device, monkeypatch, kernel, needs_copy):
    """It comes to the backward as a view of what the caller gave."""

    class Transposing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone().T

        @staticmethod
        def backward(ctx, grad):
            return overwriting(kernel)(grad.T.contiguous())

    def gradient(function, x, seed):
        return torch.autograd.grad(function(x), x, seed)

    entries, entry_of = [], Recipe.cache_entry
    monkeypatch.setattr(Recipe, "cache_entry", lambda *args: entries.append(entry_of(*args)) or entries[-1])
    op = of_tensors(name, lambda x: Transposing.apply(x))
    for height, width, start in ((5, 32, 0), (4, 19, 1)):
        x = torch.randn(height, width, device=triton_device, requires_grad=True)
        seed = torch.randn(start + x.numel(), device=triton_device)[start:].view_as(x).T
        kept = seed.clone()
        assert_same(gradient(op, x, seed), gradient(Transposing.apply, x, seed.clone()))
        assert torch.equal(seed, kept)
    explanation = (entries[-1].folder / "explanation.txt").read_text()
    assert len(re.findall(r"^  \d+\. ", explanation, re.MULTILINE)) == 1 + needs_copy


def test_a_flag_in_a_mask_and_ir_of_the_user_s_own_keep_the_copy(name, tmp_path):
    @triton.jit
    def flagged(x, is_on: tl.int1):
        at = tl.arange(0, 32)
        tl.store(x + at, tl.load(x + at) * 2, (at < 32) & is_on)

    def launches(suffix, launch):
        op = of_tensors(name + suffix, lambda x: (launch(copy := x.clone()), copy)[1])
        return (build := op.op.build([torch.empty(32)], arch="sm_90")).explain().count(". launch "), build

    assert launches("a", lambda x: flagged[(1,)](x, 1))[0] == 2
    count, build = launches("b", lambda x: flat[(1,)](x, 32, 32, 32))
    (ptx := tmp_path / "flat.ptx").write_text(build.source[build.source.index(".version") :])
    assert (count, launches("c", lambda x: flat[(1,)](x, 32, 32, 32, ir_override=str(ptx)))[0]) == (1, 2)
