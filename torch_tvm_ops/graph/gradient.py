"""Reverse-mode differentiation of a graph.

Every Relax operator is lowered to a few kinds of tensor, so a rule for each kind and a derivative
for each scalar function cover them all, at symbolic shapes. The result is again a graph: it is
fused and scheduled like any other, and can itself be differentiated. It recomputes what it needs
of the forward pass, which costs no memory traffic once fused. Gradients of narrow floats stay in
float32 until they are returned.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce as fold_left

from ..spec import dtypes
from . import index, scalar, shaping
from .inverse import invert
from .node import Node, substitute, walk
from .scalar import apply, cast, select
from .tensor import (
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
    scan,
)


class MissingRule(Exception):
    pass


def _mul(*factors: scalar.Value) -> Node:
    return fold_left(lambda a, b: apply("mul", a, b), factors)  # type: ignore[return-value]


def _inverse(value: Node) -> Node:
    return apply("divide", 1, value)


def _square_plus(x: Node, sign: int, offset: int) -> Node:
    return apply("add" if sign > 0 else "sub", offset, _mul(x, x))


def _share(x: Node, other: Node, wins: Node) -> Node:
    """A tie splits the gradient."""
    return select(apply("eq", x, other), cast(0.5, x.dtype), cast(wins, x.dtype))


def _pow(y: Node, x: Node, p: Node) -> list[scalar.Value]:
    base = select(apply("eq", p, 0), 0, _mul(p, apply("pow", x, apply("sub", p, 1))))
    flat = apply("and", apply("eq", x, 0), apply("le", 0, p))
    return [base, select(flat, 0, _mul(y, apply("log", x)))]


def _gauss(x: Node, sign: int) -> Node:
    return _mul(apply("exp", apply("neg", _mul(x, x))), sign * 2 / math.sqrt(math.pi))


def _larger(y: Node, a: Node, b: Node) -> list[scalar.Value]:
    return [_share(p, q, scalar.negation(apply("lt", p, q))) for p, q in ((a, b), (b, a))]


# From a result and its arguments to the partial derivative for each argument.
_PARTIALS: dict[str, Callable[..., list[scalar.Value]]] = {
    "add": lambda y, a, b: [1, 1],
    "sub": lambda y, a, b: [1, -1],
    "neg": lambda y, x: [-1],
    "mul": lambda y, a, b: [b, a],
    "fma": lambda y, a, b, c: [b, a, 1],
    "divide": lambda y, a, b: [_inverse(b), apply("neg", _mul(y, _inverse(b)))],
    "normalizer": lambda y, x: [apply("neg", _mul(y, y))],
    "sigmoid": lambda y, x: [_mul(y, apply("sub", 1, y))],
    "exp": lambda y, x: [y],
    "exp2": lambda y, x: [_mul(y, math.log(2))],
    "exp10": lambda y, x: [_mul(y, math.log(10))],
    "expm1": lambda y, x: [apply("add", y, 1)],
    "log": lambda y, x: [_inverse(x)],
    "log2": lambda y, x: [_inverse(_mul(x, math.log(2)))],
    "log10": lambda y, x: [_inverse(_mul(x, math.log(10)))],
    "log1p": lambda y, x: [_inverse(apply("add", x, 1))],
    "sqrt": lambda y, x: [apply("divide", 0.5, y)],
    "rsqrt": lambda y, x: [_mul(y, y, y, -0.5)],
    "sin": lambda y, x: [apply("cos", x)],
    "cos": lambda y, x: [apply("neg", apply("sin", x))],
    "tan": lambda y, x: [_square_plus(y, 1, 1)],
    "asin": lambda y, x: [apply("rsqrt", _square_plus(x, -1, 1))],
    "acos": lambda y, x: [apply("neg", apply("rsqrt", _square_plus(x, -1, 1)))],
    "atan": lambda y, x: [_inverse(_square_plus(x, 1, 1))],
    "sinh": lambda y, x: [apply("cosh", x)],
    "cosh": lambda y, x: [apply("sinh", x)],
    "tanh": lambda y, x: [_square_plus(y, -1, 1)],
    "asinh": lambda y, x: [apply("rsqrt", _square_plus(x, 1, 1))],
    "acosh": lambda y, x: [apply("rsqrt", _square_plus(x, 1, -1))],
    "atanh": lambda y, x: [_inverse(_square_plus(x, -1, 1))],
    "erf": lambda y, x: [_gauss(x, 1)],
    "erfc": lambda y, x: [_gauss(x, -1)],
    "fabs": lambda y, x: [apply("sub", *(cast(apply("lt", *p), x.dtype) for p in ((0, x), (x, 0))))],
    "pow": _pow,
    "atan2": lambda y, a, b: [
        apply("divide", n, apply("add", _mul(a, a), _mul(b, b))) for n in (b, apply("neg", a))
    ],
    "hypot": lambda y, a, b: [apply("divide", a, y), apply("divide", b, y)],
    "fmod": lambda y, a, b: [1, apply("neg", apply("trunc", apply("divide", a, b)))],
    **dict.fromkeys(("max", "fmax"), _larger),
    **dict.fromkeys(("min", "fmin"), lambda y, a, b: _larger(y, b, a)),
}
_FLAT = ("floor", "ceil", "trunc", "round", "rint", "detach")


def _load_gradients(value: Node, seed: Node, active: set[Tensor]) -> Iterator[tuple[Node, Node, Node]]:
    """(load, its gradient, where it counts) for each load of an active tensor in `value`."""
    nodes = list(walk(value))
    live: set[Node] = set()
    for node in nodes:
        is_source = node.op == "load" and node.attr in active
        follows = node.op not in ("load", *_FLAT) and not live.isdisjoint(node.args)
        if dtypes.is_float(node.dtype) and (is_source or follows):
            live.add(node)
    # A branch that was not selected gets no gradient at all, so its NaNs do not leak as 0 * NaN.
    pending: dict[Node, dict[Node, Node]] = defaultdict(dict, {value: {index.TRUE: seed}})

    def send(node: Node, gradient: Node, where: Node) -> None:
        if node in live:
            gradient = cast(gradient, dtypes.widened(node.dtype))
            known = pending[node].get(where)
            pending[node][where] = gradient if known is None else apply("add", known, gradient)

    for node in reversed(nodes):
        if node not in live or not (parts := pending.pop(node, None)):
            continue
        where, gradient = next(iter(parts.items()))
        if len(parts) > 1:
            where = fold_left(lambda a, b: apply("or", a, b), parts)
            gradient = fold_left(lambda a, b: apply("add", a, b), (select(w, g, 0) for w, g in parts.items()))
        if node.op == "load":
            yield node, gradient, where
        elif node.op == "cast":
            send(node.args[0], gradient, where)
        elif node.op == "average":
            send(node.args[0], node.rebuilt([gradient, node.args[1]]), where)
        elif node.op == "select":
            send(node.args[1], gradient, scalar.all_of(where, node.args[0]))
            send(node.args[2], gradient, scalar.all_of(where, scalar.negation(node.args[0])))
        elif node.op in _PARTIALS:
            for arg, partial in zip(node.args, _PARTIALS[node.op](node, *node.args), strict=True):
                send(arg, _mul(gradient, partial), where)
        else:
            raise MissingRule(f"the function {node.op}")


def _route(load: Node, gradient: Node, axes: Sequence[Node]) -> Tensor:
    """Sums `gradient`, which has a value at each point of `axes`, into the loaded elements."""
    source: Tensor = load.attr
    *indices, mask = load.args
    gradient = scalar.choose(mask, gradient, 0)
    flat = index.flatten(indices, source.shape)
    for is_flat in (False, True):  # A reshape can be inverted only as a flat offset.
        at = [index.axis(size) for size in source.shape]
        target = positions(at)
        inverse = invert([flat], axes, [source.offset(target)]) if is_flat else invert(indices, axes, target)
        if inverse is not None:
            value = scalar.choose(inverse.reached, substitute(gradient, inverse.values), 0)
            if inverse.free:
                return Reduce(value.dtype, source.shape, tuple(at), value, "add", tuple(inverse.free))
            return Map(value.dtype, source.shape, tuple(at), value)
    zeros = shaping.full(source.shape, 0, gradient.dtype)
    return Scatter(gradient.dtype, source.shape, tuple(axes), gradient, "add", zeros, tuple(indices), mask)


def _count(tensor: Reduce, condition: Node) -> Node:
    hits = cast(condition, tensor.dtype)
    return Reduce(tensor.dtype, tensor.shape, tensor.axes, hits, "add", tensor.over)[positions(tensor.axes)]


def _reduce_seed(tensor: Reduce, gradient: Node) -> Node:
    at, value = positions(tensor.axes), tensor.value
    if tensor.kind == "add":
        return gradient
    if tensor.kind == "mul":  # the product of the others, which division alone gets wrong at zero
        is_zero = apply("eq", value, 0)
        nonzero = select(is_zero, 1, value)
        rest = Reduce(tensor.dtype, tensor.shape, tensor.axes, nonzero, "mul", tensor.over)[at]
        zero_part = select(is_zero, value, 1)
        zeros = Reduce(tensor.dtype, tensor.shape, tensor.axes, zero_part, "mul", tensor.over)[at]
        alone = cast(apply("eq", _count(tensor, is_zero), 1), tensor.dtype)
        return _mul(gradient, apply("divide", rest, nonzero), select(is_zero, alone, zeros))
    wins = apply("or", apply("eq", value, tensor[at]), apply("ne", value, value))
    if not tensor.first_wins:
        return select(wins, apply("divide", gradient, _count(tensor, wins)), 0)
    place = cast(index.flatten(positions(tensor.over), [a.args[0] for a in tensor.over]), "int64")
    ranks = select(wins, place, scalar.identity("min", "int64"))
    first = Reduce("int64", tensor.shape, tensor.axes, ranks, "min", tensor.over)
    return select(apply("eq", place, first[at]), gradient, 0)


def _scan_seed(tensor: Scan, gradient: Tensor) -> Tensor:
    along = tensor.along

    def running(kind: str, source: Tensor) -> Tensor:
        return scan(kind, source.shape, along, lambda at: source[at])

    def from_the_end(source: Tensor) -> Tensor:
        return shaping.flip(running("add", shaping.flip(source, along)), along)

    if tensor.kind == "add":
        return from_the_end(gradient)
    if tensor.kind != "mul":
        raise MissingRule(f"a running {tensor.kind}")
    # Before the first zero, divide. At it, use the products that leave it out. After it, nothing.
    x = Map(tensor.dtype, tensor.shape, tensor.axes, tensor.value)
    zeros = running("add", shaping.each(lambda v: cast(apply("eq", v, 0), "int32"), x))
    is_first = shaping.each(lambda v, n: apply("and", apply("eq", v, 0), apply("eq", n, 1)), x, zeros)
    without = running("mul", shaping.each(lambda v, first: select(first, 1, v), x, is_first))
    plain, special = (from_the_end(shaping.each(_mul, gradient, t)) for t in (tensor, without))

    def element(v: Node, n: Node, first: Node, a: Node, b: Node) -> Node:
        return select(first, b, select(apply("eq", n, 0), apply("divide", a, v), 0))

    return shaping.each(element, x, zeros, is_first, plain, special)


def _scatter_seeds(tensor: Scatter, gradient: Tensor) -> tuple[Tensor, Node]:
    """The gradient of the base, and that of the value at each point."""

    def over(kind: str, base: Tensor, value: Node) -> Tensor:
        return Scatter(base.dtype, base.shape, tensor.axes, value, kind, base, tensor.indices, tensor.mask)

    at, value, dtype = tensor.indices, tensor.value, gradient.dtype
    if tensor.kind == "add":
        return gradient, gradient[at]
    if tensor.kind == "set":
        return over("set", gradient, cast(0, dtype)), gradient[at]
    if tensor.kind == "mul":
        zero_base = shaping.each(lambda v: cast(apply("eq", v, 0), dtype), tensor.base)
        zeros = over("add", zero_base, cast(apply("eq", value, 0), dtype))
        safe_base = shaping.each(lambda v: select(apply("eq", v, 0), 1, v), tensor.base)
        rest = over("mul", safe_base, select(apply("eq", value, 0), 1, value))

        def others(v: Node, g: Node, count: Node, total: Node) -> Node:
            is_zero = apply("eq", v, 0)
            is_open = apply("eq", count, cast(is_zero, dtype))
            return select(is_open, _mul(g, apply("divide", total, select(is_zero, 1, v))), 0)

        return shaping.each(others, tensor.base, gradient, zeros, rest), others(
            value, gradient[at], zeros[at], rest[at]
        )
    base_wins = shaping.each(lambda v, y: cast(apply("eq", v, y), dtype), tensor.base, tensor)
    wins = cast(apply("eq", value, tensor[at]), dtype)
    share = shaping.each(lambda g, n: apply("divide", g, n), gradient, over("add", base_wins, wins))
    return shaping.each(_mul, base_wins, share), _mul(wins, share[at])


def _pull_back(tensor: Computed, gradient: Tensor, active: set[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    axes, at, mask = list(tensor.axes), positions(tensor.axes), index.TRUE
    if isinstance(tensor, Reduce):
        axes, seed = [*axes, *tensor.over], _reduce_seed(tensor, gradient[at])
    elif isinstance(tensor, Scan):
        seed = _scan_seed(tensor, gradient)[at]
    elif isinstance(tensor, Scatter):
        of_base, seed = _scatter_seeds(tensor, gradient)
        mask = tensor.mask
        yield tensor.base, of_base
    else:
        seed = gradient[at]
    for load, part, where in _load_gradients(tensor.value, seed, active):
        yield load.attr, _route(load, scalar.choose(mask, select(where, part, 0), 0), axes)


def differentiate(seeds: Iterable[tuple[Tensor, Tensor]], wanted: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of `wanted`, in float32 or float64, given (output, its gradient) pairs."""
    parts: dict[Tensor, list[Tensor]] = defaultdict(list)
    for output, gradient in seeds:
        parts[output].append(gradient)
    tensors = list(reachable(parts))
    active = set(wanted)
    for tensor in tensors:
        if dtypes.is_float(tensor.dtype) and not active.isdisjoint(tensor.sources()):
            active.add(tensor)

    def total(tensor: Tensor) -> Tensor:
        dtype = dtypes.widened(tensor.dtype)

        def element(at: list[Node]) -> Node:
            terms = [cast(part[at], dtype) for part in parts[tensor]] or [cast(0, dtype)]
            return fold_left(lambda a, b: apply("add", a, b), terms)

        return compute(tensor.shape, element)

    done: set[Call] = set()
    for tensor in reversed(tensors):
        if tensor not in active or tensor in wanted or not parts[tensor]:
            continue
        try:
            if isinstance(tensor, Result):
                if (call := tensor.call) in done:
                    continue
                if call.pullback is None:
                    raise MissingRule("")
                done.add(call)
                pairs = list(call.pullback(*(total(r) if r and parts[r] else None for r in call.results)))
            else:
                assert isinstance(tensor, Computed)
                pairs = list(_pull_back(tensor, total(tensor), active))
        except MissingRule as error:
            inner = f"{error} in " if str(error) else ""
            raise MissingRule(f"there is no rule for {inner}{tensor.origin or 'an operator'}") from None
        for source, gradient in pairs:
            parts[source].append(gradient)
    return [total(tensor) for tensor in wanted]
