"""What a traced function may not do. Each error has the user's line, and what to do instead."""

import contextlib
import functools
import linecache
import pkgutil
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torch_tvm_ops.builder import locate
from torch_tvm_ops.errors import CallError, CompileError

from .function import storage
from .layouts import restore_strides

aten = torch.ops.aten
_PACKAGES = tuple(
    f"{folder}/"
    for folder in (
        *torch.__path__,
        *sympy.__path__,
        *locate.package_dirs("triton"),
        Path(__file__).parents[2],
    )
)

_BRANCH = (
    "it decides something from a tensor's data, which a trace cannot do; compute both sides and choose with "
    "torch.where, or decide outside the op. For a size, state what is known of it with torch._check"
)
CAPTURED = (
    "it uses a tensor from outside the function, which would be frozen into the op; pass it as an argument"
)
_NO_SHAPES = (
    "torch cannot tell the shapes of {}'s results without running it; give it a register_fake, or call it "
    "outside the op"
)
_MEMORY = (
    "it reads a tensor's memory from Python, and a traced tensor has none; use torch's operators, or an Op"
)
RESEEDS = (
    "it draws random numbers and sets the generator's state, as a seed, fork_rng and a checkpoint do; "
    "do that outside the op"
)
_GRAD = "it uses an argument's .grad, which an op is not given; pass the gradients as arguments"
_DATA = "it assigns to a tensor's .data; write to it with copy_"
_SEEDERS = (
    "torch.manual_seed", "torch.seed", "torch.set_rng_state", "torch.random.manual_seed",
    "torch.random.set_rng_state", "torch.cuda.manual_seed", "torch.cuda.manual_seed_all",
    "torch.cuda.set_rng_state",
)  # fmt: skip
_OFFSET = "it depends on where an argument lies in its storage; take a slice of the argument instead"


class Refused(CompileError):
    """No other way of tracing would do better."""


class Raised(CompileError, CallError):
    """The function raised. Either the call is wrong, or torch cannot trace it: the two look alike."""


@functools.cache
def is_users(file: str) -> bool:
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages/" not in file
    return not is_standard and not file.startswith((*_PACKAGES, "<frozen", "<eval_with_key"))


def _line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first that is the user's."""
    for frame, number in frames:
        is_torchs = (frame.f_code.co_filename, frame.f_code.co_name) == (
            "<string>",
            "<lambda>",
        )  # make_fx makes one.
        if is_users(file := frame.f_code.co_filename) and not is_torchs:
            return f'File "{file}", line {number}\n    {linecache.getline(file, number).strip()}'.rstrip()
    return ""


def users_line() -> str:
    return _line(traceback.walk_stack(sys._getframe()))


def line_of(error: BaseException) -> str:
    return _line(reversed(list(traceback.walk_tb(error.__traceback__))))


def explained(name: str, error: Exception) -> CompileError:
    kind: type[CompileError] = Refused
    if isinstance(error, GuardOnDataDependentSymNode | fake_tensor.DataDependentOutputException):
        why = _BRANCH
    elif isinstance(
        error, fake_tensor.UnsupportedOperatorException | fake_tensor.DynamicOutputShapeException
    ):
        why = _NO_SHAPES.format(error.func)
    elif isinstance(error, Refused):
        why = str(error)
    else:
        kind, why = Raised, f"{type(error).__name__}: {error}"
    return kind(f"cannot trace {name}: {why.rstrip()}\n  {line_of(error)}".rstrip())


@contextlib.contextmanager
def watching_the_generator() -> Iterator[list[str]]:
    """Gives the lines at which this thread sets the generator's state. A trace cannot, and so that is left
    undone."""
    lines, thread = list[str](), threading.get_ident()

    def watched(seeder: Callable[..., Any]) -> Callable[..., Any]:
        def note(*args: Any, **kwargs: Any) -> Any:
            return lines.append(users_line()) if threading.get_ident() == thread else seeder(*args, **kwargs)

        return note

    with contextlib.ExitStack() as patches:
        for name in _SEEDERS:
            patches.enter_context(mock.patch(name, watched(pkgutil.resolve_name(name))))
        yield lines


class Watch(TorchDispatchMode):
    """Sees each operator before functionalization does."""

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
        """Notes what an autograd.Function returns. Many save memory by having a kernel write their result
        over an input. That is no mutation that a caller relies on, so the op works on a copy. One that
        was marked dirty, and so comes back as the very tensor that was `given`, is meant as a mutation."""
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
        if func.is_view and isinstance(
            args[0], FunctionalTensor
        ):  # `_base` does not lead back through a detach.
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


def undeclared(name: str) -> str:
    return f"it writes to {name!r}; name that parameter in mutates_args, or write to a clone"


def is_traced(tensor: torch.Tensor) -> bool:
    """In this trace: a function may have kept one from an earlier."""
    if isinstance(tensor, FunctionalTensor):
        inner: Any = torch._from_functional_tensor(tensor.elem)
        mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        return mode is None or getattr(inner, "fake_mode", mode) is mode
    return isinstance(tensor, fake_tensor.FakeTensor) or tensor._is_zerotensor()


class WatchMethods(TorchFunctionMode):
    """Sees what no operator does. Only the user's own offsets count: torch's formulas use ones that they
    traced."""

    def __init__(self, arguments: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._storages = {storage(x) for x in arguments if isinstance(x, FunctionalTensor)}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        if name in ("numpy", "__array__", "__dlpack__"):
            raise Refused(_MEMORY)
        attribute = (
            getattr(getattr(func, "__self__", None), "__name__", "") if name in ("__get__", "__set__") else ""
        )
        if attribute == "grad" and storage(args[0]) in self._storages:
            raise Refused(_GRAD)
        if (attribute, name) == ("data", "__set__"):
            raise Refused(_DATA)
        if name == "storage_offset" or (name.startswith("as_strided") and _has_offset(name, args, kwargs)):
            if (
                isinstance(args[0], FunctionalTensor)
                and storage(args[0]) in self._storages
                and not _is_replayed(func)
            ):
                raise Refused(_OFFSET)
        return func(*args, **kwargs)


def _is_replayed(func: Any) -> bool:
    return isinstance(func, torch._ops.OpOverload)


def _has_offset(name: str, args: Any, kwargs: Any) -> bool:
    offsets = [*args[3 + ("scatter" in name) :], kwargs.get("storage_offset")]
    return any(offset is not None for offset in offsets)
