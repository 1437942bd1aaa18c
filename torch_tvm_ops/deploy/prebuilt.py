"""The recipe of an op from a bundle: it chooses among finished variants, and builds nothing."""

from dataclasses import replace

from ..engine.recipe import Recipe
from ..engine.variant import Variant, identity
from ..spec.case import Case
from ..spec.signature import Signature
from ..spec.target import Target


class Prebuilt(Recipe):
    def __init__(
        self,
        fingerprint: str,
        variants: list[Variant],
        gradients: tuple[str, ...] = (),
        backward: "Prebuilt | None" = None,
    ) -> None:
        self.fingerprint, self.variants = fingerprint, variants
        self._gradients, self._backward = gradients, backward

    def absorb(self, other: "Prebuilt") -> None:
        """Takes on the variants of the same op from a bundle that was loaded earlier."""
        self.variants += [variant for variant in other.variants if variant not in self.variants]
        if self._backward and other._backward and self._gradients == other._gradients:
            self._backward.absorb(other._backward)

    def ready(self, case: Case) -> list[Variant]:
        usable = (v for v in self.variants if _runs_on(Target(v.facts.arch), case.target))
        return sorted(usable, key=lambda variant: variant.facts.general)

    def obtain(self, case: Case) -> Variant:
        for variant in self.ready(case):
            if variant.facts.serves(replace(case, target=Target(variant.facts.arch))):
                return variant
        stored = dict.fromkeys(
            _describe(vars(v.facts), v.facts.guards * v.facts.general) for v in self.variants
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
