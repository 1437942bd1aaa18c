"""The gradient of a traced function. torch's autograd is traced through it, and the joint graph is cut in
two.

Each half is a function again, and so becomes a traced op. Both take their arguments packed by kind:

    forward     the leaves                                    ->  the outputs, and then the saved values
    backward    the leaves, the saved values, the gradients   ->  the gradients of the leaves that have one

A gradient that only unused outputs lead to is None in eager. An op cannot return that, and gives a bool
tensor.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Node
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts

from torch_tvm_ops.spec.dtypes import name_of
from torch_tvm_ops.spec.fingerprint import digest
from torch_tvm_ops.spec.gradient import SavedValue, Saves
from torch_tvm_ops.spec.signature import Signature, TensorType

from . import cut, decompositions
from .capture import Captured, Request, capture
from .function import PACKED, Flat, TracedFunction
from .header import is_input
from .refusals import Refused
from .replay import is_check, laid_out_like, replay, vanishing
from .steps import describe


@dataclass(frozen=True)
class Halves:
    signature: Signature
    gradients: tuple[str, ...]
    saves: Saves
    constants: tuple[int, ...]
    forward: TracedFunction
    backward: TracedFunction


def differentiate(
    function: TracedFunction, request: Request, wanted: Sequence[str], shares_outputs: bool
) -> Halves:
    """Unless it `shares_outputs` with the caller, who may change them, one that is needed is saved as a
    copy."""
    names, flat = list(request.examples), Flat(function.differentiated, function.signature, request.leaves)
    places, seeded, reached = [*map(names.index, wanted)], list[int](), list[str]()

    def joint(leaves: Sequence[Any]) -> list[torch.Tensor]:
        """The outputs, a stand-in for the gradient of each that has one, and the leaves' gradients."""
        with torch.enable_grad():
            sources = [leaves[place].requires_grad_() for place in places]
            outputs = flat(leaves)
        seeded[:] = [position for position, output in enumerate(outputs) if output.requires_grad]
        # A view of what was later written to is made again, and belongs to the forward.
        for output in outputs:
            torch._sync(output)
        seeds = [torch.empty_like(outputs[position]) for position in seeded]
        before = [*map(_as_it_is_now, (*outputs, *seeds))]
        grads = _pull_back([outputs[position] for position in seeded], sources, seeds)
        reached[:] = [name for name, grad in zip(wanted, grads, strict=True) if grad is not None]
        return [*before, *(grad for grad in grads if grad is not None)]

    def read(captured: Captured) -> Halves:
        header, steps = captured.read(request)
        content = describe(steps, header.assertions(captured.stand_ins.shape_env))
        with captured.stand_ins.mode:
            insert_deferred_runtime_asserts(captured.module, captured.stand_ins.shape_env, request.name)
        graph = _Joint(captured, seeded, flat, [*map(names.index, reached)], steps.is_random)
        steps.outputs = steps.outputs[: len(graph.outputs)]
        signature = header.signature(steps, request.leaves.structure, flat.groups, ())
        # Computed again after a change, a shared output would take every argument, and draw anew.
        saves = graph.choose_saves(shares_outputs and not graph.is_random and not graph.unread)
        content = digest(content, repr(signature), repr(saves), function.fingerprint, str(request.device))
        settings = replace(function.settings, specialize=graph.static_tensors())
        return Halves(
            signature,
            tuple(reached),
            saves,
            tuple(position for position in range(len(graph.results)) if position not in seeded),
            TracedFunction(graph.forward, PACKED, settings, content, graph.forward_from_source),
            TracedFunction(graph.backward, PACKED, settings, content, graph.backward_from_source),
        )

    return capture(request, joint, read, decompositions.FOR_GRADIENTS)


def _as_it_is_now(tensor: torch.Tensor) -> torch.Tensor:
    """Its value, whatever a kernel in the backward then writes to it."""
    return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor


def _is_foreign(node: Node) -> bool:
    """Whether it is a launch or an extension's op, of which nothing says what layouts it takes."""
    return isinstance(node.target, torch._ops.OpOverload) and node.target.namespace not in ("aten", "prims")


def _pull_back(outputs: list[Any], sources: list[Any], seeds: list[Any]) -> Sequence[Any]:
    if not outputs:
        return [None] * len(sources)
    # Given tensors, `grad` would turn off our TorchFunctionModes, which a Function's backward needs too.
    ends, starts = ([*map(torch.autograd.graph.get_gradient_edge, group)] for group in (outputs, sources))
    return torch.autograd.grad(ends, starts, seeds, allow_unused=True, create_graph=torch.is_grad_enabled())


