"""Write a kernel in PyTorch, TVMScript, CUDA, CuteDSL or Triton; get a native PyTorch operator."""

import importlib
from typing import TYPE_CHECKING

from . import moved
from .api import cuda_op, cute_op, torch_op, triton_op, tvm_op
from .built_in import vector_add
from .deploy.bundle import load, save
from .deploy.package import package
from .errors import BundleError, CallError, CompileError, DefinitionError
from .frontends.tvmscript import embedded
from .pytorch.op import Build, Op
from .spec.signature import Signature

_TOOLS = {"benchmark": ".tools.benchmarking", "check": ".tools.checking"}
if TYPE_CHECKING:
    from .tools.benchmarking import benchmark
    from .tools.checking import check
else:

    def __getattr__(name: str) -> object:
        """The tools are imported at their first use."""
        if name not in _TOOLS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_TOOLS[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_TOOLS})


__version__ = "0.1.0"
__all__ = [
    "Build",
    "BundleError",
    "CallError",
    "CompileError",
    "DefinitionError",
    "Op",
    "Signature",
    "benchmark",
    "check",
    "cuda_op",
    "cute_op",
    "load",
    "package",
    "save",
    "torch_op",
    "triton_op",
    "tvm_op",
    "vector_add",
]

embedded.install()
moved.install()
