"""Tells what a graph's host code does, in the user's terms, for `Build.explain()`."""

from collections.abc import Callable, Iterable

from torch_tvm_ops.builder import explanation
from torch_tvm_ops.builder.explanation import Action, Detail
from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.tensor import Call, Constant, Reduce, Result, Scan, Scatter, Tensor, View
from torch_tvm_ops.compiler.passes.inlining import Stored
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.dtypes import DTYPES

from .kernel import Kernel


class Account:
    def __init__(self, stored: Stored, name: Callable[[Tensor], str]) -> None:
        """`name` gives a tensor in memory its name in the signature, or else that in the host code."""
        self._views, self._in_memory, self._name = stored.views, set(stored.order), name
        self._reasons = stored.reasons

    def kernel(self, kernel: Kernel) -> list[Detail]:
        choice = kernel.choice
        details = [("rule", choice.rule or "none: the function's loops run as they are written")]
        details += [("not taken", reason) for reason in choice.declined]
        details += [("note", note) for note in dict.fromkeys(choice.notes)]
        if kernel.on_gpu and not kernel.context.narrow:
            details.append(("note", "it has 64-bit indices, as not every position is known to fit in 32"))
        if choice.tensors:
            details.append(("fused", self._operators(choice.tensors)))
        return [*details, ("tensors", ", ".join(map(self._name, kernel.pointers)))]

    def call(self, call: Call, kept: Iterable[Result]) -> Action:
        """A call of a torch operator. `kept` has the results that are used."""
        given = [self._operand(a) for a in call.operands() if a not in call.results]
        operators = ", ".join(dict.fromkeys(r.origin for r in call.results if r and r.origin))
        details = [
            ("for", operators),
            ("reads", ", ".join(given)),
            ("gives", ", ".join(map(self._name, kept))),
        ]
        return Action(f"call {call.target}", [detail for detail in details if detail[1]])

    def _operand(self, operand: Tensor | View) -> str:
        if isinstance(operand, View):
            return ("a view of " * (operand.shape != operand.base.shape)) + self._name(operand.base)
        return (
            f"a view of {self._name(self._views[operand].base)}"
            if operand in self._views
            else self._name(operand)
        )

    def temporary(self, tensor: Tensor) -> str:
        shape = [index.to_expr(size) for size in tensor.shape]
        size = explanation.shown_value(expr.fold("*", [DTYPES[tensor.dtype].size, *shape]))
        if isinstance(tensor, Constant):
            what = "a constant"
        elif isinstance(tensor, Result) and isinstance(tensor.call.target, str):
            what = f"from {tensor.call.target}"
        else:
            what = f"from {_operator(tensor)}" if tensor in self._in_memory else "the kernels' working memory"
            what += f"; stored because {self._reasons[tensor]}" if tensor in self._reasons else ""
        return f"{self._name(tensor)}: {explanation.tensor_type(tensor.dtype, shape)}, {size} bytes, {what}"

    def _operators(self, tensors: list[Tensor]) -> str:
        """The operators that made `tensors`, and those folded into them: back as far as memory."""
        found, pending = set(tensors), list(tensors)
        while pending:
            folded = [s for s in pending.pop().sources() if s not in found and s not in self._in_memory]
            found.update(folded)
            pending += folded
        return ", ".join(dict.fromkeys(map(_operator, sorted(found, key=lambda tensor: tensor.serial))))


def _operator(tensor: Tensor) -> str:
    """Its name in the source. What has none, as in TIR's loops or in a gradient, goes by its kind."""
    if tensor.origin:
        return tensor.origin
    if isinstance(tensor, Reduce | Scan | Scatter):
        return f"{type(tensor).__name__.lower()}({tensor.kind})"
    return "a function's result" if isinstance(tensor, Result) else "elementwise work"
