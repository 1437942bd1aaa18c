"""Compiles a CuteDSL function to an object that needs no CuteDSL to run."""

import contextlib
import copy
import functools
import inspect
import platform
import re
import tempfile
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch_tvm_ops.builder import locate, nvidia
from torch_tvm_ops.builder.paths import plain_path
from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.frontends.launch import Passed
from torch_tvm_ops.spec import dtypes
from torch_tvm_ops.spec.dtypes import DTYPES

from .layouts import Layouts
from .trace import Assumptions

_SYMBOL = "tto_cute"
_DTYPE_OF = {dtype.cute: name for name, dtype in DTYPES.items()}
_PYTHON_TYPES = {"int": "Int32", "float": "Float32", "bool": "Boolean"}  # as CuteDSL reads them
_UNANNOTATED = _PYTHON_TYPES | {"int": "Int64"}


def is_jitted(source: Any) -> bool:
    """False for a factory: a plain function, a partial or a class."""
    if inspect.isfunction(source) or inspect.ismethod(source):
        return hasattr(source, "__wrapped__") and "cutlass" in getattr(source, "__globals__", {}).get(
            "__name__", ""
        )
    return not isinstance(source, type | functools.partial)


def _annotation(parameter: inspect.Parameter) -> str:
    """The last name in it, also under `from __future__ import annotations`."""
    annotation = parameter.annotation
    text = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", str(annotation))
    return "" if annotation is parameter.empty else text.partition("[")[0].rpartition(".")[2]


def stream_parameters(
    parameters: Sequence[inspect.Parameter], passed: Sequence[Passed] | Mapping[str, Passed]
) -> list[str]:
    """Those annotated as a stream, and an unannotated `stream`, unless something else is given to them.

    An unannotated `cuda_stream` is one too, and `upstream` is not. Where arguments go by name, only the
    spelling tells them apart. Where they go in order, either is a stream if no passed value is named as
    it is, or needs its place.
    """
    streams = [p.name for p in parameters if re.search(r"stream(_t)?\b", _annotation(p), re.IGNORECASE)]
    bare = [p for p in parameters if not _annotation(p)]
    if isinstance(passed, Mapping):
        spelled = [p for p in bare if re.search(r"(?:^|_|cu|cuda)stream$", p.name, re.IGNORECASE)]
        streams += [p.name for p in spelled if p.default in (p.empty, None)]
        return [name for name in streams if name not in passed]
    operands = [value.source for value in passed]
    bare = [p for p in bare if p.name not in operands]
    streams += [p.name for p in bare if p.name == "stream"]
    for parameter in reversed([p for p in bare if "stream" in p.name.lower() and p.name not in streams]):
        others = [p for p in parameters if p.name not in streams]
        if parameter.default is parameter.empty:
            is_spare = sum(p.default is p.empty for p in others) > len(passed)
        else:
            is_spare = parameter.default is None and others.index(parameter) >= len(passed)
        if is_spare:
            streams.append(parameter.name)
    return streams


def _matched(
    parameters: Sequence[inspect.Parameter], passed: Sequence[Passed] | Mapping[str, Passed]
) -> tuple[list[tuple[inspect.Parameter, Passed]], list[str]]:
    """Each value with its parameter, and the parameters that take a stream."""
    streams = stream_parameters(parameters, passed)
    if isinstance(passed, Mapping):
        return [(p, passed[p.name]) for p in parameters if p.name in passed], streams
    open_ = [p for p in parameters if p.name not in streams]
    if not sum(p.default is p.empty for p in open_) <= len(passed) <= len(open_):
        raise CompileError(
            f"the function takes ({', '.join(p.name for p in open_)}), but would be passed "
            f"({', '.join(value.label for value in passed)}); `args` sets that list"
        )
    return list(zip(open_, passed, strict=False)), streams


def settings() -> str:
    """The CUTE_DSL_* variables that change compiled code, as CuteDSL read them when it was imported."""
    from cutlass.cutlass_dsl import CuTeDSL

    read = copy.copy(CuTeDSL._get_dsl().envar)
    read.arch = read.shared_libs = ""  # The build names its own target, and links its own runtime.
    return str(read.cache_key_str())


def call_function(
    program: Program,
    function: Any,
    passed: Sequence[Passed] | Mapping[str, Passed],
    constants: Mapping[str, Any],
) -> None:
    import cutlass
    from cutlass import cute

    parameters = list(inspect.signature(function).parameters.values())
    pairs, streams = _matched([p for p in parameters if p.name not in constants], passed)
    fixed = {p.name: constants[p.name] for p in parameters if p.name in constants}
    examples, operands, layouts = {}, [], Layouts(program.case)
    pointers = []
    for parameter, value in pairs:
        annotation = _annotation(parameter)
        if value.is_absent or (annotation == "Constexpr" and value.known is not None):
            fixed[parameter.name] = value.known
        elif value.kind == "tensor" and _takes_pointer(parameter):
            pointers.append(parameter.name)
            examples[parameter.name] = layouts.first_element(str(value.source))
            operands.append(_first_element(program, value))
        elif value.kind == "tensor" and annotation not in (*_DTYPE_OF, *_PYTHON_TYPES, "Constexpr"):
            examples[parameter.name] = layouts.tensor(str(value.source))
            operands.append(value.packed(program))
        else:
            dtype = _scalar_dtype(parameter, value)
            examples[parameter.name] = getattr(cutlass, str(DTYPES[dtype].cute))(0)
            value.converted(program, dtype)
            operands.append(value.packed(program, "float" if dtypes.is_float(dtype) else None))

    def body(*values: Any) -> None:
        *given, stream = values
        named = dict(zip(examples, given, strict=True))
        named |= {name: named[name].iterator for name in pointers}
        with _launches_on(stream):
            function(**named, **fixed, **dict.fromkeys(streams, stream))

    # CuteDSL takes the exported function's parameters from Python's, so they are spelled out.
    names = ", ".join(f"a{position}" for position in range(len(examples) + 1))
    scope: dict[str, Any] = {"body": body, "__name__": __name__}
    exec(f"def entry({names}):\n    body({names})", scope)
    _compile(program, cute.jit(preprocess=False)(scope["entry"]), list(examples.values()), layouts)
    _link_runtime(program)
    program.call(f"__tvm_ffi_{_SYMBOL}", operands)


