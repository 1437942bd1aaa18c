"""Which tensor owns each piece of memory, and whether the function may write there.

It may write to what it allocated, and to an argument in `mutates_args`. There is one exception. Liger's RoPE
has its kernel rotate `q` where it lies, and returns that memory as its result, only to save an allocation. So
where an autograd.Function returns an argument's memory that a kernel wrote, the kernel gets a copy, and the
argument stays as it was. steps.py still refuses that if nothing uses the result.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from .function import storage
from .layouts import restore_strides
from .refusals import CAPTURED, Refused, is_traced, undeclared

aten = torch.ops.aten


class Watch(TorchDispatchMode):
    """Sees each operator before functionalization does, and so each write and each view."""

    supports_higher_order_operators = True

    def __init__(
        self, arguments: Mapping[str, FunctionalTensor], mutable: Iterable[str], parameters: Mapping[str, str]
    ) -> None:
        """All three go by the leaves' names."""
        super().__init__()
        self._constant = {
            storage(x): parameters[name] for name, x in arguments.items() if name not in mutable
        }
        self._arguments = arguments
        self._roots: dict[int, torch.Tensor] = {storage(x): x for x in arguments.values()}
        self._is_launching = False
        self._overwritten: dict[int, str] = {}  # the constant arguments that a launch wrote, with its line
        self._borrowed: set[int] = set()

    def root_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first tensor to have its memory, of which all the others that do are views."""
        return self._roots.setdefault(storage(tensor), tensor if tensor._base is None else tensor._base)

    @contextlib.contextmanager
    def launching(self, written: Iterable[torch.Tensor], line: str) -> Iterator[None]:
        """For a kernel's writes, which autograd does not see in eager either."""
        self._overwritten |= {storage(x): line for x in written if storage(x) in self._constant}
        self._is_launching = True
        try:
            with torch._C._AutoDispatchBelowADInplaceOrView():
                yield
        finally:
            self._is_launching = False

    def handed_on(self, results: Any, given: Sequence[Any] = ()) -> Any:
        """Notes what an autograd.Function returns. One that it marked dirty comes back as the very tensor
        that was `given`, and is meant as a mutation."""
        tensors = (x for x in pytree.tree_leaves(results) if isinstance(x, FunctionalTensor))
        returned = {storage(x) for x in tensors if not any(x is argument for argument in given)}
        self._borrowed |= returned & self._overwritten.keys()
        return results

    def mutations(self, changed: Mapping[str, FunctionalTensor]) -> dict[str, FunctionalTensor]:
        """Those of the changed arguments that the op is to change. It raises for one that is not declared."""
        for key in map(storage, changed.values()):
            if key in self._constant and key not in self._borrowed:
                raise Refused(f"{undeclared(self._constant[key])}\n  {self._overwritten.get(key, '')}")
        return {name: x for name, x in changed.items() if storage(x) not in self._constant}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            raise Refused(
                f"it uses {func}, which holds a graph of its own; use torch.where, or call it outside the op"
            )
        kwargs = kwargs or {}
        if func not in (aten.lift_fresh.default, aten.lift_fresh_copy.default):  # as in torch.tensor([1, 2])
            for value in pytree.arg_tree_leaves(*args, **kwargs):
                if isinstance(value, torch.Tensor) and not is_traced(value):
                    raise Refused(CAPTURED)
                if isinstance(value, torch.Generator):
                    raise Refused("it uses a generator of its own; leave that out, and seed torch's")
        if func._schema.is_mutable and not self._is_launching:
            roots = [*map(self.root_of, self._checked_writes(func, args, kwargs))]
            results = func(*args, **kwargs)
            for root in roots if torch.Tag.inplace_view not in func.tags else ():
                restore_strides(root)
            return results
        # `_base` does not lead back through a detach, so a root is noted as its first view is made.
        if func.is_view and isinstance(args[0], FunctionalTensor):
            self.root_of(args[0])
        return func(*args, **kwargs)

    def _checked_writes(self, func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
        given = dict(zip((p.name for p in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(p.name) for p in func._schema.arguments if p.is_write]
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(written)):
            if torch.Tag.inplace_view in func.tags:
                if name := next((name for name, x in self._arguments.items() if x is tensor), None):
                    raise Refused(f"it changes the shape or strides of {name!r}; make a view of that instead")
            elif name := self._constant.get(storage(tensor)):
                raise Refused(undeclared(name))
        return [x for x in pytree.tree_leaves(written) if isinstance(x, FunctionalTensor)]
