"""Python kernels through which the C++ one has a registered backward recorded.

It runs the op by itself, and then calls a recorder with a function's number, the arguments and the results.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("torch_tvm_ops", "FRAGMENT")
_functions: list[Callable[[tuple[Any, ...]], None]] = []


def _record(number: int, *values: Any) -> None:
    _functions[number](values)


@functools.cache
def recorder(values: int) -> str:
    """The name of the op that takes so many values."""
    name = f"record{values}"
    _library.define(f"{name}(int number, {', '.join(f'Any value{i}' for i in range(values))}) -> ()")
    _library.impl(name, _record, "CPU")
    return f"torch_tvm_ops::{name}"


def number(function: Callable[[tuple[Any, ...]], None]) -> int:
    """Use it under locks.registration. The function is kept for good, as a call may be on its way."""
    _functions.append(function)
    return len(_functions) - 1
