"""Runs Triton's kernels on the CPU, in its interpreter: those that Python launches, and those that an op's host
code does. So all of a traced launch is tested with no GPU, but for the kernel's own compilation."""

import ctypes
import struct
import uuid
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import Autotuner, JITFunction, interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_tvm_ops.builder import locate
from torch_tvm_ops.builder.explanation import Action
from torch_tvm_ops.frontends.launch import Passed
from torch_tvm_ops.frontends.triton import triton_kernels
from torch_tvm_ops.frontends.triton.host_values import Descriptor, Table
from torch_tvm_ops.spec.dtypes import DTYPES

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int64))
_callbacks = []
_TAG, _sources = 48, []


@dataclass
class _Pointer:
    address: int
    dtype: torch.dtype

    def data_ptr(self):
        return self.address


def _redirected(new, old, *runs_and_jumps):
    """A pointer that has, in bits that no address uses, which of the `_sources` its loads go to."""
    _sources.append((new, old, runs_and_jumps))
    return _Pointer(new.address + (len(_sources) << _TAG), new.dtype)


def _untagged(method, is_load):
    def untagged(self, pointers, *args, **kwargs):
        tags, data = np.divmod(pointers.data.astype(np.int64), 1 << _TAG)
        if is_load and 0 < (tag := tags.max()) <= len(_sources):
            new, old, numbers = _sources[tag - 1]
            at = (data - new.address) // new.dtype.itemsize
            at = at + sum(at // run * jump for run, jump in zip(numbers[::2], numbers[1::2], strict=True))
            data = old.address + at * new.dtype.itemsize
        handle = interpreter.TensorHandle(np.ascontiguousarray(data, np.uint64), pointers.dtype)
        return method(self, handle, *args, **kwargs)

    return untagged


def _as_in_a_kernel(value, theirs=interpreter._implicit_cvt):
    """The interpreter would leave a float as Python's."""
    if isinstance(value, float):
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return theirs(value)


def _run(kernel, *args, grid, warmup=False, **kwargs):
    return interpreter.InterpretedFunction(kernel.fn).run(*args, grid=grid, warmup=warmup, **kwargs)


def _call_helper(helper, *args, **kwargs):
    scope = interpreter._patch_lang(helper.fn)
    try:
        return interpreter.InterpretedFunction(helper.fn).rewrite()(*args, **kwargs)
    finally:
        scope.restore()


def _launch_kernel(program, kernel, passed, constants, options, grid):
    codes = []

    def reader(value):
        """A function from the numbers that the host code sends to the argument."""
        if isinstance(value, tuple):
            parts = [*map(reader, value)]
            kind = (lambda items: type(value)(*items)) if hasattr(value, "_fields") else tuple
            return lambda numbers: kind([part(numbers) for part in parts])
        if isinstance(value, Table):
            entries = reader(value.entries)
            return lambda numbers: torch.tensor(entries(numbers))
        if isinstance(value, Descriptor):
            parts = reader((value.base, value.shape, value.strides))
            return lambda numbers: TensorDescriptor(*parts(numbers), list(value.block_shape))
        if not isinstance(value, Passed):
            return lambda numbers: value
        if value.loads_from:
            jumps = (Passed("", "int", code) for pair in value.loads_from.jumps for code in pair)
            parts = reader((replace(value, loads_from=None), value.loads_from.pointer, *jumps))
            return lambda numbers: _redirected(*parts(numbers))
        at = len(codes)
        codes.append(f"tto_real_bits({value.code})" if value.kind == "float" else f"(int64_t){value.code}")
        if value.kind == "float":
            return lambda numbers: struct.unpack("d", struct.pack("q", numbers[at]))[0]
        return lambda numbers: (
            _Pointer(numbers[at], DTYPES[value.dtype].torch) if value.dtype else numbers[at]
        )

    sizes, arguments = reader(tuple(Passed("", "int", size) for size in grid)), reader(tuple(passed.values()))

    def launch(numbers):
        _run(kernel, grid=sizes(numbers), **dict(zip(passed, arguments(numbers), strict=True)), **constants)
        return 0

    program.actions.append(Action(f"launch {kernel.__name__}"))
    _callbacks.append(callback := _CALLBACK(launch))
    address = ctypes.cast(callback, ctypes.c_void_p).value
    program.body.append(f"((int (*)(int64_t*)){address}LL)((int64_t[]){{{', '.join(codes)}}});")


def install(monkeypatch):
    if triton.__version__ < "3.7" and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("this Triton's interpreter needs an older NumPy")
    versions = (*locate.tool_versions(), uuid.uuid4().hex)  # A library holds an address in this process.
    monkeypatch.setattr(locate, "tool_versions", lambda: versions)
    monkeypatch.setattr(triton_kernels, "launch_kernel", _launch_kernel)
    monkeypatch.setattr(JITFunction, "run", _run)
    monkeypatch.setattr(JITFunction, "__call__", _call_helper)
    monkeypatch.setattr(interpreter, "_implicit_cvt", _as_in_a_kernel)
    for name, is_load in (("create_masked_load", True), ("create_masked_store", False)):
        builder = interpreter.InterpreterBuilder
        monkeypatch.setattr(builder, name, _untagged(getattr(builder, name), is_load))
    monkeypatch.setattr(Autotuner, "_bench", lambda *args, **kwargs: [0.0])
    monkeypatch.setattr(interpreter.GridExecutor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs))
    monkeypatch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)
