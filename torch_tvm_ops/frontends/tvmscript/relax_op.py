"""A Relax function as an op: its signature and its graph."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tvm import ir, relax

from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.compiler.assemble import assemble
from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.landmarks import Landmarks
from torch_tvm_ops.compiler.ir.node import Node, substitute
from torch_tvm_ops.compiler.ir.tensor import Graph, Input, Tensor
from torch_tvm_ops.compiler.operators.sizes import Sizes, Unsupported, is_measured
from torch_tvm_ops.errors import CompileError, DefinitionError
from torch_tvm_ops.frontends.graphs.shapes import lay_out, sizes
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import DTYPES
from torch_tvm_ops.spec.expr import Expr
from torch_tvm_ops.spec.reader import Options, qualify
from torch_tvm_ops.spec.signature import DYNAMIC, Parameter, Signature, TensorType

from .operands import Externs, Names, graph_inputs, scalar_kind, scalar_value
from .relax.interpreter import Interpreter
from .relax.site import Shape, as_tensor
from .text.script import Parsed
from .tir import syntax
from .tir.expressions import Converter, Irregular, dtype_of, key

# The operators that give sizes which depend on data.
_MEASURING = {f"relax.{name}" for name in ("nonzero", "unique", "dynamic_strided_slice", "tensor_to_shape")}


def _slots(function: Any) -> Iterator[Any]:
    """What takes an argument of the op: each parameter, or each size of an R.Shape."""
    for parameter in function.params:
        if not isinstance(parameter.ty, relax.ShapeType):
            yield parameter
        elif parameter.ty.values is not None and all(isinstance(v, ir.Var) for v in parameter.ty.values):
            yield from parameter.ty.values
        else:
            raise DefinitionError(f'the shape {parameter.name!r} must list names, as in R.Shape(["m", "k"])')


def _lower(
    parsed: Parsed, values: Sequence[Any], known: Sizes, externs: Externs, fast_math: bool
) -> list[Tensor]:
    given = iter(values)
    arguments = [
        Shape(known.extent(scalar.cast(next(given), "index")) for _ in p.ty.values)
        if isinstance(p.ty, relax.ShapeType)
        else next(given)
        for p in parsed.function.params
    ]
    try:
        return list(
            _flattened(Interpreter(known, parsed.module, externs, fast_math).run(parsed.function, arguments))
        )
    except (Unsupported, Irregular) as why:
        raise CompileError(f"the function cannot be compiled: {why}") from None


def _flattened(value: Any) -> Iterator[Tensor]:
    if isinstance(value, tuple) and not isinstance(value, Shape):
        for part in value:
            yield from _flattened(part)
    else:
        yield as_tensor(value)


def is_open(parsed: Parsed) -> bool:
    """Whether a tensor parameter leaves its dtype or its rank to the call."""
    types = (parameter.ty for parameter in parsed.function.params)
    return any(isinstance(ty, relax.TensorType) and (ty.ndim < 0 or ty.dtype is None) for ty in types)


def _refuse_mutation(mutated: Iterable[str]) -> None:
    if mutated:
        raise DefinitionError("a Relax function cannot mutate its arguments; write it in TIR")


def _parameters(parsed: Parsed) -> tuple[tuple[Parameter, ...], list[Node | Input]]:
    """The op's parameters, and a graph value for each. What is left open counts as 0-d and float32."""
    slots = list(_slots(parsed.function))
    is_scalar = [not isinstance(slot.ty, relax.TensorType) for slot in slots]
    names, converter = Names(()), Converter()
    labels = [names.fresh(slot.name) for slot in slots]
    converter.values = {
        key(s): index.symbol(label) for s, label, flag in zip(slots, labels, is_scalar, strict=True) if flag
    }
    parameters = []
    values: list[Node | Input] = []
    for slot, label, flag in zip(slots, labels, is_scalar, strict=True):
        if flag:
            parameters.append(Parameter(label, scalar_kind(slot)))
            values.append(scalar.cast(scalar.argument(label, scalar_kind(slot)), dtype_of(slot)))
            continue
        if (dtype := "float32" if slot.ty.dtype is None else str(slot.ty.dtype)) not in DTYPES:
            raise DefinitionError(f"{label!r} needs one of torch's dtypes in its annotation, not {dtype}")
        unnamed = [ir.Var(f"{label}_{axis}", "int64") for axis in range(slot.ty.ndim)]
        shape = names.shape(getattr(slot.ty.shape, "values", unnamed), converter)
        parameters.append(Parameter(label, TensorType(dtype, tuple(map(index.to_expr, shape)))))
        values.append(Input(dtype, shape, label))
    return tuple(parameters), values


