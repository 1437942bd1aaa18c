"""`triton_op`: a @triton.jit kernel, with any autotuner and heuristics around it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..engine import cache
from ..engine.recipe import Recipe, require_cuda
from ..engine.variant import identity
from ..errors import CompileError, DefinitionError
from ..handwritten import triton
from ..handwritten.launch import Arguments, with_constants
from ..spec import expr
from ..spec.case import Case
from ..spec.dtypes import DTYPES
from ..spec.fingerprint import digest
from ..spec.signature import Signature
from ..toolchain import locate
from ..toolchain.program import Program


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
        if not triton.is_kernel(source):
            raise DefinitionError(f"triton_op takes a @triton.jit kernel, not {type(source).__name__}")
        if grid is None or callable(grid):
            raise DefinitionError('triton_op needs `grid` as an expression, such as grid="ceildiv(n, BLOCK)"')
        *self._wrappers, self._kernel = triton.wrappers(source)
        self._tuner = next((wrapper for wrapper in self._wrappers if hasattr(wrapper, "configs")), None)
        if self._tuner and any(config.pre_hook for config in self._tuner.configs):
            raise DefinitionError(
                "a Config's pre_hook is Python, which no call runs; use zeros[...] to clear an output"
            )
        self._options = {name: value for name, value in options.items() if value is not None}
        self._configs = [config.all_kwargs() for config in self._tuner.configs] if self._tuner else [{}]
        self._rules = {n: r for w in reversed(self._wrappers) for n, r in getattr(w, "values", {}).items()}
        chosen = (*self._configs[0], *self._rules)
        self._arguments = Arguments.read(signature, args, constants, passes_dimension=True, tunable=chosen)
        defaults = {p.name: p.default for p in self._kernel.params if p.is_constexpr and p.has_default}
        self._defaults = {name: getattr(value, "value", value) for name, value in defaults.items()}
        self._grid = self._arguments.sizes(grid, signature, "grid", (*chosen, *self._defaults))
        self._names = self._match(signature, {*self._arguments.constants, *chosen})
        launch = (self._arguments.items, self._arguments.constants, repr(self._grid), self._options)
        plain = [(p.do_not_specialize, p.do_not_specialize_on_alignment) for p in self._kernel.params]
        tuning = (self._configs, self._tuner and self._tuner.keys, self._rules)
        self.fingerprint = digest(self._kernel, launch, plain, tuning)

    def _match(self, signature: Signature, fixed: set[str]) -> list[str]:
        """The parameters that take `args`, in order."""
        count = len(self._arguments.items)
        open_ = [parameter for parameter in self._kernel.params if parameter.name not in fixed]
        if len(open_) != count:  # A constexpr may take a specialised value by name, or its default.
            open_ = [
                p for p in open_ if not (p.is_constexpr and (p.has_default or p.name in signature.specialize))
            ]
        if len(open_) != count:
            given = ", ".join(map(str, self._arguments.items))
            raise DefinitionError(
                f"{self._kernel.fn.__name__} takes ({', '.join(p.name for p in open_)}), but would be "
                f"passed ({given}); `args` sets that list, and `constants` the constexpr parameters"
            )
        return [parameter.name for parameter in open_]

    def content(self, case: Case) -> str:
        require_cuda(case, "it is written in Triton")
        constants = self._arguments.fixed(case)
        return digest(
            self.fingerprint, self._kernel, constants, self._key(case, constants), locate.version("triton")
        )

    def _key(self, case: Case, constants: Mapping[str, Any]) -> list[int]:
        """Pins the autotuner's key. A heuristic is Python over any argument, so it pins them all.
        A general variant keeps the winner for this key, and serves every other with it."""
        names = self._names if self._rules else self._tuner.keys if self._tuner else ()
        items = (item for name, item in zip(self._names, self._arguments.items, strict=True) if name in names)
        sizes = (
            with_constants(i, constants)
            for i in items
            if not isinstance(i, float) and i not in case.signature.tensors
        )
        value = case.binding.evaluate if case.general and not self._rules else case.pin
        return [value(size) for size in sizes if set(expr.symbols(size)) <= set(case.signature.symbols)]

    def generate(self, case: Case) -> Program:
        program = Program(case)
        constants = self._constants(case, self._configs[self._winner(program)])
        passed = dict(zip(self._names, self._arguments.passed(program, constants), strict=True))
        for parameter in self._kernel.params:
            if parameter.is_constexpr and (value := passed.pop(parameter.name, None)) is not None:
                if value.known is None and not value.is_absent:
                    raise CompileError(
                        f"'{parameter.name}' is a tl.constexpr, so {value.label} must be in `specialize`"
                    )
                constants[parameter.name] = value.known
        grid = [program.integer(with_constants(size, constants)) for size in self._grid]
        triton.launch_kernel(program, self._kernel, passed, constants, grid)
        return program

    def _constants(self, case: Case, config: Mapping[str, Any]) -> dict[str, Any]:
        by_name = {n: v for n, v in (self._defaults | case.specialized).items() if n not in self._names}
        constants = by_name | self._options | self._arguments.fixed(case) | dict(config)
        for name, rule in reversed(self._rules.items()):
            constants[name] = rule(self._examples(case, constants, "meta") | constants)
        return constants

    def _examples(self, case: Case, constants: Mapping[str, Any], device: Any) -> dict[str, Any]:
        """Arguments for Triton's own launcher, with a copy of anything that the kernel writes."""
        binding, signature = case.binding, case.signature

        def example(item: Any) -> Any:
            if item not in signature.tensors:
                value = (
                    binding.arguments.get(item, constants.get(item, item)) if isinstance(item, str) else item
                )
                return (
                    value
                    if isinstance(value, float | bool)
                    else binding.evaluate(with_constants(value, constants))
                )
            declared = signature.tensors[item]
            if item not in signature.inputs:
                return torch.zeros(
                    binding.shape(declared), dtype=DTYPES[case.dtype(item)].torch, device=device
                )
            if (tensor := binding.arguments[item]) is None or device == "meta":
                return tensor
            if not declared.strided:
                return tensor.detach().clone(memory_format=torch.contiguous_format)
            if item not in signature.mutates:
                return tensor.detach()
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device
            ).copy_(tensor.detach())

        return dict(zip(self._names, map(example, self._arguments.items), strict=True))

    def _winner(self, program: Program) -> int:
        case = program.case
        if len(self._configs) == 1:
            return 0
        key = digest(
            "tuning", locate.tool_versions(), repr(case.signature), identity(case), self.content(case)
        )

        def tune(_: Path) -> dict[str, Any]:
            with torch.cuda.device(case.binding.device):
                return {"winner": self._tune(case)}

        entry = cache.obtain(key, tune) if case.can_run else cache.find(key)
        program.provisional = entry is None
        return int(entry.facts["winner"]) if entry else 0

    def _tune(self, case: Case) -> int:
        from triton.testing import do_bench

        assert self._tuner is not None
        first = self._constants(case, self._configs[0])
        self._tuner.nargs = self._examples(case, first, case.binding.device)
        kept = self._tuner.prune_configs(self._arguments.fixed(case))
        self._tuner.nargs = None
        times, failure = {}, None
        for position, config in enumerate(self._configs):
            if not any(self._tuner.configs[position] is other for other in kept):
                continue
            constants = self._constants(case, config)
            arguments = self._examples(case, constants, case.binding.device)
            arguments |= {
                n: v for n, v in constants.items() if n in (*self._kernel.arg_names, *triton.OPTIONS)
            }
            launch = self._kernel[
                tuple(case.binding.evaluate(with_constants(n, constants)) for n in self._grid)
            ]
            try:
                times[position] = do_bench(lambda: launch(**arguments), return_mode="median")  # noqa: B023
            except Exception as error:  # Too large for this GPU, say; another may do.
                failure = error
        if not times:
            raise CompileError(
                triton.explain(self._kernel, failure or RuntimeError("no configuration is left"))
            )
        return min(times, key=times.__getitem__)