class _Joint:
    def __init__(
        self, captured: Captured, seeded: list[int], source: Flat, differentiated: list[int], is_random: bool
    ) -> None:
        """`seeded` has the outputs that have a gradient, and `differentiated` the leaves that get
        one."""
        self._module, self._source = captured.module, source
        self._seeded, self._differentiated = list(seeded), differentiated
        self._leaves = captured.stand_ins.values
        self._inputs = dict(
            zip(captured.inputs, self._module.graph.find_nodes(op="placeholder"), strict=True)
        )
        returned: list[Node] = list(self._module.graph.output_node().args[0])  # type: ignore[arg-type]
        last = len(returned) - len(differentiated)
        first = last - len(seeded)
        self.outputs, self._seeds, self._grads = returned[:first], returned[first:last], returned[last:]
        self._cut = cut.Cut(self._module.graph, self._seeds, self._grads)
        self.is_random = is_random
        self.unread = tuple(name for name, node in self._inputs.items() if self._is_unread(node))
        self.results = list(self.outputs)  # of the forward

    def _is_unread(self, node: Node) -> bool:
        """A 0-d tensor may be on the CPU, where the runtime would not make its blank."""
        fake = node.meta["val"]
        return isinstance(fake, torch.Tensor) and fake.dim() > 0 and node not in self._cut.needed

    def choose_saves(self, shares_outputs: bool) -> Saves:
        values = []
        for node in self._cut.saved:
            if not (shares_outputs and node in self.outputs):
                self.results.append(node)
            position = len(self.results) - 1 - self.results[::-1].index(node)
            values.append(SavedValue(node.name, TensorType(name_of(node.meta["val"].dtype), ()), position))
        return Saves(self.unread, tuple(values))

    def static_tensors(self) -> list[str]:
        """Those of the packed leaves that have no symbols here, and so are faster to trace without."""
        fakes = filter(torch.is_tensor, self._leaves.values())
        return [
            f"tensors_{i}"
            for i, x in enumerate(fakes)
            if all(type(n) is int for n in (*x.shape, *x.stride()))
        ]

    def _unpacked(
        self, tensors: Sequence[Any], ints: Sequence[Any], floats: Sequence[Any]
    ) -> tuple[dict[str, Any], list[Any]]:
        """The leaves, and the tensors after them. A leaf that was pinned is known already."""
        rest = {torch.Tensor: iter(tensors), int: iter(ints), float: iter(floats)}
        leaves = {}
        for name, old in self._leaves.items():
            kind = float if isinstance(old, float | torch.SymFloat) else int
            value = next(rest[torch.Tensor if torch.is_tensor(old) else kind])
            leaves[name] = value if is_input(old) else old
        return leaves, list(rest[torch.Tensor])

    def _placed(self, leaves: dict[str, Any]) -> dict[Node, Any]:
        return {node: leaves[name] for name, node in self._inputs.items()}

    def forward(self, *packed: Any) -> list[Any]:
        nodes = itertools.takewhile(lambda node: node not in self._seeds, self._module.graph.nodes)
        return replay(
            self._module, self._placed(self._unpacked(*packed)[0]), self.results, [*filter(is_check, nodes)]
        )

    def backward(self, *packed: Any) -> list[Any]:
        leaves, tensors = self._unpacked(*packed)
        saved, grads = tensors[: len(self._cut.saved)], tensors[len(self._cut.saved) :]
        pairs = zip(self._seeds, self._seeded, strict=True)
        seeds = {seed: grads[position] for seed, position in pairs if grads[position] is not None}
        if any(map(_is_foreign, self._module.graph.nodes)):
            # The `contiguous()` before such a call left no trace where it had nothing to do.
            seeds = {seed: laid_out_like(grad, seed.meta["val"]) for seed, grad in seeds.items()}
        known = self._placed(leaves) | dict(zip(self._cut.saved, saved, strict=True)) | seeds
        zeros = vanishing(self._module, seeds, {*self._seeds} - seeds.keys())
        results = replay(self._module, known, self._grads, self._cut.facts, zeros)
        return [
            x.new_empty(0, dtype=torch.bool) if node in zeros else x
            for node, x in zip(self._grads, results, strict=True)
        ]

    # The graph has lost the function's detaches and custom backwards, so a second derivative
    # goes back to the function.

    def _refuse_if_random(self) -> None:
        if self.is_random:
            raise Refused(
                "a second derivative would draw its random numbers again; pass them in as an argument"
            )

    def forward_from_source(self, *packed: Any) -> list[Any]:
        self._refuse_if_random()
        with torch.no_grad():
            saved = [value.detach() for value in self.forward(*packed)[len(self.outputs) :]]
        return [*self._source(list(self._unpacked(*packed)[0].values())), *saved]

    def backward_from_source(self, *packed: Any) -> list[Any]:
        self._refuse_if_random()
        named, tensors = self._unpacked(*packed)
        leaves = [x.contiguous() if name in self.unread else x for name, x in named.items()]
        grads = tensors[len(self._cut.saved) :]
        given = [position for position in self._seeded if grads[position] is not None]
        with torch.enable_grad():
            for place in self._differentiated:
                leaf = leaves[place]  # As a node of its own, in case the same tensor is passed twice.
                leaves[place] = leaf.view_as(leaf) if leaf.requires_grad else leaf.detach().requires_grad_()
            outputs = self._source(leaves)
        sources = [leaves[place] for place in self._differentiated]
        found = _pull_back([outputs[p] for p in given], sources, [grads[p] for p in given])
        return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(sources, found, strict=True)]
