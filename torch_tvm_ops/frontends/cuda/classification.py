"""Reads from a source's text what it uses of torch, and so which of torch's headers it may build with.

    NONE     a kernel that names nothing of torch's, once its launchers are cut. NVRTC can build it
    SCALARS  such a kernel with c10::Half and the like
    TENSORS  at::Tensor, and the operators that the source names
    ALL      <torch/all.h>

No macro is expanded, so each is a guess, which extension.py has the compiler confirm. Above each pattern
is a sample of what it matches.
"""

import enum
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch_tvm_ops.errors import DefinitionError

from . import outline
from .source import INCLUDE, Source

Headers = enum.IntEnum("Headers", ["NONE", "SCALARS", "TENSORS", "ALL"])

# torch, even in a comment. A file with no match is not worth reading closely.
_MENTIONS_TORCH = re.compile(r"torch|ATen|at::|c10|THC|Python|pybind")
# ATen/cuda/CUDAContext.h
_TORCHS_HEADER = re.compile(r"(?:torch|ATen|c10|THC|pybind11)/|Python\.h")
# cuda_runtime.h, cub/cub.cuh
_CUDAS_HEADER = re.compile(r"(?:^|/)cu(?:da|b|tlass|te)")
# pybind11/stl.h
_PYBINDS_HEADER = re.compile(r"pybind11/\w+\.h")
# using namespace at
USING_TORCH = re.compile(r"\busing\s+namespace\s+(?:torch|at|c10)\b")
# torch::empty, using namespace at
_TORCHS_NAMESPACE = re.compile(rf"\b(?:torch|at|c10)::|{USING_TORCH.pattern}")
# c10::Half, C10_WARP_SIZE
_TORCHS_NAME = re.compile(r"(?<!\w)(?:(?:torch|at|c10)::|(?:TORCH|AT|C10)_[A-Z]|CUDA_KERNEL_ASSERT)")
# using torch::Tensor, after which a plain `Tensor` is torch's
_USING_TENSOR = re.compile(rf"{USING_TORCH.pattern}|\busing\b[^;]*\b(?:torch|at)::Tensor\b")
# PYBIND11_MODULE(name, m)
_BINDING = re.compile(r"PYBIND11_MODULE|TORCH_LIBRARY|RegisterOperators|PyInit_|namespace\s+py\s*=")
# py::print, PyObject
_PYTHON = re.compile(r"\b(?:py|pybind11)::|\bPy(?:Object|ModuleDef|MethodDef)\b")
# at::Tensor, kernel<<<grid, block>>>, TORCH_CHECK
_HOST_ONLY = re.compile(
    rf"\b(?:torch|at)::(?:Tensor(?:Options|List)?\b|cuda::get)|<<<|{USING_TORCH.pattern}|"
    r"\b(?:TORCH_CHECK|AT_DISPATCH|AT_ERROR|AT_CUDA_CHECK|C10_CUDA_)"
)
# __device__, C10_HOST_DEVICE
_DEVICE = re.compile(r"__(?:global|device|constant)__|\b(?:C10|CUTE|CUTLASS)_(?:HOST_)?DEVICE\b")
# #define CHECK(x) TORCH_CHECK(x.is_cuda()), with CHECK as its group
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(?:\\\n|[^\n])*", re.MULTILINE)
# torch::autograd::Function, requires_grad(true)
_NEEDS_ALL = re.compile(
    r"\btorch::(?:nn|autograd|jit|tensor|indexing|fft|special|NoGradGuard)\b|requires_grad\((?!false)\w"
)
# __global__, cudaMemset, cublasSgemm
_CUDA = re.compile(
    r"__global__|__device__|<<<|\bTensorView\b|\bthrust::|\bcub::|::cuda::|"
    r"\bcu(?:da|blas|dnn|fft|rand|solver|sparse)[A-Z]"
)
# x.data_ptr<float>(), x.accessor<float, 2>()
_READS_MEMORY = re.compile(r"data_ptr|accessor|\.data\s*<")
# AT_DISPATCH_FLOATING_TYPES, scalar_t
_DISPATCHES = re.compile(r"DISPATCH|\bscalar_t\b")
# at::sum_out(, with sum as its group. A method, as in x.sum(, needs no header.
_CALLED = re.compile(r"(?<![\w.>])(\w+?)(?:_outf?|_symint|_)?\s*\(")

# These bring in Python, so every attempt empties them.
_PYTHON_HEADERS = ("torch/extension.h", "torch/python.h", "Python.h", "torch/csrc/utils/pybind.h")
# These bring in every operator, so only ALL has them.
_UMBRELLA_HEADERS = (
    "torch/all.h", "torch/torch.h", "torch/types.h", "torch/script.h", "torch/library.h", "torch/cuda.h",
    "ATen/ATen.h", "ATen/Functions.h", "ATen/NativeFunctions.h",
)  # fmt: skip
# A kernel has no use for these once its launchers are cut.
_LAUNCHER_HEADERS = (
    "ATen/Dispatch.h", "ATen/Tensor.h", "ATen/core/Tensor.h", "ATen/cuda/CUDAContext.h",
    "ATen/cuda/Exceptions.h", "c10/cuda/CUDAException.h", "c10/cuda/CUDAGuard.h", "c10/cuda/CUDAStream.h",
)  # fmt: skip
# NVRTC lacks these, so they go too if what is left names nothing in std::.
_STANDARD_HEADERS = (
    "vector", "iostream", "string", "sstream", "stdexcept", "tuple", "optional", "algorithm", "map",
)  # fmt: skip
# The dtypes for which AT_DISPATCH gives a template another type than CUDA's.
_TORCHS_TYPES = {
    "float16": "c10::Half",
    "bfloat16": "c10::BFloat16",
    "complex64": "c10::complex<float>",
    "complex128": "c10::complex<double>",
    **{f"float8_{form}": f"c10::Float8_{form}" for form in ("e5m2", "e4m3fn", "e5m2fnuz", "e4m3fnuz")},
}


