"""Whether a result is the reference's, but for rounding.

Most results are within a few roundings of the reference's own. Where one is not, the reference is run in
float64, and again on arguments that are each nudged by a rounding. How far that moves an element says how
well it can be known: cancellation, a steep function and a tie all show there, with no rule for any of them.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_tvm_ops.spec.dtypes import name_of

from .calls import Function, Tensors, finish, generators, is_lost
from .fence import bytes_of

NUDGES = 4  # each in both directions, so that one of the two breaks a tie
ROUNDINGS = 2  # by which any result may differ: the op's and the reference's
SHORT_SUM_ROUNDINGS = 8  # of the steps around a sum, which count however short it is
CANCELLED_ROUNDINGS = 4  # of the largest element, which may be left in any other
VANISHED = 16  # A result that is this many times smaller than the example's has cancelled.
MARGIN = 2  # on an error that was measured, since a few samples miss the worst
# In float64 the reference errs as much as the op, and nothing shows by how much.
FLOAT64_EPSILON = 16 * torch.finfo(torch.double).eps
_FLOAT32 = torch.finfo(torch.float32)


@dataclass(frozen=True)
class Tolerance:
    rtol: float = 0.0  # The user allows these two on top of rounding.
    atol: float = 0.0
    # How large each result is for the example. A smaller call's may cancel to nothing, as the gradient of a
    # norm does over one element. What is left then is rounding, of terms that no result shows.
    usual: Mapping[str, float] = field(default_factory=dict)
    # Terms cancel more in a gradient, as in a saturated softmax's. And torch's is NaN where there is none.
    for_gradients: bool = False


def seed(device: torch.device) -> None:
    """Before each run, so that a random op and its reference draw the same numbers."""
    for generator in generators(device):
        generator.manual_seed(0)


def is_inexact(x: Tensor) -> bool:
    """Whether it is of a dtype that arithmetic is done in."""
    return (x.is_floating_point() and x.element_size() > 1) or x.is_complex()


def comparable(x: Tensor) -> Tensor:
    """As float64 or int64. A complex number's parts lie along one more axis."""
    x = x.detach()
    if x.is_complex():
        return torch.view_as_real(x.resolve_conj()).double()
    if x.dtype == torch.bool or "_x2" in str(x.dtype):
        return x.view(torch.uint8).long()
    return x.double() if x.is_floating_point() else x.long()


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _size(x: Tensor) -> Tensor:
    return x.abs().nan_to_num(0, 0, 0)


def _ordinary(size: Tensor) -> Tensor:
    """Marks the elements that are neither 0 nor far above all others, as a mask's -1e30 is."""
    rest = (size > 0) & (size < size.max() / 2)
    return rest if rest.any() and size[rest].max() < size.max() / 100 else size > 0


