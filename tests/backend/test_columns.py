"""Loops over the columns of a large matrix, against NumPy in the checked build."""

import pytest
from backend.contractions import F32, small
from kit import same, signature
from numpy.lib.stride_tricks import sliding_window_view

import kina
from kina.targets.cpu import columns

pytestmark = pytest.mark.usefixtures("checked_build")

RUNNING = """
let running = fn(x) {
  let (_, y) = scan(fn(c, r) { (c + r, c + r) }, zeros_like(x[:, 0]), x.transpose()) in
  y.transpose()
} in
let backwards = fn(x) { let (_, g) = handle running(x) with reverseMode(x) in g } in
"""
SUMS = {"running": lambda x: x.cumsum(-1), "backwards": lambda x: x[:, ::-1].cumsum(1)[:, ::-1]}


@pytest.fixture
def staged(monkeypatch, fresh_builds):
    """Whether each staged matrix is written, or else read."""
    found, stage = [], columns._stage
    monkeypatch.setattr(
        columns, "_stage", lambda *xs: found.append(xs[-1][0].is_write) or stage(*xs)
    )
    return found


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("shape", [(1100, 96), (600, 127), (2100, 33)])
def test_whole_blocks_and_a_last_one(shape, name, staged):
    x = small(F32, *shape)
    f = kina.compile_source(f"{RUNNING} let f = fn({signature({'x': x})}) {{ {name}(x) }} in").f
    want = SUMS[name](x)
    same(f(x), want)
    same(f(x, out=x), want)
    assert sorted(staged) == [False, True]


@pytest.mark.parametrize("name", SUMS)
def test_a_run_time_number_of_columns(name, staged):
    source = f"{RUNNING} let f = fn<?n>(x: tensor<F32, [2100, n]>) {{ {name}(x) }} in"
    f = kina.compile_source(source).f
    for n in 1, 31, 32, 33, 64, 70:
        same(f(x := small(F32, 2100, n)), SUMS[name](x))
    assert sorted(staged) == [False, True]


def test_an_inner_loop(staged):
    x = small(F32, 3, 1100, 70)
    body = "scan(fn(c, x) { (c + 1, running(x)) }, zeros(I32, []), x)"
    _, y = kina.compile_source(f"{RUNNING} let f = fn({signature({'x': x})}) {{ {body} }} in").f(x)
    same(y, x.cumsum(2))
    assert sorted(staged) == [False, True]


def test_windows_of_a_column_are_not_copied(staged):
    x = small(F32, 1, 20, 20, 8, 32)
    step = "fn(c, r) { c + nn.max_pool(r, 5, 1) }"
    body = f"fold({step}, zeros(F32, [1, 16, 16, 8]), x.transpose([4, 0, 1, 2, 3]))"
    f = kina.compile_source(f"import nn in let f = fn({signature({'x': x})}) {{ {body} }} in").f
    same(f(x), sliding_window_view(x, (5, 5), (1, 2)).max((5, 6)).sum(4))
    assert not staged
