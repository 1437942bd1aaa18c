"""`x[:, k]` for a symbolic k. torch's own indexing would take its value, and so cost a build for each
position."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Subscripts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            args = (*_selected(args[0], args[1]), *args[2:])
        return func(*args, **kwargs or {})


def _selected(tensor: torch.Tensor, subscript: Any) -> tuple[torch.Tensor, Any]:
    """The tensor less the dimensions that symbols pick from, and the rest of the subscript."""
    items = subscript if type(subscript) is tuple else (subscript,)
    is_basic = all(
        x is None or x is ... or type(x) in (int, slice) or isinstance(x, torch.SymInt) for x in items
    )
    if not is_basic or not any(isinstance(item, torch.SymInt) for item in items):
        return tensor, subscript
    unnamed = tensor.dim() - sum(item is not None and item is not ... for item in items)
    rest, dim = [], 0
    for item in items:
        if isinstance(item, torch.SymInt):
            tensor = tensor.select(dim, item)
        else:
            rest.append(item)
            dim += unnamed if item is ... else item is not None
    return tensor, tuple(rest)
