"""Makes one traced op of a graph from AOTAutograd.

Such a graph is traced already, and Dynamo guards it, so it is the op's first trace as it stands.
"""

import itertools
import operator
import weakref
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, Node

from torch_tvm_ops.frontends.traced.formulas import SYMBOLIC
from torch_tvm_ops.frontends.traced.function import PACKED, Settings, TracedFunction
from torch_tvm_ops.frontends.traced.header import Header
from torch_tvm_ops.frontends.traced.recipe import member_of
from torch_tvm_ops.frontends.traced.refusals import Refused
from torch_tvm_ops.frontends.traced.steps import Steps, is_view
from torch_tvm_ops.pytorch import registration
from torch_tvm_ops.pytorch.op import Op
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.schema import Argument, TensorKind
from torch_tvm_ops.spec.target import Target

from . import ahead
from .definition import TracedDefinition

aten = torch.ops.aten
_MUTATED = Argument("mutated", TensorKind(strided=True, is_list=True))
_MUTATING = replace(PACKED, parameters=(*PACKED.parameters, _MUTATED), mutates=("mutated",))
_TOGGLES = ((torch.Tensor.is_conj, aten._conj.default), (torch.Tensor.is_neg, aten._neg_view.default))
_numbers = itertools.count()


def as_one_op(module: GraphModule, settings: Settings) -> GraphModule:
    """A module that does the same by calling an op. Raises Refused or NoFormula."""
    return _Splitter(module, _take_out_effects(module)).outer(settings)


def _take_out_effects(module: GraphModule) -> set[Node]:
    """Has the graph call such operators directly, and gives the tokens that it took only to order them. An op
    keeps their order anyway, and AOTAutograd passes None for a token."""
    graph, tokens = module.graph, set[Node]()
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        token, target, *args = node.args
        with graph.inserting_before(node):
            call = graph.call_function(target, tuple(args), node.kwargs)
        is_one = len(target._schema.returns) <= 1
        call.meta["val"] = next(iter(node.meta["val"][1:]), None) if is_one else node.meta["val"][1:]
        for result in list(node.users):
            if result.args[1] == 0 or is_one:
                result.replace_all_uses_with(call if result.args[1] else token)
                graph.erase_node(result)
            else:
                result.args = (call, result.args[1] - 1)
        graph.erase_node(node)
        tokens.add(token)
    if tokens:
        module.recompile()
    return tokens


def _plain_input(placeholder: Node, is_mutated: bool) -> Node:
    """A graph counts on the flags of a tensor that is conjugated or negated lazily, but an op would get a
    copy with none. This gives a view with the flags off, for the op, and has the graph turn them on again."""
    fake, graph = placeholder.meta["val"], placeholder.graph
    toggles = [toggle for is_on, toggle in _TOGGLES if is_on(fake)]
    if not toggles:
        return placeholder
    if is_mutated:
        raise Refused("it mutates a tensor that is conjugated or negated lazily, as by conj()")
    users, views = set(placeholder.users), [placeholder]
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for toggle in toggles * 2:
            views.append(graph.call_function(toggle, (source := views[-1],)))
            views[-1].meta["val"] = toggle(source.meta["val"])
    placeholder.replace_all_uses_with(views[-1], users.__contains__)
    return views[len(toggles)]


