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


@cute.kernel
def first_column_kernel(x: cute.Tensor, out: cute.Tensor, how: cutlass.Constexpr):
    row = cute.arch.block_idx()[0]
    if cutlass.const_expr(how == "coordinates"):
        out[row] = x[row, 0]
    elif cutlass.const_expr(how == "tiles"):
        out[row] = cute.local_tile(x, (1, 4), (row, 0))[0]
    elif cutlass.const_expr(how == "wide_pointer"):
        out[row] = cute.make_tensor(x.iterator + cutlass.Int64(row) * x.shape[1], cute.make_layout(1))[0]
    elif cutlass.const_expr(how == "pointer"):
        out[row] = cute.make_tensor(x.iterator + row * x.shape[1], cute.make_layout(1))[0]
    elif cutlass.const_expr(how == "layout"):
        out[row] = cute.make_tensor(x.iterator, cute.make_layout(x.shape[0], stride=x.shape[1]))[row]
    elif cutlass.const_expr(how == "flat"):
        out[row] = x[row]
    elif row < cute.size(x):
        out[row] = x[row, 0]


def first_column(how):
    @cute.jit
    def launch(x: cute.Tensor, out: cute.Tensor):
        first_column_kernel(x, out, how).launch(grid=(x.shape[0], 1, 1), block=(1, 1, 1))

    return launch


@cute.kernel
def vector_copy_kernel(x: cute.Tensor, out: cute.Tensor):
    row = cute.arch.block_idx()[0]
    staged = cutlass.memory.SmemAllocator().allocate_tensor(cutlass.Float32, cute.make_layout(4), 16)
    atom = cute.make_copy_atom(cute.nvgpu.cpasync.CopyG2SOp(), cutlass.Float32, num_bits_per_copy=128)
    cute.copy(atom, x[row, None], staged)
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
    out[row, None].store(staged.load())


@cute.jit
def vector_copy(x: cute.Tensor, out: cute.Tensor):
    vector_copy_kernel(x, out).launch(grid=(x.shape[0], 1, 1), block=(1, 1, 1))


@cute.kernel
def cluster_rank_kernel(out: cute.Tensor):
    out[cute.arch.block_idx()[0]] = cute.arch.block_idx_in_cluster()


@cute.jit
def cluster_ranks(upstream, out, cuda_stream):
    options = {"cluster": (2, 1, 1), "min_blocks_per_mp": 3, "use_pdl": True, "stream": cuda_stream}
    cluster_rank_kernel(out).launch(grid=(upstream.shape[0], 1, 1), block=(1, 1, 1), **options)


@cute.jit
def on_pointers(
    result: cute.Pointer,
    left: cute.Pointer,
    y: cute.Pointer | None,
    n: cutlass.Int32,
    cu_stream,
    a: cutlass.Float32 = 2.0,
):
    layout = cute.make_layout((n,))
    x, out = cute.make_tensor(left, layout), cute.make_tensor(result, layout)
    other = x
    if cutlass.const_expr(y is not None):
        other = cute.make_tensor(y, layout)
    axpy_kernel(x, other, cutlass.Float32(a), out).launch(
        grid=(cute.ceil_div(n, 256), 1, 1), block=(256, 1, 1), stream=cu_stream
    )
