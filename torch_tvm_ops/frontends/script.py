"""Parses TVMScript text, in today's dialect or the older one.

The text is rewritten as a syntax tree and never run as a module, so lines keep their numbers in
TVM's messages. TVM's parser does evaluate its expressions: op source is code.
"""

import ast
import importlib
import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import DefinitionError
from .text import Text

_RENAMED = {"block": "sblock", "block_attr": "sblock_attr"}
_KEYWORDS = {"out_sinfo": "out_ty", "sinfo_args": "ty_args"}
_MODULES = {"tvm.tir": "tvm.tirx", "tvm.script.tir": "tvm.script.tirx"}
# Calls whose result is a buffer, a variable or a scope, and not a value to be named by a let.
_DECLARATIONS = ("buffer", "axis.", "launch_thread", "env_thread", "alloc", "meta_var", "handle", "var")


@dataclass(frozen=True)
class Parsed:
    function: Any
    module: Any  # None for a lone function
    is_relax: bool
    fingerprint: str


def syntax(text: Text) -> ast.Module:
    content = textwrap.dedent(text.content)
    where = text.path or "the TVMScript"
    try:
        try:
            return ast.parse(content)
        except TabError:
            return ast.parse(textwrap.dedent(content.expandtabs(4)))
    except SyntaxError as error:
        raise DefinitionError(
            f"{where}, line {error.lineno}: {error.msg}\n    {(error.text or '').strip()[:200]}"
        ) from None
    except (RecursionError, MemoryError, ValueError):
        raise DefinitionError(f"{where} nests too deeply for Python's parser") from None


def parse(text: Text, variables: Mapping[str, Any]) -> Any:
    import tvm
    from tvm.script.ir_builder import IRBuilder
    from tvm.script.parser.core import doc
    from tvm.script.parser.core.diagnostics import Source
    from tvm.script.parser.core.entry import _default_globals
    from tvm.script.parser.core.parser import Parser

    tree, scope = syntax(text), _default_globals()
    source = Source(textwrap.dedent(text.content))
    source.source_name = str(text.path or "<TVMScript>")
    try:
        definitions = _top_level(tree, scope, variables)
        scope |= {name if name not in scope else f"{name}_": value for name, value in variables.items()}
        tree.body = [_Modern(scope, variables).visit(node) for node in definitions]
        if len(definitions) > 1:
            decorator = ast.parse("I.ir_module", mode="eval").body
            tree.body = [
                ast.copy_location(ast.ClassDef("Module", [], [], tree.body, [decorator]), tree.body[0])
            ]
        source.as_ast = lambda: doc.to_doc(ast.fix_missing_locations(tree))
        with IRBuilder() as builder:
            Parser(source, {}).parse(extra_vars=scope)
        parsed = builder.get()
        module = parsed if isinstance(parsed, tvm.IRModule) else tvm.IRModule.from_expr(parsed)
        tvm.s_tir.analysis.verify_well_formed(module)
        return parsed
    except DefinitionError:
        raise
    except Exception as error:
        raise DefinitionError(f"TVM cannot parse {text.path or 'the TVMScript'}: {error}") from error


def _top_level(tree: ast.Module, scope: dict[str, Any], variables: Mapping[str, Any]) -> list[ast.stmt]:
    """The decorated definitions. Imports and constants around them go into `scope`."""
    definitions: list[ast.stmt] = []
    for node in tree.body:
        match node:
            case ast.FunctionDef(decorator_list=[_, *_]) | ast.ClassDef(decorator_list=[_, *_]):
                definitions.append(node)
            case ast.Import(names=names):
                for alias in names:
                    root = alias.name if alias.asname else alias.name.partition(".")[0]
                    _import(scope, alias.asname or root, root, None)
            case ast.ImportFrom(module=str(module), names=names):
                for alias in names:
                    _import(scope, alias.asname or alias.name, module, alias.name)
            case ast.Assign(targets=targets, value=value) if not definitions:
                code = compile(
                    ast.Module([ast.Assign(targets, value, lineno=node.lineno, col_offset=0)], []),
                    "<TVMScript>",
                    "exec",
                )
                before = dict(variables) | scope
                exec(code, before)
                scope |= {
                    name: item
                    for name, item in before.items()
                    if name not in variables and name != "__builtins__"
                }
    if not definitions:
        raise DefinitionError("the text has no @T.prim_func, @R.function or @I.ir_module")
    if len(definitions) > 1 and any(isinstance(node, ast.ClassDef) for node in definitions):
        raise DefinitionError("the text has a module and other definitions beside it; keep one")
    return definitions


