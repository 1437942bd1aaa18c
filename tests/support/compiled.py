"""Runs ops under Inductor, many to a graph, and tells which of them stayed calls."""

import logging
import re
from unittest import mock

import torch
from torch._inductor.graph import GraphLowering

from .graphs import as_tuple, assert_like_torch, define
from .operators import SYMBOLIC

NO_GRADIENT_IN_TORCH = ("floor_divide", "nn.batch_norm")
# Inductor's options for scalar C++ with no optimisation, which compiles in a fraction of the time.
QUICK = {"cpp.simdlen": 1, "aot_inductor.debug_compile": True}


def run(work, *args):
    """The result, and the name of each op that the graphs compiled meanwhile call, as in "test.gate"."""
    sources = []
    with (
        mock.patch.object(GraphLowering, "save_output_code", sources.append),
        # With pytest's handler on it, torch would print every graph at every step, for nobody.
        mock.patch.object(logging.getLogger("torch.__trace"), "handlers", []),
    ):
        result = work(*args)
    return result, re.findall(r"torch\.ops\.(\w+\.\w+)\._direct\(", "\n".join(sources))


def _pulled_back(function, count):
    """A function of `count` inputs and a gradient for each float output, which gives the inputs' own."""

    def gradients(*args):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in args[:count]]
        outputs = [y for y in as_tuple(function(*inputs)) if y.is_floating_point()]
        total = sum((y * weights).sum() for y, weights in zip(outputs, args[count:], strict=True))
        leaves = [x for x in inputs if x.requires_grad]
        if not total.requires_grad:
            return tuple(map(torch.zeros_like, leaves))
        return torch.autograd.grad(total, leaves, materialize_grads=True)

    return gradients


def check_table(name, rows, device):
    """Compiles (case, dtype) rows of the operator table as one graph with dynamic shapes, and compares them
    with torch. A call's gradient, and one that torch lacks, is compared with the op's own eager one.
    Gives the names of the cases whose forward stayed a call, and of those whose backward did."""
    ops, inputs = [], []
    for place, (case, dtype) in enumerate(rows):
        given = [data.sample(dtype).to(device) for data in case.inputs]
        specs = [([SYMBOLIC.get(n, n) for n in x.shape], x.dtype) for x in given]
        ops.append(define(f"{name}_{place}_", case.ours, *specs).overload)
        trains = case.differentiable and dtype.is_floating_point
        inputs.append([x.requires_grad_(trains and x.is_floating_point()) for x in given])

    @torch.compile(fullgraph=True, dynamic=True)
    def table(inputs):
        return [ops[place](*inputs[place]) for place in range(len(ops))]

    def step():
        results = list(map(as_tuple, table(inputs)))
        # Around 0, their sums would cancel and leave only rounding to compare.
        weights = [[torch.randn_like(y) + 1 for y in ys if y.is_floating_point()] for ys in results]
        floats = (y for ys in results for y in ys if y.is_floating_point())
        pairs = zip(floats, (w for ws in weights for w in ws), strict=True)
        if used := [(y, w) for y, w in pairs if y.requires_grad]:
            torch.autograd.backward(*zip(*used, strict=True))
        return results, weights

    (results, weights), calls = run(step)
    found = [re.search(r"_(\d+)_(_forward\w+|_backward\w+)?$", call).groups("") for call in calls]
    forward, backward = [
        {rows[int(place)][0].name for place, role in found if role.startswith("_backward") == is_backward}
        for is_backward in (False, True)
    ]
    wrong = []
    for (case, dtype), op, xs, ys, ws in zip(rows, ops, inputs, results, weights, strict=True):
        plain = [x.detach() for x in xs]
        try:
            assert_like_torch([y.detach() for y in ys], case.theirs, *plain)
            if any(y.requires_grad for y in ys):
                gradients = [x.grad for x in xs if x.requires_grad]
                if case.name in forward or case.name.startswith(NO_GRADIENT_IN_TORCH):
                    torch.testing.assert_close(gradients, _pulled_back(op, len(xs))(*plain, *ws))
                else:
                    assert_like_torch(gradients, _pulled_back(case.theirs, len(xs)), *plain, *ws)
        except AssertionError as error:
            wrong.append(f"{case.name} in {dtype}: {error}"[:400])
    assert not wrong, "\n".join(wrong)
    return forward, backward
