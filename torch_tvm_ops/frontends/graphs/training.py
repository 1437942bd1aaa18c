"""The graphs of training: a forward that also gives what it saves, and the backward that reads it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch_tvm_ops.builder.recipe import NoGradient
from torch_tvm_ops.compiler.ir import index, shaping
from torch_tvm_ops.compiler.ir.landmarks import Landmarks
from torch_tvm_ops.compiler.ir.tensor import Graph, Input, Tensor
from torch_tvm_ops.compiler.operators.sizes import Sizes, is_measured
from torch_tvm_ops.compiler.passes.derivatives import computed_as, forget_stand_in
from torch_tvm_ops.compiler.passes.gradient import MissingRule, differentiate
from torch_tvm_ops.compiler.passes.saving import costly, unreshaped
from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.spec.binding import Binding
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import is_float
from torch_tvm_ops.spec.gradient import SavedValue, Saves, backward_signature, saving_signature
from torch_tvm_ops.spec.reader import MAX_OPERANDS
from torch_tvm_ops.spec.signature import Signature, TensorType

from .shapes import lay_out, sizes

Lower = Callable[[Case, Landmarks], Graph]  # gives the forward's graph


def saving_graph(lower: Lower, forward: Signature, saves: Saves, case: Case) -> Graph:
    graph = lower(case, landmarks := Landmarks())
    more = [landmarks.tensors[v.label] for v in saves.values if v.position >= len(forward.returns)]
    results = [*graph.outputs.values(), *map(unreshaped, more)]
    return replace(graph, outputs=dict(zip(saving_signature(forward, saves).outputs, results, strict=True)))


def backward_graph(
    lower: Lower, forward: Signature, wanted: Sequence[str], saves: Saves, case: Case
) -> Graph:
    graph = _backward_graph(lower, forward, wanted, saves, case, seeds_saved_values=True)
    if missing := _read(graph).intersection(saves.unread):
        raise CompileError(f"the backward reads {min(missing)!r}, which the forward did not save")
    return graph


def _backward_graph(
    lower: Lower,
    forward: Signature,
    wanted: Sequence[str],
    saves: Saves,
    case: Case,
    seeds_saved_values: bool,
) -> Graph:
    """A saved value is read from its argument, but differentiated as what the forward computed it from.
    After that the two are parted: to a second derivative it is an argument like any other."""
    signature = backward_signature(forward, tuple(wanted), saves)
    names = [parameter.name for parameter in signature.parameters[len(forward.parameters) :]]
    arguments = {value.label: (name, value) for name, value in zip(names, saves.values, strict=False)}
    saved: dict[str, Input] = {}

    def read_if_saved(label: str, tensor: Tensor) -> Tensor:
        if label not in arguments:
            return tensor
        name, value = arguments[label]
        is_output = value.position < len(forward.returns)  # It may then have been reshaped.
        shape = sizes(case, value.type.shape) if is_output else tensor.shape
        saved[name] = lay_out(Input(tensor.dtype, shape, name), case)
        return computed_as(shaping.reshape(saved[name], tensor.shape), tensor)

    lowered = lower(case, landmarks := Landmarks(read_if_saved))
    graph = Graph(lowered.inputs | saved, {}, lowered.measures, list(lowered.conditions))
    known, seeds = Sizes(graph, None), []
    known.operator = "the backward"
    more = [landmarks.tensors[v.label] for v in saves.values if v.position >= len(forward.returns)]
    gradient_names = names[len(saves.values) :]
    unused = {*case.absent, *(() if seeds_saved_values else gradient_names[len(forward.returns) :])}
    for name, result in zip(gradient_names, [*lowered.outputs.values(), *more], strict=True):
        graph.inputs[name] = lay_out(Input(result.dtype, result.shape, name), case)
        if is_float(result.dtype) and name not in unused:
            seeds.append((result, graph.inputs[name]))
        for dim, size in zip(signature.inputs[name].shape, result.shape, strict=True):
            if is_measured(index.to_expr(size)):
                known.same(index.symbol(dim), size, "a gradient must have its output's shape")
    try:
        gradients = differentiate(seeds, [lowered.inputs[name] for name in wanted])
    except MissingRule as why:
        raise NoGradient(str(why)) from None
    for label, name, gradient in zip(signature.outputs, wanted, gradients, strict=True):
        graph.outputs[label] = shaping.astype(gradient, lowered.inputs[name].dtype)
    for label in arguments:
        forget_stand_in(landmarks.tensors[label])
    return graph


def _read(graph: Graph) -> set[str]:
    return {tensor.name for tensor in graph.tensors() if isinstance(tensor, Input)}


def choose_saves(lower: Lower, wanted: Sequence[str], case: Case, may_share_outputs: bool) -> Saves:
    """Offers the backward everything that is costly, and keeps what it reads."""
    forward = case.signature
    graph = lower(case, landmarks := Landmarks())
    # With a size from data, gradients cannot be absent, and each saved value's would have to be zeros.
    offered = {} if graph.measures else costly(graph, landmarks.tensors)
    outputs = list(map(unreshaped, graph.outputs.values()))

    def saving(labels: Sequence[str], shares_outputs: bool) -> Saves:
        values, more = [], len(outputs)
        for label in labels:
            tensor = offered[label]
            if shares_outputs and unreshaped(tensor) in outputs:
                position = outputs.index(unreshaped(tensor))
                values.append(SavedValue(label, replace(forward.returns[position], zeros=False), position))
            else:
                values.append(
                    SavedValue(label, TensorType(tensor.dtype, tuple(map(index.to_expr, tensor.shape))), more)
                )
                more += 1
        return Saves(values=tuple(values))

    def reading(saves: Saves, seeds_saved_values: bool) -> tuple[list[str], tuple[str, ...]]:
        """The labels of the saved values that the backward reads, and the arguments that it does not."""
        signature = backward_signature(forward, tuple(wanted), saves)
        # A general case looks at no size, so the backward's further arguments need only be there.
        binding: Binding = replace(
            case.binding,
            signature=signature,
            arguments=dict.fromkeys(signature.inputs, True) | case.binding.arguments,
        )
        read = _read(
            _backward_graph(lower, forward, wanted, saves, replace(case, binding=binding), seeds_saved_values)
        )
        names = signature.operands[len(forward.parameters) :]
        labels = [value.label for name, value in zip(names, saves.values, strict=False) if name in read]
        return labels, tuple(name for name in forward.inputs if name not in {*read, *case.absent})

    # The loss decides which values are worth saving. A second derivative then gives those values gradients
    # too, which may take further arguments.
    labels, unread = reading(saving(list(offered), False), seeds_saved_values=False)
    # Each takes two of the backward's operands: itself, and its gradient.
    labels = labels[: max(MAX_OPERANDS - len(forward.operands) - len(wanted), 0) // 2]
    if offered:
        unread = reading(saving(labels, False), seeds_saved_values=True)[1]
    # If the caller changes an output that is saved, it is computed again, which takes every argument.
    return replace(saving(labels, shares_outputs=may_share_outputs and not unread), unread=unread)
