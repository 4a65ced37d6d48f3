"""Calls that end early: on a bad index, and on a signal."""

import faulthandler
import signal

import numpy as np
import pytest
from kit import f32, i32, same

import kina

SOURCE = """type X = tensor<F32, [5]> in
let many = fn(x: X, i: tensor<I32, [3]>) { x.gather(i) } in
let wide = fn(x: X, i: tensor<U32, []>) { x.gather(i) } in
let window = fn(x: X, i: tensor<I64, []>) { x.slice(0, i, 2) } in
let rows = fn(x: X, i: tensor<I32, [3]>) { scan(fn(c, i) { (c,
  x.gather(i)) }, x, i) } in
let spin = fn(x: tensor<F32, []>) { while_loop(fn(x) { x > 0 }, fn(x) { x * 1.5 }, x) } in
let grind = fn(x: X) {
  let repeat = fn(f) { fn(x) { fold(fn(x, _) { f(x) }, x, iota(I32, [100000], 0)) } } in
  repeat(repeat(repeat(cos)))(x)
} in
let count = fn(n: tensor<I32, []>) { while_loop(fn(i) { i < n }, fn(i) { i + 1 }, zeros(I32, [])) } in
"""  # noqa: E501
X = f32(range(5))


@pytest.fixture(scope="module")
def m():
    return kina.compile_source(SOURCE)


@pytest.mark.parametrize(
    "name, index, message",
    [
        ("many", i32([1, 77, 2]), r"77 is not in \[0, 5\), at <source>:2:44$"),
        ("many", i32([1, 4, -3]), r"-3 is not in \[0, 5\)"),
        ("wide", 2**32 - 1, r"4294967295 is not in \[0, 5\), at <source>:3:"),
        ("window", 4, r"4 is not in \[0, 4\), at <source>:4:"),
        ("window", -(2**63), r"-9223372036854775808 is not"),
        ("rows", i32([0, 5, 0]), r"5 is not in \[0, 5\), at <source>:6:"),
    ],
)
def test_a_bad_index_is_named_with_its_limit_and_line(m, name, index, message):
    with pytest.raises(kina.RunError, match=f"^{name}: index out of range: {message}") as caught:
        m[name](X, index)
    assert caught.value.code == 2


@pytest.fixture
def alarm():
    """Has a handler called every 10 ms of this process's own running time."""
    before = signal.getsignal(signal.SIGVTALRM)

    def start(handler):
        signal.signal(signal.SIGVTALRM, handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)

    faulthandler.dump_traceback_later(120, exit=True)  # or a fault would hang the tests
    yield start
    faulthandler.cancel_dump_traceback_later()
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


@pytest.mark.parametrize("name, x", [("spin", f32(1)), ("grind", X), ("grind", X[::-1])])
def test_ctrl_c_stops_a_loop_that_would_not_end(m, alarm, name, x):
    calls = []

    def handler(*_):
        calls.append(None)
        if len(calls) == 3:  # The first two return, so the loop goes on.
            raise KeyboardInterrupt

    function = m[name]
    alarm(handler)
    with pytest.raises(KeyboardInterrupt):
        function(x)
    same(m.count(3_000_000), np.int32(3_000_000))
