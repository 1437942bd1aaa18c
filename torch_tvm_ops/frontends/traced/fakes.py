"""Corrects the fake results that torch gets wrong.

A trace believes them. With a wrong dtype, it drops a cast that is needed, or refuses the real result.
A correction does no harm in a release that has mended the fault.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils import _pytree as pytree

aten = torch.ops.aten
_Dtypes = dict[int, torch.dtype]  # by the result's position


def correct(mode: FakeTensorMode) -> None:
    """Changes the mode itself. A subclass would not do, as higher-order operators find their rules by a
    mode's exact type."""

    def dispatch(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.unique_consecutive.default and len(args) > 3 and args[3] is not None:
            # A negative `dim` would give the result another rank.
            args = (*args[:3], torch._prims_common.canonicalize_dim(args[0].dim(), args[3]))
        results = FakeTensorMode.dispatch(mode, func, types, args, kwargs or {})
        if func not in _TRUE_DTYPES:
            return results
        leaves, structure = pytree.tree_flatten(results)
        with mode:
            for position, dtype in _TRUE_DTYPES[func](*args).items():
                if (fake := leaves[position]) is not None and fake.dtype != dtype:
                    leaves[position] = fake.new_empty_strided(fake.shape, fake.stride(), dtype=dtype)
        return pytree.tree_unflatten(leaves, structure)

    vars(mode)["dispatch"] = dispatch


def _unique(*_: Any) -> _Dtypes:
    """torch 2.11 gives the indices and counts the argument's dtype."""
    return {1: torch.int64, 2: torch.int64}


def _bincount(indices: torch.Tensor, weights: torch.Tensor | None = None, *_: Any) -> _Dtypes:
    """With no indices, eager gives int64. A number that comes from data is taken not to be 0."""
    if weights is None or guard_or_false(indices.numel() == 0):
        return {0: torch.int64}
    return {0: torch.float32 if weights.dtype == torch.float32 else torch.float64}


def _norm(x: torch.Tensor, *others: Any) -> _Dtypes:
    """On the CPU, the statistics are float32 if the parameters are, as under autocast."""
    is_mixed = x.is_cpu and any(torch.is_tensor(p) and p.dtype == torch.float32 for p in others)
    return {1: torch.float32, 2: torch.float32} if is_mixed else {}


def _updating_norm(x: torch.Tensor, *others: Any) -> _Dtypes:
    """The last two results are the new running statistics. They keep their dtypes; torch widens them."""
    _, _, mean, variance, *_ = others
    return _norm(x, *others) | {-2: mean.dtype, -1: variance.dtype}


def _like_the_first(x: torch.Tensor, *_: Any) -> _Dtypes:
    return {0: x.dtype}


_TRUE_DTYPES: dict[Any, Callable[..., _Dtypes]] = {
    aten._unique2.default: _unique,
    aten.unique_dim.default: _unique,
    aten.unique_consecutive.default: _unique,
    aten.bincount.default: _bincount,
    aten.native_layer_norm.default: _norm,
    aten.native_group_norm.default: _norm,
    aten.native_batch_norm.default: _norm,
    aten._native_batch_norm_legit.default: _norm,
    aten._native_batch_norm_legit.no_stats: _norm,
    aten._native_batch_norm_legit_functional.default: _updating_norm,
    aten._native_batch_norm_legit_no_training.default: _norm,
    aten._batch_norm_with_update.default: _norm,
    aten._batch_norm_with_update_functional.default: _updating_norm,
    aten._batch_norm_no_update.default: _norm,
    aten.native_group_norm_backward.default: _like_the_first,
    aten.normal.Tensor_Tensor: _like_the_first,
    aten.huber_loss.default: _like_the_first,
    aten.soft_margin_loss.default: _like_the_first,
}
