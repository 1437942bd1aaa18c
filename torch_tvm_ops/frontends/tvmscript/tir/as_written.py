"""Kernels that run a function's statements in the order written, for when no graph can express it.

Each outermost nest is a kernel. The GPU has a thread for each turn of the loops that are proved
independent, and the CPU's threads share those turns. The expressions are the graph's own, so the arithmetic,
and the checks of indices and divisors, are the same as in a scheduled kernel.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch_tvm_ops.compiler.codegen.context import Context, Temporary
from torch_tvm_ops.compiler.codegen.kernel import Kernel
from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.index import ONE, ZERO
from torch_tvm_ops.compiler.ir.node import INDEX, Node, find, rewrite
from torch_tvm_ops.compiler.ir.tensor import Tensor
from torch_tvm_ops.compiler.passes.inlining import read
from torch_tvm_ops.spec.dtypes import DTYPES

from . import pace, staging, starts
from .arguments import Applied
from .assumptions import Assumptions, on_host
from .dependence import Dependence
from .expressions import is_position
from .statements import (
    Access,
    Array,
    Assertion,
    Branch,
    Jump,
    Loop,
    Statement,
    While,
    descendants,
    loads_in,
)

THREADS = 128
MAX_LOCAL_BYTES = 4096  # A thread's larger arrays are slices of a temporary.


@dataclass
class _Nest:
    """The work of one kernel: `body`, in each turn of `parallel`, if the `guards` hold."""

    guards: tuple[Node, ...]
    parallel: list[Node]
    body: list[Statement]

    def arrays(self) -> set[Array]:
        stores = [part for part in descendants(self.body) if isinstance(part, Access)]
        loads = [*find("load", *self.guards), *loads_in(self.body)]
        return {load.attr for load in loads} | {store.array for store in stores}


@dataclass(frozen=True)
class _Home:
    """Where an array lives. Its copies for the turns of `threads` are interleaved, so accesses coalesce."""

    tensor: Tensor
    threads: tuple[Node, ...] = ()

    def offset(self, indices: Sequence[Node]) -> Node:
        return self.tensor.offset([*indices, *self.threads])


def schedule(
    context: Context, applied: Applied, tensors: Sequence[Tensor | Node], may_refuse: bool
) -> list[Kernel]:
    """`tensors` holds the memory, or the value, of each of the function's parameters."""
    dependence, case = applied.dependence, context.case
    found = dependence.found
    for array in found.arrays.values():
        dependence.privatize(array)
    for store in found.stores:
        if start := starts.start_of(store, dependence, applied.blank):
            _add_start(found.body, store, start)
    body = found.body
    nests = _merged(list(_nests(body, (), dependence)))
    for nest in nests if case.target.is_cuda else ():
        inside = {part.axis for part in descendants(nest.body) if isinstance(part, Loop | While)}
        context.warnings += pace.review(dependence, case, inside, nest.parallel, may_refuse)
    homes = {a: _Home(t) for a, t in zip(applied.arrays, tensors, strict=True) if a and isinstance(t, Tensor)}
    used = [nest.arrays() for nest in nests]
    for array in {array for arrays in used for array in arrays} - homes.keys():
        users = [nest for nest, arrays in zip(nests, used, strict=True) if array in arrays]
        threads = tuple(loop for loop in array.private if any(loop in nest.parallel for nest in users))
        is_small = (index.static(array.size) or MAX_LOCAL_BYTES + 1) * DTYPES[
            array.dtype
        ].size <= MAX_LOCAL_BYTES
        if not (is_small and len(users) == 1 and set(users[0].parallel) <= set(threads)):
            threads = dependence.needing_copies(array, threads)
            homes[array] = _Home(
                Temporary(array.dtype, (*array.shape, *(t.args[0] for t in threads))), threads
            )
    return [
        _Writer(context, homes, arrays).kernel_for(nest, found.jumped)
        for nest, arrays in zip(nests, used, strict=True)
    ]


