"""Operators that torch decomposes wrongly, above autograd."""

import pytest
import torch
from support.traced import assert_like_eager, of_tensors
from torch._dispatch.python import enable_python_dispatcher
from torch.nn import functional

import torch_tvm_ops as tto
from torch_tvm_ops.frontends.traced import decompositions  # noqa: F401 (It makes the corrections.)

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


NETWORKS = {
    "tanh": lambda: torch.nn.RNN(2, 3, 2, dropout=0.5),
    "relu": lambda: torch.nn.RNN(2, 3, 2, "relu", bias=False, dropout=0.5),
    "GRU": lambda: torch.nn.GRU(2, 3, 3, batch_first=True, dropout=0.5),
    "LSTM": lambda: torch.nn.LSTM(2, 3, 2, dropout=0.5, bidirectional=True),
    "projected": lambda: torch.nn.LSTM(2, 3, 2, proj_size=2),
}


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("make", NETWORKS.values(), ids=NETWORKS)
def test_a_recurrent_network_is_decomposed_like_eager(make, is_training, device):
    """cuDNN has a generator of its own, so eager draws the same masks only without it."""
    network, x = make().to(device).train(is_training), torch.randn(4, 5, 2, device=device, requires_grad=True)

    def decomposed(x):
        with enable_python_dispatcher():
            return network(x)

    with torch.backends.cudnn.flags(enabled=False):
        assert_like_eager(decomposed, network, x, atol=1e-4, rtol=1e-4)


def test_an_op_keeps_the_dropout_of_a_recurrent_network(name, device):
    def function(x, weight):
        return torch.rnn_tanh(x, x.expand(2, -1, -1), [weight] * 4, False, 2, 0.5, True, False, False)

    x, weight = torch.randn(1, 8, 4, device=device), torch.randn(4, 4, device=device)
    with torch.backends.cudnn.flags(enabled=False):
        assert_like_eager(of_tensors(name, function), function, x, weight, atol=1e-4, rtol=1e-4)
