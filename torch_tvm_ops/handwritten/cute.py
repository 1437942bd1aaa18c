"""Compiles a CuteDSL function to an object that needs no CuteDSL to run."""

import contextlib
import functools
import inspect
import math
import platform
import tempfile
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import CompileError
from ..spec import dtypes, expr
from ..spec.case import Case
from ..spec.dtypes import DTYPES
from ..spec.expr import Apply, Expr
from ..toolchain import locate
from ..toolchain.program import Program
from .launch import Passed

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


def _is_stream(parameter: inspect.Parameter) -> bool:
    return "stream" in (_annotation(parameter) or parameter.name).lower()


def call_function(
    program: Program, function: Any, passed: Sequence[Passed], constants: Mapping[str, Any]
) -> None:
    import cutlass
    from cutlass import cute

    parameters = list(inspect.signature(function).parameters.values())
    open_ = [p for p in parameters if not _is_stream(p) and p.name not in constants]
    if not sum(p.default is p.empty for p in open_) <= len(passed) <= len(open_):
        raise CompileError(
            f"the function takes ({', '.join(p.name for p in open_)}), but would be passed "
            f"({', '.join(value.label for value in passed)}); `args` sets that list"
        )
    fixed = {p.name: constants[p.name] for p in parameters if p.name in constants}
    examples, operands, sizes = {}, [], _Sizes(program.case)
    for parameter, value in zip(open_, passed, strict=False):
        annotation = _annotation(parameter)
        if value.is_absent or (annotation == "Constexpr" and value.known is not None):
            fixed[parameter.name] = value.known
        elif value.kind == "tensor" and annotation not in (*_DTYPE_OF, *_PYTHON_TYPES, "Constexpr"):
            examples[parameter.name] = sizes.tensor(str(value.source))
            operands.append(value.packed(program))
        else:
            dtype = _scalar_dtype(parameter, value)
            examples[parameter.name] = getattr(cutlass, str(DTYPES[dtype].cute))(0)
            value.converted(program, dtype)
            operands.append(value.packed(program, "float" if dtypes.is_float(dtype) else None))
    streams = [p.name for p in parameters if _is_stream(p)]

    def body(*values: Any) -> None:
        *given, stream = values
        with _launches_on(stream):
            function(**dict(zip(examples, given, strict=True)), **fixed, **dict.fromkeys(streams, stream))

    # CuteDSL takes the exported function's parameters from Python's, so they are spelled out.
    names = ", ".join(f"a{position}" for position in range(len(examples) + 1))
    scope: dict[str, Any] = {"body": body, "__name__": __name__}
    exec(f"def entry({names}):\n    body({names})", scope)
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    options = f"--enable-tvm-ffi --gpu-arch {program.case.target.exact_arch}"
    with tempfile.TemporaryDirectory(prefix="tto-") as folder:
        try:
            entry = cute.jit(preprocess=False)(scope["entry"])
            compiled = cute.compile(
                entry, *examples.values(), stream, options=f"{options} --keep-ptx --dump-dir {folder}"
            )
            compiled.export_to_c(
                f"{folder}/cute.o", _SYMBOL, host_cpu="x86-64" if platform.machine() == "x86_64" else None
            )
        except Exception as error:
            raise CompileError(_explain(error)) from error
        program.objects.append(Path(folder, "cute.o").read_bytes())
        program.sources += [
            path.read_text(errors="replace").rstrip("\0") for path in Path(folder).glob("*.ptx")
        ]
    _link_runtime(program)
    program.call(f"__tvm_ffi_{_SYMBOL}", operands)


def _scalar_dtype(parameter: inspect.Parameter, value: Passed) -> str:
    annotation = _annotation(parameter)
    if annotation == "Constexpr" and value.kind != "tensor":
        raise CompileError(
            f"parameter '{parameter.name}' is a Constexpr, so {value.label} must be in `specialize`"
        )
    dtype = _DTYPE_OF.get(_PYTHON_TYPES.get(annotation, annotation) or _UNANNOTATED.get(value.kind, ""))
    if value.kind == "tensor" or dtype is None or (value.kind == "float" and not dtypes.is_float(dtype)):
        raise CompileError(
            f"parameter '{parameter.name}' is {annotation}, but would be passed {value.label}, a {value.kind}"
        )
    return dtype


class _Sizes:
    """Dynamic sizes and strides, each with the divisibility that the call is known to have."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._symbols: dict[Expr, Any] = {}

    def tensor(self, name: str) -> Any:
        import cutlass
        from cutlass import cute

        case = self._case
        declared, dtype = case.signature.tensors[name], DTYPES[case.dtype(name)]
        if dtype.cute is None:
            raise CompileError(f"CuteDSL has no type for {dtype.name}, the dtype of '{name}'")
        element, lanes = getattr(cutlass, dtype.cute), 16 // dtype.size
        last = len(declared.shape) - 1
        shape = tuple(
            self._size(size, lanes if axis == last else 1) for axis, size in enumerate(declared.shape)
        )
        if not declared.strided:
            order = tuple(reversed(range(len(shape))))
            return cute.runtime.make_fake_compact_tensor(element, shape, stride_order=order, assumed_align=16)
        strides = tuple(
            1
            if case.holds(expr.apply("==", stride, 1))
            else cute.sym_int64(divisibility=self._divisor(stride, lanes))
            for stride in case.signature.strides(name)
        )
        alignment = 16 if self._divisor(expr.address_symbol(name), 16) > 1 else dtype.size
        return cute.runtime.make_fake_tensor(element, shape, strides, assumed_align=alignment)

    def _size(self, size: Expr, lanes: int) -> Any:
        from cutlass import cute

        if isinstance(size := self._case.fold(size), int):
            return size
        if size not in self._symbols:
            self._case.require(expr.apply("<", size, 2**31), "CuteDSL's sizes have 32 bits")
            tensors = self._case.signature.tensors
            widths = [
                16 // DTYPES[self._case.dtype(n)].size for n, t in tensors.items() if t.shape[-1:] == (size,)
            ]
            self._symbols[size] = cute.sym_int32(divisibility=self._divisor(size, max([lanes, *widths])))
        return self._symbols[size]

    def _divisor(self, value: Expr, wanted: int) -> int:
        promised = math.lcm(*(_promised(condition, value) for condition in self._case.signature.requires))
        if promised % wanted and self._case.holds(expr.apply("==", expr.apply("%", value, wanted), 0)):
            return math.lcm(promised, wanted)
        return promised


def _promised(condition: Expr, value: Expr) -> int:
    match condition:
        case Apply("and", parts):
            return math.lcm(*(_promised(part, value) for part in parts))
        case Apply("==", (Apply("%", (subject, int(divisor))), 0)) if subject == value:
            return abs(divisor)
    return 1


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
    return f"CuteDSL failed{where}:\n{type(error).__name__}: {error}"
