"""A captured graph as plain data: a list of steps, each one of torch's operators.

Nothing here keeps a fake tensor or a symbol of torch's, and the steps' text is the cache's key.
"""

import contextlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from torch_tvm_ops.compiler.ir.tensor import OWN_DEVICE
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.dtypes import DTYPES, name_of
from torch_tvm_ops.spec.expr import Expr

from .formulas import SYMBOLIC, Formulas, NoFormula, hint
from .launches import launch
from .others import Callee, Others
from .refusals import Refused, undeclared

aten = torch.ops.aten
# Besides those whose schemas say that they give views.
_VIEWS = (aten._unsafe_view.default,)
_SERVE_FAKES = [key for name, key in torch.DispatchKey.__members__.items() if name.startswith("Composite")]
_SERVE_FAKES.append(torch.DispatchKey.Meta)


@dataclass(frozen=True)
class Number:
    """One that only a call knows."""

    kind: type
    formula: Expr


@dataclass(eq=False)
class Value:
    """A tensor, with the strides that it has in eager."""

    name: str
    dtype: str
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    order: tuple[int, ...]  # its dimensions as they lie in memory, the outermost first
    is_dense: bool  # It fills that memory, with no gap and no overlap.
    device: str  # empty for the call's own
    is_plain: bool  # A kernel of ours could read it: it is real, strided, and on the call's device.
    base: "Value | None" = None  # the tensor that it is a view of
    offset: Expr = 0  # in that one
    data: bytes | None = None  # of a constant
    is_used: bool = False

    def __repr__(self) -> str:
        return self.name

    def describe(self) -> str:
        return repr([value for name, value in vars(self).items() if name not in ("order", "is_dense")])


@dataclass
class Step:
    target: Any  # an OpOverload
    arguments: dict[str, Any]  # by name, with the defaults
    results: list[Any]  # Values, Numbers and constants, with lists spread out
    sets: list[str] = field(default_factory=list)  # the sizes and numbers that it reads from data
    copied: tuple[str, ...] = ()  # arguments that it mutates: it gets copies, which follow its results
    callee: Callee | None = None

    @property
    def is_effect(self) -> bool:
        return not self.results and self.target not in _ASSUMPTIONS

    @property
    def has_guessed_shapes(self) -> bool:
        """torch runs an operator that has no fake kernel on zeros, and other data may give other shapes."""
        has_fake = any(map(self.target.has_kernel_for_dispatch_key, _SERVE_FAKES))
        return self.target.namespace == "aten" and not has_fake and not self.sets

    @property
    def is_random(self) -> bool:
        """Attention says that it is, even with no dropout."""
        if torch.Tag.nondeterministic_seeded in self.target.tags:
            return "attention" not in self.target.name() or self.arguments.get("dropout_p") != 0
        return self.callee is not None and self.callee.is_random

    def describe(self) -> str:
        results = [r.describe() if isinstance(r, Value) else r for r in self.results]
        # Moving a launch to another line changes no code.
        arguments = self.arguments | {"line": ""} if self.target is launch.OPERATOR else self.arguments
        return repr((self.target.name(), arguments, results, self.sets, self.callee))


# The tracer has checked these, or else keeps them among its assertions.
_ASSUMPTIONS = {
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
}


