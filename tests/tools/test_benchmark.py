"""What `benchmark` counts and prints. No test depends on how long anything takes."""

import functools

import pytest
import torch
from support import languages

import torch_tvm_ops as tto
from torch_tvm_ops.tools import benchmarking, timing


def rows(result):
    return {line.split()[0]: line.split()[1:] for line in str(result).splitlines()[3:]}


def test_an_op_beside_its_reference(device, monkeypatch):
    if device == "cpu":  # Inductor would take longer than all the other tests here.
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    x, y = torch.randn(2, 50, 20, device=device)
    state = torch.get_rng_state()
    result = tto.benchmark(tto.vector_add, x, y[0].expand(50, 20), reference=torch.add)
    assert result.bytes == 4 * (1000 + 20 + 1000) and torch.equal(torch.get_rng_state(), state)
    assert result.floor_us == result.bytes / timing.copy_bandwidth(x.device)
    for label, times in (("op", result), ("eager", result.eager), ("Inductor", result.inductor)):
        assert times.host_us > 0 and times.kernel_us > 0
        cells = (times.host_us, times.kernel_us, result.bytes / times.kernel_us / 1e3)
        share = f"{result.floor_us / times.kernel_us:.0%}"
        assert rows(result)[label] == [*(f"{cell:.1f}" for cell in cells), share]


def test_a_mutating_op_is_timed_on_copies(name, device):
    total, x = torch.zeros(100, device=device), torch.ones(100, device=device, requires_grad=True)
    result = tto.benchmark(languages.Tir.accumulate(name), total, x=x)
    assert result.bytes == 3 * 400 and not total.any()
    assert result.eager is result.inductor is None and "eager" not in rows(result)


def test_arithmetic_can_set_the_floor_and_inductor_can_fail(name, device, monkeypatch):
    def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b

    monkeypatch.setattr(benchmarking, "_compiled", lambda reference: lambda *args: 1 / 0)
    monkeypatch.setattr(timing, "copy_bandwidth", lambda device: 1e18)
    x = torch.randn(32, 32, device=device)
    result = tto.benchmark(tto.torch_op(name, product), x, x, reference=product)
    assert "for 65,536 operations" in str(result) and result.eager and result.inductor is None
    assert "Inductor cannot run the reference: division by zero" in str(result)


def test_one_reference_is_compiled_for_any_number_of_shapes(monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_(function, backend=backend, **options)
    )
    with torch._dynamo.config.patch(recompile_limit=1):
        for n in (2, 3, 4):
            benchmarking._compiled(torch.neg)(torch.ones(n))
    assert len(graphs) == 3


def test_bad_input():
    with pytest.raises(TypeError, match="benchmark takes an Op"):
        tto.benchmark(torch.add)
    with pytest.raises(TypeError, match="reference must be a PyTorch function"):
        tto.benchmark(tto.vector_add, torch.ones(1), torch.ones(1), reference=1)
    with pytest.raises(tto.CallError, match="argument 'y' is missing"):
        tto.benchmark(tto.vector_add, torch.ones(1))
