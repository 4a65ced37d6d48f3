"""The arena's offsets at the sizes of a call."""

import itertools
import random

from xdsl.dialects.builtin import f32

from kina.codegen.arena_offsets import lay_out
from kina.codegen.size_program import SizeProgram
from kina.dialects import plan
from kina.dialects.kina import IntAttr, IntsAttr
from kina.symbolic import RunTimeSizes, evaluate, variable
from kina.transforms.plan.memory.arena import LIFETIME_ATTRIBUTE, room_for

A, B = variable("a"), variable("b")


def test_in_any_order_each_buffer_rests_on_the_live_ones_before_it():
    rng = random.Random(0)
    for _ in range(40):
        allocs, lives = [], []
        for number in range(12):
            alloc = plan.AllocOp.of(f32, rng.choice([0, 100, A, A - 1, A * B, 3 * B // 2]))
            start, stop = sorted(rng.sample(range(10), 2))
            alloc.offset = IntAttr(number)
            alloc.attributes[LIFETIME_ATTRIBUTE] = IntsAttr((start, stop))
            allocs.append(alloc)
            lives.append(set(range(start, stop)))
        program = SizeProgram(RunTimeSizes({"a": (0, 0), "b": (0, 1)}))
        layout = lay_out(allocs, 0, program)
        for a, b in itertools.product((1, 900), repeat=2):
            values, ends = program.with_maxima({"a": a, "b": b}), []
            for alloc, life in zip(allocs, lives, strict=True):
                below = (end for end, other in zip(ends, lives, strict=False) if life & other)
                offset = evaluate(layout.offsets[alloc.buffer], values)
                assert offset == max(below, default=0)
                ends.append(offset + evaluate(room_for(alloc.buffer), values))
            assert evaluate(layout.bytes, values) == max(ends)
