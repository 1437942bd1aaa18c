"""The recipe of an op from a bundle: it chooses among finished variants, and builds nothing."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch_tvm_ops.builder import cache
from torch_tvm_ops.builder.family import Family, Member, Misfit, Traces
from torch_tvm_ops.builder.recipe import Recipe
from torch_tvm_ops.builder.variant import Facts, Variant, identity
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.fingerprint import digest
from torch_tvm_ops.spec.form import Form
from torch_tvm_ops.spec.gradient import ARGUMENTS, Saves
from torch_tvm_ops.spec.signature import Signature
from torch_tvm_ops.spec.target import CPU, CPUS, Target

from .stored import StoredOp, StoredTracedOp, StoredVariant


class Files:
    """A bundle's members. They are unpacked into the cache, and again if it has dropped them."""

    def __init__(self, members: dict[str, bytes]) -> None:
        self._members = members
        self._folder = self._unpack()

    def path(self, name: str) -> Path:
        if not (self._folder / name).exists():
            self._folder = self._unpack()
        return self._folder / name

    def _unpack(self) -> Path:
        def write(folder: Path) -> dict[str, Any]:
            for name, data in self._members.items():
                (folder / name).write_bytes(data)
            return {}

        return cache.obtain(digest("bundle", sorted(self._members)), write).folder


Held = tuple[StoredVariant, Files]  # a variant, and the bundle that has its files


def contradict(these: Iterable[StoredVariant], those: Iterable[StoredVariant]) -> bool:
    """Whether two variants for the same calls have different code. They then come from different
    definitions, even under one fingerprint: that does not cover a file which a factory reads."""
    return any(a.facts == b.facts and a.source != b.source for a, b in itertools.product(these, those))


class Prebuilt(Recipe):
    is_open_ended = True  # Each bundle of an op has variants of its own.
    is_prebuilt = True

    def __init__(
        self,
        fingerprint: str,
        variants: list[Held],
        gradients: tuple[str, ...] = (),
        backward: "Prebuilt | None" = None,
        batch_dim: str | None = None,
    ) -> None:
        self.stored_batch_dim = batch_dim
        self.fingerprint = fingerprint
        self.variants = variants
        self.stored_gradients, self._backward = gradients, backward

    @staticmethod
    def of(stored: StoredOp, files: Files, earlier: Recipe | None) -> "Prebuilt":
        """The recipe for a bundle's op. If an earlier bundle had the same op, its variants stay."""
        gradients = tuple(stored.gradients)
        variants, backward = ([(v, files) for v in part] for part in (stored.variants, stored.backward))
        if isinstance(earlier, Prebuilt) and earlier.agrees_with(stored):
            variants += [held for held in earlier.variants if held[0] not in stored.variants]
            backward += [held for held in earlier.backward_for(gradients) if held[0] not in stored.backward]
        derived = Prebuilt(digest(stored.fingerprint, gradients), backward) if backward else None
        return Prebuilt(stored.fingerprint, variants, gradients, derived, stored.batch_dim)

    def agrees_with(self, stored: StoredOp) -> bool:
        """Whether both come from one definition, as far as can be told."""
        own = [variant for variant, _ in self.variants]
        return self.fingerprint == stored.fingerprint and not contradict(stored.variants, own)

    def batch_dim(self, case: Case) -> str | None:
        return self.stored_batch_dim

    def backward_for(self, gradients: tuple[str, ...]) -> list[Held]:
        """The backward's variants, if these are the gradients that it gives."""
        return self._backward.variants if self._backward and gradients == self.stored_gradients else []

    def ready(self, case: Case) -> list[Variant]:
        usable = (
            Variant(files.path(v.library), files.path(v.source), v.facts)
            for v, files in self.variants
            if Target(v.facts.arch).runs_on(case.target)
        )
        return sorted(
            usable,
            key=lambda v: (v.facts.arch == CPU.arch, v.facts.arch != case.target.arch, v.facts.general),
        )

    def obtain(self, case: Case) -> Variant:
        for variant in self.ready(case):
            if variant.facts.serves(replace(case, target=Target(variant.facts.arch))):
                return variant
        known = [variant.facts for variant, _ in self.variants]
        # The message lists the variants that this CPU runs as plain "cpu", as it does the call.
        usable = {arch for arch in CPUS if Target(arch).runs_on(case.target)}
        known = [replace(facts, arch=CPU.arch) if facts.arch in usable else facts for facts in known]
        wanted = identity(case) | {"arch": case.target.kind}
        raise case.refuse(
            f"its bundle has no variant for {_describe(wanted, [])} at these sizes. It has: "
            f"{describe_all(known)}. Save it again with a build for a call like this one"
        )

    def gradients(self, wanted: tuple[str, ...]) -> tuple[str, ...]:
        return self.stored_gradients if set(wanted) <= set(self.stored_gradients) else wanted

    def backward(
        self, forward: Signature, wanted: tuple[str, ...], saves: Saves = ARGUMENTS
    ) -> Recipe | None:
        return self._backward if wanted == self.stored_gradients else None


