"""Loops that write a little of a large carry, and whose gradients read all of it."""

import random

SIZE, STEPS = 64, 12

# Each gives the next matrix `u`, given the indices `i` and `j`, both of them, and a vector `r`.
ROW = "tanh(r - u[:, i].matmul(u) / 8)"
WRITES = {
    "row": f"u.update_slice(0, i, {ROW}[none])",
    "column": "u.update_slice(1, j, sin(r.matmul(u) / 8)[:, none])",
    "element": "u.update_slice(0, i, u.slice(0, i, 1).update_slice(1, j, norm(u)))",
    "entry": "u.update_slice(0, i, u[i].update_slice(0, j, tanh(sum(u[i] * u[j]))[none])[none])",
    "fixed": f"u.update_slice(0, 3, {ROW}[none])",
    "swap": "u.update_slice(0, i, u.slice(0, j, 1) * r[none]).update_slice(0, j, u.slice(0, i, 1))",
    "scatter": "u.scatter_add(both, tanh(u.gather(both).matmul(u) / 8))",
    "transposed": f"u.transpose().scatter_add(j, {ROW}).transpose()",
    "flat": f"u.reshape([-1]).update_slice(0, i * 5, {ROW}).reshape(shape(u))",
    "either flat": (
        f"where(u.reshape([-1]) > 0, u.reshape([-1]).update_slice(0, i, {ROW}),"
        " u.reshape([-1]).update_slice(0, j, r)).reshape(shape(u))"
    ),
    "derived": "u.update_slice(0, i, sin(r.matmul(tanh(u * norm(u).broadcast(shape(u)))))[none])",
}
# Each holds the writes `A` and `B`.
NESTINGS = {
    "loop": "fold(fn(u, i) { A }, u, both)",
    "branch": "if i < j then (let u = A in B) else u",
    "branches": "if i < j then A else B",
    "discarded": "let v = A in if i < j then v else u",
    "selected": "where((i < j).broadcast(shape(u)), A, B)",
    "checkpoint": "checkpoint(fn(u) { let u = A in B })(u)",
}
GRADIENT = "ad.grad(fn((u, rs)) { loss(u, is, rs) })"
ENDINGS = {
    "gradient": f"{GRADIENT}((u, rs))",
    "checkpoint": "ad.grad(fn((u, rs)) { checkpoint(loss)(u, is, rs) })((u, rs))",
    "forward over reverse": f"handle {GRADIENT}((u, rs)) with forwardMode((sin(u), rs))",
    "reverse over reverse": f"handle {GRADIENT}((u, rs)) with reverseMode((sin(u), rs))",
    "map of gradient": f"map(fn(rs) {{ {GRADIENT}((u, rs)) }}, pair(rs, -rs))",
    "gradient of map": "ad.grad(fn(rs) { map(fn(rs) { loss(u, is, rs) }, pair(rs, -rs)) })(rs)",
    "gradient of map over indices": (
        "ad.grad(fn(u) { map(fn(is) { loss(u, is, rs) }, pair(is, is[::-1])) })(u)"
    ),
}
PRELUDE = """import ad in
let norm = fn(u) { sqrt(mean(u * u)).reshape([1, 1]) } in
let pair = fn(a, b) { concat((a[none], b[none]), 0) } in
"""


def nested(nesting, a, b=""):
    return NESTINGS[nesting].replace("A", f"({a})").replace("B", f"({b})")


def random_step(rng, depth=2):
    if depth == 0 or rng.random() < 0.4:
        return rng.choice(list(WRITES.values()))
    return nested(rng.choice(list(NESTINGS)), *(random_step(rng, depth - 1) for _ in range(2)))


def random_program(name, seed, size=SIZE):
    rng = random.Random(seed)
    writes = [random_step(rng) for _ in range(rng.randint(1, 2))]
    return program(name, writes, rng.choice(list(ENDINGS)), size)


def program(name, writes, ending="gradient", size=SIZE, steps=STEPS):
    """An export `name(u, is, rs)`, which goes after `PRELUDE`."""
    lets = "".join(f"let u = {write} in " for write in writes)
    return f"""let {name} = fn(
      u: tensor<F64, [{size}, {size}]>, is: tensor<I32, [{steps}, 2]>,
      rs: tensor<F64, [{steps}, {size}]>,
    ) {{
      let step = fn(u, (both, r)) {{
        let (i, j) = (both[0], both[1]) in {lets}(u, sin(r.matmul(u) / 8))
      }} in
      let loss = fn(u, is, rs) {{
        let (u, ys) = scan(step, u, (is, rs)) in sum(ys * ys) + sum(sin(u))
      }} in
      {ENDINGS[ending]}
    }} in
"""
