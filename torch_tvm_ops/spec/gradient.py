"""The signature of an op's derived backward."""

from dataclasses import replace

from .signature import DYNAMIC, Parameter, Signature, TensorType


def backward_signature(forward: Signature, wanted: tuple[str, ...]) -> Signature:
    """(the forward's arguments, a gradient for each output) -> a gradient for each wanted one."""
    taken = {*forward.operands, *forward.dimensions, *forward.dtype_variables}

    def fresh(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    parameters = [Parameter(parameter.name, parameter.type) for parameter in forward.parameters]
    for name, output in forward.outputs.items():
        shape = tuple(fresh("count") if dim == DYNAMIC else dim for dim in output.shape)
        parameters.append(Parameter(fresh(f"grad_{name}"), replace(output, shape=shape, zeros=False)))
    inputs = (forward.inputs[name] for name in wanted)
    returns = tuple(TensorType(tensor.dtype, tensor.shape, tensor.starred) for tensor in inputs)
    return Signature(tuple(parameters), returns, (), forward.requires, forward.specialize)
