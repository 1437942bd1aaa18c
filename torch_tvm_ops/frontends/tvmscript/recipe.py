"""`tvm_op`: passes the function in a source to the TIR or the Relax frontend.

TVM takes seconds to import, so text that comes with a signature and variables is not parsed until
its first build, and not at all when the cache is warm.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch_tvm_ops.builder import locks
from torch_tvm_ops.builder.family import Family, Member, Misfit
from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.builder.recipe import NoGradient, Recipe
from torch_tvm_ops.errors import CompileError, DefinitionError
from torch_tvm_ops.frontends.graphs.recipe import GraphRecipe
from torch_tvm_ops.frontends.launch import check_factory
from torch_tvm_ops.spec.binding import Binding
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.fingerprint import digest
from torch_tvm_ops.spec.form import Form, TensorForm
from torch_tvm_ops.spec.gradient import ARGUMENTS, Saves
from torch_tvm_ops.spec.reader import Options, qualify, read_signature, strings
from torch_tvm_ops.spec.signature import Signature, TensorType

from .source import Source
from .text.script import Parsed

if TYPE_CHECKING:
    from torch_tvm_ops.compiler.ir.landmarks import Landmarks
    from torch_tvm_ops.compiler.ir.tensor import Graph

    from .operands import Externs


def script_recipe(
    given: object, signature: str | None, options: Options, entry: str | None, externs: "Externs",
    fast_math: bool,
) -> "FunctionRecipe | OpenRecipe":  # fmt: skip
    source, externs = Source(given, entry), dict(externs)
    if signature is None:
        with locks.compiler:
            if _is_open(source.parse(source.dtype_variables(options))):
                return OpenRecipe(source, options, externs, fast_math)
    return FunctionRecipe(source, signature, options, externs, fast_math)


def _frontend(parsed: Parsed) -> Any:
    from . import relax_op, tir_op

    return relax_op if parsed.is_relax else tir_op


def _is_open(parsed: Parsed) -> bool:
    return parsed.is_relax and bool(_frontend(parsed).is_open(parsed))


def _complex(name: str, dtype: str) -> str:
    return f"argument {name!r} is {dtype}, which TVM lacks; see torch.view_as_real"


class FunctionRecipe(GraphRecipe):
    """A function with one signature, which is given or else inferred."""

    def __init__(
        self, source: Source, signature: str | None, options: Options, externs: "Externs", fast_math: bool
    ) -> None:
        self._source, self._externs, self.fast_math = source, externs, fast_math
        self._batch_dims: dict[str, str | None] = {}
        self._specialized: dict[str, Source] = {}
        self.is_open_ended = source.is_factory
        if signature is None:
            self.signature = qualify(self._infer(options), options, allow_dynamic=True)
        else:
            self.signature = read_signature(signature, options)
        names = (*self.signature.dtype_variables, *self.signature.specialize)
        if source.is_factory:
            check_factory(source.given, names)
        self._names = names if not source.is_ir and (source.is_factory or signature is not None) else ()
        if signature is not None and not self._names:
            _frontend(parsed := source.parse({})).check(parsed, self.signature, externs)
        self._options = (source.entry, fast_math, externs)
        self.fingerprint = digest(source.content, self._options)

    def _for(self, case: Case) -> Parsed:
        for name in self.signature.inputs:
            if (dtype := case.dtype(name)).startswith("complex"):
                raise case.refuse(_complex(name, dtype))
        try:
            parsed = self._source.parse({name: case.variables[name] for name in self._names})
            return self._closed(parsed, case) if _is_open(parsed) else parsed
        except DefinitionError as error:
            raise CompileError(f"{case.binding.name} with {case.variables}: {error}") from error

    def _closed(self, parsed: Parsed, case: Case) -> Parsed:
        """An open function that was given a signature takes its ranks and dtypes from that."""
        from . import relax_op
        from .specialization import specialized

        if (key := repr(case.variables)) not in self._specialized:
            relax_op.check(parsed, self.signature, self._externs)
            inputs = self.signature.inputs.items()
            form = Form(TensorForm(name, case.dtype(name), len(tensor.shape)) for name, tensor in inputs)
            try:
                self._specialized[key] = specialized(parsed, form)
            except Misfit as why:
                raise case.refuse(f"it cannot take {form}: {why}") from None
        return self._specialized[key].parse({})

    def _infer(self, options: Options) -> Signature:
        mutated = strings(options.mutates_args, "mutates_args")

        def infer(variables: Mapping[str, str]) -> Signature:
            with locks.compiler:
                parsed = self._source.parse(variables)
                signature: Signature = _frontend(parsed).infer(parsed, mutated, self._externs)
            return signature

        # A tensor has a dtype variable's dtype if it follows when the factory is given another.
        base = self._source.dtype_variables(options)
        signature = plain = infer(base)
        for variable in base:
            signature = _generalized(signature, plain, infer(base | {variable: "float64"}), variable)
        return signature

    def content(self, case: Case) -> str:
        # The options are read again, as an op in `externs` may have been redefined.
        return digest(self._for(case).fingerprint if self.is_open_ended else self.fingerprint, self._options)

    def generate(self, case: Case) -> Program:
        parsed = self._for(case)
        try:
            program: Program = _frontend(parsed).generate(parsed, case, self._externs, self.fast_math)
        except DefinitionError as error:
            raise CompileError(str(error)) from error
        return program

    def takes_strides(self, case: Case) -> bool:
        if not case.signature.loosened:  # With a warm cache, a dense call needs no TVM.
            return True
        with locks.compiler:
            return (parsed := self._for(case)).is_relax or _frontend(parsed).takes_strides(parsed, case)

    def batch_dim(self, case: Case) -> str | None:
        if (key := repr(case.variables)) not in self._batch_dims:
            from torch_tvm_ops.compiler.passes.independence import is_independent

            from .tir.expressions import Irregular

            with locks.compiler:
                try:
                    graph = _frontend(parsed := self._for(case)).to_graph(
                        parsed, self.signature, case, self._externs
                    )
                    proved = next((d for d in self.signature.dimensions if is_independent(graph, d)), None)
                except Irregular:
                    proved = None
            self._batch_dims[key] = proved
        return self._batch_dims[key]

    def saves(self, binding: Binding, wanted: tuple[str, ...], may_share_outputs: bool) -> Saves:
        return super().saves(binding, wanted, may_share_outputs) if self._source.may_be_relax else ARGUMENTS

    def backward(
        self, forward: Signature, wanted: tuple[str, ...], saves: Saves = ARGUMENTS
    ) -> Recipe | None:
        return super().backward(forward, wanted, saves) if self._source.may_be_relax else None

    def graph(self, case: Case) -> "Graph":
        from . import relax_op, tir_op

        if not (parsed := self._for(case)).is_relax:
            return tir_op.scheduled_graph(parsed, case, self._externs)
        return relax_op.to_graph(parsed, self.signature, case, self._externs, self.fast_math)

    def differentiable_graph(self, case: Case, landmarks: "Landmarks") -> "Graph":
        from . import relax_op

        if not (parsed := self._for(case)).is_relax:
            raise NoGradient("a TIR kernel's gradient is not derived")
        return relax_op.to_graph(parsed, self.signature, case, self._externs, self.fast_math, landmarks)


class OpenRecipe(Family):
    """A Relax function with a tensor of any dtype or rank. A member is the same function, annotated
    with those of a call."""

    def __init__(self, source: Source, options: Options, externs: "Externs", fast_math: bool) -> None:
        from . import relax_op

        super().__init__()
        self._source, self._externs, self._fast_math = source, externs, fast_math
        self._options = Options(  # Each member reads them, and they may have come as iterators.
            strings(options.mutates_args, "mutates_args"),
            strings(options.requires, "requires"),
            strings(options.specialize, "specialize"),
        )
        base = source.dtype_variables(self._options)
        outline = relax_op.outline(source.parse(base), self._options)
        self.signature = outline.schema
        # For each of a factory's dtype variables, an argument that has it.
        self._holders: dict[str, str] = {}
        for variable in base:
            other = relax_op.outline(source.parse(base | {variable: "float64"}), self._options)
            tensors = _generalized(outline, outline, other, variable).inputs
            if holder := next((name for name, t in tensors.items() if t.dtype == variable), None):
                self._holders[variable] = holder
        if source.is_factory:
            check_factory(source.given, list(self._holders))
        self.is_open_ended = source.is_factory
        self.fingerprint = digest(source.content, (source.entry, fast_math, externs), repr(self._options))

    def specialize(self, form: Form) -> Member:
        from .specialization import specialized

        dtypes = {tensor.name: tensor.dtype for tensor in form}
        for name, dtype in dtypes.items():
            if dtype.startswith("complex"):
                raise Misfit(_complex(name, dtype))
        with locks.compiler:
            parsed = self._source.parse({variable: dtypes[name] for variable, name in self._holders.items()})
            source = specialized(parsed, form)
        recipe = FunctionRecipe(source, None, self._options, self._externs, self._fast_math)
        return Member(recipe.signature, recipe)


def _generalized(signature: Signature, plain: Signature, other: Signature, variable: str) -> Signature:
    if list(plain.tensors) != list(other.tensors):
        raise DefinitionError(f"the factory's arguments change with {variable}; give a `signature`")

    def typed(name: str) -> TensorType:
        follows = plain.tensors[name].dtype != other.tensors[name].dtype
        return replace(signature.tensors[name], dtype=variable) if follows else signature.tensors[name]

    parameters = tuple(
        replace(p, type=typed(p.name)) if p.name in plain.tensors else p for p in signature.parameters
    )
    return replace(signature, parameters=parameters, returns=tuple(map(typed, signature.outputs)))
