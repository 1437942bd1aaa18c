"""Finds the fused ops whose results must be stored before the graph changes what they were computed from.

Left to itself, Inductor computes the right side of `x[1:].copy_(op(x)[:-1])` in the loop that writes `x`,
which then reads what it has just written. Once the result is a buffer, the scheduler sees the conflict,
and fuses the two only where there is none.
"""

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree


def is_input_overwritten(node: Node) -> bool:
    """Whether a later node writes to a tensor from which this one's arguments come, however indirectly."""
    written: set[StorageWeakRef] = set()
    later = node
    while (later := later.next).op != "output":
        written |= _storages(_mutated(later))
    pending, seen = list(node.all_input_nodes) if written else [], set()
    while pending:
        if (source := pending.pop()) not in seen:
            if not written.isdisjoint(_storages(source)):
                return True
            seen.add(source)
            pending += source.all_input_nodes
    return False


def _mutated(node: Node) -> list[object]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    parameters = node.target._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), node.args, strict=False)) | node.kwargs
    return [given.get(parameter.name) for parameter in parameters if parameter.is_write]


def _storages(nodes: object) -> set[StorageWeakRef]:
    values = [each.meta.get("val") for each in _pytree.tree_leaves(nodes) if isinstance(each, Node)]
    tensors = (t for t in _pytree.tree_leaves(values) if isinstance(t, torch.Tensor))
    return {StorageWeakRef(t.untyped_storage()) for t in tensors if t.layout == torch.strided}
