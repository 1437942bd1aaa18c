"""Recurrences, histograms and expert routing."""

import functools

import torch
from torch._higher_order_ops.associative_scan import associative_scan
from tvm.relax import op as R

from .workload import F32, Workload, by, name_of, prim_func, randn, relax_module


def _by_doubling(a, x, dim):
    """The usual way to write a linear recurrence in torch, in log2(length) steps."""
    a, x = a.movedim(dim, 0), x.movedim(dim, 0)
    for step in (2**power for power in range((len(x) - 1).bit_length())):
        x = torch.cat((x[:step], torch.addcmul(x[step:], a[step:], x[:-step])))
        a = torch.cat((a[:step], a[step:] * a[:-step]))
    return x.movedim(0, dim)


def _compose(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def recurrence(*shape: int) -> Workload:
    """Along the second dimension. Inductor gets torch's `associative_scan`."""
    rows, at, sizes = (
        ("i in range(n)", "i, t", "n, d")
        if len(shape) == 2
        else ("i, j in T.grid(n, c)", "i, t, j", "n, d, c")
    )
    body = f"""
        for {rows}:
            h = T.float32(0)
            for t in range(d):
                h = a[{at}] * h + x[{at}]
                y[{at}] = h
    """
    return Workload(
        f"linear recurrence float32, {by(*shape)}",
        prim_func(body, **dict.fromkeys("axy", f"float32 {sizes}")),
        functools.partial(_by_doubling, dim=1),
        lambda device: [torch.rand(shape, device=device), torch.randn(shape, device=device)],
        target=0.15,
        compiled=lambda a, x: associative_scan(_compose, (a, x), 1)[1],
    )


def histogram(dtype: torch.dtype, n: int, bins: int) -> Workload:
    body = f"""
        for b in range({bins}):
            counts[b] = 0
        for i in range(n):
            counts[x[i]] += 1
    """
    return Workload(
        f"histogram {name_of(dtype)}, {n} in {bins} bins",
        prim_func(body, x=f"{name_of(dtype)} n", counts=f"int32 {bins}"),
        lambda x: torch.bincount(x, minlength=bins),
        lambda device: [torch.randint(bins, (n,), device=device, dtype=dtype)],
        target=0.5,
        special=lambda x: functools.partial(torch.histc, x, bins, 0, bins),
        compiled=False,
    )


def routing(n: int, experts: int, k: int) -> Workload:
    def ours(x):
        best = R.topk(R.nn.softmax(x), k, dtype="int64")
        return best[0] / R.sum(best[0], 1, keepdims=True), best[1]

    def theirs(x):
        weights, chosen = x.softmax(1).topk(k)
        return weights / weights.sum(1, keepdim=True), chosen

    return Workload(
        f"expert routing float32, top {k} of {by(n, experts)}",
        lambda: relax_module(ours, (("n", "d"), F32)),
        theirs,
        randn(F32, (n, experts)),
        target=0.15,
        tolerance=5e-3,  # Two experts whose weights round alike may swap places.
    )


WORKLOADS = [
    recurrence(4096, 8192),
    recurrence(8, 2048, 2048),
    histogram(torch.int32, 2**26, 256),
    histogram(torch.int32, 2**25 + 1, 1000),
    routing(65536, 64, 4),
    routing(16384, 256, 8),
]
