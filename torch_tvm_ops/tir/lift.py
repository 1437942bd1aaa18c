"""Lifts a PrimFunc to graph tensors, so that TIR gets the same fusion and rules as Relax.

Each store becomes one tensor, as if it had a loop nest of its own. That is the same program when
each loop is either parallel, or carries only reductions and scans. Blocks and plain loops are read
alike: an axis is a reduction's because of how it is used, whatever it was declared as.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir

from ..graph import index, scalar, shaping
from ..graph.index import ONE, TRUE, ZERO
from ..graph.inverse import Inverse, invert
from ..graph.node import Node, find, rewrite, substitute
from ..graph.tensor import Input, Map, Reduce, Scan, Scatter, Tensor, axes_for, positions
from ..spec import dtypes
from . import reading
from .expressions import Converter, Irregular, is_position, key
from .reading import Access, Array

_REDUCTIONS = ("add", "mul", "max", "min", "fmax", "fmin")


@dataclass
class Output:
    """A parameter that starts with no value."""

    dtype: str
    shape: tuple[Node, ...]


Argument = Tensor | Output | Node


def bind_sizes(
    function: Any, arguments: Sequence[Argument]
) -> tuple[dict[int, Node], list[tuple[Node, Node, str]]]:
    """The function's variables, and the pairs of sizes that must be equal for it to fit."""
    converter, pairs = Converter(), []
    for parameter, argument in zip(function.params, arguments, strict=True):
        if isinstance(argument, Node):
            converter.values[key(parameter)] = argument
            continue
        pairs += [(p, a, parameter.name) for p, a in zip(parameter.ty.shape, argument.shape, strict=True)]
        dense = [index.product(argument.shape[axis + 1 :]) for axis in range(len(argument.shape))]
        actual = getattr(argument, "strides", None) or dense
        for declared, stride in zip(
            (*parameter.ty.strides, parameter.ty.elem_offset),
            (*actual[: len(parameter.ty.strides)], ZERO),
            strict=True,
        ):
            if isinstance(declared, ir.Var):
                converter.values.setdefault(key(declared), stride)
    for declared, actual_size, _ in sorted(pairs, key=lambda pair: not isinstance(pair[0], ir.Var)):
        unknown = {key(v) for v in reading.contains(declared, ir.Var)} - converter.values.keys()
        if len(unknown) == 1:
            converter.values[name := unknown.pop()] = axis = index.axis()
            size = converter.position(declared)
            if (scale := index.coefficient(size, axis)) is None:
                raise Irregular(f"the size {declared}")
            converter.values[name] = index.div(index.sub(actual_size, substitute(size, {axis: ZERO})), scale)
    return converter.values, [(converter.position(declared), size, name) for declared, size, name in pairs]


def lift(function: Any, arguments: Sequence[Argument], keeps_nan: bool = False) -> list[Tensor | None]:
    """For each parameter, its value after the call, or None if it is not written."""
    found = reading.read(function, bind_sizes(function, arguments)[0], keeps_nan)
    if found.is_bound or found.irregular:
        raise Irregular(found.irregular or "threads that are already bound")
    arrays = [found.arrays.get(key(parameter)) for parameter in function.params]
    lifter = _Lifter(found)
    for array, argument in zip(arrays, arguments, strict=True):
        if array is not None and not isinstance(argument, Node):
            array.shape = argument.shape
            lifter.state |= {array: argument} if isinstance(argument, Tensor) else {}
    written = lifter.run()
    return [lifter.state[array] if array in written else None for array in arrays]


def _split(value: Node, own: Node) -> tuple[str, Node] | None:
    """(kind, term) if `value` combines `own` with a term. A narrow float's term is in float32."""
    if value.op == "cast" and dtypes.is_narrow_float(value.dtype):
        value = value.args[0]
    kind = {"or": "max", "and": "min"}.get(value.op, value.op) if value.dtype == "bool" else value.op
    if kind == "sub":
        kind, operands = "add", [value.args[0], scalar.apply("neg", value.args[1])]
    elif kind in _REDUCTIONS:
        operands = list(value.args)
    else:
        return None
    for mine, term in (operands, reversed(operands)):
        if any(load.attr is own.attr for load in find("load", term)):
            continue
        mine = mine.args[0] if mine.op == "cast" and dtypes.is_narrow_float(mine.args[0].dtype) else mine
        if mine.op == "load" and (mine.attr, mine.args[:-1]) == (own.attr, own.args[:-1]):
            return kind, term
        if (inner := _split(mine, own)) and inner[0] == kind:
            return kind, scalar.apply(kind, inner[1], term)
    return None


def _left(store: Access) -> list[Node]:
    """The loops that a store can be moved out of, as it belongs to their first turn."""
    place = (*store.array.private, *(store.indices or ()))
    return [loop for loop in store.first_of if not any(position.varies_with(loop) for position in place)]


