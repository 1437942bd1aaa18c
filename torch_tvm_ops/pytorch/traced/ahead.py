"""Builds a graph's op before its first call, in a thread. Much of a build is spent waiting for compilers, and
torch has its own Python to run until that call."""

import contextlib
import functools
import importlib
import threading

from torch_tvm_ops.builder import cache, locks
from torch_tvm_ops.builder.recipe import Recipe
from torch_tvm_ops.spec.case import Case


def start_building(recipe: Recipe, case: Case) -> None:
    """Unless the cache has a variant of it, for whatever sizes. The new one only goes into the cache."""

    def build() -> None:
        with contextlib.suppress(Exception):  # The call will try again, and say why.
            recipe.cache_entry(case)

    if cache.find(recipe.key(case)) is None:
        _import_the_compiler()
        threading.Thread(target=build, daemon=False).start()  # Python aborts if it ends inside TVM.


@functools.cache
def _import_the_compiler() -> None:
    """That needs the GIL throughout. In the thread, it would last until torch had nothing left to do."""
    with locks.compiler:
        importlib.import_module("torch_tvm_ops.compiler.assemble")
