"""Derivatives of scalar expressions: one for each function, and the chain rule that joins them."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from functools import partial
from functools import reduce as fold_left
from typing import NamedTuple

from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.node import Node, walk
from torch_tvm_ops.compiler.ir.scalar import apply, cast, negation, select
from torch_tvm_ops.compiler.ir.tensor import Map, Tensor, compute
from torch_tvm_ops.spec import dtypes


class MissingRule(Exception):
    pass


class Only(NamedTuple):
    """A partial derivative where a condition holds. Elsewhere the argument gets no gradient at all,
    which differs from a factor of 0 when the incoming gradient is infinite: in sqrt(max(x, 0)), a
    negative x gets 0 and not NaN."""

    where: Node
    partial: scalar.Value


def with_gradient_of(stand_in: Node, value: Node) -> Node:
    """`value`, differentiated as if it were `stand_in`. A forward computes `value` alone.

    The formula that is best for a value may have kinks that cancel, as max(a, b) and |a - b| do in
    log_add_exp. The chain rule would give each kink a derivative by convention, and their sum is wrong.
    """
    return Node("detach", value.dtype, [value, stand_in]) if dtypes.is_float(value.dtype) else value


def computed_as(loops: Tensor, stand_in: Tensor) -> Tensor:
    """A tensor that we generate, with the gradient of the call to ATen that it replaces."""
    return compute(
        stand_in.shape, lambda at: with_gradient_of(stand_in[at], scalar.cast(loops[at], stand_in.dtype))
    )


def forget_stand_in(tensor: Tensor) -> None:
    """Makes what `computed_as` gave a plain tensor, for all its readers. It then has its own gradient."""
    assert isinstance(tensor, Map)
    if tensor.value.op == "detach":
        tensor.value = tensor.value.args[0]


def product(*factors: scalar.Value) -> Node:
    return fold_left(lambda a, b: apply("mul", a, b), factors)  # type: ignore[return-value]


def _inverse(value: Node) -> Node:
    return apply("divide", 1, value)


def _square_plus(x: Node, sign: int, offset: int) -> Node:
    return apply("add" if sign > 0 else "sub", offset, product(x, x))


def _sign(x: Node) -> Node:
    return apply("sub", cast(apply("lt", 0, x), x.dtype), cast(apply("lt", x, 0), x.dtype))


def _gauss(x: Node, sign: int) -> Node:
    return product(apply("exp", apply("neg", product(x, x))), sign * 2 / math.sqrt(math.pi))


def _pow(y: Node, x: Node, p: Node) -> list[scalar.Value | Only]:
    is_flat = apply("and", apply("eq", x, 0), apply("le", 0, p))
    return [
        Only(apply("ne", p, 0), product(p, apply("pow", x, apply("sub", p, 1)))),
        select(is_flat, 0, product(y, apply("log", x))),
    ]


def _over(length: Node, *sides: Node) -> list[scalar.Value | Only]:
    """Each side over a length, and 0 at the origin."""
    return [Only(apply("ne", length, 0), apply("divide", side, length)) for side in sides]


def _extreme(op: str, y: Node, a: Node, b: Node) -> list[scalar.Value | Only]:
    """The argument that loses gets nothing, and a tie splits the gradient."""

    def loses(own: Node, other: Node) -> Node:
        is_beaten = apply("lt", own, other) if op.endswith("max") else apply("lt", other, own)
        drops_nan = op.startswith("f")
        return apply("or", is_beaten, apply("ne", own, own)) if drops_nan else is_beaten

    share = select(apply("eq", a, b), cast(0.5, y.dtype), 1)
    return [Only(negation(loses(a, b)), share), Only(negation(loses(b, a)), share)]


# From a result and its arguments to the partial derivative for each argument.
_PARTIALS: dict[str, Callable[..., list[scalar.Value | Only]]] = {
    "add": lambda y, a, b: [1, 1],
    "sub": lambda y, a, b: [1, -1],
    "neg": lambda y, x: [-1],
    "mul": lambda y, a, b: [b, a],
    "fma": lambda y, a, b, c: [b, a, 1],
    "divide": lambda y, a, b: [_inverse(b), apply("neg", product(y, _inverse(b)))],
    "normalizer": lambda y, x: [apply("neg", product(y, y))],
    "sigmoid": lambda y, x: [product(y, apply("sub", 1, y))],
    "exp": lambda y, x: [y],
    "exp2": lambda y, x: [product(y, math.log(2))],
    "exp10": lambda y, x: [product(y, math.log(10))],
    "expm1": lambda y, x: [apply("add", y, 1)],
    "log": lambda y, x: [_inverse(x)],
    "log2": lambda y, x: [_inverse(product(x, math.log(2)))],
    "log10": lambda y, x: [_inverse(product(x, math.log(10)))],
    "log1p": lambda y, x: [_inverse(apply("add", x, 1))],
    "sqrt": lambda y, x: [apply("divide", 0.5, y)],
    "rsqrt": lambda y, x: [product(y, y, y, -0.5)],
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
    "fabs": lambda y, x: [_sign(x)],
    "copysign": lambda y, a, b: [product(_sign(a), _sign(y)), Only(index.FALSE, 0)],
    "pow": _pow,
    "atan2": lambda y, a, b: _over(apply("add", product(a, a), product(b, b)), b, apply("neg", a)),
    "hypot": lambda y, a, b: _over(y, a, b),
    "fmod": lambda y, a, b: [1, apply("neg", apply("trunc", apply("divide", a, b)))],
    **{op: partial(_extreme, op) for op in ("max", "min", "fmax", "fmin")},
}
_FLAT = ("floor", "ceil", "trunc", "round", "rint")


def _passes_gradient_to(node: Node) -> tuple[Node, ...]:
    if node.op == "detach":
        return node.args[1:]  # the stand-in, if it has one
    return () if node.op in ("load", *_FLAT) else node.args


def load_gradients(value: Node, seed: Node, active: Container[Tensor]) -> Iterator[tuple[Node, Node, Node]]:
    """(load, its gradient, where it counts) for each load of an active tensor in `value`."""
    nodes = list(walk(value))
    live: set[Node] = set()
    for node in nodes:
        is_source = node.op == "load" and node.attr in active
        follows = not live.isdisjoint(_passes_gradient_to(node))
        if dtypes.is_float(node.dtype) and (is_source or follows):
            live.add(node)
    # A branch that was not selected gets no gradient at all, so its NaNs do not leak as 0 * NaN.
    pending: dict[Node, dict[Node, Node]] = defaultdict(dict, {value: {index.TRUE: seed}})

    def send(node: Node, gradient: Node, where: Node) -> None:
        if node in live and where is not index.FALSE:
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
        elif node.op in ("cast", "detach"):
            send(node.args[-1], gradient, where)
        elif node.op == "average":
            send(node.args[0], node.rebuilt([gradient, node.args[1]]), where)
        elif node.op == "select":
            send(node.args[1], gradient, scalar.all_of(where, node.args[0]))
            send(node.args[2], gradient, scalar.all_of(where, negation(node.args[0])))
        elif node.op in _PARTIALS:
            for arg, rule in zip(node.args, _PARTIALS[node.op](node, *node.args), strict=True):
                counts, factor = rule if isinstance(rule, Only) else (index.TRUE, rule)
                send(arg, product(gradient, factor), scalar.all_of(where, counts))
        else:
            raise MissingRule(f"the function {node.op}")
