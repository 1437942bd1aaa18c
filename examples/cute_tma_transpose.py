"""A transpose in CuteDSL, moved by Hopper's tensor memory accelerator (TMA).

One bulk copy brings a tile into shared memory, the threads turn it over, and another takes it out.
The hardware clips tiles at the edges, so the kernel has no bounds checks. TMA needs rows that
start on 16-byte boundaries, which `requires` promises and CuteDSL is then told.
"""

import cutlass
import torch
from cutlass import cute
from cutlass.cute.nvgpu import cpasync

import torch_tvm_ops as tto

TILE = 32
THREADS = 128


@cute.kernel
def transpose_tile(
    load: cute.CopyAtom,
    source: cute.Tensor,
    store: cute.CopyAtom,
    target: cute.Tensor,
    dtype: cutlass.Constexpr,
):
    thread, _, _ = cute.arch.thread_idx()
    across, down, _ = cute.arch.block_idx()
    layout = cute.make_layout((TILE, TILE), stride=(TILE, 1))
    memory = cutlass.utils.SmemAllocator()
    arrived = memory.allocate_tensor(dtype, layout, byte_alignment=128)
    turned = memory.allocate_tensor(dtype, layout, byte_alignment=128)
    barrier = memory.allocate_array(cutlass.Int64, 1)

    alone = cute.make_layout(1)
    source_tile = cute.group_modes(cute.local_tile(source, (TILE, TILE), (down, across)), 0, 2)
    target_tile = cute.group_modes(cute.local_tile(target, (TILE, TILE), (across, down)), 0, 2)
    into_shared, from_global = cpasync.tma_partition(
        load, 0, alone, cute.group_modes(arrived, 0, 2), source_tile
    )
    from_shared, into_global = cpasync.tma_partition(
        store, 0, alone, cute.group_modes(turned, 0, 2), target_tile
    )
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())

    if thread == 0:
        cute.arch.mbarrier_init(barrier, 1)
        cute.arch.mbarrier_init_fence()
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, cute.size_in_bytes(dtype, layout))
    cute.arch.sync_threads()
    if warp == 0:
        cute.copy(load, from_global, into_shared, tma_bar_ptr=barrier)
    cute.arch.mbarrier_wait(barrier, 0)

    # A warp takes a diagonal, so that neither its reads nor its writes share a bank.
    for step in cutlass.range_constexpr(TILE * TILE // THREADS):
        row = thread % TILE
        column = (row + thread // TILE + step * (THREADS // TILE)) % TILE
        turned[column, row] = arrived[row, column]

    cute.arch.fence_view_async_shared()
    cute.arch.sync_threads()
    if warp == 0:
        cute.copy(store, from_shared, into_global)
        cute.arch.cp_async_bulk_commit_group()
        cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.jit
def launch_transpose(x: cute.Tensor, out: cute.Tensor):
    layout = cute.make_layout((TILE, TILE), stride=(TILE, 1))
    load, source = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), x, layout, (TILE, TILE))
    store, target = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), out, layout, (TILE, TILE))
    grid = (cute.ceil_div(x.shape[1], TILE), cute.ceil_div(x.shape[0], TILE), 1)
    transpose_tile(load, source, store, target, x.element_type).launch(grid=grid, block=(THREADS, 1, 1))


transpose = tto.cute_op(
    "examples::transpose",
    launch_transpose,
    signature="(x: T[m, n]) -> T[n, m]",
    requires=("m % 8 == 0", "n % 8 == 0"),
)

if __name__ == "__main__":
    x = torch.randn(1000, 2000, device="cuda")
    print(torch.equal(transpose(x), x.T))
