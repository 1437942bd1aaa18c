"""A PrimFunc as an op: its signature, and its build."""

from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.builder.recipe import require_cuda
from torch_tvm_ops.compiler.assemble import assemble, link
from torch_tvm_ops.compiler.codegen.context import Context
from torch_tvm_ops.compiler.ir import index, scalar, shaping
from torch_tvm_ops.compiler.ir.node import Node, find
from torch_tvm_ops.compiler.ir.tensor import Graph, Tensor
from torch_tvm_ops.compiler.passes.hazards import InPlaceHazard
from torch_tvm_ops.compiler.passes.inlining import Stored
from torch_tvm_ops.errors import CompileError, DefinitionError
from torch_tvm_ops.frontends.graphs.shapes import lay_out, sizes
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import DTYPES, is_float
from torch_tvm_ops.spec.signature import Parameter, Signature, TensorType

from .operands import Externs, Names, graph_inputs, scalar_kind, scalar_value
from .text.script import Parsed
from .tir import as_written, lift, reading, syntax
from .tir import compile as compiler
from .tir.arguments import Argument, Output, apply, bind_sizes, is_ours_to_address
from .tir.expressions import Converter, Irregular, dtype_of, is_position, key
from .tir.statements import Access, Array, Reading


def _written(function: Any, found: Reading) -> list[bool]:
    arrays = [found.arrays.get(key(parameter)) for parameter in function.params]
    return [a is not None and any(x.kind in ("write", "atomic") for x in found.of(a)) for a in arrays]


def infer(parsed: Parsed, mutated: Sequence[str], externs: Externs) -> Signature:
    function = parsed.function
    found = reading.read(function)
    names, converter = Names(parameter.name for parameter in function.params), Converter()
    for parameter in function.params:
        if not syntax.is_buffer(parameter):
            converter.values[key(parameter)] = index.symbol(parameter.name)
    parameters, returns, requires = [], [], []
    for parameter, is_written in zip(function.params, _written(function, found), strict=True):
        if not syntax.is_buffer(parameter):
            parameters.append(Parameter(parameter.name, scalar_kind(parameter)))
            continue
        is_output = is_written and parameter.name not in mutated
        if parameter.name not in mutated:
            _check_role(found, found.arrays[key(parameter)], is_output)
        declared = _tensor_type(parameter, names, converter, is_output)
        if is_output:
            returns.append(declared)
            continue
        parameters.append(Parameter(parameter.name, declared))
        for axis, stride in enumerate(parameter.ty.strides if declared.strided else ()):
            actual = expr.stride_symbol(parameter.name, axis)
            if isinstance(stride, ir.Var):
                converter.values.setdefault(key(stride), index.symbol(actual))
            if (expected := index.to_expr(converter.position(stride))) != actual:
                is_moot = expr.apply("<=", declared.shape[axis], 1)
                requires.append(expr.apply("or", expr.apply("==", actual, expected), is_moot))
    return Signature(tuple(parameters), tuple(returns), requires=tuple(requires))


def _tensor_type(buffer: Any, names: Names, converter: Converter, is_output: bool) -> TensorType:
    if dtype_of(buffer) not in DTYPES:
        raise DefinitionError(f"buffer {buffer.name!r} has dtype {dtype_of(buffer)}, which torch lacks")
    shape = names.shape(buffer.ty.shape, converter)
    strides = list(buffer.ty.strides)
    is_known = all(key(v) in converter.values for s in strides for v in syntax.contains(s, ir.Var))
    dense = [index.mul(*shape[axis + 1 :]) for axis in range(len(shape))]
    is_dense = not strides or (is_known and [converter.position(s) for s in strides] == dense)
    return TensorType(
        dtype_of(buffer), tuple(map(index.to_expr, shape)), strided=not is_dense and not is_output
    )


def _check_role(found: Reading, array: Array, is_output: bool) -> None:
    accesses = found.of(array)
    fix = f"put it in mutates_args=({array.name!r},), or give a `signature` with zeros[...]"
    if not is_output:
        if any(access.kind == "unknown" for access in accesses):
            raise DefinitionError(
                f"buffer {array.name!r} is handed to code that may read or write it; list it in the "
                "block's T.reads or T.writes, or give a `signature`"
            )
        return
    writes = [access for access in accesses if access.kind != "read"]
    before = accesses[: accesses.index(writes[0])]
    if writes[0].kind == "atomic" or any(set(a.conditions) <= set(writes[0].conditions) for a in before):
        raise DefinitionError(
            f"buffer {array.name!r} is read before it is written, so it cannot be a fresh output; {fix}"
        )
    is_filled = all(map(is_position, writes[0].indices or ()))
    loaded = (node for write in writes for position in write.indices or () for node in find("load", position))
    if not is_filled and any(_comes_from_data(found, node.attr) for node in loaded):
        raise DefinitionError(
            f"buffer {array.name!r} is written at indices that come from data, "
            f"so parts may stay unwritten; {fix}"
        )


