"""The backward of a call that has no gradient. It raises, so the forward can still be used."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from . import internals
from .derivation import requires_grad

# torch.compile traces a backward while it compiles the forward. Raising from inside an op lets
# that succeed, so the error comes only if the backward runs.
_library = torch.library.Library("torch_tvm_ops", "FRAGMENT")
_library.define("missing_gradient(Tensor grad, SymInt[] size, ScalarType dtype, str why) -> Tensor")


def _raise(grad: torch.Tensor, size: Sequence[int], dtype: torch.dtype, why: str) -> torch.Tensor:
    raise RuntimeError(why)


_library.impl("missing_gradient", _raise, "CompositeExplicitAutograd")
_library.impl("missing_gradient", torch.library.fallthrough_kernel, "Autograd")
_library.impl("missing_gradient", lambda g, size, dtype, _: g.new_empty(size, dtype=dtype), "Meta")


def message(name: str, reason: object = None) -> str:
    return f"{name} has no gradient: {f'{reason}; ' if reason else ''}give it one with register_autograd"


def layouts(args: Sequence[Any]) -> list[Any]:
    return [(arg.shape, arg.dtype) if requires_grad(arg) else None for arg in args]


def backward(grad: torch.Tensor, of_arguments: list[Any], why: str) -> tuple[Any, ...]:
    refuse = torch.ops.torch_tvm_ops.missing_gradient
    return tuple(layout and refuse(grad, *layout, why) for layout in of_arguments)


def refuse_mutation(mutated: Mapping[str, Any], error: Callable[[str], Exception]) -> None:
    for name, tensor in mutated.items():
        if requires_grad(tensor):
            raise error(
                f"argument {name!r} is mutated, but it requires grad; "
                "call the op under torch.no_grad(), or pass a detached tensor"
            )


def record_mutation(op: str, mutated: Mapping[str, Any], args: Sequence[Any]) -> None:
    record_writes({x: f"{op} has no gradient for writing {name!r}" for name, x in mutated.items()}, args)


def record_writes(messages: Mapping[Any, str], args: Sequence[Any]) -> None:
    """`messages` has what to raise for each tensor that was written."""
    sources = [arg for arg in args if requires_grad(arg)]
    with internals.allow_single_level_function():
        for tensor, message in messages.items():
            if tensor is not None and tensor.is_floating_point():
                Mutated.apply(message, tensor, *sources)


class Mutated(internals.SingleLevelFunction):
    """Records that a tensor now depends on arguments that need gradients."""

    @staticmethod
    def forward(ctx: Any, why: str, tensor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.why, ctx.layouts = why, layouts((why, tensor, *sources))
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return backward(grad, ctx.layouts, ctx.why)
