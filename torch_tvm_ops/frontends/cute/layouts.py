"""What CuteDSL is told of each tensor, and which tensors its 32-bit arithmetic can address.

CuteDSL multiplies a coordinate by a dynamic stride in 64 bits, but by a static one in 32. So row
2**20 of a [n, 4096] tensor is at offset 0, unless the 4096 is hidden from it. A long tensor gets
dynamic strides for that reason. They do not help a function that works out offsets for itself, and
such a function is refused a long tensor.
"""

import math
from collections.abc import Iterator
from typing import Any

from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import DTYPES
from torch_tvm_ops.spec.expr import Apply, Expr

from .trace import Assumptions

_LIMIT = 2**31
_VECTOR_BYTES = 16


class Layouts:
    """Dynamic sizes and strides, each with the divisibility that the call is known to have."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._promises = [part for condition in case.signature.requires for part in _conjuncts(condition)]
        self._symbols: dict[Expr, Any] = {}
        self._names: list[str] = []
        self._shortfalls: list[str] = []  # what keeps a strided tensor from being read in vectors

    def _element(self, name: str) -> Any:
        import cutlass

        if (dtype := DTYPES[self._case.dtype(name)]).cute is None:
            raise CompileError(f"CuteDSL has no type for {dtype.name}, the dtype of '{name}'")
        return getattr(cutlass, dtype.cute)

    def first_element(self, name: str) -> Any:
        """A 0-d tensor, whose iterator is the pointer that a function takes in place of the whole."""
        from cutlass import cute

        self._names.append(name)
        alignment = self._alignment(name) if self._case.signature.tensors[name].strided else _VECTOR_BYTES
        return cute.runtime.make_fake_tensor(self._element(name), (), (), assumed_align=alignment)

    def tensor(self, name: str) -> Any:
        from cutlass import cute

        self._names.append(name)
        declared = self._case.signature.tensors[name]
        element, last = self._element(name), len(declared.shape) - 1
        shape = tuple(
            self._size(size, self._lanes(name) if axis == last else 1)
            for axis, size in enumerate(declared.shape)
        )
        if declared.strided:
            strides, alignment = self._view(name)
            return cute.runtime.make_fake_tensor(element, shape, strides, assumed_align=alignment)
        order = tuple(reversed(range(len(shape))))
        compact = cute.runtime.make_fake_compact_tensor(element, shape, stride_order=order, assumed_align=16)
        if not self._outgrows_static_strides(name):
            return compact
        # A divisibility has 32 bits too, so the stride itself may not serve as one.
        wide = [
            cute.sym_int64(divisibility=math.gcd(s, 2**16)) if type(s) is int else s for s in compact.stride
        ]
        return cute.runtime.make_fake_tensor(element, shape, (*wide[:-1], 1), assumed_align=16)

    def check(self, assumptions: Assumptions) -> None:
        """Keeps the variant from the calls for which the function would be silently wrong."""
        tensors = self._case.signature.tensors
        if assumptions.unit_stride and any(tensors[name].strided for name in self._names):
            raise CompileError(
                f"the kernel copies vectors along an axis whose stride is not 1{self.advice()}"
            )
        if assumptions.narrow:
            self._require_short(assumptions.narrow)

    def _require_short(self, why: str) -> None:
        """Refuses a tensor whose elements 32 bits cannot count or reach."""
        signature = self._case.signature
        for name in self._names:
            shape = list(signature.tensors[name].shape)
            extents = [expr.fold("*", shape, 1)]
            if signature.tensors[name].strided:
                pairs = zip(shape, signature.strides(name), strict=True)
                extents.append(expr.fold("+", [expr.apply("*", expr.apply("-", n, 1), s) for n, s in pairs]))
            for extent in extents:
                reason = f"'{name}' is too large for a function that {why} in 32 bits"
                self._case.require(expr.apply("<", extent, _LIMIT), reason)

    def advice(self) -> str:
        """For a failed compile: vector copies and TMA need views that are known to suit them."""
        if not self._shortfalls:
            return ""
        return (
            f"\nFor this call {'; '.join(self._shortfalls)}. If the kernel needs aligned, contiguous rows, "
            "pass a copy from .clone(memory_format=torch.contiguous_format)"
        )

    def _lanes(self, name: str) -> int:
        return _VECTOR_BYTES // DTYPES[self._case.dtype(name)].size

    def _size(self, size: Expr, lanes: int) -> Any:
        from cutlass import cute

        self._case.require(expr.apply("<", size, _LIMIT), "CuteDSL's sizes have 32 bits")
        if isinstance(size := self._case.fold(size), int):
            return size
        if size not in self._symbols:
            tensors = self._case.signature.tensors
            widths = [self._lanes(name) for name, tensor in tensors.items() if tensor.shape[-1:] == (size,)]
            self._symbols[size] = cute.sym_int32(divisibility=self._divisor(size, max([lanes, *widths])))
        return self._symbols[size]

    def _outgrows_static_strides(self, name: str) -> bool:
        """Whether the axes with static strides span 2**31 elements. The variant is held to the answer."""
        case = self._case
        pairs = zip(case.signature.tensors[name].shape[:-1], case.signature.strides(name), strict=False)
        spans = [
            expr.apply("*", size, stride) for size, stride in pairs if isinstance(case.fold(stride), int)
        ]
        if not spans:
            return False
        is_long = case.binding.evaluate(spans[0]) >= _LIMIT
        case.require(expr.apply(">=" if is_long else "<", spans[0], _LIMIT), "its offsets have another width")
        return bool(is_long)

    def _view(self, name: str) -> tuple[tuple[Any, ...], int]:
        """A strided tensor's strides, and the alignment of its start in bytes."""
        from cutlass import cute

        lanes, strides = self._lanes(name), []
        for stride in self._case.signature.strides(name):
            is_unit = expr.apply("==", stride, 1)
            if is_unit in self._promises or self._case.holds(is_unit):
                strides.append(1)
                continue
            strides.append(cute.sym_int64(divisibility=(divisor := self._divisor(stride, lanes))))
            if divisor % lanes:
                self._shortfalls.append(f"{stride} is neither 1 nor a multiple of {lanes}")
        if not any(isinstance(stride, int) for stride in strides):
            self._shortfalls.append(f"'{name}' has no axis of stride 1")
        return tuple(strides), self._alignment(name)

    def _alignment(self, name: str) -> int:
        alignment = math.gcd(self._divisor(expr.address_symbol(name), _VECTOR_BYTES), _VECTOR_BYTES)
        if alignment < _VECTOR_BYTES:
            self._shortfalls.append(f"'{name}' is not aligned to {_VECTOR_BYTES} bytes")
        return max(alignment, _VECTOR_BYTES // self._lanes(name))

    def _divisor(self, value: Expr, wanted: int) -> int:
        promised = math.lcm(*(_promised_divisor(promise, value) for promise in self._promises))
        if promised % wanted and self._case.holds(expr.apply("==", expr.apply("%", value, wanted), 0)):
            return math.lcm(promised, wanted)
        return promised


def _conjuncts(condition: Expr) -> Iterator[Expr]:
    if isinstance(condition, Apply) and condition.op == "and":
        for part in condition.args:
            yield from _conjuncts(part)
    else:
        yield condition


def _promised_divisor(promise: Expr, value: Expr) -> int:
    match promise:
        case Apply("==", (Apply("%", (subject, int(divisor))), 0)) if subject == value:
            return abs(divisor)
    return 1
