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
from torch.fx import Graph, GraphModule, Node

from .formulas import has_hint, hint
from .steps import is_view

aten = torch.ops.aten
_MOVES = {aten._to_copy, aten.clone, aten.cat, aten.stack, aten.copy, aten.lift_fresh_copy, aten.masked_fill}
_FILLS = {
    aten.arange, aten.full, aten.ones, aten.zeros, aten.scalar_tensor, aten.full_like,
    aten.ones_like, aten.zeros_like,
}  # fmt: skip
# With other strides than it was traced with, a tensor may have to be copied.
_LENIENT = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}


def is_random(node: Node) -> bool:
    """Attention says that it is, even with no dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    names = (formal.name for formal in node.target._schema.arguments)  # type: ignore[union-attr]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return "attention" not in str(node.target) or bool(given.get("dropout_p", 0))


def _is_cheap(node: Node) -> bool:
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload):  # getitem, a constant, or arithmetic on sizes
        return not isinstance(target, torch._ops.HigherOrderOperator)
    is_listed = target.overloadpacket in _MOVES or target.overloadpacket in _FILLS
    is_number = not isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
    return (
        is_listed or is_number or is_view(target) or torch.Tag.pointwise in target.tags
    ) and not is_random(node)


def _sources(node: Node) -> list[Node]:
    """Those whose data it needs. A size is a formula, unless it depends on data."""
    if str(node.target).startswith("aten.sym_") and has_hint(node.meta.get("val", 0)):
        return []
    return node.all_input_nodes


def _ancestors(roots: Iterable[Node], sources: Any) -> set[Node]:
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
        self.needed = _ancestors(grads, lambda node: () if node in seeds else _sources(node))
        # What is stated of numbers that the backward works out again, which it needs in order to be traced.
        stated = graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
        self.facts = [
            node
            for node in stated
            if _ancestors([node], self._unless_needed).isdisjoint(_reads(graph) - self.needed)
        ]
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


def _reads(graph: Graph) -> set[Node]:
    return {node for node in graph.nodes if isinstance(node.meta.get("val"), torch.Tensor)}


def is_check(node: Node) -> bool:
    """Whether it is run only for the error that it may raise."""
    if isinstance(node.target, torch._ops.OpOverload):
        return not node.target._schema.returns
    return node.target is torch.ops.higher_order.with_effects


def evaluate(
    module: GraphModule, known: dict[Node, Any], results: Sequence[Node], checks: Sequence[Node]
) -> list[Any]:
    """Runs only what the results and the checks need besides the `known` values, in the graph's order."""
    wanted = _ancestors([*results, *checks], lambda node: () if node in known else node.all_input_nodes)
    values = dict(known)
    for node in module.graph.nodes:
        if node.op == "get_attr" and node in wanted:
            values[node] = operator.attrgetter(str(node.target))(module)
        elif node in wanted and node not in known:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = _call(_LENIENT.get(node.target, node.target), args, kwargs)
    return [values[node] for node in results]


def _call(target: Any, args: Any, kwargs: Any) -> Any:
    if target is aten._assert_scalar.default:  # This way the tracer learns from it.
        return torch._check(args[0])
    if target is torch.ops.higher_order.with_effects:
        results = args[1](*args[2:], **kwargs)
        return (args[0], *(results if isinstance(results, tuple) else [results]))
    return target(*args, **kwargs)
