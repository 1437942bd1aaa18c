"""Has AOTInductor call our ops through csrc/standalone/model.h, and notes each call.

Its own way to call a custom op needs the op in the dispatcher under its public name, and does not stop the
model when the op raises. The calls are taken as their code is written. By then the ops that Inductor fused
are gone, and each argument has the layout that it will be passed in.
"""

import contextlib
import itertools
import string
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_tvm_ops.builder import standalone
from torch_tvm_ops.builder.program import c_double
from torch_tvm_ops.frontends.traced.formulas import SYMBOLIC, Formulas, NoFormula, typical
from torch_tvm_ops.pytorch import registration
from torch_tvm_ops.pytorch.definition import Definition
from torch_tvm_ops.spec import reals
from torch_tvm_ops.spec.binding import complete
from torch_tvm_ops.spec.dtypes import DTYPES, name_of
from torch_tvm_ops.spec.expr import Expr
from torch_tvm_ops.spec.schema import Argument
from torch_tvm_ops.spec.symbolic_call import Number, Shaped

BUNDLE = "torch_tvm_ops.tto"  # as model.h looks for it
_PLAIN = string.ascii_letters + string.digits + "_:"
_patching = threading.Lock()


@dataclass
class Call:
    definition: Definition
    device: torch.device
    arguments: list[Any]  # with a Shaped for each tensor, and a Number for each number or dtype
    results: list[Shaped | None]  # None for one whose size depends on data
    checks: list[Expr] = field(compare=False)  # what the model asserts of its symbols, besides their ranges


@dataclass(frozen=True)
class Symbol:
    """An end that is None is open."""

    least: int | None
    most: int | None
    example: int


@dataclass
class Calls:
    calls: list[Call] = field(default_factory=list)
    symbols: dict[str, Symbol] = field(default_factory=dict)


def definition_of(target: object) -> Definition | None:
    return registration.current(target.name()) if isinstance(target, torch._ops.OpOverload) else None


@contextlib.contextmanager
def taking_calls(ranges: dict[Any, Any]) -> Iterator[Calls]:
    """For what this thread compiles meanwhile. `ranges` are an exported program's."""
    writer, thread = _Writer(ranges), threading.get_ident()

    def is_ours() -> bool:
        return threading.get_ident() == thread and V.graph.cpp_wrapper and V.graph.aot_mode

    def codegen(kernel: Any, wrapper: Any) -> None:
        if is_ours() and (definition := definition_of(kernel.op_overload)):
            writer.write(definition, kernel, wrapper)
        else:
            plain_codegen(kernel, wrapper)

    def write_prefix(wrapper: Any) -> None:
        for header in (standalone.HEADER, standalone.SOURCES / "model.h") if is_ours() else ():
            wrapper.header.splice(header.read_text())
        plain_prefix(wrapper)

    with _patching:
        plain_codegen, plain_prefix = ir.FallbackKernel.codegen, CppWrapperCpu.write_prefix
        with (
            mock.patch.object(ir.FallbackKernel, "codegen", codegen),
            mock.patch.object(CppWrapperCpu, "write_prefix", write_prefix),
        ):
            yield writer.found


