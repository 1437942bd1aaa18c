"""liger-kernel's functions, unedited, as ops: the host's cost and the kernels' time beside their own
launchers'."""

import inspect
import sys

import torch
from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import Tensor

import torch_tvm_ops as tto

from .launchers import compare
from .timing import hardware, kernel_time, report, wall_times


def rms_norm(x: Tensor, w: Tensor) -> Tensor:
    return LigerRMSNormFunction.apply(x, w, 1e-6)


def add_rms_norm(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    return LigerFusedAddRMSNormFunction.apply(x, residual, w, 1e-6)


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return LigerSiLUMulFunction.apply(a, b)


def geglu(a: Tensor, b: Tensor) -> Tensor:
    return LigerGELUMulFunction.apply(a, b)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return LigerRopeFunction.apply(q, k, cos, sin)


def rope_in_place(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    LigerRopeFunction.apply(q, k, cos, sin)


def rows(count: int, weights: int = 0):
    def inputs(batch: int, length: int, width: int, **options) -> list[Tensor]:
        shapes = [(batch, length, width)] * count + [(width,)] * weights
        return [torch.randn(shape, requires_grad=True, **options) for shape in shapes]

    return inputs


def heads(are_views: bool):
    """A model gives its projections' results as views, which the launcher writes. Dense ones it copies."""

    def inputs(batch: int, length: int, width: int, **options) -> list[Tensor]:
        count = max(width // 128, 2)
        views = [torch.randn(batch, length, n, width // count, **options).transpose(1, 2) for n in (count, 2)]
        angles = torch.randn(1, length, width // count, **options)
        return [
            *((x if are_views else x.contiguous()).requires_grad_() for x in views),
            angles.cos(),
            angles.sin(),
        ]

    return inputs


FUNCTIONS = {
    "RMSNorm": (rms_norm, rows(1, weights=1)),
    "fused add and RMSNorm": (add_rms_norm, rows(2, weights=1)),
    "SwiGLU": (swiglu, rows(2)),
    "GeGLU": (geglu, rows(2)),
    "RoPE, of dense heads": (rope, heads(are_views=False)),
    "RoPE, of views": (rope, heads(are_views=True)),
}


def measure(title: str, function, inputs) -> bool:
    is_pure = inspect.signature(function).return_annotation is not None
    op = tto.torch_op(
        f"liger_{function.__name__}", function, mutates_args=() if is_pure else ("q", "k")
    ).overload
    options = {"dtype": torch.bfloat16, "device": "cuda"}
    small, large = (
        [x.detach() for x in inputs(*shape, **options)] for shape in ((2, 8, 4096), (8, 2048, 4096))
    )
    x, packet = small[0], getattr(torch.ops.tvm, f"liger_{function.__name__}")
    works = {
        "add": lambda: torch.add(x, x),
        "ours": lambda: packet(*small),
        "theirs": lambda: function(*small),
    }
    host = wall_times(works, calls=200, rounds=31)
    label = f"{title}, host / torch.add (their launcher: {host['theirs'] / host['add']:.2f})"
    met = [
        report(label, host["ours"] / host["add"], 1.5),
        compare(f"{title}, kernels / theirs", lambda: op(*large), lambda: function(*large), 1.02),
    ]
    if is_pure:
        tensors = inputs(8, 2048, 4096, **options)
        seeds = [torch.randn_like(y) for y in torch.utils._pytree.tree_leaves(function(*large))]

        def train(each) -> None:
            torch.autograd.grad(each(*tensors), [x for x in tensors if x.requires_grad], seeds)

        ours, theirs = (kernel_time(lambda each=each: train(each)) for each in (op, function))
        print(f"       {title}, kernels with the backward: {ours:.1f} / {theirs:.1f} µs")
    return all(met)


def main() -> bool:
    print(hardware())
    functions = FUNCTIONS | {"RoPE, of views, in place": (rope_in_place, heads(are_views=True))}
    return all([measure(title, *each) for title, each in functions.items()])


if __name__ == "__main__":
    sys.exit(not main())