def is_view(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and (target.is_view or target in _VIEWS)


def values_in(items: Any) -> list[Value]:
    return [item for item in pytree.tree_leaves(items) if isinstance(item, Value)]


class Steps:
    """Reads a graph whose placeholders are the named `inputs`."""

    def __init__(
        self, module: torch.fx.GraphModule, inputs: Iterable[str], formulas: Formulas, device: torch.device,
        others: Others, parameters: Mapping[str, str] | None = None,
    ) -> None:  # fmt: skip
        self._module, self._formulas, self._device, self._others = module, formulas, device, others
        self._parameters = parameters or {}  # the one that each leaf is part of, for messages
        self._known: dict[Node, Any] = {}
        self._offsets: dict[Value, Any] = {}
        self._count = 0
        self.steps: list[Step] = []
        self.inputs: dict[str, Value] = {}
        self.new_values: dict[str, Value] = {}  # of mutated inputs
        for name, node in zip(inputs, module.graph.find_nodes(op="placeholder"), strict=True):
            if isinstance(fake := node.meta["val"], torch.Tensor):
                self._known[node] = self.inputs[name] = self._value(fake, name)
        for node in module.graph.nodes:
            if node.op == "call_function":
                self._read(node)
        self.outputs: list[Value] = [*map(self._get, module.graph.output_node().args[0])]  # type: ignore[arg-type]
        self._drop_unused()

    @property
    def is_random(self) -> bool:
        return any(step.is_random for step in self.steps)

    def _get(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [*map(self._get, argument)]
        if isinstance(argument, torch.device):
            is_own = argument.type == self._device.type and argument.index in (None, self._device.index)
            return OWN_DEVICE if is_own else argument
        if not isinstance(argument, Node):
            return argument
        if argument not in self._known:
            is_constant = argument.op == "get_attr"
            self._known[argument] = (
                self._constant(argument) if is_constant else self._number(argument.meta["val"])
            )
        return self._known[argument]

    def _number(self, value: Any) -> Any:
        if not isinstance(value, SYMBOLIC):
            return value
        if not value.node.expr.free_symbols:
            return value.node.pytype(value.node.expr)
        return Number(value.node.pytype, self._formulas.of(value))

    def _constant(self, node: Node) -> Value:
        tensor = operator.attrgetter(str(node.target))(self._module)
        if not isinstance(tensor, torch.Tensor):
            raise Refused(f"it uses a {type(tensor).__name__}, which an op cannot hold")
        with torch.utils._python_dispatch._disable_current_modes():
            dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
            data = bytes(dense.cpu().reshape(-1).view(torch.uint8).numpy())
        return replace(self._value(dense), data=data)

    def _value(self, fake: torch.Tensor, name: str = "") -> Value:
        if (dtype := name_of(fake.dtype)) not in DTYPES:
            raise Refused(f"it uses a tensor of {dtype}, which DLPack cannot carry")
        is_strided, of = fake.layout == torch.strided, self._formulas.of
        shape = tuple(map(of, fake.shape))
        strides = fake.stride() if is_strided else (0,) * fake.dim()
        order = _order(shape, strides)
        device = "" if fake.device == self._device else str(fake.device)
        is_plain = is_strided and not (device or fake.is_complex() or fake.is_neg() or dtype.endswith("_x2"))
        self._count += 1
        value = Value(
            name or f"%{self._count}", dtype, shape, tuple(map(of, strides)), order,
            _is_dense(fake.shape, strides, order), device, is_plain,
        )  # fmt: skip
        self._offsets[value] = fake.storage_offset() if is_strided else 0
        return value

    def _read(self, node: Node) -> None:
        target, args, kwargs = node.target, node.args, dict(node.kwargs)
        if target is operator.getitem and args[0] in self._known:
            self._known[node] = self._get(args[0])[args[1]]
        elif target is torch.ops.higher_order.auto_functionalized:
            self._known[node] = self._step(args[0], (), kwargs, node.meta["val"])
        elif target is torch.ops.higher_order.with_effects:  # Steps keep their order, and so need no token.
            results = self._step(args[1], args[2:], kwargs, list(node.meta["val"][1:]))
            self._known[node] = [self._get(args[0]), *results]
        elif target is aten.copy_.default and (written := self._get(args[0])) in self.inputs.values():
            new = self._get(_before_copies(args[1]))
            is_alike = (
                new.is_plain and written.is_plain and (new.dtype, new.shape) == (written.dtype, written.shape)
            )
            if not is_alike:
                new = self._step(aten.copy.default, args, kwargs, node.meta["val"])
            self._known[node] = self.new_values[written.name] = new
        elif (same := _unchanged(node)) is not None:
            self._known[node] = self._get(same)
        elif isinstance(target, torch._ops.OpOverload):
            if not target.name().startswith("aten::sym_") or target in _ASSUMPTIONS:
                self._known[node] = self._step(target, args, kwargs, node.meta.get("val"), node)
        elif isinstance(target, torch._ops.HigherOrderOperator):
            raise Refused(f"it uses {target}, which is not one operator")

    def _step(
        self, target: Any, args: Any, kwargs: dict[str, Any], fakes: Any, node: Node | None = None
    ) -> Any:
        """Gives the results, nested as the graph has them."""
        formals = target._schema.arguments
        given = {p.name: p.default_value for p in formals} | dict(
            zip((p.name for p in formals), args, strict=False)
        )
        given |= kwargs
        step = Step(target, {name: self._get(value) for name, value in given.items()}, [])
        step.copied = tuple(p.name for p in formals if p.is_write and given[p.name] is not None)
        for fake in pytree.tree_leaves(fakes):
            for size in fake.shape if isinstance(fake, torch.Tensor) else [fake]:
                step.sets += self._measured(size)
        results = pytree.tree_map(lambda x: self._value(x) if torch.is_tensor(x) else self._number(x), fakes)
        step.results = [] if not target._schema.returns and not step.copied else pytree.tree_leaves(results)
        if step.copied:
            results = self._with_copies(step, results, node)
        if is_view(target) and not step.sets:
            self._mark_views(step)
        if target.namespace != "aten":
            fake_arguments = torch.fx.map_arg(list(given.values()), lambda arg: arg.meta["val"])
            step.callee = self._others.callee(target.name(), fake_arguments)
        self.steps.append(step)
        return results

    def _with_copies(self, step: Step, results: Any, node: Node | None) -> Any:
        if node is not None:
            raise Refused(f"torch cannot take the mutation out of {step.target}; call it outside the op")
        # auto_functionalized gives None for no result, and for no argument.
        own = len(step.target._schema.returns)
        step.results = [*pytree.tree_leaves(results[:own]), *values_in(results[max(own, 1) :])]
        return results

    def _measured(self, size: Any) -> list[str]:
        """The name of a symbol that comes from data, where it is first met. torch may have renamed it
        since."""
        if not isinstance(size, SYMBOLIC):
            return []
        names, backed = self._formulas.names, size.node.shape_env.backed_var_to_val
        first, now = (
            [s for s in formula.free_symbols if s not in backed]
            for formula in (size.node._expr, size.node.expr)
        )
        if not (new := [symbol for symbol in (*now, *first) if symbol not in names]) or (
            now and now[0] in names
        ):
            return []
        names |= dict.fromkeys(new, name := f"{expr.MEASURED}_{len(names)}")
        return [name]

    def _mark_views(self, step: Step) -> None:
        source = next(iter(step.arguments.values()))
        for view in values_in(step.results):
            if view.is_plain and source.is_plain and view.dtype == source.dtype and source.data is None:
                # If where it starts depends on data, it counts as a copy.
                with contextlib.suppress(NoFormula):
                    view.offset = self._formulas.of(
                        self._offsets[view] - self._offsets[source.base or source]
                    )
                    view.base = source.base or source

    def _drop_unused(self) -> None:
        """A step that sets a size stays, as any formula may use that. So does one that must check one."""
        for value in (*self.outputs, *self.new_values.values()):
            value.is_used = True
        kept = []
        for step in reversed(self.steps):
            is_needed = step.is_effect or step.sets or step.has_guessed_shapes
            if is_needed or any(value.is_used for value in values_in(step.results)):
                kept.append(step)
                for value in values_in(step.arguments):
                    value.is_used = True
            elif step.target is launch.OPERATOR:
                self._refuse_lost_write(step)
        self.steps = kept[::-1]

    def _refuse_lost_write(self, step: Step) -> None:
        """writes.py lets a launch write a copy of an argument, to make a result. If nothing uses that result,
        it was the argument that the function meant to change."""
        found = launch.launch_of(step.arguments)
        for root in (step.arguments["roots"][position] for position in found.written):
            if root in self.inputs.values() and root.name not in self.new_values:
                raise Refused(
                    f"{undeclared(self._parameters.get(root.name, root.name))}\n  {step.arguments['line']}"
                )


def _unchanged(node: Node) -> Any:
    """The operand that is the result of `x[:]` or of `x[:] = y`, which indexing by a later dimension leaves
    behind."""
    if node.target is aten.slice.Tensor and node.args[2:] == (0, expr.INT64_MAX):
        same: Any = node.args[0]
    elif node.target is aten.slice_scatter.default and node.args[3:] == (0, expr.INT64_MAX):
        same = node.args[1]
    else:
        return None
    ours, theirs = (str((fake.dtype, fake.stride())) for fake in (node.meta["val"], same.meta["val"]))
    return same if ours == theirs else None


def _before_copies(node: Any) -> Any:
    """A copy that only changes strides makes no difference to an argument's new value."""
    while node.target is aten.copy.default and isinstance(source := node.args[1], Node):
        fakes = (node.meta["val"], source.meta["val"])
        if len({str((fake.dtype, fake.shape, fake.device)) for fake in fakes}) > 1:
            break
        node = source
    return node


def _order(shape: Sequence[Expr], strides: Sequence[Any]) -> tuple[int, ...]:
    """Dimensions that are broadcast, or have size 1, stay where they are."""
    moving = [axis for axis, size in enumerate(shape) if size != 1 and hint(strides[axis])]
    ranked = iter(sorted(moving, key=lambda axis: -hint(strides[axis])))
    return tuple(next(ranked) if axis in moving else axis for axis in range(len(shape)))


def _is_dense(shape: Sequence[Any], strides: Sequence[Any], order: Sequence[int]) -> bool:
    """For every call, and not by chance. torch writes max(n, 1) in a stride, which matters only if it is
    empty."""

    def formula(size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        value = size.node.expr
        return value.replace(_is_at_least_one, lambda most: most.args[1]).expand() if value.args else value

    span: Any = 1
    for axis in reversed(order):
        size = formula(shape[axis])
        if size != 1 and formula(strides[axis]) != span:
            return any(formula(n) == 0 for n in shape)
        span = span * size
        span = span if isinstance(span, int) else span.expand()
    return True


def _is_at_least_one(formula: Any) -> bool:
    return type(formula).__name__ == "Max" and len(formula.args) == 2 and formula.args[0] == 1


def describe(steps: Steps, conditions: Mapping[Expr, str]) -> str:
    constants = [
        v.describe() for step in steps.steps for v in values_in(step.arguments) if v.data is not None
    ]
    inputs = [value.describe() for value in steps.inputs.values()]
    return repr(
        (inputs, constants, [*map(Step.describe, steps.steps)], steps.outputs, steps.new_values, conditions)
    )
