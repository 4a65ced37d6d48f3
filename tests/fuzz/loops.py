"""Random loops that carry a large table, and touch only a little of it on each iteration."""

import random

ITERATIONS, WIDTH = 12, 4

# Each gives the next table `t`, given the indices `i` and `j`, a row `r` and a small carry `c`.
UPDATES = [
    "t.update_slice(0, i, r)",
    "t.update_slice(0, i, t.slice(0, j, 1) * r)",
    "t.update_slice(0, i, t.slice(0, j, 1)).update_slice(0, j, t.slice(0, i, 1))",
    "t.update_slice(0, i, r).update_slice(0, j, tanh(t.gather(i)).reshape(shape(r)))",
    "t.scatter_add(both, t.gather(both) / 4)",
    "t.scatter_add(i, sin(t.gather(j)))",
    "if i < j then t.update_slice(0, i, r + t.slice(0, j, 1)) else t",
    "fold(fn(t, n) { t.update_slice(0, n, t.slice(0, i, 1) / 2) }, t, both)",
    "t.update_slice(0, i, r + c[none])",
    "t.update_slice(0, j, fold(fn(u, n) { u.scatter_add(n, c) }, ones(F64, [80, 4]), both)[1:2])",
    "t - 0.5 * zeros_like(t).scatter_add(both, t.gather(both))",
]
OUTPUTS = [
    "t.gather(j)",
    "t[0] + c * 2",
    "t[1] + c.cast(F32).cast(F64)",
    "r.reshape([-1]) * old.gather(i)",
    "sum(old.gather(both), 0)",
]
LAYOUTS = [
    "ys",
    "ys.transpose()",
    "concat((ys, ys * 2), 1)",
    "concat((ys.transpose(), ys.transpose()), 0)",
]
ENDINGS = [
    "run(t, rs)",
    "let loss = fn(t, rs) { let (t, ys) = run(t, rs) in sum(ys * ys) + sum(t.gather(0)) } in "
    "handle loss(t, rs) with reverseMode",
]


def program(name, seed):
    """An export `name(t, is, js, rs)`, whose table has `height` rows."""
    rng = random.Random(seed)
    steps = "".join(f"let t = {step} in " for step in rng.choices(UPDATES, k=rng.randint(1, 3)))
    return f"""let {name} = fn(
      t: tensor<F64, [height, {WIDTH}]>, is: tensor<I32, [{ITERATIONS}]>,
      js: tensor<I32, [{ITERATIONS}]>, rs: tensor<F64, [{ITERATIONS}, 1, {WIDTH}]>,
    ) {{
      let run = fn(t, rs) {{
        let step = fn((t, c), (i, j, r)) {{
          let (old, both) = (t, concat((i.reshape([1]), j.reshape([1])), 0)) in
          {steps}((t, {rng.choice(["old[2]", "c / 2", "t[i]"])}), {rng.choice(OUTPUTS)})
        }} in
        let ((t, _), ys) = scan(step, (t, t[3]), (is, js, rs)) in
        (t, {rng.choice(LAYOUTS)})
      }} in
      {rng.choice(ENDINGS)}
    }} in"""
