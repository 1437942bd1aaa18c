"""A traced op's entry in a bundle's manifest."""

from collections.abc import Iterable
from typing import Any

import torch

from torch_tvm_ops.builder.family import Split
from torch_tvm_ops.errors import BundleError, CompileError, DefinitionError
from torch_tvm_ops.frontends.traced.function import PACKED
from torch_tvm_ops.pytorch.op import qualified
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.arrangement import SINGLE, Arrangement, Layout
from torch_tvm_ops.spec.dtypes import DTYPES, name_of
from torch_tvm_ops.spec.expr import Expr
from torch_tvm_ops.spec.gradient import SavedValue, Saves, with_free_output_names
from torch_tvm_ops.spec.reader import check_name
from torch_tvm_ops.spec.schema import SCALARS, Argument, Schema, TensorKind
from torch_tvm_ops.spec.signature import DYNAMIC, Parameter, Signature, TensorType

from .record import Record
from .stored import StoredTracedOp
from .variants import read_variant, write_variant

_FLAGS = (False, True)
_TENSORS = [
    TensorKind(a, True, False, b, c) for a in _FLAGS for b, c in ((False, False), (True, False), (True, True))
]
_OTHERS = [
    f"{kind}{none}" for name in SCALARS for kind in (name, f"list[{name}]") for none in ("", " | None")
]
_TYPES: dict[str, TensorKind | str] = {
    **{str(kind): kind for kind in _TENSORS},
    **{kind: kind for kind in _OTHERS},
}
_RESULTS = {"Tensor": TensorKind(), "list[Tensor]": TensorKind(is_list=True)}


def write_traced_op(op: StoredTracedOp) -> dict[str, object]:
    return {
        "name": op.name,
        "parameters": [*map(_write_argument, op.schema.parameters)],
        "returns": [*map(str, op.schema.returns)],
        "mutates_args": op.schema.mutates,
        "fingerprint": op.fingerprint,
        "traces": [
            {"signature": _write_signature(signature), "variants": [*map(write_variant, variants)]}
            for signature, variants in op.traces.items()
        ],
        "gradients": [*map(_write_split, op.splits)],
    }


def read_traced_op(entry: Record) -> StoredTracedOp:
    name = entry.get("name", str)
    try:
        with entry:
            entry.require(qualified(name) == name, "name")
            returns = entry.items("returns", str)
            entry.require(set(returns) <= _RESULTS.keys(), "returns")
            parameters = tuple(map(_read_argument, entry.records("parameters")))
            mutates = tuple(entry.items("mutates_args", str))
            schema = Schema(parameters, tuple(map(_RESULTS.__getitem__, returns)), mutates, is_traced=True)
            traces = {}
            for trace in entry.records("traces"):
                with trace:
                    signature = _read_signature(trace.record("signature"), schema)
                    traces[signature] = [
                        read_variant(variant, signature) for variant in trace.records("variants")
                    ]
            splits = [_read_split(split, schema) for split in entry.records("gradients")]
            return StoredTracedOp(name, schema, entry.get("fingerprint", str), traces, splits)
    except (DefinitionError, CompileError) as error:
        raise BundleError(f"its op {name!r:.80} is invalid: {error}") from None


def check_splits(ops: list[StoredTracedOp]) -> None:
    """Each half of a gradient is there, and returns as many tensors as the runtime will take from it."""
    packed = {op.name: op for op in ops if op.schema == PACKED}
    for op in ops:
        for split in op.splits:
            results = len(split.signature.returns) + len(split.saves.values)
            for name, count in ((split.forward, results), (split.backward, len(split.gradients))):
                if name not in packed or any(len(s.returns) != count for s in packed[name].traces):
                    raise BundleError(f"the gradient of its op {op.name} does not fit {name!r:.80}")


def _write_argument(argument: Argument) -> dict[str, object]:
    default = argument.default
    default = name_of(default) if isinstance(default, torch.dtype) else default
    return {
        "name": argument.name,
        "type": str(argument.type),
        "keyword_only": argument.is_keyword_only,
        "default": [str(default) if isinstance(default, torch.device) else default] * argument.has_default,
    }


def _read_argument(entry: Record) -> Argument:
    with entry:
        entry.require((kind := entry.get("type", str)) in _TYPES, "type")
        default: Any = next(iter(defaults := entry.get("default", list)), None)
        if kind.startswith("dtype") and default is not None:
            entry.require(isinstance(default, str) and default in DTYPES, "default")
            default = DTYPES[default].torch
        default = tuple(default) if isinstance(default, list) else default
        name = check_name(entry.get("name", str), "the parameter")
        return Argument(name, _TYPES[kind], bool(defaults), default, entry.get("keyword_only", bool))


def _texts(formulas: Iterable[Expr]) -> list[str]:
    return [*map(expr.text, formulas)]


