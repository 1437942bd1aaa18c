"""What a rule for the CPU writes with. A node becomes a vector if it varies with the lane of a sweep."""

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from torch_tvm_ops.compiler.codegen.context import Context
from torch_tvm_ops.compiler.codegen.kernel import Kernel
from torch_tvm_ops.compiler.codegen.values import DIVISION_BY_ZERO, OUT_OF_BOUNDS, Parameter, extern, number
from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.index import TRUE, ZERO, Index
from torch_tvm_ops.compiler.ir.node import INDEX, Node, fresh, substitute_all, walk
from torch_tvm_ops.compiler.ir.tensor import Tensor
from torch_tvm_ops.compiler.passes.fusion import Step
from torch_tvm_ops.spec import dtypes

from . import memory, runs
from .arithmetic import Arithmetic, element_of, stored_element
from .llvm import Value, constant, constants

WIDTH = 16  # lanes: two registers of AVX2, so that two chains of a sum overlap, or one of AVX-512
Placement = Mapping[Node, Node]
Span = tuple[Node, Node]  # a start and a stop
_FAULTS = (OUT_OF_BOUNDS, DIVISION_BY_ZERO)  # A function returns 0, or the number of one, from 1.
BEGIN, END = Value("%begin", "i64"), Value("%end", "i64")


class _Caller(Kernel):
    """Its TIR only calls a function in LLVM's text, and raises what that returns."""

    text: Callable[[str], str]  # for a name

    def function(self, name: str) -> Any:
        self.statements, given = [], self.arguments
        status = self.let(extern("int32", f"{name}_body", *given))
        for code, (kind, message) in enumerate(_FAULTS, 1):
            self.fail_if(tirx.EQ(status, number(code, "int32")), TRUE, kind, message)
        function = super().function(name)
        text = ir.StringImm(self.text(f"{name}_body"))
        return function.with_body(tirx.AttrStmt(0, "pragma_import_llvm", text, function.body))


@dataclass(frozen=True)
class Lanes:
    lane: Node = ZERO
    width: int = 1
    count: Value | None = None  # of the lanes that are inside the data, if not all


