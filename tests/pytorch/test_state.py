"""State that outlives what it was made from: old handles, gradients, compiled graphs and threads."""

import contextlib
import os
import threading
import time
import warnings

import pytest
import torch
from support import processes

import torch_tvm_ops as tto
from torch_tvm_ops.builder import locks
from torch_tvm_ops.pytorch import pausing

VECTOR = 'R.Tensor(("n",), "float32")'
SHIFT = """
@T.prim_func
def shift(old: T.Buffer((4,), "float32"), state: T.Buffer((4,), "float32")):
    for i in range(4):
        state[i] = old[(i + 3) % 4]
"""


def scale(factor, more=""):
    return f'@R.function\ndef f(x: {VECTOR}{more}):\n    return x * R.const({factor}, "float32")\n'


def value_and_gradient(op, device="cpu"):
    result = op(x := torch.ones(1, device=device, requires_grad=True))
    return result.item(), torch.autograd.grad(result.sum(), x)[0].item()


@pytest.mark.parametrize("signature", [None, "(x: F[n]) -> F[n]"], ids=["read at once", "read when called"])
def test_the_gradient_follows_a_file_that_a_factory_reads(signature, name, tmp_path):
    path, x, pending = tmp_path / "kernel.py", torch.ones(1, requires_grad=True), []
    for factor in (2, 3):
        path.write_text(scale(factor))
        op = tto.tvm_op(name, lambda: path, signature=signature)
        assert value_and_gradient(op) == (factor, factor)
        pending.append(op(x))
    assert [torch.autograd.grad(result, x)[0].item() for result in pending] == [2, 3]


@pytest.mark.parametrize("more", ["", ", k: T.int64"], ids=["same schema", "another schema"])
def test_every_member_of_an_old_handle_follows_a_redefinition(more, name):
    old, x = tto.tvm_op(name, scale(2)), torch.ones(1)
    earlier_build, args = old.build(x), [0] if more else []
    assert value_and_gradient(old) == (2, 2)
    new = tto.tvm_op(name, scale(3, more))
    assert (old.signature, repr(old), old.overload) == (new.signature, repr(new), new.overload)
    assert old.build(x, *args).path == new.build(x, *args).path != earlier_build.path
    assert value_and_gradient(lambda x: old(x, *args)) == (3, 3)
    old.register_autograd(lambda ctx, grad: 7 * grad)
    old.register_vmap(lambda info, dims, x, *_: (-x, 0))
    assert value_and_gradient(lambda x: new(x, *args)) == (3, 7)
    assert torch.vmap(lambda x: new(x, *args))(x[None]).item() == -1
    old.register_autocast("cpu", torch.float32)
    with torch.autocast("cpu"):
        assert new(x.half(), *args).item() == 3


def test_rules_end_with_their_definition(name):
    old = tto.tvm_op(name, scale(2))
    old.register_autograd(lambda ctx, grad: 7 * grad)
    old.register_autocast("cpu", torch.bfloat16)
    tto.tvm_op(name, scale(3))
    with torch.autocast("cpu"):
        assert value_and_gradient(old) == (3, 3)


def test_a_fallback_warns_whenever_it_is_used(name, monkeypatch):
    text, x = f"# {name}\n{scale(2)}".replace("x *", "R.nn.softmax(x) *"), torch.ones(128)
    with monkeypatch.context() as patch:
        patch.setattr("torch_tvm_ops.compiler.schedules.row_reduction.schedule", lambda *_: 1 / 0)
        with pytest.warns(UserWarning, match="slower kernels"):
            slow = tto.tvm_op(name, text).build(x, arch="sm_90")
    with pytest.warns(UserWarning, match="slower kernels(.|\n)*cache clear"):
        assert tto.tvm_op(name, text).build(x, arch="sm_90").path == slow.path


@pytest.mark.parametrize("rule", ["derived", "registered", "missing"])
def test_compiled_autograd(rule, device, name):
    extern = f'@R.function\ndef f(x: {VECTOR}):\n    n = T.int64()\n    return R.call_dps_packed("g", (x,), R.Tensor((n,), "float32"))'
    op = tto.tvm_op(name, scale(2))
    if rule != "derived":
        op = tto.tvm_op(f"{name}_outer", extern, externs={"g": op})
    if rule == "registered":
        op.register_autograd(
            lambda ctx, grad: grad * ctx.saved_tensors[0],
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
        )
    loss = op(x := torch.ones(3, device=device, requires_grad=True)).sum()
    refused = pytest.raises(RuntimeError, match=f"{op.name} has no gradient: .*call_dps_packed")
    # Under fullgraph, torch hides any error of a graph that runs behind one of its own.
    compiler = torch.compile(backend="aot_eager", fullgraph=rule != "missing")
    with (
        torch._dynamo.compiled_autograd._enable(compiler),
        refused if rule == "missing" else contextlib.nullcontext(),
    ):
        loss.backward()
        assert x.grad.tolist() == [2] * 3


