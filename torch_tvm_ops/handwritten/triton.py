"""Compiles a Triton kernel ahead of its call, with the hints that Triton's launcher would give."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import CompileError
from ..spec import expr
from ..spec.dtypes import DTYPES
from ..toolchain.program import Launch, Program
from .launch import Passed

OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "launch_cooperative_grid")
_DTYPE_OF = {dtype.triton: name for name, dtype in DTYPES.items()} | {"i1": "bool"}
_ALIGNED = [["tt.divisibility", 16]]


def wrappers(kernel: Any) -> list[Any]:
    """The autotuner and heuristics around a kernel, outermost first, and last the kernel itself."""
    chain = [kernel]
    while hasattr(chain[-1], "fn") and not inspect.isfunction(chain[-1].fn):
        chain.append(chain[-1].fn)
    return chain


def is_kernel(source: Any) -> bool:
    return type(source).__module__.startswith("triton") and hasattr(wrappers(source)[-1], "params")


def launch_kernel(
    program: Program,
    kernel: Any,
    passed: Mapping[str, Passed],
    constants: Mapping[str, Any],
    grid: Sequence[str],
) -> None:
    """`constants` has the constexpr parameters and Triton's options."""
    import triton
    from triton.backends.compiler import GPUTarget

    types: dict[str, str] = {}
    fixed = {name: value for name, value in constants.items() if name in kernel.arg_names}
    hints, values = {}, []
    for parameter in kernel.params:
        value = passed.get(parameter.name)
        if value is None or value.is_absent or _is_one(program, parameter, value):
            types[parameter.name] = "constexpr"
            fixed.setdefault(parameter.name, None if value is None or value.is_absent else 1)
            continue
        types[parameter.name] = kind = _type_of(program, parameter, value)
        values.append(
            ("void*", value.code) if value.kind == "tensor" else value.converted(program, _DTYPE_OF[kind])
        )
        if _is_multiple_of_16(program, parameter, value):
            hints[(parameter.num,)] = _ALIGNED
    target = GPUTarget("cuda", program.case.target.capability, 32)
    options = {name: constants[name] for name in OPTIONS if constants.get(name) is not None}
    try:
        source = triton.compiler.ASTSource(kernel, types, fixed, hints)
        compiled = triton.compile(source, target=target, options=options)
    except Exception as error:
        raise CompileError(explain(kernel, error)) from error
    metadata, ptx = compiled.metadata, compiled.asm["ptx"]
    program.sources.append(ptx)
    grid = [f"{grid[0]} * {metadata.num_ctas}", *grid[1:]]
    if metadata.global_scratch_size:  # for tensor descriptors that are made on the device
        slot, size = (
            len(program.case.signature.operands) + 1024,
            " * ".join((*grid, str(metadata.global_scratch_size))),
        )
        scratch = f"scratch{len(program.body)}"
        program.body += [
            f"void* {scratch};",
            f"TTO_TRY(tto_services.allocate({slot}, 0, 1, (int64_t[]){{{size}}}, 0, &{scratch}));",
        ]
        values.append(("void*", scratch))
    declared = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)
    values += [("void*", "0")] * ((declared[1].count(".param") if declared else 0) - len(values))
    flags = ["TTO_COOPERATIVE"] * metadata.launch_cooperative_grid + ["TTO_DEPENDENT"] * metadata.launch_pdl
    block, cluster = [str(32 * metadata.num_warps)], [str(metadata.num_ctas)]
    launch = Launch(grid, block, str(metadata.shared), cluster, " | ".join(flags) or "0")
    program.launch(program.blob(compiled.asm["cubin"]), metadata.name, launch, values)


def _holds(program: Program, value: Passed, condition: str) -> bool:
    known = value.source if value.known is None else int(value.known)
    return known is not None and program.case.holds(expr.substitute(expr.parse(condition), {"v": known}))


def _is_one(program: Program, parameter: Any, value: Passed) -> bool:
    may = value.kind == "int" and not parameter.do_not_specialize and not parameter.annotation_type
    return may and _holds(program, value, "v == 1")


def _is_multiple_of_16(program: Program, parameter: Any, value: Passed) -> bool:
    if parameter.do_not_specialize or parameter.do_not_specialize_on_alignment:
        return False
    if value.kind != "tensor":
        return value.kind == "int" and _holds(program, value, "v % 16 == 0")
    if value.is_aligned or value.source is None:
        return value.is_aligned
    return program.case.holds(expr.parse(f"address({value.source}) % 16 == 0"))


def _type_of(program: Program, parameter: Any, value: Passed) -> str:
    if value.kind == "tensor":
        if (element := DTYPES[str(value.dtype)].triton) is None:
            raise CompileError(f"Triton has no type for {value.dtype}, the dtype of {value.label}")
        return f"*{element}"
    if (declared := parameter.annotation_type) in _DTYPE_OF:
        if value.kind == "float" and not declared.startswith(("fp", "bf")):
            raise CompileError(f"parameter '{parameter.name}' is {declared}, but {value.label} is a float")
        return str(declared)
    if value.kind != "int":
        return "fp32" if value.kind == "float" else "u1"
    # Triton narrows by value alone, so `row * width` overflows in a tensor past 2^31 elements.
    case = program.case
    sizes = [expr.fold("*", list(tensor.shape), 1) for tensor in case.signature.tensors.values()]
    is_small = all(case.holds(expr.apply("<", size, 2**31)) for size in sizes)
    return "i32" if is_small and _holds(program, value, "-2147483648 <= v <= 2147483647") else "i64"


def explain(kernel: Any, error: BaseException) -> str:
    """Triton counts lines from the function's start. This adds the file's own line."""
    line = getattr(getattr(error, "node", None), "lineno", 1)
    try:
        lines, start = inspect.getsourcelines(kernel.fn)
        start += next(i for i, text in enumerate(lines) if text.lstrip().startswith("def "))
        where = f"{inspect.getsourcefile(kernel.fn)}:{start + line - 1}"
    except (OSError, StopIteration):
        where = kernel.fn.__name__
    cause = f"\n{error.__cause__}" if error.__cause__ else ""
    return f"Triton failed at {where}:\n{error}{cause}"
