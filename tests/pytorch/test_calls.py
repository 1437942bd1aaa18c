"""What every op promises about a call."""

import copy
import sys
import threading
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import languages, processes

import torch_tvm_ops as tto

vector_add = torch.ops.tvm.vector_add


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x, w: (x, w[:5]), r"argument 'w' has shape \[5\], but d is 8 \(from argument 'x'\)"),
        (lambda x, w: (x[0], w), r"argument 'x' has shape \[8\]; expected 2 dimension"),
        (lambda x, w: (x, w.double()), "argument 'w' has dtype float64; expected float32"),
        (lambda x, w: (x, w.to("meta")), "argument 'w' is on meta, but argument 'x' is on"),
        (lambda x, w: (x.to_sparse(), w), "argument 'x' is sparse"),
        (lambda x, w: (x, None), "argument 'w' must be a tensor"),
    ],
)
def test_a_wrong_call_names_the_op_and_the_argument(arguments, message, device, name):
    op = tto.tvm_op(name, languages.rms_norm)
    x, w = torch.randn(3, 8, device=device), torch.randn(8, device=device)
    for _ in range(2):  # before and after C++ takes over
        with pytest.raises(
            tto.CallError, match=rf"{name}\(x: float32\[n, d\], w: float32\[d\]\) -> .*\n{message}"
        ):
            op(*arguments(x, w))
        op(x, w)


def test_leading_dimensions_and_dtype_variables_must_agree():
    with pytest.raises(tto.CallError, match=r"'y' has shape \[3, 2\], but \*n is \[2, 3\]"):
        vector_add(torch.ones(2, 3), torch.ones(3, 2))
    with pytest.raises(tto.CallError, match="'y' has dtype int64, but T is float32"):
        vector_add(torch.ones(2), torch.ones(2, dtype=torch.int64))


def test_tvmscript_refuses_complex_numbers_by_name():
    with pytest.raises(tto.CallError, match="'x' is complex64, which TVM lacks"):
        vector_add(x := torch.ones(2, dtype=torch.complex64), x)


def test_sizes_that_are_expressions(name):
    text = """
    @R.function
    def f(x: R.Tensor(("n", "w"), "float32"), k: T.int64):
        n, w = T.int64(), T.int64()
        return R.full((n, (w - 1) // 2 // k), R.const(1.0))
    """
    op = tto.tvm_op(
        name,
        text,
        signature="(x: float32[*n, 2 * d + 1], k: int = 1) -> float32[*n, d // k]",
        requires="k == 0 or d % k == 0",
    )
    assert op(torch.ones(2, 3, 9), 2).shape == (2, 3, 2)
    for x, k, message in (
        (torch.ones(8), 1, "expected float32"),
        (torch.ones(9), 3, "requires"),
        (torch.ones(9), 0, "divides by zero"),
        (torch.ones(9), -2, "negative shape"),
    ):
        with pytest.raises(tto.CallError, match=message):
            op(x, k)


def test_no_python_runs_in_a_call(device):
    x, frames = torch.ones(4, device=device), []
    vector_add(x, x)
    sys.setprofile(lambda frame, event, _: frames.append(frame.f_code.co_filename))
    vector_add(x, x)
    sys.setprofile(None)
    assert frames and not any("torch_tvm_ops" in file for file in frames)


def test_the_first_large_copy_warns(name, device):
    op, x = languages.Tir.axpy(name), torch.randn(1024, 1024, device=device)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        op(x[:8, :8], x[:8, :8])
        op(x, x.T)
        op(x, x.T)
    assert [("argument 'y'" in str(w.message), "strided" in str(w.message)) for w in seen] == [(True, True)]


views = st.tuples(st.integers(0, 6), st.tuples(st.integers(0, 9), st.integers(0, 9)))


@settings(max_examples=300)
@given(st.tuples(st.integers(1, 4), st.integers(1, 4)), views, views)
def test_a_mutation_is_refused_exactly_when_elements_are_shared(shape, first, second):
    op = tto.pytorch.op.registry.get("test::overlap") or languages.Tir.accumulate("test::overlap")
    memory = torch.arange(64.0)
    total, x = (memory.as_strided(shape, strides, offset) for offset, strides in (first, second))
    written, expected = total.flatten().tolist(), total + x
    if len(set(written)) < len(written) or set(written) & set(x.flatten().tolist()):
        with pytest.raises(RuntimeError, match="'total' is mutated, but it overlaps"):
            op(total, x)
        assert torch.equal(memory, torch.arange(64.0))
    else:
        op(total, x)
        assert torch.equal(total, expected)


def test_inference_mode_and_meta_tensors(name):
    with torch.inference_mode():
        languages.Tir.accumulate(name)(total := torch.ones(3), torch.ones(3))
    assert total.tolist() == [2] * 3
    assert vector_add(x := torch.empty(2, 3, device="meta"), x).shape == (2, 3)


def test_redefinition_replaces_the_op_schema_included(name):
    old = tto.tvm_op(name, languages.square)
    namespace, short = name.split("::")
    packet = getattr(getattr(torch.ops, namespace), short)
    compiled = torch.compile(
        lambda *args: getattr(torch.ops.test, short)(*args), fullgraph=True, backend="aot_eager"
    )
    x = torch.full((1, 4), 3.0)
    assert compiled(x[0]).tolist() == old(x[0]).tolist() == [9] * 4
    with pytest.raises(tto.DefinitionError):
        tto.tvm_op(name, "not a script")
    assert old(x[0])[0] == 9
    new = tto.tvm_op(name, languages.rms_norm)
    for call in (new, old, packet, packet.default, compiled):
        torch.testing.assert_close(call(x, x[0]), x)
    assert copy.deepcopy(new) is new


def test_another_modules_name_is_refused_and_the_built_in_gives_way(name, tmp_path):
    languages.Tir.axpy(name)
    with pytest.raises(tto.DefinitionError, match=r"already defined by module 'support\.languages'"):
        tto.tvm_op(name, languages.square)
    with pytest.raises(tto.DefinitionError, match="already an operator"):
        tto.tvm_op("quantized::add", languages.square)
    code = """
    from support import languages
    x = torch.full((1,), 3.0)
    print(torch.ops.tvm.vector_add(x, x).item(), tto.tvm_op("vector_add", languages.square)(x).item())
    """
    assert processes.run_preloaded(code, tmp_path) == "6.0 9.0"


def test_threads_share_the_first_build(name, device):
    op, barrier, results = languages.Tir.axpy(name), threading.Barrier(8), {}

    def work(number):
        x = torch.full((100 + number,), float(number), device=device)
        barrier.wait()
        results[number] = all(bool((op(x, x) == 3 * number).all()) for _ in range(50))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(range(8), True)


@pytest.mark.gpu
def test_only_the_output_is_allocated():
    x = torch.ones(2**20 + 3, device="cuda")
    vector_add(x, x)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    vector_add(x, x)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


@pytest.mark.gpu
def test_a_new_thread_needs_no_cuda_call_of_its_own():
    x, results = torch.ones(8, device="cuda"), []
    vector_add(x, x)
    thread = threading.Thread(target=lambda: results.append(vector_add(x, x)))
    thread.start()
    thread.join()
    assert results[0].sum() == 16
