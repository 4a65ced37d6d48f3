"""Steps that read a padded image in parts, against NumPy in the checked build."""

import math

import numpy as np
import pytest
from backend.contractions import F32, Case, small
from backend.random_contractions import failures
from backend.random_layers import layers
from kit import same

import kina
from kina.targets.cpu import borders

pytestmark = pytest.mark.usefixtures("checked_build")


@pytest.fixture
def splits(monkeypatch, fresh_builds):
    """Has images of any size split, and gives whether each one was."""
    outcomes, split = [], borders._split
    monkeypatch.setattr(borders, "_LEAST_BYTES", 0)
    monkeypatch.setattr(borders, "_LEAST_RUN_BYTES", 0)
    monkeypatch.setattr(borders, "_MOST_WORK", math.inf)
    monkeypatch.setattr(borders, "_LEAST_MIDDLE", 0.01)
    monkeypatch.setattr(borders, "_split", lambda *xs: outcomes.append(split(*xs)) or outcomes[-1])
    return outcomes


def stencil(rng):
    """A sum of shifted parts of a tensor, whose padding differs from side to side."""
    x = small(F32, *(rng.randint(6, 20) for _ in range(rng.randint(1, 3))))
    margins = [(rng.randint(0, 3), rng.randint(0, 3)) for _ in x.shape]
    body, padded = "let p = x", x
    for axis, margin in enumerate(margins):
        body += f".pad({axis}, {margin[0]}, {margin[1]}, {axis + 5})"
        widths = [margin if each == axis else (0, 0) for each in range(x.ndim)]
        padded = np.pad(padded, widths, constant_values=axis + 5)
    corners = [[rng.randint(0, sum(margin)) for margin in margins] for _ in range(3)]
    parts = [[slice(at, at + n) for at, n in zip(each, x.shape, strict=True)] for each in corners]
    terms = (f"p[{', '.join(f'{s.start}:{s.stop}' for s in part)}]" for part in parts)
    total = sum(padded[tuple(part)] for part in parts)
    return Case(f"{body} in {' + '.join(terms)}", {"x": x}, lambda: total)


@pytest.mark.parametrize(("new_case", "count"), [(layers, 12), (stencil, 30)])
def test_random_cases(new_case, count, splits):
    assert not list(failures(new_case, 1, count))
    assert sum(splits) >= count // 4


def test_a_padded_image_that_is_updated_is_read_whole(splits):
    body = "let p = x.pad(0, 1, 1).update_slice(0, 7, x[:1] * 9) in p[:-2] + p[2:]"
    f = kina.compile_source(f"let f = fn(x: tensor<F32, [20, 8]>) {{ {body} }} in").f
    padded = np.pad(x := small(F32, 20, 8), [(1, 1), (0, 0)])
    padded[7] = x[0] * 9
    same(f(x), padded[:-2] + padded[2:])


def test_a_result_may_overwrite_the_image(splits):
    body = "let p = x.pad(0, 1, 1) in p[:-2] + p[2:]"
    f = kina.compile_source(f"let f = fn<?n>(x: tensor<F32, [20, n]>) {{ {body} }} in").f
    padded = np.pad(x := small(F32, 20, 24), [(1, 1), (0, 0)])
    same(f(x, out=x), padded[:-2] + padded[2:])
    assert any(splits)
