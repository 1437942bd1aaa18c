"""What goes into a bundle for each Build that is saved."""

import hashlib
import warnings
from pathlib import Path

import torch

from torch_tvm_ops.builder.family import Family
from torch_tvm_ops.builder.recipe import NoGradient
from torch_tvm_ops.errors import BundleError, CallError, CompileError
from torch_tvm_ops.pytorch import registration
from torch_tvm_ops.pytorch.build import Compiled
from torch_tvm_ops.pytorch.definition import Definition
from torch_tvm_ops.pytorch.traced.definition import TracedDefinition
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import DTYPES, is_float
from torch_tvm_ops.spec.form import Form
from torch_tvm_ops.spec.signature import Signature
from torch_tvm_ops.spec.target import CPU

from .prebuilt import Held, Prebuilt, PrebuiltFamily, contradict
from .stored import StoredOp, StoredTracedOp, StoredVariant


def _saved_fingerprint(definition: Definition) -> str:
    """A loaded op keeps the one that it was first saved with, so that it is known for the same op."""
    recipe = definition.recipe
    return recipe.fingerprint if recipe.is_prebuilt else definition.fingerprint


class Contents:
    def __init__(self, with_gradients: bool = True) -> None:
        self._with_gradients = with_gradients
        self.ops: dict[tuple[str, Form], StoredOp] = {}
        self.traced_ops: dict[str, StoredTracedOp] = {}
        self.files: dict[str, bytes] = {}
        self._copied: set[Definition] = set()
        self._traced: dict[str, Definition] = {}

    def file(self, path: Path) -> str:
        data = path.read_bytes()
        self.files[name := hashlib.sha256(data).hexdigest()] = data
        return name

    def members(self, name: str) -> list[tuple[Signature, list[StoredVariant]]]:
        """An op's signatures so far, each with its variants."""
        if name in self.traced_ops:
            return list(self.traced_ops[name].traces.items())
        return [(op.signature, op.variants) for op in self.ops.values() if op.name == name]

    def add(self, build: Compiled) -> None:
        definition, example = build.definition, build.example
        if isinstance(definition, TracedDefinition):
            self._add_traced(definition, build)
            return
        if definition.recipe.is_prebuilt:
            self._copy(definition, build.callees)
            return
        if (
            example.signature.loosened
        ):  # A bundle has only the declared signature, for which calls are copied.
            example = definition.bind([*example.arguments.values()])
            build = Compiled.of(definition, Case(example, build.target))
        member = definition.member([*example.arguments.values()])
        signature = member.signature
        floats = tuple(name for name, t in signature.inputs.items() if is_float(example.dtype(t)))
        stored = self._entry(definition, signature, definition.batch_dim(example), floats)
        self._store(build, stored.variants)
        if not self._with_gradients:
            return
        if definition.has_own_backward or not set(stored.gradients) <= set(floats) or not floats:
            return
        if backward := definition.gradient.derived(tuple(stored.gradients), member):
            outputs = [
                torch.empty(
                    [1 if n is None else n for n in example.shape(t)],
                    dtype=DTYPES[example.dtype(t)].torch,
                    device="meta",
                )
                for t in signature.returns
            ]
            try:
                derived = registration.of(backward._definition.name).current
                binding = derived.bind([*example.arguments.values(), *outputs])
                self._store(Compiled.of(derived, Case(binding, build.target)), stored.backward)
            except NoGradient:
                pass

    def _add_traced(self, definition: TracedDefinition, build: Compiled) -> None:
        if definition.recipe.is_prebuilt:
            for callee in build.callees:
                self.add(callee)
            self._copy_traced(definition)
            return
        stored, example = self._traced_entry(definition), build.example
        self._store(build, stored.traces.setdefault(example.signature, []))
        if not self._with_gradients:
            return
        signature, target = example.signature, build.target
        floats = [name for name, t in signature.inputs.items() if is_float(t.dtype) or "complex" in t.dtype]
        if definition.derived_from or definition.schema.mutates or definition.has_own_backward or not floats:
            return
        try:
            split, halves = definition.training_cases(example.whole, target, floats)
        except CompileError as error:
            warnings.warn(f"{definition.name} is saved with no gradient: {error}", stacklevel=2)
            return
        for half, case in halves:
            self.add(Compiled.of(half, case))
        if split not in stored.splits:
            stored.splits.append(split)

    def _traced_entry(self, definition: TracedDefinition) -> StoredTracedOp:
        if self._traced.setdefault(definition.name, definition) is not definition:
            raise _mixed(definition)
        new = StoredTracedOp(definition.name, definition.schema, _saved_fingerprint(definition), {}, [])
        return self.traced_ops.setdefault(definition.name, new)

    def _copy_traced(self, definition: Definition) -> None:
        assert isinstance(definition, TracedDefinition)
        if definition in self._copied:
            return
        self._copied.add(definition)
        stored = self._traced_entry(definition)
        for signature, recipe in definition.recipe.members:
            assert isinstance(recipe, Prebuilt)
            stored.traces[signature] = [*map(self._copy_files, recipe.variants)]
            self._copy_callees(recipe)
        stored.splits.extend(definition.recipe.splits)
        for split in stored.splits:
            for name in (split.forward, split.backward):
                self._copy_traced(registration.of(name).current)

    def _copy_callees(self, recipe: Prebuilt) -> None:
        for name in [call["name"] for variant, _ in recipe.variants for call in variant.facts.callees]:
            other = registration.of(name).current
            if other.recipe.is_prebuilt and all(op.name != name for op in self.ops.values()):
                (self._copy_traced if other.schema.is_traced else self._copy)(other)

    def _entry(
        self, definition: Definition, signature: Signature, batch_dim: str | None, gradients: tuple[str, ...]
    ) -> StoredOp:
        name, fingerprint = definition.name, _saved_fingerprint(definition)
        is_open = isinstance(definition.recipe, Family)
        new = StoredOp(name, is_open, signature, batch_dim, fingerprint, [], list(gradients), [])
        stored = self.ops.setdefault((name, Form.of_signature(signature)), new)
        fingerprints = {op.fingerprint for op in self.ops.values() if op.name == name}
        if fingerprints != {fingerprint} or str(stored.signature) != str(signature):
            raise _mixed(definition)
        return stored

    def _store(self, build: Compiled, variants: list[StoredVariant]) -> None:
        """The build's own variant, the general one, and the ops that they call. For a CPU, also a general
        one that needs none of its newer instructions."""
        definition, variant = build.definition, build.variant
        target = build.target
        if not variant.library.exists():  # The cache has been pruned since.
            variant = definition.recipe.obtain(Case(build.example, target, variant.facts.general))
        found = [variant]
        try:
            for each in dict.fromkeys([target, target if target.is_cuda else CPU]):
                found.append(definition.recipe.obtain(Case(build.example, each, general=True)))
        except (CompileError, CallError) as error:  # such as a kernel that needs aligned strides
            if isinstance(error.__cause__, OSError):
                raise
            warnings.warn(
                f"{definition.name} is saved only for calls like its example, as it has no general "
                f"variant: {error}",
                stacklevel=2,
            )
        stored = [StoredVariant(v.facts, self.file(v.library), self.file(v.source)) for v in found]
        if definition.recipe.is_open_ended and contradict(variants, stored):
            raise _mixed(definition)
        _extend(variants, stored)
        for callee in build.callees:
            self.add(callee)

    def _copy(self, definition: Definition, callees: tuple[Compiled, ...] = ()) -> None:
        """A loaded op cannot be built again, so all of it is kept, whichever Build was asked for."""
        for callee in callees:
            self.add(callee)
        if definition in self._copied:
            return
        self._copied.add(definition)
        for signature, recipe in _loaded(definition).items():
            stored = self._entry(definition, signature, recipe.stored_batch_dim, recipe.stored_gradients)
            backward = [] if definition.has_own_backward else recipe.backward_for(tuple(stored.gradients))
            _extend(stored.variants, [*map(self._copy_files, recipe.variants)])
            _extend(stored.backward, [*map(self._copy_files, backward)])
            self._copy_callees(recipe)

    def _copy_files(self, held: Held) -> StoredVariant:
        variant, files = held
        self.file(files.path(variant.library))
        self.file(files.path(variant.source))
        return variant


def _extend(variants: list[StoredVariant], more: list[StoredVariant]) -> None:
    for variant in more:
        variants += [] if variant in variants else [variant]


def _mixed(definition: Definition) -> BundleError:
    return BundleError(f"the builds come from two different definitions of {definition.name}")


def _loaded(definition: Definition) -> dict[Signature, Prebuilt]:
    if isinstance(definition.recipe, PrebuiltFamily):
        return definition.recipe.recipes
    assert isinstance(definition.signature, Signature) and isinstance(definition.recipe, Prebuilt)
    return {definition.signature: definition.recipe}
