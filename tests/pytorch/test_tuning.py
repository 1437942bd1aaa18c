"""`tune=True`: the first call of a class times some schedules, and the winner is cached."""

import pytest
import torch
from support.scripts import script

import torch_tvm_ops as tto
from torch_tvm_ops.pytorch import definition, tuning

BODY = "for i in range(n):\n    h = T.float32(0)\n    for t in range(d):\n        h = h * {} + x[i, t]\n        x[i, t] = h"


def expected(length, factor):
    return (1 - factor ** torch.arange(1, length + 1)) / (1 - factor)


def test_the_fastest_is_kept_and_no_argument_is_changed_by_trials(gpu_code, name, monkeypatch):
    times = [3.0, 5.0, 1.0]

    def clock(prepare, call, device):
        prepare()
        call()
        return times.pop(0)

    monkeypatch.setattr(definition.Definition, "can_run", lambda *_: True)
    monkeypatch.setattr(tuning, "microseconds", clock)
    source = script("x[n, d]", BODY.format(0.5))
    for _ in range(2):  # Defined again, it is found in the cache: the clock has no more times to give.
        op, x = tto.tvm_op(name, source, mutates_args=("x",), tune=True), torch.ones(3, 512, device=gpu_code)
        op(x)
        torch.testing.assert_close(x.cpu(), expected(512, 0.5).expand(3, -1))
    assert not times and "Tuning chose scan.elements = 32: 1.0 µs" in op.build(x).explain()


def test_a_build_with_no_data_is_not_tuned(name):
    op = tto.tvm_op(name, script("x[n, d]", BODY.format(0.25)), mutates_args=("x",), tune=True)
    assert "not tuned yet" in op.build(torch.empty(3, 512, device="meta"), arch="sm_90").explain()


@pytest.mark.gpu
def test_tuning_on_the_gpu(name):
    op = tto.tvm_op(name, script("x[n, d]", BODY.format(0.75)), mutates_args=("x",), tune=True)
    op(x := torch.ones(512, 4096, device="cuda"))
    torch.testing.assert_close(x.cpu(), expected(4096, 0.75).expand(512, -1))
    assert "Tuning chose" in op.build(x).explain()
