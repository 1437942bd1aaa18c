"""Builds a whole graph: fuses it, schedules each group, and hands the kernels to host code."""

import functools
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace

import tvm
import tvm_ffi

from torch_tvm_ops.builder import nvidia, process, tvm_patches
from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.errors import CallError, CompileError
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.case import Case

from . import rules
from .codegen import backends
from .codegen.context import Context
from .codegen.crossings import crossed
from .codegen.host import Host
from .codegen.kernel import Kernel, OwnKernels
from .codegen.side_by_side import join_preparations
from .ir import index, ranges
from .ir.node import INDEX, Node, find, walk
from .ir.tensor import Call, Computed, Graph, Input, Reduce, Result, Scatter, Tensor
from .ir.verifier import Malformed, verify
from .passes import checks, fusion, hazards
from .passes.aten_products import send_products_to_aten
from .passes.fusion import Group
from .passes.hazards import InPlaceHazard
from .passes.inlining import Stored, inline
from .repeats import Repeats
from .schedules import scatter

# Room is left for the threads of a last block, which count past the data's end.
NARROW_LIMIT = 2**31 - 2**24
_NEED_EXACT_POSITIONS = ("cast", "div", "mod", "imin", "imax", "negative", "zero")


class KernelFailed(CompileError):
    """A user's own kernel does not compile, so no other rules would help."""


def assemble(graph: Graph, case: Case, fast_math: bool) -> Program:
    """If a rule fails, here or later in a compiler, the plainest rules get their turn: one kernel
    for each stored tensor, with nothing assumed about sizes. Their build is cached like any other,
    so a failure of the machine, which may pass, is raised instead."""
    try:
        return _assemble(graph, case, fast_math, rules.objection)
    except (CallError, InPlaceHazard, KernelFailed, Malformed, OSError, MemoryError):
        raise
    except Exception as error:
        program = _assemble(
            graph, replace(case, general=True), fast_math, lambda *_: "the best kernels failed"
        )
        program.warnings.append(
            f"{case.binding.name} got slower kernels, as its best ones failed: {error}\n"
            "To try those again, run `python -m torch_tvm_ops cache clear`."
        )
        program.case = case
        return program


def _assemble(
    graph: Graph,
    case: Case,
    fast_math: bool,
    objection: Callable[[Context, Group], str | None],
    copied: Set[Tensor] = frozenset(),
) -> Program:
    checks.after("the front end or the gradient", verify, graph)
    stored = inline(graph, case, copied)
    send_products_to_aten(stored, graph, case)
    checks.after("inlining", checks.verify_stored, stored)
    homes: dict[Tensor, Tensor] = {
        t: graph.inputs[n]
        for t, n in stored.operands.items()
        if n in graph.inputs and t.first_owner is not graph.inputs[n]
    }
    context = Context(case, homes=homes)
    context.narrow = case.target.is_cuda and _fits_32_bits(context, stored)
    items = fusion.fuse(stored, functools.partial(objection, context))
    checks.after("fusion", checks.verify_groups, stored, items)
    if case.target.is_cuda and (more := crossed(stored, items) - copied - set(homes.values())):
        return _assemble(graph, case, fast_math, objection, {*copied, *more})
    hazards.check(items, stored, homes)
    work: list[Kernel | Call] = []
    called: set[Call] = set()
    repeats = Repeats(context)
    for item in items:
        if isinstance(item, Result):
            if (call := item.call) not in called:
                is_own = isinstance(call.target, OwnKernels)  # Their sizes were not asked about, so are wide.
                work += call.target(replace(context, narrow=False)) if is_own else [call]
            called.add(call)
        elif isinstance(item, Group):
            for step in item.steps:
                step.offset = context.home(step.tensor).offset(step.indices)
            has_work = any(step.tensor.size is not index.ZERO for step in item.steps)
            work += repeats.schedule(item) if has_work else []
        else:
            definition = stored.definitions[item]
            assert isinstance(definition, Scatter) and isinstance(definition.base, Computed)
            # The base is copied first, unless the scatter updates its own argument in place.
            if not isinstance(item, Scatter) or item.base is not homes.get(item):
                work += repeats.schedule(fusion.alone(item, definition.base))
            work.append(scatter.schedule(replace(context, notes=[]), item, definition))
    return link(context, graph, stored, join_preparations(work), fast_math)


