"""Builds what a call in an exported model needs, for all the sizes that it may have.

The example gets its own variant and a general one. Then, for as long as spec/regions.py finds sizes that no
variant serves, those are built for too. That is how a traced op gets its traces for a batch of 1 and for each
branch on a size, and a kernel its variants for each value of a constant that follows a shape.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from torch_tvm_ops.builder.variant import Facts
from torch_tvm_ops.errors import BundleError, CallError, CompileError
from torch_tvm_ops.pytorch import registration
from torch_tvm_ops.pytorch.build import Compiled
from torch_tvm_ops.pytorch.definition import Definition
from torch_tvm_ops.pytorch.traced.definition import TracedDefinition
from torch_tvm_ops.spec import expr, regions
from torch_tvm_ops.spec.binding import complete
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import name_of
from torch_tvm_ops.spec.expr import Apply, Expr
from torch_tvm_ops.spec.regions import Box, Point
from torch_tvm_ops.spec.schema import Argument
from torch_tvm_ops.spec.symbolic_call import (
    Match,
    Number,
    Shaped,
    all_of,
    example,
    leaves_of,
    map_leaves,
    match,
)
from torch_tvm_ops.spec.target import Target

from .contents import Contents

MAX_BUILDS = 64  # for one call
MAX_SIZE = 2**40  # stands for no limit, of a size and of a tensor's elements


@dataclass(frozen=True)
class Site:
    definition: Definition
    arguments: Sequence[Any]  # see spec/symbolic_call.py
    box: Box
    results: Sequence[Shaped | None] = ()  # as the model takes them to be, if that is known
    # The least sizes that must be served. Below them, an op that cannot be built raises when it is called.
    least: Point | None = None
    given: Expr = 1  # It is called only where this holds.
    checks: Sequence[Expr] = ()  # the model's own. Where one fails, the op need not be served.


@contextlib.contextmanager
def _without_advice() -> Iterator[None]:
    """Here a build for each value is as meant, and what a variant leaves out is searched for."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".* has been built \d+ times")
        warnings.filterwarnings("ignore", ".* is saved only for calls like its example")
        yield


class Coverage:
    def __init__(self, contents: Contents, target: Target, num_sms: int) -> None:
        self._contents, self._target, self._num_sms = contents, target, num_sms

    def add(self, site: Site, typical: Point | None = None) -> None:
        if typical is not None and all(regions.holds(check, typical) for check in site.checks):
            self._build(site, typical, general=False)
        excused = [expr.apply("not", site.given), *_oversized(site.arguments)]
        for count in range(MAX_BUILDS + 1):
            served = list(self._served(site))
            try:
                point = regions.uncovered(
                    [*(c for c, _, _ in served), *excused, *self._invalid(site)], site.box
                )
            except regions.Undecided as error:
                text = expr.text(error.args[0])
                raise _refusal(site, f"it is not known to be served where this fails: {text:.300}") from None
            if point is None:
                break
            for _, facts, found in served:
                _check_spread(site, facts, found)
            if count == MAX_BUILDS:
                raise _refusal(site, f"after {count} builds it still has none for {_spelled(site, point)}")
            try:
                self._build(site, point, general=True)
            except BundleError:
                if not (excuses := _excuses(site, point)):
                    raise
                excused += excuses
        for condition, facts, found in served:
            for call in facts.callees if regions.is_possible(condition, site.box) else ():
                self.add(_callee(site, condition, found, call))

    @_without_advice()
    def _build(self, site: Site, point: Point, general: bool) -> None:
        definition, arguments = site.definition, example(site.arguments, point)
        try:
            binding = definition.bind_for(arguments, self._target)
            try:
                build = Compiled.of(definition, Case(binding, self._target, general))
            except (CallError, CompileError):
                if not general:
                    raise
                build = Compiled.of(definition, Case(binding, self._target))
            if isinstance(definition, TracedDefinition) and site.results:
                self._check_results(
                    site, point, definition.call(arguments, self._device_type), binding.signature
                )
            self._contents.add(build)
        except (CallError, CompileError) as error:
            raise _refusal(site, f"it cannot be built for {_spelled(site, point)}: {error}") from error
        if not any(regions.holds(condition, point) for condition, _, _ in self._served(site)):
            raise _refusal(site, f"its build for {_spelled(site, point)} does not serve that call")

    @property
    def _device_type(self) -> str:
        return "cuda" if self._target.is_cuda else "cpu"

    @staticmethod
    def _check_results(site: Site, point: Point, call: Any, signature: Any) -> None:
        """The rest of the model was compiled for the results of one trace."""
        results = torch.utils._pytree.tree_leaves(call.empty_results(signature, lambda: 2))
        results = [result for result in results if result is not None]
        expected = example(site.results, point)
        pairs = [(x, y) for x, y in zip(results, expected, strict=False) if y is not None]
        if len(results) != len(expected) or any((x.dtype, x.shape) != (y.dtype, y.shape) for x, y in pairs):
            gives, wanted = (", ".join(_spell(x) for x in each) for each in (results, expected))
            raise _refusal(site, f"for {_spelled(site, point)} it gives {gives}, but the model has {wanted}")

    def _served(self, site: Site) -> Iterator[tuple[Expr, Facts, Match]]:
        """Each variant so far that the target runs, with where it serves the call."""
        definition = site.definition
        for signature, variants in self._contents.members(definition.name):
            if (found := match(definition.schema, signature, site.arguments, self._num_sms)) is None:
                continue
            absent = {name for name in signature.inputs if found.arguments[name] is None}
            for facts in (variant.facts for variant in variants):
                is_of_kind = (facts.dtypes, set(facts.absent)) == (found.dtypes, absent)
                if is_of_kind and Target(facts.arch).runs_on(self._target):
                    fixed = [expr.apply("==", name, value) for name, value in facts.specialized.items()]
                    own = map(found.formula, (*fixed, *facts.conditions))
                    yield all_of([found.condition, *own]), facts, found

    def _invalid(self, site: Site) -> list[Expr]:
        """Where the call breaks the op's own signature, and so raises in eager too."""
        schema = site.definition.schema
        members = () if schema.is_traced else self._contents.members(site.definition.name)
        matches = (match(schema, signature, site.arguments, self._num_sms) for signature, _ in members)
        return [expr.apply("not", found.condition) for found in matches if found]


