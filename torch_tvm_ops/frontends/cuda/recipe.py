"""`cuda_op`: a __global__ kernel with its launch, or a host function that launches for itself."""

import os
import re
from pathlib import Path
from typing import Any

from torch_tvm_ops.builder import locate
from torch_tvm_ops.builder.program import Launch, Program
from torch_tvm_ops.builder.recipe import Recipe, require_cuda
from torch_tvm_ops.errors import DefinitionError
from torch_tvm_ops.frontends.launch import Arguments, Formula, with_constants
from torch_tvm_ops.frontends.text import Text
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.fingerprint import digest
from torch_tvm_ops.spec.reader import strings
from torch_tvm_ops.spec.signature import Signature

from . import classification, cuda_kernels, declarations, streams
from .extension import Extension
from .source import Source
from .torch_functions import TorchFunction

_CHOOSES_GPU = re.compile(r"--?(?:arch|code|gencode|gpu-architecture|gpu-code|generate-code)([= ].*)?")


class CudaRecipe(Recipe):
    def __init__(
        self, name: str, source: Any, signature: Signature, *, fast_math: bool, entry: Any, grid: Any,
        block: Any, shared_mem: Any, args: Any, constants: Any, flags: Any, include_dirs: Any,
    ) -> None:  # fmt: skip
        if not isinstance(source, str | os.PathLike):
            raise DefinitionError(f"cuda_op takes CUDA C++ as a str or a Path, not {type(source).__name__}")
        text = Text.read(source)
        given = [include_dirs] if isinstance(include_dirs, str | os.PathLike) else list(include_dirs)
        folders = [Path(folder).absolute() for folder in given]
        if missing := next((folder for folder in folders if not folder.is_dir()), None):
            raise DefinitionError(f"include_dirs has {missing}, which is not a folder")
        file, beside = (str(text.path), [text.path.parent]) if text.path else (f"<{name}>", [])
        self._source = Source(
            text.content, file, _for_any_gpu(strings(flags, "flags")), (*beside, *folders), fast_math
        )
        self._is_kernel = grid is not None
        is_extension = classification.is_extension(self._source)
        self._entry, on_tensors = _entry(name, self._source, entry, self._is_kernel, is_extension, signature)
        self._extension = Extension(self._source, self._entry) if is_extension else None
        if not self._is_kernel:
            streams.check_flags(self._source.flags)
        if not on_tensors and any(output.is_dynamic for output in signature.returns):
            raise DefinitionError("a `dynamic` size is only for an at::Tensor that the host function returns")
        self._arguments = Arguments.read(
            signature, args, constants, passes_dimension=self._is_kernel, may_return=on_tensors
        )
        if self._arguments.keys is not None:
            self._arguments = self._by_name(signature, on_tensors)
        self._torch_function = None
        if self._extension and on_tensors:
            self._torch_function = TorchFunction(self._extension, self._entry, self._arguments, args is None)
        for constant, value in self._arguments.constants.items():
            if not isinstance(value, int | float | Formula):
                raise DefinitionError(f"the constant {constant!r} must be a number or an expression")
        if self._is_kernel != (block is not None) or (shared_mem and not self._is_kernel):
            raise DefinitionError(
                "a __global__ kernel needs `grid` and `block`; a host function takes neither"
            )
        sizes = {"grid": grid, "block": block, "shared_mem": shared_mem} if self._is_kernel else {}
        self._launch = [self._arguments.sizes(value, signature, what) for what, value in sizes.items()]
        if self._is_kernel and len(self._launch[2]) != 1:
            raise DefinitionError("shared_mem is one size, in bytes")
        launch = (repr(self._arguments), repr(self._launch), *["by default"] * (on_tensors and args is None))
        self.fingerprint = digest(vars(self._source), self._entry, *launch, *self._source.headers().values())

    def _by_name(self, signature: Signature, may_return: bool) -> Arguments:
        """`args` as a sequence. The compiled code has no names, so they are read from the source."""
        names = declarations.parameters(self._entry, self._source.texts(), self._is_kernel)
        if names is None or "" in names:
            where = cuda_kernels.where(self._source, self._entry, self._is_kernel)
            raise DefinitionError(
                f"{where}the names of the parameters of "
                f"{self._entry} cannot be read, as when a macro or an #if makes them, one has none, or the "
                "function is overloaded; give `args` as a sequence"
            )
        items = self._arguments.by_name(signature, self._entry, names, may_return=may_return)
        return Arguments(tuple(items.values()), self._arguments.constants)

    def content(self, case: Case) -> str:
        if self._torch_function:
            self._torch_function.check_target(case)
        else:
            require_cuda(case, "it is written in CUDA")
        torch_build = [locate.torch_build()] if self._extension else []
        return digest(self.fingerprint, self._source.headers(), self._arguments.fixed(case), *torch_build)

    def generate(self, case: Case) -> Program:
        program, constants = Program(case), self._arguments.fixed(case)
        if self._torch_function:
            self._torch_function.call(program, constants)
            return program
        passed, names = self._arguments.passed(program, constants), case.variables | constants
        if not self._is_kernel:
            cuda_kernels.call_host_function(
                program, self._source, self._extension, self._entry, names, passed
            )
            return program
        grid, block, shared = (
            [program.integer(with_constants(n, constants)) for n in part] for part in self._launch
        )
        written = (*case.signature.outputs, *case.signature.mutates)
        launch = Launch(grid, block, shared[0])
        cuda_kernels.launch_kernel(
            program, self._source, self._extension, self._entry, names, launch, passed, written
        )
        return program


