"""What Inductor fuses and what it calls, and that neither changes a result."""

import pytest
import torch
import torch.nn.functional as F
from support import languages
from support.compiled import QUICK, run
from support.graphs import define
from test_state import SHIFT
from torch._inductor import config
from tvm import relax
from tvm.relax import op as R

import torch_tvm_ops as tto
from torch_tvm_ops.pytorch import direct
from torch_tvm_ops.pytorch.inductor import elements, fusing

pytestmark = [
    pytest.mark.usefixtures("quick_linker", "quick_inductor"),
    pytest.mark.filterwarnings("error:.*stays a call"),
]

GATE = """
@R.function
def gate(a: R.Tensor(("n",), F), b: R.Tensor(("n",), F)):
    return R.nn.silu(a) * b
"""
SIGNATURE = "(a: F[*n], b: F[*n]) -> F[*n]"
# The rows of `a` and `b` may or may not broadcast.
SCALE = """
@R.function
def scale(a: R.Tensor(("n", "d"), "float32"), b: R.Tensor(("m", "d"), "float32"), k: T.int64, f: T.float32):
    return a * b * f + R.astype(R.arange(k, k + 1, dtype="int64"), "float32")
"""


@pytest.fixture
def quick_inductor():
    with config.patch(QUICK):
        yield


def called(name):
    return name.replace("::", ".")


def with_gradients(function, *inputs):
    result = function(*inputs)
    return result, *torch.autograd.grad(result.sum(), inputs)


