"""Reverse-mode differentiation of a graph.

Every Relax operator is lowered to a few kinds of tensor, so a rule for each kind and a derivative
for each scalar function cover them all, at symbolic shapes. The result is again a graph: it is
fused and scheduled like any other, and can itself be differentiated. So a rule must be right
around its point as well as at it. It recomputes what it needs of the forward pass, which costs no
memory traffic once fused. Gradients of narrow floats stay in float32 until they are returned.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from functools import reduce as fold_left
from typing import NamedTuple

from torch_tvm_ops.compiler.ir import index, scalar, shaping
from torch_tvm_ops.compiler.ir.index import FALSE, TRUE
from torch_tvm_ops.compiler.ir.inverse import invert
from torch_tvm_ops.compiler.ir.kinds import Update
from torch_tvm_ops.compiler.ir.node import Node, find, substitute
from torch_tvm_ops.compiler.ir.scalar import apply, cast, select
from torch_tvm_ops.compiler.ir.tensor import (
    Call,
    Computed,
    Map,
    Reduce,
    Result,
    Scan,
    Scatter,
    Tensor,
    compute,
    positions,
    reachable,
)
from torch_tvm_ops.spec import dtypes

from .derivatives import MissingRule, load_gradients, product
from .products import Truncated, factor_gradients

__all__ = ["MissingRule", "differentiate", "is_extreme"]

Combination = Reduce | Scan | Scatter


class Part(NamedTuple):
    """What one reader of a tensor adds to its gradient.

    Both branches of an `if` are computed. The one not taken has a gradient of 0, which its operators
    might multiply by an infinity, so the `if`'s condition goes along and clears what they give.
    """

    tensor: Tensor
    gradient: Tensor
    is_used: Node = TRUE  # the same for all elements

    def only_if(self, condition: Node) -> "Part":
        if condition is TRUE:
            return self
        cleared = shaping.each(lambda g: select(condition, g, 0), self.gradient)
        return Part(self.tensor, cleared, scalar.all_of(condition, self.is_used))


def _route(load: Node, gradient: Node, axes: Sequence[Node]) -> Tensor:
    """Sums `gradient`, which has a value at each point of `axes`, into the loaded elements."""
    source: Tensor = load.attr
    *indices, mask = load.args
    gradient = scalar.choose(mask, gradient, 0)
    flat = index.flatten(indices, source.shape)
    for is_flat in (False, True):  # A reshape can be inverted only as a flat offset.
        at = [index.axis(size) for size in source.shape]
        target = positions(at)
        inverse = (
            invert([flat], axes, [index.flatten(target, source.shape)])
            if is_flat
            else invert(indices, axes, target)
        )
        if inverse is not None:
            value = scalar.choose(inverse.reached, substitute(gradient, inverse.values), 0)
            if inverse.free:
                return Reduce(value.dtype, source.shape, tuple(at), value, "add", tuple(inverse.free))
            return Map(value.dtype, source.shape, tuple(at), value)
    zeros = shaping.full(source.shape, 0, gradient.dtype)
    return Scatter(gradient.dtype, source.shape, tuple(axes), gradient, "add", zeros, tuple(indices), mask)


def _loops(tensor: Computed) -> tuple[Node, ...]:
    return (*tensor.axes, *tensor.over) if isinstance(tensor, Reduce) else tensor.axes


def _at_each_point(tensor: Combination, value: Node) -> Tensor:
    """`value`, an expression in `tensor`'s loops, as a tensor over them."""
    value = scalar.choose(tensor.mask, value, 0) if isinstance(tensor, Scatter) else value
    return Map(value.dtype, tuple(axis.args[0] for axis in _loops(tensor)), _loops(tensor), value)


def _terms(tensor: Combination) -> list[Tensor]:
    """What `tensor` combines: its values, and then a scatter's base."""
    return [_at_each_point(tensor, tensor.value), *([tensor.base] if isinstance(tensor, Scatter) else [])]


