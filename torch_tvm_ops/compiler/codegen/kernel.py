"""The statements of one kernel. Rules write against this, and it builds a PrimFunc."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.index import Index
from torch_tvm_ops.compiler.ir.kinds import Reduction
from torch_tvm_ops.compiler.ir.node import INDEX, Node, fresh
from torch_tvm_ops.compiler.ir.tensor import Tensor
from torch_tvm_ops.spec import dtypes

from .context import Choice, Context
from .values import Shared, Values, extern, number, storage_dtype, vector_format

THREAD_WORK = 2**17  # instructions, below which waking another of the CPU's threads costs more than it saves


@dataclass(frozen=True)
class Sharing:
    """How the CPU's threads share a kernel."""

    tasks: Node
    grain: Node  # A thread takes at least so many.
    bounds: list[Any]  # the parameters for a thread's first task, and for the one after its last


class Variable:
    """A register that changes, such as an accumulator."""

    def __init__(self, kernel: "Kernel", initial: Node) -> None:
        self._kernel, self._dtype = kernel, initial.dtype
        self._cell = kernel.array(kernel.type_of(initial.dtype), 1)
        self.set(initial)

    def get(self) -> Node:
        return self._kernel.capture(self._cell[0], self._dtype)

    def set(self, value: Node) -> None:
        self._kernel.assign(self._cell, 0, self._kernel.value(value))

    def address(self) -> Any:
        return tirx.address_of(self._cell[0])


