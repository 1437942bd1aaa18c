"""A kernel's parameters as Triton's launcher would specialise them: their types, constants and hints."""

from collections.abc import Mapping
from typing import Any

from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.frontends.launch import Original, Passed
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import DTYPES

from .host_values import Descriptor, Table

DTYPE_OF = {dtype.triton: name for name, dtype in DTYPES.items()} | {"i1": "bool"}
_ALIGNED = [["tt.divisibility", 16]]


class Parameters:
    """Each parameter is in `passed` or in `constants`. What is passed may be a tuple, with constants
    among its items. With no `case`, only what is known of every call is used."""

    def __init__(
        self, case: Case | None, kernel: Any, passed: Mapping[str, Any], constants: Mapping[str, Any]
    ) -> None:
        self._case, self._kernel = case, kernel
        self._constants: dict[tuple[int, ...], Any] = {}  # by position, and then by position in a tuple
        self._hints: dict[tuple[int, ...], Any] = {}
        self.leaves: list[tuple[str, Passed | Descriptor | Table]] = []  # what a launch passes, with its type
        self._types = {
            p.name: self._add((p.num,), p, passed[p.name])
            if p.name in passed
            else self._fix((p.num,), constants[p.name])
            for p in kernel.params
        }

    @property
    def loads_from(self) -> dict[int, Original]:
        """By the position of each leaf whose loads go to another tensor."""
        leaves = enumerate(leaf for _, leaf in self.leaves)
        return {place: x.loads_from for place, x in leaves if isinstance(x, Passed) and x.loads_from}

    def source(self) -> Any:
        """For Triton's compiler."""
        from triton.compiler import ASTSource

        if self._kernel.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource as ASTSource
        return ASTSource(self._kernel, self._types, self._constants, self._hints)

    def _fix(self, path: tuple[int, ...], value: Any) -> str:
        self._constants[path] = value
        return "constexpr"

    def _add(self, path: tuple[int, ...], parameter: Any, value: Any) -> Any:
        if isinstance(value, tuple):
            types = [self._add((*path, i), parameter, item) for i, item in enumerate(value)]
            return same_kind(value, types)
        if isinstance(value, Descriptor):
            kind, is_aligned = value.type, False
        elif isinstance(value, Table):
            kind, is_aligned = f"*{DTYPES[value.dtype].triton}", True
        elif not isinstance(value, Passed):
            return self._fix(path, value)
        elif value.is_absent or parameter.is_constexpr or self._is_one(parameter, value):
            return self._fix(path, _constant(parameter, value))
        else:
            kind = self._type_of(parameter, value)
            is_aligned = not kind.startswith(("fp", "bf")) and self._is_multiple_of_16(parameter, value)
        self.leaves.append((kind, value))
        self._hints |= {path: _ALIGNED} if is_aligned else {}
        return kind

    def _holds(self, value: Passed, condition: str) -> bool:
        if (known := value.source if value.known is None else int(value.known)) is None:
            return False
        formula = expr.substitute(expr.parse(condition), {"v": known})
        return self._case.holds(formula) if self._case else formula == 1

    def _fits_32_bits(self, value: Passed) -> bool:
        return self._holds(value, "v >= -2147483648") and self._holds(value, "v <= 2147483647")

    def _is_one(self, parameter: Any, value: Passed) -> bool:
        may = value.kind == "int" and not parameter.do_not_specialize and not parameter.annotation_type
        return may and self._holds(value, "v == 1")

    def _is_multiple_of_16(self, parameter: Any, value: Passed) -> bool:
        if parameter.do_not_specialize or parameter.do_not_specialize_on_alignment:
            return False
        if value.kind != "tensor":
            return value.kind == "int" and self._holds(value, "v % 16 == 0")
        if value.is_aligned or value.source is None or self._case is None:
            return value.is_aligned
        return self._case.holds(expr.parse(f"address({value.source}) % 16 == 0"))

    def _type_of(self, parameter: Any, value: Passed) -> str:
        if parameter.annotation_type.startswith("*") and value.kind in ("tensor", "int"):
            return str(parameter.annotation_type)
        if value.kind == "tensor":
            if value.dtype is None:  # a bare address
                return "i64"
            if (element := DTYPES[value.dtype].triton) is None:
                raise CompileError(f"Triton has no type for {value.dtype}, the dtype of {value.label}")
            return f"*k{element}" if parameter.is_const else f"*{element}"
        if (declared := parameter.annotation_type) in DTYPE_OF:
            if value.kind == "float" and not declared.startswith(("fp", "bf")):
                raise CompileError(
                    f"parameter '{parameter.name}' is {declared}, but {value.label} is a float"
                )
            return str(declared)
        if value.kind != "int":
            return "fp32" if value.kind == "float" else "u1"
        if self._case is None:
            return "i32" if value.known is None or self._fits_32_bits(value) else "i64"
        # Triton narrows by value alone, so `row * width` overflows in a tensor past 2^31 elements.
        tensors = [tensor for tensor in self._case.signature.tensors.values() if not tensor.is_dynamic]
        sizes = [expr.product(tensor.shape) for tensor in tensors]
        is_small = all(self._case.holds(expr.apply("<", size, 2**31)) for size in sizes)
        return "i32" if is_small and self._fits_32_bits(value) else "i64"


def same_kind(original: Any, items: list[Any]) -> tuple[Any, ...]:
    """A kernel reads a named tuple's items by name."""
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


def _constant(parameter: Any, value: Passed) -> Any:
    if value.is_absent:
        return None
    if not parameter.is_constexpr:
        return 1
    if value.known is None:
        raise CompileError(
            f"'{parameter.name}' is a tl.constexpr, so {value.label} must be in `specialize`, "
            "or be given in `constants`"
        )
    return value.known