def _import(scope: dict[str, Any], name: str, module: str, member: str | None) -> None:
    """Imports of TVM and of the few modules that scripts use. Others belong to code around the script."""
    if module.partition(".")[0] not in ("tvm", "typing", "math") or member == "*":
        return
    path = f"{module}.{member}" if member else module
    try:
        scope[name] = importlib.import_module(_MODULES.get(path, path))
    except ImportError:
        try:
            scope[name] = getattr(importlib.import_module(_MODULES.get(module, module)), str(member))
        except (ImportError, AttributeError):
            return  # If the script uses it, TVM reports the undefined name and its line.


class _Modern(ast.NodeTransformer):
    """Rewrites the older dialect, and lets a dtype variable be called T although the dialect is."""

    def __init__(self, scope: Mapping[str, Any], variables: Mapping[str, Any]) -> None:
        self._shadowed = {name for name in variables if f"{name}_" in scope}
        self._dialect = {name for name, value in scope.items() if hasattr(value, "prim_func")}
        self._is_old = False
        self._assignments: Counter[str] = Counter()

    def _members(self, node: ast.AST) -> set[str]:
        attributes = (part for part in ast.walk(node) if isinstance(part, ast.Attribute))
        return {a.attr for a in attributes if isinstance(a.value, ast.Name) and a.value.id in self._dialect}

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        members = self._members(node)
        has_blocks = bool(members & {"block", "sblock", "sblock_alloc_buffer"})
        self._is_old = "block" in members
        stored = (n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        self._assignments = Counter(stored if has_blocks else ())
        self._assignments.update(
            n.target.id
            for n in ast.walk(node)
            if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)
        )
        for position, decorator in enumerate(node.decorator_list):
            call = decorator if isinstance(decorator, ast.Call) else ast.Call(decorator, [], [])
            if (
                has_blocks
                and "prim_func" in self._members(call)
                and all(k.arg != "s_tir" for k in call.keywords)
            ):
                call.keywords.append(ast.keyword("s_tir", ast.Constant(True)))
                node.decorator_list[position] = ast.copy_location(call, decorator)
        return self.generic_visit(node)

    def visit_With(self, node: ast.With) -> ast.AST:
        """Inside a block, today's `x = value` declares a cell, which TVM then rejects."""
        self.generic_visit(node)
        if "sblock" in self._members(node.items[0]):
            for parent in ast.walk(node):
                for field in ("body", "orelse"):
                    if isinstance(statements := getattr(parent, field, None), list):
                        statements[:] = map(self._as_let, statements)
        return node

    def _as_let(self, node: ast.stmt) -> ast.stmt:
        let: ast.expr = ast.Attribute(ast.Name(min(self._dialect, key=len), ast.Load()), "let", ast.Load())
        match node:
            case ast.Assign(targets=[ast.Name() as target], value=value):
                callee = ast.unparse(value.func).lower() if isinstance(value, ast.Call) else ""
                is_declaration = isinstance(value, ast.Call) and not value.args
                if is_declaration or any(word in callee for word in _DECLARATIONS):
                    return node
            case ast.AnnAssign(
                target=ast.Name() as target, annotation=ast.Attribute() as kind, value=ast.expr() as value
            ):
                if kind.attr == "let":
                    return node
                let = ast.Subscript(let, kind, ast.Load())
            case _:
                return node
        is_value = self._assignments[target.id] and not isinstance(value, ast.Tuple | ast.List)
        return ast.copy_location(ast.AnnAssign(target, let, value, 1), node) if is_value else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if not isinstance(node.value, ast.Name):
            return self.generic_visit(node)
        if node.value.id in self._dialect:
            renamed = _RENAMED | ({"alloc_buffer": "sblock_alloc_buffer"} if self._is_old else {})
            node.attr = renamed.get(node.attr, node.attr)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        node.id += "_" if node.id in self._shadowed else ""
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        node.arg = _KEYWORDS.get(node.arg or "", node.arg)
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str) and node.value.startswith("tir."):
            node.value = "tirx." + node.value[4:]
        return node
