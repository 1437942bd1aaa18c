"""Kernel time of unscheduled ops, beside eager torch, Inductor, torch's special kernels and the floor.

With no GPU, or with CUDA_VISIBLE_DEVICES empty, it times whole calls on the CPU, with all of torch's threads.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import tvm

import torch_tvm_ops as tto
from torch_tvm_ops.tools.timing import copy_bandwidth

from .timing import DEVICE, Work, hardware, kernel_time, report, wall_times
from .workloads import FAMILIES as FOR_GPU
from .workloads.for_cpu import FAMILIES as FOR_CPU
from .workloads.workload import Workload

LARGE_BYTES = 100e6
FAMILIES = FOR_GPU if DEVICE == "cuda" else FOR_CPU
WORKLOADS = [(family, workload) for family, workloads in FAMILIES.items() for workload in workloads]
PEERS = ("eager", "Inductor", "special")


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def traced(name: str, function):
    def annotated(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(as_tuple(function(*tensors)))

    op = tto.torch_op(name, annotated)
    return lambda *tensors: tuple(op(tensors))


def contenders(number: int, inputs: list[torch.Tensor]) -> dict[str, Work]:
    """Ours has its sizes symbolic. Inductor is compiled for the one static shape."""
    _, workload = WORKLOADS[number]
    torch._dynamo.reset()
    op = tto.tvm_op(f"bench::workload{number}", workload.source(), **workload.options)
    functions = {"ours": op, "eager": workload.theirs}
    if not isinstance(workload.source(), str):  # The loops in TIR have no twin in PyTorch.
        functions["traced"] = traced(f"bench::traced{number}", workload.theirs)
    if workload.compiled:
        function = workload.theirs if workload.compiled is True else workload.compiled
        # Inductor must not keep a configuration that it picked while the workers shared the GPU.
        options = {"autotune_local_cache": False}
        functions["Inductor"] = torch.compile(function, dynamic=False, options=options)
    works = {name: functools.partial(function, *inputs) for name, function in functions.items()}
    return works | ({"special": workload.special(*inputs)} if workload.special else {})


def prepare(number: int, folder: Path) -> None:
    """Fills the compile caches. Runs in a worker, many at a time."""
    _, workload = WORKLOADS[number]
    works = contenders(number, workload.inputs(DEVICE))
    for name in works.keys() & {"ours", "traced", "Inductor"}:
        works[name]()
    del works
    torch.cuda.empty_cache()
    if workload.for_tvm:
        with contextlib.suppress(Exception), tvm.target.Target.from_device(tvm.cuda()) as target:
            pipeline = tvm.relax.get_default_pipeline(target)
            library = tvm.compile(workload.for_tvm(), target, relax_pipeline=pipeline)
            library.export_library(str(folder / f"{number}.so"))


def check_values(workload: Workload, results: tuple[torch.Tensor, ...], inputs: list[torch.Tensor]) -> None:
    """Against torch in float64, within a few times the error of torch in the inputs' own dtypes."""
    exact = as_tuple(workload.theirs(*(x.double() if x.is_floating_point() else x for x in inputs)))
    for ours, theirs, right in zip(results, as_tuple(workload.theirs(*inputs)), exact, strict=True):
        right = right.double()
        errors = [float((value.double() - right).norm() / right.norm()) for value in (ours, theirs)]
        assert errors[0] <= 3 * errors[1] + workload.tolerance, (
            f"{workload.title}: error {errors[0]}, against eager's {errors[1]}"
        )


def default_pipeline_time(library: Path, inputs: list[torch.Tensor]) -> float | None:
    """None where TVM's own pipeline cannot build or launch it."""
    try:
        main = tvm.relax.VirtualMachine(
            tvm.runtime.load_module(str(library)), tvm.cuda(), memory_cfg="naive"
        )["main"]
        tensors = [tvm.runtime.from_dlpack(x) for x in inputs]
        return kernel_time(lambda: main(*tensors), calls=3)
    except (RuntimeError, ValueError):
        return None


def times(works: dict[str, Work]) -> dict[str, float]:
    if DEVICE == "cuda":
        return {name: kernel_time(work) for name, work in works.items()}
    slowest = max(wall_times(works, calls=1, rounds=3).values())
    # Whichever follows a slow peer loses up to a quarter, so each gets the better of two orders.
    calls = max(int(20_000 / slowest), 2)
    both = [wall_times(order, calls=calls, rounds=7) for order in (works, dict(reversed(works.items())))]
    return {name: min(found[name] for found in both) for name in works}