class Code(Arithmetic):
    def __init__(self, context: Context, pattern: str) -> None:
        super().__init__()
        self.kernel = _Caller(context, pattern)
        self.lanes = Lanes()
        self.known: ChainMap[Node, Value] = ChainMap()
        self._arrays: dict[Tensor, Value] = {}

    def to_kernel(self) -> Kernel:
        kernel = self.kernel
        pointers = [Value(f"%p{position}", "ptr") for position in range(len(kernel.pointers))]
        given = [*pointers, *map(self._parameter, kernel.parameters), BEGIN, END]
        kernel.text = lambda name: self.text(name, given)
        return kernel

    def local(self, dtype: str, size: int) -> Tensor:
        """An array on the stack. A whole vector can be loaded at any of its elements."""
        tensor = Tensor(dtype, (index.of(size),))
        self._arrays[tensor] = self.array(stored_element(dtype), size + WIDTH)
        return tensor

    def base(self, tensor: Tensor) -> Value:
        if tensor in self._arrays:
            return self._arrays[tensor]
        self.kernel.buffer(tensor)
        return Value(f"%p{list(self.kernel.pointers).index(self.kernel.context.home(tensor))}", "ptr")

    def _parameter(self, parameter: Parameter) -> Value:
        self.kernel.parameter(parameter)
        return Value(f"%s{list(self.kernel.parameters).index(parameter)}", element_of(parameter.dtype))

    def capture(self, value: Value, dtype: str) -> Node:
        node = fresh("captured", dtype, [self.lanes.lane] * (value.lanes > 1))
        self.known[node] = value
        return node

    def position(self, value: Value, extent: Index | None = None) -> Node:
        self.known[axis := index.axis(extent)] = value
        return axis

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        outside = self.known, self.lanes
        self.known = self.known.new_child()
        yield
        self.known, self.lanes = outside

    @contextlib.contextmanager
    def count(self, start: Node, stop: Node) -> Iterator[Node]:
        if index.sub(stop, start) is index.ONE:
            yield start
            return
        is_short = 0 < (index.static(index.sub(stop, start)) or 0) <= WIDTH and self.lanes.width == 1
        with self.loop(self.value(stop), self.value(start), may_unroll=is_short) as turn, self.scope():
            yield self.position(turn, stop if index.is_uniform(stop) else None)

    @contextlib.contextmanager
    def spanned(self, axes: Sequence[Node], spans: Iterable[Span]) -> Iterator[dict[Node, Node]]:
        """A loop for each axis, from its start to its stop."""
        with contextlib.ExitStack() as loops:
            turns = [loops.enter_context(self.count(*span)) for span in spans]
            yield dict(zip(axes, turns, strict=True))

    @contextlib.contextmanager
    def pieces(self, start: Node, stop: Node, size: int) -> Iterator[Span]:
        """A loop over pieces of this size, and a last one that may be shorter."""
        count = index.div(
            index.add(index.sub(stop, start), size - 1), size
        )  # ceildiv is for the host's sizes.
        with self.count(ZERO, count) as number:
            low = index.add(start, index.mul(number, size))
            yield (
                low,
                stop
                if count is index.ONE
                else self.position(self.value(index.minimum(index.add(low, size), stop))),
            )

    def sweep(self, start: Node, stop: Node, width: int, body: Callable[[Node], None]) -> None:
        """Calls `body` with a vector of positions: once for a loop over whole vectors, and once for the last
        few positions. `width` divides `start`."""
        if width == 1:
            with self.count(start, stop) as position:
                body(position)
            return
        lane, whole = index.axis(width), index.div(stop, width)
        self.known[lane] = constants(range(width), "i64")
        if whole is not ZERO:
            first, last = (self.value(index.div(start, width)), self.value(whole))
            with self.loop(last, first, may_unroll=False) as turn, self.scope():
                self.lanes = Lanes(lane, width)
                body(index.add(index.mul(self.position(turn), width), lane))
        if (left := index.mod(stop, width)) is not ZERO:
            count = self.value(left)
            with self.when(self.binary("icmp ne", count, 0)), self.scope():
                self.lanes = Lanes(lane, width, count)
                body(index.add(index.mul(self.position(self.value(whole)), width), lane))

    def active(self, mask: Node = TRUE) -> Value | None:
        """The lanes that are inside the data and pass the mask, or None for all."""
        lanes, passes = self.lanes, None if mask is TRUE else self.value(mask)
        if lanes.count is None:
            return passes
        inside = self.binary(
            "icmp slt", constants(range(lanes.width), "i32"), self.convert("trunc", lanes.count, "i32")
        )
        return inside if passes is None else self.binary("and", inside, passes)

    def value(self, root: Node) -> Value:
        if root.dtype == INDEX and index.is_uniform(root):
            is_constant = root.op == "const"
            return (
                constant(root.attr, "i64")
                if is_constant
                else self._parameter(Parameter("int64", index.to_expr(root)))
            )
        # A read works out its own offset and mask, as it may need only the first lane's.
        for node in walk(root, skip=_Reads(self.known)):
            if node.dtype != INDEX or not index.is_uniform(node):
                self.known[node] = self._translate(node)
        if root not in self.known:
            self.known[root] = self.decoded(self.bits_at(root.attr, *root.args), root.dtype)
        return self.known[root]

    def _translate(self, node: Node) -> Value:
        if special := getattr(self, f"_{node.op}", None):
            result: Value = special(
                node, *(() if node.op in ("poly", "checked", "nonzero") else map(self.value, node.args))
            )
            return result
        return self.operation(node.op, node.args[0].dtype, *map(self.value, node.args))

    def _const(self, node: Node) -> Value:
        return constant(node.attr, element_of(node.dtype))

    def _argument(self, node: Node) -> Value:
        if node.dtype == "bool":
            return self.binary("icmp ne", self._parameter(Parameter("int64", node.attr)), 0)
        return self._parameter(Parameter(node.dtype, node.attr))

    def _poly(self, node: Node) -> Value:
        """The scalar terms are added first."""
        terms = []
        for monomial, coefficient in node.attr:
            term = self.value(index.mul(coefficient, *(atom for atom in monomial if atom.op == "symbol")))
            for factor in sorted(
                (self.value(a) for a in monomial if a.op != "symbol"), key=lambda v: v.lanes
            ):
                term = self.binary("mul", term, factor)
            terms.append(term)
        total, *rest = sorted(terms, key=lambda term: term.lanes)
        for term in rest:
            total = self.binary("add", total, term)
        return total

    def _div(self, node: Node, value: Value, divisor: Value) -> Value:
        """floor(x / d) is ~(~x / d) for a negative x."""
        sign = 0 if index.is_nonnegative(node.args[0]) else self.binary("ashr", value, 63)
        quotient = self.binary("udiv", self.binary("xor", value, sign), self.intrinsic("smax", divisor, 1))
        return self.binary("xor", quotient, sign)

    def _mod(self, node: Node, value: Value, divisor: Value) -> Value:
        return self.binary("sub", value, self.binary("mul", self._div(node, value, divisor), divisor))

    def _imin(self, node: Node, a: Value, b: Value) -> Value:
        return self.intrinsic("smin" if node.op == "imin" else "smax", a, b)

    _imax = _imin

    def _negative(self, node: Node, value: Value) -> Value:
        test = "icmp slt" if node.op == "negative" else "icmp eq"
        if value.lanes == 1 or not (run := runs.find(node.args[0], self.lanes.lane, self.lanes.width)):
            return self.binary(test, value, 0)
        # The lanes' small steps are tested against one number, in half the registers.
        limit = self.binary("sub", constant(0, "i64"), self.value(run.first))
        limit = self.intrinsic("smin", self.intrinsic("smax", limit, -(2**30)), 2**30)
        return self.binary(test, constants(run.steps, "i32"), self.convert("trunc", limit, "i32"))

    _zero = _negative

    def _select(self, _: Node, condition: Value, yes: Value, no: Value) -> Value:
        return self.select(condition, yes, no)

    def _average(self, node: Node, total: Value, count: Value) -> Value:
        return self.binary("fdiv", total, self.cast(count, INDEX, node.dtype))

    def _cast(self, node: Node, value: Value) -> Value:
        return self.cast(value, node.args[0].dtype, node.dtype)

    def _bitcast(self, node: Node, value: Value) -> Value:
        bits = self.convert("bitcast", self.encoded(value, node.args[0].dtype), stored_element(node.dtype))
        return self.decoded(bits, node.dtype)

    def _fail_if(self, condition: Value, mask: Node, fault: tuple[str, str]) -> None:
        counts = self.active(mask)
        with self.when(
            self.any_of(condition if counts is None else self.binary("and", condition, counts)), True
        ):
            self.leave(1 + _FAULTS.index(fault))

    def _checked(self, node: Node) -> Value:
        position, size = map(self.value, node.args[:2])
        self._fail_if(self.binary("icmp uge", position, size), node.args[2], OUT_OF_BOUNDS)
        return position

    def _nonzero(self, node: Node) -> Value:
        is_zero = self.binary("icmp eq", value := self.value(node.args[0]), 0)
        self._fail_if(is_zero, node.args[1], DIVISION_BY_ZERO)
        return self.select(is_zero, 1, value)

    def bits_at(self, tensor: Tensor, offset: Node, mask: Node = TRUE) -> Value:
        base, element = self.base(tensor), stored_element(tensor.dtype)
        if self.lanes.width == 1 or not offset.varies_with(self.lanes.lane):
            is_needed = None if mask is TRUE else self.any_of(self.active(mask) or constant(1, "i1"))
            return memory.gathered(self, base, element, self.value(offset), is_needed)

        def gathered() -> Value:
            with self.scope():
                return memory.gathered(self, base, element, self.value(offset), self.active(mask))

        def picked(run: runs.Run) -> Value:
            with self.scope():
                return self._picked(tensor, run, mask)

        if run := runs.find(offset, self.lanes.lane, self.lanes.width):
            return self._picked(tensor, run, mask)
        straight, is_straight = runs.unwrapped(offset, self.lanes.lane, self.lanes.width)
        if between := runs.find(straight, self.lanes.lane, self.lanes.width):
            like = Value("zeroinitializer", element, self.lanes.width)
            return memory.either(self, like, self.value(is_straight), lambda: picked(between), gathered)
        return gathered()

    def _picked(self, tensor: Tensor, run: runs.Run, mask: Node) -> Value:
        base, element, start = self.base(tensor), stored_element(tensor.dtype), self.value(run.first)
        if mask is TRUE and (self.lanes.count is None or tensor in self._arrays):
            return memory.picked(self, base, element, start, run.steps)

        def outside() -> Value:
            with self.scope():
                offsets = self.binary("add", start, constants(run.steps, "i64"))
                return memory.gathered_in_a_loop(
                    self, base, element, offsets, self.active(mask) or constant(1, "i1")
                )

        span = self.value(index.mul(index.opaque(tensor.span), index.minimum(tensor.size, 1)))
        return memory.picked_if_inside(self, base, element, start, run.steps, span, outside)

    def bits_of(self, node: Node) -> Value:
        """Encoding rounds a narrow float, and one that is only moved keeps its bits."""
        if node.op == "read":
            return self.bits_at(node.attr, *node.args)
        is_rounding = node.op == "cast" and dtypes.is_narrow_float(node.dtype)
        return self.encoded(self.value(node.args[0] if is_rounding else node), node.dtype)

    def write(self, tensor: Tensor, offset: Node, bits: Value) -> None:
        lanes, base = self.lanes, self.base(tensor)
        if lanes.width == 1:
            self.store(bits, self.address(base, bits.element, self.value(offset)))
            return
        bits, start = self.spread(bits, lanes.width), index.sub(offset, lanes.lane)
        if start.varies_with(lanes.lane):
            offsets = self.spread(self.value(offset), lanes.width)
            memory.scatter(self, bits, base, offsets, lanes.count or constant(lanes.width, "i64"))
        elif lanes.count is None or tensor in self._arrays:
            self.store(bits, self.address(base, bits.element, self.value(start)))
        else:
            memory.store_first(self, bits, self.address(base, bits.element, self.value(start)), lanes.count)

    def finish(self, steps: Iterable[Step], at: Placement) -> None:
        """Stores the steps that are needed later. All are computed first, as one may overwrite an input."""
        stored = [step for step in steps if step.is_stored]
        placed = substitute_all([node for step in stored for node in (step.offset, step.result)], at)
        for step, offset, bits in zip(stored, placed[::2], [*map(self.bits_of, placed[1::2])], strict=True):
            self.write(step.tensor, offset, bits)


class _Reads:
    """For `walk`: the nodes that are known, and all reads."""

    def __init__(self, known: Mapping[Node, Value]) -> None:
        self._known = known

    def __contains__(self, node: object) -> bool:
        return node in self._known or (isinstance(node, Node) and node.op == "read")