class Kernel(Values):
    def __init__(self, context: Context, pattern: str) -> None:
        super().__init__(context)
        self.pattern = pattern
        self.choice = Choice()
        self.original: Kernel | None = None  # of one that only repeats it on other tensors
        self.headers: set[str] = set()  # those of csrc/kernels that it needs besides collectives.cuh
        self.grid = self.block = self.cluster = index.ONE
        self.sharing: Sharing | None = None
        self._threads: list[tuple[Any, int]] = []

    def launch(self, grid: Index, block: Index, max_block: int = 1024) -> tuple[Node, Node]:
        """Sets the launch's size. Returns the block's and the thread's number."""
        self.grid, self.block = index.of(grid), index.of(block)
        max_block = index.static(self.block) or max_block
        numbers = (index.axis(), index.axis(max_block))
        for axis, tag, extent in zip(numbers, ("blockIdx.x", "threadIdx.x"), (1, max_block), strict=True):
            variable = ir.Var(tag.replace(".", "_"), "int32")
            self._threads.append((tirx.IterVar(ir.Range(0, extent), variable, 1, tag), extent))
            self.known[axis] = self.let(tirx.Cast(self.word, variable), "i")
        return numbers

    def share(self, tasks: Index, work: Index) -> Sharing:
        """On the CPU: has torch's threads share so many tasks, of so many instructions each."""
        grain = index.ceildiv(THREAD_WORK, index.maximum(work, 1))
        self.sharing = Sharing(index.of(tasks), grain, [ir.Var("begin", "int64"), ir.Var("end", "int64")])
        return self.sharing

    @property
    def arguments(self) -> list[Any]:
        return [
            *self.pointers.values(),
            *self.parameters.values(),
            *(self.sharing.bounds if self.sharing else ()),
        ]

    def capture(self, value: Any, dtype: str) -> Node:
        """A node for what a TIR expression gives at this point."""
        node = fresh("captured", dtype)
        self.known[node] = self.let(value)
        return node

    def hold(self, value: Node) -> Node:
        """An index that may be negative, computed once and then opaque."""
        return value if index.is_uniform(value) else self.capture(self.value(value), INDEX)

    def position(self, value: Node, extent: Index | None = None) -> Node:
        """The same for an index that is in [0, extent) wherever it is used."""
        if extent is index.ONE or value.op == "const":
            return index.ZERO if extent is index.ONE else value
        axis = index.axis(extent)
        self.known[axis] = self.value(value)
        return axis

    @contextlib.contextmanager
    def _nested(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        outer, self.statements = self.statements, []
        self.known = self.known.new_child()
        yield
        outer.append(wrap(_sequence(self.statements)))
        self.statements, self.known = outer, self.known.parents

    @contextlib.contextmanager
    def loop(self, extent: Node, may_unroll: bool = True) -> Iterator[Node]:
        if extent is index.ONE:
            yield index.ZERO
            return
        with self.count(axis := index.axis(extent), extent, may_unroll):
            yield axis

    @contextlib.contextmanager
    def count(self, axis: Node, turns: Node, may_unroll: bool = True) -> Iterator[None]:
        """A loop in which `axis` goes from 0 up to `turns`, which is worked out before it starts."""
        variable = ir.Var(self.name("i"), self.signed_word)
        start, count = number(0, self.signed_word), self.signed(turns)
        kind, hints = tirx.ForKind.SERIAL, None if may_unroll else {"disable_unroll": True}
        with self._nested(lambda body: tirx.For(variable, start, count, kind, body, annotations=hints)):
            self.known[axis] = tirx.Cast(self.word, variable)
            yield

    @contextlib.contextmanager
    def repeat(self, condition: Node) -> Iterator[None]:
        with self._nested(lambda body: tirx.While(self.value(index.TRUE), body)):
            with self.when(scalar.negation(condition)):
                self.jump(is_break=True)
            yield

    def jump(self, is_break: bool) -> None:
        self.statements.append(tirx.Evaluate(tirx.break_loop() if is_break else tirx.continue_loop()))

    def require(self, condition: Node, message: str) -> None:
        if not self.on_gpu:
            self.fail_if(self.value(scalar.negation(condition)), index.TRUE, "RuntimeError", message)
            return
        with self.when(scalar.negation(condition)):
            self.do("printf", ir.StringImm("%s"), ir.StringImm(re.sub(r"[^\w ,.:<>=+*/()-]", " ", message)))
            self.do("__trap")

    def forget_reads(self) -> None:
        """Memory may have changed, so what was computed from it must be computed again."""
        self._forget("read")

    def keep_packed(self) -> None:
        """Keeps the loaded vectors as they are in memory, and nothing that was computed from their lanes."""
        for node, words in list(self.known.items()):
            if node.op == "vector":
                tensor, width = node.attr
                count = -(-width * dtypes.DTYPES[tensor.dtype].size // 4)
                self.do(f"tto::keep_packed<{count}>", tirx.address_of(words[0]))
        self._forget("lane")

    def _forget(self, op: str) -> None:
        stale: set[Node] = set()
        for scope in reversed(self.known.maps):  # A node comes after its arguments.
            for node in list(scope):
                if node.op == op or not stale.isdisjoint(node.args):
                    stale.add(node)
                    del scope[node]

    def local(self, dtype: str, shape: tuple[Node, ...]) -> Tensor:
        """An array of a fixed size that is the thread's own."""
        tensor = Tensor(dtype, shape)
        self.buffers[tensor] = self.array(storage_dtype(dtype), int(tensor.size.attr))
        return tensor

    def when(self, condition: Node) -> contextlib.AbstractContextManager[None]:
        test = self.value(condition)
        return self._nested(lambda body: tirx.IfThenElse(test, body, None))

    def assign(self, array: Any, position: int, value: Any) -> None:
        self.statements.append(tirx.BufferStore(array, value, [number(position, "int32")]))

    def shared(self, dtype: str, size: int, is_widened: bool = True) -> Tensor:
        tensor = Shared(dtypes.widened(dtype) if is_widened else dtype, (index.of(size),))
        self.buffers[tensor] = self.array(storage_dtype(tensor.dtype), size, "shared")
        return tensor

    def address(self, tensor: Tensor, offset: Node) -> Any:
        return tirx.address_of(self.element(tensor, offset))

    def call(self, name: str, dtype: str, *args: Any) -> Node:
        """A helper from csrc/kernels."""
        return self.capture(self._invocation(name, self.type_of(dtype), args), dtype)

    def do(self, name: str, *args: Any) -> None:
        self.statements.append(tirx.Evaluate(self._invocation(name, "int32", args)))

    def _invocation(self, name: str, dtype: str, args: Sequence[Any]) -> Any:
        return extern(dtype, name, *(self.value(a) if isinstance(a, Node) else a for a in args))

    def write(self, tensor: Tensor, offset: Node, value: Node, mask: Node = index.TRUE) -> None:
        store = tirx.BufferStore(self.buffer(tensor), self.encoded(value), [self.displaced(offset)])
        self.statements.append(
            store if mask is index.TRUE else tirx.IfThenElse(self.value(mask), store, None)
        )

    def combine_into(self, kind: Reduction, tensor: Tensor, offset: Node, value: Node) -> None:
        """Atomically."""
        self.do(f"tto::combine_into<tto::{kind.capitalize()}>", self.address(tensor, offset), value)

    def write_vector(
        self, tensor: Tensor, offset: Node, values: Sequence[Node], mask: Node, window: list[Node]
    ) -> None:
        packs = tensor.dtype in ("float16", "bfloat16")
        registers = self.array("float32" if packs else storage_dtype(tensor.dtype), len(values))
        for lane, value in enumerate(values):
            self.assign(registers, lane, self.unrounded(value) if packs else self.encoded(value))
        helper = f"store<{vector_format(tensor.dtype)}, {len(values)}, {len(window) // 2}>"
        self.move_vector(helper, registers, tensor, offset, mask, window)

    def function(self, name: str) -> Any:
        declarations = [tirx.DeclBuffer(self.buffers[t], data=p) for t, p in self.pointers.items()]
        parameters = self.arguments
        attributes = {"global_symbol": name, "tirx.noalias": True}
        if not self.on_gpu:
            body = _sequence([*declarations, *self.statements, tirx.Return(number(0, "int32"))])
            return tirx.PrimFunc(parameters, body, ir.PrimType("int32")).with_attr(attributes)
        body = _sequence([*declarations, *self.statements])
        for thread, extent in reversed(self._threads):
            body = tirx.AttrStmt(thread, "thread_extent", number(extent, "int32"), body)
        launch = {"calling_conv": ir.CallingConv.DEVICE_KERNEL_LAUNCH, "tirx.is_global_func": True}
        return tirx.PrimFunc(parameters, body).with_attr(attributes | launch)


@dataclass(frozen=True)
class OwnKernels:
    """The target of a Call that brings its kernels with it."""

    schedule: Callable[[Context], list[Kernel]]

    def __call__(self, context: Context) -> list[Kernel]:
        return self.schedule(context)


@dataclass(frozen=True)
class OwnLaunch:
    """The target of a Call that launches a user's kernel. `emit` is given the address of the tensor under
    each argument."""

    emit: Callable[[Program, list[str]], None]

    def __call__(self, program: Program, addresses: list[str]) -> None:
        self.emit(program, addresses)


def _sequence(statements: list[Any]) -> Any:
    if len(statements) < 2:
        return statements[0] if statements else tirx.Evaluate(number(0, "int32"))
    return tirx.SeqStmt(statements)
