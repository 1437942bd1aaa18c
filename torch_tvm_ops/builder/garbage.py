"""Holds Python's collector back. Tracing, importing TVM and building make objects that mostly last, and would
set off full collections, each of which takes half a second once a model is loaded."""

import contextlib
import gc
import os
from collections.abc import Iterator

_holders: list[object] = []  # one for each block that is open, in any thread


def _resume_in_child() -> None:
    if _holders:
        _holders.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    if not _holders and not gc.isenabled():  # That is the program's own choice.
        yield
        return
    _holders.append(holder := object())
    gc.disable()
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # after a fork
            _holders.remove(holder)
        if not _holders:
            gc.enable()
