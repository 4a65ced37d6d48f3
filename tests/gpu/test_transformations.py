"""The host's cases of `map`, `while_loop`, `checkpoint` and custom rules, through the stand-in."""

import pytest
from kit import close, f32, i32, same
from programs.test_transformations import CASES, source_of
from sampling import all_or_sample

from gpu import recording
from gpu.emulator import Program

# The pairs are expanded before a target is chosen, so a few of them are enough here.
_NAMES = [name for name in CASES if "_around_" not in name or name.startswith("checkpoint")]
NAMES = all_or_sample(_NAMES, _NAMES[::3])

MIXED = """
let mixed = fn(n: tensor<I32, [3], @host>, x: tensor<F32, [3, 2], @device>) {
  let double = fn(c) { while_loop(fn((n, _)) { n > 0 }, fn((n, r)) { (n - 1, r + r) }, c) } in
  map(fn((n, r)) { if n < 9 then double((n, r)) else (n, r) }, (n, x))
} in
"""


@pytest.fixture(scope="module")
def program():
    return Program(source_of(NAMES).replace(", @host>", ">") + MIXED)


@pytest.mark.parametrize("name", NAMES)
def test_case(program, name):
    _, want, arguments = CASES[name]
    close(tuple(recording.leaves(program.call(name, *arguments.values()))), want)


def test_rows_on_the_device_follow_a_condition_on_the_host(program):
    x = f32([[1, 2], [3, 4], [5, 6]])
    same(program.call("mixed", i32([2, 0, 10]), x), (i32([0, 0, 10]), x * f32([[4], [1], [1]])))
