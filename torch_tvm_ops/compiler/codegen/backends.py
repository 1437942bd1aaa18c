"""TVM's two code generators, as functions from TIR to CUDA source and to an object file."""

import math
import platform
import struct
import tempfile
from pathlib import Path

import tvm
import tvm_ffi

from torch_tvm_ops.builder import tvm_patches
from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.spec.target import CPU, Target

from .values import extern

_INSTRUCTION_SETS: dict[str, dict[str, object]] = {
    "cpu_avx2": {"mcpu": "x86-64-v3"},
    "cpu_avx512": {"mcpu": "x86-64-v4", "mattr": ["-prefer-256-bit"]},
}


def tvm_target(target: Target) -> tvm.target.Target:
    """Generic for the CPU, so that a library runs on any machine of its kind."""
    host = tvm.target.Target("llvm")
    if not target.is_cuda:
        return tvm.target.Target("llvm", host)
    arch = {"arch": target.exact_arch, "max_shared_memory_per_block": 48 * 1024}
    return tvm.target.Target({"kind": "cuda", "max_threads_per_block": 1024, **arch}, host)


def _with_exact_doubles(module: tvm.IRModule) -> tvm.IRModule:
    """TVM's CUDA gives a float64 constant 15 decimal places, so 1e-20 would be 0. Its bits lose nothing."""

    def exact(constant: tvm.tirx.FloatImm) -> tvm.ir.Expr:
        value = constant.value
        if str(constant.ty.dtype) != "float64" or not math.isfinite(value) or float(f"{value:.15f}") == value:
            return constant
        (bits,) = struct.unpack("q", struct.pack("d", value))
        return extern("float64", "__longlong_as_double", tvm.tirx.IntImm("int64", bits))

    functions = {
        name: function.with_body(tvm_ffi.structural_map(function.body, (tvm.tirx.FloatImm, exact)))
        for name, function in module.functions.items()
    }
    return tvm.IRModule(functions, module.attrs)


def cuda_source(module: tvm.IRModule, target: Target) -> str:
    module = _with_exact_doubles(module)
    with tvm_patches.capturing_cuda() as captured, tvm_target(target) as described:
        built = tvm_ffi.get_global_func("target.build.cuda")(module, described)
    return captured[-1] if captured else str(built.inspect_source())  # With no driver, nothing is compiled.


def host_object(module: tvm.IRModule, target: Target = CPU) -> tuple[bytes, str]:
    """Machine code for this machine's kind of CPU, and its LLVM text."""
    if target != CPU and platform.machine() != "x86_64":
        raise CompileError(f"{target.arch} is for x86-64, and this machine is {platform.machine()}")
    described = tvm.target.Target({"kind": "llvm", **_INSTRUCTION_SETS.get(target.arch, {})})
    built = tvm_ffi.get_global_func("target.build.llvm")(module, described)
    with tempfile.TemporaryDirectory(prefix="tto-") as folder:
        path = Path(folder) / "host.o"
        built.write_to_file(str(path))
        return path.read_bytes(), str(built.inspect_source())
