"""The host's cost for one call, beside torch.add and torch's own routes."""

import importlib.util
import sys

import torch
import triton
import triton.language as tl
import tvm
from tvm.script import relax as R
from tvm.script import tirx as T

import torch_tvm_ops as tto

from .timing import DEVICE, hardware, report, wall_times

SIGNATURE = "(x: float32[*n], y: float32[*n]) -> float32[*n]"
SIZE = 1024 if DEVICE == "cuda" else 16  # so that the kernel's own time does not count
CHAIN = 50  # calls in one compiled graph, so that its own cost is spread thin
CUDA = """__global__ void add(const float* x, const float* y, float* out, int n) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  if (i < n) out[i] = x[i] + y[i];
}"""


@R.function
def relax_add(x: R.Tensor(("n",), "float32"), y: R.Tensor(("n",), "float32")):
    return x + y


@T.prim_func(s_tir=True)
def bound_add(a: T.handle, b: T.handle, c: T.handle):
    n = T.int32()
    x = T.match_buffer(a, (n,), "float32")
    y = T.match_buffer(b, (n,), "float32")
    z = T.match_buffer(c, (n,), "float32")
    for block in T.thread_binding(T.ceildiv(n, 256), "blockIdx.x"):
        for thread in T.thread_binding(256, "threadIdx.x"):
            if block * 256 + thread < n:
                z[block * 256 + thread] = x[block * 256 + thread] + y[block * 256 + thread]


@T.prim_func(s_tir=True)
def serial_add(a: T.handle, b: T.handle, c: T.handle):
    n = T.int32()
    x = T.match_buffer(a, (n,), "float32")
    y = T.match_buffer(b, (n,), "float32")
    z = T.match_buffer(c, (n,), "float32")
    for i in range(n):
        z[i] = x[i] + y[i]


@triton.jit
def triton_add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def python_add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x + y


def ours() -> dict:
    ops = {
        "Relax": tto.tvm_op("bench::relax", relax_add),
        "torch_op": tto.torch_op("bench::traced", python_add),
        "with a gradient": tto.tvm_op("bench::with_gradient", relax_add),
    }
    ops["with a gradient"].register_autograd(lambda ctx, grad: (grad, grad))
    if DEVICE == "cpu":
        return ops
    ops |= {
        "bound TIR": tto.tvm_op("bench::bound", bound_add),
        "CUDA": tto.cuda_op("bench::cuda", CUDA, signature=SIGNATURE, grid="ceildiv(n, 256)", block=256),
        "Triton": tto.triton_op(
            "bench::triton",
            triton_add,
            signature=SIGNATURE,
            grid="ceildiv(n, BLOCK)",
            constants={"BLOCK": 1024},
        ),
    }
    if importlib.util.find_spec("cutlass"):
        from .cute_add import add

        ops["CuteDSL"] = tto.cute_op("bench::cute", add, signature=SIGNATURE)
    return ops


def torchs_routes() -> dict:
    """The "bound TIR" row's kernel through tvm-ffi, and the "Triton" row's through triton_op."""
    function, target = (bound_add, "cuda") if DEVICE == "cuda" else (serial_add, "llvm")
    kernel = tvm.compile(function, target).jit()[function.attrs["global_symbol"]]

    def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        kernel(x, y, out := torch.empty_like(x))
        return out

    torch.library.custom_op("bench::custom", add, mutates_args=()).register_fake(
        lambda x, y: torch.empty_like(x)
    )
    torch.library.define("bench::impl", "(Tensor x, Tensor y) -> Tensor")
    torch.library.impl("bench::impl", DEVICE, add)
    torch.library.register_fake("bench::impl", lambda x, y: torch.empty_like(x))

    @torch.library.triton_op("bench::wrapped", mutates_args=())
    def wrapped(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(triton_add)[(triton.cdiv(x.numel(), 1024),)](x, y, out, x.numel(), 1024)
        return out

    bench = torch.ops.bench
    routes = {"Library.impl": bench.impl, "custom_op": bench.custom}
    return routes | {"torch's triton_op": bench.wrapped} if DEVICE == "cuda" else routes


def compiled_chain(op):
    def chain(x, y):
        for _ in range(CHAIN):
            x = op(x, y)
        return x

    return torch.compile(chain, fullgraph=True)


def main() -> bool:
    x, y = torch.randn(SIZE, device=DEVICE), torch.randn(SIZE, device=DEVICE)
    own = {label: getattr(torch.ops.bench, op.name.partition("::")[2]) for label, op in ours().items()}
    own = {"vector_add": torch.ops.tvm.vector_add} | own
    ops = {"torch.add": torch.add} | own | torchs_routes()
    for op in ops.values():
        assert torch.equal(op(x, y), x + y)
    eager = wall_times({label: lambda op=op: op(x, y) for label, op in ops.items()}, calls=500, rounds=61)
    torch._dynamo.config.recompile_limit = len(ops)
    # Inductor would fuse a chain of torch.add into one kernel, which leaves no call to time.
    graphs = {label: compiled_chain(op) for label, op in ops.items() if label != "torch.add"}
    compiled = wall_times(
        {label: lambda graph=graph: graph(x, y) for label, graph in graphs.items()}, calls=10, rounds=31
    )
    print(f"{hardware()}\n| Route | Eager, µs | Times torch.add | Compiled, µs |\n|---|---|---|---|")
    for label, cost in eager.items():
        inside = f"{compiled[label] / CHAIN:.2f}" if label in compiled else "fused"
        print(f"| {label} | {cost:.2f} | {cost / eager['torch.add']:.2f} | {inside} |")
    results = [
        report(
            f"{label} / torch.add",
            eager[label] / eager["torch.add"],
            1.05 if label in ("vector_add", "torch_op") else 1.10,
        )
        for label in own
        if DEVICE == "cuda"  # With no launch to make up for it, the way through `torch.ops` costs more.
    ]
    return all([*results, report("vector_add / custom_op", eager["vector_add"] / eager["custom_op"], 0.5)])


if __name__ == "__main__":
    sys.exit(not main())
