"""Traces and compiles a repeated layer once, while AOTAutograd traces the graph that calls it.

That is done at the layer's first call, since only then are torch's modes as the layer needs them. What
AOTAutograd then sees of each call is one op, and one more in the backward.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch._functorch.aot_autograd import aot_function
from torch._higher_order_ops.utils import suspend_functionalization
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule

from torch_tvm_ops.frontends.traced import decompositions
from torch_tvm_ops.frontends.traced.function import Settings
from torch_tvm_ops.frontends.traced.replay import laid_out_like
from torch_tvm_ops.pytorch import internals
from torch_tvm_ops.pytorch.derivation import requires_grad

from .graph_op import as_one_op
from .partition import partition
from .repetition import kind_of

aten = torch.ops.aten
_log = logging.getLogger("torch_tvm_ops")
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default)


@dataclass(frozen=True)
class _Halves:
    forward: GraphModule  # It gives the outputs, and then the tensors that it saves.
    backward: GraphModule  # It takes the `sizes`, the saved tensors, and the outputs' gradients.
    num_outputs: int
    sizes: list[Any]
    seeds: dict[int, torch.Tensor]  # for each output that has a gradient, one as the backward was traced for


class Layers:
    """Compiles the repeated layers of one of Dynamo's graphs."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._backward_autocast = _backward_autocast()
        self.modules: list[GraphModule] = []  # that call their ops
        # Set by a backward that cannot serve. The graph must then be traced again, with every layer inlined.
        self.gave_up = False

    def function_of(self, layer: GraphModule) -> Callable[..., Any]:
        compiled: dict[object, Callable[..., Any]] = {}

        def call_layer(*args: Any) -> Any:
            if self.gave_up or any(map(_has_known_value, args)):
                return layer(*args)
            if (kinds := tuple(map(kind_of, args))) not in compiled:
                try:
                    with self._outside_the_outer_trace():
                        compiled[kinds] = self._compile(layer, args)
                except Exception:  # An op may be unable to hold it. A fault of the user's will come again.
                    _log.info("a repeated layer is inlined, as it failed by itself", exc_info=True)
                    compiled[kinds] = layer
            return compiled[kinds](*args)

        return call_layer

    @contextlib.contextmanager
    def _outside_the_outer_trace(self) -> Iterator[None]:
        with (
            suspend_functionalization(),
            internals.outside_tracing(),
            torch._functorch.config.patch(backward_pass_autocast=self._backward_autocast),
        ):
            yield

    def _compile(self, layer: GraphModule, args: Sequence[Any]) -> Callable[..., Any]:
        """Gives the layer itself if it is better inlined."""
        stand_ins, has_gradient = tuple(map(_stand_in, args)), list[bool]()

        def function(*values: Any) -> Any:
            outputs = layer(*values)
            has_gradient[:] = map(requires_grad, outputs)
            return outputs

        graph = _functional_graph(function, stand_ins)
        seeded = [place for place, has_one in enumerate(has_gradient) if has_one]
        tangents = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")[len(args) :]]
        results: Any = graph.graph.output_node().args[0]
        # An effect takes a token. The new value of an operand is a further result, or in a backward a copy.
        takes_token = len(tangents) != len(seeded)
        mutates = len(results) != len(has_gradient) + (len(args) if seeded else 0)
        mutates |= bool(graph.graph.find_nodes(op="call_function", target=aten.copy_.default))
        # With no product in it, all of its calls might have been fused into one kernel.
        if takes_token or mutates or not any(node.target in _PRODUCTS for node in graph.graph.nodes):
            return layer
        if not seeded:
            return functools.partial(_run, self._as_op(graph))
        forward, backward = partition(graph, (stand_ins, tangents), num_fwd_outputs=len(has_gradient))
        sizes, seeds = _take_out_sizes(forward), dict(zip(seeded, tangents, strict=True))
        halves = _Halves(self._as_op(forward), self._as_op(backward), len(has_gradient), sizes, seeds)
        return functools.partial(_Layer.apply, self, halves)

    def _as_op(self, graph: GraphModule) -> GraphModule:
        self.modules.append(module := as_one_op(graph, self._settings))
        return module


class _Traced(Exception):
    """Stops AOTAutograd once it has a graph."""


def _functional_graph(function: Callable[..., Any], args: Sequence[Any]) -> GraphModule:
    """If an output has a gradient, it is the joint graph, which also takes those and gives the arguments'."""

    def stop(gm: GraphModule, example_inputs: Any, **options: Any) -> NoReturn:
        raise _Traced(gm)

    trace = aot_function(
        function, stop, partition_fn=stop, decompositions=decompositions.table(), dynamic=True
    )
    try:
        trace(*args)
    except _Traced as traced:
        graph: GraphModule = traced.args[0]
        return graph
    raise AssertionError("AOTAutograd asked for no compiler")


def _backward_autocast() -> Any:
    """AOTAutograd's default is the state around the whole graph, which a layer may be in another than."""
    if (chosen := torch._functorch.config.backward_pass_autocast) != "same_as_forward":
        return chosen
    enabled = [name for name in ("cpu", "cuda") if torch.is_autocast_enabled(name)]
    return [{"device_type": name, "dtype": torch.get_autocast_dtype(name)} for name in enabled] or "off"


def _has_known_value(value: Any) -> bool:
    """Such as `torch.tensor(3)`. A trace would take it for that of every call."""
    fake: Any = value.from_functional() if isinstance(value, FunctionalTensor) else None
    return fake is not None and fake.constant is not None


def _stand_in(value: Any) -> Any:
    """A fake tensor like it, with no past."""
    if not isinstance(value, FunctionalTensor):
        return value
    return value.from_functional().detach().requires_grad_(value.requires_grad)


def _take_out_sizes(forward: GraphModule) -> list[Any]:
    """The saved symbols. They are the same for every call of the layer, so the op need not return them."""
    output = forward.graph.output_node()
    results: Any = output.args[0]
    output.args = ([node for node in results if torch.is_tensor(node.meta["val"])],)
    return [node.meta["val"] for node in results if not torch.is_tensor(node.meta["val"])]


def _run(forward: GraphModule, *args: Any) -> list[Any]:
    """Each result is wrapped anew, so that autograd takes none for a view, and no later write to an argument
    changes one that is saved."""
    with torch.no_grad():
        return [FunctionalTensor.to_functional(x.from_functional()) for x in forward.forward(*args)]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Layers, halves: _Halves, *args: Any) -> Any:
        results = _run(halves.forward, *args)
        outputs, ctx.saved = results[: halves.num_outputs], results[halves.num_outputs :]
        ctx.layers, ctx.halves = layers, halves
        ctx.mark_non_differentiable(*(x for place, x in enumerate(outputs) if place not in halves.seeds))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        halves = ctx.halves
        # It has no derivative itself. And zeros cannot stand for None, as the weights would get a gradient.
        if torch.is_grad_enabled() or any(grads[place] is None for place in halves.seeds):
            ctx.layers.gave_up = True
            return (None,) * len(ctx.needs_input_grad)
        plain = {place: grads[place].resolve_conj().resolve_neg() for place in halves.seeds}
        seeds = (laid_out_like(plain[place], like) for place, like in halves.seeds.items())
        return None, None, *halves.backward.forward(*halves.sizes, *ctx.saved, *seeds)
