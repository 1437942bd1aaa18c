"""Builds a graph's op before its first call, in a thread. Much of a build is spent waiting for compilers, and
torch has its own Python to run until that call."""

import functools
import importlib

from torch_tvm_ops.builder import cache, locks, process
from torch_tvm_ops.builder.recipe import Recipe
from torch_tvm_ops.spec.case import Case


def start_building(recipe: Recipe, case: Case) -> None:
    """The variant only goes into the cache. If the build fails, the call will try again and say why."""
    if cache.find(recipe.key(case)) is None:
        _import_the_compiler()
        process.in_a_thread(recipe.obtain, case)


@functools.cache
def _import_the_compiler() -> None:
    """That needs the GIL throughout. In the thread, it would last until torch had nothing left to do."""
    with locks.compiler:
        importlib.import_module("torch_tvm_ops.compiler.assemble")
