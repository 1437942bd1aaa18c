"""Decides whether a graph is plain: loops that any compiler runs at the speed of memory.

Such a graph gains more from being fused with its neighbours than from our schedules. It has elementwise
work, at any positions that sizes give, and reductions that take each element once:

    silu(a) * b, a rotary embedding, sum(x), rms_norm and its backward

What is not plain is what a rule of ours, or a library, does better: a second pass along a row, as in softmax
or a variance, which we merge with the first; a product; a window; a scan; a scatter; a call.
"""

from collections.abc import Mapping

from torch_tvm_ops.compiler.ir.node import Node, find, substitute, walk
from torch_tvm_ops.compiler.ir.tensor import (
    Computed,
    Graph,
    Map,
    Reduce,
    Result,
    Scan,
    Scatter,
    Tensor,
    positions,
)

from .contractions import Contraction, is_quantised
from .inlining import Stored, inline, with_loads
from .windows import windowed_sources

_KINDS = {Result: "a call", Scan: "a scan", Scatter: "a scatter"}


class NotPlain(Exception):
    """The message says what the graph has, as in "a scan"."""


def plain_form(graph: Graph) -> tuple[dict[Tensor, Computed], dict[str, Tensor]]:
    """The definitions of the tensors that are to be stored, in order, and the outputs among them."""
    if not graph.inputs.keys().isdisjoint(graph.outputs):
        raise NotPlain("a mutated argument")
    stored = inline(graph)
    for tensor in stored.order:
        if what := _objection(tensor, stored):
            raise NotPlain(what)
    definitions = with_loads(stored)
    for definition in definitions.values():
        if isinstance(definition, Reduce) and _passes_again(definition, definitions):
            raise NotPlain("a reduction that needs an earlier one along the same row")
    return definitions, {name: tensor for tensor, name in stored.operands.items()}


def _objection(tensor: Tensor, stored: Stored) -> str | None:
    if what := next((what for kind, what in _KINDS.items() if isinstance(tensor, kind)), None):
        return what
    if (definition := stored.definitions.get(tensor)) is None:
        return None
    if any(node.op in ("checked", "nonzero") for node in walk(definition.value)):
        return "an index or a divisor from data, which must be checked"
    if windowed_sources(tensor):
        return "a sliding window"
    return "a product" if isinstance(definition, Reduce) and _is_product(definition) else None


def _is_product(definition: Reduce) -> bool:
    """Whether every operand is used many times, or else the largest is a matrix of quantised weights."""
    loops = [axis for axis in positions(definition.loops()) if axis.op == "axis"]
    reads = [read for read in find("read", definition.value) if read.varies_with(*definition.over)]
    once = [read for read in reads if all(map(read.varies_with, loops))]
    if not once:
        return len(reads) > 1
    return Contraction.of(definition) is not None and all(is_quantised(read.dtype) for read in once)


def _passes_again(definition: Reduce, definitions: Mapping[Tensor, Computed]) -> bool:
    """Whether its terms use a reduction's result that is the same for all of them."""
    pending: list[Node] = [definition.value]
    seen: set[Node] = set()
    while pending:
        for load in set(find("load", pending.pop())) - seen:
            seen.add(load)
            source = definitions.get(load.attr)
            if isinstance(source, Map):
                pending.append(substitute(source.value, dict(zip(source.axes, load.args, strict=False))))
            elif source is not None and not any(at.varies_with(*definition.over) for at in load.args[:-1]):
                return True
    return False
