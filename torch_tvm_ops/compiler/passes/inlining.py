"""Folds every tensor that is not stored into its readers. storage.py says which those are.

t[i, j] = exp(x[i, j])
s[i] = sum(t[i, k] for k)       becomes      s[i] = sum(exp(read(x, i * d + k)) for k)
"""

import functools
from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from torch_tvm_ops.compiler.ir import index, scalar, shaping
from torch_tvm_ops.compiler.ir.index import TRUE, ZERO
from torch_tvm_ops.compiler.ir.node import Node, find, rewrite, substitute
from torch_tvm_ops.compiler.ir.tensor import (
    Computed,
    Constant,
    Graph,
    Input,
    Map,
    Reduce,
    Result,
    Scan,
    Scatter,
    Tensor,
    View,
    compute,
    positions,
    reachable,
)
from torch_tvm_ops.spec.case import Case

from .storage import Storage
from .windows import written_out


@dataclass
class Stored:
    """What remains of a graph. Expressions now `read` stored tensors at flat offsets."""

    definitions: dict[Tensor, Computed] = field(default_factory=dict)
    views: dict[Tensor, View] = field(default_factory=dict)  # for the arguments of torch operators
    order: list[Tensor] = field(default_factory=list)
    operands: dict[Tensor, str] = field(default_factory=dict)  # the op's own tensors, by name
    reasons: dict[Tensor, str] = field(default_factory=dict)  # why each of `definitions` is stored
    copies: set[Tensor] = field(default_factory=set)  # dense ones, each with a kernel of its own

    def sources(self, tensor: Tensor) -> list[Tensor]:
        if definition := self.definitions.get(tensor):
            base = definition.base.expressions() if isinstance(definition, Scatter) else ()
            return [node.attr for node in find("read", *definition.expressions(), *base)]
        return [self.views[s].base if s in self.views else s for s in tensor.sources()]


def read(tensor: Tensor, offset: Node, mask: Node = TRUE) -> Node:
    return Node("read", tensor.dtype, (offset, mask), tensor)


def inline(graph: Graph, case: Case | None = None, copied: Set[Tensor] = frozenset()) -> Stored:
    """With a case, short windows and tiny products are written out, and so may be folded too.
    Kernels read a dense copy of each tensor in `copied`. In the graph, it only sets Results' `layout`."""
    stored = Stored()
    for name, tensor in graph.outputs.items():
        if isinstance(tensor, Input | Constant) or tensor in stored.operands:
            tensor = shaping.each(lambda element: element, tensor)
        stored.operands[tensor] = name
    roots = [*stored.operands, *graph.measures]
    sources = functools.cache(_needed_sources)
    stored.order = list(reachable(roots, sources))
    storage, folder = Storage({t: sources(t) for t in stored.order}, stored.operands), _Folder()
    for tensor in list(stored.order):
        if isinstance(tensor, Result) and storage.may_lie_in_any_order(tensor):
            tensor.layout = _layout_of(tensor, stored)
        if tensor in copied:
            dense = compute(tensor.shape, tensor.__getitem__)
            stored.definitions[dense] = folder.define(dense)
            stored.reasons[dense] = "a kernel would read its source across the grain"
            stored.order.insert(stored.order.index(tensor) + 1, dense)
            stored.copies.add(dense)
            folder.copies[tensor] = dense
        if not isinstance(tensor, Computed):
            continue
        definition = folder.define(tensor)
        if case and isinstance(tensor, Reduce) and isinstance(definition, Reduce):
            definition = written_out(case, tensor, definition) or definition
        if storage.may_be_view(tensor) and (view := as_view(definition)):
            stored.views[tensor], folder.folded[tensor] = view, definition
        elif reason := storage.reason(tensor, definition):
            stored.definitions[tensor], stored.reasons[tensor] = definition, reason
        else:
            folder.folded[tensor] = definition
    tidy(stored, graph)
    return stored


def with_loads(stored: Stored) -> dict[Tensor, Computed]:
    """The same definitions, in order, but loading by indices, for a compiler that lays out memory itself."""
    folder = _Folder(is_flat=False)
    definitions: dict[Tensor, Computed] = {}
    for tensor in reachable(stored.operands, _needed_sources):
        if isinstance(tensor, Computed):
            (definitions if tensor in stored.definitions else folder.folded)[tensor] = folder.define(tensor)
    return {tensor: definitions[tensor] for tensor in stored.order if tensor in definitions}


def _layout_of(result: Result, stored: Stored) -> list[int] | None:
    """A convolution answers a channels-last operand in kind. A wrong guess costs only a copy."""
    rank = len(result.shape)
    if result.call.target != "aten::convolution" or rank < 4 or isinstance(result.call.arguments[0], View):
        return None
    operands = (getattr(stored.views.get(t, t), "strides", None) for t in result.call.arguments[:2])
    is_last = any(
        strides and strides[1] is index.ONE and strides[-1] is not index.ONE for strides in operands
    )
    return [0, *range(2, rank), 1] if is_last else None


