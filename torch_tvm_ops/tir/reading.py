"""One pass over a PrimFunc that lists what it reads and writes, where, and under which loops.

Signature inference, lifting and the search for parallel loops all work from this list. Whatever
the pass cannot follow is noted in `irregular`, and its accesses get unknown indices.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..graph import index, scalar
from ..graph.index import ONE, TRUE, ZERO
from ..graph.node import INDEX, Node, find, fresh
from ..graph.tensor import Tensor
from ..spec.dtypes import DTYPES
from .expressions import Converter, Irregular, dtype_of, is_position, key


@dataclass(eq=False, repr=False)
class Array(Tensor):
    name: str
    is_parameter: bool
    private: tuple[Node, ...] = ()  # Each turn of these loops has its own copy.


@dataclass
class Access:
    array: Array
    # "read" or "write"; "atomic" is both; "unknown" is a pointer given to code that we cannot see.
    kind: str
    indices: tuple[Node, ...] | None
    loops: tuple[Node, ...]
    conditions: tuple[Node, ...]
    is_on_device: bool
    value: Node | None = None  # what a write stores
    first_of: tuple[Node, ...] = ()  # It happens only in the first turn of these loops.


def is_buffer(variable: Any) -> bool:
    return bool(tirx.buffer.is_buffer_var(variable))


def contains(root: Any, *kinds: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kinds, lambda node: found.append(node)))
    return found


def is_native(function: Any) -> bool:
    """Whether it is in the TIRx dialect, which says for itself how it runs on the GPU."""
    attributes = contains(function.body, tirx.AttrStmt)
    markers = contains(function.body, tirx.ScopeIdDefStmt, tirx.TilePrimitiveCall)
    return bool(markers) or any("device_entry" in str(a.attr_key) for a in attributes)


@dataclass
class Reading:
    arrays: dict[int, Array] = field(default_factory=dict)
    accesses: list[Access] = field(default_factory=list)
    loops: dict[int, Node] = field(default_factory=dict)  # each loop variable's axis
    irregular: str | None = None
    is_bound: bool = False  # Some part of it is bound to GPU threads, or launches a kernel.

    def of(self, array: Array) -> list[Access]:
        return [access for access in self.accesses if access.array is array]

    def carried(self, loop: Node) -> list[Array]:
        """The arrays through which one turn of `loop` may affect another."""
        inside = [a for a in self.accesses if loop in a.loops and loop not in a.array.private]
        written = dict.fromkeys(a.array for a in inside if a.kind in ("write", "unknown"))
        return [array for array in written if not _separates(loop, [a for a in inside if a.array is array])]


def _separates(loop: Node, accesses: list[Access]) -> bool:
    """Whether some index of the array tells which turn of the loop is accessing it."""
    if any(access.indices is None for access in accesses):
        return False
    first = accesses[0]
    inner = {axis for access in accesses for axis in access.loops[access.loops.index(loop) :]}
    for position, sample in enumerate(first.indices or ()):
        step = index.coefficient(sample, loop)
        if step is None or step is ZERO or not index.is_uniform(step):
            continue
        fixed = {m: c for m, c in index.terms(sample).items() if not any(a.varies_with(*inner) for a in m)}
        sign = 1 if index.is_nonnegative(step) else -1
        others = [index.sub(access.indices[position], index.from_terms(fixed)) for access in accesses]  # type: ignore[index]
        if all(map(is_position, others)) and is_position(sample):
            if all(index.div(index.mul(other, sign), index.mul(step, sign)) is loop for other in others):
                return True
    return False


def _conjuncts(condition: Node) -> list[Node]:
    return [c for arg in condition.args for c in _conjuncts(arg)] if condition.op == "and" else [condition]


def read(function: Any, values: dict[int, Node] | None = None, keeps_nan: bool = False) -> Reading:
    """`values` gives the size variables and scalar parameters. Others stand for themselves."""
    reader = _Reader(function, values or {}, keeps_nan)
    for parameter in filter(is_buffer, function.params):
        reader.declare(parameter, is_parameter=True)
    reader.visit(function.body)
    used = {access.array for access in reader.reading.accesses if access.kind != "write"}
    reader.reading.accesses = [
        a
        for a in reader.reading.accesses
        if a.array.is_parameter or a.array in used or a.array.size is not ONE
    ]
    return reader.reading


class _Reader(Converter):
    def __init__(self, function: Any, values: dict[int, Node], keeps_nan: bool) -> None:
        super().__init__(keeps_nan)
        self.values = dict(values)
        self.reading = Reading(is_bound=is_native(function))
        self._loops: tuple[Node, ...] = ()
        self._conditions: tuple[Node, ...] = ()
        self._is_on_device = self.reading.is_bound
        self._first_of: tuple[Node, ...] = ()
        self._named: dict[Array, tuple[Node, int]] = {}  # each with the number of accesses before it
        self._aliases: dict[int, list[Array]] = {}
        self._stores = Counter(key(store.buffer) for store in contains(function.body, tirx.BufferStore))

    def declare(self, buffer: Any, is_parameter: bool = False) -> None:
        shape = tuple(self._tolerant(size, INDEX) for size in buffer.ty.shape)
        if dtype_of(buffer) not in DTYPES or not all(map(index.is_uniform, shape)):
            self._note(f"the type of {buffer.name}")
        self.reading.arrays[key(buffer)] = Array(
            dtype_of(buffer), shape, buffer.name, is_parameter, self._loops
        )

    def _note(self, what: str) -> None:
        self.reading.irregular = self.reading.irregular or what

    def _record(
        self, array: Array, kind: str, indices: Sequence[Node] | None, value: Node | None = None
    ) -> None:
        at = None if indices is None else tuple(indices)
        place = (self._loops, self._conditions, self._is_on_device)
        self.reading.accesses.append(Access(array, kind, at, *place, value, self._first_of))

    @contextlib.contextmanager
    def _setting(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self, f"_{name}") for name in changes}
        vars(self).update({f"_{name}": value for name, value in changes.items()})
        try:
            yield
        finally:
            vars(self).update({f"_{name}": value for name, value in before.items()})

    def _under(self, condition: Node) -> Any:
        return self._setting(
            conditions=(*self._conditions, condition) if condition is not TRUE else self._conditions
        )

    def variable(self, source: Any) -> Node:
        if key(source) in self.reading.arrays:  # a let that reads memory
            return self._read(self.reading.arrays[key(source)], ())
        if key(source) not in self.values:
            self._note(f"the unbound variable {source.name}")
            self.values[key(source)] = index.symbol(f"{source.name}@{key(source)}")
        return self.values[key(source)]

    def choose(self, condition: Any, yes: Any, no: Any) -> Node:
        test = self.value(condition)
        with self._under(test):
            first = self.value(yes)
        with self._under(scalar.negation(test)):
            return scalar.choose(test, first, self.value(no))

    def load(self, source: Any) -> Node:
        if key(source.source) in self.values:
            return self.values[key(source.source)]
        array = self.reading.arrays.get(key(source.source))
        if array is None:
            raise Irregular("a view of a buffer")
        return self._read(array, self._indices(array, source.indices))

    def _read(self, array: Array, at: Sequence[Node]) -> Node:
        """A name for a value stands for the value, unless the memory that it came from has changed."""
        if array in self._named:
            value, position = self._named[array]
            sources = {load.attr for load in find("load", value)}
            since = self.reading.accesses[position:]
            if array.private == self._loops and not any(
                a.kind != "read" and a.array in sources for a in since
            ):
                return value
        self._record(array, "read", at)
        return array[at]

    def _indices(self, array: Array, indices: Sequence[Any]) -> list[Node]:
        at = [self.position(position) for position in indices]
        return [
            i if is_position(i) else scalar.checked(i, size) for i, size in zip(at, array.shape, strict=True)
        ]

    def _tolerant(self, source: Any, dtype: str | None = None) -> Node:
        """A value, or an unknown one with the accesses in it recorded."""
        try:
            value = self.value(source)
            return scalar.cast(value, dtype or value.dtype)
        except Irregular as what:
            self._note(str(what))
            self._scan(source, "read")
            known = ir.is_prim_expr(source) and dtype_of(source) in DTYPES
            unknown = fresh("unknown", dtype_of(source) if known else "int64", self._loops)
            return scalar.cast(unknown, dtype or unknown.dtype)

    def _behind(self, buffer: Any) -> list[Array]:
        array = self.reading.arrays.get(key(buffer))
        return [array] if array else self._aliases.get(key(buffer), [])

    def _scan(self, source: Any, pointers: str) -> None:
        """Records the buffers in an expression. `pointers` is what becomes of an address in it."""

        def visit(node: Any) -> Any:
            if isinstance(node, ir.TensorLoad):
                self._touch(node.source, "read", node.indices)
            elif isinstance(node, ir.Var):
                self._touch(node, pointers, None)
            elif isinstance(node, ir.Call) and (name := str(getattr(node.op, "name", ""))):
                kind = (
                    "atomic"
                    if "atomic" in f"{name}{node.args[0] if node.args else ''}"[:60].lower()
                    else pointers
                )
                if name.endswith("tvm_access_ptr"):
                    kind = {1: "read", 2: "write"}.get(int(node.args[-1]), kind)
                for arg in node.args:
                    if name.endswith("address_of") and isinstance(arg, ir.TensorLoad):
                        self._touch(arg.source, pointers, arg.indices if pointers == "atomic" else None)
                    else:
                        self._scan(arg, kind)
            else:
                return None
            return tvm_ffi.WalkResult.SKIP

        tvm_ffi.structural_walk(source, (ir.Expr, visit), order="pre")

    def _touch(self, buffer: Any, kind: str, indices: Sequence[Any] | None) -> None:
        at = None if indices is None else [self._tolerant(position, INDEX) for position in indices]
        for array in self._behind(buffer):
            self._record(array, kind, at if key(buffer) in self.reading.arrays else None)

    def _alias(self, variable: Any, source: Any) -> None:
        self._note("a view of a buffer")
        self._aliases[key(variable)] = [a for v in contains(source, ir.Var) for a in self._behind(v)]

    def visit(self, statement: Any) -> None:
        name = type(statement).__name__
        if handler := getattr(self, f"_visit_{name.lower()}", None):
            handler(statement)
        else:
            self._note(f"the statement {name}")

    def _visit_seqstmt(self, statement: Any) -> None:
        for part in statement.seq:
            self.visit(part)

    def _visit_for(self, loop: Any) -> None:
        start, extent = self._tolerant(loop.min, INDEX), self._tolerant(loop.extent, INDEX)
        step = ONE if loop.step is None else self._tolerant(loop.step, INDEX)
        if is_regular := index.is_uniform(extent) and step.op == "const":
            extent = index.maximum(index.ceildiv(extent, step), 0)
        else:
            self._note("a loop whose length varies")
        axis = self.reading.loops[key(loop.loop_var)] = index.axis(extent if is_regular else None)
        self.values[key(loop.loop_var)] = index.add(start, index.mul(axis, step))
        is_bound = loop.thread_binding is not None
        self.reading.is_bound |= is_bound
        with self._setting(loops=(*self._loops, axis), is_on_device=self._is_on_device or is_bound):
            self.visit(loop.body)

    def _visit_while(self, loop: Any) -> None:
        self._note("a while loop")
        with (
            self._setting(loops=(*self._loops, index.axis())),
            self._under(self._tolerant(loop.condition, "bool")),
        ):
            self.visit(loop.body)

    def _visit_attrstmt(self, statement: Any) -> None:
        is_bound = statement.attr_key in ("thread_extent", "virtual_thread")
        if is_bound:
            self.reading.is_bound = True
            self.values[key(statement.node.var)] = index.axis()
        with self._setting(is_on_device=self._is_on_device or is_bound):
            self.visit(statement.body)

    def _visit_ifthenelse(self, statement: Any) -> None:
        test = self._tolerant(statement.condition, "bool")
        for body, condition in ((statement.then_case, test), (statement.else_case, scalar.negation(test))):
            if body is not None:
                first = [axis for axis in self._loops if index.equal(axis, 0) in _conjuncts(condition)]
                with self._under(condition), self._setting(first_of=(*self._first_of, *first)):
                    self.visit(body)

    def _visit_sblockrealize(self, realize: Any) -> None:
        block = realize.block
        for variable, value in zip(block.iter_vars, realize.iter_values, strict=True):
            self.values[key(variable.var)] = self._tolerant(value, INDEX)
        for buffer in block.alloc_buffers:
            self.declare(buffer)
        for match in block.match_buffers:
            self._alias(match.buffer, match.source.source)
        first = len(self.reading.accesses)
        with self._under(self._tolerant(realize.predicate, "bool")):
            if block.init is not None:
                reduced = [self.values[key(v.var)] for v in block.iter_vars if v.iter_type == v.CommReduce]
                turns = [axis for axis in self._loops if any(r.varies_with(axis) for r in reduced)]
                with self._setting(first_of=(*self._first_of, *turns)):
                    self.visit(block.init)
            self.visit(block.body)
        written, declared = (
            {a for r in rs for a in self._behind(r.source)} for rs in (block.writes, block.reads)
        )
        for access in self.reading.accesses[first:]:  # The user may have said what foreign code does.
            if access.kind == "unknown" and (access.array in written) != (access.array in declared):
                access.kind = "write" if access.array in written else "read"

    def _visit_allocbuffer(self, statement: Any) -> None:
        self.declare(statement.buffer)

    def _visit_declbuffer(self, statement: Any) -> None:
        self._alias(statement.buffer, statement.data)

    def _visit_bind(self, statement: Any) -> None:
        variable = statement.var
        if not ir.is_prim_expr(variable):
            return self._alias(variable, statement.value)
        value = self._tolerant(statement.value)
        if find("load", value):  # Memory may change before the name is used.
            array = Array(value.dtype, (), variable.name, False, self._loops)
            self.reading.arrays[key(variable)] = array
            self._record(array, "write", (), value)
            self._named[array] = value, len(self.reading.accesses)
        else:
            self.values[key(variable)] = value

    def _visit_bufferstore(self, store: Any) -> None:
        value, array = self._tolerant(store.value), self.reading.arrays.get(key(store.buffer))
        if array is not None and not array.is_parameter and array.size is ONE:
            if array.private == self._loops and self._stores[key(store.buffer)] == 1:  # `k = i * 4 + j`
                if not find("load", value):
                    self.values[key(store.buffer)] = value
                    return
                self._named[array] = value, len(self.reading.accesses)
        try:
            if array is None:
                raise Irregular("a view of a buffer")
            self._record(array, "write", self._indices(array, store.indices), value)
        except Irregular as what:
            self._note(str(what))
            self._touch(store.buffer, "write", store.indices)

    def _visit_evaluate(self, statement: Any) -> None:
        if not isinstance(call := statement.value, ir.Call):
            return
        name = str(getattr(call.op, "name", "a function"))
        self._note(f"a call to {name}")
        self.reading.is_bound |= name.endswith("call_packed") and "tto.kernel" in str(call.args[0])
        with self._setting(is_on_device=self._is_on_device or name.endswith("call_packed")):
            self._scan(call, "unknown")

    def _visit_assertstmt(self, statement: Any) -> None:
        self._note("an assertion")

    def _visit_tileprimitivecall(self, call: Any) -> None:
        self._note("a tile primitive")
        regions = [arg for arg in call.args if isinstance(arg, ir.TensorRegion)]
        for position, region in reversed(list(enumerate(regions))):  # The destination comes first.
            self._touch(region.source, "read" if position else "write", None)
