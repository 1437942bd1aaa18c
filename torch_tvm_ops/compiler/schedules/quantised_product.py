"""A few rows against quantised weights, which are read once and decoded in registers.

codegen/quads.py lays out the threads, so that a run is 16 bytes of packed weights. That is also how
`mma.sync` wants its first operand, but for the order along the inner axis, which does not matter as long as
both operands have the same. Terms that tensor cores cannot take are computed one by one.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from torch_tvm_ops.compiler.codegen.context import MULTIPROCESSORS, Context, Declined, shown
from torch_tvm_ops.compiler.codegen.gathering import gathered
from torch_tvm_ops.compiler.codegen.halves import Halves
from torch_tvm_ops.compiler.codegen.kernel import Kernel
from torch_tvm_ops.compiler.codegen.lanes import VECTOR_BYTES, start_loads
from torch_tvm_ops.compiler.codegen.product import Product
from torch_tvm_ops.compiler.codegen.quads import QUAD, QUADS, Quads, Shape
from torch_tvm_ops.compiler.codegen.tensor_terms import Part, split_terms
from torch_tvm_ops.compiler.ir import index, scalar
from torch_tvm_ops.compiler.ir.index import ZERO
from torch_tvm_ops.compiler.ir.node import Node, find, substitute, walk
from torch_tvm_ops.compiler.passes.contractions import Contraction, is_quantised
from torch_tvm_ops.compiler.passes.fusion import Group, neutral
from torch_tvm_ops.spec.dtypes import DTYPES

MMA_ROWS = 8  # of the result, in one instruction
LEAST_COLUMNS, LEAST_LENGTH = 32, 32
LONG_SUM = 256  # times the columns. Longer sums are better shared among blocks, as other rules do.
MAX_SUMS = 2
MAX_PLAIN_ROWS = 16  # More rows without tensor cores are bound by arithmetic, and better off in tiles.
MAX_PLAIN_TERMS = 256  # that a thread has written out
SHARED_BYTES = 32 * 1024  # for the warps' totals


@dataclass
class Plan:
    product: Product
    run: int
    stretches: int  # that a warp loads at a time
    halves: Halves | None = None  # None without tensor cores
    parts: Sequence[Sequence[Part]] = ()


def plan(context: Context, group: Group) -> Plan | Declined | None:
    found = Contraction.of(group.leader)
    if (found := found and found.against_weights(context.case)) is None:
        return None
    if isinstance(product := Product.of(context, group, found), Declined):
        return product
    batch, rows, columns, length = product.extents
    if not (context.at_most(LEAST_COLUMNS, columns) and context.at_most(LEAST_LENGTH, length)):
        return Declined(f"weights of {shown(columns)} by {shown(length)} are too small for a warp")
    if not context.at_most(length, index.mul(LONG_SUM, batch, columns)):
        return Declined(f"its {shown(columns)} columns are too few for sums so long")
    if len(product.sums) > MAX_SUMS:
        return Declined(f"it has over {MAX_SUMS} sums")
    product = product.scaled(_largest_multiple(context, columns, 8))
    longest = _longest_run(product)
    for run in (
        longest // 2**i for i in range(4) if longest // 2**i >= 4 and context.case.target.capability >= 80
    ):
        count = longest // run * context.tuned("quantised_product.stretches", 1, 2)
        whole = _in_multiples(context, product, QUAD * run, count)
        while count > 1 and index.exact_quotient(whole.extents[3], QUAD * run * count) is None:
            count //= 2
        if split := split_terms(whole, QUAD * run):
            return Plan(whole, run, count, *split)
    if not context.at_most(rows, MAX_PLAIN_ROWS):
        return Declined(f"its {shown(rows)} rows need tensor cores, which take only products of halves")
    return Plan(_in_multiples(context, product, QUAD * longest, 1), longest, 1)


def _longest_run(product: Product) -> int:
    """As many weights as a vector holds, between 8 and 32."""
    weights = [r for r in product.group.reads() if is_quantised(r.dtype) and r.varies_with(product.column)]
    offsets = [(r.args[0], DTYPES[r.dtype].size) for r in weights if not find("read", r.args[0])]

    def size(run: int) -> int:
        at = [{product.inner: index.of(k)} for k in range(run)]
        return max((len({substitute(o, k) for k in at}) * width for o, width in offsets), default=0)

    return next((run for run in (32, 16) if size(run) <= VECTOR_BYTES), 8)


def _in_multiples(context: Context, product: Product, stretch: int, count: int) -> Product:
    """With the sizes that divide the inner axis, such as a scale's group, and its own, in whole stretches."""
    for division in find("div", *(step.value for step in product.sums)):
        if division.args[0].varies_with(product.inner) and division.args[1].op != "const":
            product = product.scaled(_largest_multiple(context, division.args[1], stretch))
    return product.scaled(_largest_multiple(context, product.extents[3], stretch * count))


