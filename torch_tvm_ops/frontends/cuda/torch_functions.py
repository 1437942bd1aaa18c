"""Calls a host function on at::Tensors, as written for `load_inline` or a torch extension."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch_tvm_ops.builder.program import Program, c_any, c_string
from torch_tvm_ops.builder.recipe import require_cuda
from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.frontends.launch import Arguments, Passed
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.signature import DYNAMIC, Signature

from . import classification, cuda_kernels, declarations, outline
from .extension import Extension

_RESULT = b"tto:result:\0"
_SYMBOL = "__tvm_ffi_tto_host_function"
_WRAP_IT = "add a host function that calls it, and name that in `entry`"


@dataclass(frozen=True)
class TorchFunction:
    extension: Extension
    entry: str
    arguments: Arguments
    by_default: bool  # There was no `args`, so what it is passed follows from what it takes.

    def check_target(self, case: Case) -> None:
        if classification.has_cuda(self.extension.source):
            require_cuda(case, "it is written in CUDA")
        elif case.target.is_cuda and classification.reads_memory(self.extension.source):
            raise case.refuse(
                "this op runs only on the CPU, as its source has no CUDA in it and reads its tensors' memory"
            )

    def call(self, program: Program, constants: Mapping[str, Any]) -> None:
        source, entry, signature = self.extension.source, self.entry, program.case.signature
        ending, pointer = declarations.address(entry, source.texts())
        ending += (
            f'extern "C" const auto tto_parameters = tto::Described<decltype({pointer})>::text();\n'
            f'extern "C" const auto tto_result = tto::result_text({pointer});\n'
            'extern "C" void tto_function(const TVMFFIAny* operands, void* tensors, void* results) {\n'
            f"  tto::call_on_tensors({pointer}, operands, tensors, results);\n}}"
        )
        names = self._variables(program.case) | {**constants}
        code = self.extension.host_object(program, names, "torch_function.h", ending)
        parameters = cuda_kernels.passable(source, entry, code, _WRAP_IT)
        result = chr(code[code.index(_RESULT) + len(_RESULT)])
        items = self._default(signature, len(parameters), result) if self.by_default else self.arguments.items
        passed = Arguments(items, {}).passed(program, constants)
        cuda_kernels.match(entry, parameters, passed, "TO")
        returned = [name for name in signature.outputs if name not in items]
        self._check_result(signature, result, returned)
        operands = [self._operand(program, *pair) for pair in zip(parameters, passed, strict=True)]
        program.supplies |= set(returned)
        cuda_kernels.link_host_code(program, source, code, classification.has_cuda(source))
        _declare(program, entry, returned)
        program.call(_SYMBOL, operands)

    def _variables(self, case: Case) -> dict[str, Any]:
        """Those that it uses and does not declare. So one that dispatches on dtypes compiles once."""
        text = outline.bare("\n".join(self.extension.source.texts().values()))
        declares = r"\b(?:typename|class|using|auto|u?int\w*|size_t|long|float|double|bool)\s+"
        return {
            name: value
            for name, value in case.variables.items()
            if re.search(rf"\b{name}\b", self.entry)
            or (re.search(rf"\b{name}\b", text) and not re.search(rf"{declares}{name}\b", text))
        }

    def _default(self, signature: Signature, count: int, result: str) -> tuple[Any, ...]:
        """By name, if the signature has every name. Otherwise in order, unless the names speak against it."""
        source = self.extension.source
        names = declarations.parameters(self.entry, source.texts()) or ()
        arguments = [parameter.name for parameter in signature.parameters]
        if len(names) == count and set(arguments) <= set(names) <= set(self.arguments.offered(signature)):
            return names
        items = signature.operands
        if result != "v" and count != len(items):
            items = (*arguments, *dict(signature.scratch))
        for position, (name, item) in enumerate(zip(names, items, strict=False), 1):
            if len(names) == len(items) and name != item and name in items:
                raise CompileError(
                    f"{cuda_kernels.where(source, self.entry)}parameter {position} of {self.entry} is called "
                    f"{name!r}, but would be passed {item!r}; say what each takes with `args`"
                )
        return items

    def _check_result(self, signature: Signature, result: str, returned: list[str]) -> None:
        start = f"{cuda_kernels.where(self.extension.source, self.entry)}{self.entry}"
        if result == "x":
            raise CompileError(
                f"{start} returns neither void nor tensors, alone or in a vector or tuple; {_WRAP_IT}"
            )
        for name, output in signature.outputs.items():
            if result == "v" and name in returned:
                raise CompileError(f"{start} returns void, so `args` must pass it {name!r} to write")
            if output.zeros and name in returned:
                raise CompileError(f"{start} allocates {name!r} itself, so the op cannot make it `zeros`")
            if output.is_dynamic and name not in returned:
                raise CompileError(f"{start} must return {name!r}, since its size is `dynamic`")

    def _operand(self, program: Program, parameter: cuda_kernels.Parameter, value: Passed) -> str:
        if value.kind != "tensor":
            value.converted(program, str(parameter.dtype))  # for its check of the range
            return value.packed(program)
        if value.is_absent and parameter.passing == "O":
            return "{.type_index = kTVMFFINone}"
        return c_any(
            "int", str(program.slot(str(value.source)))
        )  # An absent one is then an undefined tensor.


def _declare(program: Program, entry: str, returned: list[str]) -> None:
    """A tvm-ffi function that has the runtime call the user's."""
    outputs = []
    for name, output in program.case.signature.outputs.items():
        free = sum(1 << back for back, size in enumerate(reversed(output.shape)) if size == DYNAMIC)
        outputs.append(f"{{{program.slot(name)}, {int(name in returned)}, {free}}}, ")
    program.declarations += [
        "TTO_EXPORT TtoTorchServices tto_torch_services;",
        "TtoTorchFunction tto_function;",
        f"int {_SYMBOL}(void* handle, const TVMFFIAny* operands, int32_t count, TVMFFIAny* result) {{",
        f"  static const TtoOutput outputs[] = {{{''.join(outputs)}{{0}}}};",
        f"  return tto_torch_services.call({c_string(entry)}, tto_function, operands, outputs);",
        "}",
    ]
