"""The handle that Inductor's graphs call an op by: `torch.ops.<namespace>.<op>._direct`.

It is a copy of the op's overload, so pausing.py holds its calls back like any others. Once the C++ runtime
is loaded, the function behind it is the one in csrc/runtime/direct.h, which takes every argument by
position, and so need not match them to the schema.
"""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

from torch_tvm_ops.builder import locks, runtime

from . import internals

ATTRIBUTE = "_direct"

_FUNCTIONS = (
    "PyObject_GetAttr", "PyLong_AsVoidPtr", "PyLong_AsLongLong", "PyFloat_AsDouble", "PyObject_IsTrue",
    "PyErr_Occurred", "PyTuple_New", "PyTuple_SetItem", "Py_IncRef", "Py_DecRef", "PyEval_SaveThread",
    "PyEval_RestoreThread",
)  # fmt: skip
# THPVariable_Wrap and torch::translate_exception_to_python. A C++ name spells out its parameters' types.
_TORCH_FUNCTIONS = (
    "_Z16THPVariable_WrapRKN2at10TensorBaseE",
    "_ZN5torch29translate_exception_to_pythonERKNSt15__exception_ptr13exception_ptrE",
)
_OBJECTS = (None, "_cdata")
_METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def handle(packet: Any) -> Any:
    return getattr(packet, ATTRIBUTE)


def attach(packet: Any) -> None:
    setattr(packet, ATTRIBUTE, internals.copy_of(packet.default))


def speed_up(packet: Any, name: str) -> None:
    """It does nothing while another thread pauses calls, as that would take the handle's gate away."""
    if (method := _method()) is not None and locks.pause.acquire(blocking=False):
        try:
            make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
            function = make(("PyCFunction_NewEx", ctypes.pythonapi))(method, runtime.find(name), None)
            internals.set_function(handle(packet), function)
        finally:
            locks.pause.release()


@functools.cache
def _method() -> Any:
    """None if this torch or this Python lacks something that it needs."""
    try:
        bindings = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_python.so"))
        functions = [ctypes.pythonapi[name] for name in _FUNCTIONS]
        functions += [bindings[name] for name in _TORCH_FUNCTIONS]
        getattr(torch.Tensor, _OBJECTS[1])
    except (OSError, AttributeError):
        return None
    addresses: list[Any] = [
        *(ctypes.cast(function, ctypes.c_void_p) for function in functions),
        *map(id, _OBJECTS),
    ]
    entry = runtime.meet_python((ctypes.c_void_p * len(addresses))(*addresses))
    return ctypes.pointer(_MethodDef(b"direct", entry, _METH_FASTCALL, None))