def _combined(tensor: Combination, kind: Update, terms: Sequence[Tensor]) -> Tensor:
    """Other terms, grouped as `tensor` groups its own."""
    other = replace(tensor, dtype=terms[0].dtype, kind=kind, value=terms[0][positions(_loops(tensor))])  # type: ignore[arg-type]
    return replace(other, base=terms[1]) if isinstance(other, Scatter) else other


def _spread(tensor: Combination, weights: Tensor) -> list[Tensor]:
    """For each of the `_terms`, the sum of `weights` over the elements of `tensor` that it goes into."""
    if isinstance(tensor, Scan):
        return [_scanned_back(tensor, weights)]
    if isinstance(tensor, Scatter):
        return [_at_each_point(tensor, weights[tensor.indices]), weights]
    return [_at_each_point(tensor, weights[positions(tensor.axes)])]


def _neighbour(scan: Scan, tensor: Tensor, steps: int) -> Node:
    """The element of `tensor` that the scan comes to so many steps later, or 0 past either end."""
    at = positions(scan.axes)
    position = index.add(at[scan.along], -steps if scan.is_reversed else steps)
    is_inside = scalar.inside(position, scan.shape[scan.along])
    return scalar.choose(is_inside, tensor[shaping.replaced(at, scan.along, position)], 0)


def _scanned_back(scan: Scan, weights: Tensor) -> Scan:
    """A term goes into all later elements, through the factors that follow it."""
    factor = scan.factor and _neighbour(scan, _at_each_point(scan, scan.factor), 1)
    value = weights[positions(scan.axes)]
    return Scan(value.dtype, scan.shape, scan.axes, value, "add", scan.along, not scan.is_reversed, factor)


def is_extreme(value: Node, extreme: Node) -> Node:
    """Whether `value` is the one that a maximum, a minimum or a median gave, which is NaN if any is."""
    return apply("or", apply("eq", value, extreme), apply("ne", value, value))


def _extreme_seed(tensor: Reduce, gradient: Node) -> Node:
    """Tied elements share the gradient, except in a pool."""
    at, value = positions(tensor.axes), tensor.value
    wins = (
        apply("eq", value, tensor[at]) if tensor.kind in ("fmax", "fmin") else is_extreme(value, tensor[at])
    )
    if not tensor.first_wins:
        count = Reduce(tensor.dtype, tensor.shape, tensor.axes, cast(wins, tensor.dtype), "add", tensor.over)
        return select(wins, apply("divide", gradient, count[at]), 0)
    # As in torch, it goes to the last NaN, or else to the first greatest element that is not padding.
    nowhere = scalar.identity("min", "int64")
    place = cast(index.flatten(positions(tensor.over), [a.args[0] for a in tensor.over]), "int64")
    rank = select(apply("ne", value, value), apply("neg", place), place)  # The least rank wins.
    if value.op == "select" and value.args[2] is scalar.identity(tensor.kind, tensor.dtype):
        wins = scalar.all_of(wins, value.args[0])
    first = Reduce("int64", tensor.shape, tensor.axes, select(wins, rank, nowhere), "min", tensor.over)
    return select(apply("eq", place, apply("max", first[at], apply("neg", first[at]))), gradient, 0)


def _term_gradients(tensor: Combination, gradient: Tensor) -> list[Tensor]:
    """The gradient of each of the `_terms`."""
    combine, spread = partial(_combined, tensor), partial(_spread, tensor)
    if tensor.kind == "add":
        return spread(gradient)
    if tensor.kind == "mul":
        return factor_gradients(tensor, gradient, _terms(tensor), combine, spread)
    if not isinstance(tensor, Scatter):
        raise MissingRule(f"a running {tensor.kind}")
    if tensor.kind == "set":
        zeros = _at_each_point(tensor, cast(0, gradient.dtype))
        return [spread(gradient)[0], combine("set", [zeros, gradient])]
    pairs = zip(_terms(tensor), spread(tensor), strict=True)
    wins = [shaping.each(lambda v, y: cast(apply("eq", v, y), gradient.dtype), *pair) for pair in pairs]
    shares = spread(shaping.each(partial(apply, "divide"), gradient, combine("add", wins)))
    return [shaping.each(product, *pair) for pair in zip(wins, shares, strict=True)]


