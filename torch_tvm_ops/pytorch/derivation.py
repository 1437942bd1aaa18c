"""The ops that serve a derived gradient, for one kind of call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_tvm_ops.builder.encoding import encode_gradient
from torch_tvm_ops.spec.binding import Binding
from torch_tvm_ops.spec.gradient import Saves

from . import schema


@dataclass(frozen=True)
class Derivation:
    """`save` and `backward` here do what csrc/runtime/gradient.h does, for tensors that it does not take."""

    saves: Saves
    forward_op: Any  # the op itself, or one that also returns the saved values
    backward_op: Any
    places: tuple[int | None, ...]  # for each argument, which of the backward's results is its gradient
    unread: tuple[bool, ...]  # for each argument
    fills_zeros: bool  # The backward needs a gradient for every result, used or not.

    def encode(self, node_name: str, binding: Binding) -> bytes:
        names = self.forward_op.name(), self.backward_op.name()
        return encode_gradient(node_name, binding, self.saves, self.places, *names, self.fills_zeros)

    def save(self, ctx: Any, args: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
        ctx.set_materialize_grads(self.fills_zeros)
        ctx.backward_op, ctx.places = self.backward_op, self.places
        ctx.scalars = [None if isinstance(arg, torch.Tensor) else arg for arg in args]
        pairs = list(zip(args, self.unread, strict=True))
        ctx.blanks = [(arg.shape, arg.dtype) if is_unread else None for arg, is_unread in pairs]
        read = [arg if isinstance(arg, torch.Tensor) and not is_unread else None for arg, is_unread in pairs]
        ctx.save_for_backward(*read, *(results[value.position] for value in self.saves.values))


def backward(ctx: Any, grads: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    """Compiled autograd traces this with Dynamo, so it only calls ops. If the backward lacks a rule,
    its op raises when it runs."""
    given = [grad for grad in grads if grad is not None]
    if not given:
        return (None,) * len(ctx.places)
    args = list(ctx.saved_tensors)
    for position, (scalar, blank) in enumerate(zip(ctx.scalars, ctx.blanks, strict=True)):
        if blank is not None:
            args[position] = torch.empty((), dtype=blank[1], device=given[0].device).expand(blank[0])
        elif scalar is not None:
            args[position] = scalar
    args += [None if g is None else (g.to_dense() if g.is_sparse else g).contiguous() for g in grads]
    results = schema.unpack(ctx.backward_op(*args))
    return tuple(None if place is None else results[place] for place in ctx.places)
