"""Compiles an op's host code, and links it with its machine code into one library."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import locate, process

FLAGS = ("-O1", "-pipe", "-fPIC", "-fvisibility=hidden")
LONG_HOST_CODE = 30_000  # A whole model's is nearly all calls, and would take seconds to optimise.
_NUMERICS = "kernels/numerics.h"
# The functions that CPU kernels call by name, such as tto_to_bfloat16, take longer to compile than most
# ops' host code, so a process does it once. The host code sees them as `static inline`, and pays only for
# those that it calls itself.
_NUMERICS_CODE = f'#include <stdint.h>\n#undef TTO_FUNCTION\n#include "{_NUMERICS}"\n'


def link(
    library: Path,
    host_code: str,
    blobs: Sequence[bytes | memoryview],
    objects: Sequence[bytes],
    flags: Sequence[str],
) -> None:
    """Writes `library`, and leaves nothing else in its folder.

    The host code embeds each blob from a file named for its position: blob0, blob1 and so on.
    """
    folder, ffi = library.parent, locate.tvm_ffi_dir()
    compiler = (*locate.cxx(), *FLAGS, "-DTTO_FUNCTION=static inline")
    compiler += (f"-I{locate.CSRC}", f"-I{ffi / 'include'}")
    if objects and _NUMERICS in host_code:
        objects = [*objects, _object(compiler, _NUMERICS_CODE)]
    parts = {f"part{i}.o": data for i, data in enumerate(objects)}
    inputs = {f"blob{i}": data for i, data in enumerate(blobs)} | parts
    if blobs or flags:  # Its object then depends on more than its text.
        inputs["host.c"], host = host_code.encode(), ["-x", "c", "host.c", "-x", "none"]
        host += ["-O0"] * (len(host_code) > LONG_HOST_CODE)
    else:
        inputs["host.o"], host = _object(compiler, host_code), ["host.o"]
    for name, data in inputs.items():
        (folder / name).write_bytes(data)
    command = [*compiler, "-shared", "-o", library.name, *host, *parts]
    command += ["-Wl,--as-needed,-Bsymbolic,-z,noexecstack", *flags, f"-L{ffi / 'lib'}", "-ltvm_ffi"]
    process.run(command, folder, "the op's host code")
    for name in inputs:
        (folder / name).unlink()


@functools.lru_cache(maxsize=512)
def _object(compiler: tuple[str, ...], code: str) -> bytes:
    """Variants of an op, and ops with arguments alike, often have the same host code."""
    with tempfile.TemporaryDirectory(prefix="tto-") as name:
        (folder := Path(name)).joinpath("host.c").write_bytes(code.encode())
        process.run([*compiler, "-x", "c", "-c", "host.c"], folder, "the op's host code")
        return (folder / "host.o").read_bytes()
