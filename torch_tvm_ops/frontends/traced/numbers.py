"""Has symbolic sizes and scalars act as plain ones would, where Python or torch would tell them apart."""

import sys
import traceback
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .formulas import hint
from .refusals import is_users

_ARITHMETIC = [
    f"__{side}{name}__"
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
    for side in ("", "r")
]


class NeedsOurLen(BaseException):
    """Python's `len` takes the value of a tensor's size. The function is traced again, with ours among the
    globals of the module that called it. It is no Exception, lest that module catch it."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names


def length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, FunctionalTensor) and value.dim() else len(value)


class Numbers(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__len__ and args[0].dim() and _is_symbol(args[0].shape[0]):
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            caller = next((frame for frame in frames if is_users(frame.f_code.co_filename)), None)
            if caller and "len" in caller.f_code.co_names and "len" not in caller.f_globals:
                raise NeedsOurLen(caller.f_globals)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            args = (*_selected(args[0], args[1]), *args[2:])
        if (
            func in (torch.tensor, torch.as_tensor)
            and args
            and any(map(_is_symbol, pytree.tree_leaves(args[0])))
        ):
            return _tensor_of_symbols(*args, **kwargs or {})
        if (
            func is torch.tensor and str((kwargs or {}).get("device")) == "meta"
        ):  # There it would hold no data.
            return func(*args, **kwargs | {"device": "cpu"}).to("meta")
        result = func(*args, **kwargs or {})
        return torch.Size(map(disguised, result)) if type(result) is torch.Size else disguised(result)


def _is_symbol(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat)


def _tensor_of_symbols(data: Any, dtype: Any = None, device: Any = None, **options: Any) -> torch.Tensor:
    """A kernel writes it. torch would take the value of each symbol, or make it on the CPU and copy that."""
    like = torch.tensor(pytree.tree_map(hint, data), dtype=dtype, device="cpu")
    items = [torch.scalar_tensor(x, dtype=like.dtype, device=device) for x in pytree.tree_leaves(data)]
    return torch.stack(items).view(like.shape).requires_grad_(options.get("requires_grad", False))


def disguised(value: Any) -> Any:
    """A symbol that passes the user's `isinstance(k, int)`, as the real number would, but not torch's."""
    return _DISGUISES[type(value)](value.node) if type(value) in _DISGUISES else value


def bit_length(n: Any) -> int:
    """Its guard is the range of numbers that have this one."""
    length, size = int(hint(n)).bit_length(), n if n >= 0 else -n
    bool(size < 1 << length), bool(size >= (1 << length) // 2)  # Asking makes the guards.
    return length


def _disguise(symbolic: type, plain: type) -> type:
    def seen_as(self: object) -> type:
        return plain if is_users(sys._getframe(1).f_code.co_filename) else type(self)

    def keeping_it(name: str) -> Any:
        return lambda *operands: disguised(getattr(symbolic, name)(*operands))

    members = {name: keeping_it(name) for name in (*_ARITHMETIC, "__neg__") if hasattr(symbolic, name)}
    members |= {"bit_length": bit_length} if plain is int else {}
    return type(symbolic.__name__, (symbolic,), {**members, "__class__": property(seen_as)})


_DISGUISES = {torch.SymInt: _disguise(torch.SymInt, int), torch.SymFloat: _disguise(torch.SymFloat, float)}


def _selected(tensor: torch.Tensor, subscript: Any) -> tuple[torch.Tensor, Any]:
    """The tensor less the dimensions that symbols pick from, and the rest of the subscript. torch's own
    `x[:, k]` would take the value of k, and so cost a build for each position."""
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