class PrebuiltFamily(Family):
    """An open op from a bundle. It has the signatures that were saved, and can infer no other."""

    is_open_ended = is_prebuilt = True

    def __init__(self, fingerprint: str, recipes: dict[Signature, Prebuilt]) -> None:
        super().__init__()
        self.fingerprint, self.recipes = fingerprint, recipes
        # Their schemas differ at most in which outputs' sizes depend on data, and torch must hear of any.
        schemas = (signature.schema for signature in recipes)
        self.signature = max(schemas, key=lambda schema: any(output.is_dynamic for output in schema.returns))

    @staticmethod
    def of(entries: list[StoredOp], files: Files, earlier: Recipe | None) -> "PrebuiltFamily":
        """If an earlier bundle had the same op, its signatures stay."""
        fingerprint = entries[0].fingerprint
        kept = (
            earlier.recipes
            if isinstance(earlier, PrebuiltFamily) and earlier.fingerprint == fingerprint
            else {}
        )
        forms = {Form.of_signature(signature): signature for signature in kept}
        for entry in entries:
            rival = forms.get(Form.of_signature(entry.signature))
            if rival is not None and not (rival == entry.signature and kept[rival].agrees_with(entry)):
                kept = {}
                break
        added = {entry.signature: Prebuilt.of(entry, files, kept.get(entry.signature)) for entry in entries}
        return PrebuiltFamily(fingerprint, kept | added)

    def specialize(self, form: Form) -> Member:
        forms = {Form.of_signature(signature): signature for signature in self.recipes}
        if form not in forms:
            raise Misfit(
                f"its bundle has no variant for those. It has: {'; '.join(map(str, forms))}. "
                "Save it again with a build for a call like this one"
            )
        return Member(forms[form], self.recipes[forms[form]])


class PrebuiltTraces(Traces):
    """A traced op from a bundle. It has the traces that were saved, and no function to make others from."""

    is_prebuilt = True

    def __init__(self, stored: StoredTracedOp, files: Files) -> None:
        super().__init__()
        self.fingerprint, self.signature, self.splits = stored.fingerprint, stored.schema, stored.splits
        for signature, variants in stored.traces.items():
            content = digest([variant.library for variant in variants])
            self.add(Member(signature, Prebuilt(content, [(variant, files) for variant in variants])))

    def forget(self) -> None:
        """What it opened is part of its code."""


def describe_all(known: list[Facts]) -> str:
    """A general variant stands for the others of its kind. Where there is none, their guards matter."""
    covered = {_describe(vars(facts), []) for facts in known if facts.general}
    stored = dict.fromkeys(
        _describe(vars(facts), facts.guards)
        for facts in known
        if facts.general or _describe(vars(facts), []) not in covered
    )
    return "; ".join(stored)


def _describe(facts: dict[str, object], guards: list[str]) -> str:
    values = [f"{name}={value}" for part in ("dtypes", "specialized") for name, value in facts[part].items()]  # type: ignore[attr-defined]
    absent = [f"{name}=None" for name in facts["absent"]]  # type: ignore[attr-defined]
    return ", ".join([str(facts["arch"]), *values, *absent, *guards])
