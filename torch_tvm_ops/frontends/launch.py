"""What a hand-written kernel is passed, and the keywords that shape its launch."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_tvm_ops.builder import numerics
from torch_tvm_ops.builder.program import Program, c_any, c_double
from torch_tvm_ops.errors import DefinitionError
from torch_tvm_ops.spec import dtypes, expr
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import DTYPES
from torch_tvm_ops.spec.expr import Expr
from torch_tvm_ops.spec.reader import check_name, read_expr
from torch_tvm_ops.spec.signature import Scalar, Signature


@dataclass(frozen=True)
class Original:
    """What a Triton kernel reads in the place of a tensor that it writes: see triton/out_of_place.py."""

    pointer: "Passed"
    jumps: tuple[tuple[str, str], ...]  # C for each run and its jump


@dataclass(frozen=True)
class Passed:
    """One value on its way to a kernel."""

    label: str
    kind: str  # tensor, int, float or bool
    code: str  # C for the pointer or the number
    dtype: str | None = None  # of a tensor's elements, if known
    source: Expr | None = None  # an operand's name, or an integer's expression
    known: Scalar | None = None  # its value, if that is fixed at compile time
    is_absent: bool = False
    is_aligned: bool = False
    loads_from: "Original | None" = None

    @property
    def c_type(self) -> str:
        return {"tensor": "void*", "float": "double"}.get(self.kind, "int64_t")

    def converted(self, program: Program, dtype: str) -> tuple[str, str]:
        """The C type and value for a scalar parameter of this dtype."""
        if dtypes.is_narrow_float(dtype):
            program.include("kernels/numerics.h")
            return f"uint{8 * DTYPES[dtype].size}_t", f"{numerics.encoder(dtype)}({self.code})"
        if not dtypes.is_float(dtype):
            program.check_range(self.label, self.code, dtype)
        return "uint8_t" if dtype == "bool" else DTYPES[dtype].cuda, self.code

    def packed(self, program: Program, kind: str | None = None) -> str:
        """A TVMFFIAny."""
        if self.kind == "tensor":
            return program.any_operand(str(self.source))
        return c_any(kind or self.kind, self.code)


@dataclass(frozen=True)
class Arguments:
    """The `args` and `constants` keywords, read and checked."""

    items: tuple[Expr | float, ...]
    constants: dict[str, Any]  # A value that follows the shape is a Formula.
    # Where `args` is a mapping, the parameter that each item is for. `by_name` then adds the rest.
    keys: tuple[str, ...] | None = field(default=None, repr=False)

    @staticmethod
    def read(
        signature: Signature,
        args: object,
        constants: object,
        *,
        passes_dimension: bool,
        tunable: Sequence[str] = (),
        may_return: bool = False,
    ) -> "Arguments":
        """A function that `may_return` its outputs need not be passed them."""
        if not isinstance(constants or {}, Mapping):
            raise DefinitionError('constants must be a dict such as {"BLOCK": 256}')
        values: dict[str, Any] = {}
        for name, value in dict(constants or {}).items():  # type: ignore[call-overload]
            if check_name(name, "the constant") in (
                *signature.operands,
                *signature.dimensions,
                *signature.dtype_variables,
            ):
                raise DefinitionError(f"the constant {name!r} has a name that the signature uses")
            if isinstance(value, str):
                value = Formula(_read_value(value, signature, f"the constant {name}", _integers(values)))
            values[name] = value
        if args is None:
            if passes_dimension and len(signature.dimensions) > 1:
                listed = ", ".join(f'"{name}"' for name in (*signature.operands, *signature.dimensions))
                raise DefinitionError(
                    "with several dimensions, `args` must list what the kernel takes, since a "
                    f"guessed order would be silently wrong; for example args=({listed}). "
                    "With args={}, each parameter takes the argument or dimension of its name"
                )
            return Arguments(
                (*signature.operands, *(signature.dimensions if passes_dimension else ())), values
            )
        if isinstance(args, str) or not isinstance(args, Sequence | Mapping):
            raise DefinitionError(
                'args must be a sequence such as ("x", "out", "n * d"), or a dict such as {"size": "n * d"}'
            )
        names = (*signature.operands, *values)
        items = tuple(
            item
            if isinstance(item, float | bool) or item in names
            else _read_value(item, signature, "args", (*_integers(values), *tunable))
            for item in (args.values() if isinstance(args, Mapping) else args)
        )
        if isinstance(args, Mapping):
            return Arguments(items, values, tuple(args))
        _check_written(signature, items, may_return)
        return Arguments(items, values)

    def offered(self, signature: Signature) -> tuple[str, ...]:
        """The names that a parameter may have, to be given that value unasked."""
        return (*signature.operands, *signature.dimensions, *self.constants, expr.NUM_SMS)

    def by_name(
        self,
        signature: Signature,
        function: str,
        parameters: Sequence[str],
        *,
        optional: Collection[str] = (),
        may_return: bool = False,
    ) -> dict[str, Expr | float]:
        """The item for each parameter, in their order. One that is `optional` may get none."""
        given, offered = dict(zip(self.keys or (), self.items, strict=False)), self.offered(signature)
        for key in given:
            if key not in parameters:
                raise DefinitionError(
                    f"args names {key!r}, but the parameters that it can set in {function} are: "
                    + (", ".join(parameters) or "none")
                )
        for name in parameters:
            if name not in (*given, *offered, *optional):
                raise DefinitionError(
                    f"nothing is called {name!r}, a parameter of {function}; say what it takes, as in "
                    f'args={{"{name}": "{offered[0]}"}}. The names are: {", ".join(offered)}'
                )
        items = {name: given.get(name, name) for name in parameters if name in given or name in offered}
        _check_written(signature, items.values(), may_return)
        return items

    def sizes(
        self, value: object, signature: Signature, what: str, tunable: Sequence[str] = ()
    ) -> tuple[Expr, ...]:
        """A grid or block: one to three expressions."""
        parts = list(value) if isinstance(value, tuple | list) else [value]
        if not 1 <= len(parts) <= 3:
            raise DefinitionError(f"{what} has {len(parts)} dimensions; it may have one to three")
        return tuple(
            _read_value(part, signature, what, (*_integers(self.constants), *tunable)) for part in parts
        )

    def fixed(self, case: Case) -> dict[str, Any]:
        """The constants' values in this call."""
        values: dict[str, Any] = {}
        for name, value in self.constants.items():
            values[name] = (
                case.pin(with_constants(value.expression, values)) if isinstance(value, Formula) else value
            )
        return values

    def passed(self, program: Program, constants: Mapping[str, Any]) -> list[Passed]:
        return [_passed(program, item, constants) for item in self.items]


