"""Compares a traced op with its own function, run eagerly."""

import re

import torch
from torch.utils import _pytree as pytree

import torch_tvm_ops as tto


def of_tensors(name, function, **options):
    """An op for a function of tensors that has no annotations. It is called as the function is."""

    def annotated(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return pytree.tree_leaves(function(*tensors))

    op = tto.torch_op(name, annotated, **options)

    def call(*tensors):
        return op(tensors)

    call.op = op
    return call


def traces(op):
    return len(op.recipe.members)


def steps(op, *args, arch="sm_90"):
    """What a call does on the GPU: "launch", or an operator's name."""
    lines = op.build(*args, arch=arch).explain().partition("\nTemporaries")[0].splitlines()
    words = [line.split()[1:] for line in lines if re.match(r"  \d+\. ", line)]
    return [name.removeprefix("aten::") if verb == "call" else verb for verb, name, *_ in words]


def assert_same(ours, theirs, strides=True, **tolerances):
    ours, theirs = pytree.tree_leaves(ours), pytree.tree_leaves(theirs)
    torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerances)
    for a, b in zip(ours, theirs, strict=True):
        if strides and b is not None and b.numel():
            assert all(s == t or n == 1 for n, s, t in zip(b.shape, a.stride(), b.stride(), strict=True)), (
                a.stride(),
                b.stride(),
            )


def assert_like_eager(op, function, *args, **tolerances):
    """In values and strides, and in the gradients of the arguments that require one."""
    results = []
    for each in (op, function):
        torch.manual_seed(1)
        outputs = pytree.tree_leaves(each(*args))
        seeded = [x for x in outputs if x.requires_grad]
        sources = [x for x in pytree.tree_leaves(args) if getattr(x, "requires_grad", False)]
        seeds = [torch.randn(x.shape, dtype=x.dtype, device=x.device) for x in seeded]
        results.append(
            (outputs, torch.autograd.grad(seeded, sources, seeds, allow_unused=True) if seeded else ())
        )
    assert_same(results[0][0], results[1][0], **tolerances)
    assert_same(results[0][1], results[1][1], strides=False, **tolerances)
