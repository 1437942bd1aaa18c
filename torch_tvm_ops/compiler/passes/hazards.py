"""Finds where a graph would read memory that it has already overwritten in place."""

from collections.abc import Sequence, Set

from torch_tvm_ops.compiler.ir.node import Node, find
from torch_tvm_ops.compiler.ir.tensor import Input, Overwritten, Result, Scatter, Tensor

from .fusion import Group, Step
from .inlining import Stored


class InPlaceHazard(Exception):
    """The graph reads these tensors where they may already have been overwritten."""

    def __init__(self, names: Set[str]) -> None:
        self.names = names


def check(items: Sequence[Group | Tensor], stored: Stored, homes: dict[Tensor, Tensor]) -> None:
    if names := _of_arguments(items, stored, homes) | _of_launches(items, stored):
        raise InPlaceHazard(names)


def _reads_its_own(reader: Step, writer: Step, read: Node) -> bool:
    """Whether the thread that uses the value is the one that overwrites it. All of a row's threads take part
    in its reductions and elements, but only one in its "row" steps."""
    roles = ("row",) if writer.role == "row" else ("element", "scan", "reduce", "column")
    is_own = writer.role in ("row", "element", "scan") and reader.role in roles
    return is_own and read.args[0] is read.attr.offset(writer.indices)


def _of_arguments(items: Sequence[Group | Tensor], stored: Stored, homes: dict[Tensor, Tensor]) -> set[str]:
    """`homes` has the argument that each result overwrites. The kernel that overwrites one may read it
    only at the element that it writes (`x[i] = x[i] + 1`, not `x[i - 1]`), and no later one at all."""
    overwritten: set[Tensor] = set()
    unsafe: set[Tensor] = set()
    for item in items:
        if isinstance(item, Group):
            reads = item.reads()
            written = {homes[s.tensor]: s for s in item.steps if s.tensor in homes}
            is_safe = all(
                _reads_its_own(step, written[read.attr], read)
                for step in item.steps
                for read in find("read", step.value)
                if read.attr in written
            )
            is_safe &= not any(
                s.tensor in homes and homes[s.tensor].size is not s.tensor.size for s in item.steps
            )
        else:
            definition = stored.definitions.get(item)
            reads = find("read", *definition.expressions()) if definition else []
            written = dict.fromkeys([homes[item]] if item in homes else [])  # type: ignore[assignment]
            is_safe = not written or (isinstance(item, Scatter) and item.base is homes[item])
            is_safe &= written.keys().isdisjoint(read.attr for read in reads)
        sources = {read.attr for read in reads} | ({item.base} if isinstance(item, Scatter) else set())
        sources |= set(stored.sources(item)) if isinstance(item, Result) else set()
        unsafe |= (sources & overwritten) | (set() if is_safe else written.keys())
        # A result that lives in a strided argument is not at the offsets that its readers use.
        unsafe |= {homes[s] for s in sources if getattr(homes.get(s), "strides", None)}
        overwritten |= written.keys()
    return {tensor.name for tensor in unsafe if isinstance(tensor, Input)}


def _of_launches(items: Sequence[Group | Tensor], stored: Stored) -> set[str]:
    """What a call overwrites must be none of its other arguments, and of no use to anything after it."""
    unsafe, needed = set(), set(stored.operands)
    results = [item for item in items if isinstance(item, Result)]
    firsts = {result.call: result for result in reversed(results)}
    if not any(isinstance(result, Overwritten) for call in firsts for result in call.results):
        return set()
    for item in reversed(items):
        if isinstance(item, Group):
            needed |= {read.attr for read in item.reads()}
        elif not isinstance(item, Result):
            needed |= set(stored.sources(item))
        elif firsts[item.call] is item:
            given = stored.sources(item)
            changed = [result for result in item.call.results if isinstance(result, Overwritten)]
            unsafe |= {new.label for new in changed if new.old in needed or given.count(new.old) > 1}
            needed |= set(given)
    return unsafe
