"""What `data_ptr()` gives while tracing. A launcher may move it, test its alignment, pass it to a kernel, or
put it in a tensor for one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from torch_tvm_ops.frontends.traced.refusals import Refused

ALIGNMENT = 16
Misalignment = Callable[[torch.Tensor], Any]  # a tensor's address, less some multiple of ALIGNMENT


def _refuse(*_: object) -> NoReturn:
    raise Refused(
        "it uses the value of a `data_ptr()`, and a traced tensor has no memory; an address can only be "
        f"moved, tested for up to {ALIGNMENT} bytes of alignment, and given to a Triton kernel, alone or in "
        "a tensor"
    )


@dataclass(frozen=True, eq=False, repr=False)
class Address:
    tensor: torch.Tensor
    misalignment: Misalignment
    offset: Any = 0  # in bytes

    def __add__(self, offset: Any) -> "Address":
        return replace(self, offset=self.offset + offset) if _is_integer(offset) else _refuse()

    def __sub__(self, offset: Any) -> "Address":
        return self + -offset if _is_integer(offset) else _refuse()

    def __mod__(self, divisor: int) -> Any:
        return _refuse() if ALIGNMENT % divisor else (self.misalignment(self.tensor) + self.offset) % divisor

    def __and__(self, mask: int) -> Any:
        return self % (mask + 1)

    __radd__ = __add__
    __eq__ = __lt__ = __gt__ = __le__ = __ge__ = __hash__ = __bool__ = __index__ = __int__ = _refuse
    __floordiv__ = __mul__ = _refuse


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | torch.SymInt)


@dataclass(frozen=True)
class AddressTensor:
    """`torch.tensor([a.data_ptr(), ...])`. Wherever it is sent, it is made on the GPU at the launch."""

    items: tuple[Any, ...]  # Addresses and integers
    shape: torch.Size
    dtype: torch.dtype

    def to(self, *args: Any, **kwargs: Any) -> "AddressTensor":
        dtypes = [x for x in (self.dtype, *args, *kwargs.values()) if isinstance(x, torch.dtype)]
        return replace(self, dtype=dtypes[-1]) if dtypes[-1] in (torch.int64, torch.uint64) else _refuse()

    cuda = contiguous = pin_memory = to

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "data_ptr" or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        if name not in ("stride", "size", "numel", "dim", "ndim", "element_size"):
            _refuse()
        return getattr(torch.empty(self.shape, dtype=self.dtype, device="meta"), name)

    __getitem__ = __add__ = _refuse


class Addresses(TorchFunctionMode):
    def __init__(self, misalignment: Misalignment) -> None:
        super().__init__()
        self._misalignment = misalignment

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.data_ptr:
            return Address(args[0], self._misalignment)
        if (
            func in (torch.tensor, torch.as_tensor, torch.asarray)
            and args
            and isinstance(args[0], list | tuple)
        ):
            if any(isinstance(item, Address) for item in pytree.tree_leaves(args[0])):
                shape = torch.tensor(pytree.tree_map(lambda _: 0, args[0])).shape
                return AddressTensor(tuple(pytree.tree_leaves(args[0])), shape, torch.int64).to(**kwargs)
        return func(*args, **kwargs)
