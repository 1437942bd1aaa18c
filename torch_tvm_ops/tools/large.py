"""A call with over 2^31 elements in one tensor, which finds a position that is computed in 32 bits.

The reference is never run at that size. The call is a small one repeated along a dimension whose slices are
independent, so each repeat of a result must be the small call's, and the time grows only in proportion.

A position that overflows is negative, and usually faults. So the tensors lie in one allocation, after enough
spare memory for such an access to land in. The op then gives a wrong result, and CUDA stays usable.
"""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from .calls import Layout, Tensors, TrialCall, finish, is_lost
from .closeness import Expected, comparable, is_inexact
from .fence import GUARD_BYTES, POISON, Fence
from .relatives import MAX_VARIED, ODD, Relatives
from .trial import Fault, Trials, running

LIMIT = 2**31
MAX_SECONDS = 10
REHEARSAL = 256  # A call that is this many times smaller predicts the time.
CHUNK = 1 << 24  # elements that are compared at once
ADVICE = (
    "Smaller calls are right, so a size or a position probably overflows 32 bits. Compute it in 64, "
    "or bound the sizes in `requires`. large=False leaves this call out"
)


class Skipped(Exception):
    """The message says why no large call was made."""


def room(device: torch.device) -> int:
    """The bytes that the call may take: half of what is free."""
    if device.type != "cuda":
        raise Skipped("it is made only on a GPU")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0] // 2


@dataclass
class _Period:
    """A small call that can be repeated along one dimension."""

    dimension: str
    call: TrialCall
    expected: Expected
    arguments: dict[str, int]  # the axis of each that grows
    results: dict[str, int]  # the same, of those that then repeat
    outputs: list[str]  # those of `results` that are not mutated arguments

    @property
    def growing(self) -> list[Tensor]:
        """The tensors that a call allocates more of. A mutated argument is among them once."""
        outputs = [self.expected.results[name] for name in self.outputs]
        return [*(self.call.values[name] for name in self.arguments), *outputs]


def _by_repeat(x: Tensor, axis: int, count: int) -> Tensor:
    """A view with the repeats along its first axis."""
    return x.unflatten(axis, (count, -1)).movedim(axis, 0)


def _doubled_axis(once: tuple[int, ...], twice: tuple[int, ...]) -> int | None:
    axes = [axis for axis, (a, b) in enumerate(zip(once, twice, strict=False)) if a != b]
    return axes[0] if len(axes) == 1 and twice[axes[0]] == 2 * once[axes[0]] and 0 not in once else None