def _comes_from_data(found: Reading, array: Array) -> bool:
    seen, pending = set(), [array]
    while pending:
        if (array := pending.pop()).is_parameter:
            return True
        seen.add(array)
        values = [access.value for access in found.of(array) if access.value is not None]
        pending += [node.attr for node in find("load", *values) if node.attr not in seen]
    return False


def check(parsed: Parsed, signature: Signature, externs: Externs) -> None:
    _match(parsed.function, signature)


def _match(function: Any, signature: Signature) -> list[str]:
    """The operand that each of the function's parameters gets."""
    parameters, operands = list(function.params), list(signature.operands)
    names = [parameter.name for parameter in parameters]
    if len(parameters) != len(operands):
        raise DefinitionError(
            f"the function takes ({', '.join(names)}), but the signature gives it ({', '.join(operands)})"
        )
    arguments, outputs = operands[: len(signature.parameters)], list(signature.outputs)
    if set(arguments) <= set(names):
        is_output = [name not in arguments for name in names]
        arguments = [name for name in names if name in arguments]
    else:
        is_output = _choose_outputs(_written(function, reading.read(function)), arguments, signature)
    outputs = [name for name in names if name in outputs] if set(outputs) <= set(names) else outputs
    order = [(outputs if flag else arguments).pop(0) for flag in is_output]
    for parameter, name, is_written in zip(
        parameters, order, _written(function, reading.read(function)), strict=True
    ):
        declared = signature.tensors.get(name)
        if (declared is not None) != syntax.is_buffer(parameter) or (declared and declared.optional):
            raise DefinitionError(
                f"the function's {parameter.name!r} cannot take the signature's {name!r}: "
                "each buffer needs a tensor that is not optional"
            )
        if declared is None and signature.scalars[name] == "float" and scalar_kind(parameter) != "float":
            raise DefinitionError(
                f"{name!r} is a float, but the function's {parameter.name!r} is {dtype_of(parameter)}"
            )
        if declared is not None and len(declared.shape) != len(parameter.ty.shape):
            raise DefinitionError(
                f"{name!r} is {declared}, "
                f"but buffer {parameter.name!r} has {len(parameter.ty.shape)} dimension(s)"
            )
        if declared is not None and declared.dtype in DTYPES and declared.dtype != dtype_of(parameter):
            raise DefinitionError(
                f"{name!r} is {declared}, but buffer {parameter.name!r} is {dtype_of(parameter)}"
            )
        if is_written and name in signature.inputs and name not in signature.mutates:
            raise DefinitionError(
                f"the function writes {parameter.name!r}, so {name!r} must be in mutates_args"
            )
    return order


def _choose_outputs(written: list[bool], arguments: list[str], signature: Signature) -> list[bool]:
    """Written buffers are outputs wherever they stand, except where a mutated argument is due."""
    flags, waiting = [], list(arguments)
    for is_written in written:
        flags.append(not waiting or (is_written and waiting[0] not in signature.mutates))
        waiting = waiting if flags[-1] else waiting[1:]
    return flags if not waiting else [position >= len(arguments) for position in range(len(written))]


def _arguments(function: Any, order: list[str], case: Case, graph: Graph) -> list[Argument]:
    arguments: list[Argument] = []
    for parameter, name in zip(function.params, order, strict=True):
        if name in case.signature.scalars:
            arguments.append(scalar_value(case, name, dtype_of(parameter)))
            continue
        if dtype_of(parameter) != case.dtype(name):
            raise case.refuse(
                f"{name!r} has dtype {case.dtype(name)}, but the kernel's buffer is {dtype_of(parameter)}"
            )
        shape = sizes(case, case.signature.tensors[name].shape)
        arguments.append(graph.inputs.get(name) or Output(case.dtype(name), shape))
    return arguments


def _call(function: Any, signature: Signature, case: Case) -> tuple[list[str], Graph, list[Argument]]:
    """The operand for each parameter, a graph that has only the op's inputs, and each parameter's value."""
    inputs = {name: lay_out(tensor, case) for name, tensor in graph_inputs(signature, case).items()}
    order, graph = _match(function, signature), Graph(inputs)
    arguments = _arguments(function, order, case, graph)
    for expected, actual, buffer in bind_sizes(function, arguments)[1]:
        if expected is not actual:
            condition = expr.apply("==", index.to_expr(actual), index.to_expr(expected))
            graph.conditions.append((condition, f"the kernel's buffer {buffer!r} has another shape"))
    return order, graph, arguments


