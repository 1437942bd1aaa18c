"""The recipe of an op from a bundle: it chooses among finished variants, and builds nothing."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..engine import cache
from ..engine.recipe import Recipe
from ..engine.variant import Variant, identity
from ..spec.case import Case
from ..spec.fingerprint import digest
from ..spec.signature import Signature
from ..spec.target import Target
from .manifest import StoredVariant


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


class Prebuilt(Recipe):
    def __init__(
        self,
        fingerprint: str,
        files: Files,
        variants: list[StoredVariant],
        gradients: tuple[str, ...] = (),
        backward: "Prebuilt | None" = None,
    ) -> None:
        self.fingerprint = fingerprint
        self._variants = [(variant, files) for variant in variants]
        self._gradients, self._backward = gradients, backward

    def absorb(self, other: "Prebuilt") -> None:
        """Takes on the variants of the same op from a bundle that was loaded earlier."""
        known = [variant for variant, _ in self._variants]
        self._variants += [(variant, files) for variant, files in other._variants if variant not in known]
        if self._backward and other._backward and self._gradients == other._gradients:
            self._backward.absorb(other._backward)

    def ready(self, case: Case) -> list[Variant]:
        usable = (
            Variant(files.path(v.library), files.path(v.source), v.facts)
            for v, files in self._variants
            if _runs_on(Target(v.facts.arch), case.target)
        )
        return sorted(usable, key=lambda variant: variant.facts.general)

    def obtain(self, case: Case) -> Variant:
        for variant in self.ready(case):
            if variant.facts.serves(replace(case, target=Target(variant.facts.arch))):
                return variant
        stored = dict.fromkeys(
            _describe(vars(v.facts), v.facts.guards * v.facts.general) for v, _ in self._variants
        )
        raise case.refuse(
            f"its bundle has no variant for {_describe(identity(case), [])} at these sizes. It has: "
            f"{'; '.join(stored)}. Save it again with a build for a call like this one"
        )

    def gradients(self, wanted: tuple[str, ...]) -> tuple[str, ...]:
        return self._gradients if set(wanted) <= set(self._gradients) else wanted

    def backward(self, forward: Signature, wanted: tuple[str, ...]) -> Recipe | None:
        return self._backward if wanted == self._gradients else None


def _runs_on(built: Target, actual: Target) -> bool:
    """Before Hopper, machine code runs on later chips of its generation."""
    is_sibling = (
        built.capability // 10 == actual.capability // 10 and built.capability <= actual.capability < 90
    )
    return built == actual or is_sibling


def _describe(facts: dict[str, object], guards: list[str]) -> str:
    values = [f"{name}={value}" for part in ("dtypes", "specialized") for name, value in facts[part].items()]  # type: ignore[attr-defined]
    absent = [f"{name}=None" for name in facts["absent"]]  # type: ignore[attr-defined]
    return ", ".join([str(facts["arch"]), *values, *absent, *guards])
