"""Builds C++ against libtorch, as a user would."""

import os
import subprocess
from pathlib import Path

import torch

from torch_tvm_ops.builder import locate, standalone

QUICKLY = {"aot_inductor.compile_wrapper_opt_level": "O0"}


def offer_cuda(monkeypatch, folder):
    """AOTInductor needs a toolkit's headers and libcuda.so, and finds them only where they usually are."""
    torch.cuda.init()
    mapped = Path("/proc/self/maps").read_text().split()
    (folder / "libcuda.so").symlink_to(next(word for word in mapped if "/libcuda.so" in word))
    headers = [each for each in locate.cuda_includes() if (each / "crt/host_defines.h").exists()]
    for variable, folders in (("CPATH", headers[-1:]), ("LIBRARY_PATH", [folder])):
        for each in folders:
            monkeypatch.setenv(variable, str(each), prepend=os.pathsep)


def build(source, output, *flags):
    root = locate.torch_dir()
    command = [*locate.cxx(), *locate.torch_flags(), source, "-o", output, *flags]
    command += [
        f"-I{standalone.INCLUDE}",
        "-isystem",
        root / "include",
        f"-L{root / 'lib'}",
        "-Wall",
        "-Werror",
    ]
    command += [f"-Wl,-rpath,{root / 'lib'},--no-as-needed,--allow-shlib-undefined"]
    command += ["-ltorch", "-ltorch_cpu", "-lc10", "-ldl"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return output
