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


MARK = 7_000_000


@triton.jit
def show(x, out, n, VALUE: tl.constexpr, OTHER: tl.constexpr = 0):
    """Its VALUE can be read from the PTX, as well as from the result."""
    tl.static_assert(VALUE != 13, "unlucky")
    tl.store(out, 7_000_000 + VALUE)


@triton.jit
def scale(x, out, n, blocks, factor=2.0):
    tl.store(out, tl.load(x) * factor + blocks.to(tl.float32))


@triton.jit
def product(x, out, n, DEPTH: tl.constexpr = 16):
    rows, inner = tl.arange(0, 16), tl.arange(0, DEPTH)
    left, right = x + rows[:, None] * DEPTH + inner[None, :], x + inner[:, None] * 16 + rows[None, :]
    tl.store(out + rows[:, None] * 16 + rows[None, :], tl.dot(tl.load(left), tl.load(right)))


def checked_root(x, out):
    tl.device_assert(tl.load(x) >= 0, "negative")
    tl.store(out, tl.sqrt(tl.load(x)))


@triton.jit(do_not_specialize=["highest"])
def take_ticket(x, counter, highest: tl.int64, BLOCK: tl.constexpr):
    """`highest` is an address, so it also sees the runs that are made on copies."""
    tl.atomic_max(highest.to(tl.pointer_type(tl.int32)), tl.atomic_add(counter, 1))


@triton.jit
def negate(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, -tl.load(x + i, i < n), i < n)


@triton.jit
def negate_by_descriptor(x, out, n, BLOCK: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [n, 32], [32, 1], [BLOCK, 32])
    target = tl.make_tensor_descriptor(out, [n, 32], [32, 1], [BLOCK, 32])
    target.store([BLOCK * tl.program_id(0), 0], -source.load([BLOCK * tl.program_id(0), 0]))


@triton.jit
def persistent(
    out_ptr, x_ptr, bias, n, step, HAS_BIAS: tl.constexpr, BLOCK: tl.constexpr, A: tl.constexpr = 2
):
    for start in range(tl.program_id(0) * BLOCK, n, step):
        i = start + tl.arange(0, BLOCK)
        value = tl.load(x_ptr + i, i < n) * A
        if HAS_BIAS:
            value += tl.load(bias + i, i < n)
        tl.store(out_ptr + i, value, i < n)
