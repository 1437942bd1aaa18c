"""The package's layers, and its packaging."""

import ast
import configparser

from support.processes import ROOT

PACKAGE = ROOT / "torch_tvm_ops"
LAYERS = [
    "errors",
    "spec",
    "toolchain",
    "engine",
    "graph",
    "schedules",
    "handwritten",
    "tir",
    "relax",
    "frontends",
    "pytorch",
    "api",
    "built_in",
    "deploy",
    "__main__",
    "__init__",
]


def test_each_layer_imports_only_from_those_before_it():
    for file in PACKAGE.rglob("*.py"):
        parts = file.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for layer in [node.module.partition(".")[0]] if node.module else [a.name for a in node.names]:
                    assert LAYERS.index(layer) <= LAYERS.index(parts[0]), f"{file} imports {layer}"


def test_every_package_is_shipped():
    (settings := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in PACKAGE.rglob("__init__.py")}
    found |= {
        ".".join(("torch_tvm_ops", *file.parent.relative_to(ROOT).parts)) for file in ROOT.glob("csrc/**/*.h")
    }
    assert found == set(settings["options"]["packages"].split())
