"""The IR as text, for people and for tests. Nothing reads it back.

    x: float32[n, d] = input
    t0[i0, i1]: float32[n, 1] = reduce add for k0 < d:
        v0 = x[i0, k0]
        mul(v0, v0)
    output y = t0

Names count from 0 in each text, so one graph prints alike in every process. A node that is used
twice is named and printed once, so the text grows as the graph does, and not as its tree.
"""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from torch_tvm_ops.spec import expr

from . import index
from .index import TRUE
from .kinds import MASKED
from .node import INDEX, Node, walk
from .tensor import Call, Computed, Constant, Graph, Input, Reduce, Result, Scan, Scatter, Tensor, View

_LONGEST_ARGUMENT = 60  # A longer one gets a name and a line, even if it is used once.
_NUMBERED = {"axis": "a", "captured": "c", "unknown": "u"}  # kinds that have only an identity to show


def text(subject: Graph | Tensor | Iterable[Tensor] | Mapping[Tensor, Computed] | Node) -> str:
    """A whole graph, the definitions of some tensors, or one expression. A mapping gives each tensor another
    definition than its own, as inlining does."""
    printer = Printer()
    if isinstance(subject, Mapping):
        return printer.redefined(subject)
    if isinstance(subject, Graph):
        return printer.graph(subject)
    if isinstance(subject, Node):
        return printer.node(subject)
    return printer.tensors([subject] if isinstance(subject, Tensor) else subject)