def _pull_back(tensor: Computed, gradient: Tensor, active: set[Tensor]) -> Iterator[Part]:
    mask = tensor.mask if isinstance(tensor, Scatter) else TRUE
    if isinstance(tensor, Scan | Scatter) or (isinstance(tensor, Reduce) and tensor.kind == "mul"):
        of_value, *of_base = _term_gradients(tensor, gradient)
        seed = of_value[positions(_loops(tensor))]
        yield from map(Part, _terms(tensor)[1:], of_base)
    elif isinstance(tensor, Reduce) and tensor.kind != "add":
        seed = _extreme_seed(tensor, gradient[positions(tensor.axes)])
    else:
        seed = gradient[positions(tensor.axes)]
    seeds = [(tensor.value, seed)]
    if isinstance(tensor, Scan) and tensor.factor:
        seeds.append((tensor.factor, product(seed, _neighbour(tensor, tensor, -1))))
    for value, seed in seeds:
        for load, part, where in load_gradients(value, seed, active):
            routed = _route(load, scalar.choose(mask, select(where, part, 0), 0), _loops(tensor))
            is_branch = not where.axes and not any(flag.attr.shape for flag in find("load", where))
            yield Part(load.attr, routed, where if is_branch else TRUE)


def _pull_back_truncated(tensor: Truncated, gradient: Tensor) -> list[Part]:
    """A derivative that is right to some order comes from a form that is right to one more."""

    @cache
    def derivatives(order: int) -> list[Tensor]:
        return differentiate([(tensor.exact_to(order + 1), gradient)], tensor.variables)

    return list(map(Part, tensor.variables, Truncated.each(derivatives, [*tensor.variables, gradient])))


def differentiate(seeds: Iterable[tuple[Tensor, Tensor]], wanted: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of `wanted`, in float32 or float64, given (output, its gradient) pairs."""
    parts: dict[Tensor, list[Part]] = defaultdict(list)
    for output, gradient in seeds:
        parts[output].append(Part(output, gradient))
    tensors = list(reachable(parts))
    active = set(wanted)
    for tensor in tensors:
        if dtypes.is_float(tensor.dtype) and not active.isdisjoint(tensor.sources()):
            active.add(tensor)

    def total(tensor: Tensor) -> Tensor:
        dtype = dtypes.widened(tensor.dtype)

        def element(at: list[Node]) -> Node:
            terms = [cast(part.gradient[at], dtype) for part in parts[tensor]] or [cast(0, dtype)]
            return fold_left(lambda a, b: apply("add", a, b), terms)

        return compute(tensor.shape, element)

    # A call's results are taken together, at the first: by then the readers of them all have been seen.
    steps: dict[Tensor | Call, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor in active and tensor not in wanted:
            steps[tensor.call if isinstance(tensor, Result) else tensor].append(tensor)

    for tensor, *others in reversed(steps.values()):
        if not (readers := [part for each in (tensor, *others) for part in parts[each]]):
            continue
        try:
            if isinstance(tensor, Result):
                if (call := tensor.call).pullback is None:
                    raise MissingRule("")
                gradients = (total(r) if r and parts[r] else None for r in call.results)
                found = [Part(*pair) for pair in call.pullback(*gradients)]
            elif isinstance(tensor, Truncated):
                found = _pull_back_truncated(tensor, total(tensor))
            else:
                assert isinstance(tensor, Computed)
                found = list(_pull_back(tensor, total(tensor), active))
        except MissingRule as error:
            inner = f"{error} in " if str(error) else ""
            raise MissingRule(f"there is no rule for {inner}{tensor.origin or 'an operator'}") from None
        is_used = fold_left(partial(apply, "or"), (part.is_used for part in readers), FALSE)
        for part in found:
            parts[part.tensor].append(part.only_if(is_used))
    return [total(tensor) for tensor in wanted]
