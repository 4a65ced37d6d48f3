"""Indexing and the array functions, against NumPy, at sizes where their kernels change course."""

import itertools
import random

import numpy as np
import pytest
from kit import close, f32, f64, inf, nan, normal, run, same, signature
from ml_dtypes import bfloat16
from ops.oracles import compiled, interpreted
from xdsl.passes import ModulePass

import kina
from kina.runtime.arrays import numpy_dtype
from kina.transforms.ad import ReverseADPass
from kina.transforms.decompose import DECOMPOSITIONS
from kina.transforms.decompose.axes import EXPAND_ARGSORT, EXPAND_CUMSUM
from kina.transforms.editing import apply_patterns
from kina.transforms.simplify import SimplifyPass

engines = pytest.mark.parametrize("engine", [interpreted, compiled])


class Decompose(ModulePass):
    name = "decompose"

    def apply(self, ctx, op):
        apply_patterns(op.body, [EXPAND_CUMSUM, EXPAND_ARGSORT, *DECOMPOSITIONS])


def decomposed(text):
    """What the device and upstream MLIR run in place of a kernel, on the evaluator."""
    return interpreted(text, (ReverseADPass, SimplifyPass, Decompose))


every_way = pytest.mark.parametrize("engine", [interpreted, decomposed, compiled])


def results(engine, bodies, **args):
    """The value of each of `bodies`, from one program."""
    program = f"import nn in let f = fn({signature(args)}) {{ ({', '.join(bodies)}) }} in"
    return engine(program)("f", *args.values())


def random_subscripts(rng, shape):
    def bound(size):
        return rng.choice(["", "", rng.randint(-size, size)])

    parts = [
        str(rng.randrange(-size, size))
        if rng.random() < 0.25
        else f"{bound(size)}:{bound(size)}:{rng.choice(['', '', -1, 2, -2, 3, 99])}"
        for size in shape
    ]
    start = rng.randint(0, len(shape))
    parts[start : start + rng.randint(0, 2)] = ["..."]
    parts.insert(rng.randint(0, len(parts)), rng.choice(["none", "none, none"]))
    return ", ".join(parts)


@engines
def test_subscripts_and_their_gradients_are_numpys(engine):
    rng, x = random.Random(0), normal(5, 4, 7)
    cases = [f"x[{random_subscripts(rng, x.shape)}]" for _ in range(16)]
    bodies = [f"handle (fn(x) {{ pow({case}, 2) / 2 }})(x) with reverseMode" for case in cases]
    got = results(engine, bodies, x=x)
    for case, y, gradient in zip(cases, got[::2], got[1::2], strict=True):
        positions = eval(case, {"x": np.arange(x.size).reshape(x.shape), "none": None})
        same(y, x.flat[positions] ** 2 / 2, 1e-15)
        same(gradient, x * np.isin(np.arange(x.size), positions).reshape(x.shape), 1e-15)


def test_long_rows_backwards():
    x, i = normal(3, 77, dtype="f"), np.arange(64, dtype=np.int8)
    got = run("(x[:, ::-1], x.transpose()[:, ::-1], x[:, ::-2], flip(i))", x=x, i=i)
    same(got, (x[:, ::-1], x.T[:, ::-1], x[:, ::-2], i[::-1]))


@pytest.mark.parametrize("source, target", [("U8", "BF16"), ("I32", "U8"), ("I64", "I8")])
def test_a_narrowed_last_element_is_stored_narrow(source, target):
    """It is alone in its vector. In the loop, only LLVM finds that out."""
    f = kina.compile_source(f"""let f = fn(x: tensor<{source}, [2, 40]>) {{
        let (_, rows) = scan(fn(c, r) {{ (c, r[:33].cast({target})) }}, x, x) in
        (x[:, :33].cast({target}), rows) }} in""").f
    x = np.ones((2, 40), numpy_dtype(source))
    memory = np.full((2, 74), 7, numpy_dtype(target))
    f(x, out=tuple(row[:66].reshape(2, 33) for row in memory))
    assert (memory[:, :66] == 1).all() and (memory[:, 66:] == 7).all()


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
def test_each_stride_in_whole_vectors_and_a_tail(dtype):
    x = (np.arange(3 * 211) % 127).astype(dtype).reshape(3, 211)
    steps = range(2, 7)
    got = results(compiled, [f"x[:, 1::{n}] + 1" for n in steps] + ["stack((x, x + 1), 2)"], x=x)
    same(tuple(got), (*(x[:, 1::n] + 1 for n in steps), np.stack((x, x + 1), 2)))


