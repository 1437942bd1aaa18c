"""Memory that shows what a kernel did to it.

    | guard | the tensor, poisoned until it is written | guard |

`Fence` is a dispatch mode that allocates so. It stays on inside our ops, whose runtime meanwhile allocates
through the dispatcher. So one mechanism covers outputs, scratch, temporaries, what a `torch_op` or a C++ host
function allocates, and the same in a backward.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torch_tvm_ops.builder import runtime
from torch_tvm_ops.pytorch import internals, registration
from torch_tvm_ops.spec.dtypes import name_of

from .calls import Layout, device_of

GUARD_BYTES = 1 << 16  # A block of 1,024 threads with four vectors each stays within it.
POISON = 0xFF  # NaN in every float dtype, and -1 in the signed integers
_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# What a launcher may also get a kernel's output from.
_FILLED = {"clone", "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones"}
_FILLED |= {"full", "full_like", "new_full"}
_COPIES = {"to", "_to_copy", "contiguous"}  # unless they return their argument


def bytes_of(x: Tensor) -> Tensor:
    """With one more axis, along which an element's bytes lie."""
    flat = x.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    return flat.view(*x.shape, x.element_size())


class _Block:
    """A tensor between its guards. The gaps among its elements count as guards too."""

    def __init__(self, title: str, memory: Tensor, layout: Layout, dtype: torch.dtype) -> None:
        self.title, self.memory, self.layout, self.dtype = title, memory, layout, dtype
        self._start = GUARD_BYTES + layout.offset * dtype.itemsize
        self._end = self._start + layout.span * dtype.itemsize
        self.inside = memory[self._start : self._end]
        self._sealed: list[Tensor] = []

    def tensor(self) -> Tensor:
        """Its storage starts after the guard, so that its offset is what it would be without one."""
        base = self.memory.storage_offset()
        storage = self.memory.untyped_storage()[base + GUARD_BYTES : base + self._end]
        empty = torch.empty(0, dtype=self.dtype, device=self.memory.device)
        return empty.set_(storage, self.layout.offset, self.layout.shape, self.layout.strides)

    def _surroundings(self) -> list[Tensor]:
        layout, gaps = self.layout, self.inside[:0]
        if layout.span > layout.numel:
            is_gap = torch.ones(layout.span, dtype=torch.bool, device=self.memory.device)
            layout.unbroadcast(is_gap.as_strided(layout.shape, layout.strides)).fill_(False)
            gaps = self.inside.view(layout.span, -1)[is_gap].flatten()
        return [self.memory[self._end :], self.memory[: self._start].flip(0), gaps]

    def seal(self) -> None:
        self._sealed = [part.clone() for part in self._surroundings()]

    def breach(self) -> str | None:
        places = ("past the end of", "before the start of", "between the elements of")
        for place, now, then in zip(places, self._surroundings(), self._sealed, strict=True):
            if not torch.equal(now, then):
                hit = (now != then).view(-1, self.dtype.itemsize).any(1).nonzero()
                reach = "" if "between" in place else f", the farthest {int(hit[-1]) + 1} away"
                return f"it writes {len(hit)} element(s) {place} {self.title}{reach}"
        return None


class Fence(TorchDispatchMode):
    """With an `arena` of bytes, tensors are taken from that while it lasts."""

    def __init__(self, poison: int = POISON, arena: Tensor | None = None) -> None:
        super().__init__()
        self.poison, self._arena = poison, arena
        self._blocks: list[_Block] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with runtime.visible_allocations(), self:
            yield

    def _block(self, title: str, layout: Layout, like: Tensor) -> _Block:
        size = 2 * GUARD_BYTES + -(-(layout.offset + layout.span) * like.element_size() // 512) * 512
        if self._arena is not None and self._arena.device == like.device and size <= len(self._arena):
            memory, self._arena = self._arena[:size], self._arena[size:]
        else:
            memory = torch.empty(size, dtype=torch.uint8, device=like.device)
        # An ordinary number, so that adding to it shows, and each block's own, so that copying does.
        memory.fill_(0x31 + len(self._blocks) % 23)
        self._blocks.append(_Block(title, memory, layout, like.dtype))
        return self._blocks[-1]

    def argument(self, name: str, layout: Layout, like: Tensor, is_mutated: bool) -> Tensor:
        """For the caller to fill. A read outside it gives NaN, or among indices one that is valid."""
        block = self._block(f"argument {name!r}", layout, like)
        if not is_mutated and like.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            block.memory.view(like.dtype).fill_(torch.nan)
        elif not is_mutated and like.dtype in (torch.int32, torch.int64) and like.numel():
            block.memory.view(like.dtype).fill_(like.max())
        block.seal()
        return block.tensor()

    def _holds(self, x: Tensor) -> bool:
        return any(block.inside.data_ptr() == x.data_ptr() for block in self._blocks if block.layout.numel)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        namespace, _, name = (qualified := internals.name_of(func)).partition("::")
        if registration.current(qualified):
            with self:
                return internals.call_backend(func, device_of([*args, *kwargs.values()]), *args, **kwargs)
        if qualified in ("aten::resize_", "aten::resize_as_") and self._holds(args[0]):
            args[0].set_(args[0].clone())  # A fenced tensor cannot grow.
        result = func(*args, **kwargs)
        is_copy = namespace == "aten" and name in _COPIES and result.device == args[0].device
        is_copy = is_copy and result is not args[0]
        is_fresh = namespace == "aten" and (name in _EMPTY or name in _FILLED or is_copy)
        if not is_fresh or "out" in kwargs or kwargs.get("pin_memory"):
            return result
        # One with no elements may be about to be resized, which a fenced one cannot be.
        if result.device.type not in ("cpu", "cuda") or result.layout != torch.strided or not result.numel():
            return result
        title = f"a temporary, {name_of(result.dtype)}{list(result.shape)}"
        layout, like = Layout(tuple(result.shape), result.stride()), result.new_empty(0)
        if name in _EMPTY:
            del result  # It may be most of the memory that is free.
        block = self._block(title, layout, like)
        block.inside.fill_(self.poison)
        block.seal()
        return block.tensor() if name in _EMPTY else block.tensor().copy_(result)

    def breach(self, results: Mapping[str, Tensor]) -> str | None:
        """The first write that was found outside a tensor."""
        names = {x.data_ptr(): name for name, x in results.items() if x.numel()}
        for block in self._blocks:
            block.title = names.get(block.inside.data_ptr(), block.title)
        return next(filter(None, (block.breach() for block in self._blocks)), None)
