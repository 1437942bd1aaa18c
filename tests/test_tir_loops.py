"""Plain loop nests, against the same text run by Python. Compiling must never change their meaning."""

import random
import textwrap
import types

import numpy as np
import pytest
import torch

import torch_tvm_ops as tto

SHAPES = {"x": "n, d", "y": "n, d", "a": "n,", "b": "d,", "s": "1,"}  # All but x may be written.
AS_PYTHON = types.SimpleNamespace(max=max, int64=np.int64)

NESTS = {
    "a store in a loop with no turns": "for i in range(1, n):\n    s[0] = T.int64(0)",
    "an inner loop with no turns": "for i in range(n):\n    for j in range(d - 1):\n        a[i] = x[i, 0]",
    "a first turn that never comes": """
for i in range(n):
    for j in range(d - 1):
        if j == 0:
            a[i] = T.int64(0)
        a[i] += x[i, j]""",
    "a sum that starts again in each row": """
for i in range(n):
    for j in range(d):
        if j == 0:
            b[0] = T.int64(0)
        b[0] += x[i, j]""",
    "a reset after the update": """
for i in range(n):
    for j in range(d):
        a[i] += x[i, j]
        if j == 0:
            a[i] = T.int64(0)""",
    "a reset under a condition": """
for i in range(n):
    for j in range(d):
        if x[i, j] > 0:
            if j == 0:
                a[i] = T.int64(0)
        a[i] += x[i, j]""",
    "a first value from the data": """
for i in range(n):
    for j in range(d):
        if j == 0:
            a[i] = x[i, j]
        else:
            a[i] = T.max(a[i], x[i, j])""",
    "the last turn's value of a variable": """
for i in range(n):
    t = x[i, 0]
    for j in range(d):
        t += x[i, j]
        b[j] = t""",
}


# These have no parallel meaning as whole-tensor steps, so they must be left as written.
NOT_LIFTED = {
    "a sum that starts again in each row",
    "a reset after the update",
    "the last turn's value of a variable",
}


@pytest.fixture
def _only_lifted(monkeypatch):
    def refuse(*_):
        raise tto.CompileError("not lifted")

    monkeypatch.setattr("torch_tvm_ops.frontends.tir._as_written", refuse)


def define(name, body):
    lines = [f'{key} = T.match_buffer({key}_, ({shape}), "int64")' for key, shape in SHAPES.items()]
    text = "\n".join(["n, d = T.int64(), T.int64()", *lines, body.strip("\n")])
    head = f"@T.prim_func\ndef f({', '.join(f'{key}_: T.handle' for key in SHAPES)}):\n"
    return tto.tvm_op(name, head + textwrap.indent(text, "    "), mutates_args=tuple("yabs"))


def samples(n, d):
    shapes = {key: eval(shape, {"n": n, "d": d}) for key, shape in SHAPES.items()}
    return {key: torch.randint(-3, 4, shape) for key, shape in shapes.items()}


def assert_like_python(op, body, device):
    for n, d in ((1, 1), (6, 5)):
        arrays = {key: tensor.numpy() for key, tensor in samples(n, d).items()}
        tensors = [torch.tensor(array, device=device) for array in arrays.values()]
        op(*tensors)
        exec(body, {**arrays, "n": n, "d": d, "T": AS_PYTHON})
        assert [t.tolist() for t in tensors] == [array.tolist() for array in arrays.values()], body


def lifts_faithfully(name, body, device):
    """False if it is not lifted. If it is, it must agree with Python."""
    try:
        assert_like_python(define(name, body), body, device)
    except tto.CompileError as error:
        assert "not lifted" in str(error), body
        return False
    return True


@pytest.mark.usefixtures("_only_lifted")
@pytest.mark.parametrize("label", NESTS)
def test_nests(label, gpu_code, name):
    assert lifts_faithfully(name, NESTS[label], gpu_code) == (label not in NOT_LIFTED)


def _random_nest(generator):
    def statement(sample, places):
        place, value = generator.choice(places), generator.choice(["T.int64(1)", "t", *places, *[sample] * 3])
        line = generator.choice(["{0} = {1}", "{0} += {1}", "{0} = T.max({0}, {1})"]).format(place, value)
        test = generator.choice([None] * 6 + ["i == 0", f"{sample} > 0"] + ["j == 0"] * 3 * ("j" in sample))
        return f"if {test}:\n    {line}" if test else line

    rows, columns = (generator.choice([f"range({size})", f"range(1, {size})"]) for size in "nd")
    places = ["t", "a[i]", "b[j]", "y[i, j]", "s[0]"]
    inner = [statement("x[i, j]", places) for _ in range(generator.randint(1, 2))]
    lines = ["t = x[i, 0]", f"for j in {columns}:", textwrap.indent("\n".join(inner), "    ")]
    lines += [statement("x[i, 0]", ["a[i]", "s[0]"]) for _ in range(generator.randint(0, 1))]
    return f"for i in {rows}:\n" + textwrap.indent("\n".join(lines), "    ")


@pytest.mark.usefixtures("_only_lifted")
def test_random_nests(name):
    lifted = [lifts_faithfully(name, _random_nest(random.Random(seed)), "cpu") for seed in range(200)]
    assert sum(lifted) >= 30


def test_a_parallel_loop_with_no_turns_launches_nothing(name):
    body = "for i in range(n):\n    for j in range(0):\n        y[i, j] = y[i, j] * y[i, j] + a[i]\n"
    body += "for i in range(n):\n    for j in range(i):\n        a[i] += x[j, 0]"
    source = define(name, body).build(*samples(6, 5).values(), arch="sm_90").source
    assert source.count("__global__") == 2  # One kernel, declared first.


@pytest.mark.parametrize(
    "statement",
    [
        "if b[j] > 0:\n    if i == 0:\n        a[i] = T.int64(9)\nelse:\n    a[i] = a[i] * 2 + x[i, j]",
        "a[i] = a[i] * 2 + x[(n - 1 - i) % 2, 0]",
        "a[i] = a[i] * 2 + x[(d - 1 - j) % 3, 0]",
    ],
    ids=["an else after a nested if", "a falling outer index", "a falling inner index"],
)
def test_what_tvm_alone_would_miscompile(statement, device, name):
    """No rule takes this recurrence, so the nest is compiled as written."""
    body = "for i in range(n):\n    for j in range(d):\n" + textwrap.indent(statement, " " * 8)
    op = define(name, body)
    op.build(*samples(6, 5).values(), arch="sm_90")
    assert_like_python(op, body, device)
