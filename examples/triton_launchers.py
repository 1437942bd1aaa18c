"""Two Triton launchers as ops, with nothing changed but the decorator: a matmul whose TMA descriptors are
made on the host, and a grouped matmul over lists."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_tvm_ops as tto


def set_blocks(arguments):
    rows, columns, inner = (arguments[name] for name in ("ROWS", "COLUMNS", "INNER"))
    arguments["x"].block_shape = [rows, inner]
    arguments["weight"].block_shape = [columns, inner]
    arguments["out"].block_shape = [rows, columns]


@triton.autotune(
    [
        triton.Config({"ROWS": rows, "COLUMNS": columns, "INNER": 64}, warps, 3, pre_hook=set_blocks)
        for rows, columns, warps in ((64, 64, 4), (128, 128, 4), (128, 256, 8))
    ],
    key=["n", "k"],
)
@triton.jit
def linear_kernel(x, weight, out, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INNER: tl.constexpr):
    row, column = tl.program_id(1) * ROWS, tl.program_id(0) * COLUMNS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, INNER):
        total = tl.dot(x.load([row, start]), weight.load([column, start]).T, total)
    out.store([row, column], total.to(out.dtype))


def launch_linear(x: Tensor, weight: Tensor) -> Tensor:
    (m, k), n = x.shape, weight.shape[0]
    out = x.new_empty(m, n)
    descriptors = [TensorDescriptor.from_tensor(tensor, [1, 1]) for tensor in (x, weight, out)]
    grid = lambda meta: (triton.cdiv(n, meta["COLUMNS"]), triton.cdiv(m, meta["ROWS"]))  # noqa: E731
    linear_kernel[grid](*descriptors, n, k)
    return out


@triton.jit
def grouped_kernel(lefts, rights, outs, sizes, DTYPE: tl.constexpr, TILE: tl.constexpr):
    """A row of programs takes each product, and they share out its tiles."""
    group, span = tl.program_id(1), tl.arange(0, TILE)
    a = tl.load(lefts + group).to(tl.pointer_type(DTYPE))
    b = tl.load(rights + group).to(tl.pointer_type(DTYPE))
    out = tl.load(outs + group).to(tl.pointer_type(DTYPE))
    m, k, n = tl.load(sizes + 3 * group), tl.load(sizes + 3 * group + 1), tl.load(sizes + 3 * group + 2)
    across = tl.cdiv(n, TILE)
    for tile in range(tl.program_id(0), tl.cdiv(m, TILE) * across, tl.num_programs(0)):
        rows, columns = (tile // across * TILE + span)[:, None], (tile % across * TILE + span)[None, :]
        total = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, k, TILE):
            along, down = start + span[None, :], start + span[:, None]
            left = tl.load(a + rows * k + along, (rows < m) & (along < k), other=0.0)
            right = tl.load(b + down * n + columns, (down < k) & (columns < n), other=0.0)
            total = tl.dot(left, right, total)
        tl.store(out + rows * n + columns, total.to(DTYPE), (rows < m) & (columns < n))


def launch_grouped(lefts: list[Tensor], rights: list[Tensor]) -> list[Tensor]:
    lefts, rights = [a.contiguous() for a in lefts], [b.contiguous() for b in rights]
    pairs, device = list(zip(lefts, rights, strict=True)), lefts[0].device
    outs = [a.new_empty(a.shape[0], b.shape[1]) for a, b in pairs]
    tables = [torch.tensor([x.data_ptr() for x in group], device=device) for group in (lefts, rights, outs)]
    sizes = torch.tensor([[*a.shape, b.shape[1]] for a, b in pairs], dtype=torch.int32, device=device)
    programs = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
    dtype = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}[lefts[0].dtype]
    grouped_kernel[(programs, len(pairs))](*tables, sizes, DTYPE=dtype, TILE=64)
    return outs


linear = tto.torch_op("tma_linear", launch_linear)
grouped_matmul = tto.torch_op("grouped_matmul", launch_grouped)

if __name__ == "__main__":
    x, weight = torch.randn(2, 512, 256, device="cuda", dtype=torch.float16)
    print("largest difference:", (linear(x, weight) - x @ weight.T).abs().max().item())
    print("grouped:", [out.shape for out in grouped_matmul([x, x[:100]], [weight.T, weight.T[:, :72]])])
