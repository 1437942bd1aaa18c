"""The process's locks, in the order in which a thread may take them, and what a fork does to them.

A forked child has only the thread that forked. A lock that another thread held would never be
released there, and whatever that thread was importing or tracing would stay half done. So a fork
waits for the locks. If a build outlasts its patience, the child gets fresh ones.
"""

import os
import threading
import time
from typing import Any

FORK_PATIENCE_SECONDS = 10.0

pause = threading.RLock()  # Calls of an op are held back: see pytorch/pausing.py.
tracing = threading.RLock()  # make_fx keeps global state.
compiler = threading.RLock()  # TVM's parser, Triton and CuteDSL keep global state while they trace.
registration = threading.RLock()  # Ops and variants are being handed to torch and to the C++ runtime.
spawning = threading.RLock()  # A compiler's process is being started, and is not yet listed: see process.py.

_ALL: tuple[Any, ...] = (pause, tracing, compiler, registration, spawning)
_forking = threading.local()


def _before_fork() -> None:
    deadline = time.monotonic() + FORK_PATIENCE_SECONDS
    _forking.taken = []
    for lock in _ALL:
        if lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            _forking.taken.append(lock)


def _after_fork_in_parent() -> None:
    for lock in _forking.taken:
        lock.release()


def _after_fork_in_child() -> None:
    for lock in _ALL:
        if lock in _forking.taken:
            lock.release()
        else:
            lock._at_fork_reinit()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
