"""Kernel time of unscheduled Relax ops, beside eager torch, Inductor, TVM's default and the floor."""

import argparse
import concurrent.futures
import contextlib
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

from .timing import hardware, kernel_time, report
from .workloads import WORKLOADS, Workload

LARGE_BYTES = 100e6


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def contenders(number: int) -> dict:
    """Ours has every size symbolic. Inductor is compiled for the one static shape."""
    workload = WORKLOADS[number]
    torch._dynamo.reset()
    op = tto.tvm_op(f"bench::workload{number}", workload.module())
    # Inductor must not keep a configuration that it picked while the workers shared the GPU.
    compiled = torch.compile(workload.theirs, dynamic=False, options={"autotune_local_cache": False})
    return {"ours": op, "eager": workload.theirs, "Inductor": compiled}


def prepare(number: int, folder: Path) -> None:
    """Fills the compile caches. Runs in a worker, many at a time."""
    workload = WORKLOADS[number]
    inputs = workload.inputs()
    for contender in contenders(number).values():
        contender(*inputs)
    del inputs
    torch.cuda.empty_cache()
    if not workload.by_aten:
        with contextlib.suppress(Exception), tvm.target.Target.from_device(tvm.cuda()) as target:
            pipeline = tvm.relax.get_default_pipeline(target)
            tvm.compile(workload.module("n"), target, relax_pipeline=pipeline).export_library(
                str(folder / f"{number}.so")
            )


def check_values(workload: Workload, op, inputs: list[torch.Tensor]) -> None:
    exact = as_tuple(workload.theirs(*(x.double() if x.is_floating_point() else x for x in inputs)))
    for ours, theirs, right in zip(
        as_tuple(op(*inputs)), as_tuple(workload.theirs(*inputs)), exact, strict=True
    ):
        errors = [float((value - right).norm() / right.norm()) for value in (ours, theirs)]
        assert errors[0] <= 3 * errors[1] + 2e-6, (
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


def measure(number: int, folder: Path, bandwidth: float) -> dict:
    workload, works = WORKLOADS[number], contenders(number)
    inputs = workload.inputs()
    check_values(workload, works["ours"], inputs)
    moved = sum(tensor.nbytes for tensor in (*inputs, *as_tuple(works["ours"](*inputs))))
    row = {name: kernel_time(lambda work=work: work(*inputs)) for name, work in works.items()}
    row |= {"TVM": default_pipeline_time(folder / f"{number}.so", inputs), "floor": moved / bandwidth}
    torch.cuda.empty_cache()
    ratio = row["ours"] / min(row["eager"], row["Inductor"])
    return row | {"title": workload.title, "bytes": moved, "ratio": ratio, "by_aten": workload.by_aten}


def draw(rows: list[dict], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if row["bytes"] > LARGE_BYTES and not row["by_aten"]]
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


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the workloads whose titles contain this")
    parser.add_argument("--out", type=Path, help="a folder for kernels.json and kernels.png")
    options = parser.parse_args()
    numbers = [number for number, workload in enumerate(WORKLOADS) if options.only in workload.title]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder, workers = Path(name), min(os.cpu_count() or 1, 15)
        with concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(prepare, numbers, [folder] * len(numbers)))
        source, target = torch.randn(2, 2**27, device="cuda").unbind()
        bandwidth = 2 * source.nbytes / kernel_time(lambda: target.copy_(source))
        print(f"{hardware()}; a copy moves {bandwidth / 1e6:.2f} TB/s. Times in µs.")
        print(
            "| Workload | Ours | Eager | Inductor | TVM's default | Floor | Ours / best |\n"
            + "|---" * 7
            + "|"
        )
        rows = []
        for number in numbers:
            rows.append(row := measure(number, folder, bandwidth))
            times = " | ".join(
                "-" if row[key] is None else f"{row[key]:.1f}"
                for key in ("ours", "eager", "Inductor", "TVM", "floor")
            )
            print(
                f"| {row['title']}{' (ATen)' * row['by_aten']} | {times} | {row['ratio']:.2f} |", flush=True
            )
    if options.out:
        (options.out / "kernels.json").write_text(json.dumps(rows))
        draw(rows, hardware(), options.out / "kernels.png")
    own = [row for row in rows if not row["by_aten"]]
    speeds = [row["floor"] / row["ours"] for row in own if row["bytes"] > LARGE_BYTES]
    results = [report("the worst ratio", max(row["ratio"] for row in rows), 1.05)]
    results += (
        [report("the geometric mean", statistics.geometric_mean(row["ratio"] for row in own), 0.95)]
        if own
        else []
    )
    return all(
        [
            *results,
            not speeds
            or report(
                "the median share of the floor's speed, over 100 MB", statistics.median(speeds), at_least=0.9
            ),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
