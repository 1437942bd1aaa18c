"""The DTensor rule of a traced op. An argument keeps its sharding along a dimension whose slices the trace
provably treats apart, as an optimizer's step or a norm's rows are. All else runs on replicas."""

import sys
import weakref
from typing import Any

from torch_tvm_ops.pytorch import internals, schema
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.arrangement import Leaves, group, spread
from torch_tvm_ops.spec.binding import Binding, complete
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.target import CPU

from .served import Served

_registered: "weakref.WeakSet[Any]" = weakref.WeakSet()


def register(op: Served) -> None:
    """It does nothing in a program that has not imported DTensor."""
    if op not in _registered and "torch.distributed.tensor" in sys.modules:
        internals.handle_dtensors(
            op.overload, lambda _, args, kwargs: _run(op, complete(op.name, op.schema, args, kwargs))
        )
        _registered.add(op)


def _run(op: Served, args: list[Any]) -> Any:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    call, leaves = op.call(args), Leaves(op.schema, args)
    tensors = {name: x for name, x in leaves.tensors.items() if isinstance(x, DTensor)}
    if plain := [name for name, x in leaves.tensors.items() if name not in tensors and x.dim()]:
        raise call.error(f"argument {plain[0]!r} is a plain tensor among DTensors; distribute it first")
    mesh = next(iter(tensors.values())).device_mesh
    member, binding = op.find(call)
    signature = member.signature
    shapes = {name: signature.inputs[name].shape for name in tensors}
    assert signature.arrangement
    for (name, declared), layout in zip(
        signature.outputs.items(), signature.arrangement.layouts, strict=True
    ):
        shapes[name] = layout.shape or tuple(declared.shape[axis] for axis in layout.axes) or declared.shape
    free = _free_dimensions(member.recipe.untuned(), binding, mesh.size())
    cuts = [_cut(tensors, shapes, free, axis) for axis in range(mesh.ndim)]

    def placements(name: str) -> list[Any]:
        found = ([axis for axis, size in enumerate(shapes[name]) if size in cut] for cut in cuts)
        return [Shard(axes[0]) if axes else Replicate() for axes in found]

    local = dict(leaves.given)
    for name, tensor in tensors.items():
        if leaves.parameters[name] in op.schema.mutates and list(tensor.placements) != placements(name):
            raise call.error(
                f"argument {name!r} is mutated, so it must be replicated, or sharded along a dimension "
                f"whose slices the function treats apart; its placements are {tensor.placements}"
            )
        local[name] = internals.local_tensor(tensor, placements(name))
    result = op.schema.call(op.overload, leaves.rebuilder()(list(local.values())))
    outputs, groups = spread(schema.results(op.schema, result))
    wholes = []
    for name, output in zip(signature.outputs, outputs, strict=True):
        is_cut = [any(size in cut for cut in cuts) for size in shapes[name]]
        shape = [
            binding.evaluate(size) if c else n
            for size, c, n in zip(shapes[name], is_cut, output.shape, strict=True)
        ]
        wholes.append(internals.distributed(output, mesh, placements(name), shape))
    return schema.pack(group(wholes, groups))


def _free_dimensions(recipe: Any, binding: Binding, ranks: int) -> set[str]:
    """The function is traced again for the shards, and must do there what it does for the whole. So no guard
    but `>= 2` may name the dimension, and each shard must pass that one."""
    signature = binding.signature
    if not hasattr(recipe, "independent_dimensions"):  # It is from a bundle.
        return set()
    guards = [
        c for c in signature.requires if not (isinstance(c, expr.Apply) and c.op == ">=" and c.args[1] == 2)
    ]
    named = {name for condition in guards for name in expr.symbols(condition)}
    with internals.outside_tracing():
        proved = recipe.independent_dimensions(Case(binding, CPU, general=True))

    def last_shard(size: int) -> int:
        return size - -(-size // ranks) * (ranks - 1)

    return {dim for dim in proved if dim not in named and last_shard(binding.values[dim]) >= 2}


def _cut(tensors: dict[str, Any], shapes: dict[str, Any], free: set[str], axis: int) -> set[str]:
    """The dimensions to shard along one axis of the mesh: those that are already, with no two in one
    tensor."""
    cut: set[str] = set()
    for name, tensor in tensors.items():
        placement = tensor.placements[axis]
        if type(placement).__name__ == "Shard" and (dim := shapes[name][placement.dim]) in free:
            if not any(dim in shape and not cut.isdisjoint(shape) for shape in shapes.values()):
                cut.add(dim)
    return cut
