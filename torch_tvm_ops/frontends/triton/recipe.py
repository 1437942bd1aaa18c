"""`triton_op`: a @triton.jit kernel, with any autotuner and heuristics around it.

Heuristics and tuning choose the kernel's constants, and the cache holds a library for each outcome.
What the choice depended on is no part of that library: it joins the guards under which C++ picks it.
So 1000 and 1001, which agree on `n % 128 == 0`, share a library, and the second needs no Python.
"""

import difflib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch_tvm_ops.builder import locate, locks
from torch_tvm_ops.builder.recipe import Recipe, require_cuda
from torch_tvm_ops.builder.variant import Variant
from torch_tvm_ops.errors import CompileError, DefinitionError
from torch_tvm_ops.frontends.launch import Arguments
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.fingerprint import digest
from torch_tvm_ops.spec.signature import Signature

from . import compile_options
from .decorators import Choice, Decorated, is_kernel
from .kernel_call import KernelCall


class TritonRecipe(Recipe):
    def __init__(
        self,
        source: Any,
        signature: Signature,
        *,
        grid: Any,
        args: Any,
        constants: Any,
        options: dict[str, Any],
    ) -> None:
        if not locate.package_dirs("triton"):
            raise DefinitionError("triton_op needs Triton: pip install 'torch-tvm-ops[triton]'")
        if not is_kernel(source):
            raise DefinitionError(f"triton_op takes a @triton.jit kernel, not {type(source).__name__}")
        if grid is None or callable(grid):
            raise DefinitionError('triton_op needs `grid` as an expression, such as grid="ceildiv(n, BLOCK)"')
        self._decorated = Decorated(source)
        self._kernel = self._decorated.kernel
        self._options = {name: value for name, value in options.items() if value is not None}
        chosen = sorted(self._decorated.chosen)
        self._arguments = Arguments.read(signature, args, constants, passes_dimension=True, tunable=chosen)
        self._check_constants()
        defaults = [p.name for p in self._kernel.params if p.is_constexpr and p.has_default]
        self._grid = self._arguments.sizes(grid, signature, "grid", (*chosen, *defaults))
        self._passed = self._match(signature, {*self._arguments.constants, *chosen})
        items = self._arguments.items if self._arguments.keys is None else self._passed
        launch = (items, self._arguments.constants, repr(self._grid), self._options)
        self.fingerprint = digest(self._decorated.fingerprint, launch)

    def _check_constants(self) -> None:
        """A constant need not be a parameter, so only its spelling shows that an option was meant."""
        options = compile_options.option_names()
        for name in self._arguments.constants.keys() - {*options, *self._kernel.arg_names}:
            if meant := difflib.get_close_matches(name, options, n=1, cutoff=0.85):
                raise DefinitionError(f"Triton has no option {name!r}; did you mean {meant[0]!r}?")

    def _match(self, signature: Signature, fixed: set[str]) -> dict[str, Any]:
        """The items of `args`, by the parameters that take them."""
        items = self._arguments.items
        open_ = [parameter for parameter in self._kernel.params if parameter.name not in fixed]
        if self._arguments.keys is not None:
            optional = [p.name for p in open_ if p.has_default or p.name in self._options]
            names = [parameter.name for parameter in open_]
            return self._arguments.by_name(signature, self._kernel.__name__, names, optional=optional)
        if len(open_) != len(items):  # An option, a specialised value or a default may serve instead.
            named = {*signature.specialize, *self._options}
            open_ = [p for p in open_ if not (p.is_constexpr and (p.has_default or p.name in named))]
        while len(open_) > len(items) and open_[-1].has_default:
            open_.pop()
        if len(open_) != len(items):
            taken, given = ", ".join(p.name for p in open_), ", ".join(map(str, items))
            raise DefinitionError(
                f"{self._kernel.__name__} takes ({taken}), but would be passed ({given}); "
                "`args` sets that list, and `constants` the constexpr parameters"
            )
        return {parameter.name: item for parameter, item in zip(open_, items, strict=True)}

    def obtain(self, case: Case) -> Variant:
        require_cuda(case, "it is written in Triton")
        choosing = replace(case, guards=[], pins=[])
        failures = []
        with locks.compiler:
            for choice in self._choices(choosing):
                try:
                    variant = choice.launch.obtain(replace(case, guards=[], pins=[]))
                except CompileError as error:
                    failures.append(error)
                    continue
                guards = expr.without_implied([*choosing.pins, *variant.facts.conditions])
                facts = replace(
                    variant.facts, guards=[*map(expr.text, guards)], provisional=choice.is_provisional
                )
                return replace(variant, facts=facts)
        raise failures[0]

    def _choices(self, case: Case) -> Iterator[Choice]:
        specialized = {name: value for name, value in case.specialized.items() if name not in self._passed}
        given = specialized | self._options | self._arguments.fixed(case)
        traits: dict[str, expr.Expr] = {name: case.binding.trait(name) for name in case.signature.traits}
        grid = tuple(expr.substitute(size, traits) for size in self._grid)
        passed: dict[str, Any] = {name: expr.substitute(item, traits) for name, item in self._passed.items()}
        try:
            yield from self._decorated.choices(KernelCall(case, self._kernel, grid, passed, given))
        except CompileError as error:
            name = f"{case.binding.name} for {case.target.arch}"
            raise CompileError(f"cannot build {name}: {error}") from error.__cause__