def _have_turns(loops: Sequence[Node]) -> Node:
    return scalar.all_of(*(index.less(0, loop.args[0]) for loop in loops))


class _Lifter:
    def __init__(self, found: reading.Reading) -> None:
        self.found = found
        self.state: dict[Array, Tensor] = {}
        self.stores = [access for access in found.accesses if access.kind == "write"]
        # For an accumulator that is read inside its loop: that loop, and its value in each turn.
        self.running: dict[Array, tuple[Node, Tensor]] = {}

    def run(self) -> set[Array]:
        for array in self.found.arrays.values():
            self._privatize(array)
        scanned = {}
        for loop in self.found.loops.values():
            for array in self.found.carried(loop) if loop.args[0] is not ONE else ():
                if self._is_watched(loop, array):
                    scanned[array] = loop
        for store in self.stores:
            self.state[store.array] = self._apply(store, scanned.get(store.array))
        return {store.array for store in self.stores}

    def _privatize(self, array: Array) -> None:
        """A cell that each turn sets before using it is that turn's own."""
        accesses = self.found.of(array)
        if accesses and not array.is_parameter and array.size is ONE and accesses[0].kind == "write":
            first, *rest = accesses
            depth = len(first.loops)
            is_certain = not first.conditions and not first.first_of
            if is_certain and all(a.loops[:depth] == first.loops for a in rest):
                array.private = first.loops

    def _is_watched(self, loop: Node, array: Array) -> bool:
        """Checks an array that the loop carries: what the first turn sets, then one update, then
        the stores that read it. True if they see it change."""
        inside = [store for store in self.stores if loop in store.loops]
        writes = [i for i, store in enumerate(inside) if store.array is array]
        updates = [i for i in writes if loop not in inside[i].first_of]
        readers = [
            i
            for i, store in enumerate(inside)
            for load in find("load", store.value or TRUE, *store.conditions, *(store.indices or ()))
            if load.attr is array and store.array is not array
        ]
        if updates not in ([], writes[-1:]) or any(reader < writes[-1] for reader in readers):
            raise Irregular(f"a loop that carries {array.name} from one turn to the next")
        return bool(readers and updates)

    def _resolve(self, value: Node, store: Access) -> Node:
        """`value`, reading the tensors that the arrays hold when the store is made."""

        def current(node: Node) -> Node | None:
            if node.op != "load" or not isinstance(array := node.attr, Array):
                return None
            *at, mask = node.args
            if array not in self.state:
                return scalar.const(0, node.dtype)
            tensor, at = self.state[array], [*array.private, *at]
            if array in self.running and self.running[array][0] in store.loops:
                tensor, at = self.running[array][1], [*at, self.running[array][0]]
            return scalar.masked(tensor[at], mask)

        return substitute(rewrite(value, current), dict.fromkeys(_left(store), ZERO))

    def _apply(self, store: Access, scanned: Node | None) -> Tensor:
        array, value = store.array, store.value
        assert value is not None and store.indices is not None
        shape = (*(axis.args[0] for axis in array.private), *array.shape)
        indices = [self._resolve(position, store) for position in (*array.private, *store.indices)]
        left = _left(store)
        loops = [axis for axis in store.loops if axis not in left]
        # A fresh array gets a reduction's constant first value even if the reduction is empty.
        is_blank = array not in self.state and not find("load", value, *indices, *store.conditions)
        condition = TRUE if is_blank else _have_turns(left)
        for test in store.conditions:
            condition = scalar.all_of(condition, scalar.masked(test, condition))
        own = array[store.indices]
        reads_itself = [load for load in find("load", value, condition) if load.attr is array]
        old = self.state.get(array) or shaping.full(shape, 0, array.dtype)
        axes = axes_for(shape)
        inverse = invert(indices, loops, positions(axes))
        parts = _split(value, own) if not any(n.attr is array for n in find("load", condition)) else None
        condition = self._resolve(condition, store)
        is_elsewhere = any(load.args[:-1] != own.args[:-1] for load in reads_itself)
        if inverse is not None and is_elsewhere and condition is TRUE:
            return self._recurrence(store, old, axes, inverse)
        is_partial = inverse is None or scalar.all_of(inverse.reached, condition) is not TRUE
        is_in_place = is_partial and isinstance(old, Input) and not (inverse and inverse.free)
        is_repeated = inverse is not None and any(
            substitute(n, inverse.values).varies_with(*inverse.free)
            for n in (self._resolve(value, store), condition)
        )
        if is_elsewhere or (
            parts is None and (is_repeated or (reads_itself and (inverse is None or inverse.free)))
        ):
            raise Irregular(f"a recurrence on {array.name}")
        if inverse is None or (is_in_place and not reads_itself):
            kind, term = parts or ("set", value)
            if kind != "set" and array.dtype not in (
                "float32",
                "float64",
                "int32",
                "int64",
                "uint32",
                "uint64",
            ):
                raise Irregular(f"atomic updates of {array.dtype}")
            if scanned is not None or (kind == "set" and all(map(is_position, indices)) and inverse is None):
                raise Irregular(f"writes to {array.name} that may overlap")
            term = self._resolve(term, store)
            return Scatter(array.dtype, shape, tuple(loops), term, kind, old, tuple(indices), condition)
        before = old[positions(axes)]
        if parts is None or not inverse.free:
            new = substitute(self._resolve(value, store), inverse.values)
            reached = scalar.all_of(inverse.reached, _have_turns(inverse.free))
            where = scalar.all_of(reached, scalar.masked(substitute(condition, inverse.values), reached))
            return Map(array.dtype, shape, axes, scalar.choose(where, new, before))
        kind, term = parts
        term = scalar.choose(condition, self._resolve(term, store), scalar.identity(kind, term.dtype))
        term = scalar.choose(
            inverse.reached, substitute(term, inverse.values), scalar.identity(kind, term.dtype)
        )
        if scanned is not None:
            if inverse.free != [scanned]:
                raise Irregular(f"a running {kind} over several loops")
            self.running[array] = scanned, self._scan(kind, term, old, axes, scanned)
        total = Reduce(term.dtype, shape, axes, term, kind, tuple(inverse.free))
        return Map(array.dtype, shape, axes, self._after(kind, old, positions(axes), total[positions(axes)]))

    def _after(self, kind: str, old: Tensor, at: list[Node], total: Node) -> Node:
        starts_empty = isinstance(old, Map) and old.value is scalar.identity(kind, old.dtype)
        combined = total if starts_empty else scalar.apply(kind, scalar.cast(old[at], total.dtype), total)
        return scalar.cast(combined, old.dtype)

    def _scan(self, kind: str, term: Node, old: Tensor, axes: tuple[Node, ...], loop: Node) -> Tensor:
        shape, every = (*old.shape, loop.args[0]), (*axes, loop)
        totals = Scan(term.dtype, shape, every, term, kind, len(axes))
        return Map(old.dtype, shape, every, self._after(kind, old, positions(axes), totals[positions(every)]))

    def _recurrence(self, store: Access, old: Tensor, axes: tuple[Node, ...], inverse: Inverse) -> Tensor:
        """b[j] = b[j - 1] + term, with b[0] set beforehand or by a condition."""
        array, at = store.array, positions(axes)
        assert store.value is not None and store.indices is not None
        for along, position in enumerate(store.indices, len(array.private)):
            loop = next(filter(position.varies_with, store.loops), None)
            start = loop and index.static(index.sub(position, loop))
            if loop is None or start not in (0, 1) or inverse.free:
                continue
            turn = index.axis()
            shift = {loop: index.add(turn, 1 - start)}
            previous = [substitute(i, {loop: index.sub(turn, start)}) for i in store.indices]
            parts = _split(substitute(store.value, shift), array[previous])
            first = self._resolve(substitute(store.value, {loop: ZERO}), store)
            others = [
                (i, a)
                for i, a in zip((*array.private, *store.indices), axes, strict=True)
                if i is not position
            ]
            is_whole = all((i.op == "axis" and i.args == a.args) or a.args[0] is ONE for i, a in others)
            covers = index.maximum(index.sub(axes[along].args[0], start), 0) is loop.args[0]
            if (
                parts is None
                or not is_whole
                or not (covers or loop.args[0] is index.opaque(index.sub(old.shape[along], start)))
            ):
                continue
            kind, term = parts
            values = inverse.values | {turn: index.sub(at[along], 1)}
            head = old[at] if start else substitute(first, inverse.values)
            rest = substitute(self._resolve(term, store), values)
            element = scalar.choose(index.less(at[along], 1), scalar.cast(head, term.dtype), rest)
            if substitute(rest, {at[along]: ZERO}) is self._expanded(head, term.dtype, at[along]):
                element = rest  # The first element follows the same rule, so no lane is special.
            return shaping.astype(Scan(term.dtype, old.shape, axes, element, kind, along), array.dtype)
        raise Irregular(f"a recurrence on {array.name}")

    def _expanded(self, head: Node, dtype: str, along: Node) -> Node:
        """`head` at position 0, seen through the store that set it."""
        head = substitute(head, {along: ZERO})
        if head.op == "load" and isinstance(source := head.attr, Map):
            head = substitute(source.value, dict(zip(source.axes, head.args, strict=False)))
        return scalar.cast(head, dtype)
