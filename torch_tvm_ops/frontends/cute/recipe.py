"""`cute_op`: a @cute.jit function, a callable object, or a factory of one."""

import inspect
from typing import Any

from torch_tvm_ops.builder import locate
from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.builder.recipe import Recipe, require_cuda
from torch_tvm_ops.errors import CompileError, DefinitionError
from torch_tvm_ops.frontends.launch import Arguments, Passed, call_factory, check_factory
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.fingerprint import digest
from torch_tvm_ops.spec.signature import Signature

from . import cute_kernels


class CuteRecipe(Recipe):
    def __init__(self, source: Any, signature: Signature, *, args: Any, constants: Any) -> None:
        if not locate.package_dirs("cutlass"):
            raise DefinitionError("cute_op needs nvidia-cutlass-dsl: pip install 'torch-tvm-ops[cute]'")
        if not callable(source):
            raise DefinitionError(
                f"cute_op takes a @cute.jit function or a factory, not {type(source).__name__}"
            )
        self._source = source
        self._arguments = Arguments.read(signature, args, constants, passes_dimension=False)
        if not cute_kernels.is_jitted(source):
            check_factory(
                source, (*signature.dtype_variables, *signature.specialize, *self._arguments.constants)
            )
        elif self._arguments.keys is not None:
            self._by_name(source, signature)
        keys = () if self._arguments.keys is None else (self._arguments.keys,)
        self.fingerprint = digest(source, self._arguments.items, self._arguments.constants, *keys)

    def _by_name(self, function: Any, signature: Signature) -> dict[str, Any]:
        given = inspect.signature(function).parameters.values()
        parameters = [
            p
            for p in given
            if p.name not in self._arguments.constants and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        streams = cute_kernels.stream_parameters(parameters, passed={})
        optional = [p.name for p in parameters if p.default is not p.empty or p.name in streams]
        name = getattr(function, "__name__", type(function).__name__)
        return self._arguments.by_name(signature, name, [p.name for p in parameters], optional=optional)

    def content(self, case: Case) -> str:
        require_cuda(case, "it is written in CuteDSL")
        # A function's helper may be defined after the op, so it is read again now. Of an object, only
        # the class is: tracing stores its own state on the object.
        late = self._source if inspect.isfunction(self._source) else type(self._source)
        compiler = (locate.version("nvidia-cutlass-dsl"), cute_kernels.settings())
        return digest(self.fingerprint, late, self._arguments.fixed(case), compiler)

    def generate(self, case: Case) -> Program:
        program, constants = Program(case), self._arguments.fixed(case)
        function = self._source
        if not cute_kernels.is_jitted(function):
            try:
                function = call_factory(function, case.variables | constants)
            except Exception as error:
                raise CompileError(f"its factory raised {type(error).__name__}: {error}") from error
        passed: list[Passed] | dict[str, Passed]
        if self._arguments.keys is None:
            passed = self._arguments.passed(program, constants)
        else:
            try:
                items = self._by_name(function, case.signature)
            except DefinitionError as error:  # A factory's function is first seen here.
                raise CompileError(str(error)) from None
            values = Arguments(tuple(items.values()), {}).passed(program, constants)
            passed = dict(zip(items, values, strict=True))
        cute_kernels.call_function(program, function, passed, constants)
        return program
