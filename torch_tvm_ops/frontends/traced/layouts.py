"""Keeps a tensor's strides when an operator changes it in place.

Functionalization turns `y.tril_()` into `y = y.tril()`, whose result has strides of its own. A view that is
made afterwards would have those, while `y.stride()` still gives eager's, and a kernel must be told the truth.
"""

from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from .formulas import hint


def restore_strides(root: torch.Tensor) -> None:
    assert isinstance(root, FunctionalTensor)
    value = root.from_functional()
    pairs = zip(root.shape, root.stride(), value.stride(), strict=True)
    if all(hint(size) < 2 or hint(was) == hint(now) for size, was, now in pairs):
        return
    mode: Any = torch._C._unset_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    try:
        laid_out = torch.ops.aten.copy.default(value.new_empty_strided(root.shape, root.stride()), value)
    finally:
        torch._C._set_dispatch_mode(mode)
    root.replace_(laid_out)
    root.commit_update()
    root.sync()
