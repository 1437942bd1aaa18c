"""Has a kernel that works in place load from one tensor and store to another, which spares copying the first.

That computes the same if no load follows a store, and if the stores leave no element out, which coverage.py
proves. Each step that moves the kernel's pointer gets a twin that works out its offset, in 32 bits. A load
then goes to this place in the other tensor, which may lie in another order:

    offset + sum(offset // run * jump for each of some runs and jumps)

After every `run` elements it skips `jump` more. For rows of 32 that lie 48 apart, those are 32 and 16.
"""

import itertools
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from . import ttir

_POINTER = re.compile(r"!tt\.ptr<[^<>]*>")
_MULTIPLE_OF_16 = " {tt.divisibility = 16 : i32}"
_MOVE_POINTERS = ("tt.addptr", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape")
_UPSET_ORDER = re.compile(r"cf\.|scf\.while|tt\.(atomic_|call|elementwise_inline_asm)")


def _may_upset_order(line: ttir.Line) -> bool:
    """Whether control may skip a store here, or programs may wait for each other's stores."""
    return bool(_UPSET_ORDER.match(line.name)) or "isVolatile" in line.text or "pure = false" in line.text


def stores_after_loads(text: ttir.Text, arguments: Collection[str]) -> list[ttir.Line] | None:
    """The stores through some arguments that point into one tensor. None unless those are used only to load
    and then to store, outside any loop or branch, and nothing else in the kernel may upset that order."""
    pointers, stores = set(arguments), list[ttir.Line]()
    for line in text.body:
        if _may_upset_order(line):
            return None
        if pointers.isdisjoint(line.operands):
            continue
        if line.is_nested or not pointers.isdisjoint(line.operands[1:]):
            return None
        if line.name == "tt.store":
            stores.append(line)
        elif line.name in _MOVE_POINTERS and line.result:
            pointers.add(line.result)
        elif line.name != "tt.load" or stores:
            return None
    return stores


def redirect_loads(source: Any, kernel: Any, redirected: Mapping[int, tuple[bool, int]]) -> None:
    """Changes what Triton compiles a source to. For each argument whose position is `redirected`, it takes
    first a pointer to load from, and then runs and jumps, which are multiples of 16. The mapping tells
    whether that pointer is aligned, and how many jumps there are."""
    from triton._C.libtriton import ir

    def make_ir(*args: Any, theirs: Any = source.make_ir) -> Any:
        ttir.inline_helpers(kernel, unchanged := theirs(*args))
        text = ttir.Text(unchanged)
        for position, (is_aligned, num_jumps) in reversed(list(redirected.items())):
            _Redirection(text, text.arguments[position], is_aligned, num_jumps).apply()
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder) / "kernel.ttir").write_text(str(text), encoding="utf-8")
            module = ir.parse_mlir_module(str(file), unchanged.context)
        module.context = unchanged.context
        return module

    source.make_ir = make_ir


class _Redirection:
    """Of the loads through one argument."""

    def __init__(self, text: ttir.Text, argument: str, is_aligned: bool, num_jumps: int) -> None:
        self._text, self._argument, self._is_aligned = text, argument, is_aligned
        self._names = (f"{argument}$old.{count}" for count in itertools.count())
        self._original = next(self._names)
        self._original_type = text.header.partition(f"{argument}: ")[2].partition(">")[0] + ">"
        self._jumps = [(next(self._names), next(self._names)) for _ in range(num_jumps)]
        self._body: list[ttir.Line] = []

    def apply(self) -> None:
        added = [f"{self._original}: {self._original_type}{_MULTIPLE_OF_16 * self._is_aligned}"]
        added += [f"{name}: i32{_MULTIPLE_OF_16}" for pair in self._jumps for name in pair]
        self._text.header = self._text.header.replace("(", f"({', '.join(added)}, ", 1)
        offsets = {self._argument: self._emit("arith.constant 0 : i32")}
        for line in self._text.body:
            if (offset := offsets.get(next(iter(line.operands), ""))) and line.name == "tt.load":
                address = self._address(offset, line.types)
                line = ttir.line_of(line.text.replace(f"tt.load {line.operands[0]}", f"tt.load {address}"))
            elif offset and line.result:
                offsets[line.result] = self._moved(offset, line)
            self._body.append(line)
        self._text.body = self._body

    def _emit(self, operation: str) -> str:
        self._body.append(ttir.line_of(f"    {(result := next(self._names))} = {operation}"))
        return result

    def _moved(self, offset: str, line: ttir.Line) -> str:
        """The twin of a line that makes a pointer."""
        if line.name != "tt.addptr":
            operation = line.text.partition(" = ")[2].replace(line.operands[0], offset, 1)
            return self._emit(_POINTER.sub("i32", operation))
        pointers, _, given = line.types.rpartition(", ")
        step, integers = line.operands[1], _POINTER.sub("i32", pointers)
        if given != integers:
            step = self._emit(
                f"arith.{'trunci' if 'i64' in given else 'extsi'} {step} : {given} to {integers}"
            )
        return self._emit(f"arith.addi {offset}, {step} : {integers}")

    def _address(self, offset: str, pointers: str) -> str:
        integers, place = _POINTER.sub("i32", pointers), offset

        def spread(name: str, scalar: str, whole: str) -> str:
            return name if scalar == whole else self._emit(f"tt.splat {name} : {scalar} -> {whole}")

        for run, jump in self._jumps:
            runs = self._emit(f"arith.divui {offset}, {spread(run, 'i32', integers)} : {integers}")
            jumps = self._emit(f"arith.muli {runs}, {spread(jump, 'i32', integers)} : {integers}")
            place = self._emit(f"arith.addi {place}, {jumps} : {integers}")
        start = spread(self._original, self._original_type, pointers)
        return self._emit(f"tt.addptr {start}, {place} : {pointers}, {integers}")