def _for_any_gpu(flags: tuple[str, ...]) -> tuple[str, ...]:
    """Without those that choose GPUs, which each build does for itself."""
    kept, rest = [], iter(flags)
    for flag in rest:
        if (choice := _CHOOSES_GPU.fullmatch(flag)) is None:
            kept.append(flag)
        elif not choice[1]:
            next(rest, None)
    return tuple(kept)


def _entry(
    op: str, source: Source, entry: Any, is_kernel: bool, is_extension: bool, signature: Signature
) -> tuple[str, bool]:
    """The C++ expression for the function that the op runs, and whether that takes at::Tensors."""
    found = on_views = declarations.functions(source.code, is_kernel)
    may_take_tensors = is_extension and not is_kernel
    if may_take_tensors:
        found = declarations.torch_functions(source.code) | on_views
    if entry is None:
        if not found and not is_kernel and declarations.functions(source.code, True):
            raise DefinitionError("a __global__ kernel needs `grid` and `block`")
        short, arguments = op.rpartition("::")[2], ""
        outermost = declarations.outermost(source.code) if may_take_tensors else []
        choices = declarations.named(short, found) or list(on_views) or outermost
    else:
        name, bracket, rest = cuda_kernels.check_entry(entry).partition("<")
        arguments = bracket + rest
        # A header or a macro may declare it, and then only the compiler can tell.
        choices = declarations.named(name, found) or [name]
    if len(choices) != 1:
        what = "__global__ kernels" if is_kernel else "host functions on tensors"
        raise DefinitionError(
            f"say which function to use with `entry`; the source's {what} are: "
            + (", ".join(found) or "none")
        )
    name, variables = choices[0], signature.dtype_variables
    if not arguments and variables and _is_template(name, found):
        if len(variables) > 1:
            raise DefinitionError(
                f'with several dtype variables, spell out entry="{name}<{", ".join(variables)}>"'
            )
        arguments = f"<{variables[0]}>"
    if name in found:
        return name + arguments, name not in on_views
    takes_views = any(re.search(r"\b(?:TensorView|DLTensor)\b", text) for text in source.texts().values())
    return name + arguments, may_take_tensors and not takes_views


def _is_template(name: str, found: dict[str, bool]) -> bool:
    """An alias or a macro may hide a namespace, so an unknown full name is judged by its last part."""
    name = name.removeprefix("::")
    meant = [name] if name in found else declarations.named(name.rpartition("::")[2], found)
    return any(found[each] for each in meant)
