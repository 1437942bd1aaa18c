"""The recipes that are derived from one with a graph: its backward, and the forward that saves for it."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch_tvm_ops.builder import cache, locate, locks
from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.builder.recipe import NoGradient, Recipe
from torch_tvm_ops.builder.variant import identity
from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.binding import Binding
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.fingerprint import digest, following_imports
from torch_tvm_ops.spec.gradient import ARGUMENTS, SavedValue, Saves
from torch_tvm_ops.spec.signature import Signature, TensorType
from torch_tvm_ops.spec.target import CPU

if TYPE_CHECKING:
    from torch_tvm_ops.compiler.ir.landmarks import Landmarks
    from torch_tvm_ops.compiler.ir.tensor import Graph


class GraphRecipe(Recipe):
    """It has a graph, and so a gradient. That has one too, and can be differentiated again."""

    fast_math: bool

    def graph(self, case: Case) -> "Graph":
        raise NotImplementedError

    def differentiable_graph(self, case: Case, landmarks: "Landmarks") -> "Graph":
        """Raises NoGradient if there is none. Where it marks no landmarks, only arguments are saved."""
        return self.graph(case)

    def saves(self, binding: Binding, wanted: tuple[str, ...], may_share_outputs: bool) -> Saves:
        """It is kept in the cache, so that training from a warm one needs no TVM."""
        case = Case(binding, CPU, general=True)

        def choose(_: Path) -> dict[str, Any]:
            from .training import choose_saves

            try:
                return _to_json(choose_saves(self.differentiable_graph, wanted, case, may_share_outputs))
            except (NoGradient, CompileError):  # If it is needed, the build that meets it again reports it.
                return _to_json(ARGUMENTS)

        with locks.compiler:
            with following_imports():
                content = self.content(case)
            kind = (repr(case.signature), identity(case), wanted, may_share_outputs)
            key = digest("saves", locate.tool_versions(), content, kind)
            return _from_json(cache.obtain(key, choose).facts)

    def saving(self, forward: Signature, saves: Saves) -> Recipe:
        return _Saving(self, forward, (), saves)

    def backward(
        self, forward: Signature, wanted: tuple[str, ...], saves: Saves = ARGUMENTS
    ) -> Recipe | None:
        return _Backward(self, forward, wanted, saves)


class _Derived(GraphRecipe):
    def __init__(
        self, forward: GraphRecipe, signature: Signature, wanted: tuple[str, ...], saves: Saves
    ) -> None:
        self._forward, self._signature, self._wanted, self._saves = forward, signature, wanted, saves
        self.fast_math = forward.fast_math
        self.fingerprint = digest(forward.fingerprint, wanted, repr(saves))

    def content(self, case: Case) -> str:
        return digest(self._forward.content(case), self._wanted, repr(self._saves))

    def takes_strides(self, case: Case) -> bool:
        return True

    def generate(self, case: Case) -> Program:
        from torch_tvm_ops.compiler.assemble import assemble

        return assemble(self.graph(case), case, self.fast_math)


class _Saving(_Derived):
    def graph(self, case: Case) -> "Graph":
        from .training import saving_graph

        return saving_graph(self._forward.differentiable_graph, self._signature, self._saves, case)


class _Backward(_Derived):
    def graph(self, case: Case) -> "Graph":
        from .training import backward_graph

        return backward_graph(
            self._forward.differentiable_graph, self._signature, self._wanted, self._saves, case
        )


def _to_json(saves: Saves) -> dict[str, Any]:
    values = [
        [v.label, v.position, asdict(replace(v.type, shape=tuple(map(expr.text, v.type.shape))))]
        for v in saves.values
    ]
    return {"unread": saves.unread, "values": values}


def _from_json(stored: dict[str, Any]) -> Saves:
    values = (
        SavedValue(label, TensorType(**fields | {"shape": tuple(map(expr.parse, fields["shape"]))}), position)
        for label, position, fields in stored["values"]
    )
    return Saves(tuple(stored["unread"]), tuple(values))
