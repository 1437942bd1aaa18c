"""Calls out of Relax: to a PrimFunc, to another op, and to TVM's own lowering of an operator."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, relax, tirx

from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.builder.recipe import require_cuda
from torch_tvm_ops.compiler.codegen.context import Context
from torch_tvm_ops.compiler.codegen.kernel import Kernel, OwnKernels
from torch_tvm_ops.compiler.ir import index, scalar, shaping
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.tensor import Call, Input, Tensor
from torch_tvm_ops.compiler.operators.operands import constant_of, wide
from torch_tvm_ops.compiler.operators.sizes import Sizes, Unsupported
from torch_tvm_ops.frontends.tvmscript.tir import as_written, lift, reading, syntax
from torch_tvm_ops.frontends.tvmscript.tir import compile as compiler
from torch_tvm_ops.frontends.tvmscript.tir.arguments import Output, apply, bind_sizes, is_ours_to_address
from torch_tvm_ops.frontends.tvmscript.tir.expressions import Irregular, dtype_of, key
from torch_tvm_ops.spec import dtypes
from torch_tvm_ops.spec.schema import Argument as SchemaArgument
from torch_tvm_ops.spec.schema import Schema
from torch_tvm_ops.spec.signature import Parameter, Signature

from .site import Shape


def call_tir(
    sizes: Sizes, function: Any, module: Any, given: Sequence[Any], outputs: Sequence[Output | int],
    is_generated: bool, fast_math: bool,
) -> list[Tensor]:  # fmt: skip
    """An output that is a number is the argument at that position, updated."""
    values = [part for value in given for part in (value if isinstance(value, Shape) else [value])]
    fresh = [output for output in outputs if isinstance(output, Output)]
    arguments = _arrange(function, values, fresh)
    if sizes.case and sizes.case.signature.loosened and not is_ours_to_address(function, arguments):
        values = [_as_declared(value, sizes.case.signature) for value in values]
        arguments = _arrange(function, values, fresh)
    for expected, actual, buffer in bind_sizes(function, arguments)[1]:
        sizes.same(actual, expected, f"buffer {buffer!r} has another shape than its argument")
    places = [
        next(i for i, a in enumerate(arguments) if a is (o if isinstance(o, Output) else values[o]))
        for o in outputs
    ]
    found = reading.read(function)
    for position, parameter in enumerate(function.params):
        array = found.arrays.get(key(parameter))
        if position not in places and array and any(a.kind in ("write", "atomic") for a in found.of(array)):
            raise Unsupported(f"the function writes its input {parameter.name!r}")
    try:
        lifted = lift.lift(function, arguments, sizes.case, is_generated)
        return [lifted[p] or shaping.full(arguments[p].shape, 0, arguments[p].dtype) for p in places]
    except Irregular as what:
        if len(fresh) != len(outputs):
            raise Unsupported(f"an in-place function with {what} cannot be called; use R.call_tir") from None

    def own_kernels(context: Context) -> list[Kernel]:
        applied = apply(function, arguments, context.case, keeps_nan=is_generated)
        return as_written.schedule(context, applied, call.arguments, may_refuse=False)

    def emit(program: Program, operands: list[str]) -> None:
        if found.is_bound:
            require_cuda(program.case, compiler.NEEDS_CUDA)
        symbol = compiler.compile_into(program, function, arguments, module, fast_math, may_refuse=False)
        program.call(symbol, operands)

    is_plain = apply(function, arguments, sizes.case).dependence.found.is_plain
    for condition, reason in () if is_plain else compiler.size_limits(function, arguments):
        sizes.require_that(condition, reason)
    call = Call(OwnKernels(own_kernels) if is_plain else emit, [])
    call.arguments = [call.returns(a.dtype, a.shape) if isinstance(a, Output) else a for a in arguments]
    return [call.arguments[place] for place in places]


def _as_declared(value: Any, signature: Signature) -> Any:
    """A dense copy of an argument that is loose."""
    is_loose = isinstance(value, Input) and value.name in signature.loosened
    return shaping.each(lambda element: element, value) if is_loose else value


def _arrange(function: Any, values: list[Any], outputs: list[Output]) -> list[Any]:
    """Tensors and then outputs go to the buffers, and scalars to the scalar parameters."""
    tensors: list[Any] = [*(value for value in values if isinstance(value, Tensor)), *outputs]
    numbers = [value for value in values if isinstance(value, Node)]
    buffers = [parameter for parameter in function.params if syntax.is_buffer(parameter)]
    if (len(buffers), len(function.params)) != (len(tensors), len(tensors) + len(numbers)):
        raise Unsupported(
            f"the function takes {len(function.params)} parameters, "
            f"and is given {len(tensors)} tensors and {len(numbers)} scalars"
        )
    for buffer, tensor in zip(buffers, tensors, strict=True):
        if (dtype_of(buffer), len(buffer.ty.shape)) != (tensor.dtype, len(tensor.shape)):
            raise Unsupported(f"buffer {buffer.name!r} has another dtype or rank than its argument")
    return [
        tensors.pop(0) if syntax.is_buffer(p) else scalar.cast(numbers.pop(0), dtype_of(p))
        for p in function.params
    ]


def call_op(
    name: str, signature: Signature | Schema, given: Sequence[Any], outputs: Sequence[Output]
) -> list[Tensor]:
    """The callee returns the outputs, or takes them as its last, mutated arguments."""
    call = Call(name, [], is_ours=True)
    parameters: Sequence[Parameter | SchemaArgument] = signature.parameters
    is_filled = not signature.returns
    results = [call.returns(output.dtype, output.shape) for output in outputs]
    values = [*given, *(results if is_filled else ())]
    mutated = {p.name for p in parameters[len(given) : len(values)]} if is_filled else set()
    needed = sum(not parameter.has_default for parameter in parameters)
    if not needed <= len(values) <= len(parameters) or not (
        is_filled or len(outputs) == len(signature.returns)
    ):
        raise Unsupported(f"{name}{signature} is given {len(given)} argument(s) and {len(outputs)} output(s)")
    if set(signature.mutates) != mutated:
        raise Unsupported(f"{name} mutates an input, which a Relax function may not")
    for parameter, value in zip(parameters, values, strict=False):
        if isinstance(kind := parameter.type, str):
            value = (
                value
                if isinstance(value, Node)
                else constant_of(value)
                if not getattr(value, "shape", True)
                else None
            )
            if value is None or (kind != "float" and isinstance(getattr(value, "attr", value), float)):
                raise Unsupported(f"argument {parameter.name!r} of {name} must be a scalar {kind}")
            value = _host_scalar(value, kind)
        elif not isinstance(value, Tensor) and not (value is None and kind.optional):
            raise Unsupported(f"argument {parameter.name!r} of {name} must be a tensor")
        call.arguments.append(value)
    return list(results)


def _host_scalar(value: Any, kind: str) -> Any:
    while isinstance(value, Node) and value.op == "cast":
        value = value.args[0]
    if not isinstance(value, Node) or value.op == "const":
        return {"int": int, "float": float, "bool": bool}[kind](getattr(value, "attr", value))
    if value.op != "argument" and not index.is_uniform(value := scalar.cast(value, "index")):
        raise Unsupported("a scalar for another op must be a constant, an argument or a size")
    return value


def legalized(call: Any, arguments: Sequence[Any], evaluate: Callable[[Any, Any, list[Any]], Any]) -> Any:
    """The operator as TVM lowers it, on float32 where the operands are narrower."""
    parameters: list[Any] = []
    values: list[Any] = []
    variables: dict[Node, Any] = {}

    def number(node: Node, dtype: str = "int64") -> Any:
        if node.op == "const":
            return tirx.const(node.attr, dtype)
        if node not in variables:
            variables[node] = ir.Var(f"v{len(variables)}", dtype)
        return variables[node]

    def stand_in(value: Any) -> Any:
        if isinstance(value, Shape):
            return relax.ShapeExpr([number(size) for size in value])
        if isinstance(value, tuple):
            return relax.Tuple([stand_in(part) for part in value])
        if isinstance(value, Node):
            is_size = value.dtype == "int64" and index.is_uniform(scalar.cast(value, "index"))
            return (
                number(scalar.cast(value, "index")) if is_size else number(value, dtypes.widened(value.dtype))
            )
        values.append(value := wide(value))
        parameters.append(
            relax.Var(f"t{len(values)}", relax.TensorType([number(n) for n in value.shape], value.dtype))
        )
        return parameters[-1]

    operands = [stand_in(argument) for argument in arguments]
    builder = relax.BlockBuilder()
    with builder.function("main", [*variables.values(), *parameters]):
        builder.emit_func_output(builder.emit(ir.Call(call.op, operands, call.attrs, call.ty_args)))
    module = relax.transform.LegalizeOps()(builder.get())
    if any(node.op.same_as(call.op) for node in syntax.contains(module["main"], ir.Call)):
        raise Unsupported("neither this package nor TVM can lower it")
    return evaluate(module, module["main"], [*variables, *values])
