"""Lets a module be imported by the name that it had in an earlier release.

The old name gives the very module that the new one does, and imports it only when asked to.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# The old package, the new one, and the modules that went from one to the other.
_MOVES = (
    ("engine", "builder", "cache encoding recipe runtime variant"),
    ("frontends", "frontends.tvmscript", "operands"),
    ("frontends", "frontends.tvmscript.text", "script"),
    ("graph", "compiler.passes", "fusion gradient independence inlining"),
    ("graph", "compiler.ir", "index inverse node scalar shaping tensor"),
    ("handwritten", "frontends.tvmscript", "embedded"),
    ("handwritten", "frontends", "launch"),
    ("relax", "frontends.tvmscript.relax",
     "calls contraction elementwise indexing interpreter layout normalization ordering reduction site "
     "windows"),
    ("relax", "compiler.operators", "sizes"),
    ("schedules", "compiler", "assemble rules"),
    ("schedules", "compiler.schedules",
     "column_reduction elementwise long_reduction row_reduction scan scatter short_reduction transpose"),
    ("schedules", "compiler.codegen", "context host kernel lanes online partials rows values"),
    ("tir", "frontends.tvmscript.tir", "compile expressions hazards lift reading threads"),
    ("toolchain", "builder", "locate nvidia process program"),
)  # fmt: skip
_NAMES = {f"{old}.{name}": f"{new}.{name}" for old, new, names in _MOVES for name in names.split()} | {
    "compiler.schedules.serial": "compiler.schedules.cpu.vector_loops",
    "schedules.serial": "compiler.schedules.cpu.vector_loops",
    "frontends.relax": "frontends.tvmscript.relax_op",
    "frontends.tir": "frontends.tvmscript.tir_op",
    "handwritten.cuda": "frontends.cuda.cuda_kernels",
    "handwritten.cute": "frontends.cute.cute_kernels",
    "handwritten.triton": "frontends.triton.triton_kernels",
    "schedules.codegen": "compiler.codegen.backends",
}
MODULES = {f"{__package__}.{old}": f"{__package__}.{new}" for old, new in _NAMES.items()}
_PACKAGES = {
    f"{__package__}.{name}"
    for name in ("engine", "graph", "handwritten", "relax", "schedules", "tir", "toolchain")
}


class _OldNames(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return (
            ModuleSpec(name, self, is_package=name in _PACKAGES)
            if name in MODULES or name in _PACKAGES
            else None
        )

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MODULES:  # An import gives what it then finds in sys.modules.
            sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])


def install() -> None:
    sys.meta_path.append(_OldNames())
