"""One built library, and the calls that it serves."""

import functools
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.expr import Expr

from .program import Program

SOURCE = "source.txt"

# A lookup tests the guards of every variant of an op, and most guards recur.
_parse_guard = functools.lru_cache(maxsize=4096)(expr.parse)


@dataclass(frozen=True)
class Facts:
    """What is known of a variant without loading it. Bundles store this as JSON."""

    arch: str
    dtypes: dict[str, str]
    absent: list[str]
    specialized: dict[str, int]
    guards: list[str]
    general: bool
    supplies: list[str]
    preloads: list[str]
    callees: list[dict[str, Any]]
    provisional: bool
    torch: str = ""  # the build of torch that it is tied to, if any

    @staticmethod
    def of(program: Program) -> "Facts":
        case = program.case
        return Facts(
            **identity(case),
            guards=[expr.text(condition) for condition in (*case.pins, *_without_looser(case.guards))],
            general=case.general,
            supplies=sorted(program.supplies),
            preloads=sorted(set(program.preloads)),
            callees=program.callees,
            provisional=program.provisional,
            torch=program.torch,
        )

    @property
    def conditions(self) -> list[Expr]:
        return [_parse_guard(guard) for guard in self.guards]

    def serves(self, case: Case) -> bool:
        if any(getattr(self, name) != value for name, value in identity(case).items()):
            return False
        return _all_hold(self.conditions, case)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Variant:
    library: Path
    source: Path
    facts: Facts


def identity(case: Case) -> dict[str, Any]:
    """The part of a case that a variant must match exactly."""
    return {
        "arch": case.target.arch,
        "dtypes": dict(case.binding.dtypes),
        "absent": list(case.absent),
        "specialized": {name: case.binding.values[name] for name in case.signature.specialize},
    }


def _all_hold(conditions: Iterable[Expr], case: Case) -> bool:
    try:
        return all(expr.evaluate(condition, case.binding.values) for condition in conditions)
    except ArithmeticError:
        return False


def _without_looser(guards: list[Expr]) -> list[Expr]:
    """Of several upper limits on one formula, a call need check only the lowest."""
    limits: dict[Expr, tuple[str, int]] = {
        guard: (expr.text(guard.args[0]), guard.args[1] - (guard.op == "<"))
        for guard in guards
        if isinstance(guard, expr.Apply) and guard.op in ("<", "<=") and isinstance(guard.args[1], int)
    }
    lowest = dict(sorted(limits.values(), reverse=True))  # For each formula, the last one stays.
    return [guard for guard in guards if guard not in limits or lowest[limits[guard][0]] == limits[guard][1]]
