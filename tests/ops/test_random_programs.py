"""Seeded random programs: simplifying changes no bit, and both modes of AD match differences."""

import random

import numpy as np
import pytest
from kit import normal, same
from ops.oracles import assert_near, directional, interpreted

from kina.compiler.pipeline import DIFFERENTIATE

MATRIX = "tensor<F64, [3, 3]>"

# Expressions on 3 by 3 matrices. `$` is an operand, and `#` one that may use the names c and r.
FORMS = [
    "sin($)",
    "($ * $)",
    "($ - $)",
    "($ / (2 + cos($)))",
    "matmul($, $.transpose())",
    "sum($, 0).broadcast([3, 3])",
    "tanh(mean($, 1, keepdims = true).broadcast([3, 3]))",
    "ones(F64, [3, 3])",
    "where(iota(I32, [3, 3], 0) < iota(I32, [3, 3], 1), $, $)",
    "concat(($.slice(1, 2, 1), $.slice(1, 0, 2)), 1)",
    "$.update_slice(0, i, $.slice(0, 1 - i, 2))",
    "$.gather(concat((i.reshape([1]), constant(I32, [2, 2])), 0))",
    "$.take_along_axis(iota(I32, [3, 3], 0), 1)",
    "(if i == 0 then $ else $)",
    "(if sum($) > 0.1 then $ else $)",
    "fold(fn(c, r) { let r = r.broadcast([3, 3]) in sin(#) }, $, $)",
    "(let step = fn(c, r) { let r = r.broadcast([3, 3]) in (sin(#), sum(#, 1)) } in"
    " let (_, ys) = scan(step, $, $) in ys)",
    "(let (_, g) = handle (fn(c) { let r = c in sin(#) })($) with reverseMode in g)",
    "(let (_, t) = handle (fn(c) { let r = c in sin(#) })($) with forwardMode($) in t)",
]


def expression(rng, names, depth):
    if depth == 0:
        return rng.choice(names[-4:])
    scopes = {"$": names, "#": [*names, "c", "r"]}
    return "".join(
        expression(rng, scopes[letter], rng.randrange(depth)) if letter in scopes else letter
        for letter in rng.choice(FORMS)
    )


def program(seed):
    rng, names, lets = random.Random(seed), ["x", "y"], ""
    for name in "pqs":
        lets += f"let {name} = {expression(rng, names, 3)} in\n"
        names.append(name)
    typed = f"x: {MATRIX}, y: {MATRIX}, i: tensor<I32, []>"
    return f"""
        let f = fn({typed}) {{ {lets} sum(sin(p + q * x + s)) }} in
        let derivatives = fn({typed}, dx: {MATRIX}, dy: {MATRIX}) {{
          (handle f(x, y, i) with reverseMode, handle f(x, y, i) with forwardMode(dx, dy))
        }} in"""


@pytest.mark.parametrize("seed", range(20))
def test_random_program(seed):
    plain, simplified = interpreted(program(seed)), interpreted(program(seed), DIFFERENTIATE)
    point, direction = [normal(3, 3) / 2, normal(3, 3) / 2], [normal(3, 3), normal(3, 3)]
    for i in np.int32(0), np.int32(1):
        want = directional(lambda *p, i=i: plain("f", *p, i)[0], point, direction, 1e-6)
        for run in plain, simplified:
            value, dx, dy, _, tangent = run("derivatives", *point, i, *direction)
            assert_near(np.sum(dx * direction[0] + dy * direction[1]), want, 1e-5)
            assert_near(tangent, want, 1e-5)
        if "handle (" not in program(seed):  # the sums that AD makes may be reordered
            same(value, plain("f", *point, i)[0])
