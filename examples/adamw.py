"""AdamW over all of a model's parameters as one op. The step and the rate are read at each call, and so take
no new build. Each parameter gets one kernel, and those of one rank share their code."""

import math

import torch
from torch import Tensor

import torch_tvm_ops as tto


@tto.torch_op("examples::adamw", mutates_args=("params", "means", "squares"))
def adamw(
    params: list[Tensor], grads: list[Tensor], means: list[Tensor], squares: list[Tensor], step: int,
    lr: float = 1e-3, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8, weight_decay: float = 1e-2,
) -> None:  # fmt: skip
    rate, correction = lr / (1 - beta1**step), math.sqrt(1 - beta2**step)
    for param, grad, mean, square in zip(params, grads, means, squares, strict=True):
        param.mul_(1 - lr * weight_decay)
        mean.lerp_(grad, 1 - beta1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        param.addcdiv_(mean, square.sqrt() / correction + eps, value=-rate)


class AdamW:
    def __init__(self, params, **settings):
        self.params, self.settings, self.steps = list(params), settings, 0
        self.means, self.squares = ([*map(torch.zeros_like, self.params)] for _ in range(2))

    @torch.no_grad()
    def step(self):
        self.steps += 1
        adamw(
            self.params, [p.grad for p in self.params], self.means, self.squares, self.steps, **self.settings
        )


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x = torch.nn.Linear(8, 8, device=device), torch.randn(64, 8, device=device)
    optimizer = AdamW(model.parameters(), lr=0.05)
    for _ in range(100):
        model.zero_grad()
        (loss := (model(x) - x).square().mean()).backward()
        optimizer.step()
    print("loss:", loss.item())
