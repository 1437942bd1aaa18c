"""Compiles a source that was written as a torch extension, with as few of torch's headers as it needs.

<torch/extension.h> takes nvcc minutes, and brings in Python. So what binds to Python or registers
operators is cut out, and the rest is tried with one set of headers after another, as classification.py
lists them.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torch_tvm_ops.builder import cache, locate, nvidia
from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.spec.fingerprint import digest

from . import classification
from .classification import Attempt, Headers
from .source import Source

# torch's own builds set these, and code that mixes c10::Half with numbers is ambiguous without them.
_HALF_MACROS = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
# nvcc's `identifier "foo" is undefined`, and gcc's `'foo' was not declared`
_UNKNOWN_NAME = re.compile(r"""identifier "([a-z]\w*)" is undefined|.([a-z]\w*). was not declared""")
# `expected a ";"`, and `mine.h: No such file`
_NO_HEADER_HELPS = re.compile(r"expected (?:a )?.[;)}].|No such file")


class Extension:
    def __init__(self, source: Source, entry: str) -> None:
        self._entry = entry
        self.source = replace(source, code=classification.without_bindings(source, entry))

    def cubin(self, program: Program, names: Mapping[str, Any], ending: str) -> bytes:
        """Machine code for its kernels, which is tied to no torch."""
        attempts = classification.attempts_without_launchers(self.source, self._entry, names)
        attempts += classification.attempts_with_launchers(self.source)
        return self._compile_in_turn(program, attempts, names, "parameters.cuh", ending, nvidia.compile_cubin)

    def host_object(self, program: Program, names: Mapping[str, Any], header: str, ending: str) -> bytes:
        """Host and device code, which ties the program to this torch."""
        has_cuda = classification.has_cuda(self.source)
        if has_cuda and torch.version.cuda is None:
            raise CompileError(
                "a host function with torch's headers is built against the torch in use, and "
                f"{torch.__version__} has no CUDA. Build under a CUDA build of torch, which needs no GPU, or "
                "give `grid` and `block` to build the __global__ kernel alone"
            )
        program.torch = locate.torch_build()
        program.notes.append(f"It runs only under torch {program.torch}, whose C++ its host function uses.")
        program.link_flags += [f"-L{locate.torch_dir() / 'lib'}", "-lc10", "-ltorch_cpu"]
        if has_cuda:
            program.link_flags += ["-lc10_cuda", "-ltorch_cuda"]
        compiler = nvidia.compile_object if has_cuda else nvidia.compile_plain_object
        attempts = classification.attempts_with_launchers(self.source)
        return self._compile_in_turn(program, attempts, names, header, ending, compiler)

    def _compile_in_turn(
        self, program: Program, attempts: list[Attempt], names: Mapping[str, Any], header: str, ending: str,
        compiler: Callable[[nvidia.Unit], bytes],
    ) -> bytes:  # fmt: skip
        """The code of the first attempt that compiles. All the variants that have the same text share it."""
        is_cuda = compiler is not nvidia.compile_plain_object
        units = [
            (attempt.headers, self._unit(program, attempt, names, header, ending, is_cuda))
            for attempt in attempts
        ]

        def build(folder: Path) -> dict[str, Any]:
            for place, (headers, unit) in enumerate(units):
                try:
                    (folder / "code").write_bytes(compiler(unit))
                    return {"attempt": place}
                except CompileError as error:
                    if not self._may_lack_headers(headers, str(error)):
                        raise
            raise AssertionError("the last attempt has every header")

        key = digest(locate.tool_versions(), locate.torch_build(), repr(units), self.source.headers())
        entry = cache.obtain(key, build)
        program.sources.append(units[entry.facts["attempt"]][1].code)
        return (entry.folder / "code").read_bytes()

    def _may_lack_headers(self, headers: Headers, log: str) -> bool:
        """Not if the first error is plainly the user's own, which should not take minutes to hear of."""
        if headers in (Headers.NONE, Headers.ALL):
            return headers == Headers.NONE and locate.nvcc() is not None
        text = classification.searchable_text(self.source)
        error = next(iter(re.findall(r"\berror\b.*", log)), "")
        if (unknown := _UNKNOWN_NAME.search(error)) and not classification.USING_TORCH.search(text):
            name = unknown[1] or unknown[2]
            return name in ("torch", "at", "c10") or len(re.findall(rf"\b{name}\b", text)) > 1
        return bool(error) and not _NO_HEADER_HELPS.search(error)

    def _unit(
        self, program: Program, attempt: Attempt, names: Mapping[str, Any], header: str, ending: str,
        is_cuda: bool,
    ) -> nvidia.Unit:  # fmt: skip
        # A string is named for its op, which would keep the ops of one source from sharing a build.
        file = "<source>" if self.source.file.startswith("<") else self.source.file
        source, arch = replace(self.source, code=attempt.code, file=file), program.case.target.exact_arch
        if attempt.headers == Headers.NONE:
            return source.compilable(arch, names, ["standard.cuh", header], ending)
        root, types = locate.torch_dir() / "include", classification.torch_types(self.source)
        includes = [*classification.added_headers(source, attempt.headers, root), header]
        unit = source.compilable(arch if is_cuda else "cpu", names, includes, ending, types, is_cuda)
        standard, abi = locate.torch_flags()
        flags = [] if any("std=" in flag for flag in source.flags) else [standard]
        flags += [abi, "-DTORCH_EXTENSION_NAME=extension", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
        macros = (f"__CUDA_NO_{name}__" for name in _HALF_MACROS)
        flags += [f"-D{macro}" for macro in macros if macro not in " ".join(source.flags)]
        folders = (root, root / "torch/csrc/api/include", *(locate.wheel_includes() if is_cuda else ()))
        emptied = classification.emptied_headers(source, attempt.headers)
        return replace(unit, flags=(*flags, *source.flags), system_dirs=folders, emptied=emptied)
