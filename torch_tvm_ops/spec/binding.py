"""Matches a call's arguments to a signature, and says what is wrong when they do not match.

The fake function runs this on symbolic sizes. The C++ kernel makes the same checks by itself, and
comes here only for the message.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_tvm_ops.errors import CallError

from . import expr, reals
from .dtypes import DTYPES, name_of
from .schema import Schema
from .signature import DYNAMIC, Signature, TensorType
from .target import CPU, Target

# Shapes and `requires` need a `num_sms` even with no GPU to ask. A Case replaces it with its own target's.
_SOME_GPU = Target("sm_90")


@dataclass
class Binding:
    name: str
    signature: Signature
    arguments: dict[str, Any]
    device: torch.device
    dtypes: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    leading: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # what each *n stands for
    origins: dict[str, str] = field(default_factory=dict)  # the argument that set each name
    whole: Sequence[Any] = ()  # for a trace: the op's own arguments, without their data

    def error(self, problem: str) -> CallError:
        return CallError(f"{self.name}{self.signature}\n{problem}")

    def evaluate(self, value: expr.Expr) -> Any:
        try:
            return expr.evaluate(value, self.values)
        except ArithmeticError as error:
            raise self.error(f"{error}, with {self.describe(value)}") from None

    def describe(self, value: expr.Expr) -> str:
        names = dict.fromkeys(expr.symbols(value))
        return ", ".join(f"{name} = {self.values[name]}" for name in names) or "any arguments"

    def dtype(self, tensor: TensorType) -> str:
        return self.dtypes.get(tensor.dtype, tensor.dtype)

    def trait(self, symbol: str) -> int:
        subject = self.signature.traits[symbol]
        if subject in self.signature.inputs:
            return int(self.arguments[subject] is None)
        return DTYPES[self.dtypes[subject]].size

    def shape(self, tensor: TensorType) -> list[Any]:
        """The shape that torch sees, with None for a size that depends on data."""
        sizes = [None if dim == DYNAMIC else self.evaluate(dim) for dim in tensor.shape]
        return [*self.leading[str(tensor.shape[0])], *sizes[1:]] if tensor.starred else sizes


def complete(
    name: str, signature: Signature | Schema, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> list[Any]:
    """One value for each parameter. The dispatcher leaves out trailing defaults."""
    values, rest = list(args), dict(kwargs or {})
    for parameter in signature.parameters[len(args) :]:
        if parameter.name not in rest and not parameter.has_default:
            raise CallError(f"{name}{signature}\nargument {parameter.name!r} is missing")
        values.append(rest.pop(parameter.name, parameter.default))
    if rest or len(values) > len(signature.parameters):
        extra = f"argument {next(iter(rest))!r}" if rest else f"{len(values)} arguments"
        raise CallError(f"{name}{signature}\ndid not expect {extra}")
    return values


def bind(name: str, signature: Signature, args: Sequence[Any], any_device: bool = False) -> Binding:
    names = (parameter.name for parameter in signature.parameters)
    arguments = dict(zip(names, complete(name, signature, args), strict=True))
    binding = Binding(name, signature, arguments, torch.device("cpu"))
    _bind_scalars(binding)
    sizes: dict[str, list[Any]] = {}
    first = ""  # the argument that sets the device
    for argument, declared in signature.inputs.items():
        tensor = arguments[argument]
        if tensor is None and declared.optional:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise binding.error(f"argument {argument!r} must be a tensor, not {tensor!r:.80}")
        if not declared.on_cpu and (first := first or argument) == argument:
            binding.device = tensor.device
        elif not declared.on_cpu and tensor.device != binding.device and not any_device:
            raise binding.error(
                f"argument {argument!r} is on {tensor.device}, but argument {first!r} is on {binding.device}"
            )
        _bind_dtype(binding, argument, declared, tensor)
        sizes[argument] = _flat_sizes(binding, argument, declared, tensor)
    for variable in signature.dtype_variables:
        binding.dtypes.setdefault(variable, "float32")  # It belongs to an absent argument.
    binding.values |= {name: binding.trait(name) for name in signature.traits if name in signature.mentioned}
    if expr.NUM_SMS in signature.mentioned and signature.has_num_sms:  # Asking starts CUDA.
        target = CPU if binding.device.type == "cpu" and not any_device else _SOME_GPU
        binding.values[expr.NUM_SMS] = target.num_sms(binding.device)
    _bind_dimensions(binding, sizes)
    for condition in signature.requires:
        if not _holds(expr.truth(binding.evaluate(condition))):
            raise binding.error(f"requires {expr.text(condition)}, but got {binding.describe(condition)}")
    for output, declared in (*signature.outputs.items(), *signature.scratch):
        shape = binding.shape(declared)
        if not all(size is None or _holds(size >= 0) for size in shape):
            raise binding.error(f"{output!r} would have the negative shape {shape}")
    return binding


def _holds(condition: Any) -> bool:
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        return False
    torch._check(condition)  # A size that depends on data is checked when the graph runs.
    return True


def _bind_scalars(binding: Binding) -> None:
    accepted = {"bool": (int, torch.SymBool), "int": (int, torch.SymInt)}
    for name, kind in binding.signature.scalars.items():
        value = binding.arguments[name]
        if not isinstance(value, accepted.get(kind, (int, float, torch.SymInt, torch.SymFloat))):
            raise binding.error(f"argument {name!r} must be {kind}, not {type(value).__name__}")
        if isinstance(value, int | float):
            value = reals.bits(value) if kind == "float" else int(value)
        binding.values[name] = value
        binding.origins[name] = name


def _bind_dtype(binding: Binding, name: str, declared: TensorType, tensor: torch.Tensor) -> None:
    actual = name_of(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise binding.error(f"argument {name!r} is sparse or nested; expected a dense tensor")
    if actual not in DTYPES:
        raise binding.error(f"argument {name!r} has dtype {actual}, which DLPack cannot carry")
    if declared.dtype in DTYPES:
        if actual != declared.dtype:
            raise binding.error(f"argument {name!r} has dtype {actual}; expected {declared.dtype}")
    elif (expected := binding.dtypes.setdefault(declared.dtype, actual)) != actual:
        raise binding.error(
            f"argument {name!r} has dtype {actual}, but {declared.dtype} is {expected} "
            f"(from argument {binding.origins[declared.dtype]!r})"
        )
    binding.origins.setdefault(declared.dtype, name)


def _flat_sizes(binding: Binding, name: str, declared: TensorType, tensor: torch.Tensor) -> list[Any]:
    """The sizes that the kernel sees, with any leading dimensions flattened."""
    sizes = list(tensor.shape)
    lead = len(sizes) - len(declared.shape) + declared.starred
    if lead < 0 or (lead and not declared.starred):
        count = f"at least {len(declared.shape) - 1}" if declared.starred else len(declared.shape)
        raise binding.error(
            f"argument {name!r} has shape {sizes}; expected {count} dimension(s), as in {declared}"
        )
    if declared.strided:
        _bind_layout(binding, name, declared, tensor, lead)
    if not declared.starred:
        return sizes
    star = str(declared.shape[0])
    expected = binding.leading.setdefault(star, tuple(sizes[:lead]))
    source = binding.origins.setdefault(f"*{star}", name)
    pairs = zip(expected, sizes, strict=False)
    if len(expected) != lead or not all(_holds(a == b) for a, b in pairs):
        raise binding.error(
            f"argument {name!r} has shape {sizes}, but *{star} is {list(expected)} (from argument {source!r})"
        )
    return [math.prod(sizes[:lead]), *sizes[lead:]]


def _bind_layout(binding: Binding, name: str, declared: TensorType, tensor: torch.Tensor, lead: int) -> None:
    strides = list(tensor.stride())
    if declared.starred:
        kept = [(n, s) for n, s in zip(tensor.shape[:lead], strides, strict=False) if n != 1]
        steps = itertools.pairwise(kept)
        if not all(_holds(outer == n * s) for (_, outer), (n, s) in steps) and tensor.numel():
            raise binding.error(
                f"argument {name!r} is strided, so it is never copied, but its leading dimensions "
                f"(shape {list(tensor.shape)}, strides {strides}) cannot be viewed as one"
            )
        strides = [kept[-1][1] if kept else 0, *strides[lead:]]
    for axis, stride in enumerate(strides):
        binding.values[expr.stride_symbol(name, axis)] = stride
    binding.values[expr.address_symbol(name)] = address_of(tensor)


def address_of(tensor: torch.Tensor) -> Any:
    """One with no memory is taken to lie in an aligned allocation."""
    is_real = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
    is_real = is_real and torch._C._has_storage(tensor)  # torch.func's wrappers have none.
    return tensor.data_ptr() if is_real else tensor.storage_offset() * tensor.element_size()


def _bind_dimensions(binding: Binding, sizes: dict[str, list[Any]]) -> None:
    signature, values = binding.signature, binding.values
    for solution in signature.solutions:
        if solution.tensor in sizes and solution.symbol not in values:
            size = sizes[solution.tensor][solution.axis]
            if (solution.scale, solution.offset) != (1, 0):
                size = torch.sym_max((size - binding.evaluate(solution.offset)) // solution.scale, 0)
            values[solution.symbol] = size
            binding.origins[solution.symbol] = solution.tensor
    for symbol in signature.symbols:
        if symbol != expr.NUM_SMS or not signature.has_num_sms:
            values.setdefault(symbol, 0)  # It belongs to an absent argument.
    for name, actual in sizes.items():
        for axis, dim in enumerate(signature.inputs[name].shape):
            if _holds(actual[axis] == (expected := binding.evaluate(dim))):
                continue
            sources = dict.fromkeys(binding.origins.get(s, name) for s in expr.symbols(dim))
            if set(sources) <= {name} and not isinstance(dim, str):
                reason = f"expected {signature.inputs[name]}"
            else:
                origin = ", ".join(map(repr, sources))
                reason = f"{expr.text(dim)} is {expected} (from argument {origin})"
            shape = list(binding.arguments[name].shape)
            raise binding.error(f"argument {name!r} has shape {shape}, but {reason}")
