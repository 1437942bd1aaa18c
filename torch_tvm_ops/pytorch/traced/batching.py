"""The default vmap rule of a traced op: another op, whose function is `torch.vmap` of its own. Where torch
has no way to batch that, or the op is from a bundle or has a backward of its own, it is a loop."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.frontends.traced.function import Flat, TracedFunction
from torch_tvm_ops.pytorch import schema
from torch_tvm_ops.spec.arrangement import Leaves, group, spread
from torch_tvm_ops.spec.fingerprint import digest
from torch_tvm_ops.spec.schema import Schema

from .served import Served


def vmap(op: Served, info: Any, in_dims: Sequence[Any], args: Sequence[Any]) -> tuple[Any, Any]:
    leaves = Leaves(op.schema, args)
    dims = _dims_by_leaf(leaves, in_dims, args)
    for name in leaves.tensors:
        if leaves.parameters[name] in op.schema.mutates and name not in dims:
            raise op.call(args).error(f"under vmap, the mutated argument {name!r} must be batched")
    rebuild = leaves.rebuilder()
    given = {name: x.movedim(dims[name], 0) if name in dims else x for name, x in leaves.given.items()}
    batched = rebuild(list(given.values()))
    if overload := _whole(op, tuple(dims), batched):
        outputs, groups = spread(schema.results(op.schema, op.schema.call(overload, batched)))
    else:
        outputs, groups = _loop(
            op, info.batch_size, lambda pick: rebuild([pick(x) if n in dims else x for n, x in given.items()])
        )
    return schema.pack(group(outputs, groups)), schema.pack(group([0] * len(outputs), groups))


def _dims_by_leaf(leaves: Leaves, in_dims: Sequence[Any], args: Sequence[Any]) -> dict[str, int]:
    flat = []
    for value, dim in zip(args, in_dims, strict=True):
        items = value if isinstance(value, list | tuple) else [value]
        pairs = zip(items, dim if isinstance(dim, list | tuple) else [dim] * len(items), strict=True)
        flat += [own for item, own in pairs if isinstance(item, torch.Tensor)]
    return {name: dim for name, dim in zip(leaves.tensors, flat, strict=True) if dim is not None}


def _whole(op: Served, names: tuple[str, ...], args: Sequence[Any]) -> Any:
    if not isinstance(plain := op.recipe, TracedFunction) or op.has_own_backward:
        return None
    function, differentiated = (_batched(f, op.schema, names) for f in (plain.function, plain.differentiated))
    fingerprint = digest(plain.fingerprint, names)
    whole = op.derive(
        "vmap", TracedFunction(function, op.schema, plain.settings, fingerprint, differentiated)
    )
    assert isinstance(whole.recipe, TracedFunction)
    if whole.recipe.cannot_trace:
        return None
    try:
        whole.member(args)
    except CompileError:
        whole.recipe.cannot_trace = True
        return None
    return whole.overload


def _batched(function: Callable[..., Any], of: Schema, names: tuple[str, ...]) -> Callable[..., Any]:
    def batched(*args: Any, **kwargs: Any) -> Any:
        flat = Flat(function, of, leaves := Leaves(of, [*args, *kwargs.values()]))

        def one(*slices: torch.Tensor) -> list[torch.Tensor]:
            return flat(list((leaves.given | dict(zip(names, slices, strict=True))).values()))

        outputs = torch.vmap(one)(*(leaves.given[name] for name in names))
        return schema.pack(group(outputs, flat.groups))

    return batched


def _loop(
    op: Served, size: int, arguments: Callable[[Callable[[Any], Any]], list[Any]]
) -> tuple[list[Any], tuple[int, ...]]:
    """With an empty batch, one call on zeros shows the outputs' shapes."""
    picks: list[Any] = [*map(operator.itemgetter, range(size))] or [lambda x: x.new_zeros(x.shape[1:])]
    calls = [
        spread(schema.results(op.schema, op.schema.call(op.overload, arguments(pick)))) for pick in picks
    ]
    columns = zip(*(outputs for outputs, _ in calls), strict=True)
    return [torch.stack(column)[:size] for column in columns], calls[0][1]
