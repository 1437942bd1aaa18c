"""The table of operators under Inductor, at dynamic shapes: values and gradients, fused or not."""

import pytest
import torch
from support.compiled import QUICK, check_table
from support.operators import CASES
from torch._inductor import config

pytestmark = pytest.mark.usefixtures("quick_linker")

# Operators that stay calls: for a second pass along a row, an index from data, a window, a scan, a scatter,
# a division of positions that may be negative, or a call of their own.
CALLS = (
    "variance", "std", "argm", "nn.softmax", "nn.log_softmax", "nn.layer_norm", "nn.group_norm",
    "nn.instance_norm", "nn.batch_norm/True",
    "divide/integers", "nn.nll_loss", "reverse_sequence", "take", "gather_", "index_tensor", "image.",
    "nn.max_pool", "nn.avg_pool", "nn.adaptive_avg_pool",
    "cum", "multinomial",
    "scatter_", "index_put",
    "slice_scatter", "nn.pad/circular",
    "median", "matmul", "linear", "einsum/bij", "einsum/ij,jk", "nn.attention", "nn.conv",
    "dynamic_strided_slice", "tensor_to_shape", "sort", "argsort", "topk", "bucketize", "nonzero", "unique",
)  # fmt: skip
# Fused operators whose backward is a call.
CALLED_BACKWARD = ("max/", "min/", "einsum/ii", "strided_slice", "nn.pad/re")
GPU_PARTS = 12


def check(name, rows, device):
    forward, backward = check_table(name, rows, device)
    names = {case.name for case, _ in rows}
    assert forward == {each for each in names if each.startswith(CALLS)}
    assert [each for each in backward - forward if not each.startswith(CALLED_BACKWARD)] == []


def test_on_the_cpu(name):
    """A case of every operator that is fused both ways, and a few others. Each call costs a build."""
    both_ways = (case for case in reversed(CASES) if not case.name.startswith(CALLS + CALLED_BACKWARD))
    fused = {case.name.partition("/")[0]: case for case in both_ways}
    calls = [case for case in CASES if case.name in ("max/1", "nn.softmax/-1", "slice_scatter")]
    with config.patch(QUICK):
        check(name, [(case, case.dtypes[0]) for case in (*fused.values(), *calls)], "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(GPU_PARTS))
def test_on_the_gpu(part, name):
    """All of the table. What is fused is also tried in a half and in an integer type."""
    rows = []
    for case in CASES[part::GPU_PARTS]:
        is_fused = not case.name.startswith(CALLS)
        divides = case.name.startswith(("floor_divide", "floor_mod", "mod"))  # by integers that it checks
        more = (torch.bfloat16,) * is_fused + (torch.int32,) * (is_fused and not divides)
        rows += [(case, dtype) for dtype in case.dtypes if dtype in (case.dtypes[0], *more)]
    check(name, rows, "cuda")
