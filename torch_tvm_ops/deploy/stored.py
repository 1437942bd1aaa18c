"""What a bundle holds, in memory. manifest.py reads and writes it; these classes are free to change."""

from dataclasses import dataclass

from torch_tvm_ops.builder.family import Split
from torch_tvm_ops.builder.variant import Facts
from torch_tvm_ops.spec.schema import Schema
from torch_tvm_ops.spec.signature import Signature


@dataclass(frozen=True)
class StoredVariant:
    facts: Facts
    library: str  # the SHA-256 of a file, which is also its name
    source: str


@dataclass(frozen=True)
class StoredOp:
    """An op under one signature. An open op has one of these for each signature that was saved."""

    name: str
    is_open: bool
    signature: Signature
    batch_dim: str | None
    fingerprint: str
    variants: list[StoredVariant]
    gradients: list[str]  # the arguments that the backward gives gradients for
    backward: list[StoredVariant]

    def read_signature(self) -> Signature:
        """A released name."""
        return self.signature


@dataclass(frozen=True)
class StoredTracedOp:
    name: str
    schema: Schema
    fingerprint: str
    traces: dict[Signature, list[StoredVariant]]
    splits: list[Split]  # Their forwards and backwards are traced ops of the same bundle.


@dataclass(frozen=True)
class StoredCpp:
    """What only a process with no Python reads: see standalone.py."""

    index: str  # the SHA-256 of cpp.txt
    files: list[str]


@dataclass(frozen=True)
class StoredRuntime:
    key: str
    torch: str
    library: str
