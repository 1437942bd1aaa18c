"""Cuts AOTAutograd's joint graph into a forward and a backward, with torch's own partitioner."""

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from torch_tvm_ops.frontends.traced.refusals import Refused

_EFFICIENT_ATTENTION = torch.ops.aten._scaled_dot_product_efficient_attention.default


def partition(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    if joint.graph.find_nodes(op="call_function", target=torch.ops.aten.mkldnn_rnn_layer_backward.default):
        # With grad mode off, as a compiled forward runs, it makes no workspace, and its backward would crash.
        raise Refused("a compiled LSTM cannot train on the CPU; leave torch._dynamo.config.allow_rnn off")
    _put_generator_states_on_the_cpu(joint)
    if torch._functorch.config.activation_memory_budget < 1:
        _save_draws(joint)
    return min_cut_rematerialization_partition(joint, inputs, **options)


def _put_generator_states_on_the_cpu(joint: GraphModule) -> None:
    """That is where efficient attention gives its own, but its fake kernel says the GPU. No call would then
    fit the backward's trace."""
    for node in joint.graph.find_nodes(op="call_function", target=_EFFICIENT_ATTENTION):
        output, logsumexp, *state = node.meta["val"]
        with output.fake_mode:
            state = [torch.empty((), dtype=x.dtype, device="cpu") for x in state]
        node.meta["val"] = (output, logsumexp, *state)
        for result in node.users:
            result.meta["val"] = node.meta["val"][result.args[1]]


def _save_draws(joint: GraphModule) -> None:
    """To meet a budget, torch would have the backward draw them again. That is right only for Inductor, whose
    random numbers are functions of a seed."""
    for node in joint.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
