"""The libraries that a process with no Python needs besides the runtime, and that a bundle carries for it."""

from pathlib import Path
from typing import Any

from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.spec.fingerprint import digest

from . import cache, locate, process, runtime, runtime_build

INCLUDE = locate.CSRC / "include"
HEADER = INCLUDE / "torch_tvm_ops.h"
SOURCES = locate.CSRC / "standalone"
_LOADER = "loader.so"


def loader() -> Path:
    """csrc/standalone, built for this torch."""
    sources = [cache.checksum(file) for file in (HEADER, *sorted(SOURCES.glob("*.[ch]*")))]
    return (
        cache.obtain(digest("loader", runtime_build.key(), sources, locate.c_library()), _build).folder
        / _LOADER
    )


def _build(folder: Path) -> dict[str, Any]:
    root, ffi = locate.torch_dir(), locate.tvm_ffi_dir()
    command: list[object] = [*locate.cxx(), *locate.torch_flags(), "-O1", "-DNDEBUG", "-fPIC"]
    command += ["-fvisibility=hidden", "-isystem", root / "include", "-isystem", ffi / "include"]
    command += ["-shared", "-s", "-o", _LOADER, SOURCES / "loader.cc"]
    command += [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ldl", "-Wl,-z,defs"]
    process.announce("building the loader for C++ programs and packages; this happens once")
    process.run(command, folder, "the loader for C++")
    return {"torch": locate.torch_build()}


def tvm_ffi() -> Path:
    return locate.tvm_ffi_dir() / "lib/libtvm_ffi.so"


def preloaded(name: str) -> list[Path]:
    """All of them must be carried. Each is named as the libraries that need it know it."""
    if locate.cuda_library(runtime.CUDART) is None:
        raise CompileError(f"{runtime.CUDART} is missing: pip install 'nvidia-cuda-runtime>=13,<14'")
    return list(runtime.preloaded(name))
