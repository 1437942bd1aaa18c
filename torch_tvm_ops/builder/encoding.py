"""Writes signatures, variants and gradients as the tokens that csrc/runtime/description.h reads."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from torch_tvm_ops.spec import expr, reals
from torch_tvm_ops.spec.binding import Binding
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import DTYPES
from torch_tvm_ops.spec.expr import Expr
from torch_tvm_ops.spec.gradient import Saves, backward_signature, saving_signature
from torch_tvm_ops.spec.signature import DYNAMIC, Signature
from torch_tvm_ops.spec.target import CPU

from .variant import Facts, identity

_OPCODES = [
    "number",
    "symbol",
    "+",
    "-",
    "*",
    "//",
    "%",
    "ceildiv",
    "min",
    "max",
    "==",
    "!=",
    "<",
    "<=",
    ">",
    ">=",
    "and",
    "or",
    "not",
    "truth",
    "next_pow2",
    "unless",
    "skip",
    *reals.FUNCTIONS,
]
_KINDS = ("tensor", "int", "float", "bool")


def _join(*tokens: object) -> str:
    return " ".join(str(int(token) if isinstance(token, bool) else token) for token in tokens)


def _list(items: Iterable[object]) -> str:
    listed = list(items)
    return _join(len(listed), *listed)


def _steps(value: Expr, signature: Signature) -> list[tuple[str, int]]:
    if isinstance(value, int):
        return [("number", value)]
    if isinstance(value, str):
        return [("number", 0) if value == DYNAMIC else ("symbol", signature.symbols.index(value))]
    first, *rest = (_steps(arg, signature) for arg in value.args)
    if value.op == "if":
        return [*first, ("unless", len(rest[0]) + 1), *rest[0], ("skip", len(rest[1])), *rest[1]]
    if value.op in ("and", "or"):
        return [*first, (value.op, len(rest[0])), *rest[0], ("truth", 0)]
    return [*first, *(rest[0] if rest else ()), (value.op, 0)]


def _expression(value: Expr, signature: Signature) -> str:
    return _list(_join(_OPCODES.index(op), operand) for op, operand in _steps(value, signature))


def _operand(name: str, signature: Signature, stars: list[Expr]) -> str:
    if kind := signature.scalars.get(name):
        return _join(name, _KINDS.index(kind), signature.symbols.index(name), 0, -1, *[0] * 7)
    tensor = signature.tensors[name]
    slot = 0
    if tensor.strided:
        slot = signature.symbols.index(expr.address_symbol(name)) - len(tensor.shape)
    if tensor.dtype in DTYPES:
        dtype = DTYPES[tensor.dtype].code
    else:
        dtype = -1 - signature.dtype_variables.index(tensor.dtype)
    star = stars.index(tensor.shape[0]) if tensor.starred else -1
    flags = (tensor.strided, tensor.optional, name in signature.mutates, tensor.zeros)
    shape = _list(_expression(dim, signature) for dim in tensor.shape)
    return _join(name, 0, slot, dtype, star, *flags, tensor.is_dynamic, tensor.on_cpu, shape)


def encode_signature(signature: Signature) -> bytes:
    stars = list(dict.fromkeys(t.shape[0] for t in signature.inputs.values() if t.starred))
    slot = signature.symbols.index
    solutions = (
        _join(
            slot(s.symbol),
            signature.operands.index(s.tensor),
            s.axis,
            s.scale,
            _expression(s.offset, signature),
        )
        for s in signature.solutions
    )
    counts = (signature.parameters, signature.returns, signature.symbols, signature.dtype_variables, stars)
    return _join(
        *map(len, counts),
        _list(_operand(name, signature, stars) for name in signature.operands),
        _list(solutions),
        _list(_expression(condition, signature) for condition in signature.requires),
        _list(map(slot, signature.specialize)),
        _arrangement(signature),
        slot(expr.NUM_SMS) if signature.has_num_sms else -1,
        _list(_trait(name, signature) for name in signature.traits if name in signature.mentioned),
    ).encode()


def _trait(symbol: str, signature: Signature) -> str:
    subject = signature.traits[symbol]
    among = signature.operands if subject in signature.inputs else signature.dtype_variables
    return _join(signature.symbols.index(symbol), subject in signature.inputs, among.index(subject))


def _arrangement(signature: Signature) -> str:
    if (arrangement := signature.arrangement) is None:
        return _join(False, *[_list([])] * 3)

    def formulas(values: Iterable[Expr]) -> str:
        return _list(_expression(value, signature) for value in values)

    layouts = (_join(_list(x.axes), formulas(x.shape), formulas(x.strides)) for x in arrangement.layouts)
    return _join(True, _list(arrangement.structure), _list(arrangement.groups), _list(layouts))


def _key(signature: Signature, kind: Mapping[str, Any], device: torch.device | None) -> str:
    """`Frame::key`, for calls of a kind that `variant.identity` gives."""
    given = {t.dtype for name, t in signature.inputs.items() if name not in kind["absent"]}
    key = [DTYPES[kind["dtypes"][v]].code if v in given else -1 for v in signature.dtype_variables]
    absent = sum(1 << signature.operands.index(name) for name in kind["absent"])
    index = "@" if device is None else device.index if device.type == "cuda" else -1
    key += [absent - (absent >> 63 << 64)]
    return _list([*key, index, *(kind["specialized"][name] for name in signature.specialize)])


def encode_gradient(
    node_name: str, binding: Binding, saves: Saves, places: Sequence[int | None], forward: str, backward: str,
    fills_zeros: bool, constants: Collection[int],
) -> bytes:  # fmt: skip
    """`places` has, for each argument, which of the results of the op `backward` is its gradient. The
    results of `forward` at the positions in `constants` have none."""
    signature, case = binding.signature, Case(binding, CPU)
    dtypes = [
        -1 if isinstance(p.type, str) or p.name in case.absent else DTYPES[binding.dtype(p.type)].code
        for p in backward_signature(signature, (), saves).parameters
    ]
    given = [
        place
        for place, arg in zip(places, binding.arguments.values(), strict=True)
        if isinstance(arg, torch.Tensor)
    ]
    return _join(
        node_name,
        _list(getattr(arg, "requires_grad", False) for arg in binding.arguments.values()),
        _key(signature, identity(case), binding.device),
        backward,
        len(signature.parameters),
        len(signature.returns),
        _list(name in saves.unread for name in binding.arguments),
        _list(value.position for value in saves.values),
        fills_zeros,
        _list(dtypes),
        _list(-1 if place is None else place for place in given),
        _list(position in constants for position in range(len(saving_signature(signature, saves).returns))),
        signature.arrangement is not None,
        forward,
    ).encode()


def encode_variant(facts: Facts, signature: Signature, device: torch.device | None, copies: bool) -> bytes:
    """With no device, `description_for` in csrc/standalone/index.h fills in its number."""
    return _join(
        facts.general,
        copies,
        _key(signature, vars(facts), device),
        _list(_expression(condition, signature) for condition in facts.conditions),
        _list(name in facts.supplies for name in signature.outputs),
    ).encode()
