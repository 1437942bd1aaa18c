"""The disk cache: `<root>/builds/<family>/<entry>/`.

A family holds the builds of one key. A builder takes the family's lock, looks again, writes into a
staging folder and renames it, so a reader sees an entry whole or not at all. The lock is an flock,
which the kernel drops when its process dies. An entry lists its files' checksums, and one that
fails them is built again.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import CompileError

DEFAULT_LIMIT = "2G"
_INDEX = "entry.json"
_PRUNE_EVERY_SECONDS = 60


@dataclass(frozen=True)
class Entry:
    folder: Path
    facts: dict[str, Any]
    checksums: dict[str, str]

    def is_intact(self) -> bool:
        try:
            intact = all(checksum(self.folder / f) == c for f, c in self.checksums.items())
        except OSError:
            return False
        with contextlib.suppress(OSError):
            os.utime(self.folder.parent)  # pruning removes the least recently used
        return intact


def checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def root() -> Path:
    if chosen := os.environ.get("TORCH_TVM_OPS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home).absolute() / "torch_tvm_ops"


def parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.strip().upper())):
        raise ValueError(f"{text!r} is not a size; write it like 500M or 2G")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def limit() -> int:
    try:
        return parse_size(os.environ.get("TORCH_TVM_OPS_CACHE_LIMIT") or DEFAULT_LIMIT)
    except ValueError as error:
        raise CompileError(f"TORCH_TVM_OPS_CACHE_LIMIT: {error}") from None


def _is_private(folder: Path) -> bool:
    """Entries are code that gets loaded, so nobody else may have been able to write them."""
    try:
        status = folder.stat()
    except OSError:
        return False
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def problem() -> str | None:
    """Why builds cannot be kept in the cache, if they cannot."""
    builds = root() / "builds"
    try:
        root().mkdir(0o700, parents=True, exist_ok=True)
        builds.mkdir(0o700, exist_ok=True)
    except OSError as error:
        return f"{builds} cannot be created ({error.strerror})"
    if not _is_private(builds):
        return f"{builds} belongs to another user, or others can write to it"
    return None if os.access(builds, os.W_OK) else f"{builds} is not writable"


@functools.cache
def _temporary(reason: str) -> tempfile.TemporaryDirectory[str]:
    warnings.warn(
        f"torch_tvm_ops: {reason}, so builds will last only for this process. "
        "Set TORCH_TVM_OPS_CACHE_DIR to a folder of your own.",
        stacklevel=2,
    )
    return tempfile.TemporaryDirectory(prefix="tto-cache-", ignore_cleanup_errors=True)


def _writable() -> Path:
    return Path(_temporary(reason).name) if (reason := problem()) else root() / "builds"


def _entries(family: Path) -> Iterator[Entry]:
    if not _is_private(family.parent):
        return
    for index in sorted(family.glob(f"[!.]*/{_INDEX}")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(index.read_bytes())
            if index.parent.name == _entry_name(stored):
                yield Entry(index.parent, stored["facts"], stored["checksums"])


def _entry_name(stored: object) -> str:
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()[:16]


def _find(family: Path, fits: Callable[[dict[str, Any]], bool]) -> Entry | None:
    return next((e for e in _entries(family) if fits(e.facts) and e.is_intact()), None)


def find(key: str) -> Entry | None:
    return _find(root() / "builds" / key, lambda _: True)


def obtain(
    key: str,
    build: Callable[[Path], dict[str, Any]],
    fits: Callable[[dict[str, Any]], bool] = lambda _: True,
) -> Entry:
    """An entry whose facts fit. If there is none, `build` fills a folder and returns its facts."""
    if entry := _find(root() / "builds" / key, fits):
        return entry
    try:
        family = _writable() / key
        with _locked(family):
            entry = _find(family, fits) or _add(family, build)
            _prune_now_and_then(family.parent)
            return entry
    except OSError as error:
        raise CompileError(
            f"the build could not be written ({error}). Free some space, or set "
            f"TORCH_TVM_OPS_CACHE_DIR to another folder than {root()}"
        ) from error


def _add(family: Path, build: Callable[[Path], dict[str, Any]]) -> Entry:
    for abandoned in family.glob(".staging-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    staging = Path(tempfile.mkdtemp(prefix=".staging-", dir=family))
    try:
        facts = build(staging)
        checksums = {file.name: checksum(file) for file in staging.iterdir()}
        stored = json.loads(json.dumps({"facts": facts, "checksums": checksums}))
        (staging / _INDEX).write_text(json.dumps(stored))
        final = family / _entry_name(stored)
        shutil.rmtree(final, ignore_errors=True)  # a damaged twin
        staging.rename(final)
        return Entry(final, stored["facts"], checksums)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def _locked(family: Path, wait: bool = True) -> Iterator[None]:
    path = family / ".lock"
    while True:
        family.mkdir(0o700, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
        except FileNotFoundError:
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if os.fstat(descriptor).st_nlink:  # else the family was pruned while we waited
                yield
                return
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # also for a child that was forked meanwhile
            os.close(descriptor)


def usage(builds: Path | None = None) -> list[tuple[float, int, Path]]:
    """The last use, size and folder of each family, the least recently used first."""
    found = []
    for family in (builds or root() / "builds").glob("[!.]*/"):
        with contextlib.suppress(OSError):
            size = sum(file.stat().st_size for file in family.rglob("*") if file.is_file())
            found.append((family.stat().st_mtime, size, family))
    return sorted(found)


def prune(max_bytes: int, builds: Path | None = None) -> int:
    """Shrinks the cache to `max_bytes`, sparing builds in progress. Returns the bytes freed."""
    families = usage(builds)
    total, freed = sum(size for _, size, _ in families), 0
    for _, size, family in families:
        if max_bytes and total - freed <= max_bytes:
            break
        with contextlib.suppress(BlockingIOError), _locked(family, wait=False):
            shutil.rmtree(family, ignore_errors=True)
            freed += size
    return freed


def _prune_now_and_then(builds: Path) -> None:
    stamp = builds / ".pruned"
    if not stamp.exists() or time.time() - stamp.stat().st_mtime > _PRUNE_EVERY_SECONDS:
        stamp.touch()
        prune(limit(), builds)
