"""Keeps a costly value from one pass over a row for the next, as a softmax's exponentials."""

from dataclasses import dataclass

from torch_tvm_ops.compiler.codegen.context import Context
from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.node import Node, substitute, walk
from torch_tvm_ops.compiler.ir.tensor import Tensor, positions
from torch_tvm_ops.compiler.passes.contractions import extent_of
from torch_tvm_ops.compiler.passes.fusion import Step
from torch_tvm_ops.compiler.passes.inlining import read

from .code import Code, Placement
from .nest import Nest

MAX_ELEMENTS = 2**13  # on the stack, of which a thread may have as little as 128 KiB
_COSTLY = {"exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sin", "cos", "pow", "sigmoid"}


@dataclass
class Stash:
    value: Node
    tensor: Tensor
    offset: Node
    step: Step  # the reduction whose pass stores it

    @staticmethod
    def of(context: Context, code: Code, nest: Nest, may_use_stack: bool) -> "Stash | None":
        """It goes where a float32 result of the last pass will be, or else on the stack."""
        elements = [step for step in nest.with_role("element") if step.is_stored]
        later = set(walk(*(step.value for step in elements)))
        shared = [
            (node, step)
            for step in nest.with_role("reduce")
            for node in walk(step.value)
            if node in later
            and node.op in _COSTLY
            and node.dtype == "float32"
            and node.varies_with(*nest.columns)
        ]
        if not shared:
            return None
        value, step = max(shared, key=lambda pair: pair[0].serial)
        for element in elements:
            if element.tensor.dtype == "float32" and context.home(element.tensor) is element.tensor:
                return Stash(value, element.tensor, element.offset, step)
        if not may_use_stack or not context.at_most(extent_of(nest.columns), MAX_ELEMENTS):
            return None
        column = index.flatten(positions(nest.columns), [*map(index.extent, nest.columns)])
        return Stash(value, code.local("float32", MAX_ELEMENTS), column, step)

    def keep(self, code: Code, steps: list[Step], at: Placement) -> None:
        if any(step is self.step for step in steps):
            code.write(self.tensor, substitute(self.offset, at), code.value(substitute(self.value, at)))

    def recalled(self, at: Placement) -> Placement:
        return {**at, self.value: read(self.tensor, substitute(self.offset, at))}
