"""Builds C++ against libtorch, as a user would."""

import subprocess

from torch_tvm_ops.builder import locate, standalone

QUICKLY = {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}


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
