"""Runs through a Relax function's bindings, making graph tensors for its values."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tvm import ir, relax, tirx

from torch_tvm_ops.compiler.ir import index, scalar, shaping
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.tensor import Constant, Tensor
from torch_tvm_ops.compiler.operators.operands import broadcasting, constant_of
from torch_tvm_ops.compiler.operators.sizes import Sizes, Unsupported
from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.frontends.tvmscript.tir.arguments import Output
from torch_tvm_ops.frontends.tvmscript.tir.expressions import Converter, Irregular, key
from torch_tvm_ops.spec.dtypes import DTYPES

from . import calls, images
from .site import LOWERINGS, Shape, Site, as_tensor

MAX_CALL_DEPTH = 32
# Operators that are refused, and why. docs/relax.md lists them.
REFUSED = {
    **dict.fromkeys(
        ("call_py_func", "call_pure_packed", "call_inplace_packed", "call_builtin_with_ctx"),
        "it calls into TVM's or Python's runtime; wrap the code in an op and pass it in `externs`",
    ),
    **dict.fromkeys(
        ("make_closure", "invoke_closure", "invoke_pure_closure"), "closures need TVM's virtual machine"
    ),
    **dict.fromkeys(("print", "assert_op"), "it would wait for the GPU"),
    **dict.fromkeys(
        ("vision.all_class_non_max_suppression", "vision.non_max_suppression", "vision.get_valid_counts"),
        "TVM has only serial CPU code for it",
    ),
}


class Interpreter:
    def __init__(
        self, sizes: Sizes, module: Any, externs: Mapping[str, Any], fast_math: bool, depth: int = 0
    ) -> None:
        self._sizes, self._module, self._externs = sizes, module, externs
        self._fast_math, self._depth = fast_math, depth
        self._is_generated = False  # by TVM's legalization, and not written by the user
        self._scalars = Converter(keeps_nan=True)
        self._values: dict[int, Any] = {}

    def run(self, function: Any, arguments: Sequence[Any]) -> Any:
        self._sizes.operator = self._sizes.operator or "the arguments"
        pairs = sorted(
            zip(function.params, arguments, strict=True), key=lambda pair: not isinstance(pair[1], Node)
        )
        for parameter, argument in pairs:
            self._learn(parameter.ty, argument)
            if isinstance(argument, Node):
                self._bind(parameter, argument)
        for parameter, argument in pairs:
            self._bind(parameter, self._match(parameter.ty, argument))
        return self._value(function.body)

    def _nested(
        self, module: Any, function: Any, arguments: Sequence[Any], is_generated: bool = False
    ) -> Any:
        if self._depth >= MAX_CALL_DEPTH:
            raise Unsupported(f"functions call each other more than {MAX_CALL_DEPTH} deep, or recursively")
        inner = Interpreter(self._sizes, module, self._externs, self._fast_math, self._depth + 1)
        inner._is_generated = is_generated
        return inner.run(function, arguments)

    def _bind(self, variable: Any, value: Any) -> None:
        (self._scalars.values if isinstance(value, Node) else self._values)[key(variable)] = value

    def _declared_sizes(self, declared: Any) -> list[Any] | None:
        shape = declared.shape if isinstance(declared, relax.TensorType) else declared
        values = getattr(shape, "values", None)
        return None if values is None else list(values)

    def _learn(self, declared: Any, value: Any) -> None:
        """Gives each new size variable in a type the value's size."""
        actual = value.shape if isinstance(value, Tensor) else value if isinstance(value, Shape) else ()
        for size, own in zip(self._declared_sizes(declared) or (), actual, strict=False):
            if isinstance(size, ir.Var):
                self._scalars.values.setdefault(key(size), own)

    def _match(self, declared: Any, value: Any) -> Any:
        if isinstance(declared, ir.TupleType):
            return tuple(self._match(*pair) for pair in zip(declared.fields, value, strict=True))
        self._learn(declared, value)
        if isinstance(value, Tensor) and str(declared.dtype) in DTYPES and str(declared.dtype) != value.dtype:
            raise Unsupported(f"a tensor of {value.dtype} is declared to be {declared.dtype}")
        if not isinstance(value, Tensor | Shape) or (sizes := self._declared_sizes(declared)) is None:
            return value
        shape = [self._scalars.position(size) for size in sizes]
        like = shaping.full(value, 0, "bool") if isinstance(value, Shape) else value
        conformed = self._sizes.conform(like, shape, "a shape must match its annotation")
        if any(size.op != "const" and size is not own for size, own in zip(shape, like.shape, strict=True)):
            return value  # Its own sizes are as good, and known not to be negative.
        return Shape(shape) if isinstance(value, Shape) else conformed

    def _shape(self, sizes: Sequence[Any]) -> Shape:
        return Shape(self._sizes.extent(self._scalars.position(size)) for size in sizes)

    def _value(self, source: Any) -> Any:
        if isinstance(source, ir.Var) and key(source) in self._values:
            return self._values[key(source)]
        if isinstance(source, relax.SeqExpr):
            for binding in (binding for block in source.blocks for binding in block.bindings):
                self._run_binding(binding)
            return self._value(source.body)
        if isinstance(source, ir.Tuple):
            return tuple(map(self._value, source.fields))
        if isinstance(source, ir.TupleGetItem):
            return self._value(source.tuple_value)[source.index]
        if isinstance(source, relax.ShapeExpr):
            return self._shape(source.values)
        if isinstance(source, relax.If):
            return self._either(as_tensor(self._value(source.cond)), source.true_branch, source.false_branch)
        if isinstance(source, ir.GenericConst) and isinstance(source.ty, relax.TensorType):
            return _constant(source)
        if isinstance(source, ir.Call) and not str(getattr(source.op, "name", "")).startswith(
            ("tirx.", "prim.")
        ):
            return self._call(source)
        if ir.is_prim_expr(source):
            return self._scalars.value(source)
        raise Unsupported(f"a value of the kind {type(source).__name__} has no meaning in a kernel")

    def _run_binding(self, binding: Any) -> None:
        source = binding.value
        name = "R.match_cast" if isinstance(binding, relax.MatchCast) else "a binding"
        if isinstance(source, ir.Call):
            name = (
                "R." + str(source.op.name).removeprefix("relax.")
                if isinstance(source.op, ir.Op)
                else "a call"
            )
        if not self._is_generated:
            self._sizes.operator = name
        mark = shaping.full((), 0, "bool").serial
        try:
            value = self._value(source)
            if not self._is_generated:
                value = self._sizes.landmarks.end_step(value)
            self._bind(
                binding.var, self._match(binding.ty, value) if isinstance(binding, relax.MatchCast) else value
            )
        except (Unsupported, Irregular) as why:
            if self._is_generated:
                raise
            line = f" (line {source.span.line})" if source.span is not None else ""
            raise CompileError(f"{name}{line} cannot be compiled: {why}") from None
        pending = list(value) if isinstance(value, tuple) else [value]
        while pending:
            if isinstance(tensor := pending.pop(), Tensor) and tensor.serial > mark and not tensor.origin:
                tensor.origin = self._sizes.operator
                pending += tensor.sources()

    def _either(self, condition: Tensor, yes: Any, no: Any) -> Any:
        """Both branches run, unless the condition is a constant."""
        if (known := constant_of(condition)) is not None:
            return self._value(yes if known else no)

        def merge(a: Any, b: Any) -> Any:
            if isinstance(a, tuple) and not isinstance(a, Shape):
                return tuple(map(merge, a, b))
            b = self._sizes.conform(
                as_tensor(b), as_tensor(a).shape, "both branches of an `if` must give one shape"
            )
            return broadcasting(
                lambda x, y, c: scalar.choose(scalar.cast(c, "bool"), x, y),
                as_tensor(a),
                b,
                shaping.reshape(condition, []),
            )

        return merge(self._value(yes), self._value(no))

    def _call(self, call: Any) -> Any:
        if isinstance(call.op, ir.GlobalVar) and isinstance(self._module[call.op], relax.Function):
            return self._nested(self._module, self._module[call.op], [self._value(arg) for arg in call.args])
        if not isinstance(call.op, ir.Op):
            raise Unsupported(
                "only Relax functions can be called directly; use R.call_tir or R.call_dps_packed"
            )
        name = str(call.op.name).removeprefix("relax.")
        if name in REFUSED:
            raise Unsupported(REFUSED[name])
        if name.startswith(("call_tir", "call_dps_packed")):
            return self._call_out(name, call)
        if name == "null_value":
            return None
        arguments = [self._value(arg) for arg in call.args]
        if name in LOWERINGS:
            return _typed(LOWERINGS[name](Site(name, call.attrs, call.ty, self._sizes), *arguments), call.ty)
        if name == "image.grid_sample":  # Relax documents another layout than it reads, and checks neither.
            rank = index.of(len(arguments[1].shape) - 2)
            self._sizes.same(arguments[1].shape[1], rank, "the grid must have its coordinates on axis 1")
        try:
            lower = partial(calls.legalized, evaluate=partial(self._nested, is_generated=True))
            return _typed(images.in_any_layout(self._sizes, call, arguments, lower), call.ty)
        except CompileError:
            raise
        except (RuntimeError, ValueError, TypeError, AssertionError, AttributeError) as error:
            raise Unsupported(f"TVM's lowering of it failed: {error}") from None

    def _call_out(self, name: str, call: Any) -> Any:
        callee, given = call.args[0], [part for arg in call.args[1:] for part in self._value(arg)]
        declared = call.ty_args[0]
        types = list(declared.fields) if isinstance(declared, ir.TupleType) else [declared]
        shapes = [
            self._declared_sizes(part) or self._value(part.shape) if part.ndim else () for part in types
        ]
        outputs = [
            Output(str(t.dtype), s if isinstance(s, Shape) else self._shape(s))
            for t, s in zip(types, shapes, strict=True)
        ]
        label = callee.name_hint if isinstance(callee, ir.GlobalVar) else str(callee.global_symbol)
        self._sizes.operator = self._sizes.operator if self._is_generated else f"R.{name}({label})"
        if name == "call_dps_packed" and label in self._externs:
            results = calls.call_op(self._externs[label].name, self._externs[label].signature, given, outputs)
        elif (
            self._module is not None
            and label in self._module
            and isinstance(self._module[label], tirx.PrimFunc)
        ):
            places = call.attrs.inplace_indices if name == "call_tir_inplace" else [-1] * len(outputs)
            wanted = [
                int(place) if place >= 0 else output for place, output in zip(places, outputs, strict=True)
            ]
            results = calls.call_tir(
                self._sizes,
                self._module[label],
                self._module,
                given,
                wanted,
                self._is_generated,
                self._fast_math,
            )
        else:
            raise Unsupported(
                f"{label!r} is not in `externs`, which has: {', '.join(self._externs) or 'nothing'}"
            )
        return tuple(results) if isinstance(declared, ir.TupleType) else results[0]


def _typed(value: Any, declared: Any) -> Any:
    """Rounds a result that was computed in a wider dtype."""
    if isinstance(declared, ir.TupleType):
        return tuple(_typed(*pair) for pair in zip(value, declared.fields, strict=True))
    is_known = isinstance(value, Tensor) and str(getattr(declared, "dtype", "")) in DTYPES
    return shaping.astype(value, str(declared.dtype)) if is_known else value


def _constant(source: Any) -> Tensor:
    if (dtype := str(source.ty.dtype)) not in DTYPES:
        raise Unsupported(f"a constant has dtype {dtype}, which torch lacks")
    values = torch.from_dlpack(source.value).cpu()  # Weights are large, so nothing here copies.
    flat, shape = values.as_strided([values.numel()], [1]), tuple(values.shape)
    bits = flat.view(torch.uint8).numpy().view(f"u{flat.itemsize}")
    if not bits.size or bits.min() == bits.max():  # one value throughout
        return shaping.full(shape, flat[0].item() if bits.size else 0, dtype)
    return Constant(dtype, tuple(map(index.of, shape)), bits.view(np.uint8).data)
