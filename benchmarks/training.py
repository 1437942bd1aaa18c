"""What a training step costs beside torch's own operators: on the host for small ops, and in time and
peak memory for those that ATen computes."""

import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from tvm.script import relax as R

import torch_tvm_ops as tto

from .timing import DEVICE, Work, hardware, report, wall_times

CHAIN = 20


@R.function
def multiply(x: R.Tensor(("n",), "float32"), y: R.Tensor(("n",), "float32")):
    return x * y


@R.function
def layer(x: R.Tensor(("n", "k"), "bfloat16"), w: R.Tensor(("k", "m"), "bfloat16")):
    return R.nn.gelu(R.matmul(x, w))


@R.function
def attention(
    q: R.Tensor(("b", "n", "h", "d"), "bfloat16"),
    k: R.Tensor(("b", "n", "g", "d"), "bfloat16"),
    v: R.Tensor(("b", "n", "g", "d"), "bfloat16"),
):
    return R.nn.attention(q, k, v, causal_mask="TopLeft")


def eager_attention(*qkv: torch.Tensor) -> torch.Tensor:
    heads_first = (tensor.transpose(1, 2) for tensor in qkv)
    return F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(1, 2)


LAYERS = [
    ("gelu(x @ w)", layer, lambda x, w: F.gelu(x @ w), [(8192, 4096), (4096, 11008)]),
    ("gelu(x @ w)", layer, lambda x, w: F.gelu(x @ w), [(1024, 768), (768, 3072)]),
    ("causal attention", attention, eager_attention, [(4, 4096, 32, 128)] * 3),
    ("causal attention", attention, eager_attention, [(8, 512, 12, 64), *[(8, 512, 4, 64)] * 2]),
]


def save(ctx, inputs, output) -> None:
    ctx.save_for_backward(*inputs)


def backward(ctx, grad):
    x, y = ctx.saved_tensors
    return grad * y, grad * x


def multiplications() -> dict[str, Callable[..., torch.Tensor]]:
    ops = {name: tto.tvm_op(f"bench::{name}", multiply) for name in ("derived", "registered", "plain")}
    ops["registered"].register_autograd(backward, setup_context=save)
    plain = torch.ops.bench.plain

    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            return plain(x, y)

    ByHand.backward = staticmethod(backward)
    return {
        "torch.mul": torch.mul,
        "Derived": torch.ops.bench.derived,
        "Registered": torch.ops.bench.registered,
        "autograd.Function": ByHand.apply,
    }


def chain(op: Callable[..., torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    for _ in range(CHAIN):
        x = op(x, y)
    return x


def step(function: Callable[..., torch.Tensor], inputs: list[torch.Tensor], seed: torch.Tensor) -> Work:
    return lambda: torch.autograd.grad(function(*inputs), inputs, seed)


def host_costs() -> list[tuple[str, float, float]]:
    inputs = [torch.rand(1024, device=DEVICE).add_(0.5).requires_grad_() for _ in range(2)]
    chains = {label: partial(chain, op) for label, op in multiplications().items()}
    steps = {label: step(each, inputs, torch.ones(1024, device=DEVICE)) for label, each in chains.items()}
    for work in steps.values():
        torch.testing.assert_close(work(), steps["torch.mul"]())
    forward = wall_times({label: partial(each, *inputs) for label, each in chains.items()}, 20, 101)
    both = wall_times(steps, 10, 61)
    print(f"| {CHAIN} multiplications | Forward, µs | With the backward, µs |\n|---|---|---|")
    for label in chains:
        print(f"| {label} | {forward[label]:.0f} | {both[label]:.0f} |")
    return [
        ("derived / torch.mul, forward", forward["Derived"] / forward["torch.mul"], 1.05),
        ("derived / torch.mul, with the backward", both["Derived"] / both["torch.mul"], 1.0),
        ("registered / Function, forward", forward["Registered"] / forward["autograd.Function"], 1.0),
        ("registered / Function, with the backward", both["Registered"] / both["autograd.Function"], 1.0),
    ]


def peak_memory(work: Work) -> float:
    """MiB beyond what is allocated already."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def layer_costs() -> list[tuple[str, float, float]]:
    print("\n| Forward and backward | Ours, µs | Eager, µs | Ours, MiB | Eager, MiB |\n|---|---|---|---|---|")
    ratios = []
    for number, (name, source, eager, shapes) in enumerate(LAYERS):
        title = f"{name}, {' and '.join(dict.fromkeys(' x '.join(map(str, shape)) for shape in shapes))}"
        inputs = [
            torch.randn(shape, device=DEVICE, dtype=torch.bfloat16).requires_grad_() for shape in shapes
        ]
        seed = torch.randn_like(eager(*inputs))
        op = tto.tvm_op(f"bench::layer{number}", source)
        steps = {"ours": step(op, inputs, seed), "eager": step(eager, inputs, seed)}
        for ours, theirs in zip(steps["ours"](), steps["eager"](), strict=True):
            assert (ours - theirs).float().norm() <= 0.01 * theirs.float().norm()
        ours, theirs = wall_times(steps, 10, 15).values()
        our_peak, their_peak = map(peak_memory, steps.values())
        print(f"| {title} | {ours:.0f} | {theirs:.0f} | {our_peak:.0f} | {their_peak:.0f} |", flush=True)
        ratios += [(f"{title}: time", ours / theirs, 1.05), (f"{title}: memory", our_peak / their_peak, 1.05)]
    return ratios


def main() -> bool:
    print(hardware())
    ratios = host_costs() + (layer_costs() if DEVICE == "cuda" else [])
    return all([report(*ratio) for ratio in ratios])


if __name__ == "__main__":
    sys.exit(not main())
