"""What `hazards.py` proves of two views holds of their elements, listed one by one."""

import itertools
import random

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import IndexType, IntegerAttr
from xdsl.ir import Block

from kina.dialects.plan import DynamicOffset, View
from kina.transforms.plan.memory.hazards import _iterations_are_apart, may_overlap

STRIDES = 1, 2, 3, 6, 12, 24, 48


def an_index():
    return arith.ConstantOp(IntegerAttr(0, IndexType()))


OUTSIDE, INSIDE = an_index(), an_index()
LOOP = scf.ForOp(*[OUTSIDE] * 3, [], Block([INSIDE, scf.YieldOp()], arg_types=[IndexType()]))
COUNTER = LOOP.body.block.args[0]


def random_views(rng):
    """Both move with the loop, and each perhaps with an index from outside it or from inside."""
    indices = COUNTER, OUTSIDE.result, INSIDE.result
    step, *others = (DynamicOffset(x, rng.choice(STRIDES), rng.randint(2, 3)) for x in indices)
    for _ in range(2):
        axes = [(rng.randint(2, 3), rng.choice(STRIDES)) for _ in range(rng.randint(0, 2))]
        dynamic = step, *(offset for offset in others if rng.random() < 0.4)
        yield View(OUTSIDE.result, (), (), rng.randrange(8), dynamic).with_axes(axes)


def elements(view, counter, outside, inside):
    values = {COUNTER: counter, OUTSIDE.result: outside, INSIDE.result: inside}
    if any(values[offset.index_value] >= offset.limit for offset in view.dynamic):
        return set()
    start = view.offset + sum(values[offset.index_value] * offset.stride for offset in view.dynamic)
    steps = (range(0, size * stride, stride) for size, stride in view.axes)
    return {start + sum(each) for each in itertools.product(*steps)}


def test_views_that_are_said_to_be_apart_are():
    rng, proofs = random.Random(0), {"same iteration": 0, "other iterations": 0}
    for _ in range(3000):
        first, second = random_views(rng)
        if not may_overlap(first, second):
            proofs["same iteration"] += 1
            for at in itertools.product(range(3), repeat=3):
                assert not elements(first, *at) & elements(second, *at), (first, second)
        if _iterations_are_apart(first, second, LOOP):
            proofs["other iterations"] += 1
            for i, j, outside, a, b in itertools.product(range(3), repeat=5):
                met = elements(first, i, outside, a) & elements(second, j, outside, b)
                assert i == j or not met, (first, second)
    assert min(proofs.values()) > 200
