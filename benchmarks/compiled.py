"""Ops under torch.compile: fused with their neighbours, and as calls beside Inductor's own launches."""

import sys

import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import torch_tvm_ops as tto

from .timing import hardware, report, wall_times

SWIGLU = """
@R.function
def swiglu(a: R.Tensor(("n",), F), b: R.Tensor(("n",), F)):
    return R.nn.silu(a) * b
"""
ADD = """
@R.function
def add(a: R.Tensor(("n",), F), b: R.Tensor(("n",), F)):
    return a + b
"""
SIGNATURE = "(a: F[*n], b: F[*n]) -> F[*n]"
CHAIN = 100
# Inductor then stores each sum, in a kernel of its own.
UNFUSED = {"realize_acc_reads_threshold": 1, "max_fusion_size": 1}


def with_neighbours(op):
    """Each gets a code object of its own, or a call would first try the guards of the others' graphs."""

    def function(a, b, c):
        return op(a + c, b) * 2 + c

    function.__code__ = function.__code__.replace()
    return torch.compile(function, fullgraph=True, dynamic=False)


def fused() -> list[bool]:
    ops = {
        "ours": tto.tvm_op("bench::swiglu", SWIGLU, signature=SIGNATURE),
        "call": tto.tvm_op("bench::swiglu_call", SWIGLU, signature=SIGNATURE, fuse=False),
        "stock": lambda a, b: F.silu(a) * b,
    }
    print("| op(a + c, b) * 2 + c, bfloat16 | Ours, µs | With fuse=False | PyTorch's own | Ratio |")
    print("|---|---|---|---|---|")
    ratios = []
    for shape, target in (((8192, 4096), 1.03), ((4, 1024), 1.05)):
        inputs = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(3)]
        graphs = {label: with_neighbours(op) for label, op in ops.items()}
        results = {label: graph(*inputs).float() for label, graph in graphs.items()}
        assert all((results["ours"] - each).norm() <= 0.01 * each.norm() for each in results.values())
        works = {label: lambda graph=graph, inputs=inputs: graph(*inputs) for label, graph in graphs.items()}
        ours, call, stock = wall_times(works, calls=100, rounds=41).values()
        title = " x ".join(map(str, shape))
        print(f"| {title} | {ours:.1f} | {call:.1f} | {stock:.1f} | {ours / stock:.3f} |", flush=True)
        ratios.append((f"{title} / PyTorch's own", ours / stock, target))
    return [report(*ratio) for ratio in ratios]


def calls() -> bool:
    op = tto.tvm_op("bench::add_call", ADD, signature=SIGNATURE, fuse=False)
    x, y = torch.randn(1024, device="cuda"), torch.randn(1024, device="cuda")

    def ours(x, y):
        for _ in range(CHAIN):
            x = op(x, y)
        return x

    def inductors(x, y):
        for _ in range(CHAIN):
            x = x + y
        return x

    graphs = [torch.compile(ours, fullgraph=True), torch.compile(inductors, fullgraph=True, options=UNFUSED)]
    for graph, launch in zip(graphs, ("._direct(", ".run("), strict=True):
        result, (source,) = run_and_get_code(graph, x, y)
        assert source.count(launch) == CHAIN and torch.equal(result, inductors(x, y))
    works = {
        "A call of an op": lambda: graphs[0](x, y),
        "Inductor's launch of its own kernel": lambda: graphs[1](x, y),
        "The op, eagerly": lambda: ours(x, y),
    }
    times = wall_times(works, calls=5, rounds=61)
    print(f"| One of {CHAIN} additions of 1,024 floats | µs |\n|---|---|")
    for label, time in times.items():
        print(f"| {label} | {time / CHAIN:.2f} |")
    call, launch, _ = times.values()
    return report("a call / Inductor's launch", call / launch, 1.0)


def main() -> bool:
    print(hardware())
    return all([*fused(), calls()])


if __name__ == "__main__":
    sys.exit(not main())
