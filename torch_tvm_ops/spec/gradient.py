"""What a forward saves for its derived backward, and the signatures that follow from that."""

from dataclasses import dataclass, replace

from .signature import DYNAMIC, Parameter, Signature, TensorType


@dataclass(frozen=True)
class SavedValue:
    label: str  # see compiler/ir/landmarks.py
    type: TensorType
    position: int  # among the results of the saving forward: the op's own outputs, and then more


@dataclass(frozen=True)
class Saves:
    """The default saves every argument and nothing else, so that the backward repeats all that it needs."""

    unread: tuple[str, ...] = ()  # tensor arguments whose shapes are enough
    values: tuple[SavedValue, ...] = ()


ARGUMENTS = Saves()


def saving_signature(forward: Signature, saves: Saves) -> Signature:
    more = (value.type for value in saves.values if value.position >= len(forward.returns))
    return with_free_output_names(replace(forward, returns=(*forward.returns, *more)))


def with_free_output_names(signature: Signature) -> Signature:
    taken = {*signature.inputs, *signature.scalars, *signature.dimensions}
    while not taken.isdisjoint(signature.outputs):
        signature = replace(signature, output_stem=f"{signature.output_stem}_")
    return signature


def may_be_absent(forward: Signature) -> bool:
    """A size that depends on data is read off the output's gradient, which must then be there."""
    return len(forward.returns) > 1 and not any(output.is_dynamic for output in forward.returns)


def backward_signature(forward: Signature, wanted: tuple[str, ...], saves: Saves = ARGUMENTS) -> Signature:
    """(the forward's arguments, the saved values, each result's gradient) -> the wanted gradients.

    An unread argument is given as one element with strides of 0, and so still binds its dimensions.
    Of several results the loss may use only some. Zeros would not do for the others, whose derivatives
    may be infinite, so their gradients can be absent. A saved value has one only in a second derivative.
    """
    forward = saving_signature(forward, saves)
    taken = {*forward.operands, *forward.dimensions, *forward.dtype_variables}

    def fresh(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    parameters = [
        Parameter(p.name, replace(forward.inputs[p.name], strided=True) if p.name in saves.unread else p.type)
        for p in forward.parameters
    ]
    parameters += [Parameter(fresh(f"saved{i}"), value.type) for i, value in enumerate(saves.values)]
    for name, output in forward.outputs.items():
        shape = tuple(fresh("count") if dim == DYNAMIC else dim for dim in output.shape)
        optional = may_be_absent(forward)
        parameters.append(
            Parameter(fresh(f"grad_{name}"), replace(output, shape=shape, zeros=False, optional=optional))
        )
    inputs = (forward.inputs[name] for name in wanted)
    returns = tuple(TensorType(tensor.dtype, tensor.shape, tensor.starred) for tensor in inputs)
    return with_free_output_names(
        Signature(tuple(parameters), returns, (), forward.requires, forward.specialize)
    )
