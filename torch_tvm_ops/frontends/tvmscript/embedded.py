"""`T.call_kernel`: a CUDA or Triton kernel launched from TVMScript.

TVM's own version compiles while the script is parsed, needs a GPU for that, and checks no
argument, so this one replaces it (builder/tvm_patches.py). It only records the kernel, under a name
made from its content, for the build to compile.
Under a plain `tvm.compile` that name is a packed function that does what TVM's version would.
"""

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch_tvm_ops.builder import tvm_patches
from torch_tvm_ops.builder.program import Launch, Program
from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.frontends.cuda import cuda_kernels
from torch_tvm_ops.frontends.cuda.classification import is_extension
from torch_tvm_ops.frontends.cuda.extension import Extension
from torch_tvm_ops.frontends.cuda.source import Source
from torch_tvm_ops.frontends.launch import Passed
from torch_tvm_ops.frontends.triton import compile_options, triton_kernels
from torch_tvm_ops.frontends.triton.decorators import Decorated, is_kernel
from torch_tvm_ops.spec.fingerprint import digest

_PREFIX = "tto.kernel."


@dataclass(frozen=True)
class _Triton:
    kernel: Any
    constants: dict[str, Any]
    options: dict[str, Any]
    environment: dict[str, Any] = field(default_factory=compile_options.environment)

    def launch(self, program: Program, values: Sequence[Passed], grid: Sequence[str]) -> None:
        now = compile_options.environment()  # The cache key has the one from when the script was parsed.
        for knob in now | self.environment:
            if now.get(knob) != self.environment.get(knob):
                raise CompileError(f"{knob} has changed since the script was parsed; parse it again")
        names = [name for name in self.kernel.arg_names if name not in self.constants]
        passed = dict(zip(names, values, strict=True))
        triton_kernels.launch_kernel(program, self.kernel, passed, self.constants, self.options, grid)


@dataclass(frozen=True)
class _Site:
    kernel: Source | _Triton
    options: dict[str, Any]
    arguments: tuple[tuple[str | None, bool, int | None], ...]  # dtype, alignment and known value
    grid_rank: int


_sites: dict[str, _Site] = {}


def is_marker(name: str) -> bool:
    return name.startswith(_PREFIX)


def launch(program: Program, name: str, passed: Sequence[Passed]) -> None:
    if name not in _sites:
        raise CompileError("the script's T.call_kernel was parsed in another process; parse it again")
    site = _sites[name]
    pairs = zip(passed, site.arguments, strict=False)
    values = [
        replace(p, dtype=dtype, is_aligned=aligned, known=known) for p, (dtype, aligned, known) in pairs
    ]
    sizes = [value.code for value in passed[len(values) :]]
    grid, block = sizes[: site.grid_rank], sizes[site.grid_rank :]
    if isinstance(site.kernel, Source):
        source, entry = site.kernel, site.options["kernel_name"]
        extension = Extension(source, entry) if is_extension(source) else None
        cuda_kernels.launch_kernel(program, source, extension, entry, {}, Launch(grid, block), values)
    else:
        site.kernel.launch(program, values, grid)


def _describe(value: Any) -> tuple[str | None, bool, int | None]:
    from tvm import ir, tirx

    if not isinstance(value.ty, ir.PointerType):
        return None, False, value.value if isinstance(value, tirx.IntImm) else None
    element = str(getattr(value.ty.element_type, "dtype", "")) or None
    is_start = isinstance(value, ir.Call) and str(value.op.name).endswith("buffer_data")
    return element, is_start and not value.args[0].ty.strides, None


def _bind_triton(source: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[_Triton, list[Any]]:
    """Binds the arguments as Triton's launcher does. Also returns those that are passed at run time."""
    from tvm import ir, tirx

    kernel = Decorated(source).kernel
    options = {name: value for name, value in kwargs.items() if name in compile_options.option_names()}
    named = {n: value for n, value in kwargs.items() if n in kernel.arg_names or n not in options}
    try:
        bound = kernel.signature.bind(*args, **named)
    except TypeError as error:
        raise ValueError(f"{kernel.__name__} takes ({', '.join(kernel.arg_names)}): {error}") from None
    bound.apply_defaults()
    constants, values = {}, []
    for parameter, value in zip(kernel.params, bound.arguments.values(), strict=True):
        is_number = isinstance(value, tirx.IntImm | tirx.FloatImm)
        if value is not None and not parameter.is_constexpr:
            values.append(value)
        elif isinstance(value, ir.Expr) and not is_number:
            raise ValueError(f"{parameter.name!r} is a tl.constexpr, but {value} is not a constant")
        else:
            constants[parameter.name] = value.value if is_number else value
    return _Triton(kernel, constants, options), values


def _call_kernel(original: Any, kernel: Any, launch_args: Any, *args: Any, **kwargs: Any) -> Any:
    import tvm_ffi
    from tvm import ir, tirx

    options = dict(kwargs)
    values = list(args)
    recorded: Source | _Triton
    content: Any
    if isinstance(kernel, str | Path):
        cuda_kernels.check_entry(kwargs.get("kernel_name"))
        is_file = "\n" not in str(kernel) and len(str(kernel)) < 256 and Path(kernel).is_file()
        source = Source(str(kernel))
        if is_file:
            source = Source(
                Path(kernel).read_text("utf-8-sig"), str(kernel), (), (Path(kernel).resolve().parent,)
            )
        grid, block = launch_args
        recorded, content = source, (source, source.headers())
    elif is_kernel(kernel) and Decorated(kernel).is_plain:
        recorded, values = _bind_triton(kernel, args, kwargs)
        grid, block, options = launch_args, (), {}
        content = (compile_options.cache_key(recorded.kernel, recorded.options), recorded.constants)
    else:
        raise ValueError(
            "T.call_kernel takes CUDA source, or a @triton.jit kernel with no autotuner or heuristics"
        )
    values = [value.data if tirx.buffer.is_buffer_var(value) else value for value in values]
    values = [value if isinstance(value, ir.Expr) else tirx.const(value) for value in values]
    site = _Site(recorded, options, tuple(map(_describe, values)), len(grid))
    name = _PREFIX + digest(content, options, site.arguments, site.grid_rank)
    _sites[name] = site

    @functools.cache
    def stock() -> Any:
        builder = sys.modules[original.__module__]
        if not isinstance(recorded, Source):
            raise RuntimeError("a Triton kernel in T.call_kernel runs only through torch_tvm_ops.tvm_op")
        symbol, module, _ = builder.SourceKernel(recorded.code).compile_to_device_module(
            launch_args, *args, **kwargs
        )
        return module[symbol]

    tvm_ffi.register_global_func(name, lambda *given: stock()(*given), override=True)
    return tirx.call_packed(name, *values, *grid, *block)


def install() -> None:
    tvm_patches.replace_call_kernel(_call_kernel)
