"""Times an autotuner's candidates with Triton's own launcher, on copies of what the kernel writes."""

import contextvars
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from torch_tvm_ops.builder import cache, locate, process
from torch_tvm_ops.builder.replicas import memory_of, replica
from torch_tvm_ops.builder.variant import identity
from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.spec import tracing
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import DTYPES
from torch_tvm_ops.spec.fingerprint import digest

from . import ttir
from .kernel_call import Settled


def winner(case: Case, problem: str, race: Callable[[], int]) -> int | None:
    """The result of `race`, which is run once for each problem. None if it has not been, and cannot be."""
    key = digest("tuning", locate.tool_versions(), repr(case.signature), identity(case), problem)

    def tune(_: Path) -> dict[str, Any]:
        message = f"tuning {case.binding.name}; later calls will reuse the result"
        with torch.cuda.device(case.binding.device), process.announce_if_slow(message):
            return {"winner": race()}

    entry = cache.obtain(key, tune) if case.can_run else cache.find(key)
    return int(entry.facts["winner"]) if entry else None


def fastest(case: Case, tuner: Any, launches: Mapping[int, Settled]) -> int:
    from triton import knobs, set_allocator, testing

    if len(launches) == 1:
        return next(iter(launches))
    # An op allocates a kernel's global scratch itself, so the user need not have set an allocator.
    context, device = contextvars.copy_context(), case.binding.device
    context.run(set_allocator, lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
    bench = tuner._do_bench or testing.do_bench
    times, failures = {}, []
    for position, launch in launches.items():
        try:
            times[position] = context.run(bench, _trial(case, tuner, launch), quantiles=(0.5, 0.2, 0.8))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Too large for this GPU, say; another may do.
            failures.append(ttir.explain(launch.kernel, error))
    if not times:
        raise CompileError(f"no configuration ran. {failures[0]}")
    best = min(times, key=times.__getitem__)
    if knobs.autotuning.print:
        chosen = launches[best].constants | launches[best].options
        print(f"Triton autotuning for {case.binding.name} chose {chosen}")
    return best


def _trial(case: Case, tuner: Any, launch: Settled) -> Callable[[], None]:
    """One run of the kernel, which starts as the real call does."""
    signature = case.signature

    def operands(parameters: Iterable[str]) -> set[str]:
        items = map(launch.arguments.get, parameters)
        return {str(item) for item in items if item in signature.tensors and item not in case.absent}

    originals = {name: _operand(case, name) for name in operands(launch.arguments)}
    restored = operands(tuner.restore_value)
    cleared = operands(tuner.reset_to_zero) | {name for name in originals if signature.tensors[name].zeros}
    has_hooks = tuner.user_defined_pre_hook or tuner.user_defined_post_hook  # They may write anything.
    written = signature.inputs.keys() if has_hooks else {*signature.mutates, *cleared}
    copied = restored | (written & signature.inputs.keys())
    tensors = {name: replica(tensor) if name in copied else tensor for name, tensor in originals.items()}
    values = tracing.untraced(case, {n: tracing.stand_in(case, i) for n, i in launch.arguments.items()})
    values |= {name: tensors[item] for name, item in launch.arguments.items() if item in tensors}
    values = launch.options | launch.constants | values
    launcher = launch.kernel[tuple(map(case.binding.evaluate, launch.grid))]

    def run() -> None:
        for name in restored:
            memory_of(tensors[name]).copy_(memory_of(originals[name]))
        for name in cleared:
            tensors[name].zero_()
        if tuner.user_defined_pre_hook:
            tuner.pre_hook(values)
        failure = None
        try:
            launcher(**values)
        except Exception as error:
            failure = error
            raise
        finally:
            if tuner.user_defined_post_hook:
                tuner.post_hook(values, exception=failure)

    return run


def _operand(case: Case, name: str) -> torch.Tensor:
    """The tensor as the kernel receives it. An input may share the user's memory."""
    binding, declared = case.binding, case.signature.tensors[name]
    shape = [binding.evaluate(size) for size in declared.shape]
    if name not in case.signature.inputs:
        return torch.zeros(shape, dtype=DTYPES[case.dtype(name)].torch, device=binding.device)
    tensor: torch.Tensor = binding.arguments[name].detach()
    if declared.strided:
        return tensor.as_strided(shape, [binding.evaluate(step) for step in case.signature.strides(name)])
    tensor = tensor.contiguous().view(shape)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
