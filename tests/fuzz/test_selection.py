"""On random programs, the masks of `where` change no gradient but one that would be NaN."""

from unittest import mock

import numpy as np
from ops.oracles import interpreted

import kina
from fuzz import array_steps, differential, programs, steps, transformation_steps
from fuzz.scope import FLOATS
from kina.transforms.ad import masks


def root(s):
    x = s.some(FLOATS)
    s.let(f"sqrt({x})", x)


def select(s):
    x = s.some(FLOATS)
    s.let(f"where({x} > 0.5, {x}, {s.need(x) if s.chance(2) else 0})", x)


MIX = [
    *[root, select, steps.loop] * 4,
    *[steps.add, steps.branch, steps.handle, transformation_steps.checkpoint] * 2,
    *(steps.take_slice, steps.update_slice, steps.concat, steps.rows, steps.take_along_axis),
    *(steps.broadcast, steps.transpose, steps.reshape, steps.cast, transformation_steps.map_rows),
    *(array_steps.windows, array_steps.flip),
]


def gradient(scope):
    x = scope.input("F64", scope.new_shape())
    function, y = steps.differentiable(scope, [x], scope.pick(range(2, 7)), ["reverse"])
    guarded = f"fn(x) {{ let y = {function}(sqrt(x)) in where(y > 0.5, y, 0) }}"
    return scope.bind(f"handle ({guarded})({x}) with reverseMode", y, x)[1], ()


def generate(seed, count):
    with mock.patch.multiple(programs, MIXES=[MIX], _plain=gradient, _both_modes=gradient):
        return differential.generate(seed, count)


def compare(batch):
    """Gives the number of elements that the masks kept from being NaN."""
    source = "\n".join(f"let p{n} = {program.function} in" for n, program in enumerate(batch))
    masked, cured = interpreted(source), 0
    with mock.patch.object(masks, "restrict", lambda term, mask: term):
        plain = interpreted(source)
    for n, program in enumerate(batch):
        try:
            (got,), (want,) = (each(f"p{n}", *program.arguments()) for each in (masked, plain))
        except kina.RunError:  # an index out of range
            continue
        is_known = ~np.isnan(want)
        np.testing.assert_array_equal(got[is_known], want[is_known], str(program))
        cured += np.sum(~is_known & ~np.isnan(got))
    return cured


def test_masks_only_take_nans_away():
    assert compare(generate(0, 120)) > 100