def test_a_tensor_subscript_keeps_its_place():
    x, i, j = normal(3, 4, 5), np.array([[3, 0], [1, 3]], np.uint8), np.array(2, np.int8)
    got = run(
        "(x[1, i, ::2], x[0, :, i], x[:, i, 1], x[:, i], x[..., j], x[j, none])", x=x, i=i, j=j
    )
    same(got, (x[1][i][..., ::2], x[0][:, i], x[:, i][..., 1], x[:, i], x[..., 2], x[2, None]))


def test_a_tensor_subscript_is_checked():
    f = kina.compile_source(
        "let f = fn(x: tensor<F32, [2, 200]>, i: tensor<I8, [1]>) { x[:, i] } in"
    )
    with pytest.raises(kina.RunError):
        f.f(np.zeros((2, 200), np.float32), np.array([-100], np.int8))


def test_the_gradient_through_a_byte_index_on_a_long_axis():
    x, i = normal(2, 300), np.array([[3], [200]], np.uint8)
    body = "handle (fn(x) { take_along_axis(x, i, 1) })(x) with reverseMode"
    same(results(interpreted, [body], x=x, i=i)[1], f64(np.arange(300) == i))


def test_compile_time_values():
    conditions = [
        "[1, 2, 3, 4][1:-1] == [2, 3] && [1, 2, 3][::-2] == [3, 1] && [1][none:none] == [1]",
        "none == none && x != none && [none] != [0] && [..(1, 2), 3] == [1, 2, 3]",
        'has_field({a: 1}, "a") && !has_field({a: 1}, "b") && !has_field(x, "a")',
        "round(2.5) == 2 && isnan(nan) && !isfinite(inf) && true.broadcast([2])",
        "let {a: one, b: (two, {c})} = {a: 1, b: (2, {c: 3})} in [one, two, c] == [1, 2, 3]",
        "let (I8, U8, none, sort) = (1, 2, 3, 4) in I8 + U8 + none + sort == 10",
    ]
    checks = "".join(f'let _ = static_assert({condition}, "") in\n' for condition in conditions)
    same(results(interpreted, [f"{checks} x"], x=f32(1))[0], f32(1))


SPECS = [
    *("ij,jk->ik", "ij,jk->ki", "bij,bkj->bki", "ij,j->i", "i,j->ij", "bi,bi->b", "ij,ij->ji"),
    *("ii->i", "iji->j", "ij->", "bij,ck->ck", "...j,jk->...k", "...ij,...kj->...ik", "i,->i"),
    *("ij,jk,kb,bc->ic", "bij,cij,ckj->bk", "ij,ij,ij,i,j,jk->k", "iz,zk->ik", "bci,bcj->jcib"),
]


@engines
def test_einsum(engine):
    sizes = dict(zip("bcijkz", (2, 3, 4, 5, 6, 0), strict=True))
    args, bodies, wanted = {}, [], []
    for spec in SPECS:
        terms = spec.partition("->")[0].replace("...", "bc").split(",")
        operands = {f"x{len(args) + n}": normal(*map(sizes.get, t)) for n, t in enumerate(terms)}
        args |= operands
        bodies.append(f'einsum("{spec}", {", ".join(operands)})')
        wanted.append(np.einsum(spec, *operands.values()))
    close(tuple(results(engine, bodies, **args)), tuple(wanted))


def test_einsum_never_makes_the_large_product_of_a_chain():
    program = """let f = fn(a: tensor<F32, [1000000, 2]>, v: tensor<F32, [1000000]>) {
      einsum("ik,jk,j->i", a, a, v) } in"""  # `a` by its transpose is past the limit of a tensor
    assert interpreted(program)("f", np.ones((10**6, 2), "f"), np.ones(10**6, "f"))[0][0] == 2e6


def stable_order(x, axis, descending):
    """By Python's own stable sort."""

    def order(row):
        keys = [(True, 0) if value != value else (False, value) for value in row.tolist()]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=descending)

    return np.apply_along_axis(order, axis, x).astype(np.int32)


def with_ties_and_edges(dtype, *shape):
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        values = normal.rng.integers(limits.min, limits.max, 500, dtype)
        edges = [limits.min, limits.max, 0, 1]
    else:
        values, edges = normal(500), [nan, -nan, inf, -inf, 0.0, -0.0, 1e-40, -1e-40]
    return normal.rng.choice(np.concatenate([values, np.array(edges * 9, dtype)]), shape).astype(
        dtype
    )


