"""Write a kernel in PyTorch, TVMScript, CUDA, CuteDSL or Triton; get a native PyTorch operator."""

from . import moved
from .api import cuda_op, cute_op, torch_op, triton_op, tvm_op
from .built_in import vector_add
from .deploy.bundle import load, save
from .errors import BundleError, CallError, CompileError, DefinitionError
from .frontends.tvmscript import embedded
from .pytorch.op import Build, Op
from .spec.signature import Signature

__version__ = "0.1.0"
__all__ = [
    "Build",
    "BundleError",
    "CallError",
    "CompileError",
    "DefinitionError",
    "Op",
    "Signature",
    "cuda_op",
    "cute_op",
    "load",
    "save",
    "torch_op",
    "triton_op",
    "tvm_op",
    "vector_add",
]

embedded.install()
moved.install()
