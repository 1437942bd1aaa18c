"""Compiles CUDA C++, and checks a launch against the parameters that the compiler found."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch_tvm_ops.builder import nvidia
from torch_tvm_ops.builder.program import Launch, Program
from torch_tvm_ops.errors import CompileError, DefinitionError
from torch_tvm_ops.frontends.launch import Passed
from torch_tvm_ops.spec import dtypes
from torch_tvm_ops.spec.dtypes import DTYPES

from . import declarations, elf, streams
from .extension import Extension
from .source import Source

_OPENING = b"tto:parameters:\0"
_FLOATS = {
    "4-": "float32",
    "8-": "float64",
    "2-": "float16",
    "2b": "bfloat16",
    "14": "float8_e4m3fn",
    "15": "float8_e5m2",
}


@dataclass(frozen=True)
class Parameter:
    passing: str  # as in csrc/kernels/parameters.cuh
    dtype: str | None  # None for a type that is not a number

    def __str__(self) -> str:
        element = self.dtype or "another type"
        names = {"p": f"a pointer to {element}", "c": f"a pointer to const {element}"}
        names |= {"T": "an at::Tensor", "O": "an optional at::Tensor"}
        return names.get(self.passing, element if self.passing == "v" else "a TensorView")


def check_entry(entry: object) -> str:
    name = r"(?:::)?[A-Za-z_]\w*(?:::[A-Za-z_]\w*)*"
    if not isinstance(entry, str) or not re.fullmatch(rf"{name}(?:<[\w:<>, -]*>)?", entry, re.ASCII):
        raise DefinitionError(f'entry must be a name such as "gemm" or "gemm<T, 64>", not {entry!r:.80}')
    return entry


def launch_kernel(
    program: Program, source: Source, extension: Extension | None, entry: str, names: Mapping[str, Any],
    launch: Launch, passed: Sequence[Passed], written: Sequence[str] = (),
) -> None:  # fmt: skip
    """`extension` compiles a source that was written as a torch extension, and is None for any other."""
    ending = (
        f"__device__ auto tto_kernel = &{entry};\n"
        "__device__ auto tto_parameters = tto::Described<decltype(tto_kernel)>::text();"
    )
    if extension:
        cubin = extension.cubin(program, names, ending)
    else:
        cubin = nvidia.compile_cubin(source.unit(program, names, "parameters.cuh", ending))
    advice = "leave out `grid` and `block`, and have `entry` name a host function that makes it and launches"
    parameters = match(entry, passable(source, entry, cubin, advice, True), passed, "pc", written)
    values = [
        ("void*", value.code) if value.kind == "tensor" else value.converted(program, str(parameter.dtype))
        for parameter, value in zip(parameters, passed, strict=True)
    ]
    program.launch(program.blob(cubin), _kernel_in(cubin, entry), launch, values)


def call_host_function(
    program: Program, source: Source, extension: Extension | None, entry: str, names: Mapping[str, Any],
    passed: Sequence[Passed],
) -> None:  # fmt: skip
    ending = (
        f'extern "C" const auto tto_parameters = tto::Described<decltype(&{entry})>::text();\n'
        f"static const auto tto_checked = tto::checked(&{entry});\n"
        "TVM_FFI_DLL_EXPORT_TYPED_FUNC(tto_host_function, tto_checked);"
    )
    if extension:
        code = extension.host_object(program, names, "host_function.cuh", ending)
    else:
        code = nvidia.compile_object(source.unit(program, names, "host_function.cuh", ending))
    operands = []
    for parameter, value in zip(match(entry, _parameters(code), passed, "to"), passed, strict=True):
        if value.is_absent and parameter.passing != "o":
            raise program.case.refuse(
                f"{value.label} is None, so {entry} must take an Optional<TensorView> for it"
            )
        if value.kind != "tensor":
            value.converted(program, str(parameter.dtype))
        operands.append(value.packed(program))
    link_host_code(program, source, code)
    program.call("__tvm_ffi_tto_host_function", operands)


def link_host_code(program: Program, source: Source, code: bytes, has_cuda: bool = True) -> None:
    program.objects.append(code)
    if has_cuda:
        streams.keep_on_current(program, code, source.code, source.file)
        program.link_flags += [str(nvidia.static_runtime()), "-ldl", "-lrt", "-lpthread"]
    program.link_flags += libraries(source.flags)


def libraries(flags: Sequence[str]) -> list[str]:
    """The flags that are for the linker. Some of nvcc's own only look so."""
    found = re.findall(
        r"^(?!-(?:lineinfo|lib|link|lto|ltoir)$)(-[lL])\n?(.+)", "\n".join(flags), re.MULTILINE
    )
    return ["".join(parts) for parts in found]


