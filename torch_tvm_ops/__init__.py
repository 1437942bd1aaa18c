"""Write a kernel in TVMScript, CUDA, CuteDSL or Triton; get a native PyTorch operator."""

from . import built_in
from .api import cuda_op, cute_op, triton_op, tvm_op
from .errors import BundleError, CallError, CompileError, DefinitionError
from .handwritten import embedded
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
    "built_in",
    "cuda_op",
    "cute_op",
    "triton_op",
    "tvm_op",
]

embedded.install()
