"""A bundle's manifest: the JSON that docs/deployment.md specifies.

Every field is named here, once where it is written and once where it is read, so that no change to a
class elsewhere can change the format. Reading checks them all, since the C++ runtime trusts what it
is then told.
"""

import json
from dataclasses import dataclass, field

from torch_tvm_ops.errors import BundleError, CompileError, DefinitionError
from torch_tvm_ops.pytorch.declaration import check_batch_dim
from torch_tvm_ops.pytorch.op import qualified
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.form import Form
from torch_tvm_ops.spec.gradient import backward_signature
from torch_tvm_ops.spec.reader import Options, read_signature

from .record import Record
from .stored import StoredCpp, StoredOp, StoredRuntime, StoredTracedOp, StoredVariant
from .traces import check_splits, read_traced_op, write_traced_op
from .variants import check_file, read_file, read_variant, write_variant

FORMAT = "torch-tvm-ops bundle"
VERSION = 1
# Only a bundle that has such an op says so, as earlier releases then refuse it.
VERSION_WITH_OPEN_OPS = 1.1
VERSION_WITH_TRACED_OPS = 1.2
VERSION_WITH_EXTENSIONS = 1.3  # a function on at::Tensors, or an expression that 1.2 lacks
VERSION_FOR_CPP = 1.4
VERSIONS = (VERSION, VERSION_WITH_OPEN_OPS, VERSION_WITH_TRACED_OPS, VERSION_WITH_EXTENSIONS, VERSION_FOR_CPP)
MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Manifest:
    runtime: StoredRuntime
    ops: list[StoredOp]
    traced_ops: list[StoredTracedOp] = field(default_factory=list)
    cpp: StoredCpp | None = None

    @property
    def version(self) -> float:
        if self.cpp:
            return VERSION_FOR_CPP
        if self.tied_ops() or any(map(_has_later_expressions, self.ops)):
            return VERSION_WITH_EXTENSIONS
        if self.traced_ops:
            return VERSION_WITH_TRACED_OPS
        return VERSION_WITH_OPEN_OPS if any(op.is_open for op in self.ops) else VERSION

    def tied_ops(self) -> dict[str, set[str]]:
        """For each build of torch, the ops that run under no other."""
        tied: dict[str, set[str]] = {}
        for name, variant in self._variants():
            if variant.facts.torch:
                tied.setdefault(variant.facts.torch, set()).add(name)
        return tied

    def _variants(self) -> list[tuple[str, StoredVariant]]:
        found = [(op.name, variant) for op in self.ops for variant in (*op.variants, *op.backward)]
        return found + [(op.name, v) for op in self.traced_ops for each in op.traces.values() for v in each]

    def halves(self) -> set[str]:
        """The traced ops that serve another's gradient."""
        return {name for op in self.traced_ops for s in op.splits for name in (s.forward, s.backward)}

    def files(self) -> set[str]:
        """Those that Python needs."""
        return {self.runtime.library, *(name for _, v in self._variants() for name in (v.library, v.source))}

    def by_name(self) -> dict[str, list[StoredOp]]:
        entries: dict[str, list[StoredOp]] = {}
        for op in self.ops:
            entries.setdefault(op.name, []).append(op)
        return entries

    def to_bytes(self) -> bytes:
        runtime = self.runtime
        document = {
            "format": FORMAT,
            "version": self.version,
            "runtime": {"key": runtime.key, "torch": runtime.torch, "library": runtime.library},
            "ops": [_write_op(op) for op in self.ops],
            **({"traced_ops": [*map(write_traced_op, self.traced_ops)]} if self.traced_ops else {}),
            **({"cpp": {"index": self.cpp.index, "files": self.cpp.files}} if self.cpp else {}),
        }
        return json.dumps(document, indent=1).encode()


def _has_later_expressions(op: StoredOp) -> bool:
    """Those that a reader of format 1.2 does not know."""
    signature = op.signature
    later = {*signature.traits, *[expr.NUM_SMS] * signature.has_num_sms}
    guards = [condition for each in (*op.variants, *op.backward) for condition in each.facts.conditions]
    return any(
        expr.has_choice(value) or not later.isdisjoint(expr.symbols(value))
        for value in (*signature.expressions, *guards)
    )


