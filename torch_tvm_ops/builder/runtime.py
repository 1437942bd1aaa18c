"""Loads the C++ runtime, and hands it ops and variants.

tvm-ffi's library is loaded by path: `import tvm_ffi` takes seconds, and leaves forked children unable to use
CUDA.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.spec.schema import Schema
from torch_tvm_ops.spec.signature import Signature

from . import locate, locks, runtime_build
from .encoding import encode_signature, encode_variant
from .variant import Variant

CUDART = "libcudart.so.13"
PRELOADS = ("cudart", "tvm_cuda")

_library: ctypes.CDLL | None = None
_offered: list[Path] = []
_builder: threading.Thread | None = None

_helpers = torch.library.Library("torch_tvm_ops", "FRAGMENT")
_helpers.define("warn(str message) -> ()")
_helpers.impl("warn", lambda message: warnings.warn(message, stacklevel=3), "CPU")


def offer(library: Path) -> None:
    """A bundle's copy of this very build, which spares compiling one."""
    if library not in _offered:
        _offered.append(library)


def path() -> Path:
    if found := next((library for library in _offered if library.exists()), None):
        return found
    return runtime_build.whole()


def start_building() -> None:
    """In the background, for a caller with other work to do first. If it fails, `load` will say so."""
    global _builder

    def build() -> None:
        with contextlib.suppress(CompileError):
            path()

    if not is_loaded() and not (_builder and _builder.is_alive()):
        (_builder := threading.Thread(target=build, daemon=True)).start()


def _soonest() -> Path:
    """The core alone, if the whole is still being built in the background."""
    if _offered or not (_builder and _builder.is_alive()) or runtime_build.is_built():
        return path()
    core = runtime_build.core()
    # It has seconds to go, and the next process would start over. Exit handlers run last to first, so this
    # one comes before the one that kills compilers.
    atexit.register(_builder.join)
    return core


@functools.cache
def _node_maker() -> Any:
    """None if this torch cannot have one: see csrc/runtime/gradient.cc. If only the core is loaded, this
    waits for the whole runtime, and loads that too."""
    name = "tto_record_derived"
    return getattr(load(), name, None) or getattr(_open(path()), name, None)


def is_loaded() -> bool:
    return _library is not None


def _open(library: Path, mode: int = os.RTLD_LOCAL) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library), mode)
    except OSError as error:
        raise CompileError(f"cannot load {library}: {error}") from None


def load() -> ctypes.CDLL:
    global _library
    with locks.registration:
        if _library is None:
            _open(locate.tvm_ffi_dir() / "lib/libtvm_ffi.so", os.RTLD_GLOBAL)
            _library = _open(_soonest())
            _library.tto_last_error.restype = ctypes.c_char_p
            _call("tto_start", b"torch_tvm_ops", None)
        return _library


def _call(name: str, *args: object) -> ctypes.c_void_p:
    function = getattr(load(), name)
    function.restype = ctypes.c_void_p
    if (result := function(*args)) is None:
        raise CompileError(load().tto_last_error().decode(errors="replace"))
    return ctypes.c_void_p(result)


def find(name: str) -> int | None:
    """The address of a handle to an op in the dispatcher."""
    return _call("tto_find", name.encode()).value


def meet_python(functions: object) -> ctypes.c_void_p:
    """See csrc/runtime/direct.h."""
    return _call("tto_meet_python", functions)


@contextlib.contextmanager
def visible_allocations() -> Iterator[None]:
    """Meanwhile ops get their outputs and temporaries from `aten::empty`, which a dispatch mode can see."""
    load().tto_watch_allocations(1)
    try:
        yield
    finally:
        load().tto_watch_allocations(-1)


def preloaded(name: str) -> dict[Path, int]:
    """The libraries that one of PRELOADS stands for, in order, each with its mode for dlopen."""
    libraries = {cudart: os.RTLD_LOCAL} if (cudart := locate.cuda_library(CUDART)) else {}
    if name == "tvm_cuda":  # encodes tensor maps for native TIRx
        folder = locate.package_dirs("tvm")[0] / "lib"
        libraries[folder / "libtvm_runtime.so"] = os.RTLD_GLOBAL
        libraries[folder / "libtvm_runtime_cuda.so"] = os.RTLD_LOCAL
    return libraries


@functools.cache
def _preload(name: str) -> None:
    """Loads what a library needs and cannot name by path, since it may run on another machine."""
    for path, mode in preloaded(name).items():
        _open(path, mode)


class Voice(NamedTuple):
    """How the C++ kernel reports on an op."""

    name: str
    warns_of_copies: bool


class NativeOp:
    """A name's C++ kernels, which stay in the dispatcher for good. Use it under locks.registration."""

    def __init__(self, name: str, schema: Schema) -> None:
        self._declare(schema)
        self._current = _call("tto_register", self._op, *name.encode().split(b"::"))

    def redefine(self, schema: Schema) -> None:
        """Calls in progress end as they began. Later ones find no variant installed."""
        self._declare(schema)
        load().tto_redefine(self._current, self._op)

    def _declare(self, schema: Schema) -> None:
        self._op = _call("tto_declare", len(schema.parameters), schema.is_traced)
        self._schema = schema
        self._signatures: dict[Signature, ctypes.c_void_p] = {}
        self._installed: set[tuple[Signature, Path, torch.device, str, bool]] = set()

    def install(
        self, signature: Signature, variant: Variant, device: torch.device, copies: bool, voice: Voice
    ) -> None:
        """Unless it `copies`, it leaves a call with loose arguments to a twin of the signature."""
        if (
            installed := (signature, variant.library, device, repr(variant.facts), copies)
        ) in self._installed:
            return
        for name in variant.facts.preloads:
            _preload(name)
        description = encode_variant(variant.facts, signature, device, copies)
        _call("tto_install", self._described(signature, voice), description, bytes(variant.library))
        self._installed.add(installed)

    def derive_gradient(self, signature: Signature, description: bytes, voice: Voice) -> None:
        if (record := _node_maker()) is not None:
            _call("tto_derive_gradient", self._described(signature, voice), description, record)

    def register_gradient(self, recorder: str) -> None:
        _call("tto_register_gradient", self._op, recorder.encode())

    def _described(self, signature: Signature, voice: Voice) -> ctypes.c_void_p:
        if signature not in self._signatures:
            header = self._schema if self._schema.is_traced else signature  # A trace's may be very long.
            title, is_quiet = f"{voice.name}{header}".encode(), not voice.warns_of_copies
            self._signatures[signature] = _call(
                "tto_describe", self._op, encode_signature(signature), title, is_quiet
            )
        return self._signatures[signature]
