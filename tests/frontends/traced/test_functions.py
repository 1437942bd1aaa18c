"""What a trace holds for, what it takes and gives, and what it refuses."""

import math
import warnings
from collections.abc import Sequence

import pytest
import torch
import torch.nn.functional as F
from support import languages, processes
from support.traced import assert_like_eager, assert_same, of_tensors, steps, traces
from torch import Tensor

import torch_tvm_ops as tto
from torch_tvm_ops.frontends.traced import decompositions
from torch_tvm_ops.pytorch.traced.backend import compile_graph

pytestmark = pytest.mark.usefixtures("quick_linker")


def test_one_trace_serves_all_sizes_and_never_runs_again(name, device):
    runs = []

    def function(x: Tensor, y: Tensor, scale: float = 2.0, shift: int = 1) -> Tensor:
        runs.append(1)
        return (x[:, None] * y * scale + shift) / math.sqrt(y.shape[0])

    op = tto.torch_op(name, function)
    cases = [(4, 4, 1.0, 1), (5, 7, 0.0, 0), (9, 2, -2.5, -7)]  # The first has all that could leak.
    for n, m, *scalars in cases:
        args = torch.randn(n, device=device), torch.randn(m, device=device), *scalars
        assert_same(op(*args), function(*args))
    assert traces(op) == 1 and len(runs) == 1 + len(cases)


@pytest.mark.parametrize("order", [(1, 0, 3, 5), (3, 1, 0, 5)])
def test_sizes_of_0_and_1_have_traces_of_their_own(name, device, order):
    def function(x, y):
        return (x + y).squeeze(), x.sum(0)

    op = of_tensors(name, function)
    for n in order:
        assert_like_eager(op, function, torch.randn(n, 3, device=device), torch.randn(3, device=device))
    assert traces(op.op) == 3


def test_what_python_decides_becomes_a_guard(name, device):
    def function(x: Tensor, p: float, k: int) -> Tensor:
        assert isinstance(p, float) and isinstance(k, int) and isinstance(x.shape[0] + 1, int)
        y = x * 2 if x.shape[0] % 2 or p * 2 > 1 else x - k // -2
        return y + 1 if x.is_contiguous() and x.dtype == torch.float32 and k > 0 else y

    op, x = tto.torch_op(name, function), torch.randn(12, device=device)
    for args in [
        (x, 0.25, 3),
        (x[:8], 0.5, 5),
        (x, 0.75, 3),
        (x[:7], 0.1, 3),
        (x[::2], 0.25, 3),
        (x, 0.25, -3),
        (x[1:], 0.0, 1),
    ]:
        assert_same(op(*args), function(*args))
    assert traces(op) == 6


def test_a_scalar_is_not_rounded_to_its_tensors_dtype(name, device):
    def function(x: Tensor, sign: float) -> Tensor:
        return x * torch.tensor(65536.0) * math.copysign(1, sign)

    x = torch.full((3,), 1e-3, dtype=torch.float16, device=device)
    assert_like_eager(tto.torch_op(name, function), function, x, -0.0)


def test_every_kind_of_argument(name, device):
    def function(
        xs: Sequence[Tensor], bias: Tensor | None, more: list[Tensor] | None = None, shape: list[int] = (-1,),
        mode: str = "tanh", *, dtype: torch.dtype | None = torch.float64, negate: bool = False, top: float | None = None,
    ) -> tuple[Tensor, list[Tensor]]:  # fmt: skip
        parts = [F.gelu(x if bias is None else x + bias, approximate=mode) for x in (*xs, *(more or ()))]
        total = torch.stack(parts).reshape(shape).to(dtype)
        return (-total if negate else total), [p if top is None else p.clamp(max=top) for p in parts]

    op, (x, y) = tto.torch_op(name, function), torch.randn(2, 4, device=device)
    for args, named in [
        (([x], None), {}),
        (([x, y], y, None, [4, 2], "none"), {"dtype": None, "negate": True}),
        (([x, y], y, None, [2, 4], "tanh"), {"top": 0.5}),
        (([], y, [x]), {"dtype": torch.float16}),
    ]:
        for _ in range(2):
            assert_same(ours := op(*args, **named), function(*args, **named))
        assert isinstance(ours, tuple) and isinstance(ours[1], list)


def test_results_have_eagers_strides_and_share_no_memory(name, device):
    def function(x):
        y = x * 2
        return (
            y,
            y,
            *[x.sort().values] * 2,
            y.permute(3, 1, 0, 2),
            y[..., ::2],
            y.sum(0).expand(2, -1, -1, -1),
            F.conv2d(x, x[:2, :, :2, :2]),
            *y.chunk(2, 1),
        )

    op, x = of_tensors(name, function), torch.randn(3, 4, 5, 6, device=device)
    for given in (x, x.contiguous(memory_format=torch.channels_last)):
        assert_like_eager(op, function, given, atol=1e-4, rtol=1e-4)
    views = of_tensors(name, lambda x: (x, x.mT, x[1:, 0]))(x)
    assert_same(views, [x, x.mT, x[1:, 0].clone()])
    tensors = [x, *views, *op(x)]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)


def test_an_operator_with_no_rule_is_called_with_any_kind_of_argument(name, device):
    def function(x, rows):
        spectrum = torch.fft.rfft(x, norm="ortho") * (1 + 2j)
        scaled = F.interpolate(x[None], scale_factor=1.5, mode="linear")
        added = x.index_put((rows,), x[:2], accumulate=True)
        return (
            spectrum,
            spectrum.conj().imag + 1,
            scaled,
            added,
            torch.linalg.inv(x @ x.T),
            x.cpu() + torch.tensor([1.0]),
        )

    op, args = (
        of_tensors(name, function),
        (torch.randn(3, 8, device=device, requires_grad=True), torch.tensor([2, 2], device=device)),
    )
    assert_like_eager(op, function, *args, atol=1e-3, rtol=1e-3)
    assert "call aten::_fft_r2c" in op.op.build([*args]).explain()
    with pytest.raises(torch.linalg.LinAlgError):  # Its check is made at each call.
        op(torch.zeros(3, 8, device=device), args[1])


def test_sizes_and_numbers_from_data(name, device):
    def function(x, count):
        k = count.item()
        torch._check(k >= 0)
        torch._check(k <= x.shape[0])
        return x[x > 0].exp() * x.max().item(), (x > 0).nonzero() + 1, x[:k] * k

    op = of_tensors(name, function)
    for x, k in [(torch.randn(5, 3), 2), (-torch.ones(4, 2), 0), (torch.ones(2, 2), 1)]:
        assert_like_eager(op, function, x.to(device), torch.tensor(k, device=device))
    assert traces(op.op) == 1
    with pytest.raises(RuntimeError, match="fails the check"):
        op(x.to(device), torch.tensor(3, device=device))


def test_random_operators_draw_as_in_eager_and_the_backward_sees_the_draw(name, device):
    def function(x):
        return F.dropout(x, 0.5) * torch.rand_like(x) + torch.randn(3, device=x.device)

    op, x = of_tensors(name, function), torch.randn(50, 3, device=device, requires_grad=True)
    assert_like_eager(op, function, x)
    assert not torch.equal(op(x)[0], op(x)[0])
    with pytest.raises(tto.CompileError, match="draw its random numbers again"):
        torch.autograd.grad(op(x)[0].square().sum(), x, create_graph=True)


def test_mutation(name, device):
    def function(a: Tensor, b: Tensor, cache: Tensor, at: int, steps: Tensor) -> Tensor:
        old = a.clone()
        a.copy_(b.flip(0))
        b.add_(old.roll(1))
        cache[:, at] = b
        steps += 1
        return old + cache.sum(1) * steps

    op = tto.torch_op(name, function, mutates_args=("a", "b", "cache", "steps"))
    state = [
        torch.randn(4, device=device),
        torch.randn(8, device=device),
        torch.randn(3, 4, device=device),
        torch.zeros(()),
    ]
    twin = [x.clone() for x in state]
    for at in (1, 2):
        ours, theirs = (
            f(a, b[::2], cache.T, at, n) for f, (a, b, cache, n) in ((op, state), (function, twin))
        )
        assert_same([ours, state], [theirs, twin])
    assert traces(op) == 1 and state[0]._version == 2
    with pytest.raises(RuntimeError, match="'a' is mutated, but it overlaps argument 'b'"):
        op(state[1][:4], state[1][::2], state[2].T, 1, state[3])


def test_a_write_to_part_of_an_argument_touches_only_that(name):
    @tto.torch_op(name, mutates_args="cache")
    def write(cache: Tensor, new: Tensor, at: int) -> None:
        cache[:, at : at + 1] = new.sin()

    assert "rule       scatter" in (
        text := write.build(torch.empty(4, 99, 8), torch.empty(4, 1, 8), 5, arch="sm_90").explain()
    )
    assert text.count(" launch ") == 1


