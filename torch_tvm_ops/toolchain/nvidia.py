"""Compiles CUDA C++ to machine code: with NVRTC, or with nvcc where that is missing or too little.

Neither needs a GPU. Fast math is on only when asked for.
"""

import functools
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import CompileError
from . import locate, process

# NVRTC has no standard library. These headers are common in kernels that use nothing from them
# beyond what the prelude and NVRTC's built-ins declare.
_COVERED_HEADERS = [
    "stdint.h",
    "cstdint",
    "stddef.h",
    "cstddef",
    "math.h",
    "cmath",
    "float.h",
    "cfloat",
    "limits.h",
    "climits",
    "stdio.h",
    "cstdio",
    "assert.h",
    "cassert",
    "cuda.h",
    "cuda_runtime.h",
    "cuda_runtime_api.h",
    "device_launch_parameters.h",
    "crt/host_defines.h",
]
_TYPE_HEADERS = {
    r"half": "cuda_fp16.h",
    r"nv_bfloat16": "cuda_bf16.h",
    r"nv_fp8": "cuda_fp8.h",
    r"nv_fp4": "cuda_fp4.h",
}


@dataclass(frozen=True)
class Unit:
    """One translation unit and how to compile it."""

    code: str
    arch: str
    fast_math: bool = False
    flags: Sequence[str] = ()
    include_dirs: Sequence[Path] = ()

    @property
    def options(self) -> list[str]:
        standard = [] if any("std=" in flag for flag in self.flags) else ["-std=c++17"]
        includes = [f"-I{folder}" for folder in (*self.include_dirs, locate.CSRC / "kernels")]
        return [*standard, *includes, *["--use_fast_math"] * self.fast_math, *self.flags]


def includes_for(code: str) -> str:
    """Include lines for the narrow float types that `code` mentions. Each costs compile time."""
    needed = (header for word, header in _TYPE_HEADERS.items() if re.search(word, code))
    return "".join(f"#include <{header}>\n" for header in ("prelude.cuh", *needed))


def with_file_name(code: str, file: str) -> str:
    """`code`, such that the compiler reports its lines under the user's file."""
    return '#line 1 "{}"\n{}\n'.format(re.sub(r'["\\\n]', "_", file), code)


@functools.cache
def nvrtc() -> Any | None:
    try:
        from cuda.bindings import nvrtc as bindings

        bindings.nvrtcVersion()
    except (ImportError, RuntimeError, OSError):
        return None
    return bindings


def compile_cubin(unit: Unit) -> bytes:
    if nvrtc() is not None:
        try:
            return _with_nvrtc(unit)
        except CompileError as error:
            needs_toolkit = re.search(
                r'(could not|cannot) open source file|unrecognized option|"std"|host function'
                r"|must be a class or namespace name|name must be a namespace name",
                str(error),
            )
            if not needs_toolkit or locate.nvcc() is None:
                raise
    return _with_nvcc(unit, ["-cubin"], "a kernel")


def compile_object(unit: Unit) -> bytes:
    """Host and device code together, which only nvcc can do."""
    include = locate.tvm_ffi_dir() / "include"
    flags = ["-c", "-O2", "-Xcompiler=-fPIC,-fvisibility=hidden", f"-I{include}"]
    return _with_nvcc(unit, flags, "a host function")


def _with_nvcc(unit: Unit, flags: list[str], what: str) -> bytes:
    if (nvcc := locate.nvcc()) is None:
        raise CompileError(
            f"compiling {what} needs nvcc, which was not found; install the CUDA toolkit or set "
            "CUDA_HOME. A plain kernel needs only NVRTC, which comes with a CUDA build of torch "
            "(or: pip install cuda-bindings nvidia-cuda-nvrtc nvidia-cuda-runtime)"
        )
    virtual = unit.arch.replace("sm_", "compute_")
    with tempfile.TemporaryDirectory(prefix="tto-") as name:
        folder = Path(name)
        (folder / "unit.cu").write_text(unit.code, encoding="utf-8")
        target = [f"-gencode=arch={virtual},code={unit.arch}", "--expt-relaxed-constexpr"]
        command = [nvcc, *flags, *target, *unit.options, "unit.cu", "-o", "unit.out"]
        process.run(command, folder, what)
        return (folder / "unit.out").read_bytes()


def _with_nvrtc(unit: Unit) -> bytes:
    api: Any = nvrtc()
    names = [header.encode() for header in _COVERED_HEADERS]
    contents = [b'#include "prelude.cuh"\n'] * len(names)
    status, program = api.nvrtcCreateProgram(unit.code.encode(), b"unit.cu", len(names), contents, names)
    if status:
        raise CompileError(f"NVRTC could not start: {status}")
    try:
        options = [f"-arch={unit.arch}", "-default-device", "--device-int128"]
        options += [option for option in unit.options if not re.fullmatch(r"-O\d", option)]
        options += [f"-I{folder}" for folder in locate.cuda_includes()]
        (status,) = api.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = bytearray(api.nvrtcGetProgramLogSize(program)[1])
            api.nvrtcGetProgramLog(program, log)
            text = log.decode(errors="replace").rstrip("\0")
            raise CompileError(f"NVRTC failed for {unit.arch}:\n{text[:8000]}")
        cubin = bytearray(api.nvrtcGetCUBINSize(program)[1])
        api.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        api.nvrtcDestroyProgram(program)