class Attempt(NamedTuple):
    """One way to compile a source."""

    headers: Headers
    code: str  # the source's own, less what this attempt cuts


def is_extension(source: Source) -> bool:
    """`load_inline` includes torch's headers itself, so a source need not."""
    texts = [text for text in source.texts().values() if _MENTIONS_TORCH.search(text)]
    names_torch = any(_TORCHS_NAMESPACE.search(outline.bare(text)) for text in texts)
    return names_torch or any(_TORCHS_HEADER.match(name) for text in texts for name in INCLUDE.findall(text))


def searchable_text(source: Source) -> str:
    """The source and the user's headers, bare, but with their #include lines."""
    texts = source.texts().values()
    includes = "".join(f"\n#include <{name}>" for text in texts for name in INCLUDE.findall(text))
    return "\n".join(map(outline.bare, texts)) + includes


def has_cuda(source: Source) -> bool:
    text = searchable_text(source)
    return _CUDA.search(text) is not None or any(map(_CUDAS_HEADER.search, INCLUDE.findall(text)))


def reads_memory(source: Source) -> bool:
    """Or else it only calls operators, and does not mind where the tensors are."""
    return _READS_MEMORY.search(searchable_text(source)) is not None


def torch_types(source: Source) -> Mapping[str, str]:
    """By dtype. A template for AT_DISPATCH was written for torch's types, and any other for CUDA's."""
    return _TORCHS_TYPES if _DISPATCHES.search(searchable_text(source)) else {}


def without_bindings(source: Source, entry: str) -> str:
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


def attempts_without_launchers(source: Source, entry: str, names: Mapping[str, Any]) -> list[Attempt]:
    """For a kernel, the cheapest first. If it turns out to need a launcher's code, they all fail."""
    code = outline.without(source.code, _launchers(source))
    text = _DEFINE.sub("", searchable_text(replace(source, code=code)))
    included = [name for name in INCLUDE.findall(text) if _TORCHS_HEADER.match(name)]
    dispensable = (*_python_headers(text), *_UMBRELLA_HEADERS, *_LAUNCHER_HEADERS)
    needs_torch = (
        _TORCHS_NAME.search(text + entry)
        or any(name not in dispensable for name in included)
        or any(value in torch_types(source) for value in names.values())
    )
    attempts = []
    if not needs_torch:
        unused = included if "std::" in text else [*included, *_STANDARD_HEADERS]
        plain = INCLUDE.sub(lambda line: "" if line[1] in unused else line[0], code)
        attempts.append(Attempt(Headers.NONE, plain))
    if not _HOST_ONLY.search(text):
        attempts.append(Attempt(Headers.SCALARS, code))
    return attempts


def attempts_with_launchers(source: Source) -> list[Attempt]:
    """The cheapest first. The last has every header."""
    text, with_all = searchable_text(source), Attempt(Headers.ALL, source.code)
    others = set(INCLUDE.findall(text)) - {*_PYTHON_HEADERS, *_UMBRELLA_HEADERS}
    if _NEEDS_ALL.search(text) or any(name.startswith("torch/") for name in others):
        return [with_all]
    return [Attempt(Headers.TENSORS, source.code), with_all]


def emptied_headers(source: Source, headers: Headers) -> list[str]:
    """Those that the source may still include, but which are then empty."""
    emptied = _python_headers(searchable_text(source))
    if headers < Headers.ALL:
        emptied += _UMBRELLA_HEADERS
    if headers == Headers.SCALARS:
        emptied += _LAUNCHER_HEADERS
    return emptied


def added_headers(source: Source, headers: Headers, root: Path) -> list[str]:
    """Those that take the place of the emptied ones. `root` is torch's folder of headers."""
    if headers == Headers.SCALARS:
        return ["torch_scalars.h"]
    if headers == Headers.ALL:
        return ["torch/all.h", "torch_scalars.h"]
    called = sorted(set(_CALLED.findall(searchable_text(source))))
    operators = [header for name in called if (root / (header := f"ATen/ops/{name}.h")).is_file()]
    return ["torch_tensors.h", *operators, "torch_scalars.h"]


def _launchers(source: Source) -> list[outline.Item]:
    """What only the host can run, by its own text or by a macro that it uses."""
    text = searchable_text(source)
    words = [m[1] for m in _DEFINE.finditer(text) if _HOST_ONLY.search(m[0]) and not _DEVICE.search(m[0])]
    if _USING_TENSOR.search(text):
        words.append("Tensor")
    host_only = re.compile("|".join([_HOST_ONLY.pattern, *(rf"\b{word}\b" for word in words)]))
    found = outline.items(source.code)
    return [item for item in found if host_only.search(item.text) and not _DEVICE.search(item.text)]


def _python_headers(text: str) -> list[str]:
    return [*_PYTHON_HEADERS, *filter(_PYBINDS_HEADER.fullmatch, INCLUDE.findall(text))]