def test_hundreds_of_tensors(name, device):
    @tto.torch_op(name, mutates_args="xs", specialize=("xs", "ys"))
    def step(xs: list[Tensor], ys: list[Tensor]) -> list[Tensor]:
        xs[-1].add_(ys[-1])
        return [ys[0] + 1]

    xs, ys = (list(torch.ones(150, 4, device=device)) for _ in range(2))
    assert_same([step(xs, ys), xs[-1], xs[0]], [ys[0] + 1, ys[0] * 2, ys[0]])


def test_it_fuses_across_other_ops_and_follows_their_definitions(name, device):
    norm = tto.tvm_op(f"{name}_norm", languages.rms_norm)
    inner = of_tensors(f"{name}_inner", lambda x: x.sin())

    def function(x, w):
        return norm(inner(x)[0] + 1, w) * 2

    op, x, w = of_tensors(name, function), torch.randn(5, 8, device=device), torch.randn(8, device=device)
    assert steps(op.op, [x, w]) == ["launch"]
    assert_like_eager(op, function, x.requires_grad_(), w.requires_grad_())
    of_tensors(f"{name}_inner", lambda x: x.cos())
    assert_same(op(x, w), F.rms_norm(x.cos() + 1, (8,), w, 1e-5) * 2)


def test_an_opened_op_acts_as_a_call_of_it_does(name):
    @tto.torch_op(f"{name}_inner")
    def inner(x: Tensor, scale: float = 1.0) -> tuple[Tensor, Tensor, Tensor]:
        y = x * scale
        return y, y, y @ y

    def function(x):
        with torch.autocast("cpu"):
            first, second, product = inner(x, 2)
        return first.add_(1), second, product

    assert_like_eager(of_tensors(name, function), function, torch.arange(4).view(2, 2))


def test_one_row_through_a_linear_layer_is_our_kernel(name, gpu_code):
    def function(x, w, b):
        return F.linear(x, w, b).relu()

    op, x, w, b = (
        of_tensors(name, function),
        *(torch.randn(s, device=gpu_code) for s in ((1, 72), (33, 72), (33,))),
    )
    assert_like_eager(op, function, x, w, b, atol=1e-4, rtol=1e-4)
    assert steps(op.op, [x, w, b]) == ["launch"] and steps(op.op, [w, w, b]) == ["addmm", "launch"]


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.gpu
def test_attention_trains_with_each_of_torchs_kernels(name, backend, dropout):
    def function(q, k, v):
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            return (
                F.scaled_dot_product_attention(q * 2, k, v, dropout_p=dropout, is_causal=True).transpose(1, 2)
                * 2
            )

    qkv = [
        torch.randn(2, 4, 50, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)
    ]
    assert_like_eager(of_tensors(name, function), function, *qkv, atol=0.1, rtol=0.05)
    assert_like_eager(torch.compile(function, backend=compile_graph), function, *qkv, atol=0.1, rtol=0.05)


def test_ops_that_stay_calls(name, device):
    accumulate = languages.Tir.accumulate(f"{name}_accumulate")

    @torch.library.custom_op(f"{name}_custom", mutates_args=())
    def custom(x: Tensor, word: str) -> Tensor:
        return x * len(word)

    custom.register_fake(lambda x, word: torch.empty_like(x))

    def function(x):
        total = x.exp()
        before = total * 2
        accumulate(total, x)
        return custom(total, "é?"), before

    assert_like_eager(of_tensors(name, function), function, torch.randn(3, 8, device=device))


def test_an_edited_helper_is_not_served_from_the_cache(name):
    x = torch.randn(4)
    for helper in (torch.sin, torch.cos):
        assert_same(of_tensors(name, lambda x: helper(x))(x), helper(x))  # noqa: B023


def test_a_warm_cache_needs_no_compiler(tmp_path):
    code = """
    @tto.torch_op("warm")
    def warm(x: torch.Tensor, k: int) -> torch.Tensor:
        return x[:k].softmax(-1)
    warm(torch.ones(3, 4), 2)
    print("tvm" in sys.modules)
    """
    assert [processes.run(code, tmp_path) for _ in range(2)] == ["True", "False"]


def test_a_pinned_size_warns_and_names_its_line(name):
    def function(x: Tensor, n: int) -> Tensor:
        for _ in range(n):
            x = x * 2
        return x

    with pytest.warns(UserWarning, match=r"built 4 times(.|\n)*in range\(n\)") as caught:
        op = tto.torch_op(name, function)
        assert [op(torch.ones(()), n).item() for n in range(1, 6)] == [2, 4, 8, 16, 32]
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        op = tto.torch_op(name, function, specialize="n")
        assert [op(torch.ones(()), n).item() for n in range(1, 5)] == [2, 4, 8, 16]


