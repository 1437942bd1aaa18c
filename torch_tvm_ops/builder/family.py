"""A Family is the recipe of an open op: one that has a schema, and a signature for each form of call.

Each signature comes with an ordinary recipe of its own, which knows nothing of the others. So
variants, gradients and batch dimensions are found as they are for an op with one signature.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.form import Form
from torch_tvm_ops.spec.gradient import Saves
from torch_tvm_ops.spec.loosening import as_declared
from torch_tvm_ops.spec.schema import Schema
from torch_tvm_ops.spec.signature import Signature

from .recipe import Recipe
from .variant import Variant


class Member(NamedTuple):
    signature: Signature
    recipe: Recipe


class Misfit(Exception):
    """An op has no signature for a form of call. The message says why."""


class Family(Recipe):
    signature: Schema  # all that is known before a call

    def __init__(self) -> None:
        self._members: dict[Signature, Member] = {}

    def specialize(self, form: Form) -> Member:
        """The member for calls of this form, or else raises Misfit. Binding a call to its signature
        checks the rest, such as a dtype that was never open."""
        raise NotImplementedError

    def member(self, form: Form) -> Member:
        found = self.specialize(form)
        return self._members.setdefault(found.signature, found)

    def obtain(self, case: Case) -> Variant:
        return self._recipe(case).obtain(case)

    def ready(self, case: Case) -> list[Variant]:
        return self._recipe(case).ready(case)

    def batch_dim(self, case: Case) -> str | None:
        return self._recipe(case).batch_dim(case)

    def takes_strides(self, case: Case) -> bool:
        return self._recipe(case).takes_strides(case)

    def _recipe(self, case: Case) -> Recipe:
        return self._members[as_declared(case.signature)].recipe


@dataclass(frozen=True)
class Split:
    """How the calls that fit a signature get their gradient: a forward that saves, and a backward."""

    signature: Signature
    wanted: tuple[str, ...]  # the arguments that require a gradient
    gradients: tuple[str, ...]  # those of them that the outputs depend on, which the backward returns
    saves: Saves
    constants: tuple[int, ...]  # the forward's results that have no gradient
    forward: str  # the two ops' names
    backward: str


class Traces(Family):
    """The recipe of a traced op. A member serves the calls that pass its guards, and so is found by
    trying."""

    is_open_ended = True

    def __init__(self) -> None:
        super().__init__()
        self.splits: list[Split] = []

    @property
    def members(self) -> list[Member]:
        return list(self._members.values())

    def add(self, member: Member) -> Member:
        return self._members.setdefault(member.signature, member)

    def forget(self) -> None:
        self._members, self.splits = {}, []

    def _recipe(self, case: Case) -> Recipe:
        return self._members[case.signature].recipe
