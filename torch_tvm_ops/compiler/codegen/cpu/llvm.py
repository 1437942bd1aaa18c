"""One function in LLVM's text. Variables live in memory, from which LLVM's first pass lifts them."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_BYTES = {"i1": 1, "half": 2, "float": 4, "double": 8, "ptr": 8}
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def size_of(element: str) -> int:
    return _BYTES.get(element) or int(element[1:]) // 8


@dataclass(frozen=True)
class Value:
    text: str
    element: str  # its lanes' type, such as "float" or "i32"
    lanes: int = 1

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    @property
    def suffix(self) -> str:
        """As in an intrinsic's name."""
        return f"v{self.lanes}" * (self.lanes > 1) + _SUFFIXES.get(self.element, self.element)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


Operand = Value | int | float  # A number takes the type of the other operands.


def constant(number: int | float, element: str) -> Value:
    if element in ("float", "double"):  # Both are written as the bits of a double.
        exact = struct.unpack("f", struct.pack("f", number))[0] if element == "float" else float(number)
        return Value("0x" + struct.pack(">d", exact).hex().upper(), element)
    half = 2 ** (int(element[1:]) - 1)
    return Value(str(int(number) if element == "i1" else (int(number) + half) % (2 * half) - half), element)


def constants(numbers: Sequence[int], element: str) -> Value:
    return Value(f"<{', '.join(str(constant(n, element)) for n in numbers)}>", element, len(numbers))


