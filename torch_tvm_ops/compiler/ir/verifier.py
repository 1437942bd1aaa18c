"""Says which graphs are well formed. A front end must make one, and a pass must leave one.

It checks form, and not meaning: that a load stays inside its tensor is for whoever made it to prove.
"""

from collections.abc import Callable, Iterable, Iterator

from torch_tvm_ops.spec import dtypes
from torch_tvm_ops.spec.dtypes import DTYPES

from . import index, kinds
from .kinds import Kind, members
from .node import INDEX, Node, walk
from .printer import Printer
from .tensor import Computed, Constant, Effect, Graph, Input, Map, Reduce, Result, Scan, Scatter, Tensor

Faults = Iterator[str]  # Only the first is asked for, so a check may rely on those before it.

_IN_GRAPHS = members(kinds.GraphKind)
_WITH_ATTR = {"const", "argument", "symbol", "axis", "poly", "load", "read"}
_ARITY: dict[Kind, int] = {
    **dict.fromkeys(kinds.OPERATIONS, 2),
    **dict.fromkeys(members(kinds.UnaryFunction) | {"neg", "not", "sigmoid", "normalizer"}, 1),
    "fma": 3,
}


class Malformed(Exception):
    """A graph breaks a rule of the IR. The fault is the compiler's, never its user's."""


def verify(graph: Graph) -> None:
    """Raises Malformed, which calls a tensor what `printer.text(graph)` calls it."""
    for name, tensor in graph.inputs.items():
        if not isinstance(tensor, Input) or tensor.name != name:
            raise Malformed(f"the input {name!r} is not an Input of that name")
    for name, output in graph.outputs.items():
        if not isinstance(output, Tensor):
            raise Malformed(f"the output {name!r} is not a tensor")
    tensors = list(dict.fromkeys([*graph.inputs.values(), *graph.tensors()]))
    verify_tensors(tensors)
    _check(tensors, lambda tensor: _in_graph(tensor, graph))


def verify_tensors(tensors: Iterable[Tensor]) -> None:
    """The rules that need no graph, as for the definitions that remain when a graph has been inlined."""
    sound: set[Node] = set()
    _check(list(tensors), lambda tensor: _of_tensor(tensor, sound))


def _check(tensors: list[Tensor], faults: Callable[[Tensor], Faults]) -> None:
    printer = Printer()
    for tensor in tensors:
        name = printer.name(tensor)
        if fault := next(faults(tensor), None):
            origin = f" from {tensor.origin}" if tensor.origin else ""
            raise Malformed(f"{name} ({type(tensor).__name__}{origin}): {fault}")


def _in_graph(tensor: Tensor, graph: Graph) -> Faults:
    if isinstance(tensor, Input) and graph.inputs.get(tensor.name) is not tensor:
        yield "it is not among the graph's inputs"
    sets_size = isinstance(tensor, Result) and (tensor.call.defines or tensor.call.checks_shapes)
    if tensor in graph.measures and not sets_size and not isinstance(tensor, Effect):
        yield "it is among the graph's measures, but sets no size"
    for name, output in graph.outputs.items():
        old = graph.inputs.get(name)
        if output is tensor and old and (old.dtype, len(old.shape)) != (tensor.dtype, len(tensor.shape)):
            yield f"it is the new value of {name!r}, which has another dtype or rank"


def _of_tensor(tensor: Tensor, sound: set[Node]) -> Faults:
    if not isinstance(tensor, Input | Constant | Map | Reduce | Scan | Scatter | Result):
        yield "a graph has no such kind of tensor"
    if tensor.dtype not in DTYPES:
        yield f"{tensor.dtype!r} is not a dtype of tensors"
    if not all(map(_is_size, tensor.shape)):
        yield "its shape has a size that the host cannot compute"
    if isinstance(tensor, Input) and tensor.strides is not None:
        if len(tensor.strides) != len(tensor.shape) or not all(map(_is_size, tensor.strides)):
            yield "it needs a stride for each dimension, which the host can compute"
    if isinstance(tensor, Constant):
        count = index.static(tensor.size)
        if count is None or count * DTYPES[tensor.dtype].size != len(tensor.data):
            yield f"its shape does not fit its {len(tensor.data)} bytes"
    if isinstance(tensor, Result):
        yield from _of_result(tensor)
    if isinstance(tensor, Computed):
        for node in walk(*tensor.expressions(), skip=sound):
            yield from _of_node(node)
            sound.add(node)
        yield from _of_loops(tensor)
        yield from _of_combination(tensor)
    sources = tensor.sources()
    if isinstance(tensor, Scatter) and tensor.base.serial > tensor.serial:  # Inlining gives it its own copy.
        yield from (f"in its base, {fault}" for fault in _of_tensor(tensor.base, sound))
        sources = [*tensor.base.sources(), *sources[1:]]
    if isinstance(tensor, Computed) and any(isinstance(s, Result) and s.is_opaque for s in sources):
        yield "it reads an opaque result"
    if any(source.serial >= tensor.serial for source in sources):
        yield "it uses a tensor that is not defined before it"


def _is_size(size: Node) -> bool:
    return isinstance(size, Node) and size.dtype == INDEX and index.is_uniform(size)


def _of_result(result: Result) -> Faults:
    if result not in result.call.results:
        yield "it is not among its call's results"
    if result.order is not None and sorted(result.order) != list(range(len(result.shape))):
        yield f"{list(result.order)} is not an order of its {len(result.shape)} dimension(s)"
    if any(isinstance(argument, Node) and argument.axes for argument in result.call.arguments):
        yield "an argument of its call varies with an axis"


