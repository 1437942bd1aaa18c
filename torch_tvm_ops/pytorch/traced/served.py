"""What the rules for gradients, vmap and DTensor need of a traced op."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch_tvm_ops.builder.family import Member, Traces
from torch_tvm_ops.builder.runtime import NativeOp, Voice
from torch_tvm_ops.frontends.traced.function import TracedFunction
from torch_tvm_ops.frontends.traced.others import Others
from torch_tvm_ops.pytorch.declaration import Declaration
from torch_tvm_ops.spec.binding import Binding
from torch_tvm_ops.spec.schema import Schema

from .calls import TracedCall


class Served(Protocol):
    name: str
    schema: Schema
    recipe: Traces
    with_native: Callable[[Callable[[NativeOp], None]], None]

    @property
    def overload(self) -> Any: ...
    @property
    def has_own_backward(self) -> bool: ...
    @property
    def voice(self) -> Voice: ...
    @property
    def others(self) -> Others: ...

    def call(self, args: Sequence[Any], device_type: str | None = None) -> TracedCall: ...

    def find(self, call: TracedCall) -> tuple[Member, Binding]: ...

    def derive(self, role: str, function: TracedFunction) -> Declaration:
        """Defines another op, which serves this one."""