def _largest_multiple(context: Context, size: Node, factor: int) -> dict[Node, Node]:
    while (scaled := context.as_multiple(size, factor)) is None:
        factor //= 2
    return scaled


def _shape(context: Context, plan: Plan) -> Shape:
    batch, rows, columns, length = plan.product.extents
    counts = (8, 16, 32) if plan.halves else (1, 2, 4)
    height = next((count for count in counts[:-1] if context.at_most(rows, count)), counts[-1])
    # More columns share the loads of the rows, as long as each multiprocessor still gets a few blocks.
    is_wide = context.at_most(3 * MULTIPROCESSORS * QUADS * 4, index.mul(batch, columns))
    width = context.tuned("quantised_product.columns", 4 if is_wide else 2, 2, 4, 8)
    while width > 1 and not plan.halves and height * width * plan.run > MAX_PLAIN_TERMS:
        width //= 2
    # With fewer blocks than this, four warps in each keep too few loads in flight.
    is_full = context.at_most(6 * MULTIPROCESSORS * QUADS * 4, index.mul(batch, columns))
    # With fewer still, so do eight. Only the lowest tiles leave registers for several blocks of sixteen.
    is_sparse = not is_wide and height == MMA_ROWS
    warps = context.tuned("quantised_product.warps", 4 if is_full else 16 if is_sparse else 8, 2, 4, 8, 16)
    size = sum(DTYPES[neutral(step).dtype].size for step in plan.product.sums)
    size *= height * width * QUADS * (1 if plan.halves else QUAD)
    turn = QUAD * plan.run * plan.stretches
    while warps > 1 and (warps * size > SHARED_BYTES or context.at_most(length, warps // 2 * turn)):
        warps //= 2
    return Shape(height, width, plan.run, plan.stretches, warps)


def schedule(context: Context, plan: Plan) -> list[Kernel]:
    kernel = Kernel(context, "quantised_product")
    quads = Quads(kernel, plan.product, _shape(context, plan))
    if plan.halves:
        context.notes.append(f"it multiplies {plan.halves.dtype} on tensor cores")
        kernel.headers.add("tensor_cores.cuh")
        _on_tensor_cores(quads, plan.halves, plan.parts)
    else:
        context.notes.append("it uses no tensor cores, which take only sums of products of halves")
        _one_by_one(quads)
    return [kernel]


def _loaded(kernel: Kernel, runs: Sequence[list[Node]]) -> list[list[Node]]:
    """The same runs, read in vectors, whose loads have all been started."""
    values = gathered(kernel.context, [value for run in runs for value in run])
    start_loads(kernel, values)
    each = iter(values)
    return [[next(each) for _ in run] for run in runs]


def _one_by_one(quads: Quads) -> None:
    kernel, shape, sums = quads.kernel, quads.shape, quads.product.sums
    rows = [quads.row(i) for i in range(shape.rows)]
    totals = [(index.of(i), j, quads.totals()) for i in range(shape.rows) for j in range(shape.columns)]
    with quads.turns() as (stretch,):
        runs = [
            quads.run(scalar.cast(step.value, neutral(step).dtype), row, column, stretch, neutral(step))
            for row, column, step in itertools.product(rows, quads.columns, sums)
        ]
        cells = [pair for _, _, each in totals for pair in zip(sums, each, strict=True)]
        for (step, cell), run in zip(cells, _loaded(kernel, runs), strict=True):
            # In a chain, each product and its addition are one instruction.
            chained = functools.reduce(functools.partial(scalar.apply, step.reduction), run)
            cell.set(scalar.apply(step.reduction, cell.get(), chained))
    quads.finish(totals, index.add(index.mul(quads.warp, QUAD), quads.member), shape.warps * QUAD)


def _on_tensor_cores(quads: Quads, halves: Halves, sums: Sequence[Sequence[Part]]) -> None:
    """The instruction's 16 rows are two columns from each quad, and its 8 columns are our rows. So a thread
    brings the row with its quad's number, and gets sums for two rows that its number in the quad picks."""
    kernel, shape, zero = quads.kernel, quads.shape, scalar.const(0, "float32")
    firsts = range(0, shape.rows, MMA_ROWS)
    brought = [quads.row(index.add(first, quads.quad)) for first in firsts]
    numbers = [index.add(first, index.mul(quads.member, 2), i) for first in firsts for i in (0, 1)]
    rows = list(map(quads.row, numbers))
    totals = {(i, j): quads.totals() for i in range(len(rows)) for j in range(shape.columns)}
    with quads.turns() as stretches:
        work = [(stretch, n, part) for stretch in stretches for n, parts in enumerate(sums) for part in parts]
        runs, scales = [], []
        for stretch, _, part in work:
            runs += [quads.run(part.weight, ZERO, column, stretch, zero) for column in quads.columns]
            runs += [quads.run(part.activation, row, ZERO, stretch, zero) for row in brought]
            scales.append([quads.at(part.scale, rows[i], quads.columns[j], stretch) for i, j in totals])
        runs = _loaded(kernel, [*runs, *scales])
        operands, scales = iter(runs), runs[-len(work) :]
        for (_, n, _), scale in zip(work, scales, strict=True):
            weights, activations = (
                list(itertools.islice(operands, len(x))) for x in (quads.columns, brought)
            )
            products = _multiplied(kernel, halves, weights, activations)
            for (place, cells), factor in zip(totals.items(), scale, strict=True):
                cells[n].set(
                    scalar.apply("add", cells[n].get(), scalar.apply("mul", factor, products[place]))
                )
    quads.finish([(numbers[i], j, cells) for (i, j), cells in totals.items()], quads.warp, shape.warps)


def _multiplied(
    kernel: Kernel, halves: Halves, weights: list[list[Node]], activations: list[list[Node]]
) -> dict[tuple[int, int], Node]:
    """One stretch's sums, for each of the thread's rows and columns."""

    def paired(run: list[Node], distance: int) -> list[Node]:
        return [halves.pair(run[k], run[k + distance]) for k in range(len(run)) if not k & distance]

    def cost(distance: int) -> int:
        counts = (
            sum(1 for _ in walk(*paired(runs[0], distance), skip=kernel.known))
            for runs in (weights, activations)
        )
        return next(counts) * len(weights) + next(counts) * len(activations)

    # Nibbles that are four apart in a word lie in its two halves, and so need not be moved to be a pair.
    distance = min((d for d in (1, 2, 4, 8) if d < len(weights[0])), key=cost)
    a, b = ([paired(run, distance) for run in runs] for runs in (weights, activations))
    tiles = {
        (i, j): kernel.local("float32", (index.of(4),)) for i in range(len(b)) for j in range(0, len(a), 2)
    }
    for tile, n in itertools.product(tiles.values(), range(4)):
        kernel.write(tile, index.of(n), scalar.const(0, "float32"))
    for k, ((i, j), tile) in itertools.product(range(0, len(a[0]), 2), tiles.items()):
        operands = (a[j][k], a[j + 1][k], a[j][k + 1], a[j + 1][k + 1], b[i][k], b[i][k + 1])
        kernel.do(f"tto::mma<tto::{halves.dtype}>", kernel.address(tile, ZERO), *operands)
    return {
        (2 * i + n % 2, j + n // 2): kernel.capture(kernel.element(tile, index.of(n)), "float32")
        for (i, j), tile in tiles.items()
        for n in range(4)
    }
