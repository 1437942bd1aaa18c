"""A Recipe knows how to build an op's code. Each frontend supplies one."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_tvm_ops.errors import CallError, CompileError
from torch_tvm_ops.spec.binding import Binding
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.expr import Expr
from torch_tvm_ops.spec.fingerprint import digest, following_imports
from torch_tvm_ops.spec.gradient import ARGUMENTS, Saves
from torch_tvm_ops.spec.signature import Signature

from . import cache, garbage, locate, locks, process
from .program import LIBRARY, Program
from .variant import SOURCE, Facts, Variant, identity

# After this many builds for classes of shape, a process settles for the general variant.
MAX_SPECIALIZED_BUILDS = 23

builds_made: Counter[str] = Counter()  # by cache key, in this process


class NoGradient(Exception):
    """A gradient cannot be derived. The message names what lacks a rule."""


class Autotuner(NamedTuple):
    """What a kernel's author has asked to be timed."""

    key: Sequence[Expr]  # It is timed again for each value of these.
    bench: Callable[..., Any] | None  # as Triton's `do_bench`


class Recipe:
    fingerprint: str  # covers the source and every option
    # Whether the code can differ under one fingerprint, like a factory's that reads a file.
    is_open_ended = False
    is_prebuilt = False  # It has only the variants that were saved, and can build no other.

    def generate(self, case: Case) -> Program:
        raise NotImplementedError

    def content(self, case: Case) -> str:
        """A digest of all that `generate` would read besides the case."""
        return self.fingerprint

    def autotuners(self) -> dict[str, Autotuner]:
        """By the names of their choices."""
        return {}

    def untuned(self) -> "Recipe":
        """The recipe that says what this one computes."""
        return self

    def batch_dim(self, case: Case) -> str | None:
        """A dimension along which slices are provably independent."""
        return None

    def takes_strides(self, case: Case) -> bool:
        """Whether it can read the case's loosened arguments where they lie. With none, whether it might."""
        return False

    def gradients(self, wanted: tuple[str, ...]) -> tuple[str, ...]:
        """The arguments to ask `backward` for, when these are wanted."""
        return wanted

    def saves(self, binding: Binding, wanted: tuple[str, ...], may_share_outputs: bool) -> Saves:
        """What is best saved for the backward, in calls with these dtypes and specialised values.
        Unless it `may_share_outputs` with the caller, one that it needs is saved as a copy."""
        return ARGUMENTS

    def saving(self, forward: Signature, saves: Saves) -> "Recipe":
        """The recipe for a forward that also returns the values in `saves`."""
        raise NotImplementedError

    def backward(
        self, forward: Signature, wanted: tuple[str, ...], saves: Saves = ARGUMENTS
    ) -> "Recipe | None":
        """The recipe for the gradients of the `wanted` arguments, if they can be derived.
        Building it raises NoGradient if a rule turns out to be missing."""
        return None

    def ready(self, case: Case) -> list[Variant]:
        """Variants to install at once, lest a general one take the calls that they would serve."""
        return []

    def key(self, case: Case) -> str:
        """In the cache, of all the variants that might serve the case."""
        with following_imports():
            content = self.content(case)
        return digest(locate.tool_versions(), repr(case.signature), identity(case), content)

    def obtain(self, case: Case) -> Variant:
        """A variant that serves the case: from the cache, else built now."""
        entry = self.cache_entry(case)
        for message in entry.facts["warnings"]:
            warnings.warn(message, stacklevel=2)
        return Variant(entry.folder / LIBRARY, entry.folder / SOURCE, Facts(**entry.facts["facts"]))

    def cache_entry(self, case: Case) -> cache.Entry:
        with locks.compiler:
            key = self.key(case)
            settled = builds_made[key] >= MAX_SPECIALIZED_BUILDS

            def fits(stored: dict[str, Any]) -> bool:
                facts = Facts(**stored["facts"])
                if facts.provisional and case.can_run:
                    return False
                return (facts.general == case.general or (facts.general and settled)) and facts.serves(case)

            def build(folder: Path) -> dict[str, Any]:
                program = self._build(replace(case, general=case.general or settled), folder)
                builds_made[key] += 1
                return {"facts": Facts.of(program).to_json(), "warnings": program.warnings}

            return cache.obtain(key, build, fits)

    def _build(self, case: Case, folder: Path) -> Program:
        name = f"{case.binding.name} for {case.target.arch}"
        try:
            with (
                process.announce_if_slow(f"building {name}; later calls will reuse it"),
                garbage.uncollected(),
            ):
                program = self.generate(case)
                program.link(folder)
        except CompileError as error:
            raise CompileError(f"cannot build {name}: {error}") from error.__cause__
        except (CallError, NoGradient, OSError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise CompileError(f"cannot build {name}: {type(error).__name__}: {error}") from error
        (folder / SOURCE).write_text(program.source(), encoding="utf-8")
        program.explain(folder)
        return program


def require_cuda(case: Case, why: str) -> None:
    if not case.target.is_cuda:
        raise case.refuse(
            f"this op runs only on CUDA, as {why}, but its arguments are on {case.binding.device}"
        )
