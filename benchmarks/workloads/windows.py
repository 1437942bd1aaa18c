"""Depthwise convolutions and pools."""

import torch
import torch.nn.functional as F
from tvm.relax import op as R

from .workload import BF16, F16, F32, Workload, by, name_of, randn, relax_module


def causal(dtype: torch.dtype, n: int, channels: int, length: int) -> Workload:
    def ours(x, w):
        return R.nn.silu(R.nn.conv1d(x, w, padding=(3, 0), groups=channels))

    return Workload(
        f"causal conv1d and silu {name_of(dtype)}, {by(n, channels, length)}",
        lambda: relax_module(ours, (("n", channels, "t"), dtype), ((channels, 1, 4), dtype)),
        lambda x, w: F.silu(F.conv1d(x, w, padding=3, groups=channels)[..., :length]),
        randn(dtype, (n, channels, length), (channels, 1, 4)),
        target=0.15,
    )


def pool(dtype: torch.dtype, stride: int, *shape: int) -> Workload:
    return Workload(
        f"3 x 3 max pool, stride {stride} {name_of(dtype)}, {by(*shape)}",
        lambda: relax_module(lambda x: R.nn.max_pool2d(x, 3, stride, 1), (("n", "c", "h", "w"), dtype)),
        lambda x: F.max_pool2d(x, 3, stride, 1),
        randn(dtype, shape),
        target=1.0,
    )


WORKLOADS = [
    causal(BF16, 8, 2048, 4096),
    causal(F16, 4, 5120, 2000),
    pool(F32, 2, 64, 64, 112, 112),
    pool(F16, 1, 64, 256, 56, 56),
]
