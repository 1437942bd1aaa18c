"""Corrects decompositions that torch applies above autograd, where they differ from eager.

Its Python dispatcher runs these before a trace sees the operator, so neither a rule nor an entry in
decompositions.py can take their place.
"""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import Reduction, apply_loss_reduction
from torch.utils import _pytree as pytree

aten = torch.ops.aten


def correct() -> None:
    """For the whole process, as Dynamo uses them before it calls a back end. Eager never does."""
    autograd, composite = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    corrections: dict[Any, Callable[..., Any]] = {
        aten.multi_margin_loss.default: _multi_margin_loss,
        aten.multilabel_margin_loss_forward.default: _multilabel_margin_loss,
    }
    for network in (aten.rnn_tanh.input, aten.rnn_relu.input, aten.gru.input, aten.lstm.input):
        if autograd in network.py_kernels:
            corrections[network] = functools.partial(_layer_by_layer, network.py_kernels[autograd])
    for operator, decomposition in corrections.items():
        for key in operator.py_kernels.keys() & {autograd, composite}:
            operator.py_kernels[key] = decomposition
        operator._dispatch_cache.clear()


def _layer_by_layer(
    network: Callable[..., tuple[Tensor, ...]],
    x: Tensor,
    state: Any,  # a tensor, or an LSTM's two
    parameters: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, ...]:
    """Gives torch's one layer at a time, as it never applies the dropout between them. In torch 2.11, an
    LSTM's last states also have a dimension too many."""
    x = x.transpose(0, 1) if is_batch_first else x
    directions, count, last_states = 1 + is_bidirectional, len(parameters) // layers, []
    for layer in range(layers):
        first = pytree.tree_map(itemgetter(slice(layer * directions, (layer + 1) * directions)), state)
        own = parameters[layer * count : (layer + 1) * count]
        x = torch.dropout(x, dropout, True) if layer and dropout and is_training else x
        x, *last = network(x, first, own, has_biases, 1, 0.0, is_training, is_bidirectional, False)
        last_states.append(map(Tensor.reshape_as, last, pytree.tree_leaves(first)))
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.cat, zip(*last_states, strict=True))


def _multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = Reduction.MEAN.value,
) -> Tensor:
    """torch's has a gradient where a margin is just met, and gives an unbatched loss a dimension."""
    _check_scores(x)
    scores, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    torch._check(p in (1, 2), lambda: f"p must be 1 or 2, not {p}")
    torch._check(
        target.dim() <= 1 and labels.size(0) == scores.size(0),
        lambda: f"expected a target for each row of {x.shape}, but got {target.shape}",
    )
    shortfalls = margin - scores.gather(1, labels) + scores
    is_other = torch.arange(scores.size(1), device=x.device) != labels
    losses = shortfalls.where(is_other & (shortfalls > 0), 0).pow(p).mean(1, keepdim=True)
    if weight is not None:
        weights = torch.atleast_1d(weight)
        torch._check(
            weights.shape == scores.shape[1:],
            lambda: f"expected a weight for each of {scores.size(1)} classes, but got {weight.shape}",
        )
        losses = losses * weights[labels]
    return apply_loss_reduction(losses.view_as(target), reduction)


def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A row's labels end at its first -1. torch's takes each place from there on for class 0."""
    _check_scores(x)
    scores, labels = torch.atleast_1d(x, target)
    torch._check(scores.shape == labels.shape, lambda: f"expected a target of {x.shape}, not {target.shape}")
    is_label = (labels == -1).cumsum(-1) == 0
    labels = labels.where(is_label, 0)
    is_target = torch.zeros_like(labels).scatter_add(-1, labels, is_label.long()) > 0
    shortfalls = 1 - scores.gather(-1, labels).unsqueeze(-1) + scores.unsqueeze(-2)  # [..., label, class]
    is_counted = is_label.unsqueeze(-1) & ~is_target.unsqueeze(-2) & (shortfalls > 0)
    losses = shortfalls.where(is_counted, 0).sum((-2, -1)) / scores.size(-1)
    return apply_loss_reduction(losses, reduction), is_target.to(x.dtype).view_as(target)


def _check_scores(x: Tensor) -> None:
    torch._check(
        x.dim() <= 2 and torch.atleast_1d(x).size(-1) != 0,
        lambda: f"expected a vector or a matrix with at least one class, but got {x.shape}",
    )
