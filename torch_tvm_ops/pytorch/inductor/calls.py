"""The lowering of a call that stays in a compiled graph: Inductor's own, with two changes.

It is cheaper. Inductor asserts the sizes, strides and alignment of each result, in case the fake function
is wrong. Ours reads the signature that the C++ kernel allocates by, so those are left out, and the call
goes through pytorch/direct.py.

It never reads the tensor that it mutates. For `op(state.clone(), state)`, Inductor drops the clone, as no
clone matters in a graph without mutation. Then it lets the op mutate `state` in place, and overlooks that
the same call reads it. The lowering puts such a copy back.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from torch_tvm_ops.pytorch import direct
from torch_tvm_ops.pytorch.declaration import Declaration
from torch_tvm_ops.spec.binding import complete
from torch_tvm_ops.spec.schema import Schema


def register(op: Declaration) -> None:
    """It serves the name's later definitions too, as long as they have this schema."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    name, schema, overload = op.name, op.schema, op.overload
    if overload not in lowering.lowerings:  # as Inductor itself would
        lowering.make_fallback(overload, lowering.maybe_layout_constraints(overload), warn=False)
    call = lowering.lowerings[overload]

    @functools.wraps(call)
    def lower(*args: Any, **kwargs: Any) -> Any:
        node, earlier = V.graph.current_node, len(getattr(V.graph, "operations", ()))
        values = dict(zip(schema.names, complete(name, schema, args, kwargs), strict=True))
        _copy_what_overlaps(
            schema, values, {**dict(zip(schema.names, node.args, strict=False)), **node.kwargs}
        )
        result = call(*values.values())
        with contextlib.suppress(AttributeError, ImportError):  # It is right as it is.
            _make_cheap(overload, schema, V.graph.operations[earlier:])
        return result

    lowering.lowerings[overload] = lower


def _make_cheap(overload: Any, schema: Schema, operations: Sequence[Any]) -> None:
    from torch._inductor.ir import FallbackKernel, MultiOutput
    from torch._inductor.virtualized import V

    if V.graph.cpp_wrapper or V.graph.fx_wrapper:  # These have their own ways to call an op.
        return
    handle = f"torch.ops.{overload.overloadpacket}.{direct.ATTRIBUTE}"
    for kernel in operations:
        if isinstance(kernel, FallbackKernel) and kernel.op_overload is overload:
            kernel.python_kernel_name = handle
            for output in kernel.outputs:
                if isinstance(output, MultiOutput) and not any(each.is_dynamic for each in schema.returns):
                    output.skip_size_stride_alignment_checks = True


def _copy_what_overlaps(schema: Schema, values: dict[str, Any], nodes: dict[str, Any]) -> None:
    from torch._inductor.ir import ExternKernel

    for name in (name for name in schema.inputs if name not in schema.mutates):
        if any(_may_overlap(values, nodes, name, mutated) for mutated in schema.mutates):
            copy = ExternKernel.copy_input(values[name])
            values[name] = ExternKernel.require_exact_strides(copy, values[name].get_stride())


def _may_overlap(values: dict[str, Any], nodes: dict[str, Any], read: str, mutated: str) -> bool:
    """Whether two arguments lie in one buffer, and are not provably different parts of it."""
    from torch._C._dynamo.guards import compute_overlapping_tensors
    from torch._inductor.ir import is_storage_and_layout
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    pair = (values.get(read), values.get(mutated))
    if not all(value is not None and is_storage_and_layout(value) for value in pair):
        return False
    if values[read].get_name() != values[mutated].get_name():
        return False
    try:
        return bool(compute_overlapping_tensors([nodes[name].meta["val"] for name in (read, mutated)]))
    except GuardOnDataDependentSymNode:
        return True
