"""Loads and stores of a vector's lanes. They move bits, which arithmetic.py gives their meaning."""

from collections.abc import Callable, Sequence

from .llvm import Function, Value, Variable, constant, size_of


def gathered(code: Function, base: Value, element: str, offsets: Value, mask: Value | None) -> Value:
    """A lane that is masked out reads the stack instead, which costs less than a branch."""
    addresses = code.address(base, element, offsets)
    if mask is not None:
        addresses = code.select(mask, addresses, code.spilled(constant(0, element)))
    if (lanes := addresses.lanes) == 1:
        return code.load(addresses, element)
    result = Value("poison", element, lanes)
    for lane in range(lanes):
        result = code.insert(result, code.load(code.shuffle(addresses, [lane]), element), lane)
    return result


def either(
    code: Function, like: Value, condition: Value, usual: Callable[[], Value], rare: Callable[[], Value]
) -> Value:
    result = Variable(code, like)
    with code.when(code.binary("xor", condition, 1), is_rare=True):
        result.set(rare())
    with code.when(condition):
        result.set(usual())
    return result.get()


def picked(code: Function, base: Value, element: str, start: Value, steps: Sequence[int]) -> Value:
    """The elements at `start + step`, by one load of all from the first to the last."""
    low, count = min(steps), max(steps) - min(steps) + 1
    run = code.load(code.address(base, element, code.binary("add", start, low)), element, count)
    if count == 1 or list(steps) == list(range(low, low + count)):
        return run
    return code.shuffle(run, [step - low for step in steps])


def picked_if_inside(
    code: Function, base: Value, element: str, start: Value, steps: Sequence[int], span: Value,
    otherwise: Callable[[], Value],
) -> Value:  # fmt: skip
    """For a masked load. What a masked lane holds does not matter, so it may as well be loaded, unless it
    lies outside the tensor's `span`. There `otherwise` does it."""
    starts = code.intrinsic("smax", code.binary("sub", span, max(steps) - min(steps)), 0)
    is_inside = code.binary("icmp ult", code.binary("add", start, min(steps)), starts)
    like = Value("zeroinitializer", element, len(steps))
    return either(code, like, is_inside, lambda: picked(code, base, element, start, steps), otherwise)


def gathered_in_a_loop(code: Function, base: Value, element: str, offsets: Value, mask: Value) -> Value:
    """Slower than `gathered`, and a tenth of its code. It is quick with all lanes masked, as in a `cat`."""
    lanes, results = offsets.lanes, code.spilled(Value("zeroinitializer", element, offsets.lanes))
    with code.when(code.any_of(mask)):
        places = code.spilled(code.select(mask, offsets, -1))
        with code.loop(constant(lanes, "i64"), may_unroll=False) as lane:
            offset = code.load(code.address(places, "i64", lane), "i64")
            with code.when(code.binary("icmp sge", offset, 0)):
                bits = code.load(code.address(base, element, offset), element)
                code.store(bits, code.address(results, element, lane))
    return code.load(results, element, lanes)


def store_first(code: Function, bits: Value, address: Value, count: Value) -> None:
    size = code.binary("mul", count, size_of(bits.element))
    code.do(f"call void @llvm.memcpy.p0.p0.i64({address}, {code.spilled(bits)}, {size}, i1 0)")


def scatter(code: Function, bits: Value, base: Value, offsets: Value, count: Value) -> None:
    """The first `count` lanes."""
    values, places = code.spilled(bits), code.spilled(offsets)
    with code.loop(count, may_unroll=False) as lane:
        offset = code.load(code.address(places, "i64", lane), "i64")
        code.store(
            code.load(code.address(values, bits.element, lane), bits.element),
            code.address(base, bits.element, offset),
        )


def transposed(code: Function, rows: Sequence[Value]) -> list[Value]:
    """Of a square. Each round swaps the corners of blocks that are twice as large as the last round's."""
    side, rows, block = len(rows), list(rows), 1
    while block < side:
        keeps = [i if not i & block else side + i - block for i in range(side)]
        takes = [i + block if not i & block else side + i for i in range(side)]
        for upper in (i for i in range(side) if not i & block):
            a, b = rows[upper], rows[upper + block]
            rows[upper], rows[upper + block] = code.shuffle(a, keeps, b), code.shuffle(a, takes, b)
        block *= 2
    return rows