def passable(
    source: Source, entry: str, binary: bytes, advice: str, is_kernel: bool = False
) -> list[Parameter]:
    """The function's parameters, unless one is of a type that no argument has, such as a struct."""
    parameters = _parameters(binary)
    for position, parameter in enumerate(parameters, 1):
        if parameter.passing == "v" and parameter.dtype is None:
            raise CompileError(
                f"{where(source, entry, is_kernel)}parameter {position} of {entry} is of a type that an op "
                f"cannot pass, being neither a tensor nor a number; {advice}"
            )
    return parameters


def where(source: Source, entry: str, is_kernel: bool = False) -> str:
    """The start of a message: the function's file and line, if they can be found."""
    found = declarations.definitions(entry, source.texts(), is_kernel)
    return "".join(f"{file}:{item.line}: " for file, item in found[:1])


def _parameters(binary: bytes) -> list[Parameter]:
    start = binary.index(_OPENING) + len(_OPENING)
    text = binary[start : binary.index(b"\0", start)].decode()
    found = []
    for passing, family, *rest in re.findall(r"(.)(.)(.)(.)", text):
        integer = f"{'u' * (family == 'u')}int{8 * int(rest[0])}" if family in "iu" else None
        found.append(Parameter(passing, {"b": "bool", "f": _FLOATS.get("".join(rest))}.get(family, integer)))
    return found


def match(
    entry: str,
    parameters: list[Parameter],
    passed: Sequence[Passed],
    tensors: str,
    written: Sequence[str] = (),
) -> list[Parameter]:
    listed = ", ".join(value.label for value in passed)
    if len(parameters) != len(passed):
        raise CompileError(
            f"{entry} takes {len(parameters)} parameter(s) ({'; '.join(map(str, parameters))}), "
            f"but would be passed {len(passed)} ({listed}); `args` sets that list"
        )
    for position, (parameter, value) in enumerate(zip(parameters, passed, strict=True), 1):
        if value.kind == "tensor":
            fits = parameter.passing in tensors and (
                value.is_absent or _can_view(value.dtype, parameter.dtype)
            )
            fits &= not (parameter.passing == "c" and value.source in written)
            given = f"{'an output, ' * (value.source in written)}a tensor of {value.dtype}"
        else:
            fits = parameter.passing == "v" and parameter.dtype is not None
            fits &= value.kind != "float" or dtypes.is_float(parameter.dtype or "")
            given = f"a scalar {value.kind}"
        if not fits:
            raise CompileError(
                f"parameter {position} of {entry} is {parameter}, but would be passed {value.label}, "
                f"{given} (the whole list is {listed}; `args` sets it)"
            )
    return parameters


def _can_view(actual: str | None, declared: str | None) -> bool:
    """A pointer to void, to a vector type or to raw bits is deliberate. One to another number is not."""
    if actual is None or declared is None or actual == declared:
        return True
    is_bits = declared.startswith("uint") or (declared == "int8" and actual in ("bool", "uint8"))
    return is_bits and (DTYPES[declared].size in (1, DTYPES[actual].size))


def _kernel_in(cubin: bytes, entry: str) -> str:
    """Its mangled name."""
    for symbol in elf.pointed_to(cubin, "tto_kernel"):
        if symbol.other & 0x10:  # STO_CUDA_ENTRY
            return symbol.name
    raise CompileError(f"{entry} is not a __global__ function; a host function is used with no `grid`")
