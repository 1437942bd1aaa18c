"""Triton kernels, and launchers written as packages write them. None knows of this package."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def affine_kernel(x, out, n, scale, bias, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x + at, at < n) * scale
    if bias is not None:
        y += tl.load(bias + at, at < n)
    tl.store(out + at, y, at < n)


def affine(x: Tensor, scale: float = 2.0, bias: Tensor | None = None) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    affine_kernel[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](
        x, out, x.numel(), scale, bias, BLOCK=128
    )
    return out


def scale_(x, scale):
    affine_kernel[(triton.cdiv(x.numel(), 128),)](x, x, x.numel(), scale, None, BLOCK=128)
    return x


@triton.heuristics(
    {"WIDTH": lambda args: triton.next_power_of_2(args["d"]), "EVEN": lambda args: args["d"] == args["WIDTH"]}
)
@triton.jit
def normalize_kernel(x, out, norms, row_stride, d, gain, WIDTH: tl.constexpr, EVEN: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    at = x + row * row_stride + columns
    values = tl.load(at) if EVEN else tl.load(at, columns < d, other=0.0)
    norm = tl.sqrt(tl.sum(values * values))
    tl.store(norms + row, norm)
    tl.store(out + row * d + columns, values * gain / norm, columns < d)


@triton.jit
def normalize_backward_kernel(grad, y, norms, rows, d, gain, WIDTH: tl.constexpr):
    """Each program walks its pointers down the rows, and leaves its result in `grad`."""
    columns, first, step = tl.arange(0, WIDTH), tl.program_id(0), tl.num_programs(0)
    grads, ys = grad + first * d + columns, y + first * d + columns
    for row in range(first, rows, step):
        g, unit = tl.load(grads, columns < d, other=0.0), tl.load(ys, columns < d, other=0.0) / gain
        tl.store(grads, (g - unit * tl.sum(g * unit)) * gain / tl.load(norms + row), columns < d)
        grads += step * d
        ys += step * d


class Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        rows = x.reshape(-1, x.shape[-1])
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        (n, d), ctx.gain = rows.shape, math.sqrt(rows.shape[1])
        out, norms = x.new_empty(n, d), x.new_empty(n)
        normalize_kernel[(n,)](rows, out, norms, rows.stride(0), d, ctx.gain, num_warps=8 if d > 1024 else 4)
        ctx.save_for_backward(out, norms)
        return out.view(x.shape)

    @staticmethod
    def backward(ctx, grad):
        (y, norms), grad = ctx.saved_tensors, grad.contiguous()
        normalize_backward_kernel[(3,)](
            grad, y, norms, *y.shape, ctx.gain, 1 << (y.shape[1] - 1).bit_length()
        )
        return grad


class TripleInPlace(torch.autograd.Function):
    """It returns its result in its input's memory."""

    forward = staticmethod(lambda ctx, x: scale_(x.contiguous(), 3.0).view(x.shape))
    backward = staticmethod(lambda ctx, grad: scale_(grad.contiguous(), 3.0))


def clear(arguments):
    arguments["out"].zero_()


@triton.autotune(
    [
        triton.Config({"BLOCK": block}, num_warps=warps, pre_hook=clear)
        for block, warps in ((24, 1), (32, 1), (4096, 8))
    ],
    key=["n"],
    reset_to_zero=["out"],
)
@triton.jit
def total_kernel(x, out, n, BLOCK: tl.constexpr):
    """The first configuration does not compile, and the second is slow."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + at, at < n, other=0)))


def total(x: Tensor) -> Tensor:
    out = x.new_empty(1)
    total_kernel[lambda meta: [triton.cdiv(x.numel(), meta["BLOCK"])]](x, out, x.numel())
    return out


@triton.jit
def join_kernel(parts, counts, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    for i in tl.static_range(len(parts)):
        tl.store(out + at, tl.load(parts[i] + at, at < counts[i]), at < counts[i])
        out += counts[i]


def join(parts: list[Tensor]) -> Tensor:
    counts = tuple(part.numel() for part in parts)
    out = parts[0].new_empty(sum(counts))
    join_kernel[(1,)](tuple(parts), counts, out, BLOCK=64)
    return out


@triton.jit
def add_one_kernel(tensors, counts):
    at = tl.arange(0, 4096)
    for i in tl.static_range(len(tensors)):
        tl.store(tensors[i] + at, tl.load(tensors[i] + at, at < counts[i]) + 1, at < counts[i])


@triton.jit
def gather_rows_kernel(x, out, d, down, across):
    tl.assume(x.to(tl.int64) % 4 == 0)
    row, columns = tl.program_id(0), tl.arange(0, 8)
    tl.store(out + row * d + columns, tl.load(x + row * down + columns * across, columns < d), columns < d)


def gather_rows(x):
    out = x.new_empty(x.shape)
    gather_rows_kernel[(len(x),)](x, out, x.shape[1], *x.stride())
    return out
