"""The ops that serve a derived gradient, for one kind of call."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_tvm_ops.builder.encoding import encode_gradient
from torch_tvm_ops.spec.binding import Binding
from torch_tvm_ops.spec.gradient import Saves

from . import schema


class _Recording(threading.local):
    result: Any = None  # of the call that is being recorded, for the Function's forward to return


recording = _Recording()


def requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


@dataclass(frozen=True)
class Derivation:
    """`save` and `backward` here do what csrc/runtime/gradient.h does, for tensors that it does not take."""

    saves: Saves
    forward_op: Any  # the op itself, or one that also returns the saved values
    backward_op: Any
    places: tuple[int | None, ...]  # for each argument, which of the backward's results is its gradient
    unread: tuple[bool, ...]  # for each argument
    fills_zeros: bool  # The backward needs a gradient for every result, used or not.
    constants: tuple[int, ...] = ()  # the results of `forward_op` that have no gradient, whatever their dtype

    def encode(self, node_name: str, binding: Binding) -> bytes:
        names = self.forward_op.name(), self.backward_op.name()
        return encode_gradient(
            node_name, binding, self.saves, self.places, *names, self.fills_zeros, self.constants
        )

    def save(self, ctx: Any, args: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
        ctx.set_materialize_grads(self.fills_zeros)
        ctx.mark_non_differentiable(*(results[position] for position in self.constants))
        ctx.backward_op, ctx.places, ctx.constants = self.backward_op, self.places, self.constants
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
            shape, dtype = blank
            args[position] = torch.empty([1] * len(shape), dtype=dtype, device=given[0].device).expand(shape)
        elif scalar is not None:
            args[position] = scalar
    args += [None if grad is None or i in ctx.constants else _dense(grad) for i, grad in enumerate(grads)]
    results = schema.unpack(ctx.backward_op(*args))
    found = [None if place is None else results[place] for place in ctx.places]
    return tuple(
        None if x is None or x.dtype == torch.bool else x for x in found
    )  # A trace's way to say None.


def _dense(grad: torch.Tensor) -> torch.Tensor:
    """A compiled graph gives the op contiguous arguments anyway."""
    return (grad if grad.layout == torch.strided else grad.to_dense()).contiguous()
