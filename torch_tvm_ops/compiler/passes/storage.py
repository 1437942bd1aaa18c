"""Decides which tensors are stored, and which are computed again wherever they are read.

A backward is a graph like any other, so this also says what it keeps of the forward that it repeats.

Only a Map leaves a choice. Computing one again is free within a kernel, whose common subexpressions
are shared, so it is stored only where the same work would be done twice and costs more than memory:

    y = exp(w) * x          w is one row, so exp(w) would be computed for every row of x
    x = x + softmax(x)      repeated, each kernel would start again from the first x

Quantised weights are not stored for a product's sake, as its rule decodes them once for many rows.

Costs are instructions for each element. "Stored" means that the tensor gets a place of its own in a
kernel. If fusion then puts all its readers into that kernel, it never leaves the registers.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.node import INDEX, Node, find, walk
from torch_tvm_ops.compiler.ir.tensor import (
    Computed,
    Map,
    Reduce,
    Result,
    Scan,
    Scatter,
    Tensor,
    View,
    positions,
)
from torch_tvm_ops.spec.dtypes import DTYPES

from .contractions import is_quantised
from .windows import windowed_sources

BYTE = 10  # An H100 runs about 30e12 instructions, and moves 3e12 bytes, in a second.
# At worst a stored tensor gets a kernel of its own. It is then written once and read by two others.
ACCESSES = 3
# Work that is worth a launch if it would be repeated along a broadcast: about one exp.
BROADCAST_WORK = 20
MAX_WINDOWED_READS = 3  # With more, as in a pool of a pool, the inner tensor is stored.
# A larger expression is stored. Without a bound, a chain of stencils would grow exponentially.
MAX_INLINED_NODES = 400
# Readers with this many reductions between them are taken to be in two kernels. See `_depths`.
KERNEL_DEPTH = 8

_INSTRUCTIONS = {
    **dict.fromkeys(scalar.FUNCTIONS, 20),
    **dict.fromkeys(("sin", "cos", "tan"), 30),
    "pow": 60,
    **dict.fromkeys(("divide", "quot", "sqrt", "fmod", "hypot"), 8),
    "sigmoid": 15,
    **dict.fromkeys(("rsqrt", "floor", "ceil", "trunc", "round", "rint", "fabs"), 1),
    **dict.fromkeys(("fmax", "fmin", "copysign", "fma"), 1),
    **dict.fromkeys(("read", "cast", "exact", "bitcast"), 0),
}  # Any other takes one.

Span = tuple[int, int]  # the least and the greatest depth at which a tensor is needed


def arithmetic(nodes: Iterable[Node]) -> int:
    """The instructions that these nodes take, apart from addresses, masks and memory."""
    return sum(_INSTRUCTIONS.get(n.op, 1) for n in nodes if n.axes and n.dtype not in (INDEX, "bool"))


class Storage:
    """The decision for one graph. `sources` has each of its tensors after those that it is made from."""

    def __init__(self, sources: Mapping[Tensor, Sequence[Tensor]], outputs: Iterable[Tensor]) -> None:
        tensors = list(sources)
        self._outputs = set(outputs)
        calls = [tensor for tensor in tensors if isinstance(tensor, Result)]
        self._passed = {source for result in calls for source in sources[result]}
        self._dense = {s for result in calls if callable(result.call.target) for s in sources[result]}
        operands = (given for call in {result.call for result in calls} for given in call.operands())
        self._dense |= {given.base for given in operands if isinstance(given, View)}
        self._broadcast = {source for tensor in tensors for source in _broadcast_sources(tensor)}
        self._windowed = {source for tensor in tensors for source in windowed_sources(tensor)}
        self._multiplied = {s for t in tensors if isinstance(t, Reduce) for s in _broadcast_sources(t)}
        self._readers = Counter(source for own in sources.values() for source in own)
        self._forks = _forks(sources, self._outputs | self._passed)

    def may_be_view(self, tensor: Tensor) -> bool:
        """Whether it goes to a torch operator, which takes any strides, and so may need no copy."""
        is_argument = tensor in self._passed and tensor not in self._dense
        return is_argument and isinstance(tensor, Map) and tensor not in self._outputs

    def may_lie_in_any_order(self, tensor: Tensor) -> bool:
        return tensor not in self._outputs and tensor not in self._dense

    def reason(self, tensor: Tensor, definition: Computed) -> str | None:
        """Why `tensor` is stored, or None if it is not. `definition` reads only stored tensors."""
        if tensor in self._outputs:
            return "it is an output"
        if not isinstance(definition, Map) or (isinstance(tensor, Reduce) and self._readers[tensor] > 1):
            return "each of its elements combines many values"
        if tensor in self._passed:
            return "it is an argument of a call"
        nodes = list(walk(definition.value))
        # The better place to cut a long chain is where it branches: in `v + sin(v)`, at v and not sin(v).
        if len(nodes) > (limit := MAX_INLINED_NODES // min(max(self._readers[tensor], 1), 2)):
            return f"its expression has over {limit} nodes"
        reads = [node for node in _own(definition, nodes) if node.op == "read"]
        if tensor in self._windowed and len(reads) > MAX_WINDOWED_READS:
            return f"its {len(reads)} reads would be repeated for each point of a window"
        is_decoding = tensor in self._multiplied and any(is_quantised(read.dtype) for read in reads)
        if (
            tensor in self._broadcast
            and not is_decoding
            and (work := _repeated_work(nodes)) >= BROADCAST_WORK
        ):
            return f"its {work} instructions would be repeated along a broadcast"
        if tensor in self._forks:
            again, once = _cost_of_computing(definition, nodes), ACCESSES * _cost_of_moving(tensor)
            if again > once:
                return f"several kernels need it: computing it again costs {again}, and storing it {once}"
        return None


def _cost_of_moving(tensor: Tensor) -> int:
    return BYTE * DTYPES[tensor.dtype].size


def _own(definition: Computed, nodes: Sequence[Node]) -> list[Node]:
    """What is broadcast counts for nothing: it is read from the cache, and computed for many at once."""
    axes = [axis for axis in positions(definition.axes) if axis.op == "axis"]
    return [node for node in nodes if all(map(node.varies_with, axes))]


def _cost_of_computing(definition: Computed, nodes: Sequence[Node]) -> int:
    own = _own(definition, nodes)
    streams = {node.attr for node in own if node.op == "read"}
    return arithmetic(own) + sum(map(_cost_of_moving, streams))


def _repeated_work(nodes: Sequence[Node]) -> int:
    """A function of a reduction's result is not repeated: its row's kernel computes it once."""
    follows_reduction = any(node.op == "read" and isinstance(node.attr, Reduce) for node in nodes)
    return 0 if follows_reduction else arithmetic(nodes)


def _broadcast_sources(tensor: Tensor) -> list[Tensor]:
    if not isinstance(tensor, Computed):
        return []
    axes = [*tensor.axes, *(tensor.over if isinstance(tensor, Reduce) else ())]
    axes = [axis for axis in axes if axis.args[0] is not index.ONE]
    return [load.attr for load in find("load", tensor.value) if not all(map(load.varies_with, axes))]


def _depths(sources: Mapping[Tensor, Sequence[Tensor]]) -> dict[Tensor, int]:
    """How late each tensor can be had, which tells before fusion who is likely to share a kernel.

    A kernel holds a few reductions in a row, so each is one step. No kernel reaches across a call or
    a scatter, so those are a whole kernel's depth.
    """
    depths: dict[Tensor, int] = {}
    for tensor, own in sources.items():
        step = KERNEL_DEPTH if isinstance(tensor, Result | Scatter) else isinstance(tensor, Reduce | Scan)
        depths[tensor] = max((depths[source] for source in own), default=0) + step
    return depths


def _forks(sources: Mapping[Tensor, Sequence[Tensor]], required: set[Tensor]) -> set[Tensor]:
    """The tensors at which the ways to different kernels part.

    A Map that is folded is computed wherever its readers are. In `a = sin(x); b = a * 2; b + matmul(b * 3)`
    both a and b are needed before and after the product, but only b is a fork: storing it serves for a.
    """
    depths = _depths(sources)
    needed: dict[Tensor, list[Span]] = defaultdict(list)  # by each reader
    forks: set[Tensor] = set()
    for tensor in reversed(list(sources)):
        span = (depths[tensor], depths[tensor])
        if isinstance(tensor, Map) and tensor not in required and (spans := needed[tensor]):
            span = (min(first for first, _ in spans), max(last for _, last in spans))
            # If one reader already spans all these depths, the fork is that reader.
            if span[1] - span[0] >= KERNEL_DEPTH and set(spans) != {span}:
                forks.add(tensor)
        for source in sources[tensor]:
            needed[source].append(span)
    return forks
