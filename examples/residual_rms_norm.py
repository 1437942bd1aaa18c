"""`residual += x + bias`, and the RMSNorm of the new residual, in one CUDA kernel.

The row's width picks how many 16-byte packs each thread keeps in registers: one build for each
power of two.
"""

from pathlib import Path

import torch

import torch_tvm_ops as tto

residual_rms_norm = tto.cuda_op(
    "examples::residual_rms_norm",
    Path(__file__).with_suffix(".cu"),
    signature="""(x: T[*n, d], residual: T[*n, d], weight: T[d], bias: T[d] | None = None,
                  eps: float = 1e-6) -> T[*n, d]""",
    mutates_args=("residual",),
    requires=("d % 8 == 0", "d <= 32768"),
    batch_dim="n",
    constants={
        "THREADS": "min(max(next_pow2(d) // 32, 32), 1024)",
        "PACKS": "ceildiv(next_pow2(d), 8 * THREADS)",
    },
    args=("x", "residual", "weight", "bias", "eps", "out", "d"),
    grid="n",
    block="THREADS",
)

if __name__ == "__main__":
    x, residual = torch.randn(2, 4, 4096, device="cuda", dtype=torch.bfloat16)
    print(residual_rms_norm(x, residual, torch.ones_like(x[0])))
