"""Replaces those of torch's substitutes that give other results than eager.

In a trace, torch's Python dispatcher runs a formula in place of some operators, above autograd. The trace
never sees the operator, so neither a rule nor decompositions.py can mend a formula that is wrong.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._decomp.decompositions import apply_loss_reduction

aten = torch.ops.aten
_KEY = torch._C.DispatchKey.Autograd


@contextlib.contextmanager
def corrected() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for operator, formula in _FORMULAS.items():
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(operator.py_kernels, {_KEY: formula}))
            operator._dispatch_cache.clear()
        yield


def _multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = 1,
) -> Tensor:
    """torch's formula has a gradient where a margin is just met, and gives an unbatched loss a dimension."""
    scores, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    torch._check(p in (1, 2), lambda: f"p must be 1 or 2, not {p}")
    torch._check(
        x.dim() <= 2 and target.dim() <= 1 and labels.size(0) == scores.size(0),
        lambda: f"expected a vector or a matrix, and a target for each row; got {x.shape} and {target.shape}",
    )
    shortfalls = margin - scores.gather(1, labels) + scores
    is_other = torch.arange(scores.size(1), device=x.device) != labels
    losses = shortfalls.where(is_other & (shortfalls > 0), 0).pow(p).mean(1, keepdim=True)
    if weight is not None:
        losses = losses * weight.view(scores.size(1))[labels]
    return apply_loss_reduction(losses.view_as(target), reduction)


def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A row's labels end at its first -1. torch's formula takes each place from there on for class 0."""
    scores, labels = torch.atleast_1d(x, target)
    torch._check(
        x.dim() <= 2 and scores.shape == labels.shape,
        lambda: f"expected a vector or a matrix, and a target of its shape; got {x.shape} and {target.shape}",
    )
    is_label = (labels == -1).cumsum(-1) == 0
    labels = labels.where(is_label, 0)
    is_target = torch.zeros_like(labels).scatter_add(-1, labels, is_label.long()) > 0
    shortfalls = 1 - scores.gather(-1, labels).unsqueeze(-1) + scores.unsqueeze(-2)  # [..., label, class]
    counts = is_label.unsqueeze(-1) & ~is_target.unsqueeze(-2) & (shortfalls > 0)
    losses = shortfalls.where(counts, 0).sum((-2, -1)) / scores.size(-1)
    return apply_loss_reduction(losses, reduction), is_target.to(x.dtype).view_as(target)


_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.multi_margin_loss.default: _multi_margin_loss,
    aten.multilabel_margin_loss_forward.default: _multilabel_margin_loss,
}
