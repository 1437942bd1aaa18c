"""`save` and `load`: built ops in one zip file, which runs with no compiler."""

import contextlib
import hashlib
import os
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from torch_tvm_ops.builder import locate, runtime, runtime_build
from torch_tvm_ops.errors import BundleError, DefinitionError
from torch_tvm_ops.pytorch import registration
from torch_tvm_ops.pytorch.op import Build, Op
from torch_tvm_ops.pytorch.registration import BUILT_IN, check_available
from torch_tvm_ops.spec.fingerprint import digest

from . import manifest
from .contents import Contents
from .manifest import Manifest
from .prebuilt import Files, Prebuilt, PrebuiltFamily, PrebuiltTraces
from .standalone import add_part_for_cpp
from .stored import StoredOp, StoredRuntime, StoredTracedOp

MANIFEST = "manifest.json"
CPP_INDEX = "cpp.txt"
MAX_BYTES = 8 << 30  # unpacked


def save(path: str | os.PathLike[str], builds: Iterable[Build], *, for_cpp: bool = False) -> None:
    """Writes the builds to one file, with each op's general variant and derived backward, the ops
    that it calls, and the C++ runtime. A loaded op is written with all that was loaded for it.
    With `for_cpp`, a C++ program can load it too. An existing file is replaced only by a complete one."""
    builds = [builds] if isinstance(builds, Build) else list(builds)
    if not builds or not all(isinstance(build, Build) for build in builds):
        raise BundleError("save takes a list of one or more Builds, as op.build(...) returns them")
    contents = Contents()
    for build in builds:
        contents.add(build)
    write(path, contents, for_cpp)


def write(path: str | os.PathLike[str], contents: Contents, for_cpp: bool, is_private: bool = False) -> None:
    stored_runtime = StoredRuntime(runtime_build.key(), locate.torch_build(), contents.file(runtime.path()))
    index = Manifest(stored_runtime, list(contents.ops.values()), list(contents.traced_ops.values()))
    named = {}
    if for_cpp:
        cpp, named[CPP_INDEX] = add_part_for_cpp(index, contents, is_private)
        index = replace(index, cpp=cpp)
    with replacing(path) as partial, writing(path), zipfile.ZipFile(partial, "w") as archive:
        for name, data in {MANIFEST: index.to_bytes(), **named, **contents.files}.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file to write, which takes the place of `path` if the block ends well."""
    with writing(path):
        folder = tempfile.TemporaryDirectory(dir=Path(path).absolute().parent, prefix=".tto-")
    with folder:
        yield (partial := Path(folder.name, Path(path).name or "bundle"))
        with writing(path):
            partial.replace(path)


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Reports the block's OSError as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise BundleError(f"cannot write {path}: {error.strerror}") from None


def load(path: str | os.PathLike[str]) -> "Loaded":
    """Registers a bundle's ops and returns them by name. A bundle is code: load only what you trust."""
    try:
        with zipfile.ZipFile(path) as archive:
            index, files = _unpack(archive)
    except BundleError as error:
        raise BundleError(f"cannot load {path}: {error}") from None
    except FileNotFoundError:
        raise
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise BundleError(f"cannot load {path}: it is damaged, or not a bundle ({error})") from None
    if index.runtime.torch.split()[-1:] != locate.torch_build().split()[-1:]:
        raise BundleError(f"cannot load {path}: it is for another kind of CPU (torch {index.runtime.torch})")
    for build, names in index.tied_ops().items():
        if build != locate.torch_build():
            raise BundleError(
                f"cannot load {path}: the host function of {', '.join(sorted(names))} uses torch's C++, and "
                f"so runs only under the torch that it was built with, {build}. This is torch "
                f"{locate.torch_build()}. Save the bundle again under it, or define the op by its "
                "__global__ kernel, which any torch can run"
            )
    if index.runtime.key == runtime_build.key():
        runtime.offer(files.path(index.runtime.library))
    runtime.load()  # Under another torch build, this builds one or says how to get one.
    caller = str(sys._getframe(1).f_globals.get("__name__"))
    owners = {stored.name: _owner(stored, caller) for stored in index.ops}
    halves = index.halves()
    owners |= {op.name: _owner(op, caller) for op in index.traced_ops if op.name not in halves}
    ops = {name: _register(entries, files, owners[name]) for name, entries in index.by_name().items()}
    by_name = {op.name: op for op in index.traced_ops}
    return Loaded(
        ops | {n: _register_traced(by_name, n, files, owners[n]) for n in by_name if n not in halves}
    )


