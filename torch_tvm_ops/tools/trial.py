"""One call of the op in fenced memory, against the reference: its values, and then its gradients."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tvm_ops.builder import recipe
from torch_tvm_ops.errors import CallError
from torch_tvm_ops.pytorch import missing_gradient

from .calls import Function, GivenCall, Layout, Tensors, TrialCall, finish, is_lost
from .closeness import Expected, Tolerance, is_inexact, seed
from .fence import POISON, Fence, bytes_of

SECOND_POISON = 0x5A  # for integers, among which the first may be the right answer
# How runtime/extensions.h marks what a host function throws.
_THROWN = re.compile(r"(?:\(|\n\s+)in [\w:]+\(| threw: \S")
# What a backward that is missing raises, from after the op's name up to the reason.
_NO_GRADIENT = missing_gradient.message("").partition(":")[0]


class _Backward(NamedTuple):
    """A forward with its backward, as one function whose results include the gradients."""

    op: Function
    call: TrialCall
    expected: Expected


class _NoGradient(Exception):
    pass


class Refused(Exception):
    """A host function has checked its arguments, as with TORCH_CHECK, and does not take them."""


def _is_refusal(error: Exception) -> bool:
    is_thrown = isinstance(error, RuntimeError | ValueError) and _THROWN.search(str(error))
    return bool(is_thrown) and not re.search(r"CUDA error|_STATUS_|INTERNAL ASSERT", str(error))


class Fault(Exception):
    """The op has cost the process its CUDA context, so nothing more can be run."""

    def __str__(self) -> str:
        first_line = str(self.__cause__).strip().partition("\n")[0]
        return (
            f"it faults on the GPU: {first_line}\n"
            "CUDA cannot be used again in this process, so no smaller call was looked for. "
            "Run this call under compute-sanitizer to find the access"
        )


@contextlib.contextmanager
def running(fence: Fence, device: torch.device) -> Iterator[None]:
    """Around a run of the op. Its builds do not bring the op nearer to settling for the general variant."""
    counts = recipe.builds_made.copy()
    seed(device)
    try:
        with fence.watching():
            yield
        finish(device)
    except Exception as error:
        if is_lost(device):
            raise Fault from error
        raise
    finally:
        recipe.builds_made.clear()
        recipe.builds_made.update(counts)


class Trials:
    def __init__(self, example: GivenCall, reference: Callable[..., Any], tolerance: Tolerance) -> None:
        self.example, self.tolerance = example, tolerance
        self._usual: dict[str, float] = {}
        self.op, self.reference = example.function(example.op), example.function(reference)
        self.skipped: list[str] = []  # what is not covered, and why
        # Unless the examples say which gradients matter, they are those that the op turns out to have.
        self._insists = bool(example.requiring_grad)
        self.wanted = example.requiring_grad or [n for n, x in example.tensors.items() if is_inexact(x)]
        self.differentiated: set[str] = set()  # the arguments whose gradients have been compared
        if example.schema.mutates:
            self._give_up("gradients, as an op that mutates has none")
        self.on_example = self.expected(example.tensors)  # The reference must take the example.
        backward = self._backward(TrialCall(example.tensors, example.layouts), self.on_example.results)
        self._usual = (backward.expected if backward else self.on_example).sizes

    def skip(self, note: str) -> None:
        """Records, once, something that the check does not cover."""
        if note not in self.skipped:
            self.skipped.append(note)

    def _give_up(self, note: str) -> None:
        self.wanted = []
        self.skip(note)

    def expected(self, values: Tensors, with_backward: Function | None = None) -> Expected:
        is_smaller = any(values[name].numel() < x.numel() for name, x in self.example.tensors.items())
        tolerance = replace(
            self.tolerance, usual=self._usual if is_smaller else {}, for_gradients=bool(with_backward)
        )
        return Expected(with_backward or self.reference, values, self.example.device, tolerance)

    def problem(self, call: TrialCall) -> str | None:
        """What is wrong with the op for this call. Raises CallError or Refused if it is not taken."""
        expected = self.expected(call.values)
        if problem := self._compare(self.op, call, expected):
            return problem
        try:
            backward = self._backward(call, expected.results)
            problem = backward and self._compare(backward.op, backward.call, backward.expected)
        except _NoGradient as error:
            self._give_up(f"gradients, as {error}")
        return f"with a backward, {problem}" if problem else None

    def place(self, fence: Fence, call: TrialCall) -> Tensors:
        placed = {}
        for name, x in call.values.items():
            layout = call.layouts[name]
            placed[name] = fence.argument(name, layout, x, name in self.example.mutated)
            layout.unbroadcast(placed[name]).copy_(layout.unbroadcast(x))
        return placed

    def _compare(self, op: Function, call: TrialCall, expected: Expected, poison: int = POISON) -> str | None:
        placed = self.place(fence := Fence(poison), call)
        try:
            with running(fence, self.example.device):
                results = op(placed)
        except (CallError, Fault, torch.OutOfMemoryError, _NoGradient):
            raise
        except Exception as error:
            problem: str | None = f"it raises {type(error).__name__}: {error}"
            if _is_refusal(error):
                raise Refused(problem) from error
            return problem
        if breach := fence.breach(results):
            return breach
        for name in self.example.tensors:
            if name not in self.example.mutated and not torch.equal(
                *map(bytes_of, (placed[name], call.values[name]))
            ):
                return f"it writes argument {name!r}, which is not in mutates_args"
        if op is self.op and results.keys() != expected.results.keys():
            ours, theirs = (len(each) - len(self.example.mutated) for each in (results, expected.results))
            return f"it returns {ours} tensor(s), but the reference returns {theirs}"
        if problem := expected.difference(results, poison):
            return problem
        if poison == POISON and any((bytes_of(x) == POISON).all(-1).any() for x in results.values()):
            return self._compare(op, call, expected, SECOND_POISON)
        return None

    def _backward(self, call: TrialCall, outputs: Tensors) -> _Backward | None:
        """Each output's gradient is one more argument, so that it is fenced and nudged like the others."""
        generator = torch.Generator().manual_seed(2)
        seeds = {
            _seed_name(name): torch.randn(x.shape, generator=generator).to(x.device, x.dtype)
            for name, x in outputs.items()
            if is_inexact(x)
        }
        if not self.wanted or not seeds:
            return None
        followed: list[str] = []  # the outputs that have a gradient in the reference

        def reference(tensors: Tensors) -> Tensors:
            results, grads = _differentiate(self.reference, tensors, self.wanted, list(outputs))
            followed[:] = [name for name, x in results.items() if x.requires_grad]
            return results | _named(grads, tensors, fill=True)

        def op(tensors: Tensors) -> Tensors:
            try:
                results, grads = _differentiate(self.op, tensors, self.wanted, followed)
            except RuntimeError as error:
                if not self._insists and _NO_GRADIENT in str(error):
                    raise _NoGradient(str(error)) from None
                raise
            for name, grad in grads.items():
                if grad is not None:
                    self.differentiated.add(name)
            return results | _named(grads, tensors, fill=self._insists)

        try:
            expected = self.expected(call.values | seeds, reference)
        except Exception as error:
            if is_lost(self.example.device) or (self._insists and call.values is self.example.tensors):
                raise
            self.skip(f"gradients where the reference's backward raises {type(error).__name__}")
            return None
        if not followed:
            return None
        # Autograd may hand a backward its gradients in any layout.
        orders = {name: range(x.dim())[:: -1 if call.style else 1] for name, x in seeds.items()}
        layouts = call.layouts | {name: Layout.dense(x.shape, orders[name]) for name, x in seeds.items()}
        return _Backward(op, TrialCall(call.values | seeds, layouts), expected)


def _seed_name(output: str) -> str:
    return f"the gradient of {output}"


def _differentiate(
    function: Function, tensors: Tensors, wanted: Sequence[str], outputs: Sequence[str]
) -> tuple[Tensors, dict[str, Tensor | None]]:
    leaves = {name: tensors[name].detach().requires_grad_() for name in wanted}
    with torch.enable_grad():
        results = function(tensors | leaves)
    if not (used := [name for name in outputs if results[name].requires_grad]):
        return results, dict.fromkeys(wanted)
    seeds = [tensors[_seed_name(name)].to(results[name].dtype) for name in used]
    grads = torch.autograd.grad(
        [results[name] for name in used], list(leaves.values()), seeds, allow_unused=True
    )
    return results, dict(zip(wanted, grads, strict=True))


def _named(grads: dict[str, Tensor | None], tensors: Tensors, fill: bool) -> Tensors:
    """One that is missing is zero if `fill`, and is otherwise left out."""
    return {
        f"the gradient of {name!r}": torch.zeros_like(tensors[name]) if grad is None else grad.to_dense()
        for name, grad in grads.items()
        if fill or grad is not None
    }
