"""`benchmark`: an op's time on the host and on the device, beside its reference's and the floor."""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_tvm_ops.builder.replicas import replica
from torch_tvm_ops.pytorch.op import Op

from . import timing
from .calls import GivenCall, Tensors, is_lost, isolated
from .closeness import is_inexact

ROUNDS = 21


@dataclass(frozen=True)
class Times:
    host_us: float  # until the call returns
    kernel_us: float  # for which it keeps the device busy. On the CPU the two are the same.


@dataclass(frozen=True, repr=False)
class Benchmark(Times):
    title: str
    bytes: int  # the fewest that must move: each argument read once, and each result written once
    floor_us: float
    eager: Times | None
    inductor: Times | None
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        rows = [("", "Host, µs", "Kernel, µs", "GB/s", "Share of floor")]
        for name, times in (("op", self), ("eager", self.eager), ("Inductor", self.inductor)):
            if times is None:
                continue
            busy = times.kernel_us  # 0 if it launches nothing
            rates = (f"{self.bytes / busy / 1e3:.1f}", f"{self.floor_us / busy:.0%}") if busy else ("-", "-")
            rows.append((name, f"{times.host_us:.1f}", f"{busy:.1f}", *rates))
        lines = [f"{row[0]:<8}" + "".join(f"{cell:>16}" for cell in row[1:]) for row in rows]
        return "\n".join([self.title, *lines, *self.notes])


def benchmark(
    op: Op, /, *example_args: Any, reference: Callable[..., Any] | None = None, **example_kwargs: Any
) -> Benchmark:
    """Times warm calls of an op, and of its reference run eagerly and compiled by Inductor.

    The result has `.host_us` and `.kernel_us`, and prints as a table. No gradient is recorded. The examples
    and the random state do not change.
    """
    example = GivenCall("benchmark", op, example_args, example_kwargs)
    if reference is not None and not callable(reference):
        raise TypeError(f"benchmark's reference must be a PyTorch function, not {type(reference).__name__}")
    device, notes = example.device, []

    def work(function: Callable[..., Any]) -> timing.Work:
        args, kwargs = example.arguments(_copies(example))
        return functools.partial(function, *args, **kwargs)

    with isolated(device):
        results = example.function(op)(_copies(example))
        moved = sum(example.layouts[name].unbroadcast(x).nbytes for name, x in example.tensors.items())
        moved += sum(x.nbytes for x in results.values())
        del results
        works, operations = {"op": work(op)}, 0
        if reference is not None:
            works["eager"] = work(reference)
            operations = _operations(works["eager"])
            try:
                (compiled := work(_compiled(reference)))()
                works["Inductor"] = compiled
            except Exception as error:
                if is_lost(device):
                    raise
                notes.append(f"Inductor cannot run the reference: {str(error).strip().partition(chr(10))[0]}")
        times = _times(works, device)
        floor, about_floor = _floor(example, moved, operations)
    title = f"{example.describe(example.layouts)}\n{timing.hardware(device)}"
    own, peers = times["op"], (times.get("eager"), times.get("Inductor"))
    return Benchmark(own.host_us, own.kernel_us, title, moved, floor, *peers, (*about_floor, *notes))


def _copies(example: GivenCall) -> Tensors:
    """In the examples' own layouts. All are copied, since a function may write more than it declares."""
    return {name: replica(x) for name, x in example.tensors.items()}


def _compiled(reference: Callable[..., Any]) -> Callable[..., Any]:
    """Through a code object of its own. Dynamo compiles each only a few times, and then runs it eagerly."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return reference(*args, **kwargs)

    fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return torch.compile(fresh, dynamic=False)


def _operations(work: timing.Work) -> int:
    """In matrix products, convolutions and attention."""
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def _times(works: dict[str, timing.Work], device: torch.device) -> dict[str, Times]:
    busy = {name: timing.busy_time(work, device) for name, work in works.items()}
    if device.type != "cuda":
        return {name: Times(time, time) for name, time in busy.items()}
    host = timing.wall_times(works, timing.calls_in_a_round(max(busy.values())), ROUNDS, wait=False)
    return {name: Times(host[name], busy[name]) for name in works}


def _floor(example: GivenCall, moved: int, operations: int) -> tuple[float, list[str]]:
    """The time that moving the bytes takes, or the arithmetic if that is longer, with notes on it."""
    device = example.device
    bandwidth = timing.copy_bandwidth(device)
    floor, why = moved / bandwidth, f"moving {moved:,} bytes at a copy's {bandwidth / 1e3:.1f} GB/s"
    dtypes = [x.dtype for x in example.tensors.values() if is_inexact(x) and x.is_floating_point()]
    if operations and dtypes:
        rate = timing.product_rate(device, min(dtypes, key=lambda dtype: dtype.itemsize))
        if operations / rate > floor:
            floor = operations / rate
            why = f"{operations:,} operations at a large matrix product's {rate / 1e6:.2f} TFLOP/s"
    notes = [f"The floor is {floor:.1f} µs, for {why}."]
    if device.type == "cuda" and moved < 2 * torch.cuda.get_device_properties(device).L2_cache_size:
        notes.append(
            "Much of this stays in the L2 cache from call to call. Use larger examples to time memory."
        )
    return floor, notes
