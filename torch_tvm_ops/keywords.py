"""The keywords of `tvm_op` and its kin, for their overloads: one as a call, and one as a decorator."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, TypedDict

from .pytorch.op import Op

Sizes = int | str | Sequence[int | str]
Args = Sequence[str | int | float] | Mapping[str, str | int | float]


class Keywords(TypedDict, total=False):
    signature: str | None
    mutates_args: Iterable[str]
    requires: Iterable[str]
    specialize: Iterable[str]
    batch_dim: str | None
    fast_math: bool


class TorchKeywords(TypedDict, total=False):
    mutates_args: Iterable[str]
    specialize: Iterable[str]
    fast_math: bool
    tune: bool


class TvmKeywords(Keywords, total=False):
    entry: str | None
    externs: Mapping[str, Op] | None
    tune: bool
    fuse: bool


class LaunchKeywords(Keywords, total=False):
    args: Args | None
    constants: Mapping[str, Any] | None
    scratch: Mapping[str, str] | None


class CudaKeywords(LaunchKeywords, total=False):
    entry: str | None
    grid: Sizes | None
    block: Sizes | None
    shared_mem: Sizes
    flags: Iterable[str]
    include_dirs: Iterable[str | PathLike[str]]


class TritonKeywords(LaunchKeywords, total=False):
    grid: Sizes | None
    num_warps: int | None
    num_stages: int | None