class _Splitter:
    """An op returns only tensors that share no memory. So a few lines of Python stay around it, to pass on
    arguments, to make views, and to turn tensors back into numbers."""

    def __init__(self, module: GraphModule, tokens: set[Node]) -> None:
        self._module = module
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._outer = Graph()
        self._known: dict[Node, Any] = {
            node: self._outer.placeholder(node.name) for node in self._placeholders
        }
        written = {
            node.args[0]: node
            for node in module.graph.find_nodes(op="call_function", target=aten.copy_.default)
        }
        self._known |= {copy: self._known[node] for node, copy in written.items() if node in self._known}
        tensors, ints, floats, mutated = lists = [list[Node]() for _ in _MUTATING.parameters]
        for node in self._placeholders:
            if node in tokens:
                continue
            value = node.meta.get("val")
            if isinstance(value, torch.Tensor):
                (mutated if node in written else tensors).append(_plain_input(node, node in written))
            elif isinstance(value, torch.SymInt | torch.SymFloat | int | float):
                (ints if isinstance(value, torch.SymInt | int) else floats).append(node)
            elif node.users:
                raise Refused(f"it takes a {type(value).__name__}")
        # A layer's calls are traced, which torch cannot do if an op may mutate and returns a list.
        self._schema = _MUTATING if mutated else PACKED
        self._lists = lists[: len(self._schema.parameters)]
        self._call = self._outer.call_function(
            operator.call, tuple([*map(self._argument, part)] for part in self._lists)
        )
        self._returned = list(module.graph.output_node().args[0])  # type: ignore[arg-type]
        self._outputs: list[Node] = []
        roots = Counter(_root(node) for node in self._returned if isinstance(node, Node))
        self._shared = {root for root, count in roots.items() if count > 1}

    def outer(self, settings: Settings) -> GraphModule:
        self._outer.output(torch.fx.map_arg(self._returned, self._resolve))
        inner = [self._inner()]  # An op is never freed, so its function holds the graph only through this.
        self._call.target = self._op(inner, settings).overload
        weakref.finalize(module := GraphModule({}, self._outer), inner.clear)
        return module

    def _argument(self, node: Node) -> Any:
        """A placeholder, or a view of one."""
        return self._known[node] if node in self._known else self._outer.node_copy(node, self._argument)

    def _resolve(self, node: Node) -> Any:
        if node not in self._known:
            root, value = _root(node), node.meta["val"]
            is_alone = root not in self._shared and root not in self._known and torch.is_tensor(value)
            is_direct = is_alone and node.target is not operator.getitem and _has_no_gaps(value)
            if root is not node and not is_direct:
                self._known[node] = self._outer.node_copy(node, self._resolve)
            else:
                result = self._outer.call_function(operator.getitem, (self._call, len(self._outputs)))
                self._known[node] = (
                    self._outer.call_method("item", (result,)) if isinstance(value, SYMBOLIC) else result
                )
                self._outputs.append(node)
        return self._known[node]

    def _inner(self) -> GraphModule:
        """It takes the op's leaves in order, and gives its outputs."""
        graph, copies = Graph(), dict[Node, Node]()
        for node in itertools.chain(*self._lists):
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = dict(node.meta)
        outside = {*copies, *(source for node in copies for source in node.all_input_nodes)}
        for node in self._module.graph.nodes:
            if node.op not in ("placeholder", "output") and node not in outside:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([_as_tensor(graph, copies[node]) for node in self._outputs])
        return GraphModule(self._module, graph)

    def _op(self, inner: list[GraphModule], settings: Settings) -> Op:
        name = f"torch_tvm_ops::graph{next(_numbers)}"
        schema = self._schema
        function = TracedFunction(lambda *lists: inner[0](*itertools.chain(*lists)), schema, settings, name)
        op = Op(name, schema, function, owner=name)
        definition = registration.of(name).current
        assert isinstance(definition, TracedDefinition)
        call = definition.call([[node.meta["val"] for node in part] for part in self._lists])
        request = call.request((), definition.others)
        dense = [leaf for leaf, example in request.examples.items() if getattr(example, "is_dense", False)]
        header = Header(
            call.leaves.given,
            [leaf for leaf in dense if _is_contiguous(call.leaves.given[leaf])],
            call.traced_on,
        )
        steps = Steps(inner[0], call.leaves.given, header.formulas, call.traced_on, request.others)
        signature = header.signature(steps, call.leaves.structure, (len(self._outputs),), request.mutable)
        member = function.add(member_of(signature, steps, {}, settings))
        if call.device.type != "meta" and (binding := call.match(signature)):
            ahead.start_building(member.recipe, Case(binding, Target.of(call.device)))
        return op


def _has_no_gaps(fake: torch.Tensor) -> bool:
    return bool(torch._prims_common.is_non_overlapping_and_dense_or_false(fake))


def _is_contiguous(fake: torch.Tensor) -> bool:
    return bool(torch._prims_common.is_contiguous_or_false(fake))


def _root(node: Node) -> Node:
    """The tensor that it is a view of, or itself."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    return _root(source.args[0]) if is_view(source.target) else node


def _as_tensor(graph: Graph, node: Node) -> Node:
    if not isinstance(number := node.meta["val"], SYMBOLIC):
        return node
    options: dict[str, Any] = {
        "dtype": {int: torch.int64, float: torch.float64, bool: torch.bool}[number.node.pytype],
        "device": torch.device("cpu"),
    }
    tensor = graph.call_function(aten.scalar_tensor.default, (node,), options)
    with FakeTensorMode():
        tensor.meta["val"] = torch.empty((), **options)
    return tensor
