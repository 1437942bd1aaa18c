"""`package`: an AOTInductor package with a bundle in it, which the model's own code loads."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from torch_tvm_ops.errors import BundleError
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.symbolic_call import symbols_of
from torch_tvm_ops.spec.target import CPU, Target

from . import bundle
from .contents import Contents
from .coverage import MAX_SIZE, Coverage, Site

if TYPE_CHECKING:
    from torch_tvm_ops.pytorch.inductor.packaging import Call, Symbol

# Inductor's options that must have these values. Most are so that there is a library, with tensor handles.
_FIXED = {
    "fx_wrapper": False,
    "triton.autotune_at_compile_time": True,  # Else Inductor runs the model before it has its bundle.
    "aot_inductor.use_runtime_constant_folding": False,  # It folds a buffer that an op mutates.
    "aot_inductor.package": True,
    "aot_inductor.output_path": "",
    "aot_inductor.package_cpp_only": False,
    "aot_inductor.link_libtorch": True,
    "aot_inductor.dynamic_linkage": True,
    "aot_inductor.allow_stack_allocation": False,
    "aot_inductor.use_minimal_arrayref_interface": False,
    "aot_inductor_mode.compile_standalone": False,
}


def package(
    exported_program: "torch.export.ExportedProgram",
    path: str | os.PathLike[str],
    *,
    inductor_configs: Mapping[str, Any] | None = None,
) -> str:
    """Compiles an exported program with AOTInductor, into a `.pt2` file that holds our ops' kernels for every
    size in its ranges, and so loads with torch alone. An existing file is replaced only by a complete one."""
    from torch._inductor.package import package_aoti

    from torch_tvm_ops.pytorch.inductor import packaging

    options = _options(exported_program, Path(path), inductor_configs or {})
    with bundle.replacing(path) as partial, tempfile.TemporaryDirectory(prefix="tto-") as folder:
        with packaging.taking_calls(exported_program.range_constraints) as found:
            module = exported_program.module(check_guards=False)
            files: Any = torch._inductor.aot_compile(
                module, *exported_program.example_inputs, options=options
            )
        contents = Contents(with_gradients=False)
        for call in found.calls:
            _add(contents, call, found.symbols)
        if found.calls:
            bundle.write(inner := Path(folder, packaging.BUNDLE), contents, for_cpp=True, is_private=True)
            files = [*files, str(inner)]
        with bundle.writing(path):
            package_aoti(str(partial), files)
    return os.fspath(path)


def _options(exported_program: object, path: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(exported_program, torch.export.ExportedProgram):
        raise BundleError(
            f"package takes what torch.export.export returns, not {type(exported_program).__name__}"
        )
    if exported_program.example_inputs is None:
        raise BundleError("package needs the exported program's example_inputs, and it has none")
    for node in exported_program.graph.find_nodes(op="placeholder"):
        if isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool):
            raise BundleError(
                f"the model's input {node.name!r} is a dynamic number, which AOTInductor cannot take. "
                "Pass it as a tensor, and read it with .item()"
            )
    if path.suffix != ".pt2":
        raise BundleError(f"cannot write {path}: a package's name must end in .pt2")
    current = torch._inductor.config.get_config_copy() | {"aot_inductor.package": True}
    if unknown := given.keys() - current.keys():
        raise BundleError(f"Inductor has no option {min(unknown)!r}")
    for name, wanted in _FIXED.items():
        if (value := given.get(name, current.get(name))) not in (wanted, None):
            raise BundleError(f"a package of our ops cannot be made with Inductor's {name} = {value!r}")
    if given.get("freezing", current["freezing"]):
        _check_freezing(exported_program)
    return {**given, "aot_inductor.package": True}


def _check_freezing(exported_program: "torch.export.ExportedProgram") -> None:
    """Freezing takes a buffer for a constant, even if an op mutates it."""
    from torch_tvm_ops.pytorch.inductor.packaging import definition_of

    graphs = [m.graph for m in exported_program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        for target in (node.target, *node.args[:1]):  # Once functionalised, the op is an argument.
            if (definition := definition_of(target)) and definition.schema.mutates:
                raise BundleError(
                    f"cannot package {definition.name} with Inductor's freezing, as it mutates an argument"
                )


def _add(contents: Contents, call: "Call", known: "Mapping[str, Symbol]") -> None:
    """Export takes a dynamic size to be at least 2, unless it is told otherwise, and yet lets 1 through.
    So that is served where it can be, and so is 0, at which many operators raise."""
    symbols = {name: known[name] for name in symbols_of([*call.arguments, *call.results])}
    box, least = {}, {}
    for name, symbol in symbols.items():
        limit = expr.INT64_MAX // 2 if symbol.least is None else MAX_SIZE
        first = -limit if symbol.least is None else 1 if symbol.least == 2 else symbol.least
        box[name] = range(first, min(limit, limit if symbol.most is None else symbol.most) + 1)
        if symbol.least in (0, 2):
            least[name] = first + 1
    target = Target.of(call.device)
    checks = [check for check in call.checks if {*expr.symbols(check)} <= box.keys()]
    site = Site(call.definition, call.arguments, box, call.results, least, checks=checks)
    typical = {name: symbol.example for name, symbol in symbols.items()}
    Coverage(contents, target, target.num_sms(call.device)).add(site, typical)
    if not target.is_cuda:  # for a machine that lacks this one's instructions
        Coverage(contents, CPU, 1).add(site)
