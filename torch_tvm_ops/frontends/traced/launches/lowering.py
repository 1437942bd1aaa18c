"""A launch as a call in the graph. In the trace it gives new tensors. Here it writes the old ones' memory,
unless they are needed again. It then reads them and writes new ones, or if it cannot, works on copies."""

import functools
from collections.abc import Collection

from torch_tvm_ops.compiler.codegen.kernel import OwnLaunch
from torch_tvm_ops.compiler.ir.tensor import Call, Constant, Effect, Graph, Input, Overwritten, Tensor, View
from torch_tvm_ops.frontends.traced.header import span
from torch_tvm_ops.frontends.traced.memory import Memory, copy_of
from torch_tvm_ops.frontends.traced.steps import Step, Steps, Value
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.case import Case

from .emission import Redirection, emit
from .launch import OPERATOR, launch_of
from .redirection import jumps_to_load_from

_UNINITIALISED = ("aten::empty", "aten::new_empty")


class Launching:
    def __init__(
        self, steps: Steps, memory: Memory, graph: Graph, case: Case, copied: Collection[str]
    ) -> None:
        self._memory, self._graph, self._case, self._copied = memory, graph, case, copied
        self._written: dict[Value, Tensor] = {}
        self._empty = {
            step.results[0] for step in steps.steps if step.target.name().startswith(_UNINITIALISED)
        }
        clones = [step for step in steps.steps if step.target.name() == "aten::clone"]
        self._unmutated = steps.inputs.keys() - steps.new_values.keys()
        copied_from = {step.results[0]: step.arguments["self"] for step in clones}
        # The copies, as `contiguous()` makes, of the arguments that are not mutated and of their views.
        self._originals = {
            copy: x for copy, x in copied_from.items() if (x.base or x).name in self._unmutated
        }
        # The values that launches alone turn into a mutated argument's last, and that so may lie in it.
        # If two launches take `cache` to %1 and then %2, that is all three.
        self._in_argument = {value: name for name, value in steps.new_values.items() if name not in copied}
        for step in reversed(steps.steps):
            for old, new in _changes(step).values() if step.target is OPERATOR else ():
                if new in self._in_argument:
                    self._in_argument[old] = self._in_argument[new]

    def lower(self, step: Step) -> None:
        memory, changes = self._memory, _changes(step)
        views = {
            position: memory.window_for_a_launch(root)
            for position, root in enumerate(step.arguments["roots"])
            if position not in changes
        }
        olds, redirections = dict[int, Tensor](), dict[int, Redirection]()
        for position, (old, _) in changes.items():
            if old in self._empty:
                continue
            own = self._own_buffer(old)
            original = self._original_of(old, may_overwrite=own is not None)
            if original and (jumps := jumps_to_load_from(original, step, position, self._case)) is not None:
                redirections[position] = Redirection(len(step.arguments["roots"]) + len(redirections), jumps)
                views[redirections[position].view] = memory.window_for_a_launch(original)
            else:
                olds[position] = own or copy_of(memory.laid_out(memory.tensor(old), old))
        call = Call(None, [])
        for position, (old, new) in changes.items():
            if (tensor := olds.get(position)) is None:
                tensor = result = call.returns(new.dtype, memory.shape_of_buffer(new))
            else:
                is_argument = isinstance(tensor.first_owner, Input)
                label = self._in_argument[old] if is_argument else old.name
                call.results.append(
                    result := Overwritten(new.dtype, tensor.shape, call, old=tensor, label=label)
                )
            result.origin = launch_of(step.arguments).candidates[0].kernel.__name__
            memory.set_written(new, result)
            self._written[new] = result
            views[position] = View.of(tensor)
        call.arguments = [views[position] for position in sorted(views)]
        call.target = OwnLaunch(functools.partial(emit, step, call.arguments, redirections))
        if not changes:  # It only prints, or asserts.
            call.results.append(effect := Effect("bool", (), call))
            self._graph.measures.append(effect)

    def whole_of(self, view: Value) -> Tensor | None:
        """What a launch wrote, if `view` spans all of that, and so can be returned with no copy."""
        if view.base is None or (buffer := self._written.get(view.base)) is None or view.offset != 0:
            return None
        is_whole = self._case.holds(expr.apply("==", span(view), span(view.base)))
        return buffer if is_whole and not isinstance(buffer.first_owner, Input) else None

    def _original_of(self, old: Value, may_overwrite: bool) -> Value | None:
        """The tensor that the kernel might load from in place of a copy, the launcher's or our own."""
        if old in self._originals:
            return self._originals[old]
        # A view, as a gradient may be, serves only if its base is an argument that is not mutated.
        is_stable = old.base is None or old.base.name in self._unmutated
        return old if is_stable and not may_overwrite else None

    def _own_buffer(self, old: Value) -> Tensor | None:
        """The one that holds `old`, if that may be overwritten."""
        if old.base is not None or old.name in self._copied:
            return None
        buffer = self._memory.window_for_a_launch(old).base
        owner = buffer.first_owner
        is_temporary = not isinstance(owner, Input | Constant)
        is_mutated = isinstance(owner, Input) and self._in_argument.get(old) == owner.name
        return buffer if is_temporary or is_mutated else None


def _changes(step: Step) -> dict[int, tuple[Value, Value]]:
    """The old and the new value of each root that a launch writes, by its position."""
    roots, written = step.arguments["roots"], launch_of(step.arguments).written
    return {position: (roots[position], new) for position, new in zip(written, step.results, strict=True)}
