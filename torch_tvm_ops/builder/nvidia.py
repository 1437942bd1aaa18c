"""Compiles CUDA C++ to machine code: with NVRTC, or with nvcc where that is missing or too little.

Neither needs a GPU. Fast math is on only when asked for.
"""

import contextlib
import functools
import itertools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch_tvm_ops.errors import CompileError

from . import locate, nvrtc_headers, process
from .paths import plain_path

# NVRTC does what these flags of nvcc's ask for, and does not know them.
_IMPLIED_BY_NVRTC = re.compile(r"-O\d|--?expt-relaxed-constexpr|--?(expt-)?extended-lambda")
_UNUSED_VARIABLE = 177  # Generated code has so many that they would push an error out of the message.
_REDEFINED_MACRO = 47  # a warning that libcu++ would draw for each limit in standard.cuh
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
    # These two are not for NVRTC.
    system_dirs: Sequence[Path] = ()  # searched after the toolkit's own, and with no warnings
    emptied: Sequence[str] = ()  # headers to include as if they were empty

    @property
    def folders(self) -> list[Path]:
        return [*self.include_dirs, locate.CSRC / "kernels"]

    @property
    def options(self) -> list[str]:
        standard = [] if any("std=" in flag for flag in self.flags) else ["-std=c++17"]
        return [*standard, *["--use_fast_math"] * self.fast_math, *self.flags]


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


