"""Keeps a host function's work on torch's current stream, or else refuses the call.

csrc/kernels/default_stream.cuh redirects launches and the usual calls of CUDA's runtime. A function that
reaches the default stream in another way is right only while that is torch's current stream too.
"""

import re

from torch_tvm_ops.builder.program import Program, c_string
from torch_tvm_ops.errors import DefinitionError

from . import elf, outline

_TAKES_NO_STREAM = r"cu(?:da)?Mem(?:cpy|set)(?!\w*Async)\w*"
# A library's new handle is on the default stream until it is given another.
_HANDLES = {
    r"cublasCreate\w*": "cublasSetStream",
    r"cudnnCreate": "cudnnSetStream",
    r"cufft(?:Plan\w+|Create)": "cufftSetStream",
    r"curandCreateGenerator": "curandSetStream",
    r"cusolverDnCreate": "cusolverDnSetStream",
    r"cusparseCreate": "cusparseSetStream",
}


def check_flags(flags: tuple[str, ...]) -> None:
    if re.search(r"default-stream[= ]per-thread|PER_THREAD_DEFAULT_STREAM", " ".join(flags)):
        raise DefinitionError(
            "flags asks for a per-thread default stream, but an op uses torch's current one; leave that out"
        )


def keep_on_current(program: Program, binary: bytes, code: str, file: str) -> None:
    """`binary` is the object that was compiled from `code`."""
    symbols = {symbol.name for symbol in elf.symbols(binary) if symbol.name.startswith(("cu", "__wrap_"))}
    wrapped = {name.removeprefix("__wrap_") for name in symbols if name.startswith("__wrap_")}
    program.link_flags += [f"-Wl,--wrap={name}" for name in sorted(wrapped)]
    for name in sorted(symbols - wrapped):
        if (advice := _advice(name, symbols)) is None:
            continue
        name = name.removesuffix("_v2")
        where = _where(name, code, file)
        message = (
            f"{name}, at {where}, may work on CUDA's default stream, but this call is on another stream or "
            f"in a graph capture. Call the op on the default stream, or {advice}"
        )
        program.include("tvm/ffi/extra/c_env_api.h")
        program.body.append(
            "if (TVMFFIEnvGetStream(kDLCUDA, tto_device(args).device_id)) "
            f'return tto_fail("RuntimeError", {c_string(message)});'
        )
        return


def _where(name: str, code: str, file: str) -> str:
    """The first line that uses a function, which cuBLAS also lets one spell with `_v2`."""
    if (use := re.search(rf"\b{name}(?:_v2)?\b", outline.bare(code))) is None:
        return "a header"
    line = code.count("\n", 0, use.start()) + 1
    return f"{file}:{line}"


def _advice(name: str, symbols: set[str]) -> str | None:
    """None for a function that needs none."""
    if re.fullmatch(_TAKES_NO_STREAM, name):
        return "use its Async form"
    for pattern, setter in _HANDLES.items():
        if re.fullmatch(pattern, name) and not any(other.startswith(setter) for other in symbols):
            return f"give the handle torch's current stream with {setter}"
    return None
