"""The algebra of run-time sizes, against Python's integers."""

import itertools
import operator
import pickle
import random

import pytest

from kina.symbolic import (
    at_most,
    clamp,
    divides,
    evaluate,
    less,
    maximum,
    minimum,
    parse_size,
    quotient_of,
    typical,
    variable,
)

m, n = variable("m"), variable("n")
POINTS = [{"m": a, "n": b} for a, b in itertools.product([1, 2, 3, 7, 12, 101], repeat=2)]


def random_size(rng, depth):
    """A size, and its value at each of the points."""
    if depth == 0:
        size = rng.choice([m, n, m, n, rng.randint(-3, 9)])
        return size, [evaluate(size, point) for point in POINTS]
    (a, xs), (b, ys) = random_size(rng, depth - 1), random_size(rng, rng.randrange(depth))
    both = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    symbolic, plain = rng.choice([*zip(both, both, strict=True), (maximum, max), (minimum, min)])
    if plain in (operator.floordiv, operator.mod) and (min(ys) < 1 or rng.random() < 0.5):
        b = rng.choice([2, 3, 4, 6, -2])
        ys = [b] * len(POINTS)
    return symbolic(a, b), list(map(plain, xs, ys))


def test_values_proofs_and_text_agree_with_integers():
    rng = random.Random(0)
    for _ in range(300):
        (a, xs), (b, ys) = random_size(rng, 3), random_size(rng, rng.randrange(3))
        assert [evaluate(a, point) for point in POINTS] == xs, a
        assert not at_most(a, b) or all(map(operator.le, xs, ys)), (a, b)
        assert not less(b, a) or all(map(operator.gt, xs, ys)), (a, b)
        if min(ys) > 0 and divides(b, a):
            assert not any(map(operator.mod, xs, ys)), (a, b)
        assert parse_size(str(a)) == a == pickle.loads(pickle.dumps(a))


def test_formulas_that_are_not_simplified():
    rng = random.Random(1)
    for _ in range(50):
        (a, xs), (b, ys) = random_size(rng, rng.randrange(2)), random_size(rng, rng.randrange(2))
        for point, x, y in zip(POINTS, xs, ys, strict=True):
            assert evaluate(clamp(a, 2, b), point) == min(max(x, 2), y), (a, b)
            assert y < 1 or evaluate(quotient_of(a, b), point) == x // y, (a, b)


def test_equal_sizes_have_one_form():
    assert m * n == n * m and n + 1 - 1 == n and n - n == 0
    assert (12 * m * n + 24 * m) // (n + 2) == 12 * m
    assert (2 * n + 1) // 2 == n and 4 * n % 2 == 0 and 2 * n // 4 == n // 2
    assert ((n + 1) // 2 + 1) // 2 == (n + 3) // 4
    assert maximum(n, 1) == n and minimum(m, n) == minimum(n, m)


def test_what_is_provable():
    assert less(0, n) and at_most(n, m * n) and at_most(m + n, m * n + 1)
    assert at_most(0, n % 4) and less(n % 4, 4) and less(n % m, m) and at_most(n // m, n)
    assert less((n - 1) // 2 * 2, n) and less(0, (n + 1) // 2) and at_most(minimum(n, 8), 8)
    assert not less(1, n) and not at_most(n, 1) and not at_most(m, n) and not divides(2, m * n)


def test_a_size_is_no_integer():
    for misuse in (lambda: n < 2, lambda: int(n), lambda: range(n)):
        with pytest.raises(TypeError):
            misuse()


def test_text():
    assert str(2 * n * m + 1 - n) == "2 * m * n + 1 - n"
    assert str((n + 1) // 2) == "floor((n + 1) / 2)"
    for text in "", "n +", "n / 2", "floor(n / 0)", "sin(n)", "maximum(n)", "(n", "n m":
        with pytest.raises(ValueError, match="is not a size"):
            parse_size(text)


def test_a_typical_size_is_positive():
    assert typical(0) == 0 and typical(n - 512) > 1 and typical(n % 4) == 1
