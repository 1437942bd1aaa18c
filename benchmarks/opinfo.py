"""An outside check: PyTorch's OpInfo samples as `torch_op`s, against eager in values, strides and gradients.

An operator counts if `make_fx` can trace its samples with symbolic sizes. One that we refuse, with an error,
costs coverage. One that gives another result is wrong, and none may be.
"""

import argparse
import collections
import itertools
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils import _pytree as pytree

import torch_tvm_ops as tto

from .timing import report

# Their results are sparse, need their own compiler, or are undefined: the attention's, in its seed and in the
# gradients of rows that no sequence has.
LEFT_OUT = ("empty", "sparse", "jiterator", "_efficient_attention_forward")
VERDICTS = ("not traceable", "right", "refused", "wrong")  # An operator gets the last that a sample has.
# It would reseed inside the function, which runs only when it is traced.
opinfo.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def as_function(info, sample, device: str):
    """A function of the sample's tensors, and those. An operator that takes none gets one, for its device."""
    leaves, layout = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def function(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        rest = iter(tensors)
        args, kwargs = pytree.tree_unflatten(
            [next(rest) if torch.is_tensor(x) else x for x in leaves], layout
        )
        results = pytree.tree_leaves(info.op(*args, **kwargs))
        return [x if torch.is_tensor(x) else torch.scalar_tensor(x) for x in results if x is not None]

    return function, [*filter(torch.is_tensor, leaves)] or [torch.zeros((), device=device)]


def outcome(function, tensors: list[torch.Tensor], with_gradients: bool) -> list[torch.Tensor | None]:
    """The results, then the arguments as it left them, and then their gradients."""
    tensors = [
        x.detach().clone() if not x.requires_grad else x.detach().requires_grad_(with_gradients)
        for x in tensors
    ]
    torch.manual_seed(0)
    results, sources = function(tensors), [x for x in tensors if x.requires_grad]
    seeded = [result for result in results if result.requires_grad]
    seeds = [torch.randn(x.shape, dtype=x.dtype, device=x.device) for x in seeded]
    grads = torch.autograd.grad(seeded, sources, seeds, allow_unused=True) if seeded and sources else []
    return [*results, *tensors, *grads]


def difference(ours, theirs, tensors: int, tolerance: float) -> str:
    if len(ours) != len(theirs):
        return f"{len(ours)} results and gradients, not {len(theirs)}"
    for position, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        try:
            scale = (
                float(b.detach().abs().nan_to_num(0, 0, 0).max())
                if b is not None and b.numel() and b.is_floating_point()
                else 1
            )
            torch.testing.assert_close(
                a, b, rtol=tolerance, atol=tolerance * max(scale, 1) / 10, equal_nan=True
            )
        except (AssertionError, TypeError) as error:
            return f"value {position}: {error}"
        is_view = b is not None and any(
            torch._C._is_alias_of(b, x) for x in theirs[position + 1 :] if x is not None
        )
        if position < tensors and b.numel() and not is_view:  # A view of an argument becomes a copy.
            if any(s != t and n > 1 for n, s, t in zip(b.shape, a.stride(), b.stride(), strict=True)):
                return f"result {position} has strides {a.stride()}, not {b.stride()}"
    return ""


def judge(info, sample, device: str, dtype: torch.dtype) -> tuple[str, str]:
    function, tensors = as_function(info, sample, device)
    try:
        count = len(expected := outcome(function, tensors, False)) - len(tensors)
        assert all(x.layout == torch.strided for x in expected)
        make_fx(function, tracing_mode="symbolic")([x.detach().clone() for x in tensors])
    except Exception:
        return "not traceable", ""
    is_stateful = any(
        not torch.equal(a.isnan() | (a == b), torch.ones_like(a == b))
        for a, b in zip(expected[count:], tensors, strict=True)
    )
    op = tto.torch_op(
        "opinfo::mutating" if is_stateful else "opinfo::pure",
        function,
        mutates_args=["tensors"] * is_stateful,
    )
    for with_gradients in (False, True)[: 1 + (not is_stateful and any(x.requires_grad for x in tensors))]:
        try:
            expected = outcome(function, tensors, with_gradients)
        except Exception:  # torch has no gradient for it either.
            break
        try:
            actual = outcome(op, tensors, with_gradients)
        except Exception as error:
            return "refused", f"{type(error).__name__}: {str(error)[:400]}"
        if problem := difference(actual, expected, count, 1e-3 if dtype.itemsize > 2 else 3e-2):
            return "wrong", problem
    return "right", ""


def check(number: int, device: str, dtype: torch.dtype, samples: int) -> tuple[str, str, str]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    info = opinfo.op_db[number]
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    every = list(info.sample_inputs(device, dtype, requires_grad=has_gradient))
    chosen = every[:: -max(len(every) // samples, 1)][:samples]  # The first are often the simplest.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        verdicts = [("not traceable", ""), *(judge(info, sample, device, dtype) for sample in chosen)]
    return info.full_name, *max(verdicts, key=lambda verdict: VERDICTS.index(verdict[0]))


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operators")
    parser.add_argument("--device", default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--dtype", default="float32", type=lambda name: getattr(torch, name))
    parser.add_argument("--samples", default=3, type=int, help="for each operator")
    options = parser.parse_args()
    numbers = [
        number
        for number, info in enumerate(opinfo.op_db)
        if options.dtype in info.supported_dtypes(options.device)
        and not any(word in info.name for word in LEFT_OUT)
        and (not options.names or info.full_name in options.names)
    ]
    counts = collections.Counter()
    settings = map(itertools.repeat, (options.device, options.dtype, options.samples))
    with ProcessPoolExecutor(min(os.cpu_count(), 15), multiprocessing.get_context("spawn")) as pool:
        for name, verdict, problem in pool.map(check, numbers, *settings):
            counts[verdict] += 1
            if problem:
                print(f"{verdict}: {name}: {problem}".replace("\n", " "), flush=True)
    print(f"{len(numbers)} operators on {options.device}, torch {torch.__version__}: {dict(counts)}")
    share = counts["right"] / (len(numbers) - counts["not traceable"])
    return all(
        [report("the share that match eager", share, at_least=0.95), report("wrong", counts["wrong"], 0)]
    )


if __name__ == "__main__":
    sys.exit(not main())
