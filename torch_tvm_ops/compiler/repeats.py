"""Schedules a group once, however often a graph repeats it on other tensors, as a model's layers do.

Two groups are alike if they are equal once their tensors and axes are numbered in the order of their first
use. A rule sees nothing else of a group, so the first one's kernels serve the second, with other pointers.
"""

import copy
from dataclasses import replace
from typing import Any

from . import rules
from .codegen.context import Context
from .codegen.kernel import Kernel
from .ir.node import Node, walk
from .ir.tensor import Tensor
from .passes.fusion import Group


class Repeats:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._scheduled: dict[object, tuple[list[Tensor], list[Kernel]]] = {}

    def schedule(self, group: Group) -> list[Kernel]:
        form = _Form(self._context, group)
        if form.key not in self._scheduled:
            kernels = rules.schedule(self._context, group)
            self._scheduled[form.key] = list(form.tensors), kernels
            return kernels
        theirs, kernels = self._scheduled[form.key]
        ours = dict(zip(theirs, form.tensors, strict=True))
        # The rest are the rule's working memory.
        ours |= {t: t.copy() for kernel in kernels for t in kernel.pointers if t not in ours}
        return [_moved(kernel, ours) for kernel in kernels]


def _moved(kernel: Kernel, tensors: dict[Tensor, Tensor]) -> Kernel:
    other = copy.copy(kernel)
    other.pointers = {tensors[t]: pointer for t, pointer in kernel.pointers.items()}
    other.buffers = {tensors.get(t, t): buffer for t, buffer in kernel.buffers.items()}
    other.choice = replace(kernel.choice, tensors=[tensors[t] for t in kernel.choice.tensors])
    other.original = kernel
    return other


class _Form:
    def __init__(self, context: Context, group: Group) -> None:
        self._context = context
        self.tensors: dict[Tensor, int] = {}
        self._nodes: dict[Node, int] = {}
        self._parts: list[object] = []
        leader = {} if group.leader is None else vars(group.leader)
        definition = [value for name, value in leader.items() if name not in ("serial", "origin")]
        steps = [list(vars(step).values()) for step in group.steps]
        whole = self._of([group.axes, steps, type(group.leader), definition, group.reason])
        self.key = (whole, *self._parts)

    def _of(self, value: Any) -> object:
        if isinstance(value, list | tuple):
            return tuple(map(self._of, value))
        if isinstance(value, Tensor):
            return self._tensor(value)
        return self._node(value) if isinstance(value, Node) else value

    def _node(self, root: Node) -> int:
        for node in walk(root, skip=self._nodes):
            self._nodes[node] = len(self._nodes)
            attr = None if node.op == "axis" else repr(node.attr) if node.op == "const" else node.attr
            self._parts.append((node.op, node.dtype, self._of(node.args), self._of(attr)))
        return self._nodes[root]

    def _tensor(self, tensor: Tensor) -> int:
        if tensor not in self.tensors:
            self.tensors[tensor] = len(self.tensors)
            layout = (tensor.shape, getattr(tensor, "strides", None), tensor.is_aligned)
            self._parts.append((tensor.dtype, layout, self._tensor(self._context.home(tensor))))
        return self.tensors[tensor]
