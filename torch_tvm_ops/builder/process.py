"""Runs a compiler, with no shell."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch_tvm_ops.errors import CompileError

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


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0))
