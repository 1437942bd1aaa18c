"""Decides what is worth saving for a backward: what it would need a kernel of its own to compute again.

Elementwise work and a row's reductions are computed again, inside kernels that read their inputs anyway.

    y = gelu(x @ w)         the product is saved, and gelu's derivative is computed from it
    y = rms_norm(x) * w     nothing is saved but x and w
"""

from collections.abc import Mapping

from torch_tvm_ops.compiler.ir.tensor import Graph, Map, Result, Scan, Scatter, Tensor, positions, reachable

from .contractions import Contraction
from .inlining import inline


def costly(graph: Graph, landmarks: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The landmarks that take a call, a scan, a scatter or a product to get from earlier ones."""
    definitions = inline(graph).definitions

    def needs_a_kernel(tensor: Tensor) -> bool:
        product = Contraction.of(definitions.get(tensor))
        return isinstance(tensor, Result | Scan | Scatter) or bool(product and product.rows)

    def new_sources(tensor: Tensor) -> list[Tensor]:
        return [] if tensor in seen else tensor.sources()

    seen: set[Tensor] = set()
    found = {}
    for label, tensor in landmarks.items():
        own = set(reachable([tensor], new_sources)) - seen
        seen.update(own)
        if any(map(needs_a_kernel, own)):
            found[label] = tensor
    return found


def unreshaped(tensor: Tensor) -> Tensor:
    """The earliest tensor that has the same elements in the same order."""
    while isinstance(tensor, Map) and tensor.value.op == "load":
        source: Tensor = tensor.value.attr
        at = tensor.value.args[:-1]
        is_in_order = source.offset(at) is tensor.offset(positions(tensor.axes))
        if not is_in_order or source.size is not tensor.size or tensor.value is not source[at]:
            break
        tensor = source
    return tensor
