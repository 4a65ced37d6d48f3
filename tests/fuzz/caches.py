"""Random programs that update a little of each of a grid of caches, in nested maps and loops."""

import random

import numpy as np
from kit import same

import kina

ROWS, LAYERS, HEADS, WIDTH = 3, 2, 2, 4

# Each gives the next cache `t`, given the positions `i` and `j`, and a row `r` for each head.
WRITES = [
    "t.update_slice(1, i, r)",
    "t.update_slice(1, i, concat((r, r * 2), 1))",
    "t.update_slice(1, i, t.slice(1, j, 1) * r)",
    "t.update_slice(1, i, r).update_slice(1, j, -r)",
    "t.reshape([-1, width]).update_slice(0, i, r[0]).reshape(shape(t))",
    "t.reshape([-1, width]).scatter_add(both, r[:, 0]).reshape(shape(t))",
    "t.update_slice(0, 1, t[1].update_slice(0, i, r[0])[none])",
]
READS = [
    "t.slice(1, j, 1)",
    "sum(t.slice(1, i, 2), 1)[:, none]",
    "t.reshape([-1, width]).gather(both)[:, none]",
    "t[:, 5:6] + r",
]
# These may cost a copy, as when they need the old cache or another one, or pass over all of it.
HARD_WRITES = [
    "t.update_slice(1, 3, r)",
    "t.update_slice(0, j % 2, t[j % 2].update_slice(0, i, r[0])[none])",
    "t.update_slice(1, i, t.slice(1, j, 1)).update_slice(1, j, t.slice(1, i, 1))",
    "if i < j then t.update_slice(1, i, r) else t",
    "t.update_slice(1, i, cs[0, 0].slice(1, j, 1))",
    "t.transpose([1, 0, 2]).scatter_add(i, r[:, 0]).transpose([1, 0, 2])",
    "t.update_slice(1, i, r) / 2",
    "t.update_slice(1, 0, t[:, 1:]).update_slice(1, i, r)",
    "cs[-1, 0].update_slice(1, i, r)",
]
HARD_READS = [
    "old.slice(1, i, 1) * t.slice(1, j, 1)",
    "sum(t * old, 1)[:, none]",
    "cs[0, 0].slice(1, i, 1) + t.slice(1, j, 1)",
    "cs[-1, -1].slice(1, i, 1)",
]
# Each gives `(cs, ys)`. The first axis of `cs` is that of the outer loop or map.
NESTINGS = {
    "map of scan": "map(through, (cs, is, js, rs))",
    "scan of scan": "each(through, (cs, is, js, rs))",
    "scan of map": "each(fn(xs) { map(one, xs) }, (cs, is, js, rs))",
    "map of map": "map(fn(xs) { map(one, xs) }, (cs, is, js, rs))",
    "scan of map, across": (
        "let swap = fn(xs) { tree_map(swapped, xs) } in "
        "swap(each(fn(xs) { map(one, xs) }, swap((cs, is, js, rs))))"
    ),
    "map of scan by index": (
        "let step = fn(c, (n, i, j, r)) {"
        " let (t, y) = one((c[n], i, j, r)) in (c.update_slice(0, n, t[none]), y) } in "
        "map(fn((c, is, js, rs)) { scan(step, c, (iota(I32, shape(is), 0), is, js, rs)) },"
        " (cs, is, js, rs))"
    ),
    "steps of map of scan": (
        "fold(fn((cs, rs), n) { map(through, (cs, (is + n.broadcast(shape(is))) % 6, js, rs)) },"
        " (cs, rs), iota(I32, [2], 0))"
    ),
}
PRELUDE = f"""let width = {WIDTH} in
let each = fn(f, xs) {{
  let (_, ys) = scan(fn(c, x) {{ (c, f(x)) }}, zeros(I32, []), xs) in ys
}} in
let swapped = fn(x) {{ x.transpose([1, 0, ..[2, 3, 4][:rank(x) - 2]]) }} in
"""


def program(name, nesting, writes, read, length, marked=()):
    """An export `name(cs, is, js, rs)`, which goes after `PRELUDE`.

    `marked` names those of `rows`, `layers` and `length` that are run-time sizes.
    """
    sizes = {"rows": ROWS, "layers": LAYERS, "length": length} | {size: size for size in marked}
    generics = f"<{', '.join(f'?{size}' for size in marked)}>" if marked else ""
    grid = f"{sizes['rows']}, {sizes['layers']}"
    lets = "".join(f"let t = {write} in " for write in writes)
    return f"""let {name} = fn{generics}(
      cs: tensor<F64, [{grid}, {HEADS}, {sizes["length"]}, width]>, is: tensor<I32, [{grid}]>,
      js: tensor<I32, [{grid}]>, rs: tensor<F64, [{grid}, {HEADS}, 1, width]>,
    ) {{
      let one = fn((t, i, j, r)) {{
        let (old, both) = (t, concat((i[none], j[none]), 0)) in {lets}(t, {read})
      }} in
      let layer = fn(x, (t, i, j, r)) {{ let (t, y) = one((t, i, j, r + x)) in (y / 2, (t, y)) }} in
      let through = fn(xs) {{
        let (_, ys) = scan(layer, zeros(F64, [{HEADS}, 1, width]), xs) in ys
      }} in
      {NESTINGS[nesting]}
    }} in
"""


def random_program(name, seed, length, hard=True):
    rng = random.Random(seed)
    writes = rng.choices(WRITES + HARD_WRITES * hard, k=rng.randint(1, 2))
    marked = [size for size in ("rows", "layers", "length") if rng.random() < 0.25]
    nesting = list(NESTINGS)[seed % len(NESTINGS)]
    return program(name, nesting, writes, rng.choice(READS + HARD_READS * hard), length, marked)


def arguments(seed, length):
    rng = np.random.default_rng(seed)
    caches, rows = (rng.standard_normal((ROWS, LAYERS, HEADS, n, WIDTH)) for n in (length, 1))
    return caches, *rng.integers(0, 6, (2, ROWS, LAYERS), np.int32), rows


def check(seeds, length=64):
    """Compares a plain call and one in place with the evaluator."""
    programs = {seed: random_program(f"f{seed}", seed, length) for seed in seeds}
    source = PRELUDE + "".join(programs.values())
    compiled, evaluated = kina.compile_source(source), kina.compile_source(source, trap_nan=True)
    for seed, text in programs.items():
        caches, *others = arguments(seed, length)
        function, want = compiled[f"f{seed}"], evaluated[f"f{seed}"](caches, *others)
        try:
            same(function(caches, *others), want, 1e-12, 1e-12)
            same(function(caches, *others, out=(caches, others[-1].copy())), want, 1e-12, 1e-12)
        except AssertionError as error:
            error.add_note(text)
            raise
