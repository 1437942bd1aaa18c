"""Stores what a release writes, for later releases to open: `python tests/data/make.py FOLDER`.

Run it once for each release that changes a stored format, under that release, and never again for
that folder. tests/deploy/test_released.py opens every folder.
"""

import pickle
import sys
from pathlib import Path

import torch

import torch_tvm_ops as tto

GATE = """
@R.function
def gate(a: R.Tensor(("n", "d"), "float32"), b: R.Tensor(("d",), "float32")):
    return R.nn.softmax(R.nn.silu(a) * b)
"""
DECAY = """
@T.prim_func
def decay(x: T.Buffer(("n", "d"), "float32"), state: T.Buffer(("n",), "float32")):
    for i in range(n):
        for j in range(d):
            state[i] = state[i] * T.float32(0.5) + x[i, j]
"""
SQUARE = """
@R.function
def square(x: R.Tensor):
    return x * x
"""
HALVE = """
@R.function
def halve(x: R.Tensor(("n",), "float32")):
    return x * R.const(0.5, "float32")
"""
AXPY = """
__global__ void axpy(const float* x, const float* y, float a, float* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a * x[i] + y[i];
}
"""
RAMP = """
@T.prim_func
def ramp(x: T.Buffer(("n",), "int32"), y: T.Buffer(("m",), "int32")):
    for i in range(m):
        y[i] = T.int32(i)
"""
TWICE = "at::Tensor twice(const at::Tensor& x) { return x * 2; }"


def shifted(
    x: torch.Tensor, more: list[torch.Tensor], step: int = 1, *, mode: str = "tanh"
) -> list[torch.Tensor]:
    return [torch.nn.functional.gelu(x @ more[0] * 0.5**step, approximate=mode).T, x.sort().values]


def main(folder):
    gate = tto.tvm_op("released::gate", GATE)
    decay = tto.tvm_op("released::decay", DECAY, mutates_args=("state",))
    signature = "(x: float32[n], y: float32[n], a: float = 2.0) -> float32[n]"
    axpy = tto.cuda_op("released::axpy", AXPY, signature=signature, grid="ceildiv(n, 256)", block=256)
    x = torch.empty(64, 64, device="meta")
    builds = [op.build(x, x[0], arch=arch) for op in (gate, decay) for arch in ("cpu", "sm_90")]
    tto.save(folder / "ops.tto", [*builds, axpy.build(x[0], x[0], arch="sm_90")])
    square = tto.tvm_op("released::square", SQUARE)
    builds = [square.build(each, arch=arch) for each in (x[0], x.double()) for arch in ("cpu", "sm_90")]
    tto.save(folder / "open.tto", builds)
    traced = tto.torch_op("released::shifted", shifted)
    tto.save(folder / "traced.tto", [traced.build(x[:32], [x], arch=arch) for arch in ("cpu", "sm_90")])
    signature = "(x: T[n]) -> T[num_sms + (sizeof(T) if n > 2 else 0)]"
    ramp = tto.tvm_op("released::ramp", RAMP, signature=signature)
    tto.save(folder / "expressions.tto", [ramp.build(x[0].int(), arch=arch) for arch in ("cpu", "sm_90")])
    twice = tto.cuda_op("released::twice", TWICE, signature="(x: T[*n]) -> T[*n]")
    tto.save(folder / "tied.tto", [twice.build(x, arch=arch) for arch in ("cpu", "sm_90")])
    halve = tto.tvm_op("released::halve", HALVE)
    tto.save(folder / "cpp.tto", [halve.build(x[0], arch=arch) for arch in ("cpu", "sm_90")], for_cpp=True)
    (folder / "ops.pickle").write_bytes(pickle.dumps({"gate": gate, "add": tto.vector_add}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
