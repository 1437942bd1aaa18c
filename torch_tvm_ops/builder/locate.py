"""Where the tools and libraries are, and their versions, found without importing or running any."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shlex
import shutil
from pathlib import Path

import torch

from torch_tvm_ops.errors import CompileError

from . import numerics

_PACKAGE = Path(__file__).resolve().parents[1]
# In a wheel csrc/ is inside the package; in a checkout it is beside it.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
TVM_FFI_REQUIREMENT = "apache-tvm-ffi>=0.1.14.post0,<0.1.15"


@functools.cache
def version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def package_dirs(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def check_tvm_ffi() -> None:
    """TVM's wheel admits later releases of tvm-ffi, and then segfaults with them."""
    found = version("apache-tvm-ffi")
    if not re.match(r"0\.1\.14\.post\d", found or ""):
        raise CompileError(
            f"apache-tvm-ffi {found or '(not installed)'} is not supported: TVM crashes with "
            f"other releases than these. Run: pip install '{TVM_FFI_REQUIREMENT}'"
        )


@functools.cache
def tvm_ffi_dir() -> Path:
    check_tvm_ffi()
    return package_dirs("tvm_ffi")[0]


def cxx() -> list[str]:
    """The command that compiles C and C++."""
    named = os.environ.get("CXX", "")
    if chosen := [named] if shutil.which(named) else shlex.split(named):  # A path may have spaces.
        if shutil.which(chosen[0]) is None:
            raise CompileError(f"CXX is set to {chosen[0]!r}, but there is no such compiler")
        return chosen
    for name in ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return [path]
    raise CompileError(
        "no C++ compiler was found on the PATH. Install one (apt install g++), or name it in CXX"
    )


def _toolkits() -> list[Path]:
    named = (os.environ.get(variable) for variable in ("CUDA_HOME", "CUDA_PATH"))
    return [*(Path(folder) for folder in named if folder), Path("/usr/local/cuda")]


def _wheel_roots() -> list[Path]:
    """NVIDIA's wheels, which come with a CUDA build of torch."""
    parts = ("cu13", "cuda_runtime", "cuda_cccl", "cuda_nvcc")
    return [root / part for root in package_dirs("nvidia") for part in parts]


def nvcc() -> Path | None:
    *named, default = _toolkits()
    candidates = [root / "bin/nvcc" for root in named]
    candidates += [Path(path)] if (path := shutil.which("nvcc")) else []
    candidates += [root / "bin/nvcc" for root in (default, *_wheel_roots())]
    return next((path for path in candidates if path.is_file()), None)


def cuda_includes() -> list[Path]:
    """The headers for NVRTC: those of its own wheels first, then a toolkit's."""
    roots = (*_wheel_roots(), *_toolkits())
    folders = (root / part for root in roots for part in ("include", "include/cccl"))
    return [folder for folder in folders if folder.is_dir()]


def wheel_includes() -> list[Path]:
    """Those of all NVIDIA's wheels. torch's headers need cuSPARSE's, for one, which a toolkit may lack."""
    return sorted(folder for root in package_dirs("nvidia") for folder in root.glob("cu*/include"))


def cuda_library(name: str) -> Path | None:
    roots = (*_wheel_roots(), *_toolkits())
    paths = (root / folder / name for root in roots for folder in ("lib", "lib64"))
    return next((path for path in paths if path.exists()), None)


def _digest(files: list[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


@functools.cache
def torch_build() -> str:
    """Names one C++ ABI of torch."""
    parts = (torch.__version__, torch.version.git_version, torch.compiled_with_cxx11_abi())
    return " ".join(map(str, (*parts, platform.machine())))


def torch_dir() -> Path:
    return Path(torch.__file__).parent


def torch_flags() -> tuple[str, str]:
    """The C++ standard and the ABI that torch's headers must be compiled with."""
    standard = 20 if torch.__version__ >= "2.12" else 17
    return f"-std=c++{standard}", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"


def c_library() -> str:
    """What is linked against one release of glibc may not load under an older one."""
    return " ".join(platform.libc_ver())


@functools.cache
def runtime_sources() -> str:
    return _digest([CSRC / "abi.h", CSRC / "reals.h", *(CSRC / "runtime").glob("*.[ch]*")])


@functools.cache
def tool_versions() -> tuple[object, ...]:
    """All that generated code depends on besides the op. PATH has no say, so that a warm cache
    serves a machine with no compiler."""
    own = _digest([*_PACKAGE.rglob("*.py"), *CSRC.glob("*.h"), *(CSRC / "kernels").glob("*h")])
    wheels = ("apache-tvm", "apache-tvm-ffi", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
    compilers = [root / "bin/nvcc" for root in _toolkits()]
    toolkits = [(path.resolve().name, path.stat().st_size) for path in compilers if path.is_file()]
    system = (platform.machine(), c_library(), torch.version.cuda, numerics.SATURATES)
    return (own, *system, *map(version, wheels), *toolkits)
