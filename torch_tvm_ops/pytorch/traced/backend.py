"""`torch.compile(model, backend="tvm_ops")`. AOTAutograd gives a forward and a backward, and each becomes one
traced op.

Such a graph is traced already, and Dynamo guards it, so it is the op's first trace as it stands.
"""

import itertools
import operator
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, Node

from torch_tvm_ops.builder import runtime
from torch_tvm_ops.errors import DefinitionError
from torch_tvm_ops.frontends.traced import decompositions
from torch_tvm_ops.frontends.traced.formulas import SYMBOLIC, NoFormula
from torch_tvm_ops.frontends.traced.function import Settings, TracedFunction
from torch_tvm_ops.frontends.traced.header import Header
from torch_tvm_ops.frontends.traced.recipe import member_of
from torch_tvm_ops.frontends.traced.refusals import Refused
from torch_tvm_ops.frontends.traced.steps import Steps, is_view
from torch_tvm_ops.pytorch import registration
from torch_tvm_ops.pytorch.op import Op
from torch_tvm_ops.spec.schema import Argument, Schema, TensorKind

from .definition import TracedDefinition

aten = torch.ops.aten
_TENSORS = TensorKind(strided=True, is_list=True)
_PARAMETERS = (
    Argument("tensors", _TENSORS),
    Argument("mutated", _TENSORS),
    Argument("ints", "list[int]"),
    Argument("floats", "list[float]"),
)
_numbers = itertools.count()


def compile_graph(
    module: GraphModule,
    examples: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """The back end. It takes `options={"fast_math": True}`."""
    options = dict(options or {})
    settings = Settings(fast_math=bool(options.pop("fast_math", False)))
    if mode not in (None, "default") or options:
        refused = f"the option {next(iter(options))!r}" if options else f"mode={mode!r}"
        raise DefinitionError(f"the tvm_ops back end does not take {refused}; its one option is fast_math")
    runtime.start_building()

    def compile_half(half: GraphModule, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
        return _boxed(_as_one_op(half, settings))

    backend = aot_autograd(
        fw_compiler=compile_half,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions.table(),
        keep_inference_input_mutations=True,
    )
    with (
        torch._functorch.config.patch(recompute_views=True, enable_autograd_cache=False),
        torch._inductor.config.patch(enable_auto_functionalized_v2=False),
    ):
        compiled: Callable[..., Any] = backend(module, examples)
    return compiled


def _boxed(module: GraphModule) -> Callable[[list[Any]], Any]:
    def run(args: list[Any]) -> Any:
        return module.forward(*args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _as_one_op(module: GraphModule, settings: Settings) -> GraphModule:
    try:
        return _Splitter(module).outer(settings)
    except (Refused, NoFormula) as error:
        why = error if isinstance(error, Refused) else f"the host cannot work out {error}"
        warnings.warn(f"the tvm_ops back end leaves a graph to eager PyTorch, as {why}", stacklevel=2)
        return module


class _Splitter:
    """An op returns only tensors that share no memory. So a few lines of Python stay around it, to pass on
    arguments, to make views, and to turn tensors back into numbers."""

    def __init__(self, module: GraphModule) -> None:
        self._module, self._returned = module, list(module.graph.output_node().args[0])  # type: ignore[arg-type]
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
        tensors, mutated, ints, floats = self._lists = tuple(list[Node]() for _ in _PARAMETERS)
        for node in self._placeholders:
            value = node.meta.get("val")
            if isinstance(value, torch.Tensor):
                (mutated if node in written else tensors).append(node)
            elif isinstance(value, torch.SymInt | torch.SymFloat | int | float):
                (ints if isinstance(value, torch.SymInt | int) else floats).append(node)
            elif node.users:
                raise Refused(f"it takes a {type(value).__name__}")
        self._call = self._outer.call_function(
            operator.call, tuple([self._known[n] for n in part] for part in self._lists)
        )
        self._outputs: list[Node] = []
        roots = Counter(_root(node) for node in self._returned if isinstance(node, Node))
        self._shared = {root for root, count in roots.items() if count > 1}

    def outer(self, settings: Settings) -> GraphModule:
        self._outer.output(torch.fx.map_arg(self._returned, self._resolve))
        inner = [self._inner()]  # An op is never freed, so its function holds the graph only through this.
        self._call.target = self._op(inner, settings).overload
        weakref.finalize(module := GraphModule({}, self._outer), inner.clear)
        return module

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
            copies[node] = graph.node_copy(node)
        for node in self._module.graph.nodes:
            if node.op not in ("placeholder", "output"):
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([_as_tensor(graph, copies[node]) for node in self._outputs])
        return GraphModule(self._module, graph)

    def _op(self, inner: list[GraphModule], settings: Settings) -> Op:
        name = f"torch_tvm_ops::graph{next(_numbers)}"
        schema = Schema(_PARAMETERS, (TensorKind(is_list=True),), ("mutated",), is_traced=True)
        function = TracedFunction(lambda *lists: inner[0](*itertools.chain(*lists)), schema, settings, name)
        op = Op(name, schema, function, owner=name)
        definition = registration.of(name).current
        assert isinstance(definition, TracedDefinition)
        call = definition.call([[node.meta["val"] for node in part] for part in self._lists])
        request = call.request((), definition.others)
        dense = [name for name, example in request.examples.items() if getattr(example, "is_dense", False)]
        header = Header(
            call.leaves.given,
            [name for name in dense if _is_contiguous(call.leaves.given[name])],
            call.traced_on,
        )
        steps = Steps(inner[0], call.leaves.given, header.formulas, call.traced_on, request.others)
        signature = header.signature(steps, call.leaves.structure, (len(self._outputs),), request.mutable)
        function.add(member_of(signature, steps, {}, settings))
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
