"""Runs a compiler, with no shell."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from torch_tvm_ops.errors import CompileError

T = TypeVar("T")
SLOW_SECONDS = 3.0


def run(command: Sequence[object], folder: Path, what: str) -> None:
    arguments = [str(part) for part in command]
    try:
        process = subprocess.Popen(
            arguments,
            cwd=folder,
            env={**os.environ, "TMPDIR": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            process_group=0,
        )
    except OSError as error:
        raise CompileError(f"could not run {arguments[0]} for {what}: {error}") from None
    try:
        output, _ = process.communicate()
    except BaseException:  # Ctrl-C: the compiler's own children must stop too.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        raise
    if process.returncode:
        name = Path(arguments[0]).name
        raise CompileError(f"{name} failed on {what} (status {process.returncode}):\n{output[:8000]}")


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


def in_a_thread(function: Callable[..., T], *args: Any) -> Future[T]:
    """An executor would refuse the work once the main thread has returned, as a server's may."""
    future = Future[T]()

    def work() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work).start()
    return future


def side_by_side(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Its results for the items, from a thread for each."""
    futures = [in_a_thread(function, item) for item in items]
    wait(futures)
    return [future.result() for future in futures]
