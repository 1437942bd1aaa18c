"""What a traced function may not do. Each error has the user's line, and what to do instead."""

import contextlib
import functools
import linecache
import pkgutil
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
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

from torch_tvm_ops.builder import locate
from torch_tvm_ops.errors import CallError, CompileError

from .function import storage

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
