"""A plain graph's stored tensors as Inductor's `Pointwise` and `Reduction`.

A signature's `*n` is one dimension in the graph, but several to torch. Each dimension of that size is split
again here, so that the op's loops are those of its neighbours, and no division stands between them.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.ops_handler import OpsHandler
from torch._inductor.virtualized import V, ops

from torch_tvm_ops.compiler.ir.node import Node, find
from torch_tvm_ops.compiler.ir.tensor import Computed, Constant, Graph, Input, Reduce, Tensor, positions
from torch_tvm_ops.pytorch import internals
from torch_tvm_ops.spec import dtypes
from torch_tvm_ops.spec.binding import Binding
from torch_tvm_ops.spec.signature import TensorType

from .elements import HALVES, Elements, Value, rounded, torch_dtype
from .sizes import Declined, flatten, position, symbolic, unflatten

Parts = list[sympy.Expr]  # the sizes that one of the graph's dimensions has in Inductor, or indices into them

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}


class Loops:
    def __init__(self, graph: Graph, binding: Binding, arguments: Mapping[str, Any]) -> None:
        """`binding` has the call's fake tensors, and `arguments` Inductor's own."""
        self._binding, self._arguments = binding, arguments
        self._leading: dict[Node, Parts] = {}  # by size
        self._parts: dict[Tensor, list[Parts]] = {}
        self._boxes: dict[Tensor, Any] = {}
        for name, tensor in graph.inputs.items():
            if name in binding.signature.inputs and binding.arguments[name] is not None:
                self._parts[tensor] = self._declared(binding.signature.inputs[name])
                if binding.signature.inputs[name].starred:
                    self._leading.setdefault(tensor.shape[0], self._parts[tensor][0])

    def lower(self, definitions: Mapping[Tensor, Computed], outputs: Mapping[str, Tensor]) -> list[Any]:
        """Gives the op's results. Those that nothing here reads are left for their readers to compute."""
        declared = self._binding.signature.outputs
        self._parts |= {outputs[name]: self._declared(declared[name]) for name in declared}
        uses: Counter[Tensor] = Counter()
        for definition in definitions.values():
            loops = [axis for axis in positions(definition.loops()) if axis.op == "axis"]
            for load in find("load", definition.value):  # A broadcast counts as several.
                uses[load.attr] += 1 if all(map(load.varies_with, loops)) else 2
        for tensor, count in uses.items():
            if isinstance(tensor, Input):
                self._boxes[tensor] = self._arguments[tensor.name]
                self._boxes[tensor].mark_reuse(count)
            elif isinstance(tensor, Constant):
                self._boxes[tensor] = self._constant(tensor)
        for tensor, definition in definitions.items():
            self._parts.setdefault(tensor, [self._split(size) for size in tensor.shape])
            self._boxes[tensor] = box = self._define(definition, self._parts[tensor])
            if tensor in uses:
                box.realize()
        return [self._boxes[outputs[name]] for name in declared]

    def _declared(self, declared: TensorType) -> list[Parts]:
        sizes = [symbolic(size) for size in self._binding.shape(declared)]
        if 0 in sizes:
            raise Declined("an empty tensor")
        lead = len(sizes) - len(declared.shape) + declared.starred
        return [sizes[:lead]] * declared.starred + [[size] for size in sizes[lead:]]

    def _split(self, size: Node) -> Parts:
        return self._leading[size] if size in self._leading else [position(size, self._binding, {})]

    def _constant(self, tensor: Constant) -> Any:
        self._parts[tensor] = parts = [[position(size, self._binding, {})] for size in tensor.shape]
        with internals.outside_tracing():
            data = torch.frombuffer(bytearray(tensor.data), dtype=torch_dtype(tensor.dtype))
            data = data.view([int(size) for size in _joined(parts)]).to(self._binding.device)
            return V.graph.add_tensor_constant(data)

    def _define(self, definition: Computed, parts: list[Parts]) -> Any:
        device, dtype = self._binding.device, torch_dtype(definition.dtype)
        if not isinstance(definition, Reduce):
            element = partial(self._element, definition, parts)
            return _pointwise(device, dtype, element, _joined(parts))
        if definition.kind not in _REDUCTIONS:
            raise Declined(f"a reduction by {definition.kind}")
        # Inductor reduces only some dtypes well. A narrower integer wraps around the same afterwards.
        total = torch_dtype(dtypes.widened(definition.dtype)) if dtype.is_floating_point else torch.int64
        kind: Any = _REDUCTIONS[definition.kind]
        kind = {"sum": "max", "prod": "min"}.get(kind, kind) if dtype == torch.bool else kind
        over = [self._split(axis.args[0]) for axis in definition.over]

        def term(at: Sequence[sympy.Expr], inner: Sequence[sympy.Expr]) -> Value:
            value = self._element(definition, [*parts, *over], [*at, *inner])
            return value if dtype.is_floating_point else ops.to_dtype(value, total, src_dtype=dtype)

        _pointwise(device, total, lambda at: term(at, []), _joined([*parts, *over]))
        box = ir.Reduction.create(device, total, total, term, _joined(parts), _joined(over), kind)
        box.realize()
        if total == dtype:
            return box
        load = box.make_loader()
        return _pointwise(
            device, dtype, lambda at: ops.to_dtype(load(at), dtype, src_dtype=total), _joined(parts)
        )

    def _element(self, definition: Computed, parts: list[Parts], indices: Sequence[sympy.Expr]) -> Value:
        given = iter(indices)
        split = {
            axis: ([next(given) for _ in sizes], sizes)
            for axis, sizes in zip(definition.loops(), parts, strict=True)
        }
        axes = {axis: flatten(*pair) for axis, pair in split.items()}

        def place(node: Node) -> sympy.Expr:
            return position(node, self._binding, axes)

        def loader(load: Node) -> Callable[[], Value]:
            at: Parts = []
            for node, sizes in zip(load.args, self._parts[load.attr], strict=False):
                is_split_alike = node in split and split[node][1] == sizes
                at += split[node][0] if is_split_alike else unflatten(place(node), sizes)
            return partial(self._load, load.attr, at)

        value = Elements(self._binding, place, loader).value(definition.value)
        is_stored_half = definition.dtype in HALVES and not isinstance(definition, Reduce)
        return ops.to_dtype(value, torch_dtype(definition.dtype)) if is_stored_half else value

    def _load(self, tensor: Tensor, at: Parts) -> Value:
        """An argument that is computed in the same kernel arrives unrounded, which a call would never see."""
        value = self._boxes[tensor].make_loader()(at)
        return rounded(value, tensor.dtype, self._binding.device.type == "cuda")


def _joined(parts: Sequence[Parts]) -> Parts:
    return [size for sizes in parts for size in sizes]


def _pointwise(device: torch.device, dtype: torch.dtype, element: Callable[..., Value], sizes: Parts) -> Any:
    """Inductor calls `element` much later. If it is to fail, it must do so here, to leave the op a call."""
    box: Any = ir.Pointwise.create(device=device, dtype=dtype, inner_fn=lambda at: element(at), ranges=sizes)
    for name in box.data.data.inner_fn_opcount().used_ops:
        getattr(OpsHandler, name)  # `ops` itself takes any name.
    return box
