"""Matrix products in plain loops, products with quantised weights, distances, and tiny matrices."""

import functools

import torch
import torch.nn.functional as F
from tvm.relax import op as R

from .workload import BF16, F16, F32, Workload, by, name_of, prim_func, randn, relax_module

GROUP = 128  # int4 weights that share a scale


def in_loops(dtype: torch.dtype, m: int, n: int, d: int, relu: bool = False) -> Workload:
    t = name_of(dtype)
    body = f"""
        for i, j in T.grid(m, n):
            s = T.float32(0)
            for k in range(d):
                s += T.float32(a[i, k]) * T.float32(b[k, j])
            y[i, j] = T.{t}({"T.max(s, 0)" if relu else "s"})
    """
    return Workload(
        f"matmul{' and relu' * relu} in loops {t}, {by(m, n, d)}",
        prim_func(body, a=f"{t} m, d", b=f"{t} d, n", y=f"{t} m, n"),
        (lambda a, b: (a @ b).relu()) if relu else torch.matmul,
        randn(dtype, (m, d), (d, n)),
        by_aten=True,
    )


def _torch_int4(x, packed, scales):
    codes = packed[:, :, None] >> torch.arange(0, 32, 4, device=x.device, dtype=torch.int32) & 15
    weights = (codes - 8).to(x.dtype).view(*scales.shape, GROUP) * scales[:, :, None]
    return F.linear(x, weights.flatten(1))


def _special_int4(x, packed, scales):
    """It packs in an order of its own, which makes no difference to its time."""
    weights = torch._convert_weight_to_int4pack(packed.view(torch.uint8), 8)
    with_zeros = torch.stack((scales.T, torch.zeros_like(scales.T)), 2).contiguous()
    return functools.partial(torch._weight_int4pack_mm, x, weights, GROUP, with_zeros)


def int4(m: int, n: int, d: int, target: float) -> Workload:
    body = f"""
        for i, j in T.grid(m, n):
            s = T.float32(0)
            for k in range(d):
                code = (w[j, k // 8] >> k % 8 * 4) & 15
                s += T.float32(x[i, k]) * (T.float32(code - 8) * T.float32(scales[j, k // {GROUP}]))
            y[i, j] = T.bfloat16(s)
    """

    def inputs(device: str) -> list[torch.Tensor]:
        x, scales = randn(BF16, (m, d), (n, d // GROUP))(device)
        return [x, torch.randint(-(2**31), 2**31, (n, d // 8), device=device, dtype=torch.int32), scales]

    buffers = {"x": "bfloat16 m, d", "w": "int32 n, d // 8", "scales": f"bfloat16 n, d // {GROUP}"}
    source = prim_func(body, **buffers, y="bfloat16 m, n")
    return Workload(
        f"int4 weights, {by(n, d)}, rows: {m}", source, _torch_int4, inputs, target, _special_int4
    )


def int8(m: int, n: int, d: int) -> Workload:
    def ours(x, w, scales):
        return R.linear(x, R.astype(w, "bfloat16")) * scales

    def inputs(device: str) -> list[torch.Tensor]:
        x, scales = randn(BF16, (m, d), (n,))(device)
        return [x, torch.randint(-128, 128, (n, d), device=device, dtype=torch.int8), scales]

    return Workload(
        f"int8 weights, {by(n, d)}, rows: {m}",
        lambda: relax_module(ours, (("m", "d"), BF16), (("n", "d"), torch.int8), (("n",), BF16)),
        lambda x, w, scales: F.linear(x, w.to(x.dtype)) * scales,
        inputs,
        target=0.35,
        special=lambda *inputs: functools.partial(torch._weight_int8pack_mm, *inputs),
    )


def distances(m: int, n: int, d: int) -> Workload:
    def ours(p, q):
        return R.sum(R.abs(R.expand_dims(p, 1) - R.expand_dims(q, 0)), axis=2)

    return Workload(
        f"L1 distances float32, {by(m, n, d)}",
        lambda: relax_module(ours, (("m", "d"), F32), (("n", "d"), F32)),
        lambda p, q: (p[:, None] - q).abs_().sum(2),
        randn(F32, (m, d), (n, d)),
        target=0.35,
        special=lambda p, q: functools.partial(torch.cdist, p, q, 1),
    )


def tiny(count: int, side: int) -> Workload:
    return Workload(
        f"tiny products float32, {by(count, side, side)}",
        lambda: relax_module(R.matmul, *[(("n", side, side), F32)] * 2),
        torch.matmul,
        randn(F32, *[(count, side, side)] * 2),
        compiled=lambda a, b: (a[..., None] * b[:, None]).sum(2),
    )


WORKLOADS = [
    in_loops(F16, 3072, 2048, 5120),
    in_loops(F16, 3072, 2048, 5120, relu=True),
    in_loops(F32, 3072, 2048, 5120),
    in_loops(BF16, 1000, 4096, 1024, relu=True),
    int4(1, 28672, 8192, target=1.0),
    int4(16, 28672, 8192, target=0.5),
    int4(1, 4096, 14336, target=1.0),
    int4(16, 4096, 14336, target=0.5),
    int8(4, 14336, 8192),
    int8(8, 4096, 11008),
    distances(2048, 4096, 128),
    distances(3000, 1500, 100),
    tiny(10**6, 4),
    tiny(2 * 10**6, 3),
]