class LargeCall:
    def __init__(self, trials: Trials, relatives: Relatives) -> None:
        self._trials, self._relatives, self._device = trials, relatives, trials.example.device
        self.layouts: dict[str, Layout] = {}  # of the latest call

    def problem(self) -> str | None:
        """Raises Skipped or Fault."""
        budget = room(self._device)
        why = Skipped("the op has no dimension along which its slices are independent")
        for name in list(self._relatives.sizes)[:MAX_VARIED]:
            try:
                if period := self._period(name):
                    return self._try(period, budget)
            except Skipped as error:
                why = Skipped(str(error))  # without the traceback, which holds the tensors
            finally:
                if self._device.type == "cuda" and not is_lost(self._device):
                    torch.cuda.empty_cache()
        raise why

    def _layouts(self, call: TrialCall, name: str, count: int) -> dict[str, Layout] | None:
        return self._relatives.layouts(call.sizes | {name: count * call.sizes[name]})

    def _period(self, name: str) -> _Period | None:
        """Its length has an odd factor, so a position that is off by a power of two gets other values."""
        relatives = self._relatives
        call = relatives.near(relatives.sizes, name, ODD if relatives.sizes[name] > ODD // 4 else 3)
        if call is None or (twice := self._layouts(call, name, 2)) is None:
            return None
        arguments = {}
        for key, x in call.values.items():
            if (axis := _doubled_axis(x.shape, twice[key].shape)) is not None:
                arguments[key] = axis
            elif x.shape != twice[key].shape:
                return None
        expected = self._trials.expected(call.values)
        # The second half must repeat the first, and other values there must not change the first.
        other = {key: x / 2 if is_inexact(x) else x for key, x in call.values.items()}
        for second, alike in ((other, 1), (call.values, 2)):
            joined = {key: torch.cat([call.values[key], second[key]], a) for key, a in arguments.items()}
            if not relatives.accepts(values := call.values | joined):
                return None
            results = {}
            for key, x in self._trials.expected(values).results.items():
                if x.shape == expected.results[key].shape:
                    continue  # such as a total, which is not compared
                if (axis := _doubled_axis(expected.results[key].shape, x.shape)) is None:
                    return None
                if any(expected.difference({key: half}) for half in _by_repeat(x, axis, 2)[:alike]):
                    return None
                results[key] = axis
        outputs = [key for key in results if key not in self._trials.example.mutated_results]
        return _Period(name, call, expected, arguments, results, outputs) if results else None

    def _try(self, period: _Period, budget: int) -> str | None:
        largest = max(x.numel() for x in period.growing)
        count = (LIMIT + LIMIT // 1024) // largest + 2
        spare = LIMIT * max(x.element_size() for x in period.growing if 2 * x.numel() > largest)
        fixed = [*period.call.values.values(), *period.expected.results.values()]
        size = sum(count * x.nbytes for x in period.growing) + sum(x.nbytes + 3 * GUARD_BYTES for x in fixed)
        if self._layouts(period.call, period.dimension, count) is None:
            raise Skipped("the signature does not admit one")
        if spare + size > budget:
            raise Skipped(f"it needs {(spare + size) / 1e9:.1f} GB, which is over half of the free memory")
        try:
            for _ in range(3):  # The first may build, and another process may hold up any.
                seconds, problem = self._run(period, max(count // REHEARSAL, 1), Fence())
                if problem:
                    return problem
                if seconds * min(REHEARSAL, count) <= MAX_SECONDS:
                    break
            else:
                raise Skipped(f"it would take over {MAX_SECONDS} s")
            arena = torch.empty(spare + size, dtype=torch.uint8, device=self._device)
            problem = self._run(period, count, Fence(arena=arena[spare:]))[1]
        except (Fault, Skipped):
            raise
        except torch.OutOfMemoryError:
            raise Skipped("there is not enough memory") from None
        except (RuntimeError, ValueError) as error:  # An error is not a wrong result.
            raise Skipped(f"the op refuses it: {str(error).strip().splitlines()[-1]}") from None
        return problem and f"{problem}\n{ADVICE}"

    def _run(self, period: _Period, count: int, fence: Fence) -> tuple[float, str | None]:
        if (layouts := self._layouts(period.call, period.dimension, count)) is None:
            raise Skipped("the signature does not admit one")
        self.layouts = layouts
        placed: Tensors = {}
        for name, x in period.call.values.items():
            placed[name] = fence.argument(name, layouts[name], x, name in self._trials.example.mutated)
            axis = period.arguments.get(name)
            (placed[name] if axis is None else _by_repeat(placed[name], axis, count)).copy_(x)
        finish(self._device)
        start = time.perf_counter()
        with running(fence, self._device):
            results = self._trials.op(placed)
        seconds = time.perf_counter() - start
        return seconds, _difference(period, results, count) or fence.breach(results)


def _difference(period: _Period, results: Tensors, count: int) -> str | None:
    """Of a run of repeats, it is enough to compare the least and the greatest value at each place."""
    for name, axis in period.results.items():
        small, repeats = period.expected.results[name], _by_repeat(results[name], axis, count)

        def is_wrong(run: Tensor, name: str = name, small: Tensor = small) -> bool:
            extremes = [*comparable(run).aminmax(dim=0)]
            if small.is_complex():
                extremes = [torch.view_as_complex(x.contiguous()) for x in extremes]
            return any(period.expected.difference({name: x.to(small.dtype)}) for x in extremes)

        step = max(CHUNK // small.numel(), 1)
        if (low := next((i for i in range(0, count, step) if is_wrong(repeats[i : i + step])), None)) is None:
            continue
        high = min(low + step, count)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if is_wrong(repeats[low:middle]) else (middle, high)
        problem = period.expected.difference({name: repeats[low]}, POISON)
        return f"counting from position {low * small.shape[axis]} of axis {axis}, {problem}"
    return None
