"""Compiles a Triton kernel ahead of its call, with the hints that Triton's launcher would give."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch_tvm_ops.builder.program import Launch, Program
from torch_tvm_ops.builder.recipe import require_cuda
from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.spec.fingerprint import digest

from . import compile_options, out_of_place, ttir
from .host_values import CValue, Descriptor, LaunchMemory, Table
from .parameters import DTYPE_OF, Parameters

# The most shared memory that a block may have, in KiB, by compute capability.
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


def launch_kernel(
    program: Program,
    kernel: Any,
    passed: Mapping[str, Any],
    constants: Mapping[str, Any],
    options: Mapping[str, Any],
    grid: Sequence[str],
) -> None:
    """`passed` and `constants` are as `Parameters` takes them."""
    require_cuda(program.case, f"{kernel.__name__} is written in Triton")
    parameters = Parameters(program.case, kernel, passed, constants)
    compiled = _compile(program, kernel, parameters, options)
    metadata = compiled.metadata
    program.sources.append(compiled.asm.get("ptx", "// no PTX was kept, under TRITON_STORE_BINARY_ONLY"))
    grid = [f"{grid[0]} * {metadata.num_ctas}", *grid[1:]]
    flags = ["TTO_COOPERATIVE"] * metadata.launch_cooperative_grid + ["TTO_DEPENDENT"] * metadata.launch_pdl
    block, cluster = [str(32 * metadata.num_warps)], [str(metadata.num_ctas)]
    launch = Launch(grid, block, str(metadata.shared), cluster, " | ".join(flags) or "0")
    with LaunchMemory.of(program) as memory:
        values = _values(program, parameters, iter(metadata.tensordesc_meta or ()), memory)
        # Every kernel ends with two more pointers: to a profiler's memory, and before that to what Triton
        # would ask an allocator for, such as for descriptors that are made on the device.
        size = metadata.global_scratch_size
        values += [
            ("void*", memory.allocate(" * ".join((*grid, str(size)))) if size else "0"),
            ("void*", "0"),
        ]
        program.launch(program.blob(compiled.asm["cubin"]), metadata.name, launch, values)


def _values(
    program: Program, parameters: Parameters, plans: Iterator[Any], memory: LaunchMemory
) -> list[CValue]:
    tables = memory.tables([leaf for _, leaf in parameters.leaves if isinstance(leaf, Table)])
    values = []
    for original in parameters.loads_from.values():
        values.append(("void*", f"(void*){original.pointer.code}"))
        values += [("int32_t", code) for pair in original.jumps for code in pair]
    for kind, leaf in parameters.leaves:
        if isinstance(leaf, Descriptor):
            values += leaf.values(program, next(plans, None))
        elif isinstance(leaf, Table):
            values.append(("void*", next(tables)))
        elif kind.startswith("*") or leaf.kind == "tensor":
            values.append(("void*", f"(void*){leaf.code}"))
        else:
            values.append(leaf.converted(program, DTYPE_OF[kind]))
    return values


def _compile(program: Program, kernel: Any, parameters: Parameters, options: Mapping[str, Any]) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    target, key = program.case.target, compile_options.cache_key(kernel, options)
    options = compile_options.complete(kernel, options)
    try:
        source = parameters.source()
        # Triton hashes a kernel once, and an ir_override by its name. After an edit to a global, a
        # helper or that file, its own cache would give the old code.
        redirected = {at: (x.pointer.is_aligned, len(x.jumps)) for at, x in parameters.loads_from.items()}
        identity = digest(source.hash(), key, redirected)
        source.hash = lambda: identity
        if redirected:
            out_of_place.redirect_loads(source, kernel, redirected)
        compiled = triton.compile(source, GPUTarget("cuda", target.capability, 32), options)
    except Exception as error:
        raise CompileError(ttir.explain(kernel, error)) from error
    if (limit := _SHARED_KIB.get(target.capability)) and compiled.metadata.shared > 1024 * limit:
        raise CompileError(
            f"{kernel.__name__} needs {compiled.metadata.shared} bytes of shared memory, but {target.arch} "
            f"gives a block {1024 * limit}; use smaller blocks, or lower num_stages"
        )
    return compiled