def link(
    context: Context, graph: Graph, stored: Stored, work: Sequence[Kernel | Call], fast_math: bool
) -> Program:
    """Compiles the kernels, and writes the host code that does the work in order."""
    program = Program(context.case, warnings=list(dict.fromkeys(context.warnings)), notes=list(context.notes))
    kernels = [item for item in work if isinstance(item, Kernel)]
    names = _names(kernels)
    images = _compile(program, names, fast_math) if kernels else {}
    Host(program, graph, stored, images, names).run(work)
    return program


def _names(kernels: Sequence[Kernel]) -> dict[Kernel, str]:
    """Kernels that differ only in what they are passed, such as their sizes, get one name, and so are
    compiled once."""
    by_code: dict[tvm_ffi.StructuralKey, str] = {}
    names: dict[Kernel, str] = {}
    for position, kernel in enumerate(kernels):
        if (first := kernel.original or kernel) not in names:
            code = tvm_ffi.StructuralKey(first.function(first.pattern))
            names[first] = by_code.setdefault(code, f"tto_{first.pattern}_{position}")
        names[kernel] = names[first]
    return names


def _compile(program: Program, names: dict[Kernel, str], fast_math: bool) -> dict[str, str]:
    """For CUDA, gives the blob that has each kernel, by its name."""
    distinct = {name: kernel for kernel, name in names.items()}
    target = program.case.target

    def module_of(part: Iterable[str]) -> tvm.IRModule:
        return tvm.IRModule({name: distinct[name].function(name) for name in part})

    if not target.is_cuda:
        code, text = backends.host_object(module_of(distinct), target)
        program.objects.append(code)
        program.sources.append(text)
        program.include("kernels/numerics.h")
        program.include("tvm_host.h")
        return {}
    # Units are compiled side by side. Each parses our headers again, so there are no more than can run.
    count = min(len(distinct), process.processors())
    parts, units = [list(distinct)[start::count] for start in range(count)], []
    for part in parts:
        headers = sorted(
            {header for kernel, name in names.items() if name in part for header in kernel.headers}
        )
        program.sources.append(
            tvm_patches.with_our_preamble(backends.cuda_source(module_of(part), target), headers)
        )
        units.append(nvidia.Unit(program.sources[-1], target.arch, fast_math))
    blobs = [*map(program.blob, process.in_parallel(nvidia.compile_cubin, units))]
    return {name: blob for part, blob in zip(parts, blobs, strict=True) for name in part}


def _fits_32_bits(context: Context, stored: Stored) -> bool:
    """Whether kernels may count in 32 bits, which is faster. Every size and position that they could
    meet is gathered, and the largest become guards of the variant, such as `n * d <= NARROW_LIMIT`."""
    sizes = [_span(tensor) for tensor in stored.order]
    for definition in filter(None, map(stored.definitions.get, stored.order)):
        axes = (*definition.axes, *(definition.over if isinstance(definition, Reduce) else ()))
        sizes.append(index.product(axis.args[0] for axis in axes))
        for symbol in find("symbol", *definition.expressions()):
            sizes += [symbol, index.mul(symbol, -1)] if symbol.attr[1] else [symbol]
        constants = find("const", *definition.expressions())
        sizes += [index.of(abs(node.attr)) for node in constants if node.dtype == INDEX]
        for node in walk(*definition.expressions()):  # An offset may wrap on its way. These may not.
            if node.op in _NEED_EXACT_POSITIONS and node.args[0].dtype == INDEX:
                sizes += [
                    size for arg in node.args if None in index.bounds(arg) for size in ranges.magnitudes(arg)
                ]
        for polynomial in find("poly", *definition.expressions()):
            low, high = (end or index.ZERO for end in index.bounds(polynomial))
            sizes += [high, index.mul(low, -1), index.of(abs(index.terms(polynomial).get((), 0)))]
            for monomial, scale in polynomial.attr:  # An int argument times anything may be huge.
                if (len(monomial) > 1 or abs(scale) > 1) and any(
                    a.op == "symbol" and a.attr[1] for a in monomial
                ):
                    return False
    sizes = list(dict.fromkeys(sizes))
    limits = [size for size in sizes if not any(_is_bounded_by(size, s) for s in sizes)]
    conditions = [expr.apply("<=", index.to_expr(size), NARROW_LIMIT) for size in limits]
    return all(context.case.holds(condition) for condition in sorted(conditions, key=expr.text))


def _is_bounded_by(size: Node, other: Node) -> bool:
    return size is not other and index.is_nonnegative(index.sub(other, size))


def _span(tensor: Tensor) -> Node:
    if isinstance(tensor, Input) and tensor.strides is not None:
        return index.add(*map(index.mul, tensor.shape, tensor.strides))
    return tensor.size