def takes_strides(parsed: Parsed, case: Case) -> bool:
    signature, trial = case.signature, Case(case.binding, case.target)
    try:
        if not is_ours_to_address(parsed.function, _call(parsed.function, signature, trial)[2]):
            return False
        if not (mutated := set(signature.loosened) & set(signature.mutates)):
            return True
        graph = to_graph(parsed, signature, trial, {})
    except (DefinitionError, Irregular):  # If it is at fault, the build says so.
        return False
    # A later kernel would look for the new values at a dense tensor's offsets.
    updated = {graph.outputs.get(name) for name in mutated}
    return all(updated.isdisjoint(tensor.sources()) for tensor in graph.tensors())


def to_graph(parsed: Parsed, signature: Signature, case: Case, externs: Externs) -> Graph:
    """Raises Irregular if the function cannot be lifted."""
    function = parsed.function
    order, graph, arguments = _call(function, signature, case)
    for name, argument, tensor in zip(order, arguments, lift.lift(function, arguments, case), strict=True):
        if tensor is not None or isinstance(argument, Output):
            assert not isinstance(argument, Node)
            graph.outputs[name] = tensor or shaping.full(argument.shape, 0, argument.dtype)
    return graph


def generate(parsed: Parsed, case: Case, externs: Externs, fast_math: bool) -> Program:
    found = reading.read(parsed.function)
    if found.is_bound:
        require_cuda(case, compiler.NEEDS_CUDA)
    program = _program(parsed, case, externs, fast_math)
    program.warnings += [
        f"{case.binding.name} cuts {array.name!r} to an integer each time that it is updated, as its first "
        f"value made it {array.dtype}. For a float, start it as in `{array.name} = T.float32(0)`"
        for array in dict.fromkeys(store.array for store in found.stores if _truncates_a_total(store))
    ]
    return program


def _truncates_a_total(store: Access) -> bool:
    """As `s += x[i]` does after `s = 0`, where Python would make `s` a float."""
    value = store.value
    if not store.array.is_cell or value is None or value.op != "cast" or is_float(value.dtype):
        return False
    return is_float(value.args[0].dtype) and any(load.attr is store.array for load in find("load", value))


def scheduled_graph(parsed: Parsed, case: Case, externs: Externs) -> Graph:
    """Raises CompileError for a function that is to run as written."""
    try:
        return to_graph(parsed, case.signature, case, externs)
    except Irregular as what:
        raise CompileError(f"it runs as written, as it has {what}") from None


def _program(parsed: Parsed, case: Case, externs: Externs, fast_math: bool) -> Program:
    try:
        return assemble(to_graph(parsed, case.signature, case, externs), case, fast_math)
    except Irregular as what:
        why = f"it has {what}"
    except InPlaceHazard:
        why = "it reads a mutated argument where another thread could have written it"
    try:
        program = _as_written(parsed, case, fast_math)
    except Irregular as what:
        raise CompileError(f"{what} cannot be worked out from the arguments") from None
    program.notes.append(f"No rule schedules the function, which runs as written: {why}")
    return program


def _as_written(parsed: Parsed, case: Case, fast_math: bool) -> Program:
    function = parsed.function
    order, graph, arguments = _call(function, case.signature, case)
    applied = apply(function, arguments, case)
    if applied.dependence.found.is_plain:
        tensors = [Tensor(a.dtype, a.shape) if isinstance(a, Output) else a for a in arguments]
        outputs = {
            t: name
            for t, name in zip(tensors, order, strict=True)
            if isinstance(t, Tensor) and name not in graph.inputs
        }
        kernels = as_written.schedule(context := Context(case), applied, tensors, may_refuse=True)
        return link(context, graph, Stored(operands=outputs), kernels, fast_math)
    for condition, reason in compiler.size_limits(function, arguments):
        case.require(condition, reason)
    program, function = Program(case), _specialized(function, arguments)
    symbol = compiler.compile_into(program, function, arguments, parsed.module, fast_math, may_refuse=True)
    program.call(symbol, [program.any_operand(name) for name in order])
    return program


def _specialized(function: Any, arguments: list[Argument]) -> Any:
    """`function` with the values that are known at compile time written in."""
    values = bind_sizes(function, arguments)[0]
    variables = syntax.declared_variables(function)
    known = {
        variables[k]: scalar.cast(v, dtype_of(variables[k]))
        for k, v in values.items()
        if v.op == "const" and k in variables
    }
    if not known:
        return function
    constants = {key(variable): tirx.const(value.attr, value.dtype) for variable, value in known.items()}
    return function.with_body(syntax.substituted(function.body, constants))
