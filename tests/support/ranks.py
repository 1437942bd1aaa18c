"""What each of two ranks checks under torchrun. Prints how many builds it made."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import torch_tvm_ops as tto
from support import languages
from torch_tvm_ops.builder import recipe

norm = tto.tvm_op("norm", languages.rms_norm)
accumulate = languages.Tir.accumulate("accumulate")
columns = tto.tvm_op(
    "columns", '@R.function\ndef f(x: R.Tensor(("n", 8), "float32")):\n    return R.nn.softmax(x, 0)'
)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.weight = torch.nn.Linear(8, 8), torch.nn.Parameter(torch.randn(8))

    def forward(self, x):
        return norm(self.linear(x), self.weight).sin().mean()


def data_parallel(mesh, x):
    reference = Model()
    wrapped = [
        torch.nn.parallel.DistributedDataParallel(copy.deepcopy(reference)),
        fully_shard(copy.deepcopy(reference), mesh=mesh),
    ]
    F.rms_norm(reference.linear(x), (8,), reference.weight, 1e-5).sin().mean().backward()
    for model in wrapped:
        model(x.chunk(2)[dist.get_rank()]).backward()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(
                ours.grad.full_tensor() if isinstance(ours, DTensor) else ours.grad, theirs.grad
            )


def sharded(mesh, x):
    w = torch.randn(8, requires_grad=True)
    rows, weight = distribute_tensor(x, mesh, [Shard(0)]), distribute_tensor(w, mesh, [Replicate()])
    total = distribute_tensor(torch.ones_like(x), mesh, [Shard(0)])
    with CommDebugMode() as communication:
        result, doubled = norm(rows, weight), tto.vector_add(rows, rows)
        accumulate(total, rows)
    assert communication.get_total_counts() == 0 and result.placements == (Shard(0),)
    expected = F.rms_norm(x, (8,), w, 1e-5)
    torch.testing.assert_close([t.full_tensor() for t in (result, doubled, total)], [expected, 2 * x, x + 1])
    result.sum().backward()
    torch.testing.assert_close(weight.grad.full_tensor(), torch.autograd.grad(expected.sum(), w)[0])
    torch.testing.assert_close(norm(distribute_tensor(x, mesh, [Shard(1)]), weight).full_tensor(), expected)
    torch.testing.assert_close(columns(rows).full_tensor(), x.softmax(0))


@tto.torch_op("scaled", mutates_args="totals")
def scaled(x: torch.Tensor, w: torch.Tensor, totals: list[torch.Tensor]) -> torch.Tensor:
    for total in totals:
        total.add_(x)
    return (x * w).softmax(-1)


@tto.torch_op("centred")
def centred(x: torch.Tensor) -> torch.Tensor:
    return (x - x.mean(0)).square()


def traced(mesh, x):
    w = torch.randn(8)
    rows, total = (distribute_tensor(t, mesh, [Shard(0)]) for t in (x, torch.ones_like(x)))
    weight = distribute_tensor(w, mesh, [Replicate()])
    with CommDebugMode() as communication:
        result = scaled(rows, weight, [total])
    assert communication.get_total_counts() == 0 and result.placements == (Shard(0),)
    torch.testing.assert_close([result.full_tensor(), total.full_tensor()], [(x * w).softmax(-1), x + 1])
    (grad,) = torch.autograd.grad(centred(rows.requires_grad_()).sin().sum(), rows)
    expected = torch.autograd.grad((x.requires_grad_() - x.mean(0)).square().sin().sum(), x)[0]
    torch.testing.assert_close(grad.full_tensor(), expected)


if __name__ == "__main__":
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    for check in (data_parallel, sharded, traced):
        check(init_device_mesh("cpu", (2,)), torch.randn(6, 8))
    print(f"<builds {recipe.builds_made.total()}>", flush=True)
    dist.destroy_process_group()