def test_a_compiled_op_reads_a_clone_of_what_it_mutates(device, name):
    shift = tto.tvm_op(name, SHIFT, mutates_args="state")

    @torch.compile(fullgraph=True)
    def step(state, rows):
        shift(state.clone(), state)
        shift(rows.clone()[0], rows[0])
        shift(rows[0], rows[1])

    state, rows = torch.arange(4.0, device=device), torch.arange(8.0, device=device).view(2, 4)
    step(state, rows)
    assert (state.tolist(), rows.tolist()) == ([3, 0, 1, 2], [[3, 0, 1, 2], [2, 3, 0, 1]])


def test_a_pause_waits_for_a_call_in_progress_and_holds_back_the_next(name):
    op, inside, events = tto.tvm_op(name, scale(2)), threading.Event(), []

    def slow_rule(info, dims, x):
        inside.set()
        while not isinstance(op.overload._op, pausing._Gate):
            time.sleep(0.001)
        events.append("first call")
        return op(x[0])[None], 0  # A call within a call gets through.

    def call_twice():
        torch.vmap(op)(torch.ones(1, 1))
        op(torch.ones(1))
        events.append("second call")

    op.register_vmap(slow_rule)
    (thread := threading.Thread(target=call_twice, daemon=True)).start()
    inside.wait()
    with pausing.paused([op.overload.overloadpacket, op.overload]):
        time.sleep(0.05)
        events.append("paused")
    thread.join()
    assert events == ["first call", "paused", "second call"]


def test_loads_and_redefinitions_race_with_calls(device, tmp_path):
    """Each call gives the value and the gradient of one definition, and none is refused."""
    code = f"""
    import threading
    from test_state import VECTOR, scale, value_and_gradient
    sys.setswitchinterval(1e-4)
    op, x = tto.tvm_op("busy", scale(2)), torch.ones(1, device="{device}")
    tto.save("{tmp_path}/ops.tto", op.build(x))
    text = f'@R.function\\ndef f(x: {{VECTOR}}):\\n    n = T.int64()\\n    return R.call_dps_packed("g", (x,), R.Tensor((n,), "float32"))'
    outer, done, seen = tto.tvm_op("outer", text, externs={{"g": op}}), threading.Event(), set()

    def repeat(call):
        while not done.is_set():
            try:
                seen.add(call())
            except Exception as error:
                seen.add(repr(error))

    calls = [lambda: torch.ops.tvm.busy(x).item(), lambda: outer(x).item(), lambda: value_and_gradient(op, x.device)]
    for call in calls:
        call()
    threads = [threading.Thread(target=repeat, args=(call,), daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    for _ in range(15):
        tto.tvm_op("busy", scale(3, ", k: T.int64"), signature="(x: float32[n], k: int = 0) -> float32[n]")
        tto.tvm_op("busy", scale(2))
        tto.load("{tmp_path}/ops.tto")
    done.set()
    for thread in threads:
        thread.join()
    print(seen - {{2, 3, (2, 2), (3, 3)}}, op(x).item())
    """
    assert processes.run_preloaded(code, tmp_path) == "set() 2.0"


@pytest.mark.parametrize("lock", ["pause", "compiler", "registration"])
@pytest.mark.parametrize("outlasts", [False, True], ids=["released in time", "held for long"])
def test_a_forked_child_can_take_every_lock(lock, outlasts, monkeypatch):
    monkeypatch.setattr(locks, "FORK_PATIENCE_SECONDS", 0.01 if outlasts else 60)
    held, forked, finished = threading.Event(), threading.Event(), []

    def hold():
        with getattr(locks, lock):
            held.set()
            forked.wait(None if outlasts else 0.05)
            finished.append(True)

    (thread := threading.Thread(target=hold)).start()
    held.wait()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # a fork among threads
        child = os.fork()
    if child == 0:
        is_free = all(each.acquire(blocking=False) for each in locks._ALL)
        os._exit(0 if is_free and bool(finished) != outlasts else 1)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
