"""Sends the dense float products among a graph's loops to ATen, and so to cuBLAS or the CPU's BLAS.

    t[i, j] = sum(float32(a[i, k]) * float32(b[j, k]) for k)
    y[i, j] = float16(t[i, j] + float32(bias[j]))             becomes      y = addmm(bias, a, b.T)

An operand is passed as a view where it is one, and else is stored first. ATen adds in float32 too, and
its result is narrower only if every reader was going to round it.
"""

from collections.abc import Sequence

from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.index import TRUE
from torch_tvm_ops.compiler.ir.kinds import operation
from torch_tvm_ops.compiler.ir.node import Node, find, substitute, walk
from torch_tvm_ops.compiler.ir.tensor import Call, Graph, Map, Reduce, Result, Tensor, compute, positions
from torch_tvm_ops.spec import dtypes
from torch_tvm_ops.spec.case import Case

from .contractions import HALVES, Axes, Contraction, extent_of, factors, unfolded
from .inlining import Stored, as_view, read, tidy


def send_products_to_aten(stored: Stored, graph: Graph, case: Case) -> None:
    for tensor in list(stored.order):
        definition = stored.definitions.get(tensor)
        if (
            not isinstance(definition, Reduce)
            or definition.kind != "add"
            or not dtypes.is_float(tensor.dtype)
        ):
            continue
        found = Contraction.of(definition)
        if found and found.rows and not found.against_weights(case):
            every, scale = _unscaled(definition.value)
            if operands := _operands(every, found):
                _Product(stored, tensor, definition, found).call(*operands, scale, case.target.is_cuda)
    tidy(stored, graph)


def _unscaled(term: Node) -> tuple[list[Node], Node]:
    """The factors that vary, and a scale for their sum: `-(a * b) / 8` gives [a, b] and -1 / 8."""
    varying, scale = [], scalar.const(1, term.dtype)
    for factor in factors(term):
        if factor.op == "neg" or (factor.op == "divide" and _is_number(factor.args[1])):
            inner, part = _unscaled(factor.args[0])
            varying += inner
            scale = scalar.apply("mul", scale, scalar.apply(operation(factor.op), part, *factor.args[1:]))
        elif _is_number(factor):
            scale = scalar.apply("mul", scale, factor)
        else:
            varying.append(factor)
    return varying, scale


def _is_number(value: Node) -> bool:
    return not value.axes and not find("read", value)


def _operands(every: list[Node], found: Contraction) -> tuple[Node, Node] | None:
    """The two values whose product is that of these factors, in the narrowest dtype that holds both."""
    right = [factor for factor in every if factor.varies_with(*found.columns)]
    left = [factor for factor in every if factor not in right]
    if not left or any(factor.varies_with(*found.rows) for factor in right):
        return None
    # Stored, a window on an input would be many times its size.
    if any(_is_window(load.args[0], found) for load in found.reads):
        return None
    a, b = (scalar.product(side) for side in (left, right))
    if a.op == b.op == "cast" and a.args[0].dtype == b.args[0].dtype in HALVES and a.dtype == "float32":
        return a.args[0], b.args[0]
    return a, b


def _is_window(offset: Node, found: Contraction) -> bool:
    strides = [index.coefficient(offset, axis) for axis in (*found.rows, *found.columns, *found.inner)]
    moving = [stride for stride in strides if stride not in (None, index.ZERO)]
    return len(set(moving)) < len(moving)


