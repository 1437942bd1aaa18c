"""Ops under Inductor. One that it computes as well as we do becomes its loops, and any other a cheap call.

| File | Job |
|---|---|
| fusing.py | Finds the calls to open, and keeps what they compute in the keys of the compile caches |
| loops.py | A graph's tensors as Inductor's `Pointwise` and `Reduction` |
| elements.py | A graph's expressions as Inductor's `ops` |
| sizes.py | A graph's sizes as torch's symbolic ones |
| overwrites.py | Which results must be stored before the graph changes what they come from |
| calls.py | A call that stays |
| packaging.py | Such a call in the C++ of a package |

All of this stands on torch's private interfaces, and an op that mutates nothing works without any of it.
"""

import sys
import warnings

from torch_tvm_ops.pytorch.declaration import Declaration
from torch_tvm_ops.spec.binding import Binding

from . import calls, fusing

_registered: set[int] = set()  # the ids of overloads, which are never freed


def register(op: Declaration, binding: Binding) -> None:
    """Called from the fake function, which runs before torch.compile looks into its caches, and again
    before Inductor looks for a lowering."""
    fuses = fusing.knows_this_release()
    if fuses and "torch._dynamo" in sys.modules:
        fusing.note(op, binding)
    if "torch._inductor.lowering" not in sys.modules or id(op.overload) in _registered:
        return
    _registered.add(id(op.overload))
    try:
        calls.register(op)
        if fuses:
            fusing.register(op)
    except Exception as error:
        if op.schema.mutates:  # It could give wrong values without calls.py.
            _registered.remove(id(op.overload))
            raise
        warnings.warn(fusing.unexpected(op, error), stacklevel=2)
