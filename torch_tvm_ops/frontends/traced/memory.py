"""Where a trace's tensors lie. A kernel of ours computes a view as it goes, but a torch operator, and the
caller, must see each tensor with the strides that it has in eager.

So each tensor that is no view has a buffer: a contiguous tensor of the graph with its dimensions in eager's
order. A call is given a window on that, and only then is the buffer stored.
"""

from collections.abc import Callable, Sequence

from torch_tvm_ops.compiler.ir import index, shaping
from torch_tvm_ops.compiler.ir.node import Node
from torch_tvm_ops.compiler.ir.tensor import Call, Constant, Input, Result, Tensor, View, scatter
from torch_tvm_ops.spec.expr import Expr

from .header import span
from .steps import Value


def copy_of(tensor: Tensor) -> Tensor:
    return shaping.each(lambda element: element, tensor)


class Memory:
    def __init__(self, size: Callable[[Expr], Node]) -> None:
        self._size = size
        self._tensors: dict[Value, Tensor] = {}  # for kernels, in the order of their own dimensions
        self._buffers: dict[Value, Tensor] = {}
        self._owned: set[Tensor] = set()  # A clone is not the tensor that it was made from.

    def shape(self, value: Value) -> tuple[Node, ...]:
        return tuple(map(self._size, value.shape))

    def shape_of_buffer(self, value: Value) -> list[Node]:
        return [
            *map(self._size, [value.shape[axis] for axis in value.order] if value.is_dense else [span(value)])
        ]

    def set_input(self, value: Value, tensor: Input) -> None:
        self._tensors[value] = self._buffers[value] = tensor

    def set_computed(self, value: Value, tensor: Tensor) -> None:
        if value.base is None and value.is_dense:
            is_borrowed = isinstance(tensor.first_owner, Input | Constant) or tensor in self._owned
            self._set_buffer(value, shaping.permute(copy_of(tensor) if is_borrowed else tensor, value.order))
            self._owned.add(self._buffers[value])
        else:
            self._tensors[value] = tensor

    def set_result(self, value: Value, call: Call) -> Result:
        """It is left as the operator gives it, unless a kernel turns out to read it."""
        is_permuted = list(value.order) != sorted(value.order)
        shape = self.shape(value)
        result = call.returns(
            value.dtype, [shape[axis] for axis in value.order], value.order if is_permuted else None
        )
        result.is_opaque = True
        self._buffers[value] = result
        return result

    def set_written(self, value: Value, result: Result) -> None:
        """By a launch. One that wrote an argument in place left it with the argument's own dimensions."""
        self._buffers[value] = result
        if isinstance(result.first_owner, Input):
            self._tensors[value] = result

    def _set_buffer(self, value: Value, buffer: Tensor) -> None:
        self._buffers[value] = buffer
        self._tensors[value] = shaping.permute(buffer, [*map(value.order.index, range(len(value.order)))])

    def tensor(self, value: Value) -> Tensor:
        """For a kernel to read."""
        if value not in self._tensors and value.data is not None:
            self._set_buffer(value, Constant(value.dtype, self.shape(value), value.data))
        elif value not in self._tensors and value.base is None and value.is_dense:
            result = self._buffers[value]
            assert isinstance(result, Result)
            result.is_opaque = False
            self._set_buffer(value, result)
        elif value not in self._tensors:  # The runtime copies what it is given into a dense tensor.
            self._tensors[value] = Call("aten::alias", [self.window(value)]).returns(
                value.dtype, self.shape(value)
            )
        return self._tensors[value]

    def opaque_result(self, value: Value) -> Result | None:
        buffer = self._buffers.get(value)
        return buffer if isinstance(buffer, Result) and buffer.is_opaque else None

    def window(self, value: Value) -> View:
        """For a call."""
        strides = [*map(self._size, value.strides)]
        base = self.buffer(value.base or value)
        return View(base, self._size(value.offset), self.shape(value), strides, is_whole=value.base is None)

    def window_for_a_launch(self, value: Value) -> View:
        """A kernel is told the strides, so an operator's result cannot be left as it came."""
        if self.opaque_result(root := value.base or value):
            tensor = self.tensor(root)
            self._buffers[root] = self._buffers[root] if root.is_dense else self.laid_out(tensor, root)
        return self.window(value)

    def buffer(self, value: Value) -> Tensor:
        if value not in self._buffers:
            tensor = self.tensor(value)
            self._buffers.setdefault(value, self.laid_out(tensor, value))
        return self._buffers[value]

    def laid_out(self, tensor: Tensor, value: Value) -> Tensor:
        """A buffer that holds `tensor` where `value`'s strides say."""
        if value.is_dense:
            return shaping.permute(tensor, value.order)
        strides = [*map(self._size, value.strides)]
        pairs = zip(tensor.shape, strides, strict=True)
        distinct = [index.minimum(n, 1) if stride is index.ZERO else n for n, stride in pairs]

        def update(at: list[Node]) -> tuple[Sequence[Node], Node]:
            return [index.add(*map(index.mul, at, strides))], tensor[at]

        return scatter("set", shaping.full([self._size(span(value))], 0, value.dtype), distinct, update)
