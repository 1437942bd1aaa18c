"""An op's schema as torch spells it, its tags, and its fake outputs."""

import json
from typing import Any

import torch

from torch_tvm_ops.spec.binding import Binding
from torch_tvm_ops.spec.dtypes import DTYPES, name_of
from torch_tvm_ops.spec.schema import SCALARS, Argument, Schema, TensorKind


def declaration(name: str, schema: Schema) -> tuple[str, list[torch.Tag]]:
    """All that torch is told of an op: its schema and its tags."""
    return name.partition("::")[2] + text(schema), tags(schema)


def text(schema: Schema) -> str:
    def argument(position: int, parameter: Argument) -> str:
        if isinstance(parameter.type, str):
            name, _, optional = parameter.type.partition(" | ")
            item = name.removeprefix("list[").removesuffix("]")
            kind = SCALARS[item] + "[]" * (item != name) + "?" * bool(optional)
        else:
            kind = _tensor(parameter.type, f"(a{position}!)" if parameter.name in schema.mutates else "")
        default = f"={_literal(parameter.default)}" if parameter.has_default else ""
        is_first_keyword = parameter.is_keyword_only and not (
            position and schema.parameters[position - 1].is_keyword_only
        )
        return f"{'*, ' * is_first_keyword}{kind} {parameter.name}{default}"

    arguments = ", ".join(argument(*item) for item in enumerate(schema.parameters))
    returns = ", ".join(map(_tensor, schema.returns))
    return f"({arguments}) -> {returns if len(schema.returns) == 1 else f'({returns})'}"


def _tensor(kind: TensorKind, alias: str = "") -> str:
    return f"Tensor{alias}{'?' * kind.has_gaps}{'[]' * kind.is_list}{'?' * kind.optional}"


def _literal(value: Any) -> str:
    if isinstance(value, str | torch.device):
        return json.dumps(str(value), ensure_ascii=False)
    return (
        name_of(value)
        if isinstance(value, torch.dtype)
        else repr(list(value) if isinstance(value, tuple) else value)
    )


def tags(schema: Schema) -> list[torch.Tag]:
    # Inductor can write a dense input in the right layout at once, but must not move a view
    # that the kernel mutates or addresses by its strides.
    keeps_layout = schema.mutates or any(t.strided for t in schema.inputs.values())
    layout = torch.Tag.needs_exact_strides if keeps_layout else torch.Tag.needs_contiguous_strides
    result = [torch.Tag.pt2_compliant_tag, layout]
    if any(output.is_dynamic for output in schema.returns):
        result += [torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe]
    return result


def fake_outputs(binding: Binding) -> Any:
    outputs = []
    for declared in binding.signature.returns:
        sizes = binding.shape(declared)
        shape = [torch.library.get_ctx().new_dynamic_size() if n is None else n for n in sizes]
        dtype = DTYPES[binding.dtype(declared)].torch
        outputs.append(torch.empty(shape, dtype=dtype, device=binding.device))
    return pack(outputs)


def pack(outputs: Any) -> Any:
    """A sequence of outputs as the op returns them."""
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None


def results(schema: Schema, result: Any) -> tuple[Any, ...]:
    """Like `unpack`, for an op whose one result may be a list."""
    return (result,) if len(schema.returns) == 1 else unpack(result)


def unpack(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else () if result is None else (result,)
