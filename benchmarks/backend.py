"""SmolLM2-135M's architecture under `backend="tvm_ops"`, beside Inductor's default mode and
`reduce-overhead`.

Each first call is timed from `torch.compile`, in a process of its own with empty caches: for us, that
includes the C++ runtime. The `eager` back end does nothing, and so shows what Dynamo alone takes.
"""

import argparse
import copy
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from examples.llama_ops import random_model
from torch_tvm_ops.builder import runtime

from .model import STEPS, decoder, gap, trainer
from .timing import hardware, report, synchronize, wall_times

CONTENDERS = {
    "tvm_ops": {"backend": "tvm_ops"},
    "Inductor": {},
    "reduce-overhead": {"mode": "reduce-overhead"},
    "eager": {"backend": "eager"},
}
PARTS = {"decode": decoder, "train": trainer}


def use_caches(folder: Path) -> None:
    for variable in (
        "TORCH_TVM_OPS_CACHE_DIR",
        "TORCHINDUCTOR_CACHE_DIR",
        "TRITON_CACHE_DIR",
        "CUDA_CACHE_PATH",
    ):
        os.environ[variable] = str(folder / variable)


def compiled(model, contender: str):
    if contender == "tvm_ops" and contender not in torch.compiler.list_backends():  # run from a checkout
        from torch_tvm_ops.pytorch.traced.entry import compile_graph

        torch._dynamo.register_backend(compile_graph, contender)
    return torch.compile(model, dynamic=False, **CONTENDERS[contender])


def step_of(part: str, contender: str, layers: int):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = random_model(layers).bfloat16()
    once = functools.cache(lambda: compiled(model, contender))  # In the first step, whose time it is part of.
    step = PARTS[part](model, lambda *args, **kwargs: once()(*args, **kwargs))

    def marked():
        torch.compiler.cudagraph_mark_step_begin()
        return step()

    return marked if contender == "reduce-overhead" else step


def first_call(part: str, contender: str, layers: int, folder: Path) -> float:
    use_caches(folder)
    step, start = step_of(part, contender, layers), time.perf_counter()
    step()
    synchronize()
    return time.perf_counter() - start


def first_call_with_runtime(part: str, layers: int, folder: Path) -> float:
    """As after `python -m torch_tvm_ops prebuild`. The runtime is the one that the first process built."""
    use_caches(folder)
    runtime.offer(runtime.path())
    return first_call(part, "tvm_ops", layers, folder / "again")


def later_calls(part: str, layers: int, folder: Path) -> tuple[dict[str, float], float]:
    """Microseconds for a step of each, and how far our losses are from Inductor's."""
    use_caches(folder)
    steps = {contender: step_of(part, contender, layers) for contender in CONTENDERS}
    losses = {name: [copy.deepcopy(step()) for _ in range(STEPS)] for name, step in steps.items()}
    drift = gap(*(torch.stack(losses[name]) for name in ("tvm_ops", "Inductor"))) if part == "train" else 0
    return wall_times(steps, calls=2, rounds=41), drift


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, help="run only this")
    parser.add_argument("--layers", type=int, default=30)
    options, results = parser.parse_args(), []
    for part in [options.part] if options.part else PARTS:
        with tempfile.TemporaryDirectory() as name:
            first = {
                c: in_new_process(first_call, part, c, options.layers, Path(name))
                for c in ("tvm_ops", "Inductor", "eager")
            }
            prebuilt = in_new_process(first_call_with_runtime, part, options.layers, Path(name))
            times, drift = in_new_process(later_calls, part, options.layers, Path(name))
        print(f"{hardware()}: {part}\n| Back end | First call, s | A step, ms |\n|---|---|---|")
        for contender, cost in times.items():
            seconds = f"{first[contender]:.1f}" if contender in first else "-"
            print(f"| {contender} | {seconds} | {cost / 1e3:.2f} |")
        print(f"With only the C++ runtime built beforehand, our first call takes {prebuilt:.1f} s.")
        speed, target = times["Inductor"] / times["tvm_ops"], 1.3 if part == "decode" else 1.0
        results.append(report(f"{part}, speed over Inductor's", speed, at_least=target))
        results.append(
            report(
                f"{part}, how much sooner the first call is", first["Inductor"] / first["tvm_ops"], at_least=3
            )
        )
        print(f"with no back end at all it would be {first['Inductor'] / first['eager']:.2f}")
        if part == "train":
            print(f"largest relative gap in the losses: {drift:.3f}")
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
