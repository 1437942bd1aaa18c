"""Builds csrc/runtime for this torch, as its C++ ABI changes between releases.

gradient.cc, the autograd node, takes the longest to compile, and only a derived gradient needs it. So the
other files, the core, are also linked by themselves, for a caller that would not wait.
"""

import functools
import re
from pathlib import Path
from typing import Any

import torch

from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.spec.fingerprint import digest

from . import cache, locate, process

LIBRARY = "runtime.so"
_CORE = ["runtime", "dispatch", "autograd", "start"]
_WHAT = "the C++ runtime"
# Only such an error caches a runtime that lacks its node. A shortage of memory or disk may pass.
_ERROR_IN_THE_CODE = re.compile(r":\d+:\d+: (error: |fatal error: .*(No such file|not found))")


def key() -> str:
    """Names one build of the runtime."""
    return digest("runtime", locate.torch_build(), locate.runtime_sources())


def _in_cache(part: str) -> str:
    # Not in `key`: a bundle's copy serves under later C libraries too, on machines with no compiler.
    return digest(key(), locate.c_library(), part)


def is_built() -> bool:
    return cache.find(_in_cache("whole")) is not None


def whole() -> Path:
    return cache.obtain(_in_cache("whole"), _build_whole).folder / LIBRARY


def core() -> Path:
    return cache.obtain(_in_cache("core"), _build_core).folder / LIBRARY


def _build_core(folder: Path) -> dict[str, Any]:
    """Half of a unit's time goes into torch's headers, so the files are one unit unless each would have a
    processor. The objects stay, for `_build_whole`."""
    units = [[name] for name in _CORE] if process.processors() > len(_CORE) else [_CORE]
    _link(folder, *process.in_parallel(functools.partial(_compile, folder), units))
    return {"torch": locate.torch_build()}


def _build_whole(folder: Path) -> dict[str, Any]:
    _compiler()  # If there is none, nothing is announced.
    process.announce(f"building {_WHAT} for torch {torch.__version__}; this happens once")
    with process.meanwhile(_compile, folder, ["gradient"]) as node:
        rest = sorted(core().parent.glob("*.o"))
    if isinstance(error := node.exception(), CompileError) and _ERROR_IN_THE_CODE.search(str(error)):
        process.announce(
            f"our autograd node does not build with torch {torch.__version__}; it will run in Python"
        )
        _link(folder, *rest)
    else:
        _link(folder, *rest, node.result())
        node.result().unlink()
    return {"torch": locate.torch_build()}


def _compiler() -> list[object]:
    try:
        return [
            *locate.cxx(),
            *locate.torch_flags(),
            "-O2",
            "-pipe",
            "-DNDEBUG",
            "-fPIC",
            "-fvisibility=hidden",
        ]
    except CompileError as error:
        raise CompileError(
            f"{_WHAT} must be built once for torch {torch.__version__}, but {error}. "
            "To do without a compiler, run `python -m torch_tvm_ops prebuild` where there is one "
            "and keep its cache, or load a bundle that was saved under this torch build"
        ) from None


def _compile(folder: Path, names: list[str]) -> Path:
    """As one unit."""
    source, *others = (locate.CSRC / f"runtime/{name}.cc" for name in names)
    flags = ["-isystem", locate.torch_dir() / "include", "-isystem", locate.tvm_ffi_dir() / "include"]
    flags += ["-DAT_PER_OPERATOR_HEADERS"]  # Else one of torch's headers includes every operator's.
    flags += [f"-include{other}" for other in others]
    process.run([*_compiler(), *flags, "-c", source], folder, _WHAT)
    return folder / f"{source.stem}.o"


def _link(folder: Path, *objects: Path) -> None:
    folders = [f"-L{locate.torch_dir() / 'lib'}", f"-L{locate.tvm_ffi_dir() / 'lib'}"]
    libraries = [*folders, "-lc10", "-ltorch_cpu", "-ltvm_ffi", "-ldl", "-Wl,-z,defs"]
    process.run([*_compiler(), "-shared", "-s", "-o", LIBRARY, *objects, *libraries], folder, _WHAT)
