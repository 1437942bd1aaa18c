"""Reads a signature and its options from text, and refuses any that does not make sense."""

import ast
import keyword
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch_tvm_ops.errors import DefinitionError

from . import expr
from .dtypes import ALIASES, DTYPES
from .expr import Expr
from .signature import DYNAMIC, Parameter, Signature, TensorType

MAX_OPERANDS = 64  # torch's dispatcher takes no more arguments
MAX_RANK = 32
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")


@dataclass(frozen=True)
class Options:
    """The keywords that qualify a signature, as the user gave them."""

    mutates_args: Iterable[str] = ()
    requires: Iterable[str] = ()
    specialize: Iterable[str] = ()
    scratch: Mapping[str, str] | None = field(default_factory=dict)


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or keyword.iskeyword(name):
        raise DefinitionError(
            f"{what} {str(name)[:80]!r} must be an ASCII identifier of at most 128 characters, "
            "and not a Python keyword"
        )
    return name


def strings(value: object, what: str) -> tuple[str, ...]:
    """A keyword that takes one string or several."""
    items = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(item, str) for item in items):
        raise DefinitionError(f"{what} must be a string or a sequence of strings, not {value!r}")
    return tuple(map(str, items))


def read_signature(text: object, options: Options, *, allow_dynamic: bool = False) -> Signature:
    if not isinstance(text, str):
        raise DefinitionError(
            f'signature must be text such as "(x: T[n]) -> T[n]", not {type(text).__name__}'
        )
    what = f"the signature {text[:200]!r}"
    flat = " ".join(line.partition("#")[0].strip() for line in text.splitlines()).strip()
    match expr.parse_python(f"def f{flat}: 0", what, "exec").body:
        case [ast.FunctionDef(name="f", args=args, returns=returns, body=[ast.Expr()])]:
            if returns is None:
                raise DefinitionError(f"{what} needs a result after `->`; `-> None` if it has none")
        case _:
            raise DefinitionError(f"{what} must have the form (arguments) -> results")
    if args.vararg or args.kwarg or args.kwonlyargs or args.posonlyargs:
        raise DefinitionError(f"{what} may not use `*`, `**` or `/` among its arguments")
    defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults
    parameters = tuple(map(_parameter, args.args, defaults))
    results = [] if _is_none(returns) else _elements(returns)
    signature = Signature(parameters, tuple(map(_tensor, results)))
    return qualify(signature, options, allow_dynamic=allow_dynamic)


def qualify(signature: Signature, options: Options, *, allow_dynamic: bool = False) -> Signature:
    """`signature` with the options applied, checked as a whole."""
    if not isinstance(options.scratch or {}, Mapping):
        raise DefinitionError('scratch must be a dict such as {"partial": "float32[n, 32]"}')
    scratch = tuple(
        (name, _tensor(expr.parse_python(str(text).strip(), f"scratch {name!r}").body))
        for name, text in (options.scratch or {}).items()
    )
    mutated = strings(options.mutates_args, "mutates_args")
    signature = replace(
        signature,
        mutates=tuple(dict.fromkeys(mutated)),
        specialize=tuple(dict.fromkeys(strings(options.specialize, "specialize"))),
        scratch=scratch,
    )
    _check_names(signature)
    _check_tensors(signature, allow_dynamic)
    conditions = strings(options.requires, "requires")
    requires = [read_expr(text, signature, "requires") for text in conditions]
    return replace(signature, requires=tuple(dict.fromkeys((*signature.requires, *requires))))


def read_expr(source: object, signature: Signature, what: str, extra: Collection[str] = ()) -> Expr:
    """An expression over the signature's symbols and `extra`."""
    strides: dict[str, Expr] = {}
    for name in signature.tensors:
        values = signature.strides(name)
        for axis in range(-len(values), len(values)):
            strides[expr.stride_symbol(name, axis)] = values[axis]
    result = expr.substitute(expr.parse(source, what), strides)
    _check_symbols(result, signature, what, extra)
    return result


def _check_symbols(value: Expr, signature: Signature, what: str, extra: Collection[str]) -> None:
    known = [s for s in signature.symbols if signature.scalars.get(s) != "float"] + list(extra)
    for symbol in expr.symbols(value):
        if symbol in known or symbol in signature.traits:
            continue
        if symbol.startswith("sizeof("):
            wanted, names = "takes a dtype or a dtype variable", list(signature.dtype_variables)
        elif symbol.endswith(" is None)"):
            wanted, names = "is for optional tensors", [n for n, t in signature.inputs.items() if t.optional]
        else:
            wanted = "is not an input's dimension or an int argument"
            names = [s for s in known if s.isidentifier() and s != expr.NUM_SMS]
        raise DefinitionError(
            f"{what} uses {symbol!r}, which {wanted}; those are: {', '.join(names) or 'none'}"
        )


