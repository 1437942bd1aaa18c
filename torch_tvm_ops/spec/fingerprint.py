"""Digests of what a build depends on, the same in every process.

A Python function's digest covers its code, what it captures, and the globals and helper functions
that it names, because each of those can change the kernel that tracing it gives.
"""

import enum
import functools
import hashlib
import re
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch

_PLAIN = (type(None), bool, int, float, complex, str, bytes, PurePath, torch.dtype, enum.Enum, range)
# These change only with their release, and the cache key has that.
_TOOLS = ("torch", "tvm", "tvm_ffi", "triton", "cutlass", "cuda", "numpy", "torch_tvm_ops")


def digest(*values: object) -> str:
    state = hashlib.sha256()
    for part in _describe(values, {}):
        state.update(part.encode(errors="backslashreplace") + b"\0")
    return state.hexdigest()[:32]


def _is_tool(module: str | None) -> bool:
    root = (module or "").partition(".")[0]
    return root in _TOOLS or (root in sys.stdlib_module_names and root != "__main__")


def _describe(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield repr(value)
        return
    yield type(value).__qualname__
    if isinstance(value, tuple):
        yield str(len(value))
    elif id(value) in seen:
        yield f"as number {list(seen).index(id(value))}"
        return
    else:
        seen[id(value)] = value
    for part in _parts(value):
        yield from _describe(part, seen)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return [value.dtype, tuple(value.shape), hashlib.sha256(data).hexdigest()]
    if hasattr(value, "__array_interface__") and not isinstance(value, type):
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, type):
        if _is_tool(value.__module__):
            return [value.__module__, value.__qualname__]
        members = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith("__")}
        return [value.__qualname__, value.__bases__, members]
    if hasattr(type(value), "__fingerprint__"):
        return [value.__fingerprint__()]
    if _is_tool(type(value).__module__):
        if type(value).__module__.startswith("triton") and hasattr(value, "fn"):
            return [value.fn]  # a jitted helper
        if isinstance(value, types.SimpleNamespace):
            return [vars(value)]
        return [re.sub(r"0x[0-9a-f]{6,}", "", repr(value))]
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return [type(value), getattr(value, "__dict__", None), slots]


def _function_parts(function: types.FunctionType) -> list[Any]:
    if (wrapped := getattr(function, "__wrapped__", None)) and _is_tool(function.__globals__.get("__name__")):
        return [wrapped]
    if _is_tool(function.__module__):
        return [function.__module__, function.__qualname__]
    # A tracer may swap a function's code for a rewritten one; it keeps the original here.
    code = getattr(function, "_original_code", function.__code__)
    names = list(dict.fromkeys(_names(code)))
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        try:
            used.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            used.append(None)
    modules = [value for value in used if isinstance(value, types.ModuleType)]
    for module in modules:  # helpers.scale(x), package.helpers.scale(x)
        if not _is_tool(module.__name__):
            members = [vars(module)[name] for name in names if name in vars(module)]
            used += members
            modules += [m for m in members if isinstance(m, types.ModuleType) and m not in modules]
    return [code, function.__defaults__, function.__kwdefaults__, function.__annotations__, used]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
