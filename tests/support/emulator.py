"""Runs the CUDA that the schedule rules generate on CPU tensors, so that CI checks its values."""

import atexit
import functools
import re
import shutil
import tempfile
import threading
from pathlib import Path

import torch

from torch_tvm_ops.builder import linking, locate, nvidia, process
from torch_tvm_ops.builder.explanation import Action
from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.spec.target import Target

HERE = Path(__file__).parent
FLAGS = [
    "-std=c++17",
    "-O0",
    "-w",
    "-pipe",
    "-fPIC",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-fno-exceptions",
    "-fno-asynchronous-unwind-tables",
    "-fvisibility=hidden",
]
FLAGS += ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
FLAGS += [f"-I{HERE}", f"-I{locate.CSRC / 'kernels'}"]


_making_workshop = threading.Lock()  # Units are compiled side by side.


def _workshop():
    """A folder with emulator.o and a precompiled headers.h. Each takes longer to make than most kernels."""
    with _making_workshop:
        return _made_workshop()


@functools.cache
def _made_workshop():
    folder = Path(tempfile.mkdtemp(prefix="tto-emulator-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / "headers.h").write_text(
        '#include "emulator.h"\n#include "collectives.cuh"\n#include "emulated_tensor_cores.h"\n'
    )
    process.run([*locate.cxx(), *FLAGS, "-x", "c++-header", "headers.h"], folder, "the emulator")
    process.run([*locate.cxx(), *FLAGS, "-O2", "-c", HERE / "emulator.cc"], folder, "the emulator")
    return folder


def _compile(unit):
    code = unit.code.replace('#include "prelude.cuh"', "").replace("__shared__ alignas(16)", "__shared__")
    for name in sorted(set(re.findall(r"\b(tto_\w+_\d+)\(", code))):
        code += f'extern "C" void run_{name}(long g, long b, long c, void** p) {{ run_grid(Entry<{name}>::body, p, g, b, c); }}\n'
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "unit.cc").write_text(code)
        command = [*locate.cxx(), *FLAGS, "-include", _workshop() / "headers.h", "-c", "unit.cc"]
        process.run(command, Path(name), "an emulated kernel")
        return (Path(name) / "unit.o").read_bytes()


def _launch(program, image, name, launch, parameters):
    if (code := program.blobs[int(image.removeprefix("blob"))]) not in program.objects:
        program.objects.append(code)
    if (threads := (_workshop() / "emulator.o").read_bytes()) not in program.objects:
        program.objects.append(threads)
    program.actions.append(Action(f"launch {name}", list(launch.about)))
    program.declarations.append(f"void run_{name}(long, long, long, void**);")
    values = ", ".join(f"&({ctype}){{{value}}}" for ctype, value in parameters)
    program.body.append(
        f"run_{name}({launch.grid[0]}, {launch.block[0]}, {launch.cluster[0]}, (void*[]){{{values}}});"
    )


@functools.cache
def _products_with_a_dtype():
    """torch has these only for CUDA."""
    library = torch.library.Library("aten", "IMPL")
    for name in ("mm.dtype", "bmm.dtype"):
        library.impl(name, lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
    return library


def install(monkeypatch, arch="sm_90"):
    _products_with_a_dtype()
    versions = (*locate.tool_versions(), "emulated")
    monkeypatch.setattr(locate, "tool_versions", lambda: versions)
    monkeypatch.setattr(Target, "of", staticmethod(lambda device: Target(arch)))
    monkeypatch.setattr(nvidia, "compile_cubin", _compile)
    # A graph has a unit for each processor, but other tests keep those busy.
    monkeypatch.setattr(process, "processors", lambda: 1)
    # Optimising the launches' arithmetic can take a second.
    monkeypatch.setattr(linking, "FLAGS", (*linking.FLAGS, "-O0"))
    monkeypatch.setattr(Program, "launch", _launch)
