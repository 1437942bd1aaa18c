"""Dense row kernels, which PyTorch has too: each as a Relax function, and as torch code."""

import functools

import torch
import torch.nn.functional as F
from tvm import ir, relax
from tvm.relax import op as R

from .workload import BF16, F16, F32, Workload, name_of, relax_module


def _rotary(x, cos, sin):
    depth = x.ty.shape[-1]
    low, high = (R.strided_slice(x, [2], [a], [b]) for a, b in ((0, depth // 2), (depth // 2, depth)))
    return x * cos + R.concat((R.negative(high), low), 2) * sin


def _torch_rotary(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def _residual(x, residual, w):
    total = x + residual
    return total, R.nn.rms_norm(total, w)


def _rms_norm(x, w):
    return F.rms_norm(x, w.shape, w, 1e-5)


# In a shape, a letter is a size, and `:C` marks integers below C.
_KINDS = {
    "add": (R.add, torch.add, ["n", "n"]),
    "power": (lambda x: R.power(x, relax.const(2.0)), lambda x: x**2, ["n"]),
    "silu(a) * b": (lambda a, b: R.nn.silu(a) * b, lambda a, b: F.silu(a) * b, ["n d", "n d"]),
    "softmax": (R.nn.softmax, lambda x: x.softmax(-1), ["n d"]),
    "log_softmax": (R.nn.log_softmax, lambda x: x.log_softmax(-1), ["n d"]),
    "rms_norm": (R.nn.rms_norm, _rms_norm, ["n d", "d"]),
    "sum": (R.sum, torch.sum, ["n"]),
    "column sum": (lambda x: R.sum(x, 0), lambda x: x.sum(0), ["n d"]),
    "row sum": (lambda x: R.sum(x, 1), lambda x: x.sum(1), ["n d"]),
    "transpose": (R.permute_dims, lambda x: x.T.contiguous(), ["n d"]),
    "cumsum": (lambda x: R.cumsum(x, 1), lambda x: x.cumsum(1), ["n d"]),
    "layer_norm": (
        lambda x, w, b: R.nn.layer_norm(x, w, b, -1),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        ["n d", "d", "d"],
    ),
    "residual rms_norm": (_residual, lambda x, r, w: (t := x + r, _rms_norm(t, w)), ["n d", "n d", "d"]),
    "cross-entropy": (
        lambda x, y: R.nn.nll_loss(R.nn.log_softmax(x), y, reduction="none"),
        lambda x, y: F.cross_entropy(x, y, reduction="none"),
        ["n d", "n:d"],
    ),
    "rotary": (_rotary, _torch_rotary, ["n h d", "n 1 d", "n 1 d"]),
    "bias gelu": (lambda x, b: R.nn.gelu(x + b), lambda x, b: F.gelu(x + b), ["n d", "d"]),
    "gelu": (R.nn.gelu, F.gelu, ["n d"]),
    "silu": (R.nn.silu, F.silu, ["n d"]),
    "tanh": (R.tanh, torch.tanh, ["n d"]),
    "softplus": (R.nn.softplus, F.softplus, ["n d"]),
    "column mean": (lambda x: R.mean(x, 0), lambda x: x.mean(0), ["n d"]),
    "row maximum": (lambda x: R.max(x, 1), lambda x: x.amax(1), ["n d"]),
    "maximum": (R.max, torch.max, ["n d"]),
    "sort": (R.sort, lambda x: x.sort()[0], ["n d"]),
    "matmul": (R.matmul, torch.matmul, ["n d", "d d"]),
}


def workload(label: str, dtype: torch.dtype, n: int, d: int = 0, **more: int) -> Workload:
    ours, theirs, texts = _KINDS[label]
    sizes = {"n": n, "d": d, **more}
    parameters = [(dims.split(), classes) for dims, _, classes in (text.partition(":") for text in texts)]

    def shape(dims: list[str], symbolic: str = "") -> list:
        return [n if n in symbolic else sizes.get(n) or int(n) for n in dims]

    def module(symbolic: str) -> ir.IRModule:
        typed = ((shape(dims, symbolic), torch.int64 if classes else dtype) for dims, classes in parameters)
        return relax_module(ours, *typed)

    def inputs(device: str) -> list[torch.Tensor]:
        return [
            torch.randint(sizes[classes], shape(dims), device=device)
            if classes
            else torch.randn(shape(dims), device=device, dtype=dtype)
            for dims, classes in parameters
        ]

    title = f"{label} {name_of(dtype)}, {' x '.join(map(str, shape(parameters[0][0])))}"
    by_aten = label in ("sort", "matmul")
    for_tvm = None if by_aten else functools.partial(module, "n")
    source = functools.partial(module, "".join(sizes))
    return Workload(title, source, theirs, inputs, by_aten=by_aten, for_tvm=for_tvm)


WORKLOADS = [
    workload("add", F32, 2**27),
    workload("add", BF16, 2**27),
    workload("power", F32, 2**27),
    workload("silu(a) * b", BF16, 16384, 8192),
    workload("softmax", BF16, 16384, 8192),
    workload("softmax", F32, 1024, 131072),
    workload("rms_norm", BF16, 32768, 4096),
    workload("sum", F32, 2**27),
    workload("column sum", F32, 32768, 4096),
    workload("transpose", F32, 16384, 8192),
    workload("cumsum", F32, 16384, 8192),
    workload("layer_norm", BF16, 32768, 4096),
    workload("residual rms_norm", BF16, 16384, 4096),
    workload("cross-entropy", BF16, 4096, 32000),
    workload("rotary", BF16, 16384, 128, h=32),
    # Odd widths
    workload("cross-entropy", BF16, 4096, 50257),
    workload("softmax", F16, 65536, 1023),
    workload("bias gelu", BF16, 16384, 4099),
    workload("transpose", BF16, 8191, 8193),
    # Skinny
    workload("softmax", F32, 2**21, 32),
    workload("layer_norm", BF16, 2**19, 128),
    workload("row sum", F32, 2**22, 16),
    workload("column sum", F32, 2**22, 16),
    workload("softmax", F32, 8, 2**22),
    workload("cumsum", F32, 1, 2**26),
    # Small
    workload("rms_norm", BF16, 16, 4096),
    workload("softmax", F32, 256, 1000),
    workload("silu(a) * b", BF16, 64, 11008),
    # Run by ATen
    workload("sort", F32, 4096, 4096),
    workload("matmul", F16, 4096, 4096),
]
