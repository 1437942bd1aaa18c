"""A bundle's part for a process with no Python: a loader, the libraries that ops need, and an index.

The index says in the runtime's own tokens what the manifest says in JSON, so that C++ parses neither
signatures nor expressions. csrc/standalone/index.h reads it, field by field.
"""

import hashlib
import platform
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from torch_tvm_ops.builder import standalone
from torch_tvm_ops.builder.encoding import encode_signature, encode_variant
from torch_tvm_ops.errors import BundleError
from torch_tvm_ops.pytorch import internals, schema
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.fingerprint import digest
from torch_tvm_ops.spec.schema import Schema
from torch_tvm_ops.spec.signature import Signature

from .contents import Contents
from .manifest import Manifest
from .prebuilt import describe_all
from .stored import StoredCpp, StoredVariant

Members = Sequence[tuple[Signature, Sequence[StoredVariant]]]
_OPERATOR = re.compile(rb"([A-Za-z_]\w*::\w+)\0")


def add_part_for_cpp(manifest: Manifest, contents: Contents, is_private: bool) -> tuple[StoredCpp, bytes]:
    """Adds its libraries to `contents`, and returns its entry in the manifest and its index.

    Private ops are registered in a namespace of the bundle's own, where no other definition can meet them.
    """
    scope = f"tto_{digest(manifest.to_bytes().decode(), is_private)[:12]}"
    writer = _Writer(contents)
    ops = []
    for position, (name, (declared, members)) in enumerate((found := _ops(manifest)).items()):
        _check_callees(name, members, contents, found)
        registered = f"{scope}::{name.replace('::', '_')}_{position}" if is_private else name
        ops.append(writer.op(name, registered, declared, members))
    runtime = writer.position(manifest.runtime.library)
    needs = _list([writer.dependency(standalone.tvm_ffi())])
    release = re.findall(r"\d+", torch.__version__)[:3]
    loader = contents.file(standalone.loader())
    text = "\n".join([
        f"1 {platform.machine()} {'.'.join(release)} {writer.library(loader)}",
        scope, _list(map(writer.library, writer.libraries)), f"{runtime} {needs}", _list(ops),
    ]).encode()  # fmt: skip
    index = b"%d\n%s" % (zlib.adler32(text), text)
    files = sorted({loader, *writer.libraries} - manifest.files())
    return StoredCpp(hashlib.sha256(index).hexdigest(), files), index


def _ops(manifest: Manifest) -> dict[str, tuple[Schema, Members]]:
    """All but those that serve a gradient."""
    ops: dict[str, tuple[Schema, Members]] = {
        name: (entries[0].signature.schema, [(entry.signature, entry.variants) for entry in entries])
        for name, entries in manifest.by_name().items()
    }
    halves = manifest.halves()
    return ops | {
        op.name: (op.schema, [*op.traces.items()]) for op in manifest.traced_ops if op.name not in halves
    }


def _check_callees(name: str, members: Members, contents: Contents, ops: Iterable[str]) -> None:
    """A library holds the name of each operator that it calls. A loaded op has no other record of them."""
    for library in {variant.library for _, variants in members for variant in variants}:
        for callee in {found.decode() for found in _OPERATOR.findall(contents.files[library])} - {*ops}:
            if internals.is_defined_in_python(callee):
                raise BundleError(
                    f"{name} cannot run without Python: it calls {callee}, which is defined there"
                )


class _Writer:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.libraries: dict[str, int] = {}

    def position(self, library: str) -> int:
        return self.libraries.setdefault(library, len(self.libraries))

    def library(self, name: str) -> str:
        return f"{name} {zlib.adler32(self._contents.files[name])}"

    def dependency(self, path: Path) -> str:
        return f"{path.name} {self.position(self._contents.file(path))}"

    def op(self, name: str, registered: str, declared: Schema, members: Members) -> str:
        """A trace holds only for its strides. If none fits a call as it lies, a second round copies, as
        Python does for a loaded op."""
        title = f"{name}{declared if declared.is_traced or len(members) > 1 else members[0][0]}"
        takes = "; ".join(" and ".join([str(s), *map(expr.text, s.requires)]) for s, _ in members)
        is_plain = len(members) == 1 and not (declared.is_traced or members[0][0].requires)
        has = describe_all([variant.facts for _, variants in members for variant in variants])
        signatures = [
            self._signature(
                f"{name}{declared if declared.is_traced else signature}", signature, variants, copies
            )
            for copies in ((False, True) if declared.is_traced else (True,))
            for signature, variants in members
        ]
        texts = map(_quoted, (title, "" if is_plain else f". It takes: {takes[:2000]}", has))
        header = (name, registered, _quoted(schema.text(declared)), str(int(declared.is_traced)))
        return " ".join([*header, *texts, _list(signatures)])

    def _signature(
        self, title: str, signature: Signature, variants: Sequence[StoredVariant], copies: bool
    ) -> str:
        def variant(stored: StoredVariant) -> str:
            facts = stored.facts
            description = _quoted(encode_variant(facts, signature, None, copies).decode())
            needs = dict.fromkeys(path for name in facts.preloads for path in standalone.preloaded(name))
            library = self.position(stored.library)
            return f"{facts.arch} {description} {library} {_list(map(self.dependency, needs))}"

        ordered = sorted(variants, key=lambda stored: stored.facts.general)
        return (
            f"{_quoted(encode_signature(signature).decode())} {_quoted(title)} {_list(map(variant, ordered))}"
        )


def _quoted(text: str) -> str:
    """As `std::quoted` reads it."""
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"'))


def _list(items: Iterable[str]) -> str:
    listed = list(items)
    return "\n".join([str(len(listed)), *listed])
