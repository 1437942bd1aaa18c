"""An outside check: PyTorch's OpInfo samples, through torch.export and TVM's importer, into tvm_op.

Where a result differs from eager's, TVM's own CPU build of the imported module decides whose fault
it is: if that agrees with ours, the importer mistranslated the operator.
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
import tvm
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from tvm.relax.frontend.torch import from_exported_program

import torch_tvm_ops as tto

SAMPLES = 3
# Random, uninitialised or sparse.
LEFT_OUT = (
    "rand",
    "empty",
    "dropout",
    "bernoulli",
    "multinomial",
    "normal",
    "uniform",
    "rrelu",
    "fractional",
    "sparse",
    "exponential",
    "cauchy",
    "geometric",
)
VERDICTS = (
    "not imported",
    "right",
    "importer",
    "undecided",
    "ours",
)  # An operator gets the last that a sample has.


def agree(ours, theirs) -> bool:
    pairs = zip(ours, theirs, strict=False)
    close = (
        a.shape == b.shape and torch.allclose(a.cpu().double(), b.cpu().double(), 1e-3, 1e-4, equal_nan=True)
        for a, b in pairs
    )
    return len(ours) >= len(theirs) and all(close)


def judge(info, sample, device: str) -> tuple[str, str]:
    leaves, layout = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensors = [leaf.detach().contiguous() for leaf in leaves if isinstance(leaf, torch.Tensor)]

    class Model(torch.nn.Module):
        def forward(self, *given):
            rest = iter(given)
            args, kwargs = pytree.tree_unflatten(
                [next(rest) if isinstance(x, torch.Tensor) else x for x in leaves], layout
            )
            return info.op(*args, **kwargs)

    try:
        expected = [
            torch.as_tensor(value) for value in pytree.tree_leaves(Model()(*(t.clone() for t in tensors)))
        ]
        assert tensors and expected and not any(value.is_complex() for value in (*tensors, *expected))
        module = from_exported_program(torch.export.export(Model(), tuple(t.clone() for t in tensors)))
    except Exception:
        return "not imported", ""
    try:
        actual = pytree.tree_leaves(tto.tvm_op("opinfo", module)(*(t.to(device) for t in tensors)))
        problem = "other values than eager's"
    except Exception as error:
        actual, problem = None, f"{type(error).__name__}: {str(error)[:200]}"
    if actual is not None and agree(actual, expected):
        return "right", ""
    try:
        main = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
        stock = [
            torch.from_dlpack(value) for value in main(*(tvm.runtime.tensor(t.numpy()) for t in tensors))
        ]
    except Exception:
        return "ours" if actual is None else "undecided", f"{problem}; TVM's own build fails too"
    is_importers = agree(actual, stock) if actual is not None else not agree(stock, expected)
    return "importer" if is_importers else "ours", problem


def check(number: int, device: str) -> tuple[str, str, str]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    info, verdicts = op_db[number], [("not imported", "")]
    for sample in itertools.islice(info.sample_inputs("cpu", torch.float32), SAMPLES):
        verdicts.append(judge(info, sample, device))
        if len(verdicts) == 3 and verdicts[1] == verdicts[2] == verdicts[0]:
            break
    return info.full_name, *max(verdicts, key=lambda verdict: VERDICTS.index(verdict[0]))


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operators")
    parser.add_argument("--device", default="cuda" if torch.cuda.device_count() else "cpu")
    options = parser.parse_args()
    numbers = [
        number
        for number, info in enumerate(op_db)
        if torch.float32 in info.supported_dtypes("cpu")
        and not any(word in info.name for word in LEFT_OUT)
        and (not options.names or info.full_name in options.names)
    ]
    counts = collections.Counter()
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        for name, verdict, problem in pool.map(check, numbers, itertools.repeat(options.device)):
            counts[verdict] += 1
            if problem:
                print(f"{verdict}: {name}: {problem}".replace("\n", " "), flush=True)
    print(f"{len(numbers)} operators on {options.device}, torch {torch.__version__}: {dict(counts)}")
    return not counts["ours"]


if __name__ == "__main__":
    sys.exit(not main())
