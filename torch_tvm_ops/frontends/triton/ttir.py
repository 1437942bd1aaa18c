"""A kernel as Triton's IR, and as the lines of that IR's text. Triton's bindings can neither read most of an
operation's attributes nor change its operands."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.spec.target import Target

from . import compile_options
from .parameters import Parameters

VALUE = re.compile(r"%[\w$.#-]+")
_OPERATION = re.compile(rf' *(?:({VALUE.pattern})(?::\d+)? = )?"?([\w.]*)(.*)')


def module_of(kernel: Any, parameters: Parameters, options: Mapping[str, Any], target: Target) -> Any:
    """With its helpers inlined. For the CPU, it is made as for Hopper."""
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    backend = make_backend(gpu := GPUTarget("cuda", target.capability if target.is_cuda else 90, 32))
    complete = compile_options.complete(kernel, options)
    try:
        parsed, context = backend.parse_options(complete), ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        generators = backend.get_codegen_implementation(parsed)
        module = parameters.source().make_ir(gpu, parsed, generators, backend.get_module_map(), context)
        inline_helpers(kernel, module)
    except Exception as error:
        raise CompileError(explain(kernel, error)) from error
    return module


def inline_helpers(kernel: Any, module: Any) -> None:
    """So that two calls of one do not mix their pointers."""
    from triton._C.libtriton import ir, passes

    manager = ir.pass_manager(module.context)
    (passes.gluon if kernel.is_gluon() else passes.common).add_inliner(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "inline")


@dataclass(frozen=True)
class Line:
    """`%sum = arith.addi %a, %b : i32` has the result %sum, the name arith.addi, and two operands."""

    text: str
    result: str | None
    name: str
    operands: list[str]
    is_nested: bool  # in a loop or a branch

    @property
    def types(self) -> str:
        return self.text.partition(" loc(")[0].rpartition(" : ")[2]


class Text:
    """A module, of which the kernel's own function is taken apart."""

    def __init__(self, module: Any) -> None:
        lines = str(module).split("\n")
        start = next(place for place, line in enumerate(lines) if line.startswith("  tt.func public @"))
        end = next(place for place in range(start, len(lines)) if lines[place].startswith("  }"))
        self._before, self.header, self._after = lines[:start], lines[start], lines[end:]
        self.arguments = VALUE.findall(self.header)
        self.body = [*map(line_of, lines[start + 1 : end])]

    def __str__(self) -> str:
        return "\n".join([*self._before, self.header, *(line.text for line in self.body), *self._after])


def line_of(text: str) -> Line:
    found = _OPERATION.match(text)
    assert found
    return Line(text, found[1], found[2], VALUE.findall(found[3]), text.startswith(" " * 5))


def explain(kernel: Any, error: BaseException) -> str:
    """Triton counts lines from the function's start. This adds the file's own line."""
    line = getattr(getattr(error, "node", None), "lineno", 1)
    try:
        lines, start = inspect.getsourcelines(kernel.fn)
        start += next(i for i, text in enumerate(lines) if text.lstrip().startswith("def "))
        where = f"{inspect.getsourcefile(kernel.fn)}:{start + line - 1}"
    except (OSError, StopIteration):
        where = kernel.fn.__name__
    cause = f"\n{error.__cause__}" if error.__cause__ else ""
    return f"Triton failed at {where}:\n{error}{cause}"
