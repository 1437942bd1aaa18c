"""A name's place in torch's dispatcher, which outlives each of its definitions.

The dispatcher does not expect a kernel to be removed while another thread calls it. So a name's
kernels are registered once, and pass each call to the definition that is current. Defining the name
again only changes which one that is, unless the schema changes too.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_tvm_ops.builder import locks, runtime
from torch_tvm_ops.builder.variant import Variant
from torch_tvm_ops.errors import DefinitionError
from torch_tvm_ops.spec.binding import complete
from torch_tvm_ops.spec.signature import Signature

from . import direct, internals, pausing, schema
from .definition import Definition

BUILT_IN = "torch_tvm_ops"  # the owner of an op that gives way to a user's

_registrations: dict[str, "Registration"] = {}


def current(name: str) -> Definition | None:
    return _registrations[name].current if name in _registrations else None


def check_available(name: str, owner: str) -> None:
    earlier = current(name)
    if earlier is None and internals.is_defined(name):
        raise DefinitionError(f"{name} is already an operator, defined outside this package")
    if earlier is not None and earlier.owner not in (owner, BUILT_IN):
        raise DefinitionError(
            f"{name} is already defined by module {earlier.owner!r}; "
            f"choose another name, or a namespace such as 'mine::{name.partition('::')[2]}'"
        )


def register(definition: Definition) -> "Registration":
    """Makes this the definition that its name runs."""
    name = definition.name
    text, _ = schema.declaration(name, definition.schema)
    try:
        internals.parse_schema(text)
    except RuntimeError as error:
        raise DefinitionError(f"torch does not accept the schema {text}: {error}") from None
    with locks.registration:
        check_available(name, definition.owner)
        if name not in _registrations:
            _registrations[name] = Registration(definition)
            return _registrations[name]
    _registrations[name].replace(definition)
    return _registrations[name]


def of(name: str) -> "Registration":
    if name not in _registrations:
        raise DefinitionError(f"{name} is not defined in this process")
    return _registrations[name]


class Registration:
    def __init__(self, definition: Definition) -> None:
        self._name = definition.name
        self._namespace, self._short_name = definition.name.split("::")
        self.current = definition
        self._native: runtime.NativeOp | None = None
        self._autocast: dict[str, torch.library.Library] = {}  # by dispatch key
        self._for_traces: torch.library.Library | None = None
        self._callees: set[str] = set()  # the ops that its libraries call
        self._declare()
        self.packet = internals.packet(self._name)
        self._adopt(definition)
        direct.attach(self.packet)
        # Besides the direct one, there is one for each schema that the name has had.
        self._overloads = [direct.handle(self.packet), self.packet.default]
        library = self._kernels = self._library()
        library.impl(self._short_name, self._kernel("prepare_and_call"), "CompositeExplicitAutograd")
        library.impl(self._short_name, self._kernel("call_with_gradient"), "Autograd")
        for key in ("Negative", "Conjugate", "ZeroTensor"):
            library.impl(self._short_name, self._kernel("with_lazy_tensors"), key)
        torch.library.register_fake(self._name, self._kernel("fake"), lib=library)
        torch.library.register_vmap(self._name, lambda *a, **k: self.current.vmap(*a, **k), lib=library)
        if runtime.is_loaded():
            self._activate()

    def replace(self, definition: Definition) -> None:
        with locks.registration:
            declaration = schema.declaration(self._name, definition.schema)
            keeps_dispatcher = declaration == self._declaration and not self._autocast
            if keeps_dispatcher:
                earlier = self._switch(definition)
        if not keeps_dispatcher:
            with pausing.paused(self._ways_in()), locks.registration:
                earlier = self._switch(definition)
                self._declare_again()
        earlier.forget_traces()

    def install(
        self,
        definition: Definition,
        signature: Signature,
        variants: Iterable[Variant],
        device: torch.device,
        copies: bool,
    ) -> None:
        """Hands variants to the C++ kernels, unless their definition has been replaced meanwhile."""
        with locks.registration:
            for variant in variants if definition is self.current else ():
                self._callees.update(call["name"] for call in variant.facts.callees)
                self._activate().install(signature, variant, device, copies, definition.voice)

    def with_native(self, definition: Definition, change: Callable[[runtime.NativeOp], None]) -> None:
        with locks.registration:
            if definition is self.current:
                change(self._activate())

    def restart(self, definition: Definition) -> None:
        with locks.registration:
            if definition is self.current and self._native is not None:
                self._native.redefine(definition.schema)

    def enable_autocast(self, key: str) -> None:
        with locks.registration:
            if key not in self._autocast:
                self._autocast[key] = self._library()
                self._autocast[key].impl(self._short_name, self._kernel("autocast"), key)

    def _adopt(self, definition: Definition) -> None:
        definition.packet, definition.install = self.packet, functools.partial(self.install, definition)
        definition.with_native = functools.partial(self.with_native, definition)
        if definition.schema.is_traced and self._for_traces is None:
            self._for_traces = self._library()
            self._for_traces.impl(self._short_name, self._kernel("under_vmap"), "FuncTorchVmapMode")
        definition.restart = functools.partial(self.restart, definition)

    def _library(self) -> torch.library.Library:
        return torch.library.Library(self._namespace, "FRAGMENT")

    def _kernel(self, method: str) -> Any:
        """torch leaves out trailing defaults, and passes keyword-only arguments by name."""

        def kernel(*args: Any, **kwargs: Any) -> Any:
            definition = self.current
            return getattr(definition, method)(*complete(self._name, definition.signature, args, kwargs))

        return kernel

    def _activate(self) -> runtime.NativeOp:
        if self._native is None:
            self._native = runtime.NativeOp(self._name, self.current.schema)
            direct.speed_up(self.packet, self._name)
        return self._native

    def _switch(self, definition: Definition) -> Definition:
        """Returns the earlier definition. Its code stops being called before the new one is seen."""
        if self._native is not None:
            self._native.redefine(definition.schema)
        self._adopt(definition)
        earlier, self.current = self.current, definition
        earlier.is_current = False
        self._callees = set()
        return earlier

    def _declare(self) -> None:
        text, tags = self._declaration = schema.declaration(self._name, self.current.schema)
        self._schema = self._library()
        self._schema.define(text, tags=tags)

    def _declare_again(self) -> None:
        while self._autocast:
            internals.remove(self._autocast.popitem()[1])
        internals.remove(self._schema)
        self._declare()
        self._overloads.append(internals.renew_overload(self.packet, self._overloads))
        if self._native is not None:
            direct.speed_up(self.packet, self._name)

    def _ways_in(self) -> list[Any]:
        """The handles whose calls can reach this op: its own, and those of the ops that call it."""
        with locks.registration:
            reaching = [self]
            for callee in reaching:
                callers = (each for each in _registrations.values() if callee._name in each._callees)
                reaching += [caller for caller in callers if caller not in reaching]
            return [handle for each in reaching for handle in (each.packet, *each._overloads)]
