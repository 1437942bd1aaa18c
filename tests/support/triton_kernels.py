import triton
import triton.language as tl


@triton.jit
def axpy(x, y, a, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n).to(tl.float32) * a + tl.load(y + i, i < n).to(tl.float32), i < n)


@triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 1024)], key=["n"])
@triton.jit
def tuned_accumulate(total, x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + i, tl.load(total + i, i < n) + tl.load(x + i, i < n), i < n)


@triton.jit
def columns(x, bias, out, copy, d, down, across, WIDTH: tl.constexpr):
    i, j = tl.program_id(0), tl.arange(0, WIDTH)
    value = tl.load(x + i * down + j * across, j < d)
    if bias is not None:
        value += tl.load(bias + j, j < d)
    tl.store(copy + i * d + j, value, j < d)
    tl.atomic_add(out + j, value, j < d)


@triton.jit
def broken(x, out, n):
    tl.store(out, tl.no_such_function(x))
