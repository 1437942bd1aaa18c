"""Random PyTorch functions against eager, in float64 so that nothing hides in the rounding.

For more: `TORCH_TVM_OPS_FUNCTIONS=500 python -m pytest tests/frontends/traced/test_random_functions.py`.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from support.traced import assert_like_eager, of_tensors

SEEDS = range(int(os.environ.get("TORCH_TVM_OPS_FUNCTIONS", 8)))


def written(x, y):
    z = x.clone()
    z[..., ::2] += y.mean()
    z.transpose(0, -1)[-1].mul_(2)
    return z


# Each takes two tensors with dimensions and elements, and one of the first's dimensions.
STEPS = [
    lambda x, y, d: x.tanh() * 1.5 - y.mean(),
    lambda x, y, d: x + x.flip(d),
    lambda x, y, d: F.gelu(x) / (1 + x.abs().amax(d, keepdim=True)),
    lambda x, y, d: torch.where(x > 0.1, x, x.sin() * x.shape[d]),
    lambda x, y, d: x.softmax(d),
    lambda x, y, d: x.log_softmax(d).clamp(min=-2),
    lambda x, y, d: F.layer_norm(x, x.shape[-1:]) if x.shape[-1] > 2 else x,
    lambda x, y, d: x.sum(d, keepdim=x.dim() == 1),
    lambda x, y, d: x.var(d, keepdim=True, correction=0) + x,
    lambda x, y, d: x.logsumexp(d, keepdim=True),
    lambda x, y, d: x.cumsum(d),
    lambda x, y, d: x.transpose(0, d) * 2,
    lambda x, y, d: x.movedim(d, -1).contiguous(),
    lambda x, y, d: x.flatten(d),
    lambda x, y, d: x.unsqueeze(d).expand(*x.shape[:d], 2, *x.shape[d:]) if x.dim() < 4 else x,
    lambda x, y, d: x[..., x.shape[-1] // 2 :],
    lambda x, y, d: x[::2, ..., None][..., 0],
    lambda x, y, d: x.chunk(2, d)[-1],
    lambda x, y, d: torch.cat([x, x.narrow(d, 0, 1).exp()], d),
    lambda x, y, d: F.pad(x, (1, 2), value=0.5),
    lambda x, y, d: x.roll(1, d),
    lambda x, y, d: x.index_select(d, torch.arange(x.shape[d], device=x.device) // 2),
    lambda x, y, d: x[torch.tensor([0, -1], device=x.device)],
    lambda x, y, d: x.sort(dim=d, stable=True).values,
    lambda x, y, d: (x @ x.mT).tanh() if x.dim() > 1 else torch.outer(x, y.flatten()[:3]),
    lambda x, y, d: x.tril(1) if x.dim() > 1 else x,
    lambda x, y, d: written(x, y),
]


def random_function(seed):
    def function(*inputs):
        choices, values = random.Random(seed), list(inputs)
        for _ in range(7):
            x, y = choices.choice(values[-2:]), choices.choice(values)
            values.append(choices.choice(STEPS)(x, y, choices.randrange(12) % x.dim()))
        return [
            value + 0 if any(value._base is x or value is x for x in inputs) else value
            for value in values[-2:]
        ]

    return function


@pytest.mark.usefixtures("quick_linker")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_functions(name, gpu_code, seed):
    function, choices = random_function(seed), random.Random(seed)
    op, rank = of_tensors(name, function), choices.randint(1, 3)
    for round_, sizes in enumerate(([4], [1, 2, 3, 5, 8])):  # At first, all are equal.
        shapes = [[choices.choice(sizes) for _ in range(rank)] for _ in range(2)]
        x, y = (torch.randn(shape, dtype=torch.float64, device=gpu_code) for shape in shapes)
        y = y.transpose(0, -1) if seed % 2 else y
        assert_like_eager(op, function, x.requires_grad_(round_ == 1), y)