def _add_start(body: list[Statement], store: Access, start: Access) -> None:
    """Puts a reduction's start in a nest of its own, ahead of the loops that the store lies in."""
    nest: list[Statement] = [Branch(scalar.all_of(*start.conditions), [start])]
    depth = max((store.loops.index(loop) + 1 for loop in store.array.private), default=0)
    for loop in reversed([loop for loop in store.loops[depth:] if loop in start.loops]):
        nest = [Loop(loop, loop.args[0], nest)]
    parents = (part.body for part in descendants(body) if isinstance(part, Loop | While | Branch))
    for statements in (body, *parents):
        for position, part in enumerate(statements):
            if isinstance(part, Loop) and part.axis is store.loops[depth] and store in descendants([part]):
                statements.insert(position, Branch(starts.is_needed(store), nest))
                return


def _nests(statements: list[Statement], guards: tuple[Node, ...], dependence: Dependence) -> Iterator[_Nest]:
    for statement in statements:
        if isinstance(statement, Branch):  # Nothing inside changes its test: see `_Reader._held`.
            yield from _nests(statement.body, (*guards, statement.test), dependence)
            continue
        loops: list[Loop] = []
        body: list[Statement] = [statement]
        while len(body) == 1 and isinstance(loop := body[0], Loop) and loop.axis.args:
            loops.append(loop)
            body = loop.body
        parallel = dependence.parallel([loop.axis for loop in loops])
        if loops and loops[-1].axis in parallel and loops[-1].axis in dependence.found.continued:
            body = [Loop(index.axis(ONE), ONE, body)]  # for its `continue` to leave
        for loop in reversed(loops):
            body = body if loop.axis in parallel else [replace(loop, body=body)]
        if not any(loop.turns is ZERO for loop in loops):
            yield _Nest(guards, parallel, body)


def _merged(nests: list[_Nest]) -> list[_Nest]:
    """Neighbours that have one thread share a kernel."""
    merged: list[_Nest] = []
    for nest in nests:
        if merged and not merged[-1].parallel and not nest.parallel:
            nest = _Nest((), [], [*_guarded(merged.pop()), *_guarded(nest)])
        merged.append(nest)
    return merged


def _guarded(nest: _Nest) -> list[Statement]:
    body = nest.body
    for guard in reversed(nest.guards):
        body = [Branch(guard, body)]
    return body


def _work(statements: list[Statement]) -> Node:
    """A guess at their instructions. A loop whose length is not a size counts for a few turns."""

    def of(part: Statement) -> Node:
        if isinstance(part, Branch):
            return _work(part.body)
        if isinstance(part, Loop) and part.axis.args:
            return index.mul(index.extent(part.axis), _work(part.body))
        return index.mul(8, _work(part.body) if isinstance(part, Loop | While) else 1)

    return index.add(*map(of, statements))


