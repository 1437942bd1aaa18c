"""Finds the layers that a model repeats in Dynamo's graph, and puts one call in the place of each.

Dynamo notes on every node which calls of modules it came from. Two such calls are one layer if their nodes
are the same, on tensors that are alike, under the same state of torch's modes.
"""

import functools
import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _pytree as pytree

from torch_tvm_ops.frontends.traced.function import storage
from torch_tvm_ops.pytorch import internals

Nodes = list[Node]  # of one call of a module
# Nothing is fused across a layer's ends, which may cost a kernel. That is worth it only for a long layer,
# and for a good deal of tracing spared.
MIN_LAYER_NODES = 12
MIN_SPARED_NODES = 128
# `as_strided` may read past a layer's result, into what that was a view of. Forward-mode AD needs tangents.
_SEE_INTO_LAYERS = re.compile("as_strided|dual_level")
_CHANGE_AUTOGRAD = ("requires_grad_", "detach_")


def fold(module: GraphModule, function_of: Callable[[GraphModule], Callable[..., Any]]) -> None:
    """Changes the module. `function_of` is given each layer once, and what it returns is called in its
    place."""
    if any(_SEE_INTO_LAYERS.search(str(node.target)) for node in module.graph.nodes):
        return
    sizes = [node for node in module.graph.find_nodes(op="placeholder") if type(_value(node)) is torch.SymInt]
    for alike in _repeated(module.graph):
        _require_equal_sizes(alike)
        function = function_of(_Call(alike[0], sizes).extract())
        for nodes in alike:
            _Call(nodes, sizes).replace(function)
    module.recompile()


def kind_of(value: Any, spell: Callable[[Any], object] = str) -> object:
    """All that a trace can tell of a stand-in, with each size as `spell` gives it."""
    sizes = tuple(map(spell, _sizes_of(value)))
    if not isinstance(value, torch.Tensor):
        return sizes
    return value.dtype, value.device, value.requires_grad, sizes


def _sizes_of(value: Any) -> tuple[Any, ...]:
    return (*value.shape, *value.stride(), value.storage_offset()) if torch.is_tensor(value) else (value,)


def _by_current_value(size: Any) -> object:
    is_symbolic = isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    return ("symbol", size.node.hint) if is_symbolic else str(size)


def _require_equal_sizes(alike: list[Nodes]) -> None:
    """Dynamo gives each layer's cache its own symbols. They are equal now, and a guard keeps them so."""
    first, *others = ([n for x in _Call(nodes).operands for n in _sizes_of(_value(x))] for nodes in alike)
    for sizes in others:
        for size, wanted in zip(sizes, first, strict=True):
            is_equal = bool(size == wanted)  # Asking is what adds the guard.
            assert is_equal


def _repeated(graph: Graph) -> list[list[Nodes]]:
    """For each layer, the nodes of each of its calls. Outer modules are tried first."""
    layers: list[list[Nodes]] = []
    has_plain_value = functools.cache(_has_plain_value)
    # Any other node may switch a mode, such as autocast, so calls are alike only if none is between them.
    for is_plain, stretch in itertools.groupby(
        list(graph.nodes), lambda node: _is_plain(node, has_plain_value)
    ):
        pending, depth = [list(stretch)] if is_plain else [], 0
        while pending:
            calls = defaultdict[object, list[Nodes]](list)
            for nodes in itertools.chain.from_iterable(_calls(nodes, depth) for nodes in pending):
                calls[_Call(nodes).form()].append(nodes)
            pending, depth = [], depth + 1
            for alike in calls.values():
                is_worth_it = (len(alike) - 1) * len(alike[0]) >= MIN_SPARED_NODES
                if is_worth_it and all(_Call(nodes).has_own_results() for nodes in alike):
                    layers.append(alike)
                else:
                    pending += alike
    return layers


def _calls(nodes: list[Node], depth: int) -> Iterator[list[Node]]:
    """The long calls of modules that are nested so deep."""

    def call_of(node: Node) -> str | None:
        return next(itertools.islice(node.meta.get("nn_module_stack", ()), depth, None), None)

    for call, part in itertools.groupby(nodes, call_of):
        if len(found := list(part)) >= MIN_LAYER_NODES and call is not None:
            yield found


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_plain(node: Node, has_plain_value: Callable[[Node], bool]) -> bool:
    """Whether it only makes plain tensors, or sizes, from such."""
    is_call = node.op in ("call_function", "call_method")
    if not is_call or isinstance(node.target, torch._ops.HigherOrderOperator):
        return False
    return node.target not in _CHANGE_AUTOGRAD and all(map(has_plain_value, (node, *node.all_input_nodes)))


def _has_plain_value(node: Node) -> bool:
    """A tuple may have gaps, but a node that gives nothing is there for its effect."""
    values = [value for value in pytree.tree_leaves(_value(node)) if value is not None]
    return bool(values) and all(map(_is_plain_value, values))


def _is_plain_value(value: Any) -> bool:
    if type(value) is FakeTensor:
        is_usual = value.layout == torch.strided and not (value.is_nested or internals.is_lazy(value))
        return is_usual and not has_free_unbacked_symbols(value)
    return type(value) in (int, torch.SymInt, torch.SymBool) and not has_free_unbacked_symbols(value)


class _Call:
    """Nodes that follow each other. They also take the graph's `sizes`, as a tensor's size may be a formula
    of those."""

    def __init__(self, nodes: list[Node], sizes: Sequence[Node] = ()) -> None:
        self._nodes, inside = nodes, set(nodes)
        used = (source for node in nodes for source in node.all_input_nodes if source not in inside)
        self.operands = list(dict.fromkeys([*used, *sizes]))
        self._results = [node for node in nodes if not inside.issuperset(node.users)]

    def form(self) -> object:
        """Equal for calls that compute the same."""
        # In a set, a node's place cannot be taken for a constant.
        places: dict[Node, Any] = {node: {n} for n, node in enumerate([*self.operands, *self._nodes])}
        steps = (
            (node.op, node.target, repr(torch.fx.map_arg((node.args, node.kwargs), places.__getitem__)))
            for node in self._nodes
        )
        return (
            *(kind_of(_value(node), _by_current_value) for node in self.operands),
            *steps,
            *map(self._nodes.index, self._results),
        )

    def has_own_results(self) -> bool:
        """Whether it gives only tensors that share memory with no operand, and not with each other. An op's
        results never do."""
        results, operands = [*map(_value, self._results)], [*map(_value, self.operands)]
        if not results or not all(map(torch.is_tensor, results)):
            return False
        if any(isinstance(value, list | tuple) for value in operands):
            return False
        owned = {*map(storage, results)} - {storage(x) for x in operands if torch.is_tensor(x)}
        return len(owned) == len(results)

    def extract(self) -> GraphModule:
        graph = Graph()
        copies = {node: graph.placeholder(node.name) for node in self.operands}
        for node in self._nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in self._results])
        return GraphModule({}, graph)

    def replace(self, function: Callable[..., Any]) -> None:
        graph = self._nodes[0].graph
        with graph.inserting_before(self._nodes[0]):
            call = graph.call_function(function, tuple(self.operands))
            for position, old in enumerate(self._results):
                new = graph.call_function(operator.getitem, (call, position))
                old.replace_all_uses_with(new, propagate_meta=True)
        for node in reversed(self._nodes):
            graph.erase_node(node)