class _Writer:
    def __init__(self, ranges: dict[Any, Any]) -> None:
        self.found, self._ranges, self._formulas = Calls(), ranges, Formulas()

    def write(self, definition: Definition, kernel: Any, wrapper: Any) -> None:
        schema = definition.schema
        given = complete(definition.name, schema, *kernel.unflatten_args(kernel.inputs, kernel.constant_args))
        devices = (tensor.get_device() for tensor in kernel.inputs)
        device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
        outputs = _outputs(kernel)
        values: list[str] = []
        arguments = [
            self._argument(p, x, device, values) for p, x in zip(schema.parameters, given, strict=True)
        ]
        known = {*free_unbacked_symbols([x.get_size() for x in kernel.inputs])}
        # Only a traced op's results can differ from those that the model was compiled for.
        expected = [
            x
            if schema.is_traced and {*free_unbacked_symbols([x.get_size(), x.get_stride()])} <= known
            else None
            for x in outputs
        ]
        results = [_result(x.get_name(), layout) for x, layout in zip(outputs, expected, strict=True)]
        kernel.codegen_comment(wrapper)
        wrapper.writelines([
            *(f"AtenTensorHandle {x.get_name()}_handle;" for x in outputs),
            "{",
            f"static const tto::model::Op tto_op({_text(definition.name)});",
            f"tto_op.call(tto_op.handle, {_braced(f'tto::model::{v}' for v in values)}, {_braced(results)});",
            "}",
            *(f"RAIIAtenTensorHandle {x.get_name()}({x.get_name()}_handle);" for x in outputs),
        ])  # fmt: skip
        kernel.codegen_unbacked_symbol_defs(wrapper)
        shaped = [None if x is None else self._shaped(x, device) for x in expected]
        if (call := Call(definition, device, arguments, shaped, self._checks())) not in self.found.calls:
            self.found.calls.append(call)

    def _checks(self) -> list[Expr]:
        """Those of the symbols met so far."""
        shapes, found = V.graph.sizevars.shape_env, []
        for check in itertools.chain(shapes.guards, *shapes.deferred_runtime_asserts.values()):
            if (formula := shapes.replace(check.expr)).free_symbols <= self._formulas.names.keys():
                with contextlib.suppress(NoFormula):
                    found.append(self._formulas.convert(formula))
        return found

    def _argument(self, parameter: Argument, value: Any, device: torch.device, code: list[str]) -> Any:
        """Also adds its C++ to `code`."""
        if isinstance(value, list | tuple):
            code.append(f"list({len(value)})")
            return [self._argument(parameter, item, device, code) for item in value]
        if value is None or isinstance(value, ir.NoneAsConstantBuffer):
            code.append("none()")
            return None
        if not isinstance(parameter.type, str):
            code.append(f"tensor({value.codegen_reference()})")
            return self._shaped(value, device)
        if isinstance(value, str | torch.device):
            kind = "device" if "device" in parameter.type else "text"
            code.append(f"{kind}({_text(str(value))}, {len(str(value).encode())})")
            return value
        kind = Number.kind_of(parameter)
        function = {"float": "real", "bool": "flag"}.get(kind, "integer")
        if isinstance(value, int | float | torch.dtype):
            number = Number.of(parameter, value)
            assert isinstance(number.formula, int)
            code.append(
                f"{function}({c_double(reals.value(number.formula)) if kind == 'float' else number.formula})"
            )
            return number
        formula = value.node.expr if isinstance(value, SYMBOLIC) else getattr(value, "expr", value)
        code.append(f"{function}({_code(formula)})")
        return Number(kind, self._formula(formula, kind == "float"))

    def _shaped(self, tensor: Any, device: torch.device) -> Shaped:
        layout = tensor.get_layout()
        shape, strides = (tuple(map(self._formula, part)) for part in (layout.size, layout.stride))
        return Shaped(
            name_of(layout.dtype), shape, strides, self._formula(layout.offset), layout.device != device
        )

    def _formula(self, value: Any, as_float: bool = False) -> Expr:
        value = V.graph.sizevars.shape_env.replace(
            V.graph.sizevars.remove_precomputed_replacements(sympy.sympify(value))
        )
        for symbol in value.free_symbols - self._formulas.names.keys():
            self._formulas.names[symbol] = symbol.name
            self.found.symbols[symbol.name] = self._symbol(symbol)
        try:
            return self._formulas.convert(value, as_float)
        except NoFormula:  # It is taken to be any number.
            example = value.xreplace({s: self._example(s) for s in value.free_symbols})
            self.found.symbols[str(value)] = Symbol(
                None, None, reals.bits(float(example)) if as_float else int(example)
            )
            return str(value)

    def _symbol(self, symbol: Any) -> Symbol:
        if not symbol.is_integer:
            return Symbol(None, None, reals.bits(float(self._example(symbol))))
        bounds = self._ranges.get(symbol) or V.graph.sizevars.shape_env.var_to_range[symbol]
        least, most = (int(end) if end.is_Integer else None for end in (bounds.lower, bounds.upper))
        return Symbol(
            least, most, int(sympy.Max(bounds.lower, sympy.Min(bounds.upper, self._example(symbol))))
        )

    @staticmethod
    def _example(symbol: Any) -> Any:
        return typical(symbol, V.graph.sizevars.shape_env)


def _outputs(kernel: Any) -> list[Any]:
    """In later releases of torch, a call with one result is itself that buffer."""
    if isinstance(kernel.layout, ir.Layout):
        return [kernel]
    return [x for x in torch.utils._pytree.tree_leaves(kernel.outputs) if isinstance(x, ir.MultiOutput)]


def _code(value: Any) -> str:
    return cexpr(V.graph.sizevars.simplify(sympy.sympify(value)))


def _result(name: str, expected: Any) -> str:
    if expected is None:
        return f"{{&{name}_handle, -1, {{}}, {{}}}}"
    layout = (
        _braced(f"int64_t({_code(n)})" for n in part) for part in (expected.get_size(), expected.get_stride())
    )
    return _braced([f"&{name}_handle", str(DTYPES[name_of(expected.get_dtype())].code), *layout])


def _braced(items: Iterable[str]) -> str:
    return "{" + ", ".join(items) + "}"


def _text(text: str) -> str:
    return '"{}"'.format("".join(chr(b) if chr(b) in _PLAIN else f"\\{b:03o}" for b in text.encode()))
