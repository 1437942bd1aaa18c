"""The call that a tool is given, and calls like it with other tensors."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_tvm_ops.builder.replicas import memory_of
from torch_tvm_ops.errors import CallError
from torch_tvm_ops.pytorch import registration
from torch_tvm_ops.pytorch.op import Op
from torch_tvm_ops.spec.arrangement import Leaves
from torch_tvm_ops.spec.binding import Binding, complete
from torch_tvm_ops.spec.dtypes import name_of

Tensors = dict[str, Tensor]
Function = Callable[[Tensors], Tensors]  # from a call's tensors to all that it gives or writes, by name


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie, counted in elements from a well aligned address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(x: Tensor) -> "Layout":
        start = x.untyped_storage().data_ptr() % 16 + x.storage_offset() * x.element_size()
        return Layout(tuple(x.shape), x.stride(), start % 256 // x.element_size())

    @staticmethod
    def dense(shape: Sequence[int], order: Sequence[int] | None = None) -> "Layout":
        """`order` has the axes from the outermost in memory to the innermost."""
        order = range(len(shape)) if order is None else order
        return Layout(tuple(shape), torch.empty_permuted(shape, list(order), device="meta").stride())

    @property
    def order(self) -> list[int]:
        """An axis that is broadcast, or of size 1, keeps its place."""
        telling = [axis for axis, n in enumerate(self.shape) if n > 1 and self.strides[axis]]
        ordered = iter(sorted(telling, key=lambda axis: -self.strides[axis]))
        return [next(ordered) if axis in telling else axis for axis in range(len(self.shape))]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def span(self) -> int:
        """From the first element to just past the last."""
        return len(memory_of(torch.empty_strided(self.shape, self.strides, device="meta")))

    def empty(self, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        memory = torch.empty(self.offset + self.span, dtype=dtype, device=device)
        return memory.as_strided(self.shape, self.strides, self.offset)

    def unbroadcast(self, x: Tensor) -> Tensor:
        """The part of `x` that has memory of its own in this layout."""
        return x[tuple(slice(None if stride else 1) for stride in self.strides)]


@dataclass
class TrialCall:
    """The tensors of one call that `check` tries."""

    values: Tensors  # Nothing writes them. The op and the reference are given copies.
    layouts: dict[str, Layout]  # of the op's copies
    sizes: dict[str, int] = field(default_factory=dict)  # by dimension
    style: str = ""  # how the layouts were disturbed, if they were

    @property
    def key(self) -> tuple[Layout, ...]:
        return tuple(self.layouts.values())

    @property
    def numel(self) -> int:
        return sum(layout.numel for layout in self.layouts.values())


class GivenCall:
    """An op with the arguments that the user gave."""

    def __init__(self, tool: str, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not isinstance(op, Op):
            raise TypeError(f"{tool} takes an Op, as torch_op or tvm_op returns, not {type(op).__name__}")
        self.op, self.definition = op, registration.of(op.name).current
        self.schema = self.definition.schema
        self._count, self._keywords = len(args), tuple(kwargs)
        leaves = Leaves(self.schema, complete(op.name, op.signature, args, kwargs))
        self._given, self._rebuild = leaves.given, leaves.rebuilder()
        for name, x in leaves.tensors.items():
            is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
            if not is_plain or x.is_nested or x.device.type not in ("cpu", "cuda"):
                raise CallError(
                    f"{op.name}{op.signature}\n{tool} runs the op, so argument {name!r} must be "
                    "a plain dense tensor on the CPU or on CUDA"
                )
        self.tensors = {name: x.detach() for name, x in leaves.tensors.items()}
        self.requiring_grad = [name for name, x in leaves.tensors.items() if x.requires_grad]
        self.mutated = [name for name in self.tensors if leaves.parameters[name] in self.schema.mutates]
        self.mutated_results = {f"argument {name!r}": name for name in self.mutated}  # by their titles
        self.device = device_of([*self._given.values(), *args, *kwargs.values()])
        self.layouts = {name: Layout.of(x) for name, x in self.tensors.items()}
        self.binding = None if self.schema.is_traced else self.bind(self.tensors)

    def bind(self, tensors: Tensors) -> Binding:
        return self.definition.bind(self._completed(tensors))

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """As the user passed them, with these in place of the tensors."""
        full = self._completed(tensors)
        return full[: self._count], {key: full[self.schema.names.index(key)] for key in self._keywords}

    def _completed(self, tensors: Mapping[str, Any]) -> list[Any]:
        return self._rebuild([tensors.get(name, value) for name, value in self._given.items()])

    def function(self, callee: Callable[..., Any]) -> Function:
        """The op or its reference. Each result is named as a message would name it."""

        def run(tensors: Tensors) -> Tensors:
            args, kwargs = self.arguments(tensors)
            result = callee(*args, **kwargs)
            outputs = flattened(result) if self.schema.returns else []
            if not all(isinstance(x, Tensor) for x in outputs):
                raise TypeError(f"the op returns tensors, but the reference returned {result!r:.80}")
            named = {f"output {i}" if len(outputs) > 1 else "the output": x for i, x in enumerate(outputs)}
            return named | {title: tensors[name] for title, name in self.mutated_results.items()}

        return run

    def describe(self, layouts: Mapping[str, Layout]) -> str:
        """It reads no tensor, so it works after a fault."""

        def text(name: str, x: Tensor) -> _Text:
            layout = layouts[name]
            words = f"{name_of(x.dtype)}{list(layout.shape)}"
            if layout.strides != Layout.dense(layout.shape).strides and layout.numel:
                words += f" with strides {layout.strides}"
            return _Text(words + f" at offset {layout.offset}" * bool(layout.offset))

        full = self._completed({name: text(name, x) for name, x in self.tensors.items()})
        pairs = (f"{name}={value!r}" for name, value in zip(self.schema.names, full, strict=True))
        return f"{self.op.name}({', '.join(pairs)}) on {self.device}"


class _Text(str):
    __repr__ = str.__str__


def flattened(result: Any) -> list[Any]:
    if isinstance(result, tuple | list):
        return [x for part in result for x in flattened(part)]
    return [result]


def device_of(values: Sequence[Any]) -> torch.device:
    """Where a call runs: a tensor on the CPU may come with those on a GPU."""
    places = (x.device if isinstance(x, Tensor) else x for x in flattened(values))
    found = next((p for p in places if isinstance(p, torch.device) and p.type == "cuda"), torch.device("cpu"))
    return torch.device("cuda", torch.cuda.current_device()) if found == torch.device("cuda") else found


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Makes the device current, and leaves every random generator as it was."""
    stack = contextlib.ExitStack()
    try:
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        try:
            stack.close()
        except RuntimeError:
            if not is_lost(device):  # Otherwise an error that says more is on its way.
                raise


def generators(device: torch.device) -> list[torch.Generator]:
    """Those that a call on the device may draw from."""
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def finish(device: torch.device) -> None:
    """Raises if a kernel has faulted."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_lost(device: torch.device) -> bool:
    """After an illegal access or a device-side assertion, all of CUDA fails until the process ends."""
    try:
        finish(device)
    except RuntimeError:
        return True
    return False
