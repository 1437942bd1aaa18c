"""How `benchmark` and the project's own benchmarks measure."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], object]


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def wall_times(works: Mapping[str, Work], calls: int, rounds: int, wait: bool = True) -> dict[str, float]:
    """Microseconds for each call. The contenders take turns, and each gets its median round.
    Unless it is to `wait`, the clock stops when the last call returns, though the GPU is still at work."""
    samples: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            if wait:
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


@functools.cache
def copy_bandwidth(device: torch.device) -> float:
    """The bytes that a copy reads and writes in a microsecond, if it is too large for any cache."""
    count = min(2**27, torch.cuda.mem_get_info(device)[0] // 4096 * 256) if device.type == "cuda" else 2**24
    source, target = torch.randn(2, count, device=device).unbind()
    return 2 * source.nbytes / busy_time(lambda: target.copy_(source), device)


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The operations in a microsecond of a large matrix product, under torch's present settings."""
    n = 4096 if device.type == "cuda" else 512
    x = torch.randn(n, n, device=device).to(dtype)
    return 2 * n**3 / busy_time(lambda: x @ x, device)


def busy_time(work: Work, device: torch.device) -> float:
    """Microseconds for which a call keeps its device busy. On the CPU that is the whole call."""
    if device.type == "cuda":
        return kernel_time(work)
    once = wall_times({"": work}, calls=1, rounds=1)[""]
    return wall_times({"": work}, calls=calls_in_a_round(once), rounds=7)[""]


def calls_in_a_round(microseconds: float) -> int:
    """About 10 ms of them, and too few to fill the GPU's queue of launches."""
    return max(1, min(50, int(1e4 / max(microseconds, 1))))


def hardware(device: torch.device | None = None) -> str:
    is_gpu = torch.cuda.is_available() if device is None else device.type == "cuda"
    return f"{torch.cuda.get_device_name(device) if is_gpu else 'CPU'}, torch {torch.__version__}"