def _of_loops(tensor: Computed) -> Faults:
    loops = tensor.loops()
    if not all(axis.op == "axis" and len(axis.args) == 1 and _is_size(axis.args[0]) for axis in loops):
        yield "each of its loops must be an axis, with an extent that the host can compute"
    if len(set(loops)) != len(loops):
        yield "it loops over one axis twice"
    if not isinstance(tensor, Scatter):
        if [index.extent(axis) for axis in tensor.axes] != [index.opaque(size) for size in tensor.shape]:
            yield "the extents of its axes are not its shape"
    bound = {axis.attr for axis in loops}
    if any(not node.axes <= bound for node in tensor.expressions()):
        yield "it uses an axis that it does not loop over"


def _of_combination(tensor: Computed) -> Faults:
    if tensor.value.dtype != tensor.dtype:
        yield f"it is {tensor.dtype}, but its value is {tensor.value.dtype}"
    if isinstance(tensor, Reduce | Scan | Scatter) and tensor.kind not in kinds.REDUCTIONS:
        if not (isinstance(tensor, Scatter) and tensor.kind == "set"):
            yield f"{tensor.kind!r} is not a way to combine values"
    if isinstance(tensor, Scan) and not 0 <= tensor.along < len(tensor.shape):
        yield f"it has no dimension {tensor.along} to run along"
    if isinstance(tensor, Scan) and tensor.factor:
        if (tensor.kind, tensor.dtype, tensor.factor.dtype) != ("add", "float32", "float32"):
            yield "only a sum of float32 may have a factor, which is float32 too"
    if isinstance(tensor, Scatter):
        if (tensor.base.dtype, tensor.base.shape) != (tensor.dtype, tensor.shape):
            yield "its base has another dtype or shape"
        if [at.dtype for at in tensor.indices] != [INDEX] * len(tensor.shape):
            yield f"it needs a position for each of its {len(tensor.shape)} dimension(s)"
        if tensor.mask.dtype != "bool":
            yield f"its mask is {tensor.mask.dtype}"


def _of_node(node: Node) -> Faults:
    if node.op not in _IN_GRAPHS:
        yield f"a graph has no {node.op!r} nodes"
    if node.dtype != INDEX and node.dtype not in DTYPES:
        yield f"{node.dtype!r} is not a dtype"
    if (node.attr is not None) != (node.op in _WITH_ATTR):
        yield f"{node.op!r} {'needs an' if node.attr is None else 'takes no'} attr"
    if node.op in ("load", "read") and not isinstance(node.attr, Tensor):
        yield f"{node.op!r} needs a tensor for its attr"
    if node.op == "const" and type(node.attr) is not _python_type(node.dtype):
        yield f"{node.attr!r} is not a constant of {node.dtype}"
    if node.op in kinds.OPERATIONS and node.args and not _is_defined_on(node.op, node.args[0].dtype):
        yield f"{node.op!r} is not defined on {node.args[0].dtype}"
    found, (takes, gives) = [arg.dtype for arg in node.args], _type_of(node)
    if (found, node.dtype) != (takes, gives):
        actual, expected = f"({', '.join(found)}) -> {node.dtype}", f"({', '.join(takes)}) -> {gives}"
        yield f"{node.op!r} is {actual}, but must be {expected}"
    if node.op == "bitcast" and len({DTYPES[d].size if d != INDEX else 0 for d in (*found, gives)}) > 1:
        yield f"'bitcast' from {found[0]} to {gives} changes the width"


def _type_of(node: Node) -> tuple[list[str], str]:
    """The dtypes that a node's arguments must have, and its own. `first` is what any dtype will do for."""
    own, count = node.dtype, len(node.args)
    first = node.args[0].dtype if node.args else own
    match node.op:
        case "const" | "argument":
            return [], own
        case "symbol":
            return [], INDEX
        case "axis":
            return [INDEX] * min(count, 1), INDEX
        case "poly":
            return [INDEX] * max(count, 1), INDEX
        case "div" | "mod" | "imin" | "imax":
            return [INDEX, INDEX], INDEX
        case "negative" | "zero":
            return [INDEX], "bool"
        case "cast" | "bitcast":
            return [first], own
        case "select":
            return ["bool", own, own], own
        case "average":
            return [own, INDEX], own
        case "detach":
            return [own] * (2 if count > 1 else 1), own
        case "load":
            return [*[INDEX] * len(node.attr.shape), "bool"], node.attr.dtype
        case "read":
            return [INDEX, "bool"], node.attr.dtype
        case "checked":
            return ["int64", INDEX, "bool"], INDEX
        case "nonzero":
            return [own, "bool"], own
    return [first] * _ARITY[node.op], "bool" if node.op in kinds.COMPARISONS else first


_ON_FLOATS = members(kinds.Arithmetic, kinds.Comparison, kinds.FloatArithmetic, kinds.Function)
_ON_INTEGERS = members(kinds.Arithmetic, kinds.Comparison, kinds.IntegerArithmetic, kinds.Logic)
_ON_BOOLS = members(kinds.Logic)


def _is_defined_on(operation: Kind, dtype: str) -> bool:
    if dtype == INDEX or dtypes.is_narrow_float(dtype):  # index.py has the one, and the other is widened.
        return False
    return operation in {bool: _ON_BOOLS, int: _ON_INTEGERS, float: _ON_FLOATS}[_python_type(dtype)]


def _python_type(dtype: str) -> type:
    return bool if dtype == "bool" else float if dtypes.is_float(dtype) else int