def _typical(values: Tensor) -> float:
    """A large one among them, but no outlier."""
    sample = values.flatten()[:: values.numel() >> 16 | 1].sort().values
    return float(sample[-1 - len(sample) // 10]) if len(sample) else 0.0


class Expected:
    """What the reference gives for one call. Making one raises whatever the reference raises."""

    def __init__(
        self, reference: Function, values: Tensors, device: torch.device, tolerance: Tolerance
    ) -> None:
        self._reference, self._values, self._device = reference, values, device
        self._tolerance = tolerance
        seed(device)
        states = [generator.get_state() for generator in generators(device)]
        self.results = self._run(values)
        self._is_random = not all(map(torch.equal, states, (g.get_state() for g in generators(device))))
        inexact = [x for x in (*values.values(), *self.results.values()) if is_inexact(x)]
        self.epsilon = max((torch.finfo(x.dtype).eps for x in inexact), default=0.0)

    def _run(self, values: Tensors) -> Tensors:
        seed(self._device)
        results = self._reference({name: x.clone() for name, x in values.items()})
        finish(self._device)
        return {name: x.detach() for name, x in results.items()}

    def _attempt(self, values: Tensors) -> Tensors | None:
        try:
            results = self._run(values)
        except Exception:
            if is_lost(self._device):
                raise
            return None
        shapes = [{name: x.shape for name, x in each.items()} for each in (results, self.results)]
        return {name: comparable(x) for name, x in results.items()} if shapes[0] == shapes[1] else None

    @functools.cached_property
    def _study(self) -> tuple[Tensors, Tensors]:
        """The best known value of each element, and how far a nudge moves it."""
        inexact = {name: x for name, x in self._values.items() if is_inexact(x)}
        wide = {name: x.to(torch.cdouble if x.is_complex() else torch.double) for name, x in inexact.items()}
        # In another dtype, a random reference would draw other numbers.
        if self._is_random or (exact := self._attempt(self._values | wide)) is None:
            wide, exact = inexact, {name: comparable(x) for name, x in self.results.items()}
        moved = {name: torch.zeros_like(x, dtype=torch.double) for name, x in exact.items()}
        generator = torch.Generator(self._device).manual_seed(1)
        for _ in range(NUDGES if inexact else 0):
            nudges = {}
            for name, x in wide.items():
                noise = torch.rand(x.shape, generator=generator, device=self._device).to(x.device) * 2 - 1
                nudges[name] = (x * noise * torch.finfo(inexact[name].dtype).eps).nan_to_num(0, 0, 0)
            for sign in (1, -1):
                nudged = {name: (x + sign * nudges[name]).to(x.dtype) for name, x in wide.items()}
                for name, x in (self._attempt(self._values | nudged) or {}).items():
                    moved[name] = torch.maximum(moved[name], _size(x - exact[name]))
        return exact, moved

    @property
    def sizes(self) -> dict[str, float]:
        sizes = {
            name: _size(comparable(x)) for name, x in self.results.items() if is_inexact(x) and x.numel()
        }
        return {name: _typical(size[_ordinary(size)]) for name, size in sizes.items()}

    def _allowed(self, name: str, center: Tensor, moved: Tensor | None = None) -> Tensor:
        """How far each element may be from `center`. `moved` is from the study, once that has been made."""
        result, size = self.results[name], _size(center).double()
        asked = self._tolerance.atol + self._tolerance.rtol * size
        if not center.is_floating_point():  # An index among equals, or a rounding at a half, may go any way.
            return asked if moved is None else torch.where(moved > 0, torch.inf, asked)
        info = torch.finfo(result.dtype)
        epsilon, typical = max(self.epsilon, info.eps), _typical(size[ordinary := _ordinary(size)])
        # An element near 0, as of `x - y`, has the roundings of its terms. An 8-bit float is only cast to.
        rounding = ROUNDINGS * epsilon * (size + typical) if is_inexact(result) else epsilon * size
        # A kernel may flush a subnormal to 0.
        underflow = max(info.tiny * info.eps, min(info.tiny, _FLOAT32.tiny))
        allowed = asked + rounding + underflow
        if moved is None:
            return allowed

        def with_typical(error: Tensor) -> Tensor:
            """One element's may be small by luck."""
            return error + _typical(error[ordinary | (size == 0)])

        # Cancellation, or a steep function, magnifies the rounding of whatever comes before it.
        sensitivity = with_typical(moved)
        # An op that rounds at each step, as a layer norm in bfloat16 may, errs as its reference does.
        reference_error = with_typical(_size(comparable(result) - center))
        # The epsilon that sums are made with: that of float32, or a finer one.
        working = min(max(epsilon, FLOAT64_EPSILON), _FLOAT32.eps)
        # A long sum is added up in any order, and its error grows as the root of its length.
        roundings = SHORT_SUM_ROUNDINGS + math.sqrt(self._longest_sum(result))
        summation = working * roundings * (size + typical + sensitivity / epsilon)
        # A small element may be what is left of terms as large as the largest, as in a running sum.
        largest = size[ordinary].max() if ordinary.any() else 0.0
        cancellation = CANCELLED_ROUNDINGS * working * largest
        # A gradient's terms, as a saturated softmax's, come from results that were rounded to their dtype.
        saved_rounding = epsilon / 2 * largest if self._tolerance.for_gradients else 0.0
        # The whole of a smaller call's result may cancel, as a norm's gradient does over one element.
        usual = self._tolerance.usual.get(name, 0)
        residue = max(math.sqrt(working), epsilon) * usual if VANISHED * typical < usual else 0.0
        measured = MARGIN * (sensitivity + reference_error)
        return allowed + summation + cancellation + saved_rounding + residue + measured

    def _longest_sum(self, result: Tensor) -> int:
        """A guess at its terms: an argument's axis, all its axes but the first, or an element's share."""
        lengths = (
            (*x.shape, math.prod(x.shape[1:]), x.numel() // result.numel()) for x in self._values.values()
        )
        return max(map(max, lengths), default=1)

    def difference(self, results: Tensors, poison: int | None = None) -> str | None:
        """What is wrong with the first of the results that is wrong."""
        for name, x in results.items():
            right = self.results[name]
            if (x.dtype, x.shape, x.device) != (right.dtype, right.shape, right.device):
                ours, theirs = (f"{name_of(y.dtype)}{list(y.shape)} on {y.device}" for y in (x, right))
                return f"{name} is {ours}, but the reference's is {theirs}"
            if x.numel() and (problem := self._compare(name, x, poison)):
                return problem
        return None

    def _compare(self, name: str, result: Tensor, poison: int | None) -> str | None:
        ours, theirs = comparable(result), comparable(self.results[name])

        def is_near(center: Tensor, allowed: Tensor) -> Tensor:
            return _same(ours, center) | ((ours - center).double().abs() <= allowed)

        wrong = ~is_near(theirs, self._allowed(name, theirs)) & ~(
            theirs.isnan() & self._tolerance.for_gradients
        )
        if not wrong.any():
            return None
        poisoned = (
            (bytes_of(result) == poison).all(-1) if poison else torch.zeros_like(result, dtype=torch.bool)
        )
        if (unwritten := wrong & (poisoned[..., None] if result.is_complex() else poisoned)).any():
            return f"{_where(name, unwritten)} never written, or copied from memory that was not"
        exact, moved = (part[name] for part in self._study)
        allowed = self._allowed(name, exact, moved)
        overflowed = comparable(exact.to(result.dtype)) if result.is_floating_point() else exact
        if not (wrong := wrong & ~is_near(exact, allowed) & (ours != overflowed)).any():
            return None
        first = tuple(wrong.nonzero()[0].tolist())
        problem = (
            f"{_where(name, wrong)} wrong: it is {ours[first].item():.9g}, but the reference gives "
            f"{theirs[first].item():.9g}, and rounding explains {allowed[first].item():.2g}"
        )
        if ours[first].isnan():
            return (
                f"{problem}. A read outside an argument, or of memory that was never written, gives NaN here"
            )
        if result.dtype == torch.float32 and (ours - exact)[wrong].abs().max() < 4e-3 * _size(exact).max():
            return f"{problem}. If so small an error is meant, as with TF32, pass rtol and atol"
        return problem


def _where(name: str, marked: Tensor) -> str:
    count, first = int(marked.sum()), marked.nonzero()[0].tolist()
    return f"in {name}, {count} of {marked.numel()} element(s), the first at {first}, are"
