import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute


@cute.kernel
def axpy_kernel(x: cute.Tensor, y: cute.Tensor, a: cutlass.Float32, out: cute.Tensor):
    i = cute.arch.block_idx()[0] * cute.arch.block_dim()[0] + cute.arch.thread_idx()[0]
    if i < x.shape[0]:
        out[i] = (x[i].to(cutlass.Float32) * a + y[i].to(cutlass.Float32)).to(out.element_type)


@cute.jit
def axpy(x: cute.Tensor, y: cute.Tensor, a: cutlass.Float32, out: cute.Tensor):
    axpy_kernel(x, y, a, out).launch(grid=(cute.ceil_div(x.shape[0], 256), 1, 1), block=(256, 1, 1))


@cute.jit
def add(A: cute.Tensor, B: cute.Tensor, block_size: cutlass.Uint32, C: cute.Tensor):
    blocks = (A.shape[0] + block_size - 1) // block_size
    axpy_kernel(A, B, cutlass.Float32(1), C).launch(grid=(blocks, 1, 1), block=(block_size, 1, 1))


class Accumulate:
    def __init__(self, threads):
        self.threads = threads

    @cute.kernel
    def kernel(self, total: cute.Tensor, x: cute.Tensor):
        i = cute.arch.block_idx()[0] * self.threads + cute.arch.thread_idx()[0]
        if i < x.shape[0]:
            total[i] = total[i] + x[i]

    @cute.jit
    def __call__(self, total: cute.Tensor, x: cute.Tensor, stream: CUstream):
        grid = (cute.ceil_div(x.shape[0], self.threads), 1, 1)
        self.kernel(total, x).launch(grid=grid, block=(self.threads, 1, 1), stream=stream)


@cute.kernel
def columns_kernel(x: cute.Tensor, bias, out: cute.Tensor, copy: cute.Tensor):
    i, j = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    if j < x.shape[1]:
        copy[i, j] = x[i, j]
        if cutlass.const_expr(bias is not None):
            copy[i, j] = copy[i, j] + bias[j]
        cute.arch.atomic_add(out.iterator + j, copy[i, j])


@cute.jit
def columns(x: cute.Tensor, bias, out: cute.Tensor, copy: cute.Tensor, WIDTH: cutlass.Constexpr):
    columns_kernel(x, bias, out, copy).launch(grid=(x.shape[0], 1, 1), block=(WIDTH, 1, 1))


@cute.jit
def broken(x: cute.Tensor, out: cute.Tensor):
    cute.no_such_function(x)
