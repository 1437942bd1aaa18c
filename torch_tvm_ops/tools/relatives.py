"""Calls like the example, at other sizes and in other layouts.

A signature names its dimensions. An op with only a schema does not, so there the axes that have one size in
the example are taken to be one dimension, and those of size 1 to be broadcast. Either way a call is only a
guess, until the signature and the reference have accepted it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import torch

from torch_tvm_ops.errors import CallError, CompileError
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.signature import Signature

from .calls import Function, GivenCall, Layout, Tensors, TrialCall, finish, is_lost
from .resizing import INDEX_DTYPES, resized

ODD = 37  # over a warp
LONG = 1031  # over a block
SMALL_ODDS = (7, 13, 5, 11, 3, 9)  # They differ, so that one dimension cannot pass for another.
MAX_VARIED = 6  # dimensions that are changed one at a time
MAX_ELEMENTS = 1 << 22  # or four times the example's

Sizes = Mapping[str, int]


def _transposed(layout: Layout) -> Layout:
    return Layout.dense(layout.shape, layout.order[::-1])


def _within(layout: Layout, step: int, padding: int) -> Layout:
    """A slice along the innermost axis of a larger tensor."""
    if not layout.shape:
        return layout
    shape, inner = list(layout.shape), layout.order[-1]
    shape[inner] = shape[inner] * step + padding
    strides = list(Layout.dense(shape, layout.order).strides)
    strides[inner] = step
    return Layout(layout.shape, tuple(strides))


def _broadcast(layout: Layout) -> Layout:
    return replace(layout, strides=(0, *layout.strides[1:])) if len(layout.shape) > 1 else layout


STYLES: dict[str, Callable[[Layout], Layout]] = {
    "transposed": _transposed,
    "stepped": functools.partial(_within, step=2, padding=0),
    "padded": functools.partial(_within, step=1, padding=16),
    "unaligned": functools.partial(replace, offset=1),
    "broadcast": _broadcast,
}


class Relatives:
    def __init__(self, example: GivenCall, reference: Function) -> None:
        self._example, self._reference = example, reference
        self.sizes, self._shapes = _dimensions(example)
        self.original = TrialCall(example.tensors, example.layouts, self.sizes)
        self.met_refusal = False  # by the op, of a call that the reference takes
        self.refused: set[tuple[Layout, ...]] = set()  # by a host function, which only running it shows
        # On CUDA a bad index ends the process's use of the GPU. On the CPU it only raises.
        has_indices = any(x.dtype in INDEX_DTYPES for x in example.tensors.values())
        self._tries_cpu = has_indices and example.device.type == "cuda"
        self._tries_cpu = self._tries_cpu and self._runs({n: x.cpu() for n, x in example.tensors.items()})

    def all(self) -> list[TrialCall]:
        """With the example itself, from the smallest to the largest."""
        calls: list[TrialCall | None] = [self.original]
        for name, size in list(self.sizes.items())[:MAX_VARIED]:
            calls.append(self.at(self.sizes | {name: 0}))
            calls += [self.near(self.sizes, name, target) for target in (1, ODD, LONG)]
            calls.append(self._first(self.sizes | {name: size + 2**k} for k in range(11)))
        small = self.original
        for place, name in enumerate(self.sizes):
            small = self.near(small.sizes, name, SMALL_ODDS[place % len(SMALL_ODDS)]) or small
        # Together they keep any ratio that the op needs and no signature states.
        calls += [small, self.at({name: 3 * size for name, size in self.sizes.items()})]
        calls += [self.at(small.sizes, style) for style in STYLES]
        distinct: dict[tuple[Layout, ...], TrialCall] = {}
        for call in filter(None, calls):
            distinct.setdefault(call.key, call)
        return sorted(distinct.values(), key=lambda call: call.numel)

    def near(self, sizes: Sizes, name: str, odd: int, style: str = "") -> TrialCall | None:
        """With the dimension at `odd`, or at as few doublings of that as make a call that is accepted."""
        return self._first(({**sizes, name: odd << k} for k in range(11)), style)

    def _first(self, choices: Iterable[Sizes], style: str = "") -> TrialCall | None:
        return next(filter(None, (self.at(sizes, style) for sizes in choices)), None)

    def layouts(self, sizes: Sizes, style: str = "") -> dict[str, Layout] | None:
        """None unless the signature admits them. Each tensor that may have the style gets it."""
        example = self._example
        try:
            shapes = self._shapes(sizes)
        except CallError:
            return None
        if any(size < 0 for shape in shapes.values() for size in shape):
            return None
        layouts = {name: Layout.dense(shape, example.layouts[name].order) for name, shape in shapes.items()}
        if not self._admits(layouts):
            return None
        for name in layouts if style else ():
            styled = layouts | {name: STYLES[style](layouts[name])}
            if not (style == "broadcast" and name in example.mutated) and self._admits(styled):
                layouts = styled
        return layouts

    def at(self, sizes: Sizes, style: str = "") -> TrialCall | None:
        example = self._example
        if (layouts := self.layouts(sizes, style)) is None or tuple(layouts.values()) in self.refused:
            return None
        if sum(layout.numel for layout in layouts.values()) > max(MAX_ELEMENTS, 4 * self.original.numel):
            return None
        changes = [
            pair
            for name, x in example.tensors.items()
            for pair in zip(x.shape, layouts[name].shape, strict=True)
        ]
        generator = torch.Generator().manual_seed(0)
        values = {}
        for name, layout in layouts.items():
            x = example.tensors[name]
            is_kept = x.shape == layout.shape and x.dtype not in INDEX_DTYPES
            if (value := x if is_kept else resized(x, layout.shape, changes, generator)) is None:
                return None
            values[name] = layout.unbroadcast(value).expand(layout.shape)
        is_taken = self.accepts(values) and self._traces(layouts)
        return TrialCall(values, layouts, dict(sizes), style) if is_taken else None

    def accepts(self, values: Tensors) -> bool:
        """Whether the reference does."""
        if self._tries_cpu and not self._runs({name: x.cpu() for name, x in values.items()}):
            return False
        return self._runs(values)

    def _admits(self, layouts: Mapping[str, Layout]) -> bool:
        if self._example.binding is None:
            return True
        try:
            self._bind(layouts, "meta")
        except CallError:
            return False
        return True

    def _traces(self, layouts: Mapping[str, Layout]) -> bool:
        """A `torch_op` has no signature to ask, but its function may raise. It is slow, so it comes last."""
        if self._example.binding is None and not self._example.definition.recipe.is_prebuilt:
            try:
                self._bind(layouts)
            except CallError:
                self.met_refusal = True
                return False
            except CompileError:
                pass  # It is a failure, which the call will show.
        return True

    def _bind(self, layouts: Mapping[str, Layout], device: str = "") -> None:
        tensors = self._example.tensors.items()
        self._example.bind({name: layouts[name].empty(x.dtype, device or x.device) for name, x in tensors})

    def _runs(self, values: Tensors) -> bool:
        with contextlib.suppress(Exception):
            self._reference({name: x.clone() for name, x in values.items()})
            finish(self._example.device)
            return True
        if is_lost(self._example.device):
            call = self._example.describe({name: Layout.dense(x.shape) for name, x in values.items()})
            raise RuntimeError(
                f"the reference, not the op, faulted on the GPU for the arguments of {call}. "
                "CUDA cannot be used again in this process. Have the reference raise for such a call"
            )
        return False

    def smaller(self, call: TrialCall, fails: Callable[[TrialCall], bool]) -> Iterator[TrialCall]:
        """Ever smaller calls that fail too. Each dimension is tried at 1, and then bisected."""
        if call.style and (plain := self.at(call.sizes)) and fails(plain):
            yield (call := plain)
        for name in list(call.sizes)[:MAX_VARIED]:
            low, size = 0, 1
            while low < size < call.sizes[name]:
                high = call.sizes[name]
                rounded = dict.fromkeys(-(-size // 2**k) * 2**k for k in range(11))  # up, for `requires`
                found = self._first(({**call.sizes, name: n} for n in rounded if n < high), call.style)
                if found and fails(found):
                    yield (call := found)
                else:
                    low = found.sizes[name] if found else size
                size = (low + call.sizes[name]) // 2


def _dimensions(example: GivenCall) -> tuple[dict[str, int], Callable[[Sizes], dict[str, list[int]]]]:
    """The example's sizes by dimension, and a function from other sizes to each tensor's shape."""
    tensors, binding = example.tensors, example.binding
    if binding is None or not isinstance(example.op.signature, Signature):
        found = {str(size): size for x in tensors.values() for size in x.shape if size != 1}
        return found, lambda sizes: {n: [sizes.get(str(k), k) for k in x.shape] for n, x in tensors.items()}
    declared = {name: binding.signature.inputs[name] for name in tensors}
    used = {symbol for tensor in declared.values() for dim in tensor.shape for symbol in expr.symbols(dim)}
    stars = {star: [f"{star}[{axis}]" for axis in range(len(lead))] for star, lead in binding.leading.items()}
    found = {}
    for name in filter(used.__contains__, binding.signature.dimensions):
        found |= zip(stars.get(name, [name]), binding.leading.get(name, [binding.values[name]]), strict=True)

    def shapes(sizes: Sizes) -> dict[str, list[int]]:
        leading = {star: tuple(sizes[axis] for axis in axes) for star, axes in stars.items()}
        values = {**binding.values, **sizes, **{s: torch.Size(lead).numel() for s, lead in leading.items()}}
        other = replace(binding, values=values, leading=leading)
        return {name: other.shape(tensor) for name, tensor in declared.items()}

    return found, shapes
