"""Defines an op, runs it eagerly and under torch.compile, checks it, and prints its cost per call.

With no GPU, it then compares seven ordinary ops with eager and Inductor.
"""

import statistics
import timeit

import torch
import torch.nn.functional as F
from tvm.script import relax as R

import torch_tvm_ops as tto


@tto.tvm_op("swiglu")
@R.function
def swiglu(a: R.Tensor(("n", "d"), "float32"), b: R.Tensor(("n", "d"), "float32")):
    return R.nn.silu(a) * b


def reference(a, b):
    return F.silu(a) * b


ORDINARY = {
    "GELU": lambda x: F.gelu(x),
    "SiLU": lambda x: F.silu(x),
    "log_softmax": lambda x: x.log_softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "column mean": lambda x: x.mean(0),
    "maximum": lambda x: x.amax(1),
    "transpose": lambda x: x.T.contiguous(),
}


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
    if device == "cpu":
        compare_on_the_cpu()


def compare_on_the_cpu():
    """Ordinary ops on 2048 x 1024 floats, beside the faster of eager and Inductor."""
    x, ratios = torch.randn(2048, 1024), []
    print(f"\n{f'µs, with {torch.get_num_threads()} threads':<26}{'ours':>8}{'eager':>8}{'Inductor':>10}")
    for label, function in ORDINARY.items():

        def annotated(x: torch.Tensor) -> torch.Tensor:
            return function(x)  # noqa: B023

        contenders = (
            tto.torch_op(f"demo::{label.replace(' ', '_')}", annotated),
            function,
            torch.compile(function),
        )
        torch.testing.assert_close(*(call(x) for call in contenders[:2]), atol=1e-5, rtol=1e-5)
        rounds = [
            [timeit.timeit(lambda call=call: call(x), number=5) / 5e-6 for call in contenders]
            for _ in range(20)
        ]
        ours, eager, inductor = map(statistics.median, zip(*rounds, strict=True))
        print(f"{label:<26}{ours:8.0f}{eager:8.0f}{inductor:10.0f}", flush=True)
        ratios.append(ours / min(eager, inductor))
    print(f"ours over the faster of the two: {statistics.geometric_mean(ratios):.2f} in the geometric mean")


if __name__ == "__main__":
    main()
