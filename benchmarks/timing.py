"""How the benchmarks measure, and how they report a target."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], object]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def wall_times(works: Mapping[str, Work], calls: int, rounds: int) -> dict[str, float]:
    """Microseconds for each call. The contenders take turns, and each gets its median round."""
    samples: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            synchronize()
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def kernel_time(work: Work, calls: int = 20) -> float:
    """Microseconds that the GPU spends on one call: its kernels and memsets, from the profiler."""
    for _ in range(3):
        work()
    synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        for _ in range(calls):
            work()
        synchronize()
    by_name: dict[str, list[float]] = {}
    for event in recording.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            by_name.setdefault(event.name, []).append(event.device_time)
    # The profiler can drop a record, so each kernel counts by its mean and its launches for each call.
    return sum(statistics.mean(times) * max(round(len(times) / calls), 1) for times in by_name.values())


def report(what: str, value: float, at_most: float | None = None, at_least: float | None = None) -> bool:
    is_met = value <= at_most if at_most is not None else value >= (at_least or 0)
    target = f"at most {at_most}" if at_most is not None else f"at least {at_least}"
    print(f"{'met   ' if is_met else 'MISSED'} {what}: {value:.3f} ({target})", flush=True)
    return is_met


def hardware() -> str:
    return (
        f"{torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}, torch {torch.__version__}"
    )
