"""Writes what serve.cc runs: `python -m examples.serve [DEVICE]` gives model.pt2 and ops.tto."""

import sys
from pathlib import Path

import torch
from tvm.script import relax as R

import torch_tvm_ops as tto


@tto.tvm_op("served::softmax")
@R.function
def softmax(x: R.Tensor(("n", "d"), "float32")):
    return R.nn.softmax(x)


class Model(torch.nn.Module):
    def forward(self, x):
        return softmax(x).flip(1)


def write(folder, device="cpu", inductor_configs=None):
    x = torch.randn(64, 1024, device=device)
    tto.save(folder / "ops.tto", [softmax.build(x)], for_cpp=True)
    sizes = {0: torch.export.Dim("n"), 1: torch.export.Dim("d")}
    exported = torch.export.export(Model(), (x,), dynamic_shapes=(sizes,))
    tto.package(exported, folder / "model.pt2", inductor_configs=inductor_configs)


if __name__ == "__main__":
    write(Path(), *sys.argv[1:2])
