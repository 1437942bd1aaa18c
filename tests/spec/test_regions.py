"""The search for sizes that no condition covers, against trying them all."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_tvm_ops.spec import expr, regions
from torch_tvm_ops.spec.expr import Apply

ANY = range(2**40)


def applied(ops, *operands):
    return st.builds(lambda op, *args: Apply(op, args), st.sampled_from(ops), *operands)


def grown(smaller):
    divisors = st.integers(1, 6) | smaller.map(lambda x: Apply("max", (x, 1)))
    return (
        applied(["+", "-", "*", "min", "max", "<", "=="], smaller, smaller)
        | applied(["//", "%", "ceildiv"], smaller, divisors)
        | applied(["next_pow2"], smaller)
        | applied(["if"], smaller, smaller, smaller)
    )


values = st.recursive(st.sampled_from(["n", "d"]) | st.integers(-3, 12), grown, max_leaves=4)
comparisons = applied(["==", "!=", "<", "<=", ">", ">="], values, values)
conditions = comparisons | applied(["and", "or"], comparisons, comparisons) | applied(["not"], values)
ranges = st.builds(
    lambda a, n, step: range(a, a + n, step), st.integers(-3, 9), st.integers(1, 12), st.integers(1, 3)
)


@settings(max_examples=200)
@given(st.lists(conditions, max_size=3), ranges, ranges)
def test_it_finds_a_point_exactly_if_there_is_one(some, n, d):
    points = [{"n": a, "d": b} for a, b in itertools.product(n, d)]
    missed = [point for point in points if not any(regions.holds(condition, point) for condition in some)]
    found = regions.uncovered(some, {"n": n, "d": d})
    assert found in missed if missed else found is None


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["n >= 2 and d >= 2", "n < 2", "d == 1", "d == 0"], None),
        (["n * d <= 2147483647", "d * n > 2147483647"], None),
        (["n % 16 == 0", "n % 8 != 0", "n % 16 == 8"], None),
        (["8 * n * d % 4 == 0 and max(n, 1) * d >= n * d"], None),
        (["n != 123456789"], {"n": 123456789, "d": 0}),
        (["n % 6 != 5", "d < 1000"], {"n": 5, "d": 1000}),
    ],
)
def test_sizes_with_no_limit(texts, expected):
    assert regions.uncovered([*map(expr.parse, texts)], {"n": ANY, "d": ANY}) == expected


def test_it_says_when_it_cannot_tell(monkeypatch):
    monkeypatch.setattr(regions, "MAX_BOXES", 50)
    with pytest.raises(regions.Undecided):
        regions.uncovered([expr.parse("n * n != 2 * d * d")], {"n": ANY[1:], "d": ANY[1:]})
