"""Defines an op, runs it eagerly and under torch.compile, checks it, and prints its cost per call."""

import timeit

import torch
from tvm.script import relax as R

import torch_tvm_ops as tto


@tto.tvm_op("swiglu")
@R.function
def swiglu(a: R.Tensor(("n", "d"), "float32"), b: R.Tensor(("n", "d"), "float32")):
    return R.nn.silu(a) * b


def reference(a, b):
    return torch.nn.functional.silu(a) * b


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = torch.randn(4, 256, device=device), torch.randn(4, 256, device=device)
    print(f"{swiglu.name}{swiglu.signature} on {device}")
    torch.testing.assert_close(torch.ops.tvm.swiglu(a, b), reference(a, b))
    print("eager: matches torch")
    compiled = torch.compile(lambda a, b: torch.ops.tvm.swiglu(a, b) + 1, fullgraph=True)
    torch.testing.assert_close(compiled(a, b), reference(a, b) + 1)
    print("torch.compile: matches torch")
    calls = {
        "torch.ops.tvm.swiglu": torch.ops.tvm.swiglu,
        "silu(a) * b in torch": reference,
        "torch.ops.tvm.vector_add": torch.ops.tvm.vector_add,
        "torch.add": torch.add,
    }
    for label, call in calls.items():
        seconds = min(timeit.repeat(lambda call=call: call(a, b), number=1000, repeat=5))
        print(f"{label:<26}{seconds * 1000:6.2f} µs per call")


if __name__ == "__main__":
    main()