class Loaded(dict[str, Op]):
    """Ops by their full names. The namespace may be left out where that is unambiguous."""

    def __missing__(self, name: str) -> Op:
        matches = [op for full, op in self.items() if full.endswith(f"::{name}")]
        if len(matches) != 1:
            raise KeyError(f"{name!r} is not one of the bundle's ops: {', '.join(self)}")
        return matches[0]


def _unpack(archive: zipfile.ZipFile) -> tuple[Manifest, Files]:
    sizes = {member.filename: member.file_size for member in archive.infolist()}
    if MANIFEST not in sizes:
        raise BundleError(f"it has no {MANIFEST}")
    if sizes[MANIFEST] > manifest.MAX_BYTES or sum(sizes.values()) > MAX_BYTES:
        raise BundleError(
            f"it is past the limits of {MAX_BYTES >> 30} GiB, and {manifest.MAX_BYTES >> 20} MiB of manifest"
        )
    index = manifest.read(archive.read(MANIFEST))
    checksums = {name: name for name in (*index.files(), *(index.cpp.files if index.cpp else ()))}
    checksums |= {CPP_INDEX: index.cpp.index} if index.cpp else {}
    if stray := sizes.keys() - checksums.keys() - {MANIFEST}:
        raise BundleError(f"it holds {min(stray)!r:.80}, a path that is not one of its own")
    if missing := checksums.keys() - sizes.keys():
        raise BundleError(f"it is damaged: the file {min(missing)} is missing")
    members = {name: _checked(archive, name, checksum) for name, checksum in checksums.items()}
    return index, Files({name: members[name] for name in index.files()})


def _checked(archive: zipfile.ZipFile, name: str, checksum: str) -> bytes:
    if hashlib.sha256(data := archive.read(name)).hexdigest() != checksum:
        raise BundleError(f"it is damaged: the file {name} fails its checksum")
    return data


def _owner(stored: StoredOp | StoredTracedOp, caller: str) -> str:
    """The very op that was saved may be replaced, whoever defined it."""
    earlier = registration.current(stored.name)
    if earlier is not None and stored.fingerprint in (earlier.fingerprint, earlier.recipe.fingerprint):
        return earlier.owner if earlier.owner != BUILT_IN else caller
    try:
        check_available(stored.name, caller)
    except DefinitionError as error:
        raise DefinitionError(f"nothing was loaded: {error}") from None
    return caller


def _register_traced(ops: dict[str, StoredTracedOp], name: str, files: Files, owner: str) -> Op:
    """The halves of its gradients are named for their code, and so stay apart from those of any other bundle
    or function, whose backward may be yet to run."""

    def half(stored_name: str) -> str:
        stored = ops[stored_name]
        own = (
            f"{stored_name[:100]}_{digest([v.library for each in stored.traces.values() for v in each])[:12]}"
        )
        if registration.current(own) is None:
            Op(own, stored.schema, PrebuiltTraces(stored, files), owner=own)._definition.derived_from = name
        return own

    splits = [replace(s, forward=half(s.forward), backward=half(s.backward)) for s in ops[name].splits]
    return Op(name, ops[name].schema, PrebuiltTraces(replace(ops[name], splits=splits), files), owner)


def _register(entries: list[StoredOp], files: Files, owner: str) -> Op:
    first = entries[0]
    earlier = definition.recipe if (definition := registration.current(first.name)) else None
    if first.is_open:
        family = PrebuiltFamily.of(entries, files, earlier)
        return Op(first.name, family.signature, family, owner)
    return Op(first.name, first.signature, Prebuilt.of(first, files, earlier), owner, first.batch_dim)
