"""Compiles a source that was written as a torch extension, with as few of torch's headers as it needs.

<torch/extension.h> takes nvcc minutes, and brings in Python. So what binds to Python or registers
operators is cut out, and the rest is tried with one set of headers after another:

    NONE     a kernel that names nothing of torch's, once its launchers are cut too. NVRTC can build it
    SCALARS  such a kernel with c10::Half and the like
    TENSORS  at::Tensor, and the operators that the source names
    ALL      <torch/all.h>
"""

import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torch_tvm_ops.builder import cache, locate, nvidia
from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.errors import CompileError, DefinitionError
from torch_tvm_ops.spec.fingerprint import digest

from . import outline
from .source import Source

Headers = enum.IntEnum("Headers", ["NONE", "SCALARS", "TENSORS", "ALL"])

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\s*["<]([^">\n]+)[">]', re.MULTILINE)
_TORCHS_HEADER = re.compile(r"(?:torch|ATen|c10|THC|pybind11)/|Python\.h")
_TORCHS_NAME = re.compile(r"(?<!\w)(?:(?:torch|at|c10)::|(?:TORCH|AT|C10)_[A-Z]|CUDA_KERNEL_ASSERT)")
_USING = r"\busing\s+namespace\s+(?:torch|at|c10)\b"
_BINDING = re.compile(r"PYBIND11_MODULE|TORCH_LIBRARY|RegisterOperators|PyInit_|namespace\s+py\s*=")
_PYTHON = re.compile(r"\b(?:py|pybind11)::|\bPy(?:Object|ModuleDef|MethodDef)\b")
_HOST_ONLY = re.compile(
    rf"\b(?:torch|at)::(?:Tensor(?:Options|List)?\b|cuda::get)|<<<|{_USING}|"
    r"\b(?:TORCH_CHECK|AT_DISPATCH|AT_ERROR|AT_CUDA_CHECK|C10_CUDA_)"
)
_DEVICE = re.compile(r"__(?:global|device|constant)__|\b(?:C10|CUTE|CUTLASS)_(?:HOST_)?DEVICE\b")
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(?:\\\n|[^\n])*", re.MULTILINE)
_NEEDS_ALL = re.compile(
    r"\btorch::(?:nn|autograd|jit|tensor|indexing|fft|special|NoGradGuard)\b|requires_grad\((?!false)\w"
)
_CUDA = re.compile(
    r"__global__|__device__|<<<|\bTensorView\b|\bthrust::|\bcub::|::cuda::|"
    r"\bcu(?:da|blas|dnn|fft|rand|solver|sparse)[A-Z]"
)

_FOR_PYTHON = ("torch/extension.h", "torch/python.h", "Python.h", "torch/csrc/utils/pybind.h")
_UMBRELLAS = (
    "torch/all.h", "torch/torch.h", "torch/types.h", "torch/script.h", "torch/library.h", "torch/cuda.h",
    "ATen/ATen.h", "ATen/Functions.h", "ATen/NativeFunctions.h",
)  # fmt: skip
_FOR_LAUNCHERS = (
    "ATen/Dispatch.h", "ATen/Tensor.h", "ATen/core/Tensor.h", "ATen/cuda/CUDAContext.h",
    "ATen/cuda/Exceptions.h", "c10/cuda/CUDAException.h", "c10/cuda/CUDAGuard.h", "c10/cuda/CUDAStream.h",
)  # fmt: skip
_HOST_LIBRARY = (
    "vector",
    "iostream",
    "string",
    "sstream",
    "stdexcept",
    "tuple",
    "optional",
    "algorithm",
    "map",
)
# torch's own builds set these, and code that mixes c10::Half with numbers is ambiguous without them.
_HALF_MACROS = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
_TYPES = {
    "float16": "c10::Half",
    "bfloat16": "c10::BFloat16",
    "complex64": "c10::complex<float>",
    "complex128": "c10::complex<double>",
    **{f"float8_{form}": f"c10::Float8_{form}" for form in ("e5m2", "e4m3fn", "e5m2fnuz", "e4m3fnuz")},
}


def is_extension(source: Source) -> bool:
    """`load_inline` includes torch's headers itself, so a source need not."""
    texts = [
        text for text in source.texts().values() if re.search(r"torch|ATen|at::|c10|THC|Python|pybind", text)
    ]
    names_torch = any(re.search(rf"\b(?:torch|at|c10)::|{_USING}", outline.bare(text)) for text in texts)
    return names_torch or any(_TORCHS_HEADER.match(name) for text in texts for name in _INCLUDE.findall(text))


class Extension:
    def __init__(self, source: Source, entry: str) -> None:
        self._entry = entry
        self.source = replace(source, code=_unbound(source, entry))

    def _everything(self, code: str | None = None) -> str:
        """The source and the user's headers, bare, but with their #include lines."""
        texts = replace(self.source, code=code or self.source.code).texts().values()
        includes = "".join(f"\n#include <{name}>" for text in texts for name in _INCLUDE.findall(text))
        return "\n".join(map(outline.bare, texts)) + includes

    @property
    def has_cuda(self) -> bool:
        return _CUDA.search(text := self._everything()) is not None or any(
            re.search(r"(?:^|/)cu(?:da|b|tlass|te)", name) for name in _INCLUDE.findall(text)
        )

    @property
    def reads_memory(self) -> bool:
        """Or else it only calls operators, and does not mind where the tensors are."""
        return re.search(r"data_ptr|accessor|\.data\s*<", self._everything()) is not None

    def cubin(self, program: Program, names: Mapping[str, Any], ending: str) -> bytes:
        """Machine code for its kernels, which is tied to no torch."""
        code = outline.without(self.source.code, self._launchers())
        text = _DEFINE.sub("", self._everything(code))
        included = [name for name in _INCLUDE.findall(text) if _TORCHS_HEADER.match(name)]
        needs_torch = (
            _TORCHS_NAME.search(text + self._entry)
            or any(name not in (*_python_headers(text), *_UMBRELLAS, *_FOR_LAUNCHERS) for name in included)
            or any(value in self._types() for value in names.values())
        )
        unused = () if "std::" in text else _HOST_LIBRARY
        plain = _INCLUDE.sub(lambda line: "" if line[1] in (*included, *unused) else line[0], code)
        attempts = [(Headers.NONE, plain)] * (not needs_torch)
        attempts += [(Headers.SCALARS, code)] * (not _HOST_ONLY.search(text))
        attempts += self._whole_attempts()
        return self._first(program, attempts, names, "parameters.cuh", ending, nvidia.compile_cubin)

    def _launchers(self) -> list[outline.Item]:
        """What only the host can run. If a kernel turns out to need one, a later attempt has them all."""
        text = self._everything()
        words = [m[1] for m in _DEFINE.finditer(text) if _HOST_ONLY.search(m[0]) and not _DEVICE.search(m[0])]
        words += ["Tensor"] * bool(re.search(rf"{_USING}|\busing\b[^;]*\b(?:torch|at)::Tensor\b", text))
        host_only = re.compile("|".join([_HOST_ONLY.pattern, *(rf"\b{word}\b" for word in words)]))
        found = outline.items(self.source.code)
        return [item for item in found if host_only.search(item.text) and not _DEVICE.search(item.text)]

    def host_object(self, program: Program, names: Mapping[str, Any], header: str, ending: str) -> bytes:
        """Host and device code, which ties the program to this torch."""
        has_cuda = self.has_cuda
        if has_cuda and torch.version.cuda is None:
            raise CompileError(
                "a host function with torch's headers is built against the torch in use, and "
                f"{torch.__version__} has no CUDA. Build under a CUDA build of torch, which needs no GPU, or "
                "give `grid` and `block` to build the __global__ kernel alone"
            )
        program.torch = locate.torch_build()
        program.notes.append(f"It runs only under torch {program.torch}, whose C++ its host function uses.")
        libraries = ("c10", "torch_cpu", *("c10_cuda", "torch_cuda") * has_cuda)
        program.link_flags += [f"-L{locate.torch_dir() / 'lib'}", *(f"-l{name}" for name in libraries)]
        compiler = nvidia.compile_object if has_cuda else nvidia.compile_plain_object
        return self._first(program, self._whole_attempts(), names, header, ending, compiler)

    def _whole_attempts(self) -> list[tuple[Headers, str]]:
        text = self._everything()
        others = set(_INCLUDE.findall(text)) - {*_FOR_PYTHON, *_UMBRELLAS}
        needs_all = _NEEDS_ALL.search(text) or any(name.startswith("torch/") for name in others)
        return [(headers, self.source.code) for headers in (Headers.TENSORS, Headers.ALL)[bool(needs_all) :]]

    def _types(self) -> Mapping[str, str]:
        """A template for AT_DISPATCH was written for torch's types, and any other for CUDA's."""
        return _TYPES if re.search(r"DISPATCH|\bscalar_t\b", self._everything()) else {}

    def _first(
        self, program: Program, attempts: list[tuple[Headers, str]], names: Mapping[str, Any], header: str,
        ending: str, compiler: Callable[[nvidia.Unit], bytes],
    ) -> bytes:  # fmt: skip
        """What the first attempt to compile gives. All the variants that have the same text share it."""
        units = [
            (headers, self._unit(program, headers, code, names, header, ending, compiler))
            for headers, code in attempts
        ]

        def build(folder: Path) -> dict[str, Any]:
            for place, (headers, unit) in enumerate(units):
                try:
                    (folder / "code").write_bytes(compiler(unit))
                    return {"attempt": place}
                except CompileError as error:
                    if not self._may_lack_headers(headers, str(error)):
                        raise
            raise AssertionError("the last attempt has every header")

        key = digest(locate.tool_versions(), locate.torch_build(), repr(units), self.source.headers())
        entry = cache.obtain(key, build)
        program.sources.append(units[entry.facts["attempt"]][1].code)
        return (entry.folder / "code").read_bytes()

    def _may_lack_headers(self, headers: Headers, log: str) -> bool:
        """Not if the first error is plainly the user's own, which should not take minutes to hear of."""
        if headers in (Headers.NONE, Headers.ALL):
            return headers == Headers.NONE and locate.nvcc() is not None
        text, error = self._everything(), next(iter(re.findall(r"\berror\b.*", log)), "")
        unknown = re.search(r"""identifier "([a-z]\w*)" is undefined|.([a-z]\w*). was not declared""", error)
        if unknown and not re.search(_USING, text):
            name = unknown[1] or unknown[2]
            return name in ("torch", "at", "c10") or len(re.findall(rf"\b{name}\b", text)) > 1
        return bool(error) and not re.search(r"expected (?:a )?.[;)}].|No such file", error)

    def _unit(
        self, program: Program, headers: Headers, code: str, names: Mapping[str, Any], header: str,
        ending: str, compiler: Callable[[nvidia.Unit], bytes],
    ) -> nvidia.Unit:  # fmt: skip
        # A string is named for its op, which would keep the ops of one source from sharing a build.
        file = "<source>" if self.source.file.startswith("<") else self.source.file
        source, arch = replace(self.source, code=code, file=file), program.case.target.exact_arch
        if headers == Headers.NONE:
            return source.compilable(arch, names, ["standard.cuh", header], ending)
        text, root = self._everything(code), locate.torch_dir() / "include"
        emptied = [*_python_headers(text), *_UMBRELLAS * (headers < Headers.ALL)]
        emptied += _FOR_LAUNCHERS * (headers == Headers.SCALARS)
        includes = {
            Headers.SCALARS: [],
            Headers.TENSORS: ["torch_tensors.h", *_operator_headers(text, root)],
            Headers.ALL: ["torch/all.h"],
        }[headers]
        is_cuda = compiler is not nvidia.compile_plain_object
        includes = [*includes, "torch_scalars.h", header]
        unit = source.compilable(arch if is_cuda else "cpu", names, includes, ending, self._types(), is_cuda)
        standard, abi = locate.torch_flags()
        flags = [standard] * (not any("std=" in flag for flag in source.flags))
        flags += [abi, "-DTORCH_EXTENSION_NAME=extension", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
        macros = (f"__CUDA_NO_{name}__" for name in _HALF_MACROS)
        flags += [f"-D{macro}" for macro in macros if macro not in " ".join(source.flags)]
        folders = (root, root / "torch/csrc/api/include", *(locate.wheel_includes() if is_cuda else ()))
        return replace(unit, flags=(*flags, *source.flags), system_dirs=folders, emptied=emptied)


def _unbound(source: Source, entry: str) -> str:
    """The code without what binds it to Python or registers it with torch."""
    found = list(outline.items(source.code))
    dropped = [item for item in found if _BINDING.search(item.head) or _PYTHON.search(item.text)]
    rest = "\n".join([entry, *(item.text for item in found if item not in dropped and item.has_body)])
    for item in dropped:
        name = (item.function or "").rpartition("::")[2]
        if item.has_body and name and not _BINDING.search(item.head) and re.search(rf"\b{name}\b", rest):
            line = item.line + item.text.count("\n", 0, next(_PYTHON.finditer(item.text)).start())
            raise DefinitionError(
                f"{source.file}:{line}: {name} uses Python, which is not there when an op runs. "
                "Take that out, or have `entry` name a function on tensors and numbers alone"
            )
    return outline.without(source.code, dropped)


def _python_headers(text: str) -> list[str]:
    return [
        *_FOR_PYTHON,
        *(name for name in _INCLUDE.findall(text) if re.fullmatch(r"pybind11/\w+\.h", name)),
    ]


def _operator_headers(text: str, root: Path) -> list[str]:
    """One for each function that is called and has an operator's name, as `empty` and `sum_out` do."""
    called = re.findall(r"(?<![\w.>])(\w+?)(?:_outf?|_symint|_)?\s*\(", text)
    headers = (f"ATen/ops/{name}.h" for name in sorted(set(called)))
    return [header for header in headers if (root / header).is_file()]
