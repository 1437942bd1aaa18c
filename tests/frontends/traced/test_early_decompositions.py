"""Operators that torch decomposes wrongly, above autograd."""

import pytest
import torch
from support.traced import assert_like_eager, of_tensors
from torch.nn import functional

import torch_tvm_ops as tto

pytestmark = pytest.mark.usefixtures("quick_linker")


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_margin_losses(native, reduction, device):
    def function(x, labels, weight):
        losses = [
            functional.multilabel_margin_loss(x, labels, reduction=reduction),
            functional.multilabel_margin_loss(x[0], labels[0], reduction=reduction),
            functional.multi_margin_loss(x, labels[:, 3], reduction=reduction),
            functional.multi_margin_loss(x[0], labels[0, 0], 2, 0.5, weight, reduction=reduction),
        ]
        return [loss + loss.dim() for loss in losses]

    # Some margins are just met, and two rows of labels end early.
    x = torch.tensor([[0.5, -1, 2, 0.25], [1, 0, 0, 3], [2, 1, 0.5, 1]], device=device, requires_grad=True)
    labels = torch.tensor([[1, 3, -1, 2], [-1, 2, 2, 0], [0, 0, 2, 0]], device=device)
    assert_like_eager(native(function), function, x, labels, torch.rand(4, device=device))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x, y: functional.multilabel_margin_loss(x[:, :0], y[:, :0]), "at least one class"),
        (lambda x, y: functional.multilabel_margin_loss(x, y[0]), "expected a target of"),
        (lambda x, y: functional.multi_margin_loss(x, y[0]), "a target for each row"),
        (lambda x, y: functional.multi_margin_loss(x, y[:, 0], weight=x[:, 0]), "a weight for each"),
    ],
)
def test_a_wrong_shape_is_refused(loss, message, name):
    with pytest.raises(tto.CompileError, match=message):
        of_tensors(name, loss)(torch.randn(2, 3), torch.zeros(2, 3, dtype=torch.int64))
