"""Runs the tracer in a thread of its own.

A first call may come under any of torch's modes: inference, autocast, vmap, a checkpoint, another trace. All
of those belong to a thread, so another thread has none.
"""

import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from torch_tvm_ops.builder import locks

T = TypeVar("T")


class _Thread(threading.local):
    depth = 0  # of traces within traces


_thread = _Thread()
# One for each depth. They are kept, as torch 2.11 keeps a pointer into the thread that makes a fake mode.
_workers: defaultdict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1, "tto-tracer"))
os.register_at_fork(after_in_child=_workers.clear)


def apart(work: Callable[[], T]) -> T:
    """The thread runs a backward by itself, as autograd's own may be the one that waits for it."""
    depth = _thread.depth
    lock: Any = contextlib.nullcontext() if depth else locks.tracing
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def run() -> T:
        _thread.depth = depth + 1
        with lock, torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
            return work()

    return _workers[depth].submit(run).result()
