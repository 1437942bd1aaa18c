"""Every place where TVM is changed for the whole process, or where its output is edited as text.

Each is here because TVM has no option for it, and says what would make it needless. This module is
imported with the package, so it must not import TVM until it is used.
"""

import contextlib
import ctypes
import functools
import importlib.abc
import importlib.machinery
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from torch_tvm_ops.errors import CompileError

from . import locate, locks

_COMPILE_HOOK = "tvm_callback_cuda_compile"
_CALL_KERNEL_MODULE = "tvm.tirx.script.builder.external_kernel"
_TRAITS = re.compile(r"#include <cuda/std/type_traits>\s*namespace std \{(\s*using cuda::std::\w+;)*\s*\}")
_MAY_USE_TRAITS = re.compile(r"\bstd\b|#\s*include(?! <(cstdint|type_traits|cuda(_fp16|_bf16)?\.h)>)")
_capturing = threading.local()


@contextlib.contextmanager
def capturing_cuda() -> Iterator[list[str]]:
    """Inside this, CUDA that TVM would compile on this thread goes into the list instead.

    Where there is a driver, TVM's code generator also compiles, always with fast math, through one
    hook for the whole process. Other users of TVM, and other threads, still reach the original hook.
    A code generator that could be asked for source alone would make this needless.
    """
    _intercept_compiles()
    _capturing.sources = sources = list[str]()
    try:
        yield sources
    finally:
        del _capturing.sources


@functools.cache
def _intercept_compiles() -> None:
    import tvm_ffi

    original = tvm_ffi.get_global_func(_COMPILE_HOOK)

    def hook(code: str, *rest: Any) -> Any:
        if not hasattr(_capturing, "sources"):
            return original(code, *rest)
        _capturing.sources.append(str(code))
        return bytearray(b"\x7fELF")

    tvm_ffi.register_global_func(_COMPILE_HOOK, hook, override=True)


@functools.cache
def start_reading_symbols() -> None:
    """For a caller that may soon import TVM, and has other work to do first.

    That import throws and catches a C++ error, and the first backtrace of a process reads the symbols of all
    its libraries, for about a second. Here a thread does that, without the GIL. An import that threw nothing
    would make this needless.
    """

    def read() -> None:
        with locks.compiler, contextlib.suppress(OSError, CompileError):  # The import will say why.
            ffi = ctypes.CDLL(str(locate.tvm_ffi_dir() / "lib/libtvm_ffi.so"), os.RTLD_GLOBAL)
            folder = locate.package_dirs("tvm")[0] / "lib"
            ctypes.CDLL(str(folder / "libtvm_runtime.so"), os.RTLD_GLOBAL)
            ctypes.CDLL(str(folder / "libtvm_compiler.so"))  # Else its frames would have no names.
            ffi.TVMFFIBacktrace(None, 0, None, 0)

    if "tvm" not in sys.modules and locate.package_dirs("tvm"):
        threading.Thread(target=read).start()


def with_our_preamble(source: str, headers: Sequence[str]) -> str:
    """For kernels that the rules wrote: TVM's CUDA, with our headers in place of its preamble.

    TVM always writes its preamble, which includes headers that NVRTC may lack. Of all that it
    defines, these kernels use only three short names for types.
    """
    kernels = source[source.index('extern "C" __global__') :]
    aliases = "#define uint unsigned int\n#define uchar unsigned char\n#define ushort unsigned short\n"
    includes = "".join(f'#include "{header}"\n' for header in ("prelude.cuh", "collectives.cuh", *headers))
    return f"{includes}{aliases}\n{kernels}"


def without_libcudacxx(source: str) -> str:
    """For a user's TIR, which may need any of TVM's preamble: its CUDA, less the includes of libcu++.

    torch's wheels do not bring that library. Two headers of ours have what TVM takes from it. Where the
    library is installed, its type traits take over a second to parse, so they stay only if they may be used.
    """
    source = re.sub(r"#include <cuda/std/cstdint>|using cuda::std::u?int\d+_t;", "", source)
    if not _MAY_USE_TRAITS.search(rest := _TRAITS.sub(lambda found: "\n" * found[0].count("\n"), source)):
        source = rest
    return "#include <prelude.cuh>\n" + source.replace("<cuda/std/type_traits>", '"type_traits.cuh"')


def replace_call_kernel(replacement: Callable[..., Any]) -> None:
    """Has `T.call_kernel(...)` call `replacement(the original, ...)`, from when TVM is imported.

    TVM's version compiles while the script is parsed, and needs a GPU for that. A decorator parses
    before any op is defined, so the first build would be too late to replace it. Importing TVM here
    would cost every program seconds, so an import hook waits for the one module that defines it.
    A `T.call_kernel` that left compiling until the build would make this needless.
    """

    def patch(module: ModuleType) -> None:
        original = module.call_kernel
        wrapper = functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))
        for name, loaded in list(sys.modules.items()):  # Others may have imported it by name.
            if name.startswith("tvm.") and getattr(loaded, "__dict__", {}).get("call_kernel") is original:
                vars(loaded)["call_kernel"] = wrapper

    if _CALL_KERNEL_MODULE in sys.modules:
        patch(sys.modules[_CALL_KERNEL_MODULE])
    else:
        sys.meta_path.insert(0, _AfterImport(_CALL_KERNEL_MODULE, patch))


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls `then` with one module, as soon as that has run."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then = name, then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self._name else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                self._then(module)

            spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec
