"""What is known, and what is demanded, of the sizes that meet in a graph.

Sizes are symbolic, so an operator that needs two to be equal cannot just compare them. It says so here,
which adds a condition to the graph, and every call is checked against that.
"""

from collections.abc import Sequence

from torch_tvm_ops.compiler.ir import index, shaping
from torch_tvm_ops.compiler.ir.index import ONE
from torch_tvm_ops.compiler.ir.landmarks import Landmarks
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.tensor import Call, Graph, Result, Tensor, compute
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.expr import Expr
from torch_tvm_ops.spec.expr import is_measured as is_measured


class Unsupported(Exception):
    """An operator cannot be lowered as it is used. The message says why."""


class Sizes:
    """`case` is the call being built for, or None while a signature is being inferred for all calls."""

    def __init__(self, graph: Graph, case: Case | None, landmarks: Landmarks | None = None) -> None:
        self.graph, self.case = graph, case
        self.landmarks = landmarks or Landmarks()
        self.operator = ""  # the one being lowered, as its frontend names it in messages
        self.equal: list[tuple[Node, Node]] = []  # pairs that are demanded, or found, to be equal
        self._met: dict[Node, set[Expr]] = {}  # the sizes that each result of `_meet` is the broadcast of

    @property
    def gpu_case(self) -> Case | None:
        """For an operator that has a faster form on the GPU, at some sizes."""
        return self.case if self.case and self.case.target.is_cuda else None

    def require(self, op: str, a: index.Index, b: index.Index, what: str) -> None:
        self.require_that(expr.apply(op, *(index.to_expr(index.of(n)) for n in (a, b))), what)

    def require_that(self, condition: Expr, what: str) -> None:
        if condition == 0 and self.case is None:
            raise Unsupported(what)
        if condition != 1:
            self.graph.conditions.append((condition, f"in {self.operator}, {what}"))

    def same(self, a: Node, b: Node, what: str = "two sizes must be equal") -> Node:
        """Demands that two sizes be equal, and gives the better known."""
        if a is not b:
            self.require("==", a, b, what)
            self.equal.append((a, b))
        return b if b.op == "const" else a

    def conform(
        self, tensor: Tensor, shape: Sequence[Node], what: str = "two shapes must be equal"
    ) -> Tensor:
        """Demands that a tensor have a shape, and gives it with those very sizes."""
        if len(tensor.shape) != len(shape):
            raise Unsupported(f"{what}, but they have {len(tensor.shape)} and {len(shape)} dimensions")
        for own, wanted in zip(tensor.shape, shape, strict=True):
            self.same(own, wanted, what)
        return tensor if tensor.shape == tuple(shape) else compute(shape, lambda at: tensor[at])

    def extent(self, size: Node) -> Node:
        """`size`, which may come from a scalar argument, as a size."""
        if not index.is_uniform(size):
            raise Unsupported("a size is not a function of the arguments' sizes")
        if index.is_nonnegative(size):
            return size
        self.require(">=", size, 0, "a size must not be negative")
        return size if len(index.terms(size)) > 1 else index.symbol(index.to_expr(size))

    def measure(self, call: Call, signed: bool = False) -> Node:
        """A size that is known once `call` has run. Pass a result that has it to `measured`."""
        size = index.symbol(f"{expr.MEASURED}{len(self.graph.measures)}", signed)
        call.defines.append(size)
        return size

    def measured(self, result: Result) -> Result:
        self.graph.measures.append(result)
        return result

    def numbers(self, tensor: Tensor) -> list[Node]:
        """The elements of a short integer tensor, copied to the host."""
        if (count := index.static(tensor.size)) is None:
            raise Unsupported("a tensor of sizes must have a fixed length")
        values = []
        for position in range(count):
            element = shaping.reshape(tensor, [count])[[position]]
            call = Call("aten::_local_scalar_dense", [compute((), lambda _: element)])  # noqa: B023
            values.append(self.measure(call, signed=True))
            self.measured(call.returns("int64", values[-1:])).is_number = True
        return values

    def broadcast(self, *tensors: Tensor) -> list[Tensor]:
        shape: list[Node] = []
        for tensor in tensors:
            shape = [ONE] * (len(tensor.shape) - len(shape)) + shape
            for position, size in enumerate(tensor.shape, len(shape) - len(tensor.shape)):
                shape[position] = self._meet(shape[position], size)
        return [self.expand(tensor, shape) for tensor in tensors]

    def broadcast_shapes(self, *shapes: Sequence[Node]) -> tuple[Node, ...]:
        return self.broadcast(*(shaping.full(shape, 0, "bool") for shape in shapes))[0].shape

    def _is_equal(self, a: Node, b: Node) -> bool:
        if a is b or (a, b) in self.equal or (b, a) in self.equal:
            return True
        if self.case is not None and self.case.holds(expr.apply("==", index.to_expr(a), index.to_expr(b))):
            self.equal.append((a, b))
            return True
        return False

    def _meet(self, a: Node, b: Node) -> Node:
        """The size that two broadcast to. Of two unrelated symbols either may be 1: then it is the larger,
        unless one is 0, which max(a, b) * min(a, b, 1) says without a branch."""
        if a is ONE or b is ONE or self._is_equal(a, b):
            return b if a is ONE or (b.op == "const" and b is not ONE) else a
        if "const" in (a.op, b.op):
            return a if a.op == "const" else b
        # Each size is named once, however often it is met, or a chain of layers would double the formula.
        met = self._met.get(a, {index.to_expr(a)}) | self._met.get(b, {index.to_expr(b)})
        sizes = sorted(met, key=expr.text)
        size = index.symbol(expr.apply("*", expr.fold("max", sizes), expr.fold("min", [*sizes, 1])))
        self._met[size] = met
        return size

    def expand(self, tensor: Tensor, shape: Sequence[Node]) -> Tensor:
        """As in torch, a symbolic size that turns out to be 1 broadcasts too."""
        if tensor.shape == tuple(shape):
            return tensor
        if (extra := len(shape) - len(tensor.shape)) < 0:
            raise Unsupported("a tensor cannot be broadcast to fewer dimensions")
        is_unsure = []
        for own, wanted in zip(tensor.shape, shape[extra:], strict=True):
            is_unsure.append(own is not ONE and not self._is_equal(own, wanted))
            if is_unsure[-1]:
                fits = [expr.apply("==", index.to_expr(own), other) for other in (index.to_expr(wanted), 1)]
                self.require_that(expr.fold("or", fits), "sizes must be equal, or 1, to broadcast")

        def element(at: list[Node]) -> Node:
            pairs = zip(at[extra:], tensor.shape, is_unsure, strict=True)
            return shaping.spread(tensor, [index.stretch(i, n) if unsure else i for i, n, unsure in pairs])

        return compute(shape, element)
