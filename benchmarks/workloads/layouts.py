"""Arguments that are declared dense, and are slices or channels-last images."""

import torch
import torch.nn.functional as F
from tvm.relax import op as R

from .workload import BF16, F16, F32, Workload, by, name_of, randn, relax_module


def halves(dtype: torch.dtype, n: int, d: int) -> Workload:
    return Workload(
        f"silu(a) * b on halves {name_of(dtype)}, {by(n, d)}",
        lambda: relax_module(lambda a, b: R.nn.silu(a) * b, *[(("n", "d"), dtype)] * 2),
        lambda a, b: F.silu(a) * b,
        lambda device: list(torch.randn(n, 2 * d, device=device, dtype=dtype).chunk(2, 1)),
        target=1.03,
    )


def channels_last(dtype: torch.dtype, *shape: int) -> Workload:
    """Our result is contiguous, as every op's is. The peers' stay channels-last."""

    def inputs(device: str) -> list[torch.Tensor]:
        x, bias = randn(dtype, shape, (shape[1], 1, 1))(device)
        return [x.contiguous(memory_format=torch.channels_last), bias]

    return Workload(
        f"bias and relu, channels-last {name_of(dtype)}, {by(*shape)}",
        lambda: relax_module(
            lambda x, b: R.nn.relu(x + b), (("n", "c", "h", "w"), dtype), (("c", 1, 1), dtype)
        ),
        lambda x, bias: (x + bias).relu(),
        inputs,
        target=1.15,
    )


WORKLOADS = [
    halves(BF16, 16384, 8192),
    halves(F32, 4096, 11008),
    channels_last(F16, 64, 256, 56, 56),
    channels_last(F32, 32, 96, 112, 112),
]