def _check_spread(site: Site, facts: Facts, found: Match) -> None:
    """Refuses early if the variant fixes a value that would plainly take too many builds."""
    pins = [c.args[0] for c in facts.conditions if facts.general and _fixes_a_size(c)]
    limits = dict.fromkeys(pins, MAX_SIZE // MAX_BUILDS) | dict.fromkeys(facts.specialized, MAX_BUILDS)
    for value, limit in limits.items():
        formula = found.formula(value)
        if regions.spread(formula, site.box) > limit * _step(formula):
            raise _refusal(site, f"it takes a build for each value of {expr.text(value)}, which has too many")


def _excuses(site: Site, point: Point) -> list[Expr]:
    """Why a call that cannot be built may raise, as conditions that hold for it and for its like."""
    if failed := [check for check in site.checks if not regions.holds(check, point)]:
        return [expr.apply("not", check) for check in failed]
    small = [expr.apply("==", s, point[s]) for s, n in (site.least or {}).items() if point[s] < n]
    return [all_of(small)] if small else []


def _fixes_a_size(condition: Expr) -> TypeGuard[Apply]:
    """As `next_pow2(d) == 1024` does. A comparison with 0 or 1 more likely has two sides, and no more."""
    match condition:
        case Apply("==", (_, int(value))):
            return value > 1
    return False


def _step(value: Expr) -> int:
    """Of a multiple of one symbol, as `8 * Dim(...)` is."""
    symbols = set(expr.symbols(value))
    form = expr.linear(value, symbols.pop()) if len(symbols) == 1 else None
    return abs(form[0]) if form else 1


def _oversized(arguments: Sequence[Any]) -> list[Expr]:
    shapes = [value.shape for value in leaves_of(arguments) if isinstance(value, Shaped)]
    return [expr.apply(">", expr.fold("*", list(shape), 1), MAX_SIZE) for shape in dict.fromkeys(shapes)]


def _callee(caller: Site, condition: Expr, found: Match, call: dict[str, Any]) -> Site:
    """From its description in Facts.callees. A size from data may be any."""
    definition, box, least = registration.of(call["name"]).current, dict(caller.box), dict(caller.least or {})

    def formula(text: str) -> Expr:
        value = expr.parse(text)
        measured = {
            name: f"{caller.definition.name}.{name}" for name in {*expr.symbols(value)} - {*found.values}
        }
        box.update(dict.fromkeys(measured.values(), range(MAX_SIZE)))
        least.update(dict.fromkeys(measured.values(), 1))
        return expr.substitute(value, found.values | measured)

    def argument(parameter: Argument, value: Any) -> Any:
        if isinstance(value, dict):
            return (
                value["text"]
                if "text" in value
                else Shaped.contiguous(value["dtype"], [*map(formula, value["shape"])])
            )
        if value is None or "str" in str(parameter.type) or "device" in str(parameter.type):
            return value  # such as a default
        if not isinstance(value, str):
            return Number.of(parameter, value)
        number = found.arguments.get(value) or Number("int", formula(value))
        kind = Number.kind_of(parameter)
        is_converted = kind == "float" and number.kind != "float"
        return Number(kind, expr.apply("ratio", number.formula, 1) if is_converted else number.formula)

    described = complete(definition.name, definition.schema, call["arguments"])
    pairs = zip(definition.schema.parameters, described, strict=True)
    arguments = [map_leaves(functools.partial(argument, parameter), value) for parameter, value in pairs]
    return Site(definition, arguments, box, (), least, all_of([caller.given, condition]), caller.checks)


def _spell(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{name_of(value.dtype)}{list(value.shape)}"
    return f"[{', '.join(map(_spell, value))}]" if isinstance(value, list) else repr(value)


def _spelled(site: Site, point: Point) -> str:
    pairs = zip(site.definition.schema.names, example(site.arguments, point), strict=True)
    return f"({', '.join(f'{name} = {_spell(value)}' for name, value in pairs)})"


def _refusal(site: Site, problem: str) -> BundleError:
    advice = "\nNarrow the ranges in dynamic_shapes, as with Dim(min=..., max=...) or 8 * Dim(...)"
    advice += ", or rule such sizes out with torch._check in the model"
    is_dynamic = any(len(values) > 1 for values in site.box.values())
    return BundleError(f"cannot package {site.definition.name}: {problem}{advice * is_dynamic}")
