"""Chooses what a call saves for its derived gradient, and defines the ops that go with that."""

from collections.abc import Callable
from typing import Protocol

import torch

from torch_tvm_ops.builder.family import Member
from torch_tvm_ops.builder.recipe import Recipe
from torch_tvm_ops.builder.variant import identity
from torch_tvm_ops.spec.binding import Binding
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.gradient import ARGUMENTS, Saves, backward_signature, may_be_absent, saving_signature
from torch_tvm_ops.spec.schema import Schema
from torch_tvm_ops.spec.signature import Signature
from torch_tvm_ops.spec.target import CPU

from . import internals
from .declaration import Declaration
from .derivation import Derivation, requires_grad


class Handle(Protocol):
    @property
    def _definition(self) -> Declaration: ...


# A derived backward or saving forward is itself an op, with a gradient of its own. This defines one: it takes
# the name of the op that it serves, a suffix for its own name, its signature and its recipe.
Define = Callable[[str, str, Signature | Schema, Recipe], Handle]


class Deriver:
    """Each method gives None if the op's gradient cannot be derived."""

    def __init__(self, op: Declaration, define: Define) -> None:
        self._op, self._define = op, define
        self._backwards: dict[tuple[Recipe, tuple[str, ...], Saves], Handle | None] = {}
        self._chosen: dict[object, Saves] = {}

    def for_native(self, binding: Binding) -> Derivation | None:
        """Only the C++ node can tell that the caller has changed a saved output, and compute it again."""
        return self._derivation(binding, self._best_saves(binding, may_share_outputs=True))

    def for_python(self, binding: Binding) -> Derivation | None:
        """Saving values puts another op in this one's place, which will not do where it is known by name:
        to vmap's and DTensor's rules, a FLOP counter, a checkpoint's policy."""
        tensors = (arg for arg in binding.arguments.values() if isinstance(arg, torch.Tensor))
        wrapped = list(filter(internals.is_wrapped, tensors))
        is_concrete = all(type(binding.values[name]) is int for name in binding.signature.specialize)
        if not is_concrete or not all(map(internals.is_traced, wrapped)):
            return self._derivation(binding, ARGUMENTS)
        saves = self._best_saves(binding, may_share_outputs=False)
        is_watched = not wrapped and internals.has_dispatch_mode()
        return self._derivation(binding, ARGUMENTS if saves.values and is_watched else saves)

    def backward(self, member: Member, wanted: tuple[str, ...], saves: Saves) -> Handle | None:
        """The op that computes the gradients of the `wanted` arguments."""
        forward, recipe = member
        if (key := (recipe, wanted, saves)) not in self._backwards:
            backward = None if forward.mutates else recipe.backward(forward, wanted, saves)
            signature = backward_signature(forward, wanted, saves)
            self._backwards[key] = None if backward is None else self._new_op("backward", signature, backward)
        return self._backwards[key]

    def _new_op(self, role: str, signature: Signature, recipe: Recipe) -> Handle:
        handle = self._define(self._op.name, f"{role}{self._op.edition or ''}", signature, recipe)
        handle._definition.derived_from = self._op.name
        handle._definition.is_backward = role == "backward"
        return handle

    def _wanted(self, binding: Binding) -> tuple[Member, tuple[str, ...]]:
        member = self._op.member(list(binding.arguments.values()))
        needed = tuple(name for name, arg in binding.arguments.items() if requires_grad(arg))
        return member, member.recipe.gradients(needed)

    def _best_saves(self, binding: Binding, may_share_outputs: bool) -> Saves:
        member, wanted = self._wanted(binding)
        key = (member.recipe, repr(identity(Case(binding, CPU))), wanted, may_share_outputs)
        if key not in self._chosen:
            with internals.outside_tracing():
                self._chosen[key] = member.recipe.saves(binding, wanted, may_share_outputs)
        return self._chosen[key]

    def _derivation(self, binding: Binding, saves: Saves) -> Derivation | None:
        """Its ops are defined now and not in the backward: a graph from torch.compile's cache names them
        without tracing the backward again."""
        member, wanted = self._wanted(binding)
        if (backward := self.backward(member, wanted, saves)) is None:
            return None
        (forward, recipe), runs = member, self._op
        saving, arguments = saving_signature(forward, saves), binding.arguments
        if saves.values:
            runs = self._new_op("forward", saving, recipe.saving(forward, saves))._definition
        return Derivation(
            saves,
            runs.overload,
            backward._definition.overload,
            places=tuple(wanted.index(n) if requires_grad(arg) else None for n, arg in arguments.items()),
            unread=tuple(name in saves.unread for name in arguments),
            # A bundle's backward was built with every output's gradient.
            fills_zeros=len(saving.returns) > 1 and (recipe.is_prebuilt or not may_be_absent(saving)),
        )
