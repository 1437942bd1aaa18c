"""The CPU's vector functions, against exact results, over every magnitude of float32."""

import math

import pytest
import torch
from support.traced import of_tensors

from torch_tvm_ops.spec.target import CPUS, Target

# The most that each may be off, in units of the last place. torch's own are within 1, or 1.5e-7 for erf in gelu.
LIMITS = {
    "exp": 1.1,
    "exp2": 1.1,
    "expm1": 2,
    "log": 1,
    "log2": 1.5,
    "log1p": 1.1,
    "tanh": 1.1,
    "erf": 1.1,
    "sin": 1.6,
    "cos": 1.6,
}
SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    math.inf,
    -math.inf,
    math.nan,
    1e-45,
    88.72,
    88.73,
    -103.9,
    -104.0,
    127.99,
    128.0,
    -149.5,
    3.4e38,
]


@pytest.mark.parametrize("arch", CPUS)
def test_accuracy(name, arch, monkeypatch):
    if not Target(arch).runs_on(Target.of(torch.device("cpu"))):
        pytest.skip("this machine lacks those instructions")
    monkeypatch.setattr(Target, "of", staticmethod(lambda device: Target(arch)))
    every = torch.arange(-(2**31), 2**31, 16411).to(torch.int32).view(torch.float32)
    x = torch.cat(
        [torch.tensor(SPECIAL), every, torch.randn(200_000) * 2, torch.arange(1, 5000) * (math.pi / 2)]
    )
    results = of_tensors(name, lambda x: [getattr(torch, function)(x) for function in LIMITS])(x)
    errors = {}
    for function, ours in zip(LIMITS, results, strict=True):
        exact = getattr(torch, function)(x.double())
        is_plain = exact.float().isfinite() & (exact != 0)
        torch.testing.assert_close(ours[~is_plain], exact.float()[~is_plain], rtol=0, atol=0, equal_nan=True)
        assert torch.equal(ours[:2].signbit()[exact[:2] == 0], exact[:2].signbit()[exact[:2] == 0]), function
        last_place = 2.0 ** (exact.abs().log2().floor().clamp(min=-126) - 23)
        errors[function] = float(((ours - exact).abs() / last_place)[is_plain].max())
    slack = 0.3 * (arch == "cpu")  # It may have no fused multiply-add.
    assert {f: error for f, error in errors.items() if not error <= LIMITS[f] + slack} == {}, errors