class _Writer:
    def __init__(self, context: Context, homes: dict[Array, _Home], arrays: set[Array]) -> None:
        self._kernel = Kernel(context, "function")
        self._assumptions = Assumptions(context.case, only_for_speed=True)
        self._homes: dict[Array, _Home | staging.Tile] = dict(homes)
        self._memory = {array: home.tensor for array, home in homes.items() if array.is_parameter}
        self._locals = sorted(arrays - homes.keys(), key=lambda array: array.serial)
        # What is known where the writer stands, which may spare an index its check.
        self._conditions: list[Node] = []
        self._loops: list[Node] = []

    def kernel_for(self, nest: _Nest, jumped: set[Node]) -> Kernel:
        kernel, body = self._kernel, _guarded(nest)
        for array in self._locals:
            self._homes[array] = _Home(kernel.local(array.dtype, array.shape))
        self._loops = list(nest.parallel)
        if not kernel.on_gpu:
            self._on_threads(nest.parallel, body)
            return kernel
        loops = (part for part in body if isinstance(part, Loop) and part.axis not in jumped)
        staged = staging.plan(kernel.context, loops, nest.parallel, self._memory)
        for serial in (part for part in body if isinstance(part, Loop)):
            direct = {array: t for array, t in self._memory.items() if array not in staged.get(serial, ())}
            pace.review_reads(kernel.context, serial, nest.parallel, direct)
        extents = [loop.args[0] for loop in nest.parallel]
        size, threads = index.product(extents), THREADS if nest.parallel and not staged else staging.WARP
        switches = (index.symbol(test) for test in map(on_host, nest.guards) if test is not None)
        block, thread = kernel.launch(index.mul(index.ceildiv(size, threads), *switches), threads)
        left = index.sub(size, first := index.mul(block, threads))
        turns = index.unflatten(kernel.position(index.add(first, thread), size), extents)
        kernel.known.update(zip(nest.parallel, map(kernel.value, turns), strict=True))
        for arrays, statements in itertools.groupby(body, key=staged.get):
            if arrays is None:
                self._enter(kernel.when(index.less(thread, left)), list(statements))
                continue
            for loop in statements:
                assert isinstance(loop, Loop)
                with staging.in_runs(kernel, loop.axis, arrays, thread, left) as tiles:
                    outside, self._homes = self._homes, self._homes | tiles
                    self._enter(contextlib.nullcontext(), loop.body, loops=[loop.axis])
                    self._homes = outside
        return kernel

    def _on_threads(self, parallel: list[Node], body: list[Statement]) -> None:
        """The CPU's threads share the turns of the independent loops."""
        if not parallel:
            self._write(body)
            return
        kernel, extents = self._kernel, [loop.args[0] for loop in parallel]
        sharing = kernel.share(size := index.product(extents), _work(body))
        begin, end = (kernel.capture(bound, INDEX) for bound in sharing.bounds)
        with kernel.loop(index.sub(end, begin)) as turn:
            turns = index.unflatten(kernel.position(index.add(begin, turn), size), extents)
            kernel.known.update(zip(parallel, map(kernel.value, turns), strict=True))
            self._write(body)

    def _write(self, statements: list[Statement]) -> None:
        kernel = self._kernel
        for statement in statements:
            kernel.forget_reads()
            match statement:
                case Access():
                    self._store(statement)
                case Jump():
                    kernel.jump(statement.is_break)
                case Assertion():
                    kernel.require(self._placed(statement.test), statement.message)
                case Branch():
                    self._enter(kernel.when(self._placed(statement.test)), statement.body, [statement.test])
                case While():
                    self._enter(kernel.repeat(self._placed(statement.test)), statement.body)
                case Loop():
                    axis, turns = statement.axis, scalar.cast(statement.turns, INDEX)
                    known = [index.less(axis, turns)] if is_position(turns) and not axis.args else []
                    self._enter(kernel.count(axis, self._placed(turns)), statement.body, known, [axis])

    def _enter(
        self,
        scope: contextlib.AbstractContextManager[None],
        body: list[Statement],
        conditions: Sequence[Node] = (),
        loops: Sequence[Node] = (),
    ) -> None:
        outside = self._conditions, self._loops
        self._conditions, self._loops = [*self._conditions, *conditions], [*self._loops, *loops]
        with scope:
            self._write(body)
        self._conditions, self._loops = outside

    def _store(self, store: Access) -> None:
        assert store.indices is not None and store.value is not None
        place = self._placed(store.array[store.indices])
        self._kernel.write(place.attr, place.args[0], self._placed(store.value))

    def _placed(self, value: Node) -> Node:
        """`value`, with each load checked and turned into a read of the array's home."""

        def place(node: Node) -> Node | None:
            if node.op != "load":
                return None
            *indices, mask = self._assumptions.checked(node, self._conditions, self._loops).args
            return read(self._homes[node.attr].tensor, self._homes[node.attr].offset(indices), mask)

        return rewrite(value, place)