class _Product:
    def __init__(self, stored: Stored, tensor: Tensor, definition: Reduce, found: Contraction) -> None:
        self._stored, self._tensor, self._definition, self._found = stored, tensor, definition, found
        self._batch = [found.batch] if found.batch else []
        self._readers = [other for other in stored.order if tensor in stored.sources(other)]

    def call(self, left: Node, right: Node, scale: Node, on_gpu: bool) -> None:
        found, stored, tensor = self._found, self._stored, self._tensor
        if not on_gpu and left.dtype != tensor.dtype and not self._is_rounded(self._reads(), left.dtype):
            left, right = (scalar.cast(side, tensor.dtype) for side in (left, right))  # It has no `mm.dtype`.
        arguments = [
            self._matrix(left, found.rows, found.inner),
            self._matrix(right, found.inner, found.columns),
        ]
        groups = [*self._batch, found.rows, found.columns]
        shape = [extent_of(axes) for axes in groups]
        at = [index.flatten(axes, [index.extent(axis) for axis in axes]) for axes in groups]
        offset, name = index.flatten(at, shape), "bmm" if self._batch else "mm"
        is_direct = (  # Its readers can then read ATen's result in its place.
            offset is tensor.offset(positions(self._definition.axes))
            and scale is scalar.const(1, tensor.dtype)
            and tensor not in stored.operands
            and all(isinstance(stored.definitions.get(reader), Map | Reduce) for reader in self._readers)
        )
        if is_direct and (biased := self._with_bias(left.dtype)):
            total, bias = biased
            result = self._result("addmm", [bias, *arguments], left.dtype, shape)
            self._redirect({total: read(result, self._reads()[0].args[0])})
            return
        if left.dtype == tensor.dtype or (is_direct and self._is_rounded(self._reads(), left.dtype)):
            result = self._result(name, arguments, left.dtype, shape)
        else:
            wide = dtypes.DTYPES[tensor.dtype].code
            result = self._result(f"{name}.dtype", [*arguments, wide], tensor.dtype, shape)
        if is_direct:
            self._redirect({node: read(result, *node.args) for node in self._reads()})
        else:
            stored.definitions[tensor] = Map(
                tensor.dtype,
                tensor.shape,
                self._definition.axes,
                scalar.apply("mul", read(result, offset), scale),
            )

    def _insert(self, tensor: Tensor) -> None:
        tensor.origin = self._tensor.origin or "a product's loops"
        self._stored.order.insert(self._stored.order.index(self._tensor), tensor)

    def _result(self, name: str, arguments: Sequence[object], dtype: str, shape: Sequence[Node]) -> Result:
        self._insert(result := Call(f"aten::{name}", list(arguments)).returns(dtype, shape))
        return result

    def _matrix(self, value: Node, *sides: Axes) -> Tensor:
        groups = [*self._batch, *sides]

        def element(at: list[Node]) -> Node:
            pairs = (unfolded(axes, flat).items() for axes, flat in zip(groups, at, strict=True))
            return substitute(value, {axis: position for each in pairs for axis, position in each})

        return self._argument(compute(map(extent_of, groups), element))

    def _argument(self, tensor: Map) -> Tensor:
        if view := as_view(tensor):
            self._stored.views[tensor] = view
        else:
            self._stored.definitions[tensor], self._stored.reasons[tensor] = (
                tensor,
                "it is an operand of a product",
            )
            self._insert(tensor)
        return tensor

    def _values(self) -> list[Node]:
        return [self._stored.definitions[reader].value for reader in self._readers]

    def _reads(self) -> list[Node]:
        return [node for node in find("read", *self._values()) if node.attr is self._tensor]

    def _users(self, node: Node) -> list[Node]:
        return [user for user in walk(*self._values()) if node in user.args]

    def _is_rounded(self, nodes: Sequence[Node], dtype: str) -> bool:
        """Whether they are used only once rounded to `dtype`. A ReLU may come first, as the two commute."""

        def rounds(user: Node) -> bool:
            if user.op in ("max", "fmax") and scalar.const(0, user.dtype) in user.args:
                return self._is_rounded([user], dtype)
            return user.op == "cast" and user.dtype == dtype

        return all(node not in self._values() and all(map(rounds, self._users(node))) for node in nodes)

    def _with_bias(self, dtype: str) -> tuple[Node, Tensor] | None:
        """If its one use is to have a vector added to each row: that sum, and the vector."""
        own, *others = self._reads()
        if others or self._batch or own in self._values() or own.args[1] is not TRUE:
            return None
        total, *others = self._users(own)
        if others or total.op != "add" or not (dtype == total.dtype or self._is_rounded([total], dtype)):
            return None
        bias, length = total.args[total.args[0] is own], extent_of(self._found.columns)
        bias = bias.args[0] if bias.op == "cast" else bias
        if bias.op != "read" or bias.dtype != dtype or bias.args != (index.mod(own.args[0], length), TRUE):
            return None
        if bias.attr.size is not length or self._stored.order.index(bias.attr) > self._stored.order.index(
            self._tensor
        ):
            return None
        return total, self._argument(compute([length], lambda at: read(bias.attr, at[0])))

    def _redirect(self, values: dict[Node, Node]) -> None:
        for reader in self._readers:
            definition = self._stored.definitions[reader] = self._stored.definitions[reader].copy()
            definition.value = substitute(
                definition.value, {old: scalar.cast(new, old.dtype) for old, new in values.items()}
            )
