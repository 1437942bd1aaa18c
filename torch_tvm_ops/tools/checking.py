"""`check`: runs an op's calls from the smallest up, and shrinks the first that fails."""

import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_tvm_ops.errors import CallError
from torch_tvm_ops.pytorch.op import Op

from . import large as large_calls
from .calls import GivenCall, Layout, TrialCall, isolated
from .closeness import Expected, Tolerance, comparable
from .fence import Fence
from .relatives import Relatives
from .trial import Fault, Refused, Trials

MAX_SHRINKS = 32  # calls that are tried once one has failed, each of which may take a build
OPCHECKS = ("test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")


@dataclass(frozen=True)
class Coverage:
    """What a check that passed has covered."""

    calls: tuple[str, ...]
    gradients: tuple[str, ...]  # the arguments whose gradients were compared
    skipped: tuple[str, ...]  # what was left out, and why

    def __repr__(self) -> str:
        lines = [
            f"{len(self.calls)} calls passed, with the gradients of: {', '.join(self.gradients) or 'none'}"
        ]
        return "\n".join([*lines, *(f"Not covered: {note}" for note in self.skipped)])


def check(
    op: Op,
    reference: Callable[..., Any],
    /,
    *example_args: Any,
    rtol: float = 0.0,
    atol: float = 0.0,
    large: bool = True,
    **example_kwargs: Any,
) -> Coverage:
    """Compares an op with a PyTorch function, on the examples and on odd, empty and non-contiguous relatives.

    It covers gradients, `opcheck`, output left unwritten, writes outside a tensor, undeclared mutation and,
    if `large`, a call with over 2^31 elements on a GPU. `rtol` and `atol` are allowed on top of rounding.
    Raises AssertionError with the smallest failing call. The examples and the random state do not change.
    """
    example = GivenCall("check", op, example_args, example_kwargs)
    if not callable(reference):
        raise TypeError(
            f"check takes a PyTorch function as its second argument, not {type(reference).__name__}"
        )
    if not all(isinstance(value, int | float) and value >= 0 for value in (rtol, atol)):
        raise ValueError(
            f"rtol and atol must be numbers that are not negative, but are {rtol!r} and {atol!r}"
        )
    with isolated(example.device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*is copied on each call")  # The layouts are ours.
        return _Check(Trials(example, reference, Tolerance(rtol, atol))).run(large)


class _Check:
    def __init__(self, trials: Trials) -> None:
        self._trials, self._example = trials, trials.example
        self._relatives = Relatives(self._example, trials.reference)
        self._passed: list[str] = []

    def run(self, large: bool) -> Coverage:
        trials = self._trials
        tried: set[tuple[Layout, ...]] = set()
        while calls := [call for call in self._relatives.all() if call.key not in tried]:
            refusals = len(self._relatives.refused)
            for call in calls:
                tried.add(call.key)
                if problem := self._problem(call):
                    raise self._smallest(call, problem)
            if len(self._relatives.refused) == refusals:  # Otherwise their sizes are doubled.
                break
        if self._relatives.met_refusal:
            trials.skip("calls that the op refuses, but the reference takes")
        gradients = tuple(name for name in trials.wanted if name in trials.differentiated)
        if missing := [name for name in trials.wanted if name not in gradients]:
            trials.skip(f"the gradients of {', '.join(missing)}, which the op or the reference lacks")
        self._opcheck(trials.on_example, gradients)
        if large:
            self._large()
        return Coverage(tuple(self._passed), gradients, tuple(trials.skipped))

    def _problem(self, call: TrialCall) -> str | None:
        text = self._example.describe(call.layouts)
        try:
            if problem := self._trials.problem(call):
                return problem
            self._passed.append(text)
        except Fault as fault:
            raise _failure(text, str(fault)) from fault.__cause__
        except Refused as refusal:
            if call is self._relatives.original:
                raise _failure(text, str(refusal)) from refusal.__cause__
            if not self._relatives.refused:
                self._trials.skip(f"calls that a host function refuses, such as {text}: {refusal}")
            self._relatives.refused.add(call.key)
        except (CallError, torch.OutOfMemoryError) as error:
            if call is self._relatives.original:
                raise
            if isinstance(error, CallError):
                self._relatives.met_refusal = True
            else:
                self._trials.skip("calls that there was not enough memory for")
        return None

    def _smallest(self, call: TrialCall, problem: str) -> AssertionError:
        problems, tries = [problem], itertools.count()

        def fails(other: TrialCall) -> bool:
            if next(tries) < MAX_SHRINKS and (found := self._problem(other)):
                problems.append(found)
                return True
            return False

        *_, call = call, *self._relatives.smaller(call, fails)
        return _failure(self._example.describe(call.layouts), problems[-1])

    def _opcheck(self, expected: Expected, gradients: tuple[str, ...]) -> None:
        """Its comparison of two runs must allow for atomics. The values have been checked already."""
        example, tests = self._example, list(OPCHECKS)
        results = [comparable(x).double() for x in expected.results.values() if x.numel()]
        tensors = [*example.tensors.values(), *expected.results.values()]
        if any(x.isnan().any() for x in results):
            tests.remove("test_aot_dispatch_dynamic")
            self._trials.skip("opcheck's test_aot_dispatch_dynamic, which fails any result with a NaN")
        if any(x.is_floating_point() and x.element_size() == 1 for x in tensors):
            tests = [test for test in tests if test in ("test_autograd_registration", "test_faketensor")]
            self._trials.skip("opcheck's comparisons of values, which cannot take 8-bit floats")
        rtol = max(8 * expected.epsilon, 1e-3, self._trials.tolerance.rtol)
        atol = rtol * max([1.0, *(float(x.nan_to_num(0, 0, 0).abs().max()) for x in results)])
        placed = self._trials.place(Fence(), self._relatives.original)
        args, kwargs = example.arguments({n: x.requires_grad_(n in gradients) for n, x in placed.items()})
        try:
            with torch.enable_grad():
                torch.library.opcheck(
                    example.op.overload, tuple(args), kwargs, test_utils=tests, rtol=rtol, atol=atol
                )
        except Exception as error:
            raise _failure(example.describe(example.layouts), str(error)) from error

    def _large(self) -> None:
        call = large_calls.LargeCall(self._trials, self._relatives)
        try:
            problem = call.problem()
        except large_calls.Skipped as why:
            self._trials.skip(f"a call with over 2^31 elements, as {why}")
            return
        except Fault as fault:
            problem = f"{fault}\n{large_calls.ADVICE}"
        if problem:
            raise _failure(self._example.describe(call.layouts), problem)
        self._passed.append(self._example.describe(call.layouts))


def _failure(call: str, problem: str) -> AssertionError:
    return AssertionError(f"the smallest failing call that was found is\n    {call}\n{problem}")
