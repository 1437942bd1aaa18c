"""The package's layers, and its packaging."""

import ast
import configparser
import graphlib
import importlib

from support.processes import ROOT

from torch_tvm_ops import moved

PACKAGE = ROOT / "torch_tvm_ops"
# Each imports only from those before it.
LAYERS = [
    "errors",
    "moved",
    "spec",
    "builder",
    "compiler.ir",
    "compiler.passes",
    "compiler.operators",
    "compiler.codegen",
    "compiler.schedules",
    "compiler",
    "frontends.text",
    "frontends.launch",
    "frontends.graphs",
    "frontends.cuda",
    "frontends.cute",
    "frontends.triton",
    "frontends.traced",
    "frontends.tvmscript",
    "frontends",
    "pytorch",
    "keywords",
    "api",
    "built_in",
    "deploy",
    "tools",
    "__main__",
    "__init__",
]


def _imports():
    """What each module imports of the package: also inside a function, or only for the type checker."""
    files = {
        ".".join(file.relative_to(PACKAGE).with_suffix("").parts): file for file in PACKAGE.rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if not isinstance(node, ast.ImportFrom):
                assert not (isinstance(node, ast.Import) and "torch_tvm_ops" in ast.unparse(node)), file
                continue
            path = ["torch_tvm_ops", *module.split(".")][: -node.level] if node.level else []
            root, *path = [*path, *(node.module.split(".") if node.module else ())]
            for alias in node.names if root == "torch_tvm_ops" else ():
                choices = ([*path, alias.name], [*path, alias.name, "__init__"], path, [*path, "__init__"])
                graph[module].add(next(name for name in map(".".join, choices) if name in files))
    return graph


def _layer(module):
    return next(place for place, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}."))


def test_each_layer_imports_only_from_those_before_it():
    graph = _imports()
    assert "spec.expr" in graph["compiler.ir.index"]
    assert [(a, b) for a, imported in graph.items() for b in imported if _layer(b) > _layer(a)] == []


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(_imports()).prepare()


def test_a_released_module_can_be_imported_by_its_old_name():
    for old, new in moved.MODULES.items():
        assert importlib.import_module(old) is importlib.import_module(new)
    from torch_tvm_ops.toolchain import locate

    assert locate.__name__ == "torch_tvm_ops.builder.locate"


def test_every_package_is_shipped():
    (settings := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in PACKAGE.rglob("__init__.py")}
    found |= {
        ".".join(("torch_tvm_ops", *file.parent.relative_to(ROOT).parts)) for file in ROOT.glob("csrc/**/*.h")
    }
    assert found == set(settings["options"]["packages"].split())
