"""Kernel time of vector_add beside torch.add's, and of the examples beside their own launchers'."""

import importlib.util
import statistics
import sys

import torch
import triton

import torch_tvm_ops as tto
from examples import triton_matmul

from .timing import Work, hardware, kernel_time, report


def compare(label: str, ours: Work, theirs: Work, limit: float) -> bool:
    """The two take turns, since a GPU's clock drifts under load."""
    rounds = [
        (kernel_time(ours), kernel_time(theirs))[::order]
        if order > 0
        else (kernel_time(theirs), kernel_time(ours))[::-1]
        for order in (1, -1) * 3
    ]
    own, other = map(statistics.median, zip(*rounds, strict=True))
    return report(f"{label}, {own:.1f} / {other:.1f} µs", own / other, limit)


def vector_add(size: int, dtype: torch.dtype) -> bool:
    x, y = (torch.randn(size, device="cuda", dtype=dtype) for _ in range(2))
    assert torch.equal(tto.vector_add(x, y), x + y)
    return compare(
        f"vector_add / torch.add, {size} {dtype}", lambda: tto.vector_add(x, y), lambda: x + y, 1.03
    )


def matmul(size: int = 4096) -> bool:
    x, weight, out = torch.randn(3, size, size, device="cuda", dtype=torch.float16).unbind()

    def own_launcher() -> None:
        grid = lambda meta: (triton.cdiv(size, meta["ROWS"]) * triton.cdiv(size, meta["COLUMNS"]),)  # noqa: E731
        triton_matmul.matmul_kernel[grid](x, weight.T, out, size, size, size, 1, size)

    return compare(
        "Triton matmul / its launcher", lambda: triton_matmul.matmul(x, weight.T), own_launcher, 1.02
    )


def tma_transpose() -> bool:
    from cutlass import cute

    from examples.cute_tma_transpose import launch_transpose, transpose

    x, out = torch.randn(16384, 8192, device="cuda"), torch.empty(8192, 16384, device="cuda")
    tensors = [
        cute.runtime.from_dlpack(t, assumed_align=16).mark_layout_dynamic(leading_dim=1) for t in (x, out)
    ]
    compiled = cute.compile(launch_transpose, *tensors)
    return compare("CuteDSL transpose / its launcher", lambda: transpose(x), lambda: compiled(*tensors), 1.02)


def main() -> bool:
    print(hardware())
    results = [
        vector_add(size, dtype) for size in (2**27, 2**27 + 3) for dtype in (torch.float32, torch.bfloat16)
    ]
    return all([*results, matmul(), not importlib.util.find_spec("cutlass") or tma_transpose()])


if __name__ == "__main__":
    sys.exit(not main())