@every_way
@pytest.mark.parametrize("dtype", ["f", "d", np.int8, np.int64])
def test_sorts_are_stable_with_nan_largest(engine, dtype):
    args = {"x": with_ties_and_edges(dtype, 2, 1100), "y": with_ties_and_edges(dtype, 2, 70, 3)}
    cases = [("x", 1, 1100), ("x", 1, 5), ("x", 1, 100), ("x", 0, 2), ("y", 1, 70), ("y", 1, 1)]
    cases = list(itertools.product(cases, [False, True]))
    # Each reads its own copy, so that the sorts are not merged.
    copies = {f"x{n}": args[name] for n, ((name, _, _), _) in enumerate(cases)}
    bodies = [
        f"argsort(x{n}, {axis}, {str(down).lower()}).slice({axis}, 0, {count})"
        for n, ((_, axis, count), down) in enumerate(cases)
    ]
    for ((name, axis, count), down), got in zip(
        cases, results(engine, bodies, **copies), strict=True
    ):
        same(got, stable_order(args[name], axis, down).take(range(count), axis))


def test_top_k_of_rising_values_and_the_sign_of_zero():
    x, zeros = np.arange(5000, dtype="f"), f32([0.0, -0.0, 0.0, -1])
    body = "(sort(x, descending = true)[:40], sort(x)[3:5], sort(zeros))"
    top, middle, ordered = run(body, x=x, zeros=zeros)
    same((top, middle), (x[:-41:-1], x[3:5]))
    same(np.signbit(ordered), np.array([True, False, True, False]))


@every_way
def test_cumsum_along_each_axis_and_its_gradient(engine):
    x, t = normal(5, 70, 261), normal(5, 70, 261)
    bodies = [f"handle cumsum(x, {axis}) with reverseMode(t)" for axis in range(3)]
    got = results(engine, bodies, x=x, t=t)
    for axis in range(3):
        close(got[2 * axis], x.cumsum(axis))
        close(got[2 * axis + 1], np.flip(np.flip(t, axis).cumsum(axis), axis))


def test_the_gradient_of_windows_adds_them_up():
    x, options = np.ones((23, 2)), [*itertools.product([1, 3, 11], [1, 2, 5], [1, 2])]
    bodies = [
        f"handle windows(x, 0, {size}, {stride}, {dilation}) with reverseMode(t{n})"
        for n, (size, stride, dilation) in enumerate(options)
    ]
    places = [
        np.add.outer(range(0, 23 - (size - 1) * dilation, stride), np.arange(size) * dilation)
        for size, stride, dilation in options
    ]
    seeds = {f"t{n}": normal(*at.shape, 2) for n, at in enumerate(places)}
    gradients = results(decomposed, bodies, x=x, **seeds)[1::2]
    for got, at, seed in zip(gradients, places, seeds.values(), strict=True):
        np.add.at(wanted := np.zeros_like(x), at, seed)
        close(got, wanted)


def test_a_long_cumsum_does_not_stall():
    x, half = np.full(100_000, 1e-8, "f"), np.ones(1000, bfloat16)
    x[0] = 1
    got = run("(cumsum(x, 0)[-1], cumsum(half, 0)[-1])", x=x, half=half)
    same(got, (f32(1.001), np.array(1000, bfloat16)), 1e-6)


def test_the_derivatives_of_prod_are_right_at_zeros():
    body = """let gradient = fn(x) { let (_, g) = handle prod(x) with reverseMode in g } in
        (gradient(x), handle gradient(y) with forwardMode(1))"""
    got = run(body, x=f32([2, 0, 3]), y=f32([0, 5, 0]))
    same(got, (f32([0, 6, 0]), (f32([0, 0, 0]), f32([5, 0, 5]))))


@engines
def test_empty_axes(engine):
    bodies = ["prod(x, 0)", "any(x > 0, 0)", "all(x > 0)", "sort(x, 0)", "cumsum(x, 0)"]
    got = results(engine, [*bodies, "pad(x, 0, 1, 0, 7)"], x=(x := np.zeros((0, 2), "f")))
    same(tuple(got), (f32([1, 1]), np.zeros(2, bool), np.True_, x, x, f32([[7, 7]])))