@dataclass(frozen=True)
class Formula:
    expression: Expr


def _read_value(source: object, signature: Signature, what: str, extra: Collection[str]) -> Expr:
    """Python's `k or d` is one of the two, but ours would be 0 or 1."""

    def is_truth(value: Expr) -> bool:
        if isinstance(value, expr.Apply):
            return value.op in ("and", "or", "not", "==", "!=", "<", "<=", ">", ">=")
        is_number = value in signature.dimensions or signature.scalars.get(str(value)) == "int"
        return (
            not is_number and value != expr.NUM_SMS and not (isinstance(value, int) and value not in (0, 1))
        )

    def check(value: Expr) -> None:
        if not isinstance(value, expr.Apply):
            return
        if value.op in ("and", "or") and not all(map(is_truth, value.args[value.op == "and" :])):
            raise DefinitionError(
                f"in {what}, `{expr.text(value)}` would be 0 or 1; choose a number with `a if c else b`"
            )
        for part in value.args[value.op == "if" :] * (not is_truth(value)):
            check(part)

    check(value := read_expr(source, signature, what, extra))
    return value


def _check_written(signature: Signature, items: Collection[Expr | float], may_return: bool) -> None:
    for name in (*(() if may_return else signature.outputs), *signature.mutates):
        if name not in items:
            raise DefinitionError(f"args leaves out {name!r}, so the kernel could not write it")


def _integers(constants: Mapping[str, Any]) -> list[str]:
    return [name for name, value in constants.items() if isinstance(value, int | Formula)]


def with_constants(value: Expr, constants: Mapping[str, Any]) -> Expr:
    return expr.substitute(value, {name: int(v) for name, v in constants.items() if isinstance(v, int)})


def _passed(program: Program, item: Any, constants: Mapping[str, Any]) -> Passed:
    case = program.case
    signature = case.signature
    label = repr(item) if isinstance(item, float | bool) else f"'{expr.text(item)}'"
    item = constants.get(item, item) if isinstance(item, str) else item
    if isinstance(item, float | bool):
        code = c_double(item) if isinstance(item, float) else str(int(item))
        return Passed(label, type(item).__name__, code, known=item)
    if item in signature.tensors:
        is_absent, is_aligned = item in case.absent, not signature.tensors[item].strided
        return Passed(
            label, "tensor", program.data(item), case.dtype(item), item, None, is_absent, is_aligned
        )
    if (kind := signature.scalars.get(item, "int")) != "int":
        code = program.real(item) if kind == "float" else program.integer(item)
        return Passed(label, kind, code, source=item, known=case.specialized.get(item))
    value = case.fold(with_constants(item, constants))
    return Passed(
        label, "int", program.integer(value), source=value, known=value if isinstance(value, int) else None
    )


def call_factory(factory: Callable[..., Any], variables: Mapping[str, Any]) -> Any:
    """Calls it with those of the variables that it takes."""
    parameters = inspect.signature(factory).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return factory(**{name: value for name, value in variables.items() if takes_all or name in parameters})


def check_factory(factory: Callable[..., Any], offered: Sequence[str]) -> None:
    for name, parameter in inspect.signature(factory).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if name not in offered and parameter.default is parameter.empty and not is_variadic:
            raise DefinitionError(
                f"the factory takes {name!r}, but is called only with the dtype variables and "
                f"specialised values: {', '.join(offered) or 'there are none'}"
            )
