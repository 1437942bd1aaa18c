"""Has a kernel that works in place load from one tensor and store to another, which spares copying the first.

Each step that makes a pointer from an argument gets a twin, which starts from a new argument, and the loads
take the twins. That computes the same if no load follows a store, and if the stores leave no element out,
which coverage.py proves.
"""

import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from . import ttir

_MOVE_POINTERS = ("tt.addptr", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape")
# Control may skip a store, or programs may wait for each other's.
_UPSET_ORDER = re.compile(r"cf\.|tt\.(atomic_|call|elementwise_inline_asm)")


def stores_after_loads(text: ttir.Text, arguments: Collection[str]) -> list[ttir.Line] | None:
    """The stores through some arguments that point into one tensor. None unless those are used only to load
    and then to store, outside any loop or branch."""
    pointers, stores = set(arguments), list[ttir.Line]()
    for line in text.body:
        if _UPSET_ORDER.match(line.name):
            return None
        if pointers.isdisjoint(line.operands):
            continue
        if line.is_nested or not pointers.isdisjoint(line.operands[1:]):
            return None
        if line.name == "tt.store":
            stores.append(line)
        elif line.name in _MOVE_POINTERS and line.result:
            pointers.add(line.result)
        elif line.name != "tt.load" or stores or "isVolatile" in line.text:
            return None
    return stores


def redirect_loads(source: Any, kernel: Any, is_aligned: Mapping[int, bool]) -> None:
    """Changes what Triton compiles a source to. For each argument whose position is in `is_aligned`, it takes
    another, before all the rest, to load from."""
    from triton._C.libtriton import ir

    def make_ir(*args: Any, theirs: Any = source.make_ir) -> Any:
        ttir.inline_helpers(kernel, original := theirs(*args))
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "kernel.ttir"
            file.write_text(_with_twins(ttir.Text(original), is_aligned), encoding="utf-8")
            module = ir.parse_mlir_module(str(file), original.context)
        module.context = original.context
        return module

    source.make_ir = make_ir


def _with_twins(text: ttir.Text, is_aligned: Mapping[int, bool]) -> str:
    twins: dict[str, str] = {}

    def twin_of(name: str) -> str:
        return twins.setdefault(name, f"%old$.{len(twins)}")

    def declared(position: int) -> str:
        name = text.arguments[position]
        kind = text.header.partition(f"{name}: ")[2].partition(">")[0]
        return f"{twin_of(name)}: {kind}>{' {tt.divisibility = 16 : i32}' * is_aligned[position]}, "

    lines = [text.header.replace("(", "(" + "".join(map(declared, is_aligned)), 1)]
    for line in text.body:
        is_redirected = not twins.keys().isdisjoint(line.operands) and line.name != "tt.store"
        if not is_redirected or line.name != "tt.load":
            lines.append(line.text)
        if is_redirected:
            if line.name != "tt.load" and line.result:
                twin_of(line.result)
            lines.append(ttir.VALUE.sub(lambda name: twins.get(name[0], name[0]), line.text))
    return "\n".join([*text.before, *lines, *text.after])
