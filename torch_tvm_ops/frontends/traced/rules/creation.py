"""Operators that make a tensor from numbers alone."""

from typing import Any

from torch_tvm_ops.compiler.ir import index, shaping
from torch_tvm_ops.compiler.ir.node import INDEX, Node
from torch_tvm_ops.compiler.ir.scalar import apply, cast
from torch_tvm_ops.compiler.ir.tensor import Tensor, compute
from torch_tvm_ops.spec import dtypes

from .site import Site, rule


def _full(site: Site, value: Any) -> Tensor:
    return shaping.full(site.shape, value[[]] if isinstance(value, Tensor) else value, site.dtype)


# What was left uninitialised is 0. It is nearly always overwritten, and then never stored.
_ZEROS = """
    empty empty_like empty_permuted empty_strided new_empty new_empty_strided new_zeros zero zeros zeros_like
"""
rule(*_ZEROS.split(), "_efficientzerotensor")(lambda site, *_: _full(site, 0))
rule("new_ones", "ones", "ones_like")(lambda site, *_: _full(site, 1))
rule("scalar_tensor")(lambda site, value, *_: _full(site, value))
rule("fill", "full", "full_like")(lambda site, _, value, *__: _full(site, value))
rule("new_full")(lambda site, _, __, value, *___: _full(site, value))
rule("eye")(lambda site, *_: compute(site.shape, lambda at: cast(index.equal(*at), site.dtype)))


def _arange(site: Site, start: Any, step: Any) -> Tensor:
    if all(isinstance(n, int) or getattr(n, "dtype", "") == INDEX for n in (start, step)):
        return compute(site.shape, lambda at: cast(_wide(start, at[0], step, "int64"), site.dtype))
    is_single = site.sizes.gpu_case and site.dtype != "float64"  # as torch accumulates on each device
    wide = "int64" if not dtypes.is_float(site.dtype) else "float32" if is_single else "float64"
    return compute(site.shape, lambda at: cast(_wide(start, at[0], step, wide), site.dtype))


def _wide(start: Any, position: Node, step: Any, dtype: str) -> Node:
    offset = apply("mul", cast(position, dtype), cast(step, dtype))
    return offset if start == 0 else apply("add", cast(start, dtype), offset)


rule("arange.default")(lambda site, *_: _arange(site, 0, 1))
rule("arange.start")(lambda site, start, *_: _arange(site, start, 1))
rule("arange.start_step")(lambda site, start, _, step, *__: _arange(site, start, step))
