"""The operators that torch spells out in simpler ones while it traces, so that rules/ need not know them.

An operator is listed only if all that it becomes has a rule. Any other is better left whole, as one call.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

from . import early_decompositions

aten = torch.ops.aten
early_decompositions.correct()  # Both the tracer and the back end import this file before they trace.

_ELEMENTWISE = """
    celu deg2rad elu elu_backward frac gelu_backward glu glu_backward hardshrink hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward heaviside isneginf isposinf
    leaky_relu_backward logit log_sigmoid_backward mish mish_backward nan_to_num rad2deg sigmoid_backward
    silu_backward sinc softplus_backward softshrink tanh_backward threshold threshold_backward xlogy
    _prelu_kernel native_dropout_backward
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss
    huber_loss_backward mse_loss mse_loss_backward nll_loss_backward smooth_l1_loss smooth_l1_loss_backward
    soft_margin_loss
"""
_REDUCTIONS = """
    _log_softmax_backward_data _softmax_backward_data _fused_rms_norm_backward native_layer_norm_backward
    count_nonzero logsumexp nansum
"""
_MOVES = "roll rot90 select_backward slice_backward diagonal_backward pixel_shuffle pixel_unshuffle"
_FOR_EACH = """
    abs add addcdiv addcmul clamp_max clamp_min copy div exp lerp log maximum minimum mul neg pow reciprocal
    rsqrt sigmoid sign sqrt sub tanh
"""

# The one table that applies while a gradient is traced, too. torch has fake results only for `_unique2`.
FOR_GRADIENTS: dict[Any, Callable[..., Any]] = {
    aten._unique.default: lambda *args, **kwargs: aten._unique2(*args, **kwargs)[:2]
}


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    names = (_ELEMENTWISE + _LOSSES + _REDUCTIONS + _MOVES).split()
    packets = [getattr(aten, name) for name in names if hasattr(aten, name)]
    found = get_decompositions(packets) | FOR_GRADIENTS
    for loss in (aten.huber_loss.default, aten.soft_margin_loss.default):
        found[loss] = functools.partial(_in_the_inputs_dtype, found[loss])
    for name in _FOR_EACH.split():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in packet.overloads():
            if not overload.endswith("out") and not (name.startswith("addc") and overload == "Tensor"):
                found[getattr(packet, overload)] = functools.partial(_for_each, name)
    return found


def _in_the_inputs_dtype(loss: Callable[..., torch.Tensor], x: torch.Tensor, *args: Any) -> torch.Tensor:
    """As in eager. torch's decomposition promotes to the target's."""
    return loss(x, *args).to(x.dtype)


def _for_each(name: str, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """One operator for each tensor, so that all of an optimizer's steps on it make one kernel."""
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    rows = zip(*(arg if isinstance(arg, list | tuple) else [arg] * count for arg in args), strict=True)
    if name.startswith("addc"):
        return [getattr(aten, name)(*row[:3], value=row[3] if len(row) > 3 else 1) for row in rows]
    function = getattr(aten, {"maximum": "clamp_min", "minimum": "clamp_max"}.get(name, name))
    return [function(*row, **kwargs) for row in rows]