class Printer:
    """Keeps the names that it gives, so that several texts can speak of the same tensors."""

    def __init__(self) -> None:
        self._tensors: dict[int, str] = {}  # by serial
        self._defined: dict[Tensor, Tensor] = {}  # A definition goes by its tensor's name.
        self._calls: dict[Call, str] = {}
        self._variables: dict[Node, str] = {}
        self._counts: Counter[str] = Counter()
        self._taken: set[str] = set()

    def name(self, tensor: Tensor) -> str:
        tensor = self._defined.get(tensor, tensor)
        if tensor.serial not in self._tensors:
            self._tensors[tensor.serial] = own = getattr(tensor, "name", "") or self._next("t")
            self._taken.add(own)
        return self._tensors[tensor.serial]

    def redefined(self, definitions: Mapping[Tensor, Computed]) -> str:
        self._defined |= {definition: tensor for tensor, definition in definitions.items()}
        return self.tensors(definitions.values())

    def graph(self, graph: Graph) -> str:
        lines = [self.tensors(dict.fromkeys([*graph.inputs.values(), *graph.tensors()]))]
        lines += [f"measure {self.name(result)}" for result in graph.measures]
        lines += [f"require {expr.text(condition)}  # {why}" for condition, why in graph.conditions]
        lines += [f"output {name} = {self.name(tensor)}" for name, tensor in graph.outputs.items()]
        return "\n".join(filter(None, lines))

    def tensors(self, tensors: Iterable[Tensor]) -> str:
        """A scatter brings its base, which after inlining is a tensor of its own that is in no list."""
        listed: dict[str, Tensor] = {}
        for tensor in tensors:
            if isinstance(tensor, Scatter) and tensor.base.serial > tensor.serial:
                listed[self.name(tensor.base)] = tensor.base
            listed[self.name(tensor)] = tensor
        lines = []
        for tensor in listed.values():
            if isinstance(tensor, Result) and tensor.call not in self._calls:
                lines.append(self._call(tensor.call))
            head, *body = self._definition(tensor)
            lines.append(f"{head}  # {tensor.origin}" if tensor.origin else head)
            lines += [f"    {line}" for line in body]
        return "\n".join(lines)

    def node(self, node: Node) -> str:
        lines, (value,) = self._expressions([node], {})
        return "\n".join([*lines, value])

    def _next(self, stem: str) -> str:
        while True:  # An input may be called t0.
            name = f"{stem}{self._counts[stem]}"
            self._counts[stem] += 1
            if name not in self._taken:
                return name

    def _definition(self, tensor: Tensor) -> list[str]:
        name, typed = self.name(tensor), f"{tensor.dtype}[{self._list(tensor.shape)}]"
        if not isinstance(tensor, Computed):
            return [f"{name}: {typed} = {self._given(tensor)}"]
        own = () if isinstance(tensor, Scatter) else tensor.axes
        inner = [axis for axis in tensor.loops() if axis not in own]
        axes = {a: f"i{n}" for n, a in enumerate(own)} | {a: f"k{n}" for n, a in enumerate(inner)}
        loops = ", ".join(f"{axes[axis]} < {self._list(axis.args)}" for axis in inner)
        loops = loops and f" for {loops}"
        lines, (value, *rest) = self._expressions(tensor.expressions(), axes)
        how = ""
        if isinstance(tensor, Reduce):
            how = f" reduce {tensor.kind}{' (first wins)' * tensor.first_wins}{loops}:"
        elif isinstance(tensor, Scan):
            how = f" scan {tensor.kind} {'back ' * tensor.is_reversed}along i{tensor.along}:"
            value = f"({rest[0]}) * previous + ({value})" if rest else value
        elif isinstance(tensor, Scatter):
            mask, *indices = rest
            how = f" scatter {tensor.kind} into {self.name(tensor.base)}{loops}:"
            value = f"[{', '.join(indices)}] <- {value}{f' if {mask}' * (tensor.mask is not TRUE)}"
        at = f"[{', '.join(axes[axis] for axis in own)}]" if own else ""
        head = f"{name}{at}: {typed} ={how}"
        return [head, *lines, value] if lines else [f"{head} {value}"]

    def _given(self, tensor: Tensor) -> str:
        """Where a tensor with no expression comes from."""
        if isinstance(tensor, Input):
            strides = "" if tensor.strides is None else f", strides [{self._list(tensor.strides)}]"
            return f"input{strides}{', unaligned' * (not tensor.aligned)}"
        if isinstance(tensor, Constant):
            return f"constant of {len(tensor.data)} bytes"
        if isinstance(tensor, Result):
            order = f", permuted {list(tensor.order)}" if tensor.order else ""
            return f"{self._calls[tensor.call]}[{tensor.call.results.index(tensor)}]{order}"
        return type(tensor).__name__.lower()

    def _call(self, call: Call) -> str:
        self._calls[call] = self._next("call")
        target = call.target if isinstance(call.target, str) else "compiled"
        sizes = f", which sets {self._list(call.defines)}" if call.defines else ""
        return f"{self._calls[call]} = {target}({self._list(call.arguments)}){sizes}"

    def _list(self, items: Iterable[object]) -> str:
        return ", ".join(map(self._item, items))

    def _item(self, item: object) -> str:
        if isinstance(item, Tensor):
            return self.name(item)
        if isinstance(item, View):
            geometry = self._list([item.offset, item.shape, item.strides])
            return f"{'copy' if item.is_copied else 'view'}({self.name(item.base)}, {geometry})"
        if isinstance(item, Node):
            is_size = item.dtype == INDEX and index.is_uniform(item)
            return expr.text(index.to_expr(item)) if is_size else self.node(item).replace("\n", "; ")
        return f"[{self._list(item)}]" if isinstance(item, list | tuple) else repr(item)

    def _expressions(self, roots: Sequence[Node], axes: Mapping[Node, str]) -> tuple[list[str], list[str]]:
        """The lines that name what `roots` share, and the text of each root."""
        nodes = self._in_order(roots, axes)
        uses = Counter([*roots, *(arg for node in nodes if node.op != "axis" for arg in node.args)])
        lines: list[str] = []
        shown: dict[Node, str] = {}
        for node in nodes:
            shown[node] = spelt = axes.get(node) or self._spell(node, shown)
            is_long = len(spelt) > _LONGEST_ARGUMENT and node not in roots
            is_simple = not node.args or node.op == "axis" or index.is_uniform(node)
            if not is_simple and (uses[node] > 1 or is_long):
                shown[node] = f"v{len(lines)}"
                lines.append(f"{shown[node]} = {spelt}")
        return lines, [shown[root] for root in roots]

    def _in_order(self, roots: Sequence[Node], axes: Mapping[Node, str]) -> list[Node]:
        """Each node after its arguments, in an order that depends only on what the nodes are.

        `walk` will not do: a polynomial has its atoms in order of age, and a node such as the symbol
        `n` is as old as the first graph in the process that used it.
        """
        nodes = list(walk(*roots))
        variables = (node for node in nodes if node.op in _NUMBERED and node not in axes)
        for node in sorted(variables, key=lambda node: node.serial):
            if node not in self._variables:
                self._variables[node] = self._next(_NUMBERED[node.op])
        for tensor in sorted(filter(None, map(_tensor_of, nodes)), key=lambda tensor: tensor.serial):
            self.name(tensor)
        depths: dict[Node, int] = {}
        digests: dict[Node, str] = {}
        for node in nodes:
            depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
            spelt = axes.get(node) or self._spell(node, digests)
            digests[node] = f"{spelt[:24]}{zlib.crc32(spelt.encode()):08x}"
        return sorted(nodes, key=lambda node: (depths[node], digests[node]))

    def _spell(self, node: Node, shown: Mapping[Node, str]) -> str:
        """One node, given the text of its arguments."""
        args = [shown[arg] for arg in node.args]
        if node.op in _NUMBERED:
            return self._variables[node]
        if node.op == "const":
            return repr(node.attr)
        if node.op == "argument":
            return str(node.attr)
        if node.op == "symbol":
            return expr.text(index.formula(node))
        if node.op == "poly":
            return _polynomial(node, shown)
        if node.op in MASKED and args:
            mask = args.pop()
            if node.args[-1] is not TRUE:
                args[-1:] = [" ".join([*args[-1:], "if", mask])]
        if tensor := _tensor_of(node):
            if node.op == "load":
                return f"{self.name(tensor)}[{', '.join(args)}]"
            args.insert(0, self.name(tensor) + (f", {node.attr[1]} wide" if node.op == "vector" else ""))
        dtype = f"<{node.dtype}>" if node.op in ("cast", "bitcast", "exact") else ""
        return f"{node.op}{dtype}({', '.join(args)})"


def _tensor_of(node: Node) -> Tensor | None:
    tensor = node.attr[0] if node.op == "vector" else node.attr
    return tensor if isinstance(tensor, Tensor) else None


def _polynomial(node: Node, shown: Mapping[Node, str]) -> str:
    """As in `d * i0 + i1 - k0 - 1`: what is added, what is subtracted, and the constant last of each."""

    def factor(atom: Node) -> str:
        return expr.text(index.formula(atom), 99) if atom.op == "symbol" else shown[atom]

    terms = []
    for monomial, coefficient in index.terms(node).items():
        scale = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
        atoms = sorted(monomial, key=lambda atom: (atom.op != "symbol", factor(atom)))
        terms.append((coefficient < 0, not monomial, " * ".join([*scale, *map(factor, atoms)])))
    total = " ".join(f"{'-' if is_negative else '+'} {term}" for is_negative, _, term in sorted(terms))
    return total[2:] if total[0] == "+" else f"-{total[2:]}"
