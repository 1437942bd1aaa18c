"""Runs a compiler, with no shell, or several at once.

Ctrl-C, an error or Python's exit kills those that still run. A signal that kills Python lets them finish.
"""

import atexit
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from torch_tvm_ops.errors import CompileError

from . import locks

T = TypeVar("T")
SLOW_SECONDS = 3.0

_compilers: dict[threading.Thread, subprocess.Popen[str]] = {}  # by the thread that waits for each
os.register_at_fork(after_in_child=_compilers.clear)
_exiting = threading.Event()  # Daemon threads still run for a while, and must start no more.


def _kill_compiler_of(thread: threading.Thread) -> None:
    """Kills the compiler that the thread waits for, and its children."""
    if compiler := _compilers.get(thread):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(compiler.pid, signal.SIGKILL)


@atexit.register
def _kill_remaining_compilers() -> None:
    with locks.spawning:
        _exiting.set()
    for thread in list(_compilers):
        _kill_compiler_of(thread)


def _start(arguments: list[str], folder: Path, what: str) -> subprocess.Popen[str]:
    try:
        return subprocess.Popen(
            arguments,
            cwd=folder,
            env={**os.environ, "TMPDIR": str(folder), "LANGUAGE": "C"},  # We read its messages.
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            process_group=0,
        )
    except OSError as error:
        raise CompileError(f"could not run {arguments[0]} for {what}: {error}") from None


def run(command: Sequence[object], folder: Path, what: str) -> None:
    arguments, thread = [str(part) for part in command], threading.current_thread()
    with locks.spawning:
        if thread.daemon and _exiting.is_set():  # The main thread may still build, in an exit handler.
            raise CompileError(f"{what} was not compiled, as Python is exiting")
        _compilers[thread] = process = _start(arguments, folder, what)
    try:
        output, _ = process.communicate()
    except BaseException:  # Ctrl-C
        _kill_compiler_of(thread)
        process.wait()
        raise
    finally:
        del _compilers[thread]
    if process.returncode:
        name = Path(arguments[0]).name
        raise CompileError(f"{name} failed on {what} (status {process.returncode}):\n{_excerpt(output)}")


def _excerpt(output: str) -> str:
    """The part around the first error, which pages of warnings may come before."""
    error = re.search(r"\berror *:", output)
    return output[max(0, error.start() - 4000) if error else 0 :][:8000]


def announce(message: str) -> None:
    print(f"torch_tvm_ops: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def announce_if_slow(message: str) -> Iterator[None]:
    timer = threading.Timer(SLOW_SECONDS, announce, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def processors() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0))


@contextlib.contextmanager
def meanwhile(function: Callable[..., T], *args: Any) -> Iterator[Future[T]]:
    """Calls it in a thread, which the block's end waits for. After Ctrl-C or an error, that thread's
    compilers are killed. An executor would refuse the work once the main thread has returned."""
    future = Future[T]()

    def work() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    (thread := threading.Thread(target=work)).start()
    try:
        yield future
        wait([future])
    finally:
        while not future.done():  # It may be about to start one.
            _kill_compiler_of(thread)
            wait([future], timeout=0.05)


def in_parallel(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Its results for the items, from a thread for each."""
    with contextlib.ExitStack() as threads:
        futures = [threads.enter_context(meanwhile(function, item)) for item in items]
        return [future.result() for future in futures]
