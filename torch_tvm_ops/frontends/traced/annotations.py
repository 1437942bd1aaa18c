"""An op's schema, from the annotations of a Python function."""

import collections.abc
import inspect
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_tvm_ops.errors import DefinitionError
from torch_tvm_ops.spec.reader import MAX_OPERANDS, check_name
from torch_tvm_ops.spec.schema import Argument, Schema, TensorKind

_SCALARS = {
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "dtype",
    torch.device: "device",
}
_TAKEN = (
    "Tensor, int, float, bool, str, torch.dtype, torch.device, a list of tensors or numbers, or one `| None`"
)


def read_schema(function: Callable[..., Any], mutates: Iterable[str], specialize: Iterable[str]) -> Schema:
    try:
        header = inspect.signature(function, eval_str=True)
    except (TypeError, ValueError, NameError, AttributeError) as error:
        raise DefinitionError(
            f"its source must be a function with annotations that can be read: {error}"
        ) from None
    if len(header.parameters) > MAX_OPERANDS:
        raise DefinitionError(
            f"torch takes at most {MAX_OPERANDS} parameters; a list of any length counts as one"
        )
    parameters = tuple(map(_argument, header.parameters.values()))
    schema = Schema(parameters, _returns(header.return_annotation), tuple(mutates), is_traced=True)
    if strangers := [name for name in schema.mutates if name not in schema.inputs]:
        raise DefinitionError(f"mutates_args has {strangers[0]!r}, which is not one of its tensor parameters")
    if strangers := [name for name in specialize if name not in schema.names]:
        raise DefinitionError(f"specialize has {strangers[0]!r}, which is not one of its parameters")
    return schema


def _without_none(annotation: Any) -> tuple[Any, bool]:
    """`Tensor | None` gives (Tensor, True)."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        if len(others := set(typing.get_args(annotation)) - {type(None)}) == 1:
            return others.pop(), True
    return annotation, False


def _item(annotation: Any) -> Any:
    """T, for list[T], Sequence[T] and tuple[T, ...]."""
    origin, items = typing.get_origin(annotation), typing.get_args(annotation)
    is_list = items[1:] == (...,) if origin is tuple else origin in (list, collections.abc.Sequence)
    return items[0] if is_list and items else None


def _argument(parameter: inspect.Parameter) -> Argument:
    name = check_name(parameter.name, "the parameter")
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise DefinitionError(f"an op cannot take {parameter}; take a list, or name each parameter")
    annotation, optional = _without_none(parameter.annotation)
    item, has_gaps = _without_none(_item(annotation))
    optional |= parameter.default is None
    kind: TensorKind | str
    if torch.Tensor in (annotation, item):
        kind = TensorKind(optional, strided=True, is_list=item is torch.Tensor, has_gaps=has_gaps)
    elif item in (int, float, bool) and not has_gaps:
        kind = f"list[{_SCALARS[item]}]" + " | None" * optional
    elif isinstance(annotation, type) and annotation in _SCALARS:
        kind = _SCALARS[annotation] + " | None" * optional
    else:
        found = "no annotation" if annotation is parameter.empty else f"the annotation {parameter.annotation}"
        raise DefinitionError(f"its parameter {name!r} has {found}; it must be {_TAKEN}")
    is_keyword_only, has_default = (
        parameter.kind is parameter.KEYWORD_ONLY,
        parameter.default is not parameter.empty,
    )
    if isinstance(kind, TensorKind) and is_keyword_only:
        raise DefinitionError(
            f"torch cannot differentiate a keyword-only tensor, as {name!r} is; put it before the *"
        )
    if isinstance(kind, TensorKind) and has_default and parameter.default is not None:
        raise DefinitionError(f"the default of {name!r} can only be None")
    default = parameter.default if has_default else None
    default = tuple(default) if isinstance(default, list) else default
    if default is not None and "float" in str(kind):  # As in `scale: float = 2`.
        default = tuple(map(float, default)) if isinstance(default, tuple) else float(default)
    return Argument(name, kind, has_default, default, is_keyword_only)


def _returns(annotation: Any) -> tuple[TensorKind, ...]:
    if annotation is None or annotation is type(None):
        return ()
    is_tuple = typing.get_origin(annotation) is tuple and _item(annotation) is None
    parts = typing.get_args(annotation) if is_tuple else (annotation,)
    if not parts or not all(torch.Tensor in (part, _item(part)) for part in parts):
        found = "is missing" if annotation is inspect.Signature.empty else f"is {annotation}"
        raise DefinitionError(
            f"its return annotation {found}; it must be Tensor, a tuple or list of them, or None"
        )
    return tuple(TensorKind(is_list=part is not torch.Tensor) for part in parts)
