"""Makes one launch of the elementwise kernels that come just before a user's own.

A launcher often copies or clears several tensors first, and each launch costs the host half of a `torch.add`.
The joint kernel's first blocks run one body, and the next ones another.
"""

import functools
from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.tensor import Call

from .context import Choice
from .kernel import Kernel, OwnLaunch

MAX_JOINED = 8


def join_preparations(work: Sequence[Kernel | Call]) -> list[Kernel | Call]:
    joined: list[Kernel | Call] = []
    for item in work:
        if isinstance(item, Call) and isinstance(item.target, OwnLaunch):
            parts: list[Kernel] = []
            while joined and isinstance(last := joined[-1], Kernel) and _may_join(last, parts):
                parts.insert(0, last)
                joined.pop()
            joined += [_side_by_side(parts)] if len(parts) > 1 else parts
        joined.append(item)
    return joined


def _may_join(kernel: Kernel, others: Sequence[Kernel]) -> bool:
    """Kernels that have no memory in common may run in any order."""
    memory = {tensor.first_owner for other in others for tensor in other.pointers}
    is_apart = memory.isdisjoint(tensor.first_owner for tensor in kernel.pointers)
    is_alike = (
        kernel.on_gpu and kernel.pattern == "elementwise" and all(kernel.block is k.block for k in others)
    )
    return is_alike and is_apart and len(others) < MAX_JOINED


def _side_by_side(parts: Sequence[Kernel]) -> Kernel:
    kernel = Kernel(parts[0].context, "elementwise")
    block, thread = kernel.launch(index.add(*(part.grid for part in parts)), parts[0].block)
    tensors = [tensor for part in parts for tensor in part.choice.tensors]
    kernel.choice = Choice(f"elementwise, {len(parts)} side by side", tensors)
    start = index.ZERO
    for part in parts:
        end = index.add(start, part.grid)
        # A copy has variables of its own, where a repeated kernel shares its original's.
        function: Any = ir.load_json(ir.save_json(part.function("part")))
        blocks, threads = function.body, function.body.body
        given = [
            *map(functools.partial(_pointer, kernel), part.pointers),
            *(kernel.parameter(parameter) for parameter in part.parameters),
        ]
        with kernel.when(index.less(block, end)), kernel.when(index.less(index.sub(start, 1), block)):
            own = [kernel.signed(index.sub(block, start)), kernel.signed(thread)]
            places = [blocks.node.var, threads.node.var]
            kernel.statements += map(
                tirx.Bind, [*function.params, *places], [*given, *(tirx.Cast("int32", n) for n in own)]
            )
            kernel.statements.append(threads.body)
        start = end
    return kernel


def _pointer(kernel: Kernel, tensor: Any) -> Any:
    kernel.buffer(tensor)
    return kernel.pointers[tensor]