OUTSIDE = torch.ones(3)
REFUSED = {
    "decides something from a tensor's data": lambda x: x + 1 if x.sum() > 0 else x,
    "from outside the function.*pass it as an argument": lambda x: x + OUTSIDE,
    "writes to 'tensors'.*mutates_args": lambda x: x[1:].add_(1),
    "changes the shape or strides": lambda x: x.unsqueeze_(0),
    "reads a tensor's memory": lambda x: torch.from_numpy(x.numpy()),
    "lies in its storage": lambda x: x.as_strided((2,), (1,), 1),
    "generator of its own": lambda x: torch.randn(3, generator=torch.Generator()),
    "an argument's .grad": lambda x: x if x.grad is None else x - x.grad,
    "assigns to a tensor's .data": lambda x: setattr(x, "data", x * 2),
    "sets the generator's state": lambda x: (torch.manual_seed(1), torch.rand_like(x))[1],
    "RuntimeError": lambda x: x.view(2, 2),
}


@pytest.mark.parametrize("why", REFUSED)
def test_what_cannot_be_traced_is_refused_with_its_line(name, why):
    x = torch.ones(3)
    with pytest.raises(tto.CompileError, match=rf"(?s){why}.*test_functions.py\", line \d+\n.*lambda x"):
        of_tensors(name, REFUSED[why])(x)
    assert_same(x, OUTSIDE)


def test_wrong_definitions_and_calls(name):
    def bare(x): ...
    def starred(*xs: Tensor) -> Tensor: ...
    def counts(x: Tensor) -> int: ...
    def lies(x: Tensor) -> Tensor:
        return x, x

    for source, options, message in [
        (bare, {}, "'x' has no annotation"),
        (starred, {}, r"cannot take \*xs"),
        (counts, {}, "return annotation is <class 'int'>"),
        (3, {}, "must be a function"),
        (lies, {"mutates_args": "y"}, "mutates_args has 'y'"),
        (lies, {"specialize": "y"}, "specialize has 'y'"),
    ]:
        with pytest.raises(tto.DefinitionError, match=message):
            tto.torch_op(name, source, **options)
    with pytest.raises(tto.CompileError, match=r"returns \(Tensor, Tensor\), but is annotated Tensor"):
        tto.torch_op(name, lies)(OUTSIDE)
    with pytest.raises(tto.CallError, match="broadcast"):
        of_tensors(f"{name}_add", torch.add)(OUTSIDE, torch.ones(4))


def test_a_gradient_counts_the_distinct_indices_of_each_call(name, device):
    def function(x, positions, value):
        return x.index_fill(1, positions, value)

    op, value = of_tensors(name, function), torch.tensor(1.0, device=device, requires_grad=True)
    for positions in ([0, 1, 1, 2], [3, 3, 3, 3]):
        assert_like_eager(
            op, function, torch.randn(5, 5, device=device), torch.tensor(positions, device=device), value
        )


def test_a_shape_that_torch_found_by_running_on_zeros_is_checked(name, monkeypatch):
    monkeypatch.delitem(decompositions.table(), torch.ops.aten._unique.default)
    op = of_tensors(name, lambda x: torch.ones_like(torch._unique(x)[0]).sum())
    try:
        assert op(torch.tensor([0, 1, 1, 2])) == [3]  # Later releases of torch have a fake kernel for it.
    except RuntimeError as error:
        assert "_unique returned Long[3]" in str(error)


def test_the_length_of_a_tensor_stays_a_symbol(name):
    def function(x):
        return x.sum() / len(x) + len([x]) * len(x[x > 0])

    op = of_tensors(name, function)
    for n in (3, 8):
        assert_like_eager(op, function, torch.randn(n))
    assert traces(op.op) == 1 and "len" not in globals()


def test_a_tensor_kept_from_an_earlier_trace_is_refused(name):
    kept = {}
    op = of_tensors(name, lambda x: x.sum() + kept.setdefault("ones", torch.ones(3)))
    op(torch.ones(3))
    with pytest.raises(tto.CompileError, match="from outside the function"):
        op(torch.ones(3, 3))


def test_a_float_may_have_an_integer_for_its_default(name):
    def function(x: Tensor, scale: float = 2, shifts: Sequence[float] = (1, 0.5)) -> Tensor:
        return x * scale + shifts[0]

    assert tto.torch_op(name, function)(torch.ones(2)).tolist() == [3, 3]
