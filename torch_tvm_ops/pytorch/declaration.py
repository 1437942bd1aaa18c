"""Declaration: an op as its author gave it. The rules for gradients, vmap and DTensor work from this."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_tvm_ops.builder.family import Family, Member, Misfit
from torch_tvm_ops.builder.recipe import Recipe
from torch_tvm_ops.builder.runtime import NativeOp, Voice
from torch_tvm_ops.errors import CallError, CompileError, DefinitionError
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.binding import Binding, bind
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.fingerprint import digest
from torch_tvm_ops.spec.form import Form
from torch_tvm_ops.spec.schema import Schema
from torch_tvm_ops.spec.signature import Signature
from torch_tvm_ops.spec.target import CPU

from . import internals

_editions: defaultdict[tuple[str, str], Iterator[int]] = defaultdict(itertools.count)


class Declaration:
    def __init__(
        self, name: str, signature: Signature | Schema, recipe: Recipe, owner: str, batch_dim: str | None
    ) -> None:
        self.name = name
        self.signature = signature  # An open op has only a schema here, and a Family as its recipe.
        self.schema = signature.schema if isinstance(signature, Signature) else signature
        self.recipe = recipe
        self.owner = owner  # the module that may define the name again
        self.declared_batch_dim = batch_dim
        self._only = self._checked(Member(signature, recipe)) if isinstance(signature, Signature) else None
        self._members: dict[Form, Member] = {}
        # Keeps apart the gradients and compiled graphs of definitions that share a fingerprint, but
        # perhaps not their code. It starts at 0 in each process, so torch's disk caches still serve.
        self.edition = next(_editions[self.name, recipe.fingerprint]) if recipe.is_open_ended else 0
        self.derived_from: str | None = None  # the op whose backward or saving forward this is
        self.is_backward = False
        self.fuse = True  # whether Inductor may compute it in its own kernels
        self.is_current = True  # until the name is defined again
        self.packet: Any  # its handle in torch.ops, given when it is registered
        # Also given then. It applies a change to the C++ kernels, unless this has been replaced meanwhile.
        self.with_native: Callable[[Callable[[NativeOp], None]], None]

    @property
    def fingerprint(self) -> str:
        return digest(self.name, repr(self.signature), self.recipe.fingerprint)

    @property
    def voice(self) -> Voice:
        """A saving forward takes the user's own arguments, so it speaks as the user's op."""
        if self.is_backward:
            return Voice(self.name, warns_of_copies=False)
        return Voice(self.derived_from or self.name, warns_of_copies=True)

    @property
    def overload(self) -> Any:
        return self.packet.default

    def member(self, args: Sequence[Any]) -> Member:
        """The signature that a call is to be bound to, with its recipe."""
        if self._only is not None:
            return self._only
        if (form := Form.of_call(self.name, self.schema, args)) not in self._members:
            assert isinstance(self.recipe, Family)
            try:
                with internals.outside_tracing():
                    self._members[form] = self._checked(self.recipe.member(form))
            except Misfit as why:
                raise CallError(f"{self.name}{self.schema}\nit cannot take {form}: {why}") from None
            except (CompileError, DefinitionError) as error:
                raise CompileError(f"cannot build {self.name} for {form}: {error}") from error.__cause__
        return self._members[form]

    def _checked(self, member: Member) -> Member:
        check_batch_dim(member.signature, self.declared_batch_dim)
        return member

    def bind(self, args: Sequence[Any], any_device: bool = False) -> Binding:
        return bind(self.voice.name, self.member(args).signature, args, any_device)

    def batch_dim(self, binding: Binding) -> str | None:
        """The dimension whose slices are independent: as declared, else as proved."""
        if self.declared_batch_dim or any(
            type(v) is not int for v in map(binding.values.get, binding.signature.specialize)
        ):
            return self.declared_batch_dim
        with internals.outside_tracing():
            proved = self.recipe.batch_dim(Case(binding, CPU, general=True))
        return proved if proved and not _objection(binding.signature, proved) else None


def _objection(signature: Signature, dim: str) -> str | None:
    """Why the signature alone rules out `dim` as a batch dimension."""
    if dim not in signature.dimensions:
        return f"the dimensions are: {', '.join(signature.dimensions) or 'none'}"
    for name, tensor in (signature.inputs | signature.outputs).items():
        uses = [size for size in tensor.shape if dim in expr.symbols(size)]
        if uses not in ([], [dim]):
            return f"it must stand alone and once in the shape of {name!r}"
        if not uses and (name in signature.outputs or name in signature.mutates):
            return f"{name!r} is written, but has no such dimension"
    return None


def check_batch_dim(signature: Signature, dim: str | None) -> str | None:
    if dim is not None and (reason := _objection(signature, dim)):
        raise DefinitionError(f"batch_dim cannot be {dim!r}: {reason}")
    return dim
