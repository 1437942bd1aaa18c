"""Corrects decompositions that torch applies above autograd, where they differ from eager.

Its Python dispatcher runs these before a trace sees the operator, so neither a rule nor an entry in
decompositions.py can take their place.
"""

import torch
from torch import Tensor
from torch._decomp.decompositions import Reduction, apply_loss_reduction

aten = torch.ops.aten


def correct() -> None:
    """For the whole process, as Dynamo uses them before it calls a back end. Eager never does."""
    for operator, decomposition in (
        (aten.multi_margin_loss.default, _multi_margin_loss),
        (aten.multilabel_margin_loss_forward.default, _multilabel_margin_loss),
    ):
        operator.py_kernels[torch._C.DispatchKey.Autograd] = decomposition
        operator._dispatch_cache.clear()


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
