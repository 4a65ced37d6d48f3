"""What the algebra of views proves for run-time sizes, against the elements at actual sizes."""

import itertools
import random

import numpy as np
import pytest
from xdsl.dialects.builtin import f32

from kina.dialects.plan import AllocOp, View
from kina.symbolic import evaluate, product, variable
from kina.transforms.plan.memory.hazards import may_overlap

B, T = variable("b"), variable("t")
BUFFER = AllocOp.of(f32, 1).buffer
VALUES = [{"b": b, "t": t} for b, t in itertools.product((1, 2, 3), (1, 2, 3, 4, 7))]


def sliced(view, axis, start, size, step=1):
    axes = view.axes
    offset, axes[axis] = view.offset + start * axes[axis][1], (size, axes[axis][1] * step)
    return view.with_axes(axes)._replace(offset=offset)


def elements(view, values):
    found = np.array(evaluate(view.offset, values))
    for size, stride in view.axes:
        found = found[..., None] + np.arange(evaluate(size, values)) * evaluate(stride, values)
    return found.ravel()


def random_part(rng, shape):
    """A view of a dense tensor, and the sizes that must not be negative for it to exist."""
    view, margins = View.dense(BUFFER, shape), list(shape)
    for axis, n in enumerate(shape):
        parts = (1, n - 1), (0, n - 1), (n - 1, 1), (0, 1), (n - 2, 2), (n // 2, n - n // 2)
        parts += (0, (n + 1) // 2, 2), (0, T), (T, n - T), (0, n // 2), *[(0, n)] * 6
        start, size, *step = rng.choice(parts)
        view = sliced(view, axis, start, size, *step)
        margins += start, size, n - start - size
    return view.permuted(rng.sample(range(len(shape)), len(shape))), margins


def random_shape(rng, factors):
    factors = rng.sample(factors, len(factors))
    cuts = [0, *sorted(rng.choices(range(len(factors) + 1), k=2)), len(factors)]
    return [product(factors[a:b]) for a, b in itertools.pairwise(cuts)]


def allowed(margins):
    return (values for values in VALUES if all(evaluate(n, values) >= 0 for n in margins))


def random_factors(rng):
    return rng.choices([B, T, T, T + 1, T - 1, 2 * T + 1, T // 2, 2, 3], k=3)


def test_a_view_placed_in_another_has_the_right_elements():
    rng, found = random.Random(0), 0
    for _ in range(400):
        place, margins = random_part(rng, random_shape(rng, random_factors(rng)))
        view, more = random_part(rng, rng.choice([place.shape, random_shape(rng, [*place.shape])]))
        if placed := view.placed_in(place):
            found += not place.is_dense
            for values in allowed(margins + more):
                want = elements(place, values)[elements(view, values)]
                assert np.array_equal(elements(placed, values), want), (view, place, values)
    assert found > 100


def test_views_that_are_apart_share_no_element():
    rng, found = random.Random(1), 0
    for _ in range(600):
        shape = random_shape(rng, random_factors(rng))
        (first, margins), (second, more) = random_part(rng, shape), random_part(rng, shape)
        if not may_overlap(first, second):
            found += 1
            for values in allowed(margins + more):
                both = np.intersect1d(elements(first, values), elements(second, values))
                assert not both.size, (first, second, values)
    assert found > 20


@pytest.mark.parametrize("n", [T, T - 4, (T + 1) // 2], ids=str)
def test_the_usual_rearrangements_are_views(n):
    half = sliced(View.dense(BUFFER, [B, n, 768]), 2, 384, 384)
    assert half.reshaped([B * n, 384]).strides == (768, 1)
    heads = half.reshaped([B, n, 12, 32]).permuted([0, 2, 1, 3])
    assert heads.strides == (768 * n, 32, 768, 1)
    assert heads.reshaped([12 * B, n, 32]) is None

    padded = sliced(View.dense(BUFFER, [B, n + 2, 12]), 1, 1, n)
    rest = sliced(View.dense(BUFFER, [B, n, 12]), 1, 1, n - 1).placed_in(padded)
    assert rest.layout == sliced(padded, 1, 1, n - 1).layout


def test_the_parts_of_a_concatenation_are_apart():
    whole = View.dense(BUFFER, [B, 2 * T + 1, 12])
    parts = sliced(whole, 1, 0, T), sliced(whole, 1, T, 1), sliced(whole, 1, T + 1, T)
    assert not any(itertools.starmap(may_overlap, itertools.permutations(parts, 2)))
    assert may_overlap(parts[0], sliced(whole, 1, 3, 1))
