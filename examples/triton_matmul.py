"""An autotuned Triton matmul. Its right operand is `strided`, so `weight.T` is not copied."""

import torch
import triton
import triton.language as tl

import torch_tvm_ops as tto

CONFIGS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": 64}, num_warps=warps, num_stages=stages)
    for rows, columns, warps, stages in ((128, 128, 4, 3), (128, 256, 8, 3), (64, 128, 4, 4), (16, 64, 4, 4))
]


@triton.autotune(CONFIGS, key=["n", "k"])
@triton.jit
def matmul_kernel(
    a, b, out, m, n, k, b_down, b_across, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    # Tiles go down bands of eight, so that blocks which run together share operands in the L2 cache.
    per_band = 8 * tl.cdiv(n, COLUMNS)
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(m, ROWS) - 8 * band, 8)
    rows = (8 * band + place % height) * ROWS + tl.arange(0, ROWS)
    columns = place // height * COLUMNS + tl.arange(0, COLUMNS)
    inner = tl.arange(0, DEPTH)
    left = a + rows[:, None] * k + inner[None, :]
    right = b + inner[:, None] * b_down + columns[None, :] * b_across
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        x = tl.load(left, (rows[:, None] < m) & (inner[None, :] < k - start), other=0)
        y = tl.load(right, (inner[:, None] < k - start) & (columns[None, :] < n), other=0)
        total = tl.dot(x, y, total)
        left += DEPTH
        right += DEPTH * b_down
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + rows[:, None] * n + columns[None, :], total.to(out.dtype.element_ty), inside)


matmul = tto.triton_op(
    "examples::matmul",
    matmul_kernel,
    signature="(a: T[*m, k], b: strided[T[k, n]]) -> T[*m, n]",
    args=("a", "b", "out", "m", "n", "k", "stride(b, 0)", "stride(b, 1)"),
    grid="ceildiv(m, ROWS) * ceildiv(n, COLUMNS)",
    batch_dim="m",
)

if __name__ == "__main__":
    x, weight = torch.randn(2, 1024, 1024, device="cuda", dtype=torch.float16)
    print((matmul(x, weight.T) - x @ weight.T).abs().max())
