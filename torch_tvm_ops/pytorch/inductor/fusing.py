"""Opens the calls whose graphs are plain (compiler/passes/plainness.py), so that Inductor fuses across them.

It is one of Inductor's patterns, and not the op's lowering: before that runs, Inductor has already stored
each argument in the layout that a call needs. Any recipe with a graph is served, whatever its front end.
"""

import logging
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from torch_tvm_ops.builder import locate, locks
from torch_tvm_ops.builder.recipe import NoGradient
from torch_tvm_ops.builder.variant import identity
from torch_tvm_ops.errors import CallError, CompileError, DefinitionError
from torch_tvm_ops.frontends.graphs.recipe import GraphRecipe
from torch_tvm_ops.pytorch import internals, schema
from torch_tvm_ops.pytorch.declaration import Declaration
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.binding import Binding, complete
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.fingerprint import digest, following_imports
from torch_tvm_ops.spec.target import CPU, Target

if TYPE_CHECKING:
    from torch_tvm_ops.compiler.ir.tensor import Computed, Graph, Tensor

# The oldest and newest torch that this was checked against. Outside that range, every op stays a call.
RELEASES = ((2, 11), (2, 16))

_log = logging.getLogger("torch_tvm_ops")
# Errors that the call itself reports, if they matter.
_NO_GRAPH = (CallError, CompileError, DefinitionError, NoGradient)

_ops: dict[str, Declaration] = {}  # each name's latest definition
_plans: "weakref.WeakKeyDictionary[torch.fx.Graph, dict[object, _Plan | str]]" = weakref.WeakKeyDictionary()


@dataclass
class _Plan:
    graph: "Graph"
    definitions: "dict[Tensor, Computed]"
    outputs: "dict[str, Tensor]"


def knows_this_release() -> bool:
    return RELEASES[0] <= tuple(map(int, torch.__version__.split(".")[:2])) <= RELEASES[-1]


def unexpected(op: Declaration, error: Exception) -> str:
    return (
        f"{op.name} stays a call under torch.compile, as lowering it for the Inductor of torch "
        f"{torch.__version__} failed ({type(error).__name__}: {error})"
    )


def note(op: Declaration, binding: Binding) -> None:
    """A compiled graph may now hold the op's code, so the caches' keys must cover all of that."""
    _ops[op.name] = op
    if op.derived_from is None and not op.recipe.is_open_ended:  # Its key lacks only what a factory returns.
        return
    if op.derived_from and not internals.is_dynamo_tracing():  # Only compiled autograd traces it by itself.
        return
    if not (recipe := _recipe(op, binding)) or not (case := _case(binding, CPU)):
        return
    try:
        with internals.outside_tracing(), locks.compiler, following_imports():
            content = digest(recipe.content(case), locate.tool_versions())
    except _NO_GRAPH:
        return
    internals.mark_for_compile_caches(f"{op.name}.{_kind(case)}", content)


def register(op: Declaration) -> None:
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_lowering_pattern
    from torch._inductor.virtualized import V

    name = op.name

    def is_plain(match: Any) -> bool:
        return _attempt(_ops[name], match.output_node(), None) is not None

    @register_lowering_pattern(CallFunctionVarArgs(op.overload), is_plain, pass_dict=pass_patterns[-1])
    def opened(_: Any, *args: Any, **kwargs: Any) -> Any:
        op = _ops[name]
        if any(isinstance(arg, torch.Tensor) for arg in (*args, *kwargs.values())):
            return op.overload(*args, **kwargs)  # A later pass runs a branch of torch.cond, for its shapes.
        node = V.graph.current_node
        if (results := _attempt(op, node, complete(name, op.schema, args, kwargs))) is not None:
            return schema.pack(results)
        node.target = op.overload
        return V.graph.call_function(op.overload, args, kwargs)


def _attempt(op: Declaration, node: torch.fx.Node, arguments: Sequence[Any] | None) -> list[Any] | None:
    """The results of a call, given Inductor's `arguments`, or None if it is to stay one. With no arguments
    it only decides."""
    try:
        from .loops import Loops
        from .overwrites import is_input_overwritten
        from .sizes import Declined

        try:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
            binding = op.bind(complete(op.name, op.schema, args, kwargs))
            if isinstance(plan := _plan(op, binding, _plans.setdefault(node.graph, {})), str):
                raise Declined(plan)
            if arguments is None:
                return []
            loops = Loops(plan.graph, binding, dict(zip(op.schema.names, arguments, strict=True)))
            results = loops.lower(plan.definitions, plan.outputs)
            for result in results if is_input_overwritten(node) else ():
                result.realize()
            return results
        except Declined as why:
            _log.info("%s stays a call under torch.compile: it has %s", op.name, why)
    except Exception as error:
        warnings.warn(unexpected(op, error), stacklevel=2)
    return None


def _recipe(op: Declaration, binding: Binding) -> GraphRecipe | None:
    recipe = op.member(list(binding.arguments.values())).recipe.untuned()
    return recipe if op.fuse and isinstance(recipe, GraphRecipe) else None


def _case(binding: Binding, target: Target) -> Case | None:
    """It has the example call's sizes, as a front end's questions about symbolic ones would become guards."""
    values = {name: v.node.hint if isinstance(v, torch.SymInt) else v for name, v in binding.values.items()}
    if not all(type(value) is int for value in values.values()):
        return None
    scalars = {name: values[name] for name, v in binding.arguments.items() if isinstance(v, torch.SymInt)}
    return Case(replace(binding, values=values, arguments=binding.arguments | scalars), target, general=True)


def _kind(case: Case) -> str:
    return digest(repr(case.signature), identity(case))


def _plan(op: Declaration, binding: Binding, known: dict[object, "_Plan | str"]) -> _Plan | str:
    """Or what the op has that keeps it a call. `known` has the answers for the graph's earlier calls."""
    if (recipe := _recipe(op, binding)) is None:
        return "only compiled or hand-written code" if op.fuse else "fuse=False"
    if binding.device.type not in ("cpu", "cuda"):
        return f"arguments on {binding.device}"
    if (case := _case(binding, Target.of(binding.device))) is None:
        return "a size that depends on data"
    if (key := (op, _kind(case), str(binding.values))) not in known:
        known[key] = _new_plan(recipe, case, binding)
    return known[key]


def _new_plan(recipe: GraphRecipe, case: Case, binding: Binding) -> _Plan | str:
    from torch_tvm_ops.compiler.passes.plainness import NotPlain, plain_form
    from torch_tvm_ops.compiler.passes.settling import settle

    from .sizes import is_equal, is_proved

    with internals.outside_tracing(), locks.compiler:
        try:
            graph = settle(recipe.graph(case), lambda a, b: is_equal(a, b, binding))
            plan = _Plan(graph, *plain_form(graph))
        except NotPlain as what:
            return str(what)
        except _NO_GRAPH as error:
            return f"no graph ({error})"
    fixed = [expr.apply("==", name, case.binding.values[name]) for name in case.signature.specialize]
    for condition in (*fixed, *case.pins, *(condition for condition, _ in graph.conditions)):
        if not is_proved(condition, binding):
            return f"the condition `{expr.text(condition)}`, which a call must check"
    return plan
