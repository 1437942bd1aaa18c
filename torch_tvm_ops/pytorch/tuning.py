"""`tune=True`: times a few schedules on the first call of each class, and builds the fastest.

Rules offer numbers through `Context.tuned`, and a Triton kernel that a traced op launches offers its
autotuner's configurations. Each in turn is tried at its other values, with the winners
so far kept. The variant that results is cached like any other, so a later process times nothing.
"""

import math
import statistics
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from torch_tvm_ops.builder.family import Family, Member
from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.builder.recipe import Recipe
from torch_tvm_ops.builder.replicas import replica
from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.spec.binding import Binding
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.expr import is_measured
from torch_tvm_ops.spec.fingerprint import digest
from torch_tvm_ops.spec.form import Form
from torch_tvm_ops.spec.gradient import ARGUMENTS, Saves
from torch_tvm_ops.spec.reader import MAX_OPERANDS
from torch_tvm_ops.spec.signature import Signature

from . import internals
from .op import Op

RUNS = 15
MARGIN = 0.98  # A candidate must win by more than the noise.


def tuned(recipe: Recipe) -> Recipe:
    return _TunedFamily(recipe) if isinstance(recipe, Family) else _Tuned(recipe)


def autotuned(recipe: Recipe) -> Recipe:
    """Only a kernel's own autotuner is followed, if it has one."""
    return _Tuned(recipe, tunes_rules=False) if recipe.autotuners() else recipe


class _TunedFamily(Family):
    def __init__(self, plain: Family) -> None:
        super().__init__()
        self._plain, self.signature, self.is_open_ended = plain, plain.signature, plain.is_open_ended
        self.fingerprint = digest(plain.fingerprint, "tuned")

    def specialize(self, form: Form) -> Member:
        signature, recipe = self._plain.specialize(form)
        return Member(signature, _Tuned(recipe))


class _WithSettings(Recipe):
    def __init__(self, plain: Recipe, settings: Mapping[str, int] | None) -> None:
        self._plain, self._settings, self.is_open_ended = plain, settings, plain.is_open_ended
        self.fingerprint = digest(plain.fingerprint, "tuned", settings)

    def content(self, case: Case) -> str:
        return digest(self._plain.content(case), "tuned", self._settings)

    def generate(self, case: Case) -> Program:
        return _generate(self._plain, case, self._settings or {})


class _Tuned(_WithSettings):
    def __init__(self, plain: Recipe, tunes_rules: bool = True) -> None:
        super().__init__(plain, None)
        self._tunes_rules = tunes_rules

    def content(self, case: Case) -> str:
        return digest(super().content(case), self._tunes_rules)

    def untuned(self) -> Recipe:
        return self._plain

    def batch_dim(self, case: Case) -> str | None:
        return self._plain.batch_dim(case)

    def takes_strides(self, case: Case) -> bool:
        return self._plain.takes_strides(case)

    def saves(self, binding: Binding, wanted: tuple[str, ...], may_share_outputs: bool) -> Saves:
        return self._plain.saves(binding, wanted, may_share_outputs)

    def saving(self, forward: Signature, saves: Saves) -> Recipe:
        return _Tuned(self._plain.saving(forward, saves))

    def backward(
        self, forward: Signature, wanted: tuple[str, ...], saves: Saves = ARGUMENTS
    ) -> Recipe | None:
        plain = self._plain.backward(forward, wanted, saves)
        return plain and _Tuned(plain)

    def generate(self, case: Case) -> Program:
        program, autotuners = super().generate(case), self._plain.autotuners()
        with_rules = self._tunes_rules and not case.general
        choices = {
            name: each for name, each in program.case.choices.items() if with_rules or name in autotuners
        }
        if not choices:
            return program
        if len(case.signature.parameters) > MAX_OPERANDS:
            limit = f"calls of up to {MAX_OPERANDS} tensors and numbers"
            if self._tunes_rules:
                raise CompileError(f"tune=True takes {limit}")
            program.warnings.append(
                f"{case.binding.name} uses each kernel's first Config: it is tuned for {limit}"
            )
            return program
        if not case.can_run or (usual := self._time(case, {})) == math.inf:
            program.provisional = True
            program.notes.append("It is not tuned yet: that takes a call on the GPU, outside a CUDA graph")
            return program
        settings: dict[str, int] = {}
        best, clock = usual, None
        for name, (_, *others) in choices.items():
            bench = autotuners[name].bench if name in autotuners else None
            if bench is not clock:  # Times compare only if they were taken alike.
                best, clock = self._time(case, settings, bench), bench
            for value in others:
                if (time := self._time(case, trial := settings | {name: value}, bench)) < MARGIN * best:
                    best, settings = time, trial
        if settings:
            program = _generate(self._plain, case, settings)
        for formula in (formula for each in autotuners.values() for formula in each.key if not case.general):
            if not is_measured(formula):
                program.case.pin(formula)
        best = self._time(case, settings) if clock else best
        chosen = ", ".join(f"{name} = {value}" for name, value in settings.items()) or "the defaults"
        program.notes.append(f"Tuning chose {chosen}: {best:.1f} µs, where the defaults took {usual:.1f}")
        return program

    def _time(
        self, case: Case, settings: Mapping[str, int], bench: Callable[..., Any] | None = None
    ) -> float:
        """Infinite if it cannot be built or run. Should the call be at fault, the op itself says so next."""
        binding, signature = case.binding, case.signature
        name = f"torch_tvm_ops::trial_{digest(repr(signature))[:12]}"  # so it never changes its schema
        trial = Op(name, signature, _WithSettings(self._plain, settings), owner=name)
        originals = {n: x for n, x in binding.arguments.items() if n in signature.mutates and x is not None}

        def restore() -> None:
            for argument, copy in copies.items():
                copy.copy_(originals[argument])

        def call() -> None:
            internals.call_backend(trial.overload, binding.device, *(binding.arguments | copies).values())

        try:
            # The winner gives its own warnings, and draws its own random numbers.
            with (
                torch.no_grad(),
                warnings.catch_warnings(action="ignore"),
                torch.random.fork_rng([binding.device] if binding.device.type == "cuda" else []),
            ):
                copies = {n: replica(x) for n, x in originals.items()}
                if bench:
                    return 1000 * float(bench(lambda: (restore(), call()), quantiles=(0.5, 0.2, 0.8))[0])  # type: ignore[func-returns-value]
                return microseconds(restore, call, binding.device)
        except torch.OutOfMemoryError:  # It may pass, and the winner is cached for good.
            raise
        except (CompileError, RuntimeError):
            return math.inf


def _generate(recipe: Recipe, case: Case, settings: Mapping[str, int]) -> Program:
    """Other settings ask other questions, so each program has guards of its own."""
    own = replace(case, guards=list(case.guards), pins=list(case.pins), settings=settings, choices={})
    return recipe.generate(own)


def microseconds(prepare: Callable[[], None], call: Callable[[], None], device: torch.device) -> float:
    """The median time of `call` on the GPU. Clearing the L2 cache before each also hides the host's time."""
    with torch.cuda.device(device):
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        filler = torch.empty(4 * cache_bytes, dtype=torch.uint8, device=device)
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(1 + RUNS)]
        for start, end in spans:
            prepare()
            filler.zero_()
            start.record()
            call()
            end.record()
        end.synchronize()
        return 1000 * statistics.median(float(start.elapsed_time(end)) for start, end in spans[1:])