def test_plain_ops_are_fused_both_ways_unless_they_opt_out(device, name):
    gate = tto.tvm_op(name, GATE, signature=SIGNATURE, tune=device == "cpu")
    closed = tto.tvm_op(f"{name}_closed", GATE, signature=SIGNATURE, fuse=False)
    norm, scale = tto.tvm_op(f"{name}_norm", languages.rms_norm), tto.tvm_op(f"{name}_scale", SCALE)

    def model(x, w, gate=gate, closed=closed, norm=norm, scale=scale):
        a, b = x.transpose(0, 1).chunk(2, -1)
        rows = norm(gate(a + 1, b).flatten(0, 1), w)
        return closed(rows, scale(rows, w[None], x.shape[0], 0.25))

    def reference(x, w):
        def gate(a, b):
            return F.silu(a) * b

        return model(
            x, w, gate, gate, lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), lambda a, b, k, f: a * b * f + k
        )

    compiled, calls = torch.compile(model, fullgraph=True, dynamic=True), []
    for shape in ((3, 5, 14), (4, 6, 22)):
        inputs = [torch.randn(n, device=device, requires_grad=True) for n in (shape, shape[2] // 2)]
        results, more = run(with_gradients, compiled, *inputs)
        torch.testing.assert_close(results, with_gradients(reference, *inputs), rtol=1e-4, atol=1e-4)
        calls += more
    forward, backward = calls  # Other sizes needed no other graph.
    assert forward == called(closed.name) and "_backward_" in backward


def test_a_fused_op_rounds_where_its_kernel_does(device, name):
    """Inductor's own operators would keep every bit of `a + b`. This goes through its vector code."""
    half, single = ((("n",), dtype) for dtype in (torch.bfloat16, torch.float32))
    ops = [
        define(f"{name}_inside", lambda a, b: (a + b) - a, half, half),
        define(f"{name}_given", lambda a: R.astype(a, "float32"), half),
        define(f"{name}_quotient", R.divide, single, single),
        define(f"{name}_small", lambda x: (R.atanh(x), R.nn.selu(x)), single),
        define(f"{name}_extreme", lambda x: (R.erf(x), R.sinh(x), R.acosh(x), R.mod(x, R.erf(x))), single),
        define(
            f"{name}_table", lambda x: x * relax.const([1.5, -2.0, 7.0], "float32"), (("n", 3), torch.float32)
        ),
    ]

    def model(a, b, x, y):
        inside, given, quotient, small, extreme, table = ops
        return inside(a, b), given(a + b), quotient(x, y), table(x.view(-1, 3)), small(x * 1e-9), extreme(far)

    x, y = torch.randn(2, 99, device=device)
    a, b, far = (x * 100).bfloat16(), y.bfloat16(), x.new_tensor([1e-8, 89, 3e38]).repeat(33)
    with config.patch({"cpp.simdlen": None, "cpp_cache_precompile_headers": False}):
        (*exact, small, extreme), calls = run(torch.compile(model, fullgraph=True), a, b, x, y)
    expected = [(a + b) - a, (a + b).float(), x / y, x.view(-1, 3) * x.new_tensor([1.5, -2, 7])]
    assert not calls and not torch.equal(exact[0], b)
    torch.testing.assert_close(exact, expected, rtol=0, atol=0)
    torch.testing.assert_close(small, (x * 1e-9, F.selu(x * 1e-9)), rtol=1e-5, atol=0)
    torch.testing.assert_close(extreme[:3], ops[4](far)[:3], rtol=1e-5, atol=0, equal_nan=True)
    assert extreme[3].isfinite().all()


def test_a_fused_op_does_not_read_what_a_neighbour_writes_in_place(device, name):
    rows = (("n", "d"), torch.float32)
    flip, negative = define(f"{name}_flip", lambda x: R.flip(x, 0), rows), define(name, R.negative, rows)

    def shift(x, y, z, w):
        x[1:].copy_(negative(x)[:-1])
        y[1:].copy_(negative(y * 2)[:-1])
        torch._foreach_add_([z], [flip(z)])
        product = w @ w
        product[1:].copy_(negative(product)[:-1])
        return product @ w

    found = [torch.randn(20, 20, device=device) for _ in range(4)]
    expected = [tensor.clone() for tensor in found]
    result, calls = run(torch.compile(shift, fullgraph=True), *found)
    torch.testing.assert_close([result, *found], [shift(*expected), *expected], rtol=1e-4, atol=1e-4)
    assert not calls


def test_an_op_is_fused_in_a_branch(name):
    op, x = tto.tvm_op(name, GATE, signature=SIGNATURE), torch.randn(5)
    compiled = torch.compile(lambda flag: torch.cond(flag, lambda: op(x, x), lambda: x + 1), fullgraph=True)
    result, calls = run(compiled, torch.tensor(True))
    torch.testing.assert_close(result, F.silu(x) * x)
    assert not calls


def test_a_condition_that_is_not_proved_is_still_checked(name):
    text = GATE.replace('b: R.Tensor(("n",)', 'b: R.Tensor(("m",)')
    op = tto.tvm_op(name, text, signature="(a: F[n], b: F[m]) -> F[n]")
    compiled, a, b = torch.compile(lambda a, b: op(a, b), fullgraph=True), torch.ones(4), torch.ones(4)
    for tensor in (a, b):
        torch._dynamo.mark_dynamic(tensor, 0)
    assert run(compiled, a, b)[1] == [called(name)]
    with pytest.raises(RuntimeError, match="broadcast"):
        compiled(torch.ones(5), torch.ones(3))


@pytest.mark.filterwarnings("ignore:undefined OpHandler")
def test_an_op_stays_a_call_where_inductor_has_changed(name, monkeypatch):
    def compiled(name):
        op = tto.tvm_op(name, GATE, signature=SIGNATURE)
        result, calls = run(torch.compile(lambda x: op(x, x), fullgraph=True), x := torch.randn(5))
        torch.testing.assert_close(result, F.silu(x) * x)
        return calls

    with monkeypatch.context() as patch, config.patch(fx_graph_cache=False):
        patch.setitem(elements._NAMES, "mul", "renamed")
        with pytest.warns(UserWarning, match="stays a call.*renamed"):
            assert compiled(name) == [called(name)]
    monkeypatch.setattr(fusing, "RELEASES", ((1, 0), (1, 0)))
    assert compiled(f"{name}_later") == [called(f"{name}_later")]


def test_an_edit_reaches_a_graph_that_is_in_the_caches(name):
    x, compiled = torch.randn(5), torch.compile(lambda x: op(x, x), fullgraph=True)
    for activation, fuse in (("silu", True), ("relu", True), ("relu", False)):
        op = tto.tvm_op(name, GATE.replace("silu", activation), signature=SIGNATURE, fuse=fuse)
        result, calls = run(compiled, x)
        torch.testing.assert_close(result, getattr(F, activation)(x) * x)
        assert calls == ([] if fuse else [called(name)])


def test_the_caches_keys_cover_what_a_factory_returns(name):
    """A fused op's code is in Inductor's cache, and no fingerprint covers a file that a factory reads."""

    def keys(text):
        texts[0] = text
        op, x = tto.tvm_op(name, lambda F: read(), signature=SIGNATURE), torch.ones(3, requires_grad=True)
        torch.compile(lambda x: op(x, x), backend="eager", fullgraph=True)(x.detach())
        marked = config.unsafe_marked_cacheable_functions
        return {key: value for key, value in marked.items() if key.startswith(f"torch.ops.{called(name)}.")}

    read = iter(lambda: texts[0], None).__next__
    texts = [""]
    first, edited, again = map(keys, (GATE, GATE.replace("silu", "relu"), GATE))
    assert first == again != edited and first.keys() == edited.keys() != set()


def test_a_direct_call_takes_every_kind_of_argument_and_gives_every_kind_of_result(device, name):
    text = """
    @R.function
    def both(x: R.Tensor(("n",), "float32"), k: T.int64, f: T.float32, flag: T.bool):
        if flag:
            y = R.take(x, R.arange(k, k + 1, dtype="int64"))
        else:
            y = R.sum(x, keepdims=True)
        return x * f, y
    """
    op, x = tto.tvm_op(name, text), torch.arange(4.0, device=device)
    call = direct.handle(op._packet)
    for _ in range(2):  # The first may be what brings the runtime in.
        assert [y.tolist() for y in call(x, 2, 0.5, True)] == [[0, 0.5, 1, 1.5], [2]]
    assert call._op.__name__ == "direct" and call(x, 0, 1, False)[1].tolist() == [6]
    with pytest.raises(tto.CallError, match="has dtype float64"):
        call(x.double(), 0, 1.0, True)
    with pytest.raises(TypeError):
        call(x, 0.5, 1.0, True)
    with pytest.raises(RuntimeError, match="was given 1 arguments"):
        call(x)
    tto.tvm_op(name, SHIFT, mutates_args="state")  # It follows the name to another schema.
    assert call._op.__name__ == "direct" and call(x.clone(), x) is None
    assert x.tolist() == [3, 0, 1, 2]
