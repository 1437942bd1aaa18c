"""Chooses what a forward saves for its backward: the fewest bytes from which the rest is cheap to compute
again.

That is a minimum cut. Each tensor is an edge as wide as its bytes, the source feeds all that cannot or should
not be computed twice, and whatever the backward reads drains to the sink.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import networkx
import torch
from torch.fx import Graph, Node

from .formulas import has_hint, hint
from .steps import is_view

aten = torch.ops.aten
_MOVES = {aten._to_copy, aten.clone, aten.cat, aten.stack, aten.copy, aten.lift_fresh_copy, aten.masked_fill}
_FILLS = {
    aten.arange, aten.full, aten.ones, aten.zeros, aten.scalar_tensor, aten.full_like,
    aten.ones_like, aten.zeros_like,
}  # fmt: skip


def _is_cheap(node: Node) -> bool:
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload):  # getitem, a constant, or arithmetic on sizes
        return not isinstance(target, torch._ops.HigherOrderOperator)
    is_listed = target.overloadpacket in _MOVES or target.overloadpacket in _FILLS
    is_number = not isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
    is_simple = is_listed or is_number or is_view(target) or torch.Tag.pointwise in target.tags
    return is_simple and torch.Tag.nondeterministic_seeded not in target.tags


def _sources(node: Node) -> list[Node]:
    """Those whose data it needs. A size is a formula, unless it depends on data. A stride is not, as what
    stands in for an unread tensor has others."""
    if str(node.target).startswith(("aten.sym_size", "aten.sym_numel")) and has_hint(node.meta.get("val", 0)):
        return []
    return node.all_input_nodes


def ancestors(roots: Iterable[Node], sources: Any) -> set[Node]:
    found, pending = set[Node](), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += sources(node)
    return found


def _bytes(node: Node) -> float:
    fake = node.meta.get("val")
    if node.op == "placeholder":  # The caller has it anyway.
        return 0
    source = node.args[0] if node.target is operator.getitem else node
    if not isinstance(fake, torch.Tensor) or is_view(source.target) or node.op == "get_attr":  # type: ignore[union-attr]
        return math.inf
    return 1 + math.prod(map(hint, fake.shape)) * fake.element_size()


class Cut:
    """In the graph, the backward starts at the first of the `seeds`."""

    def __init__(self, graph: Graph, seeds: Sequence[Node], grads: Sequence[Node]) -> None:
        self.needed = ancestors(grads, lambda node: () if node in seeds else _sources(node))
        # What is stated of numbers that the backward works out again, which it needs in order to be traced.
        stated = graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
        unneeded = {node for node in graph.nodes if torch.is_tensor(node.meta.get("val"))} - self.needed
        self.facts = [node for node in stated if ancestors([node], self._unless_needed).isdisjoint(unneeded)]
        nodes = [node for node in graph.nodes if node in self.needed]
        start = min(seeds, default=None)
        flow = networkx.DiGraph()
        flow.add_nodes_from(("source", "sink"))
        for node in nodes:
            if start is not None and node >= start:
                flow.add_edges_from(
                    ((source.name, "out"), "sink")
                    for source in _sources(node)
                    if source < start and node not in seeds
                )
                continue
            width = _bytes(node)
            flow.add_edge(
                (node.name, "in"), (node.name, "out"), **({} if width == math.inf else {"capacity": width})
            )
            flow.add_edges_from(((source.name, "out"), (node.name, "in")) for source in _sources(node))
            if not _is_cheap(node):
                flow.add_edge("source", (node.name, "in"))
            if node in grads:
                flow.add_edge((node.name, "out"), "sink")
        before, _ = networkx.minimum_cut(flow, "source", "sink")[1]
        crossing = [
            node for node in nodes if (node.name, "in") in before and (node.name, "out") not in before
        ]
        self.saved = [node for node in crossing if node.op != "placeholder"]

    def _unless_needed(self, node: Node) -> list[Node]:
        return [] if node in self.needed else _sources(node)
