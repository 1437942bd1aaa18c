"""SmolLM2-135M's architecture with and without our ops: the same losses, and the time for a step."""

import argparse
import copy
import sys

import torch

from examples.llama_ops import random_model, with_our_ops

from .timing import hardware, report, wall_times

STEPS = 20


def trainer(model, run):
    """A function that takes one step of bfloat16 training on 8 x 256 tokens, and gives the loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    tokens = torch.randint(1000, (8, 256), generator=torch.Generator().manual_seed(0)).cuda()

    def step():
        loss = run(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def decoder(model, run):
    """A function that decodes one token after a prompt of 128."""
    prompt = torch.randint(1000, (1, 129), device="cuda")
    cache = torch.no_grad()(model)(prompt[:, :-1], use_cache=True).past_key_values
    prompts = [(layer.keys, layer.values) for layer in cache.layers]

    @torch.no_grad()
    def step():
        run(prompt[:, -1:], past_key_values=cache, use_cache=True)
        for layer, (keys, values) in zip(cache.layers, prompts, strict=True):
            layer.keys, layer.values = keys, values

    return step


def gap(losses: torch.Tensor, reference: torch.Tensor) -> float:
    return float((losses / reference - 1).abs().max())


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="run both models under torch.compile")
    parser.add_argument("--part", choices=("train", "decode"), help="run only this")
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda"):
        stock = random_model().bfloat16()
    models = {"stock": copy.deepcopy(stock), "ours": with_our_ops(stock)}
    models |= {} if options.compile else {"without rotary": with_our_ops(stock, with_rotary=False)}
    wrap = (lambda model: torch.compile(model, dynamic=False)) if options.compile else lambda model: model
    print(hardware(), "(compiled)" if options.compile else "(eager)")
    results = []
    for part, make, calls, target in (("decode", decoder, 5, 1.15), ("train", trainer, 2, 1.05)):
        if options.part not in (None, part):
            continue
        steps = {name: make(model, wrap(model)) for name, model in models.items()}
        if part == "train":
            losses = {name: torch.stack([step() for _ in range(STEPS)]) for name, step in steps.items()}
            print("losses:", {name: f"{each[0]:.3f} to {each[-1]:.3f}" for name, each in losses.items()})
            if options.compile:  # How far rounding alone takes a bfloat16 run.
                eager = trainer(stock, stock)
                drift = gap(torch.stack([eager() for _ in range(STEPS)]), losses["stock"])
                print(f"the stock model's own gap, eager against compiled: {drift:.3f}")
            results.append(
                report("largest relative gap in the losses", gap(losses["ours"], losses["stock"]), 0.01)
            )
        for step in (*steps.values(), *steps.values()):  # Builds and compiles.
            step()
        times = wall_times(steps, calls, rounds=101 if options.compile else 11)  # Compiled, they are close.
        print(
            f"{part}:",
            ", ".join(
                f"{name} {time / 1e3:.2f} ms ({times['stock'] / time:.2f}x)" for name, time in times.items()
            ),
        )
        ratio = times["ours"] / times["stock"]
        if options.compile:
            results.append(report(f"{part}, ours / stock", ratio, at_most=1.0))
        else:
            results.append(report(f"{part} speed-up", 1 / ratio, at_least=target))
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
