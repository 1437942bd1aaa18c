"""The CuteDSL row of the call benchmark, apart so that the others run without CuteDSL."""

from cutlass import cute


@cute.kernel
def kernel(x: cute.Tensor, y: cute.Tensor, out: cute.Tensor):
    i = cute.arch.block_idx()[0] * 256 + cute.arch.thread_idx()[0]
    if i < x.shape[0]:
        out[i] = x[i] + y[i]


@cute.jit
def add(x: cute.Tensor, y: cute.Tensor, out: cute.Tensor):
    kernel(x, y, out).launch(grid=(cute.ceil_div(x.shape[0], 256), 1, 1), block=(256, 1, 1))