def tidy(stored: Stored, graph: Graph) -> None:
    """Drops what nothing needs, and copies that need not be made."""
    _drop_unused(stored, graph)
    if not graph.measures:  # A size from data is read off the output's own shape.
        _adopt_reshapes(stored, set(graph.inputs))
        _drop_unused(stored, graph)


def _needed_sources(tensor: Tensor) -> list[Tensor]:
    """Without those that only a stand-in for the gradient reads."""
    if not isinstance(tensor, Map) or not find("detach", tensor.value):
        return tensor.sources()
    value = rewrite(tensor.value, lambda node: node.args[0] if node.op == "detach" else None)
    return list(dict.fromkeys(load.attr for load in find("load", value)))


class _Folder:
    """Rewrites definitions so that they read stored tensors only."""

    def __init__(self, is_flat: bool = True) -> None:
        self._is_flat = is_flat
        self.folded: dict[Tensor, Computed] = {}
        self.copies: dict[Tensor, Tensor] = {}
        self._axes: dict[tuple[Node, ...], tuple[Node, ...]] = {}  # by shape

    def define(self, tensor: Computed) -> Computed:
        definition = tensor.copy()
        if isinstance(tensor, Map):
            # Maps of one shape get the same axes. In a chain of elementwise operators, each then takes
            # the expression before it as it is, where renaming would copy the chain at every link.
            extents = tuple(axis.args[0] for axis in tensor.axes)
            definition.axes = self._axes.setdefault(extents, tensor.axes)
            definition.value = _at(tensor, positions(definition.axes))
        definition.value = rewrite(definition.value, self._resolve)
        if isinstance(definition, Scan) and definition.factor:
            definition.factor = rewrite(definition.factor, self._resolve)
        if isinstance(definition, Scatter):
            definition.indices = tuple(rewrite(at, self._resolve) for at in definition.indices)
            definition.mask = rewrite(definition.mask, self._resolve)
            definition.base = self.define(compute(definition.base.shape, definition.base.__getitem__))
        return definition

    def _resolve(self, node: Node) -> Node | None:
        if node.op == "detach":
            return node.args[0]
        if node.op != "load":
            return None
        *at, mask = node.args
        if mask is index.FALSE or node.attr.size is ZERO:
            return scalar.const(0, node.dtype)
        if source := self.folded.get(node.attr):
            return scalar.masked(source.value if at == positions(source.axes) else _at(source, at), mask)
        memory = self.copies.get(node.attr, node.attr)
        return read(memory, memory.offset(at), mask) if self._is_flat else None


def _at(tensor: Computed, indices: Sequence[Node]) -> Node:
    return substitute(tensor.value, dict(zip(tensor.axes, indices, strict=True)))


def _drop_unused(stored: Stored, graph: Graph) -> None:
    live = set(reachable([*stored.operands, *graph.measures], stored.sources))
    stored.order = [tensor for tensor in stored.order if tensor in live]


def as_view(definition: Computed) -> View | None:
    """A Map that only reads at `offset + sum(stride * axis)`, as a slice or a transpose does."""
    value = definition.value
    if value.op != "read" or value.args[1] is not TRUE:
        return None
    strides = []
    for position, axis in enumerate(definition.axes):
        stride = index.coefficient(value.args[0], axis)
        if stride is None or not index.is_uniform(stride) or not index.is_nonnegative(stride):
            return None
        is_single = axis.args[0] is index.ONE
        strides.append(index.product(definition.shape[position + 1 :]) if is_single else stride)
    offset = substitute(value.args[0], dict.fromkeys(definition.axes, ZERO))
    return View(value.attr, offset, definition.shape, strides) if index.is_uniform(offset) else None


def _adopt_reshapes(stored: Stored, inputs: set[str]) -> None:
    """An output that only reshapes an operator's result is that result, and not a copy of it."""
    read_later = {source for tensor in stored.order for source in stored.sources(tensor)}
    for tensor, name in list(stored.operands.items()):
        definition = stored.definitions.get(tensor)
        if not isinstance(definition, Map) or name in inputs or tensor in read_later:
            continue
        source = definition.value.attr if definition.value.op == "read" else None
        if (
            isinstance(source, Result | Scan | Scatter)
            and source not in stored.operands
            and not isinstance(source.first_owner, Input)
            and source.size is tensor.size
            and definition.value is read(source, tensor.offset(positions(definition.axes)))
        ):
            del stored.operands[tensor]
            stored.operands[source] = name