def measure(number: int, folder: Path, bandwidth: float) -> dict:
    family, workload = WORKLOADS[number]
    works = contenders(number, inputs := workload.inputs(DEVICE))
    check_values(workload, results := as_tuple(works["ours"]()), inputs)
    if "traced" in works:
        check_values(workload, works["traced"](), inputs)
    moved = sum(tensor.nbytes for tensor in (*inputs, *results))
    row = dict.fromkeys(("ours", "traced", *PEERS, "TVM")) | times(works)
    if workload.for_tvm:
        row["TVM"] = default_pipeline_time(folder / f"{number}.so", inputs)
    torch.cuda.empty_cache()
    row |= {"floor": moved / bandwidth, "ratio": row["ours"] / min(filter(None, map(row.get, PEERS)))}
    about = {"title": workload.title, "target": workload.target, "by_aten": workload.by_aten}
    return row | about | {"family": family, "bytes": moved}


def draw(rows: list[dict], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    dense = [row for row in rows if row["family"] == "rows" and not row["by_aten"]]
    rows = [row for row in reversed(dense) if row["bytes"] > LARGE_BYTES]
    figure = Figure(figsize=(9, 0.36 * len(rows) + 1.2), layout="constrained")
    axes = figure.subplots()
    series = (
        ("ours", "torch-tvm-ops", "#1565c0"),
        ("Inductor", "Inductor", "#ef9a3c"),
        ("eager", "eager", "#b0b7bd"),
    )
    for place, (key, label, color) in enumerate(series):
        heights = [position + 0.27 * (1 - place) for position in range(len(rows))]
        axes.barh(heights, [100 * row["floor"] / row[key] for row in rows], 0.27, color=color, label=label)
    axes.axvline(100, color="black", linewidth=0.8)
    axes.set(
        yticks=range(len(rows)), yticklabels=[row["title"] for row in rows], ylim=(-0.6, len(rows) - 0.4)
    )
    axes.set(xlabel="Speed, as % of moving the fewest bytes at copy bandwidth", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def judge(rows: list[dict]) -> bool:
    """Each workload has a target of its own, and the dense row kernels have two together."""
    results = [report(row["title"], row["ratio"], row["target"]) for row in rows]
    if DEVICE == "cpu":
        mean = statistics.geometric_mean(row["ratio"] for row in rows)
        return all([*results, report("the geometric mean", mean, 1.0)])
    results += [
        report(f"{row['title']}, as a torch_op / in Relax", row["traced"] / row["ours"], 1.03)
        for row in rows
        if row["traced"]
    ]
    if dense := [row for row in rows if row["family"] == "rows" and not row["by_aten"]]:
        mean = statistics.geometric_mean(row["ratio"] for row in dense)
        results.append(report("the dense rows' geometric mean", mean, 0.95))
    if speeds := [row["floor"] / row["ours"] for row in dense if row["bytes"] > LARGE_BYTES]:
        share = statistics.median(speeds)
        results.append(report("their median share of the floor's speed, over 100 MB", share, at_least=0.9))
    return all(results)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], help=f"parts of titles, or of: {', '.join(FAMILIES)}"
    )
    parser.add_argument("--out", type=Path, help="a folder for kernels.json and kernels.png")
    options = parser.parse_args()
    numbers = [
        number
        for number, (family, workload) in enumerate(WORKLOADS)
        if any(part == family or part in workload.title for part in options.only)
    ]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder, workers = Path(name), min(os.cpu_count() or 1, 15)
        with concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(prepare, numbers, [folder] * len(numbers)))
        bandwidth = copy_bandwidth(torch.device(DEVICE))
        print(f"{hardware()}; a copy moves {bandwidth / 1e3:.0f} GB/s. Times in µs.")
        print(
            "| Workload | Ours | As a torch_op | Eager | Inductor | Special | TVM's default | Floor "
            "| Ours / best |"
        )
        print("|---" * 9 + "|")
        rows = []
        for number in numbers:
            rows.append(row := measure(number, folder, bandwidth))
            cells = (
                "-" if row[key] is None else f"{row[key]:.1f}"
                for key in ("ours", "traced", *PEERS, "TVM", "floor")
            )
            title = row["title"] + " (ATen)" * row["by_aten"]
            print(f"| {title} | {' | '.join(cells)} | {row['ratio']:.2f} |", flush=True)
    if options.out:
        (options.out / "kernels.json").write_text(json.dumps(rows))
        draw([row for row in rows if row["family"] == "rows"], hardware(), options.out / "kernels.png")
    return judge(rows)


if __name__ == "__main__":
    sys.exit(not main())