def _formulas(entry: Record, field: str) -> tuple[Expr, ...]:
    return tuple(map(expr.parse, entry.items(field, str)))


def _write_signature(signature: Signature) -> dict[str, object]:
    arrangement = signature.arrangement
    assert arrangement

    def leaf(kind: TensorType | str) -> dict[str, object]:
        if isinstance(kind, str):
            return {"type": kind}
        return {
            "type": kind.dtype,
            "shape": _texts(kind.shape),
            "strided": kind.strided,
            "on_cpu": kind.on_cpu,
        }

    return {
        "device": arrangement.device_type,
        "structure": arrangement.structure,
        "leaves": [{"name": p.name, **leaf(p.type)} for p in signature.parameters],
        "mutates": signature.mutates,
        "requires": _texts(signature.requires),
        "outputs": [
            {
                "dtype": output.dtype, "buffer": _texts(output.shape), "shape": _texts(layout.shape),
                "strides": _texts(layout.strides), "axes": layout.axes, "device": layout.device,
            }
            for output, layout in zip(signature.returns, arrangement.layouts, strict=True)
        ],
        "groups": arrangement.groups,
        "random": arrangement.is_random,
    }  # fmt: skip


def _read_leaf(entry: Record) -> Parameter:
    with entry:
        name, kind = check_name(entry.get("name", str), "the leaf"), entry.get("type", str)
        if not entry.has("shape"):
            entry.require(kind in ("int", "float", "bool"), "type")
            return Parameter(name, kind)
        entry.require(kind in DTYPES, "type")
        strided, on_cpu = entry.get("strided", bool), entry.get("on_cpu", bool)
        return Parameter(name, TensorType(kind, _formulas(entry, "shape"), strided=strided, on_cpu=on_cpu))


def _read_output(entry: Record) -> tuple[TensorType, Layout]:
    with entry:
        buffer = TensorType(entry.get("dtype", str), _formulas(entry, "buffer"))
        axes = tuple(entry.items("axes", int))
        layout = Layout(
            _formulas(entry, "shape"), _formulas(entry, "strides"), axes, entry.get("device", str)
        )
        entry.require(buffer.dtype in DTYPES, "dtype")
        entry.require(len(layout.shape) == len(layout.strides), "strides")
        entry.require(not axes or sorted(axes) == list(range(len(buffer.shape))), "axes")
        return buffer, layout


def _read_signature(entry: Record, schema: Schema) -> Signature:
    with entry:
        outputs = [*map(_read_output, entry.records("outputs"))]
        groups, layouts = tuple(entry.items("groups", int)), tuple(layout for _, layout in outputs)
        signature = Signature(
            tuple(map(_read_leaf, entry.records("leaves"))),
            tuple(buffer for buffer, _ in outputs),
            tuple(entry.items("mutates", str)),
            _formulas(entry, "requires"),
            arrangement=Arrangement(
                tuple(entry.items("structure", int)),
                entry.get("device", str),
                groups,
                layouts,
                entry.get("random", bool),
            ),
        )
        is_grouped = [n >= 0 for n in groups] == [kind.is_list for kind in schema.returns]
        entry.require(is_grouped and sum(1 if n == SINGLE else n for n in groups) == len(outputs), "groups")
        entry.require(set(signature.mutates) <= signature.inputs.keys(), "mutates")
        formulas = [
            *signature.requires,
            *(n for buffer, x in outputs for n in (*buffer.shape, *x.shape, *x.strides)),
        ]
        named = {name for formula in formulas for name in expr.symbols(formula)}
        entry.require(named <= {*signature.symbols, DYNAMIC}, "requires")
        return with_free_output_names(signature)


def _write_split(split: Split) -> dict[str, object]:
    return {
        "signature": _write_signature(split.signature),
        "wanted": split.wanted,
        "gradients": split.gradients,
        "unread": split.saves.unread,
        "saved": [value.type.dtype for value in split.saves.values],
        "constants": split.constants,
        "forward": split.forward,
        "backward": split.backward,
    }


def _read_split(entry: Record, schema: Schema) -> Split:
    with entry:
        signature = _read_signature(entry.record("signature"), schema)
        wanted, gradients, unread = (
            tuple(entry.items(field, str)) for field in ("wanted", "gradients", "unread")
        )
        entry.require({*wanted, *gradients, *unread} <= signature.inputs.keys(), "wanted")
        entry.require(set(saved := entry.items("saved", str)) <= DTYPES.keys(), "saved")
        values = (
            SavedValue("", TensorType(dtype, ()), n) for n, dtype in enumerate(saved, len(signature.returns))
        )
        constants, halves = (
            tuple(entry.items("constants", int)),
            (entry.get(h, str) for h in ("forward", "backward")),
        )
        return Split(signature, wanted, gradients, Saves(unread, tuple(values)), constants, *halves)
