"""Runs part of a captured graph again, so that it can be traced as a function of its own."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from .cut import ancestors
from .formulas import hint
from .launches import launch

aten = torch.ops.aten
# With other strides than it was traced with, a tensor may have to be copied.
_LENIENT = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as_complex.default: lambda x: aten.view_as_complex(x if x.stride(-1) == 1 else x.contiguous()),
}
# These take the layout of a gradient, at this position, for granted. Their formulas call `contiguous()`,
# which left no trace where it had nothing to do. Any other operator must get the layout that it would in
# eager: some torches keep one plan for cuDNN's attention, whatever its gradient's strides.
_DENSE_GRADIENT = {
    aten.native_group_norm_backward.default: 0,
    aten._cdist_backward.default: 0,
    aten._weight_norm_interface_backward.default: 0,
    aten.cudnn_batch_norm_backward.default: 1,
}


def laid_out_like(tensor: torch.Tensor, traced: torch.Tensor) -> torch.Tensor:
    order = sorted(range(traced.dim()), key=lambda axis: -hint(traced.stride(axis)))
    return tensor.permute(order).contiguous().permute([*map(order.index, range(len(order)))])


def is_check(node: Node) -> bool:
    """Whether it is run only for the error that it may raise."""
    if isinstance(node.target, torch._ops.OpOverload):
        return not node.target._schema.returns
    return node.target is torch.ops.higher_order.with_effects


def replay(
    module: GraphModule, known: dict[Node, Any], results: Sequence[Node], checks: Sequence[Node],
    zeros: Collection[Node] = (),
) -> list[Any]:  # fmt: skip
    """Runs only what the results and the checks need besides the `known` values, in the graph's order."""
    wanted = ancestors([*results, *checks], lambda node: () if node in known else node.all_input_nodes)
    values = dict(known)
    for node in module.graph.nodes:
        if node.op == "get_attr" and node in wanted:
            values[node] = operator.attrgetter(str(node.target))(module)
        elif node in wanted and node not in known:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if (at := _DENSE_GRADIENT.get(node.target)) is not None:
                args = (*args[:at], laid_out_like(args[at], node.args[at].meta["val"]), *args[at + 1 :])
            if node in zeros and node.target is launch.OPERATOR:  # Unused, it would count as a lost write.
                value = [args[0][position] for position in launch.LAUNCHES[args[2]].written]
            else:
                value = _call(_LENIENT.get(node.target, node.target), args, kwargs)
            values[node] = (
                pytree.tree_map_only(torch.Tensor, torch.zeros_like, value) if node in zeros else value
            )
    return [values[node] for node in results]


def _call(target: Any, args: Any, kwargs: Any) -> Any:
    if target is aten._assert_scalar.default:  # This way the tracer learns from it.
        return torch._check(args[0])
    if target is torch.ops.higher_order.with_effects:
        results = args[1](*args[2:], **kwargs)
        return (args[0], *(results if isinstance(results, tuple) else [results]))
    return target(*args, **kwargs)


def vanishing(module: GraphModule, given: Collection[Node], absent: Collection[Node]) -> set[Node]:
    """The nodes that only the `absent` gradients reach. autograd skips them, and they count as zeros.
    Computed from zeros, they would turn an unused output's infinite slope into NaN."""
    live, dead = set(given), set(absent)
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "").partition(".")[0]
        takes_only_shapes = name.startswith(("new_", "sym_")) or name.endswith("_like")
        if node in live or node in dead or takes_only_shapes:
            continue
        if not live.isdisjoint(node.all_input_nodes):
            live.add(node)
        elif not dead.isdisjoint(node.all_input_nodes):
            dead.add(node)
    return dead