def nearest_arch(arch: str, known: Collection[int], compiler: str) -> str:
    """What to ask of a compiler that knows these capabilities, for code that runs on `arch`.

    Machine code also runs on the later chips of its family, so sm_120 serves for an unknown sm_121.
    It must then do without the instructions that only one chip has, those of sm_120a.
    """
    wanted = _capability(arch)
    if wanted in known:
        return arch
    if family := [each for each in known if each // 10 == wanted // 10 and each < wanted]:
        has_family_code = 103 in known  # sm_103 and the suffix "f" both came with CUDA 12.9
        return f"sm_{max(family)}" + "f" * (has_family_code and arch.endswith("a") and wanted >= 100)
    listed = ", ".join(f"sm_{each}" for each in sorted(known))
    raise CompileError(
        f"{compiler} cannot compile for sm_{wanted}, only for {listed}. "
        f"This GPU needs {'an older' if wanted < min(known) else 'a newer'} release of it"
    )


def _capability(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


def compile_cubin(unit: Unit) -> bytes:
    if not unit.system_dirs and _prefers_nvrtc(unit.arch):
        try:
            return _with_nvrtc(unit)
        except CompileError as error:
            if locate.nvcc() is None:
                raise
            refusal = error
        try:
            return _with_nvcc(unit, ["-cubin"], "a kernel")
        except CompileError:
            # NVRTC's account is the better one, unless it stopped before it had read the kernel.
            if nvrtc_headers.missing(str(refusal)) or "unrecognized option" in str(refusal):
                raise
            raise refusal from None
    return _with_nvcc(unit, ["-cubin"], "a kernel")


def _prefers_nvrtc(arch: str) -> bool:
    """It is the faster, so nvcc goes first only for a GPU that it alone knows."""
    if (api := nvrtc()) is None:
        return False
    if (wanted := _capability(arch)) in api.nvrtcGetSupportedArchs()[1]:
        return True
    return (nvcc := locate.nvcc()) is None or wanted not in _capabilities(nvcc)


def compile_object(unit: Unit) -> bytes:
    """Host and device code together, which only nvcc can do."""
    unit = replace(unit, include_dirs=(locate.tvm_ffi_dir() / "include", *unit.include_dirs))
    return _with_nvcc(unit, ["-c", "-O2", "-Xcompiler=-fPIC,-fvisibility=hidden"], "a host function")


def compile_plain_object(unit: Unit) -> bytes:
    """C++ with no CUDA in it, which needs no nvcc."""
    unit = replace(unit, include_dirs=(locate.tvm_ffi_dir() / "include", *unit.include_dirs), fast_math=False)
    return _compile(
        unit, [*locate.cxx(), "-xc++", "-c", "-O2", "-fPIC", "-fvisibility=hidden"], "a host function"
    )


def static_runtime() -> Path:
    """The libcudart_static.a that nvcc itself would link: its objects call into that very release.

    nvcc is asked, since what stands on the PATH is often a script, far from its toolkit.
    """
    nvcc = _nvcc("a host function")
    settings = dict(re.findall(r"#\$ (\w+)=(.*)", _ask(nvcc, "--dryrun", *_host_compiler(), "unit.cu")))
    folders = [flag.removeprefix("-L") for flag in shlex.split(settings.get("LIBRARIES", ""))]
    folders.append(f"{settings.get('TOP', nvcc.parents[1])}/lib")  # where its wheel has them
    for folder in folders:
        if (archive := Path(folder, "libcudart_static.a")).is_file():
            return archive.resolve()
    raise CompileError(f"the toolkit of {nvcc} has no libcudart_static.a; it is not in {', '.join(folders)}")


def _nvcc(what: str) -> Path:
    if (nvcc := locate.nvcc()) is None:
        raise CompileError(
            f"compiling {what} needs nvcc, which was not found; install the CUDA toolkit or set "
            "CUDA_HOME. A plain kernel needs only NVRTC, which comes with a CUDA build of torch "
            "(or: pip install cuda-bindings nvidia-cuda-nvrtc nvidia-cuda-runtime)"
        )
    return nvcc


def _ask(nvcc: Path, *flags: str) -> str:
    done = subprocess.run([nvcc, *flags], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CompileError(f"{nvcc} {flags[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


@functools.cache
def _capabilities(nvcc: Path) -> frozenset[int]:
    return frozenset(map(int, re.findall(r"sm_(\d+)", _ask(nvcc, "--list-gpu-code"))))


def _host_compiler(flags: Sequence[str] = ()) -> list[str]:
    """Flags that have nvcc use CXX, which links what it makes, unless the user named nvcc another."""
    is_named = any(flag.startswith(("-ccbin", "--compiler-bindir")) for flag in flags)
    if is_named or os.environ.get("NVCC_CCBIN") or not os.environ.get("CXX", "").strip():
        return []
    command = locate.cxx()  # nvcc takes one program: of "ccache g++ -m64", that is g++.
    programs = list(itertools.takewhile(shutil.which, command))
    options = [f"-Xcompiler={option}" for option in command[len(programs) :]]
    return ["-ccbin", os.path.abspath(str(shutil.which(programs[-1]))), *options]


def _with_nvcc(unit: Unit, flags: list[str], what: str) -> bytes:
    nvcc = _nvcc(what)
    arch = nearest_arch(unit.arch, _capabilities(nvcc), str(nvcc))
    target = [f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}", "--expt-relaxed-constexpr"]
    return _compile(unit, [nvcc, *_host_compiler(unit.flags), *flags, *target], what)


def _compile(unit: Unit, compiler: Sequence[object], what: str) -> bytes:
    searched = [*unit.folders, *unit.system_dirs]
    with tempfile.TemporaryDirectory(prefix="tto-") as name, contextlib.ExitStack() as held:
        folder, *includes = (held.enter_context(plain_path(path)) for path in (Path(name), *searched))
        (folder / "unit.cu").write_text(unit.code, encoding="utf-8")
        for header in (folder / "emptied" / name for name in unit.emptied):
            header.parent.mkdir(parents=True, exist_ok=True)
            header.touch()
        command = [*compiler, f"-I{folder}/emptied"]
        for place, path in enumerate(includes):
            command += ["-I" if place < len(unit.folders) else "-isystem", path]
        try:
            process.run([*command, *unit.options, "unit.cu", "-o", "unit.out"], folder, what)
        except CompileError as error:
            message = str(error)
            for plain, real in zip(includes, searched, strict=True):
                message = message.replace(f"{plain}/", f"{real}/")
            raise CompileError(message) from None
        return (folder / "unit.out").read_bytes()


def _with_nvrtc(unit: Unit) -> bytes:
    api: Any = nvrtc()
    _, major, minor = api.nvrtcVersion()
    compiler = f"NVRTC {major}.{minor}, which comes with torch's CUDA build,"
    arch = nearest_arch(unit.arch, api.nvrtcGetSupportedArchs()[1], compiler)
    headers = nvrtc_headers.stand_ins()
    names, contents = ([text.encode() for text in part] for part in (headers, headers.values()))
    status, program = api.nvrtcCreateProgram(unit.code.encode(), b"unit.cu", len(names), contents, names)
    if status:
        raise CompileError(f"NVRTC could not start: {status}")
    try:
        options = [f"-arch={arch}", "-default-device", "--device-int128"]
        options += [
            f"--diag-suppress={_REDEFINED_MACRO},{_UNUSED_VARIABLE}",
            *(f"-I{folder}" for folder in unit.folders),
        ]
        options += [option for option in unit.options if not _IMPLIED_BY_NVRTC.fullmatch(option)]
        options += [f"-I{folder}" for folder in locate.cuda_includes()]
        (status,) = api.nvrtcCompileProgram(program, len(options), [os.fsencode(o) for o in options])
        if status:
            log = bytearray(api.nvrtcGetProgramLogSize(program)[1])
            api.nvrtcGetProgramLog(program, log)
            text = log.decode(errors="replace").rstrip("\0")
            advice = nvrtc_headers.advice(text, major, minor) if locate.nvcc() is None else ""
            raise CompileError(f"NVRTC failed for {arch}:\n{text[:8000]}{advice}")
        cubin = bytearray(api.nvrtcGetCUBINSize(program)[1])
        api.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        api.nvrtcDestroyProgram(program)
