"""liger-kernel's functions, unedited, as ops. They give their own values and gradients, over changing shapes."""

import pytest
import torch
from support.traced import assert_same, of_tensors, steps

pytest.importorskip("liger_kernel")

from benchmarks.liger import FUNCTIONS

pytestmark = [pytest.mark.usefixtures("quick_linker"), pytest.mark.filterwarnings("ignore:.*has been built")]


def outcome(function, tensors):
    """On copies, as their own launchers write over inputs and gradients."""
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    outputs = torch.utils._pytree.tree_leaves(function(*(x * 1 for x in leaves)))
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(x.shape, generator=generator).to(x) for x in outputs]
    return outputs, torch.autograd.grad(outputs, [x for x in leaves if x.requires_grad], seeds)


# Triton's interpreter has no libdevice, which the others call.
CASES = [("interpreted", "SwiGLU"), ("interpreted", "RoPE, of views")]
CASES += [pytest.param("cuda", title, marks=pytest.mark.gpu) for title in FUNCTIONS]


@pytest.mark.parametrize(("triton_device", "title"), CASES, indirect=["triton_device"])
def test_values_and_gradients_are_their_own(name, triton_device, title):
    function, inputs = FUNCTIONS[title]
    op, shapes = of_tensors(name, function), [(2, 3, 96), (3, 2, 96)]
    dtype = torch.bfloat16 if triton_device == "cuda" else torch.float32  # The interpreter has no bfloat16.
    shapes += [(4, 129, 1024), (1, 1, 4096), (2, 20000, 128), (2, 7, 1536)] * (triton_device == "cuda")
    for shape in shapes:
        tensors = inputs(*shape, dtype=dtype, device=triton_device)
        ours, theirs = outcome(op, tensors), outcome(function, tensors)
        assert_same(ours[0], theirs[0], atol=0, rtol=0)
        assert_same(ours[1], theirs[1], strides=False)
        with torch.no_grad():
            assert_same(op(*tensors), theirs[0], atol=0, rtol=0)


@pytest.mark.parametrize("title", ["RMSNorm", "fused add and RMSNorm", "SwiGLU", "GeGLU"])
def test_a_forward_is_one_launch(name, title):
    function, inputs = FUNCTIONS[title]
    assert steps(of_tensors(name, function).op, inputs(2, 8, 512, dtype=torch.bfloat16, device="meta")) == [
        "launch"
    ]