def _is_none(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _elements(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def _parameter(arg: ast.arg, default: ast.expr | None) -> Parameter:
    name, annotation = arg.arg, arg.annotation
    if annotation is None:
        raise DefinitionError(f"argument {name!r} needs a type, such as `{name}: float32[n]`")
    if isinstance(annotation, ast.Name) and annotation.id in ("int", "float", "bool"):
        value = None if default is None else _default(name, annotation.id, default)
        return Parameter(name, annotation.id, default is not None, value)
    tensor = _tensor(annotation)
    if default is not None and not (tensor.optional and _is_none(default)):
        raise DefinitionError(f"tensor {name!r} can default only to None, with the type `| None`")
    return Parameter(name, tensor, default is not None)


def _default(name: str, kind: str, node: ast.expr) -> Any:
    match node:
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number) | float(number))):
            value: object = -number
        case _:
            value = node.value if isinstance(node, ast.Constant) else None
    if kind == "bool" and isinstance(value, bool):
        return value
    if kind != "bool" and type(value) is int and abs(value) <= expr.INT64_MAX:
        return float(value) if kind == "float" else value
    if kind == "float" and isinstance(value, float) and math.isfinite(value):
        return value
    raise DefinitionError(f"the default of {name!r} must be a finite 64-bit {kind}, written out")


def _tensor(node: ast.expr, depth: int = 0) -> TensorType:
    match node:
        case ast.BinOp(left, ast.BitOr(), right) if _is_none(right) and depth == 0:
            return replace(_tensor(left, 1), optional=True)
        case ast.Subscript(ast.Name("strided"), inner) if depth < 2:
            return replace(_tensor(inner, 2), strided=True)
        case ast.Subscript(ast.Name("zeros"), inner) if depth < 2:
            return replace(_tensor(inner, 2), zeros=True)
        case ast.Subscript(ast.Name(dtype), index):
            dtype = ALIASES.get(dtype, dtype)
            if dtype not in DTYPES and not dtype[0].isupper():
                raise DefinitionError(
                    f"{dtype!r} is not a dtype; use a capitalised name for a dtype variable, "
                    f"or one of: {', '.join(DTYPES)}"
                )
            dims = list(_elements(index))
            starred = False
            match dims:
                case [ast.Starred(ast.Name() as leading), *_]:
                    dims[0], starred = leading, True
            if any(isinstance(dim, ast.Starred) for dim in dims):
                raise DefinitionError(f"in `{expr.quote(node)}`, only a leading name may have a *")
            return TensorType(dtype, tuple(map(expr.from_ast, dims)), starred)
    raise DefinitionError(
        f"`{expr.quote(node)}` is not a type here; a tensor is written like float32[n, 128], "
        "and a scalar argument is int, float or bool"
    )


def _check_names(signature: Signature) -> None:
    if len(signature.operands) > MAX_OPERANDS:
        raise DefinitionError(
            f"an op has at most {MAX_OPERANDS} arguments, outputs and scratch tensors; "
            f"this one has {len(signature.operands)}"
        )
    seen: set[str] = set()
    for name in (*signature.operands, *signature.dimensions, *signature.dtype_variables):
        check_name(name, "the name")
        if name in seen:
            raise DefinitionError(
                f"{name!r} names two things in the signature (outputs are called out, or out0, ...)"
            )
        if name == DYNAMIC:
            raise DefinitionError("`dynamic` is a reserved name: it is an output's inferred size")
        seen.add(name)
    for name in signature.mutates:
        if name not in signature.inputs:
            raise DefinitionError(
                f"mutates_args names {name!r}, but the tensor arguments are: " + ", ".join(signature.inputs)
            )
    for name in signature.specialize:
        if name not in signature.scalars and name not in signature.dimensions:
            raise DefinitionError(f"specialize names {name!r}: not a scalar or a dimension")


def _check_tensors(signature: Signature, allow_dynamic: bool) -> None:
    required = [tensor for tensor in signature.inputs.values() if not tensor.optional]
    if not required:
        raise DefinitionError("an op needs a tensor argument that is not optional, for its device")
    if not signature.returns and not signature.mutates:
        raise DefinitionError("the op has no output and no mutates_args, so it would do nothing")
    for name, tensor in signature.tensors.items():
        if len(tensor.shape) > MAX_RANK:
            raise DefinitionError(f"{name!r} has more dimensions than the limit of {MAX_RANK}")
        if any(isinstance(dim, int) and dim < 0 for dim in tensor.shape):
            raise DefinitionError(f"{name!r} has a negative size: {tensor}")
        if tensor.starred and tensor.shape[0] in signature.scalars:
            raise DefinitionError(f"*{tensor.shape[0]} in {name!r} has a scalar argument's name")
        if name in signature.inputs:
            if tensor.zeros:
                raise DefinitionError(f"argument {name!r} is `zeros`, which is for outputs")
        elif tensor.strided or tensor.optional:
            raise DefinitionError(f"{name!r} is allocated by the op: not strided or optional")
        elif tensor.dtype not in DTYPES and all(t.dtype != tensor.dtype for t in required):
            raise DefinitionError(f"no required argument gives {name!r} its dtype {tensor.dtype}")
        elif tensor.starred and not any(t.starred and t.shape[0] == tensor.shape[0] for t in required):
            raise DefinitionError(f"no required argument has the *{tensor.shape[0]} of {name!r}")
        for dim in tensor.shape:
            if dim == DYNAMIC and not (allow_dynamic and name in signature.outputs):
                raise DefinitionError(
                    "a `dynamic` size can only be inferred, for a Relax function, or be that of a "
                    "tensor that a CUDA host function returns"
                )
            if dim != DYNAMIC:
                _check_symbols(dim, signature, f"the shape of {name!r}", ())
    solved = {solution.symbol for solution in signature.solutions}
    for name in signature.dimensions:
        if name not in solved:
            raise DefinitionError(
                f"dimension {name!r} cannot be read from the arguments' shapes; let it stand "
                f"alone in one of them, or as a multiple such as 2 * {name} + 1"
            )
