"""The largest element of a tensor and its position, by CUB, from a CUDA host function.

A host function launches for itself, on torch's stream, and gets its temporary storage from torch.
It needs nvcc.
"""

from pathlib import Path

import torch

import torch_tvm_ops as tto

arg_max = tto.cuda_op(
    "examples::arg_max",
    Path(__file__).with_suffix(".cu"),
    signature="(x: T[*n]) -> (T[()], int64[()])",
    requires="n > 0",
)

if __name__ == "__main__":
    x = torch.randn(1000, 1000, device="cuda")
    print(arg_max(x), x.flatten().max(0))
