"""How the benchmarks report a target. They measure as `tto.benchmark` does."""

import torch

from torch_tvm_ops.tools.timing import Work, hardware, kernel_time, synchronize, wall_times

__all__ = ["DEVICE", "Work", "hardware", "kernel_time", "report", "synchronize", "wall_times"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def report(what: str, value: float, at_most: float | None = None, at_least: float | None = None) -> bool:
    is_met = value <= at_most if at_most is not None else value >= (at_least or 0)
    target = f"at most {at_most}" if at_most is not None else f"at least {at_least}"
    print(f"{'met   ' if is_met else 'MISSED'} {what}: {value:.3f} ({target})", flush=True)
    return is_met