class Function:
    def __init__(self) -> None:
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._count = 0

    def text(self, name: str, parameters: Sequence[Value]) -> str:
        # With probes, a frame that is too large for its thread's stack cannot step over the guard page.
        header = f'define i32 @{name}({", ".join(map(str, parameters))}) "probe-stack"="inline-asm" {{'
        return "\n".join(
            [*self._declarations.values(), header, *self._entry, *self._lines, "ret i32 0", "}\n"]
        )

    def _name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def emit(self, instruction: str, element: str, lanes: int = 1) -> Value:
        self._lines.append(f"{(name := self._name('%v'))} = {instruction}")
        return Value(name, element, lanes)

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def spread(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.text.startswith("%"):
            return Value(f"splat ({value})", value.element, lanes)
        empty = Value("poison", value.element, lanes)
        return self.shuffle(self.insert(empty, value, 0), [0] * lanes)

    def alike(self, *operands: Operand) -> list[Value]:
        """As values with equally many lanes."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        lanes, element = max(value.lanes for value in values), values[-1].element
        return [self.spread(x if isinstance(x, Value) else constant(x, element), lanes) for x in operands]

    def binary(self, instruction: str, first: Operand, second: Operand) -> Value:
        """Also a comparison, such as "fcmp olt"."""
        a, b = self.alike(first, second)
        return self.emit(f"{instruction} {a}, {b.text}", "i1" if "cmp" in instruction else a.element, a.lanes)

    def select(self, condition: Value, yes: Operand, no: Operand) -> Value:
        a, b = (self.spread(x, max(x.lanes, condition.lanes)) for x in self.alike(yes, no))
        return self.emit(f"select {condition}, {a}, {b}", a.element, a.lanes)

    def convert(self, instruction: str, value: Value, element: str) -> Value:
        if value.element == element:
            return value
        return self.emit(
            f"{instruction} {value} to {vector_type(element, value.lanes)}", element, value.lanes
        )

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        first, *_ = values = self.alike(*operands)
        call = f"call {first.type} @llvm.{name}.{first.suffix}({', '.join(map(str, values))})"
        return self.emit(call, first.element, first.lanes)

    def call(self, name: str, element: str, *operands: Value) -> Value:
        """A C function of numbers, for each lane in turn."""
        values = self.alike(*operands)
        widened = [f"{x.element}{' zeroext' * (x.element in ('i8', 'i16'))}" for x in values]
        self._declarations[name] = (
            f"declare {element} @{name}({', '.join(widened)}) nounwind willreturn memory(none)"
        )

        def one(arguments: Sequence[Value]) -> Value:
            given = ", ".join(f"{kind} {x.text}" for kind, x in zip(widened, arguments, strict=True))
            return self.emit(f"call {element} @{name}({given})", element)

        if (lanes := values[0].lanes) == 1:
            return one(values)
        results, arrays = self.array(element, lanes), [*map(self.spilled, values)]
        with self.loop(constant(lanes, "i64"), may_unroll=False) as lane:
            given = [
                self.load(self.address(a, x.element, lane), x.element)
                for a, x in zip(arrays, values, strict=True)
            ]
            self.store(one(given), self.address(results, element, lane))
        return self.load(results, element, lanes)

    def insert(self, vector: Value, value: Value, lane: int) -> Value:
        return self.emit(f"insertelement {vector}, {value}, i32 {lane}", vector.element, vector.lanes)

    def shuffle(self, first: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
        """The lanes of `second` are numbered on from those of `first`."""
        if len(lanes) == 1:
            return self.emit(f"extractelement {first}, i32 {lanes[0]}", first.element)
        other = second or Value("poison", first.element, first.lanes)
        return self.emit(
            f"shufflevector {first}, {other}, {constants(lanes, 'i32')}", first.element, len(lanes)
        )

    def any_of(self, flags: Value) -> Value:
        return (
            flags
            if flags.lanes == 1
            else self.emit(f"call i1 @llvm.vector.reduce.or.{flags.suffix}({flags})", "i1")
        )

    def array(self, element: str, size: int) -> Value:
        """On the stack."""
        self._entry.append(f"{(name := self._name('%a'))} = alloca [{size} x {element}], align 64")
        return Value(name, "ptr")

    def spilled(self, value: Value) -> Value:
        self.store(value, array := self.array(value.element, value.lanes))
        return array

    def address(self, base: Value, element: str, offset: Value) -> Value:
        return self.emit(f"getelementptr {element}, {base}, {offset}", "ptr", offset.lanes)

    def load(self, address: Value, element: str, lanes: int = 1) -> Value:
        return self.emit(
            f"load {vector_type(element, lanes)}, {address}, align {size_of(element)}", element, lanes
        )

    def store(self, value: Value, address: Value) -> None:
        self.do(f"store {value}, {address}, align {size_of(value.element)}")

    @contextlib.contextmanager
    def when(self, condition: Value, is_rare: bool = False) -> Iterator[None]:
        if is_rare:
            condition = self.emit(f"call i1 @llvm.expect.i1({condition}, i1 0)", "i1")
        inside, after = self._name("then"), self._name("after")
        self.do(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    def leave(self, status: int) -> None:
        self.do(f"ret i32 {status}\n{self._name('unreached')}:")

    @contextlib.contextmanager
    def loop(self, stop: Value, start: Value | None = None, may_unroll: bool = True) -> Iterator[Value]:
        counter = Variable(self, start or constant(0, "i64"))
        test, inside, after = map(self._name, ("test", "turn", "after"))
        self.do(f"br label %{test}\n{test}:")
        goes_on = self.binary("icmp slt", turn := counter.get(), stop)
        self.do(f"br {goes_on}, label %{inside}, label %{after}\n{inside}:")
        yield turn
        counter.set(self.binary("add nsw", turn, 1))
        # Left to itself, LLVM would spend most of a build on copies of loops that are vectorised already.
        hints = f'!{self._count} = distinct !{{!{self._count}, !{{!"llvm.loop.disable_nonforced"}}}}'
        self._declarations |= {} if may_unroll else {hints: hints}
        self.do(f"br label %{test}{'' if may_unroll else f', !llvm.loop !{self._count}'}\n{after}:")


class Variable:
    def __init__(self, function: Function, initial: Value) -> None:
        self._function, self._like = function, initial
        self._address = function.spilled(initial)

    def get(self) -> Value:
        return self._function.load(self._address, self._like.element, self._like.lanes)

    def set(self, value: Value) -> None:
        self._function.store(self._function.spread(value, self._like.lanes), self._address)
