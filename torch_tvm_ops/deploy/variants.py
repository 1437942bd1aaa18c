"""A variant's entry in a bundle's manifest."""

import re

from torch_tvm_ops.builder.runtime import PRELOADS
from torch_tvm_ops.builder.variant import Facts
from torch_tvm_ops.errors import BundleError, DefinitionError
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.dtypes import DTYPES
from torch_tvm_ops.spec.reader import read_expr
from torch_tvm_ops.spec.signature import Signature
from torch_tvm_ops.spec.target import Target

from .record import Record
from .stored import StoredVariant


def write_variant(variant: StoredVariant) -> dict[str, object]:
    facts = variant.facts
    return {
        "facts": {
            "arch": facts.arch,
            "dtypes": facts.dtypes,
            "absent": facts.absent,
            "specialized": facts.specialized,
            "guards": facts.guards,
            "general": facts.general,
            "supplies": facts.supplies,
            "preloads": facts.preloads,
            "callees": [{"name": call["name"], "arguments": call["arguments"]} for call in facts.callees],
            "provisional": facts.provisional,
            **({"torch": facts.torch} if facts.torch else {}),
        },
        "library": variant.library,
        "source": variant.source,
    }


def read_variant(entry: Record, signature: Signature) -> StoredVariant:
    with entry, entry.record("facts") as part:
        facts = Facts(
            arch=part.get("arch", str),
            dtypes=part.table("dtypes", str),
            absent=part.items("absent", str),
            specialized=part.table("specialized", int),
            guards=part.items("guards", str),
            general=part.get("general", bool),
            supplies=part.items("supplies", str),
            preloads=part.items("preloads", str),
            callees=[_read_callee(call) for call in part.records("callees")],
            provisional=part.get("provisional", bool),
            torch=part.get("torch", str) if part.has("torch") else "",
        )
        _check_facts(facts, signature)
        return StoredVariant(facts, read_file(entry, "library"), read_file(entry, "source"))


def _read_callee(entry: Record) -> dict[str, object]:
    with entry:
        return {"name": entry.get("name", str), "arguments": entry.get("arguments", list)}


def read_file(entry: Record, field: str) -> str:
    return check_file(entry.get(field, str))


def check_file(name: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", name):
        raise BundleError(f"its manifest names the file {name!r:.80}, which is not inside the bundle")
    return name


def _check_facts(facts: Facts, signature: Signature) -> None:
    Target.named(facts.arch)
    floats = [name for name, kind in signature.scalars.items() if kind == "float"]
    for guard in facts.guards:
        read_expr(guard, signature, "a guard", floats)
    is_consistent = (
        facts.dtypes.keys() == set(signature.dtype_variables)
        and set(facts.dtypes.values()) <= DTYPES.keys()
        and facts.specialized.keys() == set(signature.specialize)
        and all(abs(value) <= expr.INT64_MAX + (value < 0) for value in facts.specialized.values())
        and all(name in signature.inputs and signature.inputs[name].optional for name in facts.absent)
        and all(output in facts.supplies for output, t in signature.outputs.items() if t.is_dynamic)
        and set(facts.supplies) <= signature.outputs.keys()
        and set(facts.preloads) <= set(PRELOADS)
    )
    if not is_consistent:
        raise DefinitionError("a variant does not fit its signature")