def _takes_pointer(parameter: inspect.Parameter) -> bool:
    """Also as `Optional[cute.Pointer]` or `cute.Pointer | None`."""
    return _annotation(parameter) == "Pointer" or bool(re.search(r"\bPointer\b", str(parameter.annotation)))


def _first_element(program: Program, value: Passed) -> str:
    """A TVMFFIAny for a 0-d tensor. From a bare pointer, CuteDSL could not tell the device or its stream."""
    tensor = f".data = {value.code}, .device = tto_device(args), .dtype = {DTYPES[str(value.dtype)].dlpack}"
    tensor += ", .shape = (int64_t[]){1}, .strides = (int64_t[]){1}"
    return f"{{.type_index = kTVMFFIDLTensorPtr, .v_ptr = &(DLTensor){{{tensor}}}}}"


def _compile(program: Program, entry: Any, examples: Sequence[Any], layouts: Layouts) -> None:
    from cutlass import cute
    from cutlass.base_dsl.enums import Arch

    known = {arch.major * 10 + arch.minor for arch in Arch}
    arch = nvidia.nearest_arch(program.case.target.exact_arch, known, "CuteDSL")
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    assumptions = Assumptions()
    with tempfile.TemporaryDirectory(prefix="tto-") as folder, plain_path(Path(folder)) as plain:
        try:
            compiled = cute.compile(
                entry,
                *examples,
                stream,
                options=f"--enable-tvm-ffi --gpu-arch {arch} --keep-ptx --dump-dir {plain}",
                trace_finalize_hooks=assumptions.read,
            )
            compiled.export_to_c(
                f"{plain}/cute.o", _SYMBOL, host_cpu="x86-64" if platform.machine() == "x86_64" else None
            )
        except Exception as error:
            raise CompileError(_explain(error) + layouts.advice()) from error
        program.objects.append(Path(folder, "cute.o").read_bytes())
        program.sources += [
            path.read_text(errors="replace").rstrip("\0") for path in Path(folder).glob("*.ptx")
        ]
    layouts.check(assumptions)


def _scalar_dtype(parameter: inspect.Parameter, value: Passed) -> str:
    annotation = _annotation(parameter)
    if annotation == "Constexpr" and value.kind != "tensor":
        raise CompileError(
            f"parameter '{parameter.name}' is a Constexpr, so {value.label} must be in `specialize`, "
            "or be given to it in `constants`"
        )
    dtype = _DTYPE_OF.get(_PYTHON_TYPES.get(annotation, annotation) or _UNANNOTATED.get(value.kind, ""))
    if value.kind == "tensor" or dtype is None or (value.kind == "float" and not dtypes.is_float(dtype)):
        raise CompileError(
            f"parameter '{parameter.name}' is {annotation}, but would be passed {value.label}, a {value.kind}"
        )
    return dtype


@contextlib.contextmanager
def _launches_on(stream: Any) -> Iterator[None]:
    """While tracing: a launch with no stream gets torch's, and one with an empty grid is skipped."""
    from cutlass import Int32
    from cutlass.cutlass_dsl import cutlass as dsl
    from cutlass.cutlass_dsl import if_generate

    original = dsl.KernelLauncher.launch

    def launch(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("stream") is None and not kwargs.get("async_deps"):
            kwargs["stream"] = stream
        grid = kwargs.get("grid", ())
        sizes = [Int32(size) != 0 for size in (grid if isinstance(grid, Sequence) else [grid])]
        if sizes:
            if_generate(
                functools.reduce(lambda a, b: a & b, sizes), lambda: original(self, *args, **kwargs) and None
            )
        else:
            original(self, *args, **kwargs)

    dsl.KernelLauncher.launch = launch
    try:
        yield
    finally:
        dsl.KernelLauncher.launch = original


def _link_runtime(program: Program) -> None:
    archives = (
        root / "cu13/lib/libcuda_dialect_runtime_static.a"
        for root in locate.package_dirs("nvidia_cutlass_dsl")
    )
    archive, cudart = next(filter(Path.exists, archives), None), locate.cuda_library("libcudart.so.13")
    if archive is None or cudart is None:
        raise CompileError("CuteDSL's runtime for CUDA 13 is missing: pip install 'torch-tvm-ops[cute]'")
    program.link_flags += [str(archive), str(cudart), "-ldl"]
    program.preloads.append("cudart")


def _explain(error: BaseException) -> str:
    frames = [frame for e in (error, error.__cause__) if e for frame in traceback.extract_tb(e.__traceback__)]
    own = [
        f
        for f in frames
        if not any(p in f.filename for p in ("/cutlass/", "/torch_tvm_ops/", "<string>", "contextlib"))
    ]
    where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    uncoloured = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    return f"CuteDSL failed{where}:\n{type(error).__name__}: {uncoloured}"
