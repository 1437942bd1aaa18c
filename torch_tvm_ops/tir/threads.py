"""The last resort for an unscheduled PrimFunc: a thread for each turn of its parallel loops."""

import math
from typing import Any

import tvm
from tvm import ir, s_tir, tirx

from ..errors import CompileError
from ..graph import index
from . import reading
from .expressions import key

THREADS = 128
MAX_SERIAL_TURNS = 4096  # A nest with no parallel loop may run on one thread if it is this short.


def bind(function: Any, allow_serial: bool = False) -> Any:
    """`function` with each outermost nest that touches a tensor put on the GPU."""
    if reading.is_native(function):
        return function
    if all(access.is_on_device or _is_cell(access) for access in reading.read(function).accesses):
        return function
    lowering = (
        s_tir.transform.CanonicalizeLoop(),
        s_tir.transform.LowerCrossThreadReduction(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LiftThreadBinding(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.UnifyThreadBinding(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
    )
    function = ir.transform.Sequential(lowering)(tvm.IRModule({"main": function}))["main"]
    found = reading.read(function)
    statements = tirx.stmt_list(function.body)
    cells = [
        s for s in statements if isinstance(s, tirx.AllocBuffer) and s.buffer.ty.storage_scope == "local"
    ]
    if cells or any(
        isinstance(s, tirx.Bind) and reading.contains(s.value, ir.TensorLoad) for s in statements
    ):
        statements = [function.body]  # Its nests share registers, so they cannot be separate kernels.
    bound = [_bind_nest(statement, found, allow_serial) for statement in statements]
    return function.with_body(tirx.stmt_seq(*bound))


def _is_cell(access: reading.Access) -> bool:
    return not access.array.is_parameter and access.array.size is index.ONE


def _bind_nest(nest: Any, found: reading.Reading, allow_serial: bool) -> Any:
    attributes = reading.contains(nest, tirx.AttrStmt)
    is_bound = any(statement.attr_key == "thread_extent" for statement in attributes)
    if is_bound or not reading.contains(nest, tirx.BufferStore, ir.TensorLoad):
        return nest
    parallel: list[Any] = []
    serial: list[Any] = []
    body = nest
    while isinstance(body, tirx.For) and (axis := found.loops[key(body.loop_var)]).args and body.step is None:
        # A parallel loop inside a serial one may move out, as no turn of it touches another's data.
        (serial if found.carried(axis) else parallel).append(body)
        body = body.body
    if any(found.loops[key(loop.loop_var)].args[0] is index.ZERO for loop in parallel):
        return tirx.Evaluate(0)
    if not parallel and not allow_serial:
        _check_short(nest, found)
    for loop in reversed(serial):
        body = tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, body)
    wide = [tirx.Cast("int64", tirx.max(loop.extent, 0)) for loop in parallel]
    total = math.prod(wide, start=tirx.IntImm("int64", 1))
    block, thread = (ir.Var(name, "int64") for name in ("block", "thread"))
    threads = tirx.IntImm("int64", THREADS if parallel else 1)
    rest, bindings = block * threads + thread, []
    for loop, extent in reversed(list(zip(parallel, wide, strict=True))):
        turn = rest if loop is parallel[0] else tirx.truncmod(rest, extent)
        bindings.append(tirx.Bind(loop.loop_var, loop.min + tirx.Cast(str(loop.loop_var.ty.dtype), turn)))
        rest = tirx.truncdiv(rest, extent) if loop is not parallel[0] else rest
    body = tirx.IfThenElse(block * threads + thread < total, tirx.stmt_seq(*bindings, body), None)
    for variable, extent, tag in (
        (thread, threads, "threadIdx.x"),
        (block, tirx.ceildiv(total, threads), "blockIdx.x"),
    ):
        domain = ir.Range.from_min_extent(tirx.IntImm("int64", 0), extent)
        body = tirx.AttrStmt(tirx.IterVar(domain, variable, 1, tag), "thread_extent", extent, body)
    return body


def _check_short(nest: Any, found: reading.Reading) -> None:
    loops = reading.contains(nest, tirx.For)
    turns = [getattr(loop.extent, "value", math.inf) for loop in loops]
    if math.prod(turns) <= MAX_SERIAL_TURNS:
        return
    outer = loops[-1]  # The walk gives children first.
    carried = ", ".join(array.name for array in found.carried(found.loops[key(outer.loop_var)]))
    reason = (
        f"its turns depend on each other through {carried}"
        if carried
        else "it shares variables with code around it"
    )
    raise CompileError(
        f"the loop over '{outer.loop_var.name}' cannot be scheduled for the GPU: {reason}, "
        "and not as a reduction or a scan. Give it an outer loop whose turns are independent, "
        "or bind it to threads yourself with T.thread_binding"
    )