def read(data: bytes) -> Manifest:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BundleError(f"its manifest is not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise BundleError("its manifest is not that of a torch-tvm-ops bundle")
    if document.get("version") not in VERSIONS:
        raise BundleError(
            f"it has format version {document.get('version')!r:.20}, and this release reads "
            f"versions {VERSION} to {VERSIONS[-1]}; upgrade torch-tvm-ops"
        )
    with Record(document, "the manifest") as top:
        top.get("format", str)
        with top.record("runtime") as part:
            runtime = StoredRuntime(part.get("key", str), part.get("torch", str), read_file(part, "library"))
        traced = [*map(read_traced_op, top.records("traced_ops"))] if top.has("traced_ops") else []
        cpp = _read_cpp(top.record("cpp")) if top.has("cpp") else None
        manifest = Manifest(runtime, [_read_op(entry) for entry in top.records("ops")], traced, cpp)
        top.require(top.get("version", type(manifest.version)) == manifest.version, "version")
    for entries in manifest.by_name().values():
        _check_one_op(entries)
    if len({*manifest.by_name(), *(op.name for op in traced)}) != len(manifest.by_name()) + len(traced):
        raise BundleError("its manifest lists an op twice")
    check_splits(traced)
    return manifest


def _read_cpp(entry: Record) -> StoredCpp:
    with entry:
        return StoredCpp(read_file(entry, "index"), [*map(check_file, entry.items("files", str))])


def _write_op(op: StoredOp) -> dict[str, object]:
    signature = op.signature
    return {
        "name": op.name,
        **({"open": True} if op.is_open else {}),
        "signature": str(signature),
        "mutates_args": signature.mutates,
        "requires": [expr.text(condition) for condition in signature.requires],
        "specialize": signature.specialize,
        "scratch": {name: str(tensor) for name, tensor in signature.scratch},
        "batch_dim": op.batch_dim,
        "fingerprint": op.fingerprint,
        "variants": [write_variant(variant) for variant in op.variants],
        "gradients": op.gradients,
        "backward": [write_variant(variant) for variant in op.backward],
    }


def _read_op(entry: Record) -> StoredOp:
    name = entry.get("name", str)
    try:
        with entry:
            options = Options(
                mutates_args=entry.items("mutates_args", str),
                requires=entry.items("requires", str),
                specialize=entry.items("specialize", str),
                scratch=entry.table("scratch", str),
            )
            signature = read_signature(entry.get("signature", str), options, allow_dynamic=True)
            gradients = entry.items("gradients", str)
            if qualified(name) != name or not set(gradients) <= signature.inputs.keys():
                raise DefinitionError("its name or its gradients are not its own")
            backward = backward_signature(signature, tuple(gradients))
            return StoredOp(
                name=name,
                is_open=entry.has("open") and entry.get("open", bool),
                signature=signature,
                batch_dim=check_batch_dim(signature, entry.nullable("batch_dim", str)),
                fingerprint=entry.get("fingerprint", str),
                variants=[read_variant(variant, signature) for variant in entry.records("variants")],
                gradients=gradients,
                backward=[read_variant(variant, backward) for variant in entry.records("backward")],
            )
    except (DefinitionError, CompileError) as error:
        raise BundleError(f"its op {name!r:.80} is invalid: {error}") from None


def _check_one_op(entries: list[StoredOp]) -> None:
    """The entries of a name are one op, and no call can match two of them."""
    forms = {Form.of_signature(entry.signature) for entry in entries}
    if len(entries) > 1 and not (all(entry.is_open for entry in entries) and len(forms) == len(entries)):
        raise BundleError("its manifest lists an op twice")
    if (
        len({(entry.fingerprint, str(entry.signature.schema), entry.signature.mutates) for entry in entries})
        > 1
    ):
        raise BundleError(f"its entries for {entries[0].name} are not of one op")