def outline(parsed: Parsed, options: Options) -> Signature:
    """A stand-in signature for an open function. It has the right schema, and shows a wrong option."""

    def outputs(declared: Any) -> int:
        if isinstance(declared, ir.TupleType):
            return sum(map(outputs, declared.fields))
        if isinstance(declared, relax.AnyType):
            raise DefinitionError(
                "Relax cannot tell what the function returns; annotate it, as in -> R.Tensor"
            )
        return 1

    _refuse_mutation(options.mutates_args)
    functions = [parsed.function] if parsed.module is None else list(parsed.module.functions.values())
    called = set(map(syntax.op_name, syntax.contains(functions, ir.Call)))
    output = TensorType("float32", (DYNAMIC,) if called & _MEASURING else ())
    signature = Signature(_parameters(parsed)[0], (output,) * outputs(parsed.function.ret_ty))
    return qualify(signature, options, allow_dynamic=True)


def infer(parsed: Parsed, mutated: Sequence[str], externs: Externs) -> Signature:
    _refuse_mutation(mutated)
    parameters, values = _parameters(parsed)
    graph = Graph({})
    returns = []
    for output in _lower(parsed, values, Sizes(graph, None), externs, False):
        dims = map(index.to_expr, output.shape)
        returns.append(TensorType(output.dtype, tuple(DYNAMIC if is_measured(dim) else dim for dim in dims)))
    requires = dict.fromkeys(condition for condition, _ in graph.conditions if not is_measured(condition))
    return Signature(parameters, tuple(returns), requires=tuple(requires))


def check(parsed: Parsed, signature: Signature, externs: Externs) -> None:
    slots = list(_slots(parsed.function))
    if len(slots) != len(signature.parameters):
        raise DefinitionError(
            f"the function takes {len(slots)} argument(s), but the signature has {len(signature.parameters)}"
        )
    _refuse_mutation(signature.mutates)
    for slot, parameter in zip(slots, signature.parameters, strict=True):
        declared = parameter.type
        if isinstance(declared, str) != (not isinstance(slot.ty, relax.TensorType)) or getattr(
            declared, "optional", False
        ):
            raise DefinitionError(f"the function's {slot.name!r} cannot take the signature's {parameter}")
        if not isinstance(declared, str) and slot.ty.ndim not in (-1, len(declared.shape)):
            raise DefinitionError(
                f"{slot.name!r} has {slot.ty.ndim} dimension(s), but the signature has {parameter}"
            )


def to_graph(
    parsed: Parsed, signature: Signature, case: Case, externs: Externs, fast_math: bool = False,
    landmarks: Landmarks | None = None,
) -> Graph:  # fmt: skip
    check(parsed, signature, externs)
    aliases: dict[Node, Node] = {}
    conditions: list[tuple[Expr, str]] = []
    while True:  # Two names for one size would hide from the schedules that accesses line up.
        graph = Graph(graph_inputs(signature, case), conditions=conditions)
        for tensor in graph.inputs.values():
            tensor.shape = tuple(substitute(size, aliases) for size in tensor.shape)
            lay_out(tensor, case)
        pairs = zip(_slots(parsed.function), signature.parameters, strict=True)
        values = [graph.inputs.get(p.name) or scalar_value(case, p.name, dtype_of(slot)) for slot, p in pairs]
        known = Sizes(graph, case, landmarks)
        known.landmarks.restart()
        outputs = _lower(parsed, values, known, externs, fast_math)
        own = {size for tensor in graph.inputs.values() for size in tensor.shape if size.op == "symbol"}
        both_ways = (pair for a, b in known.equal for pair in ((a, b), (b, a)))
        alias = next(((a, b) for a, b in both_ways if a in own and (b in own or b.op == "const")), None)
        if alias is None:
            break
        aliases = {name: substitute(value, dict([alias])) for name, value in aliases.items()} | dict([alias])
        conditions = [(condition, why) for condition, why in graph.conditions if not is_measured(condition)]
    if len(outputs) != len(signature.returns):
        raise CompileError(
            f"the function has {len(outputs)} output(s), but the signature has {len(signature.returns)}"
        )
    known.operator = "the outputs"
    for (name, declared), output in zip(signature.outputs.items(), outputs, strict=True):
        if (output.dtype, len(output.shape)) != (case.binding.dtype(declared), len(declared.shape)):
            raise CompileError(
                f"the function returns {output.dtype} with {len(output.shape)} dimension(s), "
                f"but the signature has {declared}"
            )
        for dim, promised, actual in zip(
            declared.shape, sizes(case, declared.shape), output.shape, strict=True
        ):
            if dim != DYNAMIC:
                known.same(actual, substitute(promised, aliases), f"{name!r} must have the signature's shape")
        graph.outputs[name] = output
    return graph


def generate(parsed: Parsed, case: Case, externs: Externs, fast_math: bool) -> Program:
    return assemble(to_graph(parsed, case.signature, case, externs, fast_math), case, fast_math)
