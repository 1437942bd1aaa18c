"""Row kernels that are hard to keep at bandwidth: odd widths, small sums, and float8 results."""

import torch
import torch.nn.functional as F
from tvm import relax
from tvm.relax import op as R

from .rows import workload
from .workload import BF16, F16, F32, Workload, by, randn, relax_module

FLOAT8_MAX = 448.0


def _quantised(x, w):
    normed = R.nn.rms_norm(R.astype(x, "float32"), R.astype(w, "float32"))
    scale = R.max(R.abs(normed), axis=1, keepdims=True) / relax.const(FLOAT8_MAX)
    return R.astype(normed / scale, "float8_e4m3fn"), scale


def _torch_quantised(x, w):
    wide = torch.promote_types(x.dtype, F32)
    normed = F.rms_norm(x.to(wide), w.shape, w.to(wide), 1e-5)
    scale = normed.abs().amax(1, keepdim=True) / FLOAT8_MAX
    return (normed / scale).to(torch.float8_e4m3fn), scale


def to_float8(n: int, d: int) -> Workload:
    return Workload(
        f"rms_norm to float8 bfloat16, {n} x {d}",
        lambda: relax_module(_quantised, (("n", "d"), BF16), (("d",), BF16)),
        _torch_quantised,
        randn(BF16, (n, d), (d,)),
        target=1.0,
        tolerance=1e-3,  # A last bit in float32 can tip a rounding to float8.
    )


def middle_softmax(*shape: int) -> Workload:
    return Workload(
        f"softmax over the middle axis float32, {by(*shape)}",
        lambda: relax_module(lambda x: R.nn.softmax(x, 1), (("n", "c", "d"), F32)),
        lambda x: x.softmax(1),
        randn(F32, shape),
    )


def _row(*args, target: float = 1.05) -> Workload:
    found = workload(*args)
    found.target, found.for_tvm = target, None
    return found


WORKLOADS = [
    to_float8(32768, 4096),
    to_float8(8192, 7168),
    _row("log_softmax", BF16, 4096, 50257, target=1.0),
    _row("log_softmax", BF16, 1024, 49153, target=1.0),
    middle_softmax(64, 21, 2**15),
    middle_softmax(4096, 5, 2048),
    _row("softmax", F16, 2**19, 77),
    _row("softmax", F16, 2**17, 257),
    _row("softmax", F16, 2**16, 577),
    _row("transpose", BF16, 2**21, 17),
    _row("column sum", F32, 1024, 1024),
    _row("sum", F32, 2**20),
]
